"""How a coarser level of a source's pyramid relates to its full resolution. The two share their outer corner."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from patchwell.core.space.transform import Transform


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
        lengths = dict(zip(axes, self.full_shape, strict=True))
        factors = dict(zip(axes, self.factors, strict=True))
        return Level(tuple(lengths.get(axis, 1) for axis in "zyx"), tuple(factors.get(axis, 1.0) for axis in "zyx"))

    @property
    def to_full(self) -> Transform:
        """The map from the level's voxels to the full resolution's, once the axes are z, y and x."""
        return Transform.scaling(self.factors, shifts=[(factor - 1) / 2 for factor in self.factors])


def _factor(full_length: int, length: int) -> float:
    """Writers round a level's sides up or down, so a whole factor is taken wherever it explains the length."""
    ratio = full_length / length
    power_of_two = 2 ** round(math.log2(ratio))
    for whole in (power_of_two, round(ratio)):
        if whole and abs(full_length / whole - length) < 1:
            return float(whole)
    return ratio
