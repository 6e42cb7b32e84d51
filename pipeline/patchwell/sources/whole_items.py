"""Reading small items whole, and the rows of a stack together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import SourceError
from patchwell.formats.arrays.regions import Region
from patchwell.formats.header import PIECE_BYTES
from patchwell.formats.registry import naming
from patchwell.sources.source import Source, arranged, array_region


def read_whole(sources: Sequence[Source], most_bytes: int) -> Iterator[NDArray[Any] | SourceError]:
    """Yield the (c, z, y, x) values of each item, or the error that kept them from being read."""
    for block in read_blocks(sources, most_bytes):
        if isinstance(block, SourceError):
            yield block
        elif len(block) == 1:
            yield block[0]
        else:
            yield from map(np.ndarray.copy, block)  # A view would keep the block alive beside the next.
        del block


def read_blocks(sources: Sequence[Source], most_bytes: int) -> Iterator[NDArray[Any] | SourceError]:
    """Yield the (item, c, z, y, x) values of the next few items, or the error that kept the next one from being read.

    Rows of a stack that share its chunks are read together, up to `most_bytes` at a time.
    """
    done = 0
    while done < len(sources):
        rows, axis = _consecutive_rows(sources, done, most_bytes)
        yield from _read_or_halve(rows, axis)
        done += len(rows)


def _consecutive_rows(sources: Sequence[Source], start: int, most_bytes: int) -> tuple[Sequence[Source], int]:
    """Return the sources from `start` on that follow each other along one axis of their array, and that axis."""
    first = sources[start]
    if not first.counted_by:
        return [first], 0
    shape = first.array.shape
    positions = {axis: position for axis, position in enumerate(first.axes) if isinstance(position, int)}
    # Items are numbered fastest along the last counting axis that is longer than 1.
    axis = max(positions, key=lambda axis: (shape[axis] > 1, axis))
    first_row = positions[axis]
    row_bytes = first.native.values * first.array.dtype.itemsize
    chunk_rows = first.array.source_chunk[axis]
    piece_rows = chunk_rows * max(PIECE_BYTES // (chunk_rows * row_bytes), 1)
    most_rows = min(piece_rows - first_row % piece_rows, most_bytes // row_bytes)
    rows = [first]
    for source in sources[start + 1 : start + most_rows]:
        next_axes = (*first.axes[:axis], first_row + len(rows), *first.axes[axis + 1 :])
        if source.array is not first.array or source.axes != next_axes:
            break
        rows.append(source)
    return rows, axis


def _read_or_halve(rows: Sequence[Source], axis: int) -> Iterator[NDArray[Any] | SourceError]:
    """Read rows together. If that fails, try each half, so that one bad chunk spoils only its own rows."""
    try:
        if len(rows) == 1:
            yield rows[0].read(rows[0].geometry.whole)[None]
        else:
            yield from _read_together(rows, axis)
    except SourceError as error:
        chunk_rows = rows[0].array.source_chunk[axis]
        chunk_starts = [index for index in range(1, len(rows)) if int(rows[index].axes[axis]) % chunk_rows == 0]
        if chunk_starts:
            middle = chunk_starts[len(chunk_starts) // 2]
            yield from _read_or_halve(rows[:middle], axis)
            yield from _read_or_halve(rows[middle:], axis)
        else:
            for _ in rows:
                yield error


def _read_together(rows: Sequence[Source], axis: int) -> Iterator[NDArray[Any]]:
    first = rows[0]
    whole = first.native.whole
    region = list(array_region(first, whole))
    region[axis] = slice(region[axis].start, region[axis].start + len(rows))
    with naming(first.file.path):
        block = first.array.read(tuple(region))
    if not any(source.resampler for source in rows):
        yield arranged(first, block, whole).reshape(len(rows), -1, *whole.shape)
        return
    axes_of_one_row = tuple(letter if isinstance(letter, str) else 0 for letter in first.axes)
    leading = (slice(None),) * axis
    for number, source in enumerate(rows):
        row = block[*leading, number : number + 1]
        if source.resampler:
            yield replace(source, array=_LoadedRow(row), axes=axes_of_one_row).read(source.geometry.whole)[None]
        else:
            yield arranged(source, row, whole)[None].copy()  # A view would keep the block alive beside the next.


@dataclass(frozen=True)
class _LoadedRow:
    """Stands in for a file's array, with one row of it that has been read already."""

    values: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def source_chunk(self) -> tuple[int, ...]:
        return (1,) * self.values.ndim

    def read(self, region: Region) -> NDArray[Any]:
        return self.values[region]
