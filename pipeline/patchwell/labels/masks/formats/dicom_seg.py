"""DICOM SEG. Each frame shows one segment on one slice, and empty frames are usually left out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Booleans
from patchwell.core.space.transform import Transform
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.dicom.files import Frame
from patchwell.formats.dicom.slices import DicomSlice, slices_of
from patchwell.formats.header import UnreadableError
from patchwell.labels.masks.formats.collecting import Collector
from patchwell.labels.masks.formats.dicom_pairing import PatientGrid, nested, own_slice, pixels_to_patient
from patchwell.labels.masks.formats.drawing import Window
from patchwell.sources.searching.discovery import Found
from patchwell.sources.source import Source

MODALITY = "SEG"

_PIXELS_TAG = 0x7FE00010


def read(file: Found, tags: Any, images: list[Source], collector: Collector) -> None:
    """Lay each frame on the slice that it lies in."""
    frames = slices_of(file.path, tags)
    names = {int(segment.SegmentNumber): _name(segment) for segment in tags.SegmentSequence}
    # A label map may list its background.
    names.pop(int(tags.get("PixelPaddingValue") or 0), None)
    if tags.get("SegmentationType") == "FRACTIONAL":
        collector.warn("its segments are fractional, and were cut at a half")
    for image in images:
        collector.cover(image, names.values())
        with collector.reading(image=image):
            is_placed = all(map(pixels_to_patient, frames))
            grid = PatientGrid.of(image) if is_placed else None
            instance = own_slice(image)
            for frame in frames:
                with collector.reading(f"frame {frame.frame.number + 1}", image):
                    groups = _groups(tags, frame)
                    place = _by_position(frame, grid, collector) if grid else _by_reference(frame, groups, instance)
                    if place is None:
                        continue
                    plane, to_frame = place
                    for number, values in _segments_in(tags, groups, names).items():
                        shape = _Segment(_pixels(tags, frame.frame), values, to_frame)
                        collector.draw(image, names[number], shape, part_of=number, plane=plane)


def _name(segment: Any) -> str:
    meanings = [code.get("CodeMeaning") for code in nested(segment, "SegmentedPropertyTypeCodeSequence")]
    return str(next(filter(None, [segment.get("SegmentLabel"), *meanings]), f"segment {segment.SegmentNumber}")).strip()


def _groups(tags: Any, frame: DicomSlice) -> list[Any]:
    """Return the groups of tags that describe a frame, its own first."""
    per_frame = tags.get("PerFrameFunctionalGroupsSequence")
    own = [per_frame[frame.frame.number]] if per_frame else []
    return [*own, *nested(tags, "SharedFunctionalGroupsSequence")]


def _segments_in(tags: Any, groups: list[Any], names: dict[int, str]) -> dict[int, range]:
    """Return, by their numbers, the segments that a frame shows, with the values that mark each."""
    kind = tags.get("SegmentationType")
    if kind == "LABELMAP":
        return {number: range(number, number + 1) for number in names}
    entries = [entry for group in groups for entry in nested(group, "SegmentIdentificationSequence")]
    if not entries:
        raise UnreadableError("it doesn't say which segment it shows")
    number = int(entries[0].ReferencedSegmentNumber)
    if number not in names:
        raise UnreadableError(f"it shows segment {number}, which the file doesn't describe")
    least = (int(tags.get("MaximumFractionalValue") or 255) + 1) // 2 if kind == "FRACTIONAL" else 1
    return {number: range(least, 2**16)}


def _by_position(frame: DicomSlice, grid: PatientGrid, collector: Collector) -> tuple[int, Transform] | None:
    """Return a frame's slice, and the map from that slice's pixels to its own."""
    to_patient = pixels_to_patient(frame)
    assert to_patient
    to_voxels = grid.to_voxels @ to_patient
    plane = grid.plane_of(to_voxels.apply(np.c_[np.zeros(4), _corners(frame.frame.shape)]), collector)
    if plane is None:
        return None
    return plane, Transform.from_matrix(to_voxels.matrix[1:, 1:]).inverse()


def _by_reference(frame: DicomSlice, groups: list[Any], instance: DicomSlice | None) -> tuple[int, Transform] | None:
    """Place a frame that has no position, as on a radiograph, by the image that it was drawn on."""
    sources = [entry for group in groups for entry in nested(group, "DerivationImageSequence", "SourceImageSequence")]
    if instance is None or not sources:
        raise UnreadableError("it doesn't say where it lies")
    is_same_file = sources[0].get("ReferencedSOPInstanceUID") == instance.instance_uid
    if not is_same_file or int(sources[0].get("ReferencedFrameNumber") or 1) != instance.frame.number + 1:
        return None
    if frame.frame.shape[:2] != instance.frame.shape[:2]:
        raise UnreadableError("it has neither a position nor the size of its image")
    return 0, Transform.identity()


def _corners(shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Return the (y, x) of a frame's outer corners."""
    return np.array([(y - 0.5, x - 0.5) for y in (0, shape[0]) for x in (0, shape[1])])


