"""Making the patch index: how much foreground, and how much of each class, lies in each patch of a grid.

A shard is read box by box, in bounded memory. Each box gives a `Tally`, and the tallies of a part add up to its index.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Booleans, Integers
from patchwell.core.space.geometry import Box, Triple, round_up, triple
from patchwell.core.space.grid import Grid
from patchwell.formats.arrays.regions import piece_shape
from patchwell.reader.index_readers import CodeReader, ValueReader
from patchwell.reader.kernels.counting import Cells, count_in_patches, count_marked
from patchwell.reader.stored_boxes import has_plain_codes
from patchwell.store.links.blocks import DecodedBlocks
from patchwell.store.locations import NOWHERE, ItemLocations
from patchwell.store.parts.image import Image
from patchwell.store.parts.layout import Layout
from patchwell.store.parts.part import Part
from patchwell.store.tables.patch_index import CELLS, VoxelIndex, counts_table, summed
from patchwell.store.tables.ragged import Ragged

# The most values that are read at a time.
BOX_VALUES = 2**19
# After this many values, the tallies so far are joined and progress is reported.
_REPORTED_VALUES = 2**21


@dataclass(frozen=True, eq=False)
class Tally:
    """What some boxes add to the index. An item is given by its position among the rows being indexed."""

    # Rows of (item, patch, class, voxels).
    counts: Integers
    # Rows of (item, cell, class, voxels). The cells are a fixed grid by which a mask's classes are found again.
    cells: Integers

    @classmethod
    def joined(cls, tallies: Sequence["Tally"]) -> "Tally":
        """Add tallies up."""
        if len(tallies) == 1:
            return tallies[0]
        return cls(
            counts=summed(np.concatenate([tally.counts for tally in tallies])),
            cells=summed(np.concatenate([tally.cells for tally in tallies])),
        )

    def __len__(self) -> int:
        return len(self.counts) + len(self.cells)


@dataclass(frozen=True, eq=False)
class _TouchedPatches:
    """The patches of a grid that touch a box."""

    cells: Cells
    # The first one's number in the whole grid, and how the numbers step along z, y and x.
    first: int
    strides: Integers


def indexed_parts(images: ItemLocations, masks: ItemLocations | None) -> Iterator[tuple[Part, Integers, Integers]]:
    """Group what the index is made from as `ItemLocations.by_part` does: each item's mask, or else its image."""
    if masks:
        yield from masks.by_part()
        images = replace(images, part=np.where(masks.found, NOWHERE, images.part))
    yield from images.by_part()


def tally_shard(
    part: Part, rows: Integers, grid: Grid, report_progress: Callable[[int, int], None], number: int
) -> Tally:
    """Count a mask's classes in one shard. In an image, class 1 is the foreground.

    Args:
        part: The masks or images.
        rows: Which of its items to count.
        grid: The patches to count in.
        report_progress: Is told the voxels read and the counts made since its last call.
        number: Which of the part's shards to read.
    """
    reader = CodeReader(part, number) if has_plain_codes(part) else ValueReader(part)
    reported = []
    unreported = []
    voxels = 0
    for item, run in _runs_of_rows(part, rows, are_joined=has_plain_codes(part) and not part.storage.is_mask):
        extent = part.extent(run.start)
        for box in _boxes(part, extent, number):
            if part.storage.is_mask:
                tally = tally_classes(reader.class_ids(run.start, box), item=item, extent=extent, box=box, grid=grid)
            else:
                tally = _tally_foreground(reader.foreground(run, box), item=item, extent=extent, box=box, grid=grid)
            unreported.append(tally)
            voxels += len(run) * box.voxels
            if voxels * part.storage.channels >= _REPORTED_VALUES:
                report_progress(voxels, sum(map(len, unreported)))
                reported.append(Tally.joined(unreported))
                unreported = []
                voxels = 0
    report_progress(voxels, sum(map(len, unreported)))
    return Tally.joined(reported + unreported)


def index_of(part: Part, rows: Integers, grid: Grid, shards: Sequence[Tally]) -> VoxelIndex:
    """Make the index of some of a part's items from the tallies of all its shards."""
    tally = Tally.joined(shards)
    patches_per_item = grid.counts(part.shapes[rows]).prod(axis=1)
    first_patches = patches_per_item.cumsum() - patches_per_item
    items, patches, _, voxels = tally.counts.T
    foreground_voxels = np.bincount(first_patches[items] + patches, voxels, patches_per_item.sum())
    foreground = (foreground_voxels / math.prod(grid.size)).astype(np.float32)
    # An image's foreground is no class.
    class_counts = tally.counts if part.storage.is_mask else tally.counts[:0]
    return VoxelIndex(
        Ragged.of(patches_per_item, foreground=foreground),
        counts_table(class_counts, len(rows)),
        counts_table(tally.cells, len(rows), "cell"),
    )


