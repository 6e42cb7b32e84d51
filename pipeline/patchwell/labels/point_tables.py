"""Points in a CSV or text table."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import SourceError
from patchwell.labels.numbers import decimal_mark, is_number, parse_number
from patchwell.labels.point_columns import columns_by_name, columns_by_position, is_point_header
from patchwell.labels.tables import Row, Table, read_table
from patchwell.options import Options

SUFFIXES = (".csv", ".tsv", ".txt", ".coords", ".xyz")

# Formats whose rows would pass for a table, but whose meaning would be lost.
_OTHER_FORMATS = (".json", ".mod", ".ndjson", ".star", ".xml")


@dataclass(frozen=True, eq=False)
class PointTable:
    """Points as a file gives them, with the columns put in (z,) y, x order."""

    path: Path
    coords: NDArray[np.float64]
    # The axes in the order of the file's columns.
    order: str
    unit: str | None
    items: list[str] | None
    classes: list[str] | None
    notes: tuple[str, ...]


def read_point_table(path: Path, options: Options, is_item: Callable[[str], bool]) -> PointTable:
    """`is_item` says whether a text names an item, which helps to find the item column."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise SourceError(f"{path}: points are read from text tables only; export it as CSV")
    table = read_table(path, is_point_header, comment_may_be_header=not options.point_axes)
    if table.header is None:
        rows, columns = columns_by_position(table, options)
    else:
        rows, columns = table.rows, columns_by_name(table, table.header, options, is_item)
    classes = _names(table, rows, columns.label, "class")
    return PointTable(
        path,
        _numbers(table, rows, [columns.axes[axis] for axis in "zyx" if axis in columns.axes]),
        "".join(sorted(columns.axes, key=columns.axes.__getitem__)),
        columns.unit,
        _names(table, rows, columns.item, "item"),
        classes and list(map(_class_name, classes)),
        columns.notes,
    )


def _class_name(cell: str) -> str:
    """A class number that went through a float array (2.0, 2.000e+00) is still class 2."""
    is_float = re.fullmatch(r"[0-9]+\.[0-9]+(e\+[0-9]{2})?", cell)
    return str(int(float(cell))) if is_float and float(cell).is_integer() else cell


def _numbers(table: Table, rows: list[Row], columns: list[int]) -> NDArray[np.float64]:
    cells = [row.cell(column) for row in rows for column in columns]
    try:
        mark = decimal_mark([cell for cell in cells if is_number(cell)], table.separator)
    except ValueError as error:
        raise SourceError(f"{table.path}: {error}") from None
    values = np.empty(len(cells))
    for at, cell in enumerate(cells):
        try:
            values[at] = parse_number(cell, mark)
        except ValueError:
            values[at] = math.nan
        if not math.isfinite(values[at]):
            raise table.fault(rows[at // len(columns)], f"{cell!r} is not a coordinate such as 12{mark}5")
    return values.reshape(len(rows), len(columns))


def _names(table: Table, rows: list[Row], column: int | None, what: str) -> list[str] | None:
    if column is None:
        return None
    for row in rows:
        if not row.cell(column):
            raise table.fault(row, f"the {what} is blank")
    return [row.cell(column) for row in rows]
