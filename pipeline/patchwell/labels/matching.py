"""The points of every item, with ids for their classes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import OptionError, SourceError
from patchwell.geometry import Geometry
from patchwell.labels.placing import Picks, check_placement
from patchwell.labels.point_files import read_picks
from patchwell.options import Options
from patchwell.points import Points
from patchwell.wording import counted, natural_order, some, suggestion

BACKGROUND = "background"
_MANY_CLASSES = 20


@dataclass(frozen=True)
class Labels:
    # Names by id, starting with the background; empty without points.
    classes: tuple[str, ...] = ()
    # An item that is absent is not yet labelled, which differs from having no points.
    points: Mapping[str, Points] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def match_points(items: Mapping[str, Geometry], options: Options, stored: Labels) -> Labels:
    """Read `options.points`.

    The classes in `stored` keep their ids unless `options.classes` is set, and its points stand in
    for items that no table mentions.
    """
    if options.points is None:
        return Labels()
    root = Path(options.points)
    every, file_notes = read_picks(root, items, options)
    outside = check_placement(every)
    classes = _classes(root, every, options.classes, stored.classes)
    ids = {name: number for number, name in enumerate(classes) if number}
    by_item = defaultdict(list)
    for picks in every:
        by_item[picks.item].append(picks)
    points = {
        item: _numbered(old.coords, [stored.classes[number] for number in old.classes], ids)
        for item, old in stored.points.items()
    }
    for item, lists in by_item.items():
        coords = np.concatenate([picks.in_voxels() for picks in lists])
        points[item] = _numbered(coords, [name for picks in lists for name in picks.classes], ids)

    unlabelled = [item for item in items if item not in points]
    moved = [name for number, name in enumerate(stored.classes) if ids.get(name, number) != number]
    spellings = Counter(name.casefold() for name in classes)
    alike = [name for name in classes if spellings[name.casefold()] > 1]
    total = sum(map(len, points.values()))
    numbering = len(ids) > max(_MANY_CLASSES, total / 4)
    notes = {
        f"these classes differ only in letter case: {some(alike)}": alike,
        f"{counted(outside, 'point')} outside the volume: kept, but never sampled": outside,
        f"{counted(len(unlabelled), 'item')} without a pick list: {some(unlabelled)}": unlabelled,
        f"{len(ids):,} classes share {total:,} points; if they only number them, pass label_column=''": numbering,
        f"`classes` gave new ids to {some(moved)}": moved,
    }
    return Labels(classes, points, (*file_notes, *(note for note, cause in notes.items() if cause)))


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


def _numbered(coords: NDArray[np.float64], names: list[str], ids: Mapping[str, int]) -> Points:
    """Points of a class that has no id are dropped."""
    classes = np.array([ids.get(name, 0) for name in names], np.int32)
    return Points(coords[classes > 0], classes[classes > 0])
