"""Reading boxes of stored items."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Integers
from patchwell.core.space.geometry import Box, triple
from patchwell.errors import DatasetError
from patchwell.fs.open_files import ReadAhead, is_near_bound, is_short_of_files
from patchwell.fs.paths import is_local
from patchwell.fs.ranges import Span
from patchwell.reader.cache import BlockCache
from patchwell.reader.decoding import DecodeRequest, overlap_of
from patchwell.reader.fetching import fetch
from patchwell.reader.linked_reading import LinkedReader, UsedFiles
from patchwell.reader.output_buffer import OutputBuffer
from patchwell.reader.read_requests import UNBOUNDED, Bounds, Coefficients, ReadRequests
from patchwell.store.parts.pack import Pack
from patchwell.store.parts.part import Part
from patchwell.store.parts.shard_files import LocalShard, RemoteShard, Shard

# The coefficients that leave one channel's values as they are.
AS_STORED: Coefficients = np.array([[[0, 1, 0]]], np.float32)

# Consecutive boxes from one item: its part, its row, the number of boxes and their coefficients.
# There is one for each item of a batch, and a plain tuple is the quickest to make.
ItemBoxes = tuple[Part, int, int, Coefficients]

# What to do with the bytes of some ranges, once they have been read.
_Consumer = Callable[[Iterable[bytes]], None]

# Enough for a pass over an item, which reads a chunk's boxes one after another.
_BRIEF_DECODED_BYTES = 2**26
_MOST_SHARDS = 4096
_FETCHED_BYTES_AT_ONCE = 2**25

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
        cache: Where blocks of remote shards are kept.
        max_decoded: The most bytes to keep of the decoded chunks of sources.
    """

    def __init__(
        self, max_mapped: int = 0, cache: BlockCache | None = None, max_decoded: int = _BRIEF_DECODED_BYTES
    ) -> None:
        self._max_mapped = max_mapped
        self._cache = cache
        self._max_decoded = max_decoded
        self._sources = LinkedReader(max_mapped, max_decoded)
        # The least recently used comes first. cachetools' LRU would need a lock, which a fork could inherit while held.
        self._shards = OrderedDict[tuple[Part, int], Shard]()
        self._read_ahead = ReadAhead()
        # The tiles of one picture are often read in a row.
        self._last_picture: _Picture | None = None

    def __reduce__(self) -> tuple[type["VoxelReader"], tuple[int, BlockCache | None, int]]:
        return VoxelReader, (self._max_mapped, self._cache, self._max_decoded)

    def release(self) -> None:
        """Close and unmap the shards, each as soon as no read uses it."""
        self._shards.clear()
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
        in_place = ReadRequests(output, origins, bounds, self._read_ahead)
        to_decode = _RangeQueue(self._cache)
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
            if storage.compression == "none" and is_local(part.folder):
                for region in part.regions(row, origins[boxes.start : stop], size):
                    shard = self._shard(part, region.shard)
                    assert isinstance(shard, LocalShard)
                    in_place.add(shard, shard.access, boxes, region, coefficients)
                continue
            for box in boxes:
                for region in part.regions(row, origins[box : box + 1], size):
                    overlap = overlap_of(region, triple(origins[box]), size)
                    if overlap is not None:
                        request = DecodeRequest(output, origins, box, region, overlap, coefficients, bounds)
                        self._enqueue(to_decode, part, row, request)
        to_decode.flush()
        in_place.gather()
        from_sources.gather()
        for file in used_files:  # One may have been written to while it was read.
            file.check_stamp()

    def _enqueue(self, queue: "_RangeQueue", part: Part, row: int, request: DecodeRequest) -> None:
        shard = self._shard(part, request.region.shard)
        if isinstance(part, Pack) and part.storage.compression == "source":
            queue.add(shard, [part.span(row)], partial(self._fill_from_picture, part, row, shard, request))
        else:
            entries = request.entries(shard)
            queue.add(shard, shard.ranges(entries), partial(request.fill_from_chunks, shard, entries))

    def _shard(self, part: Part, number: int) -> Shard:
        shards = self._shards
        key = (part, number)
        try:
            shards.move_to_end(key)
            return shards[key]
        except KeyError:
            takes_file = is_local(part.folder)
            if takes_file:
                self._close_files_of_others()
            with suppress(KeyError):  # Another thread may empty it meanwhile.
                while len(shards) >= _MOST_SHARDS or (takes_file and is_short_of_files(len(shards))):
                    shards.popitem(last=False)
            shard = shards.setdefault(key, part.open_shard(number, self._max_mapped))
            if takes_file:
                _holders.pop(id(self), None)
                _holders[id(self)] = self
            return shard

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

    def _fill_from_picture(
        self, pack: Pack, row: int, shard: Shard, request: DecodeRequest, data: Iterable[bytes]
    ) -> None:
        picture = self._last_picture
        if picture is None or picture.pack is not pack or picture.row != row:
            # Let go of the last one first, so that two large pictures aren't in memory together.
            picture = None
            self._last_picture = None
            (content,) = data
            picture = _Picture(pack, row, shard.picture(content, row, pack.extent(row)))
            self._last_picture = picture
        request.fill_from_picture(picture.pixels)


class _RangeQueue:
    """Hands ranges of shards to their consumers: local ones at once, and remote ones after fetching many together."""

    def __init__(self, cache: BlockCache | None) -> None:
        self._cache = cache
        self._wanted: list[tuple[RemoteShard, list[Span]]] = []
        self._consumers: list[_Consumer] = []
        self._wanted_bytes = 0

    def add(self, shard: Shard, ranges: list[Span], consume: _Consumer) -> None:
        if not isinstance(shard, RemoteShard):
            shard.check_length()
            consume(starmap(shard.bytes_at, ranges))
            return
        self._wanted.append((shard, ranges))
        self._consumers.append(consume)
        self._wanted_bytes += sum(stop - start for start, stop in ranges)
        if self._wanted_bytes >= _FETCHED_BYTES_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if not self._wanted:
            return
        for consume, data in zip(self._consumers, fetch(self._wanted, self._cache), strict=True):
            consume(data)
        self._wanted.clear()
        self._consumers.clear()
        self._wanted_bytes = 0
