"""Points and per-item labels. They are read while planning, and get their class ids once the masks have theirs."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from patchwell.config.option_types import point_paths
from patchwell.config.options import FOLDERS, class_file
from patchwell.conversion.input_errors import one_error
from patchwell.conversion.planning.resources.memory_budget import Budget
from patchwell.conversion.planning.settings import Settings
from patchwell.core.diagnostics import Diagnostics
from patchwell.core.kinds import Kind
from patchwell.core.messages import counted, some
from patchwell.core.space.geometry import Geometry
from patchwell.core.space.points import EVERY_CLASS, Points, inside, turned_points
from patchwell.errors import OptionError
from patchwell.fs.paths import Location, located, split_key
from patchwell.labels.classes import ChosenClasses, check_chosen, chosen_classes, joined_classes
from patchwell.labels.item_labels import read_labels
from patchwell.labels.label_values import ItemLabels
from patchwell.labels.points.item_points import ItemPoints, read_points
from patchwell.labels.points.matching import PickedItems
from patchwell.labels.points.point_list import PointOptions
from patchwell.labels.tables.large_files import MemoryLimit
from patchwell.sources.source import Source
from patchwell.store.versions import Version

NO_TABLE_FOR_COLUMNS = "`columns` keeps columns of the table of labels; give `labels` too, or reset `columns` to none"


@dataclass(frozen=True)
class Annotations:
    """The points and labels that a run has read."""

    # What `classes` says of masks and points.
    chosen: ChosenClasses
    points: ItemPoints
    labels: ItemLabels
    # Which of points and labels the new version has.
    kinds: frozenset[Kind]
    # What `classes` says for each source that has masks and `classes` of its own.
    chosen_by_source: Mapping[str, ChosenClasses] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class AnnotatedItems:
    """The items that annotations may be for.

    Attributes:
        geometries: Each item's geometry before resampling, if that is known.
        images: The items that have a source.
        unplaceable: The stored items on which new points can't be placed.
        unsettled: The items whose files are still being written.
        stored_rows: The rows of the items that the previous version has.
        budget: Says how much of `memory` they take, and is charged with their points.
    """

    geometries: Mapping[str, Geometry | None]
    images: Mapping[str, Source]
    unplaceable: Collection[str]
    unsettled: Collection[str]
    stored_rows: Mapping[str, int]
    budget: Budget

    @property
    def memory(self) -> MemoryLimit:
        """The limit that reading their annotations has to keep."""
        return MemoryLimit(self.budget.options.memory, taken=self.budget.reserved + self.budget.listed)


@dataclass(frozen=True)
class LastingClasses:
    """The stored classes that keep their ids in a list of sources."""

    spatial: tuple[str, ...] = ()
    of_labels: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Member:
    """An item of the new version."""

    id: str
    # None if the item is carried over from `stored_row` of the previous version.
    source: Source | None
    stored_row: int
    # Its source is there but can't be used. New labels may describe the new content, so it keeps the stored ones.
    is_stale: bool


def read_annotations(
    items: AnnotatedItems, settings: Settings, previous: Version | None, diagnostics: Diagnostics
) -> Annotations:
    """Read the labels and the points of a lone SOURCE.

    Raises:
        SourceError: The labels can't be read, or no item's points can.
        OptionError: `classes` or `radius` names a class that seems to be a slip, or a file doesn't fit in `memory`.
    """
    options = settings.options
    chosen = settled_classes(settings)
    if options.columns and not options.labels:
        raise OptionError(NO_TABLE_FOR_COLUMNS)
    labels = labels_of(items, settings, diagnostics, chosen, stored_classes=_stored_label_classes(previous, settings))
    kinds = {Kind.LABELS} if labels.values else set()
    points = ItemPoints()
    if options.points is not None:
        kinds.add(Kind.POINTS)
        of_points = Diagnostics()
        points = points_of(items, settings, of_points, chosen, previous)
        # The lists that wait or can't be read may have the classes that the others lack.
        if not (items.unsettled or of_points.errors):
            check_radius(settings, str(options.points), points)
        diagnostics.include(of_points)
    return Annotations(chosen, points, labels, frozenset(kinds))


def settled_classes(settings: Settings) -> ChosenClasses:
    """Read `classes`, once any file that it names is complete."""
    file = class_file(settings.options)
    if file:
        settings.settling.require(split_key(file)[0])
    return chosen_classes(settings.options)


def lasting_classes(previous: Version | None, settings: Settings) -> LastingClasses:
    """Return the stored classes, unless the dataset has been given other `classes`."""
    if previous and settings.to_store.get("classes") in (None, previous.options.get("classes")):
        return LastingClasses(previous.classes, _stored_label_classes(previous, settings))
    return LastingClasses()


def _stored_label_classes(previous: Version | None, settings: Settings) -> tuple[str, ...]:
    """A vector has a place for every class, so those of other columns, or of whole combinations, don't stay."""
    if previous is None:
        return ()
    stored = (previous.options.get("label_type"), previous.options.get("label_column"))
    wanted = (settings.options.label_type, settings.to_store.get("label_column"))
    return () if "multi" in (stored[0], wanted[0]) and stored != wanted else previous.label_classes


