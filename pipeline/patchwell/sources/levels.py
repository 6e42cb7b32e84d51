"""Items that are read at a coarser level of their pyramid, while their annotations count the full resolution."""

from dataclasses import replace

from patchwell.core.space.geometry import spatial_sides, triple
from patchwell.core.space.levels import Level
from patchwell.formats.header import Header, UnreadableError
from patchwell.sources.axes import Reading, axes_of
from patchwell.sources.source import Source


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
