"""Leica LIF. liffile reads the project's tree of images, and each one's values lie uncompressed in one block."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any
from xml.etree.ElementTree import Element

from patchwell.core.lazy import import_extra
from patchwell.core.messages import some
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.arrays.views import Reoriented, View
from patchwell.formats.header import COLOUR_NAMES, BlockArray, Header, Traits, UnreadableError, stated_names
from patchwell.fs.paths import Location

_DESCRIPTION = "Data/Image/ImageDescription"
# The tiles of a scan (M) overlap, so they are counted as time points are, which keeps them in one fold.
_AXIS_LETTERS = {"T": "t", "M": "t", "Z": "z", "C": "c", "S": "c", "λ": "c", "Λ": "c", "Y": "y", "X": "x"}
_DIMENSION_IDS = {"X": 1, "Y": 2, "Z": 3}
_BLUE_TAG = "3"


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe each image of a project."""
    liffile = import_extra("liffile", "microscopy")
    with path.open("rb") as file, liffile.LifFile(file) as project:
        _rename_for_ids(project.xml_element)
        images = [image for image in project.images if _is_readable(image)]
        left_out = [image.path for image in project.images if not _is_readable(image)]
        if not images:
            raise UnreadableError("it holds no image with x and y; line scans and raw FLIM data aren't read")
        headers = [_header(path, image) for image in images]
        names = [image.path for image in images] if len(images) > 1 else [""]
    warnings = (f"line scans, raw FLIM data and empty images were left out: {some(left_out)}",) if left_out else ()
    return [replace(header, name=name, warnings=warnings) for header, name in zip(headers, names, strict=True)]


def _is_readable(image: Any) -> bool:
    return not image.is_flim and {"X", "Y"} <= set(image.sizes) and image.memory_block.size > 0


def _rename_for_ids(root: Element) -> None:
    """Make each name a sound step of an id. Leica's software allows namesakes, of which liffile would keep one."""
    for children in root.iter("Children"):
        seen: Counter[str] = Counter()
        for element in children.iterfind("Element"):
            name = re.sub(r"[/\\]|^\.*$", "_", element.get("Name", ""))
            seen[name] += 1
            element.set("Name", name if seen[name] == 1 else f"{name} ({seen[name]})")


def _header(path: Location, image: Any) -> Header:
    axes = "".join(_AXIS_LETTERS.get(axis, "?") for axis in image.sizes)
    steps = tuple(_microns(image, axis) for axis in image.sizes)
    names = COLOUR_NAMES[3] if image.sizes.get("S") == 3 else stated_names(_channel_values(image, "LUTName"))
    return Header(_array(path, image), axes, steps, "um", traits=Traits(channel_names=names))


def _array(path: Location, image: Any) -> BlockArray:
    stored_sizes = dict(image.sizes)
    if "S" in stored_sizes:  # Rows of colour pixels are padded.
        pixel_bytes = stored_sizes["S"] * image.dtype.itemsize
        stored_sizes["X"] = int(_dimension(image, "Y").get("BytesInc")) // pixel_bytes
    stored = RawArray(path, image.memory_block.offset, tuple(stored_sizes.values()), image.dtype)
    if stored.nbytes != image.memory_block.size:
        raise UnreadableError(
            f"its image {image.path} has {image.memory_block.size:,} of {stored.nbytes:,} bytes; "
            "was the acquisition stopped early?"
        )
    stored.check_length()
    array = stored if stored.shape == image.shape else _Unpadded(stored, image.shape)
    if "S" in stored_sizes and _channel_values(image, "ChannelTag")[0] == _BLUE_TAG:
        return Reoriented(array, flipped=(list(stored_sizes).index("S"),))
    return array


@dataclass(frozen=True, slots=True)
class _Unpadded(View):
    """Shows only the start of each axis."""

    sides: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sides

    @property
    def source_chunk(self) -> tuple[int, ...]:
        return tuple(map(min, self.inner.source_chunk, self.sides))


def _dimension(image: Any, axis: str) -> Any:
    return image.xml_element.find(f"{_DESCRIPTION}/Dimensions/DimensionDescription[@DimID='{_DIMENSION_IDS[axis]}']")


def _microns(image: Any, axis: str) -> float | None:
    """A dimension's length runs from the first voxel's centre to the last's, and is negative if it runs downwards."""
    if axis not in _DIMENSION_IDS or _dimension(image, axis).get("Unit") != "m":
        return None
    return abs(float(_dimension(image, axis).get("Length"))) * 1e6 / (int(image.sizes[axis]) - 1)


def _channel_values(image: Any, attribute: str) -> list[str]:
    """Return an attribute of each channel, in the order in which they are stored."""
    channels = image.xml_element.findall(f"{_DESCRIPTION}/Channels/ChannelDescription")
    return [channel.get(attribute) for channel in sorted(channels, key=lambda channel: int(channel.get("BytesInc")))]
