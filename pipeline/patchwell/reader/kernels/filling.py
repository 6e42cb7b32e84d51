"""The compiled loops that convert stored values into a slab, which is some float32 rows of one plane."""

from functools import cache
from typing import Any

import numpy as np
from numba import int64, typeof
from numpy.typing import NDArray

from patchwell.core.arrays import Integers
from patchwell.core.compiled import inner, variant
from patchwell.core.space.geometry import Triple
from patchwell.reader.kernels.slabs import SLAB, Slab
from patchwell.reader.kernels.variants import address_of, array_at, caller
from patchwell.reader.kernels.vectors import convert_8, convert_16, prefetch

# The first position along an axis, and the one after the last.
Interval = tuple[int, int]
# The centre, gain, bias, least and greatest value of one window and channel.
Conversion = tuple[Any, ...]
# The address of the variant that converts, that of its float16 table or 0, and the size of a stored value.
Filler = tuple[int, int, int]

# The index's mark for a chunk that was left out, read as a signed number.
ABSENT = -1

# The types of `_fill`'s arguments after its pointers.
_INTERVAL = typeof((0, 0))
_ARGUMENTS = (int64, int64[::1], typeof((0, 0, 0)), int64, _INTERVAL, _INTERVAL, typeof((0.0,) * 5), SLAB)
_call = caller(3, _ARGUMENTS)


@cache
def filler_for(stored: np.dtype[Any], precision: np.dtype[Any]) -> Filler:
    """What `fill_slab` needs to convert values of a stored type, with arithmetic of some precision."""
    if stored != np.float16:
        return address_of(_fill, [stored, None, precision], _ARGUMENTS), 0, stored.itemsize
    # numba has no float16, so such values are read as uint16 and looked up.
    table = _float16_table()
    address = address_of(_fill, [np.dtype(np.uint16), table.dtype, precision], _ARGUMENTS)
    return address, table.ctypes.data, stored.itemsize


@cache
def _float16_table() -> NDArray[np.float32]:
    """Return the value of every float16, by its bits."""
    with np.errstate(invalid="ignore"):  # Some processors flag the signalling NaNs.
        return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


@inner
def fill_slab(
    filler: Filler,
    stored: NDArray[np.uint8],
    chunk_starts: Integers,
    chunk: Triple,
    plane: int,
    ys: Interval,
    xs: Interval,
    conversion: Conversion,
    slab: Slab,
) -> None:
    """Convert some rows of one plane of the chunks that start at these values of `stored`."""
    address, table, itemsize = filler
    pointers = (np.int64(stored.ctypes.data), table, 0)
    _call(address, (*pointers, len(stored) // itemsize, chunk_starts, chunk, plane, ys, xs, conversion, slab))


@variant
def _fill(
    stored: Any,
    float16_table: Any,
    precise_like: Any,
    count: int,
    chunk_starts: Integers,
    chunk: Triple,
    plane: int,
    ys: Interval,
    xs: Interval,
    numbers: Conversion,
    slab: Slab,
) -> None:
    """While it converts a plane, the next is fetched into the cache."""
    values = array_at(stored, count)
    to_precise = array_at(precise_like, 0).dtype.type
    centre = to_precise(numbers[0])
    gain = to_precise(numbers[1])
    bias = to_precise(numbers[2])
    least = to_precise(numbers[3])
    greatest = to_precise(numbers[4])
    conversion = (centre, gain, bias, least, greatest)
    width = xs[1] - xs[0]
    plane_values = chunk[1] * chunk[2]
    number = 0
    for chunk_top in range(ys[0] - ys[0] % chunk[1], ys[1], chunk[1]):
        top = max(ys[0], chunk_top)
        for chunk_left in range(xs[0] - xs[0] % chunk[2], xs[1], chunk[2]):
            left = max(xs[0], chunk_left)
            length = min(xs[1], chunk_left + chunk[2]) - left
            rows = min(ys[1], chunk_top + chunk[1]) - top
            source = chunk_starts[number] + plane * plane_values + (top - chunk_top) * chunk[2] + left - chunk_left
            target = (top - ys[0]) * width + left - xs[0]
            if chunk_starts[number] == ABSENT:
                for row in range(rows):
                    for x in range(length):
                        slab[np.uint64(target + row * width + x)] = 0
            elif float16_table is None and length >= 8:
                for _ in range(rows):
                    prefetch(values, source + plane_values)
                    prefetch(values, source + plane_values + length - 1)
                    convert_row(values, source, length, conversion, slab, target)
                    source += chunk[2]
                    target += width
            else:
                for _ in range(rows):
                    prefetch(values, source + plane_values)
                    for x in range(length):
                        raw = values[np.uint64(source + x)]
                        precise = to_precise(raw if float16_table is None else float16_table[raw])
                        value = (precise - centre) * gain + bias
                        # Unlike `min` and `max`, these comparisons are sure to let NaN through.
                        value = least if value < least else value
                        slab[np.uint64(target + x)] = greatest if value > greatest else value
                    source += chunk[2]
                    target += width
            number += 1


@inner
def convert_row(
    values: NDArray[Any], source: int, length: int, conversion: Conversion, slab: Slab, target: int
) -> None:
    """Convert at least 8 values. The last vector moves back to end with the row, so there is no scalar tail."""
    if length < 16:
        convert_8(values, source, conversion, slab, target)
        convert_8(values, source + length - 8, conversion, slab, target + length - 8)
        return
    x = 0
    while x < length - 16:
        convert_16(values, source + x, conversion, slab, target + x)
        x += 16
    convert_16(values, source + length - 16, conversion, slab, target + length - 16)
