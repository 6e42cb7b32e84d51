"""The compiled loops that draw points into a batch. `strides` and `out` are those of its `OutputBuffer`."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.compiled import inner, kernel
from patchwell.core.space.geometry import Triple

# In radii, which are two sigmas each. There, a Gaussian has fallen to 4e-6.
HEATMAP_REACH = 2.5
# Rounding must not take the voxels at exactly the radius off a sphere.
_SLACK = 1 + 1e-9


class Nearby(NamedTuple):
    """The points that reach each patch of a batch, patch after patch. Everything has z, y and x."""

    # Where each patch's points start.
    start: Integers
    # For each point: its place from the patch's first voxel, its class, and its radii in voxels.
    coords: Floats
    classes: Integers
    radii: Floats
    # For each patch: the voxels of it that lie in the item, and the length of a step along each axis.
    low: Integers
    high: Integers
    steps: Floats


@kernel
def paint_spheres(near: Nearby, strides: Integers, out: NDArray[Any]) -> None:
    """Write each point's class id around it. `out` starts as 0. A point without a radius marks its nearest voxel.

    Where spheres of two classes overlap, the nearer point wins.
    """
    for patch in range(len(strides)):
        for point in range(near.start[patch], near.start[patch + 1]):
            firsts, stops = _reached(near.coords[point], near.radii[point], 1.0, near.low[patch], near.high[patch])
            if _is_empty(firsts, stops):
                continue
            rivals = _rivals(near, patch, point)
            # Each voxel's squared distance along each axis, in radii. A single voxel is all inside.
            planes = _squares(near.coords[point], near.radii[point], firsts, stops, 0)
            rows = _squares(near.coords[point], near.radii[point], firsts, stops, 1)
            columns = _squares(near.coords[point], near.radii[point], firsts, stops, 2)
            class_id = near.classes[point]
            column_stride = strides[patch, 4]
            for z in range(firsts[0], stops[0]):
                for y in range(firsts[1], stops[1]):
                    row_distance = planes[z - firsts[0]] + rows[y - firsts[1]]
                    if row_distance > _SLACK:
                        continue
                    target = strides[patch, 0] + z * strides[patch, 2] + y * strides[patch, 3]
                    for x in range(firsts[2], stops[2]):
                        if row_distance + columns[np.uint64(x - firsts[2])] > _SLACK:
                            continue
                        if len(rivals) and _is_beaten(near, patch, point, rivals, (z, y, x)):
                            continue
                        out[np.uint64(target + x * column_stride)] = class_id


@kernel
def paint_heatmaps(near: Nearby, strides: Integers, out: NDArray[np.float32]) -> None:
    """Raise each class's channel to a Gaussian around each of its points. `out` starts as 0.

    A Gaussian is the product of one along each axis, so a voxel costs no `exp`.
    """
    for patch in range(len(strides)):
        # It is drawn in the order of the output, and forward, so that the inner loop vectorises.
        axis_strides = strides[patch, 2:]
        outer_axis, middle_axis, inner_axis = _longest_first(axis_strides)
        for point in range(near.start[patch], near.start[patch + 1]):
            centre = near.coords[point]
            radius = near.radii[point]
            firsts, stops = _reached(centre, radius, HEATMAP_REACH, near.low[patch], near.high[patch])
            if _is_empty(firsts, stops):
                continue
            corner = strides[patch, 0] + (near.classes[point] - 1) * strides[patch, 1]
            for axis in range(3):
                corner += axis_strides[axis] * (firsts[axis] if axis_strides[axis] > 0 else stops[axis] - 1)
            outer_bell = _bell(_squares(centre, radius, firsts, stops, outer_axis), axis_strides[outer_axis])
            middle_bell = _bell(_squares(centre, radius, firsts, stops, middle_axis), axis_strides[middle_axis])
            inner_bell = _bell(_squares(centre, radius, firsts, stops, inner_axis), axis_strides[inner_axis])
            along = np.empty(len(inner_bell), np.float32)
            for index in range(len(along)):
                along[index] = inner_bell[index]
            for outer in range(len(outer_bell)):
                plane = corner + outer * abs(axis_strides[outer_axis])
                for middle in range(len(middle_bell)):
                    height = np.float32(outer_bell[outer] * middle_bell[middle])
                    row = plane + middle * abs(axis_strides[middle_axis])
                    _raise_row(out, row, abs(axis_strides[inner_axis]), height, along)


@inner
def _longest_first(strides: Integers) -> Triple:
    """The axes by the length of their strides, ties in order. numba's `argsort` takes seconds to compile."""
    longest = 0
    shortest = 0
    for axis in range(1, 3):
        if abs(strides[axis]) > abs(strides[longest]):
            longest = axis
        if abs(strides[axis]) <= abs(strides[shortest]):
            shortest = axis
    return longest, 3 - longest - shortest, shortest


