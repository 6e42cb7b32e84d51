"""numba's compiler, made to optimise each kernel once.

Left alone, numba optimises every function that a kernel calls and makes machine code of it, down to its own `min` and
`np.empty`. It then does both again in each caller, so code that lies three calls deep is compiled four times. Here the
parts stay in LLVM's language until they have been linked into the kernel that Python calls.

This overrides private methods of numba, so `compiled` imports it only for the releases that it has been tested with.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from numba.core import codegen, compiler, registry, types

from patchwell.core.lazy import collector_paused


def make_kernel(function: Any, options: dict[str, Any], as_part: Any) -> Any:
    """A function that Python calls. Other kernels that call it get `as_part`, which needs no wrapper for Python."""
    compiled = _Kernel(function, targetoptions=options, pipeline_class=_KernelCompiler)
    compiled.as_part = as_part
    return compiled


def make_part(function: Any, options: dict[str, Any]) -> Any:
    """A function that only kernels call."""
    return _Part(function, targetoptions=options)


class _Library(codegen.JITCodeLibrary):
    """The code of one function."""

    def _optimize_functions(self, ll_module: Any) -> None:
        """numba would also set up its passes for each function that is only declared."""
        ll_module.data_layout = self._codegen._data_layout  # noqa: SLF001
        defined = [function for function in ll_module.functions if not function.is_declaration]
        super()._optimize_functions(SimpleNamespace(functions=defined))  # type: ignore[no-untyped-call]


class _PartLibrary(_Library):
    """The code of a function that is compiled on a kernel's behalf. It gets no machine code unless Python calls it."""

    _is_called_by_python = False

    def add_ir_module(self, ir_module: Any) -> None:
        names = [function.name for function in ir_module.functions if not function.is_declaration]
        if names and all(name.startswith("cfunc.") for name in names):  # A wrapper for calls from C.
            return
        self._is_called_by_python |= any(name.startswith("_ZN7cpython") for name in names)
        super().add_ir_module(ir_module)  # type: ignore[no-untyped-call]

    def _optimize_final_module(self) -> None:
        if self._is_called_by_python:
            super()._optimize_final_module()  # type: ignore[no-untyped-call]

    def _finalize_final_module(self) -> None:
        if self._is_called_by_python:
            super()._finalize_final_module()  # type: ignore[no-untyped-call]
        self._finalized = True

    @property
    def codegen(self) -> Any:
        """numba asks it to store a function's Python objects in its machine code, of which a part has none."""
        return self._codegen if self._is_called_by_python else SimpleNamespace(set_env=lambda *_: None)


class _KernelCompiler(compiler.Compiler):
    """Compiles a function to machine code, with all that it calls."""

    def compile_extra(self, func: Any) -> Any:
        """Run numba's passes. The caller holds numba's lock, so no other thread is compiling."""
        generator = self.state.targetctx.codegen()
        self.state.library = _Library(generator, func.__qualname__)  # type: ignore[no-untyped-call]
        self.state.library.enable_object_caching()
        # Compiling makes millions of objects, which the garbage collector would search again and again.
        with _making_parts(generator), collector_paused():
            return super().compile_extra(func)  # type: ignore[no-untyped-call]


class _Part(registry.CPUDispatcher):
    def __call__(self, *_: object) -> None:
        """Refuse, where numba would jump to a wrapper that isn't there."""
        raise TypeError(f"{self.py_func.__name__} is a part of a kernel, so Python can't call it")

    def add_overload(self, cres: Any) -> None:
        """Keep a routine from being copied into its caller.

        LLVM vectorises a loop only if its arrays don't overlap. In a copy, it would check that once for the caller's
        whole loop, and not for each call. Rows of one array then seem to overlap, so the slow loop would run.
        """
        is_inner = self.targetoptions["forceinline"]
        # A kernel that another calls is a part too, and only it counts references. It may be tiny, so LLVM may copy it.
        is_kernel = self.targetoptions["_nrt"]
        if not is_inner and not is_kernel:
            cres.library.get_function(cres.fndesc.llvm_func_name).add_function_attribute("noinline")
        super().add_overload(cres)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """numba would compile it again for each literal number that it is given. LLVM folds those just as well."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


class _Kernel(registry.CPUDispatcher):
    as_part: Any

    @property
    def _numba_type_(self) -> Any:
        return self.as_part._numba_type_


@contextmanager
def _making_parts(generator: Any) -> Iterator[None]:
    """numba has no public way to choose how its own functions are compiled."""
    usual = generator._library_class  # noqa: SLF001
    generator._library_class = _PartLibrary  # noqa: SLF001
    try:
        yield
    finally:
        generator._library_class = usual  # noqa: SLF001
