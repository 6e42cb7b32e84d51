"""Bringing scores from an item's grid back to its file's, slab by slab."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.space.geometry import Box, Geometry, Triple, triple
from patchwell.core.space.transform import SourceGrid, Transform
from patchwell.core.units import Spacing
from patchwell.inference.score_slabs import PlaneReader, ScoreSlab, class_type, highest, with_axis
from patchwell.sources.grids.filters import LINEAR, even_taps
from patchwell.sources.grids.resampling import AxisMap, Resampler, axis_maps
from patchwell.stream.loading.prefetching import default_threads, prefetched

# About how many values a slab has, on either grid.
_SLAB_VALUES = 2**24
# About how many values are resampled at once.
_RESAMPLED_VALUES = 2**21


@dataclass(frozen=True)
class WayBack:
    """Undoes `resample`, `resize`, `orient` and `crop`. Where an item was cropped, every score is 0.

    The scores must come with their axes in the file's order and direction, so that only a few planes are ever held.

    Attributes:
        item: The grid that the scores lie on.
        source: The file's grid, and the way there.
    """

    item: Geometry
    source: SourceGrid

    @classmethod
    def of(cls, item: Geometry, source: SourceGrid) -> "WayBack | None":
        """Return the way back, or None if the item lies on its file's grid."""
        return None if source == SourceGrid(item.extent, Transform.identity()) else cls(item, source)

    @property
    def order(self) -> Triple:
        """For each of the file's axes, the item's."""
        return triple(axis.new_axis for axis in self._maps)

    @property
    def mirrored(self) -> tuple[int, ...]:
        """The item's axes that run the other way in the file."""
        return tuple(axis.new_axis for axis in self._maps if axis.step < 0)

    @property
    def to_item(self) -> Transform:
        """The map from the file's voxels to the item's."""
        return self.source.to_source.inverse()

    @property
    def geometry(self) -> Geometry:
        """The file's shape and spacing. Uneven slices get their mean gap."""
        spacing = self.item.spacing
        if spacing:
            own_sizes = (1.0, *spacing.sizes)[-3:]
            sizes = tuple(own_sizes[axis.new_axis] / abs(axis.step) for axis in self._maps)
            spacing = Spacing(sizes[-self.item.ndim :], spacing.unit)
        return replace(self.item, extent=self.source.extent, spacing=spacing)

    def follow(self, slabs: Iterator[ScoreSlab], argmax: bool) -> Iterator[NDArray[Any]]:
        """Yield the same scores on the file's grid, or with `argmax` one channel with the number of the highest."""
        planes = PlaneReader(slabs, self.item.ndim)
        resampler = self._from_turned(planes.channels)
        after = resampler.after
        axis = 3 - after.ndim
        channels = 1 if argmax else planes.channels
        dtype = class_type(planes.channels) if argmax else np.dtype(np.float32)
        values = max(resampler.before.values, channels * after.whole.voxels)
        planes_at_once = max(_SLAB_VALUES * after.extent[axis] // values, 1)
        for box in after.whole.split(with_axis(after.extent, axis, planes_at_once)):
            slab = np.zeros((channels, *box.shape), dtype)
            if wanted := box.overlap(self.source.kept or box):
                for piece, own_resampler in self._pieces(resampler, wanted):
                    _fill(slab[:, *piece.slices(within=box)], piece, own_resampler, planes, argmax)
            yield slab

    @property
    def _maps(self) -> tuple[AxisMap, ...]:
        return axis_maps(self.source.to_source)

    def _from_turned(self, channels: int) -> Resampler:
        """Return the resampler from turned scores to the file's grid."""
        to_item = Transform.reorienting(self.order, [axis.step < 0 for axis in self._maps], self.item.extent)
        turned = replace(self.item, extent=triple(self.item.extent[axis] for axis in self.order), channels=channels)
        to_turned = (self.source.to_source @ to_item).inverse()
        return Resampler(turned, replace(self.geometry, channels=channels), to_turned)

    def _pieces(self, resampler: Resampler, box: Box) -> Iterator[tuple[Box, Resampler]]:
        """Cut a box of the file's grid into pieces, each with a resampler that only scales and shifts."""
        depths = self.source.depths
        if not depths and resampler.to_old.is_scaling:
            yield box, resampler
            return
        # Uneven or tilted slices are each interpolated at a place of their own.
        for piece in box.split(with_axis(box.shape, 0, 1)):
            number = piece.start[0]
            corner = resampler.to_old.apply(np.array([depths[number] if depths else number, 0, 0]))
            to_old = Transform.scaling((1, *resampler.to_old.steps[1:]), corner - (number, 0, 0))
            yield piece, replace(resampler, to_old=to_old)


def _fill(out: NDArray[Any], box: Box, resampler: Resampler, planes: PlaneReader, argmax: bool) -> None:
    """Compute a box of the file's grid, tile by tile."""
    axis = 3 - resampler.after.ndim
    span = _needed(resampler, box).slices()[axis]
    scores = planes.take(span.start, span.stop)
    scores_box = Box(with_axis((0, 0, 0), axis, span.start), triple(scores.shape[1:]))
    side = max(math.isqrt(_RESAMPLED_VALUES // (len(scores) * box.shape[0])), 1)
    tiles = list(box.split((box.shape[0], side, side)))

    def fill_tile(number: int) -> None:
        tile = tiles[number]
        old_box = _needed(resampler, tile)
        old = scores[:, *old_box.slices(within=scores_box)]
        compute = _classes if argmax else _resampled
        out[:, *tile.slices(within=box)] = compute(resampler, old, old_box, tile)

    list(prefetched(fill_tile, range(len(tiles)), default_threads() if len(tiles) > 1 else 0))


def _needed(resampler: Resampler, box: Box) -> Box:
    """Return the old voxels that count for a box of new ones."""
    to_old = resampler.to_old
    spans = [
        even_taps(span.start, span.stop, step, shift, length, LINEAR).old_span(length)
        for span, step, shift, length in zip(
            box.slices(), to_old.steps, to_old.shifts, resampler.before.extent, strict=True
        )
    ]
    return Box(triple(span.start for span in spans), triple(span.stop - span.start for span in spans))


def _resampled(resampler: Resampler, old: ScoreSlab, old_box: Box, box: Box) -> ScoreSlab:
    own = resampler.for_array(replace(resampler.after, channels=len(old)), nearest=False)
    return own.read(partial(_crop, old, old_box), (1, 1, 1), box, old.dtype)


def _classes(resampler: Resampler, old: ScoreSlab, old_box: Box, box: Box) -> NDArray[Any]:
    """Return the number of the highest resampled score. Only those that can be the highest are resampled."""
    is_winner = (old == old.max(axis=0)).any(axis=(1, 2, 3))
    # What is everywhere below the winners' mean stays below it when interpolated, and so below one of them.
    floor = old[is_winner].mean(axis=0) if is_winner.any() else np.nan
    contenders = np.flatnonzero(is_winner | ~(old < floor).all(axis=(1, 2, 3)))
    if len(contenders) == 1:
        return contenders
    return np.asarray(contenders[highest(_resampled(resampler, old[contenders], old_box, box))])


def _crop(scores: ScoreSlab, scores_box: Box, wanted: Box) -> ScoreSlab:
    return scores[:, *wanted.slices(within=scores_box)]
