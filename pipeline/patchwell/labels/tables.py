"""Text tables, however a person or a spreadsheet saved them."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from patchwell.errors import SourceError
from patchwell.labels.numbers import is_number

# None stands for runs of white space. It comes last, since names may hold spaces.
_SEPARATORS = ("\t", ";", ",", "|", None)
_SAMPLED_ROWS = 100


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


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> Table:
    """Read a table whose header, if it has one, is the first row that `is_header` accepts."""
    text = _decode(path)
    try:
        samples = {separator: list(islice(_rows(text, separator), _SAMPLED_ROWS)) for separator in _SEPARATORS}
        for separator, sample in samples.items():
            for row in sample:
                names = _uncommented(row.cells, separator)
                if is_header(names):
                    below = [later for later in _data(text, separator) if later.line > row.line]
                    # Files joined end to end repeat their header.
                    return Table(path, separator, names, [later for later in below if later.cells != names])
        separator = max(samples, key=lambda one: sum(is_number(cell) for row in samples[one] for cell in row.cells))
        return Table(path, separator, None, list(_data(text, separator)))
    except csv.Error as error:
        raise SourceError(f"{path}: it is not a text table ({error})") from None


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
    lines = io.StringIO(text, newline=None)
    spaced = (re.sub(r"\s+", " ", line.strip()) for line in lines)
    reader = csv.reader(lines if separator else spaced, delimiter=separator or " ", skipinitialspace=True)
    for cells in reader:
        stripped = [cell.strip() for cell in cells]
        while stripped and not stripped[-1]:
            stripped.pop()
        if stripped:
            yield Row(reader.line_num, stripped)


def _data(text: str, separator: str | None) -> Iterator[Row]:
    # A spreadsheet's errors (#N/A, #REF!) start like comments, but they stand for a lost value.
    comment = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")
    return (row for row in _rows(text, separator) if not comment.match(row.cells[0]))


def _uncommented(cells: list[str], separator: str | None) -> list[str]:
    """`numpy.savetxt` writes the header as a comment."""
    names = [cells[0].lstrip("# "), *cells[1:]]
    return names[1:] if separator is None and not names[0] else names
