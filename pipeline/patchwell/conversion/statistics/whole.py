"""Measuring items that are held whole. Their values are sorted, so the statistics are exact."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.conversion.statistics.measure import (
    BRIGHT_PERCENTILE,
    DARK_PERCENTILE,
    FLOAT32_STEP,
    ChannelStatistics,
    Padding,
    Voxels,
    check_has_values,
    check_range,
    clip_in_place,
)
from patchwell.conversion.statistics.runs import Runs
from patchwell.core.arrays import Booleans, Floats
from patchwell.core.quantiles import CORE_PERCENTILES, Quantiles
from patchwell.store.parts.item_record import KNOTS

_DARK_KNOT, _BRIGHT_KNOT = map(KNOTS.tolist().index, (DARK_PERCENTILE, BRIGHT_PERCENTILE))
_CORE_LOW_KNOT, _CORE_HIGH_KNOT = map(KNOTS.tolist().index, CORE_PERCENTILES)


class WholeVoxels(Voxels):
    """The values of small items of one shape and type, held in memory.

    Attributes:
        values: A contiguous, writable (item, c, z, y, x) array in native byte order. It is clipped in place.
        runs: The sorted values of each item's channels in turn, as the last pass found them.
    """

    knots: Floats
    runs: Runs

    def __init__(self, values: NDArray[Any]) -> None:
        self.values = values
        self.dtype = values.dtype
        self.channel_size = values[0, 0].size
        self._padding: Padding | None = None

    def scan(self) -> None:
        vars(self).pop("runs", None)  # The last pass's go first, to save memory.
        self.runs = Runs.of(self.values.reshape(-1, self.channel_size), self._padding)
        starts = self.runs.starts
        check_has_values(starts[1:] - starts[:-1])
        check_range(self.runs.distinct[starts[:-1]], self.runs.distinct[starts[1:] - 1])
        self.knots = self._by_item(self.runs.percentiles(KNOTS))

    def _by_item(self, by_row: NDArray[Any]) -> NDArray[Any]:
        """Split an axis that has an entry for each row of `runs` into items and channels."""
        return by_row.reshape(self.values.shape[:2] + by_row.shape[1:])

    def clip(self, bounds: NDArray[Any]) -> None:
        clip_in_place(self.values, bounds, self._padding)

    def leave_out(self, padding: Padding) -> None:
        self._padding = padding

    def percentiles(self, wanted: tuple[float, float]) -> Floats:
        return self._by_item(self.runs.percentiles(np.array(wanted, np.float64)))

    def channel_statistics(self) -> ChannelStatistics:
        knots = self.knots.reshape(-1, len(KNOTS)).T
        mean, std = self.runs.moments(knots[0], knots[-1])
        _, core_std = self.runs.moments(knots[_CORE_LOW_KNOT], knots[_CORE_HIGH_KNOT])
        by_row = ChannelStatistics(
            finite_count=self.runs.counts(),
            mean=mean,
            std=std,
            low=knots[0],
            high=knots[-1],
            core_std=core_std,
            bulk_std=self.runs.bulk_stds(),
            dark=knots[_DARK_KNOT],
            bright=knots[_BRIGHT_KNOT],
        )
        return ChannelStatistics(*map(self._by_item, by_row))

    def are_whole(self) -> Booleans:
        if self.dtype.kind != "f":
            return np.ones(len(self.values), bool)
        return np.asarray(self._by_item(self.runs.are_on_lattice(1.0, 0.0)).all(axis=1))

    def are_by_255(self) -> Booleans:
        return np.asarray(self._by_item(self.runs.are_on_lattice(255.0, FLOAT32_STEP)).all(axis=1))

    def have_zero(self) -> Booleans:
        return np.asarray(self._by_item(self.runs.have_zero()).any(axis=1))

    def quantiles(self) -> list[Quantiles]:
        rows = map(self.runs.row, range(self.values.shape[1]))
        return [Quantiles.of_bins(distinct, distinct, np.diff(ends, prepend=0)) for distinct, ends in rows]
