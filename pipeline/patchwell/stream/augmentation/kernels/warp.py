"""The hot loop of warping: from a box of an item to a block of a patch, through one interpolation.

It walks the patch in bands of rows, plane after plane, so that the voxels which one plane needed are still in the
processor's cache for the next.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.compiled import inner, kernel
from patchwell.core.space.geometry import Triple
from patchwell.reader.kernels.slabs import Destination, Slab, place_slab
from patchwell.stream.augmentation.kernels.lookups import (
    CELL_ROWS,
    WIDTH,
    bilinear,
    locate_bilinear,
    locate_nearest,
    locate_trilinear,
    nearest,
    trilinear,
)

_BAND_ROWS = 32
# A rotated patch crosses memory in a way that no processor foresees. Fetching this far ahead halves the time.
_PLANES_AHEAD = 4


@kernel
def warp(
    values: NDArray[Any],
    channels: int,
    sides: Triple,
    limits: NDArray[np.float32],
    matrix: Floats,
    knots: NDArray[np.float32] | None,
    knot_places: Floats,
    size: Triple,
    strides: Integers,
    out: Destination,
) -> None:
    """Fill a block of a patch from a box.

    Args:
        values: The box as flat (c, z, y, x), and one more value. float32 is interpolated, and class ids are not.
        channels: The number of channels in both.
        sides: The box's (z, y, x) sides.
        limits: The lowest coordinates in the box that lie in the item, and then the lowest that lie beyond it.
        matrix: From the block's (z, y, x, 1) to the box's.
        knots: The elastic displacement in the box's voxels, as (z knots, y knots, 3, x), if any.
        knot_places: For the block's planes and then its rows, the knot before each plus the weight of the next.
        size: The block's (z, y, x) size.
        strides: The place in `out` of the block's first voxel, and its strides along c, z, y and x.
        out: The batch.
    """
    width = size[2]
    # A row's last vector may run over. It is overwritten by the next row, or lands in the spare room at the end.
    slabs = np.empty((channels + 1, _BAND_ROWS * width + WIDTH), np.float32)
    cells = np.empty((CELL_ROWS, width + WIDTH), np.int32)
    # The way from a row's first voxel to each of the others, without and with the elastic displacement.
    ramps = np.empty((3, width + WIDTH), np.float32)
    row_ramps = np.empty((3, width + WIDTH), np.float32)
    for axis in range(3):
        for x in range(width + WIDTH):
            ramps[axis, x] = row_ramps[axis, x] = matrix[axis, 2] * x if x < width else 0
    bounds = (limits[0], limits[1], limits[2], limits[3], limits[4], limits[5])
    in_plane = sides[0] == 1 or (knots is None and _keeps_planes(matrix))
    ahead = 0
    for axis in range(3):
        ahead = ahead * sides[axis] + round(_PLANES_AHEAD * matrix[axis, 0 if size[0] > 1 else 1])

    for top in range(0, size[1], _BAND_ROWS):
        rows = min(_BAND_ROWS, size[1] - top)
        for z in range(size[0]):
            for row in range(rows):
                if knots is not None:
                    _displace_row(ramps, knots, knot_places[z], knot_places[size[0] + top + row], row_ramps)
                start = _row_start(matrix, z, top + row)
                if knots is None and _lies_in_box(sides, start, ramps, width):
                    _locate_row(values, sides, (), start, ramps, width, in_plane, cells)
                else:
                    _locate_row(values, sides, bounds, start, row_ramps, width, in_plane, cells)
                for channel in range(channels):
                    first = channel * sides[0] * sides[1] * sides[2]
                    _fetch_row(values, first, ahead, sides, cells, width, in_plane, slabs[channel], row * width)
            for channel in range(channels):
                target = strides[0] + channel * strides[1] + z * strides[2] + top * strides[3]
                place_slab(slabs[channel], slabs[channels], rows, width, out, target, strides[3], strides[4])


@inner
def _keeps_planes(matrix: Floats) -> bool:
    """Whether each plane of the block lies in one plane of the box, so that half of the voxels needn't be read."""
    is_level = matrix[0, 1] == 0 and matrix[0, 2] == 0
    return bool(is_level and matrix[0, 0] % 1 == 0 and matrix[0, 3] % 1 == 0)


@inner
def _row_start(matrix: Floats, z: int, y: int) -> tuple[Any, Any, Any]:
    return (
        np.float32(matrix[0, 0] * z + matrix[0, 1] * y + matrix[0, 3]),
        np.float32(matrix[1, 0] * z + matrix[1, 1] * y + matrix[1, 3]),
        np.float32(matrix[2, 0] * z + matrix[2, 1] * y + matrix[2, 3]),
    )


@inner
def _lies_in_box(sides: Triple, start: tuple[Any, ...], ramps: Slab, width: int) -> bool:
    """Whether both ends of a straight row do. The voxels that run over its end lie at its start."""
    lies_in_box = True
    for axis in range(3):
        last = np.float32(sides[axis] - 1)
        end = start[axis] + ramps[axis, np.uint64(width - 1)]
        lies_in_box &= (start[axis] >= 0) & (start[axis] <= last) & (end >= 0) & (end <= last)
    return lies_in_box


@inner
def _displace_row(ramps: Slab, knots: NDArray[np.float32], z_place: float, y_place: float, out: Slab) -> None:
    front = int(z_place)
    back = min(front + 1, knots.shape[0] - 1)
    upper = int(y_place)
    lower = min(upper + 1, knots.shape[1] - 1)
    z_weight = np.float32(z_place - front)
    y_weight = np.float32(y_place - upper)
    for axis in range(3):
        for column in range(knots.shape[3]):
            x = np.uint64(column)
            near = knots[front, upper, axis, x]
            near += (knots[front, lower, axis, x] - near) * y_weight
            far = knots[back, upper, axis, x]
            far += (knots[back, lower, axis, x] - far) * y_weight
            out[axis, x] = ramps[axis, x] + near + (far - near) * z_weight


@inner
def _locate_row(
    values: NDArray[Any],
    sides: Triple,
    limits: tuple[Any, ...],
    start: tuple[Any, ...],
    ramps: Slab,
    width: int,
    in_plane: bool,
    cells: NDArray[np.int32],
) -> None:
    if not isinstance(values[0], np.float32):  # Class ids.
        for x in range(0, width, WIDTH):
            locate_nearest(sides, limits, start, ramps, x, cells)
    elif in_plane:
        for x in range(0, width, WIDTH):
            locate_bilinear(sides, limits, start, ramps, x, cells)
    else:
        for x in range(0, width, WIDTH):
            locate_trilinear(sides, limits, start, ramps, x, cells)


@inner
def _fetch_row(
    values: NDArray[Any],
    first: int,
    ahead: int,
    sides: Triple,
    cells: NDArray[np.int32],
    width: int,
    in_plane: bool,
    slab: Slab,
    target: int,
) -> None:
    if not isinstance(values[0], np.float32):
        for x in range(0, width, WIDTH):
            nearest(values, first, ahead, sides, x, cells, slab, target + x)
    elif in_plane:
        for x in range(0, width, WIDTH):
            bilinear(values, first, ahead, sides, x, cells, slab, target + x)
    else:
        for x in range(0, width, WIDTH):
            trilinear(values, first, ahead, sides, x, cells, slab, target + x)
