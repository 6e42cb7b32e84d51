"""How hot loops are compiled, and how their machine code is kept on disk."""

import hashlib
import pickle
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from numba.core import caching
from numba.extending import is_jitted

from patchwell.core.compile_notice import watch

# The releases of numba whose private methods `compiler` may override. Add one once the tests pass with it here.
# Any other compiles in its own way, which takes longer and gives the same results.
_TESTED_RELEASES = {"0.68"}
_IS_TESTED_RELEASE = ".".join(numba.__version__.split(".")[:2]) in _TESTED_RELEASES

if _IS_TESTED_RELEASE:
    from patchwell.core import compiler

Function = TypeVar("Function", bound=Callable[..., object])

# A sum is kept in so many parts. That lets its loop vectorise, in an order that is the same on every processor.
LANES = 256

_OPTIONS: dict[str, Any] = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}

_cache_files: list[Path | None] = []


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
    return _cached(function, _nrt=False, no_cpython_wrapper=True)


def _cached(function: Function, **options: Any) -> Function:
    options = _OPTIONS | options
    if _IS_TESTED_RELEASE:
        as_part = _part(function, _nrt=options.get("_nrt", True), forceinline=False)
        compiled = compiler.make_kernel(function, options, as_part)
    else:
        compiled = numba.jit(function, **options)
    watch(compiled)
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
    options = _OPTIONS | options | {"no_cpython_wrapper": True}
    part = compiler.make_part(function, options) if _IS_TESTED_RELEASE else numba.jit(function, **options)
    return cast(Function, part)


def stamp_of(compiled: Any) -> str:
    """A digest of all that goes into a kernel: its code, its parts and their constants, in whichever module.

    It is taken from the loaded code. A file may have been edited since it was imported, and its digest would then
    label the old machine code as new.
    """
    package = compiled.__module__.partition(".")[0]
    return _digest((_compiler_stamp(), _Describer(package).describe(compiled)))


@cache
def _compiler_stamp() -> str:
    """A digest of what turns every kernel into machine code."""
    versions = (numba.__version__, llvmlite.__version__, np.__version__)
    makers = [compiler.make_kernel, compiler.make_part] if _IS_TESTED_RELEASE else []
    return _digest((versions, _Describer("patchwell").describe(makers)))


def _digest(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]


def cache_files() -> list[Path | None]:
    """The file of each kernel that this process has loaded or compiled, or None for one that couldn't be saved."""
    return list(_cache_files)


class _DiskCache(caching.NullCache):
    """One file for each signature of a kernel, named after what it holds.

    numba's own cache notices changes in the kernel's file only, and doesn't read a folder that it can't write, such as
    that of a container image. It also numbers its files through an index that has no lock. Two processes that save at
    once can take the same number, and one signature then gets the machine code of the other.

    Saving and loading take private methods of numba. Whatever fails in either, the kernel is compiled instead.
    """

    def __init__(self, function: Callable[..., object], compiled: Any) -> None:
        self._compiled = compiled
        self._source = Path(function.__code__.co_filename).absolute()
        # It is short, since paths on Windows end at 259 characters.
        self._prefix = f"{self._source.stem}.{function.__name__}.{sys.implementation.cache_tag}"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return self._load(sig, target_context)
        except Exception:
            return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        try:
            file = self._save(sig, cres)
        except Exception:
            file = None
        _cache_files.append(file)

    def _load(self, signature: Any, target_context: Any) -> Any:
        from numba.core.compiler import CompileResult

        target_context.refresh()
        name = self._name(stamp_of(self._compiled), signature, target_context.codegen())
        for folder in self._folders():
            try:
                content = pickle.loads((folder / name).read_bytes())
            except (OSError, EOFError, pickle.UnpicklingError):  # It is missing, or was cut short by a power failure.
                continue
            result = CompileResult._rebuild(target_context, *content)  # noqa: SLF001
            _cache_files.append(folder / name)
            return result
        return None

    def _save(self, signature: Any, result: Any) -> Path | None:
        from numba.core import serialize

        if result.library.has_dynamic_globals:  # Code that holds an address in this process would crash another.
            return None
        stamp = stamp_of(self._compiled)
        name = self._name(stamp, signature, result.codegen)
        content = serialize.dumps(result._reduce())  # noqa: SLF001
        for folder in self._folders():
            try:
                _write_atomically(folder / name, content)
            except OSError:
                continue
            self._remove_outdated(folder, stamp)
            return folder / name
        return None

    def _folders(self) -> Iterator[Path]:
        """Where the code belongs, and then where it goes if that can't be written."""
        # Installs that share a folder would remove each other's files.
        own_name = f"patchwell-{_digest(str(self._source.parent))}"
        chosen = numba.config.CACHE_DIR  # type: ignore[attr-defined]
        yield Path(chosen, own_name) if chosen else self._source.parent / "__pycache__"

        from platformdirs import user_cache_path  # Most processes never get here.

        with suppress(RuntimeError):  # The user has no home.
            yield user_cache_path("numba", appauthor=False) / own_name

    def _name(self, stamp: str, signature: Any, codegen: Any) -> str:
        processor = codegen.magic_tuple()
        arguments = [_describe_type(argument) for argument in signature]
        return f"{self._prefix}.{stamp}.{_digest((processor, arguments))}.nbc"

    def _remove_outdated(self, folder: Path, stamp: str) -> None:
        for path in folder.glob(f"{self._prefix}.*.nbc"):
            if stamp not in path.name:
                with suppress(OSError):
                    path.unlink()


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
