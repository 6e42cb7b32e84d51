"""The scans in the TIFF files of slide scanners. Beside them lie a thumbnail, and photos of the slide and its label."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import tifffile

from patchwell.formats.header import UnreadableError, stated_names

SLIDE_SUFFIXES = (".svs", ".ndpi", ".scn", ".bif")
# What Bio-Formats calls the photos of a slide that it converts.
PHOTO_NAMES = ("label image", "macro image", "thumbnail image")

_NDPI_MAGNIFICATION_TAG = 65421
_NDPI_FOCUS_TAG = 65424
_XMP_TAG = 700
# By the value of the tag ResolutionUnit: an inch and a centimetre.
_MICRONS_IN = {2: 25_400, 3: 10_000}


@dataclass(frozen=True)
class Scan:
    """One scanned area of a slide."""

    # tifffile's series, from fine to coarse.
    levels: list[Any]
    # The height and the width of a pixel at full resolution, if they are known.
    microns: tuple[float, ...]
    channel_names: tuple[str, ...] = ()


def scans_of(tiff: Any) -> list[Scan]:
    """Return a slide's scans, or nothing for any other file."""
    # Programs that save part of a slide may keep the scanner's tags beside their own.
    if tiff.is_ome or tiff.is_imagej or tiff.is_shaped:
        return []
    if tiff.is_svs and tiff.pages.first.is_tiled:
        return [_aperio(tiff)]
    if tiff.is_ndpi:
        return [_hamamatsu(tiff)]
    kind = tiff.series[0].kind if tiff.series else None
    if kind == "scn":
        return _leica(tiff)
    read = {"philips": _philips, "bif": _ventana, "qpi": _akoya}.get(str(kind))
    return [read(tiff)] if read else []


def is_photo(series: Any) -> bool:
    """Tell whether a series of an OME-TIFF is a photo that came with a converted slide."""
    return bool(series.kind == "ome" and series.name in PHOTO_NAMES and series.dtype == "uint8" and _is_colour(series))


def _is_colour(series: Any) -> bool:
    sizes = dict(zip(series.axes, series.shape, strict=True))
    return 3 in (sizes.get("S"), sizes.get("C"))


def _aperio(tiff: Any) -> Scan:
    """The levels are the tiled pages. tifffile takes any second page for the thumbnail, which a slide may lack."""
    pages = [page.aspage() for page in tiff.pages]
    tiled = [page for page in pages if page.is_tiled and not re.search(r"(?m)^(label|macro)\b", page.description)]
    return Scan(_levels(tiled), _square(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", pages[0].description))


def _hamamatsu(tiff: Any) -> Scan:
    """The photo and the map of the slide have a magnification below zero."""
    pages = [page.aspage() for page in tiff.pages]
    scanned = [page for page in pages if page.tags.valueof(_NDPI_MAGNIFICATION_TAG, 1) > 0]
    if not scanned:
        raise UnreadableError("it holds only photos of the slide, and no scan")
    levels = _levels(sorted(scanned, key=lambda page: page.tags.valueof(_NDPI_FOCUS_TAG, 0)))
    return Scan(levels, _from_resolution(levels[0].keyframe))


def _leica(tiff: Any) -> list[Scan]:
    """The overview is the image whose view is the whole slide. Views are in nanometres."""
    root = ElementTree.fromstring(tiff.pages.first.description)
    by_first_page = {series.keyframe.index: series for series in tiff.series}
    scans = []
    for collection in root.iterfind("{*}collection"):
        for image in collection.iterfind("{*}image"):
            view = image.find("{*}view")
            if view is not None and all(view.get(side) == collection.get(side) for side in ("sizeX", "sizeY")):
                continue
            pages = [int(dimension.attrib["ifd"]) for dimension in image.iterfind("{*}pixels/{*}dimension")]
            series = next(by_first_page[page] for page in pages if page in by_first_page)
            microns: tuple[float, ...] = ()
            if view is not None:
                height = float(view.attrib["sizeY"]) / series.keyframe.imagelength
                width = float(view.attrib["sizeX"]) / series.keyframe.imagewidth
                microns = (height / 1000, width / 1000)
            scans.append(Scan(series.levels, microns))
    if not scans:
        raise UnreadableError("it holds only an overview of the slide, and no scan")
    return scans


def _philips(tiff: Any) -> Scan:
    """Each level states the gaps between its rows and its columns, in millimetres."""
    root = ElementTree.fromstring(tiff.philips_metadata)
    text = root.findtext('.//DataObject[@ObjectType="PixelDataRepresentation"]/Attribute[@Name="DICOM_PIXEL_SPACING"]')
    microns = tuple(float(size) * 1000 for size in (text or "").replace('"', "").split())
    return Scan(tiff.series[0].levels, microns)


def _ventana(tiff: Any) -> Scan:
    series = tiff.series[0]
    packets = [page.tags.valueof(_XMP_TAG, b"") for page in (tiff.pages.first, series.keyframe)]
    xmp = "".join(packet.decode(errors="replace") if isinstance(packet, bytes) else packet for packet in packets)
    if re.search(r'Overlap[XY]="-?[0.]*[1-9]', xmp):
        raise UnreadableError("it is a Ventana BIF slide whose tiles overlap, and they aren't stitched; export TIFF")
    if series.name != "Baseline":
        raise UnreadableError("it holds only photos of the slide, and no scan")
    return Scan(series.levels, _square(r'ScanRes="(\d*[.,]?\d+)"', xmp))


def _akoya(tiff: Any) -> Scan:
    """Each channel is a page, whose description names its marker or else its filter."""
    series = tiff.series[0]
    descriptions = [ElementTree.fromstring(page.aspage().description) for page in series]
    names = [description.findtext("Biomarker") or description.findtext("Name") for description in descriptions]
    return Scan(series.levels, _from_resolution(series.keyframe), stated_names(names))


def _levels(pages: Iterable[Any]) -> list[Any]:
    """Make a series of the pages of each size, from fine to coarse. Several of one size are focal planes."""
    by_shape: dict[tuple[int, ...], list[Any]] = {}
    for page in pages:
        by_shape.setdefault(page.shape, []).append(page)
    levels = []
    for planes in sorted(by_shape.values(), key=lambda planes: -planes[0].size):
        first = planes[0]
        levels.append(tifffile.TiffPageSeries(planes, (len(planes), *first.shape), first.dtype, "Z" + first.axes))
    return levels


def _square(pattern: str, text: str) -> tuple[float, ...]:
    """Find the side of a square pixel in a text. Scanners write it with their computer's decimal mark."""
    match = re.search(pattern, text)
    return (float(match[1].replace(",", ".")),) * 2 if match else ()


def _from_resolution(page: Any) -> tuple[float, ...]:
    microns = _MICRONS_IN.get(page.tags.valueof("ResolutionUnit"))
    fractions = [page.tags.valueof(f"{axis}Resolution", (0, 1)) for axis in "YX"]
    if not microns or not all(pixels for pixels, _ in fractions):
        return ()
    return tuple(microns * length / pixels for pixels, length in fractions)
