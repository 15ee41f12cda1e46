"""The decorators that compile kernels and their subroutines."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any

import numba
from numba.core import caching, codegen, compiler
from numba.extending import overload, register_jitable

from .cache import get_cache_directory

# Sums may be reordered, so that they vectorise. NaN and infinity must still propagate.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
    "no_rewrites": True,
    "no_cfunc_wrapper": True,
}


class _Locator(caching.InTreeCacheLocator):
    def get_cache_path(self) -> str:
        return str(get_cache_directory())

    def get_source_stamp(self) -> None:
        """The directory's name already identifies the sources."""

    @classmethod
    def from_function(cls, function: Any, source_path: str) -> "_Locator":
        return cls(function, source_path)


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)  # type: ignore[assignment]


class _Cache(caching.FunctionCache):
    """A cache that is corrupt, full or read-only causes a compilation, not an error."""

    _impl_class = _CacheImplementation

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise any type
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # it reads the index first, which may still be damaged
            super().save_overload(signature, compiled)


class _KernelLibrary(codegen.JITCodeLibrary):
    def add_linking_library(self, library: Any) -> None:
        super().add_linking_library(library)
        if isinstance(library, _SubroutineLibrary):
            self._linking_libraries += library._linking_libraries
        # The linker drops a function that nothing calls yet, so each must follow all its callers.
        self._linking_libraries = list(dict.fromkeys(self._linking_libraries[::-1]))[::-1]


class _SubroutineLibrary(_KernelLibrary):
    """Leaves linking, module-level optimisation and machine code to the kernel that calls it.

    numba does all three for each function together with its callees, which takes three times as
    long for a call tree of this depth.
    """

    @property
    def codegen(self) -> Any:
        """Without machine code, there is no address at which to store a function's environment."""
        generator: Any = copy(self._codegen)
        generator.set_env = lambda name, environment: None
        return generator

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def finalize(self) -> None:
        self._finalized = True


class _KernelCompiler(compiler.Compiler):
    library_class = _KernelLibrary

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = self.library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        return super().define_pipelines()


class _SubroutineCompiler(_KernelCompiler):
    library_class = _SubroutineLibrary


_SUBROUTINE_OPTIONS: Any = _OPTIONS | {"pipeline_class": _SubroutineCompiler}


def kernel[Function](function: Function) -> Function:
    """An entry point, which releases the GIL and is cached on disk."""
    dispatcher: Any = numba.njit(nogil=True, pipeline_class=_KernelCompiler, **_OPTIONS)(function)
    dispatcher._cache = _Cache(function)
    return dispatcher


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """A function that only kernels call. It may allocate arrays."""
    return register_jitable(_nrt=True, **_SUBROUTINE_OPTIONS)(function)


def leaf[Function: Callable[..., Any]](function: Function) -> Function:
    """A subroutine that neither allocates nor returns arrays, and so counts no references."""
    return register_jitable(_nrt=False, **_SUBROUTINE_OPTIONS)(function)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """A leaf in the body of a loop that has to vectorise."""
    options = _SUBROUTINE_OPTIONS | {"no_rewrites": False}  # these prune `is None` branches
    return register_jitable(_nrt=False, forceinline=True, **options)(function)


def dispatch(
    get_index: Callable[[Any], int], *implementations: Callable[..., Any]
) -> Callable[..., Any]:
    """A subroutine that compiles as one of `implementations`, by its first argument's type."""

    def interface(*arguments: Any) -> Any:
        raise NotImplementedError("Only a kernel can call this subroutine.")

    overload(interface, jit_options=_SUBROUTINE_OPTIONS, strict=False)(
        lambda *types: implementations[get_index(types[0])]
    )
    return interface
