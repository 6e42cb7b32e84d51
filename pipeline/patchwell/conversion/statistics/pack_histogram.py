"""The distribution of all the values in a pack, gathered a few items at a time."""

import numpy as np

from patchwell.conversion.statistics.sharded import BINS, CENTRE_REACH, DROPPED_BITS, ChannelSummary
from patchwell.conversion.statistics.whole import WholeVoxels
from patchwell.core.arrays import Floats, Integers
from patchwell.core.compiled import kernel
from patchwell.core.quantiles import Quantiles

# The memory that each channel takes.
HISTOGRAM_BYTES: int = 8 * BINS


class PackHistogram:
    """A histogram of each channel, in the bins of a `ChannelSummary` that is centred on the first item's median.

    It starts empty, so the first item must be added too. Every item must have been measured.
    """

    def __init__(self, voxels: WholeVoxels, first: int) -> None:
        channels = voxels.values.shape[1]
        rows = map(voxels.runs.row, range(first * channels, (first + 1) * channels))
        self._centres = np.array([distinct[np.searchsorted(ends, ends[-1] // 2)] for distinct, ends in rows])
        self._counts = np.zeros((channels, BINS), np.int64)
        self._lows = voxels.knots[first, :, 0]
        self._highs = voxels.knots[first, :, -1]
        self._whole = True

    def add(self, voxels: WholeVoxels, items: Integers) -> None:
        """Count the values of these items."""
        self._lows = np.minimum(self._lows, voxels.knots[items, :, 0].min(axis=0))
        self._highs = np.maximum(self._highs, voxels.knots[items, :, -1].max(axis=0))
        self._whole = self._whole and bool(voxels.are_whole()[items].all())
        runs = voxels.runs
        _add_to_bins(runs.distinct, runs.ends, runs.starts, items, self._centres, self._counts)

    def quantiles(self) -> list[Quantiles]:
        """Return each channel's distribution.

        The list is empty if the first item lay so far from the rest that their bins are coarse.
        """
        channels = []
        for centre, counts, low, high in zip(self._centres, self._counts, self._lows, self._highs, strict=True):
            bins = np.flatnonzero(counts != 0)
            summary = ChannelSummary(centre, low=low, high=high, whole=self._whole, bins=bins, counts=counts[bins])
            quantiles = summary.quantiles()
            if abs(quantiles.percentile(50) - centre) > CENTRE_REACH * quantiles.core_std():
                return []
            channels.append(quantiles.thinned())
        return channels


@kernel
def _add_to_bins(
    distinct: Floats, ends: Integers, starts: Integers, items: Integers, centres: Floats, counts: Integers
) -> None:
    for number in range(len(items)):
        for channel in range(len(centres)):
            row = items[number] * len(centres) + channel
            centre = centres[channel]
            previous_end = 0
            for run in range(starts[row], starts[row + 1]):
                end = ends[np.uint64(run)]
                bits = np.float32(distinct[np.uint64(run)] - centre).view(np.uint32)
                counts[channel, np.uint64(bits >> DROPPED_BITS)] += end - previous_end
                previous_end = end