@dataclass(frozen=True, slots=True)
class _PlainFrame:
    """A frame that isn't compressed. Through pydicom, each would have the tags of all frames parsed again."""

    # All the frames' bytes.
    data: RawArray
    number: int
    shape: tuple[int, ...]
    bits: int

    def read(self, region: tuple[slice, ...]) -> NDArray[Any]:
        rows, width = region[0], self.shape[1]
        # Frames of single bits follow each other without regard to bytes.
        start, stop = ((self.number * self.shape[0] + row) * width * self.bits for row in (rows.start, rows.stop))
        values = self.data.read((slice(start // 8, -(-stop // 8)),))
        if self.bits == 1:
            values = np.unpackbits(values, bitorder="little")[start % 8 :][: stop - start]
        return values.reshape(-1, width, 1)[:, region[1]]


def _pixels(tags: Any, frame: Frame) -> Frame | _PlainFrame:
    syntax = tags.file_meta.TransferSyntaxUID
    element = tags.get_item(_PIXELS_TAG, keep_deferred=True)
    if syntax.is_compressed or syntax.is_deflated or not syntax.is_little_endian or tags.BitsAllocated not in (1, 8):
        return frame
    data = RawArray(frame.path, element.value_tell, (element.length,), np.dtype(np.uint8))
    return _PlainFrame(data, frame.number, frame.shape, int(tags.BitsAllocated))


@dataclass(frozen=True, slots=True)
class _Segment:
    """Covers the pixels whose nearest in a frame has one of some values."""

    pixels: Frame | _PlainFrame
    values: range
    to_frame: Transform

    @property
    def bounds(self) -> Window:
        return Window.around(self.to_frame.apply_inverse(_corners(self.pixels.shape))[:, ::-1])

    @property
    def nbytes(self) -> int:
        return 800

    def covers(self, window: Window) -> Booleans:
        height, width, _ = self.pixels.shape
        frame = self.pixels.read((slice(0, height), slice(0, width), slice(0, 1)))[..., 0]
        # A border that covers nothing stands for all that lies outside the frame.
        is_covered = np.pad((frame >= self.values.start) & (frame < self.values.stop), 1)
        y, x = np.ogrid[window.top : window.bottom, window.left : window.right]
        indices = []
        for (_, per_y, per_x, shift), length in zip(self.to_frame.rows[1:], (height, width), strict=True):
            # An axis that plays no part is left out, which spares making an index for every pixel.
            terms = [factor * along for factor, along in ((per_y, y), (per_x, x)) if abs(factor) > 1e-6]
            indices.append(np.clip(np.floor(sum(terms) + shift + 1.5), 0, length + 1).astype(np.intp))
        return np.asarray(is_covered[tuple(indices)])
