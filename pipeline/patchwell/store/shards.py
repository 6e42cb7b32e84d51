"""One shard file: chunks, then zarr's index of them and its CRC-32C."""

import mmap
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import xxhash
from numpy.typing import NDArray

from patchwell.errors import DatasetError
from patchwell.store.files import reading, writing
from patchwell.store.storage import ZSTD_LEVEL, Storage

ABSENT = 2**64 - 1
_CRC_BYTES = 4

# An offset and a length for each chunk, along the last axis.
Entries = NDArray[np.uint64]


@dataclass(frozen=True)
class ShardRecord:
    length: int
    xxh3: str


class ShardWriter:
    """Writes chunks as they come. The caller closes it, finished or not."""

    def __init__(self, path: Path, storage: Storage) -> None:
        self._path, self._storage = path, storage
        self._digest, self.length = xxhash.xxh3_64(), 0
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=2**20)

    def close(self) -> None:
        with suppress(OSError):  # Only an unfinished shard has anything left to write.
            self._file.close()

    def add_bytes(self, data: bytes | memoryview) -> None:
        self._digest.update(data)
        with writing(self._path):
            self.length += self._file.write(data)

    def add_chunks(self, chunks: NDArray[Any]) -> Entries:
        entries = np.full((len(chunks), 2), ABSENT, "<u8")
        kept = np.flatnonzero(chunks.any(axis=1)) if self._storage.is_mask else slice(None)
        chunks, size = chunks[kept], self._storage.chunk_bytes
        if self._storage.compression == "zstd":
            from imagecodecs import zstd_encode

            encoded = [zstd_encode(chunk, level=ZSTD_LEVEL) for chunk in chunks]
            lengths = np.array(list(map(len, encoded)), np.int64)
            entries[kept, 0], entries[kept, 1] = self.length + lengths.cumsum() - lengths, lengths
            self.add_bytes(b"".join(encoded))
        else:
            entries[kept, 0], entries[kept, 1] = np.arange(self.length, self.length + chunks.nbytes, size), size
            self.add_bytes(chunks.reshape(-1).data)
        return entries

    def finish(self, index: Entries | None) -> ShardRecord:
        if index is not None:
            self.add_bytes(index.tobytes() + _crc(index.tobytes()))
        with writing(self._path):
            self._file.flush()
            os.fsync(self._file.fileno())
        return ShardRecord(self.length, self._digest.hexdigest())


def _crc(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(_CRC_BYTES, "little")


class MappedShard:
    """A shard in memory through a read-only mapping, which ends with the last reference to it."""

    def __init__(self, path: Path, length: int, storage: Storage, chunks: int) -> None:
        """Picture files have no `chunks`, and so no index."""
        self.path, self._length, self._storage = path, length, storage
        with reading(path), path.open("rb") as file:
            self._expect_length(os.fstat(file.fileno()).st_size)
            self._mapping = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ)
            index_at = length - _CRC_BYTES - 16 * chunks if chunks else length
            index = self._mapping[index_at:-_CRC_BYTES]
            if chunks and _crc(index) != self._mapping[-_CRC_BYTES:]:
                raise ValueError("the checksum of its index doesn't match")
            self.index = np.frombuffer(index, "<u8").reshape(chunks, 2)
            bits = np.uint16 if storage.dtype == np.float16 else storage.dtype  # As `gather` takes them.
            self.values = np.frombuffer(self._mapping, bits, index_at // storage.dtype.itemsize)

    def check_length(self) -> None:
        """Touching a page of a file that has since shrunk would kill the process."""
        self._expect_length(self._mapping.size())

    def bytes_at(self, start: int, stop: int) -> bytes:
        return self._mapping[start:stop]

    def chunks(self, entries: Entries) -> NDArray[Any]:
        """A copy of these chunks, decompressed, one in each row."""
        storage = self._storage
        chunks = np.zeros((entries.size // 2, storage.chunk_bytes), np.uint8)
        with reading(self.path):
            for chunk, (offset, length) in zip(chunks, entries.reshape(-1, 2).tolist(), strict=True):
                if offset == length == ABSENT and storage.is_mask:
                    continue
                if offset + length > self._length:
                    raise ValueError("its index doesn't lead to a whole chunk")
                data = self.bytes_at(offset, offset + length)
                if storage.compression == "zstd":
                    _decompress(data, chunk)
                else:
                    chunk[:] = np.frombuffer(data, np.uint8)
        return chunks.view(self.values.dtype)

    def _expect_length(self, length: int) -> None:
        if length != self._length:
            raise DatasetError(
                f"{self.path}: it has {length:,} bytes, not the {self._length:,} that were written; "
                "copy the dataset again, or run `patchwell prepare` to rebuild the item"
            )


def _decompress(data: bytes, chunk: NDArray[np.uint8]) -> None:
    from imagecodecs import ZstdError, zstd_decode

    try:
        length = len(zstd_decode(data, out=chunk.data))
    except ZstdError as error:
        raise ValueError(str(error)) from error
    if length != len(chunk):
        raise ValueError("a chunk is shorter than it should be")
