"""Putting points on an item's voxels."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from patchwell.core.arrays import Floats, Integers
from patchwell.core.space.geometry import Geometry
from patchwell.core.space.points import Column, Rotations, inside
from patchwell.core.space.transform import Transform, in_slices
from patchwell.core.units import SCANNER, VOXEL, Spacing, convert
from patchwell.errors import SourceError
from patchwell.fs.paths import Location
from patchwell.labels.points.point_list import FRACTION, IMAGE_UNIT
from patchwell.sources.source import Source

# From each convention for positions in the scanner to the world that an item's `to_world` leads to.
_SCANNER_TO_WORLD = {unit: Transform.scaling(signs[::-1]) for unit, signs in SCANNER.items()}


def middle_of(shape: tuple[int, ...]) -> Floats:
    """Return the coordinates that RELION 5 counts from. Along a side of 100 voxels, that is the centre of voxel 50."""
    return np.array([side / 2 for side in shape])


@dataclass(frozen=True, eq=False, kw_only=True)
class Picks:
    """One file's points for one item, in the file's unit and in (z,) y, x order."""

    path: Location
    item: str
    geometry: Geometry
    # None for an item that is carried over.
    source: Source | None
    coords: Floats
    classes: list[str]
    unit: str
    # The pixel size that the coordinates count, if it may not be the item's.
    picked_at: Spacing | None
    # These are as in `PointList`.
    order: str
    shifts: Floats | None
    centred: bool
    has_fixed_unit: bool
    from_corner: bool
    rotations: Rotations | None
    columns: Mapping[str, Column]
    # Each point's z in voxels, where `coords` has only y and x.
    planes: Integers | None
    # The one class that the list is for. With None, it is for all classes, even those that it has no point of.
    only_class: str | None = None

    @property
    def are_physical(self) -> bool:
        """Whether the coordinates are lengths from the item's corner or middle."""
        return self.unit not in (VOXEL, FRACTION, IMAGE_UNIT, *SCANNER) or self.picked_at is not None

    @property
    def spacing(self) -> Spacing | None:
        """The item's voxel size, if its unit is known."""
        spacing = self.geometry.spacing
        if spacing is None or spacing.unit:
            return spacing
        if self.source and self.source.traits.usual_unit:
            return Spacing(spacing.sizes, self.source.traits.usual_unit)
        return None

    @property
    def to_world(self) -> Transform | None:
        """The map from the item's voxels to the scanner's millimetres, if it has one that can be undone."""
        if not self.source or not self.source.traits.to_world:
            return None
        to_world = self.source.traits.to_world
        # With `axes`, the item's axes may not be the ones that the affine counts.
        spatial_axes = [axis for axis in self.source.axes if axis in ("z", "y", "x")]
        if spatial_axes != ["z", "y", "x"] or not np.linalg.det(to_world.matrix):
            return None
        return to_world

    @property
    def may_be_in_scanner(self) -> bool:
        """Whether they might have been meant as positions in the scanner, which would put them elsewhere."""
        if not len(self.coords) or self.picked_at or self.centred or not self.are_physical:
            return False
        to_world = self.to_world
        if to_world is None:
            return False
        matrix = to_world.matrix
        return not np.allclose(matrix, np.diag(abs(matrix.diagonal())))

    @property
    def are_in_item_voxels(self) -> bool:
        """Whether there are points, and they count the item's own voxels."""
        return self.unit == VOXEL and not self.picked_at and len(self.coords) > 0

    @property
    def need_header(self) -> bool:
        """Whether placing them takes more than the stored geometry."""
        spacing = self.geometry.spacing
        return self.unit in SCANNER or (self.are_physical and spacing is not None and spacing.unit is None)

    @property
    def can_be_placed(self) -> bool:
        """Whether `in_voxels` succeeds."""
        try:
            self.in_voxels()
        except SourceError:
            return False
        return True

    def suit(self, other: Geometry) -> bool:
        """Tell whether they mean the same in another reconstruction of their tomogram."""
        return not self.are_in_item_voxels or other.shape == self.geometry.shape

    @np.errstate(over="ignore", invalid="ignore")  # A point that overflows lies outside, and is reported as such.
    def in_voxels(self) -> Floats:
        """Return the coordinates in the item's voxels, before any resampling.

        Raises:
            SourceError: They have too few or too many axes, or the item lacks the spacing or the affine that they need.
        """
        ndim = self.geometry.ndim
        coords = self.coords
        if not len(coords):
            return np.empty((0, ndim))
        if ndim == 2 and coords.shape[1] == 3 and not coords[:, 0].any():  # Many programs give an image a z of 0.
            coords = coords[:, 1:]
        if self.planes is not None:
            coords = np.pad(coords, ((0, 0), (1, 0)))
        if coords.shape[1] != ndim:
            raise SourceError(f"{self.path}: its points have {coords.shape[1]} axes, but {self.item} is {ndim}D")

        level = self.source.traits.level if self.source else None
        factors = np.array(level.factors[-ndim:] if level else (1.0,) * ndim)
        if level and self.are_in_item_voxels:
            coords = coords / factors
        elif self.unit == FRACTION:
            coords = Transform.scaling(self.geometry.shape).apply(coords)
        elif self.unit == IMAGE_UNIT:
            coords = coords / (self.geometry.spacing.sizes if self.geometry.spacing else factors)
        elif self.unit in SCANNER:
            coords = self._from_scanner(coords)
        elif self.are_physical:
            coords = self._from_lengths(coords, self.picked_at or Spacing((1.0,), self.unit))
        if level and self.unit not in (FRACTION, *SCANNER) and not (self.centred or self.from_corner):
            # They count from the centre of the first voxel that they were picked on, and only the corners coincide.
            picked_voxel = self._from_lengths(np.ones((1, ndim)), self.picked_at) if self.picked_at else 1 / factors
            coords = coords - (1 - picked_voxel) / 2
        if self.shifts is not None:
            coords = coords + self._from_lengths(self.shifts[:, -ndim:], Spacing((1.0,), "angstrom"))
        if self.centred:
            coords = coords + middle_of(self.geometry.shape)
        if self.from_corner:
            coords = coords - 0.5
        if self.planes is not None:
            coords[:, 0] = (self.planes + 0.5) / factors[0] - 0.5
        return coords

    def _from_scanner(self, coords: Floats) -> Floats:
        to_world = self.to_world
        if to_world is None:
            raise SourceError(
                f"{self.path}: point_units={self.unit} needs a volume that says how it lies in the scanner, as NIfTI "
                f"and DICOM do, but {self.item} has no affine"
            )
        coords = to_world.apply_inverse(_SCANNER_TO_WORLD[self.unit].apply(coords))
        return in_slices(coords, self.source.traits.slice_depths if self.source else ())

    def _from_lengths(self, counts: Floats, step: Spacing) -> Floats:
        """Turn lengths that are counted in steps of some size into the item's voxels."""
        ndim = self.geometry.ndim
        spacing = self.spacing
        if len(step.sizes) not in (1, ndim):
            raise SourceError(f"{self.path}: `point_spacing` has {len(step.sizes)} lengths, but {self.item} is {ndim}D")
        if spacing is None or spacing.unit is None or step.unit is None:
            raise SourceError(
                f"{self.path}: its points are in {step.unit}, but the voxel size of {self.item} is unknown; "
                "pass `spacing`, such as 10A"
            )
        # The factors are not multiplied out first. That would round differently, and move points off voxels' edges.
        lengths = counts * step.sizes * convert(1.0, step.unit, spacing.unit)
        return Transform.scaling(spacing.sizes).apply_inverse(lengths)

    def count_outside(self) -> int:
        """Count the points that lie outside the item."""
        return int((~inside(self.in_voxels(), self.geometry.shape)).sum())
