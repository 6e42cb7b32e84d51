"""The compiled loop that reads a box from an uncompressed file that isn't mapped."""

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Integers
from patchwell.core.compiled import inner, kernel
from patchwell.fs.system.kernel_calls import pread

# Reading so many bytes in vain is quicker than another system call.
_MOST_GAP_BYTES = 3072
# What is read at once stays in the processor's cache.
_SCRATCH_BYTES = 2**18


@kernel
def read_rows(file: int, starts: Integers, row_stride: int, out: NDArray[np.uint8]) -> bool:
    """Fill `out`, which is (planes, rows, bytes), from a file. Returns False if the file ends first, or fails.

    Args:
        file: The file's descriptor.
        starts: The offset of each plane's first row.
        row_stride: How many bytes each row starts after the one before.
        out: Where the rows go.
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
            if length == count * row_bytes:
                if not _read(file, np.int64(out[plane, first].ctypes.data), length, start):
                    return False
                continue
            if not _read(file, np.int64(scratch.ctypes.data), length, start):
                return False
            for row in range(count):
                target = out[plane, first + row]
                for byte in range(row_bytes):
                    target[np.uint64(byte)] = scratch[np.uint64(row * row_stride + byte)]
    return True


@inner
def _read(file: int, address: np.int64, length: int, start: int) -> bool:
    done = 0
    while done < length:
        received = pread(file, address + done, length - done, start + done)
        if received <= 0:
            return False
        done += received
    return True
