"""Reading boxes of stored items."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import DatasetError
from patchwell.geometry import Box, Triple, ceil_div, triple
from patchwell.pictures import decode_picture
from patchwell.store.cache import BlockCache
from patchwell.store.canvas import Canvas
from patchwell.store.fetching import fetch
from patchwell.store.packs import Pack
from patchwell.store.parts import Part, Stretch
from patchwell.store.pieces import UNBOUNDED, Bounds, Pieces, Terms
from patchwell.store.shard_files import LocalShard, Range, RemoteShard, Shard, is_short_of_files
from patchwell.store.shards import Entries

AS_STORED: Terms = np.array([[[0, 1, 0]]], np.float32)

_MOST_SHARDS = 4096
_FETCHED_AT_ONCE = 2**25


class VoxelReader:
    """Safe to share between threads and to carry through a fork: it holds no lock and no thread."""

    def __init__(self, max_mapped: int = 0, cache: BlockCache | None = None) -> None:
        self._max_mapped, self._cache = max_mapped, cache
        self._shards = OrderedDict[tuple[Part, int], Shard]()
        # The tiles of one picture are often read in a row.
        self._picture: tuple[Part, int, NDArray[Any]] | None = None

    def __reduce__(self) -> tuple[type["VoxelReader"], tuple[int, BlockCache | None]]:
        return VoxelReader, (self._max_mapped, self._cache)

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
        pieces, (depth, height, width) = Pieces(canvas, bounds), canvas.size
        reads = _Reads(self._cache)
        for box, ((part, row), origin, term) in enumerate(zip(places, origins, terms, strict=True)):
            storage, extent, (z, y, x) = part.storage, part.extent(row), origin
            if term.shape[1] != storage.channels or term.size != 3 * canvas.channels:
                raise DatasetError(f"{part.folder}: it is damaged (it has other channels than the dataset)")
            sticks_out = min(origin) < 0 or z + depth > extent[0] or y + height > extent[1] or x + width > extent[2]
            if storage.is_mask or sticks_out:
                canvas.array[box] = 0
            for stretch in part.stretches(row, origin, canvas.size):
                within = (z - stretch.start[0], y - stretch.start[1], x - stretch.start[2])
                shard = self._shard(part, stretch.shard)
                if storage.compression == "none" and isinstance(shard, LocalShard):
                    pieces.add(shard, shard.fields, box, stretch, within, term)
                elif overlap := _overlap(stretch.shape, within, canvas.size):
                    if isinstance(part, Pack) and storage.compression == "source":
                        paint = partial(_from_picture, overlap, within, term, bounds, canvas.view(box))
                        reads.add(shard, [part.span(row)], partial(self._with_picture, part, row, shard, paint))
                    else:
                        entries = _touched(shard, stretch, overlap)
                        use = partial(_from_chunks, pieces, shard, entries, box, overlap, within, term)
                        reads.add(shard, shard.ranges(entries), use)
        reads.finish()
        pieces.gather()

    def _shard(self, part: Part, number: int) -> Shard:
        shards, key = self._shards, (part, number)
        try:
            shards.move_to_end(key)
            return shards[key]
        except KeyError:
            with suppress(KeyError):  # Another thread may empty it meanwhile.
                while len(shards) >= _MOST_SHARDS or is_short_of_files(len(shards)):
                    shards.popitem(last=False)
            return shards.setdefault(key, part.open_shard(number, self._max_mapped))

    def _with_picture(
        self, pack: Pack, row: int, shard: Shard, use: Callable[[NDArray[Any]], None], data: Iterable[bytes]
    ) -> None:
        if not (last := self._picture) or last[:2] != (pack, row):
            last = self._picture = None  # Before the next is decoded.
            last = self._picture = pack, row, _decoded(pack, row, shard, *data)
        use(last[2])


class _Reads:
    """Hands ranges of shards to their users: local ones at once, and remote ones after fetching many together."""

    def __init__(self, cache: BlockCache | None) -> None:
        self._cache, self._bytes = cache, 0
        self._waiting: list[tuple[tuple[RemoteShard, list[Range]], Callable[[Iterable[bytes]], None]]] = []

    def add(self, shard: Shard, ranges: list[Range], use: Callable[[Iterable[bytes]], None]) -> None:
        if not isinstance(shard, RemoteShard):
            shard.check_length()
            use(starmap(shard.bytes_at, ranges))
            return
        self._waiting.append(((shard, ranges), use))
        self._bytes += sum(stop - start for start, stop in ranges)
        if self._bytes >= _FETCHED_AT_ONCE:
            self.finish()

    def finish(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        for (_, use), data in zip(waiting, fetch([wanted for wanted, _ in waiting], self._cache), strict=True):
            use(data)


def _decoded(pack: Pack, row: int, shard: Shard, data: bytes) -> NDArray[Any]:
    channels = pack.storage.channels
    try:
        return decode_picture(data, channels).transpose(2, 0, 1).reshape(channels, *pack.extent(row))
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise nearly every type on damaged data.
        raise DatasetError(f"{shard.path}: it is damaged (picture {row} can't be decoded: {error})") from error


def _overlap(extent: Triple, origin: Triple, size: Triple) -> Box | None:
    start = triple(max(at, 0) for at in origin)
    shape = triple(min(at + n, end) - first for at, n, end, first in zip(origin, size, extent, start, strict=True))
    return Box(start, shape) if min(shape) > 0 else None


def _touched(shard: Shard, stretch: Stretch, overlap: Box) -> Entries:
    layout = (shard.storage.channels, *map(ceil_div, stretch.span, shard.storage.chunk))
    entries = shard.index[stretch.first_entry :][: math.prod(layout)]
    if len(entries) < math.prod(layout):
        raise DatasetError(f"{shard.path}: it is damaged (its index is too short)")
    return entries.reshape(*layout, 2)[:, *shard.storage.cells(overlap.slices())]


def _from_chunks(
    pieces: Pieces,
    shard: Shard,
    entries: Entries,
    box: int,
    overlap: Box,
    origin: Triple,
    terms: Terms,
    data: Iterable[bytes],
) -> None:
    """Decode the chunks that the box touches, and gather from those as from a small shard."""
    storage, chunks = shard.storage, shard.chunks(entries, data)
    cells = storage.cells(overlap.slices())
    index = np.full((len(chunks), 2), storage.chunk_bytes, np.int64)
    index[:, 0] = np.arange(0, chunks.nbytes, storage.chunk_bytes)
    corner = [cell.start * side for cell, side in zip(cells, storage.chunk, strict=True)]
    extent = triple(run.stop - zero for run, zero in zip(overlap.slices(), corner, strict=True))
    fields = (chunks.ctypes.data, -1, 0, chunks.nbytes, index.ctypes.data, len(index))
    pieces.add(shard, fields, box, Stretch(0, 0, extent, (0, 0, 0), extent), triple(np.subtract(origin, corner)), terms)
    pieces.gather()  # While `chunks` and `index` live.


def _from_picture(
    overlap: Box, origin: Triple, terms: Terms, bounds: Bounds, out: NDArray[Any], whole: NDArray[Any]
) -> None:
    target = out[:, *overlap.slices(within=Box(origin, triple(out.shape)))]
    for channel, (plane, (centre, gain, bias)) in enumerate(zip(target, terms.reshape(-1, 3), strict=True)):
        values = (whole[channel % len(whole)][overlap.slices()] - centre) * gain + bias
        plane[...] = values if bounds == UNBOUNDED else np.clip(values, *bounds, out=values)
