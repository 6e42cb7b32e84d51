"""The points of every item, with ids for their classes."""

import re
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from patchwell.core import limits
from patchwell.core.diagnostics import Diagnostics
from patchwell.core.messages import counted, natural_order
from patchwell.core.space.points import Points, joined_points, kept_points
from patchwell.errors import OptionError, SourceError
from patchwell.formats.header import shared
from patchwell.fs.paths import Location
from patchwell.labels.classes import BACKGROUND, ChosenClasses, check_chosen, warn_of_lookalikes
from patchwell.labels.points.discovery import Root, read_picks
from patchwell.labels.points.matching import PickedItems
from patchwell.labels.points.misplacement import check_placement
from patchwell.labels.points.placement import Picks
from patchwell.labels.points.point_list import PointOptions
from patchwell.sources.searching.settling import Settling

_MANY_CLASSES = 20
_BACKGROUND_LIKE = re.compile(r"(?i)_*(background|bg|none|0)_*")


@dataclass(frozen=True)
class ItemPoints:
    """Each item's points, in its voxels before any resampling."""

    # The names by id, starting with the background. It is empty in a run without points.
    classes: tuple[str, ...] = ()
    # An item that is absent is not yet labelled, which differs from having no points.
    points: Mapping[str, Points] = field(default_factory=dict)
    # The classes that an item has lists for, unless it has them for all.
    looked_for: Mapping[str, frozenset[str]] = field(default_factory=dict)

    @property
    def detail_bytes(self) -> int:
        """The bytes that the rotations and the other columns take."""
        total = 0
        for points in self.points.values():
            total += 0 if points.rotations is None else points.rotations.nbytes
            for column in points.columns.values():
                total += column.nbytes + (sum(map(sys.getsizeof, set(column))) if column.dtype == object else 0)
        return total

    def numbered_as(self, classes: Sequence[str]) -> dict[str, Points]:
        """Return the points with the ids that their classes have in `classes`. Those of other classes are dropped."""
        id_of = {name: class_id for class_id, name in enumerate(classes)}
        new_ids = np.array([id_of.get(name, 0) for name in self.classes], np.int32)
        renumbered = {}
        for item, points in self.points.items():
            class_ids = new_ids[points.classes]
            renumbered[item] = kept_points(replace(points, classes=class_ids), class_ids > 0)
        return renumbered


def read_points(
    items: PickedItems,
    options: PointOptions,
    diagnostics: Diagnostics,
    *,
    roots: Sequence[Root],
    chosen: ChosenClasses,
    shared_with_masks: bool,
    settling: Settling,
) -> ItemPoints:
    """Read lists of points into the items' own voxels.

    Args:
        items: The items that the points may be for.
        options: How the lists are to be read.
        diagnostics: Collects warnings and bad lists. An error has its item's id, or no name if that isn't known.
        roots: The files, folders or globs that hold the lists, each with its class if the user named one.
        chosen: The classes to keep, in order, or their names by id.
        shared_with_masks: Whether `chosen` is for masks too, so that it may name classes which no point has.
        settling: Tells which files are still being written.

    Raises:
        SourceError: No list is for an item, or the classes can't be numbered.
        OptionError: The options don't suit the lists.
    """
    of_lists = Diagnostics()
    found = read_picks(items, options, of_lists, roots=roots, settling=settling)
    # The list of an item that is still being written may be right for its new content.
    of_lists.errors = [error for error in of_lists.errors if error.waits or error.name not in items.unsettled]
    lists = [picks for picks in found.picks if picks.item not in items.unsettled]
    outside = check_placement(lists, options.axes, of_lists)
    diagnostics.include(of_lists)

    found_classes = sorted(found.classes, key=natural_order)
    classes, id_of = _number_classes(roots[0][1], found_classes, chosen, shared_with_masks=shared_with_masks)
    rejected = {error.name for error in of_lists.errors}
    usable = [picks for picks in lists if picks.item not in rejected]
    points = _join_by_item(usable, id_of, diagnostics)

    kept = sum(map(len, points.values()))
    left_out = sum(not id_of.get(name) for picks in usable for name in picks.classes)
    class_count = len(classes) - 1
    warn_of_lookalikes(classes, diagnostics)
    if left_out:
        diagnostics.warn(f"{counted(left_out, 'point')} of other classes left out")
    if outside:
        diagnostics.warn(f"{counted(outside, 'point')} outside the volume: kept, but never sampled")
    if class_count > max(_MANY_CLASSES, kept / 4):
        diagnostics.warn(f"{class_count:,} classes share {kept:,} points; if they number them, pass label_column=''")
    return ItemPoints(classes, points, _looked_for(usable, found.classes, classes, id_of))


