"""The compiled loops that convert stored values into a slab, which is some float32 rows of one plane.

A *band* is some rows of a box, through one layer of chunks. What it has in one chunk is a *piece*.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import from_dtype, int64, typeof
from numpy.typing import NDArray

from patchwell.core.compiled import inner, variant
from patchwell.fs.system.kernel_calls import pread
from patchwell.reader.kernels.variants import address_of, caller
from patchwell.reader.kernels.vectors import convert_row, prefetch_soon

PIECE = np.dtype(
    [
        # The byte at which its chunk starts, or `ABSENT`.
        ("chunk_start", "i8"),
        # Where its first value lies in each plane of the chunk.
        ("first_value", "i8"),
        # Its first row and the one after its last, in the shard's region.
        ("top", "i8"),
        ("bottom", "i8"),
        # Its first column in the slab, and how many it has.
        ("left", "i8"),
        ("length", "i8"),
    ]
)
# The index's mark for a chunk that was left out, read as a signed number.
ABSENT = -1

_WIDEST_CHUNK = 64
# So many float32 values are a cache line.
_PREFETCH_STEP = 16

# The centre, gain, bias, least and greatest value of one window and channel.
Conversion = tuple[float, float, float, float, float]
# The addresses of the variants that convert and that read chunks, and the size of a stored value.
Filler = tuple[int, int, int]

# The types of the variants' arguments after their pointers.
_CONVERTING = (int64, int64, int64, int64, int64, typeof((0.0,) * 5))
_READING = (int64, from_dtype(PIECE)[::1], int64, int64, int64)
convert_rows = caller(3, _CONVERTING)
read_chunks = caller(0, _READING, int64)


@cache
def filler_for(stored: np.dtype[Any], precision: np.dtype[Any], is_mapped: bool = False) -> Filler:
    """What it takes to convert values of a stored type, with arithmetic of some precision.

    `is_mapped` promises that every request has an address, which saves compiling the reading of files.
    """
    reader = 0 if is_mapped else address_of(_read_chunks, [], _READING)
    return converter_for(stored, precision), reader, stored.itemsize


@cache
def converter_for(stored: np.dtype[Any], precision: np.dtype[Any]) -> int:
    """The address that `convert_rows` takes."""
    return address_of(_convert_rows, [stored, np.float32, precision], _CONVERTING)


@variant
def _convert_rows(
    stored: Any,
    slab: Any,
    precise_like: Any,
    rows: int,
    length: int,
    stored_stride: int,
    slab_stride: int,
    ahead: int,
    conversion: Conversion,
) -> None:
    """While it converts a row, the one that lies so many values `ahead` is fetched into the cache."""
    for row in range(rows):
        source = row * stored_stride
        prefetch_soon(stored, source + ahead)
        if stored_stride > _WIDEST_CHUNK:
            # These are a source's rows. They lie too far apart for the processor to fetch their middles by itself.
            for x in range(_PREFETCH_STEP, length, _PREFETCH_STEP):
                prefetch_soon(stored, source + ahead + x)
        prefetch_soon(stored, source + ahead + length - 1)
        convert_row(stored, source, slab, row * slab_stride, length, conversion, precise_like)


@variant
def _read_chunks(file: int, pieces: NDArray[Any], count: int, chunk_bytes: int, scratch: int) -> int:
    """Read the pieces' chunks to an address, neighbours together, and point the pieces there. A failure gives -1."""
    first = 0
    while first < count:
        start = pieces[first].chunk_start
        stop = first + 1
        if start != ABSENT:
            while stop < count and pieces[stop].chunk_start == start + (stop - first) * chunk_bytes:
                stop += 1
            wanted = (stop - first) * chunk_bytes
            if not read_exactly(file, scratch + first * chunk_bytes, wanted, start):
                return -1
            for number in range(first, stop):
                pieces[number].chunk_start = number * chunk_bytes
        first = stop
    return 0


@inner
def read_exactly(file: int, address: int, length: int, start: int) -> bool:
    """Read bytes of a file to an address. Returns False if the file ends first, or fails."""
    done = 0
    while done < length:
        received = pread(file, address + done, length - done, start + done)
        if received <= 0:
            return False
        done += received
    return True
