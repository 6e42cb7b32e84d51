"""Parts that hold one item, and its mask, as an OME-Zarr image."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.lazy import lazy_property
from patchwell.core.quantiles import Quantiles
from patchwell.core.space.geometry import Box, Geometry, Triple, triple
from patchwell.fs import failures, files
from patchwell.fs.paths import Location
from patchwell.store.arrays import chunk_key, read_array, write_array
from patchwell.store.forms import FINITE, Form, sides, typed
from patchwell.store.links.table import write_links
from patchwell.store.parts.item_record import ItemRecord, MaskIds
from patchwell.store.parts.layout import Layout
from patchwell.store.parts.ome import CONTRAST, MASK, stored_axes, write_array_metadata, write_image_metadata
from patchwell.store.parts.part import CoarserLevel, Part, ShardRegion, array_attributes, finish_part, links_folder
from patchwell.store.parts.shards import ABSENT, ShardRecord, ShardWriter
from patchwell.store.parts.storage import Storage
from patchwell.store.records import write_group
from patchwell.store.tables.ragged import Columns

# The array beside a mask's voxels that holds its code table.
_CODES = "codes"
# The kind of an image that has links in place of shards.
LINKED_IMAGE = "linked image"
_STEPS = Form("float64", (3,), (1e-3, FINITE[1]))
_SHIFTS = Form("float64", (3,), FINITE)


@dataclass(frozen=True)
class ShardedArray:
    """The voxels of an image or of its mask, and the folder that they lie in or go to."""

    folder: Location
    storage: Storage
    layout: Layout
    # Which resolution they are, where 0 is the finest.
    level: int = 0

    def shard_path(self, number: int) -> Location:
        """Return the file of a shard."""
        corner = self.layout.shards[number].start
        position = [start // side for start, side in zip(corner, self.layout.shard, strict=True)]
        return self.folder / str(self.level) / chunk_key(stored_axes(self.storage, 0, position))

    def write_shard(self, number: int, tiles: Iterable[tuple[Box, NDArray[Any]]]) -> ShardRecord:
        """Write a shard from (c, z, y, x) tiles as they come. Each tile must start on a chunk's corner."""
        shard_box = self.layout.shards[number]
        index = np.full(self.layout.index_shape, ABSENT, "<u8")
        with closing(ShardWriter(self.shard_path(number), self.storage)) as writer:
            for tile, values in tiles:
                entries = index[:, *self.storage.cells(tile.slices(within=shard_box))]
                entries[...] = writer.add_chunks(self.storage.chunked(values)).reshape(entries.shape)
            return writer.finish(index)


@dataclass(frozen=True)
class WrittenVoxels:
    """One level of an image or a mask: either its shards, which are on disk, or its links."""

    array: ShardedArray
    shards: Sequence[ShardRecord]
    links: Columns | None = None

    def attributes(self) -> dict[str, Any]:
        """Describe the array as JSON values."""
        storage = self.array.storage
        layout = self.array.layout
        shapes = {"shape": layout.extent, "shard": layout.shard, "chunk": layout.chunk}
        attributes = array_attributes(storage, self.shards)
        return attributes | {name: list(shape[-storage.ndim :]) for name, shape in shapes.items()}

    def as_part(self) -> "Image":
        """Return a part from which the shards can be read, although their own isn't finished."""
        return Image(self.array.folder.name, self.array.folder, self.attributes(), self.array.level)

    def write_metadata(self) -> None:
        """Write what zarr needs to read the shards, or else the links."""
        array = self.array
        if self.links:
            write_links(links_folder(array.folder, array.level), self.links)
        else:
            write_array_metadata(array.folder / str(array.level), array.layout, array.storage)


class WrittenLevel(NamedTuple):
    """A coarser level, with the steps and the shifts that `CoarserLevel` explains."""

    voxels: WrittenVoxels
    steps: Sequence[float]
    shifts: Sequence[float]


@dataclass(frozen=True)
class WrittenArray:
    """An image or a mask whose voxels are in place, and what its part is to record of it."""

    voxels: WrittenVoxels
    record: ItemRecord
    # One for each channel of an image. A mask has none.
    quantiles: Sequence[Quantiles] = ()
    levels: Sequence[WrittenLevel] = ()

    @property
    def folder(self) -> Location:
        """The folder of the image or of the mask."""
        return self.voxels.array.folder

    def display_levels(self) -> Floats | None:
        """Return the stored numbers that `display_attributes` takes, or None for a mask."""
        if not self.quantiles:
            return None
        values = np.array([channel.percentile([0, *CONTRAST, 100]) for channel in self.quantiles])
        fields = self.record.fields
        return np.asarray((values.T - fields["offset"]) / fields["scale"]).T

    def attributes(self) -> dict[str, Any]:
        """Return the record, and the description of the array, as JSON values."""
        fields = self.record.fields | self.record.optional_fields
        if self.record.mask_ids:
            fields |= {"values": self.record.mask_ids.values, "ids": self.record.mask_ids.ids}
        if self.record.codes:
            fields |= {"has_codes": True}
        attributes = {name: np.asarray(value).tolist() for name, value in fields.items()}
        if self.levels:
            attributes["levels"] = [
                voxels.attributes() | {"steps": list(steps), "shifts": list(shifts)}
                for voxels, steps, shifts in self.levels
            ]
        return attributes | self.voxels.attributes()


