"""The metadata that makes a part an OME-Zarr 0.5 image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from patchwell.geometry import Geometry
from patchwell.store.arrays import array_metadata
from patchwell.store.files import METADATA, write_file, write_group
from patchwell.store.layout import Layout
from patchwell.store.shards import sharding_codec
from patchwell.units import SI_NAMES

LEVEL = "0"

Value = TypeVar("Value")


def stored_axes(geometry: Geometry, channel: Value, spatial: Sequence[Value]) -> list[Value]:
    """A value for each axis of the stored array, which has c only for several channels and z only for a volume."""
    return ([channel] if geometry.channels > 1 else []) + list(spatial[-geometry.ndim :])


def write_image_metadata(folder: Path, name: str, geometry: Geometry, layout: Layout, dtype: np.dtype[Any]) -> None:
    spacing = geometry.spacing
    unit = {"unit": SI_NAMES.get(spacing.unit, spacing.unit)} if spacing and spacing.unit else {}
    axes = stored_axes(
        geometry, {"name": "c", "type": "channel"}, [{"name": axis, "type": "space", **unit} for axis in "zyx"]
    )
    metadata = array_metadata(
        stored_axes(geometry, geometry.channels, layout.extent),
        dtype,
        stored_axes(geometry, geometry.channels, layout.shard),
        sharding_codec(stored_axes(geometry, 1, layout.chunk)),
        dimension_names=[axis["name"] for axis in axes],
    )
    write_file(folder / LEVEL / METADATA, metadata)
    scale = stored_axes(geometry, 1.0, spacing.sizes if spacing else (1.0, 1.0, 1.0))
    level = {"path": LEVEL, "coordinateTransformations": [{"type": "scale", "scale": scale}]}
    write_group(folder, {"ome": {"version": "0.5", "multiscales": [{"name": name, "axes": axes, "datasets": [level]}]}})
