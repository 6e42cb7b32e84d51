"""Files and memory on Linux and macOS. A call that only one of them has is looked for when it is needed.

The docstrings here hold for `windows` too. Every function fails with `OSError`.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from multiprocessing import reduction
from pathlib import Path
from typing import IO, Any

from patchwell.fs.failures import UnsupportedError

assert sys.platform != "win32"  # Type checkers on Windows stop here.

# The flags of `os.open` that read bytes as they are, and never wait for the other end of a named pipe.
READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK
# Whether a file's mapping is sure to show what `write_at` has written since it was mapped.
MAPPINGS_SHOW_WRITES = True

# macOS refuses a read or a write of 2 GiB, where Linux cuts it short.
_MOST_BYTES_AT_ONCE = 2**30
_SYNC_FILE_RANGE_WRITE = 2
_MFD_CLOEXEC = 1
_MAP_FAILED = ctypes.c_void_p(-1).value

# Python's own mappings would each hold a second file descriptor.
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def open_descriptor(path: str | Path, flags: int, mode: int) -> int:
    """Open a file as `os.open` does. Its bytes are never translated."""
    return os.open(path, flags, mode)


def read_at(descriptor: int, start: int, length: int) -> bytes:
    """Read up to `length` bytes, whatever the file's position. The result is empty only at the end of the file."""
    return os.pread(descriptor, min(length, _MOST_BYTES_AT_ONCE), start)


def read_into(descriptor: int, start: int, buffer: memoryview) -> int:
    """Read as `read_at` does, but into a flat buffer of bytes. Return how many came."""
    return os.preadv(descriptor, [buffer[:_MOST_BYTES_AT_ONCE]], start)


def write_at(descriptor: int, start: int, data: bytes | memoryview) -> int:
    """Write bytes, whatever the file's position, and return how many were taken."""
    return os.pwrite(descriptor, memoryview(data)[:_MOST_BYTES_AT_ONCE], start)


def allow_holes(descriptor: int) -> None:
    """Let the stretches of a file that are never written take no room, if its disk can. Here they always may."""


def change_time(path: str | Path, status: os.stat_result | None = None) -> int:
    """Return when a file was last touched in any way, in nanoseconds since 1970. This time can't be put back.

    `status` may save a system call, if the caller has just taken it.
    """
    return (status or Path(path).stat()).st_ctime_ns


def most_open_files() -> int | None:
    """Return how many descriptors the process may have, or None if there is no limit. On macOS it is often 256."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return None if limit == resource.RLIM_INFINITY else limit


def announce_reads(list_ranges: Callable[[], Iterable[tuple[int, int, int]]]) -> None:
    """Have the disk start on some (descriptor, start, length) ranges. Only Linux does, and only it lists them."""
    if hasattr(os, "posix_fadvise"):
        for descriptor, start, length in list_ranges():
            os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_WILLNEED)


def disk_reads() -> int:
    """Return a count that rises whenever this thread waits for a disk. It stays 0 where `announce_reads` is idle."""
    if not hasattr(resource, "RUSAGE_THREAD"):
        return 0
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_majflt


def start_writing(descriptor: int, start: int, length: int) -> None:
    """Have the disk start on a range that was written, so that a later sync waits less. Only Linux does."""
    if hasattr(_libc, "sync_file_range"):  # If it fails, so will the sync.
        _libc.sync_file_range(descriptor, ctypes.c_int64(start), ctypes.c_int64(length), _SYNC_FILE_RANGE_WRITE)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable, and with them the files that were synced before."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        # On macOS, `fsync` leaves data in the drive's cache. This empties all of it, so files don't each need it.
        if hasattr(fcntl, "F_FULLFSYNC"):
            with suppress(OSError):  # Network file systems may lack it.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def replace(new: Path, old: Path) -> None:
    """Rename a closed file in one step, over any that has the name."""
    new.replace(old)


def is_in_use(folder: Path) -> bool:
    """Whether a file at any depth is held in a way that keeps it from being deleted. Here none ever is."""
    return False


def lock(file: IO[Any]) -> None:
    """Lock an open file against all others who lock it, without waiting. They can still read it.

    portalocker takes a BSD `flock`, as every release of Patchwell has, so different releases exclude each other.

    Raises:
        BlockingIOError: Another holds the lock.
        UnsupportedError: The file system has no locks.
    """
    import portalocker  # It is slow to import, and readers take no lock.

    try:
        portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
    except portalocker.AlreadyLocked:
        raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None
    except portalocker.LockException as error:
        number = getattr(error.__cause__, "errno", errno.EIO)
        # The last two are one number on Linux, and two on macOS.
        if number in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP):
            raise UnsupportedError("its file system has no locks") from error
        raise OSError(number, os.strerror(number)) from error


def unlock(file: IO[Any]) -> None:
    """Release a lock. Closing alone wouldn't if the process has forked meanwhile."""
    import portalocker

    portalocker.unlock(file)


def nameless_file() -> int:
    """Return the descriptor of a new file that goes when its last user closes it."""
    # This needs no writable folder. conda-forge's Python is built without `os.memfd_create`.
    if hasattr(_libc, "memfd_create"):
        descriptor: int = _libc.memfd_create(b"patchwell", _MFD_CLOEXEC)
        if descriptor >= 0:
            return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def for_child(descriptor: int) -> Any:
    """Return what to pickle for a process that is being spawned, so that it gets an open file."""
    return reduction.DupFd(descriptor)


def from_parent(handed: Any) -> int:
    """Turn what `for_child` made into a descriptor of this process."""
    return int(handed.detach())


def map_for_reading(descriptor: int, length: int) -> tuple[int, Callable[[], object]]:
    """Map the start of a file. Return its address, and the function that ends the mapping."""
    address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if not address or address == _MAP_FAILED:
        raise OSError("the file can't be mapped")
    return address, partial(_libc.munmap, address, length)


def private_pages(length: int) -> mmap.mmap:
    """Take memory straight from the system. malloc would keep what each epoch's threads free, and so seem to leak."""
    memory = mmap.mmap(-1, length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
