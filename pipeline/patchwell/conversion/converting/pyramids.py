"""Adding coarser levels to a stored image or mask.

Each level is made from the shards of the one before, so no source is read for it. An image's voxels are averaged.
A mask keeps every other voxel, which blends no ids and gives the very voxels that resampling would pick.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.conversion.executors.executor import Executor
from patchwell.core.arrays import Floats
from patchwell.core.progress import report_progress
from patchwell.core.space.geometry import Box, Geometry, Triple, ceil_div, round_up, triple
from patchwell.formats.arrays.regions import piece_shape
from patchwell.reader.voxel_reader import VoxelReader
from patchwell.store.parts.image import Image, ShardedArray, WrittenArray, WrittenLevel, WrittenVoxels
from patchwell.store.parts.layout import Layout, default_chunk, halvings
from patchwell.store.parts.shards import ShardRecord

# The voxels that a tile is made from stay in the processor's cache.
_TILE_VALUES = 2**17


def with_levels(written: WrittenArray, geometry: Geometry, executor: Executor) -> WrittenArray:
    """Write the levels of an array whose shards are on disk, unless it has them."""
    if written.levels:
        return written
    finest = written.voxels.array
    finer = written.voxels
    steps = np.ones(3)
    levels: list[WrittenLevel] = []
    for factors in halvings(geometry):
        # The first level has as many shards as the image, and so as many tasks. Later ones have fewer, as large.
        shard = finer.array.layout.shard if levels else triple(map(ceil_div, finest.layout.shard, factors))
        layout = _halved(finer.array.layout, factors, shard, geometry.ndim)
        array = ShardedArray(finest.folder, replace(finest.storage, chunk=layout.chunk), layout, len(levels) + 1)
        task = partial(_write_shard, finer.as_part(), array, factors, _centres(written))
        finer = WrittenVoxels(array, executor.each_number(task, layout.shard_count))
        steps = steps * factors
        shifts = np.zeros(3) if array.storage.is_mask else (steps - 1) / 2
        levels.append(WrittenLevel(finer, tuple(steps.tolist()), tuple(shifts.tolist())))
    return replace(written, levels=levels)


def _halved(finer: Layout, factors: Triple, shard: Triple, ndim: int) -> Layout:
    extent = triple(map(ceil_div, finer.extent, factors))
    chunk = default_chunk(extent[-ndim:])
    return Layout(extent, finer.channels, chunk, triple(map(round_up, map(min, shard, extent), chunk)))


def _centres(written: WrittenArray) -> Floats:
    """Return what to take off each channel while it is averaged in float32, so that a wide type keeps its digits."""
    storage = written.voxels.array.storage
    if storage.is_mask or np.can_cast(storage.dtype, np.float32):
        return np.zeros(storage.channels)
    fields = written.record.fields
    return np.asarray((np.array(fields["mean"]) - fields["offset"]) / fields["scale"])


def _write_shard(finer: Image, array: ShardedArray, factors: Triple, centres: Floats, number: int) -> ShardRecord:
    reader = VoxelReader()
    storage = array.storage
    # Values are divided as they are read. That saves a pass, and the sum of a float32's greatest stays finite.
    gains = np.full_like(centres, 1 / math.prod(factors))
    coefficients = np.stack([centres, gains, np.zeros_like(centres)], axis=-1)[None]
    if not centres.any() and np.can_cast(storage.dtype, np.float32):
        coefficients = coefficients.astype(np.float32)
    whole = Box((0, 0, 0), finer.layout.extent)

    def tiles() -> Iterator[tuple[Box, NDArray[Any]]]:
        shape = piece_shape(storage.chunk, array.layout.shard, _TILE_VALUES // storage.channels)
        for tile in array.layout.shards[number].split(shape):
            report_progress()
            box = Box(triple(np.multiply(tile.start, factors)), triple(np.multiply(tile.shape, factors))).overlap(whole)
            assert box is not None
            if storage.is_mask:
                yield tile, reader.codes(finer, 0, box)[None, :: factors[0], :: factors[1], :: factors[2]]
            else:
                values = np.empty((storage.channels, *box.shape), np.float32)
                reader.read_box(finer, 0, coefficients, box, values)
                yield tile, _as_stored(_sums(values, factors), centres, storage.dtype)

    return array.write_shard(number, tiles())


def _sums(values: NDArray[np.float32], factors: Triple) -> NDArray[np.float32]:
    """Add pairs of (c, z, y, x) values along the axes whose factor is 2. A last, lone value counts twice."""
    with np.errstate(invalid="ignore", over="ignore"):
        for axis, factor in enumerate(factors, 1):
            if factor == 1:
                continue
            before = (slice(None),) * axis
            if values.shape[axis] % 2:
                values = np.concatenate([values, values[*before, -1:]], axis)
            values = values[*before, 0::2] + values[*before, 1::2]
    return values


def _as_stored(means: NDArray[np.float32], centres: Floats, dtype: np.dtype[Any]) -> NDArray[Any]:
    values = means + centres[:, None, None, None] if centres.any() else means
    if dtype.kind == "f":
        return values
    if dtype.itemsize > 2:  # Rounding in float32 may have carried a value past the type's range.
        limits = np.iinfo(dtype)
        values = np.clip(values, limits.min, np.nextafter(float(limits.max), 0), dtype=np.float64)
    return np.asarray(np.rint(values, out=values))
