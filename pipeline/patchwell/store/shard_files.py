"""Reading one shard file."""

import os
import weakref
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchwell.errors import DatasetError
from patchwell.store.files import reading
from patchwell.store.mapping import map_file
from patchwell.store.shards import ABSENT, CRC_BYTES, Entries, index_crc
from patchwell.store.storage import Storage

# Uncompressed shards of one shape have the same index, which for a pack takes up to a few megabytes.
_indexes = weakref.WeakValueDictionary[int, Entries]()
_descriptors: set[int] = set()


def open_files() -> int:
    """The shards that the process has open."""
    return len(_descriptors)


class Shard:
    """It holds its file open, and mapped if there is room, until the last reference to it goes."""

    def __init__(self, path: Path, length: int, storage: Storage, chunks: int, max_mapped: int) -> None:
        """Picture files have no `chunks`, and so no index."""
        self.path, self._length, self.storage = path, length, storage
        with reading(path):
            self._descriptor = os.open(path, os.O_RDONLY)
        _descriptors.add(self._descriptor)
        weakref.finalize(self, _close, self._descriptor).atexit = False
        self.check_length()
        self._data_bytes = length - CRC_BYTES - 16 * chunks if chunks else length
        self.index = self._read_index() if chunks else np.empty((0, 2), np.uint64)
        is_plain = storage.compression == "none"
        address = map_file(self, self._descriptor, length, max_mapped) if is_plain and max_mapped else 0
        # The first fields of a `gather.PIECE`.
        self.fields = (address, self._descriptor, length, self._data_bytes, self.index.ctypes.data, chunks)

    def _read_index(self) -> Entries:
        with reading(self.path):
            if self._data_bytes < 0:
                raise ValueError("it is shorter than its index")
            data = self.bytes_at(self._data_bytes, self._length)
            index = data[:-CRC_BYTES]
            if index_crc(index) != data[-CRC_BYTES:]:
                raise ValueError("the checksum of its index doesn't match")
        return _indexes.setdefault(xxhash.xxh3_128_intdigest(index), np.frombuffer(index, "<u8").reshape(-1, 2))

    def check_length(self) -> None:
        with reading(self.path):
            length = os.fstat(self._descriptor).st_size
        if length != self._length:
            raise DatasetError(
                f"{self.path}: it has {length:,} bytes, not the {self._length:,} that were written; "
                "copy the dataset again, or run `patchwell prepare` to rebuild the item"
            )

    def bytes_at(self, start: int, stop: int) -> bytes:
        data = b""
        with reading(self.path):
            while len(data) < stop - start:
                if not (piece := os.pread(self._descriptor, stop - start - len(data), start + len(data))):
                    self.check_length()
                    raise ValueError("it ends before the data does")
                data += piece
        return data

    def chunks(self, entries: Entries) -> NDArray[Any]:
        """A copy of these chunks, decompressed, one in each row. Neighbours are read together."""
        storage, entries = self.storage, entries.reshape(-1, 2)
        chunks = np.zeros((len(entries), storage.chunk_bytes), np.uint8)
        present = np.flatnonzero((entries != ABSENT).any(axis=1) | (not storage.is_mask))
        offsets, lengths = entries[present].T
        with reading(self.path):
            if (offsets > self._data_bytes).any() or (lengths > self._data_bytes - offsets).any():
                raise ValueError("its index doesn't lead to a whole chunk")
            ends = offsets + lengths
            firsts = [0, *(np.flatnonzero(offsets[1:] != ends[:-1]) + 1).tolist(), len(present)] if len(present) else []
            for first, stop in pairwise(firsts):
                data, at = memoryview(self.bytes_at(int(offsets[first]), int(ends[stop - 1]))), 0
                for row, length in zip(present[first:stop].tolist(), lengths[first:stop].tolist(), strict=True):
                    _decode(data[at : at + length], storage.compression, chunks[row])
                    at += length
        return chunks.view(storage.dtype)


def _close(descriptor: int) -> None:
    _descriptors.discard(descriptor)
    os.close(descriptor)


def _decode(data: memoryview, compression: str, chunk: NDArray[np.uint8]) -> None:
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
