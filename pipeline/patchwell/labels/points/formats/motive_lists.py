"""The particle lists of Dynamo, TOM and STOPGAP. They count voxels from 1, and know a tomogram only by its number."""

import struct
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.core.space.points import Column, Rotations
from patchwell.core.units import VOXEL
from patchwell.errors import SourceError
from patchwell.formats import em
from patchwell.fs.failures import reaching
from patchwell.fs.paths import Location
from patchwell.fs.text import read_bytes
from patchwell.labels.points import other_columns
from patchwell.labels.points.formats.star import Block
from patchwell.labels.points.point_list import NoPointsError, PointList, PointOptions
from patchwell.labels.points.rotations import from_dynamo, from_tom
from patchwell.labels.tables.table import read_table

# In the file's order. Dynamo itself calls the score `cc`, and has no name for column 33.
_DYNAMO_COLUMNS = (
    *("tag", "aligned", "averaged", "dx", "dy", "dz", "tdrot", "tilt", "narot", "score", "cc2", "cpu", "ftype"),
    *("ymintilt", "ymaxtilt", "xmintilt", "xmaxtilt", "fs1", "fs2", "tomo", "reg", "class", "annotation", "x", "y"),
    *("z", "dshift", "daxis", "dnarot", "dcc", "otag", "npar", "", "ref", "sref", "apix", "def"),
)
_DYNAMO_POSE = ("z", "y", "x", "dz", "dy", "dx", "tdrot", "tilt", "narot")
_TOM_FIELDS = (
    *("score", "geom1", "geom2", "subtomo_id", "tomo_id", "object_id", "subtomo_mean", "x", "y", "z"),
    *("shift_x", "shift_y", "shift_z", "geom3", "geom4", "geom5", "phi", "psi", "theta", "class"),
)
_TOM_POSE = ("z", "y", "x", "shift_z", "shift_y", "shift_x", "phi", "theta", "psi")
STOPGAP_POSE = ("orig_z", "orig_y", "orig_x", "z_shift", "y_shift", "x_shift", "phi", "the", "psi")
STOPGAP_TOMOGRAM = "tomo_num"

# By the header's fourth byte.
_EM_TYPES = {5: "f4", 9: "f8"}
_COST_A_PARTICLE = 700
_HAS_CLASSES = "its class numbers were kept as a column; label_column=class would make them the points' classes"


def read_dynamo(path: Location, options: PointOptions) -> PointList:
    """Read a Dynamo table, which has no header."""
    table = read_table(path, lambda cells: False, comment_may_be_header=False, memory=options.memory)
    pose_columns = [_DYNAMO_COLUMNS.index(name) for name in _DYNAMO_POSE]
    tomogram_column = _DYNAMO_COLUMNS.index("tomo")
    widths = table.rows.widths
    misfit = table.rows.first_where((widths <= max(pose_columns)) | (widths != widths[:1]))
    if misfit:
        cause = f"it has {misfit.width} cells; a Dynamo table has 26 or more, and the same number in every row"
        raise table.row_error(misfit, cause)
    pose = table.numbers_in(pose_columns, "coordinate or angle")
    names = _DYNAMO_COLUMNS[: int(widths.max(initial=0))]
    columns, warnings = other_columns.of_table(table, names, {*pose_columns, tomogram_column}, options.memory)
    tomograms = table.numbers_in([tomogram_column], "tomogram's number")[:, 0]
    rotations = from_dynamo(*pose[:, 6:].T)
    points = _as_list(path, options, pose, rotations, {"tomo": tomograms, **columns}, warnings)
    sizes = np.unique(columns.get("apix", ()))
    is_stated = len(sizes) == 1 and sizes.dtype != object and sizes[0] > 0
    return replace(points, pixel_size=float(sizes[0])) if is_stated else points


