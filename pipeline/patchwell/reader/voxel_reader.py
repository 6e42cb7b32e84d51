"""Reading boxes of stored items."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Integers
from patchwell.core.space.geometry import Box, Triple, triple
from patchwell.errors import DatasetError
from patchwell.fs.open_files import ReadAhead, is_near_bound, is_short_of_files
from patchwell.fs.paths import is_local
from patchwell.reader.cache import ShardCache
from patchwell.reader.decoding import ChunkReader, chunk_requests
from patchwell.reader.fetching import FetchQueue, Holder
from patchwell.reader.linked_reading import LinkedReader, UsedFiles
from patchwell.reader.output_buffer import OutputBuffer
from patchwell.reader.pictures import PictureRequest, overlap_of
from patchwell.reader.read_requests import UNBOUNDED, Bounds, Coefficients, ItemBoxes, ReadRequests
from patchwell.reader.shard_copy import ShardCopy
from patchwell.reader.stacks import table_for_stacks
from patchwell.store.parts.pack import Pack
from patchwell.store.parts.part import Part, ShardRegion
from patchwell.store.parts.shard_files import FileShard, RemoteShard

# The coefficients that leave one channel's values as they are.
AS_STORED: Coefficients = np.array([[[0, 1, 0]]], np.float32)

# Enough for a pass over an item, which reads a chunk's boxes one after another.
_BRIEF_DECODED_BYTES = 2**26
_MOST_SHARDS = 4096

# The readers that hold open files, by `id`, in the order in which they last opened one.
_holders: "weakref.WeakValueDictionary[int, VoxelReader]" = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class _Picture:
    """The decoded (y, x, c) pixels of a pack's row."""

    pack: Pack
    row: int
    pixels: NDArray[Any]


