"""One item of an input, seen as (c, z, y, x) whatever the file's own axes are.

An item has up to three grids. The file has one. The native grid is the same, unless the item was reoriented to lie on
another. The item's own grid is the native one, unless it is cropped, oriented or resampled, all of which
its resampler does.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from patchwell.core.mask_reading import PLAIN, MaskReading
from patchwell.core.space.geometry import Box, Geometry, Triple, spatial_sides, triple
from patchwell.core.space.transform import SourceGrid, Transform
from patchwell.errors import SourceError
from patchwell.formats.arrays.regions import Region, cut, piece_shape, region_shape
from patchwell.formats.arrays.views import Chosen, Reoriented, Stacked, View
from patchwell.formats.header import COLOUR_NAMES, PIECE_BYTES, BlockArray, Traits, shared
from patchwell.formats.picture import Picture, with_channels
from patchwell.formats.registry import naming
from patchwell.fs.failures import reaching, unless_passing
from patchwell.fs.files import working_bytes
from patchwell.fs.fingerprint import Stamper
from patchwell.fs.url import remembering
from patchwell.sources.grids.orientation import mirrored_axes, renamed_axes
from patchwell.sources.grids.resampling import Resampler
from patchwell.sources.searching.discovery import Found

Result = TypeVar("Result")

_RESAMPLING_WORKING_BYTES = 16_000_000
_PIECE_VALUES = 2**20
_IDENTITY = Transform.identity()


@dataclass(frozen=True, slots=True)
class Source:
    """An item that has been found and not yet converted. It holds no voxels and no open file."""

    id: str
    file: Found
    fingerprint: int
    # This item's share of the file's size.
    size: int
    # The geometry before any resampling.
    native: Geometry
    array: BlockArray
    # For each axis of the array: c, z, y or x, or the position that picks this item.
    axes: tuple[str | int, ...]
    warnings: tuple[str, ...]
    traits: Traits
    # n for a row of a stack, t for a time point or a section of a volume; empty if the item is all of its array.
    counted_by: str = ""
    resampler: Resampler | None = None
    # From native voxels to the file's, if the two differ.
    reorientation: Transform | None = None
    # A digest of all that decides the box that it is cropped to. It is 0 unless `crop` is set.
    crop_key: int = 0
    # The further files of a mask that is made of several, each with its fingerprint.
    other_files: tuple[tuple[Found, int], ...] = ()
    mask_reading: MaskReading = PLAIN

    @property
    def geometry(self) -> Geometry:
        """The item's shape, channels and spacing, after any resampling."""
        return self.resampler.after if self.resampler else self.native

    @property
    def to_native(self) -> Transform:
        """The map from the item's voxels to those before resampling."""
        return self.resampler.to_old if self.resampler else _IDENTITY

    @property
    def source_grid(self) -> SourceGrid:
        """The native grid, and the way there. For a coarser level it is the full resolution's, as for annotations."""
        grid = self.resampler.source_grid if self.resampler else SourceGrid(self.native.extent, _IDENTITY)
        return self.traits.level.grid_in_full(grid) if self.traits.level else grid

    @property
    def to_source(self) -> Transform:
        """The map from the item's voxels to its file's."""
        return self.reorientation @ self.to_native if self.reorientation else self.to_native

    @property
    def to_world(self) -> Transform | None:
        """The map from the item's voxels to the scanner's millimetres, if the file gives one.

        A section of a volume has the volume's map, moved to that section.
        """
        to_world = self.traits.to_world
        if to_world is None:
            return None
        if self.resampler:
            to_world = to_world @ self.to_native
        if self.native.ndim == 3:
            return to_world
        # The formats that have an affine order their axes ..., z, y, x, and may put colour last.
        y_axis = self.axes.index("y")
        section = self.axes[y_axis - 1] if y_axis else 0
        if isinstance(section, str) or section == 0:
            return to_world
        return to_world @ Transform.scaling((1, 1, 1), shifts=(section, 0, 0))

    @property
    def files(self) -> tuple[tuple[Found, int], ...]:
        """Each file that it is read from, with its fingerprint."""
        return (self.file, self.fingerprint), *self.other_files

    @property
    def array_id(self) -> str:
        """The id without its row, which all the items of one array share."""
        return self.id.rpartition("/")[0] if self.counted_by else self.id

    @property
    def is_picture(self) -> bool:
        """Whether it is a JPEG, PNG or the like, or a stack of them."""
        array = self.array
        while isinstance(array, View):
            array = array.inner
        first = array.layers[0] if isinstance(array, Stacked) else array
        return isinstance(first, Picture)

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        """A name for each channel, if its files give them."""
        names = self.traits.channel_names
        if not names and self.axes[-1] == "c" and self.is_picture:
            # A picture's channels aren't settled until all the pictures have been seen.
            return COLOUR_NAMES.get(self.native.channels)
        return names if len(names) == self.native.channels else None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values that `read` gives, in this machine's byte order."""
        stored = np.dtype(np.uint8) if self.array.dtype.kind == "b" else self.array.dtype.newbyteorder("=")
        # Rounding averages would cost a low-contrast tomogram its signal, while photos are expected to stay bytes.
        if self.resampler and self.resampler.averages and not self.is_picture:
            return np.result_type(stored, np.float32)
        return stored

    @property
    def source_chunk(self) -> Triple:
        """The shape, in the item's voxels, that is read or decoded as a whole however little of it is wanted."""
        return self.resampler.source_chunk(self._native_chunk) if self.resampler else self._native_chunk

    @property
    def _native_chunk(self) -> Triple:
        return spatial_sides(self.axes, self.array.source_chunk)

    @property
    def bytes_a_value(self) -> int:
        """The bytes that a read holds for each value of its result. Resampling sums in float64."""
        return self.dtype.itemsize + (8 if self.resampler and self.resampler.averages else 0)

    @property
    def read_overhead(self) -> int:
        """The bytes that a read needs beside its result, mostly for one piece both encoded and decoded."""
        piece = max(math.prod(self.array.source_chunk) * self.array.dtype.itemsize, PIECE_BYTES)
        # Pillow keeps four bytes a pixel, and a progressive JPEG's coefficients two a value.
        overhead = 3 * piece if self.is_picture else 2 * piece
        if self.resampler:
            overhead += piece + _RESAMPLING_WORKING_BYTES
        return overhead + working_bytes(self.file.base)

    def read(self, box: Box) -> NDArray[Any]:
        """Read the (c, z, y, x) values in a box. They are in the file's byte order, and not always contiguous.

        Raises:
            SourceError: The file can't be read.
        """
        if self.resampler:
            return self.resampler.read(self._read_native, self._native_chunk, box, self.dtype)
        return self._read_native(box)

    def _read_native(self, box: Box) -> NDArray[Any]:
        with naming(self.file.path):
            return arranged(self, self.array.read(array_region(self, box)), box)

    def reoriented(self, reorientation: Transform) -> "Source":
        """Return this item with its axes swapped and mirrored, by what `find_reorientation` found.

        Call it once at most, and before a resampler is added.
        """
        renamed = renamed_axes(reorientation)
        axes = tuple(renamed.get(axis, axis) if isinstance(axis, str) else axis for axis in self.axes)
        extent = triple(self.array.shape[axes.index(axis)] for axis in "zyx" if axis in axes)
        traits = self.traits
        if traits.to_world:
            traits = replace(traits, to_world=traits.to_world @ reorientation)
        return replace(
            self,
            # Renaming the axes swaps them, so the view only has to mirror.
            array=Reoriented(self.array, flipped=mirrored_axes(reorientation, self.axes)),
            axes=axes,
            native=replace(self.native, extent=extent),
            traits=traits,
            reorientation=reorientation,
        )

    def fault(self, cause: str) -> SourceError:
        """Make an error that names the file, and the item too where the file's name doesn't tell it."""
        is_all_of_its_files = bool(self.file.members) and not self.counted_by
        if self.id == self.file.id or is_all_of_its_files:
            return SourceError(f"{self.file.path}: {cause}")
        return SourceError(f"{self.file.path} ({self.id}): {cause}")

    def has_changed(self, stamper: Stamper | None = None) -> bool:
        """Whether its file has changed or gone since it was opened. Raises `SourceError` if an outage hides that."""
        stamper = stamper or Stamper()
        with reaching(self.file.path), unless_passing(OSError), remembering():
            return any(stamper.fingerprint(*file.stamped).digest != digest for file, digest in self.files)
        return True


