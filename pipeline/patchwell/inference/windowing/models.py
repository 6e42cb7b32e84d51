"""Calling the caller's functions: in their own layout, on mirror images, and with what they return checked."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.messages import shown
from patchwell.core.space.geometry import Box, Geometry, Triple, triple
from patchwell.core.space.transform import Transform
from patchwell.errors import OptionError
from patchwell.sources.grids.resampling import Resampler

Model = Callable[[NDArray[np.float32]], Any]


class Ensemble:
    """One or more functions, each of which is run on every mirror image of a window.

    Both the windows and the scores are (n, channels, z, y, x) on this side.

    Raises:
        OptionError: `fn` or `mirror` is malformed.
    """

    def __init__(self, fn: Any, mirror: Any, size: tuple[int, ...], channels_last: bool, item_id: str) -> None:
        self.functions: list[Model] = list(fn) if isinstance(fn, list | tuple) else [fn]
        if not self.functions or not all(map(callable, self.functions)):
            raise OptionError(
                f"fn={shown(fn)}: expected a function from a batch of windows to their scores, or a list of them"
            )
        self._mirrorings = _mirrorings(mirror, len(size))
        self._size = size
        self._channels_last = channels_last
        self._item_id = item_id
        # The first batch sets this, and every later one must agree.
        self.score_channels = 0

    @property
    def votes(self) -> int:
        """How many sets of scores each window gets."""
        return len(self.functions) * len(self._mirrorings)

    def calls(self) -> Iterator[tuple[Model, tuple[int, ...]]]:
        """Yield each function with each choice of axes to mirror."""
        for axes, function in itertools.product(self._mirrorings, self.functions):
            yield function, axes

    def run(self, function: Model, axes: tuple[int, ...], windows: NDArray[np.float32]) -> NDArray[Any]:
        """Return a view of one function's scores, mirrored back. They may be coarser than the windows."""
        count, channels = windows.shape[:2]
        batch = np.flip(windows, axes).reshape(count, channels, *self._size)
        if self._channels_last:
            batch = np.moveaxis(batch, 1, -1)
        # A function may change its input, which the next one mustn't see.
        batch = batch.copy() if self.votes > 1 else np.ascontiguousarray(batch)
        return np.flip(self._checked(np.asarray(function(batch)), count), axes)

    def _checked(self, returned: NDArray[Any], count: int) -> NDArray[Any]:
        ndim = len(self._size)
        if not self._is_plausible(returned.shape) or len(returned) != count:
            raise self._wrong_shape(returned.shape, count)
        scores = returned
        if returned.ndim == ndim + 1:
            scores = returned[:, np.newaxis]
        elif self._channels_last:
            scores = np.moveaxis(returned, -1, 1)

        self.score_channels = self.score_channels or scores.shape[1]
        if not self.score_channels or scores.shape[1] != self.score_channels:
            raise self._wrong_shape(returned.shape, count)
        if scores.dtype.kind in "iucOUS":
            raise OptionError(f"{self._item_id}: fn returned {scores.dtype}, which can't be blended; return the scores")
        return scores if ndim == 3 else scores[:, :, np.newaxis]

    def _is_plausible(self, shape: tuple[int, ...]) -> bool:
        """Whether scores of this shape cover a window, and aren't more likely in the other layout."""
        if len(shape) == len(self._size) + 1:
            return len(self._factors(shape[1:])) == 1
        factors = self._factors(shape[2:])
        other_factors = self._factors(shape[1:-1])
        if self._channels_last:
            factors, other_factors = other_factors, factors
        return len(factors) == 1 or (len(factors) > 1 and len(other_factors) != 1)

    def _factors(self, sides: tuple[int, ...]) -> set[int]:
        """Return the whole factors by which these sides are coarser than the window's, or none unless each has one."""
        if len(sides) != len(self._size) or 0 in sides or np.remainder(self._size, sides).any():
            return set()
        return set(np.floor_divide(self._size, sides).tolist())

    def _wrong_shape(self, shape: tuple[int, ...], count: int) -> OptionError:
        sides = ", ".join(map(str, self._size))
        wanted = f"{sides}, K" if self._channels_last else f"K, {sides}"
        return OptionError(
            f"{self._item_id}: fn returned the shape {shape}, where ({count}, {wanted}) is needed, or sides that "
            f"divide those, with one K throughout; is channels_last={self._channels_last} right?"
        )


def _mirrorings(mirror: Any, ndim: int) -> list[tuple[int, ...]]:
    """List every choice among the named axes, counted from the last."""
    letters = "zyx"[-ndim:]
    if not isinstance(mirror, str | None) or not set(mirror or "") <= set(letters):
        raise OptionError(
            f"mirror={shown(mirror)}: the windows are {ndim}D, so expected some of the letters {letters!r}"
        )
    axes = [position - ndim for position, letter in enumerate(letters) if letter in (mirror or "")]
    return [chosen for count in range(len(axes) + 1) for chosen in itertools.combinations(axes, count)]


def enlarged(scores: NDArray[Any], size: Triple, part: Box) -> NDArray[Any]:
    """Return a part of one window's (K, z, y, x) scores, interpolated linearly if they are coarser than its size."""
    extent = triple(scores.shape[1:])
    if extent == size:
        return scores[:, *part.slices()]
    # A coarse voxel lies at the middle of the fine ones that it covers.
    steps = np.divide(extent, size)
    before = Geometry(extent, 3, len(scores), None)
    after = Geometry(size, 3, len(scores), None)
    resampler = Resampler(before, after, Transform.scaling(steps, (steps - 1) / 2))
    return resampler.read(lambda box: scores[:, *box.slices()], extent, part, np.dtype(np.float32))
