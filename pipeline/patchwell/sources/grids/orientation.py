"""Turning one array to lie on another's voxels, where both say how they lie in the world.

A reorientation is a `Transform` that only swaps and mirrors axes. It leads from the voxels that are wanted to the
voxels of the array as it is stored.
"""

from collections.abc import Sequence

import numpy as np

from patchwell.core.space.geometry import Triple
from patchwell.core.space.transform import Transform

_AXES = "zyx"


def find_reorientation(
    to_world: Transform, extent: Triple, other_to_world: Transform, other_extent: Triple
) -> Transform | None:
    """Find the reorientation that leads from one array's voxels to those of another.

    It is the identity if the two agree as they are. It is None if no reorientation brings every voxel within half a
    voxel of its place.
    """
    try:
        exact = (other_to_world.inverse() @ to_world).matrix
    except np.linalg.LinAlgError:
        return None
    signs = np.rint(exact[:3, :3])
    if not np.array_equal(signs @ signs.T, np.eye(3)):
        return None
    order = abs(signs).argmax(axis=0).tolist()
    reverse = (signs.sum(axis=0) < 0).tolist()
    reorientation = Transform.reorienting(order, reverse, other_extent)
    worst_drift = abs(exact - reorientation.matrix) @ (*extent, 1)
    return reorientation if (worst_drift < 0.5).all() else None


def renamed_axes(reorientation: Transform) -> dict[str, str]:
    """Map each of the stored array's z, y and x to the axis that it becomes."""
    becomes = abs(reorientation.matrix[:3, :3]).argmax(axis=1)
    return {stored: _AXES[axis] for stored, axis in zip(_AXES, becomes, strict=True)}


def mirrored_axes(reorientation: Transform, axes: Sequence[str | int]) -> tuple[int, ...]:
    """List the positions, among the stored array's `axes`, of those that run backwards."""
    is_mirrored = dict(zip(_AXES, reorientation.matrix[:3, :3].sum(axis=1) < 0, strict=True))
    # A mask's key is made from this tuple, so it has to stay in x, y, z order.
    return tuple(axes.index(axis) for axis in "xyz" if is_mirrored[axis] and axis in axes)
