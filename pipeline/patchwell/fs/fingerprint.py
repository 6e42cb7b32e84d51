"""Telling whether a source has changed, and when, without reading it."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from patchwell.errors import is_passing
from patchwell.fs.backend import Status
from patchwell.fs.open_files import refuse_special_file
from patchwell.fs.paths import Location, is_local
from patchwell.fs.system.names import IS_WINDOWS, with_forward_slashes

FileStatus = os.stat_result | Status


class Stamp(NamedTuple):
    """The state of a file, or of a folder's files together."""

    digest: int
    size: int
    # The latest modification, in seconds since 1970.
    modified: float


def fingerprint(path: Location, members: Sequence[str] = (), without: str = "") -> Stamp:
    """Stamp a file or a folder by its place, and by the name, size and revision of each file.

    The digest goes into items' keys, so the text that it is made from must never change.

    Args:
        path: A file or a folder.
        members: If given, only these files of the folder count.
        without: A folder inside it that doesn't count.

    Raises:
        OSError: One of the files can't be looked up, or is a pipe, a socket or a device.
    """
    place = os.path.realpath(path) if is_local(path) else str(path)
    return _stamp(path, place, _statuses(path, members), without)


class Stamper:
    """Takes the fingerprints of many files in one go, in which it follows the links of each folder only once."""

    def __init__(self) -> None:
        self._real_folders: dict[str, str] = {}

    def fingerprint(self, path: Location, members: Sequence[str] = (), without: str = "") -> Stamp:
        """Return what the function `fingerprint` does."""
        status = plain_status(path)
        return self.of_plain_file(path, status) if status else fingerprint(path, members, without)

    def of_plain_file(self, path: Location, status: os.stat_result) -> Stamp:
        """Return the fingerprint of a file that has this `plain_status`."""
        folder, slash, name = str(path).rpartition("/")
        if folder + slash not in self._real_folders:
            self._real_folders[folder + slash] = os.path.realpath(folder + slash).rstrip("/")
        return _stamp(path, f"{self._real_folders[folder + slash]}/{name}", [("", status)], "")


def plain_status(path: Location) -> os.stat_result | None:
    """Return the status of an ordinary local file whose real path ends in its own name, and None for anything else.

    A link has another name, and on Windows any file may have.
    """
    if IS_WINDOWS or not is_local(path):
        return None
    status = os.lstat(path)
    return status if stat.S_ISREG(status.st_mode) else None


def _stamp(path: Location, place: str, statuses: Iterable[tuple[str, FileStatus]], without: str) -> Stamp:
    digest = xxhash.xxh3_64(os.fsencode(place))
    size = 0
    modified = 0.0
    for name, status in statuses:
        if without and name.startswith(f"{without}/"):
            continue
        if isinstance(status, os.stat_result):
            refuse_special_file(status.st_mode)
        digest.update(os.fsencode(f"\0{name}\0{status.st_size}\0{_revision(status)}"))
        size += status.st_size
        modified = max(modified, status.st_mtime)
    if not modified:  # An empty folder has only its own time.
        modified = path.stat().st_mtime
    return Stamp(digest.intdigest(), size, modified)


def file_stamp(path: Location) -> str:
    """Return a text that changes when one file is rewritten. Stored links hold it, so its form must never change."""
    status = path.stat()
    return f"{status.st_size} {_revision(status)}"


def files_below(folder: Location, takes: Callable[[str], bool]) -> Iterator[tuple[str, FileStatus]]:
    """Yield the path below a folder and the status of each file whose own name `takes` accepts, in sorted order."""
    if is_local(folder):
        paths: list[str] = []
        for parent, _, names in os.walk(folder, onerror=_raise_if_passing, followlinks=True):
            paths.extend(
                with_forward_slashes(os.path.relpath(Path(parent, name), folder)) for name in names if takes(name)
            )
        return ((path, (folder / path).stat()) for path in sorted(paths))
    statuses = folder.entries(deep=True)
    return ((path, statuses[path]) for path in sorted(statuses) if takes(path.rpartition("/")[2]))


def _statuses(path: Location, members: Sequence[str]) -> Iterator[tuple[str, FileStatus]]:
    if not path.is_dir():
        yield "", path.stat()
    elif members:
        for name in members:
            yield name, (path / name).stat()
    else:
        yield from files_below(path, is_content)


def is_content(name: str) -> bool:
    """Hidden files don't count, except for zarr's metadata, such as `.zarray`."""
    return not name.startswith(".") or name.startswith(".z")


def _revision(status: FileStatus) -> str:
    """Return what changes when a file is rewritten: its ETag if it has one, or else its modification time."""
    if isinstance(status, os.stat_result):
        return str(status.st_mtime_ns)
    return status.etag or f"{status.st_mtime:.3f}"


def _raise_if_passing(error: OSError) -> None:
    if is_passing(error):
        raise error
