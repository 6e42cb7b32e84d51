"""The weights with which old voxels count for new ones, and the loops that apply them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats
from patchwell.core.compiled import inner, kernel
from patchwell.formats.arrays.regions import Region

# The filter for class ids, which can't be averaged.
NEAREST = "nearest"
LINEAR = "linear"

_SINC_REACH = 8
# A sinc of finite reach fades out over a band of frequencies. Ending that band at the highest frequency that the grid
# can hold is what makes the noise the same at every offset between old and new voxels.
_SINC_CUTOFF = 0.9
# Rounding must not decide a tie between two voxels, or whether a centre lies on one.
_MARGIN = 1e-9
# Uneven slices are first interpolated at no more than so many places for each new plane.
_MOST_SUBSTEPS = 256


def _triangle(distance: Floats) -> Floats:
    return 1 - distance


def _cubic(distance: Floats) -> Floats:
    """Keys's cubic convolution, which image libraries call bicubic."""
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return np.where(distance < 1, near, far)


def _windowed_sinc(distance: Floats) -> Floats:
    return np.asarray(np.sinc(_SINC_CUTOFF * distance) * np.sinc(distance / _SINC_REACH))


# Each filter's reach, and its weight at a distance within that. Both count voxels of the coarser grid.
_FILTERS: dict[str, tuple[int, Callable[[Floats], Floats]]] = {
    LINEAR: (1, _triangle),
    "cubic": (2, _cubic),
    "sinc": (_SINC_REACH, _windowed_sinc),
}


class _Reached(NamedTuple):
    """The taps of the new voxels from `start` on, in the new grid's order. `firsts` counts from a piece's corner."""

    start: int
    firsts: NDArray[np.int64]
    weights: Floats


@dataclass(frozen=True, slots=True)
class Taps:
    """Along one axis, the old voxels that count for each of some new ones. The new ones are in the old ones' order."""

    # For each new voxel, the first old one that counts.
    firsts: NDArray[np.int64]
    # For each new voxel, the weights of the old ones from there on.
    weights: Floats
    # Whether the new grid runs the other way.
    backwards: bool

    def old_span(self, length: int) -> slice:
        """The old voxels that count for any of the new ones, on an axis of this length."""
        return slice(int(self.firsts[0]), min(int(self.firsts[-1]) + self.weights.shape[1], length))

    def reached_from(self, old: slice) -> "_Reached":
        """The new voxels that these old ones count for."""
        start, stop = self.firsts.searchsorted([old.start - self.weights.shape[1] + 1, old.stop]).tolist()
        firsts = self.firsts[start:stop] - old.start
        weights = self.weights[start:stop]
        if self.backwards:
            return _Reached(len(self.firsts) - stop, firsts[::-1].copy(), weights[::-1].copy())
        return _Reached(start, firsts, weights)

    @property
    def noise_gains(self) -> Floats:
        """For each new voxel, the std that it has if the old ones hold white noise of std 1."""
        return np.asarray(np.linalg.norm(self.weights, axis=1))


def only_moves(step: float, shift: float) -> bool:
    """Tell whether every new voxel along an axis lies on an old one, and none is skipped."""
    return abs(step) == 1 and abs(shift - round(shift)) < _MARGIN


@lru_cache(maxsize=64)
def even_taps(start: int, stop: int, step: float, shift: float, length: int, interpolation: str) -> Taps:
    """Work out the taps of the new voxels from `start` to `stop`, on an axis of `length` old ones.

    New voxel `i` lies at `i * step + shift`. A filter widens with the step, which keeps fine detail from aliasing.
    """
    centres = _centres(start, stop, step, shift)
    if interpolation == NEAREST or only_moves(step, shift):
        return _nearest_taps(centres, step, length)
    own_reach, weight_at = _FILTERS[interpolation]
    width = max(abs(step), 1.0)
    reach = own_reach * width
    centres = np.clip(centres, -0.5, length - 0.5)
    firsts = np.maximum(np.floor(centres - reach) + 1, 0).astype(np.int64)
    old_voxels = firsts[:, np.newaxis] + np.arange(math.ceil(2 * reach))
    distances = abs(old_voxels - centres[:, np.newaxis]) / width
    weights = np.where((distances < own_reach) & (old_voxels < length), weight_at(distances), 0)
    return Taps(firsts, weights / weights.sum(axis=1, keepdims=True), step < 0)


