"""Measuring items, whether they are held whole and many at a time, or one is read in shards."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from patchwell.core.arrays import Booleans, Floats, Integers
from patchwell.core.compiled import kernel
from patchwell.core.lazy import lazy_property
from patchwell.core.quantiles import Quantiles
from patchwell.core.statistics import Moments
from patchwell.formats.header import UnreadableError

# The robust range of an item's values lies between these percentiles.
DARK_PERCENTILE = 2
BRIGHT_PERCENTILE = 98
# The relative rounding error that float32 may have.
FLOAT32_STEP = 2.0**-23
_SMALLEST_FLOAT32 = float(np.finfo(np.float32).tiny)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

# The lowest and highest value of the voxels that are no part of the image.
Padding = tuple[float, float]


class ChannelStatistics(NamedTuple):
    """What a pass found of the finite values of each item and channel. The fields are explained in `Measurement`."""

    finite_count: Integers
    mean: Floats
    std: Floats
    low: Floats
    high: Floats
    core_std: Floats
    bulk_std: Floats
    dark: Floats
    bright: Floats


@dataclass(frozen=True, eq=False)
class Measurement:
    """What is known of some items' values before they are stored.

    The flags have an entry for each item, and the other arrays one for each item and channel.

    Attributes:
        moments: The counts, mean, std and range.
        whole: Whether every value is a whole number.
        by_255: Whether every value is k/255 for a whole k.
        has_zero: Whether some value is exactly 0.
        core_std: The std without the outliers, as `Quantiles.core_std` defines it.
        bulk_std: The std of the most crowded half of the values, as `Quantiles.bulk_std` defines it.
        dark: The 2nd percentile.
        bright: The 98th percentile.
        padding: The lowest and highest value that the padding may have, if any was left out of the statistics.
    """

    moments: Moments
    whole: Booleans
    by_255: Booleans
    has_zero: Booleans
    core_std: Floats
    bulk_std: Floats
    dark: Floats
    bright: Floats
    padding: Padding | None = None

    def take(self, items: Integers | int) -> "Measurement":
        """Return the measurement of these items. For a single number, the arrays lose their axis of items."""
        moments = Moments(*(column[items] for column in vars(self.moments).values()))
        columns = (self.whole, self.by_255, self.has_zero, self.core_std, self.bulk_std, self.dark, self.bright)
        whole, by_255, has_zero, core_std, bulk_std, dark, bright = (np.asarray(column[items]) for column in columns)
        return Measurement(moments, whole, by_255, has_zero, core_std, bulk_std, dark, bright, self.padding)

    @property
    def with_padding(self) -> "Measurement":
        """The same, but with the range of all the values that have to be stored."""
        if self.padding is None:
            return self
        low, high = self.padding
        lows = np.minimum(self.moments.min, low)
        highs = np.maximum(self.moments.max, high)
        return replace(self, moments=replace(self.moments, min=lows, max=highs))

    @lazy_property
    def spread(self) -> Floats:
        """The std that errors are measured against. It leaves out the outliers, unless they are all that varies."""
        return np.where(self.core_std > 0, self.core_std, self.moments.std)

    def threshold(self, is_dark: bool) -> Floats:
        """Return the value above which a voxel is foreground, or below which it is if the foreground is dark."""
        if is_dark:
            return -foreground_threshold(-self.bright, -self.dark)
        return foreground_threshold(self.dark, self.bright)


def foreground_threshold(dark: Floats, bright: Floats) -> Floats:
    """Return the value a tenth of the way up the robust range, which is the usual rule for telling tissue from air."""
    return dark + 0.1 * (bright - dark)


class Voxels(ABC):
    """The values of one or more items of one shape and type, and a way to make a pass over them.

    Apart from `clip` and `leave_out`, the methods describe what the last call of `scan` found.

    Attributes:
        dtype: The type of the values.
        channel_size: How many values each channel has, finite or not.
        knots: The percentiles that a pack keeps of each item and channel. None for an item that doesn't go into a pack.
    """

    dtype: np.dtype[Any]
    channel_size: int
    knots: Floats | None = None

    @abstractmethod
    def scan(self) -> None:
        """Make a pass over the values. Raises `UnreadableError` if they can't be stored."""

    @abstractmethod
    def clip(self, bounds: NDArray[Any]) -> None:
        """From now on, give the values clipped at a lowest and a highest value for each item and channel."""

    @abstractmethod
    def leave_out(self, padding: Padding) -> None:
        """From now on, neither count nor clip the values in this range."""

    @abstractmethod
    def percentiles(self, wanted: tuple[float, float]) -> Floats:
        """Return these percentiles, for each item and channel."""

    @abstractmethod
    def channel_statistics(self) -> ChannelStatistics:
        """Return the statistics of each item and channel."""

    @abstractmethod
    def are_whole(self) -> Booleans:
        """Return for each item whether every value is a whole number."""

    @abstractmethod
    def are_by_255(self) -> Booleans:
        """Return for each item whether every value is k/255 for a whole k."""

    @abstractmethod
    def have_zero(self) -> Booleans:
        """Return for each item whether some value is exactly 0."""

    @abstractmethod
    def quantiles(self) -> list[Quantiles]:
        """Return the distribution of each channel of the first item."""


