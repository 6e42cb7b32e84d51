"""Reading NumPy's .npy and .npz files. Nothing is ever unpickled."""

import struct
import zipfile
from dataclasses import replace
from functools import lru_cache
from io import BufferedIOBase, BytesIO
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from patchwell.formats.arrays import compressed
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.arrays.views import Reoriented
from patchwell.formats.header import BlockArray, Header, UnreadableError, choose_array, shared
from patchwell.fs.paths import Location

SUFFIXES = (*compressed.with_endings(".npy"), ".npz")

# NumPy refuses far shorter ones.
_MOST_HEADER_BYTES = 2**16
# The header in front of a zip member. It ends with the lengths of the name and the extra field, which follow it.
_ZIP_MEMBER_HEADER = struct.Struct("<26xHH")


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe the array of a .npy file, or the one that `key` chooses in a .npz file."""
    is_archive = path.suffix.lower() == ".npz"
    if is_archive:
        stored, is_fortran = _archive_member(path, key)
    else:
        stored, is_fortran = _lone_array(path)
    if stored.dtype.hasobject:
        raise UnreadableError("it holds pickled Python objects, which are never loaded; save a plain array")
    stored.check_length()

    array: BlockArray = stored
    if is_fortran:
        array = Reoriented(stored, order=shared(tuple(reversed(range(len(stored.shape))))))
    if not is_archive and not stored.compression and path.stat().st_size > stored.end:
        return [Header(array, warnings=("bytes after its first array were left unread",))]
    return [Header(array)]


def _lone_array(path: Location) -> tuple[RawArray, bool]:
    """As `_stored_array`, for a file that may be compressed. The usual plain one is opened only once."""
    with compressed.open_stream(path, "") as file:
        if file.read(len(npy_format.MAGIC_PREFIX)) == npy_format.MAGIC_PREFIX:
            file.seek(0)
            return _array_in(file, path, "")
    return _stored_array(path, compressed.compression_of(path))


def _stored_array(path: Location, compression: str) -> tuple[RawArray, bool]:
    """Return the array as it lies in the file, and whether that is in Fortran order, with its axes reversed."""
    with compressed.open_stream(path, compression) as file:
        return _array_in(file, path, compression)


def _array_in(file: BufferedIOBase, path: Location, compression: str) -> tuple[RawArray, bool]:
    length_bytes = 2 if npy_format.read_magic(file) == (1, 0) else 4
    header = file.read(length_bytes)
    length = int.from_bytes(header, "little")
    if length > _MOST_HEADER_BYTES:
        raise ValueError(f"its header claims {length:,} bytes")
    shape, is_fortran, dtype = _parsed(header + file.read(length), length_bytes)
    if is_fortran:
        shape = shape[::-1]
    return RawArray(path, file.tell(), shared(shape), dtype, compression), is_fortran


# The files of a folder mostly have one header, and parsing it takes longer than all else that opening them does.
@lru_cache(maxsize=256)
def _parsed(header: bytes, length_bytes: int) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, whether the order is Fortran's, and the type."""
    parse = npy_format.read_array_header_1_0 if length_bytes == 2 else npy_format.read_array_header_2_0
    return parse(BytesIO(header))


def _archive_member(path: Location, key: str | None) -> tuple[RawArray, bool]:
    """As `_stored_array`, for the chosen member of an archive."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        members = {
            member.filename.removesuffix(".npy"): member
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }
    candidates = [key] if key in members else members
    arrays = {name: _stored_array(path, compressed.ZIP + members[name].filename) for name in candidates}
    name = choose_array({name: array.shape for name, (array, _) in arrays.items()}, key)
    array, is_fortran = arrays[name]
    member = members[name]
    if array.end > member.file_size and not array.dtype.hasobject:
        raise UnreadableError(f"it is cut short: {name} describes {array.end:,} bytes and holds {member.file_size:,}")
    if member.compress_type == zipfile.ZIP_STORED:
        # It lies in the archive as it is, so any region can be read directly.
        array = replace(array, offset=_content_start(path, member) + array.offset, compression="")
    return array, is_fortran


def _content_start(path: Location, member: zipfile.ZipInfo) -> int:
    with path.open("rb") as file:
        file.seek(member.header_offset)
        name_length, extra_length = _ZIP_MEMBER_HEADER.unpack(file.read(_ZIP_MEMBER_HEADER.size))
    return int(member.header_offset + _ZIP_MEMBER_HEADER.size + name_length + extra_length)
