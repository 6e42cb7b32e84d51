"""Reading one shard file: its index, and the chunks or picture files that the index leads to.

This is written by hand, not left to zarr-python, for speed. A batch takes thousands of small chunks. zarr-python
handles each in Python, and copies it more than once. Here a shard is opened and checked once, and the reader's kernel
then takes a whole batch straight from the mapped file. The files are ordinary zarr shards all the same.
"""

import errno
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchwell.core.space.geometry import Triple
from patchwell.errors import DatasetError, is_passing
from patchwell.formats.picture_decoding import decode_picture
from patchwell.fs.failures import UnsupportedError, reading
from patchwell.fs.mapping import map_file
from patchwell.fs.open_files import OpenFile
from patchwell.fs.paths import Location, is_local
from patchwell.fs.ranges import Span
from patchwell.fs.remote import REMOTE
from patchwell.fs.retrying import retried
from patchwell.fs.url import Url
from patchwell.store.parts.shards import ABSENT, CRC_BYTES, Entries, index_crc
from patchwell.store.parts.storage import Storage

# An index has an offset and a length for each chunk.
_ENTRY_BYTES = 16
_CHECKSUM_STEP_BYTES = 2**23

# Uncompressed shards of one shape have the same index, which for a pack takes up to a few megabytes. So they share it.
_indexes = weakref.WeakValueDictionary[int, Entries]()


class ShardAccess(NamedTuple):
    """How compiled code gets at uncompressed chunks and their index. It is valid only while their owner lives."""

    # The address of the first byte, or 0 if the chunks are to be read from the file.
    address: int
    # The file's descriptor and length, or -1 and 0 for chunks that are only in memory.
    file: int
    length: int
    # How many of the bytes are chunks.
    data_bytes: int
    index_address: int
    entries: int


def open_shard(path: Location, length: int, storage: Storage, chunks: int, max_mapped: int) -> "Shard":
    """Open a shard, and check its length and its index.

    Args:
        path: The shard's file.
        length: The size that it was written with.
        storage: How its chunks are stored.
        chunks: The number of entries in its index. A shard of picture files has 0, and no index.
        max_mapped: It is mapped only if the process then maps no more bytes than this.

    Raises:
        DatasetError: It is missing, damaged or out of reach.
    """
    if is_local(path):
        return LocalShard(path, length, storage, chunks, max_mapped)
    return RemoteShard(path, length, storage, chunks)


