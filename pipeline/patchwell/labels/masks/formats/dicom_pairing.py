"""Finding the items that a DICOM object refers to, and where its positions lie in each."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.core.lazy import lazy_property
from patchwell.core.space.transform import Transform, in_slices
from patchwell.formats.arrays.views import leaves
from patchwell.formats.dicom.files import Frame, quietly, read_tags
from patchwell.formats.dicom.slices import DicomSlice, read_slices
from patchwell.formats.header import UnreadableError
from patchwell.formats.registry import DICOM, naming
from patchwell.labels.masks.formats.collecting import Collector
from patchwell.sources.searching.discovery import Found
from patchwell.sources.source import Source

# From DICOM's left, posterior and superior to the superior, anterior and right of `Traits.to_world`.
_FROM_PATIENT = Transform.from_matrix([[0, 0, 1, 0], [0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1]])
# How far from a slice's middle, in slices, a plane may lie.
_PLANE_TOLERANCE = 0.25
# A lone slice has no neighbour to measure by. It counts as so many millimetres thick.
_LONE_THICKNESS = 0.4
_SERIES_PATHS = (
    ("ReferencedSeriesSequence",),
    ("StudiesContainingOtherReferencedInstancesSequence", "ReferencedSeriesSequence"),
    ("ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence"),
)


def nested(holder: Any, *sequences: str) -> Iterator[Any]:
    """Yield the entries of the last of these sequences, each of which lies in the one before."""
    if not sequences:
        yield holder
        return
    for entry in holder.get(sequences[0]) or ():
        yield from nested(entry, *sequences[1:])


class Referents:
    """Looks up the DICOM items by what objects refer to them by."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    def of(self, file: Found, tags: Any, *, is_only_file: bool) -> list[Source]:
        """Return the items of the series that an object refers to.

        One that names no series goes by its frame of reference, and then by its file's name. So does any object
        beside images that have been converted to another format.

        Raises:
            UnreadableError: It is the only file, and of another series.
        """
        references = (entry for path in _SERIES_PATHS for entry in nested(tags, *path))
        series = {entry.get("SeriesInstanceUID") for entry in references} - {None, ""}
        found = [image for uid in sorted(series) for image in self._by_uid.get(uid, ())]
        if found:
            return found
        if not series:
            holders = [tags, *nested(tags, "ReferencedFrameOfReferenceSequence")]
            frames = {holder.get("FrameOfReferenceUID") for holder in holders}
            found = [image for uid in frames for image in self._by_uid.get(uid, ())]
            if len(found) == 1:
                return found
        if series and is_only_file and all(map(_first_frame, self._collector.images.values())):
            raise UnreadableError(
                "it has no mask for any item, since by its SeriesInstanceUID it was drawn on another series; "
                "give SOURCE the series that it refers to"
            )
        image = self._collector.image_of(file, is_only_file=is_only_file)
        if image is None:
            return []
        if series and _first_frame(image):
            self._collector.warn("it refers to a series that is no item, and not to the one that its name suggests")
            return []
        return [image]

    @lazy_property
    def _by_uid(self) -> dict[str, list[Source]]:
        """The items of each series, and those of each frame of reference."""
        images = defaultdict(list)
        for image in self._collector.images.values():
            if frame := _first_frame(image):
                with naming(frame.path, DICOM), quietly():
                    tags = read_tags(frame.path)
                    for uid in filter(None, (tags.get("SeriesInstanceUID"), tags.get("FrameOfReferenceUID"))):
                        images[uid].append(image)
        return images


def _first_frame(image: Source) -> Frame | None:
    return next(leaves(image.array, Frame), None)


def own_slice(image: Source) -> DicomSlice | None:
    """Return the DICOM frame that a 2D item is, if it is one."""
    frames = list(leaves(image.array, Frame))
    if not frames or image.native.ndim != 2 or not isinstance(position := image.axes[0], int):
        return None
    with naming(frames[position].path, DICOM):
        return read_slices(frames[position].path)[frames[position].number]


def pixels_to_patient(dicom_slice: DicomSlice) -> Transform | None:
    """Return the map from a frame's (z, y, x) to DICOM's millimetres, if its tags give one."""
    if not (dicom_slice.position and dicom_slice.orientation and dicom_slice.pixel_size):
        return None
    along_row, down_column = np.reshape(dicom_slice.orientation, (2, 3))
    between_rows, between_columns = dicom_slice.pixel_size
    normal = np.cross(along_row, down_column) * _LONE_THICKNESS
    matrix = np.eye(4)
    matrix[:3] = np.c_[normal, down_column * between_rows, along_row * between_columns, dicom_slice.position]
    return Transform.from_matrix(matrix)


@dataclass(frozen=True)
class PatientGrid:
    """Where an item's voxels lie in the patient."""

    image: Source
    # From DICOM's millimetres to the item's (z, y, x). If its slices are uneven, z is yet to be corrected.
    to_voxels: Transform

    @classmethod
    def of(cls, image: Source) -> "PatientGrid":
        """Raises `UnreadableError` if the item doesn't say where it lies."""
        dicom_slice = own_slice(image)
        if dicom_slice and (to_patient := pixels_to_patient(dicom_slice)):
            return cls(image, to_patient.inverse())
        if image.to_world is None:
            raise UnreadableError(f"it is drawn in the patient's space, and {image.id} doesn't say where it lies")
        return cls(image, image.to_world.inverse() @ _FROM_PATIENT)

    def plane_of(self, voxels: Floats, collector: Collector) -> int | None:
        """Return the slice in which all these (z, y, x) lie, or None if the item doesn't reach there.

        Raises:
            UnreadableError: They lie between slices, or across them.
        """
        is_volume = self.image.native.ndim == 3
        depths = in_slices(voxels, self.image.traits.slice_depths if is_volume else ())[:, 0]
        if np.ptp(depths) > 2 * _PLANE_TOLERANCE:
            raise UnreadableError(f"it isn't parallel to the slices of {self.image.id}; export it on that series' grid")
        depth = float(depths.mean())
        plane = round(depth)
        if not 0 <= plane < self.image.native.extent[0]:
            if is_volume:
                collector.warn("some of it lies beyond its item's first or last slice, and was left out")
            return None
        if abs(depth - plane) > _PLANE_TOLERANCE:
            raise UnreadableError(f"it lies between two slices of {self.image.id}; is one of them missing?")
        return plane
