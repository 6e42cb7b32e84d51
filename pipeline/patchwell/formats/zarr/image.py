"""Reading zarr 2 and 3 arrays, and OME-Zarr images with their levels."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from patchwell.core.space.geometry import ceil_div
from patchwell.core.space.placement import ZarrTerms
from patchwell.core.units import ANGSTROMS, convert, unit_named
from patchwell.formats.arrays.regions import Region, cut, piece_shape, region_shape, region_start, relative_to
from patchwell.formats.header import (
    PIECE_BYTES,
    Header,
    Traits,
    UnreadableError,
    axis_letters,
    coarser_header,
    stated_names,
)
from patchwell.formats.in_place.zarr_chunks import ZarrChunks, is_plain, read_metadata
from patchwell.formats.tiff.slides import PHOTO_NAMES
from patchwell.fs.failures import unless_passing
from patchwell.fs.fingerprint import files_below
from patchwell.fs.paths import Location, is_local

SUFFIXES = (".zarr", ".ome.zarr")
# The folder in an image that holds its label images.
LABELS = "labels"
_SLIDE_XML_BYTES = 2_000_000

# The content of each of an array's metadata files, by name. It is None for those that the array lacks.
_MetadataFiles = dict[str, bytes | None]


@dataclass(frozen=True)
class ChunkedArray:
    """A zarr array. It is opened anew for each read."""

    path: Location
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    source_chunk: tuple[int, ...]
    # Kept for a remote array, so that a read needs no requests for them.
    metadata_files: _MetadataFiles | None = field(compare=False)

    def read(self, region: Region) -> NDArray[Any]:
        if is_local(self.path) and is_plain(metadata := read_metadata(self.path)):
            # This takes half the time, and holds one chunk at once.
            return ZarrChunks(self.path, metadata).read(region).astype(self.dtype, copy=False)
        return self._read_with_zarr(region)

    def _read_with_zarr(self, region: Region) -> NDArray[Any]:
        from zarr.buffer.cpu import NDBuffer

        array = _open_array(self.path, self.metadata_files or _read_metadata_files(self.path))
        out = np.empty(region_shape(region), self.dtype)
        # zarr decodes all the chunks of a request side by side, so only small requests bound its memory.
        sides = piece_shape(self.source_chunk, self.shape, PIECE_BYTES // self.dtype.itemsize)
        for piece in cut(region, sides):
            target = out[relative_to(piece, region_start(region))]
            array.get_basic_selection(piece, out=NDBuffer.from_numpy_array(target))
        return out


def is_image(folder: Location) -> bool:
    """Whether a folder is one input. A plain zarr group isn't: it is searched like any folder."""
    with unless_passing(OSError, ValueError, TypeError, AttributeError, RecursionError):
        node = _node(folder)
        if not node:
            # It may be an image that has lost its metadata, which reading it will say.
            return folder.suffix.lower() == ".zarr" and not (folder / ".zgroup").exists()
        return node.get("node_type") == "array" or bool(_multiscales(node))
    return True  # Reading it will name the damage.


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe a zarr array, or an OME-Zarr image."""
    node = _node(path)
    if not node:
        raise UnreadableError("it has no zarr metadata; the copy may have left out hidden files such as .zarray")
    multiscales = _multiscales(node)
    if not multiscales:
        return [_array_header(path)]

    return [] if _is_slide_photo(path) else [_with_levels(path, node)]


def image_header(path: Location) -> Header:
    """Describe an OME-Zarr image, even if it is only the photo of a slide."""
    return _with_levels(path, _node(path))


def _with_levels(path: Location, node: dict[str, Any]) -> Header:
    full = _level_header(path, node, 0)
    numbers = range(1, len(_multiscales(node)[0]["datasets"]))
    return replace(full, coarser=tuple(partial(_placed_level, path, node, number, full) for number in numbers))


def _is_slide_photo(path: Location) -> bool:
    """bioformats2raw keeps a slide's label and overview as further numbered images, and names them in its XML."""
    if not (path.name.isdecimal() and int(path.name)):
        return False
    xml = path.parent / "OME" / "METADATA.ome.xml"
    # A longer one describes many positions, for each of which it would be read.
    if not xml.is_file() or xml.stat().st_size > _SLIDE_XML_BYTES:
        return False
    with suppress(ElementTree.ParseError, IndexError):
        images = ElementTree.fromstring(xml.read_bytes()).findall("{*}Image")
        return images[int(path.name)].get("Name") in PHOTO_NAMES
    return False


def _placed_level(path: Location, node: dict[str, Any], number: int, full: Header) -> Header:
    """Describe a level. Some writers give all levels one scale, and then the shapes tell its voxel size."""
    header = _level_header(path, node, number)
    # An item is placed by way of the full resolution.
    header = replace(header, traits=full.traits)
    shape = header.array.shape
    if len(shape) != len(full.array.shape) or min(shape) < 1:
        raise UnreadableError(f"its level {number} is of shape {shape}, which is no level of {full.array.shape}")
    if full.steps and header.steps != full.steps:
        return header
    return replace(header, steps=coarser_header(full, header.array).steps)


