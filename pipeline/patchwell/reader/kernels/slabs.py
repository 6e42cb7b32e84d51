"""The compiled loops that put a slab, which is some float32 rows of one plane, into its place in a batch."""

from functools import cache
from typing import Any

import numpy as np
from numba import int64, typeof
from numpy.typing import NDArray

from patchwell.core.compiled import inner, kernel, variant
from patchwell.reader.kernels.variants import address_in, address_of, caller
from patchwell.reader.kernels.vectors import (
    LINE_BYTES,
    TILE,
    copy_row,
    finish_streaming,
    repeat_line,
    reverse_row,
    scatter_row,
    transpose_tile,
)

Slab = NDArray[np.float32]
# The addresses of the variant that is given each slab and of the one that writes the array's type. Then the array's
# address, and its kind.
Destination = tuple[int, int, int, int]
# The kinds: float32 that can stand in for a slab, an image that is written past the cache, and all others.
PLAIN_FLOATS, _STREAMED, _OTHER_VALUES = range(3)

# A batch of this size won't be in the cache when it is used, so writing it there would only cost a read of each line.
STREAMED_BYTES = 2**23

FLOAT_BYTES = 4

# The types of the arguments that `_write` and `_turn` have after their pointers.
_ARGUMENTS = (typeof((0, 0, 0, 0)), int64, int64, int64, int64, int64)
# It takes the addresses of the array, the slab and a spare one, and then the arguments of `place_slab`.
place_rows = caller(3, _ARGUMENTS)


def destination_of(out: NDArray[Any], is_scratch: bool = False, is_turned: bool = True) -> Destination:
    """How kernels write to a contiguous array, which the caller must keep alive.

    Args:
        out: The array.
        is_scratch: Whether it should stay in the cache.
        is_turned: Whether rows may be flipped or transposed. Saying no saves compiling what makes that quick.
    """
    writer, is_image = _writer_for(out.dtype)
    kind = PLAIN_FLOATS if out.dtype == np.float32 else _OTHER_VALUES
    if is_image and not is_scratch and _is_of_large_batch(out):
        kind = _STREAMED
    return _turner() if is_turned else writer, writer, out.ctypes.data, kind


def _is_of_large_batch(array: NDArray[Any]) -> bool:
    whole = array.base if isinstance(array.base, np.ndarray) else array
    return whole.nbytes >= STREAMED_BYTES


@cache
def _writer_for(dtype: np.dtype[Any]) -> tuple[int, bool]:
    """The address of the variant that writes a type, and whether images have that type."""
    # Class ids are never negative, so signed and unsigned types can share a variant.
    like = np.dtype(f"u{dtype.itemsize}") if dtype.kind == "i" else dtype
    is_image = like.kind != "u" and like.itemsize <= FLOAT_BYTES
    return address_of(_write, [like, np.float32, np.float32], _ARGUMENTS), is_image


@cache
def _turner() -> int:
    return address_of(_turn, [np.uint8, np.float32, np.float32], _ARGUMENTS)


@inner
def place_slab(
    slab: Slab, spare: Slab, rows: int, width: int, out: Destination, target: int, row_stride: int, column_stride: int
) -> None:
    """Write a slab's value at (row, x) to `out[target + row * row_stride + x * column_stride]`."""
    place_rows(
        out[0], (out[2], address_in(slab), address_in(spare), out, rows, width, target, row_stride, column_stride)
    )


@variant
def _write(
    values: Any,
    slab: Any,
    spare: Any,
    out: Destination,
    rows: int,
    width: int,
    target: int,
    row_stride: int,
    column_stride: int,
) -> None:
    """Place a slab by any strides. It is quick if the values of a row stay neighbours."""
    is_one_run = column_stride == 1 and row_stride == width
    length = rows * width if is_one_run else width
    for run in range(1 if is_one_run else rows):
        if column_stride == 1:
            copy_row(slab, run * width, values, target + run * row_stride, length, out[3] == _STREAMED)
        else:
            scatter_row(slab, run * width, values, target + run * row_stride, length, column_stride)


