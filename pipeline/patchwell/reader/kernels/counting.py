"""The compiled loops behind the patch index.

They make no arrays and use none of NumPy's functions, which would take numba seconds to compile.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Booleans, Integers
from patchwell.core.compiled import inner, kernel
from patchwell.core.space.geometry import Triple

# One array for each of z, y and x.
ByAxis = tuple[Integers, Integers, Integers]


class Cells(NamedTuple):
    """How the edges of some patches cut a box into cells. Those are counted first, so that each voxel is read once.

    Attributes:
        edges: Where the cells start, and where the last one ends.
        spans: For each patch, its first cell and the one after its last.
    """

    edges: ByAxis
    spans: ByAxis

    @classmethod
    def of(cls, starts: ByAxis, size: Triple, shape: Triple) -> "Cells":
        """Cut a box of this shape by the patches that have these starts, counted from its first voxel."""
        edges = []
        spans = []
        for axis_starts, side, length in zip(starts, size, shape, strict=True):
            ends = np.clip(axis_starts[:, None] + (0, side), 0, length)
            edges.append(np.unique(ends))
            spans.append(np.searchsorted(edges[-1], ends))
        return cls((edges[0], edges[1], edges[2]), (spans[0], spans[1], spans[2]))

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of cells along each axis."""
        return tuple(max(len(edges) - 1, 0) for edges in self.edges)


def count_marked(marks: Booleans, cells: Cells) -> Integers:
    """Count the marked voxels in an (item, z, y, x) array, for each item and each patch along z, y and x."""
    counts = np.zeros((len(marks), *(count + 1 for count in cells.shape)), np.int64)
    columns = np.zeros(marks.shape[-1], np.int32)
    _count_marks(np.ascontiguousarray(marks).view(np.uint8), *cells.edges, columns, counts)
    # Along one axis after another, a patch's count is the difference of two running sums.
    for axis, spans in enumerate(cells.spans, 1):
        counts = counts.cumsum(axis)
        counts = counts.take(spans[:, 1], axis) - counts.take(spans[:, 0], axis)
    return counts


@kernel
def _count_marks(
    marks: NDArray[np.uint8],
    z_edges: Integers,
    y_edges: Integers,
    x_edges: Integers,
    columns: NDArray[np.int32],
    counts: Integers,
) -> None:
    """Write each cell's count to `counts`, one place further along every axis. `columns` is scratch space."""
    for item in range(len(marks)):
        for z in range(1, len(z_edges)):
            for y in range(1, len(y_edges)):
                for column in range(len(columns)):
                    columns[column] = 0
                for plane in range(z_edges[z - 1], z_edges[z]):
                    for row in range(y_edges[y - 1], y_edges[y]):
                        for column in range(len(columns)):
                            columns[column] += marks[item, np.uint64(plane), np.uint64(row), column]
                for x in range(1, len(x_edges)):
                    count = 0
                    for column in range(x_edges[x - 1], x_edges[x]):
                        count += columns[np.uint64(column)]
                    counts[item, z, y, x] = count


def count_in_patches(ids: NDArray[np.int32], cells: Cells) -> Integers:
    """Count the voxels of each class but 0 that each patch has in a box of class ids.

    Returns:
        Rows of (z, y, x, class, voxels) in order, in which z, y and x are the patch's positions in `cells.spans`.
    """
    highest = int(ids.max())
    # The voxels of each class so far, and a list of the classes that have any, so that only those need resetting.
    tally = np.zeros(highest + 1, np.int64)
    seen = np.zeros(highest + 1, np.int64)
    # The (class, voxels) pairs of all cells, and where each cell's pairs start.
    cell_count = math.prod(cells.shape)
    pairs = np.empty((min(cell_count * highest, ids.size), 2), np.int64)
    pair_starts = np.zeros(cell_count + 1, np.int64)
    _count_cells(ids, *cells.edges, tally, seen, pairs, pair_starts)

    _, height, width = cells.shape
    of_cells = (pairs, pair_starts, height, width, *cells.spans, tally, seen)
    # The first pass only finds how many rows there are.
    counts = np.empty((_sum_cells(*of_cells, np.empty((0, 5), np.int64)), 5), np.int64)
    _sum_cells(*of_cells, counts)
    return counts[np.lexsort(counts.T[3::-1])] if highest > 1 else counts


