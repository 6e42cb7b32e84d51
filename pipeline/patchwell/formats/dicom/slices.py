"""What the tags of a DICOM file say about each of its frames."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.formats.dicom.files import Frame, frame_count, frames_of, quietly, read_tags
from patchwell.formats.dicom.mosaics import NO_NORMAL, take_apart
from patchwell.formats.dicom.tags import Acquisition, FrameTags, Vector, acquisition_of
from patchwell.fs.paths import Location

# The classes for single and multi-frame screen captures all start so.
_SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7"


@dataclass(frozen=True, slots=True)
class DicomSlice:
    """A frame and what its tags say. Positions are in millimetres to the patient's left, posterior and superior."""

    frame: Frame
    series_uid: str
    series_number: str
    instance_uid: str
    instance_number: float | None
    patient: str
    modality: str
    study_uid: str
    description: str
    # The words of ImageType, or of an enhanced frame's FrameType.
    image_type: tuple[str, ...]
    is_secondary_capture: bool
    # Whether it is one of the tiles of a slide.
    is_tile: bool
    acquisition: Acquisition
    position: Vector | None
    # The direction along a row, and then that down a column.
    orientation: Vector | None
    # The distance between rows, and then that between columns.
    pixel_size: Vector | None
    # The distance between slices, as the tags state it.
    step: float | None
    # The slope and the intercept that turn stored values into real ones.
    rescale: tuple[float, float]
    # The lowest and highest real value of the pixels that are no part of the image.
    padding: tuple[float, float] | None
    # If its lowest value shows white, the sum of the lowest and the highest value that it can store.
    inverse_sum: int | None
    warnings: tuple[str, ...]
    # Whether its values are to be read mirrored within that range.
    is_inverted: bool = False

    @property
    def is_localizer(self) -> bool:
        return "LOCALIZER" in self.image_type

    @property
    def is_mosaic(self) -> bool:
        return "MOSAIC" in self.image_type

    @property
    def file_name(self) -> str:
        return self.frame.path.name

    @property
    def is_placed(self) -> bool:
        """Whether its tags say where it lies in the patient."""
        return bool(self.position and self.orientation)

    @property
    def normal(self) -> Floats:
        """The direction across a slice that is placed."""
        return np.cross(*np.array(self.orientation).reshape(2, 3))

    def with_black_lowest(self) -> "DicomSlice":
        """Return it inverted if its lowest value shows white, and else as it is."""
        if self.inverse_sum is None:
            return self
        padding = None
        if self.padding:
            slope, intercept = self.rescale
            real_sum = slope * self.inverse_sum + 2 * intercept
            padding = (real_sum - self.padding[1], real_sum - self.padding[0])
        return replace(self, is_inverted=True, padding=padding)


def read_slices(path: Location) -> list[DicomSlice]:
    """Describe each frame of a file. There are none in a file that is no image, such as a report or a DICOMDIR."""
    with quietly():
        return slices_of(path, read_tags(path))


def slices_of(path: Location, tags: Any) -> list[DicomSlice]:
    """As `read_slices`, for a file whose tags have been read. Call it within `quietly`."""
    slices = [_describe(frame, tags) for frame in frames_of(path, tags)]
    if len(slices) == 1 and slices[0].is_mosaic:
        return _slices_of_mosaic(slices[0], tags)
    return slices


def _slices_of_mosaic(sheet: DicomSlice, tags: Any) -> list[DicomSlice]:
    mosaic = take_apart(sheet.frame, tags)
    warnings = sheet.warnings if mosaic.has_normal else (*sheet.warnings, NO_NORMAL)
    return [
        replace(sheet, frame=tile, position=position, warnings=warnings)
        for tile, position in zip(mosaic.tiles, mosaic.positions, strict=True)
    ]


