"""DICOM RTSTRUCT. A voxel belongs to a structure if its centre lies inside an odd number of its slice's contours."""

from collections import defaultdict
from typing import Any

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.formats.header import UnreadableError
from patchwell.labels.masks.formats.collecting import Collector
from patchwell.labels.masks.formats.dicom_pairing import PatientGrid, nested
from patchwell.labels.masks.formats.drawing import Polygon, points_of
from patchwell.sources.searching.discovery import Found
from patchwell.sources.source import Source

MODALITY = "RTSTRUCT"

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_UNDEFINED_LENGTH = 0xFFFFFFFF
_CONTOURS_TAG = 0x30060039
_CONTOUR_DATA_TAG = 0x30060050


def read(file: Found, tags: Any, images: list[Source], collector: Collector) -> None:
    """Draw each structure on the slices that its contours lie in."""
    _check_whole(file, tags)
    names = {
        int(entry.ROINumber): str(entry.get("ROIName") or f"ROI {entry.ROINumber}").strip()
        for entry in tags.StructureSetROISequence
    }
    contours: defaultdict[int, list[Floats]] = defaultdict(list)
    without_area = set()
    for structure in nested(tags, "ROIContourSequence"):
        number = int(structure.ReferencedROINumber)
        with collector.reading(f"ROI {names.get(number, number)}"):
            if number not in names:
                raise UnreadableError("it has contours, but the file doesn't describe it")
            for contour in nested(structure, "ContourSequence"):
                if contour.get("ContourGeometricType") in _CLOSED:
                    contours[number].append(_positions(contour))
                else:
                    without_area.add(number)
                    collector.warn("points and open contours have no area, and were left out")

    # A structure that is only a marker, such as the isocentre, is no class.
    classes = [name for number, name in names.items() if number in contours or number not in without_area]
    for image in images:
        collector.cover(image, classes)
        with collector.reading(image=image):
            grid = PatientGrid.of(image)
            for number, outlines in contours.items():
                with collector.reading(f"ROI {names[number]}", image):
                    for plane, rings in _rings_by_plane(outlines, grid, collector).items():
                        collector.draw(image, names[number], Polygon(tuple(rings)), part_of=number, plane=plane)


def _check_whole(file: Found, tags: Any) -> None:
    """pydicom reads what there is of a cut file without a word, which would lose contours."""
    contours = tags.get_item(_CONTOURS_TAG, keep_deferred=True)
    if contours is None:
        raise UnreadableError("it is cut short, or has no contours")
    if not contours.is_raw or contours.length == _UNDEFINED_LENGTH or tags.file_meta.TransferSyntaxUID.is_deflated:
        return
    if contours.value_tell + contours.length > file.path.stat().st_size:
        raise UnreadableError("it is cut short: it ends among its contours")


def _positions(contour: Any) -> Floats:
    """Return a contour's points in millimetres. pydicom would make an object of each number."""
    element = contour.get_item(_CONTOUR_DATA_TAG)
    text = (element.value if element is not None else None) or b""
    numbers = np.array(text.strip(b"\0 ").split(b"\\"), np.float64)
    if len(numbers) % 3 or not np.isfinite(numbers).all():
        raise UnreadableError("a contour's numbers are not points of x, y and z")
    return numbers.reshape(-1, 3)


def _rings_by_plane(outlines: list[Floats], grid: PatientGrid, collector: Collector) -> dict[int, list[Floats]]:
    rings = defaultdict(list)
    for outline in outlines:
        voxels = grid.to_voxels.apply(outline)
        plane = grid.plane_of(voxels, collector)
        if plane is not None:
            # Whole numbers are the centres of voxels here, and their corners in a polygon.
            rings[plane].append(points_of(voxels[:, :0:-1] + 0.5))
    return rings
