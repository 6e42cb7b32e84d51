"""Reading a zarr 2 or 3 array chunk by chunk.

zarr-python spends longer on a chunk than blosc does, and its event loop doesn't survive a trainer's fork. Here the
codecs' libraries do the decoding, and all that is left is finding the bytes.
"""

import json
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.formats.arrays.regions import Region, cut, region_shape, region_start, relative_to
from patchwell.formats.header import UnreadableError
from patchwell.formats.in_place.trees import integers, real_type
from patchwell.fs import files, system
from patchwell.fs.paths import Location, is_local

# The codecs that turn bytes into bytes. Others of numcodecs may run code, as its pickle does.
_COMPRESSORS = ("blosc", "zstd", "gzip", "zlib", "bz2", "lzma", "lz4", "shuffle", "adler32", "crc32", "fletcher32")
_VERSION_2_FILTERS = ("delta", "fixedscaleoffset", "quantize", "bitround", "packbits")
# Where a blosc header gives the length of its chunk.
_BLOSC_LENGTH = slice(12, 16)
_CRC_BYTES = 4
_ENTRY_BYTES = 16
_ABSENT = 2**64 - 1
_MOST_INDEX_BYTES = 2**24

# A chunk's place in the grid of chunks.
Cell = tuple[int, ...]
_Decoder = Callable[[Any], Any]


def read_metadata(path: Location) -> dict[str, Any]:
    """Read the metadata of the array in a folder, without its attributes."""
    file = path / "zarr.json" if (path / "zarr.json").is_file() else path / ".zarray"
    metadata: dict[str, Any] = json.loads(file.read_bytes())
    metadata.pop("attributes", None)
    return metadata


def metadata_name(metadata: dict[str, Any]) -> str:
    """Name the file that an array's metadata came from."""
    return "zarr.json" if metadata["zarr_format"] == 3 else ".zarray"


def is_plain(metadata: dict[str, Any]) -> bool:
    """Whether an array has a file for each chunk, and no codec but blosc or zstd.

    `ZarrChunks` notices all the damage to such an array that zarr-python would, even without checksums of its own.
    """
    if metadata["zarr_format"] == 2:
        compressor = metadata["compressor"]
        return not metadata.get("filters") and (not compressor or compressor["id"] in ("blosc", "zstd"))
    names = [_named(codec)[0] for codec in metadata["codecs"]]
    is_regular = metadata["chunk_grid"]["name"] == "regular" and not metadata.get("storage_transformers")
    return is_regular and names in (["bytes"], ["bytes", "blosc"], ["bytes", "zstd"])


