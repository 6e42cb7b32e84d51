"""The metadata that makes a part an OME-Zarr 0.5 image."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.core.space.geometry import Geometry, triple
from patchwell.core.units import SI_NAMES, Spacing
from patchwell.fs.files import write_file
from patchwell.fs.paths import Location
from patchwell.store.arrays import array_metadata
from patchwell.store.parts.layout import Layout
from patchwell.store.parts.storage import Storage
from patchwell.store.records import METADATA, write_group

# Where a part keeps its array, and where an image keeps its mask.
LEVEL = "0"
MASK = "labels/mask"

# The percentiles that viewers and pictures show as black and white.
CONTRAST = (0.5, 99.5)
_COLOURS = ("FF0000", "00FF00", "0000FF", "FF00FF", "00FFFF", "FFFF00")
_WHITE = "FFFFFF"

Value = TypeVar("Value")
# The steps and the shifts of a `CoarserLevel`.
LevelGrid = tuple[Sequence[float], Sequence[float]]


def stored_axes(storage: Storage, channel: Value, spatial: Sequence[Value]) -> list[Value]:
    """Pick a value for each axis of the stored array, from one for c and one for each of z, y and x.

    The array has a c axis only if there are several channels, and a z axis only for a volume.
    """
    values = list(spatial[-storage.ndim :])
    if storage.channels > 1:
        return [channel, *values]
    return values


def image_attributes(
    name: str, spacing: Spacing | None, ndim: int, *, has_channels: bool, coarser: Sequence[LevelGrid] = ()
) -> dict[str, Any]:
    """Return the OME attributes of an image, with any coarser levels of resolution."""
    axes = [{"name": axis, "type": "space"} for axis in "zyx"[-ndim:]]
    if spacing and spacing.unit:
        for axis in axes:
            axis["unit"] = SI_NAMES.get(spacing.unit, spacing.unit)
    sizes = np.array(spacing.sizes if spacing else [1.0] * ndim)
    if has_channels:
        axes.insert(0, {"name": "c", "type": "channel"})
    datasets = []
    for number, (steps, shifts) in enumerate([((1, 1, 1), (0, 0, 0)), *coarser]):
        scale = (sizes * steps[-ndim:]).tolist()
        transformations = [{"type": "scale", "scale": [1.0] * has_channels + scale}]
        if any(shifts):
            translation = (sizes * shifts[-ndim:]).tolist()
            transformations.append({"type": "translation", "translation": [0.0] * has_channels + translation})
        datasets.append({"path": str(number), "coordinateTransformations": transformations})
    return {"version": "0.5", "multiscales": [{"name": name, "axes": axes, "datasets": datasets}]}


def display_attributes(levels: Floats, shape: Sequence[int]) -> dict[str, Any]:
    """Return the OME attributes that tell a viewer how to show an image at first.

    Args:
        levels: Four stored numbers for each channel: the least, the one to show as black, the one to show as white,
            and the greatest.
        shape: The image's (y, x) or (z, y, x) shape.
    """
    is_rgb = len(levels) == 3 and len(shape) == 2
    channels = []
    for number, channel_levels in enumerate(levels.tolist()):
        shown_in_grey = number == 0 and not is_rgb
        channels.append(
            {
                "label": f"channel {number}",
                "color": _WHITE if shown_in_grey else _COLOURS[number % len(_COLOURS)],
                "active": is_rgb or number == 0,
                "window": _window(*channel_levels),
            }
        )
    view = {"model": "color" if len(levels) > 1 else "greyscale", "defaultZ": triple(shape)[0] // 2}
    return {"omero": {"channels": channels, "rdefs": view}}


def _window(least: float, black: float, white: float, greatest: float) -> dict[str, float]:
    """Return a channel's contrast window, whose ranges are never empty."""
    if not least < greatest:
        greatest = least + max(abs(least), 1)
    if not black < white:
        black = least
        white = greatest
    return {"min": least, "start": black, "end": white, "max": greatest}


def write_array_metadata(folder: Location, layout: Layout, storage: Storage) -> None:
    """Write the metadata of the array that holds one level of an image or of its mask."""
    metadata = array_metadata(
        stored_axes(storage, storage.channels, layout.extent),
        storage.dtype,
        stored_axes(storage, storage.channels, layout.shard),
        storage.codec(stored_axes(storage, 1, layout.chunk)),
        dimension_names=stored_axes(storage, "c", "zyx"),
    )
    write_file(folder / METADATA, metadata)


def write_image_metadata(
    folder: Location, geometry: Geometry, *, name: str, coarser: Sequence[LevelGrid], contrast: Floats | None
) -> None:
    """Write the metadata of an image or of its mask. `contrast` is for `display_attributes`, and None for a mask."""
    has_channels = contrast is not None and len(contrast) > 1
    ome = image_attributes(name, geometry.spacing, geometry.ndim, has_channels=has_channels, coarser=coarser)
    if contrast is not None:
        ome |= display_attributes(contrast, geometry.shape)
    else:
        ome["image-label"] = {"source": {"image": "../../"}}
        write_group(folder.parent, {"ome": {"version": "0.5", "labels": [folder.name]}})
    write_group(folder, {"ome": ome})
