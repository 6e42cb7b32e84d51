"""Showing a mask on another grid than its own: padded, cut or resampled, as the two lie in the world."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.space.geometry import Box, Geometry, Triple, triple
from patchwell.core.space.transform import Transform, at_true_depths
from patchwell.formats.arrays.regions import Region, region_shape, region_start
from patchwell.formats.arrays.views import View, leaves
from patchwell.sources.grids.resampling import Resampler, axis_maps
from patchwell.sources.source import Source

# So many voxels are looked up at a time, if the mask's are no finer.
_TILE = (8, 128, 128)
# A slant that moves no voxel by more than this share of one is the rounding of a header.
_NO_DRIFT = 0.01
# IMOD writes bytes from 0 on as signed ones from this on.
IMOD_ZERO = -128


def placed(mask: Source, extent: Triple, to_mask: Transform, depths: tuple[float, ...] = ()) -> Source:
    """Return a mask on a grid of this extent. Each voxel takes its nearest, and those beyond the mask are background.

    Args:
        mask: The mask as it is stored, without a resampler.
        extent: The shape of the new grid.
        to_mask: The map from the new grid to the mask's.
        depths: The z at which each new slice lies, if their gaps are uneven.
    """
    matrix = to_mask.matrix
    linear = matrix[:3, :3]
    linear[abs(linear) * extent < _NO_DRIFT] = 0
    # Headers hold float32, whose noise must decide neither a tie between two voxels nor a key.
    matrix[:3, 3] = matrix[:3, 3].round(3)
    cleaned = Transform.from_matrix(matrix.round(6) + 0.0)
    geometry = replace(mask.native, extent=extent)
    array = Placed(mask.array, mask, geometry, cleaned, depths)
    axes = (0, "c", "z" if geometry.ndim == 3 else 0, "y", "x")
    return replace(mask, array=array, axes=axes, native=geometry)


def _background_of(mask: Source) -> int:
    """Return the value to pad a mask with. Its first and last voxels tell whether its bytes count from IMOD's zero."""
    if mask.dtype != np.int8:
        return 0
    last = triple(length - 1 for length in mask.native.extent)
    corners = [mask.read(Box(corner, (1, 1, 1))) for corner in ((0, 0, 0), last)]
    return IMOD_ZERO if np.max(corners) < IMOD_ZERO // 2 else 0


@dataclass(frozen=True, slots=True)
class Placed(View):
    """Shows one item of the inner array on another grid, as (1, c, z, y, x). The first axis stands for its row."""

    # The item. Its array is taken from `inner`, which may have been swapped for an unpacked copy.
    item: Source
    geometry: Geometry
    to_item: Transform
    depths: tuple[float, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, self.geometry.channels, *self.geometry.extent

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.item.dtype

    @property
    def source_chunk(self) -> tuple[int, ...]:
        chunk = self.item.source_chunk
        if self._is_separable:
            chunk = self._resampler.source_chunk(chunk)
        return 1, self.geometry.channels, *map(min, chunk, self.geometry.extent)

    def describe(self) -> str:
        """Return all that decides which voxels it shows, for a key."""
        inner = [view.describe() for view in leaves(self.inner, Placed)]
        return f"{self.item.axes} {self.item.reorientation} {self.to_item.rows} {self.depths} {inner}"

    def read(self, region: Region) -> NDArray[Any]:
        item = replace(self.item, array=self.inner)
        box = Box(triple(region_start(region)), triple(region_shape(region)))
        background = _background_of(item)
        out = np.full((self.geometry.channels, *box.shape), background, self.dtype)
        if not self._is_separable:
            # A tile's box in a finer mask must not be larger.
            fineness = max(abs(self.to_item.matrix[:3, :3]).max(), 1)
            for tile in box.split([math.ceil(side / fineness) for side in _TILE]):
                out[:, *tile.slices(within=box)] = self._looked_up(item, tile, background)
        elif inside := box.overlap(self._covered):
            values = self._resampler.read(item.read, item.source_chunk, inside, self.dtype)
            out[:, *inside.slices(within=box)] = values
        return out[np.newaxis, region[1]]

    @property
    def _is_separable(self) -> bool:
        """Whether each axis follows one of the item's at an even pace, as a resampler needs."""
        is_used = self.to_item.matrix[:3, :3] != 0
        return not self.depths and bool((is_used.sum(axis=0) == 1).all() and (is_used.sum(axis=1) == 1).all())

    @property
    def _resampler(self) -> Resampler:
        return Resampler(self.item.native, self.geometry, self.to_item, nearest=True)

    @property
    def _covered(self) -> Box:
        """The voxels whose centres lie in the item. It may reach beyond the grid."""
        start = [0, 0, 0]
        shape = [0, 0, 0]
        for length, axis in zip(self.item.native.extent, axis_maps(self.to_item), strict=True):
            first, stop = sorted(math.ceil((edge - axis.shift) / axis.step) for edge in (-0.5, length - 0.5))
            start[axis.new_axis] = first
            shape[axis.new_axis] = stop - first
        return Box(triple(start), triple(shape))

    def _looked_up(self, item: Source, tile: Box, background: int) -> NDArray[Any]:
        """Find the nearest of the item's voxels for each of a tile's."""
        centres = np.indices(tile.shape, np.float64).reshape(3, -1).T + tile.start
        nearest = np.floor(self.to_item.apply(at_true_depths(centres, self.depths)) + 0.5)
        is_inside = ((nearest >= 0) & (nearest < item.native.extent)).all(axis=1)
        values = np.full((self.geometry.channels, len(centres)), background, self.dtype)
        if is_inside.any():
            wanted = nearest[is_inside].astype(np.int64)
            corner = wanted.min(axis=0)
            block = item.read(Box(triple(corner), triple(wanted.max(axis=0) + 1 - corner)))
            values[:, is_inside] = block[:, *(wanted - corner).T]
        return values.reshape(-1, *tile.shape)