def read_tom(path: Location, options: PointOptions) -> PointList:
    """Read a motive list: an EM array with 20 numbers for each particle."""
    with reaching(path), path.open("rb") as file:
        header = file.read(em.HEADER_BYTES)
    if len(header) < em.HEADER_BYTES:
        raise SourceError(f"{path}: it is cut short or not an EM file")
    order = ">" if header[0] in em.BIG_ENDIAN_MACHINES else "<"
    width, count, depth = struct.unpack_from(f"{order}3I", header, 4)
    if width != len(_TOM_FIELDS) or depth != 1 or header[3] not in _EM_TYPES:
        raise NoPointsError(f"it is no motive list, which has 20 floats a particle: it holds {depth}×{count}×{width}")
    dtype = np.dtype(order + _EM_TYPES[header[3]])
    data = read_bytes(path)
    if len(data) < em.HEADER_BYTES + count * width * dtype.itemsize:
        raise SourceError(f"{path}: it is cut short: its header promises {count:,} particles")
    options.memory.require(path, count * _COST_A_PARTICLE)
    with np.errstate(invalid="ignore"):
        values = np.frombuffer(data, dtype, count * width, em.HEADER_BYTES).reshape(count, width).astype(np.float64)
    pose = values[:, [_TOM_FIELDS.index(name) for name in _TOM_POSE]]
    is_sound = np.isfinite(pose).all(axis=1)
    if not is_sound.all():
        raise SourceError(f"{path}, particle {is_sound.argmin() + 1}: its position or its angles are not numbers")
    fields = {name: column for name, column in zip(_TOM_FIELDS, values.T, strict=True) if name not in _TOM_POSE}
    return _as_list(path, options, pose, from_tom(*pose[:, 6:].T), {"tomo_id": fields["tomo_id"], **fields})


def read_stopgap(path: Location, block: Block, options: PointOptions) -> PointList:
    """Read the block of a STAR file that is STOPGAP's motive list."""
    for name in (*STOPGAP_POSE, STOPGAP_TOMOGRAM):
        if name not in block.numbers:
            raise SourceError(f"{path}: it has STOPGAP's orig_x, but no {name}")
    pose = np.column_stack([block.numbers[name].checked(path) for name in STOPGAP_POSE])
    columns = {STOPGAP_TOMOGRAM: block.numbers[STOPGAP_TOMOGRAM].checked(path), **block.other_columns()}
    for name, cells in block.texts.items():
        columns.setdefault(name, other_columns.typed(cells))
    return _as_list(path, options, pose, from_tom(*pose[:, 6:].T), columns, block.warnings)


def _as_list(
    path: Location,
    options: PointOptions,
    pose: Floats,
    rotations: Rotations,
    columns: Mapping[str, Column],
    warnings: tuple[str, ...] = (),
) -> PointList:
    """`pose` starts with z, y, x and their shifts. The first of `columns` numbers the tomograms."""
    with np.errstate(over="ignore"):
        coords = pose[:, :3] + pose[:, 3:6] - 1
    if not np.isfinite(coords).all():
        raise SourceError(f"{path}: its coordinates are too large to be real")
    if not len(coords):
        return PointList(path=path, coords=coords, unit=VOXEL)
    id_column = next(iter(columns)) if options.id_column is None else options.id_column
    if options.label_column is None and "class" in columns and len(np.unique(columns["class"])) > 1:
        warnings = (*warnings, _HAS_CLASSES)
    return PointList(
        path=path,
        coords=coords,
        unit=VOXEL,
        items=_names_in(path, columns, id_column),
        items_are_numbered=True,
        classes=_names_in(path, columns, options.label_column),
        rotations=rotations,
        columns={name: column for name, column in columns.items() if name != id_column},
        warnings=warnings,
    )


def _names_in(path: Location, columns: Mapping[str, Column], name: str | None) -> list[str] | None:
    """Return a column as text, with 24.0 as 24. None if no column is named."""
    if not name:
        return None
    column = columns.get(name.lower().lstrip("_"))
    if column is None:
        raise SourceError(f"{path}: {name!r} is none of its columns, which are {', '.join(columns)}")
    distinct, positions = np.unique(column, return_inverse=True)
    names = [str(value).removesuffix(".0") for value in distinct.tolist()]
    return [names[position] for position in positions.tolist()]
