"""The hot loop: from shards' chunks to a batch in one pass through memory.

`gather` walks through its requests, their boxes, channels and layers of chunks. It takes a layer in bands of rows. For
a band it looks the chunks up in the shard's index, and reads them if the shard isn't mapped. Each plane of the band is
then converted into a slab, which is small enough to stay in the processor's cache, and from there turned and written.
"""

import os
from typing import Any

import numba
import numpy as np
from numba.np.numpy_support import carray
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.compiled import inner, kernel
from patchwell.core.space.geometry import Triple
from patchwell.reader.kernels.filling import ABSENT, Conversion, Filler, Interval, convert_row, fill_slab
from patchwell.reader.kernels.slabs import PLAIN_FLOATS, Destination, Slab, place_slab
from patchwell.reader.kernels.variants import array_at
from patchwell.reader.kernels.vectors import TILE, finish_streaming, pointer_to, pointer_to_floats

# What some consecutive boxes take from one shard.
READ_REQUEST = np.dtype(
    [
        # The fields of a `ShardAccess`.
        ("address", "i8"),
        ("file", "i8"),
        ("length", "i8"),
        ("data_bytes", "i8"),
        ("index_address", "i8"),
        ("entries", "i8"),
        # Which boxes of the batch.
        ("first_box", "i8"),
        ("boxes", "i8"),
        ("channels", "i8"),
        # Whether the shard may leave empty chunks out, as a mask's does.
        ("sparse", "i8"),
        # A `ShardRegion`'s fields, and the shape of a chunk.
        ("first_entry", "i8"),
        ("chunk", "i8", (3,)),
        ("span", "i8", (3,)),
        ("start", "i8", (3,)),
        ("shape", "i8", (3,)),
        # The (z, y, x) size of each box.
        ("size", "i8", (3,)),
    ]
)

_SLAB_VALUES = 10_240
# In place of a window's number: the values as they are stored.
_AS_STORED = -1

# Compiled code can't call Python's `os`, so it calls the C library.
_SEEK_END = os.SEEK_END
_long = numba.types.int64
_int = numba.types.intc
pread: Any = numba.types.ExternalFunction("pread", _long(_int, _long, _long, _long))
_lseek: Any = numba.types.ExternalFunction("lseek", _long(_int, _long, _int))


