"""A dataset's root: the one file that is ever replaced, and the one writer that may replace it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from patchwell.core import kinds
from patchwell.core.messages import some
from patchwell.errors import BusyError, DatasetError, OptionError
from patchwell.fs import failures, files
from patchwell.fs.failures import unless_passing
from patchwell.fs.paths import Location, is_local
from patchwell.fs.system.names import fault_of_length
from patchwell.store.arrays import read_array
from patchwell.store.forms import typed
from patchwell.store.locks import LOCK, confirm_lock, locked
from patchwell.store.parts.folders import PARTS, RECORD, part_path, unfinished_parts
from patchwell.store.records import METADATA, group_metadata, read_attributes, read_record, write_group
from patchwell.store.tables.basics import StoredLocations

# A dataset has the first format for as long as the first release reads it rightly.
FORMAT = 1
NEWEST_FORMAT = 2
# The tables that a release which doesn't know them would misread the dataset without.
_TABLES_OF_FORMAT_2 = frozenset({"label_vectors", "mask_traits", "mask_unknown"})
_KNOWN_FORMATS = range(FORMAT, NEWEST_FORMAT + 1)
VERSIONS = "versions"
VERSION_NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{8}")

# On a disk, the next root is written under this name in the lock's folder, and then renamed.
_NEXT_ROOT = "next-root"
# A folder that holds only these counts as empty. They come from macOS, git and a new ext4 volume.
_HARMLESS_ENTRIES = {".DS_Store", ".gitkeep", "lost+found"}
# No path inside a dataset has more characters.
LONGEST_INNER_PATH = 100


def is_dataset(root: Location) -> bool:
    """Say whether a folder is a Patchwell dataset, whether or not anything has been published in it."""
    try:
        return "format" in read_attributes(root)
    except DatasetError as error:
        if error.passing:
            raise
        return False


def current_version(root: Location) -> str | None:
    """Return the name of the published version, or None if there is none yet.

    Raises:
        DatasetError: If `root` is no dataset, can't be read, or has a newer format.
    """
    _refuse_long_path(root)
    attributes = _root_attributes(root)
    if attributes is None:
        _refuse_lost_root(root)
        # Over HTTP, nothing shows whether a folder is there.
        is_there = files.has_folders(root) and files.size_of(root) is not None
        cause = "it is not a Patchwell dataset" if is_there else "there is no such dataset"
        raise DatasetError(f"{root}: {cause}; `patchwell prepare` makes one")
    if attributes["format"] not in _KNOWN_FORMATS:
        raise DatasetError(
            f"{root}: it has store format {attributes['format']}, and this Patchwell reads up to {NEWEST_FORMAT}; "
            "upgrade Patchwell"
        )
    return attributes.get("version")


def _refuse_long_path(root: Location) -> None:
    """Windows calls a file missing if its path is too long, which would pass for damage."""
    if is_local(root) and (fault := fault_of_length(str(root), room=LONGEST_INNER_PATH)):
        raise DatasetError(f"{root}: {fault}")


def _root_attributes(root: Location) -> dict[str, Any] | None:
    """Read the root, or return None if it is missing or makes no sense. Raises `DatasetError` if it is out of reach."""
    with unless_passing(DatasetError):
        attributes = read_attributes(root)
        if "format" not in attributes:
            return None
        is_newer = attributes["format"] not in _KNOWN_FORMATS
        if is_newer or _can_be_current(attributes.get("version")):
            return attributes
    return None


def _can_be_current(version: object) -> bool:
    return version is None or (isinstance(version, str) and begun_at(version) is not None)


def begun_at(version: str) -> float | None:
    """Read the time from a version's name, in seconds since 1970. It is None if no version can have that name."""
    if VERSION_NAME.fullmatch(version):
        with suppress(ValueError):
            return datetime.strptime(version.partition("-")[0], "%Y%m%dT%H%M%S%z").timestamp()
    return None


def has_lost_root(root: Location) -> bool:
    """Say whether a folder is a dataset but for its root file, which is missing or damaged."""
    return _root_attributes(root) is None and _was_dataset(root)


def _was_dataset(root: Location) -> bool:
    with unless_passing(DatasetError):
        return all(files.size_of(root / group / METADATA) for group in (PARTS, VERSIONS))
    return False


def _refuse_lost_root(root: Location) -> None:
    if _was_dataset(root):
        raise DatasetError(
            f"{root / METADATA}: it is missing or damaged. If the dataset is still being copied, wait for that to end; "
            f"otherwise `patchwell verify {root}` writes it anew from the versions that are there"
        )


def version_to_replace(root: Location) -> str | None:
    """Return the name of the version that a run would replace. An absent or empty folder has none.

    Raises:
        OptionError: If `root` is a URL that can't be written to safely.
        DatasetError: If `root` holds something other than a dataset that this Patchwell reads.
    """
    if not is_local(root) and set(str(root)) & set("*?["):
        raise OptionError(f"{root}: fsspec takes *, ? and [ for a glob, so the URL of an OUTPUT can't hold them")
    _refuse_long_path(root)
    if is_dataset(root):
        return current_version(root)
    foreign = _foreign_entries(root)
    if foreign:
        # An outage or a lost root must not pass for someone else's folder.
        if _root_attributes(root) is None:
            _refuse_lost_root(root)
        raise DatasetError(
            f"{root}: it holds something other than a Patchwell dataset ({some(foreign)}); choose a new or empty OUTPUT"
        )
    return None


