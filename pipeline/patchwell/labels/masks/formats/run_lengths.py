"""Tables of run lengths, as Kaggle has them: pairs of a first pixel, counted from 1, and a length."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from patchwell.config.options import Options
from patchwell.core.messages import dimensions, natural_order, shortened, some
from patchwell.errors import SourceError
from patchwell.formats.header import UnreadableError
from patchwell.labels.masks.formats.collecting import PLAIN_VALUE, Collector, check_flat
from patchwell.labels.masks.formats.drawing import Runs
from patchwell.labels.matching.names import without_decimals
from patchwell.labels.tables.id_columns import FILE_COLUMN, choose_id_column
from patchwell.labels.tables.large_files import TextFile, split_lines
from patchwell.labels.tables.rows import Row
from patchwell.labels.tables.table import Table, column_key, read_table
from patchwell.labels.tables.workbook import is_workbook
from patchwell.sources.searching.discovery import Found
from patchwell.sources.source import Source

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")

_RUN_COLUMNS = (
    *("EncodedPixels", "rle", "rle_mask", "mask_rle", "run_lengths", "runs"),
    *("encoding", "segmentation", "annotation", "predicted", "pixels", "mask"),
)
_CLASS_COLUMNS = ("class", "class_id", "class_name", "label", "category", "category_id", "cell_type", "organ")
# Their cells are an image's name and a class, joined by an underscore.
_JOINED_COLUMNS = ("ImageId_ClassId", "Image_Label")
_CLASS_NUMBER = re.compile(r"[1-9][0-9]{0,3}")
_NO_RUNS = ("", "-1", "-", "nan", "na", "n/a", "none", "null")
# A slide's runs take megabytes, which is more than a table's cell may. They are set aside while it is split.
_LONG_CELL = re.compile(r"[0-9][0-9 ]{10000,}")
_LONG_LIST = re.compile(r"(?<=\[)[0-9][0-9, ]{10000,}(?=\])")
_SET_ASIDE = re.compile("\ufffc([0-9]+)")
_RUNS = re.compile(r"[0-9]+(,? [0-9]+){3}")
_BYTES_A_CHARACTER = 2
# So many runs must lie side by side in the other order, and twice as many as in this one, for a warning.
_FEWEST_NEIGHBOURS = 20
# A column with more values is rather a measurement of each object, such as its area.
_MOST_LIKELY_CLASSES = 100


@dataclass(frozen=True)
class RunOptions:
    """The options that say how to read a table. A column of None is found by its name, and an empty one is absent."""

    order: str
    id_column: str | None = None
    label_column: str | None = None

    @classmethod
    def of(cls, options: Options) -> "RunOptions":
        """Take them from a run's options. The columns are those of `labels` or `points`, if either is given."""
        order = options.rle_order or "columns"
        if options.labels or options.points:
            return cls(order)
        return cls(order, options.id_column, options.label_column)


def read(file: Found, collector: Collector, options: RunOptions) -> None:
    """Draw each row's runs."""
    table, long_cells = _read_table(file, collector)
    run_column = table.find_column(*_RUN_COLUMNS)
    if run_column is None:
        raise SourceError(f"{file.path}: it has no column of run lengths, such as {some(_RUN_COLUMNS[:3])}")
    height_column = table.find_column("height", "img_height", "image_height")
    width_column = table.find_column("width", "img_width", "image_width")
    classes = {class_name for _, _, class_name in _named_rows(table, run_column, collector, options) if class_name}
    if not classes and options.label_column is None:
        _warn_of_class_column(table, run_column, collector, options)
    # Classes that are numbers stay those numbers, which `classes` and `ignore` may then refer to.
    are_values = classes and not collector.numbers_objects and all(map(_CLASS_NUMBER.fullmatch, classes))
    if not are_values:
        collector.looked_for.update(dict.fromkeys(sorted(classes, key=natural_order)))
    neighbours = np.zeros(2, np.int64)
    for row, image_name, class_name in _named_rows(table, run_column, collector, options):
        where = f"line {row.line}"
        with collector.reading(where):
            image = collector.image_named(image_name)
        if image is None:
            collector.leave_out(image_name)
            continue
        with collector.reading(where, image):
            if height_column is None or width_column is None:
                check_flat(image)
            else:
                check_flat(image, row.cell(height_column), row.cell(width_column))
            cell = _SET_ASIDE.sub(lambda mark: long_cells[int(mark[1])], row.cell(run_column))
            runs = _runs(cell, image, along_rows=options.order == "rows")
            collector.cover(image)
            if not len(runs.changes):
                continue
            if class_name is None:
                raise UnreadableError("it has runs, but no class")
            collector.draw(image, PLAIN_VALUE + class_name if are_values else class_name, runs, part_of=row.line)
            neighbours += _neighbours(runs, image)
    if neighbours[1] > max(2 * neighbours[0], _FEWEST_NEIGHBOURS):
        other = "columns" if options.order == "rows" else "rows"
        collector.warn(f"its runs make stripes, and would make areas with rle_order={other}")


def begins_like(text: str) -> bool:
    """Tell whether the start of a file has a column of run lengths, and some runs."""
    header, _, rows = text.partition("\n")
    return _is_header(re.split(r"[,;\t|]", header.replace('"', "").strip())) and bool(_RUNS.search(rows))


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and not set(map(column_key, cells)).isdisjoint(map(column_key, _RUN_COLUMNS))


