"""The hot loop: from shards' chunks to a batch in one pass."""

import os
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numba.np.numpy_support import carray
from numpy.typing import NDArray

from patchwell.compiled import kernel
from patchwell.geometry import Triple
from patchwell.store.ragged import Integers

# What one box takes from one shard. `address` is of the shard's first byte, or 0 if it is to be read from `file`.
PIECE = np.dtype(
    [(name, "i8") for name in ("address", "file", "length", "data_bytes", "index", "entries")]
    + [(name, "i8") for name in ("box", "channels", "sparse", "first_entry")]
    # The stretch's `span` and `shape`, and where the box starts in it.
    + [(name, "i8", (3,)) for name in ("chunk", "span", "extent", "origin")]
)

_SEEK_END = os.SEEK_END
_long, _int = numba.types.int64, numba.types.intc
_pread: Any = numba.types.ExternalFunction("pread", _long(_int, _long, _long, _long))
_lseek: Any = numba.types.ExternalFunction("lseek", _long(_int, _long, _int))


def _as_pointer(_: Any, address: Any) -> Any:
    def cast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(address), cast


_pointer: Any = intrinsic(_as_pointer)


@kernel
def gather_pieces(
    pieces: NDArray[Any],
    scratch: NDArray[Any],
    halves: NDArray[np.float32] | None,
    terms: NDArray[np.floating[Any]],
    bounds: NDArray[np.floating[Any]],
    size: Triple,
    frames: Integers,
    out: NDArray[Any],
) -> int:
    """Gather each piece with its own `terms`. Returns the first that failed, or -1.

    One call serves a whole batch, since every return to Python would wait for the trainer's thread to yield.
    `scratch` has the stored type, and room for a chunk at least.
    """
    for at in range(len(pieces)):
        piece = pieces[at]
        chunk, span = piece.chunk, piece.span
        shape = (piece.channels, -(-span[0] // chunk[0]), -(-span[1] // chunk[1]), -(-span[2] // chunk[2]), 2)
        if not 0 <= piece.first_entry <= piece.entries - shape[0] * shape[1] * shape[2] * shape[3]:
            return at
        # Touching a page of a file that has since shrunk would kill the process.
        if piece.file >= 0 and _lseek(piece.file, 0, _SEEK_END) != piece.length:
            return at
        index = carray(_pointer(piece.index + 16 * piece.first_entry), shape, np.int64)
        low, high = np.maximum(piece.origin, 0), np.minimum(piece.origin + np.array(size), piece.extent)
        cells, count = cells_of(index, piece.sparse != 0, chunk, low, high, scratch.itemsize, piece.data_bytes)
        if count < 0:
            return at
        values = carray(_pointer(piece.address), piece.data_bytes // scratch.itemsize, scratch.dtype)
        chunk_values, first = chunk[0] * chunk[1] * chunk[2], 0
        while first < count:
            stop = count
            if not piece.address:
                values, stop = scratch, _read_run(piece.file, cells[:count], first, chunk_values, scratch)
                if stop < 0:
                    return at
            frame = frames[piece.box]
            copy_cells(values, cells[first:stop], chunk, low, high, piece.origin, halves, terms[at], bounds, frame, out)
            first = stop
    return -1


@kernel
def cells_of(
    index: Integers, sparse: bool, chunk: Integers, low: Integers, high: Integers, itemsize: int, data_bytes: int
) -> tuple[Integers, int]:
    """Rows of (channel, z, y, x, first value) for the chunks that hold the voxels from `low` to `high`, and how many.

    The count is -1 if an entry isn't a whole chunk within the data. If the shard is `sparse`, an absent chunk is
    passed over instead. As signed numbers, absurdly large entries are negative and fail the same test.
    """
    firsts, stops = low // chunk, (high - 1) // chunk + 1
    if (low >= high).any() or (stops > np.array(index.shape[1:4])).any():
        return np.empty((0, 5), np.int64), 0 if (low >= high).any() else -1
    cells, count = np.empty((len(index) * (stops - firsts).prod(), 5), np.int64), 0
    chunk_bytes = chunk[0] * chunk[1] * chunk[2] * itemsize
    for channel in range(len(index)):
        for z in range(firsts[0], stops[0]):
            for y in range(firsts[1], stops[1]):
                for x in range(firsts[2], stops[2]):
                    offset, length = index[channel, z, y, x, 0], index[channel, z, y, x, 1]
                    if sparse and offset == length == -1:
                        continue
                    if offset % itemsize or length != chunk_bytes or not 0 <= offset <= data_bytes - chunk_bytes:
                        return cells, -1
                    for column, entry in enumerate((channel, z, y, x, offset // itemsize)):
                        cells[count, column] = entry
                    count += 1
    return cells, count


@kernel
def _read_run(file: int, cells: Integers, first: int, chunk_values: int, scratch: NDArray[Any]) -> int:
    """Read the chunks that follow each other from cell `first` on, and point their cells into `scratch`.

    Returns the next cell, or -1 if reading failed.
    """
    start, stop = cells[first, 4], first
    while stop < min(len(cells), first + len(scratch) // chunk_values):
        if cells[stop, 4] != start + (stop - first) * chunk_values:
            break
        cells[stop, 4] -= start
        stop += 1
    done, wanted = 0, (stop - first) * chunk_values * scratch.itemsize
    while done < wanted:
        more = _pread(file, np.int64(scratch.ctypes.data) + done, wanted - done, start * scratch.itemsize + done)
        if more <= 0:
            return -1
        done += more
    return stop if stop > first else -1


@kernel
def copy_cells(
    values: NDArray[Any],
    cells: Integers,
    chunk: Integers,
    low: Integers,
    high: Integers,
    origin: Integers,
    halves: NDArray[np.float32] | None,
    terms: NDArray[np.floating[Any]],
    bounds: NDArray[np.floating[Any]],
    frame: Integers,
    out: NDArray[Any],
) -> None:
    """Write `(stored - centre) * gain + bias`, clipped to `bounds`, for the cells' voxels from `low` to `high`.

    `terms` has the three for each window and stored channel, and its type sets the precision. numba has no
    float16, so such values come as uint16 with `halves` to look them up.
    """
    least, most, step = bounds[0], bounds[1], frame[4]
    for cell in range(len(cells)):
        channel, z_zero = cells[cell, 0], cells[cell, 1] * chunk[0]
        y_zero, x_zero = cells[cell, 2] * chunk[1], cells[cell, 3] * chunk[2]
        y_first, x_first = max(low[1], y_zero), max(low[2], x_zero)
        rows, width = min(high[1], y_zero + chunk[1]) - y_first, min(high[2], x_zero + chunk[2]) - x_first
        for window in range(terms.shape[0]):
            term = (terms[window, channel, 0], terms[window, channel, 1], terms[window, channel, 2], least, most)
            corner = frame[0] + (window * terms.shape[1] + channel) * frame[1]
            corner += (y_first - origin[1]) * frame[3] + (x_first - origin[2]) * step
            for z in range(max(low[0], z_zero), min(high[0], z_zero + chunk[0])):
                source = cells[cell, 4] + ((z - z_zero) * chunk[1] + y_first - y_zero) * chunk[2] + x_first - x_zero
                target = corner + (z - origin[0]) * frame[2]
                for _ in range(rows):
                    # Known steps vectorise. So do unsigned positions, which need no test for negative ones.
                    if step == 1:
                        for x in range(width):
                            out[np.uint64(target + x)] = _value(values[np.uint64(source + x)], halves, terms, term)
                    elif step == -1:
                        for x in range(width):
                            out[np.uint64(target - x)] = _value(values[np.uint64(source + x)], halves, terms, term)
                    else:
                        for x in range(width):
                            at = np.uint64(target + x * step)
                            out[at] = _value(values[np.uint64(source + x)], halves, terms, term)
                    source += chunk[2]
                    target += frame[3]


@kernel
def _value(stored: Any, halves: NDArray[np.float32] | None, terms: NDArray[Any], term: tuple[Any, ...]) -> Any:
    centre, gain, bias, least, most = term
    value = (terms.dtype.type(stored if halves is None else halves[stored]) - centre) * gain + bias
    value = least if value < least else value
    return most if value > most else value
