"""How a coarser level of a source's pyramid relates to its full resolution. The two share their outer corner."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.core.space.geometry import Box, spatial_sides, triple
from patchwell.core.space.transform import SourceGrid, Transform


@dataclass(frozen=True, slots=True)
class Level:
    """A coarser level of an array. There is a number for each axis of a header, or for z, y and x of an item."""

    full_shape: tuple[int, ...]
    # How many voxels of the full resolution one of the level's spans.
    factors: tuple[float, ...]

    @classmethod
    def between(cls, full_shape: Sequence[int], shape: Sequence[int]) -> "Level":
        """Work out the factors from the two shapes."""
        return cls(tuple(full_shape), tuple(map(_factor, full_shape, shape)))

    def in_space(self, axes: str) -> "Level":
        """Keep the numbers of z, y and x, given the letter of each axis."""
        factors = dict(zip(axes, self.factors, strict=True))
        return Level(spatial_sides(axes, self.full_shape), tuple(factors.get(axis, 1.0) for axis in "zyx"))

    @property
    def to_full(self) -> Transform:
        """The map from the level's voxels to the full resolution's, once the axes are z, y and x."""
        return Transform.scaling(self.factors, shifts=[(factor - 1) / 2 for factor in self.factors])

    def grid_in_full(self, grid: SourceGrid) -> SourceGrid:
        """Extend the way from an item to this level, so that it ends at the full resolution."""
        kept = self._box_in_full(grid.kept) if grid.kept else None
        return replace(grid, extent=triple(self.full_shape), to_source=self.to_full @ grid.to_source, kept=kept)

    def box_in_level(self, box: Box) -> Box:
        """Undo what `grid_in_full` does to the box that an item was cropped to."""
        corners = _corners(box) / self.factors
        start, stop = np.ceil(corners.round(6)).astype(int)
        return Box(triple(start), triple(stop - start))

    def _box_in_full(self, box: Box) -> Box:
        corners = _corners(box) * self.factors
        start, stop = np.minimum(corners.astype(int), self.full_shape)
        return Box(triple(start), triple(stop - start))


def _corners(box: Box) -> Floats:
    start = np.array(box.start, np.float64)
    return np.stack([start, start + box.shape])


def _factor(full_length: int, length: int) -> float:
    """Writers round a level's sides up or down, so a whole factor is taken wherever it explains the length."""
    ratio = full_length / length
    power_of_two = 2 ** round(math.log2(ratio))
    for whole in (power_of_two, round(ratio)):
        if whole and abs(full_length / whole - length) < 1:
            return float(whole)
    return ratio