@variant
def _turn(
    values: Any,
    slab: Any,
    spare: Any,
    out: Destination,
    rows: int,
    width: int,
    target: int,
    row_stride: int,
    column_stride: int,
) -> None:
    """Place a slab. If it can, it first flips or transposes it into `spare`, so that runs of neighbours are written."""
    flip_y = row_stride < 0
    flip_x = column_stride < 0
    lowest = target + flip_y * row_stride * (rows - 1) + flip_x * column_stride * (width - 1)
    ready = address_in(spare)
    if abs(column_stride) == 1 and (flip_y or flip_x):
        _flip(slab, spare, rows, width, flip_y, flip_x)
        layout = (rows, width, lowest, abs(row_stride), 1)
    elif abs(row_stride) == 1 and rows >= TILE and width >= TILE:
        _transpose(slab, spare, rows, width, flip_y, flip_x)
        layout = (width, rows, lowest, abs(column_stride), 1)
    else:
        ready = address_in(slab)
        layout = (rows, width, target, row_stride, column_stride)
    place_rows(out[1], (out[2], ready, 0, out, *layout))


@inner
def _flip(slab: Any, out: Any, rows: int, width: int, flip_y: bool, flip_x: bool) -> None:
    for row in range(rows):
        target = (rows - 1 - row if flip_y else row) * width
        if flip_x:
            reverse_row(slab, row * width, out, target, width)
        else:
            copy_row(slab, row * width, out, target, width, False)


@inner
def _transpose(slab: Any, out: Any, rows: int, width: int, flip_y: bool, flip_x: bool) -> None:
    """Flip and transpose tile by tile. The last tile along each side moves back to end at the edge."""
    source_stride = -width if flip_y else width
    target_stride = -rows if flip_x else rows
    for tile_left in range(0, width, TILE):
        x = min(tile_left, width - TILE)
        for tile_top in range(0, rows, TILE):
            y = min(tile_top, rows - TILE)
            source = (rows - 1 - y if flip_y else y) * width + x
            target = (width - 1 - x if flip_x else x) * rows + y
            transpose_tile(slab, source, out, target, source_stride, target_stride)


def round_into(values: NDArray[np.float32], out: NDArray[Any]) -> None:
    """Copy a contiguous array into another of half precision, as `astype` would, but several times as fast."""
    assert values.flags.c_contiguous
    assert out.flags.c_contiguous
    assert values.dtype == np.float32
    assert values.size == out.size
    _place_run(values.ctypes.data, values.size, destination_of(out, is_turned=False))


@kernel
def _place_run(address: int, length: int, out: Destination) -> None:
    place_rows(out[0], (out[2], address, 0, out, 1, length, 0, length, 1))
    finish_streaming()


def clear(array: NDArray[Any]) -> None:
    """Fill a contiguous array with zeros, as `fill` does."""
    fill(array, 0)


def fill(array: NDArray[Any], value: float) -> None:
    """Fill a contiguous, aligned array with one value. A large one is written past the processor's cache."""
    if array.nbytes < LINE_BYTES or not _is_of_large_batch(array):
        array.fill(value)
        return
    flat = array.reshape(-1)
    line = np.full(LINE_BYTES // array.itemsize, value, array.dtype)
    # The whole cache lines lie between `head` and `tail`.
    head = -flat.ctypes.data % LINE_BYTES // array.itemsize
    tail = len(flat) - (len(flat) - head) % len(line)
    flat[:head] = value
    flat[tail:] = value
    _repeat_line(line.ctypes.data, flat[head:].ctypes.data, (tail - head) * array.itemsize)


@kernel
def _repeat_line(line: int, address: int, length: int) -> None:
    repeat_line(line, address, length)
    finish_streaming()


@kernel
def place_picture(
    picture: NDArray[Any],
    coefficients: NDArray[Any],
    bounds: NDArray[Any],
    out: Destination,
    target: int,
    strides: tuple[int, int, int],
) -> None:
    """Convert and write (y, x, c) pixels as `gather` would, from `out[target]` on, by `strides` along c, y and x."""
    height, width, channels = picture.shape
    channel_stride, row_stride, column_stride = strides
    slab = np.empty(TILE * width, np.float32)
    spare = np.empty(TILE * width, np.float32)
    for top in range(0, height, TILE):
        rows = min(TILE, height - top)
        for out_channel in range(len(coefficients) * channels):
            window, channel = divmod(out_channel, channels)
            centre = coefficients[window, channel, 0]
            gain = coefficients[window, channel, 1]
            bias = coefficients[window, channel, 2]
            for row in range(rows):
                for x in range(width):
                    stored = coefficients.dtype.type(picture[top + row, np.uint64(x), channel])
                    value = (stored - centre) * gain + bias
                    slab[np.uint64(row * width + x)] = min(max(value, bounds[0]), bounds[1])
            slab_target = target + out_channel * channel_stride + top * row_stride
            place_slab(slab, spare, rows, width, out, slab_target, row_stride, column_stride)
    finish_streaming()
