"""Stage 4: settle the classes and folds, write the version's tables and make it the current one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.config.sources import source_name
from patchwell.conversion.converting.convert import Converted
from patchwell.conversion.converting.downcast import FLAG_NOTES
from patchwell.conversion.input_errors import bad_ones, distinct_messages, waiting_names, waiting_notes
from patchwell.conversion.planning.items import NEW
from patchwell.conversion.planning.labelling.annotations import (
    Member,
    final_labels,
    final_points,
    spatial_classes,
    warn_of_new_ids,
)
from patchwell.conversion.planning.labelling.folds import rarest_classes
from patchwell.conversion.planning.labelling.vectors_and_columns import final_columns, final_vectors, wanted_columns
from patchwell.conversion.planning.plan import Plan
from patchwell.conversion.unknown_classes import unknown_in_masks, unknown_in_points, warn_of_unknown
from patchwell.core.arrays import Booleans, Integers
from patchwell.core.diagnostics import Diagnostics
from patchwell.core.kinds import ARRAY_ANNOTATIONS, ARRAY_KINDS, Kind
from patchwell.core.messages import counted, some
from patchwell.core.space.points import Points, radii_of
from patchwell.formats.registry import without_suffix
from patchwell.labels.folds import regression_strata, vector_strata
from patchwell.labels.masks.class_ids import NO_CLASSES
from patchwell.labels.masks.pictures import indexed_palette
from patchwell.store.publishing import Contents, publish_version
from patchwell.store.tables.channel_names import ChannelNames, Names
from patchwell.store.tables.mask_traits import MaskFlag
from patchwell.store.tables.patch_index import PointTable, VoxelIndex
from patchwell.store.tables.ragged import Ragged
from patchwell.store.tables.sources import SourceRecord
from patchwell.store.versions import READING_RULES, Version

# The options that decide how a file becomes voxels. Files that are scanned for prediction are read with the same.
_READING_OPTIONS = {
    *("axes", "key", "spacing", "channels", "level", "monochrome1"),
    *("resample", "resize", "keep_aspect", "interpolation", "orient", "crop", "clip", "foreground"),
}


@dataclass(frozen=True)
class Outcome:
    """How a run ended.

    Attributes:
        version: The dataset's current version.
        converted: The number of items that this run converted.
        published: False if the dataset was already up to date.
        notes: The warnings for the user.
        waiting: The files and items that are still being written, and so were left for a later run.
    """

    version: Version
    converted: int
    published: bool
    notes: tuple[str, ...]
    waiting: tuple[str, ...] = ()


def publish(plan: Plan, converted: Converted, index: VoxelIndex) -> Outcome:
    """Publish what was converted, unless it is what the dataset has already. The caller holds the dataset's lock.

    Raises:
        DatasetError: If the version can't be written.
    """
    previous = plan.previous
    annotations = plan.annotations
    members = _members(plan, converted)
    ids = [member.id for member in members]
    diagnostics = Diagnostics()
    diagnostics.include(plan.diagnostics)
    diagnostics.include(converted.mask_classes.diagnostics)

    classes = spatial_classes(annotations, converted.mask_classes.names, members, previous)
    points = None
    if Kind.POINTS in annotations.kinds:
        points = final_points(annotations, members, classes, previous, diagnostics)
    unknown = {}
    if Kind.MASK in converted.places:
        unknown[Kind.MASK] = unknown_in_masks(converted.places[Kind.MASK], ids, converted.mask_classes)
    if points is not None:
        unknown[Kind.POINTS] = unknown_in_points(annotations.points, members, classes, previous)
    for kind, of_kind in unknown.items():
        warn_of_unknown(kind, of_kind, ids, classes, diagnostics)
    vectors = final_vectors(annotations, members, previous, diagnostics)
    labels = None if vectors else final_labels(annotations, members, previous, diagnostics)
    label_classes = vectors.names if vectors and vectors.are_classes else annotations.labels.classes

    grouping = plan.grouping.take(converted.items)
    strata: Integers | Ragged
    if vectors:
        strata = vector_strata(vectors)
    elif labels is None:
        strata = _spatial_strata(points, index, ndim=len(converted.grid.size))
    else:
        strata = _label_strata(labels, are_classes=bool(label_classes))
    folds = grouping.assign(ids, strata)

    layout = plan.settings.layout
    mask_palette = None
    if not plan.sources.is_list:
        mask_palette = indexed_palette(filter(None, plan.items.sources.get(Kind.MASK, ())))
    contents = Contents(
        source=plan.source,
        sources=_source_records(plan, converted, members),
        options=plan.settings.to_store,
        reading=_reading_options(plan),
        layout=layout.name if layout else None,
        ids=ids,
        files=[_file_of(member, previous) for member in members],
        channel_names=_channel_names(members, previous, diagnostics),
        places=converted.places,
        grid=converted.grid,
        index=index,
        classes=classes,
        mask_ids=converted.mask_classes.ids,
        mask_palette=mask_palette,
        points=points,
        unknown_classes=unknown,
        regions={name: list(values) for name, values in plan.annotations.chosen.regions},
        radii=radii_of(classes, plan.options.radius),
        label_classes=label_classes,
        labels=labels,
        label_vectors=vectors,
        item_columns=final_columns(annotations, wanted_columns(plan.sources), members, previous),
        folding=grouping.folding,
        folds=folds,
        groups=grouping.groups,
        skipped=[(fault.name, fault.message) for fault in bad_ones(converted.faults)],
    )
    version = publish_version(plan.output, previous, contents)

    if previous:
        warn_of_new_ids(previous.classes, classes, diagnostics)
        warn_of_new_ids(previous.label_classes, label_classes, diagnostics)
        if version is not previous and previous.reading_rules < READING_RULES:
            _warn_of_corrections(diagnostics, previous, version, members)
    _warn_of_arrays(diagnostics, converted, ids)
    _warn_of_masks(diagnostics, version, may_lack=plan.sources.is_list or plan.options.missing_masks == "unlabelled")
    _warn_of_skipped(diagnostics, converted, members)
    for note in waiting_notes(converted.faults):
        diagnostics.warn(note)
    return Outcome(
        version=version,
        converted=converted.count,
        published=version is not previous,
        notes=tuple(diagnostics.warnings),
        waiting=waiting_names(converted.faults),
    )


def _members(plan: Plan, converted: Converted) -> list[Member]:
    """List the items of the new version."""
    items = plan.items
    images = items.sources[Kind.IMAGE]
    stored_rows = items.stored_rows.tolist()
    members = []
    for position, converted_now in zip(converted.items.tolist(), converted.converted_now.tolist(), strict=True):
        item = items.ids[position]
        if converted_now:
            members.append(Member(item, images[position], stored_rows[position], is_stale=False))
        else:
            members.append(Member(item, None, stored_rows[position], is_stale=item not in plan.missing))
    return members


def _source_records(plan: Plan, converted: Converted, members: Sequence[Member]) -> list[SourceRecord]:
    """Return what the version is to remember of each named source."""
    records = list(plan.sources.without_emptied(member.id for member in members).absent)
    if not plan.sources.is_list:
        return records
    masks = defaultdict(list)
    for mask in filter(None, plan.items.sources.get(Kind.MASK, ())):
        masks[source_name(mask.id)].append(mask)
    for source in plan.sources.opened:
        layout = source.settings.layout
        own_classes = converted.mask_classes.own.get(source.name, NO_CLASSES)
        record = SourceRecord(
            name=source.name,
            source=str(source.given.location),
            options=source.settings.own,
            layout=layout.name if layout else None,
            mask_palette=indexed_palette(masks[source.name]),
            mask_classes=own_classes.names,
            mask_ids=dict(own_classes.ids),
        )
        records.append(record)
    return sorted(records, key=lambda record: record.name)


def _reading_options(plan: Plan) -> dict[str, Any]:
    """Return the options that new files are to be read with: those in which all sources agree."""
    first, *others = (
        source.settings.options.model_dump(mode="json", include=_READING_OPTIONS, exclude_defaults=True)
        for source in plan.sources.opened
    )
    agreed = {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}
    if plan.sources.voxel_size:
        agreed["resample"] = plan.sources.voxel_size
    return agreed


def _file_of(member: Member, previous: Version | None) -> str:
    if member.source:
        return member.source.file.relative
    assert previous is not None  # An item without a source is carried over from it.
    return previous.files[member.stored_row]


def _channel_names(members: Sequence[Member], previous: Version | None, diagnostics: Diagnostics) -> ChannelNames:
    """Collect the names of the items' channels, and warn of items that call theirs differently."""
    names: list[Names] = []
    for member in members:
        if member.source:
            names.append(member.source.channel_names)
        else:
            assert previous is not None
            names.append(previous.channel_names.of_item(previous.ids[member.stored_row]))
    collected = ChannelNames.of([member.id for member in members], names)
    usual = collected.usual or ()
    # A lone channel can't be out of order.
    if len(usual) > 1:
        folded = list(map(str.casefold, usual))
        odd = {item: own for item, own in collected.others.items() if own and list(map(str.casefold, own)) != folded}
        if odd:
            diagnostics.warn(
                f"the channels are not {some(usual, 12)} as in other items, but such as "
                f"{some(next(iter(odd.values())), 12)}, and were taken by position; `channels` orders them by name",
                about=odd,
            )
    return collected


