"""Zeiss CZI, through Zeiss's pylibCZIrw.

A file is a heap of subblocks. Each is a rectangle of one plane, and has a coordinate along each of the file's
dimensions. The library draws those that touch a region, which stitches a mosaic by its stage positions.
"""

import math
from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from patchwell.core.lazy import import_extra
from patchwell.core.space.geometry import ceil_div
from patchwell.formats.arrays.regions import Region, region_shape
from patchwell.formats.header import COLOUR_NAMES, Header, Traits, UnreadableError, coarser_header, stated_names
from patchwell.fs.paths import Location, is_local

_PLANE_DIMENSIONS = "TCZ"
# Each combination of these is an image of its own.
_IMAGE_DIMENSIONS = {"S": "scene", "B": "block", "V": "view", "I": "illumination", "R": "rotation", "H": "phase"}
# The type of a value, and the number of values in a pixel.
_PIXEL_TYPES = {
    "Gray8": (np.uint8, 1),
    "Gray16": (np.uint16, 1),
    "Gray32Float": (np.float32, 1),
    "Bgr24": (np.uint8, 3),
    "Bgr48": (np.uint16, 3),
    "Bgr96Float": (np.float32, 3),
}
# The library's zoom has 32 bits. Beyond this, their rounding may cost a region its last row.
_MOST_FACTOR = 128

# An image's coordinate along each of the dimensions that tell images apart.
_Place = tuple[tuple[str, int], ...]


class _Subblock(NamedTuple):
    plane: tuple[int, ...]
    top: int
    left: int
    height: int
    width: int
    pixel_type: str


@dataclass(frozen=True)
class CziArray:
    """One image of a file, as (t, c, z, y, x, colour)."""

    path: Location
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    source_chunk: tuple[int, ...]
    place: _Place
    # The file's coordinates along T, C and Z, which needn't start at 0.
    planes: tuple[tuple[int, ...], ...]
    top: int
    left: int
    # How many pixels of the full resolution one of its own spans.
    factor: int = 1

    def read(self, region: Region) -> NDArray[Any]:
        *plane_spans, rows, columns, colours = region
        out = np.empty(region_shape(region), self.dtype)
        wanted = [coordinates[span] for coordinates, span in zip(self.planes, plane_spans, strict=True)]
        height, width = region_shape((rows, columns))
        left = self.left + columns.start * self.factor
        top = self.top + rows.start * self.factor
        rectangle = (left, top, width * self.factor, height * self.factor)
        place = dict(self.place)
        scene = place.pop("S", None)
        with _open(self.path) as czi:
            for index in np.ndindex(out.shape[:3]):
                plane = {name: wanted[axis][index[axis]] for axis, name in enumerate(_PLANE_DIMENSIONS)}
                pixels = czi.read(roi=rectangle, plane=place | plane, scene=scene, zoom=1 / self.factor)
                out[index] = pixels[..., ::-1][..., colours]  # Blue is stored first.
        return out


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe each scene of a file."""
    if not is_local(path):
        raise UnreadableError("CZI is read only from a disk; download the file")
    with _open(path) as czi:
        images, factors = _subblocks(czi)
        metadata = ElementTree.fromstring(czi.raw_metadata)
    if not images:
        raise UnreadableError("it holds no image at full resolution")
    microns = [_microns(metadata, axis) for axis in "ZYX"]
    channels = metadata.iterfind("Metadata/Information/Image/Dimensions/Channels/Channel")
    names = dict(enumerate(channel.get("Name") for channel in channels))
    varying = {name for name in _IMAGE_DIMENSIONS if len({dict(place).get(name) for place in images}) > 1}
    headers = []
    for place, subblocks in sorted(images.items()):
        array = _array(path, place, subblocks)
        name = "_".join(f"{_IMAGE_DIMENSIONS[letter]}{number}" for letter, number in place if letter in varying)
        channel_names = COLOUR_NAMES.get(array.shape[-1]) or stated_names(list(map(names.get, array.planes[1])))
        traits = Traits(channel_names=channel_names)
        full = Header(array, "tczyxc", (None, None, *microns, None), "um", name, traits=traits)
        level_factors = sorted(factor for factor in factors[place] if factor <= _MOST_FACTOR)
        coarser = tuple(partial(_level_header, full, array, factor) for factor in level_factors)
        headers.append(replace(full, coarser=coarser))
    return headers


def _level_header(full: Header, array: CziArray, factor: int) -> Header:
    """Describe a level of the pyramid, whose subblocks the library draws when it is asked for their zoom."""
    *planes, height, width, samples = array.shape
    shape = (*planes, ceil_div(height, factor), ceil_div(width, factor), samples)
    chunk = tuple(map(min, array.source_chunk, shape))
    return coarser_header(full, replace(array, shape=shape, source_chunk=chunk, factor=factor))


def _open(path: Location) -> AbstractContextManager[Any]:
    opened: AbstractContextManager[Any] = import_extra("pylibCZIrw.czi", "microscopy").open_czi(str(path))
    return opened


def _subblocks(czi: Any) -> tuple[dict[_Place, list[_Subblock]], dict[_Place, set[int]]]:
    """Return each image's subblocks at full resolution, and how many times coarser the levels of its pyramid are."""
    images = defaultdict(list)
    factors: dict[_Place, set[int]] = defaultdict(set)

    def add(_: int, subblock: Any) -> bool:
        box = subblock.logicalRect
        stored = subblock.physicalSize
        coordinate = subblock.coordinate.to_dict()
        place = tuple((name, coordinate[name]) for name in _IMAGE_DIMENSIONS if name in coordinate)
        if (stored.h, stored.w) == (box.h, box.w):
            plane = tuple(coordinate.get(name, 0) for name in _PLANE_DIMENSIONS)
            images[place].append(_Subblock(plane, box.y, box.x, box.h, box.w, subblock.pixelType.name))
        else:
            factors[place].add(_factor(max(box.h, box.w) / max(stored.h, stored.w)))
        return True  # Asks for the next.

    czi.enumerate_subblocks(add)
    return images, factors


