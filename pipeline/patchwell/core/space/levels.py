"""How a coarser level of a source's pyramid relates to its full resolution. The two share their outer corner."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Level:
    """A coarser level of an array. Both attributes have a number for each axis."""

    full_shape: tuple[int, ...]
    # How many voxels of the full resolution one of the level's spans.
    factors: tuple[float, ...]

    @classmethod
    def between(cls, full_shape: Sequence[int], shape: Sequence[int]) -> "Level":
        """Work out the factors from the two shapes."""
        return cls(tuple(full_shape), tuple(map(_factor, full_shape, shape)))


def _factor(full_length: int, length: int) -> float:
    """Writers round a level's sides up or down, so a whole factor is taken wherever it explains the length."""
    ratio = full_length / length
    power_of_two = 2 ** round(math.log2(ratio))
    for whole in (power_of_two, round(ratio)):
        if whole and abs(full_length / whole - length) < 1:
            return float(whole)
    return ratio
