"""One volume or image of a dataset."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.geometry import triple
from patchwell.grid import Sides, per_axis
from patchwell.lazy import lazy_property
from patchwell.points import Points
from patchwell.quantiles import Floats
from patchwell.stats import Stats
from patchwell.store.parts import Part, part_path
from patchwell.store.versions import Version
from patchwell.store.voxels import VoxelReader
from patchwell.wording import dimensions


class Item:
    """Made by indexing a `Dataset`. Axes are (z,) y, x."""

    def __init__(self, version: Version, reader: VoxelReader, row: int) -> None:
        self._version, self._reader, self._row = version, reader, row

    def __repr__(self) -> str:
        return f"<Item {self.id!r}: {dimensions(self.shape)}, stored as {self.dtype}>"

    @property
    def _part(self) -> Part:
        return self._reader.part(self._version.parts[self._row])

    @property
    def id(self) -> str:
        return self._version.ids[self._row]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._part.geometry.shape

    @property
    def channels(self) -> int:
        return self._part.geometry.channels

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """The voxel size along each axis, if known."""
        spacing = self._part.geometry.spacing
        return spacing.sizes if spacing else None

    @property
    def spacing_unit(self) -> str | None:
        """Such as `angstrom`, `nm`, `um` or `mm`, if known."""
        spacing = self._part.geometry.spacing
        return spacing.unit if spacing else None

    @lazy_property
    def stats(self) -> Stats:
        return self._version.stats(np.array([self._row]))

    @property
    def points(self) -> Points | None:
        """None if the item isn't labelled; empty if its pick list is."""
        return self._version.points(self._row)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The stored type. `read` always gives float32."""
        return self._part.encoding.dtype

    @property
    def error(self) -> float:
        """The downcast's rms error over the std between the 0.1 and 99.9 percentiles; 0.0 if exact."""
        return self._part.error

    @property
    def zarr_path(self) -> str:
        """The item as an OME-Zarr image, in which value = stored * `scale` + `offset`."""
        return str(part_path(self._version.root, self._part.name))

    @property
    def scale(self) -> Floats:
        return self._part.encoding.scale.copy()

    @property
    def offset(self) -> Floats:
        return self._part.encoding.offset.copy()

    def read(self, origin: Sides | None = None, size: Sides | None = None) -> NDArray[np.float32]:
        """A (C, *size) box in the source's units, by default from the first voxel to the last.

        Whatever lies outside the item is 0.
        """
        part, ndim = self._part, len(self.shape)
        start = per_axis("origin", 0 if origin is None else origin, ndim, positive=False)
        rest = [length - at for length, at in zip(self.shape, start, strict=True)]
        sides = per_axis("size", rest if size is None else size, ndim)
        out = np.empty((self.channels, *triple(sides)), np.float32)
        self._reader.read(part, triple(start, z=0), part.encoding.to_values(), out)
        return out.reshape(self.channels, *sides)
