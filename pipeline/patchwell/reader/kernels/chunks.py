"""Finding the chunks that some boxes touch, and decompressing chunks without the GIL."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from patchwell.core.arrays import Integers
from patchwell.core.compiled import inner, kernel, short_kernel
from patchwell.core.space.geometry import Triple
from patchwell.reader.kernels.filling import ABSENT, read_exactly

# The columns of the table that `decompress` takes. Where the file is -1, the source is an address and not an offset.
FILE, SOURCE, LENGTH, TARGET, TARGET_LENGTH = range(5)
COLUMNS = 5

# In place of zstd's result. It is no size, and too far from 0 to be one of zstd's error codes.
_UNREADABLE = -(2**32)


@short_kernel
def find_touched(
    index: Integers,
    grid: Triple,
    chunk: Triple,
    start: Triple,
    shape: Triple,
    origins: Integers,
    size: Triple,
    is_sparse: bool,
    data_bytes: int,
    found: Integers,
) -> int:
    """List the stored chunks of a region that any of some boxes touch, once each and in the index's order.

    Args:
        index: The region's (offset, length) entries, laid out by channel and then as `grid`.
        grid: How many chunks there are along z, y and x.
        chunk: A chunk's shape.
        start: Where the region lies in its item.
        shape: Its shape.
        origins: Where each box starts in the item.
        size: The shape of each box.
        is_sparse: Whether chunks may be absent, as a mask's are.
        data_bytes: How many of the shard's bytes are chunks.
        found: It has three columns and a row for each entry, and gets each chunk's (entry, first byte, stop).

    Returns:
        How many there are, or -1 if an entry leads outside the data.
    """
    cells = grid[0] * grid[1] * grid[2]
    # The list never overtakes the marks that are still to be read, so they can share the array.
    for entry in range(len(index)):
        found[entry, 0] = 0
    for box in range(len(origins)):
        z0, z1 = _cells_along(origins[box, 0] - start[0], size[0], shape[0], chunk[0], grid[0])
        y0, y1 = _cells_along(origins[box, 1] - start[1], size[1], shape[1], chunk[1], grid[1])
        x0, x1 = _cells_along(origins[box, 2] - start[2], size[2], shape[2], chunk[2], grid[2])
        for channel in range(len(index) // cells):
            for z in range(z0, z1):
                for y in range(y0, y1):
                    for x in range(x0, x1):
                        found[channel * cells + (z * grid[1] + y) * grid[2] + x, 0] = 1

    count = 0
    for entry in range(len(index)):
        offset = index[entry, 0]
        length = index[entry, 1]
        if not found[entry, 0] or (is_sparse and offset == ABSENT and length == ABSENT):
            continue
        if offset < 0 or length <= 0 or length > data_bytes - offset:
            return -1
        found[count, 0] = entry
        found[count, 1] = offset
        found[count, 2] = offset + length
        count += 1
    return count


@inner
def _cells_along(origin: int, size: int, extent: int, side: int, cells: int) -> tuple[int, int]:
    """Return the first chunk that a box touches along one axis, and the one after the last."""
    first = max(origin, 0)
    stop = min(origin + size, extent)
    if stop <= first:
        return 0, 0
    return first // side, min((stop - 1) // side + 1, cells)


@short_kernel
def list_unmarked(spans: Integers, block_bytes: int, marks: NDArray[np.bool_], found: Integers) -> int:
    """Put in `found` the blocks that (start, stop) spans touch and that have no mark, and return their number.

    A block that neighbouring spans share is listed once. The list ends early if `found` is full.
    """
    count = 0
    for row in range(len(spans)):
        for block in range(spans[row, 0] // block_bytes, (spans[row, 1] - 1) // block_bytes + 1):
            if not marks[block] and count < len(found) and (count == 0 or found[count - 1] != block):
                found[count] = block
                count += 1
    return count


def decompress(table: Integers) -> tuple[int, str] | None:
    """Decompress a zstd chunk for each row of a table, which has the columns that this module names.

    Returns:
        The first row that is damaged and what is wrong with it, or None if each filled its target exactly.
    """
    ffi, zstd, function = _libzstd()
    context = zstd.ZSTD_createDCtx()
    if context == ffi.NULL:
        raise MemoryError
    try:
        stored = np.empty(table[:, LENGTH].max(), np.uint8)
        row, result = _decompress(table, function, int(ffi.cast("uintptr_t", context)), stored.ctypes.data)
    finally:
        zstd.ZSTD_freeDCtx(context)
    if row < 0:
        return None
    if result == _UNREADABLE:
        return row, "a chunk can't be read"
    if result >= 0:
        return row, "a chunk is shorter than it should be"
    reason = ffi.string(zstd.ZSTD_getErrorName(result % 2**64)).decode()
    return row, f"zstd says: {reason}"


@cache
def _libzstd() -> tuple[Any, Any, int]:
    """Return cffi, libzstd and the address of its `ZSTD_decompressDCtx`.

    python-zstandard's wheels hold this binding on every platform, whereas a symbol can't be looked up in a Windows
    extension that doesn't export it.
    """
    from zstandard.backend_cffi import ffi, lib  # type: ignore[attr-defined]

    return ffi, lib, int(ffi.cast("uintptr_t", ffi.addressof(lib, "ZSTD_decompressDCtx")))


def _zstd_call(_: Any, function: Any, arguments: Any) -> Any:
    """Call `ZSTD_decompressDCtx(context, target, capacity, source, length)` by its address, which no cache may keep."""

    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        values = cgutils.unpack_tuple(builder, given[1])
        for pointer in (0, 1, 3):
            values[pointer] = builder.inttoptr(values[pointer], cgutils.voidptr_t)
        function_type = ir.FunctionType(cgutils.intp_t, [value.type for value in values])
        return builder.call(builder.inttoptr(given[0], function_type.as_pointer()), values)

    return types.intp(types.intp, types.UniTuple(types.intp, 5)), build


_call_zstd: Callable[..., int] = intrinsic(_zstd_call)


@kernel
def _decompress(table: Integers, function: int, context: int, scratch: int) -> tuple[int, int]:
    """Return the first row that fails and zstd's result for it, or -1. `scratch` has room for any stored chunk."""
    for row in range(len(table)):
        source = table[row, SOURCE]
        length = table[row, LENGTH]
        if table[row, FILE] >= 0:
            if not read_exactly(table[row, FILE], scratch, length, source):
                return row, _UNREADABLE
            source = scratch
        result = _call_zstd(function, (context, table[row, TARGET], table[row, TARGET_LENGTH], source, length))
        if result != table[row, TARGET_LENGTH]:
            return row, result
    return -1, 0
