"""Measuring an item that is too large to hold. Each shard gives sums and a histogram, and these are merged."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.conversion.converting.blocks import Blocks
from patchwell.conversion.executors.executor import Executor
from patchwell.conversion.statistics.measure import (
    BRIGHT_PERCENTILE,
    DARK_PERCENTILE,
    FLOAT32_STEP,
    ChannelStatistics,
    Padding,
    Voxels,
    as_floats,
    check_has_values,
    check_range,
    is_padding,
    on_lattice,
)
from patchwell.core.arrays import Booleans, Floats
from patchwell.core.compiled import LANES, kernel
from patchwell.core.quantiles import Quantiles
from patchwell.core.space.geometry import Box, triple

# A bin is the top 20 bits of the float32 distance from the centre. It is at most 1/2048 of that
# distance wide, so no outlier can coarsen the others and no range has to be known beforehand.
DROPPED_BITS = 12
BINS = 2 ** (32 - DROPPED_BITS)
# Further from the median than this many std, the centre costs the histogram its precision.
CENTRE_REACH = 4
_MOST_CENTRINGS = 3
# So many distances stay in the processor's first cache between being summed and being counted.
_PIECE_VALUES = 8 * LANES
_SAMPLE_SHAPE = (4, 64, 256)


@dataclass(frozen=True, eq=False)
class ChannelSummary:
    """Sums and a histogram of one channel's finite values.

    Attributes:
        centre: A value near the median. Sums and bins are of distances from it, which keeps their digits.
        total: The sum of the distances.
        squares: The sum of their squares.
        low: The least value.
        high: The greatest value.
        whole: Whether every value is a whole number.
        by_255: Whether every value is k/255 for a whole k.
        has_zero: Whether some value is exactly 0.
        bins: The bins that aren't empty.
        counts: How many values each of those holds.
    """

    centre: float
    total: float = 0.0
    squares: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    whole: bool = True
    by_255: bool = True
    has_zero: bool = False
    bins: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    counts: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    @property
    def mean(self) -> float:
        return self.centre + self.total / self.count

    @property
    def std(self) -> float:
        return math.sqrt(max(self.squares / self.count - (self.total / self.count) ** 2, 0.0))

    def quantiles(self) -> Quantiles:
        """Return the distribution that the histogram describes."""
        first_bits = self.bins.astype(np.uint32) << DROPPED_BITS
        # The bins at a distance of 0, of either sign, hold the centre itself.
        last_bits = np.where(first_bits << 1 == 0, first_bits, first_bits | (2**DROPPED_BITS - 1))
        distances = np.stack([first_bits, last_bits]).view(np.float32)
        distances = np.nan_to_num(distances, nan=np.inf, posinf=np.inf, neginf=-np.inf)
        lows, highs = np.sort(distances.astype(np.float64), axis=0) + self.centre
        if self.whole:
            lows = np.ceil(lows)
            highs = np.floor(highs)
        order = np.argsort(lows, kind="stable")
        lows, highs = np.clip([lows[order], highs[order]], self.low, self.high)
        lows[0] = self.low
        highs[-1] = self.high
        return Quantiles.of_bins(lows, highs, self.counts[order])

    def merged_with(self, other: "ChannelSummary") -> "ChannelSummary":
        """Return the summary of these values and those of another summary with the same centre."""
        counts = np.zeros(BINS, np.int64)
        counts[self.bins] = self.counts
        counts[other.bins] += other.counts
        bins = np.flatnonzero(counts != 0)
        return ChannelSummary(
            centre=self.centre,
            total=self.total + other.total,
            squares=self.squares + other.squares,
            low=min(self.low, other.low),
            high=max(self.high, other.high),
            whole=self.whole and other.whole,
            by_255=self.by_255 and other.by_255,
            has_zero=self.has_zero or other.has_zero,
            bins=bins,
            counts=counts[bins],
        )


def summarise_shard(blocks: Blocks, centres: list[float], number: int) -> list[ChannelSummary]:
    """Read one shard's voxels from the source, and summarise each channel about its centre."""
    summaries = [ChannelSummary(centre) for centre in centres]
    histogram = np.zeros(BINS, np.uint32)
    for box in blocks.of_shard(number):
        block = blocks.source.read(box)
        for channel, summary in enumerate(summaries):
            summaries[channel] = _with_block(summary, blocks, box, block, channel, histogram)
        del block  # Before the next is read.
    return summaries


