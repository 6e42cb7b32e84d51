"""What each axis of a file's array means, and the geometry of the items that it holds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from patchwell.config.options import Options
from patchwell.core import limits
from patchwell.core.messages import dimensions
from patchwell.core.space.geometry import Geometry, triple
from patchwell.core.space.transform import Transform
from patchwell.core.units import Spacing
from patchwell.formats.header import Header, Traits, UnreadableError, long_axis_count
from patchwell.formats.picture import Picture

# Beyond what float32 holds, a voxel size is garbage, and sums with it would overflow.
_LEAST_SIZE = 1e-45
_MOST_SIZE = 1e39


@dataclass(frozen=True)
class Reading:
    """What the options say about how arrays are to be read."""

    axes: str | None = None
    key: str | None = None
    spacing: str | None = None
    # Whether three unnamed axes are a volume.
    volumes: bool = False
    # Set for masks and paired images, which may lack the channels that `axes` gives the images, or have colours.
    any_channels: bool = False
    # The channels that are wanted. The files of other channels needn't be joined.
    channels: tuple[int | str, ...] = ()
    # Which resolution of a pyramid is read.
    level: int = 0
    # For masks and paired images: the extent at full resolution, and that as read, of the items at a coarser level.
    level_extents: frozenset[tuple[tuple[int, ...], tuple[int, ...]]] = frozenset()
    # What is done with DICOM images whose lowest value is white.
    monochrome1: str | None = None
    # The ids that the dataset has for each file already. A DICOM series keeps its id, whatever comes to lie beside it.
    stored_ids: Mapping[str, Sequence[str]] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, options: Options) -> "Reading":
        """Take what concerns the images from the options of a run."""
        return cls(
            axes=options.axes,
            key=options.key,
            spacing=options.spacing,
            volumes=len(options.patch or ()) == 3,
            channels=options.channels or (),
            level=options.level or 0,
            monochrome1=options.monochrome1,
        )


def axes_of(header: Header, reading: Reading) -> str:
    """Give each axis of the array a letter. Those of length 1 that mean nothing become t.

    The option `axes` beats the header, and the header beats a guess from the shape. Raises `UnreadableError` if the
    array is no image, or its axes stay unknown.
    """
    shape = header.array.shape
    dtype = header.array.dtype
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise UnreadableError(f"it holds {dtype} values, not real numbers")
    if len(shape) < 2 or min(shape) < 1:
        raise UnreadableError(f"an array of shape {shape} is not an image")
    long_sides = [length for length in shape if length > 1]
    axes = _given_axes(header, reading) or header.axes or _guessed_axes(long_sides, reading) or "?" * len(shape)
    if len(axes) == len(long_sides):
        axes = name_long_axes(axes, shape)
    if len(axes) != len(shape):
        raise UnreadableError(f"axes={axes} names {len(axes)} axes, but the array is {dimensions(shape)}")
    axes = "".join("t" if length == 1 and axis in "cz?" else axis for axis, length in zip(axes, shape, strict=True))
    if "?" in axes or not set("yx") <= set(axes) or any(axes.count(axis) > 1 for axis in "czyx"):
        raise UnreadableError(
            f"it doesn't say what the axes of its {dimensions(shape)} array are; "
            "pass `axes`, such as zyx for a volume or nyx for a stack of images"
        )
    item_count = math.prod(length for axis, length in zip(axes, shape, strict=True) if axis in "nt")
    # Each item has at least one patch.
    if item_count > limits.PATCHES:
        raise UnreadableError(f"an array of {dimensions(shape)} is over the limit of {limits.PATCHES:,} items")
    return axes


def name_long_axes(letters: str, shape: tuple[int, ...]) -> str:
    """Give `letters` in turn to the axes that are longer than 1, and t to the others."""
    remaining = iter(letters)
    return "".join(next(remaining) if length > 1 else "t" for length in shape)


def _given_axes(header: Header, reading: Reading) -> str | None:
    axes = reading.axes
    if not axes or isinstance(header.array, Picture):  # A picture's axes are never in doubt.
        return None
    shape = header.array.shape
    if reading.any_channels and len(axes) not in (long_axis_count(shape), len(shape)):
        return axes.replace("c", "") if "c" in axes else axes + "c"
    return axes


def _guessed_axes(long_sides: list[int], reading: Reading) -> str | None:
    if len(long_sides) == 2:
        return "yx"
    if len(long_sides) == 3 and reading.volumes:
        return "zyx"
    if len(long_sides) == 3 and long_sides[-1] in (3, 4):
        return "yxc"
    return None


def axis_warnings(header: Header, axes: str, geometry: Geometry) -> Iterator[str]:
    """Say where following the header gives something so unusual that the header may be wrong."""
    yield from header.axis_warnings
    spatial = "".join(axis for axis in axes if axis in "zyx")
    if spatial not in ("zyx", "yx"):
        yield f"the axes are declared as {spatial} and were reordered; pass `axes` if that is wrong"
    if geometry.ndim == 2 and geometry.channels > 4:
        yield f"read as an image with {geometry.channels} channels; pass axes=zyx if it is a volume"


def geometry_of(header: Header, axes: str, given_spacing: str | None) -> Geometry:
    """Work out the geometry of each item in an array. The option `spacing` beats the header."""
    lengths = dict(zip(axes, header.array.shape, strict=True))
    spatial = "zyx" if "z" in axes else "yx"
    if given_spacing:
        spacing = Spacing.parse(given_spacing).for_axes(len(spatial))
        if spacing is None:
            raise UnreadableError(f"it is {len(spatial)}D, which spacing={given_spacing} doesn't suit")
    else:
        spacing = _header_spacing(header, axes, spatial)
    extent = triple(lengths[axis] for axis in spatial)
    geometry = Geometry(extent, ndim=len(spatial), channels=lengths.get("c", 1), spacing=spacing)
    check_size(geometry)
    return geometry


def _header_spacing(header: Header, axes: str, spatial: str) -> Spacing | None:
    """The spacing is known only if the step along every axis in space is."""
    steps = dict(header.named_steps or zip(axes, header.steps, strict=False))
    sizes = tuple(steps.get(axis) or 0.0 for axis in spatial)
    return Spacing(sizes, header.unit) if all(_LEAST_SIZE < size < _MOST_SIZE for size in sizes) else None


def traits_of(header: Header, axes: str, counted_by: str, array_id: str) -> Traits:
    """Return what the header says of the items that are read from its array by these axes."""
    traits = header.traits
    # Time points, and sections of what the header calls a volume, are alike. One subject keeps them in one fold.
    is_volume = header.joins_volumes or "z" in (header.axes or "")
    are_sections = is_volume and "z" not in axes
    if (counted_by == "t" or are_sections) and not traits.subject:
        traits = replace(traits, subject=array_id)
    if traits.to_world:
        traits = replace(traits, to_world=to_world_of(header, axes))
    return traits


def to_world_of(header: Header, axes: str) -> Transform | None:
    """Return the map to the world from the (z, y, x) that `axes` names, if the header's affine tells it.

    It does for a volume whose axes are the header's in any order, and for sections along the header's own y and x.
    """
    to_world = header.traits.to_world
    if to_world is None or header.axes is None:
        return None
    stated = "".join(header.axes[axes.index(axis)] for axis in "zyx" if axis in axes)
    if stated in ("zyx", "yx"):
        return to_world
    if sorted(stated) != sorted("zyx"):
        return None
    order = ["zyx".index(axis) for axis in stated]
    return to_world @ Transform.reorienting(order, reverse=(False, False, False), extent=(1, 1, 1))


def check_size(geometry: Geometry) -> None:
    """Raise `UnreadableError` if an item is larger than a dataset can hold."""
    if geometry.channels > limits.CHANNELS:
        raise UnreadableError(f"it has {geometry.channels:,} channels, and the limit is {limits.CHANNELS:,}")
    if geometry.values > limits.ITEM_VALUES or max(geometry.extent) > limits.SIDE:
        raise UnreadableError(
            f"an item of {dimensions(geometry.shape)} is over the limit: "
            f"{limits.ITEM_VALUES:,} values, and {limits.SIDE:,} along an axis"
        )