class Image(Part):
    """A part that holds one item, in row 0. Its fields are attributes of its record.

    Attributes:
        layout: How the item is cut into shards and chunks.
        mask: The item's mask, which is read like a part of its own. None if it has none.
    """

    def __init__(self, name: str, folder: Location, record: dict[str, Any], level: int = 0) -> None:
        super().__init__(name, folder, record)
        shape = sides(record["shape"])
        self.layout = Layout(triple(shape), self.storage.channels, self.storage.chunk, triple(sides(record["shard"])))
        shard_count = 0 if self.links else self.layout.shard_count
        if len(shape) != self.storage.ndim or shard_count != len(self.shards) or self.storage.holds_files:
            raise ValueError("its shapes don't agree")
        self.mask = Image(name, folder / MASK, record["mask"]) if record.get("mask") else None
        self._record = record
        self._array = ShardedArray(folder, self.storage, self.layout, level)
        entries = [] if level else typed(record.get("levels", []), list)
        self.levels = [self._level(number, typed(entry, dict)) for number, entry in enumerate(entries, 1)]

    def _level(self, number: int, entry: dict[str, Any]) -> CoarserLevel:
        part = type(self)(self.name, self.folder, entry, number)
        if (part.storage.dtype, part.storage.channels) != (self.storage.dtype, self.storage.channels):
            raise ValueError("its levels don't agree")
        return CoarserLevel(
            part, _STEPS.checked(np.array(entry["steps"]), len), _SHIFTS.checked(np.array(entry["shifts"]), len)
        )

    @property
    def _coarser(self) -> list["Image"]:
        return [level.part for level in self.levels if isinstance(level.part, Image)]

    @property
    def piece_count(self) -> int:
        return self.layout.shard_count

    def _read_column(self, name: str) -> NDArray[Any]:
        with failures.reading(self.folder):
            return np.array([self._record[name]])

    def _optional_field(self, name: str, row: int) -> NDArray[Any] | None:
        return None if self._record.get(name) is None else np.array(self.column(name)[0])

    def _shard_file(self, number: int) -> tuple[Location, int]:
        return self._array.shard_path(number), math.prod(self.layout.index_shape[:-1])

    def mask_ids(self, row: int) -> MaskIds:
        with failures.reading(self.folder):
            return MaskIds(tuple(self._record["values"]), tuple(self._record["ids"]))

    def _code_rows(self, row: int) -> NDArray[Any]:
        return read_array(self.folder / _CODES)

    def extent(self, row: int) -> Triple:
        return self.layout.extent

    def regions(self, row: int, origins: Integers, size: Triple) -> list[ShardRegion]:
        if len(origins) >= len(self.shards):
            # With so many boxes, opening a shard in vain costs less than finding out which are needed.
            return self._regions
        numbers = {number for origin in origins.tolist() for number in self.layout.shards_touching(origin, size)}
        return [self._regions[number] for number in numbers]

    @lazy_property
    def _regions(self) -> list[ShardRegion]:
        return [
            ShardRegion(shard=number, first_entry=0, span=self.layout.shard, start=box.start, shape=box.shape)
            for number, box in enumerate(self.layout.shards)
        ]

    def check(self) -> None:
        for image in [self, *self._coarser]:
            image._check_array()  # noqa: SLF001
        if not self.storage.is_mask:
            self.quantiles()
        if self.has_codes:
            with failures.reading(self.folder):
                self._code_rows(0)
        if self.mask:
            self.mask.check()

    def _check_array(self) -> None:
        for number in range(len(self.shards)):
            self.open_shard(number)
        self._check_metadata(str(self._array.level))

    def check_voxels(self, report_progress: Callable[[int], None] = lambda _: None) -> None:
        super().check_voxels(report_progress)
        for level in self.levels:
            level.part.check_voxels(report_progress)

    def shared_with(self, folder: Location, *, with_levels: bool = False) -> WrittenArray:
        """Give a new part the shards of this image or mask, so that it can have another mask or other levels.

        The shards are linked where the file system has links, and copied elsewhere.
        """
        levels = []
        if with_levels:
            for image, (_, steps, shifts) in zip(self._coarser, self.levels, strict=True):
                voxels = image._share_voxels(folder)  # noqa: SLF001
                levels.append(WrittenLevel(voxels, steps.tolist(), shifts.tolist()))
        fields = {name: value for name, value in self._record.items() if name != "levels"}
        record = ItemRecord(fields, optional_fields={}, codes=self.code_table(0))
        quantiles = () if self.storage.is_mask else self.quantiles()
        return WrittenArray(self._share_voxels(folder), record, quantiles, levels)

    def _share_voxels(self, folder: Location) -> WrittenVoxels:
        array = replace(self._array, folder=folder)
        for number in range(len(self.shards)):
            files.link_or_copy(self._array.shard_path(number), array.shard_path(number))
        return WrittenVoxels(array, self.shards)


def finish_image(item_id: str, geometry: Geometry, image: WrittenArray, mask: WrittenArray | None) -> None:
    """Write the metadata and the record of a part whose shards are on disk."""
    arrays = [image, mask] if mask else [image]
    for written in arrays:
        for voxels in [written.voxels, *(level.voxels for level in written.levels)]:
            voxels.write_metadata()
        if written.voxels.links:
            write_group(written.folder)
            write_group(links_folder(written.folder, 0).parent)
        else:
            coarser = [(level.steps, level.shifts) for level in written.levels]
            write_image_metadata(
                written.folder, geometry, name=item_id, coarser=coarser, contrast=written.display_levels()
            )
    if mask and mask.record.codes:
        write_array(mask.folder / _CODES, mask.record.codes.rows)
    kind = LINKED_IMAGE if image.voxels.links else "image"
    record = image.attributes() | {"kind": kind, "mask": mask.attributes() if mask else None}
    finish_part(image.folder, record, image.quantiles)