class ShardedVoxels(Voxels):
    """The values of a large item, which each pass reads from its source with one task a shard.

    Attributes:
        blocks: How the source is read. After `clip`, it gives clipped values.
        executor: What runs the tasks.
    """

    def __init__(self, blocks: Blocks, executor: Executor) -> None:
        self.blocks = blocks
        self.executor = executor
        self.dtype = blocks.source.dtype
        self.channel_size = blocks.layout.voxels
        self._summaries: list[ChannelSummary] = []
        self._distributions: list[Quantiles] = []
        self._thinned: list[Quantiles] = []

    def scan(self) -> None:
        centres = self._medians() if self._summaries else self.executor.once(partial(_sample_centres, self.blocks))
        for _ in range(_MOST_CENTRINGS):
            self._summarise(centres)
            medians = self._medians()
            reaches = [CENTRE_REACH * channel.core_std() for channel in self._distributions]
            if (np.abs(np.subtract(medians, centres)) <= reaches).all():
                break
            # The sample misled, as one from a masked region does.
            centres = medians
        self._thinned = [channel.thinned() for channel in self._distributions]

    def _summarise(self, centres: list[float]) -> None:
        if self._summaries:
            # The progress bar has allowed for the first pass only.
            self.executor.progress.add(total=self.channel_size)
        task = partial(summarise_shard, self.blocks, centres)
        self._summaries = self.executor.merged(task, self.blocks.layout.shards, _merge_channels)
        check_has_values([summary.count for summary in self._summaries])
        for summary in self._summaries:
            check_range(summary.low, summary.high)
        self._distributions = [summary.quantiles() for summary in self._summaries]

    def _medians(self) -> list[float]:
        """Return each channel's median. It is rounded for whole numbers, whose distances from it are then exact."""
        medians = []
        for summary, distribution in zip(self._summaries, self._distributions, strict=True):
            median = float(distribution.percentile(50))
            medians.append(float(round(median)) if summary.whole else median)
        return medians

    def clip(self, bounds: NDArray[Any]) -> None:
        self.blocks = replace(self.blocks, bounds=bounds[0])

    def leave_out(self, padding: Padding) -> None:
        self.blocks = replace(self.blocks, padding=padding)

    def percentiles(self, wanted: tuple[float, float]) -> Floats:
        return np.array([[channel.percentile(wanted) for channel in self._distributions]])

    def channel_statistics(self) -> ChannelStatistics:
        summaries = self._summaries
        # These come from the stored knots, so that `stats.percentile` gives just what the index went by.
        robust_ranges = np.array([[knots.percentile([DARK_PERCENTILE, BRIGHT_PERCENTILE]) for knots in self._thinned]])
        return ChannelStatistics(
            finite_count=np.array([[summary.count for summary in summaries]], np.int64),
            mean=np.array([[summary.mean for summary in summaries]]),
            std=np.array([[summary.std for summary in summaries]]),
            low=np.array([[summary.low for summary in summaries]]),
            high=np.array([[summary.high for summary in summaries]]),
            core_std=np.array([[distribution.core_std() for distribution in self._distributions]]),
            bulk_std=np.array([[distribution.bulk_std() for distribution in self._distributions]]),
            dark=robust_ranges[..., 0],
            bright=robust_ranges[..., 1],
        )

    def are_whole(self) -> Booleans:
        return np.array([all(summary.whole for summary in self._summaries)])

    def are_by_255(self) -> Booleans:
        return np.array([all(summary.by_255 for summary in self._summaries)])

    def have_zero(self) -> Booleans:
        return np.array([any(summary.has_zero for summary in self._summaries)])

    def quantiles(self) -> list[Quantiles]:
        return self._thinned


