"""Reading chunks that the kernel can't take straight from a local shard: compressed ones and remote ones.

The chunks that an item's boxes touch are found first, so that each is fetched and decompressed once, and no other is.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from patchwell.core.arrays import Integers
from patchwell.core.space.geometry import Triple, ceil_div, round_up
from patchwell.errors import DatasetError
from patchwell.fs.open_files import is_short_of_files
from patchwell.reader.fetching import Fetched, Holder
from patchwell.reader.kernels import chunks
from patchwell.reader.kernels.filling import ABSENT
from patchwell.reader.read_requests import Coefficients, ReadRequests
from patchwell.store.parts.part import ShardRegion
from patchwell.store.parts.shard_files import Shard, ShardAccess

# The boxes of an item are taken in several groups if their chunks are more than this.
_MOST_BYTES_OF_GROUP = 2**25
# Chunks are decompressed once so many wait. They are then still in the processor's cache when they are gathered.
_DECODED_BYTES_AT_ONCE = 2**21
# Requests of several types share one buffer, and each starts at a multiple of this.
_ALIGNMENT = 16


class ChunkRequest(NamedTuple):
    """What some consecutive boxes take from one region of a shard."""

    shard: Shard
    region: ShardRegion
    boxes: range
    coefficients: Coefficients
    # How many entries the region has, and which of them are those of the stored chunks that the boxes touch.
    entry_count: int
    entries: Integers
    # Where in the shard each of those chunks starts and stops.
    spans: Integers

    @property
    def decoded_bytes(self) -> int:
        """The size of its chunks without compression."""
        return len(self.entries) * self.shard.storage.chunk_bytes


def chunk_requests(
    shard: Shard, region: ShardRegion, boxes: range, origins: Integers, size: Triple, coefficients: Coefficients
) -> Iterator[ChunkRequest]:
    """Find what some of a batch's boxes, all of one size, take from a region. Nothing comes if they take nothing.

    Raises:
        DatasetError: The shard's index is damaged.
    """
    storage = shard.storage
    depth, height, width = map(ceil_div, region.span, storage.chunk)
    grid = (depth, height, width)
    entry_count = storage.channels * math.prod(grid)
    index = shard.index[region.first_entry : region.first_entry + entry_count].view(np.int64)
    if len(index) < entry_count or region.first_entry < 0:
        raise DatasetError(f"{shard.path}: it is damaged (its index is too short)")
    if not entry_count:
        return
    found = np.empty((entry_count, 3), np.int64)
    count = chunks.find_touched(
        index,
        grid,
        storage.chunk,
        region.start,
        region.shape,
        origins[boxes.start : boxes.stop],
        size,
        storage.is_mask,
        shard.data_bytes,
        found,
    )
    if count < 0:
        raise DatasetError(f"{shard.path}: it is damaged (its index doesn't lead to a whole chunk)")
    if len(boxes) > 1 and count * storage.chunk_bytes > _MOST_BYTES_OF_GROUP:
        middle = len(boxes) // 2
        for half in (boxes[:middle], boxes[middle:]):
            yield from chunk_requests(shard, region, half, origins, size, coefficients)
    elif count:
        # Copies, since many requests may wait, and views would keep a row for each of the region's entries.
        entries = found[:count, 0].copy()
        spans = found[:count, 1:].copy()
        yield ChunkRequest(shard, region, boxes, coefficients, entry_count, entries, spans)


class ChunkReader:
    """Carries out `ChunkRequest`s once their bytes are at hand. Its methods raise `DatasetError` for damage.

    Args:
        from_files: Where it queues uncompressed chunks that lie in a file. The caller gathers those.
        from_memory: Where it queues the others, which it gathers itself while it holds them.
    """

    def __init__(self, from_files: ReadRequests, from_memory: ReadRequests) -> None:
        self._from_files = from_files
        self._from_memory = from_memory
        self._compressed: list[tuple[ChunkRequest, Holder]] = []
        self._holders: set[Holder] = set()
        self._decoded_bytes = 0

    def add(self, request: ChunkRequest, holder: Holder) -> None:
        """Read a request's chunks from what holds them, now or at the next `flush`."""
        if request.shard.storage.compression != "none":
            self._compressed.append((request, holder))
            self._holders.add(holder)
            self._decoded_bytes += request.decoded_bytes
            if self._decoded_bytes >= _DECODED_BYTES_AT_ONCE or is_short_of_files(len(self._holders)):
                self.flush()
        elif isinstance(holder, Fetched):
            starts, stops = request.spans.T
            self._gather([(request, holder.addresses(starts), stops - starts)])
        else:
            self._from_files.add(holder, holder.access, request.boxes, request.region, request.coefficients)

    def flush(self) -> None:
        """Decompress the chunks that wait, in one compiled call, and gather them in another."""
        if not self._compressed:
            return
        decoded = np.empty(self._decoded_bytes + _ALIGNMENT * len(self._compressed), np.uint8)
        target = decoded.ctypes.data
        tables = []
        for request, holder in self._compressed:
            tables.append(_table_of(request, holder, target))
            target += round_up(request.decoded_bytes, _ALIGNMENT)

        if failure := chunks.decompress(np.concatenate(tables)):
            row, reason = failure
            request, holder = self._compressed[np.cumsum([len(table) for table in tables]).searchsorted(row, "right")]
            if not isinstance(holder, Fetched):
                holder.check_length()
            raise DatasetError(f"{request.shard.path}: it is damaged ({reason})")
        pairs = zip(self._compressed, tables, strict=True)
        self._gather([(request, rows[:, chunks.TARGET], rows[:, chunks.TARGET_LENGTH]) for (request, _), rows in pairs])
        self._compressed.clear()
        self._holders.clear()
        self._decoded_bytes = 0

    def _gather(self, placed: list[tuple[ChunkRequest, Integers, Integers]]) -> None:
        """Gather requests, given the address and length of each chunk. The kernel reads each as a shard in memory."""
        indexes = []  # They must live until the kernel has run.
        for request, addresses, lengths in placed:
            first = int(addresses.min())
            index = np.full((request.entry_count, 2), ABSENT, np.int64)
            index[request.entries, 0] = addresses - first
            index[request.entries, 1] = lengths
            indexes.append(index)
            access = ShardAccess(
                address=first,
                file=-1,
                length=0,
                data_bytes=int((addresses + lengths).max()) - first,
                index_address=index.ctypes.data,
                entries=len(index),
            )
            region = request.region._replace(first_entry=0)
            self._from_memory.add(request.shard, access, request.boxes, region, request.coefficients)
        self._from_memory.gather()


def _table_of(request: ChunkRequest, holder: Holder, target: int) -> Integers:
    """Return the rows that have a request's chunks decompressed one after another, from the address `target` on."""
    starts, stops = request.spans.T
    chunk_bytes = request.shard.storage.chunk_bytes
    table = np.empty((len(starts), chunks.COLUMNS), np.int64)
    if isinstance(holder, Fetched):
        table[:, chunks.FILE] = -1
        table[:, chunks.SOURCE] = holder.addresses(starts)
    else:
        holder.check_length()
        table[:, chunks.FILE] = holder.access.file
        table[:, chunks.SOURCE] = starts
    table[:, chunks.LENGTH] = stops - starts
    table[:, chunks.TARGET] = np.arange(target, target + request.decoded_bytes, chunk_bytes)
    table[:, chunks.TARGET_LENGTH] = chunk_bytes
    return table