def _foreign_entries(root: Location) -> list[str]:
    """Name what keeps a place from becoming a new dataset."""
    if is_local(root):
        with failures.reading(root):
            for path in (root, root / LOCK):
                if path.exists() and not path.is_dir():
                    return [path.name]
    names = [name for name in files.children(root) if name not in _HARMLESS_ENTRIES]
    # A run that was killed while it claimed the folder leaves only the lock.
    if names == [LOCK] and set(files.children(root / LOCK)) <= {METADATA, _NEXT_ROOT}:
        return []
    return names


@contextmanager
def sole_writer(root: Location, expected_version: str | None) -> Iterator[None]:
    """Claim a folder as a dataset, and hold its lock.

    What failed or killed runs left unfinished is removed, both on entering and on leaving.

    Args:
        root: A dataset, or an absent or empty folder.
        expected_version: The version that the caller found to be current before it had the lock.

    Raises:
        BusyError: If another run holds the lock, or has published since the caller looked.
        DatasetError: If `root` holds something else, or can't be written.
    """
    # Taking the lock writes a file, so a folder that isn't ours must be refused first.
    version_to_replace(root)
    with locked(root):
        if version_to_replace(root) != expected_version:
            raise BusyError(f"{root}: another run published while this one was planning; run again")
        if not is_dataset(root):
            _replace_root(root, old_content=None, version=None, store_format=FORMAT)
        if expected_version is None:
            write_group(root / PARTS)
            write_group(root / VERSIONS)
        _remove_unfinished(root, expected_version)
        try:
            yield
        finally:
            with suppress(DatasetError):
                _remove_unfinished(root, expected_version)


def version_names(root: Location) -> list[str]:
    """List every version, whether or not it is finished."""
    return [name for name in files.children(root / VERSIONS) if begun_at(name) is not None]


def parts_named_by(root: Location, version: str) -> set[str] | None:
    """Return the names of the parts that a version needs, or None if its tables are damaged."""
    folder = root / VERSIONS / version
    with unless_passing(DatasetError), failures.reading(folder):
        tables = read_record(folder)["tables"]
        names: set[str] = set()
        for kind in kinds.ARRAY_KINDS:
            if kind in tables:
                names.update(StoredLocations(lambda path: read_array(folder / path), kind).part_names())
        return names
    return None


def _remove_unfinished(root: Location, replaced: str | None) -> None:
    """Remove the versions and parts that have no record. A record is written last, so a failed run left them."""
    current = current_version(root)
    finished_versions = files.children_holding(root / VERSIONS, METADATA)
    versions = set(version_names(root)) - {replaced, current, *finished_versions}
    parts = _unneeded(root, unfinished_parts(root), finished_versions, current)
    if versions or parts:
        confirm_lock(root)
    for name in versions:
        _remove_without_record(root / VERSIONS / name, record_at="")
    for name in parts:
        _remove_without_record(part_path(root, name), record_at=RECORD)


def _unneeded(root: Location, parts: set[str], finished_versions: set[str], current: str | None) -> set[str]:
    """Leave out the parts that a version names. Those have lost their record, but may still hold the only voxels."""
    versions = set(finished_versions)
    if current:
        versions.add(current)
    for version in sorted(versions, reverse=True):
        if not parts:
            break
        needed = parts_named_by(root, version)
        if needed is not None:
            parts = parts - needed
        elif version == current:
            return set()
    return parts


def _remove_without_record(folder: Location, record_at: str) -> None:
    with suppress(DatasetError):  # A killed run's task may still be writing there.
        # Look once more, since some backends leave out of a listing what they failed to list.
        if not files.size_of(folder / record_at / METADATA):
            files.remove(folder)


def format_needed(record: dict[str, Any]) -> int:
    """Return the earliest format whose readers understand the version that has this record."""
    if typed(record["reading"], dict).get("foreground") == "dark" or record.get("linked"):
        return NEWEST_FORMAT
    return FORMAT if _TABLES_OF_FORMAT_2.isdisjoint(record["tables"]) else NEWEST_FORMAT


def set_current_version(root: Location, name: str, store_format: int = FORMAT) -> None:
    """Publish a version in one step. All that it needs must be on disk already.

    The dataset's format rises to `store_format`. It never falls, since replaced versions can still be opened by name.

    Raises:
        BusyError: If another run has taken over the dataset.
    """
    with failures.reading(root):
        # Read first: if the lease is still ours after this, no other run has published since it was taken.
        old_content = files.read_file(root / METADATA)
        with suppress(LookupError, TypeError, ValueError):  # A damaged root is replaced all the same.
            store_format = max(store_format, json.loads(old_content)["attributes"]["patchwell"]["format"])
    confirm_lock(root)
    _replace_root(root, old_content, name, store_format)


def restore_root(root: Location, version: str | None) -> None:
    """Write a lost root anew. The caller holds the lock."""
    remains = None
    with failures.reading(root / METADATA), suppress(FileNotFoundError):
        remains = files.read_file(root / METADATA)
    store_format = FORMAT
    for name in version_names(root):
        folder = root / VERSIONS / name
        with unless_passing(DatasetError), failures.reading(folder):
            store_format = max(store_format, format_needed(read_record(folder)))
    confirm_lock(root)
    _replace_root(root, remains, version, store_format)


def _replace_root(root: Location, old_content: bytes | None, version: str | None, store_format: int) -> None:
    """Replace the root file atomically. Behind a URL, this succeeds only while it still holds `old_content`."""
    content = group_metadata({"patchwell": {"format": store_format, "version": version}})
    with failures.writing(root):
        if not files.swap(root / METADATA, old_content, content, staging=root / LOCK / _NEXT_ROOT):
            raise BusyError(f"{root}: another run published first; run again")
