"""Reading one DICOM file: its tags, and the pixels of its frames."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from patchwell.core.lazy import import_extra
from patchwell.core.messages import muted
from patchwell.formats.arrays.regions import Region
from patchwell.formats.header import UnreadableError
from patchwell.fs.failures import unless_passing
from patchwell.fs.files import open_source, path_or_file
from patchwell.fs.paths import Location

SUFFIXES = (".dcm", ".dicom", ".ima")

_MAGIC = b"DICM"
# The magic word follows a preamble of 128 bytes.
MAGIC_END = 128 + len(_MAGIC)
_INTEGER_PIXELS_TAG = 0x7FE00010
# The other two hold floats and doubles.
_PIXEL_TAGS = (_INTEGER_PIXELS_TAG, 0x7FE00008, 0x7FE00009)
_UNDEFINED_LENGTH = 0xFFFFFFFF
# These are usual in CT, and pydicom decodes them only with further packages. imagecodecs is installed anyway.
_IMAGECODECS_DECODERS = {
    "1.2.840.10008.1.2.4.51": "jpeg_decode",
    "1.2.840.10008.1.2.4.57": "jpeg_decode",
    "1.2.840.10008.1.2.4.70": "jpeg_decode",
    "1.2.840.10008.1.2.4.80": "jpegls_decode",
    "1.2.840.10008.1.2.4.81": "jpegls_decode",
}
_IGNORE_PYDICOM_WARNINGS = ("ignore", None, Warning, re.compile(r"pydicom\b"), 0)
# nibabel says so when its parser of Siemens' headers is imported.
_IGNORE_NIBABEL_WARNING = ("ignore", re.compile("The DICOM readers are highly"), UserWarning, None, 0)


@dataclass(frozen=True, slots=True)
class Frame:
    """The stored values of one frame, as (y, x, samples)."""

    path: Location
    number: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # The function of imagecodecs that decodes it. If there is none, pydicom does.
    decoder: str | None
    deflated: bool

    @property
    def source_chunk(self) -> tuple[int, ...]:
        return self.shape

    def read(self, region: Region) -> NDArray[Any]:
        pydicom = import_extra("pydicom", "medical")
        with quietly():
            if self.decoder:
                values = self._decode_with_imagecodecs(pydicom, self.decoder)
            else:
                values = self._decode_with_pydicom(pydicom)
        values = np.atleast_3d(values)
        if values.shape != self.shape:
            raise UnreadableError("its pixels are not of the shape that its header gave")
        return values.astype(self.dtype, copy=False)[region]

    def _decode_with_pydicom(self, pydicom: Any) -> Any:
        if not self.deflated:
            with suppress(AttributeError, ValueError):  # Only whole reading copes with a file without a preamble.
                return pydicom.pixels.pixel_array(path_or_file(self.path), index=self.number)
        return pydicom.pixels.pixel_array(read_tags(self.path), index=self.number)

    def _decode_with_imagecodecs(self, pydicom: Any, decoder: str) -> NDArray[Any]:
        import imagecodecs

        tags = read_tags(self.path)
        with self.path.open("rb") as file:
            file.seek(tags.get_item(_INTEGER_PIXELS_TAG, keep_deferred=True).value_tell)
            data = pydicom.encaps.get_frame(file, self.number, number_of_frames=frame_count(tags))
        values: NDArray[Any] = getattr(imagecodecs, decoder)(data).astype(self.dtype)
        # The codecs know no sign, so it is spread from the highest stored bit.
        unused_bits = 8 * self.dtype.itemsize - int(tags.BitsStored)
        values <<= unused_bits
        values >>= unused_bits
        return values


def has_magic(path: Location) -> bool:
    """Whether a file is DICOM by its content. Scanners often give their files no suffix."""
    with unless_passing(OSError), open_source(path) as file:
        start = file.read(MAGIC_END)
        return len(start) == MAGIC_END and start.endswith(_MAGIC)
    return False


@contextmanager
def quietly() -> Iterator[None]:
    """Mute pydicom's warnings and its log. Anonymisers leave malformed values, and both would quote them."""
    # Threads that overlap in `catch_warnings` would restore each other's filters.
    filters = cast(list[Any], warnings.filters)
    ignored = [_IGNORE_PYDICOM_WARNINGS, _IGNORE_NIBABEL_WARNING]
    filters[:0] = ignored
    try:
        with muted("pydicom"):
            yield
    finally:
        for entry in ignored:
            with suppress(ValueError):
                filters.remove(entry)


