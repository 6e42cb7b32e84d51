"""Converting an item that has a part of its own, in passes over its shards."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.config.options import Options
from patchwell.conversion.converting.blocks import Blocks
from patchwell.conversion.converting.downcast import encode
from patchwell.conversion.converting.images import convert_image
from patchwell.conversion.executors.executor import Executor
from patchwell.conversion.planning.items import origin_of
from patchwell.conversion.statistics.sharded import ShardedVoxels
from patchwell.core.arrays import Floats
from patchwell.core.space.geometry import Box
from patchwell.fs.paths import Location
from patchwell.store.parts.encoding import Encoding
from patchwell.store.parts.image import ShardedArray, WrittenArray, WrittenVoxels
from patchwell.store.parts.shards import ShardRecord
from patchwell.store.parts.storage import Storage

# One pass measures and one writes. Clipping, or a type that turns out to lose too much, takes more.
USUAL_PASSES = 2


def write_image(
    folder: Location, blocks: Blocks, *, key: int, compression: str, options: Options, executor: Executor
) -> WrittenArray:
    """Convert a large image into shards in `folder`. The caller finishes the part.

    Raises:
        SourceError: The source can't be read.
        UnreadableError: Its values can't be stored as `options` asks.
    """
    source = blocks.source
    layout = blocks.layout
    voxels = ShardedVoxels(blocks, executor)
    attempts: list[ShardedArray] = []

    def write_shards(encoding: Encoding) -> tuple[tuple[ShardRecord, ...], Floats]:
        if attempts:
            executor.progress.add(total=layout.voxels)
        storage = Storage(source.geometry.ndim, layout.channels, encoding.dtype, layout.chunk, compression)
        array = ShardedArray(folder, storage, layout)
        attempts.append(array)
        task = partial(_encode_shard, array, voxels.blocks, encoding)
        shards, squared_errors = zip(*executor.each_shard(task, layout.shards), strict=True)
        return shards, np.sum(squared_errors, axis=0)

    shards, record = convert_image(source, origin_of(source, key), voxels, options, write_shards)
    return WrittenArray(WrittenVoxels(attempts[-1], shards), record, voxels.quantiles())


def _encode_shard(array: ShardedArray, blocks: Blocks, encoding: Encoding, number: int) -> tuple[ShardRecord, Floats]:
    """Write one shard. Returns its record, and each channel's summed squared error."""
    squared_errors = np.zeros(blocks.layout.channels)

    def encoded_tiles() -> Iterator[tuple[Box, NDArray[Any]]]:
        for tile, values in blocks.shard_tiles(number):
            stored, tile_errors = encode(values, encoding)
            squared_errors[:] += tile_errors
            yield tile, stored

    shard = array.write_shard(number, encoded_tiles())
    return shard, squared_errors
