"""What is known of each patch of a grid: its share of foreground, and its voxels and points of each class."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from patchwell.aliases import Integers
from patchwell.geometry import Box, Triple, ceil_div, round_up, triple
from patchwell.grid import Grid
from patchwell.points import inside, nearest_voxels
from patchwell.store.counting import count_above, count_in_patches
from patchwell.store.images import Image
from patchwell.store.layout import Layout
from patchwell.store.parts import Part
from patchwell.store.places import NOWHERE, Places
from patchwell.store.ragged import Columns, Ragged
from patchwell.store.voxels import VoxelReader

_BOX_VALUES = 2**19
# After this many, the tallies so far are joined and reported.
_REPORTED_VALUES = 2**21
# Unlike patches, cells don't overlap. One is small enough to be read for each sample that is drawn from it.
_CELLS: dict[int, Triple] = {3: (32, 32, 64), 2: (1, 256, 256)}


@dataclass(frozen=True, eq=False)
class VoxelIndex:
    """Each table has rows for each item. Patches are numbered within their item, in the order of `Grid.origins`."""

    # foreground
    patches: Ragged
    # patch, class, count: for the classes but 0 that a patch has.
    mask_counts: Ragged
    # cell, class, count: the same by cell, to draw a class's voxels from.
    mask_cells: Ragged

    @classmethod
    def joined(cls, pieces: Sequence[tuple[Integers, "VoxelIndex"]]) -> "VoxelIndex":
        """From pieces that each cover the items at some positions."""
        order = np.argsort(np.concatenate([items for items, _ in pieces]))
        tables = zip(*(vars(piece).values() for _, piece in pieces), strict=True)
        return cls(*(Ragged.joined(table).take(order) for table in tables))

    def take(self, items: Integers) -> "VoxelIndex":
        return VoxelIndex(*(table.take(items) for table in vars(self).values()))


@dataclass(frozen=True, eq=False)
class Tally:
    """What some boxes add to the index. Each array has a row for each entry, and the item's position first."""

    # item, patch, class, voxels
    counts: Integers
    # item, cell, class, voxels
    cells: Integers

    @classmethod
    def joined(cls, tallies: Sequence["Tally"]) -> "Tally":
        if len(tallies) == 1:
            return tallies[0]
        tables = zip(*(vars(one).values() for one in tallies), strict=True)
        return cls(*(_summed(np.concatenate(table)) for table in tables))

    def __len__(self) -> int:
        return len(self.counts) + len(self.cells)


def _summed(counts: Integers) -> Integers:
    """In order, with one row for each item, patch and class."""
    counts = counts[np.lexsort(counts.T[2::-1])]
    firsts = np.flatnonzero(np.diff(counts[:, :3], axis=0, prepend=-1).any(axis=1))
    return np.column_stack([counts[firsts, :3], np.add.reduceat(counts[:, 3], firsts)]) if len(counts) else counts


def indexed_parts(images: Places, masks: Places | None) -> Iterator[tuple[Part, Integers, Integers]]:
    """As `Places.by_part`, for what the index is made from: an item's mask, or else its image."""
    if masks:
        yield from masks.by_part()
        images = replace(images, part=np.where(masks.found, NOWHERE, images.part))
    yield from images.by_part()


def tally_shard(part: Part, rows: Integers, grid: Grid, tick: Callable[[int, int], None], number: int) -> Tally:
    """Count a mask's classes. Without a mask, class 1 is the voxels where any channel is above its threshold.

    `tick` is told the voxels read and the counts made since its last call.
    """
    done, tallies, reader, read = [], [], VoxelReader(), 0
    for item, row in enumerate(rows.tolist()):
        extent = part.extent(row)
        for box in _boxes(part, extent, number):
            tallies.append(_tally_box(reader, part, item, row, extent, box, grid))
            read += box.voxels
            if read * part.storage.channels >= _REPORTED_VALUES:
                tick(read, sum(map(len, tallies)))
                done.append(Tally.joined(tallies))
                tallies, read = [], 0
    tick(read, sum(map(len, tallies)))
    return Tally.joined(done + tallies)


def _boxes(part: Part, extent: Triple, number: int) -> Sequence[Box]:
    if isinstance(part, Image):
        return list(part.layout.shards[number].split(part.layout.tile(_BOX_VALUES)))
    storage, whole = part.storage, Box((0, 0, 0), extent)
    if whole.voxels * storage.channels <= _BOX_VALUES:
        return [whole]
    return list(whole.split(Layout(extent, storage.channels, storage.chunk, extent).tile(_BOX_VALUES)))


