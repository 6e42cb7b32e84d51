"""Reading NRRD, with the header in front of the voxels or in files of their own. Axes are reversed to z, y, x."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.core.lazy import import_extra
from patchwell.core.space.transform import Transform
from patchwell.core.units import ANGSTROMS, SCANNER, convert, unit_named
from patchwell.formats.arrays import compressed
from patchwell.formats.header import Header, Traits, UnreadableError, world_transform
from patchwell.formats.image_format import ImageFormat
from patchwell.formats.medical import voxel_files
from patchwell.formats.medical.voxel_files import DataFiles, Storage
from patchwell.formats.signatures import Signature
from patchwell.fs.paths import Location

_DETACHED = ".nhdr"
SUFFIXES = (".nrrd", _DETACHED)

_SIGNATURE = Signature((b"NRRD00",))
_ENCODINGS = {"raw": voxel_files.RAW, "hex": voxel_files.HEX}
_ENCODINGS |= dict.fromkeys(("ascii", "text", "txt"), voxel_files.DECIMAL)
_ENCODINGS |= dict.fromkeys(("gzip", "gz"), compressed.GZIP)
_ENCODINGS |= dict.fromkeys(("bzip2", "bz2"), compressed.BZIP2)
_DATA_FILE = re.compile(r"data ?file: *(.*)")
# Each type has several names, such as ushort, unsigned short int and uint16_t.
_TYPE = re.compile(r"(?P<unsigned>unsigned|u)?(signed)?(?P<name>char|short|longlong|int\d*|float|double)(int|_t)?")
_C_TYPES = {"char": "int8", "short": "int16", "int": "int32", "longlong": "int64", "float": "f4", "double": "f8"}
_SPATIAL_KINDS = ("domain", "space", "???", "none")
# What turns each anatomical space into NIfTI's, which counts to the right, anterior and superior.
_SIGNS = SCANNER | {"las": (-1, 1, 1)}

Fields = Mapping[str, Any]


def read_fields(path: Location) -> tuple[Fields, int]:
    """Return the fields of a header, and its length in bytes."""
    nrrd = import_extra("nrrd", "medical")
    if not _SIGNATURE(path):
        raise UnreadableError("it is cut short or not an NRRD file")
    # Given bytes, pynrrd would drop every accent from the names of segments.
    lines = []
    length = 0
    for line, length in voxel_files.text_lines(path):  # noqa: B007
        if not line.strip():
            break
        lines.append(line)
        data_file = _DATA_FILE.match(line)
        if data_file and voxel_files.is_list(data_file[1]):  # The other lines are names.
            break
    fields = nrrd.read_header(lines)
    for name in ("type", "sizes", "encoding"):
        if name not in fields:
            raise UnreadableError(f"it is cut short or damaged: its header has no `{name}`")
    return fields, length


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe the one array of an NRRD file."""
    fields, header_length = read_fields(path)
    shape = tuple(int(length) for length in reversed(fields["sizes"]))
    if min(shape, default=0) < 1:
        raise UnreadableError(f"an array of shape {shape} is not an image")
    files = _data_files(path, fields, header_length)
    if files:
        array = voxel_files.detached_array(path, files, shape, _storage(fields))
    else:
        array = voxel_files.stored_array(path, header_length, shape, _storage(fields))

    directions = _directions(fields, len(shape))
    axes = _axes(fields, directions)
    steps = np.linalg.norm(directions, axis=1) if "space directions" in fields else fields.get("spacings", ())
    unit = _unit(fields)
    header = Header(
        array,
        axes,
        # Going through text drops what the directions' rounding leaves in the last digits.
        steps=tuple(float(f"{abs(step):.10g}") for step in reversed(steps)),
        unit=unit,
        warnings=voxel_files.unread_bytes(array) + voxel_files.unwatched_files(path, files, _DETACHED),
        traits=Traits(to_world=_to_world(fields, directions, unit), usual_unit="mm"),
    )
    return [header]


def _data_files(path: Location, fields: Fields, header_length: int) -> DataFiles | None:
    value = fields.get("data file") or fields.get("datafile")
    return voxel_files.named_files(path, value, header_length) if value else None


