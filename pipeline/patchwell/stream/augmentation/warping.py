"""Drawing each sample's rotation, scale, crop and deformation, and composing them into one mapping."""

import math
from dataclasses import dataclass, replace

import numpy as np

from patchwell.core.arrays import Booleans, Floats, Integers
from patchwell.core.compiled import short_kernel
from patchwell.core.space.geometry import Triple
from patchwell.core.space.points import with_z
from patchwell.errors import OptionError
from patchwell.stream.augmentation.elastic import ElasticField, knot_grid
from patchwell.stream.augmentation.options import Augment, Range, chance_of, range_of, rotation_limits
from patchwell.stream.sampling.rng import RngStream, SampleRng
from patchwell.stream.sampling.samplers import Locations
from patchwell.stream.selecting.selection import Selection

# Slices are thick from this many times the width of a voxel.
_THICK = 3


@dataclass(frozen=True, eq=False)
class Warp:
    """Where one patch's voxels lie in its item. Flips and turns come after, when the patch is written."""

    # From the patch's (z, y, x, 1) to the item's.
    matrix: Floats
    # How much larger things look along each of the item's axes.
    zoom: Floats
    # It is applied to the patch's coordinates before the matrix.
    elastic: ElasticField | None = None

    def to_patch(self, points: Floats) -> Floats:
        """Where (n, 3) points of the item appear in the patch."""
        moved: Floats = np.linalg.solve(self.matrix[:3, :3], (points - self.matrix[:3, 3]).T).T.astype(np.float64)
        return self.elastic.undo(moved) if self.elastic else moved

    def from_plane(self, z: int) -> "Warp":
        """The warp of a patch that starts at this one's plane `z`. An elastic field must be the same in all planes."""
        matrix = self.matrix.copy()
        matrix[:3, 3] += z * matrix[:3, 0]
        return replace(self, matrix=matrix)

    def bounds(self, first: Floats, last: Floats) -> tuple[Floats, Floats]:
        """The lowest and highest coordinates in the item that the patch shows between two of its corners."""
        half = (last - first) / 2
        if self.elastic:
            half = half + self.elastic.reach
        linear = self.matrix[:3, :3]
        centre = linear @ ((first + last) / 2) + self.matrix[:3, 3]
        reach = abs(linear) @ half
        return centre - reach, centre + reach