def _tally_box(reader: VoxelReader, part: Part, item: int, row: int, extent: Triple, box: Box, grid: Grid) -> Tally:
    if part.storage.is_mask:
        count = partial(count_in_patches, reader.class_ids(part, row, box))
    else:
        count = partial(count_above, reader.values(part, row, box), part.column("threshold")[row].astype(np.float32))

    def counted(grid: Grid, extent: Triple) -> Integers:
        starts, first, steps = _touching(grid, extent, box)
        found = count(starts, triple(grid.size))
        found[:, 2] = first + found[:, :3] @ steps
        found[:, 1] = item
        return found[:, 1:]

    counts, cell = counted(grid, extent), _CELLS[part.storage.ndim]
    if not part.storage.is_mask:
        return Tally(counts, counts[:0])
    return Tally(counts, counted(Grid(cell, cell), triple(map(round_up, extent, cell))))


def cell_box(mask: Part, row: int, number: int) -> Box:
    """Cells are numbered in C order, and cut short at the item's far edges."""
    cell, extent = _CELLS[mask.storage.ndim], mask.extent(row)
    start = np.multiply(np.unravel_index(number, triple(map(ceil_div, extent, cell))), cell)
    return Box(triple(start), triple(np.minimum(cell, extent - start)))


@lru_cache(maxsize=256)
def _touching(grid: Grid, extent: Triple, box: Box) -> tuple[tuple[Integers, Integers, Integers], int, Integers]:
    """Where the patches that touch a box start in it, the number of the first, and how numbers step along each axis."""
    every, starts, firsts = grid.starts(extent), [], []
    for axis, side, run in zip(every, triple(grid.size), box.slices(), strict=True):
        first, stop = np.searchsorted(axis, [run.start - side + 1, run.stop])
        starts.append(axis[first:stop] - run.start)
        firsts.append(first)
    steps = np.array([len(every[1]) * len(every[2]), len(every[2]), 1])
    return (starts[0], starts[1], starts[2]), int(steps @ firsts), steps


def index_of(part: Part, rows: Integers, grid: Grid, shards: Sequence[Tally]) -> VoxelIndex:
    tally = Tally.joined(shards)
    lengths = grid.counts(part.column("shape")[rows]).prod(axis=1)
    items, patches, _, voxels = tally.counts.T
    filled = np.bincount((lengths.cumsum() - lengths)[items] + patches, voxels, lengths.sum())
    return VoxelIndex(
        Ragged.of(lengths, foreground=(filled / math.prod(grid.size)).astype(np.float32)),
        _counts_table(tally.counts if part.storage.is_mask else tally.counts[:0], len(rows)),
        _counts_table(tally.cells, len(rows), "cell"),
    )


def _counts_table(counts: Integers, items: int, by: str = "patch") -> Ragged:
    columns: Columns = {
        by: counts[:, 1].astype(np.int32),
        "class": counts[:, 2].astype(np.uint16),
        "count": counts[:, 3],
    }
    return Ragged.of(np.bincount(counts[:, 0], minlength=items), **columns)


def point_counts(points: Ragged, shapes: Integers, grid: Grid) -> Ragged:
    """For each patch and class, the points whose nearest voxel lies in the patch."""
    coords, items = points.columns["coords"], points.owners
    within = inside(coords, shapes[items])
    items, voxels, classes = items[within], nearest_voxels(coords[within]), points.columns["classes"][within]
    lasts, counts = grid.last_origins(shapes[items]), grid.counts(shapes[items])
    # Along each axis, a point lies in a run of patches. The last one starts early, at the item's edge.
    firsts = np.minimum(np.maximum((voxels - grid.size) // grid.stride + 1, 0), counts - 1)
    stops = np.where(voxels >= lasts, counts, voxels // grid.stride + 1)
    which, patches = np.arange(len(items)), np.zeros(len(items), np.int64)
    for axis in range(len(grid.size)):
        runs = (stops - firsts)[which, axis]
        which, patches = np.repeat(which, runs), np.repeat(patches, runs)
        along = np.arange(len(which)) - np.repeat(runs.cumsum() - runs, runs)
        patches = patches * counts[which, axis] + firsts[which, axis] + along
    return _counts_table(
        _summed(np.column_stack([items[which], patches, classes[which], np.ones_like(which)])), len(shapes)
    )
