"""One label for each item: a class, or a number to regress on. Its table may also give folds and groups."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from patchwell import limits
from patchwell.errors import SourceError
from patchwell.labels.class_names import ChosenClasses, lookalikes
from patchwell.labels.item_tables import FOLD_COLUMNS, LABEL_COLUMNS, ItemTable, read_item_table
from patchwell.labels.names import folded
from patchwell.labels.numbers import is_number
from patchwell.labels.point_classes import check_chosen
from patchwell.labels.tables import SHEET_ERROR
from patchwell.options import FOLDERS, Options
from patchwell.paths import split_key
from patchwell.sources.formats import format_suffix, naming, read_headers
from patchwell.sources.header import UnreadableError
from patchwell.units import Spacing
from patchwell.wording import counted, dimensions, natural_order, some

_SUBJECT_COLUMN = re.compile(r"(patient|subject|participant)(id|uid|name|no|number)?")
# As R, pandas, databases and spreadsheets write a gap. Among numbers, more words can only mean one.
_MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")
_MISSING_NUMBER = ("na", "nan", "null", "none", "-", "?")
_FOLD = re.compile(r"(?i)(?:fold[-_ ]?)?(-?[0-9]+(?:[.,][0-9]+)?(?:e[-+]?[0-9]+)?)")
_MANY_CLASSES = 20

Raw = Mapping[str, str] | Mapping[str, float]


@dataclass(frozen=True)
class ItemLabels:
    # Class ids, or numbers where there are no `classes`. An item that is absent is not yet labelled.
    values: Mapping[str, float] = field(default_factory=dict)
    classes: tuple[str, ...] = ()
    # The items of classes that aren't to be kept.
    unwanted: frozenset[str] = frozenset()
    # From the table's own columns, if it has them.
    folds: Mapping[str, int] | None = None
    groups: Mapping[str, str] | None = None
    notes: tuple[str, ...] = ()
    # The name of a column of patients, and each item's.
    subjects: tuple[str, Mapping[str, str]] | None = None


def read_labels(
    ids: Mapping[str, object], stacked: bool, options: Options, chosen: ChosenClasses, known: Sequence[str]
) -> ItemLabels:
    """The names in `known` keep their ids unless `chosen` lists others. `stacked`: all items are rows of stacks."""
    if options.labels is None:
        return ItemLabels()
    path, key = split_key(options.labels)
    if options.labels == FOLDERS:
        return _numbered("the folders", _from_folders(ids), chosen, known)
    if format_suffix(path.name):
        if not stacked and list(ids) != sorted(ids):
            raise SourceError(
                f"{path}: an array pairs in order, but these files sort in two ways (is 10 before 2?); "
                "give a table with a column of their names"
            )
        labels = _numbered(path, _from_array(path, key, ids), chosen, known)
        note = f"{path.name} was paired with the files in the order of their names"
        return labels if stacked else replace(labels, notes=(*labels.notes, note))

    found = read_item_table(path, ids, stacked, options.id_column, options.label_column)
    group, fold = found.column(options.group_by or ""), found.column(*FOLD_COLUMNS)
    subjects = [at for at, name in enumerate(found.names) if _SUBJECT_COLUMN.fullmatch(name)]
    label = _label_column(found, options.label_column, {group, fold}, subjects)
    listed = bool(chosen.names) and not chosen.by_id
    labels = ItemLabels() if label is None else _numbered(path, _values(found, label, listed), chosen, known)
    spare = f"{counted(len(found.unmatched), 'row')} of {path.name} without an item left out: {some(found.unmatched)}"
    return replace(
        labels,
        folds=None if fold is None else _folds(found, fold),
        groups=None if group is None else _groups(found, group),
        notes=(*labels.notes, *([spare] if found.unmatched else [])),
        subjects=_subjects(found, subjects[0]) if subjects else None,
    )


def _groups(found: ItemTable, column: int) -> dict[str, str]:
    return {item: folded(cell) for item, cell in found.cells(column).items()}


def _subjects(found: ItemTable, column: int) -> tuple[str, dict[str, str]]:
    cells = {item: folded(cell) for item, row in found.rows.items() if (cell := row.cell(column))}
    return (found.table.header or [])[column], cells


def read_spacings(path: Path, ids: Mapping[str, object]) -> dict[str, Spacing]:
    """The isotropic voxel sizes, in ångström, in a table's `Voxel spacing` column."""
    found = read_item_table(path, ids, stacked=False)
    column = found.column("voxel spacing")
    sizes = {} if column is None else _numbers(found, column, found.cells(column), "voxel size")
    return {item: Spacing((size,) * 3, "angstrom") for item, size in sizes.items() if size > 0}


