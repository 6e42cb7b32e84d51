"""Finding the box of its item that each block of a warped patch needs, and going from those boxes to the blocks.

One call serves many blocks, since every return to Python would wait for the other threads.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.compiled import inner, kernel, short_kernel
from patchwell.core.space.geometry import Triple
from patchwell.reader.kernels.slabs import Destination
from patchwell.reader.kernels.vectors import finish_streaming
from patchwell.stream.augmentation.kernels.filters import Values, smooth_axis
from patchwell.stream.augmentation.kernels.resize import resize
from patchwell.stream.augmentation.kernels.warp import warp

# A patch, or a piece of one.
BLOCK = np.dtype(
    [
        ("patch", "i8"),
        # Where it lies in the patch.
        ("start", "i8", (3,)),
        ("size", "i8", (3,)),
        # The fields of the patch's `Warp`, its elastic field's reach, and the item's shape.
        ("matrix", "f8", (3, 4)),
        ("zoom", "f8", (3,)),
        ("reach", "f8", (3,)),
        ("extent", "i8", (3,)),
        # The lowest and the highest coordinates that lie in the item.
        ("edges", "f8", (2, 3)),
        # Those of the patch in its `OutputBuffer`.
        ("strides", "i8", (5,)),
        # `find_boxes` fills in the rest. First come the voxels to read.
        ("box_start", "i8", (3,)),
        ("box_sides", "i8", (3,)),
        # The places in the item to interpolate between. Without smoothing they are those voxels.
        ("first", "i8", (3,)),
        ("step", "i8", (3,)),
        ("count", "i8", (3,)),
        # The half width of the triangle to smooth with, or 0.
        ("smoothing", "f8", (3,)),
        # Whether the matrix only scales and shifts. It is this wide to keep the next block aligned.
        ("is_upright", "i8"),
    ]
)

# Linear interpolation skips voxels when it shrinks by more than this, so the box is smoothed first.
_MOST_UNSMOOTHED_STEP = 1.5 + 1e-9


@short_kernel
def find_boxes(blocks: NDArray[Any], smooths: bool) -> None:
    """Fill in what each block needs along each axis of its item."""
    for number in range(len(blocks)):
        block = blocks[number]
        block.is_upright = True
        for axis in range(3):
            centre = block.matrix[axis, 3]
            reach = 0.0
            for column in range(3):
                half = (block.size[column] - 1) / 2
                centre += block.matrix[axis, column] * (block.start[column] + half)
                reach += abs(block.matrix[axis, column]) * (half + block.reach[column])
                if column != axis and block.matrix[axis, column]:
                    block.is_upright = False

            length = block.extent[axis]
            smoothing = 1 / block.zoom[axis]
            if not smooths or smoothing <= _MOST_UNSMOOTHED_STEP or length == 1:
                smoothing = 0.0
            # What has been smoothed needs only two places for each output voxel. They lie on multiples of the step,
            # so that a voxel's value doesn't depend on the block that it is in.
            step = max(int(smoothing / 2), 1)
            final = (length - 1) // step
            first = min(max(math.floor((centre - reach) / step), 0), final)
            last = min(max(math.ceil((centre + reach) / step), 0), final)
            radius = max(math.ceil(smoothing) - 1, 0)
            block.box_start[axis] = max(first * step - radius, 0)
            block.box_sides[axis] = min(last * step + radius + 1, length) - block.box_start[axis]
            block.first[axis] = first * step
            block.step[axis] = step
            block.count[axis] = last - first + 1
            block.smoothing[axis] = smoothing


def fill_blocks(
    boxes: NDArray[Any],
    channels: int,
    blocks: NDArray[Any],
    knots: NDArray[np.float32],
    knot_places: Floats,
    spares: Values,
    out: Destination,
) -> None:
    """Write blocks of patches from their boxes.

    Args:
        boxes: Each as flat (c, z, y, x), one after another, and then one more value. float32 is interpolated, and
            class ids are not.
        channels: The number of channels in each.
        blocks: An array of `BLOCK`.
        knots: As for `warp`, if there is only one block. It is empty for none.
        knot_places: As for `warp`.
        spares: Two rows with room for the largest box that is smoothed, and one more value.
        out: The batch.
    """
    # numba leaves out the code for an argument that is None, so a job compiles only what it uses.
    used_spares = spares if blocks["smoothing"].any() else None
    resizes = boxes.dtype == np.float32 and not len(knots)
    is_upright = blocks["is_upright"]
    if resizes and is_upright.any():
        _resize_blocks(boxes, channels, blocks, used_spares, out)
    if not (resizes and is_upright.all()):
        _warp_blocks(boxes, channels, blocks, resizes, knots if len(knots) else None, knot_places, used_spares, out)


@kernel
def _resize_blocks(boxes: Values, channels: int, blocks: NDArray[Any], spares: Values | None, out: Destination) -> None:
    to_box = np.empty((3, 4))
    limits = np.empty(6, np.float32)
    strides = np.empty(5, np.int64)
    offset = 0
    for number in range(len(blocks)):
        block = blocks[number]
        if block.is_upright:
            values = boxes[offset:]
            if spares is not None:
                values = _smoothed(values, channels, block, spares)
            sides, size = _lead_into_box(block, to_box, limits, strides)
            resize(values, channels, sides, limits, to_box, size, strides, out)
        offset += channels * _box_voxels(block)
    finish_streaming()


@kernel
def _warp_blocks(
    boxes: NDArray[Any],
    channels: int,
    blocks: NDArray[Any],
    skips_upright: bool,
    knots: NDArray[np.float32] | None,
    knot_places: Floats,
    spares: Values | None,
    out: Destination,
) -> None:
    to_box = np.empty((3, 4))
    limits = np.empty(6, np.float32)
    strides = np.empty(5, np.int64)
    offset = 0
    for number in range(len(blocks)):
        block = blocks[number]
        if not (skips_upright and block.is_upright):
            values = boxes[offset:]
            if spares is not None:
                values = _smoothed(values, channels, block, spares)
            sides, size = _lead_into_box(block, to_box, limits, strides)
            warp(values, channels, sides, limits, to_box, knots, knot_places, size, strides, out)
        offset += channels * _box_voxels(block)
    finish_streaming()


@inner
def _box_voxels(block: Any) -> Any:
    return block.box_sides[0] * block.box_sides[1] * block.box_sides[2]


@inner
def _lead_into_box(block: Any, to_box: Floats, limits: NDArray[np.float32], strides: Integers) -> tuple[Triple, Triple]:
    """Fill in the `matrix`, `limits` and `strides` that `warp` takes, and return its `sides` and `size`."""
    for axis in range(5):
        strides[axis] = block.strides[axis]
    for axis in range(3):
        step = block.step[axis]
        shift = block.matrix[axis, 3] - block.first[axis]
        for column in range(3):
            to_box[axis, column] = block.matrix[axis, column] / step
            shift += block.matrix[axis, column] * block.start[column]
        to_box[axis, 3] = shift / step
        limits[axis] = (block.edges[0, axis] - block.first[axis]) / step
        limits[3 + axis] = (block.edges[1, axis] - block.first[axis]) / step
        strides[0] += block.strides[2 + axis] * block.start[axis]
    return (block.count[0], block.count[1], block.count[2]), (block.size[0], block.size[1], block.size[2])


@kernel
def _smoothed(values: Values, channels: int, block: Any, spares: Values) -> Values:
    """Filter a flat box with the triangle that `resample` uses."""
    outer = channels
    run = _box_voxels(block)
    passes = 0
    for axis in range(3):
        run //= block.box_sides[axis]
        count = block.count[axis]
        if block.smoothing[axis]:
            radius = math.ceil(block.smoothing[axis]) - 1
            weights = np.empty(2 * radius + 1, np.float32)
            for tap in range(len(weights)):
                weights[tap] = 1 - abs(tap - radius) / block.smoothing[axis]
            smoothed = spares[passes % 2]
            first = block.first[axis] - block.box_start[axis]
            smooth_axis(values, (outer, block.box_sides[axis], run), weights, first, block.step[axis], count, smoothed)
            smoothed[outer * count * run] = 0  # A lookup may read it, with a weight of 0.
            values = smoothed
            passes += 1
        outer *= count
    return values
