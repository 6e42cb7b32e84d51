"""Reading the boxes of linked parts from their sources.

A box comes from its source as a NumPy array. That is a view of the file, if it is mapped. The kernel that reads shards
then takes it as a chunk in memory, so that a sample is the same whether or not its voxels were copied.
"""

from collections import OrderedDict
from contextlib import suppress

from patchwell.core.space.geometry import Box
from patchwell.errors import DatasetError
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.header import BlockArray
from patchwell.formats.in_place.trees import leaf_regions
from patchwell.fs.paths import is_local
from patchwell.reader.plain_files import Mappings, PlainFile
from patchwell.reader.read_requests import Coefficients, ReadRequests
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
        max_mapped: A file is mapped only if the process then maps no more bytes than this.
        max_decoded: The most bytes of decoded blocks to keep.
    """

    def __init__(self, max_mapped: int, max_decoded: int) -> None:
        self._max_mapped = max_mapped
        self._mappings = Mappings()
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
            requests.add_values(linked.read(region, box), part.storage.dtype, box_number, box.start, coefficients)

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
            return PlainFile(file, self._max_mapped, self._mappings)
        return file
