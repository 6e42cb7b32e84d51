"""Converting an item that has a part of its own, in passes over its shards."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from patchwell.build.blocks import Blocks
from patchwell.build.downcast import Measured, as_bounds, check_values, downcast, encode
from patchwell.build.items import origin_of
from patchwell.build.survey import CENTRE_REACH, Survey, merge_surveys, sample_centres, survey_shard
from patchwell.build.workers import Workers
from patchwell.options import Options
from patchwell.paths import Location
from patchwell.quantiles import Floats, Quantiles
from patchwell.stats import Moments
from patchwell.store.encoding import Encoding
from patchwell.store.images import ShardedArray, Written
from patchwell.store.shards import ShardRecord
from patchwell.store.storage import Storage

USUAL_PASSES = 2


class ImageConversion:
    def __init__(self, folder: Location, blocks: Blocks, compression: str, options: Options, workers: Workers) -> None:
        self._folder, self._blocks, self._compression = folder, blocks, compression
        self._options, self._workers = options, workers
        self._passes = 0

    def run(self, key: int) -> Written:
        source = self._blocks.source
        surveys, quantiles = self._survey(self._workers.once(partial(sample_centres, self._blocks)))
        if self._options.clip:
            bounds = np.array([channel.percentile(self._options.clip) for channel in quantiles])
            self._blocks = replace(self._blocks, bounds=as_bounds(bounds, source.dtype))
            surveys, quantiles = self._survey(list(map(_median, surveys, quantiles)))
        thinned = [channel.thinned() for channel in quantiles]
        measured = self._measured(surveys, quantiles, thinned)
        (array, shards), figures = downcast(source, measured, self._options, self._write)
        affine = source.traits.affine
        fields = origin_of(source, key).fields() | figures.fields()
        fields["affine"] = source.regrid.affine(affine) if affine and source.regrid else affine
        return Written(array, shards, fields, thinned)

    def _survey(self, centres: list[float]) -> tuple[list[Survey], list[Quantiles]]:
        for _ in range(3):
            task = self._next_pass(partial(survey_shard, self._blocks, centres))
            surveys = self._workers.merged(task, self._blocks.layout.shards, merge_surveys)
            check_values([max(-one.low, one.high) for one in surveys] if all(one.count for one in surveys) else None)
            quantiles = [survey.quantiles() for survey in surveys]
            medians = list(map(_median, surveys, quantiles))
            reaches = [CENTRE_REACH * channel.core_std() for channel in quantiles]
            if (np.abs(np.subtract(medians, centres)) <= reaches).all():
                break
            centres = medians  # The sample misled, as one from a masked region does.
        return surveys, quantiles

    def _measured(self, surveys: list[Survey], quantiles: list[Quantiles], thinned: list[Quantiles]) -> Measured:
        count = np.array([survey.count for survey in surveys], np.int64)
        mean, std, low, high = np.array([(one.mean, one.std, one.low, one.high) for one in surveys]).T
        core, bulk = np.array([(channel.core_std(), channel.bulk_std()) for channel in quantiles]).T
        # From the stored knots, so that `stats.percentile` gives just the figures that the index went by.
        dark, bright = np.array([channel.percentile([2, 98]) for channel in thinned]).T
        moments = Moments(count, self._blocks.layout.voxels - count, mean, std, low, high)
        whole, by_255 = all(one.whole for one in surveys), all(one.by_255 for one in surveys)
        return Measured(moments, whole, by_255, core, bulk, dark, bright)

    def _write(self, encoding: Encoding) -> tuple[tuple[ShardedArray, tuple[ShardRecord, ...]], Floats]:
        layout, ndim = self._blocks.layout, self._blocks.source.geometry.ndim
        storage = Storage(ndim, layout.channels, encoding.dtype, layout.chunk, self._compression)
        array = ShardedArray(self._folder, storage, layout)
        task = self._next_pass(partial(_encode_shard, array, self._blocks, encoding))
        shards, squared_errors = zip(*self._workers.each_shard(task, layout.shards), strict=True)
        return (array, shards), np.sum(squared_errors, axis=0)

    def _next_pass(self, task: Callable[[int], Any]) -> Callable[[int], Any]:
        self._passes += 1
        if self._passes > USUAL_PASSES:
            self._workers.meter.add(total=self._blocks.layout.voxels)
        return task


def _encode_shard(array: ShardedArray, blocks: Blocks, encoding: Encoding, number: int) -> tuple[ShardRecord, Floats]:
    squared_errors = np.zeros(blocks.layout.channels)

    def stored(values: Any) -> Any:
        codes, errors = encode(values, encoding)
        np.add(squared_errors, errors, out=squared_errors)
        return codes

    return array.write_shard(
        number, ((tile, stored(values)) for tile, values in blocks.shard_tiles(number))
    ), squared_errors


def _median(survey: Survey, quantiles: Quantiles) -> float:
    """Rounded for whole numbers, whose distances from it are then exact."""
    median = float(quantiles.percentile(50))
    return float(round(median)) if survey.whole else median