def _sample_centres(blocks: Blocks) -> list[float]:
    """Return, for each channel, the median of a few voxels from the middle."""
    extent = blocks.layout.extent
    shape = triple(map(min, _SAMPLE_SHAPE, extent))
    start = triple((length - side) // 2 for length, side in zip(extent, shape, strict=True))
    centres = []
    for channel in blocks.source.read(Box(start, shape)):
        finite = np.sort(channel[np.isfinite(channel)])
        centres.append(float(finite[len(finite) // 2]) if len(finite) else 0.0)
    return centres


def _with_block(
    summary: ChannelSummary, blocks: Blocks, box: Box, block: NDArray[Any], channel: int, histogram: NDArray[np.uint32]
) -> ChannelSummary:
    """Add a block to a channel's summary. `histogram` is scratch space, and is all zero before and after."""
    totals = np.array([summary.total, summary.squares, summary.low, summary.high])
    whole = summary.whole
    by_255 = summary.by_255
    has_zero = summary.has_zero
    histogram[summary.bins] = summary.counts
    for _, tile in blocks.tiles(box, block, slice(channel, channel + 1)):
        values = as_floats(tile.reshape(-1))
        if blocks.padding:
            values = values[~is_padding(values, blocks.padding)]
        _accumulate(values, summary.centre, totals, histogram)
        has_zero = has_zero or bool((values == 0).any())
        if tile.dtype.kind == "f":
            whole = whole and on_lattice(values, 1.0, 0.0)
            by_255 = by_255 and on_lattice(values, 255.0, FLOAT32_STEP)
    bins = np.flatnonzero(histogram != 0)
    counts = histogram[bins].astype(np.int64)
    histogram[bins] = 0
    total, squares, low, high = totals.tolist()
    return ChannelSummary(summary.centre, total, squares, low, high, whole, by_255, has_zero, bins, counts)


def _merge_channels(first: list[ChannelSummary], second: list[ChannelSummary]) -> list[ChannelSummary]:
    return [summary.merged_with(other) for summary, other in zip(first, second, strict=True)]


def _accumulate(
    values: NDArray[np.floating[Any]], centre: float, totals: Floats, histogram: NDArray[np.uint32]
) -> None:
    """Add values to a histogram, and to `totals`: the sum, the sum of squares, the least and the greatest."""
    low = values.min(initial=np.inf)
    high = values.max(initial=-np.inf)
    left_out = 0
    summed = values
    if not np.isfinite([low, high]).all():
        is_finite = np.isfinite(values)
        low = values.min(initial=np.inf, where=is_finite)
        high = values.max(initial=-np.inf, where=is_finite)
        # What isn't finite is counted as the centre, so that the loops need no branch, and is then taken off again.
        left_out = len(values) - int(np.count_nonzero(is_finite))
        summed = np.where(is_finite, values, np.float64(centre))
    distances = np.empty(_PIECE_VALUES, np.float32)
    _sum_and_count(summed, centre, np.zeros((2, LANES)), distances, distances.view(np.uint32), totals, histogram)
    histogram[0] -= left_out
    totals[2] = min(totals[2], low or _first_zero(values))
    totals[3] = max(totals[3], high or _first_zero(values))


def _first_zero(values: NDArray[np.floating[Any]]) -> float:
    """Choose between 0.0 and -0.0 by their order in the lanes. NumPy's choice depends on the processor."""
    lanes = (values[lane::LANES] for lane in range(LANES))
    return next(float(zero) for lane in lanes for zero in lane[lane == 0])


@kernel
def _sum_and_count(
    values: NDArray[np.floating[Any]],
    centre: float,
    lanes: Floats,
    distances: NDArray[np.float32],
    bits: NDArray[np.uint32],
    totals: Floats,
    histogram: NDArray[np.uint32],
) -> None:
    """Sum finite values' distances and their squares, in lanes so that it compiles to vector instructions. Count them.

    `lanes` starts as two rows of zeros. `distances` is scratch space, and `bits` is the same memory.
    """
    for first in range(0, len(values), _PIECE_VALUES):
        count = min(_PIECE_VALUES, len(values) - first)
        for start in range(0, count, LANES):
            for lane in range(min(LANES, count - start)):
                distance = np.float64(values[np.uint64(first + start + lane)]) - centre
                lanes[0, lane] += distance
                lanes[1, lane] += distance * distance
                distances[np.uint64(start + lane)] = distance
        for position in range(count):
            histogram[np.uint64(bits[position] >> DROPPED_BITS)] += 1
    for lane in range(LANES):
        totals[0] += lanes[0, lane]
        totals[1] += lanes[1, lane]
