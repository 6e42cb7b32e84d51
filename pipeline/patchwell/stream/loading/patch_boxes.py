"""Where the patches of one batch lie, and how they are laid out in its arrays."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from patchwell.core.arrays import Booleans, Floats, Integers
from patchwell.core.lazy import lazy_property
from patchwell.core.space.geometry import triple
from patchwell.core.space.points import with_z
from patchwell.reader.output_buffer import OutputBuffer
from patchwell.stream.augmentation.warping import Warp
from patchwell.stream.loading.buffer_pool import NO_POOL, BufferPool
from patchwell.stream.loading.warped_reading import mark_inside
from patchwell.stream.selecting.selection import Selection


@dataclass(frozen=True, eq=False)
class PatchBoxes:
    """A *box* is the voxels that a patch takes from its item, before they are flipped and turned."""

    selection: Selection
    items: Integers
    origins: Integers
    size: tuple[int, ...]
    # For each patch, the matrix that flips and turns its box. None leaves every box as it is.
    to_patch: Floats | None
    channels_last: bool
    buffers: BufferPool
    # For each patch, its warp or None. This is None if no patch has one.
    warps: list[Warp | None] | None = None
    # The (2, ndim) corners of the part of each box that has weight, or None for all of it.
    shares: Integers | None = None

    @lazy_property
    def rows(self) -> Integers:
        """Each patch's item, as a row of the version."""
        return self.selection.rows[self.items]

    @lazy_property
    def corners(self) -> Integers:
        """The origins with a z."""
        return with_z(self.origins, 0)

    @property
    def to_item(self) -> Floats:
        """For each patch, the matrix from its (z, y, x, 1) to its item's. An elastic field is not part of it."""
        matrices = np.tile(np.eye(4), (len(self.items), 1, 1))
        matrices[:, :3, 3] = self.corners
        for patch, warp in self.warped:
            matrices[patch] = warp.matrix
        if self.to_patch is None:
            return matrices
        return np.asarray(matrices @ np.rint(np.linalg.inv(self.to_patch)))

    @property
    def from_item_axes(self) -> Floats:
        """For each patch, the rotation that takes a direction in its item to the same direction in it."""
        sizes = with_z(self.selection.version.images.take(self.rows).voxel_sizes_or_cubes, 1)
        physical = sizes[:, :, None] * self.to_item[:, :3, :3]
        return np.asarray(physical / np.linalg.norm(physical, axis=1, keepdims=True)).swapaxes(1, 2)

    @lazy_property
    def warped(self) -> list[tuple[int, Warp]]:
        """The patches that are interpolated, each with its warp."""
        return [(patch, warp) for patch, warp in enumerate(self.warps or ()) if warp]

    def with_context(self, planes: int) -> Self:
        """Widen patches that are one plane deep by so many planes on either side."""
        return replace(
            self,
            origins=self.origins - (planes, 0, 0),
            size=(1 + 2 * planes, *self.size[1:]),
            warps=self.warps and [warp and warp.from_plane(-planes) for warp in self.warps],
        )

    def turned(self, corners: Integers) -> Integers:
        """Where a part of each box, given by its (2, ndim) corners, lies once the box is flipped and turned."""
        if self.to_patch is None:
            return corners
        axes = slice(3 - len(self.size), 3)
        edges = np.einsum("nij,nkj->nki", self.to_patch[:, axes, axes], corners - 0.5) + self.to_patch[:, None, axes, 3]
        return np.sort(np.rint(edges + 0.5).astype(np.int64), axis=1)

    @lazy_property
    def insides(self) -> list[Booleans | None]:
        """For each finished patch, which voxels lie in the item, or None if all do."""
        found: list[Booleans | None] = [None] * len(self.items)
        shapes = self.selection.version.shapes[self.rows]
        corners = np.clip(np.stack([-self.origins, shapes - self.origins], axis=1), 0, self.size)
        overhangs = (corners[:, 1] - corners[:, 0] < self.size).any(axis=1) & self._is_copied
        if overhangs.any():
            for patch, (firsts, stops) in compress(enumerate(self.turned(corners).tolist()), overhangs):
                inside = np.zeros(self.size, bool)
                inside[*map(slice, firsts, stops)] = True
                found[patch] = inside
        for patch, warp in self.warped:
            found[patch] = self._inside_warped(patch, warp)
        return found

    def only(self, patches: Integers) -> Self:
        """Some of the patches, without their shares."""
        warps = [self.warps[patch] for patch in patches.tolist()] if self.warps else []
        return replace(
            self,
            items=self.items[patches],
            origins=self.origins[patches],
            to_patch=None if self.to_patch is None else self.to_patch[patches],
            buffers=NO_POOL,
            warps=warps if any(warps) else None,
            shares=None,
        )

    def output(self, key: str, channels: int | None, dtype: DTypeLike) -> tuple[NDArray[Any], OutputBuffer]:
        """An uninitialised array for the batch, and the way into it. With `channels=None` it has no channel axis."""
        if channels is None:
            shape = self.size
        elif self.channels_last:
            shape = (*self.size, channels)
        else:
            shape = (channels, *self.size)
        array = self.buffers.take(key, (len(self.items), *shape), dtype)
        output = OutputBuffer.on(array, channels or 1, triple(self.size), self.channels_last, to_patch=self.to_patch)
        return array, output

    def clear_padding(self, array: NDArray[Any], has_channels: bool) -> None:
        """Zero what has been drawn beyond the item in warped patches. In others, drawing stops at the item's edge."""
        for patch, _ in self.warped:
            inside = self.insides[patch]
            if inside is not None:
                array[patch] *= inside[..., None] if has_channels and self.channels_last else inside

    def _inside_warped(self, patch: int, warp: Warp) -> Booleans | None:
        size = triple(self.size)
        extent = self.extents[patch]
        low, high = warp.bounds(np.zeros(3), np.array(size) - 1.0)
        if (low >= -0.5).all() and (high < extent - 0.5).all():
            return None
        inside = np.empty((1, *self.size), np.uint8)
        to_patch = None if self.to_patch is None else self.to_patch[patch : patch + 1]
        mark_inside(triple(extent), warp, OutputBuffer.on(inside, 1, size, to_patch=to_patch))
        return np.asarray(inside[0].view(np.bool_))

    @lazy_property
    def extents(self) -> Integers:
        """The stored (z, y, x) shape of each patch's item."""
        return with_z(self.selection.version.shapes[self.rows], 1)

    @lazy_property
    def _is_copied(self) -> Booleans:
        if self.warps is None:
            return np.ones(len(self.items), bool)
        return np.array([warp is None for warp in self.warps])