def measure(
    voxels: Voxels, clip_percentiles: tuple[float, float] | None, padding: Padding | None = None
) -> Measurement:
    """Measure each item's values.

    Args:
        voxels: A `WholeVoxels` for small items, or a `ShardedVoxels` for a large one.
        clip_percentiles: The percentiles at which to clip each channel first, if any. `voxels` stays clipped.
        padding: The values to leave out, unless there are no others. It is for a single item only.

    Returns:
        The statistics of the values after any clipping.

    Raises:
        UnreadableError: A channel has no finite value, or has values that float32 can't hold.

    Example:
        threshold = measure(WholeVoxels(values[None]), (0.1, 99.9)).take(0).threshold(is_dark=False)
    """
    voxels.scan()
    everything = _found(voxels)
    padding = _present_padding(everything.moments, padding)
    if not (padding or clip_percentiles):
        return everything
    if padding:
        voxels.leave_out(padding)
        voxels.scan()
    if clip_percentiles:
        voxels.clip(_as_bounds(voxels.percentiles(clip_percentiles), voxels.dtype))
        voxels.scan()
    found = _found(voxels)
    if np.array_equal(found.moments.count, everything.moments.count):
        return found
    return replace(
        found,
        moments=replace(found.moments, non_finite=everything.moments.non_finite),
        whole=found.whole & everything.whole,
        by_255=found.by_255 & everything.by_255,
        has_zero=found.has_zero | everything.has_zero,
        padding=padding,
    )


def _present_padding(moments: Moments, padding: Padding | None) -> Padding | None:
    """Narrow the padding to the range of the values. It is None if that leaves none of it, or nothing else."""
    if padding is None or (is_padding(moments.min, padding) & is_padding(moments.max, padding)).any():
        return None
    low = max(padding[0], float(moments.min.min()))
    high = min(padding[1], float(moments.max.max()))
    return (low, high) if low <= high else None


def is_padding(values: NDArray[Any], padding: Padding) -> NDArray[np.bool_]:
    """Tell which values are padding."""
    low, high = padding
    return (values >= low) & (values <= high)


def _found(voxels: Voxels) -> Measurement:
    """Sum up the last pass."""
    counts, mean, std, low, high, core_std, bulk_std, dark, bright = voxels.channel_statistics()
    moments = Moments(counts, voxels.channel_size - counts, mean, std, low, high)
    whole = voxels.are_whole()
    by_255 = whole if whole.all() else whole | voxels.are_by_255()
    return Measurement(moments, whole, by_255, voxels.have_zero(), core_std, bulk_std, dark, bright)


def check_has_values(finite_counts: ArrayLike) -> None:
    """Raise `UnreadableError` unless every channel has a finite value."""
    if not np.asarray(finite_counts).all():
        raise UnreadableError("it holds nothing but NaN or infinity")


def check_range(lows: Floats | float, highs: Floats | float) -> None:
    """Raise `UnreadableError` if a channel with one of these ranges is too large or too small for float32."""
    peaks = np.maximum(-lows, highs)
    if ((peaks > _LARGEST_FLOAT32) | ((peaks < _SMALLEST_FLOAT32) & (peaks != 0))).any():
        raise UnreadableError("it holds values beyond the range of float32, in which items are streamed")


def _as_bounds(percentiles: Floats, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert the values to clip at to the item's own type."""
    if dtype.kind == "f":
        return percentiles.astype(dtype)
    # float64 rounds the largest 64-bit integers up and out of range.
    largest = np.iinfo(dtype).max
    bounds = [min(round(value), largest) for value in percentiles.ravel().tolist()]
    return np.array(bounds, dtype).reshape(percentiles.shape)


def clip_in_place(values: NDArray[Any], bounds: NDArray[Any], padding: Padding | None = None) -> None:
    """Clip (..., z, y, x) values at (..., 2) lowest and highest values. NaN, infinity and padding stay."""
    low, high = np.moveaxis(bounds, -1, 0)[..., None, None, None]
    is_clipped = np.isfinite(values) if values.dtype.kind == "f" else True
    if padding:
        is_clipped = is_clipped & ~is_padding(values, padding)
    np.clip(values, low, high, out=values, where=is_clipped)


def as_floats(values: NDArray[Any]) -> NDArray[np.floating[Any]]:
    """Return values as float32 where that is exact and else as float64, so that kernels compile for two types."""
    return values.astype(np.result_type(values.dtype, np.float32), copy=False)


@kernel
def on_lattice(values: NDArray[np.floating[Any]], steps: float, tolerance: float) -> bool:
    """Return whether every value is a whole multiple of 1/steps, to within a relative tolerance."""
    for position in range(len(values)):
        scaled = values[position] * steps
        if abs(scaled - np.rint(scaled)) > tolerance * abs(scaled):
            return False
    return True
