"""Parts that hold many small items in one shard, so that the number of files follows bytes and not items."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.quantiles import Quantiles
from patchwell.core.space.geometry import Triple, round_up, triple
from patchwell.fs import files
from patchwell.fs.paths import Location
from patchwell.store.arrays import BYTES_CODEC, array_metadata, chunk_key, read_array, write_arrays
from patchwell.store.forms import texts, typed, whole
from patchwell.store.parts.folders import RECORD, new_part
from patchwell.store.parts.item_record import ItemRecord, ItemRecords, MaskIds
from patchwell.store.parts.layout import default_chunk
from patchwell.store.parts.ome import LEVEL, stored_axes
from patchwell.store.parts.part import Part, ShardRegion, array_attributes, finish_part
from patchwell.store.parts.shard_files import Shard
from patchwell.store.parts.shards import ShardWriter
from patchwell.store.parts.storage import Storage
from patchwell.store.records import METADATA, write_group
from patchwell.store.tables.ragged import Columns, Ragged

# A pack has a key for each row, so its name has this in place of one.
PACK_KEY = 0
# The most that a pack holds.
PACK_BYTES = 2**28
PACK_ROWS = 2**15
# The table of the class ids of a pack's masks.
_MAPPING = "mapping"
# The table of the code tables of a pack's masks.
_CODES = "codes"
_NO_CODES = np.zeros((0, 3), np.int64)
_LARGE_BYTES = 2**24
# An index entry is an offset and a length of 64 bits each.
_ENTRY_BYTES = 16
# The sides of chunk to try for items of several shapes, by their number of axes.
_CHUNK_SIDES = {2: (64, 32, 16), 3: (16, 8)}
_MOST_PADDED_SIZE = 1.1


class Pack(Part):
    """A part that holds many items. Its fields are arrays with a row for each.

    Each item's chunks follow those of the item before, in the order of channel, z, y and x.

    Attributes:
        has_quantiles: Whether `quantiles` can be read. Otherwise percentiles come from `knots`.
    """

    def __init__(self, name: str, folder: Location, record: dict[str, Any]) -> None:
        super().__init__(name, folder, record)
        if len(self.shards) != (0 if self.links else 1):
            raise ValueError("a pack has one shard")
        self.has_quantiles = typed(record["has_quantiles"], bool)
        self._field_names = texts(record["fields"])
        # A pack that an older release wrote lacks this attribute.
        self._optional_field_names = texts(record.get("optional_fields", []))
        if not self.links:
            self._shard_path = folder / LEVEL / chunk_key([0] * whole(record["axes"], 1, len("nczyx")))

    def _read_column(self, name: str) -> NDArray[Any]:
        return read_array(self.folder / RECORD / name)

    def _optional_field(self, name: str, row: int) -> NDArray[Any] | None:
        if name not in self._optional_field_names:
            return None
        value = np.asarray(self.column(name)[row])
        return value if value.any() else None

    def _shard_file(self, number: int) -> tuple[Location, int]:
        entries = 0 if self.storage.holds_files else int(self.column("start")[-1])
        return self._shard_path, entries

    def mask_ids(self, row: int) -> MaskIds:
        values, ids = Ragged.read(self.column, _MAPPING, "value", "id")[row]
        return MaskIds(tuple(values.tolist()), tuple(ids.tolist()))

    def _code_rows(self, row: int) -> NDArray[Any]:
        return Ragged.read(self.column, _CODES, "rows")[row][0]

    def item_record(self, row: int) -> ItemRecord:
        """Return an item's record as it was stored, with any fields that only a newer release knows."""
        return ItemRecord(
            fields={name: self.column(name)[row] for name in self._field_names},
            optional_fields={name: self._optional_field(name, row) for name in self._optional_field_names},
            mask_ids=self.mask_ids(row) if self.storage.is_mask else None,
            codes=self.code_table(row),
        )

    def knots(self, rows: Integers) -> Floats:
        """Return the percentiles `item_record.KNOTS` of these items, as an array of (item, channel, knot)."""
        return np.asarray(self.column("knots")[rows] + self.moments.mean[rows, :, None])

    def span(self, row: int) -> tuple[int, int]:
        """Return where an item starts and stops. Picture files are counted in bytes, and all else in chunks."""
        first, stop = self.column("start")[row : row + 2].tolist()
        return first, stop

    @property
    def nominal_bytes(self) -> NDArray[np.int64]:
        """How much room each item takes before any zstd."""
        unit = 1 if self.storage.holds_files else self.storage.chunk_bytes
        return np.diff(self.column("start")) * unit

    def is_unchanged(self) -> bool:
        """Read the whole shard, and return whether it matches its checksum."""
        return self.open_shard(0).checksum(lambda _: None) == self.shards[0].xxh3

    def regions(self, row: int, origins: Integers, size: Triple) -> list[ShardRegion]:
        extent = self.extent(row)
        return [ShardRegion(0, self.column("start").item(row), extent, (0, 0, 0), extent)]

    def check(self) -> None:
        self._check_array()
        for name in [*self._field_names, *self._optional_field_names]:
            self._checked_column(name)
        if self.storage.is_mask:
            self.mask_ids(0)
            self.code_table(0)
        if self.has_quantiles:
            self.quantiles()

    def _check_array(self) -> None:
        self.open_shard(0)
        self.column("start")
        self._check_metadata()


