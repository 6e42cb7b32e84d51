"""Reading an uncompressed source on a disk, in the quickest of three ways that is open.

1. A file that fits within `max_mapped` stays mapped, and a box is a view of it.
2. Any other is mapped for as long as one box takes, and only a window of its pages is in memory at a time.
3. Its rows are read, if that takes few calls or if nothing may be mapped.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Integers
from patchwell.errors import DatasetError
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.arrays.regions import Region, region_shape
from patchwell.fs import system
from patchwell.fs.failures import reaching
from patchwell.fs.mapping import map_file
from patchwell.fs.open_files import OpenFile, ReadAhead
from patchwell.fs.paths import is_local
from patchwell.reader.kernels.rows import copy_rows, read_rows
from patchwell.store.links.linked_file import LinkedFile

# A process can have only so many mappings, and a small file is read as quickly.
_LEAST_MAPPED_BYTES = 2**20
# Mapping the pages between rows that are further apart takes longer than a system call for each row.
_MOST_MAPPED_STRIDE = 2**15


class _State(NamedTuple):
    """What changes when a file is replaced or touched in any way."""

    size: int
    modified: int
    changed: int
    inode: int


class Mapping:
    """A whole file in memory, for as long as any array views it. Its `address` is 0 if there was no room."""

    def __init__(self, file: OpenFile, max_mapped: int) -> None:
        length = file.length()
        self.address = map_file(self, file.descriptor, length, max_mapped)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (length,), "data": (self.address, True)}


# By each file's path and state. The packs of one stack share its mapping.
Mappings = WeakValueDictionary[tuple[object, _State | None], Mapping]


class _Rows(NamedTuple):
    """Where a region lies in its file: as planes, each of which has so many rows of so many bytes."""

    # The offset of each plane's first row.
    starts: Integers
    rows: int
    row_bytes: int
    # How many bytes each row starts after the one before.
    row_stride: int

    @property
    def plane_bytes(self) -> int:
        """From the start of a plane's first row to the end of its last."""
        return (self.rows - 1) * self.row_stride + self.row_bytes

    @property
    def end(self) -> int:
        """The offset after the last byte."""
        return int(self.starts[-1]) + self.plane_bytes

    @property
    def is_worth_mapping(self) -> bool:
        """Whether reading them would mostly copy the gaps between them, or take a call for each of many."""
        are_scattered = 2 * self.row_bytes <= self.row_stride <= _MOST_MAPPED_STRIDE
        return are_scattered and len(self.starts) * self.plane_bytes >= _LEAST_MAPPED_BYTES

    def ranges(self, descriptor: int) -> Iterator[tuple[int, int, int]]:
        """Yield the (descriptor, start, length) of each plane, with its gaps."""
        for start in self.starts.tolist():
            yield descriptor, start, self.plane_bytes


class PlainFile:
    """A `BlockArray` that checks no values as it reads. The caller checks its stamp before and after using them."""

    def __init__(self, linked: LinkedFile, max_mapped: int, mappings: Mappings, read_ahead: ReadAhead) -> None:
        assert isinstance(linked.array, RawArray)
        self.shape = linked.shape
        self.dtype = linked.array.dtype
        self.source_chunk = linked.source_chunk
        self._linked = linked
        self._raw = linked.array
        self._max_mapped = max_mapped
        self._mappings = mappings
        self._read_ahead = read_ahead
        self._strides = [self.dtype.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        self._checked_state: _State | None = None
        # The state in which mapping the whole file was last tried, and its array if that worked.
        self._whole: tuple[_State | None, NDArray[Any] | None] = (None, None)

    def check_stamp(self) -> None:
        """Make sure that the file is the one that was measured.

        Files of one shape that came out of one archive have the same size and time. So a few blocks are compared too:
        at first, and whenever the file has been replaced or touched.
        """
        state = self._state()
        if state is None or state != self._checked_state:
            self._linked.check_stamp()
            self._linked.spot_check()
            self._checked_state = state

    def _state(self) -> _State | None:
        path = self._linked.path
        assert is_local(path)
        try:
            status = path.stat()
            return _State(status.st_size, status.st_mtime_ns, system.change_time(path, status), status.st_ino)
        except OSError:  # The linked file puts it into words.
            return None

    def read(self, region: Region) -> NDArray[Any]:
        """Read a region. If the whole file is mapped, the result is a read-only view of it."""
        whole = self._mapped()
        if whole is not None:
            return whole[region]
        out = np.empty(region_shape(region), self.dtype)
        rows = self._rows_of(region)
        out_rows = out.view(np.uint8).reshape(len(rows.starts), rows.rows, rows.row_bytes)
        file = self._open()
        if self._max_mapped and rows.is_worth_mapping and self._copy_through_mapping(file, rows, out_rows):
            return out
        if not read_rows(file.descriptor, rows.starts, rows.row_stride, out_rows):
            self.check_stamp()
            raise DatasetError(f"{self._linked.path}: it can't be read to the end of its array")
        return out

    def _rows_of(self, region: Region) -> _Rows:
        shape = region_shape(region)
        # A row runs along the last axis that is cropped, and spans those behind it.
        row_axis = max((axis for axis, length in enumerate(shape) if length != self.shape[axis]), default=0)
        row_bytes = shape[row_axis] * self._strides[row_axis]
        first = self._raw.offset + sum(span.start * stride for span, stride in zip(region, self._strides, strict=True))
        starts = np.array([first], np.int64)
        if row_axis == 0:
            return _Rows(starts, 1, row_bytes, row_bytes)
        for axis in range(row_axis - 1):
            starts = np.add.outer(starts, np.arange(shape[axis]) * self._strides[axis]).ravel()
        return _Rows(starts, shape[row_axis - 1], row_bytes, self._strides[row_axis - 1])

    def _copy_through_mapping(self, file: OpenFile, rows: _Rows, out: NDArray[np.uint8]) -> bool:
        """Returns False if the file is too short, or the system won't map it."""
        try:
            if file.length() < rows.end:
                return False
            address, unmap = system.map_for_reading(file.descriptor, rows.end)
        except OSError:
            return False
        try:
            with self._read_ahead.around(partial(rows.ranges, file.descriptor)):
                copy_rows(address, rows.starts, rows.row_stride, out)
        finally:
            unmap()
        return True

    def _mapped(self) -> NDArray[Any] | None:
        """Return the whole array, if the file can stay mapped.

        A mapping follows the file that was opened, wherever that is moved, while checks follow the path. So it serves
        only for the state that was checked.
        """
        state = self._checked_state
        tried_state, values = self._whole
        if tried_state != state:
            # The old mapping may be taking the room.
            values = None
            self._whole = (None, None)
            values = self._map_whole(state)
            self._whole = (state, values)
        return values

    def _map_whole(self, state: _State | None) -> NDArray[Any] | None:
        if not _LEAST_MAPPED_BYTES <= self._raw.end <= self._max_mapped:
            return None
        key = (self._linked.path, state)
        mapping = self._mappings.get(key) or Mapping(self._open(), self._max_mapped)
        if not mapping.address:
            return None
        self._mappings[key] = mapping
        values = np.asarray(mapping)[self._raw.offset : self._raw.end]
        if len(values) != self._raw.nbytes:
            raise self._linked.changed("it ends before its array does")
        return values.view(self.dtype).reshape(self.shape)

    def _open(self) -> OpenFile:
        """No file stays open, since a dataset may have more sources than a process has descriptors."""
        path = self._linked.path
        assert is_local(path)
        with reaching(path, error_type=DatasetError):
            return OpenFile(path)
