"""Reading boxes of stored items."""

import math
import resource
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import DatasetError
from patchwell.geometry import Box, Triple, ceil_div, triple
from patchwell.pictures import decode_picture
from patchwell.store.canvas import Canvas
from patchwell.store.gather import PIECE, gather_pieces
from patchwell.store.packs import Pack
from patchwell.store.parts import Part, Stretch
from patchwell.store.shard_files import Shard, open_files

# The centre, gain and bias of each window and channel.
Terms = NDArray[np.floating[Any]]
Bounds = tuple[float, float]

AS_STORED: Terms = np.array([[[0, 1, 0]]], np.float32)
UNBOUNDED = (-math.inf, math.inf)

_MOST_OPEN_FILES = 1024
# A reader keeps so many shards open whatever others have, and a batch holds no more than this at a time.
_FEW_OPEN_FILES = 8
# What is read at once stays in the processor's cache until it is gathered.
_SCRATCH_BYTES = 2**18


class VoxelReader:
    """Safe to share between threads and to carry through a fork: it holds no lock and no thread."""

    def __init__(self, max_mapped: int = 0) -> None:
        self._max_mapped = max_mapped
        self._shards = OrderedDict[tuple[Part, int], Shard]()
        # The tiles of one picture are often read in a row.
        self._picture: tuple[Part, int, NDArray[Any]] | None = None

    def __reduce__(self) -> tuple[type["VoxelReader"], tuple[int]]:
        return VoxelReader, (self._max_mapped,)

    def release(self) -> None:
        """Close and unmap the shards, each as soon as no read uses it."""
        self._shards.clear()
        self._picture = None

    def values(self, part: Part, row: int, box: Box) -> NDArray[np.float32]:
        """(c, z, y, x), in the source's units."""
        out = np.empty((part.storage.channels, *box.shape), np.float32)
        self.read([(part, row)], [box.start], [part.to_values[row, None]], Canvas.on(out[None], len(out), box.shape))
        return out

    def class_ids(self, mask: Part, row: int, box: Box) -> NDArray[np.int32]:
        """(z, y, x)."""
        out = np.empty(box.shape, np.int32)
        self.read([(mask, row)], [box.start], [AS_STORED], Canvas.on(out[None], 1, box.shape))
        return out

    def read(
        self,
        places: Sequence[tuple[Part, int]],
        origins: Sequence[Triple],
        terms: Sequence[Terms],
        canvas: Canvas,
        bounds: Bounds = UNBOUNDED,
    ) -> None:
        """Fill the canvas as `copy_cells` does, from a place and an origin a box. Outside its item, a box is 0."""
        pieces, (depth, height, width) = _Pieces(canvas, bounds), canvas.size
        for box, ((part, row), origin, term) in enumerate(zip(places, origins, terms, strict=True)):
            storage, extent, (z, y, x) = part.storage, part.extent(row), origin
            if term.shape[1] != storage.channels or term.size != 3 * canvas.channels:
                raise DatasetError(f"{part.folder}: it is damaged (it has other channels than the dataset)")
            sticks_out = min(origin) < 0 or z + depth > extent[0] or y + height > extent[1] or x + width > extent[2]
            if storage.is_mask or sticks_out:
                canvas.array[box] = 0
            for stretch in part.stretches(row, origin, canvas.size):
                within = (z - stretch.start[0], y - stretch.start[1], x - stretch.start[2])
                if storage.compression == "none":
                    shard = self._shard(part, stretch.shard)
                    pieces.add(shard, shard.fields, box, stretch, within, term)
                elif overlap := _overlap(stretch.shape, within, canvas.size):
                    if isinstance(part, Pack) and storage.compression == "source":
                        _from_picture(self._decoded(part, row), overlap, within, term, bounds, canvas.view(box))
                    else:
                        _from_chunks(pieces, self._shard(part, stretch.shard), box, stretch, overlap, within, term)
        pieces.gather()

    def _shard(self, part: Part, number: int) -> Shard:
        shards, key = self._shards, (part, number)
        try:
            shards.move_to_end(key)
            return shards[key]
        except KeyError:
            with suppress(KeyError):  # Another thread may empty it meanwhile.
                while len(shards) >= _FEW_OPEN_FILES and open_files() >= _files_allowed():
                    shards.popitem(last=False)
            return shards.setdefault(key, part.open_shard(number, self._max_mapped))

    def _decoded(self, pack: Pack, row: int) -> NDArray[Any]:
        if (last := self._picture) and last[:2] == (pack, row):
            return last[2]
        last = self._picture = None  # Before the next is decoded.
        shard, channels = self._shard(pack, 0), pack.storage.channels
        shard.check_length()
        data = shard.bytes_at(*pack.span(row))
        try:
            picture = decode_picture(data, channels).transpose(2, 0, 1).reshape(channels, *pack.extent(row))
        except MemoryError:
            raise
        except Exception as error:  # Decoders raise nearly every type on damaged data.
            raise DatasetError(f"{shard.path}: it is damaged (picture {row} can't be decoded: {error})") from error
        self._picture = pack, row, picture
        return picture


