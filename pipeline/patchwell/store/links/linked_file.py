"""The array of one source file, read so that it gives the values that were measured or else an error."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.lazy import MissingExtraError, lazy_property
from patchwell.errors import DatasetError, PatchwellError, is_passing
from patchwell.formats.arrays.regions import Region, cut, region_shape, region_start, relative_to
from patchwell.formats.header import PIECE_BYTES
from patchwell.formats.in_place.restoring import path_of, restore_leaf, stamped_file
from patchwell.formats.in_place.trees import Description, integers
from patchwell.formats.in_place.zarr_chunks import Cell
from patchwell.fs.failures import reaching, reading
from patchwell.fs.fingerprint import file_stamp
from patchwell.fs.paths import is_local
from patchwell.fs.retrying import retried
from patchwell.store.links.blocks import UNREADABLE, BlockGrid, DecodedBlocks, cell_region, checksum, each_cell

_CURE = "the dataset was prepared with copy=False and has no voxels of its own"


class LinkedFile:
    """A `BlockArray` whose every block is checked as it is decoded. Its methods raise `DatasetError`.

    Args:
        description: What `describe_leaf` gave, and the entries that `table.link_columns` adds.
        read_checksums: Gives the part's column of checksums.
        cache: Where decoded blocks are kept.

    Attributes:
        array: The file's array, which nothing checks.
        path: The file, or the zarr folder.
        stamp: The size and the revision that the file had.
    """

    def __init__(
        self, description: Description, read_checksums: Callable[[], NDArray[np.uint64]], cache: DecodedBlocks
    ) -> None:
        self.array = restore_leaf(description)
        self.shape = self.array.shape
        self.dtype = self.array.dtype.newbyteorder("<")
        self.path = path_of(description)
        self._name = str(self.path)  # It is quicker to hash.
        self.stamp = str(description["stamp"])
        self._stamped = stamped_file(description)
        self._grid = BlockGrid(self.shape, integers(description["block"]))
        self.source_chunk = self._grid.block
        if len(self.source_chunk) != len(self.shape) or min(self.source_chunk + self.shape) < 1:
            raise ValueError("its shapes don't agree")
        # The blocks that have checksums, and the row at which those start.
        self._cells = tuple(slice(*integers(span)) for span in description["cells"])
        self._first_checksum = int(description["first_checksum"])
        self._read_checksums = read_checksums
        self._cache = cache
        self._was_checked = False

    @lazy_property
    def _checksums(self) -> NDArray[np.uint64]:
        shape = region_shape(self._cells)
        with reading(self.path):
            return self._read_checksums()[self._first_checksum :][: math.prod(shape)].reshape(shape)

    def check_stamp(self) -> None:
        """Make sure that the file has the size and the time that it had. At a URL, only the first call asks."""
        if is_local(self._stamped):
            self._compare_stamp()
        elif not self._was_checked:
            retried(self._compare_stamp)
            self._was_checked = True

    def _compare_stamp(self) -> None:
        try:
            stamp = file_stamp(self._stamped)
        except (FileNotFoundError, NotADirectoryError):
            raise DatasetError(f"{self.path}: this source is gone, and {_CURE}; put it back") from None
        except OSError:
            with reaching(self.path, error_type=DatasetError):
                raise
        if stamp != self.stamp:
            raise self.changed("its size or its time differs")

    def changed(self, sign: str, commands: str = "`patchwell prepare`") -> DatasetError:
        """Make the error for a source that is no longer what was measured."""
        return DatasetError(
            f"{self.path}: this source has changed ({sign}), and {_CURE}; run {commands} again, and open the "
            "dataset anew"
        )

    def read(self, region: Region) -> NDArray[Any]:
        """Read a region. The result may be a view of a cached block, and is then read-only."""
        cells, blocks = self.blocks(region)
        if len(blocks) == 1:
            return blocks[0][relative_to(region, region_start(self._grid.region_of(cells)))]
        out = np.empty(region_shape(region), self.dtype)
        corner = region_start(region)
        for piece, block in zip(cut(region, self.source_chunk), blocks, strict=True):
            block_corner = [span.start // side * side for span, side in zip(piece, self.source_chunk, strict=True)]
            out[relative_to(piece, corner)] = block[relative_to(piece, block_corner)]
        return out

    def check_voxels(self, report_progress: Callable[[int], None]) -> None:
        """Read every block that has a checksum, and compare the two."""
        self.check_stamp()
        for piece in cut(self._cells, self._grid.piece(PIECE_BYTES // self.dtype.itemsize)):
            expected = self._expected(piece)
            cells = each_cell(piece)
            # One read would span the blocks that were never readable.
            if UNREADABLE in expected:
                blocks = [block for cell in cells for block in self._checked_alone(cell)]
            else:
                blocks = self._decode(cells, expected)
            report_progress(sum(block.nbytes for block in blocks))

    def spot_check(self) -> None:
        """Compare the first, a middle and the last block with their checksums, which tells one file from another."""
        first = region_start(self._cells)
        middle = tuple((span.start + span.stop) // 2 for span in self._cells)
        last = tuple(span.stop - 1 for span in self._cells)
        for cell in sorted({first, middle, last}):
            self._checked_alone(cell)

    def _checked_alone(self, cell: Cell) -> list[NDArray[Any]]:
        """Read and check one block. The list is empty if the block was never readable."""
        expected = self._expected(cell_region(cell))
        return [] if UNREADABLE in expected else self._decode([cell], expected)

    def _expected(self, cells: Region) -> list[int]:
        checksums = self._checksums[relative_to(cells, region_start(self._cells))]
        if checksums.shape != region_shape(cells):
            raise DatasetError(f"{self.path}: the dataset is damaged (it lacks checksums of this source)")
        return list(checksums.ravel().tolist())

    def blocks(self, region: Region) -> tuple[Region, list[NDArray[Any]]]:
        """Return the region of the grid that covers a region, and its blocks: in C order, and padded to one shape."""
        cells = self._grid.cells_of(region)
        expected = self._expected(cells)
        listed = each_cell(cells)
        keys: list[Hashable] = [
            (cell, digest, self._name, self.source_chunk) for cell, digest in zip(listed, expected, strict=True)
        ]
        found = {key: block for key in keys if (block := self._cache.get(key)) is not None}
        missing = [number for number, key in enumerate(keys) if key not in found]
        if missing:
            self._cache.make_room(len(missing) * math.prod(self.source_chunk) * self.dtype.itemsize)
            decoded = self._decode([listed[number] for number in missing], [expected[number] for number in missing])
            new_blocks = dict(zip([keys[number] for number in missing], map(self._grid.padded, decoded), strict=True))
            self._cache.put(new_blocks)
            found |= new_blocks
        return cells, [found[key] for key in keys]

    def _decode(self, cells: Sequence[Cell], expected: Sequence[int]) -> list[NDArray[Any]]:
        read = partial(self._read_unchecked, cells)
        blocks = read() if is_local(self.path) else retried(read)
        for cell, block, digest in zip(cells, blocks, expected, strict=True):
            if checksum(block) != digest:
                raise self._changed_within(f"the values from {self._grid.corner(cell)} on differ")
        return blocks

    def _read_unchecked(self, cells: Sequence[Cell]) -> list[NDArray[Any]]:
        try:
            return list(self._grid.read(self.array, cells))
        except (MemoryError, PatchwellError):
            raise
        except MissingExtraError as error:
            raise DatasetError(f"{self.path}: {error}") from None
        except Exception as error:  # Decoders raise nearly every type on damaged data.
            if isinstance(error, OSError) and (is_passing(error) or isinstance(error, PermissionError)):
                with reaching(self.path, error_type=DatasetError):
                    raise
            raise self._changed_within(f"it can't be decoded: {error}") from None

    def _changed_within(self, sign: str) -> DatasetError:
        """Make the error for a block that is no longer what was measured."""
        self._compare_stamp()  # That it is gone is the more useful thing to say.
        if self._stamped != self.path:  # A run looks at the time of each of a zarr's chunks.
            return self.changed(sign)
        # The file's size and time are as they were, so a run by itself would see nothing to do.
        return self.changed(sign, "`patchwell verify` and then `patchwell prepare`")
