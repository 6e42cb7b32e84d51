"""Reading the boxes of linked parts from their sources.

The kernel that reads shards takes them as chunks in memory, so that a sample is the same whether or not its voxels were
copied. Those chunks are a view of a mapped file, or cached blocks. Other layouts are first copied into a plain box.
"""

import itertools
from collections import OrderedDict
from contextlib import suppress

import numpy as np

from patchwell.core.space.geometry import Box, triple
from patchwell.errors import DatasetError
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.arrays.regions import Region, region_shape
from patchwell.formats.header import BlockArray
from patchwell.formats.in_place.trees import leaf_regions
from patchwell.fs.open_files import ReadAhead
from patchwell.fs.paths import is_local
from patchwell.reader.plain_files import Mappings, PlainFile
from patchwell.reader.read_requests import Coefficients, MemoryChunks, ReadRequests
from patchwell.store.links.blocks import DecodedBlocks
from patchwell.store.links.linked_file import LinkedFile
from patchwell.store.links.table import LinkedArray, Links
from patchwell.store.parts.part import Part

_MOST_ARRAYS = 4096

# The files that one read has used.
UsedFiles = set[LinkedFile | PlainFile]


class LinkedReader:
    """Keeps the arrays, the mappings and the decoded blocks that it last used. It holds no lock and no open file.

    Args:
        max_mapped: A file stays mapped only if the process then maps no more bytes than this.
        max_decoded: The most bytes of decoded blocks to keep.
    """

    def __init__(self, max_mapped: int, max_decoded: int) -> None:
        self._max_mapped = max_mapped
        self._mappings = Mappings()
        self._read_ahead = ReadAhead()
        self.blocks = DecodedBlocks(max_decoded)
        # The least recently used comes first.
        self._arrays = OrderedDict[tuple[Links, int], LinkedArray]()

    def enqueue(
        self, requests: ReadRequests, part: Part, row: int, boxes: range, coefficients: Coefficients, used: UsedFiles
    ) -> None:
        """Queue some boxes of one item. Once they are gathered, the caller checks the stamp of each `used` file."""
        assert part.links is not None
        number, position = part.links.place(row)
        linked = self._array(part.links, number)
        whole = Box((0, 0, 0), part.extent(row))
        spatial = "zyx"[-part.storage.ndim :]
        for box_number in boxes:
            box = requests.box(box_number).overlap(whole)
            if box is None:
                continue
            region = linked.region(position, box)
            fits = all(span.stop <= length for span, length in zip(region, linked.array.shape, strict=True))
            if not fits or linked.channels != part.storage.channels:
                raise DatasetError(f"{part.folder}: it is damaged (its items don't fit their sources)")
            for file, _ in leaf_regions(linked.array, region):
                assert isinstance(file, LinkedFile | PlainFile)
                if file not in used:
                    # Touching a page of a file that has since shrunk would kill the process.
                    file.check_stamp()
                    used.add(file)
            dtype = part.storage.dtype
            array = linked.array
            if isinstance(array, LinkedFile) and array.dtype == dtype and linked.letters.endswith(spatial):
                requests.add_chunks(_as_chunks(array, region, len(spatial)), box_number, coefficients)
            else:
                requests.add_values(linked.read(region, box), dtype, box_number, box.start, coefficients)

    def _array(self, links: Links, number: int) -> LinkedArray:
        key = (links, number)
        with suppress(KeyError):
            self._arrays.move_to_end(key)
            return self._arrays[key]
        with suppress(KeyError):  # Another thread may empty it meanwhile.
            while len(self._arrays) >= _MOST_ARRAYS:
                self._arrays.popitem(last=False)
        return self._arrays.setdefault(key, links.open(number, self.blocks, self._quickest))

    def _quickest(self, file: LinkedFile) -> BlockArray:
        if isinstance(file.array, RawArray) and is_local(file.path):
            return PlainFile(file, self._max_mapped, self._mappings, self._read_ahead)
        return file


def _as_chunks(file: LinkedFile, region: Region, ndim: int) -> MemoryChunks:
    """Find the decoded blocks of a region whose last `ndim` axes are (z,) y and x. Each channel of one is a chunk."""
    cells, blocks = file.blocks(region)
    sides = file.source_chunk
    addresses = np.array([block.ctypes.data for block in blocks]).reshape(*region_shape(cells[:-ndim]), -1)
    # Of the axes in front, only that of the channels has more than one position in the region.
    by_channel = []
    for position in itertools.product(*(range(span.start, span.stop) for span in region[:-ndim])):
        cell = tuple(index // side - span.start for index, side, span in zip(position, sides, cells, strict=False))
        offset = sum(index % side * step for index, side, step in zip(position, sides, blocks[0].strides, strict=False))
        by_channel.append(addresses[cell] + offset)
    start = [span.start * side for span, side in zip(cells[-ndim:], sides[-ndim:], strict=True)]
    shape = [span.stop - first for span, first in zip(region[-ndim:], start, strict=True)]
    covered = Box(triple(start, z=0), triple(shape))
    return MemoryChunks(blocks, file.dtype, np.array(by_channel), triple(sides[-ndim:]), covered)
