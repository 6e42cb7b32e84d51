"""The calls of Windows that Python doesn't wrap, under Microsoft's names. Each fails with `OSError`."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.wintypes import BOOL, DWORD, HANDLE, LARGE_INTEGER, LPCWSTR, LPVOID
from pathlib import Path
from typing import Any

assert sys.platform == "win32"  # Type checkers on other systems stop here.

DELETE = 0x10000
FILE_READ_ATTRIBUTES = 0x80
FILE_GENERIC_READ = 0x120089
FILE_GENERIC_WRITE = 0x120116
FILE_BASIC_INFO = 0
FSCTL_SET_SPARSE = 0x900C4
ERROR_SHARING_VIOLATION = 32
ERROR_HANDLE_EOF = 38

_SHARE_EVERYTHING = 7
_OPEN_EXISTING = 3
# Without it, a folder can't be opened.
_FILE_FLAG_BACKUP_SEMANTICS = 0x2000000
_INVALID_HANDLE_VALUE = HANDLE(-1).value

kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
# The C runtime whose descriptors Python uses.
ucrtbase = ctypes.CDLL("ucrtbase")


class Overlapped(ctypes.Structure):
    """Says where a read or a write starts."""

    _fields_ = (("Internal", LPVOID), ("InternalHigh", LPVOID), ("Offset", ctypes.c_uint64), ("hEvent", HANDLE))


class FileBasicInfo(ctypes.Structure):
    """A file's times, in steps of 100 ns."""

    _fields_ = (
        ("CreationTime", LARGE_INTEGER),
        ("LastAccessTime", LARGE_INTEGER),
        ("LastWriteTime", LARGE_INTEGER),
        ("ChangeTime", LARGE_INTEGER),
        ("FileAttributes", DWORD),
    )


def _checked(result: int | None, *_: object) -> int:
    if not result or result == _INVALID_HANDLE_VALUE:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _declare(name: str, result: Any, *arguments: Any) -> Any:
    function: Any = kernel32[name]
    function.restype = result
    function.argtypes = arguments
    function.errcheck = _checked
    return function


CreateFile = _declare("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
CloseHandle = _declare("CloseHandle", BOOL, HANDLE)
ReadFile = _declare("ReadFile", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
WriteFile = _declare("WriteFile", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
DeviceIoControl = _declare("DeviceIoControl", BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID, DWORD, LPVOID, LPVOID)
GetFileInformationByHandleEx = _declare("GetFileInformationByHandleEx", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD)


@contextmanager
def opened(path: str | Path, access: int) -> Iterator[int]:
    """Yield a handle to a file or folder that exists, without denying others anything."""
    handle = CreateFile(str(path), access, _SHARE_EVERYTHING, None, _OPEN_EXISTING, _FILE_FLAG_BACKUP_SEMANTICS, None)
    try:
        yield handle
    finally:
        CloseHandle(handle)


def has_long_paths() -> bool:
    """Whether this process may use paths of 260 characters and more."""
    is_enabled = getattr(ctypes.WinDLL("ntdll"), "RtlAreLongPathsEnabled", None)
    if is_enabled is None:
        return False
    is_enabled.restype = ctypes.c_bool
    return bool(is_enabled())
