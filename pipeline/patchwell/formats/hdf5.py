"""Reading HDF5, with the axes and voxel sizes that Fiji and ilastik record."""

import json
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.lazy import collector_paused, import_extra
from patchwell.core.space.geometry import ceil_div
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.arrays.regions import Region
from patchwell.formats.header import Header, UnreadableError, axis_letters, choose_array
from patchwell.fs.paths import Location, is_local

SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")

_COLLECTOR_LOCK = threading.RLock()
_HAS_HOLES = "parts of it were never written, and read as the fill value"


@dataclass(frozen=True, slots=True)
class Hdf5Array:
    """One dataset of an HDF5 file. The file is opened anew for each read."""

    path: Location
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    source_chunk: tuple[int, ...]

    def read(self, region: Region) -> NDArray[Any]:
        with _open(self.path) as file:
            dataset = file[self.name]
            # A process that streams from the file has read no header, and so has yet to load any plugin.
            _check_filters(import_extra("h5py", "hdf5"), dataset)
            return np.asarray(dataset[region])

    def as_raw(self) -> RawArray | None:
        """Return the same array as plain values in the file, or None unless it lies there in one piece."""
        h5py = import_extra("h5py", "hdf5")
        with _open(self.path) as file:
            dataset = file[self.name]
            is_plain = dataset.id.get_type() == h5py.h5t.py_create(self.dtype)
            if not is_plain or dataset.file != file or not dataset.id.get_storage_size():
                return None
            offset = dataset.id.get_offset()
        return None if offset is None else RawArray(self.path, offset, self.shape, self.dtype)


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe the dataset that `key` names, or else the only one that could be an image."""
    h5py = import_extra("h5py", "hdf5")
    with _open(path) as file:
        name = None if key is None else key.strip("/")
        if not name or not isinstance(file.get(name), h5py.Dataset):
            name = choose_array(_dataset_shapes(file), name)
        dataset = file[name]
        _check_filters(h5py, dataset)
        if is_local(path):
            _check_virtual_parts(dataset)
        elif dataset.is_virtual or dataset.external or dataset.file != file:
            raise UnreadableError("its array lies in other files, which HDF5 follows on a local disk only")

        shape = dataset.shape or ()
        array = Hdf5Array(path, name, shape, dataset.dtype, dataset.chunks or (1,) * len(shape))
        axes = _axes(dataset)
        named_steps = _element_sizes(dataset)
        if axes is None and len(named_steps) == len(shape) == 3:
            axes = "zyx"
        warnings = (_HAS_HOLES,) if _has_holes(dataset) else ()
        return [Header(array, axes, unit="um", warnings=warnings, named_steps=named_steps)]


@contextmanager
def _open(path: Location) -> Iterator[Any]:
    h5py = import_extra("h5py", "hdf5")
    if is_local(path):
        # A lock can't be had on many network and read-only file systems.
        with h5py.File(path, "r", locking=False) as file:
            yield file
    else:
        with _without_garbage_collection(), path.open("rb") as remote, h5py.File(remote, "r") as file:
            yield file


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Avoid a deadlock: h5py holds its lock while it waits for fsspec's thread, which needs it to free an object."""
    with _COLLECTOR_LOCK, collector_paused():
        yield


def _dataset_shapes(file: Any) -> dict[str, tuple[int, ...]]:
    shapes = {}

    def visit(name: str, node: Any) -> None:
        if hasattr(node, "shape"):
            shapes[name] = node.shape or ()

    file.visititems(visit)
    return shapes


def _check_filters(h5py: Any, dataset: Any) -> None:
    properties = dataset.id.get_create_plist()
    for number in range(properties.get_nfilters()):
        code = properties.get_filter(number)[0]
        if not h5py.h5z.filter_avail(code):
            with suppress(ImportError):
                import_module("hdf5plugin")  # It registers blosc, zstd and others.
        if not h5py.h5z.filter_avail(code):
            raise UnreadableError(f"it is compressed with HDF5 filter {code}: pip install hdf5plugin")


def _check_virtual_parts(dataset: Any) -> None:
    """Refuse a virtual dataset that has lost a part, since HDF5 would read the fill value in its place."""
    if not dataset.is_virtual:
        return
    holder = Path(dataset.file.filename)
    parts = {(part.file_name, part.dset_name) for part in dataset.virtual_sources()}
    for file_name, name in sorted(parts):
        # A pattern stands for as many parts as there are.
        is_pattern = "%b" in file_name + name
        if not is_pattern and not _part_exists(holder, file_name, name):
            raise UnreadableError(f"it is a virtual dataset, and its part {file_name}#{name} is missing")


def _part_exists(holder: Path, file_name: str, name: str) -> bool:
    candidates = [holder.parent / file_name, holder.parent / Path(file_name).name]
    if file_name == ".":
        candidates = [holder]
    for candidate in candidates:
        if candidate.is_file():
            with _open(candidate) as file:
                return name in file
    return False


def _has_holes(dataset: Any) -> bool:
    if dataset.is_virtual or dataset.external or not dataset.size:
        return False
    if dataset.chunks:
        return bool(dataset.id.get_num_chunks() < math.prod(map(ceil_div, dataset.shape, dataset.chunks)))
    return not dataset.id.get_storage_size()


def _axes(dataset: Any) -> str | None:
    names = []
    if "axistags" in dataset.attrs:  # ilastik writes these.
        names = [axis["key"] for axis in json.loads(dataset.attrs["axistags"])["axes"]]
    elif dataset.shape:
        names = [dimension.label for dimension in dataset.dims]
    return axis_letters(names) if len(names) == len(dataset.shape or ()) else None


def _element_sizes(dataset: Any) -> tuple[tuple[str, float], ...]:
    """Read the attribute in which Fiji and ilastik give the sizes along z, y and x, in micrometres."""
    sizes = np.ravel(dataset.attrs.get("element_size_um", [])).tolist()
    return tuple(zip("xyz", reversed(sizes), strict=False))
