"""Reading boxes of stored items through memory-mapped shards."""

import resource
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import DatasetError
from patchwell.geometry import Triple, triple
from patchwell.store.gather import gather
from patchwell.store.parts import Part, map_shard, read_part

_MOST_MAPPINGS = 1024


class VoxelReader:
    """Safe to share between threads and to carry through a fork: it holds no lock and no thread."""

    def __init__(self, root: Path) -> None:
        self._root = root
        # The caches don't refer to self, so dropping the reader unmaps at once, with no garbage collection.
        self.part = cache(partial(read_part, root))
        self._shard = lru_cache(_mappings_allowed())(partial(map_shard, root))

    def __reduce__(self) -> tuple[type["VoxelReader"], tuple[Path]]:
        return VoxelReader, (self._root,)

    def read(self, part: Part, origin: Triple, terms: NDArray[np.floating[Any]], out: NDArray[np.float32]) -> None:
        """Fill `out`, contiguous (c, z, y, x), as `gather` does. What lies outside the item becomes 0."""
        layout, size = part.layout, triple(out.shape)
        if any(at < 0 or at + side > end for at, side, end in zip(origin, size, layout.extent, strict=True)):
            out.fill(0)
        halves = _halves() if part.encoding.dtype == np.float16 else None
        for number in layout.shards_touching(origin, size):
            shard, box = self._shard(part, number), layout.shards[number]
            shard.check_length()
            within = (origin[0] - box.start[0], origin[1] - box.start[1], origin[2] - box.start[2])
            if not gather(shard.values, shard.index, layout.chunk, box.shape, within, halves, terms, out):
                raise DatasetError(f"{shard.path}: it is damaged (its index doesn't lead to a whole chunk)")


def _mappings_allowed() -> int:
    """Each mapping holds a file descriptor, and the trainer needs some too."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_MAPPINGS if limit == resource.RLIM_INFINITY else min(limit // 4, _MOST_MAPPINGS)


@cache
def _halves() -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):  # Some processors flag the signalling NaNs.
        return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