def read_tags(path: Location) -> Any:
    """Return a file's pydicom dataset, whose large values are read when they are first used."""
    pydicom = import_extra("pydicom", "medical")
    tags = pydicom.dcmread(path_or_file(path), defer_size=1024, force=True)
    if "TransferSyntaxUID" not in tags.file_meta:
        is_implicit, is_little_endian = tags.original_encoding
        if not is_little_endian:
            tags.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRBigEndian
        elif is_implicit:
            tags.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
        else:
            tags.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    return tags


def _may_be_image(tags: Any) -> bool:
    """Only a file of a known class that holds no image is right to lack pixels."""
    sop_class = tags.get("SOPClassUID") or tags.file_meta.get("MediaStorageSOPClassUID")
    # pydicom names a class that it doesn't know by its UID.
    if not sop_class or sop_class.name == sop_class:
        return True
    return "Rows" in tags or "Image" in sop_class.name


def frame_count(tags: Any) -> int:
    return int(tags.get("NumberOfFrames") or 1)


def frames_of(path: Location, tags: Any) -> list[Frame]:
    """List a file's frames. There are none in a file that is no image, such as a report or a DICOMDIR."""
    if not any(tag in tags for tag in _PIXEL_TAGS):
        if _may_be_image(tags):
            raise UnreadableError("it is cut short or not DICOM: it has no pixel data")
        return []
    pydicom = import_extra("pydicom", "medical")
    syntax = tags.file_meta.TransferSyntaxUID
    shape = (int(tags.Rows), int(tags.Columns), int(tags.get("SamplesPerPixel") or 1))
    pixel_tag = next(tag for tag in _PIXEL_TAGS if tag in tags)
    dtype = _stored_type(tags, pixel_tag)
    # Frames of no size would let a few bytes claim any number of them.
    if min(*shape, frame_count(tags), int(tags.BitsAllocated)) < 1:
        raise UnreadableError("its header describes no pixels")
    if not _has_all_pixels(path, tags, pixel_tag, shape):
        raise UnreadableError("it is cut short: it holds fewer pixels than its header describes")
    decoder = _IMAGECODECS_DECODERS.get(syntax) if shape[2] == 1 else None
    if not decoder and not pydicom.pixels.get_decoder(syntax).is_available:
        raise UnreadableError(f"decoding {syntax.name} needs a further package: pip install pylibjpeg[all]")
    return [Frame(path, number, shape, dtype, decoder, syntax.is_deflated) for number in range(frame_count(tags))]


def _stored_type(tags: Any, pixel_tag: int) -> np.dtype[Any]:
    size = max(int(tags.BitsAllocated) // 8, 1)
    if pixel_tag != _INTEGER_PIXELS_TAG:
        return np.dtype(f"f{size}")
    return np.dtype(f"i{size}" if tags.get("PixelRepresentation") else f"u{size}")


def _has_all_pixels(path: Location, tags: Any, pixel_tag: int, shape: tuple[int, int, int]) -> bool:
    pydicom = import_extra("pydicom", "medical")
    syntax = tags.file_meta.TransferSyntaxUID
    pixels = tags.get_item(pixel_tag, keep_deferred=True)
    if pixels.length == _UNDEFINED_LENGTH:
        with path.open("rb") as file:
            file.seek(pixels.value_tell)
            fragments, _ = pydicom.encaps.parse_fragments(file)
        # The first fragment is a table of offsets. A video holds all its frames in one more.
        is_video = syntax in pydicom.uid.MPEGTransferSyntaxes
        return bool(fragments > frame_count(tags) or (is_video and fragments > 1))
    rows, columns, samples = shape
    # Two of three colour samples may be shared between neighbours.
    needed = frame_count(tags) * rows * columns * min(samples, 2) * int(tags.BitsAllocated) // 8
    if needed > pixels.length:
        return False
    return bool(syntax.is_deflated or pixels.value_tell + pixels.length <= path.stat().st_size)
