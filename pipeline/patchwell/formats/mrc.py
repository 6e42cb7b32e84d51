"""Reading and writing the MRC family.

For reading, mrcfile supplies only the header's layout and the modes. Its file objects trust the machine stamp, ignore
the axis order, and map or load all of the data.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import mrcfile
import numpy as np
from mrcfile.dtypes import HEADER_DTYPE
from mrcfile.utils import dtype_from_mode, mode_from_dtype

from patchwell.core.messages import as_typed, warn
from patchwell.core.space.placement import MrcTerms
from patchwell.core.space.transform import Transform
from patchwell.core.units import convert
from patchwell.errors import OptionError
from patchwell.formats.arrays import compressed
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.header import UNREAD_BYTES, Header, Traits, UnreadableError
from patchwell.formats.writing import ExportHeader, ValueSummary, Writer
from patchwell.fs.paths import Location

SUFFIXES = compressed.with_endings(".mrc", ".mrcs", ".rec", ".map", ".st", ".ali")

_ByteOrder = Literal["<", ">"]

_BYTE_ORDERS: tuple[_ByteOrder, ...] = ("<", ">")
_IMAGE_STACK_SUFFIXES = compressed.with_endings(".mrcs")
_REAL_MODES = (0, 1, 2, 6, 12)
_REFUSED_MODES = {3: "complex numbers", 4: "complex numbers", 16: "RGB bytes", 101: "packed 4-bit values"}
_VOLUME_STACK_GROUPS = range(401, 631)
_CELL_AXES = {1: "x", 2: "y", 3: "z"}
_IMOD_STAMP = 1146047817
_IMOD_STAMP_OFFSET = 152
_IMOD_SIGNED_BYTES_FLAG = 1
_IMOD_STANDARD_ORIGIN_FLAG = 4
_FIRST_STANDARD_VERSION = 20140


@dataclass(frozen=True)
class _Parsed:
    """The header's fields under one byte order, and the array that they describe."""

    fields: Any
    array: RawArray


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe the one array of an MRC file: a volume, a stack of images or a stack of volumes."""
    compression = compressed.compression_of(path)
    parsed = _parse_header(path, compression)
    fields = parsed.fields
    array = replace(parsed.array, compression=compression)
    warnings: tuple[str, ...] = ()
    if _trailing_bytes(array, has_map_id=bytes(fields["map"]).startswith(b"MAP")):
        warnings = (UNREAD_BYTES,)

    axes = _axes(fields)
    steps = tuple(_step(fields, axis) for axis in axes)
    sections, rows, columns = array.shape
    depth = int(fields["mz"])
    if path.name.lower().endswith(_IMAGE_STACK_SUFFIXES):
        axes = "nyx"
    elif int(fields["ispg"]) in _VOLUME_STACK_GROUPS and depth > 0 and sections % depth == 0:
        array = replace(array, shape=(sections // depth, depth, rows, columns))
        axes = "n" + axes
        steps = (None, *steps)
    return [Header(array, axes, steps, unit="angstrom", warnings=warnings, traits=Traits(terms=_terms(fields)))]


def _parse_header(path: Location, compression: str) -> _Parsed:
    with compressed.open_stream(path, compression) as file:
        block = file.read(HEADER_DTYPE.itemsize)
    if len(block) < HEADER_DTYPE.itemsize:
        raise UnreadableError(f"it is cut short or not an MRC file: {len(block)} bytes can't hold a header")
    # Machine stamps are often wrong, so the byte order is the one under which the header makes sense.
    attempts = [_parse_as(order, block, path) for order in _BYTE_ORDERS]
    candidates = [parsed for parsed in attempts if parsed]
    if not candidates:
        raise UnreadableError("it is not an MRC file: the header has no valid shape and mode")
    size = 0 if compression else path.stat().st_size
    return min(candidates, key=lambda parsed: abs(size - parsed.array.end))


def _parse_as(order: _ByteOrder, block: bytes, path: Location) -> _Parsed | None:
    """Return None if the header makes no sense under this byte order."""
    fields = np.frombuffer(block, HEADER_DTYPE.newbyteorder(order))[0]
    shape = (int(fields["nz"]), int(fields["ny"]), int(fields["nx"]))
    mode = int(fields["mode"])
    if min(shape) < 1 or fields["nsymbt"] < 0:
        return None
    if mode in _REFUSED_MODES:
        raise UnreadableError(f"MRC mode {mode} holds {_REFUSED_MODES[mode]}; modes 0, 1, 2, 6 and 12 are read")
    if mode not in _REAL_MODES:
        return None
    dtype = dtype_from_mode(mode)
    if mode == 0 and _has_unsigned_bytes(fields, block, order):
        dtype = np.dtype(np.uint8)
    data_start = len(block) + int(fields["nsymbt"])
    return _Parsed(fields, RawArray(path, data_start, shape, dtype.newbyteorder(order)))


def _trailing_bytes(array: RawArray, has_map_id: bool) -> int:
    """Check the file's length, and count the bytes after its data. Without the MAP id, the length must be exact."""
    if array.compression:
        array.check_length()
        # Measuring a stream takes a pass over it, which only a file without the id has to pay.
        size = array.end if has_map_id else array.decompressed_length()
    else:
        size = array.path.stat().st_size
    if size != array.end and not has_map_id:
        raise UnreadableError(
            "it is cut short or not an MRC file: there is no MAP id, and the header describes "
            f"{array.end:,} bytes where the file holds {size:,}"
        )
    if not array.compression:
        array.check_length()
    return size - array.end


