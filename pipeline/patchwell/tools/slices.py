"""A picture of one item: orthogonal slices, with its mask and points drawn over them."""

import colorsys
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from patchwell.errors import OptionError
from patchwell.points import inside, nearest_voxels
from patchwell.stream.item import Item

_TILE_VALUES = 2**20
_PLANES_SEARCHED = 9
_CONTRAST = (0.5, 99.5)
_MASK_OPACITY = 0.4
_GAP = 4
_RING = 3
_MOST_RINGS = 2000


def slices_png(item: Item, side: int = 256, through: Sequence[int] | None = None) -> bytes:
    """A volume's yx, zx and zy slices from left to right, or an image whole, in true proportions.

    The longest axis takes `side` pixels. The slices meet in the voxel `through`: by default one with a label, or else
    the middle. Memory doesn't grow with the item.
    """
    ndim = len(item.shape)
    if side < 1 or (through is not None and not (len(through) == ndim and inside(np.array([through]), item.shape))):
        raise OptionError(f"side={side}, through={through}: expected a size above 0 and a voxel of {item!r}")
    extent = np.multiply(item.shape, item.spacing or 1.0)
    pixels = tuple(max(1, round(side * length / extent.max())) for length in extent.tolist())
    masked = _has_mask(item)
    centre = tuple(_telling_voxel(item, pixels, masked) if through is None else through)
    planes = [_Plane(item, centre, axes, pixels) for axes in ([(1, 2), (0, 2), (0, 1)] if ndim == 3 else [(0, 1)])]
    values = [plane.values() for plane in planes]
    low, high = _grey_range(values)

    sizes = [plane.size for plane in planes]
    sheet = Image.new("RGB", (sum(width + _GAP for width, _ in sizes) - _GAP, max(height for _, height in sizes)))
    left = 0
    for plane, shown in zip(planes, values, strict=True):
        colours = np.nan_to_num(np.clip((shown - low) / (high - low), 0, 1)) * np.full(3, 255.0)
        if masked:
            _tint(colours, plane.classes())
        panel = Image.fromarray(colours.round().astype(np.uint8)).resize(plane.size, Image.Resampling.NEAREST)
        _ring_points(panel, plane)
        sheet.paste(panel, (left, 0))
        left += panel.width + _GAP
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return file.getvalue()