def _read_table(file: Found, collector: Collector) -> tuple[Table, list[str]]:
    """Return the table, and the long runs that marks in its cells stand for."""
    path = file.path
    long_cells: list[str] = []
    if is_workbook(path):
        return read_table(path, _is_header, comment_may_be_header=False, memory=collector.memory), long_cells

    def set_aside(cell: re.Match[str]) -> str:
        long_cells.append(cell[0])
        return f"\ufffc{len(long_cells) - 1}"

    text_file = TextFile(path, collector.memory)
    text = text_file.whole_text(_BYTES_A_CHARACTER * text_file.size).replace("\ufffc", "?")
    text = _LONG_CELL.sub(set_aside, _LONG_LIST.sub(set_aside, text))
    lines = partial(split_lines, path, text)
    return read_table(path, _is_header, comment_may_be_header=True, lines=lines), long_cells


def _named_rows(
    table: Table, run_column: int, collector: Collector, options: RunOptions
) -> Iterator[tuple[Row, str, str | None]]:
    """Yield each row with its image's name and its class, which is "" if the table has none and None if it is blank."""
    joined_column = table.find_column(*_JOINED_COLUMNS)
    if joined_column is not None and options.label_column is None and not options.id_column:
        for row in table.rows:
            image_name, _, class_name = row.cell(joined_column).rpartition("_")
            if not image_name:
                raise table.row_error(row, f"{class_name!r} is not an image and a class, such as a.jpg_1")
            yield row, image_name, class_name or None
        return
    if options.label_column is None:
        class_column = table.find_column(*_CLASS_COLUMNS)
    else:
        class_column = table.require_column("label_column", options.label_column) if options.label_column else None
    if options.id_column:
        collector.names.allow_lost_zeros()
        id_column = table.require_column("id_column", options.id_column)
    else:
        id_column = _id_column(table, {run_column, class_column}, collector)
    for row in table.rows:
        if not row.cell(id_column):
            raise table.row_error(row, "it names no image")
        if class_column is None:
            yield row, row.cell(id_column), ""
        else:
            yield row, row.cell(id_column), without_decimals(row.cell(class_column)) or None


def _warn_of_class_column(table: Table, run_column: int, collector: Collector, options: RunOptions) -> None:
    """Warn of a column that tells an image's rows apart with values that recur, as classes would."""
    rows = [(row, image_name) for row, image_name, _ in _named_rows(table, run_column, collector, options)]
    image_count = len({image_name for _, image_name in rows})
    for column, heading in enumerate(table.header or ()):
        if column == run_column or image_count == len(rows):
            continue
        recurs = len({row.cell(column) for row, _ in rows}) <= min(len(rows) // 2, _MOST_LIKELY_CLASSES)
        if recurs and len({(image_name, row.cell(column)) for row, image_name in rows}) > image_count:
            collector.warn(
                f"all its runs were read as one class; if {heading!r} holds their classes, rename it `class`, "
                "or pass it as `label_column`"
            )
            return


def _id_column(table: Table, taken: set[int | None], collector: Collector) -> int:
    keys = table.column_keys
    headed = [column for column, key in enumerate(keys) if key in ("id", "name") or FILE_COLUMN.fullmatch(key)]
    columns = [column for column in headed or range(len(keys)) if column not in taken]
    for allows_lost_zeros in (False, True):
        if allows_lost_zeros:
            collector.names.allow_lost_zeros()
        naming = [column for column in columns if any(map(collector.names.matches, table.rows.values_in(column)))]
        if naming:
            collector.names.allow_lost_zeros()
            return choose_id_column(table, table.rows, naming, headed, collector.names.matches)
    raise SourceError(f"{table.path}: none of its columns names an item, such as {next(iter(collector.images))}")


def _runs(cell: str, image: Source, *, along_rows: bool) -> Runs:
    _, height, width = image.native.extent
    text = re.sub(r"[\s,]+", " ", cell.strip("[]")).strip()
    if text.lower() in _NO_RUNS:
        text = ""
    if stray := re.search(r"[^0-9 ]|[0-9]{16}", text):
        word = text[text.rfind(" ", 0, stray.start()) + 1 :].partition(" ")[0]
        raise UnreadableError(f"{shortened(word, 40)!r} is not a whole number, as in the runs 1 3 10 5")
    numbers = np.fromstring(text, np.int64, sep=" ") if text else np.zeros(0, np.int64)
    if len(numbers) % 2:
        raise UnreadableError(f"its {len(numbers):,} numbers are not pairs of a start and a length")
    pairs = numbers.reshape(-1, 2)
    pairs = pairs[pairs[:, 1] > 0]
    changes = (pairs.cumsum(axis=1) - 1).reshape(-1)
    if changes.min(initial=0) < 0:
        raise UnreadableError("a run starts at 0, but pixels are counted from 1")
    if (np.diff(changes) < 0).any():
        start = pairs[int((np.diff(changes) < 0).argmax()) // 2 + 1, 0]
        raise UnreadableError(f"the run from {start} starts before the last one ends; each counts from the first pixel")
    if changes.max(initial=0) > height * width:
        raise UnreadableError(
            f"its runs reach pixel {changes.max():,}, but {image.id} is {dimensions((height, width))}"
        )
    return Runs.of(changes, (height, width), along_rows=along_rows)


def _neighbours(runs: Runs, image: Source) -> tuple[int, int]:
    """Count the runs that start beside the one before: in the order that was given, and in the other."""
    steps = np.diff(runs.changes[::2].astype(np.int64))
    other_length = sum(image.native.shape) - runs.line_length
    return int((abs(steps - runs.line_length) <= 1).sum()), int((abs(steps - other_length) <= 1).sum())
