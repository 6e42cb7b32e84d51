"""Files that can only be read from their start: gzip, bzip2, zlib, and the compressed members of a zip.

A file's `compression` is empty for a plain file, `GZIP`, `BZIP2`, `ZLIB`, or `ZIP` followed by a member's name.
A stream that follows a plain header has `starting_at` put its offset in front.
"""

import bz2
import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader, RawIOBase
from typing import IO, Any, cast

from patchwell.fs.paths import Location

GZIP = "gzip"
BZIP2 = "bzip2"
ZLIB = "zlib"
ZIP = "zip:"

_ENDINGS = ("", ".gz", ".bz2")
_SKIP_BYTES = 2**17
# A bzip2 stream ends with this 48-bit mark, a 32-bit checksum and up to seven bits of padding.
_BZIP2_END_MARK = 0x177245385090
_BZIP2_END_BYTES = 11


def with_endings(*suffixes: str) -> tuple[str, ...]:
    """List these suffixes, and each of them with .gz and .bz2 added."""
    return tuple(suffix + ending for ending in _ENDINGS for suffix in suffixes)


def compression_of(path: Location) -> str:
    """Tell a file's compression by its content, since browsers decompress downloads without renaming them."""
    with path.open("rb") as file:
        start = file.read(10)
    if start.startswith(b"\x1f\x8b\x08"):
        return GZIP
    if start.startswith(b"BZh") and start.endswith(b"1AY&SY"):
        return BZIP2
    return ""


def starting_at(offset: int, compression: str) -> str:
    """Return the `compression` of a gzip, bzip2 or zlib stream that starts some way into its file."""
    return f"{offset}+{compression}" if offset else compression


def method_of(compression: str) -> str:
    """Return a `compression` without the offset that `starting_at` gave it."""
    return compression.lstrip("0123456789+")


@contextmanager
def open_stream(path: Location, compression: str) -> Iterator[BufferedIOBase]:
    """Open a file for reading its decompressed bytes."""
    with path.open("rb") as file:
        if compression != method_of(compression):
            offset, _, compression = compression.partition("+")
            file.seek(int(offset))
        if not compression:
            yield cast(BufferedIOBase, file)
        elif compression == GZIP:
            with gzip.GzipFile(fileobj=file) as gzip_stream:
                yield gzip_stream
        elif compression == BZIP2:
            with bz2.BZ2File(file) as bzip2_stream:
                yield bzip2_stream
        elif compression == ZLIB:
            with BufferedReader(_ZlibStream(file)) as zlib_stream:
                yield zlib_stream
        else:
            with zipfile.ZipFile(file) as archive, archive.open(compression.removeprefix(ZIP)) as member:
                yield cast(BufferedIOBase, member)


class _ZlibStream(RawIOBase):
    """What a zlib stream unpacks to. The standard library has a file object for gzip only."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        # As in ITK, gzip's wrapper is taken too.
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        unpacked = b""
        while not unpacked and not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self._file.read(_SKIP_BYTES)
            unpacked = self._inflater.decompress(packed, len(buffer))
            if not (packed or unpacked):
                raise EOFError("its compressed data breaks off")
        buffer[: len(unpacked)] = unpacked
        self._position += len(unpacked)
        return len(unpacked)


def looks_whole(path: Location, compression: str, decompressed_length: int, most_extra: int = 0) -> bool:
    """Whether a gzip or bzip2 file ends as a whole stream does that has this length, or up to `most_extra` bytes more.

    If not, only a pass over it can tell.
    """
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _BZIP2_END_BYTES, 0))
        tail = file.read()
    if method_of(compression) == GZIP:
        stated_length = int.from_bytes(tail[-4:], "little")
        return (stated_length - decompressed_length) % 2**32 <= most_extra
    bits = int.from_bytes(tail)
    return any((bits >> (32 + padding)) % 2**48 == _BZIP2_END_MARK for padding in range(8))


def advance(stream: BufferedIOBase, compression: str, offset: int) -> None:
    """Go forward to an offset. A zip member's own `seek` would decompress 16 MB at a time."""
    if compression:
        skip(stream, offset - stream.tell())
    else:
        stream.seek(offset)


def skip(stream: BufferedIOBase, most: int) -> int:
    """Read on without keeping anything, and return how far that went. At its end, a stream checks its checksum."""
    skipped = 0
    while skipped < most:
        piece = stream.read(min(_SKIP_BYTES, most - skipped))
        if not piece:
            break
        skipped += len(piece)
    return skipped