class VoxelReader:
    """Reads boxes of stored items, and keeps the shards that it last used open.

    It holds no lock and no thread, so it is safe to share between threads and to carry through a fork. Its methods
    raise `DatasetError` if a shard is damaged or out of reach.

    Args:
        max_mapped: A shard is mapped only if the process then maps no more bytes than this. Others are read.
        cache: Where copies of remote shards are kept.
        max_decoded: The most bytes to keep of the decoded chunks of sources.
    """

    def __init__(
        self, max_mapped: int = 0, cache: ShardCache | None = None, max_decoded: int = _BRIEF_DECODED_BYTES
    ) -> None:
        self._max_mapped = max_mapped
        self._cache = cache
        self._max_decoded = max_decoded
        self._sources = LinkedReader(max_mapped, max_decoded)
        # The least recently used comes first. cachetools' LRU would need a lock, which a fork could inherit while held.
        # The first holds the shards that take a file: local ones, and the cache's copies of remote ones.
        self._shards = OrderedDict[tuple[Part, int], FileShard]()
        self._remote_shards = OrderedDict[tuple[Part, int], RemoteShard]()
        self._read_ahead = ReadAhead()
        # The tiles of one picture are often read in a row.
        self._last_picture: _Picture | None = None

    def __reduce__(self) -> tuple[type["VoxelReader"], tuple[int, ShardCache | None, int]]:
        return VoxelReader, (self._max_mapped, self._cache, self._max_decoded)

    def release(self) -> None:
        """Close and unmap the shards, each as soon as no read uses it."""
        self._shards.clear()
        self._remote_shards.clear()
        self._sources = LinkedReader(self._max_mapped, self._max_decoded)
        self._last_picture = None

    def values(self, part: Part, row: int, box: Box) -> NDArray[np.float32]:
        """Read a box of an item as (c, z, y, x), in the source's units. What lies outside the item is 0."""
        channels = part.storage.channels
        values = np.empty((channels, *box.shape), np.float32)
        overhangs = any(run.stop > end for run, end in zip(box.slices(), part.extent(row), strict=True))
        if overhangs or min(box.start) < 0:
            values.fill(0)
        self.read_box(part, row, part.to_values[row, None], box, values)
        return values

    def class_ids(self, mask: Part, row: int, box: Box) -> NDArray[np.int32]:
        """Read a box of a mask as (z, y, x). What lies outside the item is 0, and what is unannotated is -1."""
        codes = self.codes(mask, row, box)
        table = mask.code_table(row)
        return codes if table is None else table.class_ids.take(codes, mode="clip")

    def codes(self, mask: Part, row: int, box: Box) -> NDArray[np.int32]:
        """Read the stored numbers in a box of a mask. They are class ids, unless it has a `code_table`."""
        codes = np.zeros(box.shape, np.int32)
        self.read_box(mask, row, AS_STORED, box, codes[None])
        return codes

    def read_box(
        self, part: Part, row: int, coefficients: Coefficients, box: Box, out: NDArray[Any], bounds: Bounds = UNBOUNDED
    ) -> None:
        """As `read`, for one box into a contiguous (c, z, y, x) array."""
        assert out.flags.c_contiguous
        output = OutputBuffer.packed(out.reshape(-1), len(out), [box.shape])
        self.read([(part, row, 1, coefficients)], np.array([box.start]), output, bounds)

    def read(
        self, runs: Sequence[ItemBoxes], origins: Integers, output: OutputBuffer, bounds: Bounds = UNBOUNDED
    ) -> None:
        """Fill an output buffer with `(stored - centre) * gain + bias`.

        What lies outside a box's item, and the empty chunks of a mask, may be left as they are in the buffer.

        Args:
            runs: Which item each box is from, in the order of the boxes. The boxes of a run have one size.
            origins: The (z, y, x) of each box's first voxel in its item.
            output: Where the boxes go.
            bounds: The least and the greatest value to write.
        """
        origins = np.ascontiguousarray(origins, np.int64)
        assert origins.shape == (len(output.strides), 3)
        assert sum(count for _, _, count, _ in runs) == len(origins)
        if self._cache is not None:
            self._close_idle_copies()
        from_shards = ReadRequests(output, origins, bounds, self._read_ahead)
        if table := table_for_stacks(runs, output, self._local_shard):
            from_shards.gather_table(table)
            return
        chunks = ChunkReader(from_shards, ReadRequests(output, origins, bounds))
        to_fetch = FetchQueue()
        from_sources = ReadRequests(output, origins, bounds)
        used_files = UsedFiles()
        stop = 0
        for part, row, count, coefficients in runs:
            storage = part.storage
            if coefficients.shape[1] != storage.channels or coefficients.size != 3 * output.channels:
                raise DatasetError(f"{part.folder}: it is damaged (it has other channels than the dataset)")
            boxes = range(stop, stop + count)
            size = output.size_of(stop)
            stop += count
            if part.links:
                self._sources.enqueue(from_sources, part, row, boxes, coefficients, used_files)
                continue
            regions = part.regions(row, origins[boxes.start : stop], size)
            if storage.compression == "none" and is_local(part.folder):
                for region in regions:
                    shard = self._local_shard(part, region.shard)
                    from_shards.add(shard, shard.access, boxes, region, coefficients)
            elif isinstance(part, Pack) and storage.holds_files:
                (region,) = regions
                for box in boxes:
                    if overlap := overlap_of(region, triple(origins[box]), size):
                        picture = PictureRequest(output, origins, box, overlap, coefficients, bounds)
                        fill = partial(self._fill_from_picture, part, row, picture)
                        self._provide(to_fetch, part, region.shard, self._picture_span(part, row), fill)
            else:
                for region in _touched(regions, origins[boxes.start : stop], size):
                    stored = self._shard(part, region.shard)
                    for request in chunk_requests(stored, region, boxes, origins, size, coefficients):
                        self._provide(to_fetch, part, region.shard, request.spans, partial(chunks.add, request))
        to_fetch.flush()
        chunks.flush()
        from_shards.gather()
        from_sources.gather()
        for file in used_files:  # One may have been written to while it was read.
            file.check_stamp()

    def _provide(
        self, queue: FetchQueue, part: Part, number: int, spans: Integers, consume: Callable[[Holder], None]
    ) -> None:
        """Call `consume` with what holds some spans of a shard: at once, or when they have been fetched."""
        shard = self._shard(part, number)
        if isinstance(shard, RemoteShard):
            queue.add(shard, self._copy(part, number, shard), spans, consume)
        else:
            consume(shard)

    def _shard(self, part: Part, number: int) -> FileShard | RemoteShard:
        if is_local(part.folder):
            return self._local_shard(part, number)
        shards = self._remote_shards
        key = (part, number)
        with suppress(KeyError):
            shards.move_to_end(key)
            return shards[key]
        with suppress(KeyError):  # Another thread may empty it meanwhile.
            while len(shards) >= _MOST_SHARDS:
                shards.popitem(last=False)
        shard = part.open_shard(number)
        assert isinstance(shard, RemoteShard)
        return shards.setdefault(key, shard)

    def _local_shard(self, part: Part, number: int) -> FileShard:
        key = (part, number)
        try:
            self._shards.move_to_end(key)
            return self._shards[key]
        except KeyError:
            self._make_room_for_file()
            shard = part.open_shard(number, self._max_mapped)
            assert isinstance(shard, FileShard)
            return self._hold(key, shard)

    def _copy(self, part: Part, number: int, shard: RemoteShard) -> ShardCopy | None:
        """Return the cache's copy of a remote shard, or None if it can have none."""
        if self._cache is None:
            return None
        key = (part, number)
        with suppress(KeyError):
            self._shards.move_to_end(key)
            held = self._shards[key]
            if isinstance(held, ShardCopy) and held.origin is shard and held.renew():
                return held
            del self._shards[key]
        self._make_room_for_file()
        copy = self._cache.copy_of(shard, self._max_mapped)
        if copy is not None:
            self._hold(key, copy)
        return copy

    def _close_idle_copies(self) -> None:
        with suppress(KeyError, RuntimeError, StopIteration):  # It is empty, or another thread is changing it.
            while True:
                key, oldest = next(iter(self._shards.items()))
                if not (isinstance(oldest, ShardCopy) and oldest.is_idle()):
                    return
                del self._shards[key]

    def _hold(self, key: tuple[Part, int], shard: FileShard) -> FileShard:
        _holders.pop(id(self), None)
        _holders[id(self)] = self
        return self._shards.setdefault(key, shard)

    def _make_room_for_file(self) -> None:
        self._close_files_of_others()
        with suppress(KeyError):  # Another thread may empty it meanwhile.
            while len(self._shards) >= _MOST_SHARDS or is_short_of_files(len(self._shards)):
                self._shards.popitem(last=False)

    def _close_files_of_others(self) -> None:
        """Make room for a file, at the cost of the readers that have opened none for longest."""
        if not is_near_bound():
            return
        for holder in _holders.valuerefs():  # This is a copy, so other threads may go on opening files.
            reader = holder()
            if reader is not None and reader is not self and reader.close_spare_files():
                return

    def close_spare_files(self) -> bool:
        """Close its least recently used shards until the process has room for a file, and say whether it now has."""
        try:
            while is_near_bound():
                self._shards.popitem(last=False)
        except KeyError:
            _holders.pop(id(self), None)
            return False
        return True

    def _picture_span(self, pack: Pack, row: int) -> Integers:
        start, stop = pack.span(row)
        shard = self._shard(pack, 0)
        if not 0 <= start < stop <= shard.length:
            raise DatasetError(f"{shard.path}: it is damaged (picture {row} doesn't lie within it)")
        return np.array([[start, stop]], np.int64)

    def _fill_from_picture(self, pack: Pack, row: int, request: PictureRequest, holder: Holder) -> None:
        if isinstance(holder, FileShard):
            holder.check_length()
        picture = self._last_picture
        if picture is None or picture.pack is not pack or picture.row != row:
            # Let go of the last one first, so that two large pictures aren't in memory together.
            picture = None
            self._last_picture = None
            content = holder.bytes_at(*pack.span(row))
            picture = _Picture(pack, row, self._shard(pack, 0).picture(content, row, pack.extent(row)))
            self._last_picture = picture
        request.fill(picture.pixels)


def _touched(regions: list[ShardRegion], origins: Integers, size: Triple) -> list[ShardRegion]:
    """Leave out the regions that no box touches, since opening a remote shard takes two round trips."""
    if len(regions) == 1 or len(origins) == 1:
        return regions
    starts = np.array([region.start for region in regions])[:, None]
    stops = starts + np.array([region.shape for region in regions])[:, None]
    is_touched = ((origins < stops) & (origins + size > starts)).all(axis=2).any(axis=1)
    return list(compress(regions, is_touched))
