"""Reading a version: the tables that say which parts make up the dataset, and all that is known about them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from datetime import datetime
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core import limits
from patchwell.core.arrays import Booleans, Integers
from patchwell.core.kinds import ARRAY_KINDS, Kind
from patchwell.core.lazy import lazy_property
from patchwell.core.quantiles import Quantiles
from patchwell.core.space.grid import Grid
from patchwell.core.space.points import Column, Points
from patchwell.core.statistics import Moments, Stats, pooled
from patchwell.core.units import Length
from patchwell.errors import DatasetError
from patchwell.fs import failures, files
from patchwell.fs.paths import Location
from patchwell.store.arrays import read_array
from patchwell.store.forms import optional, sides, texts, typed, whole
from patchwell.store.locations import NOWHERE, ItemLocations, masks_in, read_part
from patchwell.store.parts.part import Part
from patchwell.store.percentiles import quantiles_of
from patchwell.store.records import METADATA, check_tree, read_record
from patchwell.store.root import VERSION_NAME, VERSIONS, current_version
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
from patchwell.store.tables.checks import FittingParts, VersionColumns
from patchwell.store.tables.item_columns import ITEM_COLUMNS, read_item_columns
from patchwell.store.tables.label_vectors import VECTORS, Label, LabelVectors
from patchwell.store.tables.mask_traits import MaskFlag, MaskTraits, StoredUnknownClasses
from patchwell.store.tables.patch_index import ClassCounts, PointTable, VoxelIndex
from patchwell.store.tables.point_details import PointDetails
from patchwell.store.tables.sources import SourceRecord

# The revision of the rules by which files are read. It goes up when a correction stores the same files otherwise.
READING_RULES = 2


@dataclass(frozen=True)
class Folding:
    """How the folds were made.

    Attributes:
        numbers: The numbers of the folds.
        folds: How many folds were asked for, or None if a table's column gave them.
        group_by: The rule by which items were put into groups, which are never split between folds.
        seed: The seed of the assignment.
        salt: What was mixed into the digests that stand for the groups' names.
    """

    numbers: list[int]
    folds: int | None
    group_by: str | None
    seed: int
    salt: str


class Version:
    """A published version of a dataset. It never changes, so each column is read on first use and kept.

    An item is addressed by its row, which is its position in `ids`. Reading a damaged table raises `DatasetError`.

    Args:
        root: The dataset's folder.
        name: The version's name. The default is the current version.

    Raises:
        DatasetError: If `root` is no dataset, has no such version, or the version's record is damaged.

    Example:
        >>> version = Version(Path("tomograms.zarr"))
        >>> if version.has(Kind.POINTS):
        ...     coords = version.all_points.coords
    """

    def __init__(self, root: Location, name: str | None = None) -> None:
        self.root = root
        self.name = _existing_name(root, name)
        self._folder = root / VERSIONS / self.name
        record = read_record(self._folder)
        with failures.reading(self._folder):
            self.size = whole(record["items"], 0, limits.PATCHES)
            self.channels = whole(record["channels"], 1, limits.CHANNELS)
            self.channel_names = ChannelNames()
            if "channel_names" in record:
                self.channel_names = ChannelNames.decode(record["channel_names"], self.channels)
            self.calibrated = typed(record["calibrated"], bool)
            self.is_linked = typed(record.get("linked", False), bool)
            self._tables = texts(record["tables"])
            self.source: str = record["source"]
            self.sources = tuple(map(SourceRecord.decode, record.get("sources", ())))
            self.options: dict[str, Any] = typed(record["options"], dict)
            self.reading: dict[str, Any] = typed(record["reading"], dict)
            self.layout = optional(record["layout"], str)
            self.classes = tuple(texts(record["classes"]))
            self.label_classes = tuple(texts(record["label_classes"]))
            palette = record["mask_palette"]
            self.mask_palette = None if palette is None else bytes.fromhex(palette)
            self.radii = _radii(record["radii"])
            self.regions = _regions(record.get("regions", {}))
            self.folding = Folding(**{field.name: record["folding"][field.name] for field in fields(Folding)})
            self.grid = Grid(_patch_sides(record["patch"]), _patch_sides(record["stride"]))
            self.digest: str = record["digest"]
            self.reading_rules = typed(record.get("reading_rules", 1), int)
            self.first_reading_rules = typed(record.get("first_reading_rules", self.reading_rules), int)
            self.created = datetime.fromisoformat(record["created"])
            self.previous = optional(record["previous"], str)
            for number in typed(self.folding.numbers, list):
                typed(number, int)
            if Kind.IMAGE not in self._tables or len(self.grid.size) != len(self.grid.stride):
                raise ValueError("its attributes don't agree")
        sizes = {
            "items": self.size,
            "items + 1": self.size + 1,
            "channels": self.channels,
            "axes": len(self.grid.size),
            "last class": len(self.classes) - 1,
        }
        # The caches don't refer to self, so that dropping a version frees it at once.
        self._read = VersionColumns(self._folder, sizes)
        self._load_part = cache(partial(read_part, root))
        self._places: dict[str, ItemLocations] = {}

    def __reduce__(self) -> tuple[type["Version"], tuple[Location, str]]:
        return Version, (self.root, self.name)

    def has(self, kind: Kind) -> bool:
        """Say whether the dataset was prepared with this kind of annotation. Some items may still lack it."""
        if kind is Kind.MASK and MaskTraits.NAME in self._tables:
            return bool(self.masks.found.any())
        return kind in self._tables or (kind is Kind.LABELS and VECTORS in self._tables)

    def items_with(self, kind: Kind) -> Booleans:
        """Say for each item whether it has this kind of annotation. An empty pick list counts."""
        if kind is Kind.MASK:
            return self.masks.found
        if kind.is_array:
            return self.places(kind).found
        if kind is Kind.POINTS:
            return self.has_points
        if self.label_vectors:
            return self.label_vectors.labelled
        if self.labels is None:
            return np.zeros(self.size, bool)
        return ~np.isnan(self.labels)

    # The items.

    @lazy_property
    def ids(self) -> tuple[str, ...]:
        """Each item's id."""
        return StoredItems(self._read).ids()

    @lazy_property
    def files(self) -> tuple[str, ...]:
        """Each item's file, as a path below SOURCE."""
        return StoredItems(self._read).files()

    @lazy_property
    def shapes(self) -> Integers:
        """Each item's (z, y, x) or (y, x) shape."""
        return StoredItems(self._read).shapes()

    @lazy_property
    def folds(self) -> NDArray[np.int16]:
        """Each item's fold."""
        return StoredItems(self._read).folds()

    @lazy_property
    def groups(self) -> NDArray[np.uint64]:
        """For each item, a digest that stands for its group."""
        return StoredItems(self._read).groups()

    @property
    def skipped(self) -> list[tuple[str, str]]:
        """The files and items that the run couldn't use, each with the cause."""
        if StoredSkips.NAME not in self._tables:
            return []
        return StoredSkips(self._read).skipped()

    # Where their voxels lie.

    @lazy_property
    def images(self) -> ItemLocations:
        """Where each item's image lies."""
        return self.places(Kind.IMAGE)

    @lazy_property
    def masks(self) -> ItemLocations:
        """Where each item's mask lies, if it has one. `places` also has the arrays that only say where labels hold."""
        return self.mask_traits.true_masks(self.places(Kind.MASK))

    @lazy_property
    def paired(self) -> ItemLocations:
        """Where each item's paired image lies, if it has one."""
        return self.places(Kind.PAIRED)

    def places(self, kind: str) -> ItemLocations:
        """Say where each item's array of this kind lies. If the dataset lacks the kind, every item's is nowhere."""
        load: Callable[[str], Part] = self._load_part
        if Kind(kind).lies_with_image:
            load = partial(_load_mask, self._load_part)
        if kind not in self._tables:
            return ItemLocations((), np.full(self.size, NOWHERE, np.int32), np.zeros(self.size, np.int32), load)
        if kind not in self._places:
            locations = StoredLocations(self._read, kind).locations(load)
            read_shapes = None if kind == Kind.PAIRED else StoredItems(self._read).shapes
            self._places[kind] = replace(locations, load=FittingParts(locations, read_shapes))
        return self._places[kind]

    def keys(self, kind: str) -> Integers:
        """Return the key that each item's array of this kind was made under, or 0 if it has none."""
        if kind not in self._tables:
            return np.zeros(self.size, np.int64)
        return StoredLocations(self._read, kind).keys()

    # Their statistics.

    def item_moments(self, rows: Integers | slice = slice(None)) -> Moments:
        """Return the moments of each of these images."""
        return StoredMoments(self._read).of(rows)

    def moments(self, rows: Integers) -> Moments:
        """Return the moments of these images taken together."""
        return pooled(self.item_moments(rows))

    def paired_moments(self, rows: Integers) -> Moments:
        """Return the moments of these items' paired images taken together."""
        rows_with_pair = rows[self.paired.found[rows]]
        return pooled(moments_in_parts(self.paired.take(rows_with_pair)))

    def stats(self, rows: Integers) -> Stats:
        """Return the statistics of these images taken together. Their quantiles are read on first use."""
        return Stats(**vars(self.moments(rows)), _load_quantiles=partial(_read_quantiles, self, rows))

    @lazy_property
    def index(self) -> VoxelIndex:
        """The patch index, on the patches of `grid`."""
        index = VoxelIndex.read(self._read)
        with failures.reading(self._folder):
            index.check(self.shapes, self.grid)
        return index

    # Their annotations.

    @lazy_property
    def labels(self) -> NDArray[np.float64] | None:
        """Each item's label, or NaN if it has none. This is None if the dataset has no labels, or has vectors."""
        if Kind.LABELS not in self._tables:
            return None
        labels = StoredLabels(self._read).labels()
        if self.label_classes and not np.isin(labels[~np.isnan(labels)], np.arange(len(self.label_classes))).all():
            raise DatasetError(f"{self._folder}: it is damaged (it has a label that is no class)")
        return labels

    @lazy_property
    def label_vectors(self) -> LabelVectors | None:
        """Each item's label, if labels are vectors."""
        if VECTORS not in self._tables:
            return None
        with failures.reading(self._folder / VECTORS):
            return LabelVectors.read(self._read, self.label_classes)

    @lazy_property
    def item_columns(self) -> dict[str, Column]:
        """The columns that `columns` kept, by name. Each has a float64 or a text for every item."""
        if ITEM_COLUMNS not in self._tables:
            return {}
        with failures.reading(self._folder / ITEM_COLUMNS):
            return read_item_columns(self._read, self.size)

    def label(self, row: int) -> Label | None:
        """Return an item's class id, the number to regress on, or its vector."""
        if self.label_vectors and self.label_vectors.labelled[row]:
            return np.asarray(self.label_vectors.dense(np.array([row]))[0])
        if self.labels is None:
            return None
        value = self.labels[row]
        if np.isnan(value):
            return None
        return int(value) if self.label_classes else float(value)

    def label_name(self, row: int) -> str | float | None:
        """Return the name of an item's class, the number to regress on, or its vector in words."""
        if self.label_vectors:
            return self.label_vectors.describe(row)
        label = self.label(row)
        assert not isinstance(label, np.ndarray)
        return self.label_classes[label] if isinstance(label, int) else label

    @property
    def mask_ids(self) -> dict[int, int]:
        """The class id of each value in the masks' sources."""
        if StoredMaskIds.NAME not in self._tables:
            return {}
        return StoredMaskIds(self._read).ids_by_value()

    @lazy_property
    def mask_traits(self) -> MaskTraits:
        """What each item's mask holds besides class ids."""
        return MaskTraits.read(self._read) if MaskTraits.NAME in self._tables else MaskTraits.none(self.size)

    @lazy_property
    def has_instances(self) -> bool:
        """Whether the masks number objects."""
        return bool(self.mask_traits.have(MaskFlag.INSTANCES).any())

    def unknown_classes(self, kind: Kind, row: int) -> NDArray[np.uint16]:
        """Return the ids of the classes that other items' masks, or pick lists, look for and this item's don't."""
        if StoredUnknownClasses.name(kind) not in self._tables:
            return np.zeros(0, np.uint16)
        stored = StoredUnknownClasses(self._read, kind)
        number = int(stored.sets()[row])
        members = stored.members()
        if number >= len(members.start) - 1:
            raise DatasetError(f"{self._folder}: it is damaged (it names a set of classes that it lacks)")
        return members[number][0]

    def lacks_classes(self, kind: Kind) -> Booleans:
        """Say for each item whether it has any `unknown_classes`."""
        if StoredUnknownClasses.name(kind) not in self._tables:
            return np.zeros(self.size, bool)
        stored = StoredUnknownClasses(self._read, kind)
        return np.isin(stored.sets(), np.flatnonzero(stored.members().lengths))

    @lazy_property
    def has_points(self) -> Booleans:
        """Which items have a pick list, even an empty one."""
        if not self.has(Kind.POINTS):
            return np.broadcast_to(np.False_, self.size)
        return StoredPoints(self._read).has_list()

    @lazy_property
    def all_points(self) -> PointTable:
        """The points of every item. The dataset must have points."""
        return StoredPoints(self._read).points()

    def points(self, row: int) -> Points | None:
        """Return an item's points, or None if it has no pick list."""
        if not self.has_points[row]:
            return None
        coords, classes = self.all_points[row]
        return Points(coords, classes, self.point_details.rotations(row), self.point_details.columns(row))

    @lazy_property
    def point_details(self) -> PointDetails:
        """The points' rotations and other columns. The dataset must have points."""
        return PointDetails(self._folder, self._read, self._tables, self.all_points.lengths)

    @property
    def point_counts(self) -> ClassCounts:
        """The points of each class in each patch of `grid`. The dataset must have points."""
        counts = StoredPoints(self._read).counts()
        with failures.reading(self._folder):
            counts.check(self.grid.counts(self.shapes).prod(axis=1))
        return counts

    # Checks.

    def check_inherited(self) -> None:
        """Raise `DatasetError` unless all that a run takes over, and can't work out again, is readable."""
        StoredItems(self._read).check_inherited()
        for kind in ARRAY_KINDS:
            if kind in self._tables:
                StoredLocations(self._read, kind).check_inherited()
        if Kind.LABELS in self._tables:
            StoredLabels(self._read).labels()
        _ = self.label_vectors, self.item_columns
        if StoredMaskIds.NAME in self._tables:
            StoredMaskIds(self._read).ids_by_value()
        if self.has(Kind.POINTS):
            StoredPoints(self._read).check_inherited()
            self.point_details.check_inherited()
            self.lacks_classes(Kind.POINTS)

    def check(self) -> None:
        """Raise `DatasetError` unless every table is as it was written."""
        check_tree(self._folder, "")
        columns = []
        for path in files.sizes_below(self._folder):
            folder, _, file_name = path.rpartition("/")
            # A table is one folder down, and its columns are two.
            if file_name == METADATA and "/" in folder:
                columns.append(folder)
        # Only the lengths are kept, so that the columns needn't all fit in memory at once.
        files.each(self.root, lambda column: len(read_array(self._folder / column)), columns)


