"""Describing the array of one file, or saying why it can't be read where it lies."""

import math

from patchwell.core.units import format_bytes
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.arrays.views import View, nested_stacks, with_leaves
from patchwell.formats.hdf5 import Hdf5Array
from patchwell.formats.header import BlockArray, UnreadableError
from patchwell.formats.in_place.trees import Description
from patchwell.formats.in_place.zarr_chunks import ZarrChunks, read_metadata
from patchwell.formats.tiff.file_sets import PlaneArray
from patchwell.formats.tiff.pages import PagedArray
from patchwell.formats.zarr.image import ChunkedArray

# A patch costs the decoding of every chunk that it touches.
_MOST_CHUNK_BYTES = 2**28


def in_known_views(array: BlockArray) -> BlockArray:
    """Return the same array, with the planes of a multi-file OME-TIFF as the stacks that `describe_tree` knows."""
    return with_leaves(array, PlaneArray, _as_stacks)


def _as_stacks(array: PlaneArray) -> BlockArray:
    return nested_stacks(array.planes, ["a plane"] * len(array.planes), array.leading_shape, array.dtype)


def describe_leaf(array: BlockArray) -> Description:
    """Describe the array of one file. Raises `UnreadableError`, with the reason, unless it can be read by region."""
    chunk_bytes = math.prod(array.source_chunk) * array.dtype.itemsize
    if chunk_bytes > _MOST_CHUNK_BYTES:
        raise UnreadableError(f"it is decoded in pieces of {format_bytes(chunk_bytes)}, however little is wanted")
    if isinstance(array, Hdf5Array):
        array = array.as_raw() or array

    if isinstance(array, RawArray):
        if array.compression:
            raise UnreadableError("it is compressed as a whole, and so can only be read from its start")
        details: Description = {"form": "raw", "offset": int(array.offset)}
    elif isinstance(array, Hdf5Array):
        details = {"form": "hdf5", "name": array.name, "chunk": list(array.source_chunk)}
    elif isinstance(array, ChunkedArray):
        details = {"form": "zarr", "metadata": ZarrChunks(array.path, read_metadata(array.path)).metadata}
    elif isinstance(array, PagedArray):
        details = _tiff_details(array)
    elif isinstance(array, View):
        raise UnreadableError("its values are worked out from those that the file holds")
    else:
        raise UnreadableError("only zarr, HDF5, TIFF and uncompressed arrays such as MRC are read by region")
    return details | {"path": str(array.path), "shape": list(map(int, array.shape)), "dtype": array.dtype.str}


def _tiff_details(array: PagedArray) -> Description:
    return {
        "form": "tiff",
        "page": list(map(int, array.page_shape)),
        "segment": list(map(int, array.segment_shape)),
        "keyframes": list(map(int, array.keyframe_offsets)),
        "ranges": [ranges.ravel().tolist() for ranges in array.segment_ranges],
        "lossy": array.lossy,
    }
