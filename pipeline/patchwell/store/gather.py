"""The hot loop: from a shard's chunks to float32 in one pass."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.compiled import kernel
from patchwell.geometry import Triple


@kernel
def gather(
    values: NDArray[Any],
    index: NDArray[np.uint64],
    sparse: bool,
    chunk: Triple,
    extent: Triple,
    origin: Triple,
    halves: NDArray[np.float32] | None,
    terms: NDArray[np.floating[Any]],
    out: NDArray[Any],
) -> bool:
    """Write `(stored - centre) * gain + bias` wherever the shard and the patch overlap.

    `extent` is the shard's valid voxels, and `origin` is where `out`, a contiguous (c, z, y, x) array,
    starts relative to them. `terms` has the centre, gain and bias of each channel, and its type sets
    the precision. numba has no float16, so such values come as uint16 with `halves` to look them up.

    Returns False at the first index entry that isn't a whole chunk within `values`. If the shard is
    `sparse`, an absent chunk is passed over instead.
    """
    channels, depth, height, width = out.shape
    flat = out.reshape(-1)
    z_low, z_high = max(origin[0], 0), min(origin[0] + depth, extent[0])
    y_low, y_high = max(origin[1], 0), min(origin[1] + height, extent[1])
    x_low, x_high = max(origin[2], 0), min(origin[2] + width, extent[2])
    if z_low >= z_high or y_low >= y_high or x_low >= x_high:
        return True
    z_cells = range(z_low // chunk[0], (z_high - 1) // chunk[0] + 1)
    y_cells = range(y_low // chunk[1], (y_high - 1) // chunk[1] + 1)
    x_cells = range(x_low // chunk[2], (x_high - 1) // chunk[2] + 1)
    if channels > min(index.shape[0], len(terms)):
        return False
    if z_cells.stop > index.shape[1] or y_cells.stop > index.shape[2] or x_cells.stop > index.shape[3]:
        return False
    chunk_values = chunk[0] * chunk[1] * chunk[2]

    for channel in range(channels):
        centre, gain, bias = terms[channel, 0], terms[channel, 1], terms[channel, 2]
        for z_cell in z_cells:
            z_zero = z_cell * chunk[0]
            for y_cell in y_cells:
                y_zero = y_cell * chunk[1]
                y_first, y_stop = max(y_low, y_zero), min(y_high, y_zero + chunk[1])
                for x_cell in x_cells:
                    x_zero = x_cell * chunk[2]
                    x_first, x_stop = max(x_low, x_zero), min(x_high, x_zero + chunk[2])

                    # As signed numbers, absurdly large entries turn negative and fail the same test.
                    offset = np.int64(index[channel, z_cell, y_cell, x_cell, 0])
                    length = np.int64(index[channel, z_cell, y_cell, x_cell, 1])
                    if sparse and offset == length == -1:
                        continue
                    start = offset // values.itemsize
                    if offset % values.itemsize or length != chunk_values * values.itemsize:
                        return False
                    if start < 0 or start > len(values) - chunk_values:
                        return False

                    for z in range(max(z_low, z_zero), min(z_high, z_zero + chunk[0])):
                        source = start + ((z - z_zero) * chunk[1] + y_first - y_zero) * chunk[2] + x_first - x_zero
                        row = (channel * depth + z - origin[0]) * height + y_first - origin[1]
                        target = row * width + x_first - origin[2]
                        for _ in range(y_stop - y_first):
                            # Unsigned positions need no test for negative ones, which lets the loop vectorise.
                            for x in range(x_stop - x_first):
                                stored = values[np.uint64(source + x)]
                                value = terms.dtype.type(stored if halves is None else halves[stored])
                                flat[np.uint64(target + x)] = (value - centre) * gain + bias
                            source += chunk[2]
                            target += width
    return True