@kernel
def _bell(squares: Floats, stride: int) -> Floats:
    """The Gaussian at some squared distances in radii, in the order of the output."""
    bell = np.empty(len(squares))
    for index in range(len(squares)):
        bell[index if stride > 0 else len(bell) - 1 - index] = math.exp(-2 * squares[index])
    return bell


@inner
def _raise_row(
    out: NDArray[np.float32], target: int, stride: int, height: np.float32, bell: NDArray[np.float32]
) -> None:
    if stride == 1:  # Only a stride that is known when compiling lets the loop vectorise.
        for x in range(len(bell)):
            out[np.uint64(target + x)] = max(out[np.uint64(target + x)], height * bell[x])
    else:
        for x in range(len(bell)):
            voxel = np.uint64(target + x * stride)
            out[voxel] = max(out[voxel], height * bell[x])


@kernel
def _reached(centre: Floats, radius: Floats, reach: float, low: Integers, high: Integers) -> tuple[Integers, Integers]:
    """The first voxel within so many radii of a point along each axis, and the one after the last."""
    firsts = np.empty(3, np.int64)
    stops = np.empty(3, np.int64)
    for axis in range(3):
        half = radius[axis] * reach * _SLACK
        middle = centre[axis] if half else np.floor(centre[axis] + 0.5)
        firsts[axis] = math.ceil(max(middle - half, low[axis]))
        stops[axis] = math.floor(min(middle + half, high[axis] - 1)) + 1
    return firsts, stops


@inner
def _is_empty(firsts: Integers, stops: Integers) -> bool:
    return bool(firsts[0] >= stops[0] or firsts[1] >= stops[1] or firsts[2] >= stops[2])


@kernel
def _squares(centre: Floats, radius: Floats, firsts: Integers, stops: Integers, axis: int) -> Floats:
    squares = np.empty(stops[axis] - firsts[axis])
    for index in range(len(squares)):
        distance = (firsts[axis] + index - centre[axis]) / (radius[axis] or np.inf)
        squares[index] = distance * distance
    return squares


@kernel
def _rivals(near: Nearby, patch: int, point: int) -> Integers:
    """The points of other classes that may share a voxel with this one. Few have any, so no distances are kept."""
    found = np.empty(near.start[patch + 1] - near.start[patch], np.int64)
    count = 0
    for other in range(near.start[patch], near.start[patch + 1]):
        is_rival = near.classes[other] != near.classes[point]
        for axis in range(3):
            gap = abs(near.coords[other, axis] - near.coords[point, axis])
            is_rival = is_rival and gap <= near.radii[other, axis] + near.radii[point, axis] + 1
        found[count] = other
        count += is_rival
    return found[:count]


@inner
def _is_beaten(near: Nearby, patch: int, point: int, rivals: Integers, voxel: Triple) -> bool:
    """Whether a rival that covers the voxel is nearer to it. A tie goes to the lower class id."""
    for rival in rivals:
        if not _covers(near, rival, voxel):
            continue
        ours = _distance(near, patch, point, voxel)
        theirs = _distance(near, patch, rival, voxel)
        if theirs < ours or (theirs == ours and near.classes[rival] < near.classes[point]):
            return True
    return False


@inner
def _covers(near: Nearby, point: int, voxel: Triple) -> bool:
    if not near.radii[point, 2]:
        matches = 0
        for axis in range(3):
            matches += math.floor(near.coords[point, axis] + 0.5) == voxel[axis]
        return matches == 3
    distance = 0.0
    for axis in range(3):
        distance += ((voxel[axis] - near.coords[point, axis]) / near.radii[point, axis]) ** 2
    return distance <= _SLACK


@inner
def _distance(near: Nearby, patch: int, point: int, voxel: Triple) -> float:
    """It is squared, and in steps along x, so that cubic voxels of any size give the same ties."""
    distance = 0.0
    for axis in range(3):
        step = near.steps[patch, axis] / near.steps[patch, 2]
        distance += ((voxel[axis] - near.coords[point, axis]) * step) ** 2
    return distance
