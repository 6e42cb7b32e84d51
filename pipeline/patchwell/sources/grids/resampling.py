"""Reading an item on another grid, one box at a time.

A new voxel is a weighted sum of old ones. The old grid is read in pieces at fixed places, and each piece adds its
share, so a voxel's value doesn't depend on the box that it was asked for in. All of that is done in the old grid's
order of axes, and only the result is transposed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats
from patchwell.core.space.geometry import Box, Geometry, Triple, triple
from patchwell.core.space.points import inside
from patchwell.core.space.transform import SourceGrid, Transform, at_true_depths
from patchwell.formats.arrays.regions import Region, cut, piece_shape, region_shape, region_start, relative_to
from patchwell.sources.grids.filters import (
    LINEAR,
    NEAREST,
    Taps,
    add_weighted,
    copy_nearest,
    even_taps,
    only_moves,
    uneven_taps,
)

# About how many old values are read at a time, and how many of those are filtered at a time.
_READ_VALUES = 2**20
_WORK_VALUES = 2**18


class AxisMap(NamedTuple):
    """How one axis of the old grid follows one of the new: `old = new * step + shift + old_z * shear`."""

    new_axis: int
    step: float
    shift: float
    shear: float


@lru_cache(maxsize=256)
def axis_maps(to_old: Transform) -> tuple[AxisMap, ...]:
    """Take apart a map that swaps, mirrors and scales axes, and may slide the old planes over each other."""
    matrix = to_old.matrix
    across = int(abs(matrix[0, :3]).argmax())
    maps = [AxisMap(across, matrix.item(0, across), matrix.item(0, 3), 0.0)]
    for row in matrix[1:3]:
        shear = float(row[across] / matrix[0, across])
        within_plane = row - shear * matrix[0]
        new_axis = int(abs(within_plane[:3]).argmax())
        maps.append(AxisMap(new_axis, within_plane.item(new_axis), within_plane.item(3), shear))
    return tuple(maps)


@dataclass(frozen=True, slots=True)
class Resampler:
    """Reads the grid `before` as the grid `after`. Beyond the old grid's edge, its last voxels are repeated."""

    before: Geometry
    after: Geometry
    # From new coordinates to old ones. It is of a kind that `axis_maps` takes, so each axis is filtered on its own.
    to_old: Transform
    # Whether to take the nearest old voxel, as class ids need, and not a weighted sum.
    nearest: bool = False
    interpolation: str = LINEAR
    # As in `SourceGrid`.
    kept: Box | None = None
    depths: tuple[float, ...] = ()

    @classmethod
    def identity(cls, geometry: Geometry) -> "Resampler":
        """Return the resampler that changes nothing."""
        return cls(geometry, geometry, Transform.identity())

    def then(self, step: "Resampler | None") -> "Resampler":
        """Return the resampler that goes on from this one's grid to that of `step`, and still interpolates once."""
        if step is None:
            return self
        return replace(self, after=step.after, to_old=self.to_old @ step.to_old)

    def for_array(self, geometry: Geometry, nearest: bool) -> "Resampler":
        """Return the same mapping for a mask or a paired image, which has channels of its own."""
        before = replace(self.before, channels=geometry.channels)
        after = replace(self.after, channels=geometry.channels)
        return replace(self, before=before, after=after, nearest=nearest)

    @property
    def source_grid(self) -> SourceGrid:
        """What has to be kept to undo it."""
        return SourceGrid(self.before.extent, self.to_old, self.kept, self.depths)

    @property
    def averages(self) -> bool:
        """Whether new values are made, and not only old ones moved or picked."""
        if self.nearest:
            return False
        maps = axis_maps(self.to_old)
        return bool(self.depths) or any(axis.shear or not only_moves(axis.step, axis.shift) for axis in maps)

    def source_chunk(self, old: Triple) -> Triple:
        """Measure a chunk of the old grid in new voxels."""
        sides = [0, 0, 0]
        for side, axis in zip(old, axis_maps(self.to_old), strict=True):
            sides[axis.new_axis] = math.ceil(side / abs(axis.step))
        return triple(sides)

    def points(self, coords: Floats) -> Floats:
        """Turn old coordinates into new ones. A point near the edge stays inside although the shape was rounded."""
        kept = self.kept or self.before.whole
        ndim = self.before.ndim
        was_inside = inside(coords - kept.start[-ndim:], kept.shape[-ndim:])
        moved = self.to_old.apply_inverse(at_true_depths(coords, self.depths))
        clipped = np.clip(moved, -0.5, np.array(self.after.shape) - 0.501)
        return np.where(was_inside[:, np.newaxis], clipped, moved)

    def read(
        self, read_old: Callable[[Box], NDArray[Any]], source_chunk: Triple, box: Box, dtype: np.dtype[Any]
    ) -> NDArray[Any]:
        """Compute the (c, z, y, x) values in a box of the new grid. They are not always contiguous.

        Args:
            read_old: Gives the (c, z, y, x) values in a box of the old grid.
            source_chunk: The shape in which the old grid is best read.
            box: The new voxels that are wanted.
            dtype: The type of the result. Sums are rounded to an integer type.
        """
        maps = axis_maps(self.to_old)
        extent = self.before.extent
        channels = self.after.channels
        read_shape = piece_shape(source_chunk, extent, _READ_VALUES // channels)
        work_shape = piece_shape((1, 1, 1), extent, _WORK_VALUES // channels)
        averages = self.averages
        contribute = add_weighted if averages else copy_nearest
        out = np.zeros((channels, *(box.shape[axis.new_axis] for axis in maps)), np.float64 if averages else dtype)
        for needed, taps in self._needed(box):
            for piece in cut(needed, read_shape):
                read_box = _with_whole_rows(piece, source_chunk, extent)
                block = read_old(read_box)
                for region in cut(piece, work_shape):
                    contribute(block[:, *relative_to(region, read_box.start)], region, taps, out)
                del block  # Free it before the next is read.

        if averages and dtype.kind != "f":
            # Cubic and sinc filters overshoot at edges.
            np.clip(np.rint(out, out=out), np.iinfo(dtype).min, np.iinfo(dtype).max, out=out)
        with np.errstate(over="ignore"):
            values = out.astype(dtype, copy=False)
        return np.moveaxis(values, (1, 2, 3), [axis.new_axis + 1 for axis in maps])

    def _plane_taps(self, box: Box) -> Taps:
        """Return the old planes that count for a box of the new grid."""
        if not self.depths:
            return self._taps(box, old_axis=0, depth=0)
        axis = axis_maps(self.to_old)[0]
        span = box.slices()[axis.new_axis]
        return uneven_taps(span.start, span.stop, axis.step, axis.shift, self.depths, self._filter)

    @property
    def _filter(self) -> str:
        return NEAREST if self.nearest else self.interpolation

    def _taps(self, box: Box, old_axis: int, depth: float) -> Taps:
        """Return the taps along one axis of the old plane that lies at this depth."""
        axis = axis_maps(self.to_old)[old_axis]
        span = box.slices()[axis.new_axis]
        shift = axis.shift + depth * axis.shear
        return even_taps(span.start, span.stop, axis.step, shift, self.before.extent[old_axis], self._filter)

    def _needed(self, box: Box) -> Iterator[tuple[Region, list[Taps]]]:
        """Yield the old region that a box needs, with its taps. Planes that slide each have their own."""
        length, height, width = self.before.extent
        z_taps = self._plane_taps(box)
        planes = z_taps.old_span(length)
        layers = [planes]
        if any(axis.shear for axis in axis_maps(self.to_old)):
            layers = [slice(plane, plane + 1) for plane in range(planes.start, planes.stop)]
        for layer in layers:
            depth = self.depths[layer.start] if self.depths else layer.start
            y_taps = self._taps(box, 1, depth)
            x_taps = self._taps(box, 2, depth)
            yield (layer, y_taps.old_span(height), x_taps.old_span(width)), [z_taps, y_taps, x_taps]


def _with_whole_rows(piece: Region, source_chunk: Triple, extent: Triple) -> Box:
    """Return the box to read for a piece. Where a source reads whole rows anyway, cutting them would cost a copy."""
    if source_chunk[2] == extent[2]:
        piece = (*piece[:2], slice(0, extent[2]))
    return Box(triple(region_start(piece)), triple(region_shape(piece)))
