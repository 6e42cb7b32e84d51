"""Reading TIFF by the file's own axes and spacing. A series is tifffile's word for one image of a file."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.arrays.views import Rescaled
from patchwell.formats.header import BlockArray, Header, Traits, UnreadableError, coarser_header
from patchwell.formats.tiff.file_sets import file_set_of, metadata_file_of, ome_channel_names, own_xml
from patchwell.formats.tiff.pages import check_page_chain, colour_names, open_tiff, paged_array
from patchwell.formats.tiff.slides import SLIDE_SUFFIXES, Scan, is_photo, scans_of
from patchwell.formats.tiff.spacing import ome_pixels, tiff_spacing
from patchwell.fs.paths import Location

SUFFIXES = (".tif", ".tiff", ".ome.tif", ".ome.tiff", ".btf", ".tf8", *SLIDE_SUFFIXES)

# Pages that the file gives no meaning (Q, I) are taken as slices.
_AXIS_LETTERS = {"X": "x", "Y": "y", "Z": "z", "Q": "z", "I": "z", "C": "c", "S": "c", "T": "t"}
# The stage positions of Micro-Manager and Zeiss LSM, by the kind of series. The tiles of a scan (M) overlap, so they
# are counted as time points are, which keeps them in one fold.
_STAGE_LETTERS = {"mmstack": {"R": "n"}, "lsm": {"P": "n", "M": "t"}}
_PHOTOMETRIC_TAG = 262
_MANY_PLANES = 10**6


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe each image of a TIFF file. For one file of an OME-TIFF, those are the images that it has planes of."""
    with open_tiff(path) as tiff:
        check_page_chain(tiff)
        _check_ome_planes(tiff)
        if file_set := file_set_of(path, tiff):
            return file_set.headers(path.name)
        if scans := scans_of(tiff):
            return [_scan_header(path, scan, _name(number, len(scans))) for number, scan in enumerate(scans)]
        headers = _series_headers(path, tiff, with_photos=False)
        if holder := metadata_file_of(tiff):
            warning = (
                f"it is part of a multi-file OME-TIFF whose metadata file is missing, so it was read alone and its "
                f"pages were taken for slices; put {holder} beside it"
            )
            return [replace(header, warnings=(*header.warnings, warning)) for header in headers]
        return headers


def read_all_series(path: Location) -> list[Header]:
    """Describe each series as that of a plain TIFF, even if the file is a slide or one of a set."""
    with open_tiff(path) as tiff:
        check_page_chain(tiff)
        _check_ome_planes(tiff)
        return _series_headers(path, tiff, with_photos=True)


def _name(number: int, count: int) -> str:
    return f"series{number}" if count > 1 else ""


def _scan_header(path: Location, scan: Scan, name: str) -> Header:
    full, *coarser = scan.levels
    sizes = dict(zip("YX", scan.microns, strict=False))
    steps = tuple(sizes.get(axis) for axis in full.axes)
    traits = Traits(channel_names=colour_names(full.keyframe) or scan.channel_names)
    header = Header(_array(path, full), _letters(full), steps, "um" if sizes else None, name, traits=traits)
    return _with_levels(path, header, coarser)