def _data_file_names(path: Location) -> tuple[str, ...]:
    if not path.name.lower().endswith(_DETACHED):  # This spares a search from opening every attached header.
        return ()
    files = _data_files(path, *read_fields(path))
    return files.names if files else ()


def _storage(fields: Fields) -> Storage:
    encoding = _ENCODINGS.get(fields["encoding"].lower())
    if encoding is None:
        raise UnreadableError(f"its encoding is {fields['encoding']}; save it as raw or gzip")
    return Storage(
        _stored_type(fields, encoding),
        encoding,
        line_skip=int(fields.get("line skip") or fields.get("lineskip") or 0),
        byte_skip=int(fields.get("byte skip") or fields.get("byteskip") or 0),
    )


def _stored_type(fields: Fields, encoding: str) -> np.dtype[Any]:
    match = _TYPE.fullmatch(fields["type"].lower().replace(" ", ""))
    if not match:
        raise UnreadableError(f"it holds {fields['type']} values, not real numbers")
    sign = "u" if match["unsigned"] else ""
    dtype = np.dtype(sign + _C_TYPES.get(match["name"], match["name"]))
    if dtype.itemsize == 1 or encoding == voxel_files.DECIMAL:
        return dtype
    if fields.get("endian") not in ("little", "big"):
        raise UnreadableError("its header doesn't say whether it is little or big `endian`")
    return dtype.newbyteorder("<" if fields["endian"] == "little" else ">")


def _directions(fields: Fields, ndim: int) -> Floats:
    """Return the step in space along each axis, fastest first. It is NaN for an axis that isn't one of space."""
    rows = list(fields.get("space directions", [None] * ndim))
    if len(rows) != ndim:
        raise UnreadableError(f"it has {ndim} axes and {len(rows)} `space directions`")
    width = max((len(row) for row in rows if row is not None), default=1)
    return np.array([[np.nan] * width if row is None else row for row in rows], np.float64)


def _axes(fields: Fields, directions: Floats) -> str | None:
    """Name the axes, slowest first. The first three that lie in space are x, y and z."""
    kinds = [kind.lower() for kind in fields.get("kinds", ["domain"] * len(directions))]
    if len(kinds) != len(directions):
        raise UnreadableError(f"it has {len(directions)} axes and {len(kinds)} `kinds`")
    has_directions = bool(np.isfinite(directions).any())
    spatial_letters = iter("xyz")
    letters = ""
    for kind, direction in zip(kinds, directions, strict=True):
        if kind == "time":
            letters += "t"
        elif kind in _SPATIAL_KINDS and (np.isfinite(direction).all() or not has_directions):
            letters += next(spatial_letters, "?")
        else:
            letters += "c"
    return letters[::-1] if "y" in letters else None


def _space(fields: Fields) -> str:
    """Return the initials of the header's space, such as lps."""
    words = str(fields.get("space", "")).lower().split("-")
    return words[0] if len(words) == 1 else "".join(word[:1] for word in words)


def _unit(fields: Fields) -> str | None:
    names = {unit_named(name) for name in fields.get("space units") or fields.get("units") or () if name}
    if names:
        return names.pop() if len(names) == 1 and names <= ANGSTROMS.keys() else None
    # ITK and Slicer write no unit, and mean millimetres.
    return "mm" if _space(fields) in _SIGNS else None


def _to_world(fields: Fields, directions: Floats, unit: str | None) -> Transform | None:
    in_space = directions[np.isfinite(directions).all(axis=1)]
    if _space(fields) not in _SIGNS or in_space.shape != (3, 3):
        return None
    affine = np.eye(4)
    affine[:3] = np.column_stack([*in_space, fields.get("space origin", (0, 0, 0))])
    affine[:3] *= np.multiply(_SIGNS[_space(fields)], convert(1.0, unit or "mm", "mm"))[:, None]
    return world_transform(affine)


FORMAT = ImageFormat("NRRD", SUFFIXES, read_headers, recognises=_SIGNATURE, data_files=_data_file_names)
