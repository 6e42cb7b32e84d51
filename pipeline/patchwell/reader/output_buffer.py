"""Where the voxels of a batch are written."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.space.geometry import Triple
from patchwell.reader.kernels.slabs import Destination, destination_of


@dataclass(frozen=True, eq=False)
class OutputBuffer:
    """One contiguous array that receives boxes.

    A box is flipped, turned or written channels-last just by giving it other strides, so none of that needs a copy.
    """

    # All the boxes as one line of values, which is how the kernels address them.
    flat: NDArray[Any]
    channels: int
    size: Triple
    # A row for each box: the place of its first voxel in the flat array, then its strides along c, z, y and x.
    strides: Integers
    # Whether it is read again at once, and so should stay in the processor's cache.
    is_scratch: bool = False
    # Each box's own size, if they differ. `size` is then the first's.
    sizes: list[Triple] | None = None
    # Whether any box may be flipped or turned.
    is_turned: bool = False

    @classmethod
    def on(
        cls,
        array: NDArray[Any],
        channels: int,
        size: Triple,
        channels_last: bool = False,
        *,
        to_patch: Floats | None = None,
    ) -> "OutputBuffer":
        """Lay boxes out in `array`, one after another.

        Args:
            array: A C-contiguous array with the boxes along its first axis.
            channels: The number of channels in each box.
            size: The (z, y, x) size of each box.
            channels_last: Whether the channels are the last axis of each box, and not the first.
            to_patch: For each box, the 4×4 matrix that takes its (z, y, x, 1) to the output patch's. It may only flip
                axes, and swap axes of equal length. By default every box is written as it is stored.
        """
        count = len(array)
        voxels = math.prod(size)
        assert array.flags.c_contiguous
        assert array.size == count * channels * voxels

        patch_strides = np.array([size[1] * size[2], size[2], 1])
        strides = np.empty((count, 5), np.int64)
        strides[:, 0] = np.arange(count) * channels * voxels
        if channels_last:
            patch_strides *= channels
            strides[:, 1] = 1
        else:
            strides[:, 1] = voxels

        if to_patch is None:
            strides[:, 2:] = patch_strides
        else:
            to_flat = patch_strides @ to_patch[:, :3].astype(np.int64)
            strides[:, 2:] = to_flat[:, :3]
            strides[:, 0] += to_flat[:, 3]
        return cls(array.reshape(-1), channels, size, strides, is_turned=to_patch is not None)

    @classmethod
    def packed(cls, flat: NDArray[Any], channels: int, sizes: list[Triple]) -> "OutputBuffer":
        """Lay (c, z, y, x) boxes of any sizes out in scratch memory, one after another."""
        strides = []
        first = 0
        for depth, height, width in sizes:
            strides.append((first, depth * height * width, height * width, width, 1))
            first += channels * depth * height * width
        assert flat.shape == (first,)
        return cls(flat, channels, sizes[0], np.array(strides), is_scratch=True, sizes=sizes)

    def size_of(self, box: int) -> Triple:
        """The (z, y, x) size of one box."""
        return self.sizes[box] if self.sizes else self.size

    def values_of(self, box: int) -> NDArray[Any]:
        """One box of a buffer that is `packed`, as (c, z, y, x)."""
        shape = (self.channels, *self.size_of(box))
        return self.flat[self.strides[box, 0] :][: math.prod(shape)].reshape(shape)

    @property
    def destination(self) -> Destination:
        """The array as `place_slab` takes it."""
        return destination_of(self.flat, self.is_scratch, self.is_turned)
