"""The compiled loops that take the rows of a box from an uncompressed file, if that can't stay mapped."""

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Integers
from patchwell.core.compiled import kernel
from patchwell.fs.system.kernel_calls import drop_pages
from patchwell.reader.kernels.filling import read_exactly
from patchwell.reader.kernels.variants import address_in
from patchwell.reader.kernels.vectors import LINE_BYTES, copy_bytes, integers_at, prefetch_soon

# Reading so many bytes in vain is quicker than another system call.
_MOST_GAP_BYTES = 3072
# What is read at once stays in the processor's cache.
_SCRATCH_BYTES = 2**18

# Pages are dropped in steps of this size. It is a multiple of a huge page, which one touch may bring in whole.
_WINDOW_BYTES = 2**24
# The start of a row is asked for so many rows in advance. The processor itself then fetches the rest.
_ROWS_AHEAD = 8
_PREFETCHED_BYTES = 8 * LINE_BYTES


@kernel
def copy_rows(mapping: int, starts: Integers, row_stride: int, out: NDArray[np.uint8]) -> None:
    """Fill `out` as `read_rows` does, from the address of the mapped file, and drop the pages that it has passed.

    The offsets in `starts` must rise, and every row must lie within the mapping.
    """
    _, rows, row_bytes = out.shape
    target = address_in(out)
    kept_from = mapping
    for plane in range(len(starts)):
        for row in range(rows):
            source = mapping + starts[plane] + row * row_stride
            window = source - source % _WINDOW_BYTES
            if window > kept_from:
                drop_pages(kept_from, window - kept_from)
                kept_from = window
            if row + _ROWS_AHEAD < rows:
                for byte in range(0, min(row_bytes, _PREFETCHED_BYTES) + LINE_BYTES, LINE_BYTES):
                    prefetch_soon(integers_at(source + _ROWS_AHEAD * row_stride + byte), 0)
            copy_bytes(source, target, row_bytes)
            target += row_bytes


@kernel
def read_rows(file: int, starts: Integers, row_stride: int, out: NDArray[np.uint8]) -> bool:
    """Fill `out`, which is (planes, rows, bytes), from a file. Returns False if the file ends first, or fails.

    Args:
        file: The file's descriptor.
        starts: The offset of each plane's first row.
        row_stride: How many bytes each row starts after the one before.
        out: Where the rows go. It is contiguous.
    """
    _, rows, row_bytes = out.shape
    rows_at_once = 1
    if row_stride - row_bytes <= _MOST_GAP_BYTES:
        rows_at_once = max(_SCRATCH_BYTES // row_stride, 1)
    scratch = np.empty(_SCRATCH_BYTES, np.uint8)
    for plane in range(len(starts)):
        for first in range(0, rows, rows_at_once):
            count = min(rows_at_once, rows - first)
            start = starts[plane] + first * row_stride
            length = (count - 1) * row_stride + row_bytes
            target = address_in(out) + (plane * rows + first) * row_bytes
            has_gaps = length > count * row_bytes
            if not read_exactly(file, address_in(scratch) if has_gaps else target, length, start):
                return False
            if has_gaps:
                for row in range(count):
                    copy_bytes(address_in(scratch) + row * row_stride, target + row * row_bytes, row_bytes)
    return True
