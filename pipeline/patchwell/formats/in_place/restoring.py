"""Making the array of one file from its description. Nothing is opened until the array is read."""

from pathlib import Path

import numpy as np

from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.hdf5 import Hdf5Array
from patchwell.formats.header import BlockArray
from patchwell.formats.in_place.trees import Description, integers, real_type
from patchwell.formats.in_place.zarr_chunks import ZarrChunks, metadata_name
from patchwell.fs.paths import Location
from patchwell.fs.url import Url, is_url


def restore_leaf(description: Description) -> BlockArray:
    """Undo `describe_leaf`. Raises `LookupError`, `TypeError` or `ValueError` for a description that makes no sense."""
    path = path_of(description)
    shape = integers(description["shape"])
    dtype = real_type(description["dtype"])
    match description["form"]:
        case "raw":
            return RawArray(path, int(description["offset"]), shape, dtype)
        case "hdf5":
            return Hdf5Array(path, str(description["name"]), shape, dtype, integers(description["chunk"]))
        case "zarr":
            return ZarrChunks(path, description["metadata"])
        case "tiff":
            from patchwell.formats.tiff.pages import PagedArray  # Only a TIFF source needs tifffile.

            return PagedArray(
                path,
                shape,
                dtype,
                page_shape=integers(description["page"]),
                segment_shape=integers(description["segment"]),
                keyframe_offsets=list(integers(description["keyframes"])),
                revision=description.get("stamp"),
                segment_ranges=[np.array(ranges, np.int64).reshape(-1, 2) for ranges in description["ranges"]],
                lossy=bool(description["lossy"]),
            )
    raise ValueError("it names a source of no known form")


def path_of(description: Description) -> Location:
    """Return the file or the zarr folder that holds a described array."""
    text = description["path"]
    return Url.parse(text) if is_url(text) else Path(text)


def stamped_file(description: Description) -> Location:
    """Return the one file whose size and time stand for a described array. A zarr's is its metadata."""
    path = path_of(description)
    return path / metadata_name(description["metadata"]) if description["form"] == "zarr" else path