def _label_strata(labels: NDArray[np.float64], *, are_classes: bool) -> Integers:
    """Return what folds are balanced by if items have labels: each item's class, or the range that its number is in."""
    if are_classes:
        return np.nan_to_num(labels, nan=-1).astype(np.int64)
    return regression_strata(labels)


def _spatial_strata(points: Sequence[Points | None] | None, index: VoxelIndex, ndim: int) -> Integers:
    """Return what folds are balanced by otherwise: the rarest class that each item's mask or points have."""
    counts = index.mask_counts
    table = PointTable.from_lists(points or (), ndim)
    owners = np.concatenate([counts.owners, table.owners])
    classes = np.concatenate([counts.classes, table.classes]).astype(np.int64)
    return rarest_classes(owners, classes, len(counts.lengths))


def _warn_of_corrections(
    diagnostics: Diagnostics, previous: Version, version: Version, members: Sequence[Member]
) -> None:
    """Name the items whose arrays or points are no longer those that an earlier release stored."""
    rows = [(row, member.stored_row) for row, member in enumerate(members) if member.stored_row != NEW]
    changed: set[int] = set()
    for kind in ARRAY_KINDS:
        if previous.has(kind) and version.has(kind):
            keys = version.keys(kind)
            stored_keys = previous.keys(kind)
            changed.update(row for row, stored_row in rows if keys[row] != stored_keys[stored_row])
    if previous.has(Kind.POINTS) and version.has(Kind.POINTS):
        for row, stored_row in rows:
            coords, _ = version.all_points[row]
            stored_coords, _ = previous.all_points[stored_row]
            if not np.array_equal(coords, stored_coords):
                changed.add(row)
    if changed:
        diagnostics.warn(
            "its voxels, mask or points have changed since an earlier release stored it; if its files and the options "
            "haven't, that is because more of what they say about where they lie is now used",
            about=[version.ids[row] for row in sorted(changed)],
        )


