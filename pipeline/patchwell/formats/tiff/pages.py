"""Reading regions of TIFF pages that are compressed or scattered.

A segment is a strip or a tile: the unit in which a page is compressed. A page's keyframe is the page whose tags
describe it. In tifffile a page has five axes (planes, depth, rows, columns, samples), most of them 1 long.
"""

import math
import struct
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from patchwell.core.messages import muted
from patchwell.core.space.geometry import ceil_div
from patchwell.formats.arrays.regions import Region, cut, region_shape, region_start, relative_to
from patchwell.formats.header import COLOUR_NAMES, UnreadableError
from patchwell.fs.paths import Location, is_local
from patchwell.fs.ranges import RangeFile

# The compression tags of plain JPEG. Its successors may be lossless.
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
# The compression tag of JPEG 2000 whose tiles are YCbCr, although the page says RGB.
_APERIO_YCBCR = 33003


@contextmanager
def open_tiff(path: Location) -> Iterator[Any]:
    """Open a TIFF on a disk or at a URL.

    tifffile's log is muted. It reports damage and carries on, where the checks here refuse the file.
    """
    # tifffile goes by the name to tell NDPI, whose offsets are longer than TIFF's.
    opened = nullcontext(path) if is_local(path) else path.open("rb")
    with muted("tifffile"), opened as file, tifffile.TiffFile(file, name=path.name) as tiff:
        yield tiff


def check_page_chain(tiff: Any) -> None:
    """Raise `UnreadableError` for a cut file, whose last page links past the end. A whole one's links to nothing."""
    if not len(tiff.pages):
        raise UnreadableError("it is cut short or holds no image")
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    link = tiff.filehandle.read(tiff.tiff.offsetsize)
    if len(link) < tiff.tiff.offsetsize or struct.unpack(tiff.tiff.offsetformat, link)[0]:
        raise UnreadableError(f"it is cut short or damaged after page {len(tiff.pages)}")


def colour_names(page: Any) -> tuple[str, ...]:
    """Name a page's samples, if they decode to colours. JPEG's decoder turns YCbCr into RGB."""
    photometric = getattr(page.photometric, "name", "")
    is_rgb = photometric == "RGB" or (photometric == "YCBCR" and page.compression in _JPEG_COMPRESSIONS)
    return COLOUR_NAMES[page.samplesperpixel] if is_rgb and page.samplesperpixel in (3, 4) else ()


def paged_array(path: Location, pages: list[Any], shape: tuple[int, ...]) -> "PagedArray":
    """Check that tifffile's pages make up a whole array of this shape, and record where their segments lie."""
    if any(page is None for page in pages) or len(pages) * pages[0].keyframe.size != math.prod(shape):
        raise UnreadableError("it is cut short: some of the planes that the header describes are missing")
    segment_ranges = [np.array([page.dataoffsets, page.databytecounts], np.int64).T for page in pages]
    data_end = max(int(ranges.sum(axis=1).max()) for ranges in segment_ranges)
    status = path.stat()
    if data_end > status.st_size:
        raise UnreadableError("it is cut short: pixel data lies past the end of the file")
    keyframe = pages[0].keyframe
    if any(page.keyframe.hash != keyframe.hash for page in pages):
        raise UnreadableError("its pages differ in shape, type or compression")
    segment_shape = _segment_shape(keyframe)
    if min(map(len, segment_ranges)) < math.prod(map(ceil_div, keyframe.shaped, segment_shape)):
        raise UnreadableError("it is cut short: it has fewer strips or tiles than its size needs")
    return PagedArray(
        path,
        shape,
        keyframe.dtype,
        page_shape=keyframe.shaped,
        segment_shape=segment_shape,
        keyframe_offsets=_keyframe_offsets(pages),
        revision=(status.st_size, status.st_mtime, keyframe.hash, keyframe.jpegtables, keyframe.jpegheader),
        segment_ranges=segment_ranges,
        lossy=keyframe.compression in _JPEG_COMPRESSIONS,
    )


def _keyframe_offsets(pages: list[Any]) -> list[int]:
    """Pages of one kind differ at most in their JPEG tables. Those that don't can all be decoded as the first."""
    firsts: dict[object, int] = {}
    keyframes = [page.keyframe for page in pages]
    return [firsts.setdefault((page.jpegtables, page.jpegheader), page.offset) for page in keyframes]


# A decoder takes a few kB, and a dataset that is read in place may draw on a thousand slides in turn.
@lru_cache(maxsize=1024)
def _decoder(path: Location, keyframe_offset: int, revision: Hashable) -> Callable[[bytes, int], NDArray[Any]]:
    """Return what decodes a page's segments. It is kept, since parsing a slide's tags takes longer than a read."""
    with open_tiff(path) as tiff:
        tiff.filehandle.seek(keyframe_offset)
        keyframe: Any = tifffile.TiffPage(tiff, index=0)
        decode = partial(keyframe.decode, jpegtables=keyframe.jpegtables, jpegheader=keyframe.jpegheader)
    is_aperio_ycbcr = keyframe.compression == _APERIO_YCBCR and keyframe.shaped[-1] == 3 and keyframe.dtype == np.uint8

    def decoded(encoded: bytes, segment: int) -> NDArray[Any]:
        values: NDArray[Any] = decode(encoded, segment)[0]
        return _as_rgb(values) if is_aperio_ycbcr and _stays_ycbcr(encoded) else values

    return decoded


