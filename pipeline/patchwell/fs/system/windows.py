"""Files and memory on Windows. `posix` says what each function does, and the comments here say what differs."""

import ctypes
import errno
import mmap
import msvcrt
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from ctypes.wintypes import DWORD
from multiprocessing import reduction
from pathlib import Path
from typing import IO, Any

import numpy as np

from patchwell.fs.system import win32
from patchwell.fs.system.holding import patiently

assert sys.platform == "win32"  # Type checkers on other systems stop here.

# Without O_BINARY, line ends are rewritten and the byte 26 ends the file.
READ_FLAGS = os.O_RDONLY | os.O_BINARY
# The documentation of `MapViewOfFile` says that a view needn't be coherent with `WriteFile`.
MAPPINGS_SHOW_WRITES = False

_MOST_BYTES_AT_ONCE = 2**30
# That of the C runtime's table.
_MOST_DESCRIPTORS = 8192
# A file can't be opened in the instant in which it is replaced.
_OPEN_SECONDS = 0.2
_REPLACE_SECONDS = 10.0
# Others can't even read the bytes that are locked, so the lock is on one far past the end.
_LOCKED_BYTE = 2**30
# Windows counts steps of 100 ns from 1601.
_TICKS_BEFORE_1970 = 116_444_736 * 10**9


def open_descriptor(path: str | Path, flags: int, mode: int) -> int:
    def attempt() -> int:
        try:
            return os.open(path, flags | os.O_BINARY, mode)
        except PermissionError:
            if Path(path).is_dir():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path)) from None
            raise

    return patiently(attempt, _OPEN_SECONDS)


def read_at(descriptor: int, start: int, length: int) -> bytes:
    buffer = memoryview(bytearray(min(length, _MOST_BYTES_AT_ONCE)))
    return bytes(buffer[: read_into(descriptor, start, buffer)])


def read_into(descriptor: int, start: int, buffer: memoryview) -> int:
    try:
        return _transfer(win32.ReadFile, descriptor, start, buffer)
    except OSError as error:
        if error.winerror != win32.ERROR_HANDLE_EOF:
            raise
        return 0


def write_at(descriptor: int, start: int, data: bytes | memoryview) -> int:
    return _transfer(win32.WriteFile, descriptor, start, data)


def _transfer(function: Any, descriptor: int, start: int, buffer: bytes | memoryview) -> int:
    """The call is told its own offset, so threads can share a handle although each moves its position."""
    values = np.frombuffer(buffer, np.uint8)[:_MOST_BYTES_AT_ONCE]
    done = DWORD()
    place = win32.Overlapped(Offset=start)
    function(msvcrt.get_osfhandle(descriptor), values.ctypes.data, len(values), ctypes.byref(done), ctypes.byref(place))
    return done.value


def allow_holes(descriptor: int) -> None:
    # NTFS would otherwise write zeros all the way up to each new offset.
    handle = msvcrt.get_osfhandle(descriptor)
    with suppress(OSError):  # FAT has no holes.
        win32.DeviceIoControl(handle, win32.FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(DWORD()), None)


def change_time(path: str | Path, status: os.stat_result | None = None) -> int:
    # Here `st_ctime` is the time of creation.
    times = win32.FileBasicInfo()
    with win32.opened(path, win32.FILE_READ_ATTRIBUTES) as handle:
        win32.GetFileInformationByHandleEx(handle, win32.FILE_BASIC_INFO, ctypes.byref(times), ctypes.sizeof(times))
    return (int(times.ChangeTime) - _TICKS_BEFORE_1970) * 100


def most_open_files() -> int | None:
    return _MOST_DESCRIPTORS


def announce_reads(list_ranges: Callable[[], Iterable[tuple[int, int, int]]]) -> None:
    """Windows takes no such advice about a file."""


def disk_reads() -> int:
    return 0


def start_writing(descriptor: int, start: int, length: int) -> None:
    """Windows starts by itself."""


def sync_folder(folder: Path) -> None:
    """Windows documents no way to sync a folder. NTFS keeps changes of names in its journal."""


def replace(new: Path, old: Path) -> None:
    # This is refused while anyone has either file open.
    patiently(lambda: new.replace(old), _REPLACE_SECONDS)


def is_in_use(folder: Path) -> bool:
    return any(_is_held(Path(parent, name)) for parent, _, names in os.walk(folder) for name in names)


def _is_held(file: Path) -> bool:
    """Ask for the right to delete a file, and don't use it."""
    try:
        with win32.opened(file, win32.DELETE):
            return False
    except OSError as error:
        return error.winerror == win32.ERROR_SHARING_VIOLATION


def lock(file: IO[Any]) -> None:
    # portalocker would lock the file's content, which zarr tools and a second `patchwell serve` have to read.
    try:
        _set_lock(file.fileno(), msvcrt.LK_NBLCK)
    except PermissionError:
        raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None


def unlock(file: IO[Any]) -> None:
    _set_lock(file.fileno(), msvcrt.LK_UNLCK)


def _set_lock(descriptor: int, mode: int) -> None:
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
    try:
        msvcrt.locking(descriptor, mode, 1)
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)


def nameless_file() -> int:
    with tempfile.TemporaryFile(prefix="patchwell-") as file:
        return os.dup(file.fileno())


def for_child(descriptor: int) -> Any:
    return reduction.DupHandle(msvcrt.get_osfhandle(descriptor), win32.FILE_GENERIC_READ | win32.FILE_GENERIC_WRITE)


def from_parent(handed: Any) -> int:
    return msvcrt.open_osfhandle(handed.detach(), os.O_NOINHERIT)


def map_for_reading(descriptor: int, length: int) -> tuple[int, Callable[[], object]]:
    # The mapping has a handle of its own, which is no descriptor.
    try:
        memory = mmap.mmap(descriptor, length, access=mmap.ACCESS_READ)
    except ValueError as error:  # The file has shrunk.
        raise OSError(str(error)) from error
    return np.frombuffer(memory, np.uint8).ctypes.data, memory.close


def private_pages(length: int) -> mmap.mmap:
    return mmap.mmap(-1, length)
