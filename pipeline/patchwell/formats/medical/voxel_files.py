"""Finding the voxels that a header of text describes: behind it, in one file beside it, or in several."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core import limits
from patchwell.formats.arrays import compressed
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.arrays.regions import Region, cut
from patchwell.formats.arrays.text import TextArray
from patchwell.formats.arrays.views import Composite, nested_stacks
from patchwell.formats.header import UNREAD_BYTES, BlockArray, UnreadableError, is_in_own_folder
from patchwell.fs.paths import Location

RAW = ""
DECIMAL = "decimal"
HEX = "hex"
# As a skip, it says that the voxels are the last bytes.
AT_THE_END = -1

_MOST_HEADER_BYTES = 2**24
_MOST_FILES = 100_000
_LIST = re.compile(r"LIST(\s+(?P<ndim>\d+)D?)?")
_PATTERN = re.compile(
    r"(?P<pattern>[^%]*%\d{0,2}d[^%\s]*)\s+(?P<first>-?\d+)\s+(?P<last>-?\d+)(\s+(?P<step>-?\d+)(\s+(?P<ndim>\d+))?)?"
)


@dataclass(frozen=True)
class Storage:
    """How the voxels lie in each of their files."""

    dtype: np.dtype[Any]
    # `RAW`, `DECIMAL`, `HEX`, or a method of `compressed`.
    encoding: str
    # The lines, and then the bytes, that come before the voxels. Bytes count in what a stream unpacks to.
    line_skip: int = 0
    byte_skip: int = 0


@dataclass(frozen=True)
class DataFiles:
    """The files beside a header that hold its voxels, in their order."""

    names: tuple[str, ...]
    # How many of the fastest axes each file holds. None if the header doesn't say.
    ndim: int | None = None


def text_lines(path: Location, start: int = 0) -> Iterator[tuple[str, int]]:
    """Yield each line of a header without its line break, and the offset that follows it."""
    with path.open("rb") as file:
        file.seek(start)
        end = start
        while line := file.readline(_MOST_HEADER_BYTES):
            end += len(line)
            if end - start >= _MOST_HEADER_BYTES:
                raise UnreadableError("its header doesn't end")
            yield line.decode(errors="replace").rstrip("\r\n"), end


def is_list(value: str) -> bool:
    """Tell whether the field that names the data files says that their names follow."""
    return bool(_LIST.fullmatch(value.strip()))


def named_files(path: Location, value: str, header_end: int) -> DataFiles:
    """Read the field that names the data files: one name, a pattern with its numbers, or LIST and a name a line."""
    if match := _LIST.fullmatch(value):
        names = [line.strip() for line, _ in text_lines(path, header_end) if line.strip()]
    elif match := _PATTERN.fullmatch(value):
        step = int(match["step"] or 1)
        first = int(match["first"])
        count = (int(match["last"]) - first) // step + 1 if step else 0
        if count > _MOST_FILES:
            raise UnreadableError(f"it names {count:,} data files, and the limit is {_MOST_FILES:,}")
        names = [match["pattern"] % (first + step * number) for number in range(count)]
    else:
        names = [value]
    names = [name.removeprefix("./") for name in names]
    if not any(names):
        raise UnreadableError("it is cut short or damaged: it names no data file")
    for name in names:
        if not is_in_own_folder(name):
            raise UnreadableError(f"its voxels are in another folder ({name}); put them beside it, and say so in it")
    return DataFiles(tuple(names), int(match["ndim"]) if match and match["ndim"] else None)


def stored_array(path: Location, start: int, shape: tuple[int, ...], storage: Storage) -> BlockArray:
    """Describe the voxels in one file, from an offset on. Raises `UnreadableError` if it is too short for them."""
    start = _after_lines(path, start, storage.line_skip)
    is_text = storage.encoding in (DECIMAL, HEX)
    skip = storage.byte_skip
    if skip == AT_THE_END and not is_text:
        skip = max(_bytes_held(path, start, storage.encoding) - math.prod(shape) * storage.dtype.itemsize, 0)
    if skip < 0:
        raise UnreadableError(f"it is damaged: it says to skip {skip} bytes")
    array: RawArray | TextArray
    if is_text:
        array = TextArray(path, start + skip, shape, storage.dtype, is_hex=storage.encoding == HEX)
    elif storage.encoding == RAW:
        array = RawArray(path, start + skip, shape, storage.dtype)
    else:
        array = RawArray(path, skip, shape, storage.dtype, compressed.starting_at(start, storage.encoding))
    array.check_length()
    return array


def _after_lines(path: Location, start: int, count: int) -> int:
    if not count:
        return start
    for number, (_, end) in enumerate(text_lines(path, start), 1):
        if number == count:
            return end
    raise UnreadableError(f"it is cut short: {path.name} doesn't have {count:,} lines to skip")


def _bytes_held(path: Location, start: int, encoding: str) -> int:
    if encoding == RAW:
        return path.stat().st_size - start
    with compressed.open_stream(path, compressed.starting_at(start, encoding)) as stream:
        return compressed.skip(stream, limits.UNPACKED_BYTES)


def detached_array(
    header: Location, files: DataFiles, shape: tuple[int, ...], storage: Storage, start: int = 0
) -> BlockArray:
    """Describe the voxels in the files beside a header. Each file has a slice of the slowest axis, unless it says."""

    def in_file(name: str, part_shape: tuple[int, ...]) -> BlockArray:
        if not (header.parent / name).is_file():
            raise UnreadableError(f"its voxels are in {name}, which is missing")
        try:
            return stored_array(header.parent / name, start, part_shape, storage)
        except UnreadableError as error:
            raise UnreadableError(f"{error} ({name})") from None

    count = len(files.names)
    if count == 1 and files.ndim is None:
        return in_file(files.names[0], shape)
    if files.ndim == len(shape) and shape[0] % count == 0:
        return _Slabs(tuple(in_file(name, (shape[0] // count, *shape[1:])) for name in files.names))
    outer_ndim = 1 if files.ndim is None else len(shape) - files.ndim
    if not 0 < outer_ndim < len(shape) or count != math.prod(shape[:outer_ndim]):
        raise UnreadableError(f"it names {count:,} data files, which doesn't suit its shape of {shape}")
    arrays = [in_file(name, shape[outer_ndim:]) for name in files.names]
    return nested_stacks(arrays, files.names, shape[:outer_ndim], storage.dtype)


def unwatched_files(header: Location, files: DataFiles | None, detached_suffix: str) -> tuple[str, ...]:
    """Warn of data files that a search doesn't know of, since it opens only the headers with `detached_suffix`."""
    if files and not header.name.lower().endswith(detached_suffix):
        return (f"its voxels are in another file, whose changes go unnoticed; rename the header to {detached_suffix}",)
    return ()


