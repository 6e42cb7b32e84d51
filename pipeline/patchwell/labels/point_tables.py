"""Points in a CSV or text table."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import SourceError
from patchwell.labels.numbers import decimal_mark, is_number, parse_number
from patchwell.labels.tables import Row, Table, read_table
from patchwell.options import Options
from patchwell.units import unit_named
from patchwell.wording import suggestion

SUFFIXES = (".csv", ".tsv", ".txt", ".coords", ".xyz")

# In order of preference, as `_words` spells them without spaces.
_ITEM_COLUMNS = (
    *("experiment", "run", "runname", "tomoid", "tomoname", "tomogram", "tomogramid", "tomogramname", "tomo"),
    *("item", "imageid", "imagename", "image", "filename", "file", "micrograph"),
)
_CLASS_COLUMNS = ("particletype", "classname", "class", "classid", "label", "type", "category")
_COORDINATE_WORDS = {"coord", "coords", "coordinate", "pos", "position", "center", "centre", "centroid", "in"}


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


@dataclass(frozen=True)
class _Columns:
    axes: dict[str, int]
    unit: str | None = None
    item: int | None = None
    label: int | None = None


def read_point_table(path: Path, options: Options, is_item: Callable[[str], bool]) -> PointTable:
    table = read_table(path, lambda cells: {"x", "y"} <= {axis for axis, _ in _coordinates(cells).values()})
    if table.header is None:
        rows, columns = _by_position(table, options)
    else:
        rows, columns = table.rows, _by_name(table, table.header, options, is_item)
    spatial = [columns.axes[axis] for axis in "zyx" if axis in columns.axes]
    return PointTable(
        path,
        _numbers(table, rows, spatial),
        "".join(sorted(columns.axes, key=columns.axes.__getitem__)),
        columns.unit,
        _names(table, rows, columns.item, "item"),
        _names(table, rows, columns.label, "class"),
    )


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _coordinates(header: list[str]) -> dict[int, tuple[str, str | None]]:
    """The axis and any unit of each column named like `x`, `Position X` or `x (nm)`."""
    names = [[word for word in _words(name) if word not in _COORDINATE_WORDS] for name in header]
    found = {
        column: (words[0], unit_named(words[1]) if words[1:] else None)
        for column, words in enumerate(names)
        if 1 <= len(words) <= 2 and words[0] in ("x", "y", "z") and all(map(unit_named, words[1:]))
    }
    # napari numbers the axes, slowest first.
    numbered = [column for column, words in enumerate(names) if len(words) == 2 and words[0] == "axis"]
    if not found and len(numbered) in (2, 3):
        numbered.sort(key=lambda column: names[column][1])
        return {column: (axis, None) for column, axis in zip(numbered, "zyx"[-len(numbered) :], strict=True)}
    return found


def _by_name(table: Table, header: list[str], options: Options, is_item: Callable[[str], bool]) -> _Columns:
    found = dict(sorted(_coordinates(header).items()))
    letters = [axis for axis, _ in found.values()]
    units = {unit for _, unit in found.values()}
    if len(set(letters)) < len(letters) or len(units) > 1:
        names = ", ".join(header[column] for column in found)
        raise SourceError(f"{table.path}: keep one column an axis, all in one unit; it has {names}")
    if options.point_axes:
        letters = [axis for axis in options.point_axes if axis in "zyx"]
        if len(letters) != len(found):
            raise SourceError(f"{table.path}: point_axes={options.point_axes} doesn't suit {len(found)} coordinates")
    for row in table.rows:
        if len(row.cells) > len(header):
            raise table.fault(row, f"{len(row.cells)} cells stand under {len(header)} column names")

    item = _column(table, header, "id_column", options.id_column, _ITEM_COLUMNS)
    label = _column(table, header, "label_column", options.label_column, _CLASS_COLUMNS)
    if item is None:
        # Under any other name, a column of text that names items must not be overlooked.
        others = [column for column in range(len(header)) if column not in found and column != label]
        values = {column: {row.cell(column) for row in table.rows} for column in others}
        texts = (column for column in others if any(is_item(cell) and not is_number(cell) for cell in values[column]))
        item = next(texts, None)
    return _Columns(dict(zip(letters, found, strict=True)), units.pop(), item, label)


def _column(table: Table, header: list[str], option: str, given: str | None, usual: Sequence[str]) -> int | None:
    names = ["".join(_words(name)) for name in header]
    wanted = usual if given is None else ["".join(_words(given))]
    found = next((name for name in wanted if name in names), None)
    if found is None and given is not None:
        raise SourceError(f"{table.path}: {option}={given!r} is none of its columns{suggestion(given, header)}")
    if found is not None and names.count(found) > 1:
        raise SourceError(f"{table.path}: two columns are named {header[names.index(found)]!r}; keep one")
    return None if found is None else names.index(found)


def _by_position(table: Table, options: Options) -> tuple[list[Row], _Columns]:
    if options.id_column or options.label_column:
        raise SourceError(f"{table.path}: it has no header with x and y, so its columns have no names")
    looks_like_data = [is_number(row.cells[0]) or sum(map(is_number, row.cells)) >= 2 for row in table.rows]
    first = [*looks_like_data, True].index(True)
    titles, rows = table.rows[:first], table.rows[first:]
    if not rows:
        if titles:
            raise SourceError(f"{table.path}: it has neither a header with x and y nor rows of numbers")
        return [], _Columns({"x": 0, "y": 1, "z": 2})

    width = len(rows[0].cells)
    advice = "pass `point_axes` with a letter a column, such as zyx or cxyz_ (c is the class, _ skips)"
    if not options.point_axes and (width > 3 or (titles and len(titles[-1].cells) == width)):
        raise SourceError(f"{table.path}: it doesn't say which of its {width} columns are x, y and z; {advice}")
    letters = options.point_axes or "xyz"[:width]
    for row in rows:
        if len(row.cells) != len(letters):
            raise table.fault(row, f"expected {len(letters)} cells ({letters}), found {len(row.cells)}")
    axes = {axis: letters.index(axis) for axis in "zyx" if axis in letters}
    return rows, _Columns(axes, label=letters.index("c") if "c" in letters else None)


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