def _stays_ycbcr(codestream: bytes) -> bool:
    """JPEG 2000's decoder gives RGB only if the colours are subsampled, or the stream states their transform."""
    if not codestream.startswith(b"\xff\x4f\xff\x51"):
        return False
    second_component_step = codestream[46]
    has_transform = codestream[codestream.index(b"\xff\x52", 51) + 8]
    return second_component_step == 1 and not has_transform


def _as_rgb(ycbcr: NDArray[np.uint8]) -> NDArray[np.uint8]:
    picture = Image.frombytes("YCbCr", (ycbcr.size // 3, 1), ycbcr.tobytes())
    return np.asarray(picture.convert("RGB")).reshape(ycbcr.shape)


def _segment_shape(keyframe: Any) -> tuple[int, ...]:
    height = keyframe.tilelength if keyframe.is_tiled else keyframe.rowsperstrip
    width = keyframe.tilewidth if keyframe.is_tiled else keyframe.imagewidth
    return 1, keyframe.tiledepth, height or keyframe.imagelength, width, keyframe.shaped[-1]


@dataclass(frozen=True, slots=True)
class _WantedSegment:
    """The part of one segment that a read wants. It is the same in every page."""

    number: int
    in_segment: Region
    in_result: Region


@dataclass(frozen=True, eq=False)
class PagedArray:
    """Pages of strips or tiles. A read decodes only the segments that it touches."""

    path: Location
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    page_shape: tuple[int, ...]
    segment_shape: tuple[int, ...]
    # For each page, the offset of the tags that describe it.
    keyframe_offsets: list[int]
    # Differs once the file has been rewritten, so that no decoder outlives its file.
    revision: Hashable
    # For each page, the offset and the length of each segment.
    segment_ranges: list[NDArray[np.int64]]
    lossy: bool

    @property
    def source_chunk(self) -> tuple[int, ...]:
        sides = {axis: self.segment_shape[page_axis] for page_axis, axis in self._array_axes().items()}
        return tuple(sides.get(axis, 1) for axis in range(len(self.shape)))

    def read(self, region: Region) -> NDArray[Any]:
        array_axes = self._array_axes()
        spans = {page_axis: region[axis] for page_axis, axis in array_axes.items()}
        window = tuple(spans.get(page_axis, slice(0, 1)) for page_axis in range(len(self.page_shape)))
        # The axes in front of a page's own count the pages.
        leading = min(array_axes.values(), default=len(self.shape))
        pages = np.arange(len(self.segment_ranges)).reshape(self.shape[:leading])[region[:leading]].ravel()
        segments = self._wanted_segments(window)
        out = np.zeros((len(pages), *region_shape(window)), self.dtype)
        with self.path.open("rb") as file:
            if isinstance(file, RangeFile):
                file.expect(self._byte_ranges(pages, segments))
            for page, target in zip(pages, out, strict=True):
                self._read_page(file, int(page), segments, target)
        return out.reshape(region_shape(region))

    def _array_axes(self) -> dict[int, int]:
        """Map each axis of a page that is longer than 1 to the array's axis that it is."""
        page_axes = [axis for axis, length in enumerate(self.page_shape) if length > 1]
        array_axes = [axis for axis, length in enumerate(self.shape) if length > 1]
        return dict(zip(reversed(page_axes), reversed(array_axes), strict=False))

    def _wanted_segments(self, window: Region) -> list[_WantedSegment]:
        grid = list(map(ceil_div, self.page_shape, self.segment_shape))
        window_start = region_start(window)
        segments = []
        for piece in cut(window, self.segment_shape):
            cell = [span.start // side for span, side in zip(piece, self.segment_shape, strict=True)]
            corner = [index * side for index, side in zip(cell, self.segment_shape, strict=True)]
            number = int(np.ravel_multi_index(cell, grid))
            segments.append(_WantedSegment(number, relative_to(piece, corner), relative_to(piece, window_start)))
        return segments

    def _byte_ranges(self, pages: NDArray[Any], segments: list[_WantedSegment]) -> Iterator[tuple[int, int]]:
        numbers = [segment.number for segment in segments]
        for page in pages:
            for offset, length in self.segment_ranges[page][numbers].tolist():
                yield offset, offset + length

    def _read_page(self, file: Any, page: int, segments: list[_WantedSegment], out: NDArray[Any]) -> None:
        decode = _decoder(self.path, self.keyframe_offsets[page], self.revision)
        for segment in segments:
            offset, length = self.segment_ranges[page][segment.number].tolist()
            if not length:  # A sparse file leaves out its empty tiles.
                continue
            file.seek(offset)
            encoded = file.read(length)
            if len(encoded) < length:
                raise UnreadableError("it is cut short: pixel data lies past the end of the file")
            decoded = decode(encoded, segment.number)
            out[segment.in_result] = decoded[np.newaxis][segment.in_segment]
