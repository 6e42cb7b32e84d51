"""Blocks: the pieces of a source's array that each have a checksum, and that are decoded and cached as a whole."""

import itertools
import math
import operator
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchwell.core.space.geometry import ceil_div
from patchwell.formats.arrays.regions import Region, piece_shape, region_start, relative_to
from patchwell.formats.header import BlockArray
from patchwell.formats.in_place.zarr_chunks import Cell, ZarrChunks

# In place of the checksum of a block that couldn't be read, and that no item lies in.
UNREADABLE = 0

# Rows and tiny chunks are joined into blocks of about this size.
_JOINED_BYTES = 2**16
# What Python takes for a cached block, beside its values.
_ENTRY_BYTES = 500


@dataclass(frozen=True)
class BlockGrid:
    """How an array of some shape is cut into blocks. Those at its far edges are cut short."""

    shape: tuple[int, ...]
    block: tuple[int, ...]

    @classmethod
    def of(cls, array: BlockArray) -> Self:
        """Choose blocks of whole source chunks."""
        if isinstance(array, ZarrChunks):  # Each chunk costs a file or a request, so joining them gains nothing.
            return cls(array.shape, array.source_chunk)
        block = piece_shape(array.source_chunk, array.shape, _JOINED_BYTES // array.dtype.itemsize)
        return cls(array.shape, tuple(block))

    def cells_of(self, region: Region) -> Region:
        """Turn a region of the array into the region of the grid that covers it."""
        pairs = zip(region, self.block, strict=True)
        return tuple(slice(span.start // side, ceil_div(span.stop, side)) for span, side in pairs)

    def region_of(self, cells: Region) -> Region:
        """Turn a region of the grid into the region of the array that its blocks hold."""
        axes = zip(cells, self.block, self.shape, strict=True)
        return tuple(slice(span.start * side, min(span.stop * side, length)) for span, side, length in axes)

    def sides(self, cell: Cell) -> tuple[int, ...]:
        """Return the shape of one block."""
        axes = zip(cell, self.block, self.shape, strict=True)
        return tuple(min(side, length - index * side) for index, side, length in axes)

    def corner(self, cell: Cell) -> tuple[int, ...]:
        """Return where one block starts in the array."""
        return tuple(map(operator.mul, cell, self.block))

    def padded(self, block: NDArray[Any]) -> NDArray[Any]:
        """Return a block in the shape that all would have, were none cut short."""
        if block.shape == self.block:
            return block
        padded = np.zeros(self.block, block.dtype)
        padded[tuple(map(slice, block.shape))] = block
        return padded

    def piece(self, values: int) -> list[int]:
        """Return the shape, in blocks, of a piece of the grid that holds about this many values."""
        counts = list(map(ceil_div, self.shape, self.block))
        return piece_shape([1] * len(counts), counts, values // math.prod(self.block))

    def read(self, array: BlockArray, cells: Sequence[Cell]) -> Iterator[NDArray[Any]]:
        """Yield the values of some blocks, each contiguous and little-endian."""
        dtype = array.dtype.newbyteorder("<")
        if isinstance(array, ZarrChunks):
            for cell, chunk in zip(cells, array.read_chunks(cells), strict=True):
                yield np.ascontiguousarray(chunk[tuple(map(slice, self.sides(cell)))], dtype)
            return
        # One read opens the file once, and at a URL asks for its ranges together.
        hull = self.region_of(tuple(slice(min(indices), max(indices) + 1) for indices in zip(*cells, strict=True)))
        values = array.read(hull)
        for cell in cells:
            region = self.region_of(cell_region(cell))
            yield np.array(values[relative_to(region, region_start(hull))], dtype, order="C")


def cell_region(cell: Cell) -> Region:
    """Return the region of a grid that is one cell."""
    return tuple(slice(index, index + 1) for index in cell)


def each_cell(cells: Region) -> list[Cell]:
    """List the cells in a region of a grid, in C order."""
    return list(itertools.product(*(range(span.start, span.stop) for span in cells)))


def checksum(block: NDArray[Any]) -> int:
    """Return the checksum of a block as `BlockGrid.read` gives it."""
    return xxhash.xxh3_64_intdigest(block.reshape(-1).view(np.uint8).data) or UNREADABLE + 1


class DecodedBlocks:
    """The blocks that were used last. It holds no lock, so threads can share it and a fork can inherit it.

    Args:
        most_bytes: The bound on their size. Those that one read has just decoded stay even beyond it, since the next
            read often wants the same.
    """

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.held_bytes = 0
        # The least recently used comes first.
        self._blocks = OrderedDict[Hashable, NDArray[Any]]()

    def get(self, key: Hashable) -> NDArray[Any] | None:
        """Return a block, or None if it isn't held."""
        try:
            self._blocks.move_to_end(key)
            return self._blocks[key]
        except KeyError:
            return None

    def make_room(self, size: int) -> None:
        """Let go of the least recently used blocks, until so many more bytes fit or none is left."""
        with suppress(KeyError):
            while self.held_bytes + size > self.most_bytes:
                _, oldest = self._blocks.popitem(last=False)
                self.held_bytes -= oldest.nbytes + _ENTRY_BYTES

    def put(self, blocks: Mapping[Hashable, NDArray[Any]]) -> None:
        """Keep blocks. They are shared from now on, and so become read-only."""
        self.make_room(sum(block.nbytes + _ENTRY_BYTES for block in blocks.values()))
        for key, block in blocks.items():
            block.flags.writeable = False
            if self._blocks.setdefault(key, block) is block:
                self.held_bytes += block.nbytes + _ENTRY_BYTES
