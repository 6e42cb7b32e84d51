"""The tables of a version, each with the code that writes it beside the code that reads it.

`encode` returns a table's columns by their paths. An instance reads them back, each only when it is asked for, so
opening a dataset costs few requests and a damaged column harms only those who need it. The patch index does the same
in `patch_index`. The order in which `encode` gives the columns goes into a version's digest, so it must stay.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Booleans, Floats, Integers
from patchwell.core.kinds import Kind
from patchwell.core.space.grid import Grid
from patchwell.core.space.points import Points
from patchwell.core.statistics import Moments
from patchwell.store.arrays import pack_text, unpack_text
from patchwell.store.locations import ItemLocations
from patchwell.store.parts.part import Part
from patchwell.store.tables.patch_index import ClassCounts, PointTable, point_counts
from patchwell.store.tables.point_details import encode_details
from patchwell.store.tables.ragged import Columns, ReadColumn


@dataclass(frozen=True)
class StoredItems:
    """A row for each item, which says what it is called, where it came from, and its shape, fold and group."""

    read: ReadColumn

    @staticmethod
    def encode(
        *,
        ids: Iterable[str],
        files: Iterable[str],
        shapes: Integers,
        folds: NDArray[np.int16],
        groups: NDArray[np.uint64],
    ) -> Columns:
        return {
            "items/id": pack_text(ids),
            "items/file": pack_text(files),
            "items/shape": shapes,
            "items/fold": folds,
            "items/group": groups,
        }

    def ids(self) -> tuple[str, ...]:
        return unpack_text(self.read("items/id"))

    def files(self) -> tuple[str, ...]:
        return unpack_text(self.read("items/file"))

    def shapes(self) -> Integers:
        return self.read("items/shape")

    def folds(self) -> NDArray[np.int16]:
        return self.read("items/fold")

    def groups(self) -> NDArray[np.uint64]:
        return self.read("items/group")

    def check_inherited(self) -> None:
        """Read the columns that a later run takes over. It finds the shapes in the parts."""
        for name in ("id", "file", "fold", "group"):
            self.read(f"items/{name}")


@dataclass(frozen=True)
class StoredMoments:
    """The moments of each image, by channel. They are copied from the parts, so that pooling them opens none."""

    read: ReadColumn

    @staticmethod
    def encode(moments: Moments) -> Columns:
        return {f"stats/{field.name}": getattr(moments, field.name) for field in fields(Moments)}

    def of(self, rows: Integers | slice) -> Moments:
        return Moments(*(self.read(f"stats/{field.name}")[rows] for field in fields(Moments)))


@dataclass(frozen=True)
class StoredLocations:
    """Where each item's array of one kind lies, and the key that it was made under."""

    read: ReadColumn
    kind: str

    @staticmethod
    def encode(kind: str, locations: ItemLocations) -> Columns:
        tidied = locations.tidied()
        return {
            f"{kind}/parts": pack_text(tidied.names),
            f"{kind}/part": tidied.part,
            f"{kind}/row": tidied.row,
            f"{kind}/key": tidied.keys,
        }

    def part_names(self) -> tuple[str, ...]:
        return unpack_text(self.read(f"{self.kind}/parts"))

    def locations(self, load_part: Callable[[str], Part]) -> ItemLocations:
        return ItemLocations(
            self.part_names(), self.read(f"{self.kind}/part"), self.read(f"{self.kind}/row"), load_part
        )

    def keys(self) -> Integers:
        return self.read(f"{self.kind}/key")

    def check_inherited(self) -> None:
        """Read the columns that a later run takes over."""
        for name in ("parts", "part", "row", "key"):
            self.read(f"{self.kind}/{name}")


@dataclass(frozen=True)
class StoredMaskIds:
    """The class id that each value in the masks' sources was given."""

    NAME = "mask_values"

    read: ReadColumn

    @staticmethod
    def encode(ids_by_value: Mapping[int, int]) -> Columns:
        values, ids = np.array(sorted(ids_by_value.items()), np.int64).reshape(-1, 2).T
        return {"mask_values/value": values, "mask_values/id": ids.astype(np.uint16)}

    def ids_by_value(self) -> dict[int, int]:
        values = self.read("mask_values/value").tolist()
        ids = self.read("mask_values/id").tolist()
        return dict(zip(values, ids, strict=True))


@dataclass(frozen=True)
class StoredPoints:
    """The items' pick lists, and how many of their points lie in each patch of the version's grid."""

    read: ReadColumn

    @staticmethod
    def encode(lists: Sequence[Points | None], shapes: Integers, grid: Grid) -> Columns:
        points = PointTable.from_lists(lists, ndim=shapes.shape[1])
        return {
            "points/labelled": np.array([listed is not None for listed in lists], np.uint8),
            **points.as_table(Kind.POINTS),
            **point_counts(points, shapes, grid).as_table("point_counts"),
            **encode_details(lists),
        }

    def has_list(self) -> Booleans:
        return self.read("points/labelled").view(np.bool_)

    def points(self) -> PointTable:
        return PointTable.read(self.read, Kind.POINTS, "coords", "classes")

    def counts(self) -> ClassCounts:
        return ClassCounts.read(self.read, "point_counts", "patch", "class", "count")

    def check_inherited(self) -> None:
        """Read the columns that a later run takes over. It counts the points again."""
        self.has_list()
        self.points()


@dataclass(frozen=True)
class StoredLabels:
    """Each item's label: a class id, a number to regress on, or NaN if it has none."""

    read: ReadColumn

    @staticmethod
    def encode(labels: Floats) -> Columns:
        return {"labels/value": labels}

    def labels(self) -> NDArray[np.float64]:
        return self.read("labels/value")


@dataclass(frozen=True)
class StoredSkips:
    """The files and items that the run couldn't use, each with the cause."""

    NAME = "skipped"

    read: ReadColumn

    @staticmethod
    def encode(skipped: Sequence[tuple[str, str]]) -> Columns:
        # A NUL would end the text early.
        return {
            "skipped/name": pack_text(name.replace("\0", "") for name, _ in skipped),
            "skipped/cause": pack_text(cause.replace("\0", "") for _, cause in skipped),
        }

    def skipped(self) -> list[tuple[str, str]]:
        names = unpack_text(self.read("skipped/name"))
        causes = unpack_text(self.read("skipped/cause"))
        return list(zip(names, causes, strict=True))


def moments_in_parts(locations: ItemLocations) -> Moments:
    """Read each item's moments from the part that holds it."""
    return Moments(*(locations.column(field.name) for field in fields(Moments)))