def labels_of(
    items: AnnotatedItems,
    settings: Settings,
    diagnostics: Diagnostics,
    chosen: ChosenClasses,
    *,
    stored_classes: Sequence[str],
) -> ItemLabels:
    """Read the labels. `classes` is for them only if there are neither masks nor points."""
    options = settings.options
    if options.labels and options.labels != FOLDERS:
        settings.settling.require(split_key(options.labels)[0])
    return read_labels(
        items.geometries,
        options,
        diagnostics,
        chosen=ChosenClasses() if options.masks or options.points else chosen,
        stacked=all(image.counted_by for image in items.images.values()),
        stored_classes=stored_classes,
        memory=items.memory,
    )


def points_of(
    items: AnnotatedItems, settings: Settings, diagnostics: Diagnostics, chosen: ChosenClasses, previous: Version | None
) -> ItemPoints:
    """Read the points. The items that a bad list may be for are rejected, so that none seems to lack its points.

    Raises:
        SourceError: A bad list may be for any item.
    """
    options = settings.options
    geometries = {item: grid for item, grid in items.geometries.items() if grid and item not in items.unplaceable}
    if options.level:
        # Only an item's source tells how its level relates to the full resolution, which points count.
        geometries = {item: grid for item, grid in geometries.items() if item in items.images}
    of_points = Diagnostics()
    points = read_points(
        PickedItems(geometries, items.images, items.unsettled, _layout_lists(settings)),
        PointOptions.of(options, items.memory),
        of_points,
        roots=[(name, located(path)) for name, path in point_paths(options.points)],
        chosen=chosen,
        shared_with_masks=bool(options.masks),
        settling=settings.settling,
    )
    items.budget.hold_points(sum(map(len, points.points.values())))
    # Publishing joins the items' arrays, which takes as much again.
    detail_cost = 2 * points.detail_bytes
    if not items.budget.hold_if_room(detail_cost):
        needed = items.budget.enough(2 * detail_cost)
        diagnostics.warn(f"the points' rotations and other columns were left out; {needed} would keep them")
        bare = {item: Points(listed.coords, listed.classes) for item, listed in points.points.items()}
        points = replace(points, points=bare)
    if any(not error.name for error in of_points.errors):
        raise one_error(of_points.errors, can_skip=False)
    diagnostics.include(of_points)
    if not (previous and of_points.errors):
        return points

    # A list's rows may name other items than its path does. What is stored shows which of those it may have served.
    cause = of_points.errors[0]
    rejected = {error.name for error in of_points.errors}
    losers = {item for item in _losing_a_class(items, points, chosen, previous) if item not in rejected}
    for item in sorted(losers):
        message = f"{item}: it would lose its stored points of a class, which a list that can't be used may hold"
        diagnostics.reject(replace(cause, name=item, message=message))
    return replace(points, points={item: kept for item, kept in points.points.items() if item not in losers})


def _layout_lists(settings: Settings) -> dict[Location, str] | None:
    layout = settings.layout
    if not (layout and layout.download and "points" in settings.filled):
        return None
    cases = layout.download.cases
    return {layout.folder / file: f"{case.id}/{name}.ndjson" for case in cases for file, name in case.points.items()}


def _losing_a_class(items: AnnotatedItems, points: ItemPoints, chosen: ChosenClasses, previous: Version) -> list[str]:
    """Find the items that have stored points of a wanted class, and no new ones of it."""
    losers = []
    for item, row in items.stored_rows.items():
        stored = previous.points(row)
        new = points.points.get(item)
        if stored is None or (new is None and item not in items.images):
            continue
        lost = {previous.classes[class_id] for class_id in np.unique(stored.classes)}
        if chosen.selection:
            lost.intersection_update(chosen.selection)
        if new is not None:
            lost -= {points.classes[class_id] for class_id in np.unique(new.classes)}
        if lost:
            losers.append(item)
    return losers


def check_radius(settings: Settings, origin: str, points: ItemPoints) -> None:
    """Raise `OptionError` if `radius` names a class that seems to be a slip."""
    if "radius" not in settings.filled:
        with_radius = sorted(set(settings.options.radius or ()) - {EVERY_CLASS})
        check_chosen("radius", origin, with_radius, points.classes[1:])


