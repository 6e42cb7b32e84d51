"""Points with their radii in voxels, and finding those near a patch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from patchwell.core import limits
from patchwell.core.arrays import Booleans, Floats, Integers
from patchwell.core.compiled import kernel
from patchwell.core.messages import shown, some, suggestion
from patchwell.core.space.geometry import triple
from patchwell.core.space.points import EVERY_CLASS, parse_radii, radii_of, with_z
from patchwell.core.units import ANGSTROMS, VOXEL, Length
from patchwell.errors import OptionError
from patchwell.store.versions import Version
from patchwell.stream.loading.patch_request import PatchRequest
from patchwell.stream.selecting.selection import Selection
from patchwell.stream.targets.rasterising import Nearby

Radius = str | Mapping[str, str] | Mapping[int, str]


@dataclass(frozen=True, eq=False)
class Particles:
    """A selection's points, item after item, and within one sorted along its first axis."""

    # Where each item's points start.
    start: Integers
    coords: Floats
    classes: Integers
    class_count: int
    # For each class: its radius, 0 if points have no size, and whether that is in angstroms and not in voxels.
    lengths: Floats
    is_physical: Booleans
    # Each item's voxel size in angstroms. It is 1 where no radius needs it.
    spacings: Floats

    @classmethod
    def of(cls, selection: Selection, has_size: bool, radius: Radius | None) -> "Particles":
        """Gather the points, with radii if they are to have a size. Raises `OptionError`."""
        version = selection.version
        points = version.all_points.take(selection.rows)
        lengths = np.zeros(len(version.classes))
        is_physical = np.zeros(len(version.classes), bool)
        if has_size:
            for number, length in _radii(selection, np.unique(points.classes).tolist(), radius).items():
                is_physical[number] = length.unit != VOXEL
                lengths[number] = length.size * ANGSTROMS.get(length.unit, 1)

        spacings = np.ones((len(selection.rows), 3))
        if is_physical.any():
            spacings = _spacings(selection, needed=points.lengths > 0)
        finest = np.where(is_physical, spacings.min(), 1)
        if (lengths > limits.SIDE * finest).any():
            raise OptionError(f"{version.root}: a radius is over {limits.SIDE:,} voxels; is its unit right?")
        order = np.lexsort([points.coords[:, 0], points.owners])
        return cls(
            start=points.start,
            coords=with_z(points.coords[order], 0),
            classes=points.classes[order].astype(np.int64),
            class_count=len(version.classes),
            lengths=lengths,
            is_physical=is_physical,
            spacings=spacings,
        )

    def renumbered(self, ids: Integers, class_count: int) -> "Particles":
        """Give each class the id that `ids` has for it, among so many."""
        lengths = np.zeros(class_count)
        lengths[ids] = self.lengths
        is_physical = np.zeros(class_count, bool)
        is_physical[ids] = self.is_physical
        return replace(
            self, classes=ids[self.classes], class_count=class_count, lengths=lengths, is_physical=is_physical
        )

    def radii(self, items: Integers, classes: Integers) -> Floats:
        """The radii of these classes in these items, in voxels along z, y and x."""
        steps = np.where(self.is_physical[classes, None], self.spacings[items], 1)
        return np.asarray(self.lengths[classes, None] / steps)

    def largest_radii(self, version: Version) -> Floats:
        """The largest radius in any item of the dataset, in voxels along z, y and x."""
        spacings = version.images.spacings if self.is_physical.any() else np.ones((1, 3))
        is_known = spacings.all(axis=1, keepdims=True)
        return self._largest_at(with_z(spacings, np.inf).min(axis=0, initial=np.inf, where=is_known))

    def near(self, request: PatchRequest, reach: float) -> Nearby:
        """The points within so many radii of each patch along each axis, or whose nearest voxel may be in it."""
        origins = request.corners
        size = np.array(triple(request.size))
        spacings = self.spacings[request.items]
        margins = self._largest_at(spacings) * reach + 0.5
        lows = origins - margins
        highs = origins + size - 1 + margins
        for patch, warp in request.warped:
            in_patch = (margins[patch] - 0.5) * warp.zoom + 0.5
            lows[patch], highs[patch] = warp.bounds(-in_patch, size - 1 + in_patch)
        spans = np.column_stack([self.start[request.items], self.start[request.items + 1]])
        found, patches = _within(self.coords, 3 - len(request.size), spans, lows, highs)

        near = Nearby(
            start=np.searchsorted(patches, np.arange(len(origins) + 1)),
            coords=self.coords[found] - origins[patches],
            classes=self.classes[found],
            radii=self.radii(request.items[patches], self.classes[found]),
            low=np.maximum(-origins, 0),
            high=np.minimum(request.extents - origins, size),
            steps=spacings,
        )
        for patch, warp in request.warped:
            points = slice(near.start[patch], near.start[patch + 1])
            near.coords[points] = warp.to_patch(self.coords[found[points]])
            near.radii[points] *= warp.zoom
            near.steps[patch] /= warp.zoom
            # The item's edge is no longer parallel to the patch's, so padding is cleared afterwards.
            near.low[patch] = 0
            near.high[patch] = size
        return near

    def _largest_at(self, spacings: Floats) -> Floats:
        in_voxels = self.lengths[~self.is_physical].max(initial=0)
        in_angstroms = self.lengths[self.is_physical].max(initial=0)
        return np.asarray(np.maximum(in_voxels, in_angstroms / spacings))


