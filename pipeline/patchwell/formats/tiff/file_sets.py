"""OME-TIFF whose images lie in several files.

One XML text says which page of which file holds each plane. Every file may have it. Or just one has, or a companion
file, and the others only name that. tifffile reads such sets too, but not at a URL, and with zeros for a missing file.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import tifffile
from numpy.typing import NDArray

from patchwell.core.messages import counted
from patchwell.errors import is_passing
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.arrays.regions import Region, region_shape
from patchwell.formats.arrays.views import Composite, leaves
from patchwell.formats.header import (
    BlockArray,
    Header,
    Traits,
    UnreadableError,
    coarser_header,
    is_in_own_folder,
    stated_names,
)
from patchwell.formats.tiff.pages import check_page_chain, colour_names, open_tiff, paged_array
from patchwell.formats.tiff.spacing import ome_spacing
from patchwell.fs.fingerprint import fingerprint
from patchwell.fs.paths import Location


@dataclass(frozen=True, eq=False)
class PlaneArray(Composite):
    """An image whose planes are arrays of their own, in C order along its leading axes."""

    planes: tuple[BlockArray, ...]
    leading_shape: tuple[int, ...]
    # The names of the files that hold its planes, and of the one that holds its XML.
    files: tuple[str, ...]
    xml_file: str

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.leading_shape, *self.planes[0].shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.planes[0].dtype.newbyteorder("=")

    @property
    def source_chunk(self) -> tuple[int, ...]:
        return (1,) * len(self.leading_shape) + self.planes[0].source_chunk

    def read(self, region: Region) -> NDArray[Any]:
        leading = len(self.leading_shape)
        out = np.empty(region_shape(region), self.dtype)
        numbers = np.arange(len(self.planes)).reshape(self.leading_shape)[region[:leading]]
        for index, number in np.ndenumerate(numbers):
            out[index] = self.planes[number].read(region[leading:])
        return out

    def inner_arrays(self) -> Sequence[BlockArray]:
        return self.planes

    def with_inner_arrays(self, arrays: Sequence[BlockArray]) -> BlockArray:
        return replace(self, planes=tuple(arrays))


class _Run(NamedTuple):
    """Consecutive pages of one file that are consecutive planes."""

    first_plane: int
    first_page: int
    # 0 stands for all the pages from the first on.
    length: int


class FileSet:
    """The images that one XML text describes.

    Args:
        holder: The file that has the text.
        root: The parsed text.
    """

    def __init__(self, holder: Location, root: Element) -> None:
        self._holder = holder
        self._root = root
        self._uuids = {root.get("UUID"), *(uuid.text for uuid in root.iterfind(".//{*}TiffData/{*}UUID"))}
        self._pixels = root.findall("{*}Image/{*}Pixels")
        self._files = [list(dict.fromkeys(map(self._file_of, _tiff_data(pixels)))) for pixels in self._pixels]
        self.images_in: defaultdict[str, list[int]] = defaultdict(list)
        for number, files in enumerate(self._files):
            for file in files:
                self.images_in[file].append(number)

    def headers(self, file: str) -> list[Header]:
        """Describe the images that a file has planes of, and those that share a file with them."""
        if file not in self.images_in:
            raise UnreadableError(f"the OME metadata in {self._holder.name} doesn't list it; was it renamed?")
        numbers = self._images_linked_to(file)
        # Stored ids depend on this: a series is numbered if the file's own XML describes others that are there.
        is_numbered = len(numbers) > 1 or (file == self._holder.name and self._has_others_than(numbers[0]))
        headers = []
        for number in numbers:
            full, level_count = self._header(number, level=0)
            full = replace(full, name=f"series{number}" if is_numbered else "")
            calls = [partial(self._level_header, number, level, full) for level in range(1, level_count)]
            headers.append(replace(full, coarser=tuple(calls)))
        return headers

    def _file_of(self, data: Element) -> str:
        uuid = data.find("{*}UUID")
        if uuid is None or (uuid.text == self._root.get("UUID") and "FileName" not in uuid.attrib):
            return self._holder.name
        return uuid.get("FileName", "").removeprefix("./")

    def _images_linked_to(self, file: str) -> list[int]:
        numbers: set[int] = set()
        seen = {file}
        waiting = [file]
        while waiting:
            for number in set(self.images_in[waiting.pop()]) - numbers:
                numbers.add(number)
                waiting += [other for other in self._files[number] if other not in seen]
                seen.update(self._files[number])
        return sorted(numbers)

    def _has_others_than(self, number: int) -> bool:
        others = (files[0] for other, files in enumerate(self._files) if files and other != number)
        return any(_beside(self._holder, file).is_file() for file in others)

    def _level_header(self, number: int, level: int, full: Header) -> Header:
        return coarser_header(full, self._header(number, level)[0].array)

    def _header(self, number: int, level: int) -> tuple[Header, int]:
        """Describe one level of an image, and count its levels."""
        pixels = self._pixels[number]
        sizes = _leading_sizes(pixels)
        planes: dict[int, BlockArray] = {}
        for file, runs in self._runs(pixels, sizes).items():
            with self._opened(file) as tiff:
                for plane, page in _pages(tiff, runs):
                    planes[plane] = _plane(_beside(self._holder, file), page, level)
        plane_count = math.prod(sizes.values())
        missing = plane_count - sum(plane < plane_count for plane in planes)
        if missing:
            raise UnreadableError(f"its OME metadata names no file for {counted(missing, 'plane')} of {plane_count:,}")
        if len({(plane.shape, plane.dtype.newbyteorder("=")) for plane in planes.values()}) > 1:
            raise UnreadableError("the files of its image differ in shape or type")

        in_order = tuple(planes[plane] for plane in range(plane_count))
        # tifffile leaves out axes of length 1 too, and an item's key depends on its axes.
        long_axes = {axis: length for axis, length in sizes.items() if length > 1}
        array = PlaneArray(in_order, tuple(long_axes.values()), tuple(self._files[number]), self._holder.name)
        axes = "".join(long_axes) + page.axes
        steps, unit = ome_spacing(pixels, axes)
        traits = Traits(channel_names=colour_names(page) or ome_channel_names(pixels))
        header = Header(array, axes.lower().replace("s", "c"), steps, unit, traits=traits)
        return header, 1 + len(page.subifds or ())

    def _runs(self, pixels: Element, sizes: dict[str, int]) -> dict[str, list[_Run]]:
        runs = defaultdict(list)
        for data in _tiff_data(pixels):
            position = [int(data.get(f"First{axis}", 0)) for axis in sizes]
            first_plane = int(np.ravel_multi_index(position, tuple(sizes.values())))
            length = data.get("PlaneCount") or data.get("NumPlanes") or (1 if "IFD" in data.attrib else 0)
            runs[self._file_of(data)].append(_Run(first_plane, int(data.get("IFD", 0)), int(length)))
        return runs

    @contextmanager
    def _opened(self, file: str) -> Iterator[Any]:
        """Open a file of the set, and name it in whatever is wrong with it."""
        path = _beside(self._holder, file)
        if not path.is_file():
            raise UnreadableError(f"it is part of a multi-file OME-TIFF, whose file {file} is missing")
        try:
            with open_tiff(path) as tiff:
                check_page_chain(tiff)
                uuid = re.search(r'<(?:\w+:)?OME\b[^>]*\sUUID="([^"]+)"', tiff.pages.first.description)
                if uuid and uuid[1] not in self._uuids:
                    raise UnreadableError("its UUID is that of another image's file")
                yield tiff
        except Exception as error:  # tifffile raises nearly every type on damaged data.
            if isinstance(error, MemoryError) or is_passing(error):
                raise
            cause = f"it is part of a multi-file OME-TIFF, whose file {file} can't be used ({error})"
            raise UnreadableError(cause) from error


def file_set_of(path: Location, tiff: Any) -> FileSet | None:
    """Return the set that a file belongs to. It is None for a file that stands alone, or whose XML is missing."""
    root = own_xml(tiff)
    if root is None:
        return None
    pointer = root.find("{*}BinaryOnly")
    if pointer is None:
        file_set = FileSet(path, root)
        # A lone file may have been renamed since it named itself.
        return file_set if len(file_set.images_in) > 1 else None
    holder = _beside(path, pointer.get("MetadataFile", ""))
    return _held_in(holder, fingerprint(holder).digest) if holder.is_file() else None


def files_of(header: Header) -> list[str]:
    """Name the files of an image that lies in a set of them. For any other image there are none."""
    return [*plane_files_of(header), *(array.xml_file for array in leaves(header.array, PlaneArray))]


def plane_files_of(header: Header) -> list[str]:
    """As `files_of`, without a file that has only the XML, and perhaps the planes of another image."""
    return [name for array in leaves(header.array, PlaneArray) for name in array.files]


def metadata_file_of(tiff: Any) -> str | None:
    """Name the file that this one leaves its XML to, if it does."""
    root = own_xml(tiff)
    pointer = None if root is None else root.find("{*}BinaryOnly")
    return None if pointer is None else pointer.get("MetadataFile")


def ome_channel_names(pixels: Element) -> tuple[str, ...]:
    """Return the names that an image's element gives its channels."""
    return stated_names([channel.get("Name") for channel in pixels.iterfind("{*}Channel")])