def _level_header(path: Location, node: dict[str, Any], number: int) -> Header:
    image = _multiscales(node)[0]
    level = image["datasets"][number]
    if not _node(path / level["path"]):
        which = f"array of level {number}" if number else "full-resolution array"
        raise UnreadableError(f"its {which} ({level['path']}/) is missing")
    header = _array_header(path / level["path"])
    # OME-Zarr 0.3 has bare names, and earlier versions always have five axes.
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes", "tczyx")]
    names = [axis["type"] if axis.get("type") in ("channel", "time") else axis["name"] for axis in axes]
    if len(axes) != len(header.array.shape):
        return replace(header, axes=None)
    steps, unit = _spacing(axes, level, image)
    traits = Traits(terms=_terms(names, level, image), channel_names=_channel_names(node))
    return replace(header, axes=axis_letters(names), steps=steps, unit=unit, traits=traits)


def ome_attributes(folder: Location) -> Any:
    """Return what OME-Zarr says about a group, wherever its version keeps that."""
    return _ome_attributes(_node(folder))


def _node(folder: Location) -> dict[str, Any]:
    """Return a folder's zarr metadata in the shape that version 3 gives it. It is empty if there is none."""
    if (folder / "zarr.json").is_file():
        return dict(json.loads((folder / "zarr.json").read_bytes()))
    if (folder / ".zarray").is_file():
        return {"node_type": "array"}
    if (folder / ".zattrs").is_file():
        return {"node_type": "group", "attributes": json.loads((folder / ".zattrs").read_bytes())}
    return {}


def _ome_attributes(node: dict[str, Any]) -> Any:
    attributes = node.get("attributes", {})
    return attributes["ome"] if isinstance(attributes.get("ome"), dict) else attributes


def _multiscales(node: dict[str, Any]) -> list[Any]:
    return list(_ome_attributes(node).get("multiscales") or [])


def _channel_names(node: dict[str, Any]) -> tuple[str, ...]:
    """The names are among the settings for viewers, which are optional, so malformed ones spoil no image."""
    with suppress(AttributeError, KeyError, TypeError):
        return stated_names([channel.get("label") for channel in _ome_attributes(node)["omero"]["channels"]])
    return ()


def _transformations(level: Any, image: Any) -> Iterator[Any]:
    """Yield a level's scales and translations, and then those of the whole image."""
    for holder in (level, image):
        yield from holder.get("coordinateTransformations") or []


def _spacing(axes: list[Any], level: Any, image: Any) -> tuple[tuple[float | None, ...], str | None]:
    """Return the step along each axis, and the unit of all."""
    scale = np.ones(len(axes))
    for transformation in _transformations(level, image):
        scale *= transformation.get("scale", 1)
    units = [unit_named(axis.get("unit") or "") or "" for axis in axes]
    length_units = [unit for unit in units if unit in ANGSTROMS]
    if not length_units:
        # A scale is compulsory, so writers that know none put ones.
        if (scale == 1).all():
            return (), None
        return tuple(scale.tolist()), None
    common_unit = length_units[-1]
    steps = tuple(
        convert(size, unit, common_unit) if unit in length_units else None
        for size, unit in zip(scale.tolist(), units, strict=True)
    )
    return steps, common_unit


def _terms(names: list[Any], level: Any, image: Any) -> ZarrTerms | None:
    """Return where the first voxel lies, unless that is 0."""
    scale = np.ones(len(names))
    shift = np.zeros(len(names))
    with np.errstate(all="ignore"):
        for transformation in _transformations(level, image):
            scale *= transformation.get("scale", 1)
            shift *= transformation.get("scale", 1)
            with suppress(TypeError, ValueError):  # The voxels can be used without it.
                shift += transformation.get("translation", 0)
        by_axis = dict(zip(axis_letters(names) or "", (shift / scale).tolist(), strict=False))
    start = tuple(by_axis.get(axis, 0.0) for axis in "zyx")
    return ZarrTerms(start) if any(start) and np.isfinite(start).all() else None


def _array_header(path: Location) -> Header:
    """Describe an array by its own metadata, and check that its chunks are there."""
    metadata_files = _read_metadata_files(path)
    array = _open_array(path, metadata_files)
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", [])
    expected_chunks = math.prod(map(ceil_div, array.shape, array.shards or array.chunks))
    warnings: tuple[str, ...] = ()
    if _count_chunk_files(path) < expected_chunks:
        warnings = ("absent chunks read as the fill value; is the copy whole?",)
    kept_files = None if is_local(path) else metadata_files
    chunked = ChunkedArray(path, array.shape, array.dtype, array.chunks, kept_files)
    return Header(chunked, axis_letters(list(names)), warnings=warnings)


def _count_chunk_files(path: Location) -> int:
    count = 0
    for name, status in files_below(path, lambda name: not name.startswith((".", "zarr.json"))):
        if not status.st_size:  # zarr would read an empty shard as the fill value.
            raise UnreadableError(f"it is cut short: {path / name} is empty")
        count += 1
    return count


def _read_metadata_files(path: Location) -> _MetadataFiles:
    files = [path / name for name in (".zarray", ".zattrs", "zarr.json")]
    return {file.name: file.read_bytes() if file.is_file() else None for file in files}


def _open_array(path: Location, metadata_files: _MetadataFiles) -> Any:
    import zarr  # It is slow to import, and most runs have no zarr source.

    from patchwell.formats.zarr.url_store import UrlStore

    for content in (metadata_files[".zarray"], metadata_files["zarr.json"]):
        if content is None:
            continue
        metadata = json.loads(content)
        codecs = [metadata.get(key) for key in ("compressor", "filters", "codecs")]
        if "pickle" in str(codecs):
            raise UnreadableError("it holds pickled Python objects, which are never loaded; save a plain array")
    store = path if is_local(path) else UrlStore(path, metadata_files)
    return zarr.open_array(store, mode="r")
