"""zarr 2 and 3 arrays, and the full-resolution level of OME-Zarr images."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.geometry import ceil_div
from patchwell.sources.header import (
    PIECE_BYTES,
    Header,
    Region,
    UnreadableError,
    axis_letters,
    cut,
    grown,
    region_shape,
    relative_to,
)
from patchwell.units import ANGSTROMS, convert, unit_named

SUFFIXES = (".zarr", ".ome.zarr")


def is_image(folder: Path) -> bool:
    """Whether a folder is one input. A plain zarr group isn't: it is searched like any folder."""
    try:
        node = _node(folder)
        lacks_metadata = not node and folder.suffix.lower() == ".zarr" and not (folder / ".zgroup").exists()
        return lacks_metadata or node.get("node_type") == "array" or bool(_multiscales(node))
    except (OSError, ValueError, TypeError, AttributeError):
        return True  # Reading it will name the damage.


def read_headers(path: Path, key: str | None) -> list[Header]:
    node = _node(path)
    if not node:
        raise UnreadableError("it has no zarr metadata; the copy may have left out hidden files such as .zarray")
    multiscales = _multiscales(node)
    if not multiscales:
        array, names, notes = _open(path)
        return [Header(array, axis_letters(names), notes=notes)]

    image = multiscales[0]
    level = image["datasets"][0]
    if not _node(path / level["path"]):
        raise UnreadableError(f"its full-resolution array ({level['path']}/) is missing")
    array, _, notes = _open(path / level["path"])
    # OME-Zarr 0.3 has bare names, and earlier versions always have five axes.
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes", "tczyx")]
    names = [axis["type"] if axis.get("type") in ("channel", "time") else axis["name"] for axis in axes]
    letters = axis_letters(names)
    if len(axes) != len(array.shape):
        return [Header(array, notes=notes)]
    return [Header(array, letters, *_spacing(axes, [level, image]), notes=notes)]


def _node(folder: Path) -> dict[str, Any]:
    """A folder's zarr metadata in the shape that version 3 gives it; empty if it has none."""
    if (folder / "zarr.json").is_file():
        return dict(json.loads((folder / "zarr.json").read_bytes()))
    if (folder / ".zarray").is_file():
        return {"node_type": "array"}
    if (folder / ".zattrs").is_file():
        return {"node_type": "group", "attributes": json.loads((folder / ".zattrs").read_bytes())}
    return {}


def _multiscales(node: dict[str, Any]) -> list[Any]:
    attributes = node.get("attributes", {})
    holder = attributes["ome"] if isinstance(attributes.get("ome"), dict) else attributes
    return list(holder.get("multiscales") or [])


def _spacing(axes: list[Any], holders: list[Any]) -> tuple[tuple[float | None, ...], str | None]:
    scale = np.ones(len(axes))
    for holder in holders:
        for transform in holder.get("coordinateTransformations") or []:
            scale *= transform.get("scale", 1)
    units = [unit_named(axis.get("unit") or "") or "" for axis in axes]
    physical = [unit for unit in units if unit in ANGSTROMS]
    if not physical:
        # A scale is compulsory, so writers that know none put ones.
        return (() if (scale == 1).all() else tuple(scale.tolist())), None
    steps = zip(scale.tolist(), units, strict=True)
    return tuple(convert(size, unit, physical[-1]) if unit in physical else None for size, unit in steps), physical[-1]


def _zarr_array(path: Path) -> Any:
    import zarr  # Slow to import, and most runs have no zarr source.

    for file in (path / ".zarray", path / "zarr.json"):
        described = json.loads(file.read_bytes()) if file.is_file() else {}
        if "pickle" in str([described.get(key) for key in ("compressor", "filters", "codecs")]):
            raise UnreadableError("it holds pickled Python objects, which are never loaded; save a plain array")
    return zarr.open_array(path, mode="r")


def _open(path: Path) -> tuple["ChunkedArray", list[Any], tuple[str, ...]]:
    array = _zarr_array(path)
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", [])
    expected = math.prod(map(ceil_div, array.shape, array.shards or array.chunks))
    files = [Path(folder, name) for folder, _, held in os.walk(path, followlinks=True) for name in held]
    chunks = [file for file in files if not file.name.startswith((".", "zarr.json"))]
    for chunk in chunks:
        if not chunk.stat().st_size:  # zarr would read an empty shard as the fill value.
            raise UnreadableError(f"it is cut short: {chunk} is empty")

    notes = ("absent chunks read as the fill value; is the copy whole?",) if len(chunks) < expected else ()
    return ChunkedArray(path, array.shape, array.dtype, array.chunks), list(names), notes


@dataclass(frozen=True)
class ChunkedArray:
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    grain: tuple[int, ...]

    def read(self, region: Region) -> NDArray[Any]:
        from zarr.buffer.cpu import NDBuffer

        # zarr decodes all the chunks of a request side by side, so only small requests bound its memory.
        array = _zarr_array(self.path)
        out = np.empty(region_shape(region), self.dtype)
        for piece in cut(region, grown(self.grain, self.shape, PIECE_BYTES // self.dtype.itemsize)):
            target = out[relative_to(piece, (run.start for run in region))]
            array.get_basic_selection(piece, out=NDBuffer.from_numpy_array(target))
        return out