def _from_folders(ids: Iterable[str]) -> Raw:
    """The first level of folders that differ. Of stacks, the file may be that level."""
    paths = {item: item.split("/")[:-1] for item in ids}
    depth = min(map(len, paths.values()))
    if not depth:
        loose = [item for item, steps in paths.items() if not steps]
        raise SourceError(f"labels=folders needs each item in its class's folder below SOURCE, unlike {some(loose)}")
    levels = [{steps[level] for steps in paths.values()} for level in range(depth)]
    splits = {"train", "training", "val", "valid", "validation", "test", "testing"}
    classed = [at for at, names in enumerate(levels) if not {name.lower() for name in names} <= splits]
    level = next((at for at in classed if len(levels[at]) > 1), depth - 1)
    names = {item: unicodedata.normalize("NFC", steps[level]) for item, steps in paths.items()}
    plain = all(name.isdecimal() and name == str(int(name)) and int(name) < limits.CLASSES for name in levels[level])
    return {item: float(name) for item, name in names.items()} if plain else names


def _from_array(path: Path, key: str | None, ids: Mapping[str, object]) -> Raw:
    array = read_headers(path, key)[0].array
    with naming(path):
        if array.shape[:1] != (len(ids),) or math.prod(array.shape[2:]) > 1 or math.prod(array.shape[1:]) > 10**4:
            raise UnreadableError(f"it is {dimensions(array.shape)}, not one label for each of {len(ids):,} items")
        values = array.read(tuple(slice(0, length) for length in array.shape)).reshape(len(ids), -1)
        if values.shape[1] > 1:
            if not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
                raise UnreadableError("it has several values an item, and they are not one-hot")
            values = values.argmax(axis=1)
        if values.dtype.kind in "SUO":
            names = (name.decode() if isinstance(name, bytes) else str(name) for name in values.ravel().tolist())
            return {item: name for item, name in zip(ids, names, strict=True) if name}
        numbers = values.ravel().astype(np.float64).tolist()
    return {item: number for item, number in zip(ids, numbers, strict=True) if math.isfinite(number)}


def _label_column(found: ItemTable, given: str | None, taken: set[int | None], subjects: list[int]) -> int | None:
    """Patients are never guessed to be the label, since class names are stored."""
    if given is not None:
        return found.chosen("label_column", given) if given else None
    if (column := found.column(*LABEL_COLUMNS)) is not None:
        return column
    header = found.table.header or ["column"] * max(len(row.cells) for row in found.rows.values())
    others = [at for at, name in enumerate(header) if name and at not in (*taken, *subjects, found.id_column)]
    if len(others) > 1 or (not others and taken == {None}):
        if found.table.header is None:
            raise SourceError(f"{found.table.path}: it has no header; head the labels' column `label`")
        listed = some([name for name in header if name], 12)
        raise SourceError(f"{found.table.path}: pass `label_column` ('' for none); its columns are {listed}")
    return next(iter(others), None)


