"""Working out how a mask or a paired image lies on its item, from what their headers say.

NIfTI and DICOM give directions and an origin in the scanner. MRC and OME-Zarr give only an origin, in a frame of their
own. Two arrays can be compared only if they are of one of these kinds.
"""

import itertools

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.core.space.geometry import Triple
from patchwell.core.space.placement import MrcTerms, ZarrTerms
from patchwell.core.space.transform import Transform
from patchwell.core.units import convert
from patchwell.sources.grids.orientation import find_reorientation
from patchwell.sources.source import Source

_IDENTITY = Transform.identity()
# Voxel sizes that are this near are one size, rounded in two ways.
_SAME_SIZE = 1e-3


def to_partner(image: Source, partner: Source, *, spacing_is_given: bool) -> Transform | None:
    """Return the map from an item's voxels to its partner's, or None if their headers don't tell it."""
    if image.native.ndim != partner.native.ndim:
        return None
    if image.traits.to_world and partner.traits.to_world:
        return _by_affines(image, partner)
    # An origin goes with the header's voxel size, which the user has said to be wrong.
    if image.traits.to_world or partner.traits.to_world or spacing_is_given:
        return None
    return _by_origins(image, partner)


def exact_turn(image: Source, partner: Source, mapping: Transform) -> Transform | None:
    """Return the reorientation that `mapping` amounts to, if the two have the very same voxels."""
    extent = image.native.extent
    own_extent = partner.native.extent
    if mapping == _IDENTITY and extent == own_extent:
        return mapping
    candidates = [mapping]
    if image.traits.slice_depths or image.traits.tilted:
        candidates += _slice_for_slice(mapping, extent)
    for candidate in candidates:
        turn = find_reorientation(candidate, extent, _IDENTITY, own_extent)
        if turn and np.array_equal(abs(turn.matrix[:3, :3]) @ extent, own_extent):
            return turn
    return None


def share_within(mapping: Transform, extent: Triple, other_extent: Triple) -> float:
    """Return how much of the box around a mapped grid lies in the other grid, from 0 to 1."""
    corners = mapping.apply(np.array(list(itertools.product(*((-0.5, length - 0.5) for length in extent)))))
    low = corners.min(axis=0)
    high = corners.max(axis=0)
    overlap = np.minimum(high, np.subtract(other_extent, 0.5)) - np.maximum(low, -0.5)
    # Less than half a voxel holds no centre.
    return float(np.prod(np.where(overlap < np.minimum(0.5, (high - low) / 2), 0, overlap / (high - low))))


def _by_affines(image: Source, partner: Source) -> Transform | None:
    to_world = image.to_world
    own_to_world = partner.to_world
    assert to_world is not None
    assert own_to_world is not None
    if to_world == own_to_world:
        return _IDENTITY
    matrix = to_world.matrix
    own_matrix = own_to_world.matrix
    if image.native.ndim == 2:
        # Files of one slice say anything about the direction across it.
        normal = np.cross(matrix[:3, 1], matrix[:3, 2])
        thickness = np.linalg.norm(matrix[:3, 0]) or 1.0
        matrix[:3, 0] = own_matrix[:3, 0] = normal * thickness / (np.linalg.norm(normal) or 1.0)
    if np.linalg.matrix_rank(matrix[:3, :3]) < 3 or np.linalg.matrix_rank(own_matrix[:3, :3]) < 3:
        return None
    return Transform.from_matrix(np.linalg.solve(own_matrix, matrix))


def _slice_for_slice(mapping: Transform, extent: Triple) -> list[Transform]:
    """List the maps that go one slice at a time, from the first slice or from the last.

    NIfTI can't describe uneven gaps, and its qform no tilt. So converters keep the slices, and place only one of them.
    """
    matrix = mapping.matrix
    to_next_slice = matrix[:3, 0].copy()
    across = abs(np.cross(matrix[:3, 1], matrix[:3, 2])).argmax()
    matrix[:3, 0] = np.eye(3)[across] * np.sign(to_next_slice[across])
    from_first = Transform.from_matrix(matrix)
    matrix[:3, 3] += (to_next_slice - matrix[:3, 0]) * (extent[0] - 1)
    return [from_first, Transform.from_matrix(matrix)]


def _by_origins(image: Source, partner: Source) -> Transform | None:
    """Compare two arrays that have no directions. An origin of 0 is what a program writes that knows none."""
    own_terms = partner.traits.terms
    if image.native.shape == partner.native.shape and own_terms in (None, image.traits.terms):
        return None
    sizes = _sizes(image)
    own_sizes = _sizes(partner)
    if sizes is None or own_sizes is None:
        return None
    steps = np.where(np.isclose(sizes, own_sizes, rtol=_SAME_SIZE, atol=0), 1, sizes / own_sizes)
    origin = _origin(image, sizes)
    own_origin = _origin(partner, own_sizes)
    if own_origin.any() and not np.allclose(origin, own_origin):
        return Transform.scaling(steps, (origin - own_origin) / own_sizes)
    # Binning keeps the edges, and drops what is less than one new voxel.
    misfit = abs(steps * image.native.shape - partner.native.shape)
    if (steps != 1).any() and (misfit < np.maximum(steps, 1)).all():
        return Transform.scaling(steps, (steps - 1) / 2)
    return Transform.scaling(steps) if own_origin.any() else None


def _sizes(source: Source) -> Floats | None:
    """The voxel size in angstroms, if it is known and the item is no section of a volume."""
    spacing = source.native.spacing
    if not spacing or not spacing.unit or (source.counted_by and source.native.ndim == 2):
        return None
    return np.multiply(spacing.sizes, convert(1.0, spacing.unit, "angstrom"))


def _origin(source: Source, sizes: Floats) -> Floats:
    """The first voxel's place in angstroms."""
    terms = source.traits.terms
    if not isinstance(terms, MrcTerms | ZarrTerms):
        return np.zeros(len(sizes))
    return terms.position(np.array([1.0, *sizes][-3:]))[-len(sizes) :]
