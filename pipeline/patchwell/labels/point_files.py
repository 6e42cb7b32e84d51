"""Which item and class the points in a file or folder belong to."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from patchwell.errors import OptionError, SourceError
from patchwell.geometry import Geometry
from patchwell.labels.names import ItemNames
from patchwell.labels.placing import Picks
from patchwell.labels.point_tables import SUFFIXES, PointTable, read_point_table
from patchwell.options import Options
from patchwell.sources.find import is_hidden
from patchwell.units import VOXEL, Spacing
from patchwell.wording import grouped_notes, natural_order, some

_UNNAMED_CLASS = "particle"
_PICKS_ENDING = re.compile(r"(?i)[-_. ](points|picks|particles|positions|coords|coordinates|centers|centres)$")
_PROSE = re.compile(r"(?i)readme|licen[cs]e|notes")


def read_picks(root: Path, items: Mapping[str, Geometry], options: Options) -> tuple[list[Picks], list[str]]:
    """Every list of picks that belongs to an item, and notes on the rest."""
    matcher = _Matcher(root, items, options)
    every = [picks for file in _files(root) for picks in matcher.read(file)]
    if matcher.unmatched and not every:
        raise SourceError(
            f"{root}: no picks match an item. They are for {some(matcher.unmatched)}, and the items are "
            f"{some(list(items))}. Name each file after its item, or pass `id_column` ('' if there is none)"
        )
    seen: dict[tuple[str, str], Path] = {}
    for picks in every:
        for name in set(picks.classes):
            first = seen.setdefault((picks.item, name), picks.path)
            if first != picks.path:
                raise SourceError(
                    f"{picks.path}: {first} also holds {name} picks for {picks.item}; keep one, "
                    "or tell them apart by a class column or a folder for each class"
                )
    notes = grouped_notes(matcher.notes)
    if matcher.unmatched:
        notes.append(f"picks that match no item were left out: {some(matcher.unmatched)}")
    return every, notes


def _files(root: Path) -> list[Path]:
    if root.is_file():
        return [root]
    if not root.is_dir():
        raise SourceError(f"{root}: there is no such file or folder of points")
    files = [
        file
        for folder, _, names in os.walk(root, followlinks=True)
        for file in map(Path(folder).joinpath, names)
        if file.suffix.lower() in SUFFIXES
        and not any(map(is_hidden, file.relative_to(root).parts))
        and not _PROSE.match(file.name)
    ]
    if not files:
        raise SourceError(f"{root}: it holds no table of points ({' '.join(SUFFIXES)})")
    return sorted(files, key=lambda file: natural_order(str(file)))


class _Matcher:
    def __init__(self, root: Path, items: Mapping[str, Geometry], options: Options) -> None:
        self.root, self.items, self.options = root, items, options
        self.names = ItemNames(items)
        self.unmatched: list[str] = []
        self.notes: list[tuple[str, list[str]]] = []

    def read(self, file: Path) -> Iterator[Picks]:
        relative = Path(file.name) if file == self.root else file.relative_to(self.root)
        owner, class_name = self._owner(file, relative)
        table = read_point_table(file, self.options, lambda name: bool(self.names.matches(name)))
        notes = list(table.notes)
        self.notes.append((relative.as_posix(), notes))
        if table.items:
            if not (table.classes or class_name or file == self.root):
                notes.append(f"nothing names a class, so all its points are {_UNNAMED_CLASS!r}")
            for item, rows in self._rows_by_item(table, table.items, owner).items():
                yield self._picks(table, item, rows, class_name)
            return
        # A file given by name is meant for the only item. One found in a folder may be for another.
        if owner is None and file == self.root and len(self.items) == 1:
            (owner,) = self.items
        if owner is None:
            self.unmatched.append(relative.as_posix())
        else:
            yield self._picks(table, owner, list(range(len(table.coords))), class_name)

    def _owner(self, file: Path, relative: Path) -> tuple[str | None, str | None]:
        """The item and class that a path names: `<item>`, `<class>/<item>`, `<item>/<class>` or `<class>/<any>`."""
        path = relative.with_suffix("").as_posix()
        for name in (path, _PICKS_ENDING.sub("", path)):
            if item := self._only(self.names.matches(name), name, file):
                above = name.split("/")[: -len(item.split("/"))]
                return item, above[-1] if above and not self.names.matches(above[-1]) else None
        if relative.parent.name:
            # Only a whole name will do: a folder that an item merely lies in holds other items' picks too.
            folder = relative.parent.as_posix()
            if item := self._only(self.names.by_ending(folder), folder, file):
                return item, relative.stem
        return None, relative.parent.name or None

    def _rows_by_item(self, table: PointTable, names: list[str], owner: str | None) -> dict[str, list[int]]:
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

    def _picks(self, table: PointTable, item: str, rows: list[int], class_name: str | None) -> Picks:
        unit = self.options.point_units or table.unit or VOXEL
        picked_at = Spacing.parse(self.options.point_spacing) if self.options.point_spacing else None
        if picked_at and unit != VOXEL:
            raise OptionError(f"{table.path}: `point_spacing` is for points in pixels, but these are in {unit}")
        classes = [table.classes[row] if table.classes else class_name or _UNNAMED_CLASS for row in rows]
        return Picks(table.path, item, self.items[item], table.coords[rows], classes, table.order, unit, picked_at)


def _mentions(name: str, item: str) -> bool:
    return re.search(rf"(?i)(?<![a-z0-9]){re.escape(item.rpartition('/')[2])}(?![a-z0-9])", name) is not None
