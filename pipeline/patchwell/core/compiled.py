"""How hot loops are compiled, and how their machine code is kept on disk."""

import hashlib
import pickle
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from numba.core import caching, serialize
from numba.extending import is_jitted

from patchwell.core.compiler import Kernel, KernelCompiler, Part

Function = TypeVar("Function", bound=Callable[..., object])

# A sum is kept in so many parts. That lets its loop vectorise, in an order that is the same on every processor.
LANES = 256

# numba compiles a kernel again for each literal number that another kernel passes to it, unless it goes through this.
not_literal: Callable[[Any], int] = cast(Any, np.int64)

_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile on first use, release the GIL and cache the machine code on disk.

    There is no `parallel`, whose thread pool doesn't survive a fork, and no `fastmath`, which
    assumes that NaN never occurs.
    """
    return _cached(function, nogil=True)


def short_kernel(function: Function) -> Function:
    """A kernel that takes microseconds, and so keeps the GIL. Getting it back from another thread would take longer."""
    return _cached(function)


def variant(function: Function) -> Function:
    """A part of a kernel that is called by its address, as `reader.kernels.variants` explains. It makes no array."""
    return _cached(function, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=False)


def _cached(function: Function, **options: Any) -> Function:
    compiled: Any = Kernel(function, targetoptions=_OPTIONS | options, pipeline_class=KernelCompiler)
    compiled.as_part = _part(function, _nrt=options.get("_nrt", True), forceinline=False)
    with suppress(RuntimeError):  # No folder is writable, so each process compiles for itself.
        # numba has no public way to choose a cache.
        compiled._cache = _DiskCache(function, compiled)  # noqa: SLF001
    return cast(Function, compiled)


def inner(function: Function) -> Function:
    """A part of a kernel that makes no array, and so needn't count references to those that it is given.

    Each count is an atomic operation, which also waits for every write that is under way.
    """
    return _part(function, _nrt=False, forceinline=True)


def routine(function: Function) -> Function:
    """As `inner`, for a large part or one with several callers. It is called, and not copied into each of them."""
    return _part(function, _nrt=False, forceinline=False)


def _part(function: Function, **options: Any) -> Function:
    """Only kernels may call it, since it has no wrapper for Python."""
    return cast(Function, Part(function, targetoptions=_OPTIONS | options | {"no_cpython_wrapper": True}))


def stamp_of(compiled: Any) -> str:
    """A digest of all that goes into a kernel: its code, its parts and their constants, in whichever module.

    It is taken from the loaded code. A file may have been edited since it was imported, and its digest would then
    label the old machine code as new.
    """
    package = compiled.__module__.partition(".")[0]
    versions = (numba.__version__, llvmlite.__version__, np.__version__)
    return _digest((versions, _Describer(package).describe(compiled)))


def _digest(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]


class _DiskCache(caching.FunctionCache):
    """One file for each signature of a kernel, named after what it holds, in the folder that numba chooses.

    numba's own cache notices changes in the kernel's file only. It also numbers its files through an index that has
    no lock. Two processes that save at once can take the same number, and one signature then gets the machine code
    of the other, which reads its arguments as the wrong types.
    """

    def __init__(self, function: Callable[..., object], compiled: Any) -> None:
        super().__init__(function)  # type: ignore[no-untyped-call]
        self._compiled = compiled
        self._prefix = f"{function.__module__}.{function.__name__}.{sys.implementation.cache_tag}"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        path = self._path(stamp_of(self._compiled), sig, target_context.codegen())
        try:
            content = pickle.loads(path.read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):  # It is missing, or was cut short by a power failure.
            return None
        return self._impl.rebuild(target_context, content)

    def save_overload(self, sig: Any, data: Any) -> None:
        if not self._impl.check_cachable(data):
            return
        stamp = stamp_of(self._compiled)
        path = self._path(stamp, sig, data.codegen)
        with suppress(OSError):  # A full disk only means that the next process compiles again.
            _write_atomically(path, serialize.dumps(self._impl.reduce(data)))
            self._remove_outdated(stamp)

    def _path(self, stamp: str, signature: Any, codegen: Any) -> Path:
        processor = codegen.magic_tuple()
        arguments = [_describe_type(argument) for argument in signature]
        return Path(self.cache_path) / f"{self._prefix}.{stamp}.{_digest((processor, arguments))}.nbc"

    def _remove_outdated(self, stamp: str) -> None:
        for path in Path(self.cache_path).glob(f"{self._prefix}.*.nbc"):
            if stamp not in path.name:
                path.unlink(missing_ok=True)


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_suffix(f".{secrets.token_hex(4)}.tmp")
    try:
        staged.write_bytes(content)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def _describe_type(kind: Any) -> object:
    """numba's name for a named tuple leaves out its module and the order of its fields."""
    if not hasattr(kind, "types"):  # Not a tuple.
        return str(kind)
    members = [_describe_type(member) for member in kind.types]
    if hasattr(kind, "fields"):
        return (_full_name(kind.instance_class), kind.fields, members)
    return members


