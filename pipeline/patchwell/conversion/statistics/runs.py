"""Sorted values as runs of equal ones, for many rows at once. A row is one channel of one item.

Each compiled call goes through all the rows. The kernels make no arrays and use none of NumPy's functions, which
would take numba seconds to compile.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.conversion.statistics.measure import Padding, is_padding, on_lattice
from patchwell.core.arrays import Booleans, Floats, Integers
from patchwell.core.compiled import kernel
from patchwell.core.quantiles import GAUSSIAN_HALF_WIDTH, HEAVY_SHARE

# The lower ends of fifty halves of the values, and then their upper ends.
_HALVES = np.arange(0.5, 100, dtype=np.float64)
_LEAST_BULK = 100
# A search passes over so many runs at a time before it looks at each.
_LEAP = 16


def is_counted(dtype: np.dtype[Any]) -> bool:
    """Return whether values of this type can be counted. Other types are sorted, which takes a copy."""
    return dtype.kind != "f" and dtype.itemsize <= 2


@dataclass(frozen=True, eq=False)
class Runs:
    """The distinct finite values of each row, in order. The methods return an entry for each row.

    Attributes:
        distinct: The values, row after row.
        ends: How many of its row's values are at or below each.
        starts: Where each row starts in those two, and where the last one ends.
    """

    distinct: Floats
    ends: Integers
    starts: Integers

    @classmethod
    def of(cls, rows: NDArray[Any], padding: Padding | None) -> "Runs":
        """Find the runs in a contiguous 2D array, without NaN, infinity and padding."""
        count, length = rows.shape
        possible_values = 256**rows.itemsize
        room = count * min(length, possible_values)
        distinct = np.empty(room)
        ends = np.empty(room, np.int64)
        starts = np.zeros(count + 1, np.int64)
        # Sorting a few values is quicker than going through a count for every possible one.
        if is_counted(rows.dtype) and length >= possible_values // 4:
            least = np.iinfo(rows.dtype).min
            is_wanted = np.ones(possible_values, bool)
            if padding:
                is_wanted = ~is_padding(np.arange(least, least + possible_values), padding)
            _count_runs(rows, least, is_wanted, np.zeros(possible_values, np.int64), distinct, ends, starts)
        else:
            ordered = rows.astype(np.result_type(rows.dtype, np.float32))
            if padding:
                ordered[is_padding(rows, padding)] = np.nan
            ordered.sort()
            _find_runs(ordered, distinct, ends, starts)
        return cls(distinct[: starts[-1]], ends[: starts[-1]], starts)

    def row(self, number: int) -> tuple[Floats, Integers]:
        """Return one row's share of `distinct` and `ends`."""
        start, stop = self.starts[number : number + 2]
        return self.distinct[start:stop], self.ends[start:stop]

    def counts(self) -> Integers:
        """Count the values. Like the methods below, it needs every row to have some."""
        return self.ends[self.starts[1:] - 1]

    def percentiles(self, wanted: Floats) -> Floats:
        """Return these percentiles, which must be in order, as `numpy.percentile` defines them."""
        found = np.empty((len(self.starts) - 1, len(wanted)))
        _percentiles(self.distinct, self.ends, self.starts, wanted, found)
        return found

    def moments(self, lows: Floats, highs: Floats) -> tuple[Floats, Floats]:
        """Return the mean and the std of the values that lie between a lowest and a highest one, or at them."""
        means = np.empty(len(lows))
        stds = np.empty(len(lows))
        _moments(self.distinct, self.ends, self.starts, lows.copy(), highs.copy(), means, stds)
        return means, stds

    def bulk_stds(self) -> Floats:
        """Return the std of the bulk, as `Quantiles.bulk_std` defines it."""
        # The bulk leaves out any value that is very common, as it may be padding that outnumbers the signal.
        light = Runs(self.distinct, np.empty_like(self.ends), self.starts)
        _light_ends(self.ends, self.starts, light.ends)
        lower, upper = light.percentiles(_HALVES).reshape(-1, 2, len(_HALVES) // 2).swapaxes(0, 1)
        narrowest_half = (upper - lower).min(axis=1)
        return np.where(light.counts() >= _LEAST_BULK, narrowest_half / GAUSSIAN_HALF_WIDTH, np.inf)

    def are_on_lattice(self, steps: float, tolerance: float) -> Booleans:
        """Tell whether every value is a whole multiple of 1/steps, to within a relative tolerance."""
        found = np.empty(len(self.starts) - 1, bool)
        _rows_on_lattice(self.distinct, self.starts, steps, tolerance, found)
        return found

    def have_zero(self) -> Booleans:
        """Tell whether some value is exactly 0."""
        return np.asarray(np.logical_or.reduceat(self.distinct == 0, self.starts[:-1]))


@kernel
def _count_runs(
    rows: NDArray[np.integer[Any]],
    least: int,
    is_wanted: Booleans,
    counts: Integers,
    distinct: Floats,
    ends: Integers,
    starts: Integers,
) -> None:
    """Make runs by counting each value from `least` upwards. `counts` is scratch space, and all zero."""
    runs = 0
    for row in range(rows.shape[0]):
        for column in range(rows.shape[1]):
            counts[np.uint64(rows[row, column] - least)] += 1
        end = 0
        for code in range(len(counts)):
            if counts[code] and is_wanted[code]:
                end += counts[code]
                distinct[runs] = code + least
                ends[runs] = end
                runs += 1
            counts[code] = 0
        starts[row + 1] = runs


@kernel
def _find_runs(ordered: NDArray[np.floating[Any]], distinct: Floats, ends: Integers, starts: Integers) -> None:
    """Make runs of rows that are sorted."""
    runs = 0
    for row in range(ordered.shape[0]):
        end = 0
        last = np.inf
        for column in range(ordered.shape[1]):
            value = np.float64(ordered[row, column])
            if abs(value) < np.inf:
                end += 1
                if value != last:
                    last = value
                    distinct[np.uint64(runs)] = value
                    runs += 1
                ends[np.uint64(runs - 1)] = end
        starts[row + 1] = runs


@kernel
def _percentiles(distinct: Floats, ends: Integers, starts: Integers, wanted: Floats, found: Floats) -> None:
    for row in range(len(found)):
        last = starts[row + 1] - 1
        lower = starts[row]
        for number in range(len(wanted)):
            position = wanted[number] / 100 * (ends[last] - 1)
            rank = math.floor(position)
            while lower + _LEAP < last and ends[lower + _LEAP] <= rank:
                lower += _LEAP
            while lower < last and ends[lower] <= rank:
                lower += 1
            upper = lower
            while upper < last and ends[upper] <= math.ceil(position):
                upper += 1
            found[row, number] = distinct[lower] + (distinct[upper] - distinct[lower]) * (position - rank)


@kernel
def _moments(
    distinct: Floats, ends: Integers, starts: Integers, lows: Floats, highs: Floats, means: Floats, stds: Floats
) -> None:
    for row in range(len(means)):
        first = starts[row]
        last = starts[row + 1] - 1
        previous_end = 0
        while first < last and distinct[first] < lows[row]:
            previous_end = ends[first]
            first += 1
        while first < last and distinct[last] > highs[row]:
            last -= 1
        if first == last:
            means[row] = distinct[first]
            stds[row] = 0.0
            continue
        count = ends[last] - previous_end
        # Distances from the median keep the digits of data that lies far from zero.
        median_rank = previous_end + count // 2
        median = first
        while median + _LEAP < last and ends[median + _LEAP] <= median_rank:
            median += _LEAP
        while ends[median] <= median_rank:
            median += 1
        centre = distinct[median]
        total = 0.0
        squares = 0.0
        for run in range(first, last + 1):
            distance = distinct[np.uint64(run)] - centre
            length = ends[np.uint64(run)] - previous_end
            total += length * distance
            squares += length * distance * distance
            previous_end += length
        shift = total / count
        variance = squares / count - shift * shift
        means[row] = centre + shift
        stds[row] = math.sqrt(variance) if variance > 0 else 0.0


@kernel
def _light_ends(ends: Integers, starts: Integers, light_ends: Integers) -> None:
    """Count as `ends` does, but as if the heavy runs were empty."""
    for row in range(len(starts) - 1):
        heavy = math.ceil(HEAVY_SHARE * ends[starts[row + 1] - 1])
        light_count = 0
        previous_end = 0
        for run in range(starts[row], starts[row + 1]):
            length = ends[np.uint64(run)] - previous_end
            light_count += length if length < heavy else 0
            light_ends[np.uint64(run)] = light_count
            previous_end += length


@kernel
def _rows_on_lattice(distinct: Floats, starts: Integers, steps: float, tolerance: float, found: Booleans) -> None:
    for row in range(len(found)):
        found[row] = on_lattice(distinct[starts[row] : starts[row + 1]], steps, tolerance)