def own_xml(tiff: Any) -> Element | None:
    """Parse the OME metadata in the file itself. It is None if there is none, or it is malformed."""
    with suppress(ElementTree.ParseError):  # tifffile then goes by the pages alone.
        return ElementTree.fromstring(tiff.ome_metadata) if tiff.is_ome else None
    return None


@lru_cache(maxsize=1)
def _held_in(holder: Location, digest: int) -> FileSet:
    """Parse the XML once for all of a plate's files. The digest tells when it has changed."""
    if holder.name.lower().endswith((".ome", ".xml")):
        return FileSet(holder, ElementTree.fromstring(holder.read_bytes()))
    with open_tiff(holder) as tiff:
        root = own_xml(tiff)
    if root is None:
        raise UnreadableError(f"its metadata file {holder.name} has no OME metadata")
    return FileSet(holder, root)


def _beside(path: Location, name: str) -> Location:
    """Find a file that the XML names."""
    name = name.removeprefix("./")
    if not is_in_own_folder(name):
        raise UnreadableError(f"its OME metadata names {name!r}, and only files in its own folder are read")
    return path.parent / name


def _tiff_data(pixels: Element) -> list[Element]:
    return pixels.findall("{*}TiffData")


def _leading_sizes(pixels: Element) -> dict[str, int]:
    """Return the lengths of Z, C and T, the slowest first. The samples of one page count as one channel."""
    sizes = {axis: int(pixels.attrib[f"Size{axis}"]) for axis in reversed(pixels.attrib["DimensionOrder"][2:])}
    channel = pixels.find("{*}Channel")
    samples = 1 if channel is None else int(channel.get("SamplesPerPixel", 1))
    sizes["C"] = max(sizes["C"] // samples, 1)
    return sizes


def _pages(tiff: Any, runs: list[_Run]) -> Iterator[tuple[int, Any]]:
    """Yield the number and the page of each plane that a file holds."""
    page_count = len(tiff.pages)
    for run in runs:
        length = run.length or page_count - run.first_page
        if length < 1 or not 0 <= run.first_page <= page_count - length:
            raise UnreadableError(f"it has {counted(page_count, 'page')}, and the OME metadata describes more")
        for step in range(length):
            yield run.first_plane + step, tiff.pages[run.first_page + step].aspage()


def _plane(path: Location, page: Any, level: int) -> BlockArray:
    """Return a page's pixels at one level. The coarser ones are pages beneath it."""
    tiff = page.parent
    if level:
        tiff.filehandle.seek(page.subifds[level - 1])
        page = tifffile.TiffPage(tiff, index=(page.index, level))
    if not page.is_final:
        return paged_array(path, [page], page.shape)
    array = RawArray(path, page.dataoffsets[0], page.shape, page.dtype.newbyteorder(tiff.byteorder))
    array.check_length()
    return array