class Shard(ABC):
    """An open shard. Every method raises `DatasetError` if the file is damaged or out of reach."""

    def __init__(self, path: Location, length: int, storage: Storage, chunks: int) -> None:
        self.path = path
        self.length = length
        self.storage = storage
        self.check_length()
        if chunks:
            self.data_bytes = length - CRC_BYTES - _ENTRY_BYTES * chunks
            self.index = self._read_index()
        else:
            self.data_bytes = length
            self.index = np.empty((0, 2), np.uint64)

    @abstractmethod
    def bytes_at(self, start: int, stop: int) -> bytes:
        """Read exactly this range of the file."""

    @abstractmethod
    def _present_length(self) -> int:
        """Ask for the size that the file has now. Raises `OSError`."""

    def check_length(self) -> None:
        """Make sure that the file still has the size that it was written with."""
        with reading(self.path):
            length = self._present_length()
        if length != self.length:
            raise DatasetError(
                f"{self.path}: it has {length:,} bytes, not the {self.length:,} that were written; "
                "copy the dataset again, or run `patchwell prepare` to rebuild the item"
            )

    def checksum(self, report_progress: Callable[[int], None]) -> str:
        """Read the whole file and return its XXH3 digest. `report_progress` is told the size of each piece."""
        digest = xxhash.xxh3_64()
        for start in range(0, self.length, _CHECKSUM_STEP_BYTES):
            piece = self.bytes_at(start, min(start + _CHECKSUM_STEP_BYTES, self.length))
            digest.update(piece)
            report_progress(len(piece))
        return digest.hexdigest()

    def _ranges(self, entries: Entries) -> list[Span]:
        """Return where some entries' chunks lie in the file, with neighbours joined."""
        ranges: list[Span] = []
        for _, offset, length in self._stored_chunks(entries):
            stop = offset + length
            if stop > self.data_bytes:
                raise DatasetError(f"{self.path}: it is damaged (its index doesn't lead to a whole chunk)")
            if ranges and ranges[-1][1] == offset:
                ranges[-1] = (ranges[-1][0], stop)
            else:
                ranges.append((offset, stop))
        return ranges

    def chunks(self, entries: Entries) -> NDArray[Any]:
        """Return a decompressed copy of some entries' chunks, one in each row."""
        pieces = starmap(self.bytes_at, self._ranges(entries))
        chunks = np.zeros((entries.size // 2, self.storage.chunk_bytes), np.uint8)
        unread = memoryview(b"")
        with reading(self.path):
            for row, _, length in self._stored_chunks(entries):
                if not unread:
                    unread = memoryview(next(pieces, b""))
                _decompress(unread[:length], self.storage.compression, chunks[row])
                unread = unread[length:]
        return chunks.view(self.storage.dtype)

    def picture(self, data: bytes, row: int, extent: Triple) -> NDArray[Any]:
        """Decode the picture file of a pack's row into (y, x, c) pixels."""
        channels = self.storage.channels
        try:
            return decode_picture(data, channels).reshape(*extent[1:], channels)
        except MemoryError:
            raise
        except Exception as error:  # Decoders raise nearly every type on damaged data.
            raise DatasetError(f"{self.path}: it is damaged (picture {row} can't be decoded: {error})") from error

    def _read_index(self) -> Entries:
        with reading(self.path):
            if self.data_bytes < 0:
                raise ValueError("it is shorter than its index")
            tail = self.bytes_at(self.data_bytes, self.length)
            index = tail[:-CRC_BYTES]
            if index_crc(index) != tail[-CRC_BYTES:]:
                raise ValueError("the checksum of its index doesn't match")
        return _indexes.setdefault(xxhash.xxh3_128_intdigest(index), np.frombuffer(index, "<u8").reshape(-1, 2))

    def _stored_chunks(self, entries: Entries) -> Iterator[tuple[int, int, int]]:
        """Yield the row, offset and length of each entry, except for the empty chunks that a mask leaves out."""
        for row, (offset, length) in enumerate(entries.reshape(-1, 2).tolist()):
            if not (self.storage.is_mask and offset == length == ABSENT):
                yield row, offset, length


class FileShard(Shard):
    """A shard whose bytes lie at the start of an open file, which is `file_length` bytes long.

    The file stays open, and mapped if there is room, until the last reference to the shard goes.
    """

    def __init__(
        self,
        path: Location,
        length: int,
        storage: Storage,
        chunks: int,
        file: OpenFile,
        file_length: int,
        max_mapped: int,
    ) -> None:
        self._file = file
        super().__init__(path, length, storage, chunks)
        address = 0
        if max_mapped and storage.compression == "none":
            address = map_file(self, file.descriptor, length, max_mapped)
        self.access = ShardAccess(
            address=address,
            file=file.descriptor,
            length=file_length,
            data_bytes=self.data_bytes,
            index_address=self.index.ctypes.data,
            entries=chunks,
        )

    def bytes_at(self, start: int, stop: int) -> bytes:
        data = b""
        with reading(self.path):
            while len(data) < stop - start:
                piece = self._file.read_at(start + len(data), stop - start - len(data))
                if not piece:
                    self.check_length()
                    raise ValueError("it ends before the data does")
                data += piece
        return data


class LocalShard(FileShard):
    """A shard on a disk."""

    def __init__(self, path: Path, length: int, storage: Storage, chunks: int, max_mapped: int) -> None:
        with reading(path):
            file = OpenFile(path)
        super().__init__(path, length, storage, chunks, file, length, max_mapped)

    def _present_length(self) -> int:
        return self._file.length()


class RemoteShard(Shard):
    """A shard behind a URL."""

    def __init__(self, url: Url, length: int, storage: Storage, chunks: int) -> None:
        self.url = url
        # This names its content in the cache. It is set by the first look at the object.
        self.identity = b""
        super().__init__(url, length, storage, chunks)

    def _present_length(self) -> int:
        status = retried(lambda: REMOTE.status(self.url))
        if not self.identity:
            # The revision tells a damaged shard from the copy that replaces it.
            revision = status.etag or status.st_mtime
            self.identity = f"{self.url} {self.length} {revision}".encode(errors="surrogatepass")
        return status.st_size

    def bytes_at(self, start: int, stop: int) -> bytes:
        (data,) = fetch_ranges([(self, start, stop)])
        return data

    def explain(self, answer: bytes | OSError, length: int) -> NoReturn:
        """Raise the `DatasetError` that says why an answer isn't the `length` bytes that were asked for."""
        if not (isinstance(answer, OSError) and is_passing(answer)):
            # That the object is gone or has shrunk is the more useful thing to say.
            self.check_length()
        with reading(self.url):
            if isinstance(answer, OSError):
                raise answer
            if len(answer) > length:
                raise UnsupportedError("its server doesn't serve ranges; copy the dataset to a disk")
            raise OSError(errno.EIO, "the answer was cut short")


def fetch_ranges(ranges: Sequence[tuple[RemoteShard, int, int]]) -> list[bytes]:
    """Read (shard, start, stop) ranges at the same time. After a passing fault, those that failed are asked again.

    Raises:
        DatasetError: A shard is damaged or stays out of reach.
    """
    fetched: dict[int, bytes] = {}

    def fetch_the_rest() -> None:
        rest = {number: wanted for number, wanted in enumerate(ranges) if number not in fetched}
        with reading(ranges[0][0].url):
            answers = REMOTE.read_ranges([(shard.url, start, stop) for shard, start, stop in rest.values()])
        failures = []
        for (number, (shard, start, stop)), answer in zip(rest.items(), answers, strict=True):
            if isinstance(answer, OSError) or len(answer) != stop - start:
                failures.append((shard, answer, stop - start))
            else:
                fetched[number] = answer
        if failures:
            shard, answer, length = failures[0]
            shard.explain(answer, length)

    if ranges:
        retried(fetch_the_rest)
    return [fetched[number] for number in range(len(ranges))]


def _decompress(data: memoryview, compression: str, chunk: NDArray[np.uint8]) -> None:
    """Fill `chunk` from its stored bytes. Raises `ValueError` unless they fill it exactly."""
    if compression != "zstd":
        chunk.data[:] = data
        return
    from imagecodecs import ZstdError, zstd_decode

    try:
        length = len(zstd_decode(data, out=chunk.data))  # type: ignore[arg-type]
    except ZstdError as error:
        raise ValueError(str(error)) from error
    if length != len(chunk):
        raise ValueError("a chunk is shorter than it should be")
