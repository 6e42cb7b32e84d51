"""Reading warped patches: the boxes that they need go into scratch memory, and are interpolated from there."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.space.geometry import Box, Triple, triple
from patchwell.reader.output_buffer import OutputBuffer
from patchwell.store.parts.part import CoarserLevel, Part
from patchwell.stream.augmentation.kernels.blocks import BLOCK, fill_blocks, find_boxes
from patchwell.stream.augmentation.warping import Warp
from patchwell.stream.loading.buffer_pool import scratch

# Fills a buffer with boxes that lie inside their items. It is given each box's patch, and its first voxel.
ReadBoxes = Callable[[list[int], Integers, OutputBuffer], None]

# A patch that needs more values than this is made in blocks, which bounds each thread's scratch memory.
_MOST_BOX_VALUES = 2**23
# Small boxes are read together up to this many values, which still stay in the processor's cache.
_GROUP_VALUES = 2**21
# The kernel's coordinates are float32, and this keeps them right to 0.0001 voxels.
_LONGEST_BLOCK = 1024
# A level that is coarser than wanted by no more than this still counts as fine enough, since shapes are rounded.
_LEVEL_SLACK = 1.01

_NO_KNOTS = (np.empty((0, 0, 3, 0), np.float32), np.empty(0))


@dataclass(frozen=True, eq=False)
class WarpSource:
    """The arrays of a batch's items. float32 values are interpolated linearly, and unsigned class ids by nearest."""

    read: ReadBoxes
    # The (z, y, x) shape of each patch's item.
    extents: Integers
    dtype: np.dtype[Any]
    # For the patches that are read from a coarser level, that level. `read` is then given its voxels.
    levels: Mapping[int, CoarserLevel]


def nearest_finer_level(part: Part, steps: Floats) -> CoarserLevel | None:
    """Return the coarsest of an item's levels that is as fine as these (z, y, x) steps along every axis, if any."""
    limits = np.maximum(steps, 1) * _LEVEL_SLACK
    return next((level for level in reversed(part.levels) if (level.steps <= limits).all()), None)


def read_warped(source: WarpSource, warps: Sequence[Warp | None], output: OutputBuffer) -> None:
    """Write the patches that have a warp. What lies beyond their items is 0."""
    channels = output.channels
    blocks = _whole_blocks(warps, source.extents, output)
    if source.levels:
        _lead_to_levels(blocks, source.levels)
    blocks = _small_blocks(blocks, channels, source.dtype == np.float32)
    for group, lengths in _groups(blocks, channels, warps):
        values = scratch("boxes", sum(lengths) + 1, source.dtype)
        boxes = OutputBuffer.packed(values[:-1], channels, list(map(triple, group["box_sides"].tolist())))
        source.read(group["patch"].tolist(), group["box_start"], boxes)
        values[-1] = 0  # The kernel may read it, with a weight of 0.
        _fill(values, group, warps, max(lengths), output)


def mark_inside(extent: Triple, warp: Warp, output: OutputBuffer) -> None:
    """Write 1 for the voxels of one patch that lie in its item, and 0 for padding."""
    block = _whole_blocks([warp], np.array([extent]), output)
    # The kernel clamps to the box, so one voxel serves for the whole item.
    for name in ("box_sides", "step", "count"):
        block[name] = 1
    _fill(np.ones(2, np.uint8), block, [warp], 1, output)


def _whole_blocks(warps: Sequence[Warp | None], extents: Integers, output: OutputBuffer) -> NDArray[Any]:
    """One `BLOCK` for each patch that has a warp."""
    patches = [patch for patch, warp in enumerate(warps) if warp]
    taken = [warp for warp in warps if warp]
    blocks = np.zeros(len(patches), BLOCK)
    blocks["patch"] = patches
    blocks["size"] = output.size
    blocks["matrix"] = [warp.matrix[:3] for warp in taken]
    blocks["zoom"] = [warp.zoom for warp in taken]
    blocks["reach"] = [warp.elastic.reach if warp.elastic else (0, 0, 0) for warp in taken]
    blocks["extent"] = extents[patches]
    # An item reaches half a voxel beyond the centres of its outermost voxels.
    blocks["edges"][:, 0] = -0.5
    blocks["edges"][:, 1] = extents[patches] - 0.5
    blocks["strides"] = output.strides[patches]
    return blocks


def _lead_to_levels(blocks: NDArray[Any], levels: Mapping[int, CoarserLevel]) -> None:
    """Count in the voxels of each block's level. The item's edges stay where they are, wherever the level's lie."""
    for block in blocks:
        level = levels.get(int(block["patch"]))
        if level:
            block["matrix"][:, 3] -= level.shifts
            block["matrix"] /= level.steps[:, None]
            block["zoom"] *= level.steps
            block["edges"] = (block["edges"] - level.shifts) / level.steps
            block["extent"] = level.part.extent(0)


def _small_blocks(blocks: NDArray[Any], channels: int, smooths: bool) -> NDArray[Any]:
    """Halve blocks along their longest side, until each one's box is small enough."""
    while True:
        find_boxes(blocks, smooths)
        longest = blocks["size"].max(axis=1)
        is_large = channels * blocks["box_sides"].prod(axis=1) > _MOST_BOX_VALUES
        is_large = (is_large & (longest > 1)) | (longest > _LONGEST_BLOCK)
        if not is_large.any():
            return blocks
        copies = 1 + is_large
        firsts = (np.cumsum(copies) - copies)[is_large]
        axes = blocks["size"][is_large].argmax(axis=1)
        halves = (longest[is_large] + 1) // 2
        blocks = np.repeat(blocks, copies)
        blocks["size"][firsts, axes] = halves
        blocks["size"][firsts + 1, axes] -= halves
        blocks["start"][firsts + 1, axes] += halves


def _groups(
    blocks: NDArray[Any], channels: int, warps: Sequence[Warp | None]
) -> Iterator[tuple[NDArray[Any], list[int]]]:
    """Runs of blocks to read together, with the length of each one's box. A block that is deformed comes alone."""
    lengths = (channels * blocks["box_sides"].prod(axis=1)).tolist()
    first = 0
    total = 0
    for number, patch in enumerate(blocks["patch"].tolist()):
        warp = warps[patch]
        room = _GROUP_VALUES if warp and warp.elastic else lengths[number]
        if total and total + room > _GROUP_VALUES:
            yield blocks[first:number], lengths[first:number]
            first = number
            total = 0
        total += room
    yield blocks[first:], lengths[first:]


def _fill(
    values: NDArray[Any], blocks: NDArray[Any], warps: Sequence[Warp | None], longest_box: int, output: OutputBuffer
) -> None:
    block = blocks[0]
    warp = warps[block["patch"]]
    knots, knot_places = _NO_KNOTS
    if warp and warp.elastic:
        to_box = block["matrix"][:, :3] / block["step"][:, None]
        knots, knot_places = warp.elastic.for_block(Box(triple(block["start"]), triple(block["size"])), to_box)
    # Only a box that is smoothed touches these pages.
    spares = scratch("spare", 2 * (longest_box + 1), np.float32).reshape(2, -1)
    fill_blocks(values, output.channels, blocks, knots, knot_places, spares, output.destination)
