"""The patch index on any grid. That of the dataset's own grid is stored, and any other is measured from the voxels."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.kinds import Kind
from patchwell.core.space.geometry import triple
from patchwell.core.space.grid import Grid
from patchwell.reader.index_readers import mark_foreground
from patchwell.reader.indexing import index_of, indexed_parts, tally_shard
from patchwell.reader.kernels.counting import Cells, count_marked
from patchwell.store.locations import ItemLocations
from patchwell.store.tables.patch_index import ClassCounts, VoxelIndex, point_counts
from patchwell.store.versions import Version


def index_table(version: Version, rows: Integers, grid: Grid) -> NDArray[np.void]:
    """Return the structured array that `Dataset.patch_index` gives, with a record for each patch of these items.

    Its `counts` field holds the voxels of each class if the dataset has masks, and otherwise the points. A dataset
    with both has the points in a further field, `points`.
    """
    has_masks = version.has(Kind.MASK)
    has_points = version.has(Kind.POINTS)
    index = voxel_index(version, rows, grid)
    shapes = version.shapes[rows]
    first_patches = index.patches.start

    per_class = (len(version.classes),)
    fields: list[Any] = [
        ("item", "i8"),
        ("origin", "i8", (len(grid.size),)),
        ("foreground", "f4"),
        ("counts", "i8", per_class),
    ]
    if has_masks and has_points:
        fields.append(("points", "i8", per_class))
    table = np.zeros(first_patches[-1], fields)
    table["item"] = index.patches.owners
    table["origin"] = grid.all_origins(shapes)
    table["foreground"] = index.foreground

    if has_masks:
        _fill_counts(table["counts"], first_patches, index.mask_counts)
        # The background isn't stored. It is the rest of the patch, unless the item has no mask.
        patch_voxels = np.minimum(shapes, grid.size).prod(axis=1)
        labelled_voxels = np.where(version.masks.found[rows], patch_voxels, 0)
        table["counts"][:, 0] = labelled_voxels[table["item"]] - table["counts"].sum(axis=1)
    if has_points:
        field = "points" if has_masks else "counts"
        _fill_counts(table[field], first_patches, _point_counts(version, rows, grid))
    return table


def _fill_counts(by_patch_and_class: Integers, first_patches: Integers, counts: ClassCounts) -> None:
    by_patch_and_class[first_patches[counts.owners] + counts.numbers, counts.classes] = counts.counts


def _point_counts(version: Version, rows: Integers, grid: Grid) -> ClassCounts:
    if grid == version.grid:
        return version.point_counts.take(rows)
    return point_counts(version.all_points.take(rows), version.shapes[rows], grid)


def voxel_index(version: Version, rows: Integers, grid: Grid) -> VoxelIndex:
    """Return the index of these items. An item's foreground is what its mask labels, if it has a mask."""
    if grid == version.grid:
        return version.index.take(rows)
    return _measure_index(version.images.take(rows), version.masks.take(rows), grid)


def image_foreground(version: Version, row: int, grid: Grid) -> NDArray[np.float32]:
    """Return the fraction of each of an item's patches that is foreground, whatever its mask says."""
    if grid == version.grid and version.masks.at(row) is None:
        return version.index.patches[row][0]
    return _measure_index(version.images.take(np.array([row])), None, grid).foreground


def array_foreground(values: NDArray[np.float32], thresholds: Floats, is_dark: bool, grid: Grid) -> NDArray[np.float32]:
    """Return what `image_foreground` does, for (c, z, y, x) values in memory and a threshold for each channel."""
    size = triple(grid.size)
    extent = triple(values.shape[1:])
    z_starts, y_starts, x_starts = grid.starts(extent)
    cells = Cells.of((z_starts, y_starts, x_starts), size, extent)
    voxels = count_marked(mark_foreground(values, thresholds, is_dark)[None], cells)
    return (voxels / math.prod(size)).astype(np.float32).ravel()


def _measure_index(images: ItemLocations, masks: ItemLocations | None, grid: Grid) -> VoxelIndex:
    pieces = []
    for part, items, rows in indexed_parts(images, masks):
        tallies = [tally_shard(part, rows, grid, lambda *_: None, shard) for shard in range(part.piece_count)]
        pieces.append((items, index_of(part, rows, grid, tallies)))
    return VoxelIndex.joined(pieces)
