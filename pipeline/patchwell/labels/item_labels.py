"""Reading each item's label: a class, a number, or several of either. Its table may also give folds and groups."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.config.options import FOLDERS, Options
from patchwell.core.diagnostics import Diagnostics
from patchwell.core.messages import counted, dimensions, some, suggestion
from patchwell.core.units import Spacing
from patchwell.errors import OptionError, SourceError
from patchwell.formats.header import UnreadableError
from patchwell.formats.registry import format_suffix, naming, read_headers
from patchwell.fs.failures import reaching
from patchwell.fs.paths import Location, split_key
from patchwell.labels.classes import ChosenClasses
from patchwell.labels.kept_columns import read_kept_columns
from patchwell.labels.label_folders import labels_from_folders
from patchwell.labels.label_values import ItemLabels, RawLabels, Subjects, interpret_labels
from patchwell.labels.matching.names import folded
from patchwell.labels.tables.cells import MISSING, is_gap_among_numbers, parse_flag, read_numbers, refuse_cells
from patchwell.labels.tables.item_table import FOLD_COLUMNS, LABEL_COLUMNS, ItemTable, listed_columns, read_item_table
from patchwell.labels.tables.large_files import NO_LIMIT, MemoryLimit
from patchwell.labels.tables.numbers import is_number
from patchwell.labels.tables.table import SHEET_ERROR
from patchwell.labels.vector_labels import VectorReader, flag_of

_SUBJECT_COLUMN = re.compile(r"(patient|subject|participant)(id|uid|name|no|number)?")
_FOLD = re.compile(r"(?i)(?:fold[-_ ]?)?(-?[0-9]+(?:[.,][0-9]+)?(?:e[-+]?[0-9]+)?)")
_NUMBER_LIST = re.compile(r"\[?[0-9]+(?:[\s,;|]+[0-9]+)+\]?")
# A decimal mark that can't be grouping thousands, or an exponent.
_FLOAT_MARK = re.compile(r"[.,](?![0-9]{3}$)|[.,]000$|[eE]")
_MOST_ONE_HOT_COLUMNS = 10_000
_LAST_FOLD = 1000


def read_labels(
    ids: Collection[str],
    options: Options,
    diagnostics: Diagnostics,
    *,
    chosen: ChosenClasses,
    stacked: bool = False,
    stored_classes: Sequence[str] = (),
    memory: MemoryLimit = NO_LIMIT,
) -> ItemLabels:
    """Read the labels that `options.labels` names: folders, an array or a table.

    Args:
        ids: The items, in order.
        options: The run's options.
        diagnostics: Collects the warnings.
        chosen: What `classes` says of the labels.
        stacked: Whether all items are rows of stacks, which may pair with labels in order.
        stored_classes: The previous version's classes, which keep their ids unless `chosen` lists others.
        memory: The room that there is for reading a table.

    Raises:
        SourceError: The labels can't be read, or can't be matched to the items.
        OptionError: Their table doesn't fit in `memory`.
    """
    if options.labels is None:
        return ItemLabels()
    interpret = partial(
        interpret_labels,
        diagnostics=diagnostics,
        label_type=options.label_type,
        chosen=chosen,
        stored_classes=stored_classes,
    )
    is_multi = options.label_type == "multi"
    path, key = split_key(options.labels)
    if options.columns and (options.labels == FOLDERS or format_suffix(path.name)):
        raise OptionError(f"`columns` keeps columns of a table, and labels={options.labels} is none")
    reader = VectorReader(path, diagnostics, chosen, tuple(stored_classes), memory)
    if options.labels == FOLDERS:
        folders = labels_from_folders(ids, diagnostics)
        if is_multi:
            labels = reader.of_names({item: [str(name)] for item, name in folders.values.items()})
        else:
            labels = interpret("the folders", folders)
        return replace(labels, not_cases=labels.classes)

    if format_suffix(path.name):
        if not stacked and list(ids) != sorted(ids):
            raise SourceError(
                f"{path}: an array pairs in order, but these files sort in two ways (is 10 before 2?); "
                "give a table with a column of their names"
            )
        values = _read_array(path, key, ids)
        has_several = values.shape[1] > 1
        if is_multi or (has_several and options.label_type == "number" and not _is_one_hot(values)):
            labels = reader.of_array(ids, values, are_classes=is_multi)
        else:
            labels = interpret(path, _array_labels(path, values, ids))
        if not stacked:
            diagnostics.warn(f"{path.name} was paired with the files in the order of their names")
        return labels

    _refuse_misspelt_folders(path)
    matched = read_item_table(
        path,
        ids,
        stacked=stacked,
        id_column=options.id_column,
        label_column=options.label_column,
        has_lists=is_multi,
        memory=memory,
    )
    return _table_labels(matched, options, reader, partial(interpret, path))


def _refuse_misspelt_folders(path: Location) -> None:
    """Any word but `folders` is taken for a table's path, so a slip in that word would seem to be a missing file."""
    hint = "" if "." in path.name else suggestion(path.name.lower(), [FOLDERS])
    with reaching(path):
        is_slip = bool(hint) and not path.exists()
    if is_slip:
        raise SourceError(f"{path}: there is no such table for `labels`{hint}")


