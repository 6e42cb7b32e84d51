"""numba's compiler, made to optimise each kernel once.

Left alone, numba optimises every function that a kernel calls and makes machine code of it, down to its own `min` and
`np.empty`. It then does both again in each caller, so code that lies three calls deep is compiled four times. Here the
parts stay in LLVM's language until they have been linked into the kernel that Python calls.
"""

import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from numba.core import codegen, compiler, registry, types

from patchwell.core.messages import warn

# The environment variable that turns the notice off.
QUIET = "PATCHWELL_QUIET_COMPILE"
_SECONDS_BEFORE_NOTICE = 2


class _Notice:
    """Says once why a process seems to hang. It needs no timer, since the compiler asks after each function."""

    def __init__(self) -> None:
        self._earlier_seconds = 0.0
        self._started: float | None = None
        self._is_settled = False

    @contextmanager
    def compiling(self) -> Iterator[None]:
        if self._started is not None:  # One kernel's compiling has set off another's.
            yield
            return
        self._started = started = time.monotonic()
        try:
            yield
            self.give_if_due()
        finally:
            self._earlier_seconds += time.monotonic() - started
            self._started = None

    def give_if_due(self) -> None:
        if self._is_settled or self._started is None:
            return
        if self._earlier_seconds + time.monotonic() - self._started < _SECONDS_BEFORE_NOTICE:
            return
        self._is_settled = True
        if not os.environ.get(QUIET) and _speaks_for_job():
            warn(
                "Compiling Patchwell's loops for this processor, which takes some seconds. Later runs load them from "
                "a cache. To fill that ahead of time, as for a container image, run `patchwell compile`."
            )


_notice = _Notice()


def _speaks_for_job() -> bool:
    """Workers all compile at once, while their parent may compile nothing. So a DataLoader's first one speaks."""
    loading = sys.modules.get("torch.utils.data")
    worker = loading.get_worker_info() if loading else None
    if worker:
        return bool(worker.id == 0)
    return multiprocessing.parent_process() is None


class _Library(codegen.JITCodeLibrary):
    """The code of one function."""

    def _optimize_functions(self, ll_module: Any) -> None:
        """numba would also set up its passes for each function that is only declared."""
        ll_module.data_layout = self._codegen._data_layout  # noqa: SLF001
        defined = [function for function in ll_module.functions if not function.is_declaration]
        super()._optimize_functions(SimpleNamespace(functions=defined))
        _notice.give_if_due()


class _PartLibrary(_Library):
    """The code of a function that is compiled on a kernel's behalf. It gets no machine code unless Python calls it."""

    _is_called_by_python = False

    def add_ir_module(self, ir_module: Any) -> None:
        names = [function.name for function in ir_module.functions if not function.is_declaration]
        if names and all(name.startswith("cfunc.") for name in names):  # A wrapper for calls from C.
            return
        self._is_called_by_python |= any(name.startswith("_ZN7cpython") for name in names)
        super().add_ir_module(ir_module)

    def _optimize_final_module(self) -> None:
        if self._is_called_by_python:
            super()._optimize_final_module()

    def _finalize_final_module(self) -> None:
        if self._is_called_by_python:
            super()._finalize_final_module()
        self._finalized = True

    @property
    def codegen(self) -> Any:
        """numba asks it to store a function's Python objects in its machine code, of which a part has none."""
        return self._codegen if self._is_called_by_python else SimpleNamespace(set_env=lambda *_: None)


class KernelCompiler(compiler.Compiler):
    """Compiles a function to machine code, with all that it calls."""

    def compile_extra(self, func: Any) -> Any:
        """Run numba's passes. The caller holds numba's lock, so no other thread is compiling."""
        generator = self.state.targetctx.codegen()
        self.state.library = _Library(generator, func.__qualname__)
        self.state.library.enable_object_caching()
        with _notice.compiling(), _making_parts(generator), _collector_paused():
            return super().compile_extra(func)


class Part(registry.CPUDispatcher):
    """A function that only kernels call."""

    def __call__(self, *_: object) -> None:
        """Refuse, where numba would jump to a wrapper that isn't there."""
        raise TypeError(f"{self.py_func.__name__} is a part of a kernel, so Python can't call it")

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """numba would compile it again for each literal number that it is given. LLVM folds those just as well."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


class Kernel(registry.CPUDispatcher):
    """A function that Python calls. Other kernels that call it get `as_part`, which needs no wrapper for Python."""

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


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes millions of objects, which Python's garbage collector would search again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
