"""Reading boxes of whole chunks just as they are stored, with NumPy alone.

A pass over a part needs none of what the reading kernel does, and so needn't wait for it to be compiled.
"""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.space.geometry import Box, ceil_div
from patchwell.errors import DatasetError
from patchwell.fs.paths import is_local
from patchwell.store.parts.part import Part
from patchwell.store.parts.shards import ABSENT, Entries


def has_plain_codes(part: Part) -> bool:
    """Say whether a part holds 8- or 16-bit integers in uncompressed local shards."""
    storage = part.storage
    is_plain = storage.compression == "none" and not part.links and is_local(part.folder)
    return is_plain and storage.dtype.kind != "f" and storage.dtype.itemsize <= 2


class StoredBoxes:
    """Reads one shard of a part that `has_plain_codes`. Raises `DatasetError` if that is damaged."""

    def __init__(self, part: Part, number: int) -> None:
        self._part = part
        self._shard = part.open_shard(number)

    def chunks(self, rows: range, box: Box) -> NDArray[Any]:
        """Read a box that starts on a chunk's corner, in each of these items of one shape.

        Returns:
            For each item and channel, the values of the box's chunks in turn. `Storage.arranged` arranges them.
        """
        storage = self._part.storage
        (region,) = self._part.regions(rows.start, np.array([box.start]), box.shape)
        cells = (len(rows) * storage.channels, *map(ceil_div, region.span, storage.chunk))
        entries = self._shard.index[region.first_entry :][: math.prod(cells)].reshape(*cells, 2)
        entries = entries[:, *storage.cells(box.slices(within=Box(region.start, region.shape)))].reshape(-1, 2)
        if storage.is_mask:
            is_stored = entries[:, 0] != ABSENT
            chunks = np.zeros((len(entries), math.prod(storage.chunk)), storage.dtype)
            chunks[is_stored] = self._read(entries[is_stored])
        else:
            chunks = self._read(entries)
        return chunks.reshape(len(rows), storage.channels, -1)

    def _read(self, entries: Entries) -> NDArray[Any]:
        storage = self._part.storage
        offsets, lengths = entries.T
        if (lengths != storage.chunk_bytes).any() or (offsets > self._shard.length).any():
            raise DatasetError(f"{self._shard.path}: it is damaged (its index doesn't lead to a whole chunk)")
        # Chunks that follow each other in the file are read together.
        breaks = np.flatnonzero(offsets[1:] != offsets[:-1] + lengths[:-1]) + 1
        pieces = [
            self._shard.bytes_at(int(offsets[first]), int(offsets[stop - 1]) + storage.chunk_bytes)
            for first, stop in pairwise([0, *breaks.tolist(), len(offsets)])
            if first < stop
        ]
        return np.frombuffer(b"".join(pieces), storage.dtype.newbyteorder("<")).reshape(-1, math.prod(storage.chunk))
