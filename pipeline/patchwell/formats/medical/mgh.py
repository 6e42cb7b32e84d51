"""Reading FreeSurfer's MGH, and MGZ, which is the same with gzip. Axes are reversed to z, y, x, and not reoriented."""

import numpy as np

from patchwell.core.lazy import import_extra
from patchwell.formats.arrays import compressed
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.header import Header, Traits, UnreadableError, long_axis_count
from patchwell.formats.image_format import ImageFormat
from patchwell.formats.signatures import Signature
from patchwell.fs.paths import Location

_HEADER_BYTES = 284
# The scan's parameters, the commands that made the file and a colour table follow the voxels.
_MOST_FOOTER_BYTES = 2**18
_VERSION = b"\0\0\0\1"
# Where the header says whether its voxel size and directions are set. nibabel fills in defaults if they aren't.
_HAS_GEOMETRY = slice(28, 30)
_READ_AS_TIME = "its frames were read as time, each an item; pass axes=czyx if they are channels"


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe the one array of an MGH file."""
    mghformat = import_extra("nibabel.freesurfer.mghformat", "medical")
    compression = compressed.compression_of(path)
    with compressed.open_stream(path, compression) as file:
        block = file.read(_HEADER_BYTES)
    if len(block) < _HEADER_BYTES or not block.startswith(_VERSION):
        raise UnreadableError("it is cut short or not an MGH file")
    fields = mghformat.MGHHeader(block, check=False)
    shape = tuple(int(length) for length in reversed(fields.get_data_shape()))
    # Values on a surface have one long axis, and perhaps frames.
    if min(shape) < 1 or long_axis_count(shape[-3:]) < 2:
        raise UnreadableError(f"an array of shape {shape} is not an image")
    array = RawArray(path, _HEADER_BYTES, shape, fields.get_data_dtype(), compression)
    # A small file is quickly unpacked, and if it is cut, its last bytes too easily pass for a length.
    array.check_length(most_footer_bytes=min(_MOST_FOOTER_BYTES, array.nbytes))

    has_frames = len(shape) == 4
    axes = "tzyx" if has_frames else "zyx"
    axis_warnings = (_READ_AS_TIME,) if has_frames else ()
    traits = Traits(usual_unit="mm")
    if int.from_bytes(block[_HAS_GEOMETRY], "big", signed=True) <= 0:
        return [Header(array, axes, traits=traits, axis_warnings=axis_warnings)]
    # The header holds float32, and going through text keeps further digits out.
    sizes = tuple(float(str(size)) for size in reversed(fields["delta"]))
    steps = (None, *sizes) if has_frames else sizes
    with np.errstate(all="ignore"):
        affine = fields.get_affine()
    return [Header(array, axes, steps, "mm", traits=traits, axis_warnings=axis_warnings).with_affine(affine)]


FORMAT = ImageFormat(
    "MGH",
    (".mgh", ".mgz", ".mgh.gz"),
    read_headers,
    # The version, and the high bytes of the width.
    recognises=Signature((_VERSION + b"\0\0",), may_be_compressed=True),
)
