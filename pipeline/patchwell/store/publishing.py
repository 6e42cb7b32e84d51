"""Writing a version, and making it the current one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchwell.core.kinds import Kind
from patchwell.core.space.grid import Grid
from patchwell.core.space.points import Column, Points
from patchwell.errors import DatasetError
from patchwell.fs import files
from patchwell.fs.failures import unless_passing
from patchwell.fs.paths import Location
from patchwell.store.arrays import as_bytes, write_arrays
from patchwell.store.locations import ItemLocations
from patchwell.store.parts.item_record import ItemFlag
from patchwell.store.records import finish_tree, json_bytes, write_group
from patchwell.store.root import VERSIONS, current_version, format_needed, set_current_version
from patchwell.store.tables.basics import (
    StoredItems,
    StoredLabels,
    StoredLocations,
    StoredMaskIds,
    StoredMoments,
    StoredPoints,
    StoredSkips,
    moments_in_parts,
)
from patchwell.store.tables.channel_names import ChannelNames
from patchwell.store.tables.item_columns import encode_item_columns
from patchwell.store.tables.label_vectors import LabelVectors
from patchwell.store.tables.mask_traits import MaskTraits, StoredUnknownClasses
from patchwell.store.tables.patch_index import VoxelIndex
from patchwell.store.tables.ragged import Columns
from patchwell.store.tables.sources import SourceRecord
from patchwell.store.versions import READING_RULES, Folding, Version

# These are stored for the next run, but a change in them alone makes no new version.
_MACHINE_OPTIONS = ("memory", "workers", "settle", "on_error")


@dataclass(frozen=True, eq=False, kw_only=True)
class Contents:
    """All that a version holds. Each sequence about items has an entry for each item, in the dataset's order."""

    source: str
    # Empty for a dataset that has never had a list of sources.
    sources: Sequence[SourceRecord] = ()
    # The options that the next run inherits.
    options: dict[str, Any]
    # The options that shape voxels, including any that a layout set.
    reading: dict[str, Any]
    layout: str | None
    ids: Sequence[str]
    # Paths below SOURCE.
    files: Sequence[str]
    channel_names: ChannelNames = field(default_factory=ChannelNames)
    # By kind, for the kinds of array that the dataset has.
    places: Mapping[str, ItemLocations]
    grid: Grid
    index: VoxelIndex
    # The classes that masks and points share.
    classes: Sequence[str]
    # The class id of each value in the masks' sources.
    mask_ids: Mapping[int, int]
    mask_palette: bytes | None
    points: Sequence[Points | None] | None
    # For masks and for points, the ids of the classes that weren't looked for in each item.
    unknown_classes: Mapping[Kind, Sequence[Collection[int]]]
    # The mask values that each named region is made of.
    regions: dict[str, list[int]]
    radii: dict[str, str]
    label_classes: Sequence[str]
    # Labels are one of these two, or neither.
    labels: NDArray[np.float64] | None
    label_vectors: LabelVectors | None
    item_columns: Mapping[str, Column]
    folding: Folding
    folds: NDArray[np.int16]
    groups: NDArray[np.uint64]
    # Each file or item that couldn't be used, with the cause.
    skipped: Sequence[tuple[str, str]]


def publish_version(root: Location, previous: Version | None, contents: Contents) -> Version:
    """Write a version and make it the current one. The caller holds the dataset's lock.

    Returns:
        The new version. If that would equal `previous`, nothing is written and `previous` is returned.

    Raises:
        DatasetError: If the version can't be written.
        BusyError: If another run has taken over the dataset.
    """
    columns = _columns(contents)
    record = _record(contents, columns)
    digest = _digest(record, columns)
    if previous and previous.digest == digest and _keeps_names(previous, contents) and _is_sound(previous):
        return previous
    if contents.channel_names != ChannelNames():
        record["channel_names"] = contents.channel_names.encode()

    now = datetime.now(UTC)
    name = f"{now:%Y%m%dT%H%M%SZ}-{files.unique_suffix()}"
    folder = root / VERSIONS / name
    files.each(root, write_group, [folder / table for table in record["tables"]])
    write_arrays(folder, columns)
    history = {"created": now.isoformat(), "previous": current_version(root), "digest": digest}
    rules = {
        "reading_rules": READING_RULES,
        "first_reading_rules": previous.first_reading_rules if previous else READING_RULES,
    }
    finish_tree(folder, "", record | history | rules)
    set_current_version(root, name, format_needed(record))
    return Version(root, name)


def _columns(contents: Contents) -> Columns:
    """Encode every table that the version has."""
    images = contents.places[Kind.IMAGE]
    shapes = images.shapes
    columns = StoredItems.encode(
        ids=contents.ids, files=contents.files, shapes=shapes, folds=contents.folds, groups=contents.groups
    )
    columns |= StoredMoments.encode(moments_in_parts(images))
    columns |= contents.index.encode(contents.grid.all_origins(shapes))
    for kind, locations in contents.places.items():
        columns |= StoredLocations.encode(kind, locations)
    if Kind.MASK in contents.places:
        columns |= StoredMaskIds.encode(contents.mask_ids)
        columns |= MaskTraits.of(contents.places[Kind.MASK]).encode()
    for kind, unknown in contents.unknown_classes.items():
        columns |= StoredUnknownClasses.encode(kind, unknown)
    if contents.points is not None:
        columns |= StoredPoints.encode(contents.points, shapes, contents.grid)
    if contents.labels is not None:
        columns |= StoredLabels.encode(contents.labels)
    if contents.label_vectors:
        columns |= contents.label_vectors.encode()
    columns |= encode_item_columns(contents.item_columns)
    if contents.skipped:
        columns |= StoredSkips.encode(contents.skipped)
    return columns


def _record(contents: Contents, columns: Columns) -> dict[str, Any]:
    """Return what the version says about the dataset as a whole. `Version` reads it back."""
    flags = contents.places[Kind.IMAGE].flags
    moments = StoredMoments(columns.__getitem__).of(slice(None))
    is_linked = any(part.links for locations in contents.places.values() for part, _, _ in locations.by_part())
    sources = {"sources": [source.encode() for source in contents.sources]} if contents.sources else {}
    return {
        "items": len(contents.ids),
        "channels": moments.mean.shape[1],
        "calibrated": bool((flags & ItemFlag.CALIBRATED).all()),
        "tables": sorted({path.partition("/")[0] for path in columns}),
        "source": contents.source,
        **sources,
        **({"linked": True} if is_linked else {}),
        **({"regions": contents.regions} if contents.regions else {}),
        "options": contents.options,
        "reading": contents.reading,
        "layout": contents.layout,
        "classes": contents.classes,
        "label_classes": contents.label_classes,
        "mask_palette": None if contents.mask_palette is None else contents.mask_palette.hex(),
        "radii": contents.radii,
        "folding": asdict(contents.folding),
        "patch": contents.grid.size,
        "stride": contents.grid.stride,
    }


def _digest(record: dict[str, Any], columns: Columns) -> str:
    """Digest all that makes one version differ from another."""
    options = {name: value for name, value in record["options"].items() if name not in _MACHINE_OPTIONS}
    digest = xxhash.xxh3_128(json_bytes({**record, "options": options}))
    for column in columns.values():
        digest.update(as_bytes(column))
    return digest.hexdigest()


def _keeps_names(previous: Version, contents: Contents) -> bool:
    """The names aren't in the digest, so that a version which an older release wrote without them stays current."""
    return previous.channel_names in (ChannelNames(), contents.channel_names)


def _is_sound(version: Version) -> bool:
    with unless_passing(DatasetError):
        version.check()
        return True
    return False
