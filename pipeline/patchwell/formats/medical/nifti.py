"""Reading and writing NIfTI-1 and NIfTI-2. The file's axes are reversed to z, y, x, and not reoriented."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from patchwell.core.lazy import import_extra
from patchwell.core.space.placement import NiftiTerms
from patchwell.core.space.transform import Transform
from patchwell.core.units import ANGSTROMS, Spacing, convert
from patchwell.formats.arrays import compressed
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.arrays.views import Rescaled
from patchwell.formats.header import (
    COLOUR_NAMES,
    READ_AS_TIME,
    BlockArray,
    Header,
    Traits,
    UnreadableError,
    shared,
    world_transform,
)
from patchwell.formats.writing import ExportHeader, Writer
from patchwell.fs.paths import Location

SUFFIXES = compressed.with_endings(".nii")

# nibabel's class for each size of header.
HEADER_CLASSES = {348: "Nifti1Header", 540: "Nifti2Header"}
_UNITS_BY_CODE = {1: "m", 2: "mm", 3: "um"}
_SPACE_UNIT_BITS = 7
_CODES_BY_UNIT = {None: 0} | {unit: code for code, unit in _UNITS_BY_CODE.items()}
_SCANNER_CODE = 1
# The standard's order of axes, fastest first.
_AXES = "xyztc??"
_MOST_NIFTI_1_SIDE = 2**15 - 1


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe the one array of a NIfTI file."""
    compression = compressed.compression_of(path)
    fields = parse_fields(header_block(path, compression))
    if not bytes(fields["magic"]).startswith(b"n+"):
        raise UnreadableError("it is not a single-file NIfTI image")
    # Four bytes after the header say whether extensions follow.
    data_start = max(int(fields["vox_offset"]), fields.sizeof_hdr + 4)
    return [with_nifti_fields(stored_header(fields, path, data_start, compression), fields)]


def stored_header(fields: Any, path: Location, data_start: int, compression: str) -> Header:
    """Describe the values in a file as they are stored, by the fields that NIfTI took over from Analyze."""
    shape = tuple(int(length) for length in reversed(fields.get_data_shape()))
    dtype = fields.get_data_dtype()
    axes = _AXES[: len(shape)][::-1]
    # The header holds float32, and going through text keeps further digits out.
    steps = tuple(float(str(abs(step))) for step in reversed(fields["pixdim"][1 : len(shape) + 1]))
    if min(shape, default=0) < 1:
        raise UnreadableError(f"an array of shape {shape} is not an image")
    has_colours = bool(dtype.names)
    if has_colours:
        shape = (*shape, len(dtype.names))
        dtype = np.dtype(np.uint8)
        axes += "c"
    stored = RawArray(path, data_start, shape, dtype, compression)
    stored.check_length()

    lengths = dict(zip(axes, shape, strict=True))
    axis_warnings = (READ_AS_TIME,) if lengths.get("t", 1) > 1 else ()
    colours = COLOUR_NAMES[shape[-1]] if has_colours else ()
    traits = Traits(usual_unit="mm", channel_names=colours)
    return Header(stored, axes, steps, traits=traits, axis_warnings=axis_warnings)


def with_nifti_fields(header: Header, fields: Any) -> Header:
    """Add what NIfTI says beyond that: the scaling of values, the unit and the place in the world."""
    array = header.array
    if not header.traits.channel_names:
        array = scaled(array, float(fields["scl_slope"]), float(fields["scl_inter"]))
    unit = _UNITS_BY_CODE.get(int(fields["xyzt_units"]) & _SPACE_UNIT_BITS)
    traits = replace(header.traits, to_world=_to_world(fields, unit), terms=_terms(fields, unit))
    return replace(header, array=array, unit=unit, traits=traits)


def header_block(path: Location, compression: str) -> bytes:
    """Read the bytes of a header, without its extensions."""
    with compressed.open_stream(path, compression) as file:
        block = file.read(max(HEADER_CLASSES))
    # A header starts with its own size, in either byte order.
    sizes = {int.from_bytes(block[:4], "little"), int.from_bytes(block[:4], "big")} & set(HEADER_CLASSES)
    if not sizes or len(block) < max(sizes):
        raise UnreadableError("it is cut short or not a NIfTI file")
    (size,) = sizes
    return block[:size]


def parse_fields(block: bytes) -> Any:
    """Return nibabel's view of a header."""
    nibabel = import_extra("nibabel", "medical")
    fields = getattr(nibabel, HEADER_CLASSES[len(block)])(block, check=False)
    # The standard takes any other value as 1, where nibabel's quaternion code would refuse it.
    fields["pixdim"][0] = -1 if fields["pixdim"][0] == -1 else 1
    fields["pixdim"][1:4] = abs(fields["pixdim"][1:4])
    return fields


