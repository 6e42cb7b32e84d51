"""Reading a source in blocks that fit in `memory`.

A task handles one shard. It reads the shard in blocks, whose size depends on `memory`, and works
through each block in tiles, whose size and order don't. So neither do sums, nor the stored bytes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from numpy.typing import NDArray

from patchwell.errors import SourceError
from patchwell.geometry import Box, Triple, round_up
from patchwell.options import Options
from patchwell.sources.source import Source
from patchwell.store.layout import Layout
from patchwell.units import format_bytes
from patchwell.wording import dimensions

# Python with numba, Dask and the readers loaded.
_RESIDENT_AT_REST = 320_000_000
# What a thread needs to index, even if there is nothing to convert.
_LEAST_A_THREAD = 24_000_000
# A tile and its working copies stay in the processor's cache.
_TILE_VALUES = 2**18
# Beyond this, larger blocks read no faster.
_AMPLE_BLOCK_BYTES = 32_000_000
_WORKING_BYTES_A_VALUE = 32
_HISTOGRAM_BYTES = 8_000_000


@dataclass(frozen=True, eq=False)
class Blocks:
    source: Source
    layout: Layout
    shape: Triple
    # The (c, 2) lowest and highest values to let through, in the source's type.
    bounds: NDArray[Any] | None = None

    def of_shard(self, number: int) -> Iterator[Box]:
        return self.layout.shards[number].split(self.shape)

    def tiles(self, box: Box, block: NDArray[Any], channels: slice) -> Iterator[tuple[Box, NDArray[Any]]]:
        """Contiguous, clipped copies in native byte order, which don't keep the block alive."""
        for tile in box.split(self.layout.tile(_TILE_VALUES)):
            values = np.array(block[(channels, *tile.slices(within=box))], self.source.dtype, order="C")
            if self.bounds is not None:
                low, high = self.bounds[channels].T[..., None, None, None]
                np.clip(values, low, high, out=values, where=np.isfinite(values))
            yield tile, values


def as_floats(values: NDArray[Any]) -> NDArray[np.floating[Any]]:
    """Flat, as float32 where that is exact and else float64, so that kernels compile for two types only."""
    return values.reshape(-1).astype(np.result_type(values.dtype, np.float32), copy=False)


def fit_blocks(sources: Sequence[Source], options: Options, reserved: int) -> tuple[list[Blocks], int]:
    """Each source's blocks, and as many of the threads asked for as `memory` has room for beside `reserved` bytes."""
    at_rest = _RESIDENT_AT_REST + reserved
    available = options.memory - at_rest
    layouts = [Layout.choose(source.geometry, source.grain) for source in sources]
    pairs = list(zip(sources, layouts, strict=True))
    needed = max((_cost(source, layout, _whole_grains(source, layout)) for source, layout in pairs), default=0)
    threads = max(min(options.workers or CPU_COUNT, available // max(needed, _LEAST_A_THREAD)), 1)
    return [_largest_within(available // threads, at_rest, source, layout) for source, layout in pairs], threads


def _whole_grains(source: Source, layout: Layout) -> Triple:
    """The smallest block that doesn't have the source decode anything twice."""
    depth, rows, width = layout.tile(_TILE_VALUES)
    if source.grain[0] > depth:
        return min(round_up(source.grain[0], depth), layout.shard[0]), layout.shard[1], width
    return depth, min(round_up(source.grain[1], rows), layout.shard[1]), width


def _cost(source: Source, layout: Layout, block: Triple) -> int:
    working = _WORKING_BYTES_A_VALUE * math.prod(layout.tile(_TILE_VALUES))
    held = layout.channels * (math.prod(block) * source.dtype.itemsize + working)
    return held + source.read_overhead + _HISTOGRAM_BYTES


def _largest_within(share: int, at_rest: int, source: Source, layout: Layout) -> Blocks:
    """Blocks are whole layers of a shard or else bands of one layer, which keeps the tiles in order."""
    depth, rows, width = layout.tile(_TILE_VALUES)
    height = layout.shard[1]
    grains = _whole_grains(source, layout)
    useful = max(math.prod(grains), _AMPLE_BLOCK_BYTES // (layout.channels * source.dtype.itemsize))
    layers = [(planes, height, width) for planes in range(grains[0], 0, -depth)]
    bands = [(depth, band, width) for band in reversed(range(rows, height, rows))]
    shapes = [shape for shape in layers + bands if math.prod(shape) <= useful]
    for shape in shapes:
        if _cost(source, layout, shape) <= share:
            return Blocks(source, layout, shape)
    enough = round_up(at_rest + _cost(source, layout, shapes[-1]), 100_000_000)
    raise SourceError(
        f"{source.file.path}: converting it needs memory={format_bytes(enough).replace(' ', '')} "
        f"(it is read in pieces of {dimensions(source.array.grain)} or more)"
    )
