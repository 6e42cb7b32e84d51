"""Reading what the patch index counts: a mask's class ids, or an image's foreground."""

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Booleans, Floats, Integers
from patchwell.core.lazy import lazy_property
from patchwell.core.space.geometry import Box
from patchwell.reader.stored_boxes import StoredBoxes
from patchwell.reader.voxel_reader import VoxelReader
from patchwell.store.parts.item_record import ItemFlag
from patchwell.store.parts.part import Part

# The boxes of a source's chunk follow each other, so few chunks need keeping.
_DECODED_BYTES = 2**23


class ValueReader:
    """Reads any part, one item at a time."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._reader = VoxelReader(max_decoded=_DECODED_BYTES)

    def class_ids(self, row: int, box: Box) -> NDArray[np.int32]:
        """Read a box of a mask as (z, y, x)."""
        return self._reader.class_ids(self._part, row, box)

    def foreground(self, rows: range, box: Box) -> Booleans:
        """Mark the foreground in a box of each of these items, as (item, z, y, x)."""
        part = self._part
        (row,) = rows
        is_dark = bool(part.flags[row] & ItemFlag.DARK_FOREGROUND)
        return mark_foreground(self._reader.values(part, row, box), part.thresholds[row], is_dark)[None]


class CodeReader:
    """Gives the same for a part that `has_plain_codes`, without turning them into values, and many items at a time."""

    def __init__(self, part: Part, number: int) -> None:
        self._part = part
        self._boxes = StoredBoxes(part, number)

    def class_ids(self, row: int, box: Box) -> NDArray[np.int32]:
        codes = np.asarray(self._part.storage.arranged(self._boxes.chunks(range(row, row + 1), box), box.shape)[0])
        table = self._part.code_table(row)
        return codes.astype(np.int32) if table is None else table.class_ids.take(codes, mode="clip")

    def foreground(self, rows: range, box: Box) -> Booleans:
        codes = self._boxes.chunks(rows, box)
        some = slice(rows.start, rows.stop)
        first_codes = self._first_upper_codes[some]
        greatest = np.iinfo(codes.dtype).max
        marks = codes >= np.minimum(first_codes, greatest).astype(codes.dtype)[..., None]
        marks[first_codes > greatest] = False
        marks[self._are_dark[some]] ^= True
        in_any_channel = np.asarray(marks.any(axis=1)) if marks.shape[1] > 1 else marks
        return self._part.storage.arranged(in_any_channel, box.shape)

    @lazy_property
    def _are_dark(self) -> Booleans:
        return np.asarray((self._part.flags & ItemFlag.DARK_FOREGROUND.value) != 0)

    @lazy_property
    def _first_upper_codes(self) -> Integers:
        """For each item and channel, the first code that is bright foreground, or that is no dark foreground.

        Values never fall as codes rise. So this is found by bisection, with the very values that a reader gives.
        """
        part = self._part
        thresholds = part.thresholds.astype(np.float32)
        # A dark foreground leaves out the threshold itself, as a bright one does.
        bounds = np.where(self._are_dark[:, None], np.nextafter(thresholds, np.float32(-np.inf)), thresholds)
        limits = np.iinfo(part.storage.dtype)
        first_codes = np.full(thresholds.shape, limits.min, np.int64)
        for bit in range(limits.bits, -1, -1):
            with np.errstate(over="ignore"):
                values = ((first_codes + 2**bit - 1) * part.encoding.scale + part.encoding.offset).astype(np.float32)
            first_codes[values <= bounds] += 2**bit
        return first_codes


def mark_foreground(values: NDArray[np.float32], thresholds: Floats, is_dark: bool) -> Booleans:
    """Mark the voxels of a (c, z, y, x) box in which any channel is above its threshold, or below if that is dark."""
    bounds = thresholds.astype(np.float32)[:, None, None, None]
    return np.asarray((values < bounds if is_dark else values > bounds).any(axis=0))