@dataclass(frozen=True, eq=False)
class Warping:
    """Draws warps. It works on the grid that samples are served on, and leads to the stored one last."""

    augment: Augment
    selection: Selection
    # Whether a crop is taken from the whole item, and not from the patch.
    whole_items: bool
    # Whether particles are turned into their reference's frame.
    aligns: bool
    # The most radians about z, y and x.
    angles: Floats
    scale: Range | None
    elastic: float
    crop: Range | None
    aspect: Range
    # For each item: the voxel size that it is served at, and the one axis that it must keep to, if any.
    voxel_sizes: Floats
    thick_axes: Booleans

    @classmethod
    def checked(cls, augment: Augment, selection: Selection, whole_items: bool, aligns: bool) -> "Warping | None":
        """None if no sample needs interpolating. Raises `OptionError`."""
        limits = rotation_limits(augment)
        if selection.sample_ndim == 2:
            if limits.keys() - {"z"} and not isinstance(augment.rotate, int | float | np.number):
                raise OptionError(f"Augment(rotate={augment.rotate!r}): images rotate only about 'z'")
            limits = {"z": limits.get("z", 0)}
        angles = np.radians([limits.get(axis, 0) for axis in "zyx"])
        scale = range_of(augment, "scale")
        crop = range_of(augment, "crop")
        is_random = angles.any() or augment.rotate_thick or scale or augment.elastic or crop
        if not (is_random or aligns or selection.respacing):
            return None

        voxel_sizes = _voxel_sizes(selection)
        thick_axes = np.zeros(voxel_sizes.shape, bool)
        if augment.rotate_thick is not None and selection.sample_ndim == 3:
            is_coarsest = voxel_sizes.argmax(axis=1, keepdims=True) == np.arange(3)
            thick_axes = is_coarsest & (voxel_sizes > _THICK * voxel_sizes.min(axis=1, keepdims=True))
        return cls(
            augment=augment,
            selection=selection,
            whole_items=whole_items,
            aligns=aligns,
            angles=angles,
            scale=scale,
            elastic=float(augment.elastic or 0),
            crop=crop,
            aspect=range_of(augment, "aspect") or (1, 1),
            voxel_sizes=voxel_sizes,
            thick_axes=thick_axes,
        )

    @property
    def resized_crop(self) -> float | None:
        """The largest fraction of an item that is resized to fill a sample, or None if whole items aren't resized."""
        if not (self.crop and self.whole_items):
            return None
        # A sample that skips the step shows as much of its item as fits.
        return float(self.crop[1]) if chance_of(self.augment, "crop") == 1 else 1.0

    def draw(self, rng: SampleRng, locations: Locations, size: Triple) -> list[Warp | None]:
        """Each sample's warp, or None where its box can be copied as it is."""
        items = locations.items
        origins = with_z(locations.origins, 0)
        # The axes that a sample may be stretched and deformed along.
        is_free = ~self.thick_axes[items]
        is_free[:, 0] &= self.selection.sample_ndim == 3

        # The pivot is the point of the item that stays at a known place in the patch.
        in_patch = np.tile((np.array(size) - 1) / 2, (len(items), 1))
        pivots = origins + in_patch
        zoom = self._scales(rng, is_free)
        if self.crop:
            pivots, sides = self._crops(rng, items, origins, size, self.crop)
            zoom *= size / sides
        is_anchored = np.zeros(len(items), bool)
        if locations.anchors is not None:
            anchors = with_z(locations.anchors, 0)
            is_anchored = ~np.isnan(anchors[:, -1])
            pivots[is_anchored] = anchors[is_anchored]
            in_patch[is_anchored] = (anchors - origins)[is_anchored]

        rotations = self._rotations(rng, items)
        particles = locations.particles
        if particles and particles.align and particles.rotations is not None:
            rotations = particles.rotations @ rotations
            in_patch[:] = np.array(size) // 2

        fields = self._fields(rng, items, size, is_free)
        for sample, field in enumerate(fields):
            if field and is_anchored[sample]:
                in_patch[sample] += field.at(in_patch[sample])

        # Rotating in physical space keeps thick slices from being sheared.
        voxel_sizes = self.voxel_sizes[items]
        linear = rotations * (voxel_sizes[:, None, :] / voxel_sizes[:, :, None]) / zoom[:, None, :]
        matrices = np.tile(np.eye(4), (len(items), 1, 1))
        matrices[:, :3, :3] = linear
        matrices[:, :3, 3] = pivots - np.einsum("nij,nj->ni", linear, in_patch)
        if self.selection.respacing:
            steps = with_z(self.selection.respacing.steps[items], 1)
            matrices[:, :3] *= steps[:, :, None]
            zoom /= steps

        is_copy = (matrices[:, :3, :3] == np.eye(3)).all(axis=(1, 2))
        is_copy &= (abs(matrices[:, :3, 3] - origins) < 1e-9).all(axis=1)
        return [
            None if is_copy[sample] and not field else Warp(matrices[sample], zoom[sample], field)
            for sample, field in enumerate(fields)
        ]

    def largest_view(self, size: tuple[int, ...] | None, margin: Floats) -> Floats | None:
        """The most stored voxels along each axis that a patch and a margin around it can span, or None for all."""
        if size is None or (self.crop and self.whole_items):
            return None
        ndim = len(size)
        least_zoom = min(self.scale[0], 1) if self.scale else 1
        steps = self.selection.respacing.steps if self.selection.respacing else np.ones((1, ndim))
        sides = (np.array(size) + 2 * self.elastic) / least_zoom + 2 * margin / steps
        if self.angles.any() or self.augment.rotate_thick or self.aligns:
            voxel_sizes = self.voxel_sizes[:, -ndim:]
            sides = np.linalg.norm(sides * voxel_sizes, axis=1, keepdims=True) / voxel_sizes
        return np.asarray(np.ceil((sides * steps).max(axis=0)))

    def _scales(self, rng: SampleRng, is_free: Booleans) -> Floats:
        if not self.scale:
            return np.ones(is_free.shape)
        is_taken, uniform = rng.step(RngStream.SCALE, chance_of(self.augment, "scale"), 1)
        low, high = self.scale
        return np.where(is_taken[:, None] & is_free, low + (high - low) * uniform, 1.0)

    def _rotations(self, rng: SampleRng, items: Integers) -> Floats:
        rotations = np.tile(np.eye(3), (len(items), 1, 1))
        if not self.angles.any() and not self.augment.rotate_thick:
            return rotations
        is_taken, uniform = rng.step(RngStream.ROTATE, chance_of(self.augment, "rotate"), 3)
        if not is_taken.any():
            return rotations
        thick_axes = self.thick_axes[items]
        in_plane = thick_axes * math.radians(self.augment.rotate_thick or 0)
        limits = np.where(thick_axes.any(axis=1, keepdims=True), in_plane, self.angles)
        return _rotation_matrices((2 * uniform - 1) * limits * is_taken[:, None])

    def _crops(
        self, rng: SampleRng, items: Integers, origins: Integers, size: Triple, fractions: Range
    ) -> tuple[Floats, Floats]:
        """The centre and the sides of each sample's crop."""
        ndim = self.selection.sample_ndim
        if self.whole_items:
            corners = np.zeros_like(origins)
            view = with_z(self.selection.shapes_of(items), 1)
        else:
            corners = origins
            view = np.tile(size, (len(items), 1))
        is_taken, uniform = rng.step(RngStream.CROP, chance_of(self.augment, "crop"), 5)
        low, high = fractions
        fraction = np.where(is_taken, low + (high - low) * uniform[:, 0], 1)
        least_aspect, most_aspect = self.aspect
        aspect = np.where(is_taken, least_aspect * (most_aspect / least_aspect) ** uniform[:, 1], 1)

        sides = size * aspect[:, None] ** np.array([0, -0.5, 0.5])
        to_fraction = (fraction * view.prod(axis=1) / math.prod(size)) ** (1 / ndim)
        # A crop that doesn't fit shrinks until it does, and keeps its shape.
        to_fit = (view / sides)[:, -ndim:].min(axis=1)
        sides[:, -ndim:] *= np.minimum(to_fraction, to_fit)[:, None]
        along = np.where(is_taken[:, None] & (low < high), uniform[:, 2:], 0.5)
        return corners + along * (view - sides) + (sides - 1) / 2, sides

    def _fields(self, rng: SampleRng, items: Integers, size: Triple, is_free: Booleans) -> list[ElasticField | None]:
        fields: list[ElasticField | None] = [None] * len(items)
        if not self.elastic:
            return fields
        counts, gaps = knot_grid(size, self.elastic)
        is_taken, uniform = rng.step(RngStream.ELASTIC, chance_of(self.augment, "elastic"), 3 * math.prod(counts))
        for sample in np.flatnonzero(is_taken).tolist():
            # As far in physical space along every axis.
            voxel_sizes = self.voxel_sizes[items[sample]]
            vectors = (2 * uniform[sample].reshape(*counts, 3) - 1) * is_free[sample] / voxel_sizes
            vectors *= self.elastic / np.linalg.norm(vectors, axis=-1).max()
            fields[sample] = ElasticField(vectors, gaps)
        return fields


@short_kernel
def _rotation_matrices(angles: Floats) -> Floats:
    """For each row of radians about z, y and x, the product of those three rotations."""
    matrices = np.zeros((len(angles), 3, 3))
    for sample in range(len(angles)):
        matrix = matrices[sample]
        for row in range(3):
            matrix[row, row] = 1
            for about, (first, second) in enumerate(((1, 2), (0, 2), (0, 1))):
                cosine = math.cos(angles[sample, about])
                sine = math.sin(angles[sample, about])
                turned = matrix[row, first] * cosine - matrix[row, second] * sine
                matrix[row, second] = matrix[row, first] * sine + matrix[row, second] * cosine
                matrix[row, first] = turned
    return matrices


def _voxel_sizes(selection: Selection) -> Floats:
    """For each item, along z, y and x. Voxels of unknown size count as cubes."""
    sizes = selection.version.images.take(selection.rows).voxel_sizes_or_cubes
    if selection.respacing:
        sizes = sizes * selection.respacing.steps
    return with_z(sizes, 1)