def _table_labels(
    matched: ItemTable, options: Options, reader: VectorReader, interpret: Callable[[RawLabels], ItemLabels]
) -> ItemLabels:
    """Read a table's labels, with its folds, groups, patients and kept columns."""
    table = matched.table
    diagnostics = reader.diagnostics
    group_column = table.find_column(options.group_by or "")
    fold_column = table.find_column(*FOLD_COLUMNS)
    subject_columns = [column for column, name in enumerate(table.column_keys) if _SUBJECT_COLUMN.fullmatch(name)]
    split_columns = [column for column in (group_column, fold_column) if column is not None]
    kept = read_kept_columns(matched, options.columns or (), diagnostics, reader.memory)
    other_columns = [*split_columns, *(table.require_column("columns", name) for name in kept)]
    label_columns = _label_columns(matched, options, other_columns, subject_columns)

    if options.label_type == "multi" and label_columns:
        labels = reader.classes_in(matched, label_columns, were_named=bool(options.label_column))
    elif len(label_columns) > 1 and options.label_type == "number":
        names = listed_columns(options.label_column or "") or [(table.header or [])[column] for column in label_columns]
        labels = reader.numbers_in(matched, label_columns, names)
    elif len(label_columns) > 1:
        labels = interpret(_read_one_hot(matched, label_columns, diagnostics))
    elif label_columns:
        labels = interpret(_read_column(matched, label_columns[0], reader.chosen, options.label_type))
    else:
        labels = ItemLabels()
    labels = replace(labels, columns=kept)
    if fold_column is not None:
        labels = replace(labels, folds=_read_folds(matched, fold_column))
    if group_column is not None:
        labels = replace(labels, groups=_folded_cells(matched.cells(group_column)))
    if table.header and subject_columns:
        column = subject_columns[0]
        labels = replace(labels, subjects=Subjects(table.header[column], _folded_cells(matched.first_cells(column))))
    if matched.unmatched:
        rows = counted(len(matched.unmatched), "row")
        diagnostics.warn(f"{rows} of {table.path.name} without an item left out: {some(matched.unmatched)}")
    return labels


def read_spacings(path: Location, ids: Collection[str]) -> dict[str, Spacing]:
    """Read each item's isotropic voxel size, in ångström, from a table's `Voxel spacing` column."""
    matched = read_item_table(path, ids, stacked=False)
    column = matched.table.find_column("voxel spacing")
    if column is None:
        return {}
    sizes = read_numbers(matched, column, matched.cells(column), "voxel size")
    return {item: Spacing((size, size, size), "angstrom") for item, size in sizes.items() if size > 0}


def _folded_cells(cells: Mapping[str, str]) -> dict[str, str]:
    return {item: folded(cell) for item, cell in cells.items()}


def _read_array(path: Location, key: str | None, ids: Collection[str]) -> NDArray[Any]:
    """Read an array that has a value or a row of them for each item, as (items, values)."""
    array = read_headers(path, key)[0].array
    shape = array.shape
    with naming(path):
        if shape[:1] != (len(ids),) or math.prod(shape[2:]) > 1 or math.prod(shape[1:]) > _MOST_ONE_HOT_COLUMNS:
            raise UnreadableError(f"it is {dimensions(shape)}, not one label for each of {len(ids):,} items")
        return array.read(tuple(slice(0, length) for length in shape)).reshape(len(ids), -1)


def _is_one_hot(values: NDArray[Any]) -> bool:
    return bool(np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all())


def _array_labels(path: Location, values: NDArray[Any], ids: Collection[str]) -> RawLabels:
    """Read a name, a number or a one-hot row for each item, in order."""
    with naming(path):
        if values.shape[1] > 1:
            if not _is_one_hot(values):
                raise UnreadableError(
                    "it has several values an item, and they are not one-hot; pass label_type=multi or number"
                )
            values = values.argmax(axis=1)
        if values.dtype.kind in "SUO":
            names = (name.decode() if isinstance(name, bytes) else str(name) for name in values.ravel().tolist())
            return RawLabels({item: name for item, name in zip(ids, names, strict=True) if name})
        numbers = values.ravel().astype(np.float64).tolist()
    finite = {item: number for item, number in zip(ids, numbers, strict=True) if math.isfinite(number)}
    return RawLabels(finite, stored_as_floats=values.dtype.kind == "f")


