"""Siemens mosaics, in which the slices of a volume lie row by row on one square sheet."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.lazy import import_extra
from patchwell.formats.arrays.regions import Region
from patchwell.formats.dicom.files import Frame
from patchwell.formats.dicom.tags import FrameTags, Vector
from patchwell.formats.header import UnreadableError

NO_NORMAL = "it is a mosaic that has lost Siemens' header, so its slices may run the other way than its affine says"


@dataclass(frozen=True, slots=True)
class Tile(Frame):
    """One slice of a mosaic. Its `number` counts the tiles."""

    sheet: Frame

    def read(self, region: Region) -> NDArray[Any]:
        height, width, samples = self.shape
        row, column = divmod(self.number, self.sheet.shape[1] // width)
        rows = slice(row * height, (row + 1) * height)
        columns = slice(column * width, (column + 1) * width)
        return self.sheet.read((rows, columns, slice(0, samples)))[region]


@dataclass(frozen=True)
class Mosaic:
    """The slices of a mosaic, and where the first pixel of each lies."""

    tiles: list[Tile]
    positions: list[Vector]
    # Whether the file says which way its slices run.
    has_normal: bool


def take_apart(sheet: Frame, tags: Any) -> Mosaic:
    """Find a mosaic's slices. Raises `UnreadableError` if its tags don't say how many they are, or where."""
    count, stated_normal = _siemens_header(tags)
    frame_tags = FrameTags(tags, 0)
    corner = frame_tags.vector("", "ImagePositionPatient", 3)
    orientation = frame_tags.vector("", "ImageOrientationPatient", 6)
    pixel_size = frame_tags.vector("", "PixelSpacing", 2)
    step = frame_tags.number("", "SpacingBetweenSlices") or frame_tags.number("", "SliceThickness")
    per_side = math.ceil(math.sqrt(max(count, 1)))
    rows, columns, samples = sheet.shape
    if count < 1 or rows % per_side or columns % per_side or not (corner and orientation and pixel_size and step):
        raise UnreadableError(
            "it is a Siemens mosaic whose tags don't say how its slices lie; export it with its private tags"
        )

    height = rows // per_side
    width = columns // per_side
    along_row, down_column = np.reshape(orientation, (2, 3))
    # The stated position is that of a slice as large as the sheet, around the centre of the first.
    downwards = down_column * pixel_size[0] * (rows - height) / 2
    sideways = along_row * pixel_size[1] * (columns - width) / 2
    first = corner + downwards + sideways
    normal = np.cross(along_row, down_column)
    if stated_normal is not None and normal @ stated_normal < 0:
        normal = -normal
    shape = (height, width, samples)
    return Mosaic(
        tiles=[Tile(sheet.path, number, shape, sheet.dtype, None, False, sheet) for number in range(count)],
        positions=[tuple((first + number * abs(step) * normal).tolist()) for number in range(count)],
        has_normal=stated_normal is not None,
    )


def _siemens_header(tags: Any) -> tuple[int, Any]:
    """Return the number of slices, which is 0 if unknown, and the direction in which they run, or None."""
    csa = import_extra("nibabel.nicom.csareader", "medical")
    header = csa.get_csa_header(tags, "image")
    if header and csa.get_n_mosaic(header):
        return int(csa.get_n_mosaic(header)), csa.get_slice_normal(header)
    count = FrameTags(tags, 0).private(0x0019, "SIEMENS MR HEADER", 0x0A)
    return int(count[0]) if count else 0, None
