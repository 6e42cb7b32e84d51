"""Parts: folders of voxels that are written once and shared by every version that names them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.lazy import lazy_property
from patchwell.core.quantiles import Quantiles
from patchwell.core.space.geometry import Box, Geometry, Triple, triple
from patchwell.core.space.placement import HeaderTerms, terms_from_fields
from patchwell.core.space.transform import SourceGrid, Transform
from patchwell.errors import DatasetError
from patchwell.fs import failures, files
from patchwell.fs.paths import Location
from patchwell.store.arrays import read_array, write_array
from patchwell.store.forms import Form, typed
from patchwell.store.links.table import Links
from patchwell.store.parts.code_table import CodeTable
from patchwell.store.parts.encoding import Encoding
from patchwell.store.parts.folders import RECORD
from patchwell.store.parts.item_fields import ItemFields
from patchwell.store.parts.item_record import FIELD_FORMS, MaskIds, stored_spacing
from patchwell.store.parts.ome import LEVEL
from patchwell.store.parts.shard_files import Shard, open_shard
from patchwell.store.parts.shards import ShardRecord
from patchwell.store.parts.storage import Storage
from patchwell.store.records import METADATA, finish_tree


class ShardRegion(NamedTuple):
    """The voxels that an item has in one shard."""

    shard: int
    # Its chunks' entries in the shard's index start here, and are laid out by channel and for a box of `span`.
    first_entry: int
    span: Triple
    # Where it lies in the item.
    start: Triple
    shape: Triple


class CoarserLevel(NamedTuple):
    """An item at a coarser resolution. Along z, y and x, voxel `i` lies at the item's coordinate `i * step + shift`."""

    # Its numbers mean what the item's own do.
    part: "Part"
    steps: Floats
    shifts: Floats


