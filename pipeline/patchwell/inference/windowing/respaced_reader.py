"""An item at the voxel size that a model's patches were served at."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Integers
from patchwell.core.space.geometry import Box, Geometry, Triple, triple
from patchwell.core.space.transform import SourceGrid, Transform
from patchwell.core.units import ANGSTROMS, Spacing
from patchwell.errors import OptionError
from patchwell.reader.output_buffer import OutputBuffer
from patchwell.store.parts.part import CoarserLevel
from patchwell.stream.augmentation.warping import Warp
from patchwell.stream.items.item_reader import ItemReader, PreparedReader
from patchwell.stream.loading.warped_reading import WarpSource, nearest_finer_level, read_warped
from patchwell.stream.normalisation.normaliser import Normaliser
from patchwell.stream.selecting.respacing import Respacing


class RespacedReader:
    """Reads as `patches(spacing=...)` does: it normalises first, and then interpolates.

    It has those members of an `ItemReader` that predicting needs. Its source is the grid that scores go back to.

    Args:
        reader: The item on its own grid.
        spacing: The voxel size to serve.
        to_file: Whether the source is the file's grid, and not the item's.

    Raises:
        OptionError: The item's voxel size is unknown, or far from `spacing`.
    """

    def __init__(self, reader: ItemReader, spacing: str, to_file: bool) -> None:
        own = reader.geometry
        if own.spacing is None or own.spacing.unit is None:
            raise OptionError(
                f"{reader.id}: its voxel size is unknown, and the model was trained at spacing={spacing!r}; "
                "give `spacing` to `scan` or `prepare`"
            )
        in_angstroms = np.array([own.spacing.sizes]) * ANGSTROMS[own.spacing.unit]
        respacing = Respacing.checked(spacing, in_angstroms, np.array([own.shape]))
        steps = respacing.steps[0]
        served_spacing = Spacing(tuple((steps * own.spacing.sizes).tolist()), own.spacing.unit)

        self._reader = reader
        self._to_item = Transform.scaling(steps)
        self._read_box = reader.normalised
        self._levels = {}
        if isinstance(reader, PreparedReader):
            level = nearest_finer_level(reader.image[0], np.array(self._to_item.steps))
            if level:
                self._read_box = partial(reader.normalised, level=level)
                self._levels = {0: level}
        self.geometry = replace(own, extent=triple(respacing.shapes[0]), spacing=served_spacing)
        self.placement = reader.placement.of_grid(self._to_item)
        source = reader.source_grid if to_file else SourceGrid(own.extent, Transform.identity())
        self.source_grid = replace(source, to_source=source.to_source @ self._to_item)

    def normalised(self, box: Box, normaliser: Normaliser) -> NDArray[np.float32]:
        """Read a box as a training patch would have it."""
        to_item = self._to_item @ Transform.scaling((1, 1, 1), box.start)
        return read_scaled(self._read_box, self._reader.geometry, normaliser, to_item, box.shape, self._levels)


def read_scaled(
    read_box: Callable[[Box, Normaliser], NDArray[np.float32]],
    geometry: Geometry,
    normaliser: Normaliser,
    to_item: Transform,
    shape: Triple,
    levels: Mapping[int, CoarserLevel],
) -> NDArray[np.float32]:
    """Read an item at another scale, with the interpolation that training samples get.

    Args:
        read_box: Gives the item's normalised values in a box.
        geometry: The item's own grid.
        normaliser: How it is normalised.
        to_item: From the voxels of the result to the item's.
        shape: The (z, y, x) shape of the result.
        levels: As for `WarpSource`, if `read_box` reads a coarser level of a pyramid.
    """

    def read(patches: list[int], origins: Integers, boxes: OutputBuffer) -> None:
        for number, origin in enumerate(origins):
            boxes.values_of(number)[:] = read_box(Box(triple(origin), boxes.size_of(number)), normaliser)

    channels = geometry.channels * normaliser.windows
    values = np.empty((channels, *shape), np.float32)
    output = OutputBuffer.on(values[np.newaxis], channels, shape)
    warp = Warp(to_item.matrix, zoom=1 / np.array(to_item.steps))
    read_warped(WarpSource(read, np.array([geometry.extent]), values.dtype, levels), [warp], output)
    return values
