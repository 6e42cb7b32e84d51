"""Reading ITK's MetaImage, with the voxels behind the header or in other files. Axes are reversed to z, y, x.

The header is parsed here, since its only Python reader is ITK itself, which reads neither URLs nor streams by region.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.core.units import ANGSTROMS, SCANNER, convert, unit_named
from patchwell.formats.arrays import compressed
from patchwell.formats.header import READ_AS_TIME, BlockArray, Header, Traits, UnreadableError
from patchwell.formats.image_format import ImageFormat
from patchwell.formats.medical import voxel_files
from patchwell.formats.medical.voxel_files import DataFiles, Storage
from patchwell.formats.signatures import Signature
from patchwell.fs.paths import Location

_DETACHED = ".mhd"
# A long has four bytes here, on every platform.
_TYPES = {"CHAR": "i1", "UCHAR": "u1", "SHORT": "i2", "USHORT": "u2", "INT": "i4", "UINT": "u4", "LONG": "i4"}
_TYPES |= {"ULONG": "u4", "LONG_LONG": "i8", "ULONG_LONG": "u8", "FLOAT": "f4", "DOUBLE": "f8"}
# Fields that have several names. The first that a header has counts.
_SPACING = ("ElementSpacing", "ElementSize")
_ORIGIN = ("Origin", "Offset", "Position")
_DIRECTIONS = ("TransformMatrix", "Rotation", "Orientation")
_BIG_ENDIAN = ("BinaryDataByteOrderMSB", "ElementByteOrderMSB")
# Always the last field.
_DATA_FILE = "ElementDataFile"
_AXES = "xyzt"

_Fields = dict[str, str]


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe the one array of a MetaImage file."""
    fields, header_end = _read_fields(path)
    ndim = int(fields["NDims"])
    shape = tuple(int(length) for length in reversed(fields["DimSize"].split()))
    channels = int(fields.get("ElementNumberOfChannels", 1))
    if len(shape) != ndim:
        raise UnreadableError(f"it has {ndim} axes and {len(shape)} numbers in `DimSize`")
    if ndim < 2 or min(*shape, channels) < 1:
        raise UnreadableError(f"an array of shape {shape} with {channels} channels is not an image")
    axes = _AXES.ljust(ndim, "?")[:ndim][::-1]
    spacing = _numbers(fields, _SPACING, ndim)
    if spacing is None and any(name in fields for name in (*_ORIGIN, *_DIRECTIONS)):
        # ITK's default. Without it the image would lose its place, and a mask would not be turned to match.
        spacing = np.ones(ndim)
    steps: tuple[float | None, ...] = () if spacing is None else tuple(abs(spacing[::-1]).tolist())
    if channels > 1:
        shape = (*shape, channels)
        axes += "c"

    files = _data_files(path, fields, header_end)
    if files and files.ndim and channels > 1:  # MetaImage doesn't count the channels as an axis.
        files = replace(files, ndim=files.ndim + 1)
    array = _voxels(path, fields, header_end, files, shape)
    warnings = voxel_files.unread_bytes(array) + voxel_files.unwatched_files(path, files, _DETACHED)
    slope = float(fields.get("ElementToIntensityFunctionSlope", 1))
    if slope != 1 or float(fields.get("ElementToIntensityFunctionOffset", 0)):
        warnings += ("its ElementToIntensityFunction was not applied, as in ITK",)
    unit = unit_named(fields.get("DistanceUnits", ""))
    if unit not in ANGSTROMS:
        # ITK writes no unit, and means millimetres.
        unit = "mm"
    axis_warnings = (READ_AS_TIME,) if "t" in axes and shape[axes.index("t")] > 1 else ()
    header = Header(
        array, axes, steps, unit, warnings=warnings, traits=Traits(usual_unit="mm"), axis_warnings=axis_warnings
    )
    if ndim < 3 or spacing is None:
        return [header]
    return [header.with_affine(_affine(fields, spacing * convert(1.0, unit, "mm"), unit))]


def _read_fields(path: Location) -> tuple[_Fields, int]:
    """Return the fields of a header, and its length in bytes."""
    fields = {}
    header_end = 0
    for line, header_end in voxel_files.text_lines(path):  # noqa: B007
        name, separator, value = line.partition("=")
        if "\0" in name:
            break
        if separator:
            fields[name.strip()] = value.strip()
        if _DATA_FILE in fields:
            break
    if fields.get("ObjectType", "Image").lower() != "image":
        raise UnreadableError(f"it holds a {fields['ObjectType']}, not an image")
    for name in ("NDims", "DimSize", "ElementType", _DATA_FILE):
        if name not in fields:
            raise UnreadableError(f"it is cut short or not MetaImage: its header has no `{name}`")
    return fields, header_end


