"""Reading files from compiled code, without the GIL. A file is given by its descriptor, on every system."""

import ctypes
import mmap
import os
import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
# macOS refuses a read of 2 GiB, and Windows counts in 32 bits.
_MOST_BYTES_AT_ONCE = 2**30
_SEEK_END = os.SEEK_END


def _pread(typing_context: Any, file: Any, address: Any, length: Any, start: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        file, address, length, start = arguments
        most = _INT64(_MOST_BYTES_AT_ONCE)
        length = builder.select(builder.icmp_signed("<", length, most), length, most)
        return _emit_read(builder, file, address, length, start)

    return types.int64(types.intc, types.int64, types.int64, types.int64), emit


def _file_length(typing_context: Any, file: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_length(builder, *arguments)

    return types.int64(types.intc), emit


def _drop_pages(typing_context: Any, address: Any, length: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _emit_drop(builder, *arguments)

    return types.none(types.int64, types.int64), emit


# pread(file, address, length, start) reads up to `length` bytes, and returns how many. Below 1, it has failed.
pread: Any = intrinsic(_pread)
# file_length(file) returns the present size in bytes, or -1.
file_length: Any = intrinsic(_file_length)
# drop_pages(address, length) takes whole pages of a mapped file out of the process's memory. They stay in the system's
# cache, and can be read again. It must never be given other memory, which Linux would wipe.
drop_pages: Any = intrinsic(_drop_pages)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


if sys.platform == "win32":
    from patchwell.fs.system.win32 import kernel32, ucrtbase

    # Left to itself, LLVM might find another C runtime than Python's, which has other descriptors.
    for _library, _name in (
        (ucrtbase, "_get_osfhandle"),
        (kernel32, "ReadFile"),
        (kernel32, "GetFileSizeEx"),
        (kernel32, "VirtualUnlock"),
    ):
        binding.add_symbol(_name, ctypes.cast(_library[_name], ctypes.c_void_p).value)

    def _emit_read(builder: Any, file: Any, address: Any, length: Any, start: Any) -> Any:
        handle = _call(builder, "_get_osfhandle", _INT64, file)
        # An OVERLAPPED has four words, and the third is the offset.
        words = cgutils.pack_array(builder, [_INT64(0), _INT64(0), start, _INT64(0)])
        place = cgutils.alloca_once_value(builder, words)
        received = cgutils.alloca_once_value(builder, _INT32(0))
        succeeded = _call(builder, "ReadFile", _INT32, handle, address, builder.trunc(length, _INT32), received, place)
        count = builder.zext(builder.load(received), _INT64)
        return builder.select(cgutils.is_true(builder, succeeded), count, _INT64(-1))

    def _emit_length(builder: Any, file: Any) -> Any:
        handle = _call(builder, "_get_osfhandle", _INT64, file)
        length = cgutils.alloca_once(builder, _INT64)
        succeeded = _call(builder, "GetFileSizeEx", _INT32, handle, length)
        return builder.select(cgutils.is_true(builder, succeeded), builder.load(length), _INT64(-1))

    def _emit_drop(builder: Any, address: Any, length: Any) -> None:
        # Given pages that aren't locked, it reports a failure and takes them out of the working set.
        _call(builder, "VirtualUnlock", _INT32, address, length)

else:

    def _emit_read(builder: Any, file: Any, address: Any, length: Any, start: Any) -> Any:
        return _call(builder, "pread", _INT64, file, address, length, start)

    def _emit_length(builder: Any, file: Any) -> Any:
        return _call(builder, "lseek", _INT64, file, _INT64(0), _INT32(_SEEK_END))

    def _emit_drop(builder: Any, address: Any, length: Any) -> None:
        _call(builder, "madvise", _INT32, address, length, _INT32(mmap.MADV_DONTNEED))
