"""A C-order array at a fixed offset in a file, or in what a compressed file decompresses to."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from io import BufferedIOBase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core import limits
from patchwell.core.units import format_bytes
from patchwell.formats.arrays import compressed
from patchwell.formats.arrays.regions import Region, region_shape
from patchwell.formats.header import PIECE_BYTES, UnreadableError
from patchwell.fs.paths import Location
from patchwell.fs.ranges import RangeFile

# Up to this size, reading a whole row and cropping it beats a system call for each part of one.
_ROW_BYTES = 65_536
_MOST_DEFLATE_GAIN = 1032
# How far past the array a stream is followed to reach its checksum.
_MOST_TRAILING_BYTES = 2**26


@dataclass(frozen=True, slots=True)
class RawArray:
    """An array of plain values in a file. It is read and not mapped, since a mapping counts as resident memory."""

    path: Location
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # As `compressed.open_stream` takes it. Each read of a compressed array starts from the file's beginning.
    compression: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The offset at which the array ends."""
        return self.offset + self.nbytes

    @property
    def source_chunk(self) -> tuple[int, ...]:
        axis = self._row_axis()
        return (1,) * (axis + 1) + self.shape[axis + 1 :]

    def check_length(self, most_footer_bytes: int = 0) -> None:
        """Raise `UnreadableError` if the file is too short for the array, or would decompress to too much.

        A gzip stream is unpacked to find out, unless it says that it ends within `most_footer_bytes` of the array.
        """
        needed = self.end
        held = self.path.stat().st_size
        if self.compression and needed > limits.UNPACKED_BYTES:
            limit = format_bytes(limits.UNPACKED_BYTES)
            raise UnreadableError(f"it would unpack to {format_bytes(needed)}, and the limit is {limit}")
        if held * self._most_gain() < needed:
            raise UnreadableError(f"it is cut short: the header describes {needed:,} bytes, the file holds {held:,}")
        is_stream = compressed.method_of(self.compression) in (compressed.GZIP, compressed.BZIP2)
        if is_stream and not compressed.looks_whole(self.path, self.compression, needed, most_footer_bytes):
            held = self.decompressed_length()
            if held < needed:
                raise UnreadableError(f"it is cut short: the header describes {needed:,} bytes, it unpacks to {held:,}")

    def decompressed_length(self) -> int:
        """Measure the stream by a pass over it. It is followed past the array, to its checksum if that is near."""
        with compressed.open_stream(self.path, self.compression) as stream:
            try:
                return compressed.skip(stream, self.end + _MOST_TRAILING_BYTES)
            except EOFError:
                raise UnreadableError("it is cut short: its compressed data breaks off") from None

    def read(self, region: Region) -> NDArray[Any]:
        with compressed.open_stream(self.path, self.compression) as file:
            return self.read_from(file, region)

    def read_from(self, file: BufferedIOBase, region: Region) -> NDArray[Any]:
        """Read a region from the open file. A compressed one must not have got past the region's first row."""
        out = np.empty(region_shape(region), self.dtype)
        # The region is read as runs of rows along `axis`. Where the trailing axes are wanted whole, a run spans them.
        cropped_axes = [axis for axis, length in enumerate(out.shape) if length != self.shape[axis]]
        axis = min(max(cropped_axes, default=0), self._row_axis())
        row_shape = self.shape[axis + 1 :]
        run_bytes = out.shape[axis] * self._row_bytes(axis)
        if isinstance(file, RangeFile):
            file.expect((start, start + run_bytes) for _, start in self._runs(region, axis))
        for position, start in self._runs(region, axis):
            compressed.advance(file, self.compression, start)
            rows = out[position]
            if rows.shape[1:] == row_shape:
                _fill(file, rows)
            else:
                self._fill_cropped(file, rows, region, axis)
        if self.compression and file.tell() == self.end:
            compressed.skip(file, _MOST_TRAILING_BYTES)
        return out

    def row_start(self, region: Region) -> int:
        """The offset at which reading a region begins."""
        return next(self._runs(region, self._row_axis()))[1]

    def pieces(self) -> Iterator[memoryview]:
        """Yield all the array's bytes in one pass. Each piece is overwritten by the next."""
        buffer = np.empty(min(PIECE_BYTES, self.nbytes), np.uint8)
        with compressed.open_stream(self.path, self.compression) as file:
            compressed.advance(file, self.compression, self.offset)
            for done in range(0, self.nbytes, PIECE_BYTES):
                piece = buffer[: self.nbytes - done]
                _fill(file, piece)
                yield piece.data
            compressed.skip(file, _MOST_TRAILING_BYTES)

    def _most_gain(self) -> float:
        """The most bytes that one byte of the file can stand for."""
        if not self.compression:
            return 1
        return math.inf if compressed.method_of(self.compression) == compressed.BZIP2 else _MOST_DEFLATE_GAIN

    def _row_bytes(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize

    def _row_axis(self) -> int:
        """The axis that counts rows. The axes behind it are always read whole."""
        return next(axis for axis in range(len(self.shape)) if self._row_bytes(axis) <= _ROW_BYTES)

    def _runs(self, region: Region, axis: int) -> Iterator[tuple[tuple[int, ...], int]]:
        """For each run of rows along `axis`, yield its position in the region and its offset in the file."""
        row_bytes = self._row_bytes(axis)
        for position in np.ndindex(region_shape(region[:axis])):
            first_row = 0
            for span, index, length in zip(region, (*position, 0), self.shape, strict=False):
                first_row = first_row * length + span.start + index
            yield position, self.offset + first_row * row_bytes

    def _fill_cropped(self, file: BufferedIOBase, rows: NDArray[Any], region: Region, axis: int) -> None:
        """Read whole rows, a piece at a time, and keep the part of each that lies in the region."""
        rows_per_piece = PIECE_BYTES // self._row_bytes(axis)
        for first in range(0, len(rows), rows_per_piece):
            wanted = rows[first : first + rows_per_piece]
            whole = np.empty((len(wanted), *self.shape[axis + 1 :]), self.dtype)
            _fill(file, whole)
            wanted[:] = whole[:, *region[axis + 1 :]]


class ReadInOrder(ExitStack):
    """A compressed array whose stream stays open, so that reading it from front to back unpacks it only once.

    It is a context manager, for one thread.
    """

    def __init__(self, raw: RawArray) -> None:
        super().__init__()
        self.shape = raw.shape
        self.dtype = raw.dtype
        self.source_chunk = raw.source_chunk
        self._raw = raw
        self._stream: BufferedIOBase | None = None

    def read(self, region: Region) -> NDArray[Any]:
        if self._stream is None or self._stream.tell() > self._raw.row_start(region):
            self.close()
            self._stream = self.enter_context(compressed.open_stream(self._raw.path, self._raw.compression))
        values = self._raw.read_from(self._stream, region)
        if self._stream.tell() >= self._raw.end:
            # A stack may have more files than can be open at once.
            self.close()
            self._stream = None
        return values


def _fill(file: BufferedIOBase, array: NDArray[Any]) -> None:
    target = array.reshape(-1).view(np.uint8)
    # A stream reads into a buffer of its own first, so it is asked for one piece at a time.
    for first in range(0, len(target), PIECE_BYTES):
        piece = target[first : first + PIECE_BYTES]
        if file.readinto(piece.data) != len(piece):
            raise UnreadableError("it is cut short: it ended while being read")
