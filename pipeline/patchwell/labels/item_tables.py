"""Tables with a row for each item."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from patchwell.errors import SourceError
from patchwell.labels.names import ItemNames
from patchwell.labels.numbers import is_number
from patchwell.labels.tables import Row, Table, checked, column_key, read_table
from patchwell.wording import some, suggestion

# Column names are compared in lower case, without spaces or punctuation.
_ID_COLUMN = re.compile(
    r"(image|img|file|item|sample|case|patient|subject|scan|study|series|tomo|tomogram|volume|run|experiment)?"
    r"(instance)?(id|ids|uid|name|path|file|filename)|image|img|item|case|patient|subject|scan|tomogram|run|experiment"
)
_ROW_COLUMNS = ("row", "index", "idx", "id")
_SAMPLED_CELLS = 200


@dataclass(frozen=True)
class ItemTable:
    table: Table
    id_column: int | None
    rows: dict[str, Row]
    # Names in the table that are no item's.
    unmatched: list[str] = field(default_factory=list)
    # An item's further rows, as with one for each finding.
    repeats: list[tuple[str, Row]] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return list(map(column_key, self.table.header or ()))

    def column(self, *wanted: str) -> int | None:
        """The first of these columns that the table has."""
        found = next((key for key in map(column_key, wanted) if key and key in self.names), None)
        if found and self.names.count(found) > 1:
            raise SourceError(f"{self.table.path}: two columns are named {found!r}; keep one")
        return self.names.index(found) if found else None

    def chosen(self, option: str, name: str) -> int:
        column = self.column(name)
        if column is None:
            hint = suggestion(name, self.table.header or ())
            raise SourceError(f"{self.table.path}: {option}={name!r} is none of its columns{hint}")
        return column

    def cells(self, column: int) -> dict[str, str]:
        """Each item's cell, if it isn't blank."""
        for item, row in self.repeats:
            if row.cell(column) != (first := self.rows[item]).cell(column):
                raise self.table.fault(row, f"it says something else of {item} than line {first.line}; keep one")
        return {item: cell for item, row in self.rows.items() if (cell := row.cell(column))}


def read_item_table(path: Path, ids: Collection[str], stacked: bool, id_column: str | None) -> ItemTable:
    """With `stacked`, all items are rows of stacks, and a table that names none pairs with them in order."""

    def is_header(cells: list[str]) -> bool:
        keys = list(map(column_key, cells))
        return len(keys) > 1 and (column_key(id_column) in keys if id_column else any(map(_ID_COLUMN.fullmatch, keys)))

    names = ItemNames(ids)
    table = read_table(path, is_header, comment_may_be_header=True)
    column = None if id_column == "" else _naming_column(table, names)
    if table.header is None:
        table = _with_header(table, column, names, len(ids))
    found = ItemTable(table, column, {})
    if id_column:
        column = found.chosen("id_column", id_column)
    if stacked and (column is None or _counts_rows(table, column)):
        counter = column if column is not None or id_column == "" else found.column(*_ROW_COLUMNS)
        return _by_position(found, list(ids), counter)
    if column is not None:
        found = replace(found, id_column=column)
        for item, row in _matched(table, column, names, found.unmatched):
            if found.rows.setdefault(item, row) is not row:
                found.repeats.append((item, row))
    if not found.rows:
        first = f"Its first row is {some(table.rows[0].cells)}" if table.rows else "It has no rows"
        raise SourceError(
            f"{path}: no row matches an item. {first}, and the items are {some(list(islice(ids, 5)))}; "
            "check `id_column`"
        )
    return found


def _matched(table: Table, column: int, names: ItemNames, unmatched: list[str]) -> Iterator[tuple[str, Row]]:
    for row in table.rows:
        name = row.cell(column)
        items = names.by_ending(name) if name else []
        if len(items) > 1:
            raise table.fault(row, f"{name!r} could be any of {some(items)}; use the whole id, or `include`")
        # A patient's label holds for each series in the patient's folder.
        items = items or (names.matches(name) if name else [])
        unmatched += [] if items else [name]
        yield from ((item, row) for item in items)


def _naming_column(table: Table, names: ItemNames) -> int | None:
    """The column whose cells name the most items, singly if possible."""
    keys = list(map(column_key, table.header or ()))
    width = max((len(row.cells) for row in table.rows[:_SAMPLED_CELLS]), default=0)
    by_name = [column for column, key in enumerate(keys) if _ID_COLUMN.fullmatch(key)]

    def reach(column: int, rows: Sequence[Row]) -> tuple[int, bool, int]:
        cells = {row.cell(column) for row in rows} - {""}
        # Labels and counters are numbers, and may be the names of files by chance.
        if by_name and column not in by_name and all(map(is_number, cells)):
            return 0, False, 0
        return sum(bool(names.matches(cell)) for cell in cells), column in by_name, -column

    for rows in (table.rows[:_SAMPLED_CELLS], table.rows):
        reaches = {column: reach(column, rows) for column in range(width) if column >= len(keys) or keys[column]}
        best = max(reaches, key=reaches.__getitem__, default=None)
        if best is not None and reaches[best][0]:
            return best
    return None


def _with_header(table: Table, column: int | None, names: ItemNames, items: int) -> Table:
    """Drop the title rows of a table whose column names aren't the usual ones, and find its header, if it has one."""
    width = Counter(len(row.cells) for row in table.rows).most_common(1)[0][0] if table.rows else 0
    if column is None:
        # Only the count tells a name from a header, but a number is never one.
        first = len(table.rows) - items
        numeric = next((at for at, row in enumerate(table.rows) if is_number(row.cells[-1])), None)
        first = numeric if numeric is not None else first if 0 <= first <= 5 else 1
    else:
        first = next(at for at, row in enumerate(table.rows) if names.matches(row.cell(column)))
        first = min(first, next((at + 1 for at, row in enumerate(table.rows) if len(row.cells) >= width), first))
    header = table.rows[first - 1].cells if first and len(table.rows[first - 1 : first]) else []
    return checked(replace(table, header=header if len(header) >= width else None, rows=table.rows[first:]))


def _counts_rows(table: Table, column: int) -> bool:
    return all(row.cell(column).isdecimal() for row in table.rows)


def _by_position(found: ItemTable, ids: list[str], column: int | None) -> ItemTable:
    table = found.table
    if column is None or not _counts_rows(table, column):
        if len(table.rows) != len(ids):
            raise SourceError(
                f"{table.path}: no column names the items, and its {len(table.rows):,} rows can't pair with "
                f"{len(ids):,} items in order; check `id_column`"
            )
        return ItemTable(table, column, dict(zip(ids, table.rows, strict=True)))
    numbers = [int(row.cell(column)) for row in table.rows]
    first = 1 if 0 not in numbers and len(ids) in numbers else 0
    for number, row in zip(numbers, table.rows, strict=True):
        if not 0 <= number - first < len(ids) or found.rows.setdefault(ids[number - first], row) is not row:
            raise table.fault(
                row, f"{number} is repeated or no row of the {len(ids):,} items; id_column='' pairs in order"
            )
    return replace(found, id_column=column)