def _describe(frame: Frame, tags: Any) -> DicomSlice:
    frame_tags = FrameTags(tags, frame.number)
    slope = frame_tags.number("PixelValueTransformationSequence", "RescaleSlope") or 1.0
    intercept = frame_tags.number("PixelValueTransformationSequence", "RescaleIntercept") or 0.0
    step = frame_tags.number("PixelMeasuresSequence", "SpacingBetweenSlices")
    orientation = frame_tags.vector("PlaneOrientationSequence", "ImageOrientationPatient", 6)
    if orientation and not np.cross(orientation[:3], orientation[3:]).any():
        orientation = None
    position = None
    # One position for many frames doesn't say where each of them lies.
    if frame_tags.has_own_group or frame_count(tags) == 1:
        position = frame_tags.vector("PlanePositionSequence", "ImagePositionPatient", 3)
    image_type = frame_tags.image_type()
    series_number = tags.get("SeriesNumber")
    return DicomSlice(
        frame,
        series_uid=str(tags.get("SeriesInstanceUID") or ""),
        series_number="" if series_number is None else str(series_number),
        instance_uid=str(tags.get("SOPInstanceUID") or ""),
        instance_number=frame_tags.number("", "InstanceNumber"),
        patient=str(tags.get("PatientID") or tags.get("StudyInstanceUID") or ""),
        modality=str(tags.get("Modality") or ""),
        study_uid=frame_tags.text("", "StudyInstanceUID"),
        description=frame_tags.text("", "SeriesDescription"),
        image_type=image_type,
        is_secondary_capture=f"{tags.get('SOPClassUID')}.".startswith(f"{_SECONDARY_CAPTURE}."),
        is_tile="TotalPixelMatrixRows" in tags and frame_count(tags) > 1,
        acquisition=acquisition_of(frame_tags, image_type),
        position=position,
        orientation=orientation,
        pixel_size=frame_tags.vector("PixelMeasuresSequence", "PixelSpacing", 2),
        step=abs(step) if step else None,
        rescale=(slope, intercept),
        padding=_padding(frame, tags, slope, intercept),
        inverse_sum=_inverse_sum(frame, tags),
        warnings=tuple(_display_warnings(tags)),
    )


def _padding(frame: Frame, tags: Any, slope: float, intercept: float) -> tuple[float, float] | None:
    """Return the real values that PixelPaddingValue and its range limit stand for."""
    if frame.shape[-1] > 1 or frame.dtype.kind == "f":
        return None
    ends = []
    for name in ("PixelPaddingValue", "PixelPaddingRangeLimit"):
        try:
            value = tags.get(name)
        except Exception:  # pydicom raises many types for a malformed value, which must not spoil the image.
            return None
        if isinstance(value, int):
            # Scanners write -2000 as an unsigned number too, so only its 16 bits count.
            stored = np.array(value).astype(f"{frame.dtype.kind}2")
            ends.append(float(stored) * slope + intercept)
    return (min(ends), max(ends)) if ends else None


def _inverse_sum(frame: Frame, tags: Any) -> int | None:
    # The standard has radiographs state both, which is one inversion.
    is_inverse = tags.get("PhotometricInterpretation") == "MONOCHROME1" or tags.get("PresentationLUTShape") == "INVERSE"
    if not is_inverse or frame.shape[-1] > 1:
        return None
    if frame.dtype.kind == "u":
        allocated = int(tags.BitsAllocated)
        return (1 << min(int(tags.get("BitsStored") or allocated), allocated)) - 1
    return -1 if frame.dtype.kind == "i" else 0


def _display_warnings(tags: Any) -> Iterator[str]:
    """Say where a viewer would show something other than the values that are read."""
    photometric = tags.get("PhotometricInterpretation")
    if photometric == "PALETTE COLOR":
        yield "its values are indices into a palette, which was not applied"
    if "ModalityLUTSequence" in tags:
        yield "its modality look-up table was not applied"
    if "DoseGridScaling" in tags:
        yield "its dose grid scaling was not applied"
