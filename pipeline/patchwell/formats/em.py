"""Reading the EM format of TOM, AV3, PyTom and Dynamo. Their tables, such as motive lists, are EM files too."""

import struct

import numpy as np

from patchwell.formats.arrays import compressed
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.header import Header, UnreadableError
from patchwell.formats.image_format import ImageFormat
from patchwell.fs.paths import Location

HEADER_BYTES = 512
# The machines, by the header's first byte, that write the high byte first.
BIG_ENDIAN_MACHINES = (0, 3, 5)

_SUFFIXES = compressed.with_endings(".em")
_LAST_MACHINE = 6
# By the header's fourth byte.
_TYPES = {1: "i1", 2: "i2", 4: "i4", 5: "f4", 8: "c8", 9: "f8", 10: "c16"}
# A motive list has 20 columns, and lists of wedges, angles and markers have fewer.
_MOST_TABLE_COLUMNS = 20
# The seventh of the header's parameters, in thousandths.
_PIXEL_SIZE_OFFSET = 120
_NO_UNIT = "its voxel size has no unit, since programs mean nanometres or angstroms by it; `spacing` gives one"


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe the one array of an EM file."""
    array, pixel_size = _parse(path)
    if _is_table(array):
        raise UnreadableError("it is a table, such as a motive list, and no image; pass a motive list as `points`")
    array.check_length()
    if pixel_size <= 0:
        return [Header(array, "zyx")]
    return [Header(array, "zyx", (pixel_size,) * 3, warnings=(_NO_UNIT,))]


def _parse(path: Location) -> tuple[RawArray, float]:
    """Return the array and the size of its voxels, which is mostly 0."""
    compression = compressed.compression_of(path)
    with compressed.open_stream(path, compression) as file:
        block = file.read(HEADER_BYTES)
    if len(block) < HEADER_BYTES or block[0] > _LAST_MACHINE or block[3] not in _TYPES:
        raise UnreadableError("it is cut short or not an EM file")
    order = ">" if block[0] in BIG_ENDIAN_MACHINES else "<"
    shape = struct.unpack_from(f"{order}3i", block, 4)[::-1]
    if min(shape) < 1:
        raise UnreadableError(f"an array of shape {shape} is not an image")
    (thousandths,) = struct.unpack_from(f"{order}i", block, _PIXEL_SIZE_OFFSET)
    return RawArray(path, HEADER_BYTES, shape, np.dtype(order + _TYPES[block[3]]), compression), thousandths / 1000


def _is_table(array: RawArray) -> bool:
    depth, _, width = array.shape
    return depth == 1 and width <= _MOST_TABLE_COLUMNS and array.dtype.kind == "f"


def _recognises(path: Location) -> bool:
    array, _ = _parse(path)
    # The header has no mark, so under another name only the file's exact length makes it believable.
    is_believable = path.name.lower().endswith(_SUFFIXES) or path.stat().st_size == array.end
    return is_believable and not _is_table(array)


FORMAT = ImageFormat("TOM EM", (), read_headers, recognises=_recognises, shared_suffixes=_SUFFIXES)
