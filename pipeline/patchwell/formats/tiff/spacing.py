"""The voxel size in a TIFF's OME or ImageJ metadata. Plain resolution tags only hold print sizes."""

import re
from functools import lru_cache
from typing import Any
from xml.etree import ElementTree

from patchwell.core.units import ANGSTROMS, convert, unit_named

# The step along each axis of an array, and the unit of all.
Steps = tuple[tuple[float | None, ...], str | None]
# For each of Z, Y and X that the file mentions, a size and the name of its unit.
_Lengths = dict[str, tuple[float, str]]


def tiff_spacing(tiff: Any, series: Any, number: int) -> Steps:
    """Return the step along each axis of the file's series `number`, and the unit of all, which is that of X."""
    stated: _Lengths = {}
    if series.kind == "ome":
        stated = _ome_lengths(ome_pixels(tiff.ome_metadata)[number])
    elif tiff.is_imagej:
        stated = _imagej_lengths(tiff.imagej_metadata, series.keyframe)
    return _steps(stated, series.axes)


def ome_spacing(pixels: ElementTree.Element, axes: str) -> Steps:
    """As `tiff_spacing`, for the image that this element describes."""
    return _steps(_ome_lengths(pixels), axes)


def _steps(stated: _Lengths, axes: str) -> Steps:
    physical: _Lengths = {}
    for axis, (size, unit_name) in stated.items():
        unit = unit_named(unit_name)
        if unit in ANGSTROMS:
            physical[axis] = (size, unit)
    if "X" not in physical:
        return (), None
    _, common_unit = physical["X"]
    steps = {axis: convert(size, unit, common_unit) for axis, (size, unit) in physical.items()}
    # Pages that the file gives no meaning are slices.
    axes = re.sub("[QI]", "Z", axes.upper())
    return tuple(steps.get(axis) for axis in axes), common_unit


@lru_cache(maxsize=1)
def ome_pixels(xml: str) -> list[ElementTree.Element]:
    """Return the element that describes each series. A file may have hundreds, so its XML is parsed once for all."""
    return ElementTree.fromstring(xml).findall("{*}Image/{*}Pixels")


def _ome_lengths(element: ElementTree.Element) -> _Lengths:
    pixels = element.attrib
    return {
        axis: (float(pixels[f"PhysicalSize{axis}"]), pixels.get(f"PhysicalSize{axis}Unit", "um"))
        for axis in "ZYX"
        if f"PhysicalSize{axis}" in pixels
    }


def _imagej_lengths(metadata: dict[str, Any], page: Any) -> _Lengths:
    # ImageJ leaves out a z step of 1.
    lengths = {"Z": (float(metadata.get("spacing", 1)), _imagej_unit(metadata, "zunit"))}
    for axis, unit_key in (("Y", "yunit"), ("X", "unit")):
        pixels, length = page.tags.valueof(f"{axis}Resolution", (0, 1))
        if pixels:
            # The tag is a fraction of 32-bit numbers, so further digits would be noise.
            lengths[axis] = (float(f"{length / pixels:.8g}"), _imagej_unit(metadata, unit_key))
    return lengths


def _imagej_unit(metadata: dict[str, Any], key: str) -> str:
    text = str(metadata.get(key, metadata.get("unit", "")))
    # ImageJ writes letters beyond ASCII as Java escapes.
    return re.sub(r"\\u([0-9A-Fa-f]{4})", lambda escape: chr(int(escape[1], 16)), text)
