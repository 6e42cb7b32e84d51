"""Targets that are made from points, patch by patch, so that none is stored."""

import itertools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchwell.core import limits
from patchwell.core.arguments import whole_number
from patchwell.core.arrays import Floats
from patchwell.core.kinds import Kind
from patchwell.core.space.geometry import Triple, triple
from patchwell.core.space.points import nearest_voxels
from patchwell.core.space.transform import apply_each
from patchwell.errors import OptionError
from patchwell.reader.kernels.slabs import clear
from patchwell.reader.output_buffer import OutputBuffer
from patchwell.store.versions import Version
from patchwell.stream.augmentation.warping import Warping
from patchwell.stream.loading.buffer_pool import check_fits
from patchwell.stream.loading.patch_request import Batch, PatchRequest
from patchwell.stream.selecting.selection import Selection
from patchwell.stream.targets.particles import Particles
from patchwell.stream.targets.rasterising import HEATMAP_REACH, Nearby, paint_heatmaps, paint_spheres
from patchwell.stream.targets.target import JoinedClasses, Stride, Target, check_holds, middles


@dataclass(frozen=True)
class _OfPoints(Target):
    kind = Kind.POINTS

    particles: Particles

    def joined(self, classes: JoinedClasses) -> Self:
        return replace(self, particles=self.particles.renumbered(classes.ids, len(classes.names)))


