"""Reading all the lists of points in a file or folder, for all items together."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.messages import counted, some
from patchwell.errors import SourceError, UnsettledError
from patchwell.fs.failures import reaching
from patchwell.fs.paths import Location
from patchwell.labels.matching.names import ItemNames
from patchwell.labels.matching.reconstructions import tomogram_of
from patchwell.labels.points.formats.registry import SUFFIXES
from patchwell.labels.points.matching import UNNAMED_CLASS, Matcher, PickedItems
from patchwell.labels.points.owners import PICKS_ENDING, is_named_after
from patchwell.labels.points.placement import Picks
from patchwell.labels.points.point_list import COST_A_POINT, PointOptions
from patchwell.labels.points.writers.copick import OWN_PREFIX
from patchwell.sources.searching.discovery import list_files
from patchwell.sources.searching.settling import Settling

_NOT_IN_SCANNER = (
    "its points were counted from its first voxel, but its affine has an origin or a turn; "
    "for positions in the scanner, pass point_units=ras (NIfTI's) or lps (DICOM's and ITK's)"
)
_NO_CLASS = f"nothing names a class, so all its points are {UNNAMED_CLASS!r}; points={{'ribosome': PATH}} names one"
_PROSE = re.compile(r"(?i)readme|licen[cs]e|notes")

# The class of all its points if the user named one, and a file, folder or glob.
Root = tuple[str | None, Location]


@dataclass(frozen=True)
class PickLists:
    """The picks that belong to items."""

    picks: list[Picks]
    # The classes that the files name, even those that have no point.
    classes: set[str]


def read_picks(
    items: PickedItems, options: PointOptions, diagnostics: Diagnostics, *, roots: Sequence[Root], settling: Settling
) -> PickLists:
    """Read every list in some files or folders. `diagnostics` must hold no errors yet.

    Raises:
        SourceError: One of them has no list, or no list is for an item.
        UnsettledError: Files that are still being written keep the whole run waiting.
    """
    unsettled = ItemNames(items.unsettled)
    lists = PickLists([], set())
    matchers = [Matcher(root, class_name, items, options, diagnostics) for class_name, root in roots]
    found = _without_own_picks([(root, items.chosen_lists or _find_lists(root)) for _, root in roots], diagnostics)
    for (class_name, _), matcher, files in zip(roots, matchers, found, strict=True):
        for path, file in files.items():
            if settling.waits(path):
                matcher.hold_back(path, Path(file), unsettled, settling.message(path))
            else:
                matcher.read(path, Path(file))
            # The other lists are then only counted, so that the refusal can name a `memory` that holds them all.
            if not options.memory.fits(COST_A_POINT * sum(each.point_count for each in matchers)):
                matcher.picks.clear()
        _name_after_files(matcher, diagnostics)
        _reject_repeats(matcher.picks, diagnostics)
        lists.picks.extend(matcher.picks)
        lists.classes.update(matcher.classes, [class_name] if class_name else [])
    _, first_root = roots[0]
    options.memory.require(first_root, COST_A_POINT * sum(matcher.point_count for matcher in matchers))
    if not (any(matcher.has_matched for matcher in matchers) or diagnostics.errors):
        raise _no_match_error(first_root, matchers[0], items, unsettled)

    unmatched = [name for matcher in matchers for name in matcher.unmatched]
    for picks in list(_for_other_reconstructions(lists.picks, items)):
        lists.picks.append(picks)
        if picks.item not in items.unsettled:
            lists.classes.update(filter(None, picks.classes))
        diagnostics.warn("it was given the picks of another reconstruction of its tomogram", about=[picks.item])
    for picks in lists.picks:
        if picks.may_be_in_scanner:
            diagnostics.warn(_NOT_IN_SCANNER, about=[picks.item])
    if unmatched:
        diagnostics.warn(f"picks that match no item were left out: {some(list(dict.fromkeys(unmatched)))}")
    return lists


def _name_after_files(matcher: Matcher, diagnostics: Diagnostics) -> None:
    """Take `ribosome.star` beside `ferritin.star` for two classes. Lists that share no item are parts of one."""
    files = sorted(matcher.classless, key=str)
    name_of = {file: PICKS_ENDING.sub("", file.stem) for file in files}
    owners = [picks.item for picks in matcher.picks if picks.path in name_of]
    differ_only_in_numbers = len({re.sub("[0-9]+", "", name) for name in name_of.values()}) == 1
    if len(set(owners)) == len(owners) or differ_only_in_numbers:
        for file in files:
            diagnostics.warn(_NO_CLASS, about=[file.name])
        return
    diagnostics.warn("each is a class of that name", about=[file.name for file in files])
    for position, picks in enumerate(matcher.picks):
        if picks.path in name_of:
            name = name_of[picks.path]
            matcher.picks[position] = replace(picks, classes=[name] * len(picks.classes), only_class=name)
    matcher.classes.update(name_of.values())
    if not any(UNNAMED_CLASS in picks.classes for picks in matcher.picks):
        matcher.classes.discard(UNNAMED_CLASS)


def _find_lists(root: Location) -> dict[Location, str]:
    """Return the files that may hold points, each with its path below the folder that it was found in."""
    with reaching(root):
        if root.is_file():
            return {root: root.name}
    base, files = list_files(root, skip=lambda folder: (folder / "zarr.json").exists())
    lists = [file for file in files if file.lower().endswith(SUFFIXES) and not _PROSE.match(file.rpartition("/")[2])]
    if not lists:
        raise SourceError(f"{root}: it holds no list of points ({' '.join(SUFFIXES)})")
    return {base / file: file for file in lists}


def _without_own_picks(
    found: Sequence[tuple[Location, Mapping[Location, str]]], diagnostics: Diagnostics
) -> list[dict[Location, str]]:
    """Return each root's lists, without those that `write_points` added to a copick project.

    They are usually a model's picks, so they count only if a root names them, or if there are no others.
    """
    every_list = {path for _, files in found for path in files}
    named = {path for root, files in found if root.name.startswith(OWN_PREFIX) for path in files}
    own = {path for path in every_list - named if path.name.startswith(OWN_PREFIX) and path.parent.name == "Picks"}
    if own == every_list:
        diagnostics.warn("the only picks are those that Patchwell wrote, so they are the labels")
        own.clear()
    elif own:
        diagnostics.warn(
            f"{counted(len(own), 'pick list')} that Patchwell wrote left out; "
            f"to learn from them, give `points` a glob that ends in {OWN_PREFIX}*.json"
        )
    return [{path: file for path, file in files.items() if path not in own} for _, files in found]


def _no_match_error(root: Location, matcher: Matcher, items: PickedItems, unsettled: ItemNames) -> SourceError:
    unmatched = matcher.unmatched
    if not unmatched:
        return SourceError(f"{root}: it holds no list of points")
    if any(unsettled.matches(name) or is_named_after(Path(name), unsettled) for name in unmatched):
        return UnsettledError(f"{root}: its picks are all for files that are still being written")
    if unmatched == matcher.without_rows:
        return SourceError(f"{root}: there are no rows in {some(unmatched)}; add the picks, or leave out `points`")
    first_items = list(islice(items.geometries, 5))
    return SourceError(
        f"{root}: no picks match an item. They are for {some(unmatched)}, and the items are {some(first_items)}. "
        "Name each file after its item, or pass `id_column` ('' if there is none)"
    )


def _reject_repeats(lists: Sequence[Picks], diagnostics: Diagnostics) -> None:
    """Reject an item for which two files hold the same class, since they are likely to hold the same points."""
    first_files: dict[tuple[str, str], Location] = {}
    for picks in lists:
        for name in sorted(set(picks.classes)):
            first_file = first_files.setdefault((picks.item, name), picks.path)
            if first_file != picks.path:
                message = (
                    f"{picks.path}: {first_file} also holds {name} picks for {picks.item}; choose one with a glob, "
                    "or tell them apart by a class column or a folder for each class"
                )
                diagnostics.reject(InputError(picks.item, message))


def _for_other_reconstructions(lists: Sequence[Picks], items: PickedItems) -> Iterator[Picks]:
    """Where just one reconstruction of a tomogram has picks, copy them to the others if their unit allows."""
    by_tomogram: dict[str, list[Picks]] = defaultdict(list)
    for picks in lists:
        by_tomogram[tomogram_of(picks.item)].append(picks)
    for item, geometry in items.geometries.items():
        originals = by_tomogram.get(tomogram_of(item), [])
        if len({picks.item for picks in originals}) != 1 or originals[0].item == item:
            continue
        copies = [replace(picks, item=item, geometry=geometry, source=items.sources.get(item)) for picks in originals]
        if all(picks.suit(geometry) for picks in originals) and all(picks.can_be_placed for picks in copies):
            yield from copies
