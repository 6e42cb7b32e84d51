"""Reading a raw file as an item. It is resampled, clipped and measured by the code that `prepare` uses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.conversion.converting.blocks import Blocks, block_costs
from patchwell.conversion.executors.executor import start_threads
from patchwell.conversion.input_errors import blaming
from patchwell.conversion.planning.items import is_packed
from patchwell.conversion.planning.resources.memory_budget import Budget
from patchwell.conversion.statistics.measure import Measurement, clip_in_place, measure
from patchwell.conversion.statistics.sharded import ShardedVoxels
from patchwell.conversion.statistics.whole import WholeVoxels
from patchwell.core.arrays import Integers
from patchwell.core.lazy import lazy_property
from patchwell.core.progress import Progress
from patchwell.core.quantiles import Quantiles
from patchwell.core.space.geometry import Box, Geometry
from patchwell.core.space.grid import Grid
from patchwell.core.space.placement import HeaderTerms
from patchwell.core.space.transform import SourceGrid, Transform
from patchwell.core.statistics import Stats
from patchwell.errors import OptionError
from patchwell.sources.source import Source
from patchwell.stream.items.item_reader import ItemReader
from patchwell.stream.normalisation.normaliser import Normaliser
from patchwell.stream.normalisation.voxel_figures import count_zeros
from patchwell.stream.preprocessing import Preprocessing
from patchwell.stream.selecting.patch_index import array_foreground


@dataclass(frozen=True, eq=False)
class _Measured:
    """What the passes over an item's values found."""

    measurement: Measurement
    quantiles: list[Quantiles]
    # The values at which each read of a large item is clipped. A small item is clipped once, in memory.
    clip_bounds: NDArray[Any] | None = None


class SourceReader(ItemReader):
    """Reads an item from its file on demand. Its methods raise `SourceError` if the file can't be read.

    A picture or a small item is decoded whole and kept. A large item is read anew for each box.

    Args:
        source: The item's file, with any resampling.
        like: The preprocessing that the file was opened with.
        budget: The memory and threads that measuring may use. Its options say how to clip.
    """

    def __init__(self, source: Source, like: Preprocessing, budget: Budget) -> None:
        self._source = source
        self._like = like
        self._budget = budget

    @property
    def id(self) -> str:
        return self._source.id

    @property
    def file(self) -> str:
        return self._source.file.relative

    @property
    def geometry(self) -> Geometry:
        return self._source.geometry

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        return self._source.channel_names

    @property
    def source_grid(self) -> SourceGrid:
        return self._source.source_grid

    @property
    def to_world(self) -> Transform | None:
        return self._source.to_world

    @property
    def header_terms(self) -> HeaderTerms | None:
        return self._source.traits.terms

    @lazy_property
    def stats(self) -> Stats:
        measured = self._measured
        return Stats(**vars(measured.measurement.moments), _load_quantiles=measured.quantiles.copy)

    def values(self, box: Box) -> NDArray[np.float32]:
        values = np.zeros((self.geometry.channels, *box.shape), np.float32)
        if inside := self.inside(box):
            values[:, *inside.slices(within=box)] = self._read_clipped(inside)
        return values

    def normalised(self, box: Box, normaliser: Normaliser) -> NDArray[np.float32]:
        values = np.zeros((normaliser.windows, self.geometry.channels, *box.shape), np.float32)
        if inside := self.inside(box):
            out = values[:, :, *inside.slices(within=box)]
            normaliser.apply(self._read_clipped(inside), lambda: self.stats, lambda: self._zeros, out)
        return values.reshape(-1, *box.shape)

    def foreground(self, grid: Grid) -> NDArray[np.float32]:
        is_dark = self._budget.options.foreground == "dark"
        thresholds = self._measured.measurement.threshold(is_dark)
        return array_foreground(self.values(self.geometry.whole), thresholds, is_dark, grid)

    def preprocessing(self, like: Preprocessing | None) -> Preprocessing:
        if like is not None and like != self._like:
            raise OptionError("`like` isn't what this item was scanned with; give it to `scan`")
        return self._like

    def _read_clipped(self, box: Box) -> NDArray[Any]:
        """Read a box that lies inside the item, in the source's own type."""
        # Clipping needs the percentiles, and measuring them also clips `_whole`.
        bounds = self._measured.clip_bounds if self._budget.options.clip else None
        if is_packed(self._source):
            return self._whole[:, *box.slices()]
        values = self._source.read(box)
        if bounds is not None:
            values = np.array(values, self._source.dtype)
            clip_in_place(values, bounds, self._measured.measurement.padding)
        return values

    @lazy_property
    def _whole(self) -> NDArray[Any]:
        """All the values of a picture or a small item, which is decoded whole however little of it is wanted."""
        return np.require(self._source.read(self.geometry.whole), self._source.dtype, ["C", "W"])

    @lazy_property
    def _zeros(self) -> Integers:
        return count_zeros(self._read_clipped, self.geometry, reach=np.zeros(self.geometry.channels))

    @lazy_property
    def _measured(self) -> _Measured:
        with blaming(self._source):
            if is_packed(self._source):
                return self._measure_whole()
            return self._measure_in_shards()

    def _measure_whole(self) -> _Measured:
        voxels = WholeVoxels(self._whole[None])
        measurement = measure(voxels, self._budget.options.clip, self._source.traits.padding).take(0)
        return _Measured(measurement, voxels.quantiles())

    def _measure_in_shards(self) -> _Measured:
        threads = self._budget.threads(block_costs(self._source)[1:])
        blocks = Blocks.within(self._budget.available // threads, self._source)
        with start_threads(threads, Progress(None)) as executor:
            voxels = ShardedVoxels(blocks, executor)
            measurement = measure(voxels, self._budget.options.clip, self._source.traits.padding).take(0)
        return _Measured(measurement, voxels.quantiles(), voxels.blocks.bounds)