class Part(ItemFields):
    """A finished part, as its record describes it. Its items are its rows.

    Attributes:
        name: The name of its folder, by which versions refer to it.
        folder: Where it lies.
        storage: How its chunks are kept.
        shards: The length and checksum of each of its shard files.
        has_codes: Whether any of its masks has a `code_table`.
        links: Where its items' voxels lie in their sources, if it has none of its own. It then has no `shards`.
        levels: The coarser resolutions of its one item, from fine to coarse.
    """

    links: Links | None = None
    levels: Sequence[CoarserLevel] = ()

    def __init__(self, name: str, folder: Location, record: dict[str, Any]) -> None:
        self.name = name
        self.folder = folder
        self.storage = Storage.from_record(record)
        self.shards = tuple(
            ShardRecord(typed(shard["length"], int), typed(shard["xxh3"], str)) for shard in record["shards"]
        )
        self.has_codes = typed(record.get("has_codes", False), bool)
        self._columns: dict[str, NDArray[Any]] = {}
        self._code_tables: dict[int, CodeTable | None] = {}

    def column(self, name: str) -> NDArray[Any]:
        """Return a field for every item. It is read once, when it is first needed."""
        if name not in self._columns:
            self._columns[name] = self._checked_column(name)
        return self._columns[name]

    def _checked_column(self, name: str) -> NDArray[Any]:
        values = self._read_column(name)
        if name not in FIELD_FORMS:  # Only a newer release knows it.
            return values
        with failures.reading(self.folder / RECORD / name):
            return FIELD_FORMS[name].checked(values, self._size_named)

    def _size_named(self, name: str) -> int:
        match name:
            case "axes":
                return self.storage.ndim
            case "channels":
                return self.storage.channels
            case "items":
                return len(self.shapes)
            case "items + 1":
                return len(self.shapes) + 1
        return int(self.column(name)[-1])

    @abstractmethod
    def _read_column(self, name: str) -> NDArray[Any]:
        """Read a field for every item."""

    @abstractmethod
    def _optional_field(self, name: str, row: int) -> NDArray[Any] | None:
        """Return one item's value of an optional field, or None if it has none."""

    @abstractmethod
    def _shard_file(self, number: int) -> tuple[Location, int]:
        """Return where a shard lies, and how many entries its index has."""

    @abstractmethod
    def mask_ids(self, row: int) -> MaskIds:
        """Return the values of a mask's source, and the class id stored for each."""

    def code_table(self, row: int) -> CodeTable | None:
        """Return what a mask's stored numbers stand for, or None if they are its class ids."""
        if not self.has_codes:
            return None
        if row not in self._code_tables:
            with failures.reading(self.folder):
                rows = self._code_rows(row)
                self._code_tables[row] = CodeTable.checked(rows) if len(rows) else None
        return self._code_tables[row]

    @abstractmethod
    def _code_rows(self, row: int) -> NDArray[Any]:
        """Read the rows of a mask's code table. A mask of class ids has none."""

    @abstractmethod
    def regions(self, row: int, origins: Integers, size: Triple) -> list[ShardRegion]:
        """Return the item's region in each shard that may hold some of these boxes."""

    @abstractmethod
    def check(self) -> None:
        """Raise `DatasetError` unless the part is whole, as far as can be told without reading voxels."""

    def open_shard(self, number: int, max_mapped: int = 0) -> Shard:
        """Open a shard file. Raises `DatasetError` unless it has its recorded length and a sound index."""
        path, entries = self._shard_file(number)
        return open_shard(path, self.shards[number].length, self.storage, entries, max_mapped)

    def check_voxels(self, report_progress: Callable[[int], None] = lambda _: None) -> None:
        """Read every shard, and raise `DatasetError` unless each matches its checksum."""
        for number, record in enumerate(self.shards):
            shard = self.open_shard(number)
            if shard.checksum(report_progress) != record.xxh3:
                raise DatasetError(f"{shard.path}: it is damaged (its checksum doesn't match)")

    def _check_metadata(self, array: str = LEVEL) -> None:
        for folder in (self.folder, self.folder / array):
            if not files.size_of(folder / METADATA):
                raise DatasetError(f"{folder}: it is damaged (it has no {METADATA})")

    @property
    def rows(self) -> int:
        """How many items it holds, whether or not a version still uses them."""
        return len(self.keys)

    @property
    def piece_count(self) -> int:
        """How many tasks it takes to go through its voxels: one for each shard that it has, or would have."""
        return 1

    @property
    def stored_bytes(self) -> int:
        """The size of its shard files, with those of its levels."""
        return sum(shard.length for shard in self.shards) + sum(level.part.stored_bytes for level in self.levels)

    def extent(self, row: int) -> Triple:
        """Return an item's (z, y, x) shape. An image is one plane deep."""
        shape = self.column("shape")[row].tolist()
        depth = shape[0] if len(shape) == 3 else 1
        return depth, shape[-2], shape[-1]

    def geometry(self, row: int) -> Geometry:
        """Return an item's shape, channels and spacing."""
        spacing = stored_spacing(self.voxel_sizes[row].tolist(), self.unit_codes[row])
        return Geometry(self.extent(row), self.storage.ndim, self.storage.channels, spacing)

    def source_grid(self, row: int) -> SourceGrid:
        """Return the grid that an item has in its file, and the way there."""
        shape, steps, shifts = self.source_grids[row]
        matrix = self._optional_field("to_source", row)
        box = self._optional_field("source_box", row)
        depths = self._optional_field("slice_depths", row)
        return SourceGrid(
            extent=triple(shape),
            to_source=Transform.scaling(steps, shifts) if matrix is None else Transform.from_matrix(matrix),
            kept=None if box is None else Box(triple(box[0]), triple(box[1])),
            depths=() if depths is None else tuple(depths.tolist()),
        )

    def crop_key(self, row: int) -> int:
        """Return the digest of all that decided the box that an item was cropped to, or 0 if none was looked for."""
        key = self._optional_field("crop_key", row)
        return 0 if key is None else int(key)

    def to_world(self, row: int) -> Transform | None:
        """Return the map from an item's voxels to millimetres in the world, or None if none was stored.

        Its `nifti` property is the item's affine.
        """
        affine = self._optional_field("affine", row)
        return None if affine is None else Transform.from_nifti(affine)

    def header_terms(self, row: int) -> HeaderTerms | None:
        """Return what else the header of an item's source said of where it lies, if that was stored."""
        with failures.reading(self.folder):
            return terms_from_fields(lambda name: self._optional_field(name, row))

    @lazy_property
    def encoding(self) -> Encoding:
        """What the stored numbers mean, with a row of scales and offsets for each item."""
        return Encoding(self.storage.dtype, self.column("scale"), self.column("offset"))

    @lazy_property
    def to_values(self) -> NDArray[np.floating[Any]]:
        """For each item, the coefficients that give the source's values."""
        return self.encoding.to_values()

    @lazy_property
    def all_finite(self) -> list[bool]:
        """For each item, whether it is free of NaN and infinity."""
        return list((self.column("non_finite").sum(axis=1) == 0).tolist())

    def holds_whole_numbers(self, rows: Integers | int) -> bool:
        """Return whether the encoding of these items can only give whole numbers."""
        scale = self.encoding.scale[rows]
        offset = self.encoding.offset[rows]
        return self.storage.dtype.kind != "f" and bool((scale == 1).all()) and not (offset % 1).any()

    def quantiles(self) -> list[Quantiles]:
        """Read each channel's distribution, over all the part's items together."""
        folder = self.folder / RECORD / "quantiles"
        with failures.reading(folder):
            channels, values, ranks = Form("float64", (None, 3)).checked(read_array(folder), self._size_named).T
            if (np.diff(channels) < 0).any() or not np.array_equal(np.unique(channels), range(self.storage.channels)):
                raise ValueError("it doesn't have the knots of each channel in turn")
        cuts = np.searchsorted(channels, np.arange(1, self.storage.channels))
        return list(map(Quantiles, np.split(np.array(values), cuts), np.split(np.array(ranks), cuts)))


def array_attributes(storage: Storage, shards: Sequence[ShardRecord]) -> dict[str, Any]:
    """Return the attributes of a record that every kind of part has."""
    return storage.as_record() | {"shards": [asdict(shard) for shard in shards]}


def finish_part(folder: Location, record: dict[str, Any], quantiles: Sequence[Quantiles]) -> None:
    """Write a part's quantiles, if it has any, and then its record. From then on the part counts as finished."""
    if quantiles:
        knots = [
            np.column_stack([np.full(len(channel.values), number), channel.values, channel.ranks])
            for number, channel in enumerate(quantiles)
        ]
        write_array(folder / RECORD / "quantiles", np.concatenate(knots))
    finish_tree(folder, RECORD, record)


def links_folder(part: Location, level: int) -> Location:
    """Return where a part keeps the links of one level of resolution."""
    return part / RECORD / "links" / str(level)