class PackFields:
    """Collects the records of up to `capacity` items, as a column for each field."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows = 0
        self._columns: Columns = {}
        self._optional_columns: Columns = {}

    def add(self, records: ItemRecords) -> None:
        """Add some items' fields."""
        rows = slice(self._rows, self._rows + records.count)
        self._set_rows(self._columns, rows, records.fields)
        self._set_rows(self._optional_columns, rows, records.optional_fields)
        self._rows = rows.stop

    def _set_rows(self, columns: Columns, rows: slice, fields: Mapping[str, NDArray[Any] | None]) -> None:
        """Fill in some items' values. A column is made only once an item has a value for it."""
        for name, values in fields.items():
            if values is None:
                continue
            if name not in columns:
                columns[name] = np.zeros((self._capacity, *values.shape[1:]), values.dtype)
            columns[name][rows] = values

    def attributes(self) -> dict[str, Any]:
        """Return the attributes by which a pack's record names the columns."""
        attributes = {"fields": list(self._columns)}
        if self._optional_columns:
            attributes["optional_fields"] = list(self._optional_columns)
        return attributes

    def write(self, folder: Location, others: Columns) -> None:
        """Write the columns, along with some others."""
        columns = {name: column[: self._rows] for name, column in (self._columns | self._optional_columns).items()}
        columns |= others
        write_arrays(folder, columns)


@dataclass(frozen=True)
class _ArrayForm:
    """How a pack's one shard appears to zarr."""

    shape: list[int]
    shard: list[int]
    chunk: list[int]
    axis_names: list[str]


