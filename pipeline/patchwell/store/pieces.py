"""Collecting what a batch takes from shards, for as few compiled calls as can be."""

import math
from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import DatasetError
from patchwell.geometry import Triple
from patchwell.store.canvas import Canvas
from patchwell.store.gather import PIECE, gather_pieces
from patchwell.store.parts import Stretch
from patchwell.store.shard_files import Shard, is_short_of_files

# The centre, gain and bias of each window and channel.
Terms = NDArray[np.floating[Any]]
Bounds = tuple[float, float]

UNBOUNDED = (-math.inf, math.inf)

# What is read at once stays in the processor's cache until it is gathered.
_SCRATCH_BYTES = 2**18


class Pieces:
    """It keeps their shards open until they are gathered."""

    def __init__(self, canvas: Canvas, bounds: Bounds) -> None:
        self._canvas, self._bounds = canvas, bounds
        self._by_types = defaultdict[tuple[Any, Any], list[tuple[tuple[int, ...], Terms, Shard]]](list)
        self._held: set[Shard] = set()

    def add(
        self, shard: Shard, fields: tuple[int, ...], box: int, stretch: Stretch, origin: Triple, terms: Terms
    ) -> None:
        storage = shard.storage
        piece = (*fields, box, storage.channels, storage.is_mask, stretch.first_entry, *storage.chunk, *stretch.span)
        self._by_types[storage.dtype, terms.dtype].append((piece + stretch.shape + origin, terms, shard))
        self._held.add(shard)
        if is_short_of_files(len(self._held)):
            self.gather()

    def gather(self) -> None:
        canvas = self._canvas
        for (dtype, precision), group in self._by_types.items():
            rows, terms, shards = zip(*group, strict=True)
            pieces = np.array(rows, np.int64).view(PIECE)[:, 0]
            halves, bits = (_halves(), np.dtype(np.uint16)) if dtype == np.float16 else (None, dtype)
            chunk_values = int(pieces["chunk"].prod(axis=1).max())
            scratch = np.empty(
                0 if pieces["address"].all() else max(_SCRATCH_BYTES // bits.itemsize, chunk_values), bits
            )
            bounds = np.array(self._bounds, precision)
            failed = gather_pieces(
                pieces, scratch, halves, np.array(terms), bounds, canvas.size, canvas.frames, canvas.flat
            )
            if failed >= 0:
                shards[failed].check_length()
                raise DatasetError(
                    f"{shards[failed].path}: it is damaged (its index doesn't lead to a whole, readable chunk)"
                )
        self._by_types.clear()
        self._held.clear()


@cache
def _halves() -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):  # Some processors flag the signalling NaNs.
        return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
