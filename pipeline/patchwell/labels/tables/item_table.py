"""Reading a table that has a row for each item, and finding out which row is whose.

Rows pair with items by a column of names. Where the items are the rows of stacks, and so have no names of their own,
they may also pair by a column of row numbers, or simply in order.
"""

import re
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, takewhile

from patchwell.core.messages import some
from patchwell.errors import SourceError
from patchwell.formats.registry import format_suffix
from patchwell.fs.paths import Location
from patchwell.labels.matching.names import ZERO_PADDED, ItemNames, without_decimals
from patchwell.labels.tables.id_columns import FILE_COLUMN, choose_id_column
from patchwell.labels.tables.large_files import NO_LIMIT, MemoryLimit, TextFile, parse_json
from patchwell.labels.tables.numbers import is_number
from patchwell.labels.tables.rows import Row, Rows
from patchwell.labels.tables.table import Table, checked, column_key, read_single_column, read_table
from patchwell.labels.tables.workbook import is_workbook

# Column names are compared in lower case, without spaces or punctuation.
_ID_COLUMN = re.compile(
    r"(image|img|file|item|sample|case|patient|subject|scan|study|series|tomo|tomogram|volume|run|experiment)?"
    r"(instance)?(id|ids|uid|name|path|file|filename)|image|img|item|case|patient|subject|scan|tomogram|run|experiment"
)
LABEL_COLUMNS = ("label", "labels", "class", "classname", "classid", "target", "category", "diagnosis")
FOLD_COLUMNS = ("fold", "kfold", "cvfold", "foldid")
_ROW_NUMBER_COLUMNS = ("row", "index", "idx", "id")
_SAMPLED_ROWS = 200
_MOST_TITLE_ROWS = 5
# Python refuses to read a whole number of thousands of digits.
_MOST_DIGITS = 100
# The bytes that it takes to note whose a row is.
_COST_A_ROW = 220


@dataclass(frozen=True)
class ItemTable:
    """A table whose rows have been matched to items."""

    table: Table
    # None if the rows were paired in order.
    id_column: int | None
    # Each item's first row, by its id.
    rows: dict[str, Row]
    # Names in the table that are no item's.
    unmatched: list[str] = field(default_factory=list)
    # An item's further rows, as with one for each finding.
    repeats: list[tuple[str, Row]] = field(default_factory=list)

    def cells(self, column: int) -> dict[str, str]:
        """Return each item's cell in a column, unless it is blank. The rows of one item must agree on it."""
        for item, row in self.repeats:
            first = self.rows[item]
            if row.cell(column) != first.cell(column):
                raise self.table.row_error(row, f"it says something else of {item} than line {first.line}; keep one")
        return self.first_cells(column)

    def first_cells(self, column: int) -> dict[str, str]:
        """Return the cell in each item's first row, unless it is blank."""
        shared: dict[str, str] = {}
        cells = {}
        for item, row in self.rows.items():
            cell = row.cell(column)
            if cell:
                cells[item] = shared.setdefault(cell, cell)
        return cells

    def item_error(self, item: str, cause: str) -> SourceError:
        """Make an error that names the file and the line of an item's row."""
        return self.table.row_error(self.rows[item], cause)


def read_item_table(
    path: Location,
    ids: Collection[str],
    *,
    stacked: bool,
    id_column: str | None = None,
    label_column: str | None = None,
    has_lists: bool = False,
    memory: MemoryLimit = NO_LIMIT,
) -> ItemTable:
    """Read a table, and match its rows to items.

    Args:
        path: A text table, a workbook, or JSON with a label for each name.
        ids: The items, in order.
        stacked: Whether all items are rows of stacks. A table that names none then pairs with them in order.
        id_column: The column that names the items, "" if there is none, or None to find it.
        label_column: The column of labels, if the user named it. It helps to find the header.
        has_lists: Whether a cell may list several labels.
        memory: The room that there is for reading it.

    Raises:
        SourceError: The table can't be read, or no row matches an item.
        OptionError: It doesn't fit in `memory`.
    """
    given_keys = {column_key(name) for name in (id_column, label_column) if name}
    label_keys = {*LABEL_COLUMNS, *given_keys}
    listed_keys = set(map(column_key, listed_columns(label_column or "")))
    names = ItemNames(ids)

    def is_header(cells: list[str]) -> bool:
        if len(cells) < 2:
            return False
        keys = set(map(column_key, cells))
        if given_keys & keys or (listed_keys and listed_keys <= keys):
            return True
        return not id_column and any(map(_is_usual_column, cells))

    def is_label_heading(name: str) -> bool:
        return not re.search("[,;|]", name) and column_key(name) in label_keys

    if path.suffix.lower() == ".json":
        table = _read_json(path, memory, has_lists=has_lists)
    else:
        if stacked and not id_column:
            single = read_single_column(path, is_label_heading, memory, has_lists=has_lists)
            if single is not None and len(single.rows) == len(ids):
                return _match_in_order(single, None, ids)
        candidates = partial(_header_candidates, names)
        table = read_table(
            path,
            is_header,
            comment_may_be_header=True,
            header_candidates=candidates,
            memory=memory,
            cost_a_row=_COST_A_ROW,
        )

    column = _id_column(table, names, id_column, label_column)
    if not stacked and not any(map(ZERO_PADDED.fullmatch, table.rows.values_in(column or 0))):
        names.allow_lost_zeros()
        column = _id_column(table, names, id_column, label_column)
    if table.header is None:
        table = _with_unusual_header(table, column, names, len(ids), label_keys)
    if id_column:
        column = table.require_column("id_column", id_column)

    if stacked and (column is None or _holds_row_numbers(table, column)):
        if column is None and id_column != "":
            column = table.find_column(*_ROW_NUMBER_COLUMNS)
        if column is not None and _holds_row_numbers(table, column):
            return _match_by_row_number(table, column, list(ids))
        return _match_in_order(table, column, ids)
    if column is not None:
        matched = _match_by_name(table, column, names)
        if matched.rows:
            return matched
    if not (table.rows or is_workbook(path)):
        raise SourceError(f"{path}: it has no rows; give it a row for each item")
    first_row = f"Its first row is {some(table.rows[0].cells)}" if table.rows else "It has no rows"
    sheet_hint = ", and that the table is on the first sheet" if is_workbook(path) else ""
    raise SourceError(
        f"{path}: no row matches an item. {first_row}, and the items are {some(list(islice(ids, 5)))}; "
        f"check `id_column`{sheet_hint}"
    )


