"""Finding the items and the classes that the points in one file belong to."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from pathlib import Path

import numpy as np

from patchwell.core.arrays import Integers
from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.messages import dimensions, some
from patchwell.core.space.geometry import Geometry
from patchwell.core.units import VOXEL, Spacing
from patchwell.errors import OptionError, SourceError, UnsettledError
from patchwell.fs.failures import unless_passing
from patchwell.fs.paths import Location
from patchwell.labels.matching.names import ItemNames, mentions
from patchwell.labels.matching.reconstructions import binned_differently, undecorated
from patchwell.labels.points.formats.registry import read_point_list
from patchwell.labels.points.numbering import items_of_frames, named_by_number, number_in
from patchwell.labels.points.other_columns import TOO_LARGE, has_room
from patchwell.labels.points.owners import PICKS_ENDING, Owners, PathMeaning, is_named_after, require_one_tomogram
from patchwell.labels.points.placement import Picks
from patchwell.labels.points.point_list import IMAGE_UNIT, NoPointsError, PointList, PointOptions
from patchwell.labels.points.stated_sizes import with_stated_sizes
from patchwell.sources.source import Source

UNNAMED_CLASS = "particle"
_IN_IMAGE_UNIT = "its points were taken to be in its own unit, as Fiji writes them; `point_units` sets another"


@dataclass(frozen=True)
class PickedItems:
    """The items that points may be for."""

    # Each item's geometry before resampling.
    geometries: Mapping[str, Geometry]
    # An item that is carried over has no source.
    sources: Mapping[str, Source]
    # The items whose files are still being written. Their picks may be for the new content.
    unsettled: Collection[str]
    # If a layout has chosen the lists, each one's file and the path that it is to be taken for: `<item>/<class>.csv`.
    chosen_lists: Mapping[Location, str] | None = None


class Matcher:
    """Reads the files below `root` one at a time, and gives their points to items.

    A file that can't be used is rejected under the id of every item that it may be for. If it may be for any item,
    it is rejected under an empty name. A `class_name` is for all points, whatever the files say.

    Attributes:
        classless: The lists that name their items, but whose class nothing names.
        picks: What has been read, with an entry for each file and item.
        classes: The classes that the files name, even those that have no point.
        unmatched: The names of files, and the names in files, that fit no item.
        without_rows: The files among `unmatched` that have no rows.
        point_count: The number of points that were given to items.
        has_matched: Whether any points were for an item.
    """

    def __init__(
        self,
        root: Location,
        class_name: str | None,
        items: PickedItems,
        options: PointOptions,
        diagnostics: Diagnostics,
    ) -> None:
        self.classless: set[Location] = set()
        self.picks: list[Picks] = []
        self.classes: set[str] = set()
        self.unmatched: list[str] = []
        self.without_rows: list[str] = []
        self.point_count = 0
        self.has_matched = False
        self._cell_count = 0
        self._root = root
        self._class_name = class_name
        self._items = items
        self._options = options
        self._diagnostics = diagnostics
        self._owners = Owners(items.geometries)
        self._names = self._owners.names

    def read(self, file: Location, relative: Path) -> None:
        """Add the points of one file, or none of them if it has a fault."""
        points = None
        try:
            points = self._read_list(file)
            if points is not None:
                self.picks += list(self._split_by_item(points, relative))
        except SourceError as error:
            self._diagnostics.reject(*(InputError.of(name, error) for name in self._concerned(file, relative, points)))

    def _concerned(self, file: Location, relative: Path, points: PointList | None) -> list[str]:
        """Return the names to reject a bad list under. `points` is what it holds, if it could be read."""
        path = relative.with_suffix("").as_posix()
        bare_path = PICKS_ENDING.sub("", path)
        owners = self._names.matches(path) or self._names.matches(bare_path) or self._owners.items_of_folder(relative)
        if points is not None and points.items:
            owners = [*owners, *(item for name in set(points.items) for item in self._names.matches(name))]
        if owners:
            return self._owners.with_other_reconstructions(owners)
        if file != self._root and self._owners.is_for_an_absent_item(bare_path):
            return [f"points {relative.as_posix()}"]
        return [""]

    def hold_back(self, file: Location, relative: Path, unsettled: ItemNames, message: str) -> None:
        """Have the items of a list that is still being written wait for a later run.

        Raises:
            UnsettledError: The list may be for any item, so the whole run has to wait.
        """
        if file == self._root:
            raise UnsettledError(message)
        owners = []
        with suppress(SourceError):
            owners = self._owners.meaning_of_path(file, relative).items
        if not (owners or is_named_after(relative, unsettled)):
            points = None
            with unless_passing(SourceError):
                points = self._read_list(file)
            if points is None or not len(points.coords) or len(set(points.items or ())) > 1:
                raise UnsettledError(message)
            if points.items:
                owners = self._names.matches(points.items[0])
        for name in self._owners.with_other_reconstructions(owners) or [f"points {relative.as_posix()}"]:
            self._diagnostics.reject(InputError(name, message, waits=True))

    def _read_list(self, file: Location) -> PointList | None:
        """Read a file. One that holds something else gives None, unless the user named it."""
        try:
            return read_point_list(file, self._options, self._names.matches)
        except NoPointsError as error:
            if file == self._root:
                raise SourceError(f"{file}: {error}") from None
            return None

    def _split_by_item(self, points: PointList, relative: Path) -> Iterator[Picks]:
        if self._class_name:
            points = replace(points, classes=[self._class_name] * len(points.coords))
        if stack := self._stack_of(points, relative):
            points = replace(points, items=stack)
            named = PathMeaning([], class_name=relative.parent.name or UNNAMED_CLASS)
        else:
            named = self._owners.meaning_of_path(points.path, relative)
        if points.items and points.items_are_numbered:
            points = replace(points, items=self._named_by_number(points.items, named.items, points.path))
        file_name = relative.as_posix()
        is_named_by_user = points.path == self._root
        for warning in points.warnings:
            self._diagnostics.warn(warning, about=[file_name])

        if points.items:
            if not (points.classes or named.class_name or is_named_by_user):
                self.classless.add(points.path)
            for items, rows in self._rows_by_tomogram(points.path, points.items, named.items):
                yield from self._picks_for_tomogram(points, items, rows, named.class_name)
            return

        geometries = self._items.geometries
        owners = named.items
        # A file given by name is meant for the only item. One found in a folder may be for another.
        if not owners and is_named_by_user and len(geometries) == 1:
            owners = list(geometries)
        if not owners and is_named_by_user and not len(points.coords):
            raise SourceError(f"{points.path}: it has no rows, so it says nothing about any item")
        if not owners:
            self.unmatched.append(file_name)
            if not len(points.coords):
                self.without_rows.append(file_name)
            return
        lists = self._picks_for_tomogram(points, owners, np.arange(len(points.coords)), named.class_name)
        is_scaled = any(picks.picked_at for picks in lists)
        if points.picked_in and points.picked_in != geometries[owners[0]].extent and not is_scaled:
            self._diagnostics.warn(
                f"it was picked in a volume of {dimensions(points.picked_in)}, which its item is not; "
                "if the binning differs, pass `point_spacing`",
                about=[file_name],
            )
        yield from lists

    def _stack_of(self, points: PointList, relative: Path) -> list[str] | None:
        """Return each point's item, if the list is for a file whose frames are items, and says which frame."""
        if (points.frames is None and points.slices is None) or len(set(points.items or ())) > 1:
            return None
        name = points.items[0] if points.items else PICKS_ENDING.sub("", relative.with_suffix("").as_posix())
        rows = self._names.in_folder(name)
        if not rows and not points.items and points.path == self._root:
            rows = list(self._items.geometries)
        if not rows:
            return None
        numberings = _numberings(points, self._items.geometries[rows[0]])
        # A hyperstack's table may have both columns, though one of them is 1 throughout.
        counting = [numbers for numbers in numberings if numbers.any()] or numberings
        stack = items_of_frames(counting[0], rows, self._items.sources) if counting else None
        if stack and len(counting) > 1:
            raise SourceError(
                f"{points.path}: its points have a slice and a frame, but {rows[0]} is 2D; "
                "`axes` can make each frame a volume"
            )
        return stack

    def _named_by_number(self, numbers: list[str], owners: list[str], file: Location) -> list[str] | None:
        """Name the tomogram of each number. None if the file has just one, and its item is clear without it."""
        tomograms = list(self._owners.by_tomogram)
        is_for_the_only_item = file == self._root and len(self._items.geometries) == 1 and not number_in(tomograms[0])
        if len(set(numbers)) == 1 and (owners or is_for_the_only_item):
            return None
        self._diagnostics.warn("each tomogram's number was taken for the last one in an item's name", about=[file.name])
        return named_by_number(numbers, tomograms, file)

    def _picks_for_tomogram(
        self, points: PointList, items: list[str], rows: Integers, class_name: str | None
    ) -> list[Picks]:
        """Give the same rows to each of `items`, which are reconstructions of one tomogram."""
        self.has_matched = True
        self.point_count += len(items) * len(rows)
        self._cell_count += len(items) * len(rows) * len(points.columns)
        if points.columns and not has_room(self._options.memory, rows=self.point_count, cells=self._cell_count):
            self._diagnostics.warn(TOO_LARGE, about=[points.path.name])
            points = replace(points, columns={})
        lists = [self._picks_for_item(points, item, rows, class_name) for item in items]
        were_scaled = points.pixel_size and any(picks.picked_at for picks in lists)
        if not were_scaled:
            _require_one_binning(lists, points.items[rows[0]] if points.items else points.path.stem)
        # Where placing them needs the header of a source that is gone, the stored points stand.
        return [picks for picks in lists if picks.source or not picks.need_header]

    def _picks_for_item(self, points: PointList, item: str, rows: Integers, class_name: str | None) -> Picks:
        unit = self._options.units or points.unit or VOXEL
        picked_at = Spacing.parse(self._options.spacing) if self._options.spacing else None
        if picked_at and unit == IMAGE_UNIT:
            unit = VOXEL
        if picked_at and unit != VOXEL:
            raise OptionError(f"{points.path}: `point_spacing` is for points in pixels, but these are in {unit}")
        classes = [points.classes[row] for row in rows] if points.classes else [class_name or UNNAMED_CLASS] * len(rows)
        if item not in self._items.unsettled:
            self.classes.update(filter(None, classes))

        is_point = ~np.isnan(points.coords[rows, 0])
        point_rows = rows[is_point]
        geometry = self._items.geometries[item]
        if any(len(np.unique(numbers[point_rows])) > 1 for numbers in _numberings(points, geometry)):
            self._diagnostics.warn("it was given the points of several frames; `axes` can make each an item", [item])
        if unit == IMAGE_UNIT and geometry.spacing:
            self._diagnostics.warn(_IN_IMAGE_UNIT, about=[item])
        picks = Picks(
            path=points.path,
            item=item,
            geometry=geometry,
            source=self._items.sources.get(item),
            coords=points.coords[point_rows],
            classes=list(compress(classes, is_point)),
            unit=unit,
            picked_at=picked_at,
            order=points.order,
            shifts=None if points.shifts is None else points.shifts[point_rows],
            centred=points.centred,
            has_fixed_unit=points.has_fixed_unit and not self._options.units,
            from_corner=points.from_corner,
            rotations=None if points.rotations is None else points.rotations[point_rows],
            columns={name: column[point_rows] for name, column in points.columns.items()},
            planes=points.slices[point_rows] if points.slices is not None and geometry.ndim == 3 else None,
            only_class=self._class_name or self._only_class(points, class_name),
        )
        return with_stated_sizes(picks, points, self._diagnostics)

    def _only_class(self, points: PointList, class_name: str | None) -> str | None:
        """A list is for one class if its format or its path says so. One with a class column is otherwise for all."""
        if not points.classes:
            return class_name
        name = points.classes[0]
        relative = points.path.name if points.path == self._root else f"{points.path.parent.name}/{points.path.name}"
        # copick and the Data Portal have a file for each class.
        is_json = points.path.suffix.lower().endswith("json")
        is_named = is_json or (not name.isdigit() and mentions(relative, name or "/"))
        return name if is_named and all(other == name for other in points.classes) else None

    def _rows_by_tomogram(
        self, file: Location, names: list[str], owners: list[str]
    ) -> Iterator[tuple[list[str], Integers]]:
        """Yield the items and the rows of each name in a file. `owners` are the items that its path names."""
        rows_by_name: dict[str, array[int]] = defaultdict(lambda: array("q"))
        for row, name in enumerate(names):
            rows_by_name[name].append(row)
        name_of_item: dict[str, str] = {}
        for name, rows in rows_by_name.items():
            items = self._names.matches(name)
            require_one_tomogram(items, name, file)
            # In a file named after an item, its number or another program's name for it is no contradiction.
            if not items and owners and len(rows_by_name) == 1:
                series = undecorated(owners[0].rpartition("/")[2])
                if name.isdigit() or mentions(name, series):
                    items = owners
            for item in items:
                first_name = name_of_item.setdefault(item, name)
                if first_name != name:
                    raise SourceError(f"{file}: both {first_name!r} and {name!r} would be {item}; use one name an item")
            if items:
                yield items, np.frombuffer(rows, np.int64)
            else:
                self.unmatched.append(name)


def _numberings(points: PointList, geometry: Geometry) -> list[Integers]:
    """Return the numbers that say which of a file's items each point is in, if the items have this geometry."""
    slices = points.slices if geometry.ndim == 2 else None
    return [numbers for numbers in (points.frames, slices) if numbers is not None]


def _require_one_binning(lists: Sequence[Picks], name: str) -> None:
    """Raise `SourceError` if picks count the voxels of `name`, and can't be those of each of their items."""
    if not all(picks.suit(following.geometry) for picks, following in pairwise(lists)):
        items = some([picks.item for picks in lists])
        raise SourceError(
            f"{lists[0].path}: its points are in voxels and are for {items}, which differ in shape; "
            "pass the pixel size that they were picked at as `point_spacing`, or choose one with `include`"
        )
    for picks in lists:
        if picks.are_in_item_voxels and binned_differently(name, picks.item):
            raise SourceError(
                f"{picks.path}: its points are in voxels of {name}, and {picks.item} has another binning; "
                "pass the pixel size that they were picked at as `point_spacing`"
            )
