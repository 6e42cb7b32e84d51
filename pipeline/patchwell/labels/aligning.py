"""Laying a mask on its image's voxels where both say how they lie in the scanner."""

from dataclasses import replace

import numpy as np

from patchwell.geometry import triple
from patchwell.sources.source import Source
from patchwell.sources.views import Flipped

_ELSEWHERE = "the affine of its mask or paired image differs from its own, so they were paired voxel by voxel"
_TURNED = "its mask or paired image was stored in another orientation, and was turned to match"


def aligned(item: Source, other: Source) -> tuple[Source, str | None]:
    """`other` with its axes swapped and flipped as the affines ask, and a note unless they agree as they are.

    Converters from DICOM reverse the rows, so a mask drawn on their output has the right shape and is upside down.
    """
    if not (item.traits.affine and other.traits.affine and item.native.ndim == other.native.ndim == 3):
        return other, None
    try:
        to_other = np.linalg.solve(other.traits.affine, item.traits.affine)
    except np.linalg.LinAlgError:
        return other, _ELSEWHERE
    # In x, y, z order, as affines are.
    turn, lasts = np.rint(to_other[:3, :3]), np.array(other.native.extent[::-1]) - 1
    reversed_axes = turn.sum(axis=1) < 0
    drift = abs(to_other[:3, :3] - turn) @ item.native.extent[::-1] + abs(to_other[:3, 3] - lasts * reversed_axes)
    if not (np.array_equal(turn @ turn.T, np.eye(3)) and (drift < 0.5).all()):
        return other, _ELSEWHERE
    if np.array_equal(turn, np.eye(3)):
        return other, None
    renamed = {old: "xyz"[int(abs(row).argmax())] for old, row in zip("xyz", turn, strict=True)}
    flipped = tuple(other.axes.index(axis) for axis, back in zip("xyz", reversed_axes, strict=True) if back)
    axes = tuple(renamed.get(axis, axis) if isinstance(axis, str) else axis for axis in other.axes)
    extent = triple(other.array.shape[axes.index(axis)] for axis in "zyx")
    turned = replace(other, array=Flipped(other.array, flipped), axes=axes, native=replace(other.native, extent=extent))
    return turned, _TURNED
