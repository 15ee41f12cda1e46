"""Gives a class the package as its module, so that saved models name no internal path."""

import linecache
import sys


def use_public_path[Class: type](cls: Class) -> Class:
    """Set `cls.__module__`, which pickle and skops store, to the package.

    `inspect.getsource` then reads the package's `__init__.py` at the class's `__firstlineno__`, so
    the class's own file is appended to the copy of that file in `linecache`.
    """
    package = sys.modules[__name__.partition(".")[0]]
    package_lines, class_lines = (
        linecache.getlines(module.__file__ or "", vars(module))
        for module in (package, sys.modules[cls.__module__])
    )
    line_number = len(package_lines) + getattr(cls, "__firstlineno__", 0)
    package_lines += class_lines
    cls.__module__ = package.__name__
    cls.__firstlineno__ = line_number  # type: ignore[attr-defined]
    return cls