def _radii(selection: Selection, present: list[int], radius: Radius | None) -> dict[int, Length]:
    """Each class's radius: the one given, or else the dataset's. Every class that is present must have one."""
    version = selection.version
    if isinstance(radius, Mapping):
        names = dict[object, str](enumerate(version.classes))
        radius = {names.get(key, str(key)): length for key, length in radius.items()}
    try:
        given = {} if radius is None else parse_radii(radius)
    except (RecursionError, ValueError) as error:
        raise OptionError(f"radius={shown(radius)}: {error}") from None
    unknown = sorted(set(given) - {EVERY_CLASS, *version.classes[1:]})
    if unknown:
        hint = suggestion(unknown[0], version.classes[1:]) or f"; the classes are {some(version.classes[1:], 12)}"
        raise OptionError(f"radius: there is no class {unknown[0]!r}{hint}")
    radii = version.radii | radii_of(version.classes, given)
    without = [version.classes[number] for number in present if version.classes[number] not in radii]
    if without:
        raise OptionError(
            f"{version.root}: no radius is known for {some(without)}; pass `radius`, such as '6vox' or '60A', "
            "here or to `prepare`"
        )
    return {number: Length.parse(radii[name]) for number, name in enumerate(version.classes) if name in radii}


def _spacings(selection: Selection, needed: Booleans) -> Floats:
    spacings = selection.version.images.take(selection.rows).spacings
    known = np.asarray(spacings.all(axis=1))
    if (needed & ~known).any():
        raise OptionError(
            f"{selection.version.root}: the voxel size of {selection.names(needed & ~known)} is unknown, so a radius "
            "needs to be in voxels, such as radius='6vox'; or prepare the dataset with `spacing`"
        )
    return with_z(np.where(known[:, None], spacings, 1.0), 1)


@kernel
def _within(
    coords: Floats, sorted_axis: int, spans: Integers, lows: Floats, highs: Floats
) -> tuple[Integers, Integers]:
    """The points of each span that lie between its two corners, and the span of each."""
    # This is how numba learns an empty list's type.
    found = [0 for _ in range(0)]
    boxes = [0 for _ in range(0)]
    for box in range(len(spans)):
        first = spans[box, 0]
        stop = spans[box, 1]
        first += np.searchsorted(coords[first:stop, sorted_axis], lows[box, sorted_axis])
        for point in range(first, stop):
            if coords[point, sorted_axis] > highs[box, sorted_axis]:
                break
            if lows[box, 1] <= coords[point, 1] <= highs[box, 1] and lows[box, 2] <= coords[point, 2] <= highs[box, 2]:
                found.append(point)
                boxes.append(box)
    return np.array(found), np.array(boxes)