def spatial_classes(
    annotations: Annotations, of_masks: Sequence[str], members: Sequence[Member], previous: Version | None
) -> tuple[str, ...]:
    """Return the classes that masks and points share. Stored ones keep their ids, unless `classes` says otherwise."""
    of_points = annotations.points.classes
    if previous and of_points and not annotations.chosen.selection:
        of_points = _with_carried_classes(annotations.points, members, previous)
    if of_masks:
        leading = of_masks
    elif previous and of_points and not annotations.chosen.names:
        leading = previous.classes
    else:
        leading = ()
    if not leading:
        return of_points
    # Both lists start with the background.
    return (*leading, *(name for name in of_points[1:] if name not in leading))


def _with_carried_classes(read: ItemPoints, members: Sequence[Member], previous: Version) -> tuple[str, ...]:
    """Add the classes that only the items which keep their stored points still have."""
    carried = [member for member in members if not member.source and (member.is_stale or member.id not in read.points)]
    class_ids: set[int] = set()
    for points in _stored_points(carried, previous).points.values():
        class_ids.update(np.unique(points.classes).tolist())
    return joined_classes(read.classes, [previous.classes[class_id] for class_id in sorted(class_ids)])


def final_points(
    annotations: Annotations,
    members: Sequence[Member],
    classes: Sequence[str],
    previous: Version | None,
    diagnostics: Diagnostics,
) -> list[Points | None]:
    """Return each member's points on its grid. One carried over keeps its own, unless a list has others."""
    by_item = annotations.points.numbered_as(classes)
    for member in members:
        if member.is_stale:
            by_item.pop(member.id, None)
    if previous:
        carried_over = [member for member in members if not member.source and member.id not in by_item]
        by_item |= _stored_points(carried_over, previous).numbered_as(classes)

    lists = []
    for member in members:
        points = by_item.get(member.id)
        if points and member.source and member.source.resampler:
            resampler = member.source.resampler
            moved = resampler.points(points.coords)
            if (inside(points.coords, resampler.before.shape) & ~inside(moved, resampler.after.shape)).any():
                diagnostics.warn("`crop` left some points outside: kept, but never sampled", about=[member.id])
            points = turned_points(replace(points, coords=moved), resampler.to_old.inverse())
        lists.append(points)
    warn_of_lacking(Kind.POINTS, [member.id for member in members if member.id not in by_item], diagnostics)
    return lists


def _stored_points(members: Sequence[Member], previous: Version) -> ItemPoints:
    by_item = {}
    for member in members:
        points = previous.points(member.stored_row)
        if points is not None:
            by_item[member.id] = points
    return ItemPoints(previous.classes, by_item)


def final_labels(
    annotations: Annotations, members: Sequence[Member], previous: Version | None, diagnostics: Diagnostics
) -> NDArray[np.float64] | None:
    """Return each member's label, or NaN. One that is carried over keeps its own, unless it has a new one."""
    if Kind.LABELS not in annotations.kinds:
        return None
    labels = annotations.labels
    values = np.array([math.nan if member.is_stale else labels.values.get(member.id, math.nan) for member in members])
    if previous and previous.labels is not None:
        are_classes = bool(previous.label_classes or labels.classes)
        id_of = {name: class_id for class_id, name in enumerate(labels.classes)}
        new_ids = {old_id: id_of.get(name, math.nan) for old_id, name in enumerate(previous.label_classes)}
        for position in np.flatnonzero(np.isnan(values)).tolist():
            member = members[position]
            if not member.source:
                stored = previous.labels[member.stored_row]
                values[position] = new_ids.get(stored, math.nan) if are_classes else stored
    unlabelled = [members[position].id for position in np.flatnonzero(np.isnan(values)).tolist()]
    warn_of_lacking(Kind.LABELS, unlabelled, diagnostics)
    return values


def warn_of_lacking(kind: Kind, items: Sequence[str], diagnostics: Diagnostics) -> None:
    if items:
        diagnostics.warn(f"{counted(len(items), 'item')} without a {kind.noun}: {some(items)}")


def warn_of_new_ids(before: Sequence[str], after: Sequence[str], diagnostics: Diagnostics) -> None:
    """Warn of the classes whose ids have changed, since a trained model has learnt the old ones."""
    new_ids: dict[str, int] = {}
    for class_id, name in enumerate(after):
        new_ids.setdefault(name, class_id)
    uses = Counter(before)
    moved = [name for old_id, name in enumerate(before) if new_ids.get(name, old_id) != old_id and uses[name] == 1]
    if moved:
        diagnostics.warn(f"`classes` gave new ids to {some(moved)}")