def _warn_of_arrays(diagnostics: Diagnostics, converted: Converted, ids: Sequence[str]) -> None:
    """Warn of what converting found in the images."""

    def ids_where(flags: Booleans) -> list[str]:
        return [ids[position] for position in np.flatnonzero(flags).tolist()]

    for kind in ARRAY_KINDS:
        if kind not in converted.places or kind.holds_class_ids:
            continue
        flags = converted.places[kind].flags
        whose = "" if kind is Kind.IMAGE else f" ({kind})"
        for flag, note in FLAG_NOTES.items():
            flagged = ids_where((flags & flag) != 0)
            if flagged:
                diagnostics.warn(f"{some(flagged)}{whose}: {note}")


def _warn_of_masks(diagnostics: Diagnostics, version: Version, *, may_lack: bool) -> None:
    """Warn of items that lack an array which the others have, and of classes that hide others."""

    def warn(message: str, flags: Booleans) -> None:
        if flags.any():
            diagnostics.warn(message, about=[version.ids[row] for row in np.flatnonzero(flags).tolist()])

    cause = "it is" if may_lack else "kept as stored, and so"
    for kind in filter(version.has, ARRAY_ANNOTATIONS):
        warn(f"{cause} without a {kind.noun}", ~version.items_with(kind))
    overlap = "its classes overlap. All are kept, but as class ids the later class wins; `classes` sets the order"
    warn(overlap, version.mask_traits.have(MaskFlag.OVERLAP))
    if hidden := _hidden_classes(version):
        diagnostics.warn(
            f"later classes hide all of {some(hidden)}, which only region targets show and the balanced sampler "
            "never draws; list such a class last in `classes`"
        )


def _hidden_classes(version: Version) -> list[str]:
    """Name the classes that masks hold, but that are no voxel's class id."""
    overlapping = np.flatnonzero(version.mask_traits.have(MaskFlag.OVERLAP))
    if not len(overlapping):
        return []
    held: set[int] = set()
    for part, _, rows in version.masks.take(overlapping).by_part():
        for table in filter(None, map(part.code_table, rows.tolist())):
            held.update(np.unique(table.rows[:, 1]).tolist())
    hidden = held.difference(np.unique(version.index.mask_cells.classes).tolist())
    return [version.classes[class_id] for class_id in sorted(hidden) if class_id > 0]


def _warn_of_skipped(diagnostics: Diagnostics, converted: Converted, members: Sequence[Member]) -> None:
    """Say how many bad inputs were skipped, and which stored items stand in for them."""
    messages = distinct_messages(bad_ones(converted.faults))
    if not messages:
        return
    # What waits is named either as an item or as a file.
    waiting = set(waiting_names(converted.faults))
    waiting |= {without_suffix(name) for name in waiting}
    stale = [member.id for member in members if member.is_stale and member.id not in waiting]
    note = f"{counted(len(messages), 'bad input')} skipped"
    if stale:
        note += f"; the stored {some(stale)} stayed as before"
    diagnostics.warn(note)