def _factor(ratio: float) -> int:
    """Each level is 2 or 3 times coarser than the last. The sides of its subblocks are rounded."""
    powers = [base ** max(round(math.log(ratio, base)), 1) for base in (2, 3)]
    return int(min(powers, key=lambda power: abs(math.log(power / ratio))))


def _array(path: Location, place: _Place, subblocks: list[_Subblock]) -> CziArray:
    pixel_type, *other_types = sorted({subblock.pixel_type for subblock in subblocks})
    if other_types or pixel_type not in _PIXEL_TYPES:
        kinds = " and ".join([pixel_type, *other_types])
        raise UnreadableError(f"its pixels are {kinds}, and must all be of one grey or RGB type; export OME-TIFF")
    dtype, samples = _PIXEL_TYPES[pixel_type]
    held = {subblock.plane for subblock in subblocks}
    planes = tuple(tuple(sorted(set(coordinates))) for coordinates in zip(*held, strict=True))
    needed = math.prod(map(len, planes))
    if len(held) < needed:  # The library would draw them black.
        raise UnreadableError(f"it has {len(held):,} of {needed:,} planes; was the acquisition stopped early?")

    top = min(subblock.top for subblock in subblocks)
    left = min(subblock.left for subblock in subblocks)
    height = max(subblock.top + subblock.height for subblock in subblocks) - top
    width = max(subblock.left + subblock.width for subblock in subblocks) - left
    tile = (max(subblock.height for subblock in subblocks), max(subblock.width for subblock in subblocks))
    shape = (*map(len, planes), height, width, samples)
    return CziArray(path, shape, np.dtype(dtype), (1, 1, 1, *tile, samples), place, planes, top, left)


def _microns(metadata: ElementTree.Element, axis: str) -> float | None:
    metres = metadata.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value")
    return float(metres) * 1e6 if metres else None
