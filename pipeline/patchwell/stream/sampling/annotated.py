"""Keeping samplers to where labels hold, in items that are only partly annotated."""

import math
from dataclasses import dataclass, replace

import numpy as np

from patchwell.core.arrays import Booleans, Floats, Integers
from patchwell.core.kinds import Kind
from patchwell.core.messages import counted
from patchwell.core.space.geometry import ceil_div, triple
from patchwell.core.space.grid import Grid
from patchwell.core.space.points import nearest_voxels, with_z
from patchwell.errors import OptionError
from patchwell.reader.kernels.counting import nth_voxel
from patchwell.store.tables.mask_traits import MaskFlag
from patchwell.store.tables.patch_index import CELLS, cell_box
from patchwell.stream.normalisation.normaliser import Place
from patchwell.stream.sampling.rng import RngStream, SampleRng
from patchwell.stream.sampling.samplers import Locations, RandomSampler
from patchwell.stream.selecting.selection import Selection


@dataclass(frozen=True, eq=False)
class _Cells:
    """The cells of one item that have annotated voxels."""

    numbers: Integers
    # The running sum of those voxels.
    totals: Integers
    # The (cells, 2, ndim) corners of the box around them.
    boxes: Integers


@dataclass(frozen=True, eq=False)
class Annotated:
    """Where the partly annotated items are annotated. Finding that takes one pass over their masks."""

    selection: Selection
    by_item: dict[int, _Cells]

    @classmethod
    def of(cls, selection: Selection, usable: Booleans) -> "Annotated | None":
        """None if every usable item is annotated throughout."""
        is_partial = usable & selection.version.mask_traits.have(MaskFlag.UNANNOTATED)[selection.rows]
        if not is_partial.any():
            return None
        return cls(selection, {item: _find_cells(selection, item) for item in np.flatnonzero(is_partial).tolist()})

    @property
    def fractions(self) -> Floats:
        """How much of each item is annotated."""
        fractions = np.ones(len(self.selection.rows))
        shapes = self.selection.version.shapes[self.selection.rows]
        for item, cells in self.by_item.items():
            fractions[item] = cells.totals[-1:].sum() / math.prod(shapes[item].tolist())
        return fractions

    def without_blank_items(self, usable: Booleans) -> Booleans:
        """Leave out the items that have no annotated voxel. Raises `OptionError` if that is all."""
        is_blank: Booleans = self.fractions == 0
        if not (usable & ~is_blank).any():
            raise OptionError(f"{self.selection.version.root}: no voxel of these items is annotated")
        if is_blank.any():
            left_out = counted(int(is_blank.sum()), "item")
            self.selection.warn(f"{left_out} without an annotated voxel left out: {self.selection.names(is_blank)}")
        return usable & ~is_blank

    def patches_of(self, item: int, grid: Grid) -> Booleans:
        """Which of a grid's patches in one of these items reach what is annotated."""
        shape = self.selection.shapes_of(np.array([item]))[0]
        boxes = self.by_item[item].boxes / self._steps(item)
        starts = grid.starts(triple(shape))[-len(shape) :]
        ends = [along + side for along, side in zip(starts, grid.size, strict=True)]
        firsts = [np.searchsorted(along, boxes[:, 0, axis], "right") for axis, along in enumerate(ends)]
        stops = [np.searchsorted(along, boxes[:, 1, axis]) for axis, along in enumerate(starts)]
        reaches = np.zeros(list(map(len, starts)), bool)
        for first, stop in zip(np.transpose(firsts).tolist(), np.transpose(stops).tolist(), strict=True):
            reaches[*map(slice, first, stop)] = True
        return reaches.ravel()

    def holds(self, items: Integers, coords: Floats) -> Booleans:
        """Which points, on the stored grid, lie on an annotated voxel."""
        holds = np.ones(len(items), bool)
        voxels = with_z(nearest_voxels(coords), 0)
        in_question = np.flatnonzero(np.isin(items, list(self.by_item)))
        cells = np.column_stack([items, voxels // CELLS[self.selection.ndim]])[in_question]
        _, groups, counts = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
        for points in np.split(in_question[np.argsort(groups.ravel(), kind="stable")], counts.cumsum())[:-1]:
            mask, row = _mask_of(self.selection, items[points[0]])
            grid = tuple(map(ceil_div, mask.extent(row), CELLS[self.selection.ndim]))
            box = cell_box(mask, row, int(np.ravel_multi_index(voxels[points[0]] // CELLS[self.selection.ndim], grid)))
            holds[points] = self.selection.reader.class_ids(mask, row, box)[*(voxels[points] - box.start).T] >= 0
        return holds

    def voxel_of(self, item: int, fraction: float) -> Floats:
        """The annotated voxel that is this fraction of the way through an item's, on the grid that it is served on."""
        cells = self.by_item[item]
        drawn = fraction * cells.totals[-1]
        cell = np.searchsorted(cells.totals, drawn, "right")
        before = cells.totals[cell - 1] if cell else 0
        mask, row = _mask_of(self.selection, item)
        box = cell_box(mask, row, cells.numbers[cell])
        is_annotated = (self.selection.reader.class_ids(mask, row, box) >= 0).astype(np.int32)
        position = nth_voxel(is_annotated, 1, (drawn - before) / (cells.totals[cell] - before))
        voxel = np.add(np.unravel_index(position, box.shape), box.start)[-self.selection.ndim :]
        return np.asarray(voxel / self._steps(item))

    def _steps(self, item: int) -> Floats | float:
        return self.selection.respacing.steps[item] if self.selection.respacing else 1.0


def items_with_annotation(selection: Selection, usable: Booleans) -> Booleans:
    """As `Annotated.without_blank_items`. A mask that has a class in the index needn't be read for that."""
    if not selection.version.mask_traits.have(MaskFlag.UNANNOTATED).any():
        return usable
    has_a_class = selection.version.index.mask_cells.lengths[selection.rows] > 0
    annotated = Annotated.of(selection, usable & ~has_a_class)
    return annotated.without_blank_items(usable) if annotated else usable


def _mask_of(selection: Selection, item: int) -> Place:
    return selection.version.places(Kind.MASK)[int(selection.rows[item])]


def _find_cells(selection: Selection, item: int) -> _Cells:
    mask, row = _mask_of(selection, item)
    numbers = []
    counts = []
    boxes = []
    for number in range(math.prod(map(ceil_div, mask.extent(row), CELLS[selection.ndim]))):
        box = cell_box(mask, row, number)
        is_annotated = selection.reader.class_ids(mask, row, box) >= 0
        if is_annotated.any():
            along = [np.flatnonzero(is_annotated.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
            numbers.append(number)
            counts.append(np.count_nonzero(is_annotated))
            boxes.append(np.transpose([(held[0], held[-1] + 1) for held in along]) + box.start)
    corners = np.array(boxes, np.int64).reshape(-1, 2, 3)[..., -selection.ndim :]
    return _Cells(np.array(numbers, np.int64), np.cumsum(counts, dtype=np.int64), corners)


@dataclass(frozen=True, eq=False)
class AnnotatedSampler(RandomSampler):
    """As `RandomSampler`, but a patch of a partly annotated item lies anywhere around one of its annotated voxels."""

    annotated: Annotated
    size: tuple[int, ...]

    def place(self, rng: SampleRng) -> Locations:
        anywhere = super().place(rng)
        anchors = np.full(anywhere.origins.shape, np.nan)
        fractions = rng.uniform(RngStream.ANNOTATED)[:, 0]
        for sample, item in enumerate(anywhere.items.tolist()):
            if item in self.annotated.by_item:
                anchors[sample] = self.annotated.voxel_of(item, fractions[sample])
        in_patch = rng.below(RngStream.JITTER, [self.size])
        around = np.clip(nearest_voxels(np.nan_to_num(anchors)) - in_patch, 0, self.bounds.last[anywhere.items])
        return replace(anywhere, origins=np.where(np.isnan(anchors), anywhere.origins, around), anchors=anchors)
