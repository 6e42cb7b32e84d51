"""Shapes and boxes. Inside Patchwell everything has z, y and x; an image is one plane deep."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from patchwell.core.units import Spacing

Triple = tuple[int, int, int]


def triple(values: Iterable[int], z: int = 1) -> Triple:
    """Three plain integers from (z, y, x), or from (y, x) and the given `z`."""
    *_, z, y, x = z, *values
    return int(z), int(y), int(x)


def spatial_sides(axes: Sequence[str | int], sides: Sequence[int]) -> Triple:
    """Pick z, y and x from an array's sides, given the letter of each axis. An axis that it lacks is 1 long."""
    by_axis = dict(zip(axes, sides, strict=True))
    return triple(by_axis.get(axis, 1) for axis in "zyx")


def ceil_div(length: int, step: int) -> int:
    """How many steps it takes to cover `length`."""
    return -(-length // step)


def round_up(length: int, step: int) -> int:
    """The least multiple of `step` that is at least `length`."""
    return ceil_div(length, step) * step


@dataclass(frozen=True, slots=True)
class Geometry:
    """What is known of an item before any voxel is read."""

    # Along z, y and x.
    extent: Triple
    ndim: int
    channels: int
    spacing: Spacing | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent as users see it: an image has no z."""
        return self.extent[-self.ndim :]

    @property
    def voxels(self) -> int:
        """The number of voxels in one channel."""
        return math.prod(self.extent)

    @property
    def values(self) -> int:
        """The number of values in all channels."""
        return self.channels * self.voxels

    @property
    def whole(self) -> "Box":
        """The box that holds all of the item."""
        return Box((0, 0, 0), self.extent)


@dataclass(frozen=True)
class Box:
    """A block of voxels, by its first corner and its sides."""

    start: Triple
    shape: Triple

    @property
    def voxels(self) -> int:
        """The number of voxels in the box."""
        return math.prod(self.shape)

    def slices(self, within: "Box | None" = None) -> tuple[slice, ...]:
        """Where this box lies in the whole item, or in an array that holds `within`."""
        corner = within.start if within else (0, 0, 0)
        return tuple(
            slice(start - zero, start - zero + side)
            for start, side, zero in zip(self.start, self.shape, corner, strict=True)
        )

    def overlap(self, other: "Box") -> "Box | None":
        """The voxels that lie in both boxes, or None if there are none."""
        spans = list(zip(self.slices(), other.slices(), strict=True))
        start = triple(max(own.start, theirs.start) for own, theirs in spans)
        shape = triple(min(own.stop, theirs.stop) - max(own.start, theirs.start) for own, theirs in spans)
        return Box(start, shape) if min(shape) > 0 else None

    def split(self, step: Sequence[int]) -> Iterator["Box"]:
        """Cover the box in C order with boxes of shape `step`, cut short at the far edges."""
        runs = []
        for start, side, longest in zip(self.start, self.shape, step, strict=True):
            runs.append([(start + offset, min(longest, side - offset)) for offset in range(0, side, longest)])
        for (z, depth), (y, height), (x, width) in itertools.product(*runs):
            yield Box((z, y, x), (depth, height, width))
