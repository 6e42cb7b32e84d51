"""What every target can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Booleans, Integers
from patchwell.core.kinds import Kind
from patchwell.errors import OptionError
from patchwell.stream.loading.patch_request import Batch, PatchRequest

# How many of the patch's voxels one of a coarse target's covers, along each of its axes.
Stride = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class JoinedClasses:
    """The classes of several datasets, as one of them sees them."""

    names: tuple[str, ...]
    # The place in `names` of each of its own classes.
    ids: Integers
    # For its targets of masks and of points, which of the classes any of the datasets has in the same target.
    shown_by: dict[Kind, Booleans]
    # As `names` and `ids`, for the labels of whole items.
    label_names: tuple[str, ...]
    label_ids: Integers
    # The name of each value, if labels are vectors.
    vector_names: tuple[str, ...]
    # Each class's radius, from the first dataset that gives it one.
    radii: dict[str, str]


class Target(ABC):
    """Makes what a model is to predict."""

    # The annotation that it is made from.
    kind: ClassVar[Kind]
    # Whether its voxels are whole numbers, with 0 for the background.
    holds_ids: ClassVar[bool] = False
    # Whether it has the patch's axes.
    has_grid: ClassVar[bool] = True
    # Whether it can't write its channels last.
    needs_channels_first: ClassVar[bool] = False

    @property
    @abstractmethod
    def meaning(self) -> str:
        """What it holds, in words. Targets can share a batch if these are the same."""

    @abstractmethod
    def make(self, request: PatchRequest, key: str) -> Batch:
        """Return the target under `key`, and any further keys that go with it."""

    def coarse(self, request: PatchRequest, key: str, stride: Stride, fine: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """Make it on a coarser grid, with its channels first. `fine` gives it on the patch's own."""
        index: Any = (..., *middles(stride))
        nearest = fine()[index]
        array = request.buffers.take(key, nearest.shape, nearest.dtype)
        array[:] = nearest
        return array

    def labelled(self, request: PatchRequest, values: NDArray[Any], stride: Stride) -> Booleans:
        """Which voxels of each patch are no background. It is asked only if the channels aren't classes."""
        return np.asarray(values != 0)

    @property
    def channel_classes(self) -> list[list[int]] | None:
        """The classes that each channel shows, or None if its channels aren't classes."""
        return None

    def joined(self, classes: JoinedClasses) -> Self:
        """The same target, with the class ids of several datasets."""
        return self


def check_holds(dtype: np.dtype[Any], last_id: int) -> None:
    """Raise `OptionError` unless a `target_dtype` is a type that the kernels write, with room for the ids."""
    is_float = dtype in (np.float32, np.float64)
    is_wide_integer = dtype.kind in "iu" and last_id <= np.iinfo(dtype).max
    if not dtype.isnative or not (is_float or is_wide_integer):
        raise OptionError(f"target_dtype={dtype.name!r}: expected a NumPy type that holds the class id {last_id:,}")


def middles(stride: Stride) -> tuple[slice, ...]:
    """Picks the voxel at the middle of each coarse one, as nnU-Net's deep supervision does."""
    return tuple(slice(step // 2, None, step) for step in stride)
