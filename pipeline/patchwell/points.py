"""Point labels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, eq=False)
class Points:
    """The points of one item: (N, ndim) voxel coordinates in (z,) y, x order, and (N,) class ids."""

    coords: NDArray[np.float64]
    classes: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.coords)


def nearest_voxels(coords: NDArray[np.float64]) -> NDArray[np.int64]:
    """Coordinate `i` is the centre of voxel `i`; halves round up."""
    return np.floor(np.clip(coords, -(2.0**62), 2.0**62) + 0.5).astype(np.int64)


def inside(coords: NDArray[np.float64], shape: ArrayLike) -> NDArray[np.bool_]:
    """Which points have their nearest voxel in an item of this shape."""
    voxels = nearest_voxels(coords)
    return np.asarray(((voxels >= 0) & (voxels < np.asarray(shape))).all(axis=1))