@dataclass(frozen=True)
class _Drawn(_OfPoints):
    """Points that are drawn on the patch's grid, or straight on a coarser one."""

    # How many radii from its point a drawing reaches.
    reach: ClassVar[float]

    @abstractmethod
    def _form(self) -> tuple[int | None, np.dtype[Any]]:
        """The number of channels, or None for no such axis, and the type."""

    @abstractmethod
    def _paint(self, near: Nearby, output: OutputBuffer) -> None:
        """Draw onto zeros."""

    def make(self, request: PatchRequest, key: str) -> Batch:
        channels, dtype = self._form()
        array, output = request.output(key, channels, dtype)
        clear(array)
        self._paint(self.particles.near(request, self.reach), output)
        request.clear_padding(array, has_channels=channels is not None)
        return {key: array}

    def coarse(self, request: PatchRequest, key: str, stride: Stride, fine: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        size = tuple(side // step for side, step in zip(request.size, stride, strict=True))
        array, output = replace(request, size=size, to_patch=None).output(key, *self._form())
        clear(array)
        near = self.particles.near(request, self.reach)
        self._paint(_on_coarse_grid(near, request.to_patch, triple(stride), triple(size)), output)
        for values, inside in zip(array, request.insides, strict=True):
            if inside is not None:
                values *= inside[middles(stride)]
        return array


def _on_coarse_grid(near: Nearby, to_patch: Floats | None, stride: Triple, size: Triple) -> Nearby:
    """Flip and turn the points first, since a stride is along the finished patch's axes."""
    coords = near.coords
    radii = near.radii
    steps = near.steps
    if to_patch is not None:
        patches = np.repeat(np.arange(len(steps)), np.diff(near.start))
        coords = apply_each(to_patch[patches], coords)
        swaps = abs(to_patch[:, :3, :3])
        radii = np.einsum("nij,nj->ni", swaps[patches], radii)
        steps = np.einsum("nij,nj->ni", swaps, steps)
    return near._replace(
        # A coarse voxel's centre is the centre of the voxels that it covers.
        coords=(coords + 0.5) / stride - 0.5,
        radii=radii / stride,
        low=np.zeros_like(near.low),
        high=np.zeros_like(near.low) + size,
        steps=steps * stride,
    )


@dataclass(frozen=True)
class Spheres(_Drawn):
    """Class ids in a sphere around each point, or in its one voxel if the particles have no size."""

    holds_ids = True
    reach = 1
    meaning = "class ids"

    dtype: np.dtype[Any]

    def joined(self, classes: JoinedClasses) -> Self:
        check_holds(self.dtype, len(classes.names) - 1)
        return super().joined(classes)

    def _form(self) -> tuple[None, np.dtype[Any]]:
        return None, self.dtype

    def _paint(self, near: Nearby, output: OutputBuffer) -> None:
        paint_spheres(near, output.strides, output.flat)


@dataclass(frozen=True)
class Heatmaps(_Drawn):
    """A channel for each class, with a Gaussian of height 1 at each point."""

    reach = HEATMAP_REACH
    meaning = "a channel for each class"

    @property
    def channel_classes(self) -> list[list[int]]:
        return [[number] for number in range(1, self.particles.class_count)] or [[]]

    def _form(self) -> tuple[int, np.dtype[Any]]:
        return max(self.particles.class_count - 1, 1), np.dtype(np.float32)

    def _paint(self, near: Nearby, output: OutputBuffer) -> None:
        paint_heatmaps(near, output.strides, output.flat)


@dataclass(frozen=True)
class PointLists(_OfPoints):
    """A row of coordinates and class for each point that is in the patch or reaches into it."""

    has_grid = False

    max_points: int

    @property
    def meaning(self) -> str:
        return f"up to {self.max_points:,} points"

    @classmethod
    def checked(
        cls,
        particles: Particles,
        selection: Selection,
        size: tuple[int, ...] | None,
        warping: Warping | None,
        max_points: int | None,
    ) -> "PointLists":
        """Without `max_points`, make room for the fullest patch. Raises `OptionError`."""
        if max_points is not None:
            return cls(particles, whole_number("max_points", max_points, least=1, most=limits.PATCHES))
        reach = particles.largest_radii(selection.version)[-selection.ndim :]
        window = None if size is None else size + 2 * np.ceil(reach)
        if warping:
            window = warping.largest_view(size, np.ceil(reach))
        return cls(particles, _most_points(selection.version, window))

    def make(self, request: PatchRequest, key: str) -> Batch:
        near = self.particles.near(request, reach=1)
        patches = np.repeat(np.arange(len(request.items)), np.diff(near.start))
        low = near.low[patches]
        high = near.high[patches]
        voxels = nearest_voxels(near.coords)
        is_inside = ((voxels >= low) & (voxels < high)).all(axis=1)
        reaches = ((near.coords + near.radii >= low) & (near.coords - near.radii <= high - 1)).all(axis=1)
        kept = is_inside | reaches
        patches = patches[kept]
        coords = near.coords[kept]

        count = np.bincount(patches, minlength=len(request.items))
        if count.max() > self.max_points:
            item = request.selection.version.ids[request.rows[count.argmax()]]
            raise OptionError(
                f"max_points={self.max_points}: a patch of {item} has {count.max():,} points; raise it, or leave it out"
            )
        if request.to_patch is not None:
            coords = apply_each(request.to_patch[patches], coords)

        ndim = request.selection.sample_ndim
        check_fits("with this `max_points`, the batch's target", (len(count), self.max_points, ndim + 1))
        target = np.zeros((len(count), self.max_points, ndim + 1), np.float32)
        rows = np.arange(len(patches)) - (count.cumsum() - count)[patches]
        target[patches, rows] = np.column_stack([coords[:, -ndim:], near.classes[kept]])
        return {key: target, "count": count}


def _most_points(version: Version, window: Floats | None) -> int:
    """An upper bound on the points in any window. It is over all items, so that both splits of a fold get one shape.

    A window lies within two cells of its size along each axis, so each point counts for the blocks of two that hold it.
    """
    points = version.all_points
    if window is None or not points.row_count:
        return max(int(points.lengths.max()), 1)
    cells = nearest_voxels(points.coords) // (np.minimum(window, limits.SIDE).astype(np.int64) + 1)
    cells, counts = np.unique(np.column_stack([points.owners, cells]), axis=0, return_counts=True)
    shifts = [(0, *shift) for shift in itertools.product((0, 1), repeat=len(window))]
    _, blocks = np.unique(np.concatenate([cells - shift for shift in shifts]), axis=0, return_inverse=True)
    return int(np.bincount(blocks.ravel(), np.tile(counts, len(shifts))).max())
