"""An array whose values are written out as text."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.units import format_bytes
from patchwell.formats.arrays.regions import Region
from patchwell.formats.header import UnreadableError
from patchwell.fs.paths import Location

# No value can be found without parsing all before it, so the text is read whole.
_MOST_BYTES = 16_000_000


@dataclass(frozen=True, slots=True)
class TextArray:
    """A C-order array from an offset on: decimal numbers between blanks or commas, or two hex digits a byte."""

    path: Location
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_hex: bool

    @property
    def source_chunk(self) -> tuple[int, ...]:
        return self.shape

    def check_length(self) -> None:
        """Raise `UnreadableError` if the text is too short for the array, or too long to read whole."""
        held = self.path.stat().st_size - self.offset
        if held > _MOST_BYTES:
            raise UnreadableError(f"its voxels are text, which is read up to {format_bytes(_MOST_BYTES)}; save it raw")
        if held < 2 * math.prod(self.shape) - 1:
            raise UnreadableError(f"it is cut short: the header describes {math.prod(self.shape):,} values")

    def read(self, region: Region) -> NDArray[Any]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            text = file.read().decode("ascii")
        if self.is_hex:
            values = np.frombuffer(bytes.fromhex("".join(text.split())), self.dtype)
        else:
            values = np.array(text.replace(",", " ").split(), self.dtype)
        if values.size != math.prod(self.shape):
            raise UnreadableError(
                f"it holds {values.size:,} values, and its header describes {math.prod(self.shape):,}"
            )
        return values.reshape(self.shape)[region].copy()