class ZarrChunks:
    """A zarr array. It holds no handle and no lock, so threads and forked processes can share it.

    Args:
        path: The array's folder.
        metadata: The content of its `zarr.json` or `.zarray`.

    Raises:
        UnreadableError: It has a codec that isn't read here.
    """

    def __init__(self, path: Location, metadata: dict[str, Any]) -> None:
        self.path = path
        self.metadata = metadata
        self.shape = integers(metadata["shape"])
        # In the order in which they are applied to stored bytes.
        self._decoders: list[_Decoder] = []
        # For each axis of a stored chunk, the array's axis that it is.
        self._order = tuple(range(len(self.shape)))
        self._chunks_a_shard: Cell | None = None
        self._indexes: dict[Cell, NDArray[np.uint64]] = {}
        if metadata["zarr_format"] == 3:
            self._parse_version_3(metadata)
        else:
            self._parse_version_2(metadata)
        self._fill = _fill_value(metadata["fill_value"], self.dtype)
        self._most_encoded_bytes = 2 * math.prod(self.source_chunk) * self.dtype.itemsize + 2**16
        self._stored_shape = [self.source_chunk[axis] for axis in self._order]
        self._to_array_order = np.argsort(self._order).tolist()

    def _parse_version_2(self, metadata: dict[str, Any]) -> None:
        self.dtype = real_type(metadata["dtype"])
        self.source_chunk = integers(metadata["chunks"])
        self._key_prefix = ""
        self._separator = metadata.get("dimension_separator") or "."
        if metadata["order"] == "F":
            self._order = self._order[::-1]
        for codec in [metadata["compressor"], *reversed(metadata.get("filters") or [])]:
            if codec:
                self._decoders.append(_decoder(codec, (*_COMPRESSORS, *_VERSION_2_FILTERS)))

    def _parse_version_3(self, metadata: dict[str, Any]) -> None:
        self.dtype = real_type(metadata["data_type"])
        self.source_chunk = integers(metadata["chunk_grid"]["configuration"]["chunk_shape"])
        encoding, settings = _named(metadata["chunk_key_encoding"])
        self._separator = settings.get("separator", "/" if encoding == "default" else ".")
        self._key_prefix = f"c{self._separator}" if encoding == "default" else ""

        codecs = list(map(_named, metadata["codecs"]))
        if [name for name, _ in codecs] == ["sharding_indexed"]:
            ((_, settings),) = codecs
            self._parse_sharding(settings)
            codecs = list(map(_named, settings["codecs"]))
        for name, settings in codecs:
            if name == "transpose":
                self._order = tuple(self._order[axis] for axis in settings["order"])
            elif name == "bytes":
                self.dtype = self.dtype.newbyteorder(">" if settings.get("endian") == "big" else "<")
            elif name.startswith("numcodecs."):
                self._decoders.insert(0, _decoder(settings | {"id": name.removeprefix("numcodecs.")}, _COMPRESSORS))
            else:
                # The streams of the standard's own codecs say how they were made.
                self._decoders.insert(0, _decoder({"id": name}, _COMPRESSORS))

    def _parse_sharding(self, settings: dict[str, Any]) -> None:
        shard = self.source_chunk
        self.source_chunk = integers(settings["chunk_shape"])
        self._chunks_a_shard = tuple(side // chunk for side, chunk in zip(shard, self.source_chunk, strict=True))
        (first, byte_order), *others = map(_named, settings["index_codecs"])
        if first != "bytes" or byte_order.get("endian") == "big" or any(name != "crc32c" for name, _ in others):
            raise UnreadableError("the index of its shards is encoded in an unusual way")
        self._index_bytes = _ENTRY_BYTES * math.prod(self._chunks_a_shard)
        self._index_crc_bytes = _CRC_BYTES * len(others)
        self._index_is_last = settings.get("index_location", "end") == "end"

    def read(self, region: Region) -> NDArray[Any]:
        """Read a region, as any `BlockArray` does."""
        out = np.empty(region_shape(region), self.dtype)
        for piece in cut(region, self.source_chunk):
            cell = tuple(span.start // side for span, side in zip(piece, self.source_chunk, strict=True))
            corner = [index * side for index, side in zip(cell, self.source_chunk, strict=True)]
            out[relative_to(piece, region_start(region))] = self._chunk(cell)[relative_to(piece, corner)]
        return out

    def read_chunks(self, cells: Sequence[Cell]) -> list[NDArray[Any]]:
        """Decode whole chunks, with the padding of those at the edge. At a URL, several are fetched at a time."""
        return files.each(self.path, self._chunk, cells)

    def _chunk(self, cell: Cell) -> NDArray[Any]:
        try:
            data = self._from_shard(cell, self._chunks_a_shard) if self._chunks_a_shard else self._from_file(cell)
        except FileNotFoundError:
            data = None
        if data is None:
            return np.broadcast_to(self._fill, self.source_chunk)
        for decode in self._decoders:
            data = decode(data)
        return np.frombuffer(data, self.dtype).reshape(self._stored_shape).transpose(self._to_array_order)

    def _key(self, cell: Cell) -> str:
        return self._key_prefix + self._separator.join(map(str, cell))

    def _from_file(self, cell: Cell) -> bytes:
        if not is_local(self.path):
            return (self.path / self._key(cell)).read_bytes()
        # A Python file makes over twice the system calls, and after each the thread waits for the interpreter.
        descriptor = os.open(f"{self.path}/{self._key(cell)}", system.READ_FLAGS)
        try:
            # A buffer that is too large would come fresh from the system each time, and be faulted in.
            return os.read(descriptor, min(os.fstat(descriptor).st_size, self._most_encoded_bytes))
        finally:
            os.close(descriptor)

    def _from_shard(self, cell: Cell, chunks_a_shard: Cell) -> bytes | None:
        shard, in_shard = zip(*map(divmod, cell, chunks_a_shard), strict=True)
        with (self.path / self._key(shard)).open("rb") as file:
            index = self._indexes.get(shard)
            if index is None:
                if self._index_is_last:
                    file.seek(-self._index_bytes - self._index_crc_bytes, os.SEEK_END)
                index = np.frombuffer(file.read(self._index_bytes), "<u8").reshape(*chunks_a_shard, 2)
                if len(self._indexes) * self._index_bytes > _MOST_INDEX_BYTES:
                    self._indexes.clear()
                self._indexes[shard] = index
            offset, length = index[in_shard].tolist()
            if offset == _ABSENT:
                return None
            if length > self._most_encoded_bytes:
                raise ValueError("the index of a shard leads to no chunk")
            file.seek(offset)
            return file.read(length)


def _named(entry: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the name and the settings of a codec or a key encoding."""
    if isinstance(entry, str):
        return entry, {}
    return entry["name"], entry.get("configuration") or {}


def _decoder(settings: dict[str, Any], allowed: Sequence[str]) -> _Decoder:
    import numcodecs  # type: ignore[import-untyped]

    name = settings["id"]
    if name == "crc32c" and settings.get("location", "end") == "end":
        return _without_crc
    if name not in allowed:
        raise UnreadableError(f"its chunks are encoded with {name}, which isn't read in place")
    if name == "blosc":
        return _decode_blosc
    decode: _Decoder = numcodecs.get_codec(settings).decode
    return decode


def _decode_blosc(data: Any) -> Any:
    # That of numcodecs shares one context and one lock among all the threads and forks of a process.
    from imagecodecs import blosc_decode

    encoded = memoryview(data).cast("B")
    # blosc trusts the length in its header, and would read past the end of a cut chunk.
    if len(encoded) < max(_BLOSC_LENGTH.stop, int.from_bytes(encoded[_BLOSC_LENGTH], "little")):
        raise ValueError("a chunk is cut short")
    return blosc_decode(encoded)  # type: ignore[arg-type]  # Its stub leaves out memoryview.


def _without_crc(data: Any) -> Any:
    """The decoded values are checked against a checksum of their own."""
    return memoryview(data)[:-_CRC_BYTES]


def _fill_value(stated: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    if isinstance(stated, str) and stated.startswith("0x"):
        return np.frombuffer(bytes.fromhex(stated[2:]), dtype.newbyteorder(">")).reshape(())
    # NaN and the infinities are spelt out.
    return np.array(float(stated) if isinstance(stated, str) else stated or 0, dtype)