def unread_bytes(array: BlockArray) -> tuple[str, ...]:
    """Warn of bytes behind the voxels, since a header with the wrong type or sizes has no other sign."""
    if isinstance(array, RawArray) and not array.compression and array.path.stat().st_size > array.end + len("\r\n"):
        return (UNREAD_BYTES,)
    return ()


@dataclass(frozen=True, slots=True)
class _Slabs(Composite):
    """Shows arrays of one shape end to end, along their first axis."""

    slabs: tuple[BlockArray, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        depth, *sides = self.slabs[0].shape
        return depth * len(self.slabs), *sides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.slabs[0].dtype

    @property
    def source_chunk(self) -> tuple[int, ...]:
        return self.slabs[0].source_chunk

    def read(self, region: Region) -> NDArray[Any]:
        depth = self.slabs[0].shape[0]
        parts = []
        for (span,) in cut(region[:1], [depth]):
            number, first = divmod(span.start, depth)
            parts.append(self.slabs[number].read((slice(first, first + span.stop - span.start), *region[1:])))
        return np.concatenate(parts, dtype=self.dtype)

    def inner_arrays(self) -> Sequence[BlockArray]:
        return self.slabs

    def with_inner_arrays(self, arrays: Sequence[BlockArray]) -> BlockArray:
        return replace(self, slabs=tuple(arrays))
