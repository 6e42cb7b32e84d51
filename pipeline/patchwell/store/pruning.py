"""Deleting the versions that were replaced long enough ago, and the parts that no version needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from patchwell.core.diagnostics import Diagnostics
from patchwell.core.messages import counted, some
from patchwell.errors import DatasetError
from patchwell.fs import files
from patchwell.fs.paths import Location
from patchwell.store.locks import confirm_lock
from patchwell.store.parts.folders import RECORD, damaged_parts, finished_parts, mark_part, part_path
from patchwell.store.records import METADATA
from patchwell.store.root import VERSIONS, begun_at, parts_named_by, version_names
from patchwell.store.versions import Version


@dataclass(frozen=True)
class Pruned:
    """What pruning a dataset deleted. It holds only plain values, so that it goes into JSON as it is.

    Attributes:
        path: The dataset's path or URL.
        versions: The number of versions that were deleted.
        parts: The number of parts that were deleted.
        freed_bytes: The size of the deleted files, without the shards that another part still shares by a link.
        notes: Warnings, such as what was left because it is in use, or why no part could be deleted.

    Example:
        >>> pruned = pw.prune("tomograms.zarr", "1d")
        >>> print(pruned.versions, pruned.freed_bytes)
    """

    path: str
    versions: int
    parts: int
    freed_bytes: int
    notes: list[str]


def prune_dataset(current: Version, keep_seconds: float, *, spare_unpublished: bool) -> Pruned:
    """Delete old versions, and the parts that no remaining version needs. The caller holds the dataset's lock.

    Args:
        current: The dataset's current version, which always stays.
        keep_seconds: How long a version stays after it was replaced.
        spare_unpublished: Whether parts that a failed run finished stay as long, for the next run to adopt.

    Raises:
        DatasetError: If something can't be read or deleted.
    """
    root = current.root
    deadline = datetime.now(UTC).timestamp() - keep_seconds
    diagnostics = Diagnostics()

    others = [name for name in version_names(root) if name != current.name]
    expired = _expired_versions(current, others, deadline)
    remaining = [current.name, *sorted(set(others) - set(expired), reverse=True)]
    unused = _unused_parts(root, remaining, diagnostics)
    held_versions, held_parts = _in_use(root, expired, unused)
    if held_versions or held_parts:
        expired = [name for name in expired if name not in held_versions]
        unused -= held_parts
        diagnostics.warn(_in_use_note(held_versions, held_parts))
    if spare_unpublished and unused:
        never_published = unused - _parts_of(root, expired)
        unused -= {name for name in never_published if files.modified(_part_record(root, name)) > deadline}

    freed_bytes = 0
    for name in expired:
        freed_bytes += _delete(root, root / VERSIONS / name, record=root / VERSIONS / name / METADATA)
    for name in sorted(unused):
        freed_bytes += _delete(root, part_path(root, name), record=_part_record(root, name))
    for name in damaged_parts(root) & unused:
        mark_part(root, name, damaged=False)
    return Pruned(
        path=str(root), versions=len(expired), parts=len(unused), freed_bytes=freed_bytes, notes=diagnostics.warnings
    )


def _expired_versions(current: Version, others: Sequence[str], deadline: float) -> list[str]:
    """Return the versions from before the one that was current at the deadline.

    That one is found by going back along the line of published versions, since a version that a killed run finished
    but never published replaced none.
    """
    old_enough = [name for name in others if (begun_at(name) or 0) <= deadline]
    if not old_enough:
        return []
    version = current
    unvisited = set(others)
    while version.created.timestamp() > deadline:
        if version.previous not in unvisited:
            return []
        try:
            version = Version(current.root, version.previous)
        except DatasetError:
            return []
        unvisited.remove(version.name)
    return [name for name in old_enough if name in unvisited]


def _unused_parts(root: Location, versions: Iterable[str], diagnostics: Diagnostics) -> set[str]:
    """Return the finished parts that are known to be needed by none of these versions."""
    unused = set(finished_parts(root))
    for version in versions:
        if not unused:
            break
        needed = parts_named_by(root, version)
        if needed is None:
            diagnostics.warn(f"no part was deleted, since version {version} can't be read and may need any of them")
            return set()
        unused -= needed
    return unused


def _in_use(root: Location, versions: Sequence[str], parts: set[str]) -> tuple[list[str], set[str]]:
    """Return those of some versions and parts that must stay, since Windows deletes no open file.

    A version stays whole if any of its files is open, so that its reader can go on.
    """
    held_parts = {name for name in parts if files.is_in_use(part_path(root, name))}
    held_versions = []
    for name in versions:
        has_held_part = bool(held_parts) and not held_parts.isdisjoint(_parts_of(root, [name]))
        if has_held_part or files.is_in_use(root / VERSIONS / name):
            held_versions.append(name)
    return held_versions, held_parts | (parts & _parts_of(root, held_versions))


def _in_use_note(versions: Sequence[str], parts: set[str]) -> str:
    kept = f"{counted(len(versions), 'version')} and {counted(len(parts), 'part')}"
    names = some([*versions, *sorted(parts)])
    return f"in use, and so not deleted: {kept} ({names}); prune again once they are closed"


def _parts_of(root: Location, versions: Iterable[str]) -> set[str]:
    """Return the parts that these versions name, as far as they can be read."""
    parts: set[str] = set()
    for version in versions:
        parts.update(parts_named_by(root, version) or ())
    return parts


def _part_record(root: Location, part: str) -> Location:
    return part_path(root, part) / RECORD / METADATA


def _delete(root: Location, folder: Location, record: Location) -> int:
    """Delete a version or a part, and return the room that this frees."""
    size = files.unshared_bytes(folder)
    confirm_lock(root)
    # The record goes first, so that the next run finishes what a killed one began.
    files.remove(record)
    files.remove(folder)
    return size
