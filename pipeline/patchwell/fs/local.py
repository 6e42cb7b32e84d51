"""The backend for a disk. Whatever it writes is synced, so that a power failure can't leave half a dataset."""

import os
import secrets
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import IO

from patchwell.fs import system
from patchwell.fs.backend import Backend, NewFile, Status
from patchwell.fs.open_files import open_ordinary

# How the name of a file ends until it is finished.
STAGED = ".staged"
_BUFFER_BYTES = 2**20
# The disk is set to work on a new file after every so many bytes, while the next are still being made.
_WRITE_BEHIND_BYTES = 2**23


def unique_suffix() -> str:
    """Return eight random hex digits, which keep the names that different runs and attempts choose apart."""
    return secrets.token_hex(4)


class LocalBackend(Backend[Path]):
    """Files on a disk or a mounted network file system."""

    concurrency = 1

    def status(self, path: Path) -> Status:
        found = path.stat()
        return Status(stat.S_ISDIR(found.st_mode), found.st_size, found.st_mtime)

    def names(self, folder: Path) -> list[str]:
        return os.listdir(folder)  # noqa: PTH208

    def sizes_below(self, folder: Path) -> dict[str, int]:
        sizes = {}
        for parent, _, names in os.walk(folder, onerror=_raise_unless_absent):
            for name in names:
                path = Path(parent, name)
                sizes[path.relative_to(folder).as_posix()] = path.stat().st_size
        return sizes

    def free_bytes(self, path: Path) -> int:
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        return shutil.disk_usage(nearest).free

    def read(self, path: Path) -> bytes:
        with open(path, "rb", opener=open_ordinary) as file:
            return file.read()

    def write(self, path: Path, data: bytes | memoryview) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb", opener=open_ordinary) as file:
            file.write(data)
            _sync(file)

    def new_file(self, path: Path) -> NewFile:
        return _StagedFile(path)

    def copy(self, old: Path, new: Path) -> None:
        new.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(old, new)
        except OSError:  # Not every file system has hard links.
            with old.open("rb") as source, new.open("wb") as target:
                shutil.copyfileobj(source, target)
                _sync(target)

    def swap(self, path: Path, expected: bytes | None, data: bytes, staging: Path) -> bool:
        # A lock on a disk can't be lost, so its holder needn't compare.
        self.sync_folder(path.parent)
        self.write(staging, data)
        system.replace(staging, path)
        self.sync_folder(path.parent)
        return True

    def remove(self, path: Path) -> None:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()

    def sync_folder(self, folder: Path) -> None:
        system.sync_folder(folder)


LOCAL = LocalBackend()


class _StagedFile(NewFile):
    """It is written under a name of its own and then renamed, so two attempts at one task can't mix their bytes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._staged = path.with_name(f"{path.name}.{unique_suffix()}{STAGED}")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._staged.open("wb", buffering=_BUFFER_BYTES)
        self._handed_over = 0
        self._waiting = 0

    def write(self, data: bytes | memoryview) -> None:
        self._waiting += self._file.write(data)
        if self._waiting >= _WRITE_BEHIND_BYTES:
            self._file.flush()
            system.start_writing(self._file.fileno(), self._handed_over, self._waiting)
            self._handed_over += self._waiting
            self._waiting = 0

    def finish(self) -> None:
        _sync(self._file)
        self._file.close()  # Windows renames no open file.
        system.replace(self._staged, self._path)

    def close(self) -> None:
        with suppress(OSError):  # Only an unfinished file has anything left to write.
            self._file.close()
        with suppress(OSError):
            self._staged.unlink()


def _raise_unless_absent(error: OSError) -> None:
    """A folder that can't be listed must not look empty."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
