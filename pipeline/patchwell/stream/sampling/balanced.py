"""Drawing classes by weight, however rare they are."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Booleans, Floats, Integers
from patchwell.core.kinds import Kind
from patchwell.core.messages import shown, some, suggestion
from patchwell.core.space.points import inside, nearest_voxels
from patchwell.errors import DatasetError, OptionError
from patchwell.reader.kernels.counting import nth_voxel
from patchwell.store.tables.label_vectors import NONE
from patchwell.store.tables.patch_index import cell_box
from patchwell.stream.sampling.rng import RngStream, SampleRng
from patchwell.stream.sampling.samplers import Locations, OriginBounds, RandomSampler
from patchwell.stream.selecting.selection import Selection

Weights = Mapping[str, float] | Mapping[int, float]

# In place of a cell's number: the candidate is a point or a whole item.
_NO_CELL = -1
# The weights of all classes must add up to a finite number.
_MOST_WEIGHT = 1e300


@dataclass(frozen=True)
class Candidates:
    """All that can be drawn for a class: points, cells of masks, or whole items. Each array has a row for each."""

    # The class names, by id.
    names: tuple[str, ...]
    classes: Integers
    items: Integers
    # For a cell, its voxels of the class. Else 1. `weighed` multiplies that.
    sizes: NDArray[Any]
    # A cell's number in its item.
    cells: Integers
    # A point's coordinates.
    coords: Floats

    @classmethod
    def of_voxels(cls, selection: Selection, usable: Booleans) -> "Candidates":
        """The cells of the usable items' masks, and the points inside those items."""
        version = selection.version
        cells = version.index.mask_cells.take(selection.rows)
        no_coords = np.zeros((cells.row_count, selection.ndim), np.float32)
        columns: list[NDArray[Any]] = [cells.owners, cells.numbers, cells.classes, cells.counts, no_coords]
        if version.has(Kind.POINTS):
            points = version.all_points.take(selection.rows)
            kept = inside(points.coords, version.shapes[selection.rows][points.owners])
            ones = np.ones(kept.sum(), np.int32)
            of_points = [points.owners[kept], ones * _NO_CELL, points.classes[kept], ones, points.coords[kept]]
            columns = [np.concatenate(pair) for pair in zip(columns, of_points, strict=True)]
        is_usable = usable[columns[0]]
        items, numbers, classes, sizes, coords = (column[is_usable] for column in columns)
        return cls(version.classes, classes=classes, items=items, sizes=sizes, cells=numbers, coords=coords)

    @classmethod
    def of_items(cls, selection: Selection, usable: Booleans) -> "Candidates":
        """The usable items by their labels, or else once for each class that their masks or points have."""
        version = selection.version
        if version.label_classes and version.label_vectors:
            # Without a class of their own, the items that have none would never be drawn.
            names = (*version.label_classes, NONE)
            vectors = version.label_vectors.take(np.where(usable, selection.rows, -1))
            items, classes = vectors.classes_held(with_none=True)
        elif version.label_classes and version.labels is not None:
            names = version.label_classes
            labels = version.labels[selection.rows]
            items = np.flatnonzero(usable & ~np.isnan(labels))
            classes = labels[items].astype(np.int64)
        else:
            names = version.classes
            held = cls.of_voxels(selection, usable)
            items, classes = np.unique([held.items, held.classes], axis=1)
        ones = np.ones(len(items), np.int64)
        no_coords = np.empty((len(items), 0))
        return cls(names, classes=classes, items=items, sizes=ones, cells=ones * _NO_CELL, coords=no_coords)

    @property
    def are_points(self) -> Booleans:
        """Which are no cells of a mask."""
        return np.asarray(self.cells == _NO_CELL)

    def only(self, is_kept: Booleans) -> "Candidates":
        """Leave the others out."""
        columns = ("classes", "items", "sizes", "cells", "coords")
        return replace(self, **{name: getattr(self, name)[is_kept] for name in columns})

    def weighed(self, item_weights: NDArray[Any]) -> "Candidates":
        """Multiply each one's chance within its class by its item's weight."""
        return replace(self, sizes=self.sizes * item_weights[self.items])

    def points_of(self, drawn: Integers, fractions: Floats, selection: Selection) -> Floats:
        """A point of each drawn candidate. In a cell, it is the voxel that fraction of the way through its class's.

        The cell is read for it, so that every voxel of a mask can be drawn and none need be listed.
        """
        points = self.coords[drawn].astype(np.float64)
        for sample in np.flatnonzero(self.cells[drawn] != _NO_CELL).tolist():
            candidate = drawn[sample]
            mask, row = selection.version.masks[selection.rows[self.items[candidate]]]
            box = cell_box(mask, row, self.cells[candidate])
            class_ids = selection.reader.class_ids(mask, row, box)
            position = nth_voxel(class_ids, int(self.classes[candidate]), fractions[sample])
            if position < 0:
                raise DatasetError(f"{mask.folder}: it is damaged (it lacks a class that the index has for it)")
            points[sample] = np.add(np.unravel_index(position, box.shape), box.start)[-selection.ndim :]
        return points


