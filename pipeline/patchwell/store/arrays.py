"""The columns of tables, each stored as a plain zarr array of one uncompressed chunk.

They are written and read here, not through zarr-python, which would add half a second to opening a
dataset, start threads in processes that go on to fork, and read a lost chunk as zeros.
"""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchwell.core import limits
from patchwell.fs.failures import reading
from patchwell.fs.files import read_file, write_file
from patchwell.fs.paths import Location
from patchwell.store.forms import number_type, typed, whole
from patchwell.store.records import METADATA, json_bytes, read_metadata

BYTES_CODEC = {"name": "bytes", "configuration": {"endian": "little"}}
# A small file takes its time in waiting for the disk or the server, and either serves many such waits at once.
_WRITING_THREADS = 16


def array_metadata(
    shape: Sequence[int], dtype: np.dtype[Any], chunk: Sequence[int], codec: dict[str, Any], **more: Any
) -> bytes:
    """Return the content of an array's `zarr.json`. Further keyword arguments become further keys of it."""
    return json_bytes(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(shape),
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunk)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": 0,
            "codecs": [codec],
            **more,
        }
    )


def chunk_key(position: Iterable[int]) -> str:
    """Return the file name of the chunk at this position in an array's grid of chunks."""
    return ".".join(["c", *map(str, position)])


def as_bytes(array: NDArray[Any]) -> memoryview:
    """Return the values as they are stored: little-endian and in C order."""
    stored = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return stored.reshape(-1).view(np.uint8).data


def write_array(folder: Location, array: NDArray[Any]) -> None:
    """Write an array with a checksum of its values. An empty array has no chunk."""
    data = as_bytes(array)
    if data:
        write_file(folder / chunk_key([0] * array.ndim), data)
    attributes = {"patchwell": {"xxh3": xxhash.xxh3_64_hexdigest(data)}}
    chunk = [max(side, 1) for side in array.shape]
    write_file(folder / METADATA, array_metadata(array.shape, array.dtype, chunk, BYTES_CODEC, attributes=attributes))


def write_arrays(folder: Location, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write several arrays at a time, each at its path below `folder`."""
    with ThreadPoolExecutor(_WRITING_THREADS, "patchwell-column") as pool:
        list(pool.map(write_array, [folder / path for path in arrays], arrays.values()))


def read_array(folder: Location) -> NDArray[Any]:
    """Read an array, which is read-only. Raises `DatasetError` if it is missing or fails its checksum."""
    with reading(folder):
        metadata = read_metadata(folder)
        shape = [whole(length, 0, limits.ITEM_VALUES) for length in typed(metadata["shape"], list)]
        data = b""
        if all(shape):
            data = read_file(folder / chunk_key([0] * len(shape)))
        if xxhash.xxh3_64_hexdigest(data) != metadata["attributes"]["patchwell"]["xxh3"]:
            raise ValueError("its checksum doesn't match")
        dtype = number_type(metadata["data_type"]).newbyteorder("<")
        return np.frombuffer(data, dtype).reshape(shape)


def pack_text(texts: Iterable[str]) -> NDArray[np.uint8]:
    """Encode texts as UTF-8 with a NUL after each, since zarr 3 has no string type that every reader knows."""
    joined = "".join(f"{text}\0" for text in texts)
    return np.frombuffer(joined.encode(errors="surrogateescape"), np.uint8)


def pack_any_text(texts: Iterable[str]) -> NDArray[np.uint8]:
    """As `pack_text`, for texts from a user's table."""
    # A NUL would end the text early, and JSON can spell half a surrogate pair.
    return pack_text(text.replace("\0", "").encode(errors="replace").decode() for text in texts)


def unpack_text(packed: NDArray[np.uint8]) -> tuple[str, ...]:
    """Decode what `pack_text` encoded."""
    joined = packed.tobytes().decode(errors="surrogateescape")
    return tuple(joined.split("\0")[:-1])
