"""Which item and class the points in a file or folder belong to."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from pathlib import Path

import numpy as np

from patchwell.errors import OptionError, SourceError
from patchwell.geometry import Geometry
from patchwell.labels.imod import read_imod
from patchwell.labels.names import ItemNames
from patchwell.labels.placing import Picks
from patchwell.labels.point_json import read_copick, read_ndjson
from patchwell.labels.point_list import NoPointsError, PointList
from patchwell.labels.point_tables import read_point_table
from patchwell.labels.relion import read_relion
from patchwell.options import Options
from patchwell.sources.find import list_files
from patchwell.sources.opening import Fault
from patchwell.units import VOXEL, Spacing
from patchwell.wording import dimensions, grouped_notes, some

_READERS = {".star": read_relion, ".json": read_copick, ".ndjson": read_ndjson, ".mod": read_imod}
_SUFFIXES = (".csv", ".tsv", ".txt", ".coords", ".xyz", ".xlsx", *_READERS)
_UNNAMED_CLASS = "particle"
_PICKS_ENDING = re.compile(
    r"(?i)[-_. ](points|picks|particles|positions|coords|coordinates|centers|centres|autopick|manualpick)$"
)
_PROSE = re.compile(r"(?i)readme|licen[cs]e|notes")


@dataclass
class PickLists:
    every: list[Picks] = field(default_factory=list)
    # The classes that files name, even if they have no point.
    classes: set[str] = field(default_factory=set)
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_picks(root: Path, items: Mapping[str, Geometry], options: Options) -> PickLists:
    """Every list of picks that belongs to an item. A fault is under its item's id if it has just one, else under ''."""
    base, files = _files(root)
    matcher = _Matcher(root, items, options)
    found = matcher.found
    for file in files:
        matcher.read(base / file, Path(file))
    if not found.every and not found.faults:
        cause = (
            f"no picks match an item. They are for {some(matcher.unmatched)}, and the items are "
            f"{some(list(islice(items, 5)))}. Name each file after its item, or pass `id_column` ('' if there is none)"
        )
        raise SourceError(f"{root}: {cause if matcher.unmatched else 'it holds no list of points'}")
    seen: dict[tuple[str, str], Path] = {}
    for picks in found.every:
        for name in sorted(set(picks.classes)):
            if (first := seen.setdefault((picks.item, name), picks.path)) != picks.path:
                message = (
                    f"{picks.path}: {first} also holds {name} picks for {picks.item}; choose one with a glob, "
                    "or tell them apart by a class column or a folder for each class"
                )
                found.faults.append(Fault(picks.item, message))
    found.notes += grouped_notes(matcher.notes)
    if matcher.unmatched:
        found.notes.append(f"picks that match no item were left out: {some(list(dict.fromkeys(matcher.unmatched)))}")
    return found


def _files(root: Path) -> tuple[Path, list[str]]:
    if root.is_file():
        return root.parent, [root.name]
    base, every = list_files(root, skip=lambda folder: (folder / "zarr.json").exists())
    files = [file for file in every if file.lower().endswith(_SUFFIXES) and not _PROSE.match(file.rpartition("/")[2])]
    if not files:
        raise SourceError(f"{root}: it holds no list of points ({' '.join(_SUFFIXES)})")
    return base, files


