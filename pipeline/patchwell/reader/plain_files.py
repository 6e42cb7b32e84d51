"""Reading an uncompressed source on a disk: through a mapping if there is room, and else in one compiled call."""

import math
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from patchwell.core.lazy import lazy_property
from patchwell.errors import DatasetError
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.arrays.regions import Region, region_shape
from patchwell.fs import system
from patchwell.fs.failures import reaching
from patchwell.fs.mapping import map_file
from patchwell.fs.open_files import OpenFile
from patchwell.fs.paths import is_local
from patchwell.reader.kernels.rows import read_rows
from patchwell.store.links.linked_file import LinkedFile

# A process can have only so many mappings, and a small file is read as quickly.
_LEAST_MAPPED_BYTES = 2**20


class Mapping:
    """A whole file in memory, for as long as any array views it. Its `address` is 0 if there was no room."""

    def __init__(self, file: OpenFile, max_mapped: int) -> None:
        length = file.length()
        self.address = map_file(self, file.descriptor, length, max_mapped)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (length,), "data": (self.address, True)}


# By each file's path and stamp. The packs of one stack share its mapping.
Mappings = WeakValueDictionary[tuple[object, str], Mapping]


class PlainFile:
    """A `BlockArray` that checks no values as it reads. The caller checks its stamp before and after using them."""

    def __init__(self, linked: LinkedFile, max_mapped: int, mappings: Mappings) -> None:
        assert isinstance(linked.array, RawArray)
        self.shape = linked.shape
        self.dtype = linked.array.dtype
        self.source_chunk = linked.source_chunk
        self._linked = linked
        self._raw = linked.array
        self._max_mapped = max_mapped
        self._mappings = mappings
        self._strides = [self.dtype.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        self._checked_state: tuple[int, ...] | None = None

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

    def _state(self) -> tuple[int, ...] | None:
        path = self._linked.path
        assert is_local(path)
        try:
            status = path.stat()
            return status.st_size, status.st_mtime_ns, system.change_time(path, status), status.st_ino
        except OSError:  # The linked file puts it into words.
            return None

    def read(self, region: Region) -> NDArray[Any]:
        """Read a region. If the file is mapped, the result is a view of it."""
        if self._mapped is not None:
            return self._mapped[region]
        out = np.empty(region_shape(region), self.dtype)
        # A row runs along the last axis that is cropped, and spans those behind it.
        row_axis = max((axis for axis, length in enumerate(out.shape) if length != self.shape[axis]), default=0)
        row_bytes = out.shape[row_axis] * self._strides[row_axis]
        rows = out.shape[row_axis - 1] if row_axis else 1
        row_stride = self._strides[row_axis - 1] if row_axis else row_bytes
        first = self._raw.offset + sum(span.start * stride for span, stride in zip(region, self._strides, strict=True))
        starts = np.array([first], np.int64)
        for axis in range(row_axis - 1):
            starts = np.add.outer(starts, np.arange(out.shape[axis]) * self._strides[axis]).ravel()
        file = self._open()
        if not read_rows(file.descriptor, starts, row_stride, out.view(np.uint8).reshape(len(starts), rows, row_bytes)):
            self.check_stamp()
            raise DatasetError(f"{self._linked.path}: it can't be read to the end of its array")
        return out

    @lazy_property
    def _mapped(self) -> NDArray[Any] | None:
        if not _LEAST_MAPPED_BYTES <= self._raw.end <= self._max_mapped:
            return None
        key = (self._linked.path, self._linked.stamp)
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