def listed_columns(label_column: str) -> list[str]:
    """Return the names in a value of `label_column` that lists several."""
    return [name.strip() for name in label_column.split(",") if name.strip()]


def _read_json(path: Location, memory: MemoryLimit, *, has_lists: bool) -> Table:
    file = TextFile(path, memory)
    text = file.json_text(_COST_A_ROW * file.count(b":"))
    # As pairs, so that a name given twice is noticed.
    pairs = parse_json(text, path, object_pairs_hook=tuple)
    if has_lists and isinstance(pairs, tuple):
        pairs = tuple((name, _as_cell(labels)) for name, labels in pairs)
    if not isinstance(pairs, tuple) or any(isinstance(label, tuple | list) for _, label in pairs):
        raise SourceError(f'{path}: expected a label for each name, as in {{"a.png": "cat"}}; or save it as CSV')
    rows = ([name, "" if label is None else str(label).strip()] for name, label in pairs)
    return Table(path, "\t", ["id", "label"], Rows.of(enumerate(rows, 1)))


def _as_cell(labels: object) -> object:
    """Write a list of labels as pandas would. A null is unlabelled, where a blank cell would have no class."""
    if isinstance(labels, list) and not any(isinstance(label, tuple | list) for label in labels):
        return repr(list(map(str, labels)))
    return "NA" if labels is None else labels


# Finding the header.


def _is_usual_column(name: str) -> bool:
    key = column_key(name)
    return key in LABEL_COLUMNS or key in FOLD_COLUMNS or _ID_COLUMN.fullmatch(key) is not None


def _commonest_width(rows: Rows) -> int:
    widths = Counter(rows.widths.tolist())
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _header_candidates(names: ItemNames, rows: Rows, separator: str | None) -> list[Row]:
    """Return the rows above the first that names an item, with the likeliest header first.

    Titles and labels (`case`, `run`) can read like a header, so the first row that does won't do.
    """
    width = _commonest_width(rows)
    if separator is None and (width < 2 or any(cell.endswith((",", ";")) for cell in rows[-1].cells[:-1])):
        return []

    def names_no_item(row: Row) -> bool:
        if row.width < width:
            return True
        return not any(names.by_ending(cell) for cell in row.cells if cell and not _is_usual_column(cell))

    def unlikeliness(row: Row) -> tuple[bool, int]:
        return row.width < width, -sum(map(_is_usual_column, row.cells))

    return sorted(takewhile(names_no_item, rows), key=unlikeliness)


def _with_unusual_header(
    table: Table, id_column: int | None, names: ItemNames, item_count: int, label_keys: set[str]
) -> Table:
    """Drop the title rows of a table whose column names aren't the usual ones, and find its header if it has one."""
    rows = table.rows
    width = _commonest_width(rows)
    if id_column is None:
        start = _first_label_row(table, item_count, label_keys)
    else:
        first_named = next(index for index, row in enumerate(rows) if names.matches(row.cell(id_column)))
        first_full = next(index for index, row in enumerate(rows) if row.width >= width)
        start = min(first_named, first_full + 1)
    above = rows[start - 1].cells if 0 < start <= len(rows) else []
    header = above if len(above) >= width else None
    return checked(replace(table, header=header, rows=rows[start:]))