@kernel
def gather(
    requests: NDArray[Any],
    filler: Filler,
    coefficients: Floats,
    bounds: tuple[float, float],
    shares_windows: bool,
    origins: Integers,
    strides: Integers,
    out: Destination,
) -> int:
    """Write `(stored - centre) * gain + bias`, clipped to `bounds`, for every voxel that the requests cover.

    Args:
        requests: An array of `READ_REQUEST`.
        filler: For their stored type.
        coefficients: The centre, gain and bias for each request, window and channel.
        bounds: The least and the greatest value to write.
        shares_windows: Whether float32 holds what is stored, so that several windows can share one pass over it.
        origins: Where each box starts in its item.
        strides: Those of the `OutputBuffer`.
        out: Its array.

    Returns:
        The number of the first request whose shard is damaged, or -1 if all were read.
    """
    itemsize = filler[2]
    scratch = np.empty(0, np.uint8)
    # One slab is converted into, one is turned into, and one holds stored values for several windows.
    slabs = np.empty((3, 0), np.float32)
    chunk_starts = np.empty(0, np.int64)
    for number in range(len(requests)):
        request = requests[number]
        chunk = request.chunk
        size = request.size
        # Touching a page of a file that has since shrunk would kill the process.
        if request.file >= 0 and _lseek(request.file, 0, _SEEK_END) != request.length:
            return number
        mapped = carray(pointer_to(request.address), request.data_bytes, np.uint8)

        width = min(size[2], request.shape[2])
        band_rows = size[1]
        if band_rows * width > _SLAB_VALUES:
            band_rows = max(_SLAB_VALUES // width // chunk[1], 1) * chunk[1]
        most_chunks = (band_rows // chunk[1] + 2) * (width // chunk[2] + 2)
        chunk_bytes = chunk[0] * chunk[1] * chunk[2] * itemsize
        if slabs.shape[1] < band_rows * width:
            slabs = np.empty((3, band_rows * width), np.float32)
        if len(chunk_starts) < most_chunks:
            chunk_starts = np.empty(most_chunks, np.int64)
        if not request.address and len(scratch) < most_chunks * chunk_bytes:
            scratch = np.empty(most_chunks * chunk_bytes, np.uint8)

        values = mapped if request.address else scratch
        index = _index_of(request)
        for box in range(request.first_box, request.first_box + request.boxes):
            is_sound = _gather_box(
                request,
                index,
                values,
                chunk_starts,
                slabs,
                band_rows,
                filler,
                coefficients[number],
                bounds,
                shares_windows,
                origins[box],
                strides[box],
                out,
            )
            if not is_sound:
                return number
    finish_streaming()
    return -1


@kernel
def _index_of(request: Any) -> Integers:
    index: Integers = carray(pointer_to(request.index_address), (request.entries, 2), np.int64)
    return index


@inner
def _overlap(request: Any, origin: Integers, axis: int) -> Interval:
    """Return what a box shares with a request's region along one axis, counted from the region's first voxel."""
    first = origin[axis] - request.start[axis]
    return max(first, 0), min(first + request.size[axis], request.shape[axis])


@inner
def _gather_box(
    request: Any,
    index: Integers,
    values: NDArray[np.uint8],
    chunk_starts: Integers,
    slabs: Slab,
    band_rows: int,
    filler: Filler,
    coefficients: Floats,
    bounds: tuple[float, float],
    shares_windows: bool,
    origin: Integers,
    strides: Integers,
    out: Destination,
) -> bool:
    """Write one box's share of a request. Returns False if the shard is damaged."""
    zs = _overlap(request, origin, 0)
    ys = _overlap(request, origin, 1)
    xs = _overlap(request, origin, 2)
    if zs[0] >= zs[1] or ys[0] >= ys[1] or xs[0] >= xs[1]:
        return True
    chunk = (request.chunk[0], request.chunk[1], request.chunk[2])
    # Where the region's first row would go in `out`, if that row were cut as the box's rows are.
    region_target = strides[0] + xs[0] * strides[4]
    for axis in range(3):
        region_target += (request.start[axis] - origin[axis]) * strides[2 + axis]

    for channel in range(request.channels):
        for layer in range(zs[0] // chunk[0], (zs[1] - 1) // chunk[0] + 1):
            top = ys[0]
            while top < ys[1]:
                bottom = ys[1]
                if bottom - top > band_rows:
                    bottom = (top + band_rows) // chunk[1] * chunk[1]
                band = (top, bottom)
                count = _find_chunks(request, index, filler[2], channel, layer, band, xs, chunk_starts)
                if count < 0:
                    return False
                if not request.address and not _read_chunks(request, chunk_starts[:count], filler[2], values):
                    return False

                # A mask's output starts as 0, so a band without stored chunks needs no writing.
                present = 0
                for number in range(count):
                    present += chunk_starts[number] != ABSENT
                if present:
                    for z in range(max(zs[0], layer * chunk[0]), min(zs[1], (layer + 1) * chunk[0])):
                        plane_target = region_target + channel * strides[1] + z * strides[2]
                        _gather_band(
                            values,
                            chunk_starts,
                            chunk,
                            z - layer * chunk[0],
                            band,
                            xs,
                            filler,
                            coefficients[:, channel],
                            bounds,
                            shares_windows,
                            slabs,
                            (plane_target, request.channels * strides[1], strides[3], strides[4]),
                            out,
                        )
                top = bottom
    return True


@inner
def _gather_band(
    values: NDArray[np.uint8],
    chunk_starts: Integers,
    chunk: Triple,
    plane: int,
    ys: Interval,
    xs: Interval,
    filler: Filler,
    windows: Floats,
    bounds: tuple[float, float],
    shares_windows: bool,
    slabs: Slab,
    placement: tuple[int, int, int, int],
    out: Destination,
) -> None:
    """Write one plane of a band's chunks, slab by slab and window by window."""
    plane_target, window_stride, row_stride, column_stride = placement
    width = xs[1] - xs[0]
    _, out_address, out_length, out_kind = out
    # Float32 rows that follow each other can be converted into, which saves copying a slab there.
    lies_as_slab = out_kind == PLAIN_FLOATS and row_stride == width and column_stride == 1
    chunks_across = (xs[1] - 1) // chunk[2] - xs[0] // chunk[2] + 1
    slab_rows = ys[1] - ys[0]
    while slab_rows * width > _SLAB_VALUES and slab_rows >= 4 * TILE:
        slab_rows //= 2

    for top in range(ys[0], ys[1], slab_rows):
        bottom = min(top + slab_rows, ys[1])
        slab_chunks = chunk_starts[(top // chunk[1] - ys[0] // chunk[1]) * chunks_across :]
        length = (bottom - top) * width
        is_shared = shares_windows and len(windows) > 1 and length >= 8
        writes_in_place = lies_as_slab and not is_shared
        for window in range(_AS_STORED if is_shared else 0, len(windows)):
            conversion = _conversion(windows, window, bounds)
            target = plane_target + window * window_stride + top * row_stride
            if is_shared and window >= 0:
                convert_row(slabs[2], 0, length, _in_float32(conversion), slabs[0], 0)
            else:
                slab = slabs[2 if is_shared else 0]
                if writes_in_place:
                    slab = array_at(pointer_to_floats(out_address), out_length)[target:]
                fill_slab(filler, values, slab_chunks, chunk, plane, (top, bottom), xs, conversion, slab)
            if window >= 0 and not writes_in_place:
                place_slab(slabs[0], slabs[1], bottom - top, width, out, target, row_stride, column_stride)


@inner
def _conversion(windows: Floats, window: int, bounds: tuple[float, float]) -> Conversion:
    if window < 0:  # It is `_AS_STORED`.
        return 0.0, 1.0, 0.0, -np.inf, np.inf
    return windows[window, 0], windows[window, 1], windows[window, 2], bounds[0], bounds[1]


@inner
def _in_float32(conversion: Conversion) -> Conversion:
    centre, gain, bias, least, greatest = conversion
    return np.float32(centre), np.float32(gain), np.float32(bias), np.float32(least), np.float32(greatest)


@inner
def _find_chunks(
    request: Any,
    index: Integers,
    itemsize: int,
    channel: int,
    layer: int,
    ys: Interval,
    xs: Interval,
    chunk_starts: Integers,
) -> int:
    """Fill `chunk_starts` with the first value of each chunk of a layer that holds these rows and columns.

    Returns their number. It is -1 if an entry isn't a whole chunk within the data, unless the shard is sparse and the
    chunk absent. As signed numbers, absurdly large entries are negative and fail the same test.
    """
    chunk = request.chunk
    span = request.span
    layers = -(-span[0] // chunk[0])
    height = -(-span[1] // chunk[1])
    width = -(-span[2] // chunk[2])
    chunk_bytes = chunk[0] * chunk[1] * chunk[2] * itemsize
    count = 0
    for y in range(ys[0] // chunk[1], (ys[1] - 1) // chunk[1] + 1):
        for x in range(xs[0] // chunk[2], (xs[1] - 1) // chunk[2] + 1):
            entry = request.first_entry + ((channel * layers + layer) * height + y) * width + x
            if layer >= layers or y >= height or x >= width or not 0 <= entry < request.entries:
                return -1
            offset = index[entry, 0]
            length = index[entry, 1]
            if request.sparse and offset == length == ABSENT:
                chunk_starts[count] = ABSENT
            elif offset % itemsize or length != chunk_bytes or not 0 <= offset <= request.data_bytes - chunk_bytes:
                return -1
            else:
                chunk_starts[count] = offset // itemsize
            count += 1
    return count


@inner
def _read_chunks(request: Any, chunk_starts: Integers, itemsize: int, scratch: NDArray[np.uint8]) -> bool:
    """Read chunks into `scratch`, neighbours together, and point `chunk_starts` there. Returns False on a failure."""
    chunk_values = request.chunk[0] * request.chunk[1] * request.chunk[2]
    first = 0
    while first < len(chunk_starts):
        start = chunk_starts[first]
        stop = first + 1
        if start != ABSENT:
            while stop < len(chunk_starts) and chunk_starts[stop] == start + (stop - first) * chunk_values:
                stop += 1
            address = np.int64(scratch.ctypes.data) + first * chunk_values * itemsize
            wanted = (stop - first) * chunk_values * itemsize
            done = 0
            while done < wanted:
                received = pread(request.file, address + done, wanted - done, start * itemsize + done)
                if received <= 0:
                    return False
                done += received
            for number in range(first, stop):
                chunk_starts[number] = number * chunk_values
        first = stop
    return True


@kernel
def ranges_of(requests: NDArray[Any], itemsize: int, origins: Integers) -> list[tuple[int, int, int]]:
    """Return the (file, offset, length) of everything that `gather` would read, with neighbours joined."""
    ranges = [(0, 0, 0) for _ in range(0)]  # This is how numba learns an empty list's type.
    for number in range(len(requests)):
        request = requests[number]
        chunk = request.chunk
        size = request.size
        chunk_starts = np.empty((size[1] // chunk[1] + 2) * (size[2] // chunk[2] + 2), np.int64)
        index = _index_of(request)
        for box in range(request.first_box, request.first_box + request.boxes):
            origin = origins[box]
            zs = _overlap(request, origin, 0)
            ys = _overlap(request, origin, 1)
            xs = _overlap(request, origin, 2)
            if zs[0] >= zs[1] or ys[0] >= ys[1] or xs[0] >= xs[1]:
                continue
            for channel in range(request.channels):
                for layer in range(zs[0] // chunk[0], (zs[1] - 1) // chunk[0] + 1):
                    count = _find_chunks(request, index, itemsize, channel, layer, ys, xs, chunk_starts)
                    for chunk_start in chunk_starts[: max(count, 0)]:
                        if chunk_start == ABSENT:
                            continue
                        offset = chunk_start * itemsize
                        length = chunk[0] * chunk[1] * chunk[2] * itemsize
                        if len(ranges):
                            last_file, last_offset, last_length = ranges[-1]
                            if last_file == request.file and last_offset + last_length == offset:
                                ranges.pop()
                                offset = last_offset
                                length += last_length
                        ranges.append((request.file, offset, length))
    return ranges