def _existing_name(root: Location, name: str | None) -> str:
    """Return the name of the version that was asked for, once it is known that the dataset has it."""
    current = current_version(root)
    name = name or current
    if name is None:
        raise DatasetError(f"{root}: nothing has been published yet; run `patchwell prepare` to finish it")
    if VERSION_NAME.fullmatch(name) and (name == current or files.size_of(root / VERSIONS / name / METADATA)):
        return name
    raise DatasetError(
        f"{root}: it has no version {name!r}; the current one is {current}, and replaced ones go after `keep`"
    )


def _patch_sides(value: object) -> tuple[int, ...]:
    """A patch may be larger than any item."""
    return sides(value, most=sys.maxsize)


def _regions(stored: object) -> dict[str, list[int]]:
    return {name: [typed(value, int) for value in typed(values, list)] for name, values in typed(stored, dict).items()}


def _radii(value: object) -> dict[str, str]:
    radii: dict[str, str] = typed(value, dict)
    for radius in radii.values():
        Length.parse(typed(radius, str))
    return radii


def _read_quantiles(version: Version, rows: Integers) -> list[Quantiles]:
    return quantiles_of(version.images.take(rows))


def _load_mask(load_part: Callable[[str], Part], name: str) -> Part:
    part = load_part(name)
    mask = masks_in(part)
    if mask is None:
        raise DatasetError(f"{part.folder}: it is damaged (it has no mask)")
    return mask
