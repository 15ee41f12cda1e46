"""Compiling, serialising and loading kernels. This is the only module that imports numba."""

import pickle
from copy import copy
from typing import Any

import numba
from numba.core import codegen, compiler, serialize
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import overload

from .decorators import UNREGISTERED_SUBROUTINES

# Sums may be reordered, so that they vectorise. NaN and infinity must still propagate.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
    "no_rewrites": True,
    "no_cfunc_wrapper": True,
}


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


# A signature is an expression in numba's type names. `const` accepts read-only arrays too.
_TYPE_NAMES = vars(numba.types) | {"const": lambda array: array.copy(readonly=True)}


def _create_dispatcher(kernel: Any) -> Any:
    return numba.njit(nogil=True, pipeline_class=_KernelCompiler, **_OPTIONS)(kernel.function)


def _get_target() -> Any:
    """The target triple, and the name and features of the CPU."""
    return cpu_target.target_context.codegen().magic_tuple()


@global_compiler_lock
def compile_kernels(kernels: list[Any], variant: tuple[str, ...]) -> bytes:
    """Compile and load the kernels, and return a payload for `load_kernels`."""
    while UNREGISTERED_SUBROUTINES:
        function, get_implementation, options = UNREGISTERED_SUBROUTINES.pop()
        jit_options: Any = _OPTIONS | {"pipeline_class": _SubroutineCompiler} | options
        overload(function, jit_options=jit_options, strict=False)(get_implementation)
    results = []
    for index, kernel in enumerate(kernels):
        dispatcher, names = _create_dispatcher(kernel), kernel.function.__globals__ | _TYPE_NAMES
        for signature in kernel.signatures:
            types = eval(signature.format(*variant), names)
            dispatcher.compile(types)
            results.append((index, dispatcher.overloads[types]))
    _add_overloads(kernels, results)
    return serialize.dumps((_get_target(), [(i, result._reduce()) for i, result in results]))


@global_compiler_lock
def load_kernels(kernels: list[Any], payload: bytes) -> bool:
    """False if the payload is for another CPU."""
    target, entries = pickle.loads(payload)
    if target != _get_target():
        return False
    context = cpu_target.target_context
    context.refresh()
    rebuild = compiler.CompileResult._rebuild
    _add_overloads(kernels, [(index, rebuild(context, *entry)) for index, entry in entries])
    return True


def _add_overloads(kernels: list[Any], results: list[tuple[int, Any]]) -> None:
    """The dispatchers convert arguments to a declared signature, and never compile another."""
    for index, result in results:
        dispatcher = kernels[index].dispatcher or _create_dispatcher(kernels[index])
        if tuple(result.signature.args) not in dispatcher.overloads:
            dispatcher.add_overload(result)
        dispatcher.disable_compile()
        kernels[index].dispatcher = dispatcher