def _data_files(path: Location, fields: _Fields, header_end: int) -> DataFiles | None:
    value = fields[_DATA_FILE]
    return None if value.upper() == "LOCAL" else voxel_files.named_files(path, value, header_end)


def _data_file_names(path: Location) -> tuple[str, ...]:
    if not path.name.lower().endswith(_DETACHED):  # This spares a search from opening every attached header.
        return ()
    files = _data_files(path, *_read_fields(path))
    return files.names if files else ()


def _voxels(
    path: Location, fields: _Fields, header_end: int, files: DataFiles | None, shape: tuple[int, ...]
) -> BlockArray:
    encoding = voxel_files.RAW
    if not _flag(fields, ("BinaryData",), default=True):
        encoding = voxel_files.DECIMAL
    elif _flag(fields, ("CompressedData",), default=False):
        encoding = compressed.ZLIB
    storage = Storage(_stored_type(fields), encoding)
    # It counts from the file's start, also where the header is in that file.
    start = int(fields.get("HeaderSize", 0))
    if start < 0:
        if encoding != voxel_files.RAW or start != voxel_files.AT_THE_END:
            raise UnreadableError(f"its `HeaderSize` is {start}, which doesn't say where its voxels start")
        storage = replace(storage, byte_skip=voxel_files.AT_THE_END)
        start = 0

    if files is None:
        start = start or header_end
        array = voxel_files.stored_array(path, start, shape, storage)
    else:
        array = voxel_files.detached_array(path, files, shape, storage, start)
    if encoding == compressed.ZLIB and (files is None or len(files.names) == 1):
        _check_stream_length(path.parent / files.names[0] if files else path, start, fields)
    return array


def _check_stream_length(path: Location, start: int, fields: _Fields) -> None:
    """A zlib stream doesn't end with its length, so only the header can tell early that it is cut short."""
    needed = start + int(fields.get("CompressedDataSize", 0))
    held = path.stat().st_size
    if held < needed:
        raise UnreadableError(f"it is cut short: the header describes {needed:,} bytes, {path.name} holds {held:,}")


def _stored_type(fields: _Fields) -> np.dtype[Any]:
    name = fields["ElementType"].upper().removeprefix("MET_").removesuffix("_ARRAY")
    if name not in _TYPES:
        raise UnreadableError(f"it holds {fields['ElementType']} values, not real numbers")
    order = ">" if _flag(fields, _BIG_ENDIAN, default=False) else "<"
    return np.dtype(order + _TYPES[name])


def _flag(fields: _Fields, names: tuple[str, ...], *, default: bool) -> bool:
    return next((fields[name].startswith(("T", "t", "1")) for name in names if name in fields), default)


def _numbers(fields: _Fields, names: tuple[str, ...], count: int) -> Floats | None:
    name = next((name for name in names if name in fields), None)
    if name is None:
        return None
    numbers = np.array(fields[name].split(), np.float64)
    if len(numbers) < count:
        raise UnreadableError(f"its `{name}` has {len(numbers)} numbers, not {count}")
    return numbers[:count]


def _affine(fields: _Fields, millimetres: Floats, unit: str) -> Floats:
    """Work out the affine as ITK does, which goes by the matrix and not by `AnatomicalOrientation`."""
    ndim = len(millimetres)
    affine = np.eye(4)
    directions = _numbers(fields, _DIRECTIONS, ndim**2)
    if directions is not None:
        # Each row is the direction of one axis.
        affine[:3, :3] = directions.reshape(ndim, ndim)[:3, :3].T
    origin = _numbers(fields, _ORIGIN, ndim)
    with np.errstate(all="ignore"):
        affine[:3, :3] *= millimetres[:3]
        if origin is not None:
            affine[:3, 3] = origin[:3] * convert(1.0, unit, "mm")
        affine[:3] *= np.array(SCANNER["lps"])[:, None]
    return affine


FORMAT = ImageFormat(
    "MetaImage",
    (".mha", _DETACHED),
    read_headers,
    recognises=Signature((b"ObjectType", b"NDims")),
    data_files=_data_file_names,
)
