"""How a part's chunks are kept."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core import limits
from patchwell.core.space.geometry import Triple, ceil_div, round_up, triple
from patchwell.store.arrays import BYTES_CODEC
from patchwell.store.forms import number_type, sides, typed, whole

ZSTD_LEVEL = 3
_COMPRESSIONS = ("none", "zstd", "source")
_MOST_CHUNK_VALUES = 2**24


@dataclass(frozen=True)
class Storage:
    """The type, shape and compression that all the chunks of a part share.

    Attributes:
        ndim: 2 for images and 3 for volumes.
        channels: How many channels each item has. A chunk holds one.
        dtype: The stored type.
        chunk: A chunk's (z, y, x) shape.
        compression: "none", "zstd", or "source" for a picture file's own bytes in place of chunks.
        is_mask: Whether the values are class ids. A mask leaves out the chunks that are all background.
    """

    ndim: int
    channels: int
    dtype: np.dtype[Any]
    chunk: Triple
    compression: str
    is_mask: bool = False

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Storage":
        """Read it from a part's record. Raises `ValueError` if the record makes no sense."""
        chunk = sides(record["chunk"])
        if math.prod(chunk) > _MOST_CHUNK_VALUES or record["compression"] not in _COMPRESSIONS:
            raise ValueError("its chunks are of no known kind")
        return cls(
            ndim=len(chunk),
            channels=whole(record["channels"], 1, limits.CHANNELS),
            dtype=number_type(record["dtype"]),
            chunk=triple(chunk),
            compression=record["compression"],
            is_mask=typed(record["is_mask"], bool),
        )

    def as_record(self) -> dict[str, Any]:
        """Return the attributes that `from_record` reads."""
        return {
            "channels": self.channels,
            "dtype": self.dtype.name,
            "chunk": self.chunk[-self.ndim :],
            "compression": self.compression,
            "is_mask": self.is_mask,
        }

    @property
    def holds_files(self) -> bool:
        """Whether the part holds picture files as they came, in place of chunks."""
        return self.compression == "source"

    @property
    def chunk_bytes(self) -> int:
        """The size of a chunk before any compression."""
        return math.prod(self.chunk) * self.dtype.itemsize

    def cells(self, runs: Iterable[slice]) -> tuple[slice, ...]:
        """Turn slices of voxels along z, y and x into slices of the chunks that they touch."""
        pairs = zip(runs, self.chunk, strict=True)
        return tuple(slice(run.start // side, ceil_div(run.stop, side)) for run, side in pairs)

    def codec(self, chunk_shape: list[int]) -> dict[str, Any]:
        """Return zarr's description of a shard of such chunks."""
        codecs: list[dict[str, Any]] = [BYTES_CODEC]
        if self.compression == "zstd":
            codecs.append({"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": True}})
        configuration = {
            "chunk_shape": chunk_shape,
            "codecs": codecs,
            "index_codecs": [BYTES_CODEC, {"name": "crc32c"}],
            "index_location": "end",
        }
        return {"name": "sharding_indexed", "configuration": configuration}

    def chunked(self, values: NDArray[Any]) -> NDArray[Any]:
        """Rearrange (c, z, y, x) values into one row for each chunk, in C order and padded with zeros."""
        channels = len(values)
        padded_shape = (channels, *map(round_up, values.shape[1:], self.chunk))
        if padded_shape != values.shape:
            padded = np.zeros(padded_shape, values.dtype)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        values = np.ascontiguousarray(values, self.dtype.newbyteorder("<"))
        chunk_depth, chunk_height, chunk_width = self.chunk
        _, depth, height, _ = values.shape
        # Along z and y, each axis is split in two: which chunk, and where in that chunk.
        split_shape = (channels, depth // chunk_depth, chunk_depth, height // chunk_height, chunk_height, -1)
        by_chunk = _as_lines(values, chunk_width).reshape(split_shape).transpose(0, 1, 3, 5, 2, 4)
        return np.ascontiguousarray(by_chunk).reshape(-1).view(values.dtype).reshape(-1, math.prod(self.chunk))

    def unchunked(self, chunks: NDArray[Any], extent: Triple) -> NDArray[Any]:
        """Undo `chunked` for an item of this extent."""
        return self.arranged(chunks.view(self.dtype), extent)

    def arranged(self, chunks: NDArray[Any], extent: Triple) -> NDArray[Any]:
        """Rearrange values of any type from the order of chunks to (n, z, y, x), for all n boxes that they fill."""
        chunk_depth, chunk_height, chunk_width = self.chunk
        split_shape = (-1, *map(ceil_div, extent, self.chunk), chunk_depth, chunk_height)
        by_line = _as_lines(chunks, chunk_width).reshape(split_shape).transpose(0, 1, 4, 2, 5, 3)
        padded = np.ascontiguousarray(by_line).reshape(-1).view(chunks.dtype)
        return padded.reshape(-1, *map(round_up, extent, self.chunk))[:, *map(slice, extent)]


def _as_lines(values: NDArray[Any], width: int) -> NDArray[np.void]:
    """View each line of a chunk as one element, which NumPy moves much faster than a short row."""
    return values.reshape(-1).view(f"V{width * values.itemsize}")
