"""Listing, reading, writing and removing files, on a disk or behind a URL.

These functions raise a `DatasetError` that names the file, unless they say otherwise.
"""

import errno
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from patchwell.fs import system
from patchwell.fs.backend import Backend, NewFile
from patchwell.fs.failures import reading, writing
from patchwell.fs.local import LOCAL, STAGED
from patchwell.fs.local import unique_suffix as unique_suffix
from patchwell.fs.open_files import open_ordinary, refuse_special_file
from patchwell.fs.paths import Location, is_local, path_below
from patchwell.fs.ranges import WORKING_BYTES
from patchwell.fs.remote import REMOTE
from patchwell.fs.retrying import retried
from patchwell.fs.system.globbing import glob as local_glob

Job = TypeVar("Job")
Result = TypeVar("Result")

# A file system commits the syncs that are waiting together.
_SYNCS_AT_ONCE = 16


def _backend(path: Location) -> Backend[Any]:
    return LOCAL if is_local(path) else REMOTE


def _ask(path: Location, question: Callable[[Any], Result]) -> Result:
    """Call a backend's method that only reads. Behind a URL, it is repeated after a passing fault."""
    if is_local(path):
        return question(path)
    return retried(lambda: question(path))


def each(root: Location, function: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
    """Map a function that handles small files below `root`. Behind a URL, several calls run at a time."""
    concurrency = _backend(root).concurrency
    if concurrency == 1:
        return list(map(function, jobs))
    with ThreadPoolExecutor(concurrency, "patchwell-request") as pool:
        return list(pool.map(function, jobs))


def has_folders(path: Location) -> bool:
    """Whether the folders at this place can be seen and listed, which over HTTP they can't."""
    return is_local(path) or REMOTE.has_folders(path)


def size_of(path: Location) -> int | None:
    """Return a file's size in bytes, or None if there is no such file."""
    with reading(path), suppress(FileNotFoundError, NotADirectoryError):
        return _ask(path, _backend(path).status).st_size
    return None


def modified(path: Location) -> float:
    """Return when a file was last written, in seconds since 1970."""
    with reading(path):
        return _ask(path, _backend(path).status).st_mtime


def children(folder: Location) -> list[str]:
    """Return the sorted names in a folder. An absent folder has none."""
    with reading(folder), suppress(FileNotFoundError, NotADirectoryError):
        return sorted(_ask(folder, _backend(folder).names))
    return []


def sizes_below(folder: Location) -> dict[str, int]:
    """Return the size of every file at any depth, by its path below the folder."""
    with reading(folder):
        return _ask(folder, _backend(folder).sizes_below)


def unshared_bytes(folder: Location) -> int:
    """Return the room that removing a folder would free. A file that has a hard link elsewhere frees none."""
    sizes = sizes_below(folder)
    if not is_local(folder):
        return sum(sizes.values())
    with reading(folder):
        return sum(size for path, size in sizes.items() if (folder / path).stat().st_nlink == 1)


def children_holding(folder: Location, file: str) -> set[str]:
    """Return the names of the subfolders in which this file exists and isn't empty."""
    if is_local(folder):
        return {name for name in children(folder) if size_of(folder / name / file)}
    # One listing of everything is quicker than a request for each subfolder.
    names = set()
    for path, size in sizes_below(folder).items():
        name, _, below = path.partition("/")
        if size and below == file:
            names.add(name)
    return names


def free_bytes(path: Location) -> int | None:
    """Return the room for new files at a path that needn't exist yet, or None for a URL. Raises `OSError`."""
    return _backend(path).free_bytes(path)


def read_file(path: Location) -> bytes:
    """Read a whole file. This raises `OSError`, so that one `reading` can cover both it and the parsing."""
    return _ask(path, _backend(path).read)


def write_file(path: Location, data: bytes | memoryview) -> None:
    """Write a file through to the disk, making its folders."""
    with writing(path):
        _backend(path).write(path, data)


def new_file(path: Location) -> NewFile:
    """Start a file that appears whole once it is finished, or not at all. This and its methods raise `OSError`."""
    return _backend(path).new_file(path)


def link_or_copy(old: Location, new: Location) -> None:
    """Give a file that never changes a second name on the same file system."""
    assert is_local(old) == is_local(new)
    with writing(new):
        _backend(new).copy(old, new)


def swap(path: Location, expected: bytes | None, data: bytes, *, staging: Location) -> bool:
    """Replace a file in one step. The caller holds the writer's lock.

    Args:
        path: The file to replace.
        expected: What the file held when it was last read, or None if it was absent. Behind a URL the lock can be lost,
            so there the file is replaced only if that is still so.
        data: The new content.
        staging: On a disk, the name that the new content has until it is whole.

    Returns:
        Whether the file was replaced.

    Raises:
        OSError: It can't be written.
    """
    return _backend(path).swap(path, expected, data, staging)


def remove(path: Location) -> None:
    """Remove a file or a whole folder, if it is there."""
    with writing(path), suppress(FileNotFoundError):
        _backend(path).remove(path)


def is_in_use(folder: Location) -> bool:
    """Whether some program has a file in a folder open, on a system that then won't delete it. Only Windows won't."""
    return is_local(folder) and system.is_in_use(folder)


def sync_folder(folder: Location) -> None:
    """Make the names in a folder durable, as syncing a file does for its bytes."""
    with writing(folder):
        _backend(folder).sync_folder(folder)


def seal_tree(top: Location) -> None:
    """Make all the names in a tree durable, after removing the files that killed attempts left unfinished."""
    if not is_local(top):
        return
    folders = []
    for folder, _, names in os.walk(top):
        for name in names:
            if name.endswith(STAGED):
                remove(Path(folder, name))
        folders.append(Path(folder))
    with ThreadPoolExecutor(_SYNCS_AT_ONCE, "patchwell-sync") as pool:
        list(pool.map(sync_folder, folders))
    sync_folder(top.parent)


# The rest serve sources. They raise `OSError`, and within `url.remembering` they share its listings.


def read_source(path: Location) -> bytes:
    """Read a whole file, with a single attempt."""
    return _backend(path).read(path)


def open_source(path: Location) -> BinaryIO:
    """Open a file for reading, without ever waiting for a named pipe."""
    if is_local(path):
        return open(path, "rb", opener=open_ordinary)
    return path.open("rb")


def entries(folder: Location) -> dict[str, bool]:
    """Return each name in a folder, and whether it is a folder's, without a look at each."""
    if is_local(folder):
        with os.scandir(folder) as found:
            return {entry.name: _is_folder(entry) for entry in found}
    return {name: status.is_folder for name, status in folder.entries().items()}


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A loop of links counts as a file, so that it is one bad input and doesn't spoil its folder's listing."""
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        return False


def glob(folder: Location, pattern: str) -> list[str]:
    """Return the paths below a folder that match a shell's pattern, in which `**` stands for any folders."""
    if is_local(folder):
        return local_glob(folder, pattern)
    return [path_below(folder, match) for match in folder.glob(pattern)]


def path_or_file(path: Location) -> Path | BinaryIO:
    """Return what to hand a library that takes either: a local path as it is, or an open remote file."""
    if not is_local(path):
        return path.open("rb")
    refuse_special_file(path.stat().st_mode)
    return path


def working_bytes(path: Location) -> int:
    """Return the most memory that an open file takes, beyond what is read from it."""
    return 0 if is_local(path) else WORKING_BYTES
