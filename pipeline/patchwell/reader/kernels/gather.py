"""The hot loop: from shards' chunks to a batch in one pass through memory.

`gather` walks through its requests, their boxes, channels and layers of chunks. It takes a layer in bands of rows. For
a band it looks the chunks up in the shard's index, and reads them if the shard isn't mapped. Each plane of the band is
then converted into a slab, which is small enough to stay in the processor's cache, and from there turned and written.

A band is one row of chunks where it can be, so that each chunk is read from its start to its end.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.compiled import inner, kernel, routine
from patchwell.core.space.geometry import Triple
from patchwell.fs.system.kernel_calls import file_length
from patchwell.reader.kernels.filling import ABSENT, PIECE, Conversion, Filler, convert_rows, read_chunks
from patchwell.reader.kernels.slabs import FLOAT_BYTES, PLAIN_FLOATS, Destination, place_rows
from patchwell.reader.kernels.variants import address_in
from patchwell.reader.kernels.vectors import LINE_BYTES, clear_bytes, finish_streaming, integers_at, three_at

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

# The first position along an axis, and the one after the last.
_Interval = tuple[int, int]
# A request's coefficients, then the bounds and the converter for windows that `gather` was given.
_Conversions = tuple[Floats, tuple[float, float], int]
# The memory that starts with the slabs, and the rows and bytes of each.
_Slabs = tuple[NDArray[np.uint8], int, int]
# The address of a plane in a chunk that starts at 0, a chunk's width, and how many values ahead to prefetch.
_Plane = tuple[int, int, int]

# With small slabs, reading and writing take turns so often that they overlap.
_SLAB_VALUES = 1536
# The rows of a transposed slab become the runs that are written, so it needs many.
_TRANSPOSED_SLAB_VALUES = 10_240
# A slab has a multiple of so many rows, which are a cache line of the batch once they are transposed.
_ROW_STEP = LINE_BYTES // FLOAT_BYTES
# One slab is converted into, one is turned into, and one holds stored values for several windows.
_SLABS = 3
# How far ahead values are prefetched, so that memory delivers them in time. A plane of a taller piece would push the
# slab out of the cache, so there it is counted in rows.
_PLANES_AHEAD = 3
_ROWS_AHEAD = 16


@kernel
def gather(
    requests: NDArray[Any],
    filler: Filler,
    coefficients: Floats,
    bounds: tuple[float, float],
    window_converter: int,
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
        window_converter: The `converter_for` float32, with which several windows share one pass over what is stored.
            With 0, each makes its own.
        origins: Where each box starts in its item.
        strides: Those of the `OutputBuffer`.
        out: Its array.

    Returns:
        The number of the first request whose shard is damaged, or -1 if all were read.
    """
    # The slabs, and after them the chunks of a shard that isn't mapped.
    scratch = np.empty(0, np.uint8)
    pieces = np.empty(0, PIECE)
    for number in range(len(requests)):
        request = requests[number]
        # Touching a page of a file that has since shrunk would kill the process.
        if request.file >= 0 and file_length(request.file) != request.length:
            return number
        chunk = three_at(request.chunk, 0)
        depth, height, width = chunk
        size = three_at(request.size, 0)
        shape = three_at(request.shape, 0)
        most_rows = min(size[1], shape[1])
        most_columns = min(size[2], shape[2])
        for box in range(request.first_box, request.first_box + request.boxes):
            first_target, channel_stride, _ = three_at(strides, 5 * box)
            steps = three_at(strides, 5 * box + 2)
            slab_values = _TRANSPOSED_SLAB_VALUES if abs(steps[1]) == 1 else _SLAB_VALUES
            slab_rows = max(slab_values // most_columns, _ROW_STEP) // _ROW_STEP * _ROW_STEP
            band_rows = min(max(slab_rows, height) // height * height, most_rows)
            slab_bytes = slab_rows * most_columns * FLOAT_BYTES
            most_pieces = (band_rows // height + 2) * (most_columns // width + 2)
            read_bytes = 0 if request.address else most_pieces * depth * height * width * filler[2]
            needed = _SLABS * slab_bytes + read_bytes
            if len(scratch) < needed:
                scratch = np.empty(needed, np.uint8)
            if len(pieces) < most_pieces:
                pieces = np.empty(most_pieces, PIECE)

            conversions = (coefficients[number], bounds, window_converter)
            slabs = (scratch, slab_rows, slab_bytes)
            layout = (first_target, channel_stride, steps)
            origin = three_at(origins, 3 * box)
            if not _gather_box(request, chunk, origin, band_rows, pieces, filler, conversions, slabs, layout, out):
                return number
    finish_streaming()
    return -1


@inner
def _overlap(first: int, size: int, extent: int) -> _Interval:
    """Return what a box shares with a region along one axis, counted from the region's first voxel."""
    return max(first, 0), min(first + size, extent)


@inner
def _gather_box(
    request: Any,
    chunk: Triple,
    origin: Triple,
    band_rows: int,
    pieces: NDArray[Any],
    filler: Filler,
    conversions: _Conversions,
    slabs: _Slabs,
    layout: tuple[int, int, Triple],
    out: Destination,
) -> bool:
    """Write one box's share of a request. Returns False if the shard is damaged."""
    depth, height, width = chunk
    start = three_at(request.start, 0)
    size = three_at(request.size, 0)
    shape = three_at(request.shape, 0)
    corner = (origin[0] - start[0], origin[1] - start[1], origin[2] - start[2])
    zs = _overlap(corner[0], size[0], shape[0])
    ys = _overlap(corner[1], size[1], shape[1])
    xs = _overlap(corner[2], size[2], shape[2])
    if zs[0] >= zs[1] or ys[0] >= ys[1] or xs[0] >= xs[1]:
        return True
    first_target, channel_stride, (plane_stride, row_stride, column_stride) = layout
    # Where the region's first row would go in `out`, if that row were cut as the box's rows are.
    region_target = first_target - corner[0] * plane_stride - corner[1] * row_stride
    region_target += (xs[0] - corner[2]) * column_stride
    span = three_at(request.span, 0)
    grid = ((span[0] + depth - 1) // depth, (span[1] + height - 1) // height, (span[2] + width - 1) // width)
    _, reader, itemsize = filler
    plane_values = height * width
    scratch, _, slab_bytes = slabs
    chunks_address = request.address or address_in(scratch) + _SLABS * slab_bytes

    for channel in range(request.channels):
        for layer in range(zs[0] // depth, (zs[1] - 1) // depth + 1):
            front = max(zs[0], layer * depth)
            back = min(zs[1], (layer + 1) * depth)
            bottom = ys[0]
            while bottom < ys[1]:
                top = bottom
                bottom = (top + band_rows) // height * height if ys[1] - top > band_rows else ys[1]
                count = _find_pieces(request, chunk, grid, itemsize, channel, layer, (top, bottom), xs, pieces)
                if count < 0:
                    return False
                if count == 0:
                    continue
                reading = (request.file, pieces, count, depth * plane_values * itemsize, chunks_address)
                if not request.address and read_chunks(reader, reading) < 0:
                    return False
                # The distance in the shard, in planes, from the start of this band to that of the next.
                to_next_band = 0
                if bottom < ys[1]:
                    to_next_band = (bottom // height - top // height) * grid[2] * depth
                elif back < zs[1]:
                    to_next_band = (grid[1] + ys[0] // height - top // height) * grid[2] * depth - front % depth
                lead = min(_PLANES_AHEAD if height <= _ROWS_AHEAD else 1, back - front)
                for z in range(front, back):
                    plane_address = chunks_address + (z - layer * depth) * plane_values * itemsize
                    planes_ahead = lead if z + lead < back else lead + to_next_band - (back - front)
                    source = (plane_address, width, planes_ahead * plane_values)
                    plane_target = region_target + channel * channel_stride + z * plane_stride
                    placement = (plane_target, request.channels * channel_stride, row_stride, column_stride)
                    _gather_plane(pieces, count, source, filler, conversions, channel, slabs, placement, out)
    return True


@inner
def _find_pieces(
    request: Any,
    chunk: Triple,
    grid: Triple,
    itemsize: int,
    channel: int,
    layer: int,
    ys: _Interval,
    xs: _Interval,
    pieces: NDArray[Any],
) -> int:
    """Fill `pieces` with what these rows and columns have in each chunk of a layer, and return their number.

    It is 0 if all the chunks are absent: a mask's output starts as 0, so such a band needs no writing. It is -1 if an
    entry isn't a whole chunk within the data, unless the shard is sparse and the chunk absent. As signed numbers,
    absurdly large entries are negative and fail the same test.
    """
    depth, height, width = chunk
    chunk_bytes = depth * height * width * itemsize
    index = integers_at(request.index_address)
    count = 0
    any_present = False
    for y in range(ys[0] // height, (ys[1] - 1) // height + 1):
        for x in range(xs[0] // width, (xs[1] - 1) // width + 1):
            entry = request.first_entry + ((channel * grid[0] + layer) * grid[1] + y) * grid[2] + x
            if (layer >= grid[0]) | (y >= grid[1]) | (x >= grid[2]) | (entry < 0) | (entry >= request.entries):
                return -1
            offset = index[2 * entry]
            length = index[2 * entry + 1]
            is_absent = (request.sparse != 0) & (offset == ABSENT) & (length == ABSENT)
            is_inside = (offset >= 0) & (offset <= request.data_bytes - chunk_bytes)
            is_present = is_inside & (length == chunk_bytes) & (offset % itemsize == 0)
            if not (is_present | is_absent):
                return -1
            any_present |= is_present
            top = max(ys[0], y * height)
            left = max(xs[0], x * width)
            piece = pieces[count]
            piece.chunk_start = offset
            piece.first_value = (top - y * height) * width + left - x * width
            piece.top = top
            piece.bottom = min(ys[1], (y + 1) * height)
            piece.left = left - xs[0]
            piece.length = min(xs[1], (x + 1) * width) - left
            count += 1
    return count * any_present


@inner
def _gather_plane(
    pieces: NDArray[Any],
    count: int,
    source: _Plane,
    filler: Filler,
    conversions: _Conversions,
    channel: int,
    slabs: _Slabs,
    placement: tuple[int, int, int, int],
    out: Destination,
) -> None:
    """Write one plane of a band, slab by slab and window by window."""
    coefficients, bounds, window_converter = conversions
    plane_target, window_stride, row_stride, column_stride = placement
    scratch, slab_rows, slab_bytes = slabs
    slab = address_in(scratch)
    spare = slab + slab_bytes
    as_stored = spare + slab_bytes
    last = pieces[count - 1]
    width = last.left + last.length
    # Float32 rows that follow each other can be converted into, which saves copying a slab there.
    lies_as_slab = (out[3] == PLAIN_FLOATS) & (row_stride == width) & (column_stride == 1)

    for top in range(pieces[0].top, last.bottom, slab_rows):
        rows = min(slab_rows, last.bottom - top)
        if window_converter:
            _fill_slab(pieces, count, source, filler, (0.0, 1.0, 0.0, -np.inf, np.inf), top, rows, width, as_stored)
        for window in range(len(coefficients)):
            conversion = three_at(coefficients, 3 * (window * coefficients.shape[1] + channel)) + bounds
            target = plane_target + window * window_stride + top * row_stride
            address = out[2] + target * FLOAT_BYTES if lies_as_slab else slab
            if window_converter:
                convert_rows(window_converter, (as_stored, address, 0, 1, rows * width, 0, 0, 0, conversion))
            else:
                _fill_slab(pieces, count, source, filler, conversion, top, rows, width, address)
            if not lies_as_slab:
                place_rows(out[0], (out[2], slab, spare, out, rows, width, target, row_stride, column_stride))


@routine
def _fill_slab(
    pieces: NDArray[Any],
    count: int,
    source: _Plane,
    filler: Filler,
    conversion: Conversion,
    top: int,
    rows: int,
    width: int,
    slab: int,
) -> None:
    """Convert some rows of the pieces to an address."""
    plane_address, chunk_width, to_later_plane = source
    converter, _, itemsize = filler
    for number in range(count):
        piece = pieces[number]
        first_row = max(piece.top, top)
        piece_rows = min(piece.bottom, top + rows) - first_row
        target = slab + ((first_row - top) * width + piece.left) * FLOAT_BYTES
        if piece.chunk_start == ABSENT:
            for row in range(piece_rows):
                clear_bytes(target + row * width * FLOAT_BYTES, piece.length * FLOAT_BYTES)
        else:
            first_value = piece.first_value + (first_row - piece.top) * chunk_width
            stored = plane_address + piece.chunk_start + first_value * itemsize
            ahead = to_later_plane
            if piece.bottom - first_row > _ROWS_AHEAD:
                ahead = _ROWS_AHEAD * chunk_width
            elif piece.bottom - piece.top > _ROWS_AHEAD:  # Its last rows fetch the first of the later plane.
                ahead -= (first_row - piece.top) * chunk_width
            convert_rows(
                converter, (stored, target, 0, piece_rows, piece.length, chunk_width, width, ahead, conversion)
            )
