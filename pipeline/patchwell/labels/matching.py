"""Matching the `points` option's files to items, and giving classes their ids."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from patchwell.errors import OptionError, SourceError
from patchwell.geometry import Geometry
from patchwell.labels.names import ItemNames
from patchwell.labels.placing import Picks, check_placement
from patchwell.labels.point_tables import SUFFIXES, PointTable, read_point_table
from patchwell.options import Options
from patchwell.points import Points
from patchwell.sources.find import is_hidden
from patchwell.units import VOXEL, Spacing
from patchwell.wording import counted, natural_order, some, suggestion

BACKGROUND = "background"
_UNNAMED_CLASS = "particle"
_PICKS_ENDING = re.compile(r"(?i)[-_. ](points|picks|particles|positions|coords|coordinates|centers|centres)$")


@dataclass(frozen=True)
class Labels:
    # Names by id, starting with the background; empty without points.
    classes: tuple[str, ...] = ()
    # An item that is absent is not yet labelled, which differs from having no points.
    points: Mapping[str, Points] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def match_points(items: Mapping[str, Geometry], options: Options, known_classes: Sequence[str]) -> Labels:
    """Read `options.points`. Classes in `known_classes` keep their ids unless `options.classes` is set."""
    if options.points is None:
        return Labels()
    matcher = _Matcher(Path(options.points), items, options)
    every = matcher.read()
    outside = check_placement(every)
    classes = _classes(matcher.root, every, options.classes, known_classes)
    ids = {name: number for number, name in enumerate(classes) if number}
    by_item = defaultdict(list)
    for picks in every:
        by_item[picks.item].append(picks)
    points = {item: _joined(lists, ids) for item, lists in by_item.items()}

    unlabelled = [item for item in items if item not in points]
    moved = [name for number, name in enumerate(known_classes) if ids.get(name, number) != number]
    spellings = Counter(name.casefold() for name in classes)
    alike = [name for name in classes if spellings[name.casefold()] > 1]
    notes = {
        f"these classes differ only in letter case: {some(alike)}": alike,
        f"{counted(outside, 'point')} outside the volume: kept, but never sampled": outside,
        f"{counted(len(unlabelled), 'item')} without a pick list: {some(unlabelled)}": unlabelled,
        f"picks that match no item were left out: {some(matcher.unmatched)}": matcher.unmatched,
        f"`classes` gave new ids to {some(moved)}": moved,
    }
    return Labels(classes, points, tuple(note for note, cause in notes.items() if cause))


class _Matcher:
    def __init__(self, root: Path, items: Mapping[str, Geometry], options: Options) -> None:
        self.root, self.items, self.options = root, items, options
        self.names = ItemNames(items)
        self.unmatched: list[str] = []

    def read(self) -> list[Picks]:

        every = [picks for file in self._files() for picks in self._read_file(file)]
        if self.unmatched and not every:
            raise SourceError(
                f"{self.root}: no picks match an item. They are for {some(self.unmatched)}, and the items are "
                f"{some(list(self.items))}. Name each file after its item, or pass `id_column`"
            )
        seen: dict[tuple[str, str], Path] = {}
        for picks in every:
            for name in set(picks.classes):
                first = seen.setdefault((picks.item, name), picks.path)
                if first != picks.path:
                    raise SourceError(f"{picks.path}: {first} also holds {name} picks for {picks.item}; keep one")
        return every

    def _files(self) -> list[Path]:
        if self.root.is_file():
            return [self.root]
        if not self.root.is_dir():
            raise SourceError(f"{self.root}: there is no such file or folder of points")
        files = [
            file
            for file in self.root.rglob("*")
            if file.suffix.lower() in SUFFIXES
            and not any(map(is_hidden, file.relative_to(self.root).parts))
            and not file.stem.lower().startswith(("readme", "license", "licence"))
        ]
        if not files:
            raise SourceError(f"{self.root}: it holds no table of points ({' '.join(SUFFIXES)})")
        return sorted(files, key=lambda file: natural_order(str(file)))

    def _read_file(self, file: Path) -> Iterator[Picks]:
        owner, class_name = self._owner(file)
        table = read_point_table(file, self.options, lambda name: bool(self.names.matches(name)))
        if table.items is None:
            # A file given by name is meant for the only item. One found in a folder may be for another.
            owner = owner or (next(iter(self.items)) if len(self.items) == 1 and file == self.root else None)
            if owner is None:
                self.unmatched.append(file.name)
            else:
                yield self._picks(table, owner, list(range(len(table.coords))), class_name)
            return

        rows_by_name = defaultdict(list)
        for row, name in enumerate(table.items):
            rows_by_name[name].append(row)
        if owner is not None and not table.items:
            yield self._picks(table, owner, [], class_name)
        for name, rows in rows_by_name.items():
            item = self._item(name, file) or (owner if len(rows_by_name) == 1 else None)
            if item is None:
                self.unmatched.append(name)
            else:
                yield self._picks(table, item, rows, class_name)

    def _owner(self, file: Path) -> tuple[str | None, str]:
        """The item and class that a file's path names: `<item>`, `<class>/<item>` or `<item>/<class>`."""
        relative = Path(file.name) if file == self.root else file.relative_to(self.root)
        path = relative.with_suffix("").as_posix()
        for name in (path, _PICKS_ENDING.sub("", path)):
            if item := self._item(name, file):
                steps_above = name.split("/")[: -len(item.split("/"))]
                return item, steps_above[-1] if steps_above else _UNNAMED_CLASS
        folder = relative.parent.as_posix()
        item = self._item(folder, file) if folder != "." else None
        return item, relative.stem if item else _UNNAMED_CLASS

    def _item(self, name: str, file: Path) -> str | None:
        matches = self.names.matches(name)
        if len(matches) > 1:
            raise SourceError(f"{file}: {name!r} could be any of {some(matches)}; use the whole id, or `include`")
        return matches[0] if matches else None

    def _picks(self, table: PointTable, item: str, rows: list[int], class_name: str) -> Picks:
        unit = self.options.point_units or table.unit or VOXEL
        picked_at = Spacing.parse(self.options.point_spacing) if self.options.point_spacing else None
        if picked_at and unit != VOXEL:
            raise OptionError(f"{table.path}: `point_spacing` is for points in pixels, but these are in {unit}")
        classes = [table.classes[row] if table.classes else class_name for row in rows]
        return Picks(table.path, item, self.items[item], table.coords[rows], classes, table.order, unit, picked_at)


def _classes(root: Path, every: list[Picks], chosen: Sequence[str] | None, known: Sequence[str]) -> tuple[str, ...]:
    found = sorted({name for picks in every for name in picks.classes}, key=natural_order)
    names = chosen or [*known[1:], *(name for name in found if name not in known[1:])]
    for name in chosen or ():
        # A class may have no picks yet, but one that is nearly another's name is a slip.
        hint = suggestion(name, set(found) - set(names))
        if name not in found and (hint or not set(found) & set(names)) and found:
            raise OptionError(f"classes: {root} has no class {name!r}{hint or f'; it has {some(found, 12)}'}")
    if BACKGROUND in names:
        raise SourceError(f"{root}: {BACKGROUND!r} is the name of class 0; list the other classes in `classes`")
    return (BACKGROUND, *names)


def _joined(lists: list[Picks], ids: Mapping[str, int]) -> Points:
    coords = np.concatenate([picks.in_voxels() for picks in lists])
    classes = np.array([ids.get(name, 0) for picks in lists for name in picks.classes], np.int32)
    return Points(coords[classes > 0], classes[classes > 0])
