"""The two passes over a mask: finding its values, and writing their class ids."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.build.blocks import Blocks
from patchwell.build.workers import Workers
from patchwell.labels.mask_values import Meanings, check_class_count, codes_of, count_codes
from patchwell.sources.header import shared
from patchwell.sources.source import Source
from patchwell.store.images import ShardedArray, Written
from patchwell.store.ome import MASK
from patchwell.store.rows import Fields, MaskIds
from patchwell.store.shards import ShardRecord
from patchwell.store.storage import Storage

_BAND_VOXELS = 2**18


@dataclass(frozen=True, slots=True)
class MaskWork:
    """How one mask is to be stored."""

    key: int
    source_key: int
    meanings: Meanings
    ids: MaskIds

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if max(self.ids.ids) <= 255 else np.uint16)

    def class_ids(self, values: NDArray[Any]) -> NDArray[Any]:
        """(1, z, y, x), from the mask's (c, z, y, x) values."""
        by_value = dict(zip(self.ids.values, self.ids.ids, strict=True))
        ids = np.array([by_value[value] for value in self.meanings.values], self.dtype)
        return np.concatenate([self.meanings.ids(codes_of(band), ids) for band in _bands(values)], axis=1)[None]


def mask_fields(source: Source, work: MaskWork) -> Fields:
    return {"key": work.key, "source_key": work.source_key, "source_bytes": source.size, "shape": source.geometry.shape}


def _bands(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Runs of rows, so that the copies made of a large picture stay small."""
    _, depth, height, width = values.shape
    step = max(_BAND_VOXELS // (depth * width), 1)
    return (values[:, :, first : first + step] for first in range(0, height, step))


def meanings_of(source: Source, values: NDArray[Any]) -> Meanings:
    """Of a mask that is held whole."""
    counts: Counter[int] = Counter()
    for band in _bands(values):
        counts = _added(counts, count_codes(codes_of(band)))
    return shared(Meanings.of(source, counts))


def survey_mask(blocks: Blocks, workers: Workers) -> Meanings:
    return shared(
        Meanings.of(blocks.source, workers.merged(partial(_count_shard, blocks), blocks.layout.shards, _added))
    )


def _count_shard(blocks: Blocks, number: int) -> Counter[int]:
    counts: Counter[int] = Counter()
    for _, values in blocks.shard_tiles(number):
        counts = _added(counts, count_codes(codes_of(values)))
    return counts


def _added(counts: Counter[int], more: dict[int, int]) -> Counter[int]:
    counts.update(more)
    check_class_count(counts)
    return counts


def write_mask(part: Path, blocks: Blocks, work: MaskWork, compression: str, workers: Workers) -> Written:
    layout = replace(blocks.layout, channels=1)
    storage = Storage(blocks.source.geometry.ndim, 1, work.dtype, layout.chunk, compression, is_mask=True)
    array = ShardedArray(part / MASK, storage, layout)
    shards = workers.each_shard(partial(_write_shard, array, blocks, work), layout.shards)
    return Written(array, shards, mask_fields(blocks.source, work) | {"values": work.ids.values, "ids": work.ids.ids})


def _write_shard(array: ShardedArray, blocks: Blocks, work: MaskWork, number: int) -> ShardRecord:
    return array.write_shard(number, ((tile, work.class_ids(values)) for tile, values in blocks.shard_tiles(number)))