@dataclass(frozen=True)
class ClassSampler:
    """Draws a class by its weight, and then one of its candidates by size."""

    # The candidates in the order of their classes, and the size of all before each.
    order: Integers
    cumulative_sizes: Floats
    # For each class that can be drawn: where it starts and stops in `order`, and the chance of it or one before.
    spans: Integers
    cumulative_chances: Floats

    @classmethod
    def among(cls, candidates: Candidates, weights: Weights | None, selection: Selection) -> "ClassSampler":
        """Raises `OptionError` if the weights are malformed or leave nothing to draw."""
        root = selection.version.root
        order = np.argsort(candidates.classes, kind="stable")
        if not len(order):
            raise OptionError(
                f"{root}: sampler='balanced' needs points, masks or labels with a class in them, and these items have "
                "none; prepare the dataset with `points`, `masks` or `labels`, or use sampler='random'"
            )
        present, starts = np.unique(candidates.classes[order], return_index=True)
        has_background = candidates.names is selection.version.classes
        given = _weights_by_id({} if weights is None else weights, candidates.names, has_background)
        present_ids = set(present.tolist())
        absent = [candidates.names[number] for number, weight in given.items() if weight and number not in present_ids]
        if absent:
            selection.warn(f"`weights` names {some(absent)}, of which these items have none")

        class_weights = np.array([given.get(number, 1.0) for number in present.tolist()])
        can_be_drawn = class_weights > 0
        if not can_be_drawn.any():
            raise OptionError(f"{root}: `weights` is 0 for every class that these items have")
        cumulative_weights = class_weights[can_be_drawn].cumsum()
        return cls(
            order=order,
            cumulative_sizes=np.append(0, candidates.sizes[order].cumsum(dtype=np.float64)),
            spans=np.column_stack([starts, [*starts[1:], len(order)]])[can_be_drawn],
            cumulative_chances=cumulative_weights / cumulative_weights[-1],
        )

    def drawn_classes(self, candidates: Candidates) -> Integers:
        """The classes that have a chance."""
        return candidates.classes[self.order[self.spans[:, 0]]]

    def draw(self, rng: SampleRng) -> Integers:
        """A candidate for each sample."""
        classes = np.searchsorted(self.cumulative_chances, rng.uniform(RngStream.CLASS)[:, 0], "right")
        first, stop = self.spans[classes].T
        low = self.cumulative_sizes[first]
        high = self.cumulative_sizes[stop]
        drawn = low + rng.uniform(RngStream.POINT)[:, 0] * (high - low)
        places = np.minimum(np.searchsorted(self.cumulative_sizes, drawn, "right"), stop) - 1
        return np.asarray(self.order[places])


def _weights_by_id(weights: Weights, names: Sequence[str], has_background: bool) -> dict[int, float]:
    if not isinstance(weights, Mapping):
        raise OptionError(
            f"weights={shown(weights)}: expected a weight by class name or id, such as {{{names[-1]!r}: 2}}"
        )
    # A name may stand for several ids.
    ids_by_key = defaultdict[object, list[int]](list)
    for number, name in enumerate(names):
        ids_by_key[name].append(number)
        ids_by_key[number].append(number)

    found: dict[int, float] = {}
    for key, weight in weights.items():
        if not isinstance(key, str | Integral) or key not in ids_by_key:
            hint = suggestion(str(key), names) or f"; the classes are {some(names, 12)}"
            raise OptionError(f"weights: there is no class {shown(key)}{hint}")
        if has_background and 0 in ids_by_key[key]:
            raise OptionError(f"weights: {shown(key)} is the background, whose share of patches `background` sets")
        if not isinstance(weight, Real) or not 0 <= weight < _MOST_WEIGHT:
            raise OptionError(
                f"weights: {shown(key)} has {shown(weight)}; a weight is a number, 0 or more and below 1e300"
            )
        found |= dict.fromkeys(ids_by_key[key], float(weight))
    return found


@dataclass(frozen=True)
class BalancedItems:
    """Draws an item by class, and then any origin in it."""

    length: int
    class_sampler: ClassSampler
    # Each candidate's item.
    items: Integers
    bounds: OriginBounds

    def place(self, rng: SampleRng) -> Locations:
        return self.bounds.locations(self.items[self.class_sampler.draw(rng)], rng)


@dataclass(frozen=True)
class BalancedVoxels:
    """Draws a point or a mask's voxel by class, and puts a patch around it.

    Near a border the patch moves inward, so the points there are drawn as often as the others.
    """

    selection: Selection
    background: RandomSampler
    background_fraction: float
    class_sampler: ClassSampler
    candidates: Candidates
    size: Integers
    jitter: float

    @property
    def length(self) -> int:
        return self.background.length

    def place(self, rng: SampleRng) -> Locations:
        drawn = self.class_sampler.draw(rng)
        items = self.candidates.items[drawn]
        points = self.candidates.points_of(drawn, rng.uniform(RngStream.VOXEL)[:, 0], self.selection)
        if self.selection.respacing:
            points /= self.selection.respacing.steps[items]
        voxels = nearest_voxels(points)
        margin = (self.size * (1 - self.jitter) / 2).astype(np.int64)
        in_patch = margin + rng.below(RngStream.JITTER, [np.maximum(self.size - 2 * margin, 1)])
        origins = np.minimum(np.maximum(voxels - in_patch, 0), self.background.bounds.last[items])
        if self.selection.respacing:  # The served shape is rounded, so a point near an edge may lie just beyond it.
            origins = np.clip(origins, voxels - self.size + 1, voxels)

        anywhere = self.background.place(rng)
        is_background = rng.uniform(RngStream.BACKGROUND) < self.background_fraction
        return Locations(
            items=np.where(is_background[:, 0], anywhere.items, items),
            origins=np.where(is_background, anywhere.origins, origins),
            anchors=np.where(is_background, np.nan if anywhere.anchors is None else anywhere.anchors, points),
        )