class _Pieces:
    """Collects pieces for as few compiled calls as can be, and keeps their shards open until then."""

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
        if len(self._held) >= _FEW_OPEN_FILES and open_files() >= _files_allowed():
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


def _overlap(extent: Triple, origin: Triple, size: Triple) -> Box | None:
    start = triple(max(at, 0) for at in origin)
    shape = triple(min(at + n, end) - first for at, n, end, first in zip(origin, size, extent, start, strict=True))
    return Box(start, shape) if min(shape) > 0 else None


def _from_chunks(
    pieces: _Pieces, shard: Shard, box: int, stretch: Stretch, overlap: Box, origin: Triple, terms: Terms
) -> None:
    """Decompress the chunks that the box touches, and gather from those as from a small shard."""
    storage = shard.storage
    shard.check_length()
    layout, cells = (storage.channels, *map(ceil_div, stretch.span, storage.chunk)), storage.cells(overlap.slices())
    entries = shard.index[stretch.first_entry :][: math.prod(layout)]
    if len(entries) < math.prod(layout):
        raise DatasetError(f"{shard.path}: it is damaged (its index is too short)")
    chunks = shard.chunks(entries.reshape(*layout, 2)[:, *cells])
    index = np.full((len(chunks), 2), storage.chunk_bytes, np.int64)
    index[:, 0] = np.arange(0, chunks.nbytes, storage.chunk_bytes)
    corner = [cell.start * side for cell, side in zip(cells, storage.chunk, strict=True)]
    extent = triple(run.stop - zero for run, zero in zip(overlap.slices(), corner, strict=True))
    fields = (chunks.ctypes.data, -1, 0, chunks.nbytes, index.ctypes.data, len(index))
    pieces.add(shard, fields, box, Stretch(0, 0, extent, (0, 0, 0), extent), triple(np.subtract(origin, corner)), terms)
    pieces.gather()  # While `chunks` and `index` live.


def _from_picture(
    whole: NDArray[Any], overlap: Box, origin: Triple, terms: Terms, bounds: Bounds, out: NDArray[Any]
) -> None:
    target = out[:, *overlap.slices(within=Box(origin, triple(out.shape)))]
    for channel, (plane, (centre, gain, bias)) in enumerate(zip(target, terms.reshape(-1, 3), strict=True)):
        values = (whole[channel % len(whole)][overlap.slices()] - centre) * gain + bias
        plane[...] = values if bounds == UNBOUNDED else np.clip(values, *bounds, out=values)


def _files_allowed() -> int:
    """The trainer needs some too. The rest is room for those that threads still hold after they were evicted."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_OPEN_FILES if limit == resource.RLIM_INFINITY else min(limit // 4, _MOST_OPEN_FILES)
    return most - min(most // 2, 6 * _FEW_OPEN_FILES)


@cache
def _halves() -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):  # Some processors flag the signalling NaNs.
        return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
