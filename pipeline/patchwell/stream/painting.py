"""The compiled loops that draw points into a canvas. Their arguments are the fields of `Nearby` and `Canvas`."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.compiled import kernel
from patchwell.quantiles import Floats
from patchwell.store.ragged import Integers

# In radii, which are two sigmas each. There, a Gaussian has fallen to 4e-6.
HEATMAP_REACH = 2.5
# Rounding must not take the voxels at exactly the radius off a sphere.
_SLACK = 1 + 1e-9


@kernel
def paint_spheres(
    start: Integers,
    coords: Floats,
    classes: Integers,
    radii: Floats,
    low: Integers,
    high: Integers,
    steps: Floats,
    frames: Integers,
    out: NDArray[Any],
) -> None:
    """`out` starts as 0. A point without a radius marks its nearest voxel."""
    for box in range(len(frames)):
        frame, first = frames[box], start[box]
        for at in range(first, start[box + 1]):
            firsts, stops = _reached(coords[at], radii[at], 1.0, low[box], high[box])
            if (firsts >= stops).any():
                continue
            rivals = _rivals(coords, classes, radii, first, start[box + 1], at)
            for z in range(firsts[0], stops[0]):
                for y in range(firsts[1], stops[1]):
                    for x in range(firsts[2], stops[2]):
                        if _covers(coords, radii, at, z, y, x) and not _is_beaten(
                            coords, classes, radii, steps, box, rivals, at, z, y, x
                        ):
                            out[frame[0] + z * frame[2] + y * frame[3] + x * frame[4]] = classes[at]


@kernel
def _reached(centre: Floats, radius: Floats, reach: float, low: Integers, high: Integers) -> tuple[Integers, Integers]:
    firsts, stops = np.empty(3, np.int64), np.empty(3, np.int64)
    for axis in range(3):
        half = radius[axis] * reach * _SLACK
        middle = centre[axis] if half else np.floor(centre[axis] + 0.5)
        first, last = middle - half, middle + half
        firsts[axis], stops[axis] = math.ceil(max(first, low[axis])), math.floor(min(last, high[axis] - 1)) + 1
    return firsts, stops


@kernel
def _rivals(coords: Floats, classes: Integers, radii: Floats, first: int, stop: int, at: int) -> Integers:
    """The points of other classes that may share a voxel with point `at`. Few have any, so no distances are kept."""
    found, count = np.empty(stop - first, np.int64), 0
    for other in range(first, stop):
        is_near = classes[other] != classes[at]
        for axis in range(3):
            is_near = (
                is_near and abs(coords[other, axis] - coords[at, axis]) <= radii[other, axis] + radii[at, axis] + 1
            )
        found[count] = other
        count += is_near
    return found[:count]


@kernel
def _covers(coords: Floats, radii: Floats, at: int, z: int, y: int, x: int) -> bool:
    depth, row, column = coords[at, 0], coords[at, 1], coords[at, 2]
    if not radii[at, 2]:
        return bool(math.floor(depth + 0.5) == z and math.floor(row + 0.5) == y and math.floor(column + 0.5) == x)
    reach = ((z - depth) / radii[at, 0]) ** 2 + ((y - row) / radii[at, 1]) ** 2 + ((x - column) / radii[at, 2]) ** 2
    return bool(reach <= _SLACK)


@kernel
def _distance(coords: Floats, steps: Floats, box: int, at: int, z: int, y: int, x: int) -> float:
    """Squared, and in steps along x, so that cubic voxels of any size give the same ties."""
    depth = (z - coords[at, 0]) * (steps[box, 0] / steps[box, 2])
    row = (y - coords[at, 1]) * (steps[box, 1] / steps[box, 2])
    return float(depth**2 + row**2 + (x - coords[at, 2]) ** 2)


@kernel
def _is_beaten(
    coords: Floats,
    classes: Integers,
    radii: Floats,
    steps: Floats,
    box: int,
    rivals: Integers,
    at: int,
    z: int,
    y: int,
    x: int,
) -> bool:
    for other in rivals:
        if _covers(coords, radii, other, z, y, x):
            ours, theirs = _distance(coords, steps, box, at, z, y, x), _distance(coords, steps, box, other, z, y, x)
            if theirs < ours or (theirs == ours and classes[other] < classes[at]):
                return True
    return False


@kernel
def paint_heatmaps(
    start: Integers,
    coords: Floats,
    classes: Integers,
    radii: Floats,
    low: Integers,
    high: Integers,
    frames: Integers,
    out: NDArray[np.float32],
) -> None:
    """`out` starts as 0. A Gaussian is the product of one along each axis, so a voxel costs no `exp`."""
    for box in range(len(frames)):
        frame = frames[box]
        for at in range(start[box], start[box + 1]):
            firsts, stops = _reached(coords[at], radii[at], HEATMAP_REACH, low[box], high[box])
            bells = [
                np.exp(-2 * ((np.arange(firsts[axis], stops[axis]) - coords[at, axis]) / radii[at, axis]) ** 2)
                for axis in range(3)
            ]
            along = bells[2].astype(np.float32)
            for z in range(firsts[0], stops[0]):
                for y in range(firsts[1], stops[1]):
                    height = np.float32(bells[0][z - firsts[0]] * bells[1][y - firsts[1]])
                    target = (
                        frame[0] + (classes[at] - 1) * frame[1] + z * frame[2] + y * frame[3] + firsts[2] * frame[4]
                    )
                    for x in range(len(along)):
                        voxel = np.uint64(target + x * frame[4])
                        out[voxel] = max(out[voxel], height * along[x])
