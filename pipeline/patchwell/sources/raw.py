"""An uncompressed C-order array at a fixed place in a file."""

import math
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.sources.header import PIECE_BYTES, Region, UnreadableError, region_shape

# Up to this size, reading a whole row and cropping it beats a system call for each part of one.
_ROW_BYTES = 65_536


@dataclass(frozen=True)
class RawArray:
    """Read, not mapped: a mapped source would count as resident memory."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def end(self) -> int:
        """Where the array ends in its file."""
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def check_length(self) -> None:
        needed, held = self.end, self.path.stat().st_size
        if held < needed:
            raise UnreadableError(f"it is cut short: the header describes {needed:,} bytes, the file holds {held:,}")

    @property
    def grain(self) -> tuple[int, ...]:
        return (1,) * (self._row_axis + 1) + self.shape[self._row_axis + 1 :]

    @property
    def _row_axis(self) -> int:
        """The axis that counts rows. Everything behind it is read whole."""
        return next(
            axis
            for axis in range(len(self.shape))
            if math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize <= _ROW_BYTES
        )

    def read(self, region: Region) -> NDArray[Any]:
        axis = self._row_axis
        row_shape = self.shape[axis + 1 :]
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        out = np.empty(region_shape(region), self.dtype)
        with self.path.open("rb") as file:
            for outer in np.ndindex(out.shape[:axis]):
                corner = [run.start + at for run, at in zip(region, (*outer, 0), strict=False)]
                file.seek(self.offset + int(np.ravel_multi_index(corner, self.shape[: axis + 1])) * row_bytes)
                rows = out[outer]
                if rows.shape[1:] == row_shape:
                    _fill(file, rows)
                    continue
                for first in range(0, len(rows), PIECE_BYTES // row_bytes):
                    wanted = rows[first : first + PIECE_BYTES // row_bytes]
                    whole = np.empty((len(wanted), *row_shape), self.dtype)
                    _fill(file, whole)
                    wanted[:] = whole[(slice(None), *region[axis + 1 :])]
        return out


def _fill(file: BufferedReader, array: NDArray[Any]) -> None:
    if file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
        raise UnreadableError("it ended early while being read")
