"""The compiled loops behind the patch index."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.compiled import kernel
from patchwell.store.ragged import Integers

Spans = tuple[Integers, Integers, Integers]

_GOLDEN = 0.6180339887498949


@kernel
def count_in_patches(ids: NDArray[np.int32], starts: Spans, size: tuple[int, int, int]) -> Integers:
    """Rows of (z, y, x, class, voxels) for each patch and class but 0 in a box of class ids.

    `starts` are the patches' first voxels along each axis, relative to the box, and z, y and x count them.
    Their edges cut the box into cells, so each voxel is read once however the patches overlap.
    """
    edges = [np.unique(np.clip(np.append(starts[at], starts[at] + size[at]), 0, ids.shape[at])) for at in range(3)]
    tally, seen = np.zeros(ids.max() + 1, np.int64), np.zeros(ids.max() + 1, np.int64)
    cells = (len(edges[0]) - 1, len(edges[1]) - 1, len(edges[2]) - 1)
    ends, held = [0], [(0, 0) for _ in range(0)]
    for z, y, x in np.ndindex(cells):
        kinds = 0
        for plane in range(edges[0][z], edges[0][z + 1]):
            for row in range(edges[1][y], edges[1][y + 1]):
                kinds = _add_run(ids[plane, row, edges[2][x] : edges[2][x + 1]], tally, seen, kinds)
        for kind in seen[:kinds]:
            held.append((kind, tally[kind]))
            tally[kind] = 0
        ends.append(len(held))

    firsts = [np.searchsorted(edges[at], np.maximum(starts[at], 0)) for at in range(3)]
    stops = [np.searchsorted(edges[at], np.minimum(starts[at] + size[at], ids.shape[at])) for at in range(3)]
    found = [0 for _ in range(0)]
    for z, y, x in np.ndindex(len(starts[0]), len(starts[1]), len(starts[2])):
        kinds = 0
        for layer in range(firsts[0][z], stops[0][z]):
            for line in range(firsts[1][y], stops[1][y]):
                zero = (layer * cells[1] + line) * cells[2]
                for entry in range(ends[zero + firsts[2][x]], ends[zero + stops[2][x]]):
                    kinds = _add(held[entry][0], held[entry][1], tally, seen, kinds)
        for kind in np.sort(seen[:kinds]):
            found.extend((z, y, x, kind, tally[kind]))
            tally[kind] = 0
    return np.array(found).reshape(-1, 5)


@kernel
def _add(kind: int, voxels: int, tally: Integers, seen: Integers, kinds: int) -> int:
    seen[kinds] = kind
    is_new = tally[kind] == 0
    tally[kind] += voxels
    return kinds + int(is_new)


@kernel
def _add_run(ids: NDArray[np.int32], tally: Integers, seen: Integers, kinds: int) -> int:
    # This first loop vectorises, and settles the usual run, which has one class at most beside the background.
    filled, total, highest = 0, 0, 0
    for at in range(len(ids)):
        filled += ids[at] != 0
        total += ids[at]
        highest = max(highest, ids[at])
    if filled and total == filled * highest:
        return _add(highest, filled, tally, seen, kinds)
    for at in range(len(ids) if filled else 0):
        if ids[at]:
            kinds = _add(ids[at], 1, tally, seen, kinds)
    return kinds


@kernel
def sample_voxels(ids: NDArray[np.int32], quota: int) -> tuple[Integers, NDArray[Any], NDArray[np.float32]]:
    """About `quota` flat positions, shared equally among the classes but 0, with at least one of each.

    Each class's voxels are cut into equal stretches, and one of each stands for it. Also returns their classes,
    and the number of voxels that each stands for.
    """
    flat = ids.reshape(-1)
    counts = np.zeros(flat.max() + 1, np.int64)
    for kind in flat:
        if kind:
            counts[kind] += 1
    wanted = np.minimum(counts, max(quota // max(int(np.count_nonzero(counts)), 1), 1))
    passed, taken, positions = np.zeros_like(counts), np.zeros_like(counts), np.empty(wanted.sum(), np.int64)
    due, firsts = counts // np.maximum(2 * wanted, 1), np.cumsum(wanted) - wanted
    for position, kind in enumerate(flat):
        if kind:
            if passed[kind] >= due[kind] and taken[kind] < wanted[kind]:
                positions[firsts[kind] + taken[kind]] = position
                taken[kind] += 1
                # The same place in every stretch would line the samples up along a box's edge.
                due[kind] = int((taken[kind] + taken[kind] * _GOLDEN % 1) * counts[kind] / wanted[kind])
            passed[kind] += 1
    classes = flat[positions]
    return positions, classes, (counts[classes] / wanted[classes]).astype(np.float32)