def _label_columns(
    matched: ItemTable, options: Options, other_columns: list[int], subject_columns: list[int]
) -> list[int]:
    """Return the columns that hold the labels. None is fine if `other_columns` give the table another use.

    Patients are never guessed to be the label, since class names are stored.
    """
    table = matched.table
    label_column = options.label_column
    if label_column is not None:
        is_one_name = table.find_column(label_column) is not None
        names = [label_column] if is_one_name else listed_columns(label_column)
        return [table.require_column("label_column", name) for name in names]
    usual = table.find_column(*LABEL_COLUMNS)
    if usual is not None:
        return [usual]

    rows = matched.rows.values()
    if table.header:
        columns = [column for column, name in enumerate(table.header) if name]
    else:
        columns = list(range(max(row.width for row in rows)))
    taken = {*other_columns, *subject_columns, matched.id_column}
    remaining = [column for column in columns if column not in taken]
    if len(remaining) == 1 or (other_columns and not remaining):
        return remaining
    if table.header is None:
        raise SourceError(f"{table.path}: it has no header; head the labels' column `label`")
    if table.header and remaining:
        cells = (row.cell(column) for column in remaining for row in rows)
        read_flag = flag_of if options.label_type == "multi" else parse_flag
        if all(read_flag(cell) is not None for cell in cells):
            return remaining
    headings = some([name for name in table.header if name], 12)
    raise SourceError(f"{table.path}: pass `label_column` ('' for none); its columns are {headings}")


def _read_one_hot(matched: ItemTable, columns: list[int], diagnostics: Diagnostics) -> RawLabels:
    table = matched.table
    header = table.header or []
    names = [header[column] for column in columns]
    if len(set(names)) < len(names):
        raise SourceError(f"{table.path}: two of its columns have one name; keep one")

    cells_by_column = [matched.cells(column) for column in columns]
    class_of = {}
    for item in matched.rows:
        cells = [column_cells.get(item, "") for column_cells in cells_by_column]
        if not any(cells):
            continue
        flags = [parse_flag(cell) for cell in cells]
        if None in flags or flags.count(True) != 1:
            raise matched.item_error(
                item,
                f"as one-hot classes, exactly one of {some(names, 12)} must be 1 and the others 0; pass "
                "label_type=multi for several classes an item, or label_type=number for several numbers",
            )
        class_of[item] = names[flags.index(True)]
    if not class_of:
        raise SourceError(f"{table.path}: its label columns are blank; pass `label_column` ('' for none)")
    diagnostics.warn(f"the columns {some(names, 12)} were read as one-hot classes")
    return RawLabels(class_of, order=names)


def _read_column(matched: ItemTable, column: int, chosen: ChosenClasses, label_type: str | None) -> RawLabels:
    """Read one column of labels: as numbers if it holds nothing else, and otherwise as names."""
    cells = {item: cell for item, cell in matched.cells(column).items() if cell not in MISSING}
    if not cells:
        raise SourceError(f"{matched.table.path}: its label column is blank; pass `label_column` ('' for none)")
    distinct = set(cells.values())
    numbers = {cell for cell in distinct if is_number(cell)}
    words = {cell for cell in distinct - numbers if not is_gap_among_numbers(cell)}
    numeric_cells = {item: cell for item, cell in cells.items() if cell in numbers}
    if numbers and not words:
        return _read_numeric_labels(matched, column, numeric_cells)

    # Where `classes` lists the classes, any word may stand among numbers.
    number_lists = {word for word in words if _NUMBER_LIST.fullmatch(word)}
    if not chosen.selection and label_type != "class":
        cause = "is several labels; pass label_type=multi, or label_type=class to make each combination a class"
        refuse_cells(matched, cells, number_lists, cause)
    if not chosen.selection and 2 * len(numeric_cells) > len(cells):
        # One slip would otherwise turn every number into a name with another id.
        slips = words - number_lists
    else:
        slips = {word for word in words if SHEET_ERROR.match(word)}
    refuse_cells(matched, cells, slips, "is unlike the other labels; mend it, or list them as names in `classes`")
    return RawLabels(cells)


def _read_numeric_labels(matched: ItemTable, column: int, cells: Mapping[str, str]) -> RawLabels:
    distinct = set(cells.values())
    with_comma = {cell for cell in distinct if "," in cell and "." not in cell}
    # Between commas, a quoted "1,2" beside a plain 3 is far more often two labels than one and a fifth.
    if matched.table.separator == "," and with_comma != distinct:
        cause = "may be several labels; pass label_type=multi, or write decimals with a point"
        refuse_cells(matched, cells, with_comma, cause)
    keys = matched.table.column_keys
    heading = keys[column] if column < len(keys) else ""
    return RawLabels(
        read_numbers(matched, column, cells, "number"),
        stored_as_floats=any(_FLOAT_MARK.search(cell) for cell in distinct),
        headed_as_classes=not heading or re.search("label|class|category", heading) is not None,
    )


def _read_folds(matched: ItemTable, column: int) -> dict[str, int]:
    folds = {}
    for item, cell in matched.cells(column).items():
        if cell in MISSING:
            continue
        match = _FOLD.fullmatch(cell)
        fold = float(match[1].replace(",", ".")) if match else math.nan
        if not (fold.is_integer() and -1 <= fold <= _LAST_FOLD):
            raise matched.item_error(item, f"a fold is a number from 0 on, or -1 to always train, not {cell!r}")
        folds[item] = int(fold)
    return folds