def _values(found: ItemTable, column: int, listed: bool) -> Raw:
    """`listed`: `classes` names the classes, so words may stand among numbers."""
    cells = {item: cell for item, cell in found.cells(column).items() if cell not in _MISSING}
    if not cells:
        raise SourceError(f"{found.table.path}: its label column is blank; pass `label_column` ('' for none)")
    distinct = set(cells.values())
    numbers = set(filter(is_number, distinct))
    words = {cell for cell in distinct - numbers if cell.lower() not in _MISSING_NUMBER}
    numbered = [item for item, cell in cells.items() if cell in numbers]
    if numbers and not words:
        # Between commas, a quoted "1,2" beside a plain 3 is far more often two labels than one and a fifth.
        lists = [item for item in numbered if "," in cells[item]] if found.table.separator == "," else []
        if 0 < len(lists) < len(numbered):
            cause = f"{cells[lists[0]]!r} may be several labels, and an item has one; write decimals with a point"
            raise found.table.fault(found.rows[lists[0]], cause)
        return _numbers(found, column, numbered, "number")
    # One slip would otherwise turn every number into a name with another id.
    slips = words if 2 * len(numbered) > len(cells) and not listed else set(filter(SHEET_ERROR.match, words))
    for item, cell in cells.items() if slips else ():
        if cell in slips:
            raise found.table.fault(
                found.rows[item], f"{cell!r} is unlike the other labels; mend it, or list them as names in `classes`"
            )
    return cells


def _numbers(found: ItemTable, column: int, items: Iterable[str], what: str) -> dict[str, float]:
    rows = {item: found.rows[item] for item in items}
    firsts = {row.cell(column): (row, column) for row in reversed(rows.values())}
    values = dict(zip(firsts, found.table.numbers(list(firsts.values()), what).tolist(), strict=True))
    return {item: values[row.cell(column)] for item, row in rows.items()}


def _folds(found: ItemTable, column: int) -> dict[str, int]:
    folds = {}
    for item, cell in found.cells(column).items():
        fold = float(number[1].replace(",", ".")) if (number := _FOLD.fullmatch(cell)) else math.nan
        if fold.is_integer() and -1 <= fold <= 1000:
            folds[item] = int(fold)
        elif cell not in _MISSING:
            raise found.table.fault(
                found.rows[item], f"a fold is a number from 0 on, or -1 to always train, not {cell!r}"
            )
    return folds


def _numbered(origin: Path | str, raw: Raw, chosen: ChosenClasses, known: Sequence[str]) -> ItemLabels:
    distinct: set[str | float] = set(raw.values())
    numbers = [value for value in distinct if isinstance(value, float)]
    if not all(number.is_integer() for number in numbers):
        return ItemLabels({item: float(value) for item, value in raw.items()})
    selecting = not chosen.by_id and any(name.lstrip("-").isdecimal() for name in chosen.names)
    if numbers and not selecting:
        values = {item: float(value) for item, value in raw.items()}
        if min(numbers) < 0 or max(numbers) >= limits.CLASSES:
            note = (
                f"labels outside 0 to {limits.CLASSES - 1:,} are taken as numbers; `classes` can list them as classes"
            )
            return ItemLabels(values, notes=(note,))
        count = max(int(max(numbers)) + 1, len(known) if known[:1] == ("0",) else 0)
        return ItemLabels(values, (*chosen.names, *map(str, range(len(chosen.names), count))))

    names = {value: value if isinstance(value, str) else str(int(value)) for value in distinct}
    found = sorted(names.values(), key=natural_order)
    check_chosen(origin, () if chosen.by_id else chosen.names, found)
    if len(found) > limits.CLASSES:
        raise SourceError(f"{origin}: it has {len(found):,} classes, over the limit; check `label_column`")
    first = chosen.names or (known if set(known) & set(found) or known[:1] != ("0",) else ())
    if chosen.by_id:  # Classes that the file lacks follow its own, in the order that they had.
        first = [*first, *(name for name in known if name in distinct)]
    classes = tuple(dict.fromkeys([*first, *(found if chosen.by_id or not chosen.names else ())]))
    ids = {name: float(number) for number, name in enumerate(classes)}
    unwanted = frozenset(item for item, value in raw.items() if names[value] not in ids)
    scattered = len(found) > max(_MANY_CLASSES, len(raw) / 2)
    notes = {
        f"{counted(len(unwanted), 'item')} of other classes left out": unwanted,
        f"{len(found):,} classes share {len(raw):,} items; check `label_column`: {some(found)}": scattered,
    }
    values = {item: ids[names[value]] for item, value in raw.items() if item not in unwanted}
    own_notes = [note for note, cause in notes.items() if cause]
    return ItemLabels(values, classes, unwanted, notes=(*own_notes, *lookalikes(found)))
