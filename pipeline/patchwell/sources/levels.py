"""The levels of a source's own pyramid.

An item may be read at a coarser level, while its annotations count the full resolution. And a dataset that has no copy
of an item's voxels reads the levels that are coarser still, so it must know where their voxels lie.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.core.space.geometry import spatial_sides, triple
from patchwell.core.space.levels import Level
from patchwell.errors import SourceError
from patchwell.formats.arrays.views import with_leaves
from patchwell.formats.header import Header, UnreadableError
from patchwell.formats.in_place.describing import describe_leaf
from patchwell.formats.in_place.trees import leaf_regions, whole_region
from patchwell.formats.registry import naming, read_headers
from patchwell.formats.tiff.pages import PagedArray
from patchwell.formats.zarr.image import ChunkedArray, ome_attributes
from patchwell.fs.failures import unless_passing
from patchwell.fs.paths import Location
from patchwell.sources.axes import Reading, axes_of
from patchwell.sources.source import Source

# The arrays of the formats that have pyramids.
_PYRAMIDAL = (ChunkedArray, PagedArray)


class CoarserSource(NamedTuple):
    """An item at a coarser level. Along z, y and x, voxel `i` lies at the item's coordinate `i * step + shift`."""

    source: Source
    steps: tuple[float, ...]
    shifts: tuple[float, ...]


def at_full_resolution(image: Source) -> Source:
    """Return a stand-in that has the item's geometry at full resolution. Its voxels can't be read."""
    level = image.traits.level
    if level is None:
        return image
    spacing = image.native.spacing
    if spacing:
        factors = level.factors[-image.native.ndim :]
        sizes = tuple(size / factor for size, factor in zip(spacing.sizes, factors, strict=True))
        spacing = replace(spacing, sizes=sizes)
    native = replace(image.native, extent=triple(level.full_shape), spacing=spacing)
    return replace(image, native=native, traits=replace(image.traits, level=None))


def at_level_of_items(header: Header, reading: Reading) -> Header:
    """For a mask or a paired image that is a pyramid itself, choose the level that has its item's shape, if any."""
    if not (reading.level_extents and header.coarser):
        return header
    axes = axes_of(header, reading)

    def extent_of(level: Header) -> tuple[int, ...]:
        return spatial_sides(axes, level.array.shape)

    wanted = {extent for full_extent, extent in reading.level_extents if full_extent == extent_of(header)}
    if len(wanted) != 1:
        return header
    levels = (describe() for describe in header.coarser)
    return next((level for level in levels if extent_of(level) in wanted), header)


def joined_at_level(joined: Header, first: Header) -> Header:
    """Give an array that was joined from files the level of its first. Joining adds axes in front of theirs."""
    level = first.traits.level
    if level is None:
        return joined
    shape = joined.array.shape
    added = len(shape) - len(first.array.shape)
    if added < 0 or shape[added:] != first.array.shape:
        raise UnreadableError("these files can't be joined at a `level`; use `resample`")
    padded = Level((*shape[:added], *level.full_shape), (1.0,) * added + level.factors)
    return replace(joined, traits=replace(joined.traits, level=padded))


def coarser_sources(source: Source) -> list[CoarserSource]:
    """List an item's coarser levels, from fine to coarse. One that can't be read in place ends the list."""
    leaf, *others = (leaf for leaf, _ in leaf_regions(source.array, whole_region(source.array)))
    if others or source.reorientation or not isinstance(leaf, _PYRAMIDAL):
        return []
    if len(source.axes) != len(leaf.shape):  # It is one file of a stack, whose axes aren't those of its levels.
        return []
    own = describe_leaf(leaf)
    for header in read_headers(source.file.path, None):
        levels = _readable_levels(source, header)
        # With the option `level`, the item itself may be any of them. The iterator then goes on with the coarser ones.
        for finest in levels:
            if describe_leaf(finest.array) == own:
                return list(filter(None, (_placed(source, finest, level) for level in levels)))
    return []


def _readable_levels(source: Source, header: Header) -> Iterator[Header]:
    with unless_passing(SourceError), naming(source.file.path):
        for read_level in [lambda: header, *header.coarser]:
            level = read_level()
            describe_leaf(level.array)
            yield level


def _placed(source: Source, finest: Header, level: Header) -> CoarserSource | None:
    """Return a level as a source, or None if it differs from the item in more than its resolution."""
    full_shape = finest.array.shape
    shape = level.array.shape
    if len(shape) != len(full_shape) or level.array.dtype.name != finest.array.dtype.name:
        return None
    steps = {}
    for axis, letter in enumerate(source.axes):
        if letter in ("z", "y", "x"):
            steps[letter] = _step(finest, level, axis)
        elif shape[axis] != full_shape[axis]:
            return None
    array = with_leaves(source.array, type(finest.array), lambda _: level.array)
    native = replace(source.native, extent=spatial_sides(source.axes, shape))
    by_axis = tuple(steps.get(letter, 1.0) for letter in "zyx")
    # Most files state no translation, and their levels start at the image's edge.
    shifts = _stated_shifts(source, finest, level) or tuple((step - 1) / 2 for step in by_axis)
    return CoarserSource(replace(source, array=array, native=native), by_axis, shifts)


def _step(finest: Header, level: Header, axis: int) -> float:
    """Return how many of the item's voxels one of the level's spans: by their sizes, if those explain the lengths."""
    full_length = finest.array.shape[axis]
    length = level.array.shape[axis]
    full_size, size = (header.steps[axis] if header.steps else None for header in (finest, level))
    if full_size and size and abs(full_length * full_size / size - length) < 1:
        return size / full_size
    return Level.between([full_length], [length]).factors[0]


def _stated_shifts(source: Source, finest: Header, level: Header) -> tuple[float, ...] | None:
    """Return where OME-Zarr puts a level's first voxel in the item, or None unless it has a translation of its own."""
    if not isinstance(finest.array, ChunkedArray) or not isinstance(level.array, ChunkedArray):
        return None
    # The voxels can be used without a translation that is malformed.
    with naming(source.file.path), suppress(LookupError, TypeError, ValueError), np.errstate(all="ignore"):
        scale, full_translation = _transformations(source.file.path, finest.array)
        _, translation = _transformations(source.file.path, level.array)
        shifts = (translation - full_translation) / scale
        if translation.any() and shifts.any() and np.isfinite(shifts).all():
            by_axis = dict(zip(source.axes, shifts.tolist(), strict=True))
            return tuple(by_axis.get(letter, 0.0) for letter in "zyx")
    return None


def _transformations(image: Location, array: ChunkedArray) -> tuple[Floats, Floats]:
    """Return the scale and the translation of one of an image's arrays."""
    datasets = {image / dataset["path"]: dataset for dataset in ome_attributes(image)["multiscales"][0]["datasets"]}
    scale = np.ones(len(array.shape))
    translation = np.zeros(len(array.shape))
    for transformation in datasets[array.path]["coordinateTransformations"]:
        scale *= transformation.get("scale", 1)
        translation += transformation.get("translation", 0)
    return scale, translation
