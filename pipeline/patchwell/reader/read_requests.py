"""Collecting what a batch takes from shards, so that it is read in as few compiled calls as can be."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Integers
from patchwell.core.space.geometry import Box, Triple, triple
from patchwell.errors import DatasetError
from patchwell.fs.open_files import ReadAhead, is_short_of_files
from patchwell.reader.kernels.filling import converter_for, filler_for
from patchwell.reader.kernels.gather import READ_REQUEST, gather
from patchwell.reader.output_buffer import OutputBuffer
from patchwell.reader.request_ranges import ranges_of
from patchwell.store.parts.part import Part, ShardRegion
from patchwell.store.parts.shard_files import Shard, ShardAccess
from patchwell.store.parts.storage import Storage

# (windows, channels, 3): the centre, gain and bias that make a value `(stored - centre) * gain + bias`.
Coefficients = NDArray[np.floating[Any]]
# The least and the greatest value to which results are clipped.
Bounds = tuple[float, float]
# Consecutive boxes from one item: its part, its row, the number of boxes and their coefficients.
# There is one for each item of a batch, and a plain tuple is the quickest to make.
ItemBoxes = tuple[Part, int, int, Coefficients]

UNBOUNDED = (-math.inf, math.inf)

# The fields of a `READ_REQUEST`, and what goes with them. There is one for each item, so it is a plain tuple for speed.
_Request = tuple[tuple[int, ...], Coefficients, Shard | None]

# Boxes that wait in memory are gathered once they take this much.
_MOST_HELD_BYTES = 2**25
# A copy of this size is gathered at once. It is then still in the processor's cache, and the next reuses its memory.
_LARGE_COPY_BYTES = 2**19


class MemoryChunks(NamedTuple):
    """Chunks that lie anywhere in memory."""

    # The arrays that hold them.
    owners: Sequence[NDArray[Any]]
    dtype: np.dtype[Any]
    # For each channel, the address of each chunk in C order.
    addresses: Integers
    chunk: Triple
    # The voxels of the item that they are read for, from the first chunk's corner on.
    covered: Box


class RequestTable(NamedTuple):
    """The requests for one compiled call."""

    # A row of int64 for each request, with the fields of a `READ_REQUEST`.
    fields: Integers
    # Each request's coefficients, and its shard. Chunks in memory have none.
    coefficients: Sequence[Coefficients]
    shards: Sequence[Shard | None]
    # The stored type of them all.
    dtype: np.dtype[Any]


def request_fields(
    access: ShardAccess, storage: Storage, boxes: range, region: ShardRegion, size: Triple
) -> tuple[int, ...]:
    """Return the fields of the `READ_REQUEST` for what some boxes of one size take from a region."""
    _, first_entry, span, start, shape = region
    scalars = (boxes.start, len(boxes), storage.channels, storage.is_mask, first_entry)
    return access + scalars + storage.chunk + span + start + shape + size


class ReadRequests:
    """The reads that fill one output buffer. It keeps their shards open until they are gathered.

    One call serves many reads, since every return to Python would wait for the trainer's thread to yield.
    """

    def __init__(
        self, output: OutputBuffer, origins: Integers, bounds: Bounds, read_ahead: ReadAhead | None = None
    ) -> None:
        self._output = output
        self._origins = origins
        self._bounds = bounds
        self._read_ahead = read_ahead
        # The kernel takes one stored type and one precision at a time.
        self._by_types: defaultdict[tuple[np.dtype[Any], np.dtype[Any]], list[_Request]] = defaultdict(list)
        self._shards: set[Shard] = set()
        # The arrays that requests point into.
        self._held: list[NDArray[Any]] = []
        self._held_bytes = 0

    def box(self, number: int) -> Box:
        """Return where one of the boxes lies in its item."""
        return Box(triple(self._origins[number].tolist()), self._output.size_of(number))

    def add(
        self, shard: Shard, access: ShardAccess, boxes: range, region: ShardRegion, coefficients: Coefficients
    ) -> None:
        """Queue what some boxes take from one region. If too many files are open, the queue is gathered at once."""
        storage = shard.storage
        fields = request_fields(access, storage, boxes, region, self._output.size_of(boxes.start))
        self._by_types[storage.dtype, coefficients.dtype].append((fields, coefficients, shard))
        if shard not in self._shards:
            self._shards.add(shard)
            if is_short_of_files(len(self._shards)):
                self.gather()

    def add_values(
        self, values: NDArray[Any], dtype: np.dtype[Any], box: int, start: Triple, coefficients: Coefficients
    ) -> None:
        """Queue the (c, z, y, x) values that one box has from `start` on. The kernel reads them as `dtype`."""
        if values.dtype != dtype or not _has_plain_rows(values):
            values = np.array(values, dtype, order="C")
        # To the kernel each channel is one chunk, whose rows and planes are as far apart as they lie in memory.
        channels, depth, height, width = values.shape
        channel_stride, plane_stride, row_stride = _strides_of(values)
        chunk = (depth, plane_stride // row_stride, row_stride // values.itemsize)
        addresses = values.ctypes.data + channel_stride * np.arange(channels)
        chunks = MemoryChunks([values], dtype, addresses.reshape(-1, 1), chunk, Box(start, (depth, height, width)))
        self.add_chunks(chunks, box, coefficients)
        is_copy = values.flags.writeable  # Views of a mapped file or of a cached block are read-only.
        if is_copy and values.nbytes >= _LARGE_COPY_BYTES:
            self.gather()

    def add_chunks(self, chunks: MemoryChunks, box: int, coefficients: Coefficients) -> None:
        """Queue what one box takes from chunks in memory, which the kernel reads as a shard that spans them all."""
        chunk_bytes = math.prod(chunks.chunk) * chunks.dtype.itemsize
        addresses = chunks.addresses.ravel().tolist()
        first = min(addresses)
        index = np.array([(address - first, chunk_bytes) for address in addresses], np.int64)
        access = ShardAccess(
            address=first,
            file=-1,
            length=0,
            data_bytes=max(addresses) - first + chunk_bytes,
            index_address=index.ctypes.data,
            entries=len(index),
        )
        covered = chunks.covered
        scalars = (box, 1, len(chunks.addresses), False, 0)
        fields = access + scalars + chunks.chunk + covered.shape + covered.start + covered.shape
        self._by_types[chunks.dtype, coefficients.dtype].append(
            (fields + self._output.size_of(box), coefficients, None)
        )
        self._held += [*chunks.owners, index]
        self._held_bytes += sum(owner.nbytes for owner in chunks.owners)
        if self._held_bytes > _MOST_HELD_BYTES:
            self.gather()

    def gather(self) -> None:
        """Carry out the queued reads. Raises `DatasetError` if a shard is damaged."""
        for (dtype, _), group in self._by_types.items():
            fields, coefficients, shards = zip(*group, strict=True)
            self.gather_table(RequestTable(np.array(fields, np.int64), coefficients, shards, dtype))
        self._by_types.clear()
        self._shards.clear()
        self._held.clear()
        self._held_bytes = 0

    def gather_table(self, table: RequestTable) -> None:
        """Carry out requests that aren't queued. Their coefficients must all have one shape and one precision."""
        fields, coefficients, shards, dtype = table
        requests = fields.view(READ_REQUEST)[:, 0]
        precision = coefficients[0].dtype
        least, greatest = self._bounds
        # Where float32 holds what is stored, several windows can share one pass over it.
        shares_windows = len(coefficients[0]) > 1 and precision == np.float32
        with self._reading_ahead(requests, dtype.itemsize):
            failed = gather(
                requests,
                filler_for(dtype, precision, bool(requests["address"].all())),
                np.array(coefficients, np.float64),
                (float(least), float(greatest)),
                converter_for(precision, precision) if shares_windows else 0,
                self._origins,
                self._output.strides,
                self._output.destination,
            )
        if failed >= 0:
            shard = shards[failed]
            assert shard is not None  # Only a shard's index can lead nowhere.
            shard.check_length()
            raise DatasetError(f"{shard.path}: it is damaged (its index doesn't lead to a whole, readable chunk)")

    def _reading_ahead(self, requests: NDArray[Any], itemsize: int) -> AbstractContextManager[None]:
        if self._read_ahead is None:
            return nullcontext()
        return self._read_ahead.around(partial(ranges_of, requests, itemsize, self._origins))


def _strides_of(values: NDArray[Any]) -> Triple:
    """Return the bytes from one channel, plane and row to the next. NumPy's stride along an axis of 1 is arbitrary."""
    channels, depth, height, width = values.shape
    row = values.strides[2] if height > 1 else width * values.itemsize
    plane = values.strides[1] if depth > 1 else height * row
    return values.strides[0] if channels > 1 else 0, plane, row


def _has_plain_rows(values: NDArray[Any]) -> bool:
    """Whether (c, z, y, x) values lie in memory as a box does in a larger C-order array."""
    _, _, height, width = values.shape
    channel, plane, row = _strides_of(values)
    if channel < 0 or row < width * values.itemsize or plane < height * row:
        return False
    return values.strides[3] == values.itemsize and plane % row == 0
