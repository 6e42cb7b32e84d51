"""Writing NRRD, as 3D Slicer and ITK read it."""

import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from patchwell.core.units import SCANNER
from patchwell.formats.writing import ExportHeader, Writer

_TYPES = {"float32": "float"}


def _begin_file(path: Path, header: ExportHeader) -> int:
    geometry = header.geometry
    affine = header.affine()
    if affine is not None:
        # The scanner's space has three axes, so an image is written as one slice.
        sides = list(geometry.extent[::-1])
        matrix = np.diag(SCANNER["lps"]) @ affine[:3]
        space = {"space": "left-posterior-superior"}
        unit: str | None = "mm"
    else:
        sides = list(geometry.shape[::-1])
        sizes = geometry.spacing.sizes[::-1] if geometry.spacing else (1.0,) * geometry.ndim
        matrix = np.column_stack([np.diag(sizes), header.origin[::-1]])
        space = {"space dimension": str(geometry.ndim)}
        unit = geometry.spacing.unit if geometry.spacing else None

    *directions, origin = map(_vector, matrix.T)
    kinds = ["domain"] * len(sides)
    units = {"space units": " ".join([f'"{unit}"'] * len(sides))} if unit else {}
    if geometry.channels > 1:
        sides.append(geometry.channels)
        directions.append("none")
        kinds.append("list")
    fields = {
        "type": _TYPES.get(header.dtype.name, header.dtype.name),
        "dimension": str(len(sides)),
        **space,
        "sizes": " ".join(map(str, sides)),
        "space directions": " ".join(directions),
        "kinds": " ".join(kinds),
        "endian": sys.byteorder,
        "encoding": "raw",
        **units,
        "space origin": origin,
    }
    text = "NRRD0004\n" + "".join(f"{name}: {value}\n" for name, value in fields.items()) + "\n"
    with path.open("wb") as file:
        data_start = file.write(text.encode("ascii"))
        file.truncate(data_start + header.data_bytes)
    return data_start


def _vector(numbers: Iterable[float]) -> str:
    return "(" + ",".join(repr(float(number)) for number in numbers) + ")"


WRITERS = (
    Writer(name="NRRD", suffixes=(".nrrd",), integer_types=("uint8", "int16", "uint16", "int32"), begin=_begin_file),
)
