"""Open local files: reading at an offset, read-ahead, locks, and the process's limit on descriptors."""

import errno
import os
import shutil
import stat
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from patchwell.fs import system

_MOST_OPEN_FILES = 1024
_FEW_OPEN_FILES = 8
# After a read that had to wait for the disk, so many further ones announce their ranges first.
_ANNOUNCED_READS = 32

# Those of every `OpenFile`.
_descriptors: set[int] = set()


def refuse_special_file(mode: int) -> None:
    """Raise `OSError` for the `st_mode` of a named pipe, a socket or a device, whose reading may never end."""
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise OSError(errno.ESPIPE, "it is a pipe, a socket or a device; give an ordinary file")


def open_ordinary(path: str | Path, flags: int, mode: int = 0o666) -> int:
    """Open a file as `os.open` does, but raise `OSError` for a special one. It serves as the `opener` of `open`."""
    # Opening a named pipe would wait for its other end.
    with suppress(FileNotFoundError):
        refuse_special_file(os.stat(path).st_mode)  # noqa: PTH116
    return system.open_descriptor(path, flags, mode)


class OpenFile:
    """A file that stays open until the last reference to it goes. Its methods raise `OSError`.

    It has no position, so threads and forked processes can share it.
    """

    def __init__(self, path: Path, *, writable: bool = False) -> None:
        """Open a file. A writable one is made if it is absent, for its owner's eyes only."""
        flags = os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY
        self.descriptor = open_ordinary(path, flags, 0o600)
        self._path = path
        if writable:
            system.allow_holes(self.descriptor)
        _descriptors.add(self.descriptor)
        # At exit, a daemon thread may still be reading.
        weakref.finalize(self, _close, self.descriptor).atexit = False

    def length(self) -> int:
        """Return its present size in bytes."""
        return os.fstat(self.descriptor).st_size

    def free_bytes(self) -> int:
        """Return the room that is left on its disk."""
        return shutil.disk_usage(self._path.parent).free

    def read_at(self, start: int, length: int) -> bytes:
        """Read up to `length` bytes. The result is empty only at the end of the file."""
        return system.read_at(self.descriptor, start, length)

    def write_at(self, start: int, data: bytes | memoryview) -> None:
        """Write bytes, without syncing them."""
        system.write_at(self.descriptor, start, data)


def _close(descriptor: int) -> None:
    _descriptors.discard(descriptor)
    os.close(descriptor)


def is_short_of_files(held: int) -> bool:
    """Whether a reader or a batch that holds so many files should let some go, to keep the process in its bound."""
    return held >= _FEW_OPEN_FILES and is_near_bound()


def is_near_bound() -> bool:
    """Whether the process has about as many files open as it may."""
    if len(_descriptors) < _FEW_OPEN_FILES:
        return False
    limit = system.most_open_files()
    bound = _MOST_OPEN_FILES
    if limit is not None:
        bound = min(limit // 4, bound)  # The trainer needs some too.
    # Other threads may still hold a few that were evicted.
    margin = min(bound // 2, 6 * _FEW_OPEN_FILES)
    return len(_descriptors) >= bound - margin


class ReadAhead:
    """Announces a batch's ranges to the system, so that the disk fetches them all at once, and no more than them.

    On cached data that would only cost time, so it stops once reads no longer reach the disk.
    """

    def __init__(self) -> None:
        self._reads_to_announce = 2

    @contextmanager
    def around(self, list_ranges: Callable[[], Iterable[tuple[int, int, int]]]) -> Iterator[None]:
        """Watch one read. `list_ranges` gives its (descriptor, start, length) ranges, and is called only if needed."""
        before = system.disk_reads()
        if self._reads_to_announce > 0:
            with suppress(OSError):
                system.announce_reads(list_ranges)
        yield
        if system.disk_reads() == before:
            self._reads_to_announce -= 1
        else:
            self._reads_to_announce = _ANNOUNCED_READS


@contextmanager
def exclusive_lock(file: IO[Any]) -> Iterator[None]:
    """Lock an open file against all others who lock it, without waiting. The lock ends if the process does.

    Raises:
        BlockingIOError: Another holds the lock.
        UnsupportedError: The file system has no locks.
        OSError: Locking failed for another reason.
    """
    system.lock(file)
    try:
        yield
    finally:
        system.unlock(file)