def _looked_for(
    lists: Sequence[Picks], found: Collection[str], classes: Sequence[str], id_of: Mapping[str, int]
) -> dict[str, frozenset[str]]:
    """Return the classes of each item whose lists are each for one class."""
    by_item = defaultdict(set)
    for_all = {picks.item for picks in lists if picks.only_class is None}
    for picks in lists:
        # An empty list has no class column to go by. If others have one, a name such as `picks` is no class.
        if picks.only_class is None or (for_all and picks.only_class not in found):
            for_all.add(picks.item)
        else:
            by_item[picks.item].add(classes[id_of.get(picks.only_class, 0)])
    return {item: shared(frozenset(names)) for item, names in by_item.items() if item not in for_all}


def _join_by_item(lists: Sequence[Picks], id_of: Mapping[str, int], diagnostics: Diagnostics) -> dict[str, Points]:
    """Join each item's lists, and leave out the points whose class has no id."""
    lists_by_item: dict[str, list[Points]] = defaultdict(list)
    for picks in lists:
        class_ids = np.array([id_of.get(name, 0) for name in picks.classes], np.int32)
        points = kept_points(Points(picks.in_voxels(), class_ids, picks.rotations, picks.columns), class_ids > 0)
        for earlier in lists_by_item[picks.item]:
            # Only lists from different paths in `points` get here, as copick's static and overlay picks do.
            if np.isin(points.classes, earlier.classes).any():
                diagnostics.warn("two lists hold one class; both count, but no point counts twice", about=[picks.item])
                known = set(_as_rows(earlier))
                points = kept_points(points, np.array([row not in known for row in _as_rows(points)], bool))
        lists_by_item[picks.item].append(points)
    return {item: joined_points(item_lists) for item, item_lists in lists_by_item.items()}


def _as_rows(points: Points) -> list[bytes]:
    return [row.tobytes() for row in np.column_stack([points.coords, points.classes])]


def _number_classes(
    root: Location, found: list[str], chosen: ChosenClasses, *, shared_with_masks: bool
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the classes' names by id, and the id of each name or number that a list may call a class by."""
    id_of_number = {}
    if chosen.by_id:
        first = chosen.names[0]
        listed = chosen.names
        # A detector's file starts with a real class, whose points would be lost as background.
        if not _BACKGROUND_LIKE.fullmatch(first) and (first in found or "0" in found):
            if shared_with_masks:
                raise OptionError(f"classes: {first!r} is class 0, the masks' background, but {root} has points of it")
            listed = (BACKGROUND, *listed)
        shift = len(listed) - len(chosen.names)
        # As a float, since `int` refuses thousands of digits.
        numbers = {name: float(name) for name in found if name.isdecimal()}
        id_of_number = {name: int(number) + shift for name, number in numbers.items() if number < len(chosen.names)}
        found_names = [name for name in found if name not in id_of_number]
        names = list(listed[1:] or found_names)
        names += [name for name in found_names if name not in listed]
    else:
        names = list(chosen.after_background or found)
        if not shared_with_masks:
            check_chosen("classes", root, chosen.after_background, found)

    if BACKGROUND in names:
        raise SourceError(f"{root}: {BACKGROUND!r} is the name of class 0; list the other classes in `classes`")
    if len(names) >= limits.CLASSES:
        raise SourceError(f"{root}: it has {len(names):,} classes, over the limit; check `label_column`")
    classes = (BACKGROUND, *names)
    return classes, {name: class_id for class_id, name in enumerate(classes)} | id_of_number