def once_per_stack(work_out: Callable[[Source], Result]) -> Callable[[Source], Result]:
    """Return a function that gives its last answer again for a further row of the same stack, on the same grid."""
    last: tuple[Source, Result] | None = None

    def answer(source: Source) -> Result:
        nonlocal last
        if last is None or not _are_rows_alike(last[0], source):
            last = source, work_out(source)
        return last[1]

    return answer


def _are_rows_alike(first: Source, second: Source) -> bool:
    return (
        first.array is second.array
        and first.native is second.native
        and first.resampler is second.resampler
        and first.crop_key == second.crop_key
        and first.mask_reading is second.mask_reading
    )


def array_region(source: Source, box: Box) -> Region:
    """Find the region of the file's array that holds a box of native voxels."""
    spans = dict(zip("czyx", (slice(0, source.native.channels), *box.slices()), strict=True))
    return tuple(spans[axis] if isinstance(axis, str) else slice(axis, axis + 1) for axis in source.axes)


def arranged(source: Source, block: NDArray[Any], box: Box) -> NDArray[Any]:
    """Turn a block in the axis order of the file's array into (c, z, y, x). Several rows of a stack follow along c."""
    named_axes = [source.axes.index(axis) for axis in "czyx" if axis in source.axes]
    picked_axes = [position for position, axis in enumerate(source.axes) if not isinstance(axis, str)]
    values = block.transpose(picked_axes + named_axes).reshape(-1, *box.shape)
    return values.astype(np.uint8) if values.dtype.kind == "b" else values


def with_picture_channels(source: Source, channels: int) -> Source:
    """Have a picture, or a stack of them, decode to this many channels."""
    if "c" in source.axes[:-1]:  # Each of its channels is a grey picture.
        return source
    if isinstance(source.array, Chosen):  # The user has said which it has.
        return source
    last_axis = "c" if channels > 1 else 0
    return replace(
        source,
        array=with_channels(source.array, channels),
        axes=shared((*source.axes[:-1], last_axis)),
        native=shared(replace(source.native, channels=channels)),
    )


def read_pieces(source: Source) -> Iterator[tuple[slice, Box, NDArray[Any]]]:
    """Read the native grid in the order of its file. Yield the channels, the box and the values of each piece."""
    array = source.array
    shape = piece_shape(array.source_chunk, array.shape, _PIECE_VALUES)
    for region in cut(array_region(source, source.native.whole), shape):
        spans = dict(zip(source.axes, region, strict=True))
        channels, *sides = (spans.get(axis, slice(0, 1)) for axis in "czyx")
        box = Box(triple(side.start for side in sides), triple(region_shape(tuple(sides))))
        with naming(source.file.path):
            block = array.read(region)
        yield channels, box, arranged(source, block, box)