def class_colour(class_id: int) -> tuple[int, int, int]:
    """Steps of the golden angle keep any run of ids apart."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((class_id - 1) * 0.382 % 1, 0.85, 1))
    return red, green, blue


@dataclass(frozen=True)
class _Plane:
    """A slice, read tile by tile into cells: one a pixel, or one a voxel if those are fewer."""

    item: Item
    centre: tuple[int, ...]
    # The axes that run down and across.
    axes: tuple[int, int]
    pixels: tuple[int, ...]

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels[self.axes[1]], self.pixels[self.axes[0]]

    @property
    def cells(self) -> list[int]:
        return [min(self.item.shape[axis], self.pixels[axis]) for axis in self.axes]

    def values(self) -> NDArray[np.float64]:
        """Each cell's mean, channels last; NaN where nothing is finite. Only a three-channel image is in colour."""
        channels = 3 if (self.item.channels, len(self.item.shape)) == (3, 2) else 1
        sums, counts = np.zeros((2, channels, *self.cells))
        for origin, size, cells, starts in self._tiles():
            tile = self.item.read(origin, size)[:channels].reshape(channels, *(size[axis] for axis in self.axes))
            finite = np.isfinite(tile)
            sums[:, *cells] += _pooled(np.add, np.where(finite, tile, 0).astype(np.float64), starts)
            counts[:, *cells] += _pooled(np.add, finite.astype(np.int32), starts)
        means: NDArray[np.float64] = sums / np.where(counts, counts, np.nan)
        return np.moveaxis(means, 0, -1)

    def classes(self) -> NDArray[np.int32]:
        """Each cell's highest id, so that a thin structure isn't lost."""
        ids = np.zeros(self.cells, np.int32)
        for origin, size, cells, starts in self._tiles():
            tile = self.item.read_mask(origin, size).reshape([size[axis] for axis in self.axes])
            ids[*cells] = np.maximum(ids[*cells], _pooled(np.maximum, tile, starts))
        return ids

    def _tiles(self) -> Iterator[tuple[list[int], list[int], list[slice], list[NDArray[np.intp]]]]:
        """A box, the cells that it touches, and where in the box each of those starts."""
        shape, step = self.item.shape, max(1, math.isqrt(_TILE_VALUES // self.item.channels))
        for corner in product(*(range(0, shape[axis], step) for axis in self.axes)):
            origin, size, cells, starts = list(self.centre), [1] * len(shape), [], []
            for axis, start, count in zip(self.axes, corner, self.cells, strict=True):
                origin[axis], size[axis] = start, min(step, shape[axis] - start)
                owners = np.arange(start, start + size[axis]) * count // shape[axis]
                cells.append(slice(owners[0], owners[-1] + 1))
                starts.append(np.unique(owners, return_index=True)[1])
            yield origin, size, cells, starts


def _pooled(merge: np.ufunc, tile: NDArray[Any], starts: Sequence[NDArray[np.intp]]) -> NDArray[Any]:
    return merge.reduceat(merge.reduceat(tile, starts[1], axis=-1), starts[0], axis=-2)


def _has_mask(item: Item) -> bool:
    try:
        item.read_mask(0, 1)
    except OptionError:
        return False
    return True


def _telling_voxel(item: Item, pixels: tuple[int, ...], masked: bool) -> list[int]:
    shape = np.array(item.shape)
    middle: list[int] = (shape // 2).tolist()
    if len(shape) == 2:
        return middle
    if (points := item.points) and len(voxels := nearest_voxels(points.coords[inside(points.coords, shape)])):
        return [*map(int, voxels[np.abs(voxels - middle).sum(axis=1).argmin()])]
    if masked:
        depths = {(2 * step + 1) * item.shape[0] // (2 * _PLANES_SEARCHED) for step in range(_PLANES_SEARCHED)}
        planes = {z: _Plane(item, (z, 0, 0), (1, 2), pixels).classes() > 0 for z in sorted(depths)}
        z = max(planes, key=lambda depth: int(planes[depth].sum()))
        if len(cells := np.argwhere(planes[z])):
            cell = cells[np.abs(cells - np.median(cells, axis=0)).sum(axis=1).argmin()]
            return [z, *map(int, (cell + 0.5) * shape[1:] / planes[z].shape)]
    return middle


def _grey_range(planes: Sequence[NDArray[np.float64]]) -> tuple[float, float]:
    """From percentiles, since one hot pixel would flatten the rest; from the extremes if nearly all is alike."""
    values = np.concatenate([plane[np.isfinite(plane)] for plane in planes])
    for bounds in (_CONTRAST, (0, 100)) if len(values) else ():
        low, high = np.percentile(values, bounds).tolist()
        if low < high:
            return low, high
    level = float(values[0]) if len(values) else 0.0
    return level - (abs(level) or 1), level + (abs(level) or 1)


def _tint(colours: NDArray[np.float64], ids: NDArray[np.int32]) -> None:
    present, which = np.unique(ids[ids > 0], return_inverse=True)
    tints = np.array([class_colour(one) for one in present.tolist()]).reshape(-1, 3)[which]
    colours[ids > 0] += _MASK_OPACITY * (tints - colours[ids > 0])


def _ring_points(panel: Image.Image, plane: _Plane) -> None:
    """Those in the slice, or about a ring's radius from it."""
    if not (points := plane.item.points):
        return
    scale = np.divide(plane.pixels, plane.item.shape)
    depth = np.delete(np.abs(points.coords - plane.centre) / np.maximum(0.5, _RING / scale), plane.axes, axis=1)
    near = np.flatnonzero((depth <= 1).all(axis=1))
    pen = ImageDraw.Draw(panel)
    for at in near[:: len(near) // _MOST_RINGS + 1].tolist():
        y, x = ((points.coords[at] + 0.5) * scale)[list(plane.axes)].tolist()
        pen.ellipse((x - _RING, y - _RING, x + _RING, y + _RING), outline=class_colour(int(points.classes[at])))