def _has_unsigned_bytes(fields: Any, block: bytes, order: _ByteOrder) -> bool:
    """Mode 0 is signed by the standard, but IMOD and older programs write unsigned bytes."""
    stamp, flags = np.frombuffer(block, f"{order}i4", count=2, offset=_IMOD_STAMP_OFFSET)
    if stamp == _IMOD_STAMP:
        return not flags & _IMOD_SIGNED_BYTES_FLAG
    return bool(fields["dmax"] > 127 and fields["dmin"] >= 0)


def _axes(fields: Any) -> str:
    """Name the cell axes that sections, rows and columns run along."""
    order = [int(fields[name]) for name in ("maps", "mapr", "mapc")]
    if sorted(order) == [1, 2, 3]:
        return "".join(_CELL_AXES[number] for number in order)
    # Detector software leaves these unset, and SerialEM marks flipped rows with MAPR = -2.
    if order in ([0, 0, 0], [3, -2, 1]):
        return "zyx"
    raise UnreadableError(f"MAPC, MAPR and MAPS are {order[::-1]}, which is no order of the three axes")


def _step(fields: Any, axis: str) -> float | None:
    intervals = int(fields[f"m{axis}"])
    if intervals < 1:
        return None
    # The header holds float32, so further digits would be noise.
    return float(str(np.float32(float(fields["cella"][axis]) / intervals)))


def _terms(fields: Any) -> MrcTerms | None:
    """Return where the header puts the first voxel, or None if that is nowhere in particular."""
    origin = tuple(float(str(fields["origin"][axis])) for axis in "zyx")
    if not np.isfinite(origin).all():
        origin = (0.0, 0.0, 0.0)
    # The starts go by section, row and column, whichever axes those run along.
    starts = dict(zip(_axes(fields), (fields["nzstart"], fields["nystart"], fields["nxstart"]), strict=True))
    start = tuple(int(starts[axis]) for axis in "zyx")
    if not any(origin + start):
        return None
    stamp, flags = np.frombuffer(fields.tobytes(), fields.dtype["nx"], count=2, offset=_IMOD_STAMP_OFFSET)
    is_standard = flags & _IMOD_STANDARD_ORIGIN_FLAG or fields["nversion"] >= _FIRST_STANDARD_VERSION
    return MrcTerms(origin, start, is_negated=bool(any(origin) and stamp == _IMOD_STAMP and not is_standard))


def _begin_file(path: Path, header: ExportHeader) -> int:
    geometry = header.geometry
    spacing = geometry.spacing
    if geometry.channels > 1:
        cure = f"choose with {as_typed('channel')} or {as_typed('argmax')}"
        raise OptionError(f"MRC holds one channel, not {geometry.channels}; {cure}")
    with mrcfile.new_mmap(path, geometry.shape, mode_from_dtype(header.dtype)) as mrc:
        if spacing and spacing.unit:
            sizes = [convert(size, spacing.unit, "angstrom") for size in reversed(spacing.sizes)]
            if len(sizes) == 2:
                # An image has no size along z, and takes that along x.
                sizes.append(sizes[0])
            mrc.voxel_size = tuple(sizes)
        elif spacing:
            warn("the voxel size has no unit, while MRC's is in ångströms, so it was left out")
        _write_origin(mrc.header, header)
        return int(mrc.header.nbytes)


def _write_origin(fields: Any, header: ExportHeader) -> None:
    """Repeat the source's origin and starts on its own grid. On any other, give the first voxel's place."""
    header.warn_if_turned("MRC")
    placement = header.placement
    spacing = header.geometry.spacing
    terms = placement.terms if isinstance(placement.terms, MrcTerms) else None
    if terms and placement.to_source == Transform.identity():
        fields["origin"] = terms.origin[::-1]
        fields["nzstart"], fields["nystart"], fields["nxstart"] = terms.start
    elif spacing and spacing.unit:
        origin = placement.origin(spacing) * convert(1.0, spacing.unit, "angstrom")
        fields["origin"] = tuple(-origin[::-1] if terms and terms.is_negated else origin[::-1])
    if terms and terms.is_negated:
        # IMOD takes the origin of a file that names a version to have the standard's sign.
        fields["nversion"] = 0


def _write_statistics(path: Path, summary: ValueSummary) -> None:
    """Put the values' statistics in the header, since IMOD scales its display by them."""
    fields = np.fromfile(path, HEADER_DTYPE, 1)
    fields["dmin"] = summary.min
    fields["dmax"] = summary.max
    fields["dmean"] = summary.mean
    fields["rms"] = summary.std
    with path.open("r+b") as file:
        file.write(fields.tobytes())


WRITERS = (
    Writer(
        name="MRC",
        suffixes=(".mrc", ".rec", ".map"),
        integer_types=("int16", "uint16"),
        begin=_begin_file,
        finish=_write_statistics,
    ),
)
