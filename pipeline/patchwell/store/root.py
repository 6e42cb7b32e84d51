"""A dataset's root: the one file that is ever replaced, and the lock that guards it."""

import fcntl
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from patchwell.errors import DatasetError
from patchwell.store import files
from patchwell.store.parts import PARTS

FORMAT = 1
VERSIONS = "versions"
VERSION_NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{8}")

# A zarr group like any other, so that zarr tools meet no stray file. Its metadata file carries the lock.
_LOCK = "lock"
_NEXT_ROOT = "next-root"


def is_dataset(root: Path) -> bool:
    try:
        return "format" in files.read_attributes(root)
    except DatasetError:
        return False


def current_version(root: Path) -> str | None:
    """The name of the published version, or None before the first. Raises unless `root` is a dataset."""
    if not is_dataset(root):
        if (root / _LOCK).is_dir() and (root / VERSIONS).is_dir():
            files.read_attributes(root)  # It was a dataset, so say what is wrong with it.
        cause = "it is not a Patchwell dataset" if root.exists() else "there is no such dataset"
        raise DatasetError(f"{root}: {cause}; `patchwell prepare` makes one")
    attributes = files.read_attributes(root)
    if attributes["format"] != FORMAT:
        raise DatasetError(
            f"{root}: it has store format {attributes['format']}, and this Patchwell reads {FORMAT}; upgrade Patchwell"
        )
    return attributes.get("version")


def version_to_replace(root: Path) -> str | None:
    """As `current_version`, but an absent or empty folder is a dataset to be."""
    with files.reading(root):
        if _is_unclaimed(root):
            return None
    if not is_dataset(root):
        raise DatasetError(f"{root}: it holds something other than a Patchwell dataset; choose a new or empty OUTPUT")
    return current_version(root)


def _is_unclaimed(root: Path) -> bool:
    if not root.is_dir():
        return not root.exists()
    # A run killed while it claimed the folder leaves only the lock.
    ours = {root / _LOCK / files.METADATA, root / _LOCK / _NEXT_ROOT}
    return all(
        entry.name == ".DS_Store" or (entry.name == _LOCK and entry.is_dir() and set(entry.iterdir()) <= ours)
        for entry in root.iterdir()
    )


@contextmanager
def sole_writer(root: Path, expected_version: str | None) -> Iterator[None]:
    """Claim the folder and hold its lock, which the system drops if the process dies."""
    version_to_replace(root)
    with files.writing(root):
        (root / _LOCK).mkdir(parents=True, exist_ok=True)
        lock = (root / _LOCK / files.METADATA).open("ab", buffering=0)
    with lock, ExitStack() as on_exit:
        # Closing alone wouldn't release it if the process has forked meanwhile.
        on_exit.callback(fcntl.flock, lock, fcntl.LOCK_UN)
        with files.writing(root):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DatasetError(f"{root}: another run is writing it; try again when that has ended") from None
            if not lock.seek(0, 2):
                lock.write(files.group_metadata())
        if version_to_replace(root) != expected_version:
            raise DatasetError(f"{root}: another run published while this one was planning; run again")
        if expected_version is None:
            set_current_version(root, None)
            files.write_group(root / PARTS)
            files.write_group(root / VERSIONS)
        _remove_unfinished_versions(root, expected_version)
        yield


def _remove_unfinished_versions(root: Path, current: str | None) -> None:
    """A version's record is written last, so a folder without one is what a failed run left."""
    for folder in (root / VERSIONS).glob("*"):
        if VERSION_NAME.fullmatch(folder.name) and folder.name != current and not (folder / files.METADATA).exists():
            shutil.rmtree(folder, ignore_errors=True)


def set_current_version(root: Path, name: str | None) -> None:
    """Publish in one step. All that the version needs must be on disk already."""
    files.sync_folder(root)
    staged = root / _LOCK / _NEXT_ROOT
    files.write_file(staged, files.group_metadata({"patchwell": {"format": FORMAT, "version": name}}))
    with files.writing(root):
        staged.replace(root / files.METADATA)
    files.sync_folder(root)
