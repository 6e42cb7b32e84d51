"""Where each sample's patch lies."""

from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import OptionError
from patchwell.grid import Grid, whole_number
from patchwell.points import inside, nearest_voxels
from patchwell.store.ragged import Integers
from patchwell.store.versions import Version
from patchwell.stream.randomness import Draws

SamplerName = Literal["random", "balanced", "grid"]

_BACKGROUND_SHARE = 0.25


class _Purpose(IntEnum):
    ITEM = 0
    ORIGIN = 1
    BACKGROUND = 2
    CLASS = 3
    POINT = 4
    JITTER = 5
    ORDER = 6


@dataclass(frozen=True)
class Spots:
    items: Integers
    origins: Integers
    # False for a repeat that only fills up the last step; None if every sample counts.
    valid: NDArray[np.bool_] | None = None


class Sampler(Protocol):
    @property
    def length(self) -> int: ...

    def place(self, draws: Draws) -> Spots:
        """Samples past `length` are asked for too, to fill up the last step."""


def make_sampler(
    name: SamplerName, version: Version, rows: Integers, grid: Grid, length: int | None, shuffle: bool
) -> Sampler:
    shapes = version.shapes[rows]
    whole_grid = int(grid.counts(shapes).prod(axis=1).sum())
    length = whole_grid if length is None else whole_number("length", length, least=1)
    if name == "random":
        return RandomSampler(length, shapes, grid, shapes.prod(axis=1).cumsum())
    if name == "balanced":
        return _balanced(version, rows, grid, length)
    if name != "grid":
        raise OptionError(f"sampler={name!r}: expected 'random', 'balanced' or 'grid'")
    if length > whole_grid:
        raise OptionError(f"length={length}: the grid has only {whole_grid:,} patches; a smaller `stride` gives more")
    return GridSampler(length, shapes, grid, np.append(0, grid.counts(shapes).prod(axis=1).cumsum()), shuffle)


@dataclass(frozen=True)
class RandomSampler:
    """An item in proportion to its weight, then any place where the patch fits."""

    length: int
    shapes: Integers
    grid: Grid
    cumulative_weights: Integers

    def place(self, draws: Draws) -> Spots:
        items = np.searchsorted(
            self.cumulative_weights, draws.below(_Purpose.ITEM, self.cumulative_weights[-1]), "right"
        )
        return Spots(items, draws.below(_Purpose.ORIGIN, self.grid.last_origins(self.shapes[items]) + 1))


@dataclass(frozen=True)
class BalancedSampler:
    """A class, then one of its points or mask voxels, placed anywhere in the middle half of the patch.

    Near a border the patch moves inward, so such points are drawn as often as the others.
    """

    background: RandomSampler
    # The points, sorted by class, and the weight of all before each.
    items: Integers
    voxels: Integers
    cumulative_weights: NDArray[np.float64]
    # Where each class that has any begins.
    class_starts: Integers

    @property
    def length(self) -> int:
        return self.background.length

    def place(self, draws: Draws) -> Spots:
        grid, shapes = self.background.grid, self.background.shapes
        size = np.array(grid.size)
        classes = draws.below(_Purpose.CLASS, len(self.class_starts) - 1)
        first, stop = self.class_starts[classes], self.class_starts[classes + 1]
        low, high = self.cumulative_weights[first], self.cumulative_weights[stop]
        drawn = low + draws.uniform(_Purpose.POINT)[:, 0] * (high - low)
        points = np.minimum(np.searchsorted(self.cumulative_weights, drawn, "right"), stop) - 1
        items = self.items[points]
        within = size // 4 + draws.below(_Purpose.JITTER, [size - 2 * (size // 4)])
        origins = np.clip(self.voxels[points] - within, 0, grid.last_origins(shapes[items]))
        anywhere = self.background.place(draws)
        blind = draws.uniform(_Purpose.BACKGROUND) < _BACKGROUND_SHARE
        return Spots(np.where(blind[:, 0], anywhere.items, items), np.where(blind, anywhere.origins, origins))


def _balanced(version: Version, rows: Integers, grid: Grid, length: int) -> BalancedSampler:
    shapes = version.shapes[rows]
    samples = version.index.mask_samples.take(rows)
    columns = [samples.owners, *samples.columns.values()]
    if "points" in version.tables:
        points = version.all_points.take(rows)
        owners, (coords, ids) = points.owners, points.columns.values()
        within = inside(coords, shapes[owners])
        more = owners[within], nearest_voxels(coords[within]), ids[within], np.ones(within.sum())
        columns = list(map(np.concatenate, zip(columns, more, strict=True)))
    order = np.argsort(columns[2], kind="stable")
    items, voxels, classes, weights = (column[order] for column in columns)
    if not len(items):
        raise OptionError(
            f"{version.root}: sampler='balanced' needs points or masks with a class in them, and these items have "
            "none; prepare the dataset with `points` or `masks`, or use sampler='random'"
        )
    class_starts = np.append(np.unique(classes, return_index=True)[1], len(items))
    # An item without a pick list may be full of particles, so it is no background.
    sizes = shapes.prod(axis=1) * (version.has_points | version.masks.found)[rows]
    background = RandomSampler(length, shapes, grid, sizes.cumsum())
    return BalancedSampler(background, items, voxels, np.append(0, weights.cumsum(dtype=np.float64)), class_starts)


@dataclass(frozen=True)
class GridSampler:
    """The rows of the patch index, worked out on demand."""

    length: int
    shapes: Integers
    grid: Grid
    item_starts: Integers
    shuffle: bool

    def place(self, draws: Draws) -> Spots:
        rows = draws.samples % self.length
        if self.shuffle:
            rows = _order(draws.seed, draws.epoch, int(self.item_starts[-1]))[rows]
        items = np.searchsorted(self.item_starts, rows, "right") - 1
        origins = self.grid.origins(self.shapes[items], rows - self.item_starts[items])
        return Spots(items, origins, draws.samples < self.length)


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> Integers:
    return np.argsort(Draws(seed, epoch, np.arange(count)).uniform(_Purpose.ORDER)[:, 0], kind="stable")