@kernel
def _count_cells(
    ids: NDArray[np.int32],
    z_edges: Integers,
    y_edges: Integers,
    x_edges: Integers,
    tally: Integers,
    seen: Integers,
    pairs: Integers,
    pair_starts: Integers,
) -> None:
    cell = 0
    pair = 0
    for z in range(1, len(z_edges)):
        for y in range(1, len(y_edges)):
            for x in range(1, len(x_edges)):
                classes = 0
                for plane in range(z_edges[z - 1], z_edges[z]):
                    for row in range(y_edges[y - 1], y_edges[y]):
                        classes = _add_run(ids[plane, row, x_edges[x - 1] : x_edges[x]], tally, seen, classes)
                for number in range(classes):
                    pairs[pair, 0] = seen[number]
                    pairs[pair, 1] = tally[seen[number]]
                    tally[seen[number]] = 0
                    pair += 1
                cell += 1
                pair_starts[cell] = pair


@kernel
def _sum_cells(
    pairs: Integers,
    pair_starts: Integers,
    height: int,
    width: int,
    z_spans: Integers,
    y_spans: Integers,
    x_spans: Integers,
    tally: Integers,
    seen: Integers,
    counts: Integers,
) -> int:
    """Fill in as many rows as `counts` has room for, and return how many there are."""
    rows = 0
    for z in range(len(z_spans)):
        for y in range(len(y_spans)):
            for x in range(len(x_spans)):
                classes = 0
                for cell_z in range(z_spans[z, 0], z_spans[z, 1]):
                    for cell_y in range(y_spans[y, 0], y_spans[y, 1]):
                        first = (cell_z * height + cell_y) * width
                        for pair in range(pair_starts[first + x_spans[x, 0]], pair_starts[first + x_spans[x, 1]]):
                            classes = _add(pairs[pair, 0], pairs[pair, 1], tally, seen, classes)
                for number in range(classes):
                    if rows < len(counts):
                        counts[rows, 0] = z
                        counts[rows, 1] = y
                        counts[rows, 2] = x
                        counts[rows, 3] = seen[number]
                        counts[rows, 4] = tally[seen[number]]
                    tally[seen[number]] = 0
                    rows += 1
    return rows


@inner
def _add(class_id: int | np.int64, voxels: int, tally: Integers, seen: Integers, classes: int) -> int:
    """Add voxels to a class's tally. `classes` is how many are listed in `seen`, and the new number is returned."""
    seen[classes] = class_id
    is_new = tally[class_id] == 0
    tally[class_id] += voxels
    return classes + int(is_new)


@inner
def _add_run(ids: NDArray[np.int32], tally: Integers, seen: Integers, classes: int) -> int:
    """Add a run of class ids, as `_add` does one."""
    # This first loop vectorises, and settles the usual run, which has one class at most beside the background.
    labelled = 0
    total = 0
    highest = 0
    for x in range(len(ids)):
        labelled += ids[x] != 0
        total += ids[x]
        highest = max(highest, ids[x])
    if not labelled:
        return classes
    if total == labelled * highest:
        return _add(np.int64(highest), labelled, tally, seen, classes)
    # Where classes meet, each still comes in stretches, which are added whole.
    start = 0
    for stop in range(1, len(ids) + 1):
        if stop == len(ids) or ids[stop] != ids[start]:
            if ids[start]:
                classes = _add(np.int64(ids[start]), stop - start, tally, seen, classes)
            start = stop
    return classes


@kernel
def nth_voxel(ids: NDArray[np.int32], class_id: int, fraction: float) -> int:
    """Return the flat position of the voxel that is this fraction of the way through a class's, or -1 if none is."""
    flat = ids.reshape(-1)
    count = 0
    for position in range(len(flat)):
        count += flat[position] == class_id
    to_pass = int(fraction * count)
    for position in range(len(flat)):
        to_pass -= flat[position] == class_id
        if to_pass < 0:
            return position
    return -1
