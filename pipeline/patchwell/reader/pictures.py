"""Reading from packs that hold picture files as they came."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Integers
from patchwell.core.space.geometry import Box, Triple, triple
from patchwell.reader.kernels.slabs import place_picture
from patchwell.reader.output_buffer import OutputBuffer
from patchwell.reader.read_requests import Bounds, Coefficients
from patchwell.store.parts.part import ShardRegion


def overlap_of(region: ShardRegion, origin: Triple, size: Triple) -> Box | None:
    """Return what a box has in common with a region, counted from the region's first voxel, or None if nothing."""
    start = []
    shape = []
    for axis in range(3):
        offset = origin[axis] - region.start[axis]
        first = max(offset, 0)
        stop = min(offset + size[axis], region.shape[axis])
        if stop <= first:
            return None
        start.append(first)
        shape.append(stop - first)
    return Box(triple(start), triple(shape))


@dataclass(frozen=True, eq=False)
class PictureRequest:
    """What one box of a batch takes from a picture."""

    output: OutputBuffer
    # The origins of all the batch's boxes, and which of them this one is.
    origins: Integers
    box: int
    # As `overlap_of` gives it.
    overlap: Box
    coefficients: Coefficients
    bounds: Bounds

    def fill(self, picture: NDArray[Any]) -> None:
        """Write the box's share of a decoded (y, x, c) picture."""
        target, channel_stride, *strides = self.output.strides[self.box].tolist()
        target += int(np.subtract(self.overlap.start, self.origins[self.box]) @ strides)
        place_picture(
            picture[self.overlap.slices()[1:]],
            np.ascontiguousarray(self.coefficients),
            np.array(self.bounds, self.coefficients.dtype),
            self.output.destination,
            target,
            (channel_stride, *strides[1:]),
        )
