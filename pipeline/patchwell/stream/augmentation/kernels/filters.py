"""Filters along one axis at a time, on flat float32 arrays of (z, y, x)."""

import math

import numpy as np
from numpy.typing import NDArray

from patchwell.core.compiled import inner, kernel, routine
from patchwell.core.space.geometry import Triple

Values = NDArray[np.float32]

# Of a long run, so much is summed at a time. It stays in the processor's first cache.
_PIECE = 2048


@routine
def smooth_axis(values: Values, shape: Triple, weights: Values, first: int, step: int, count: int, out: Values) -> None:
    """Take weighted means along the middle axis of `shape`, centred on `count` places from `first` on, `step` apart.

    At the ends, the weights that are left are scaled up to the same sum.
    """
    outer, length, run = shape
    if run == 1:
        _smooth_rows(values, outer, length, weights, first, step, count, out)
        return
    radius = len(weights) // 2
    for block in range(outer):
        for start in range(0, run, _PIECE):
            piece = min(_PIECE, run - start)
            for place in range(count):
                centre = first + place * step
                low = max(centre - radius, 0)
                high = min(centre + radius + 1, length)
                taps = weights[low - centre + radius : high - centre + radius]
                source = (block * length + low) * run + start
                _weigh(values, source, run, taps, out, (block * count + place) * run + start, piece)


@inner
def _smooth_rows(
    values: Values, rows: int, length: int, weights: Values, first: int, step: int, count: int, out: Values
) -> None:
    radius = len(weights) // 2
    # With a step of 1, the places whose taps all lie in the row are summed as one run.
    run_start = min(max(radius - first, 0), count)
    run_stop = max(min(length - radius - first, count), run_start) if step == 1 else run_start
    for row in range(rows):
        source = row * length + first - radius
        _weigh(values, source + run_start, 1, weights, out, row * count + run_start, run_stop - run_start)
        for start, stop in ((0, run_start), (run_stop, count)):
            for place in range(start, stop):
                left = first + place * step - radius
                total = np.float32(0)
                weight = np.float32(0)
                for tap in range(max(-left, 0), min(len(weights), length - left)):
                    total += weights[np.uint64(tap)] * values[np.uint64(row * length + left + tap)]
                    weight += weights[np.uint64(tap)]
                out[np.uint64(row * count + place)] = total / weight


@inner
def _weigh(values: Values, source: int, stride: int, taps: Values, out: Values, target: int, length: int) -> None:
    """Write the weighted mean of runs that are `stride` apart. It takes them three at a time, to save stores."""
    total = np.float32(0)
    for tap in range(len(taps)):
        total += taps[tap]
    last = len(taps) - 1
    for tap in range(0, len(taps), 3):
        near = source + tap * stride
        middle = source + min(tap + 1, last) * stride
        far = source + min(tap + 2, last) * stride
        near_weight = taps[tap] / total
        middle_weight = taps[tap + 1] / total if tap + 1 <= last else np.float32(0)
        far_weight = taps[tap + 2] / total if tap + 2 <= last else np.float32(0)
        for x in range(length):
            value = values[np.uint64(near + x)] * near_weight
            value += values[np.uint64(middle + x)] * middle_weight
            value += values[np.uint64(far + x)] * far_weight
            if tap:
                value += out[np.uint64(target + x)]
            out[np.uint64(target + x)] = value


@kernel
def blur(values: Values, size: Triple, sigmas: Values, spare: Values) -> None:
    """Blur in place with a Gaussian that is cut off at three sigmas. `spare` has room for the values and a plane."""
    depth, height, width = size
    plane = height * width
    along_z = _bell(sigmas[0] if depth > 1 else np.float32(0))
    along_y = _bell(sigmas[1])
    along_x = _bell(sigmas[2])
    between = spare[len(values) :]
    for z in range(depth):
        smooth_axis(values[z * plane :], (height, width, 1), along_x, 0, 1, width, between)
        smooth_axis(between, (1, height, width), along_y, 0, 1, height, spare[z * plane :])
    smooth_axis(spare, (1, depth, plane), along_z, 0, 1, depth, values)


@kernel
def _bell(sigma: np.float32) -> Values:
    radius = int(3 * sigma + 0.5)
    weights = np.empty(2 * radius + 1, np.float32)
    weights[radius] = 1
    for tap in range(1, radius + 1):
        sigmas = tap / sigma
        weights[radius - tap] = weights[radius + tap] = math.exp(-0.5 * (sigmas * sigmas))
    return weights


@kernel
def lower_resolution(values: Values, size: Triple, fractions: Values, spare: Values) -> None:
    """Keep a fraction of the voxels along each axis by nearest, and bring them back up linearly, in place."""
    depth, height, width = size
    kept_planes, planes = _down_and_up(depth, fractions[0])
    kept_rows, rows = _down_and_up(height, fractions[1])
    kept_columns, columns = _down_and_up(width, fractions[2])
    lefts = np.empty(width, np.uint64)
    rights = np.empty(width, np.uint64)
    weights = np.empty(width, np.float32)
    for x in range(width):
        lefts[x] = kept_columns[int(columns[x])]
        rights[x] = kept_columns[math.ceil(columns[x])]
        weights[x] = columns[x] % 1

    # Only the rows that are kept need the slow step along x.
    for z in range(len(kept_planes)):
        for y in range(len(kept_rows)):
            source = np.uint64((kept_planes[z] * height + kept_rows[y]) * width)
            target = (z * len(kept_rows) + y) * width
            for x in range(width):
                left = values[source + lefts[x]]
                spare[np.uint64(target + x)] = left + (values[source + rights[x]] - left) * weights[x]

    for z in range(depth):
        front = int(planes[z]) * len(kept_rows) * width
        back = math.ceil(planes[z]) * len(kept_rows) * width
        z_weight = np.float32(planes[z] % 1)
        for y in range(height):
            upper = int(rows[y]) * width
            lower = math.ceil(rows[y]) * width
            y_weight = np.float32(rows[y] % 1)
            target = (z * height + y) * width
            for x in range(width):
                near = spare[np.uint64(front + upper + x)]
                near += (spare[np.uint64(front + lower + x)] - near) * y_weight
                far = spare[np.uint64(back + upper + x)]
                far += (spare[np.uint64(back + lower + x)] - far) * y_weight
                values[np.uint64(target + x)] = near + (far - near) * z_weight


@kernel
def _down_and_up(length: int, fraction: np.float32) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The voxels that are kept along an axis, and each voxel's coordinate among those."""
    count = max(int(length * fraction + 0.5), 1)
    kept = np.empty(count, np.int64)
    for index in range(count):
        kept[index] = (2 * index + 1) * length // (2 * count)
    places = np.empty(length)
    for index in range(length):
        places[index] = min(max((index + 0.5) * count / length - 0.5, 0.0), count - 1.0)
    return kept, places