def _series_headers(path: Location, tiff: Any, *, with_photos: bool) -> list[Header]:
    all_series = [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series
    _check_series(tiff, all_series)
    first = all_series[0]
    display_warnings = tuple(
        dict.fromkeys(warning for series in all_series for warning in _display_warnings(tiff, series.keyframe))
    )
    if _is_volume_saved_by_slice(tiff, all_series):
        pages = [series[0] for series in all_series]
        volume = paged_array(path, pages, (len(pages), *first.shape))
        return [Header(volume, "z" + _letters(first), warnings=display_warnings, traits=_traits(tiff, first, 0))]

    warnings = (*_structure_warnings(tiff, all_series), *display_warnings)
    images = dict(enumerate(all_series))
    if not with_photos:
        images = {number: series for number, series in images.items() if number == 0 or not is_photo(series)}
    headers = []
    for number, series in images.items():
        steps, unit = tiff_spacing(tiff, series, number)
        name = _name(number, len(images))
        traits = _traits(tiff, series, number)
        header = Header(_array(path, series), _letters(series), steps, unit, name, warnings, traits=traits)
        if _is_imagej_signed(tiff, first):
            # The cast to int16 and the sum both wrap around, which gives the right values.
            headers.append(replace(header, array=Rescaled(header.array, 1, -32768, np.dtype(np.int16))))
        else:
            headers.append(_with_levels(path, header, series.levels[1:]))
    return headers


def _with_levels(path: Location, full: Header, levels: Sequence[Any]) -> Header:
    """Add the coarser levels. Each is checked only when it is asked for, so that a bad one spoils no other."""
    alike = [level for level in levels if len(level.shape) == len(full.array.shape)]
    # tifffile may need the open file to list a level's pages.
    calls = [partial(_level_header, path, full, list(level), level.shape) for level in alike]
    return replace(full, coarser=tuple(calls))


def _level_header(path: Location, full: Header, pages: list[Any], shape: tuple[int, ...]) -> Header:
    return coarser_header(full, paged_array(path, pages, shape))


def _traits(tiff: Any, series: Any, number: int) -> Traits:
    """Name the channels of the file's series `number` by their colours, or else by the OME metadata."""
    names = colour_names(series.keyframe)
    if not names and series.kind == "ome":
        names = ome_channel_names(ome_pixels(tiff.ome_metadata)[number])
    return Traits(channel_names=names)


def _check_ome_planes(tiff: Any) -> None:
    """Refuse absurd numbers of planes before tifffile makes a list with an entry for each."""
    root = own_xml(tiff)
    if root is None:
        return
    planes = 0
    for pixels in root.iterfind(".//{*}Pixels"):
        claims = [math.prod(_count(pixels.get(f"Size{axis}")) for axis in "ZCT")]
        for data in pixels.iterfind("{*}TiffData"):
            claims += [_count(data.get(name)) for name in ("PlaneCount", "NumPlanes")]
        planes += max(claims)
    # A plane takes a byte at the very least. Smaller claims may be those of a multi-file image.
    if planes > max(tiff.filehandle.size, _MANY_PLANES):
        raise UnreadableError(f"it is cut short: the header describes {planes:,} planes")


def _count(text: str | None) -> int:
    try:
        return max(int(text or 1), 1)
    except ValueError:
        return 1


def _check_series(tiff: Any, all_series: list[Any]) -> None:
    if not all_series:
        raise UnreadableError("it holds no image")
    if any(series.is_multifile for series in all_series):
        raise UnreadableError("it is one of several files of an image, and can't be read alone; export it as one file")
    planes = sum(map(_page_count, all_series))
    promised = (tiff.imagej_metadata or {}).get("images", 1)
    if planes < promised and all_series[0].kind != "imagej":
        raise UnreadableError(f"it is cut short: the header describes {promised} images, the file holds {planes}")


def _page_count(series: Any) -> int:
    return int(series.size // series.keyframe.size)


def _is_volume_saved_by_slice(tiff: Any, all_series: list[Any]) -> bool:
    """Appending to a file one slice at a time makes each slice a series of its own."""
    first = all_series[0]
    if len(all_series) == 1 or len(first) != 1 or tiff.is_ome:
        return False
    return all(series.shape == first.shape and series.dtype == first.dtype for series in all_series)


def _structure_warnings(tiff: Any, all_series: list[Any]) -> Iterator[str]:
    described_pages = sum(_page_count(level) for series in tiff.series for level in series.levels)
    if described_pages < len(tiff.pages):
        yield "pages beyond those that the header describes were left unread"
    if len(all_series) > 1 and not tiff.is_ome:
        yield "its pages differ in shape, type or compression, so each kind was read as an item"
    if "cf" in (tiff.imagej_metadata or {}) and not _is_imagej_signed(tiff, all_series[0]):
        yield "ImageJ's intensity calibration was not applied"


def _display_warnings(tiff: Any, page: Any) -> Iterator[str]:
    """Say where a viewer would show something other than the stored values."""
    photometric = getattr(page.photometric, "name", "")
    # ImageJ's palettes and inversions are only ways to show intensities.
    if not tiff.is_imagej:
        if photometric == "PALETTE":
            yield "its values are indices into a palette, which was not applied"
        # Images of one bit a pixel are mostly written with 0 for white.
        if photometric == "MINISWHITE" and page.bitspersample > 1 and page.tags.get(_PHOTOMETRIC_TAG):
            yield "its low values show white; they were not inverted"
    is_jpeg = "JPEG" in getattr(page.compression, "name", "")
    if photometric in ("SEPARATED", "CIELAB") or (photometric == "YCBCR" and not is_jpeg):
        yield f"its channels are {photometric.replace('SEPARATED', 'CMYK')}, and were not converted to RGB"
    if page.tags.valueof("Orientation", 1) != 1:
        yield "its orientation tag was not applied"


def _is_imagej_signed(tiff: Any, series: Any) -> bool:
    """ImageJ saves signed 16-bit values as unsigned ones, with a calibration that shifts them back."""
    metadata = tiff.imagej_metadata or {}
    calibration = [metadata.get(key) for key in ("cf", "c0", "c1")]
    return bool(series.dtype == np.uint16 and calibration == [0, -32768, 1])


def _letters(series: Any) -> str:
    letters = _AXIS_LETTERS | _STAGE_LETTERS.get(series.kind, {})
    return "".join(letters.get(axis, "?") for axis in series.axes.upper())


def _array(path: Location, series: Any) -> BlockArray:
    """Values that lie uncompressed in one block are read directly, and all others page by page."""
    if series.dataoffset is None:
        return paged_array(path, list(series), series.shape)
    array = RawArray(path, series.dataoffset, series.shape, series.dtype.newbyteorder(series.parent.byteorder))
    array.check_length()
    return array