def _boxes(part: Part, extent: Triple, number: int) -> Sequence[Box]:
    """Split what an item has in a shard into boxes of whole chunks."""
    if isinstance(part, Image) and part.links:
        shard = part.layout.shards[number]
        voxels = BOX_VALUES // part.storage.channels
        piece = piece_shape(part.links.open(0, DecodedBlocks(0)).source_chunk, shard.shape, voxels)
        return [box for chunks in shard.split(piece) for box in chunks.split(piece_shape((1, 1, 1), piece, voxels))]
    if isinstance(part, Image):
        return list(part.layout.shards[number].split(part.layout.tile(BOX_VALUES)))
    storage = part.storage
    whole = Box((0, 0, 0), extent)
    if whole.voxels * storage.channels <= BOX_VALUES:
        return [whole]
    return list(whole.split(Layout(extent, storage.channels, storage.chunk, extent).tile(BOX_VALUES)))


def _runs_of_rows(part: Part, rows: Integers, *, are_joined: bool) -> Iterator[tuple[int, range]]:
    """Yield rows that follow each other, have one shape and together fit in a box, each with its first's position."""
    shapes = part.shapes[rows]
    is_break = (np.diff(rows) != 1) | (shapes[1:] != shapes[:-1]).any(axis=1) | (not are_joined)
    for first, stop in pairwise([0, *(np.flatnonzero(is_break) + 1).tolist(), len(rows)]):
        row = int(rows[first])
        padded_values = part.storage.channels * math.prod(map(round_up, part.extent(row), part.storage.chunk))
        step = max(BOX_VALUES // padded_values, 1)
        for offset in range(0, stop - first, step):
            yield first + offset, range(row + offset, row + min(offset + step, stop - first))


def _tally_foreground(marks: Booleans, *, item: int, extent: Triple, box: Box, grid: Grid) -> Tally:
    """Count the (item, z, y, x) foreground in one box of the items from `item` on."""
    touched = _touched_patches(grid, extent, box)
    voxels = count_marked(marks, touched.cells)
    offsets, *positions = places = voxels.nonzero()
    counts = np.ones((len(offsets), 4), np.int64)
    counts[:, 0] = item + offsets
    counts[:, 1] = touched.first + touched.strides @ positions
    counts[:, 3] = voxels[places]
    return Tally(counts=counts, cells=counts[:0])


def tally_classes(ids: NDArray[np.int32], *, item: int, extent: Triple, box: Box, grid: Grid) -> Tally:
    """Count the (z, y, x) class ids that lie in one box of a mask. Unannotated voxels count as no class."""
    ids = np.maximum(ids, 0) if ids.min() < 0 else np.ascontiguousarray(ids)
    cell = CELLS[len(grid.size)]
    padded_extent = triple(map(round_up, extent, cell))
    return Tally(
        counts=_count_by_patch(ids, item, grid, extent, box),
        cells=_count_by_patch(ids, item, Grid(cell, cell), padded_extent, box),
    )


def _count_by_patch(ids: NDArray[np.int32], item: int, grid: Grid, extent: Triple, box: Box) -> Integers:
    """Count the class ids in a box, as rows of (item, patch, class, voxels)."""
    touched = _touched_patches(grid, extent, box)
    rows = count_in_patches(ids, touched.cells)
    rows[:, 2] = touched.first + rows[:, :3] @ touched.strides
    rows[:, 1] = item
    return rows[:, 1:]


# The items of a pack mostly have one shape.
@lru_cache(maxsize=256)
def _touched_patches(grid: Grid, extent: Triple, box: Box) -> _TouchedPatches:
    all_starts = grid.starts(extent)
    starts = []
    firsts = []
    for axis_starts, side, run in zip(all_starts, triple(grid.size), box.slices(), strict=True):
        first, stop = np.searchsorted(axis_starts, [run.start - side + 1, run.stop])
        starts.append(axis_starts[first:stop] - run.start)
        firsts.append(first)
    strides = np.array([len(all_starts[1]) * len(all_starts[2]), len(all_starts[2]), 1])
    cells = Cells.of((starts[0], starts[1], starts[2]), triple(grid.size), box.shape)
    return _TouchedPatches(cells=cells, first=int(strides @ firsts), strides=strides)
