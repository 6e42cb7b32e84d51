"""One shard file: uncompressed chunks, then zarr's index of them and its CRC-32C."""

import math
import mmap
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import xxhash
from numpy.typing import NDArray

from patchwell.errors import DatasetError
from patchwell.geometry import Box, ceil_div, round_up
from patchwell.store.arrays import BYTES_CODEC
from patchwell.store.files import reading, writing
from patchwell.store.layout import Layout

_ABSENT = 2**64 - 1
_CRC_BYTES = 4


@dataclass(frozen=True)
class ShardRecord:
    length: int
    xxh3: str


def sharding_codec(chunk: list[int]) -> dict[str, Any]:
    configuration = {
        "chunk_shape": chunk,
        "codecs": [BYTES_CODEC],
        "index_codecs": [BYTES_CODEC, {"name": "crc32c"}],
        "index_location": "end",
    }
    return {"name": "sharding_indexed", "configuration": configuration}


def write_shard(path: Path, layout: Layout, box: Box, tiles: Iterable[tuple[Box, NDArray[Any]]]) -> ShardRecord:
    """Write the shard for `box` from (c, z, y, x) tiles that start on chunk borders, as they come."""
    index = np.full(layout.index_shape, _ABSENT, "<u8")
    digest = xxhash.xxh3_64()
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for tile, values in tiles:
                chunks = _chunked(values, layout)
                cells = [
                    slice(run.start // side, ceil_div(run.stop, side))
                    for run, side in zip(tile.slices(within=box), layout.chunk, strict=True)
                ]
                entries = index[(slice(None), *cells)]
                chunk_bytes = math.prod(layout.chunk) * chunks.itemsize
                offsets = np.arange(file.tell(), file.tell() + chunks.nbytes, chunk_bytes)
                entries[..., 0], entries[..., 1] = offsets.reshape(entries.shape[:-1]), chunk_bytes
                digest.update(chunks.data)
                file.write(chunks.data)
            ending = index.tobytes() + _crc(index.tobytes())
            digest.update(ending)
            file.write(ending)
            file.flush()
            os.fsync(file.fileno())
            return ShardRecord(file.tell(), digest.hexdigest())


def _chunked(values: NDArray[Any], layout: Layout) -> NDArray[Any]:
    """Reorder a tile so that each chunk is contiguous."""
    sides = list(zip(values.shape[1:], layout.chunk, strict=True))
    if any(length % side for length, side in sides):
        padded = np.zeros((len(values), *(round_up(length, side) for length, side in sides)), values.dtype)
        padded[tuple(map(slice, values.shape))] = values
        values = padded
    split = values.reshape(len(values), *(n for length, side in sides for n in (ceil_div(length, side), side)))
    return np.ascontiguousarray(split.transpose(0, 1, 3, 5, 2, 4, 6), values.dtype.newbyteorder("<"))


def _crc(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(_CRC_BYTES, "little")


class MappedShard:
    """A shard in memory through a read-only mapping, which ends with the last reference to it."""

    def __init__(self, path: Path, length: int, layout: Layout, dtype: np.dtype[Any]) -> None:
        self.path, self._length = path, length
        with reading(path), path.open("rb") as file:
            self._expect_length(os.fstat(file.fileno()).st_size)
            self._mapping = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ)
            index_at = length - _CRC_BYTES - 8 * math.prod(layout.index_shape)
            index = self._mapping[index_at:-_CRC_BYTES]
            if _crc(index) != self._mapping[-_CRC_BYTES:]:
                raise ValueError("the checksum of its index doesn't match")
            self.index = np.frombuffer(index, "<u8").reshape(layout.index_shape)
            bits = np.uint16 if dtype == np.float16 else dtype  # As `gather` takes them.
            self.values = np.frombuffer(self._mapping, bits, index_at // dtype.itemsize)

    def check_length(self) -> None:
        """Touching a page of a file that has since shrunk would kill the process."""
        self._expect_length(self._mapping.size())

    def _expect_length(self, length: int) -> None:
        if length != self._length:
            raise DatasetError(
                f"{self.path}: it has {length:,} bytes, not the {self._length:,} that were written; "
                "copy the dataset again, or run `patchwell prepare` to rebuild the item"
            )