def uneven_taps(start: int, stop: int, step: float, shift: float, depths: Sequence[float], interpolation: str) -> Taps:
    """Work out the taps of new planes among old slices that lie at these `depths`.

    Values are taken to run straight from slice to slice. A new plane that is several slices thick averages that line.
    """
    centres = _centres(start, stop, step, shift)
    numbers = np.arange(len(depths))
    if interpolation == NEAREST:
        return _nearest_taps(np.interp(centres, depths, numbers), step, len(depths))
    substeps = min(max(round(abs(step) / usual_gap(depths)), 1), _MOST_SUBSTEPS)
    offsets = np.arange(1 - substeps, substeps) / substeps
    shares = _triangle(abs(offsets)) / substeps
    places = np.interp(centres[:, np.newaxis] + offsets * abs(step), depths, numbers)
    below = np.floor(places).astype(np.int64)
    firsts = below[:, 0].copy()
    taps = below - firsts[:, np.newaxis]
    weights = np.zeros((len(centres), taps.max() + 2))
    rows = np.arange(len(centres))[:, np.newaxis]
    np.add.at(weights, (rows, taps), shares * (below + 1 - places))
    np.add.at(weights, (rows, taps + 1), shares * (places - below))
    return Taps(firsts, weights, step < 0)


def usual_gap(depths: Sequence[float]) -> float:
    """Return the median gap between slices. Of two middle ones it takes the smaller, so it is a gap that occurs."""
    return float(np.percentile(np.diff(depths), 50, method="lower"))


def _centres(start: int, stop: int, step: float, shift: float) -> Floats:
    centres = np.arange(start, stop, dtype=np.float64) * step + shift
    return centres if step > 0 else centres[::-1]


def _nearest_taps(centres: Floats, step: float, length: int) -> Taps:
    # A tie goes to the voxel that is later in the new grid, so it doesn't matter which way round a file is stored.
    closest = np.floor(centres + 0.5 + math.copysign(_MARGIN, step))
    return Taps(np.clip(closest, 0, length - 1).astype(np.int64), np.ones((len(centres), 1)), step < 0)


def copy_nearest(values: NDArray[Any], old: Region, taps: Sequence[Taps], out: NDArray[Any]) -> None:
    """Copy the (c, z, y, x) values of the region `old` to the new voxels that they are nearest to."""
    new = []
    for axis, (start, picked, _) in enumerate(map(Taps.reached_from, taps, old), 1):
        new.append(slice(start, start + len(picked)))
        if not np.array_equal(picked, np.arange(values.shape[axis])):
            values = values.take(picked, axis, mode="clip")  # The other modes check every index, and are slower.
    out[:, *new] = values


def add_weighted(values: NDArray[Any], old: Region, taps: Sequence[Taps], out: Floats) -> None:
    """Add the share of the region `old`, which has these (c, z, y, x) values, to the new voxels that it counts for."""
    z_taps, y_taps, x_taps = map(Taps.reached_from, taps, old)
    # The loop is compiled for two types only.
    floats = np.require(values, np.result_type(values.dtype, np.float32), ["C", "W"])
    for channel_values, channel_sums in zip(floats, out, strict=True):
        _filter(channel_values, z_taps, y_taps, x_taps, channel_sums)


@kernel
def _filter(
    values: NDArray[np.floating[Any]], z_taps: _Reached, y_taps: _Reached, x_taps: _Reached, out: Floats
) -> None:
    """Filter along y, x and z a row at a time, and add the result to `out`.

    Taps outside `values` belong to another piece. They are skipped, and so are those of no weight, since zero times
    NaN would spread it further than the filter reaches.
    """
    depth, height, width = values.shape
    columns, x_weights = _by_tap(x_taps, width)
    old_row = np.zeros(width + 1)
    new_row = np.empty(columns.shape[1])
    for z in range(depth):
        planes = np.flatnonzero((z_taps.firsts <= z) & (z < z_taps.firsts + z_taps.weights.shape[1]))
        for row, first_y in enumerate(y_taps.firsts):
            old_row[:] = 0
            for y in range(max(first_y, 0), min(first_y + y_taps.weights.shape[1], height)):
                _add_scaled(values[z, y], y_taps.weights[row, y - first_y], old_row)
            new_row[:] = 0
            for tap in range(len(columns)):
                _add_picked(old_row, columns[tap], x_weights[tap], new_row)
            for plane in planes:
                sums = out[z_taps.start + plane, y_taps.start + row, x_taps.start :]
                _add_scaled(new_row, z_taps.weights[plane, z - z_taps.firsts[plane]], sums)


@kernel
def _by_tap(taps: _Reached, width: int) -> tuple[NDArray[np.uint32], Floats]:
    """Return the old column and the weight of each tap and new column. A skipped tap gets the column `width`."""
    _, firsts, weights = taps
    columns = np.full(weights.T.shape, width, np.uint32)
    for new in range(len(firsts)):
        for old in range(max(firsts[new], 0), min(firsts[new] + weights.shape[1], width)):
            if weights[new, old - firsts[new]]:
                columns[old - firsts[new], new] = old
    return columns, weights.T.copy()


@inner
def _add_scaled(values: NDArray[np.floating[Any]], weight: float, sums: Floats) -> None:
    if weight:
        for x in range(len(values)):
            sums[x] += weight * values[x]


@inner
def _add_picked(values: Floats, columns: NDArray[np.uint32], weights: Floats, sums: Floats) -> None:
    for x in range(len(sums)):
        sums[x] += weights[x] * values[columns[x]]