def scaled(stored: BlockArray, slope: float, intercept: float) -> BlockArray:
    """Apply a header's slope and intercept, if they are set and change anything."""
    if not math.isfinite(intercept):
        intercept = 0.0
    is_set = math.isfinite(slope) and slope != 0
    if not is_set or (slope, intercept) == (1, 0) or stored.dtype.kind not in "iuf":
        return stored
    return Rescaled(stored, slope, intercept, np.dtype(np.float64))


def _to_world(fields: Any, unit: str | None) -> Transform | None:
    if not (fields["sform_code"] or fields["qform_code"]):
        return None
    millimetres = convert(1.0, unit or "mm", "mm")
    return world_transform(np.diag([millimetres, millimetres, millimetres, 1.0]) @ fields.get_best_affine())


def _terms(fields: Any, unit: str | None) -> NiftiTerms:
    terms = NiftiTerms(int(fields["sform_code"]), int(fields["qform_code"]), _CODES_BY_UNIT[unit])
    if not (terms.sform_code and terms.qform_code):
        return shared(terms)
    try:
        with np.errstate(all="ignore"):
            to_qform = fields.get_qform() @ np.linalg.inv(fields.get_sform())
    except ValueError:  # One of the two is garbage.
        to_qform = np.full((4, 4), np.nan)
    if not np.isfinite(to_qform).all():
        return shared(replace(terms, qform_code=0))
    # Most files give one affine twice, each rounded in its own way.
    if np.allclose(to_qform, np.eye(4), atol=1e-4):
        return shared(terms)
    to_qform[:3, 3] *= convert(1.0, unit or "mm", "mm")
    return replace(terms, to_qform=Transform.from_nifti(to_qform))


def _begin_file(path: Path, header: ExportHeader) -> int:
    nibabel = import_extra("nibabel", "medical")
    geometry = header.geometry
    shape = geometry.shape[::-1]
    if geometry.channels > 1:
        shape = (*geometry.extent[::-1], geometry.channels)
    fields = nibabel.Nifti1Header() if max(shape) <= _MOST_NIFTI_1_SIDE else nibabel.Nifti2Header()
    fields.set_data_dtype(header.dtype)
    fields.set_data_shape(shape)

    _write_place(fields, header)

    data_start = int(fields.single_vox_offset)
    fields.set_data_offset(data_start)
    with path.open("wb") as file:
        fields.write_to(file)
        file.truncate(data_start + header.data_bytes)
    return data_start


def _write_place(fields: Any, header: ExportHeader) -> None:
    """Write the voxel size and the affines, with the codes and in the unit that a NIfTI source had."""
    terms = header.placement.terms
    if not isinstance(terms, NiftiTerms):
        terms = NiftiTerms(_SCANNER_CODE, _SCANNER_CODE, _CODES_BY_UNIT[_usual_unit(header)])
    unit = _UNITS_BY_CODE.get(terms.unit_code)
    spacing = header.geometry.spacing
    sizes = _sizes_in(unit or "mm", spacing)
    fields["xyzt_units"] = terms.unit_code
    fields["pixdim"][1 : len(sizes) + 1] = sizes

    affine = header.affine()
    if affine is not None:
        to_unit = np.diag([*[convert(1.0, "mm", unit or "mm")] * 3, 1.0])
        # This also sets the voxel size.
        fields.set_qform(to_unit @ terms.to_qform.nifti @ affine, _SCANNER_CODE)
        fields.set_sform(to_unit @ affine, _SCANNER_CODE)
        fields["qform_code"] = terms.qform_code
        fields["sform_code"] = terms.sform_code
    elif header.origin.any():
        # A file with no affine has its first voxel at 0, so this is the only way to put it elsewhere.
        affine = np.diag([*fields["pixdim"][1:4], 1.0])
        origin = Spacing(tuple(header.origin.tolist()), spacing.unit if spacing else None)
        affine[: header.geometry.ndim, 3] = _sizes_in(unit or "mm", origin)
        fields.set_qform(affine, "aligned")
        fields.set_sform(affine, "aligned")


def _usual_unit(header: ExportHeader) -> str | None:
    """The world is measured in millimetres, but small voxels get NIfTI's smallest unit, the micrometre."""
    spacing = header.geometry.spacing
    if not spacing or not spacing.unit:
        return "mm" if header.placement.to_world else None
    return "um" if ANGSTROMS[spacing.unit] < ANGSTROMS["mm"] else "mm"


def _sizes_in(unit: str | None, spacing: Spacing | None) -> list[float]:
    """List the voxel's sizes in NIfTI's order, x first."""
    if not spacing:
        return []
    sizes = list(reversed(spacing.sizes))
    if unit and spacing.unit:
        return [convert(size, spacing.unit, unit) for size in sizes]
    return sizes


WRITERS = (
    Writer(
        name="NIfTI",
        suffixes=(".nii", ".nii.gz"),
        integer_types=("uint8", "int16", "uint16", "int32"),
        begin=_begin_file,
    ),
)
