"""How an item's voxels are cut into shards and chunks."""

import math
from dataclasses import dataclass

from patchwell.core.lazy import lazy_property
from patchwell.core.space.geometry import Box, Geometry, Triple, ceil_div, round_up, triple

# By the number of axes.
_DEFAULT_CHUNKS = {3: (16, 16, 64), 2: (1, 64, 64)}
_PADDING_ALLOWED = 0.05
_SHARD_VALUES = 2**25
_MOST_SHARD_VALUES = 2**27
# By the number of axes, the longest side that a pyramid's last level may have.
_COARSEST_SIDES = {3: 64, 2: 256}
_Z, _Y, _X = range(3)


@dataclass(frozen=True)
class Layout:
    """The shapes of a large item, of its shards and of its chunks, each as (z, y, x).

    A shard is one file, and holds every channel of its box. A chunk holds one channel.
    """

    extent: Triple
    channels: int
    chunk: Triple
    shard: Triple

    @classmethod
    def choose(cls, geometry: Geometry, source_chunk: Triple, *, is_resampled: bool = False) -> "Layout":
        """Choose shards that cover whole chunks of the source, so that no two tasks decode the same one.

        A shard is one task. Resampled voxels take about twice the time, so their shards are half the size.
        """
        usual_values = _SHARD_VALUES // 2 if is_resampled else _SHARD_VALUES
        extent = geometry.extent
        chunk = default_chunk(geometry.shape)
        shard = [round_up(min(source_chunk[axis], extent[axis]), chunk[axis]) for axis in (_Z, _Y, _X)]

        def shard_values() -> int:
            return geometry.channels * math.prod(shard)

        for axis in (_Y, _Z, _X):
            while shard_values() > _MOST_SHARD_VALUES and shard[axis] > chunk[axis]:
                shard[axis] = round_up(shard[axis] // 2, chunk[axis])
        # Where a source chunk is a fair shard by itself, more of them would only make a task hold more.
        if shard_values() < usual_values // 4:
            for axis in (_X, _Y, _Z):
                most_repeats = max(usual_values // shard_values(), 1)
                shard[axis] *= _even_piece(ceil_div(extent[axis], shard[axis]), most_repeats)
        return cls(extent, geometry.channels, chunk, triple(shard))

    @lazy_property
    def shards(self) -> list[Box]:
        """The voxels of each shard, in the order that numbers them."""
        return list(Box((0, 0, 0), self.extent).split(self.shard))

    @lazy_property
    def index_shape(self) -> tuple[int, ...]:
        """The shape of a shard's index, which has an offset and a length for each channel and chunk."""
        return (self.channels, *map(ceil_div, self.shard, self.chunk), 2)

    @lazy_property
    def _shard_counts(self) -> Triple:
        return triple(map(ceil_div, self.extent, self.shard))

    @property
    def shard_count(self) -> int:
        """How many shards the item has."""
        return math.prod(self._shard_counts)

    @property
    def voxels(self) -> int:
        """How many voxels one channel of the item has."""
        return math.prod(self.extent)

    def tile(self, values: int) -> Triple:
        """Return the shape of a box of whole chunks across a shard that holds about this many values.

        It is a band of one layer of chunks, or several whole layers if they are small.
        """
        chunk_depth, chunk_height, _ = self.chunk
        shard_depth, shard_height, width = self.shard
        chunk_rows = max(values // (self.channels * chunk_depth * chunk_height * width), 1)
        layers = max(chunk_rows // ceil_div(shard_height, chunk_height), 1)
        depth = min(layers * chunk_depth, round_up(shard_depth, chunk_depth))
        return depth, min(chunk_rows * chunk_height, shard_height), width

    def shards_touching(self, origin: Triple, size: Triple) -> list[int]:
        """Return the numbers of the shards that may hold some of a box."""
        numbers = [0]
        for start, length, side, count in zip(origin, size, self.shard, self._shard_counts, strict=True):
            if count > 1:
                positions = range(max(start, 0) // side, min(ceil_div(start + length, side), count))
                numbers = [number * count + position for number in numbers for position in positions]
        return numbers


def halvings(geometry: Geometry) -> list[Triple]:
    """Return, for each coarser level of an item's pyramid, the factor of 1 or 2 by which it shrinks z, y and x.

    Only the axes with the smallest voxels are halved, so thick slices stay until the others have caught up.
    """
    lengths = list(geometry.shape)
    sizes = list(geometry.spacing.sizes) if geometry.spacing else [1.0] * geometry.ndim
    levels = []
    while max(lengths) > _COARSEST_SIDES[geometry.ndim]:
        axes = [axis for axis, length in enumerate(lengths) if length > 1]
        finest = min(sizes[axis] for axis in axes)
        factors = [1] * geometry.ndim
        for axis in axes:
            if sizes[axis] <= math.sqrt(2) * finest:
                factors[axis] = 2
                lengths[axis] = ceil_div(lengths[axis], 2)
                sizes[axis] *= 2
        levels.append(triple(factors))
    return levels


def default_chunk(shape: tuple[int, ...]) -> Triple:
    """Return the (z, y, x) chunk shape for an image or a volume of this shape."""
    return triple(map(_chunk_side, triple(shape), _DEFAULT_CHUNKS[len(shape)]))


def _chunk_side(length: int, default: int) -> int:
    """Return the default side, or a shorter one where the last chunk would be mostly padding."""
    if round_up(length, default) <= length * (1 + _PADDING_ALLOWED):
        return default
    return _even_piece(length, default)


def _even_piece(total: int, most: int) -> int:
    """Cut `total` into the fewest equal pieces that are no larger than `most`, and return their size."""
    pieces = ceil_div(total, most)
    return ceil_div(total, pieces)
