"""The decorators of the kernels' subroutines. They only register them for `compilation`."""

from collections.abc import Callable
from typing import Any

type AnyFunction = Callable[..., Any]

# A function, a selector of its implementation by the arguments' numba types, and numba's options.
UNREGISTERED_SUBROUTINES: list[tuple[AnyFunction, AnyFunction, dict[str, bool]]] = []
_LEAF_OPTIONS = {"_nrt": False}
_INLINED_OPTIONS = {**_LEAF_OPTIONS, "forceinline": True, "no_rewrites": False}  # to prune branches


def _register[Function: AnyFunction](function: Function, options: dict[str, bool]) -> Function:
    source = getattr(function, "compiled_source", function)
    UNREGISTERED_SUBROUTINES.append((function, lambda *types: source, options))
    return function


def subroutine[Function: AnyFunction](function: Function) -> Function:
    """A function that only kernels call. It may allocate arrays."""
    return _register(function, {"_nrt": True})


def leaf[Function: AnyFunction](function: Function) -> Function:
    """A subroutine that neither allocates nor returns arrays, and so counts no references."""
    return _register(function, _LEAF_OPTIONS)


def inlined[Function: AnyFunction](function: Function) -> Function:
    """A leaf in the body of a loop that has to vectorise."""
    return _register(function, _INLINED_OPTIONS)


def interpret_as[Function: AnyFunction](equivalent: Any) -> Callable[[Function], Function]:
    """In a kernel that is not compiled, the NumPy function `equivalent` replaces the subroutine."""

    def replace_function(function: Function) -> Function:
        equivalent.compiled_source = function
        return equivalent

    return replace_function


def dispatch(get_index: Callable[[Any], int], *implementations: AnyFunction) -> AnyFunction:
    """A subroutine that compiles as one of `implementations`, by its first argument's type."""

    def interface(*arguments: Any) -> Any:
        raise NotImplementedError("Only a compiled kernel can call this subroutine.")

    UNREGISTERED_SUBROUTINES.append(
        (interface, lambda *types: implementations[get_index(types[0])], {})
    )
    return interface