def _full_name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def _names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that some code and the functions inside it use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


class _Describer:
    """Turns a value into plain data that is the same in every process.

    It follows the functions, classes and modules of one package, and only names those of others.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        self._followed: list[FunctionType] = []

    def describe(self, value: Any) -> object:
        if is_jitted(value):
            return (sorted(value.targetoptions.items()), self.describe(value.py_func))
        if hasattr(value, "__wrapped__"):  # Such as an intrinsic.
            return self.describe(value.__wrapped__)
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, CodeType):
            return (value.co_code, value.co_names, value.co_varnames, self.describe(value.co_consts))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type):
            return self._describe_class(value)
        if isinstance(value, tuple | list):
            return (self.describe(type(value)), [self.describe(member) for member in value])
        if isinstance(value, frozenset | set):  # Their order differs between processes.
            return sorted(repr(member) for member in value)
        if isinstance(value, np.ndarray):  # Its `repr` is rounded and shortened.
            return (repr(value.dtype), value.shape, value.tobytes())
        if isinstance(value, numba.types.ExternalFunction):
            return (value.symbol, str(value.sig))
        if type(value).__module__.startswith("llvmlite."):  # Its `repr` may hold an address.
            return str(value)
        return repr(value)

    def _describe_class(self, kind: type) -> object:
        """Its methods count too, since an intrinsic may emit its instructions through them."""
        own_classes = [base for base in kind.__mro__ if self._is_own(base.__module__)]
        methods = [member for base in own_classes for member in vars(base).values() if isinstance(member, FunctionType)]
        fields = (getattr(kind, "_fields", None), getattr(kind, "_field_defaults", None))
        return (_full_name(kind), fields, [self._describe_function(method) for method in methods])

    def _describe_function(self, function: FunctionType) -> object:
        if not self._is_own(function.__module__):
            return _full_name(function)
        if function in self._followed:
            return self._followed.index(function)
        self._followed.append(function)
        names = sorted(set(_names_in(function.__code__)))
        enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
        return (
            _full_name(function),
            self.describe([function.__code__, function.__defaults__, function.__kwdefaults__, enclosed]),
            self._describe_used(function.__globals__, names, ()),
        )

    def _describe_used(self, namespace: dict[str, Any], names: list[str], within: tuple[ModuleType, ...]) -> object:
        """Of a module only the names in use count, as `MOST` does in `limits.MOST`."""
        used = {}
        for name in names:
            if name not in namespace:
                continue
            value = namespace[name]
            if isinstance(value, ModuleType) and self._is_own(value.__name__) and value not in within:
                used[name] = self._describe_used(vars(value), names, (*within, value))
            else:
                used[name] = self.describe(value)
        return used

    def _is_own(self, module: str) -> bool:
        return module.partition(".")[0] == self._package
