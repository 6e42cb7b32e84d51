"""Moving shapes from an image's full resolution to the coarser level at which it is read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from patchwell.core.arrays import Booleans, Integers
from patchwell.core.space.geometry import Triple
from patchwell.core.space.levels import Level
from patchwell.labels.masks.formats.drawing import Polygon, Shape, Stroke, Window


def coarsened(strokes: Sequence[Stroke], level: Level, extent: Triple) -> list[Stroke]:
    """Return the strokes on the level's grid, where each voxel takes what lies under its centre."""
    planes = defaultdict(list)
    for plane, full_plane in enumerate(_under_centres(level, 0, 0, extent[0]).tolist()):
        planes[full_plane].append(plane)
    return [
        Stroke(_coarse_shape(stroke.shape, level), plane, stroke.value)
        for stroke in strokes
        for plane in planes[stroke.plane]
    ]


def _coarse_shape(shape: Shape, level: Level) -> Shape:
    if not isinstance(shape, Polygon):
        return _Sampled(shape, level)
    _, y_factor, x_factor = level.factors
    return Polygon(tuple(ring / (x_factor, y_factor) for ring in shape.rings))


def _under_centres(level: Level, axis: int, start: int, stop: int) -> Integers:
    """Return the full resolution's voxels under the centres of some of the level's. The last may stick out."""
    centres = (np.arange(start, stop) + 0.5) * level.factors[axis]
    return np.minimum(centres.astype(np.int64), level.full_shape[axis] - 1)


@dataclass(frozen=True, slots=True, eq=False)
class _Sampled:
    """Any shape on a level's grid. It is drawn a row at a time, since all of it may be far larger than the result."""

    shape: Shape
    level: Level

    @property
    def bounds(self) -> Window:
        _, y_factor, x_factor = self.level.factors
        top, left, bottom, right = self.shape.bounds
        return Window.around(np.array([(left, top), (right, bottom)]) / (x_factor, y_factor), margin=0)

    @property
    def nbytes(self) -> int:
        return self.shape.nbytes

    def covers(self, window: Window) -> Booleans:
        bounds = self.shape.bounds
        rows = _under_centres(self.level, 1, window.top, window.bottom)
        columns = _under_centres(self.level, 2, window.left, window.right)
        covered = np.zeros(window.shape, bool)
        is_within = (columns >= bounds.left) & (columns < bounds.right)
        columns = columns[is_within]
        for position, row in enumerate(rows.tolist()):
            if len(columns) and bounds.top <= row < bounds.bottom:
                line = self.shape.covers(Window(row, int(columns[0]), row + 1, int(columns[-1]) + 1))
                covered[position, is_within] = line[0, columns - columns[0]]
        return covered
