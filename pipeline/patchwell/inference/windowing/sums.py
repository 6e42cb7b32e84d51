"""Where weighted scores are added up: in an array, or in a scratch file if there are too many.

Sums are (K, planes, rows, columns). They hold only `depth` planes, and plane `p` has the place `p % depth`, so the
place of one that has been taken serves a later one.
"""

import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from patchwell.core.arrays import Integers
from patchwell.core.compiled import inner, kernel
from patchwell.core.space.geometry import Box, Triple, triple
from patchwell.fs import system
from patchwell.fs.failures import writing
from patchwell.reader.kernels.vectors import LINE_BYTES, prefetch
from patchwell.stream.loading.buffer_pool import check_fits, scratch

Scores = NDArray[np.float32]
# A window's weight for each of its planes, rows and columns. A voxel's weight is their product.
Weights = Sequence[NDArray[np.float32]]

# About how many sums are read from the file at once, so that they stay in the processor's cache.
_VALUES_AT_ONCE = 2**18
_LINE_VALUES = LINE_BYTES // 4
_ROWS_AHEAD = 8


class SumsInMemory:
    """Sums in one array. Threads may add to different planes at once."""

    def __init__(self, channels: int, extent: Triple) -> None:
        check_fits("the scores", (channels, *extent))
        self.array = np.zeros((channels, *extent), np.float32)

    def add(self, scores: Scores, window: Box, weights: Weights, planes: range) -> None:
        """Add some planes of a window's scores, which must be contiguous."""
        _, rows, columns = window.slices()
        for own, places in _runs(planes, self.array.shape[1], len(planes)):
            part = Box((own.start, *window.start[1:]), (len(own), *window.shape[1:]))
            _add_part(scores, window, weights, part, self.array[:, places, rows, columns])

    def take(self, planes: range) -> Scores:
        """Return finished planes as a new array, and clear their places."""
        channels, depth, *sides = self.array.shape
        taken = np.empty((channels, len(planes), *sides), np.float32)
        for own, places in _runs(planes, depth, len(planes)):
            taken[:, own.start - planes.start : own.stop - planes.start] = self.array[:, places]
            self.array[:, places] = 0
        return taken

    def close(self) -> None:
        """Do nothing, since the array may be the result."""


class SumsInFile:
    """Sums in a file that has no name, with the methods of `SumsInMemory`. They raise `DatasetError` on a full disk.

    The planes are cut into tiles at every window's edge. Each tile's sums lie together, as (planes, K, rows, columns),
    so a window reads and writes only what it adds to.

    Args:
        edges: Where windows start or stop, along the rows and along the columns.
    """

    def __init__(self, channels: int, extent: Triple, edges: Sequence[Integers]) -> None:
        self._channels = channels
        self._extent = extent
        self._edges = edges
        self._folder = Path(tempfile.gettempdir())
        with writing(self._folder):
            self._file = tempfile.TemporaryFile(prefix="patchwell-", buffering=0)  # noqa: SIM115
            self._file.truncate(4 * channels * math.prod(extent))

    def add(self, scores: Scores, window: Box, weights: Weights, planes: range) -> None:
        for part, sums, position in self._read(planes, window):
            _add_part(scores, window, weights, part, sums.swapaxes(0, 1))
            self._write(sums, position)

    def take(self, planes: range) -> Scores:
        box = Box((planes.start, 0, 0), (len(planes), *self._extent[1:]))
        taken = np.empty((self._channels, *box.shape), np.float32)
        for part, sums, position in self._read(planes, box):
            taken[:, *part.slices(within=box)] = sums.swapaxes(0, 1)
            sums.fill(0)
            self._write(sums, position)
        return taken

    def close(self) -> None:
        self._file.close()

    def _read(self, planes: range, within: Box) -> Iterator[tuple[Box, Scores, int]]:
        """Yield pieces of the tiles under a box: each one's own box, its sums, and their position in the file."""
        depth, _, full_width = self._extent
        spans = []
        for edges, span in zip(self._edges, within.slices()[1:], strict=True):
            spans.append(itertools.pairwise(edges[(span.start <= edges) & (edges <= span.stop)].tolist()))
        for (top, bottom), (left, right) in itertools.product(*spans):
            sides = (bottom - top, right - left)
            plane_values = self._channels * math.prod(sides)
            first_value = (top * full_width + sides[0] * left) * depth * self._channels
            for own, places in _runs(planes, depth, max(_VALUES_AT_ONCE // plane_values, 1)):
                sums = scratch("sums", len(own) * plane_values, np.float32).reshape(len(own), -1, *sides)
                position = 4 * (first_value + places.start * plane_values)
                with writing(self._folder):
                    system.read_into(self._file.fileno(), position, sums.data.cast("B"))
                yield Box((own.start, top, left), (len(own), *sides)), sums, position

    def _write(self, sums: Scores, position: int) -> None:
        rest = sums.data.cast("B")
        with writing(self._folder):
            # A disk that fills up cuts a write short, and fails only the next.
            while rest:
                written = system.write_at(self._file.fileno(), position, rest)
                rest = rest[written:]
                position += written


def _runs(planes: range, depth: int, longest: int) -> Iterator[tuple[range, slice]]:
    """Cut planes into runs whose places follow each other, and yield each with those places."""
    start = planes.start
    while start < planes.stop:
        place = start % depth
        count = min(planes.stop - start, depth - place, longest)
        yield range(start, start + count), slice(place, place + count)
        start += count


def _add_part(scores: Scores, window: Box, weights: Weights, part: Box, sums: Scores) -> None:
    """Add the scores in a part of a window to a view of that part's sums, whose columns lie together."""
    spans = part.slices(within=window)
    strides = [stride // sums.itemsize for stride in sums.strides]
    length = 1 + sum((side - 1) * stride for side, stride in zip(sums.shape, strides, strict=True))
    flat = as_strided(sums, (length,), (sums.itemsize,))
    own_weights = tuple(along[span] for along, span in zip(weights, spans, strict=True))
    _add(scores, triple(span.start for span in spans), own_weights, flat, triple(strides[:3]))


@kernel
def _add(scores: Scores, first: Triple, weights: Weights, sums: Scores, strides: Triple) -> None:
    plane_weights, row_weights, column_weights = weights
    channels, depth, height, width = scores.shape
    flat = scores.reshape(-1)
    for channel in range(channels):
        for z in range(len(plane_weights)):
            source = ((channel * depth + first[0] + z) * height + first[1]) * width + first[2]
            target = channel * strides[0] + z * strides[1]
            for y in range(len(row_weights)):
                # Rows of sums are short and lie far apart, so the processor doesn't foresee the next.
                for x in range(0, len(column_weights) + _LINE_VALUES, _LINE_VALUES):
                    prefetch(sums, target + (y + _ROWS_AHEAD) * strides[2] + x)
                    prefetch(flat, source + (y + _ROWS_AHEAD) * width + x)
                weight = plane_weights[z] * row_weights[y]
                _add_row(flat, source + y * width, weight, column_weights, sums, target + y * strides[2])


@inner
def _add_row(scores: Scores, source: int, weight: float, weights: Scores, sums: Scores, target: int) -> None:
    for x in range(len(weights)):
        sums[np.uint64(target + x)] += scores[np.uint64(source + x)] * (weight * weights[x])
