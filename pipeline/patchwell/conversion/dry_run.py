"""What a run would do, from its plan alone."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from patchwell.config.sources import OWN_OPTIONS
from patchwell.conversion.input_errors import bad_ones, distinct_messages, waiting_names, waiting_notes
from patchwell.conversion.planning.plan import Plan
from patchwell.core.kinds import Kind
from patchwell.core.messages import dimensions
from patchwell.core.units import spacing_text
from patchwell.formats.registry import DICOM, format_name
from patchwell.formats.zarr.image import ChunkedArray
from patchwell.labels.masks.layers import Layered, layers_of
from patchwell.labels.masks.unannotated import named_classes_in
from patchwell.sources.source import Source

# How many of the commonest formats and shapes are listed.
_MOST_LISTED = 20


@dataclass(frozen=True, kw_only=True)
class ItemPreview:
    """How one item would be read, and what it would be paired with.

    Attributes:
        id: The item's id.
        file: Its file, as a path below SOURCE.
        read_as: Its format, type and axes, such as "TIFF, uint16, axes zyx".
        shape: The shape that it would be stored with.
        spacing: Its voxel size, as text.
        mask: The file of its mask, if it has one.
        paired: The file of its paired image, if it has one.
        points: The number of its points, if it has a pick list.
        label: The name of its class, the number to regress on, or its vector in words, if it has a label.
    """

    id: str
    file: str
    read_as: str
    shape: tuple[int, ...]
    spacing: str
    mask: str | None
    paired: str | None
    points: int | None
    label: str | float | None


@dataclass(frozen=True, kw_only=True)
class Preview:
    """What a run would do. It holds only plain values, so that it goes into JSON as it is.

    Attributes:
        source: SOURCE. A list is given as `name=place` for each source.
        output: OUTPUT.
        layout: The name of the known layout that SOURCE has, if any.
        options: The options that were given, stored, or set by the layout.
        item_count: The number of items whose sources can be used.
        to_convert: How many of them aren't stored yet as they are now.
        read_as: The number of items for each of the commonest formats.
        shapes: The number of items for each of the commonest shapes.
        channels: The number of channels.
        masks: The number of masks.
        paired: The number of paired images.
        points: The number of points of each class.
        with_rotations: How many items have points with rotations.
        point_columns: The names of the pick lists' other columns.
        labelled: The number of items that have a label.
        label_classes: The names of the labels' classes.
        label_vector: If labels are vectors, the name of each of their values.
        columns: The names of the table's further columns that would be kept.
        groups: The number of groups, which are never split between folds.
        folds: The numbers of the folds.
        patch: The patch size of the index.
        source_bytes: The size of the sources.
        expected_bytes: What the run would add to OUTPUT, if zstd gains nothing.
        scratch_bytes: What unpacking compressed sources takes during the run.
        free_bytes: What is free at OUTPUT, or None in object storage.
        mask_classes: For each class that files or layers are named for, how many items have a mask for it.
        with_regions: How many items have a region in `annotated`.
        notes: The warnings.
        faults: The messages about bad inputs.
        waiting: The files and items that are still being written.
        refusal: Why the run would publish nothing, if that is so.
        items: The first few items.
    """

    source: str
    output: str
    layout: str | None
    options: dict[str, object]
    item_count: int
    to_convert: int
    read_as: dict[str, int]
    shapes: dict[str, int]
    channels: int
    masks: int
    mask_classes: dict[str, int]
    with_regions: int
    paired: int
    points: dict[str, int]
    with_rotations: int
    point_columns: list[str]
    labelled: int
    label_classes: list[str]
    label_vector: list[str]
    columns: list[str]
    groups: int
    folds: list[int]
    patch: tuple[int, ...]
    source_bytes: int
    expected_bytes: int
    scratch_bytes: int
    free_bytes: int | None
    notes: list[str]
    faults: list[str]
    waiting: list[str]
    refusal: str | None
    items: list[ItemPreview]


def preview(plan: Plan, most_items: int) -> Preview:
    """Describe a plan, and its first `most_items` usable items one by one."""
    usable = np.flatnonzero(plan.usable).tolist()
    sources = {
        kind: plan.items.sources_where(kind, plan.usable & (keys != 0)) for kind, keys in plan.items.keys.items()
    }
    images = sources[Kind.IMAGE]
    masks = sources.get(Kind.MASK, [])
    labels = plan.annotations.labels
    pick_lists = plan.annotations.points.points.values()
    layout = plan.settings.layout
    faults = distinct_messages(bad_ones(plan.faults))
    refusal = plan.space.shortage
    if not refusal and faults and plan.options.on_error == "fail":
        refusal = "there are bad inputs, and on_error=skip was not given"
    return Preview(
        source=plan.source,
        output=str(plan.output),
        layout=layout.name if layout else None,
        options=_options(plan),
        item_count=len(usable),
        to_convert=int(np.logical_or.reduce(list(plan.pending.values())).sum()),
        read_as=_commonest(map(_read_as, images)),
        shapes=_commonest(dimensions(image.geometry.shape) for image in images),
        channels=images[0].geometry.channels,
        masks=sum(bool(layers_of(mask)) for mask in masks),
        mask_classes=dict(Counter(name for mask in masks for name in named_classes_in(mask))),
        with_regions=sum(isinstance(mask.array, Layered) and mask.array.region is not None for mask in masks),
        paired=len(sources.get(Kind.PAIRED, ())),
        points=_points_by_class(plan),
        with_rotations=sum(points.rotations is not None and len(points) > 0 for points in pick_lists),
        point_columns=list(dict.fromkeys(name for points in pick_lists for name in points.columns)),
        labelled=sum(image.id in labels.values for image in images),
        label_classes=list(labels.classes),
        label_vector=list(labels.vectors.names) if labels.vectors else [],
        columns=list(labels.columns),
        groups=len(np.unique(plan.grouping.groups[usable])),
        folds=plan.grouping.folding.numbers,
        patch=plan.grid.size,
        source_bytes=sum(source.size for of_kind in sources.values() for source in of_kind),
        expected_bytes=plan.space.likely,
        scratch_bytes=plan.space.scratch,
        free_bytes=plan.space.free,
        notes=[*plan.diagnostics.warnings, *waiting_notes(plan.faults)],
        faults=faults,
        waiting=list(waiting_names(plan.faults)),
        refusal=refusal,
        items=[_preview_item(plan, position) for position in usable[:most_items]],
    )


def _options(plan: Plan) -> dict[str, object]:
    """Return the options that are set. Those that one source of a list has to itself are under `name.option`."""
    options: dict[str, object] = plan.settings.filled | plan.settings.to_store
    if plan.sources.is_list:
        for source in plan.sources.opened:
            own = source.settings.filled | source.settings.own
            options |= {f"{source.name}.{name}": own[name] for name in OWN_OPTIONS if name in own}
    return options


def _commonest(values: Iterable[str]) -> dict[str, int]:
    return dict(Counter(values).most_common(_MOST_LISTED))


def _points_by_class(plan: Plan) -> dict[str, int]:
    read = plan.annotations.points
    class_ids = np.concatenate([np.empty(0, np.int32), *(points.classes for points in read.points.values())])
    counts = np.bincount(class_ids, minlength=len(read.classes))
    # Class 0 is the background.
    return dict(zip(read.classes[1:], counts[1:].tolist(), strict=True))


def _read_as(source: Source) -> str:
    """Describe how a source is read, such as "TIFF, uint16, axes zyx"."""
    file_format = format_name(source.file.name)
    if not file_format:  # A folder.
        file_format = "zarr" if isinstance(source.array, ChunkedArray) else DICOM
    file_format = file_format.removeprefix("a ")
    if source.file.members:
        file_format += " files"
    axes = ""
    for axis, length in zip(source.axes, source.array.shape, strict=True):
        if isinstance(axis, str):
            axes += axis
        elif length > 1:  # The item is one position along this axis.
            axes += source.counted_by
    return f"{file_format}, {source.array.dtype.name}, axes {axes}"


def _preview_item(plan: Plan, position: int) -> ItemPreview:
    def file_of(kind: Kind) -> str | None:
        source = plan.items.sources[kind][position] if kind in plan.items.sources else None
        if source is None:
            return None
        return source.file.relative + (f" and {len(source.other_files):,} more" if source.other_files else "")

    image = plan.items.source(Kind.IMAGE, position)
    points = plan.annotations.points.points.get(image.id)
    return ItemPreview(
        id=image.id,
        file=image.file.relative,
        read_as=_read_as(image),
        shape=image.geometry.shape,
        spacing=spacing_text(image.geometry.spacing),
        mask=file_of(Kind.MASK),
        paired=file_of(Kind.PAIRED),
        points=None if points is None else len(points),
        label=plan.annotations.labels.describe(image.id),
    )
