"""What the patch index says of each patch of a grid: its share of foreground, and its points."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchwell.compiled import kernel
from patchwell.geometry import Box, triple
from patchwell.grid import Grid
from patchwell.points import Points, inside, nearest_voxels
from patchwell.store.parts import Part, read_quantiles
from patchwell.store.voxels import VoxelReader

_BOX_VALUES = 2**19

Counts = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class ItemIndex:
    """One row a patch, in the order of `Grid.origins`."""

    foreground: NDArray[np.float32]
    counts: NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Foreground:
    """The foreground voxels that one shard adds to each of the patches that touch it."""

    patches: tuple[slice, ...]
    voxels: Counts


def shard_foreground(root: Path, part: Part, grid: Grid, number: int) -> Foreground:
    """Count the voxels where any channel is brighter than the item's dark end."""
    shard = part.layout.shards[number]
    # A tenth of the way up the robust range: the usual rule for telling tissue from air.
    ranges = np.array([channel.percentile([2, 98]) for channel in read_quantiles(root, part)])
    levels = (ranges[:, 0] + 0.1 * (ranges[:, 1] - ranges[:, 0])).astype(np.float32)

    # The patches' edges cut the shard into cells, so each voxel is counted once however patches overlap.
    patches, spans, edges = [], [], []
    for starts, side, run in zip(grid.starts(part.layout.extent), triple(grid.size), shard.slices(), strict=True):
        touching = slice(*np.searchsorted(starts, [run.start - side + 1, run.stop]).tolist())
        span = np.clip([starts[touching], starts[touching] + side], run.start, run.stop)
        patches.append(touching)
        spans.append(span)
        edges.append(np.unique(span))
    cells = np.zeros([len(axis) - 1 for axis in edges], np.int64)

    for box in shard.split(part.layout.tile(_BOX_VALUES)):
        values = np.empty((len(levels), *box.shape), np.float32)
        # A reader for each box unmaps the pages behind it, which keeps resident memory flat.
        VoxelReader(root).read(part, box.start, part.encoding.to_values(), values)
        bright = np.logical_or.reduce(values > levels[:, None, None, None])
        _add_to_cells(bright, *_cells_of(box, edges), edges[2] - box.start[2], cells)

    for axis, (span, cuts) in enumerate(zip(spans, edges, strict=True)):
        sums = np.insert(cells.cumsum(axis), 0, 0, axis)
        first, stop = np.searchsorted(cuts, span)
        cells = sums.take(stop, axis) - sums.take(first, axis)
    return Foreground(tuple(patches), cells)


def _cells_of(box: Box, edges: list[Counts]) -> tuple[Counts, Counts]:
    """The cell of each plane and of each row."""
    planes, rows = (
        np.searchsorted(cuts, np.arange(run.start, run.stop), "right") - 1
        for cuts, run in zip(edges[:2], box.slices(), strict=False)
    )
    return planes, rows


@kernel
def _add_to_cells(bright: NDArray[np.bool_], z_cells: Counts, y_cells: Counts, x_edges: Counts, cells: Counts) -> None:
    for z in range(len(z_cells)):
        for y in range(len(y_cells)):
            row = bright[z, y]
            for cell in range(len(x_edges) - 1):
                count = 0
                for x in range(x_edges[cell], x_edges[cell + 1]):
                    count += row[np.uint64(x)]
                cells[z_cells[z], y_cells[y], cell] += count


def measure_index(root: Path, part: Part, grid: Grid, points: Points | None, classes: int) -> ItemIndex:
    shards = [shard_foreground(root, part, grid, number) for number in range(len(part.shards))]
    return ItemIndex(foreground_shares(part, grid, shards), point_counts(part, grid, points, classes))


def foreground_shares(part: Part, grid: Grid, shards: list[Foreground]) -> NDArray[np.float32]:
    voxels = np.zeros([len(starts) for starts in grid.starts(part.layout.extent)], np.int64)
    for shard in shards:
        voxels[shard.patches] += shard.voxels
    return (voxels.ravel() / np.prod(grid.size, dtype=np.float64)).astype(np.float32)


def point_counts(part: Part, grid: Grid, points: Points | None, classes: int) -> NDArray[np.int32]:
    """For each patch and class, the points whose nearest voxel lies in the patch."""
    ndim = part.geometry.ndim
    starts = grid.starts(part.layout.extent)[-ndim:]
    # Each point lies in a block of patches: mark that block's corners, and running sums fill it in.
    marks = np.zeros([*(len(axis) + 1 for axis in starts), classes], np.int32)
    if points is not None:
        within = inside(points.coords, part.geometry.shape)
        bounds = [
            np.searchsorted(axis, [voxels - side, voxels], "right")
            for axis, voxels, side in zip(starts, nearest_voxels(points.coords[within]).T, grid.size, strict=True)
        ]
        for corner in np.ndindex((2,) * ndim):
            position = [bound[end] for bound, end in zip(bounds, corner, strict=True)]
            np.add.at(marks, (*position, points.classes[within]), (-1) ** sum(corner))
    for axis in range(ndim):
        marks.cumsum(axis, out=marks)
    return marks[(slice(-1),) * ndim].reshape(np.prod([len(axis) for axis in starts]), classes)
