"""The points' rotations and other columns. A dataset has these tables only if some list gave them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain, compress

import numpy as np

from patchwell.core.arrays import Integers
from patchwell.core.lazy import lazy_property
from patchwell.core.space.points import Column, Points, Rotations
from patchwell.errors import DatasetError
from patchwell.fs.paths import Location
from patchwell.store.arrays import pack_any_text, unpack_text
from patchwell.store.tables.ragged import Columns, Ragged, ReadColumn

ROTATIONS = "point_rotations"
COLUMNS = "point_columns"


def encode_details(lists: Sequence[Points | None]) -> Columns:
    """Return the columns to store. An item takes room only in those that it has."""
    stored: Columns = {}
    rotations = [points.rotations if points else None for points in lists]
    given = [matrices for matrices in rotations if matrices is not None]
    if given:
        lengths = [0 if matrices is None else len(matrices) for matrices in rotations]
        stored |= Ragged.of(lengths, matrix=np.concatenate(given)).as_table(ROTATIONS)

    # A name that has numbers in one list and text in another makes two stored columns.
    by_key: dict[tuple[str, bool], dict[int, Column]] = {}
    for row, points in enumerate(lists):
        for name, column in (points.columns if points else {}).items():
            by_key.setdefault((name, column.dtype == object), {})[row] = column
    if not by_key:
        return stored
    has = np.zeros((len(lists), len(by_key)), np.uint8)
    for number, ((_, is_text), by_row) in enumerate(by_key.items()):
        has[list(by_row), number] = 1
        path = _path_of(number, is_text=is_text)
        if is_text:
            stored[path] = pack_any_text(chain.from_iterable(by_row.values()))
        else:
            stored[path] = np.concatenate(list(by_row.values()))
    return stored | {
        f"{COLUMNS}/name": pack_any_text(name for name, _ in by_key),
        f"{COLUMNS}/is_text": np.array([is_text for _, is_text in by_key], np.uint8),
        f"{COLUMNS}/has": has,
    }


def _path_of(number: int, *, is_text: bool) -> str:
    return f"{COLUMNS}/{'text' if is_text else 'numbers'}_{number}"


class PointDetails:
    """Reads them back. `lengths` is the number of points of each item, and `tables` names those of the version.

    Its methods raise `DatasetError` if a table is damaged. `folder` is the version's, for that message.
    """

    def __init__(self, folder: Location, read: ReadColumn, tables: Sequence[str], lengths: Integers) -> None:
        self._folder = folder
        self._lengths = lengths
        self._read = read
        self._tables = tables
        self._column = cache(partial(_read_ragged, folder, read, lengths))

    def rotations(self, row: int) -> Rotations | None:
        """Return an item's rotations, if it has any."""
        if ROTATIONS not in self._tables:
            return None
        (matrices,) = Ragged.read(self._read, ROTATIONS, "matrix")[row]
        if len(matrices) not in (0, self._lengths[row]):
            raise DatasetError(f"{self._folder / ROTATIONS}: it is damaged (it doesn't have a row for each point)")
        return matrices if len(matrices) else None

    def columns(self, row: int) -> Mapping[str, Column]:
        """Return an item's other columns. Each is read when it is asked for, since a refinement has dozens."""
        if COLUMNS not in self._tables:
            return {}
        numbers = np.flatnonzero(self._read(f"{COLUMNS}/has")[row]).tolist()
        return _PointColumns(self, row, {self._names[number]: number for number in numbers})

    def items_with_rotations(self, rows: Integers) -> int:
        """Count those of these items whose points have rotations."""
        if ROTATIONS not in self._tables:
            return 0
        return int(np.count_nonzero(Ragged.read(self._read, ROTATIONS, "matrix").lengths[rows]))

    def column_names(self, rows: Integers) -> list[str]:
        """Name the columns that any of these items has."""
        if COLUMNS not in self._tables:
            return []
        item_counts = np.count_nonzero(self._read(f"{COLUMNS}/has")[rows], axis=0)
        return list(dict.fromkeys(compress(self._names, item_counts)))

    def values(self, number: int, row: int) -> Column:
        """Return an item's part of one stored column."""
        return self._column(number)[row][0]

    def check_inherited(self) -> None:
        """Read all that a later run takes over."""
        self.rotations(0)
        if COLUMNS in self._tables:
            for number in range(len(self._names)):
                self._column(number)

    @lazy_property
    def _names(self) -> tuple[str, ...]:
        return unpack_text(self._read(f"{COLUMNS}/name"))


def _read_ragged(folder: Location, read: ReadColumn, lengths: Integers, number: int) -> Ragged:
    is_text = bool(read(f"{COLUMNS}/is_text")[number])
    path = _path_of(number, is_text=is_text)
    values = read(path)
    if is_text:
        values = np.array(unpack_text(values), object)
        values.flags.writeable = False
    table = Ragged.of(lengths * read(f"{COLUMNS}/has")[:, number], values=values)
    if table.row_count != len(values):
        raise DatasetError(f"{folder / path}: it is damaged (it doesn't have a value for each point)")
    return table


class _PointColumns(Mapping[str, Column]):
    def __init__(self, details: PointDetails, row: int, numbers: Mapping[str, int]) -> None:
        self._details = details
        self._row = row
        self._numbers = numbers

    def __getitem__(self, name: str) -> Column:
        return self._details.values(self._numbers[name], self._row)

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __repr__(self) -> str:
        return f"<columns {', '.join(map(repr, self))}>"

    def __reduce__(self) -> tuple[type, tuple[dict[str, Column]]]:
        return dict, (dict(self),)
