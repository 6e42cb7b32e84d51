"""Reading what `item_record` recorded, for the items of one part or of many."""

from abc import ABC, abstractmethod
from dataclasses import fields
from typing import Any

from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.lazy import lazy_property
from patchwell.core.statistics import Moments


class ItemFields(ABC):
    """The recorded fields of some stored items, each as an array with a row for each item.

    Code outside `store` reads fields through these properties, and so needn't know the names that they are stored
    under. Masks have only `keys`, `source_keys`, `shapes` and `source_bytes`.
    """

    @abstractmethod
    def column(self, name: str) -> NDArray[Any]:
        """Return the field that is stored under this name, for every item."""

    @property
    def keys(self) -> Integers:
        """The digests of everything that decides the items' stored voxels."""
        return self.column("key")

    @property
    def source_keys(self) -> Integers:
        """The keys of masks without their class ids."""
        return self.column("source_key")

    @property
    def fingerprints(self) -> Integers:
        """The digests of the source files' paths, sizes and modification times."""
        return self.column("fingerprint")

    @property
    def source_bytes(self) -> Integers:
        """Each item's share of its source file's size."""
        return self.column("source_bytes")

    @property
    def shapes(self) -> Integers:
        """Each item's (y, x) or (z, y, x) shape."""
        return self.column("shape")

    @property
    def voxel_sizes(self) -> Floats:
        """Each item's voxel size along each axis, in its own unit. It is 0 where it is unknown."""
        return self.column("spacing")

    @property
    def unit_codes(self) -> Integers:
        """The unit of each item's voxel size, as a position in `item_record.UNITS`."""
        return self.column("unit")

    @property
    def source_grids(self) -> Floats:
        """For each item, three rows: its source's own shape, and the steps and shifts of `source_grid`."""
        return self.column("source_grid")

    @property
    def errors(self) -> Floats:
        """The rms error of each item's downcast, as a fraction of its std."""
        return self.column("error")

    @property
    def flags(self) -> Integers:
        """The sum of the `ItemFlag` values that apply to each item."""
        return self.column("remarks")

    @property
    def thresholds(self) -> Floats:
        """For each item and channel, the value above which a voxel is foreground, or below if that is dark."""
        return self.column("threshold")

    @property
    def finite_counts(self) -> Integers:
        """For each item and channel, how many values are finite. It reads less than `moments.count` does."""
        return self.column("count")

    @lazy_property
    def moments(self) -> Moments:
        """The statistics of each item and channel."""
        return Moments(*(self.column(field.name) for field in fields(Moments)))
