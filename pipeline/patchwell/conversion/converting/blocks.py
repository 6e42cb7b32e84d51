"""Reading a source in blocks that fit in `memory`.

A task handles one shard. It reads the shard in blocks, whose size depends on `memory`. It works through each block
in tiles, whose size and order are always the same. So neither the sums nor the stored bytes depend on `memory`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.conversion.statistics.measure import Padding, clip_in_place
from patchwell.core.progress import report_progress
from patchwell.core.space.geometry import Box, Triple, round_up
from patchwell.sources.source import Source
from patchwell.store.parts.layout import Layout

# A tile and its working copies stay in the processor's cache.
_TILE_VALUES = 2**18
# Beyond this, larger blocks read no faster.
_AMPLE_BLOCK_BYTES = 32_000_000
_WORKING_BYTES_A_VALUE = 32
_HISTOGRAM_BYTES = 8_000_000


@dataclass(frozen=True, eq=False)
class Blocks:
    """How a large item's source is read.

    Attributes:
        source: What is read.
        layout: The shards and chunks that it is to be stored in.
        shape: The (z, y, x) shape of a block.
        bounds: For each channel, the lowest and highest value to let through, in the source's type.
        padding: The values that `bounds` don't apply to, and that aren't counted.
    """

    source: Source
    layout: Layout
    shape: Triple
    bounds: NDArray[Any] | None = None
    padding: Padding | None = None

    @classmethod
    def within(cls, share: int, source: Source) -> "Blocks":
        """Choose the largest blocks that a thread can read in `share` bytes, or the smallest if none fit."""
        layout = layout_of(source)
        shapes = _block_shapes(source, layout)
        for shape in shapes:
            if _cost(source, layout, shape) <= share:
                return cls(source, layout, shape)
        return cls(source, layout, shapes[-1])

    def of_shard(self, number: int) -> Iterator[Box]:
        """Yield the box of each block of a shard."""
        for box in self.layout.shards[number].split(self.shape):
            report_progress()
            yield box

    def tiles(self, box: Box, block: NDArray[Any], channels: slice) -> Iterator[tuple[Box, NDArray[Any]]]:
        """Yield the box and the values of each tile of a block.

        The values are contiguous, clipped and in native byte order. They are copies, so they don't keep the block
        alive, unless the block is just one tile that needs no change.
        """
        for tile in box.split(self.layout.tile(_TILE_VALUES)):
            values = block[(channels, *tile.slices(within=box))]
            may_stay = values.size == block.size and self.bounds is None and block.flags.behaved
            values = np.array(values, self.source.dtype, order="C", copy=None if may_stay else True)
            if self.bounds is not None:
                clip_in_place(values, self.bounds[channels], self.padding)
            yield tile, values

    def shard_tiles(self, number: int) -> Iterator[tuple[Box, NDArray[Any]]]:
        """Read a shard, and yield its tiles with all their channels."""
        for box in self.of_shard(number):
            yield from self.tiles(box, self.source.read(box), slice(None))


def layout_of(source: Source) -> Layout:
    """Return the shards and chunks that a source is to be stored in."""
    return Layout.choose(source.geometry, source.source_chunk, is_resampled=source.resampler is not None)


def block_costs(source: Source) -> tuple[int, int]:
    """Return the bytes that a thread needs at least, and the bytes with which it decodes nothing twice."""
    layout = layout_of(source)
    least = _cost(source, layout, _block_shapes(source, layout)[-1])
    ample = _cost(source, layout, _whole_source_chunks(source, layout))
    return least, ample


def _whole_source_chunks(source: Source, layout: Layout) -> Triple:
    """Return the smallest block with which the source decodes nothing twice."""
    tile_depth, tile_height, width = layout.tile(_TILE_VALUES)
    chunk_depth, chunk_height, _ = source.source_chunk
    shard_depth, shard_height, _ = layout.shard
    if chunk_depth > tile_depth:
        return round_up(min(chunk_depth, shard_depth), tile_depth), shard_height, width
    return tile_depth, min(round_up(chunk_height, tile_height), shard_height), width


def _cost(source: Source, layout: Layout, block: Triple) -> int:
    """Return the bytes that a thread needs to work with blocks of this shape."""
    working = _WORKING_BYTES_A_VALUE * math.prod(layout.tile(_TILE_VALUES))
    held = layout.channels * (math.prod(block) * source.bytes_a_value + working)
    return held + source.read_overhead + _HISTOGRAM_BYTES


def _block_shapes(source: Source, layout: Layout) -> list[Triple]:
    """List the shapes that a block may have, largest first.

    A block is some whole layers of a shard, or else a band of one layer. That keeps the tiles in order.
    """
    tile_depth, tile_height, width = layout.tile(_TILE_VALUES)
    height = layout.shard[1]
    whole_chunks = _whole_source_chunks(source, layout)
    most_voxels = max(math.prod(whole_chunks), _AMPLE_BLOCK_BYTES // (layout.channels * source.bytes_a_value))
    layers = [(depth, height, width) for depth in range(whole_chunks[0], 0, -tile_depth)]
    bands = [(tile_depth, rows, width) for rows in reversed(range(tile_height, height, tile_height))]
    return [shape for shape in layers + bands if math.prod(shape) <= most_voxels]
