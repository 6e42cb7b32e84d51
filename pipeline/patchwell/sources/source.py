"""One item of an input file, seen as (c, z, y, x) whatever the file's own axes are."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.geometry import Box, Geometry, Triple, triple
from patchwell.options import Options
from patchwell.sources.find import Found
from patchwell.sources.fingerprint import fingerprint
from patchwell.sources.formats import naming, read_headers
from patchwell.sources.header import PIECE_BYTES, BlockArray, Header, UnreadableError
from patchwell.units import Spacing
from patchwell.wording import dimensions


@dataclass(frozen=True)
class Source:
    id: str
    file: Found
    fingerprint: str
    # This item's share of the file's size.
    size: int
    geometry: Geometry
    array: BlockArray
    # For each axis of the array: c, z, y or x, or the position that picks this item.
    axes: tuple[str | int, ...]
    notes: tuple[str, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8) if self.array.dtype.kind == "b" else self.array.dtype.newbyteorder("=")

    @property
    def grain(self) -> Triple:
        sides = dict(zip(self.axes, self.array.grain, strict=True))
        return triple(sides.get(axis, 1) for axis in "zyx")

    @property
    def read_overhead(self) -> int:
        """The bytes that a read needs beside its result: a piece, encoded and decoded."""
        return 2 * max(math.prod(self.array.grain) * self.dtype.itemsize, PIECE_BYTES)

    def read(self, box: Box) -> NDArray[Any]:
        """The (c, z, y, x) values in a box, in the file's byte order and not always contiguous."""
        runs = dict(zip("czyx", (slice(0, self.geometry.channels), *box.slices()), strict=True))
        region = tuple(runs[axis] if isinstance(axis, str) else slice(axis, axis + 1) for axis in self.axes)
        with naming(self.file.path):
            block = self.array.read(region)
        order = [self.axes.index(axis) for axis in "czyx" if axis in self.axes]
        return np.moveaxis(block, order, range(len(order))).reshape(self.geometry.channels, *box.shape)

    def has_changed(self) -> bool:
        try:
            return fingerprint(self.file.path)[0] != self.fingerprint
        except OSError:
            return True


def open_sources(file: Found, options: Options) -> list[Source]:
    """The items in a file, from its headers alone. Raises `SourceError`."""
    with naming(file.path):
        digest, size = fingerprint(file.path)
    headers = read_headers(file.path)
    sources = []
    for header in headers:
        with naming(file.path):
            axes = _axes(header, options)
            geometry = _geometry(header, axes, options)
        shape, notes = header.array.shape, (*header.notes, *(() if options.axes else _doubts(axes, geometry)))
        counting = [at for at, axis in enumerate(axes) if axis in "nt"]
        positions = list(np.ndindex(*(shape[at] for at in counting)))
        numbered = "n" in axes or len(positions) > 1
        for row, position in enumerate(positions):
            picked = dict(zip(counting, position, strict=True))
            name = "/".join(filter(None, [file.id, header.name, f"{row:06}" if numbered else ""]))
            share = size // (len(headers) * len(positions))
            item_axes = tuple(picked.get(at, axis) for at, axis in enumerate(axes))
            sources.append(Source(name, file, digest, share, geometry, header.array, item_axes, notes))
    return sources


def _axes(header: Header, options: Options) -> str:
    """A letter for each axis of the array. Those of length 1 that mean nothing become t."""
    shape, dtype = header.array.shape, header.array.dtype
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise UnreadableError(f"it holds {dtype} values, not real numbers")
    if len(shape) < 2 or 0 in shape:
        raise UnreadableError(f"an array of shape {shape} is not an image")
    long = [length for length in shape if length > 1]
    axes = options.axes or header.axes or _guess(long, options) or "?" * len(shape)
    if len(axes) == len(long):
        letters = iter(axes)
        axes = "".join(next(letters) if length > 1 else "t" for length in shape)
    if len(axes) != len(shape):
        raise UnreadableError(f"axes={axes} names {len(axes)} axes, but the array is {dimensions(shape)}")
    axes = "".join("t" if length == 1 and axis in "cz?" else axis for axis, length in zip(axes, shape, strict=True))
    if "?" in axes or any(axes.count(axis) > 1 for axis in "czyx"):
        raise UnreadableError(
            f"it doesn't say what the axes of its {dimensions(shape)} array are; "
            "pass `axes`, such as zyx for a volume or nyx for a stack of images"
        )
    return axes


def _doubts(axes: str, geometry: Geometry) -> Iterator[str]:
    """Where following the header gives something so unusual that the header may be wrong."""
    spatial = "".join(axis for axis in axes if axis in "zyx")
    if spatial not in ("zyx", "yx"):
        yield f"the axes are declared as {spatial} and were reordered; pass `axes` if that is wrong"
    if geometry.ndim == 2 and geometry.channels > 4:
        yield f"read as an image with {geometry.channels} channels; pass axes=zyx if it is a volume"


def _guess(lengths: list[int], options: Options) -> str | None:
    if len(lengths) == 2:
        return "yx"
    if len(lengths) == 3 and len(options.patch or ()) == 3:
        return "zyx"
    return "yxc" if len(lengths) == 3 and lengths[-1] in (3, 4) else None


def _geometry(header: Header, axes: str, options: Options) -> Geometry:
    lengths = dict(zip(axes, header.array.shape, strict=True))
    spatial = "zyx" if "z" in axes else "yx"
    if options.spacing:
        spacing = Spacing.parse(options.spacing).for_axes(len(spatial))
        if spacing is None:
            raise UnreadableError(f"it is {len(spatial)}D, which spacing={options.spacing} doesn't suit")
    else:
        steps = dict(zip(axes, header.steps, strict=False))
        sizes = tuple(steps.get(axis) or 0.0 for axis in spatial)
        spacing = Spacing(sizes, header.unit) if all(0 < size < math.inf for size in sizes) else None
    return Geometry(triple(lengths[axis] for axis in spatial), len(spatial), lengths.get("c", 1), spacing)
