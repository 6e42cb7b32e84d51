"""Text tables, however a person or a spreadsheet saved them."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from patchwell.errors import SourceError
from patchwell.labels.numbers import is_number

# None stands for runs of white space. It comes last, since names may hold spaces.
_SEPARATORS = ("\t", ";", ",", "|", None)
_SAMPLED_ROWS = 100
# A last line of our own: only an unclosed quote makes it part of a cell.
_END = "\uffff"
# A spreadsheet's errors (#N/A, #REF!) start like comments, but they stand for a lost value.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str | None
    header: list[str] | None
    # The rows below the header, or all rows if there is none. Blank rows and comments are left out.
    rows: list[Row]

    def fault(self, row: Row, cause: str) -> SourceError:
        return SourceError(f"{self.path}, line {row.line}: {cause}")


def read_table(path: Path, is_header: Callable[[list[str]], bool], comment_may_be_header: bool) -> Table:
    """Read a table whose header, if it has one, is the first row that `is_header` accepts."""
    text = _decode(path)
    try:
        samples = {separator: list(islice(_rows(text, separator), _SAMPLED_ROWS)) for separator in _SEPARATORS}
        for separator, sample in samples.items():
            if header := next((row for row in sample if is_header(row.cells)), None):
                # Files joined end to end repeat their header.
                rows = [row for row in _rows(text, separator) if row.line > header.line and row.cells != header.cells]
                return _checked(Table(path, separator, header.cells, rows))
        separator = max(samples, key=lambda one: sum(is_number(cell) for row in samples[one] for cell in row.cells))
        table = _checked(Table(path, separator, None, list(_rows(text, separator))))
        return _under_comment(table, text, is_header) if comment_may_be_header else table
    except csv.Error as error:
        raise SourceError(f"{path}: it is not a text table ({error})") from None


def _checked(table: Table) -> Table:
    if table.rows and table.rows[-1].cells[-1].endswith(_END):
        raise table.fault(table.rows[-1], "a quote is never closed")
    if table.header is None:
        return table
    width = len(table.header)
    for row in table.rows:
        # Between spaces, an empty cell leaves no trace and shifts the others.
        if len(row.cells) > width or (table.separator is None and len(row.cells) < width):
            raise table.fault(row, f"{len(row.cells)} cells stand under {width} column names")
    return table


def _under_comment(table: Table, text: str, is_header: Callable[[list[str]], bool]) -> Table:
    """`numpy.savetxt` writes the header as a comment, with separators of its own."""
    for line in filter(_COMMENT.match, text.splitlines()[:_SAMPLED_ROWS]):
        words = re.sub(r"^[#\s]+([\w ]+:)?", "", line)
        readings = (row.cells for separator in _SEPARATORS for row in _rows(words, separator))
        if names := next(filter(is_header, readings), None):
            for row in table.rows:
                if len(row.cells) != len(names):
                    raise table.fault(
                        row, f"its {len(row.cells)} cells don't fit the comment {line!r}; make that a plain header"
                    )
            return replace(table, header=names)
    return table


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SourceError(f"{path}: it can't be read ({error.strerror})") from error
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise SourceError(f"{path}: it is not a text table; save it as CSV")
    # \x1a is the end-of-file mark of DOS programs.
    return text.replace("\N{BYTE ORDER MARK}", "").rstrip("\x1a")


def _rows(text: str, separator: str | None) -> Iterator[Row]:
    """The rows that are neither blank nor comments."""
    lines = ("\n" if _COMMENT.match(line.lstrip()) else line for line in io.StringIO(text, newline=None))
    if separator is None:
        lines = (re.sub(r"\s+", " ", line.strip()) for line in lines)
    reader = csv.reader(chain(lines, [_END]), delimiter=separator or " ", skipinitialspace=True)
    line = 1
    for cells in reader:
        stripped = [cell.strip() for cell in cells]
        while stripped and not stripped[-1]:
            stripped.pop()
        if stripped and stripped != [_END]:
            yield Row(line, stripped)
        line = reader.line_num + 1
