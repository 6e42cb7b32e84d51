"""Reading boxes of stored items through memory-mapped shards."""

import resource
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import DatasetError
from patchwell.geometry import Box, Triple, triple
from patchwell.pictures import decode_picture
from patchwell.store.gather import gather
from patchwell.store.packs import Pack
from patchwell.store.parts import Part
from patchwell.store.shards import Entries, MappedShard
from patchwell.store.storage import Storage

Terms = NDArray[np.floating[Any]]

_MOST_MAPPINGS = 1024
_AS_STORED = np.array([[0, 1, 0]], np.float32)


class VoxelReader:
    """Safe to share between threads and to carry through a fork: it holds no lock and no thread."""

    def __init__(self) -> None:
        # The caches don't refer to self, so dropping the reader unmaps at once, with no garbage collection.
        self._shard = lru_cache(_mappings_allowed())(_map_shard)
        # The tiles of one picture are often read in a row.
        self._picture = lru_cache(1)(partial(_decoded, self._shard))

    def unmap(self) -> None:
        self._shard.cache_clear()

    def __reduce__(self) -> tuple[type["VoxelReader"], tuple[()]]:
        return VoxelReader, ()

    def values(self, part: Part, row: int, box: Box) -> NDArray[np.float32]:
        """(c, z, y, x), in the source's units."""
        out = np.empty((part.storage.channels, *box.shape), np.float32)
        self.read(part, row, box.start, part.to_values[row], out)
        return out

    def class_ids(self, mask: Part, row: int, box: Box) -> NDArray[np.int32]:
        """(z, y, x)."""
        out = np.empty((1, *box.shape), np.int32)
        self.read(mask, row, box.start, _AS_STORED, out)
        return out.reshape(box.shape)

    def read(self, part: Part, row: int, origin: Triple, terms: Terms, out: NDArray[Any]) -> None:
        """Fill `out`, contiguous (c, z, y, x), as `gather` does. What lies outside the item becomes 0."""
        storage, size, extent = part.storage, triple(out.shape), part.extent(row)
        if storage.is_mask or any(at < 0 or at + n > end for at, n, end in zip(origin, size, extent, strict=True)):
            out.fill(0)
        for number, box in part.shards_touching(row, origin, size):
            shard = self._shard(part, number)
            shard.check_length()
            within = (origin[0] - box.start[0], origin[1] - box.start[1], origin[2] - box.start[2])
            if storage.compression == "none":
                _gather(shard, shard.values, part.entries(shard, row), storage, box.shape, within, terms, out)
            elif overlap := _overlap(box.shape, within, size):
                if isinstance(part, Pack) and storage.compression == "source":
                    _from_picture(self._picture(part, row), overlap, within, terms, out)
                else:
                    _from_zstd(shard, part.entries(shard, row), storage, overlap, within, terms, out)


def _map_shard(part: Part, number: int) -> MappedShard:
    return part.map_shard(number)


def _gather(
    shard: MappedShard,
    values: NDArray[Any],
    entries: Entries,
    storage: Storage,
    extent: Triple,
    origin: Triple,
    terms: Terms,
    out: NDArray[Any],
) -> None:
    halves = _halves() if storage.dtype == np.float16 else None
    if not gather(values, entries, storage.is_mask, storage.chunk, extent, origin, halves, terms, out):
        raise DatasetError(f"{shard.path}: it is damaged (its index doesn't lead to a whole chunk)")


def _overlap(extent: Triple, origin: Triple, size: Triple) -> Box | None:
    start = triple(max(at, 0) for at in origin)
    shape = triple(min(at + n, end) - first for at, n, end, first in zip(origin, size, extent, start, strict=True))
    return Box(start, shape) if min(shape) > 0 else None


def _from_zstd(
    shard: MappedShard, entries: Entries, storage: Storage, box: Box, origin: Triple, terms: Terms, out: NDArray[Any]
) -> None:
    """Decompress the chunks that the box touches, and gather from those as from a small shard."""
    cells = storage.cells(box.slices())
    touched = entries[:, *cells]
    chunks = shard.chunks(touched).reshape(-1)
    index = np.full(touched.shape, storage.chunk_bytes, np.uint64)
    index[..., 0] = np.arange(0, chunks.nbytes, storage.chunk_bytes).reshape(touched.shape[:-1])
    # As a mapping is, so that `gather` is compiled once for both.
    chunks.flags.writeable = index.flags.writeable = False
    corner = [cell.start * side for cell, side in zip(cells, storage.chunk, strict=True)]
    extent = triple(run.stop - zero for run, zero in zip(box.slices(), corner, strict=True))
    _gather(shard, chunks, index, storage, extent, triple(np.subtract(origin, corner)), terms, out)


def _decoded(mapped: Callable[[Part, int], MappedShard], pack: Pack, row: int) -> NDArray[Any]:
    shard, channels = mapped(pack, 0), pack.storage.channels
    try:
        picture = decode_picture(shard.bytes_at(*pack.span(row)), channels)
        return picture.transpose(2, 0, 1).reshape(channels, *pack.extent(row))
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise nearly every type on damaged data.
        raise DatasetError(f"{shard.path}: it is damaged (picture {row} can't be decoded: {error})") from error


def _from_picture(whole: NDArray[Any], box: Box, origin: Triple, terms: Terms, out: NDArray[Any]) -> None:
    target = out[:, *box.slices(within=Box(origin, triple(out.shape)))]
    for values, plane, (centre, gain, bias) in zip(whole[:, *box.slices()], target, terms, strict=True):
        plane[...] = (values - centre) * gain + bias


def _mappings_allowed() -> int:
    """Each mapping holds a file descriptor, and the trainer needs some too."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_MAPPINGS if limit == resource.RLIM_INFINITY else min(limit // 4, _MOST_MAPPINGS)


@cache
def _halves() -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):  # Some processors flag the signalling NaNs.
        return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
