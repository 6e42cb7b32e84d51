"""The two passes over a mask: finding its values, and writing their class ids."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.conversion.converting.blocks import Blocks
from patchwell.conversion.executors.executor import Executor
from patchwell.core.mask_reading import HOLDS_INSTANCES
from patchwell.formats.header import shared
from patchwell.fs.paths import Location
from patchwell.labels.masks.census import Census, add_census, layered_census, plain_census
from patchwell.labels.masks.codes import codes_of
from patchwell.labels.masks.layers import Layered
from patchwell.labels.masks.meanings import Meanings, look_up
from patchwell.labels.masks.stored_codes import StoredCodes
from patchwell.sources.source import Source
from patchwell.store.parts.image import ShardedArray, WrittenArray, WrittenVoxels
from patchwell.store.parts.item_record import ItemRecord, MaskIds
from patchwell.store.parts.ome import MASK
from patchwell.store.parts.shards import ShardRecord
from patchwell.store.parts.storage import Storage

_BAND_VOXELS = 2**18


@dataclass(frozen=True, slots=True)
class MaskWork:
    """How one mask is to be stored.

    Attributes:
        key: Its key, which covers its class ids.
        source_key: Its key without them.
        meanings: The values that each of its numbers or colours stands for. Those of instances are found again.
        ids: The class id of each of those values.
    """

    key: int
    source_key: int
    meanings: Meanings
    ids: MaskIds

    def for_whole(self, source: Source, values: NDArray[Any]) -> StoredCodes:
        """Work out what to store for each code of a small mask, given all its voxels."""
        if self.meanings.codes:
            return StoredCodes.of_classes(self.meanings, self.ids)
        return StoredCodes.of(Meanings.of(source, _whole_census(source, values)), self.ids)

    def for_sharded(self, blocks: Blocks, executor: Executor) -> StoredCodes:
        """Work out what to store for each code of a large mask."""
        if self.meanings.codes:
            return StoredCodes.of_classes(self.meanings, self.ids)
        return StoredCodes.of(Meanings.of(blocks.source, _sharded_census(blocks, executor)), self.ids)


def stored_voxels(codes: StoredCodes, values: NDArray[Any]) -> NDArray[Any]:
    """Turn a mask's (c, z, y, x) values into the (1, z, y, x) numbers that are stored."""
    bands = [look_up(codes_of(band, codes.tolerance), codes.known, codes.stored) for band in _bands(values)]
    return np.concatenate(bands, axis=1)[None]


def mask_fields(source: Source, work: MaskWork, codes: StoredCodes) -> ItemRecord:
    """Return what a part records of a mask, whether it is packed or not."""
    record = ItemRecord.of_mask(
        key=work.key, source_key=work.source_key, source_bytes=source.size, shape=source.geometry.shape, ids=work.ids
    )
    return replace(record, codes=codes.table)


def whole_mask_meanings(source: Source, values: NDArray[Any]) -> Meanings:
    """Find out what the values of a small mask mean. Raises `UnreadableError` if they can't be classes."""
    return _to_keep(Meanings.of(source, _whole_census(source, values)))


def sharded_mask_meanings(blocks: Blocks, executor: Executor) -> Meanings:
    """Find out what the values of a large mask mean. Raises `UnreadableError` if they can't be classes."""
    return _to_keep(Meanings.of(blocks.source, _sharded_census(blocks, executor)))


def write_mask(part: Location, blocks: Blocks, work: MaskWork, compression: str, executor: Executor) -> WrittenArray:
    """Write a large mask into the part of its image. The caller finishes the part."""
    codes = work.for_sharded(blocks, executor)
    layout = replace(blocks.layout, channels=1)
    storage = Storage(blocks.source.geometry.ndim, 1, codes.stored.dtype, layout.chunk, compression, is_mask=True)
    array = ShardedArray(part / MASK, storage, layout)
    shards = executor.each_shard(partial(_write_shard, array, blocks, replace(codes, table=None)), layout.shards)
    return WrittenArray(WrittenVoxels(array, shards), mask_fields(blocks.source, work, codes))


def _write_shard(array: ShardedArray, blocks: Blocks, codes: StoredCodes, number: int) -> ShardRecord:
    tiles = ((tile, stored_voxels(codes, values)) for tile, values in blocks.shard_tiles(number))
    return array.write_shard(number, tiles)


def _to_keep(meanings: Meanings) -> Meanings:
    return shared(meanings.without_codes() if HOLDS_INSTANCES in meanings.values else meanings)


def _bands(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Cut values into runs of rows, so that the copies made of a large picture stay small."""
    _, depth, height, width = values.shape
    rows = max(_BAND_VOXELS // (depth * width), 1)
    return (values[:, :, first : first + rows] for first in range(0, height, rows))


def _whole_census(source: Source, values: NDArray[Any]) -> Census:
    if isinstance(source.array, Layered):
        return layered_census(source, [source.geometry.whole])
    return plain_census(source, _bands(values))


def _sharded_census(blocks: Blocks, executor: Executor) -> Census:
    add = partial(add_census, blocks.source.mask_reading)
    census: Census = executor.merged(partial(_count_shard, blocks), blocks.layout.shards, add)
    return census


def _count_shard(blocks: Blocks, number: int) -> Census:
    if isinstance(blocks.source.array, Layered):
        return layered_census(blocks.source, blocks.of_shard(number))
    return plain_census(blocks.source, (values for _, values in blocks.shard_tiles(number)))