class _Matcher:
    def __init__(self, root: Path, items: Mapping[str, Geometry], options: Options) -> None:
        self.root, self.items, self.options = root, items, options
        self.names = ItemNames(items)
        self.found = PickLists()
        self.unmatched: list[str] = []
        self.notes: list[tuple[str, list[str]]] = []

    def read(self, file: Path, relative: Path) -> None:
        try:
            if (table := self._list_in(file)) is not None:
                self.found.every += list(self._by_item(table, relative, *self._owner(file, relative)))
        except SourceError as error:
            owners = self.names.by_ending(relative.stem) or self._named_folder(relative)
            self.found.faults.append(Fault(owners[0] if len(owners) == 1 else "", str(error)))

    def _list_in(self, file: Path) -> PointList | None:
        reader = _READERS.get(file.suffix.lower())
        if file.suffix.lower() == ".xml":  # Its lines would pass for a table.
            raise SourceError(f"{file}: points are not read from XML; export it as CSV")
        if reader is None:
            return read_point_table(file, self.options, lambda name: bool(self.names.matches(name)))
        try:
            return _overridden(reader(file, self.options), self.options)
        except NoPointsError as error:
            if file == self.root:
                raise SourceError(f"{file}: {error}") from None
            return None

    def _by_item(self, table: PointList, relative: Path, owner: str | None, class_name: str | None) -> Iterator[Picks]:
        notes = list(table.notes)
        self.notes.append((relative.as_posix(), notes))
        if table.items:
            if not (table.classes or class_name or table.path == self.root):
                notes.append(f"nothing names a class, so all its points are {_UNNAMED_CLASS!r}")
            for item, rows in self._rows_by_item(table, table.items, owner).items():
                yield self._picks(table, item, rows, class_name)
            return
        # A file given by name is meant for the only item. One found in a folder may be for another.
        if owner is None and table.path == self.root and len(self.items) == 1:
            (owner,) = self.items
        if owner is None:
            self.unmatched.append(relative.as_posix())
            return
        if table.picked_in not in (None, self.items[owner].extent) and not self.options.point_spacing:
            notes.append(
                f"it was picked in a volume of {dimensions(table.picked_in or ())}, which its item is not; "
                "if the binning differs, pass `point_spacing`"
            )
        yield self._picks(table, owner, list(range(len(table.coords))), class_name)

    def _named_folder(self, relative: Path) -> list[str]:
        """The items that the nearest folder names as a whole, as in `<run>/Annotations/100/ribosome.ndjson`."""
        folders = (folder.as_posix() for folder in relative.parents[:-1])
        return next(filter(None, map(self.names.by_ending, folders)), [])

    def _owner(self, file: Path, relative: Path) -> tuple[str | None, str | None]:
        """The item and class that a path names: `<item>`, `<class>/<item>`, `<item>/<class>` or `<class>/<any>`."""
        path = relative.with_suffix("").as_posix()
        for name in (path, _PICKS_ENDING.sub("", path)):
            if item := self._only(self.names.matches(name), name, file):
                above = name.split("/")[: -len(item.split("/"))]
                return item, above[-1] if above and not self.names.matches(above[-1]) else None
        # Only a whole name will do: a folder that an item merely lies in holds other items' picks too.
        if item := self._only(self._named_folder(relative), relative.parent.as_posix(), file):
            return item, relative.stem
        return None, relative.parent.name or None

    def _rows_by_item(self, table: PointList, names: list[str], owner: str | None) -> dict[str, list[int]]:
        rows_by_name = defaultdict(list)
        for row, name in enumerate(names):
            rows_by_name[name].append(row)
        by_item: dict[str, list[int]] = {}
        for name, rows in rows_by_name.items():
            item = self._only(self.names.matches(name), name, table.path)
            # In a file named after an item, its number or another program's name for it is no contradiction.
            if item is None and owner and len(rows_by_name) == 1 and (name.isdigit() or _mentions(name, owner)):
                item = owner
            if item is None:
                self.unmatched.append(name)
            elif by_item.setdefault(item, rows) is not rows:
                first = names[by_item[item][0]]
                raise SourceError(f"{table.path}: both {first!r} and {name!r} would be {item}; use one name an item")
        return by_item

    def _only(self, matches: list[str], name: str, file: Path) -> str | None:
        if len(matches) > 1:
            raise SourceError(f"{file}: {name!r} could be any of {some(matches)}; use the whole id, or `include`")
        return next(iter(matches), None)

    def _picks(self, table: PointList, item: str, rows: list[int], class_name: str | None) -> Picks:
        unit = self.options.point_units or table.unit or VOXEL
        picked_at = Spacing.parse(self.options.point_spacing) if self.options.point_spacing else None
        if picked_at and unit != VOXEL:
            raise OptionError(f"{table.path}: `point_spacing` is for points in pixels, but these are in {unit}")
        classes = [table.classes[row] if table.classes else class_name or _UNNAMED_CLASS for row in rows]
        self.found.classes.update(filter(None, classes))
        real = (~np.isnan(table.coords[rows, 0])).tolist()
        rows, classes = list(compress(rows, real)), list(compress(classes, real))
        coords, shifts = table.coords[rows], None if table.shifts is None else table.shifts[rows]
        geometry = self.items[item]
        return Picks(table.path, item, geometry, coords, classes, table.order, unit, picked_at, shifts, table.centred)


def _overridden(points: PointList, options: Options) -> PointList:
    """Options beat what a format says, as they beat a table's header."""
    notes, coords, order = list(points.notes), points.coords, points.order
    if points.unit != VOXEL and options.point_units not in (None, points.unit):
        notes.append(f"point_units={options.point_units} overrides the file's own unit, {points.unit}")
    given = "".join(axis for axis in options.point_axes or order if axis in "zyx")
    if given != order:
        if sorted(given) != sorted(order):
            raise SourceError(f"{points.path}: point_axes={options.point_axes} doesn't suit {len(order)} coordinates")
        notes.append(f"point_axes={options.point_axes} overrides the file, which says {order}")
        # The file's x is what `given` names first.
        columns = [order[::-1].index(order[given.index(axis)]) for axis in order[::-1]]
        shifts = None if points.shifts is None else points.shifts[:, columns]
        points = replace(points, coords=coords[:, columns], order=given, shifts=shifts)
    return replace(points, notes=tuple(notes))


def _mentions(name: str, item: str) -> bool:
    return re.search(rf"(?i)(?<![a-z0-9]){re.escape(item.rpartition('/')[2])}(?![a-z0-9])", name) is not None