def _first_label_row(table: Table, item_count: int, label_keys: set[str]) -> int:
    """Return where the data begins in a table that pairs in order. One row off would shift every label."""
    rows = table.rows
    labels = [sys.intern(row.cell(row.width - 1)) for row in rows]
    counts = Counter(labels)

    headings = [index for index, label in enumerate(labels[: _MOST_TITLE_ROWS + 1]) if column_key(label) in label_keys]
    if headings and counts[labels[headings[-1]]] == 1:
        return headings[-1] + 1
    if rows and rows[0].cells == ["", "0"]:  # As pandas heads a series.
        return 1
    for index, label in enumerate(labels):
        if is_number(label):
            return index

    surplus = len(rows) - item_count
    if surplus == 0 and counts[labels[0]] == 1 and len(counts) < len(labels):
        raise table.row_error(rows[0], f"{labels[0]!r} may be a header or the first label; head the column `label`")
    title_rows = surplus if 0 <= surplus <= _MOST_TITLE_ROWS else 1
    # A name that comes again is a label, and neither a title nor a header.
    first_repeated = next((index for index, label in enumerate(labels) if counts[label] > 1), len(labels))
    return min(title_rows, first_repeated)


# Finding the column that names the items.


def _id_column(table: Table, names: ItemNames, id_column: str | None, label_column: str | None) -> int | None:
    if id_column == "":
        return None
    if id_column and table.header:
        return table.require_column("id_column", id_column)
    return _detect_id_column(table, names, label_column)


def _detect_id_column(table: Table, names: ItemNames, label_column: str | None) -> int | None:
    """Return the column whose cells name the most items."""
    keys = table.column_keys
    sample = table.rows[:_SAMPLED_ROWS]
    width = int(sample.widths.max(initial=0))
    never_ids: tuple[str, ...] = ("", column_key(label_column or ""), *LABEL_COLUMNS, *FOLD_COLUMNS)
    if table.header and column_key(label_column or "") not in keys:
        never_ids += tuple(map(column_key, listed_columns(label_column or "")))
    columns = [column for column in range(width) if not keys or keys[column] not in never_ids]
    headed_as_ids = {
        column for column, key in enumerate(keys) if _ID_COLUMN.fullmatch(key) or FILE_COLUMN.fullmatch(key)
    }

    for rows in (sample, table.rows):
        scores = {}
        for column in columns:
            # Labels and counters are numbers, and may be the names of files by chance.
            if headed_as_ids and column not in headed_as_ids and all(map(is_number, rows.values_in(column))):
                continue
            matching = set(filter(names.matches, rows.values_in(column)))
            if matching:
                # A file's name beats a counter called `id`, even if that fits as many items.
                holds_file_names = any(map(format_suffix, matching))
                scores[column] = (holds_file_names, len(matching), column in headed_as_ids, -column)
        if scores:
            best_first = sorted(scores, key=scores.__getitem__, reverse=True)
            return choose_id_column(table, rows, best_first, headed_as_ids, names.matches)
    return None


def _holds_row_numbers(table: Table, column: int) -> bool:
    cells = (cell for batch in table.rows.batches() for cell in batch.column(column))
    return all(len(cell) <= _MOST_DIGITS and without_decimals(cell).isdecimal() for cell in cells)


# Matching rows to items.


def _match_by_name(table: Table, column: int, names: ItemNames) -> ItemTable:
    rows: dict[str, Row] = {}
    unmatched = []
    repeats = []
    for row, name in zip(table.rows, table.rows.column(column), strict=True):
        items = names.by_ending(name) if name else []
        if len(items) > 1:
            raise table.row_error(row, f"{name!r} could be any of {some(items)}; use the whole id, or `include`")
        if name and not items:
            # A patient's label holds for each series in the patient's folder.
            items = names.matches(name)
        if not items:
            unmatched.append(name)
        for item in items:
            if item in rows:
                repeats.append((item, row))
            else:
                rows[item] = row
    return ItemTable(table, column, rows, unmatched, repeats)


def _match_by_row_number(table: Table, column: int, ids: Sequence[str]) -> ItemTable:
    numbers = [int(without_decimals(row.cell(column))) for row in table.rows]
    first_number = 1 if 0 not in numbers and len(ids) in numbers else 0
    rows = {}
    for number, row in zip(numbers, table.rows, strict=True):
        position = number - first_number
        if not 0 <= position < len(ids) or ids[position] in rows:
            cause = f"{number} is repeated or no row of the {len(ids):,} items; id_column='' pairs in order"
            raise table.row_error(row, cause)
        rows[ids[position]] = row
    return ItemTable(table, column, rows)


def _match_in_order(table: Table, id_column: int | None, ids: Collection[str]) -> ItemTable:
    if len(table.rows) != len(ids):
        raise SourceError(
            f"{table.path}: no column names the items, and its {len(table.rows):,} rows can't pair with "
            f"{len(ids):,} items in order; check `id_column`"
        )
    return ItemTable(table, id_column, dict(zip(ids, table.rows, strict=True)))