class PackWriter:
    """Writes items into a new pack, as they come. The caller closes it, finished or not.

    If the items have one shape, zarr sees the pack as a plain stack of them. Otherwise it sees a list of chunks.

    Args:
        root: The dataset's folder.
        storage: How the chunks are to be kept.
        shapes: The shape of each item that may be added. Not all of them have to be.
    """

    def __init__(self, root: Location, storage: Storage, shapes: NDArray[np.int64]) -> None:
        self.folder = new_part(root, "pack", PACK_KEY)
        self.storage = storage
        self._common_shape = _common_shape(shapes)
        self._fields = PackFields(len(shapes))
        self._mask_ids: list[MaskIds] = []
        self._code_rows: list[Integers] = []
        self._index = bytearray()
        self._starts = [0]
        axes = len(self._array_form().shape)
        self._shard = ShardWriter(self.folder / LEVEL / chunk_key([0] * axes), storage)

    @property
    def _rows(self) -> int:
        return len(self._starts) - 1

    def close(self) -> None:
        """Let go of the shard file."""
        self._shard.close()

    def add(self, record: ItemRecord, content: NDArray[Any] | bytes) -> None:
        """Add an item. `content` is its (c, z, y, x) values as they are to be stored, or its picture file."""
        if record.mask_ids:
            self._mask_ids.append(record.mask_ids)
            self._code_rows.append(record.codes.rows if record.codes else _NO_CODES)
        self.add_many(ItemRecords.of_one(record), [content] if isinstance(content, bytes) else content[None])

    def add_many(self, records: ItemRecords, content: NDArray[Any] | list[bytes]) -> None:
        """Add images. `content` is their (item, c, z, y, x) values as they are to be stored, or their picture files."""
        self._fields.add(records)
        if isinstance(content, list):
            for file in content:
                self._shard.add_bytes(file)
                self._starts.append(self._shard.length)
            return
        channels = content.reshape(-1, *content.shape[2:])
        # A large picture goes channel by channel, which keeps its copies small.
        pieces = np.split(channels, len(channels)) if content.nbytes > _LARGE_BYTES else [channels]
        for piece in pieces:
            self._index += self._shard.add_chunks(self.storage.chunked(piece)).data
        start = self._starts[-1]
        stop = len(self._index) // _ENTRY_BYTES
        chunks_an_item = (stop - start) // records.count
        self._starts += range(start + chunks_an_item, stop + 1, chunks_an_item)

    def copy(self, pack: Pack, shard: Shard, row: int) -> None:
        """Add an item of another pack. That pack must be stored alike, except for the shape of its chunks."""
        first, stop = pack.span(row)
        content: NDArray[Any] | bytes
        if self.storage.holds_files:
            content = shard.bytes_at(first, stop)
        else:
            content = pack.storage.unchunked(shard.chunks(shard.index[first:stop]), pack.extent(row))
        self.add(pack.item_record(row), content)

    def finish(self, quantiles: Sequence[Quantiles] = ()) -> str:
        """Write the index, the fields and the record, and return the pack's name."""
        shard = self._shard.finish(None if self.storage.holds_files else np.frombuffer(self._index, "<u8"))
        form = self._array_form()
        self._write_metadata(form)
        self._write_columns()
        record = {
            "kind": "pack",
            **array_attributes(self.storage, [shard]),
            "axes": len(form.shape),
            **self._fields.attributes(),
            "has_quantiles": bool(quantiles),
        }
        if any(map(len, self._code_rows)):
            record["has_codes"] = True
        finish_part(self.folder, record, quantiles)
        return self.folder.name

    def _write_metadata(self, form: _ArrayForm) -> None:
        dtype = np.dtype(np.uint8) if self.storage.holds_files else self.storage.dtype
        codec = BYTES_CODEC if self.storage.holds_files else self.storage.codec(form.chunk)
        metadata = array_metadata(form.shape, dtype, form.shard, codec, dimension_names=form.axis_names)
        files.write_file(self.folder / LEVEL / METADATA, metadata)
        write_group(self.folder)

    def _write_columns(self) -> None:
        columns = {"start": np.array(self._starts)}
        if self.storage.is_mask:
            write_group(self.folder / RECORD / _MAPPING)
            lengths = [len(mask.ids) for mask in self._mask_ids]
            values = np.array([value for mask in self._mask_ids for value in mask.values], np.int64)
            ids = np.array([class_id for mask in self._mask_ids for class_id in mask.ids], np.uint16)
            columns |= Ragged.of(lengths, value=values, id=ids).as_table(_MAPPING)
        if any(map(len, self._code_rows)):
            write_group(self.folder / RECORD / _CODES)
            code_tables = Ragged.of(list(map(len, self._code_rows)), rows=np.concatenate(self._code_rows))
            columns |= code_tables.as_table(_CODES)
        self._fields.write(self.folder / RECORD, columns)

    def _array_form(self) -> _ArrayForm:
        """Describe the array that the items added so far make up."""
        storage = self.storage
        length = self._starts[-1]
        if storage.holds_files:
            return _ArrayForm(shape=[length], shard=[length], chunk=[length], axis_names=["byte"])
        if self._common_shape is None:
            chunk = storage.chunk[-storage.ndim :]
            axis_names = ["chunk", *"zyx"[-storage.ndim :]]
            return _ArrayForm(shape=[length, *chunk], shard=[length, *chunk], chunk=[1, *chunk], axis_names=axis_names)
        padded = list(map(round_up, triple(self._common_shape), storage.chunk))
        return _ArrayForm(
            shape=[self._rows, *stored_axes(storage, storage.channels, self._common_shape)],
            shard=[self._rows, *stored_axes(storage, storage.channels, padded)],
            chunk=[1, *stored_axes(storage, 1, storage.chunk)],
            axis_names=["item", *stored_axes(storage, "c", "zyx")],
        )


def _common_shape(shapes: NDArray[np.int64]) -> tuple[int, ...] | None:
    if (shapes == shapes[0]).all():
        return tuple(shapes[0].tolist())
    return None


def pack_chunk(shapes: NDArray[np.int64]) -> Triple:
    """Choose the chunk shape for a pack of items with these shapes.

    If the shapes differ, it is the largest square or cube that pads the items by a tenth at most.
    """
    common_shape = _common_shape(shapes)
    if common_shape:
        return default_chunk(common_shape)
    ndim = shapes.shape[1]
    voxels = shapes.prod(axis=1).sum()
    for side in _CHUNK_SIDES[ndim]:
        chunks = ((shapes + side - 1) // side).prod(axis=1).sum()
        if chunks * side**ndim <= _MOST_PADDED_SIZE * voxels:
            break
    return triple([side] * ndim)
