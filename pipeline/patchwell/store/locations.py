"""Where items' voxels lie: a part, and a row of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.space.transform import Transform
from patchwell.core.units import ANGSTROMS
from patchwell.errors import DatasetError
from patchwell.fs import failures
from patchwell.fs.paths import Location
from patchwell.store.parts.folders import RECORD, part_path
from patchwell.store.parts.image import LINKED_IMAGE, Image
from patchwell.store.parts.item_fields import ItemFields
from patchwell.store.parts.item_record import UNITS
from patchwell.store.parts.linked import LINKED_PACK, LinkedImage, LinkedPack
from patchwell.store.parts.pack import Pack
from patchwell.store.parts.part import Part
from patchwell.store.records import read_record

# Stands for the part of an item that is in none, such as a missing mask.
NOWHERE = -1

_KINDS: dict[str, Callable[[str, Location, dict[str, Any]], Part]] = {
    "image": Image,
    "pack": Pack,
    LINKED_IMAGE: LinkedImage,
    LINKED_PACK: LinkedPack,
}


def read_part(root: Location, name: str) -> Part:
    """Open a finished part. Raises `DatasetError` if its record is missing, damaged or of an unknown kind."""
    folder = part_path(root, name)
    record = read_record(folder / RECORD)
    with failures.reading(folder / RECORD):
        if record["kind"] not in _KINDS:
            raise DatasetError(f"{folder}: parts of kind {record['kind']!r} need a newer Patchwell")
        return _KINDS[record["kind"]](name, folder, record)


def masks_in(part: Part) -> Part | None:
    """Return the masks that a part holds: an image's own mask, or a pack of masks itself. None if it holds none."""
    if isinstance(part, Image):
        return part.mask
    return part if part.storage.is_mask else None


@dataclass(frozen=True, eq=False)
class ItemLocations(ItemFields):
    """The part and the row in which each of some items is stored.

    It also gathers their recorded fields from those parts, with zeros for an item that is stored nowhere.

    Attributes:
        names: The names of parts.
        part: For each item, a position in `names`, or `NOWHERE`.
        row: For each item, its row in that part.
        load: Opens a part, given its name.
    """

    names: Sequence[str]
    part: NDArray[np.int32]
    row: NDArray[np.int32]
    load: Callable[[str], Part]

    @property
    def found(self) -> NDArray[np.bool_]:
        """For each item, whether it is stored anywhere."""
        return np.asarray(self.part != NOWHERE)

    def at(self, item: int) -> tuple[Part, int] | None:
        """Return an item's part and row, or None if it is stored nowhere."""
        number = self.part[item]
        if number == NOWHERE:
            return None
        return self.load(self.names[number]), int(self.row[item])

    def __getitem__(self, item: int) -> tuple[Part, int]:
        """Return the part and row of an item that is known to be stored."""
        location = self.at(item)
        assert location is not None
        return location

    def each(self, items: Integers) -> list[tuple[Part, int]]:
        """Return the parts and rows of items that are known to be stored."""
        numbers = self.part[items].tolist()
        assert NOWHERE not in numbers
        parts = {number: self.load(self.names[number]) for number in set(numbers)}
        return list(zip(map(parts.__getitem__, numbers), self.row[items].tolist(), strict=True))

    def take(self, items: Integers) -> "ItemLocations":
        """Return the locations of just these items."""
        return replace(self, part=self.part[items], row=self.row[items])

    def by_part(self) -> Iterator[tuple[Part, Integers, Integers]]:
        """Yield each part in use, with the positions of its items here and their rows there."""
        order = np.argsort(self.part, kind="stable")
        cuts = np.flatnonzero(np.diff(self.part[order])) + 1
        for items in np.split(order, cuts):
            if len(items) and self.part[items[0]] != NOWHERE:
                part = self.load(self.names[self.part[items[0]]])
                yield part, items, self.row[items].astype(np.int64)

    def column(self, name: str) -> NDArray[Any]:
        """Gather one of the parts' fields for each item, with zeros for an item that is stored nowhere."""
        gathered = None
        for part, items, rows in self.by_part():
            values = part.column(name)
            if gathered is None:
                gathered = np.zeros((len(self.part), *values.shape[1:]), values.dtype)
            gathered[items] = values[rows]
        if gathered is None:
            return np.zeros(len(self.part), np.int64)
        return gathered

    @property
    def voxel_sizes_or_cubes(self) -> Floats:
        """Each item's voxel size in its own unit, or 1 along every axis where that is unknown."""
        sizes = self.voxel_sizes
        return np.where(sizes.all(axis=1, keepdims=True), sizes, 1.0)

    @property
    def spacings(self) -> Floats:
        """Each item's voxel size in angstroms, or 0 where that is unknown."""
        angstroms = np.array([ANGSTROMS.get(unit or "", 0) for unit in UNITS])
        return np.asarray(self.voxel_sizes * angstroms[self.unit_codes, None])

    def to_world(self, item: int) -> Transform | None:
        """Return the map from a stored item's voxels to millimetres in the world, or None if it has none."""
        part, row = self[item]
        return part.to_world(row)

    def tidied(self) -> "ItemLocations":
        """Keep only the names that are used, in order, so that equal locations are stored alike."""
        used = np.unique(self.part[self.found]).tolist()
        names = sorted({self.names[number] for number in used})
        positions = {name: position for position, name in enumerate(names)}
        # `NOWHERE` is -1, so it picks the last entry and stays what it is.
        new_numbers = np.array([*(positions.get(name, NOWHERE) for name in self.names), NOWHERE], np.int32)
        return replace(self, names=names, part=new_numbers[self.part])
