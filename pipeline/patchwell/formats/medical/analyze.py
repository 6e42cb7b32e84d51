"""Reading a header in .hdr with its voxels in .img: Analyze 7.5 as SPM extends it, or NIfTI."""

import re
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from patchwell.core.lazy import import_extra
from patchwell.formats.arrays import compressed
from patchwell.formats.header import Header, UnreadableError
from patchwell.formats.image_format import ImageFormat
from patchwell.formats.medical import nifti
from patchwell.formats.signatures import Signature
from patchwell.fs.paths import Location

SIDES_ASSUMED = "Analyze doesn't say which side is left; x was taken to run from right to left, as in SPM"

_DATA_NAME = re.compile(r"(?i)(?P<stem>.*)\.(?P<suffix>img)(\.gz)?")
# A header starts with its own size.
_SIZES = Signature(
    tuple(struct.pack(f"{order}i", size) for size in nifti.HEADER_CLASSES for order in "<>"), may_be_compressed=True
)


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe the one array of a pair of files, given the header."""
    block = nifti.header_block(path, compressed.compression_of(path))
    fields = nifti.parse_fields(block)
    (name,) = _data_file_names(path)
    data = path.parent / name
    if not data.is_file():
        raise UnreadableError(f"its voxels are in {name}, which is missing")
    # Plain voxels may begin as gzip does, by chance.
    compression = compressed.compression_of(data) if name.lower().endswith(".gz") else ""
    start = int(fields["vox_offset"])
    if start < 0:
        raise UnreadableError(f"its `vox_offset` is {start}; save it as NIfTI")
    if bytes(fields["magic"]).startswith((b"ni1", b"ni2", b"n+1", b"n+2")):
        return [nifti.with_nifti_fields(nifti.stored_header(fields, data, start, compression), fields)]

    fields = import_extra("nibabel.spm2analyze", "medical").Spm2AnalyzeHeader(block, check=False)
    header = nifti.stored_header(fields, data, start, compression)
    with np.errstate(all="ignore"):
        slope, intercept = fields.get_slope_inter()
    if slope is not None and not header.traits.channel_names:
        header = replace(header, array=nifti.scaled(header.array, float(slope), float(intercept or 0)))
    return [_with_place(replace(header, unit="mm"), fields, path)]


def _with_place(header: Header, fields: Any, path: Location) -> Header:
    """Add the affine that SPM and nibabel give a plain transverse volume. Programs disagree on all others."""
    matrix_file = f"{_stem(path)}.mat"
    if (path.parent / matrix_file).is_file():
        return replace(header, warnings=("SPM's .mat beside it was not read, so it has no affine; save it as NIfTI",))
    if fields["orient"].item() not in (b"", b"0"):
        return replace(header, warnings=("its `orient` code was not followed, so it has no affine; save it as NIfTI",))
    with np.errstate(all="ignore"):
        affine = fields.get_best_affine()
    return replace(header, warnings=(SIDES_ASSUMED,)).with_affine(affine)


def _stem(path: Location) -> str:
    return re.sub(r"(?i)\.hdr(\.gz)?$", "", path.name)


def _data_file_names(path: Location) -> tuple[str]:
    """Name the .img of a header. Either of the two may be compressed without the other."""
    plain = _stem(path) + (".IMG" if ".HDR" in path.name else ".img")
    is_compressed = not (path.parent / plain).is_file() and (path.parent / f"{plain}.gz").is_file()
    return (f"{plain}.gz" if is_compressed else plain,)


def header_names(name: str) -> list[str]:
    """List the names that the header of an .img may have. There are none for any other file."""
    match = _DATA_NAME.fullmatch(name)
    if not match:
        return []
    plain = match["stem"] + (".HDR" if match["suffix"].isupper() else ".hdr")
    return [plain, f"{plain}.gz"]


def _recognises(path: Location) -> bool:
    return _stem(path) != path.name and _SIZES(path)


# ENVI, Interfile and Radiance use .hdr too.
FORMAT = ImageFormat(
    "Analyze",
    (),
    read_headers,
    recognises=_recognises,
    shared_suffixes=(".hdr", ".hdr.gz"),
    data_files=_data_file_names,
)
