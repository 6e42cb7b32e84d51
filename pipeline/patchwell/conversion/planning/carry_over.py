"""What a run keeps of the previous version where a source is gone or bad, so that a lost mount loses no data."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from patchwell.config.options import Options
from patchwell.conversion.planning.catalogue import Catalogue
from patchwell.conversion.planning.inputs import Inputs
from patchwell.conversion.planning.items import NEW, Items, origin_of
from patchwell.conversion.planning.stored_sources import StoredSource, stored_fingerprint
from patchwell.core.arrays import Booleans
from patchwell.core.diagnostics import Diagnostics
from patchwell.core.kinds import Kind
from patchwell.core.lazy import lazy_property
from patchwell.core.messages import counted, some
from patchwell.core.space.geometry import Geometry
from patchwell.errors import DatasetError
from patchwell.fs.failures import reaching
from patchwell.fs.paths import Location
from patchwell.labels.masks.class_ids import MaskClasses
from patchwell.sources.layouts import is_reconstruction
from patchwell.sources.searching.discovery import FileFilter, matches
from patchwell.sources.source import Source
from patchwell.store.locations import ItemLocations
from patchwell.store.parts.item_record import ItemFlag
from patchwell.store.versions import Version


@dataclass(frozen=True)
class CarriedOver:
    """The ids of the items that have no source to read, and so stay as they are stored."""

    # Their source is gone.
    missing: list[str] = field(default_factory=list)
    # Their source is there, but can't be opened.
    unreadable: list[str] = field(default_factory=list)
    # Their file has another id now. Each stays only until the new item that has its file can be used.
    successors: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredGrids:
    """The grids of the items that are carried over."""

    geometries: dict[str, Geometry] = field(default_factory=dict)
    # New points can't be placed on these, since their stored grid is unknown or differs from their source's.
    unplaceable: set[str] = field(default_factory=set)


def carry_over(
    stored: StoredSource | None, source: Location, inputs: Inputs, options: Options, diagnostics: Diagnostics
) -> CarriedOver:
    """Decide which of the stored items that SOURCE no longer gives are kept. The others are dropped, with a warning.

    Without `remove_missing`, an item goes only if its file now gives other items, or an option now leaves it out.
    Neither another SOURCE nor what a known layout passes over is a reason.
    """
    carried = CarriedOver()
    if stored is None:
        return carried
    previous = stored.version
    former_place = stored.record.source
    is_same_source = former_place == str(source)
    if former_place and not is_same_source:
        diagnostics.warn(f"SOURCE was {former_place} before; items with the same id are replaced")
    images = inputs.sources[Kind.IMAGE]
    absent = [(row, item) for row, item in stored.items() if item not in images]
    if not absent:
        return carried

    faulty = {error.name for error in diagnostics.errors}
    opened_files = {image.file.relative for image in images.values()}
    # A fingerprint finds the same file under another SOURCE, where its items have other ids.
    new_ids = _ids_by_origin(image for item, image in images.items() if item not in faulty)
    fingerprints = {fingerprint for fingerprint, _ in new_ids}
    changes = _Changes(stored, inputs, options)
    dropped = []
    for row, item in absent:
        file = previous.files[row]
        is_unreadable = item in faulty or (bool(faulty) and file in inputs.tried and file not in opened_files)
        fingerprint = stored_fingerprint(previous, row)
        successor = new_ids.get((fingerprint, _last_name(item)))
        if is_same_source and changes.leave_out(item, file):
            dropped.append(item)
        elif is_unreadable:
            carried.unreadable.append(item)
        elif successor and not options.remove_missing:
            carried.successors[item] = successor
        elif options.remove_missing or fingerprint in fingerprints or (is_same_source and changes.supersede(row)):
            dropped.append(item)
        else:
            carried.missing.append(item)

    _warn_of_absent(dropped, carried.missing, diagnostics)
    return carried


def carry_over_unlisted(
    previous: Version, rows: Sequence[int], lists: Sequence[Items], options: Options, diagnostics: Diagnostics
) -> tuple[list[int], dict[str, str]]:
    """Decide on the stored items that belong to no source of the list. Only `remove_missing` drops them.

    Returns:
        The rows that are kept, and their `CarriedOver.successors`.
    """
    ids = [previous.ids[row] for row in rows]
    if options.remove_missing or not rows:
        _warn_of_absent(ids, [], diagnostics)
        return [], {}
    new_ids = _ids_by_origin(
        image for items in lists for image in items.sources_where(Kind.IMAGE, items.stored_rows == NEW)
    )
    successors = {}
    for row, item in zip(rows, ids, strict=True):
        successor = new_ids.get((stored_fingerprint(previous, row), _last_name(item)))
        if successor:
            successors[item] = successor
    _warn_of_absent([], [item for item in ids if item not in successors], diagnostics)
    return list(rows), successors


def _ids_by_origin(images: Iterable[Source]) -> dict[tuple[int | None, str], str]:
    """Return each image's id by what stays the same under another SOURCE: its fingerprint and its id's end."""
    return {(origin_of(image, 0).fingerprint, _last_name(image.id)): image.id for image in images}


def _last_name(item: str) -> str:
    """Return the end of an id, which tells apart the items of one file."""
    return item.rpartition("/")[2]


def superseded(carried: CarriedOver, diagnostics: Diagnostics) -> set[str]:
    """Return the stored items whose successors have no known fault, and so take their place."""
    faulty = {error.name for error in diagnostics.errors}
    renamed = {item: successor for item, successor in carried.successors.items() if successor not in faulty}
    if renamed:
        changes = [f"{item} to {successor}" for item, successor in renamed.items()]
        diagnostics.warn(f"{counted(len(renamed), 'item')} renamed, and maybe in other folds: {some(changes, 2)}")
    return set(renamed)


def _warn_of_absent(dropped: Sequence[str], missing: Sequence[str], diagnostics: Diagnostics) -> None:
    if dropped:
        diagnostics.warn(f"{counted(len(dropped), 'item')} dropped: {some(dropped)}")
    if missing:
        diagnostics.warn(
            f"{counted(len(missing), 'item')} without a source kept as stored, whatever the options now say "
            f"(`remove_missing` drops them): {some(missing)}"
        )


class _Changes:
    """What has changed in the options, and in the files of one SOURCE, since the previous version.

    An item that an earlier SOURCE gave outlives the run that changed SOURCE. So only what has changed since the last
    run may drop an item, or the very same call would keep it the first time and drop it the second.
    """

    def __init__(self, stored: StoredSource, inputs: Inputs, options: Options) -> None:
        self._stored = stored
        self._stored_options = stored.options
        self._previous = stored.version
        self._inputs = inputs
        self._options = options
        self._images = inputs.sources[Kind.IMAGE]
        self._base = next(iter(self._images.values())).file.base if self._images else None

    def leave_out(self, item: str, file: str) -> bool:
        """Say whether an option leaves out a stored item that the stored options took."""
        stored = self._stored_options
        if _is_excluded(item, file, self._options.exclude):
            return not _is_excluded(item, file, stored.get("exclude", ()))
        if file in self._inputs.passed_over:
            # It has turned out to be a mask or the like, unless the layout has chosen another reconstruction.
            return not is_reconstruction(file)
        if self._inputs.file_filter.takes(file):
            return False
        stored_filter = FileFilter(include=stored.get("include", ()))
        is_no_longer_included = stored_filter.takes(file) and not FileFilter(self._options.include).takes(file)
        is_other_subset = (self._options.subset or "train") != (stored.get("subset") or "train")
        # These two say what to take from SOURCE, and nothing about files that lie elsewhere.
        return (is_no_longer_included or is_other_subset) and self._is_there(file)

    def supersede(self, row: int) -> bool:
        """Say whether the file of a stored item was rewritten, and now gives other items."""
        file = self._previous.files[row]
        if file not in self._inputs.tried:
            return False
        # If the items that it still gives were stored from another file, this one only had the same name.
        return self._fingerprints_by_file.get(file, set()) <= {stored_fingerprint(self._previous, row)}

    @lazy_property
    def _fingerprints_by_file(self) -> dict[str, set[int | None]]:
        """The stored fingerprints of the items that each file still gives."""
        fingerprints = defaultdict(set)
        for row, item in self._stored.items():
            if item in self._images:
                fingerprints[self._images[item].file.relative].add(stored_fingerprint(self._previous, row))
        return fingerprints

    def _is_there(self, file: str) -> bool:
        if self._base is None:
            return False
        with reaching(self._base / file):
            return (self._base / file).exists()


def _is_excluded(item: str, file: str, exclude: Sequence[str]) -> bool:
    return matches(file, exclude) or matches(item, exclude)


def stored_grids(items: Items, catalogue: Catalogue, previous: Version | None, missing: Collection[str]) -> StoredGrids:
    """Read the grids of the items that have no source from their parts.

    Raises:
        DatasetError: If an item is damaged and its source is gone, so that going on would lose it.
    """
    grids = StoredGrids()
    if previous is None:
        return grids
    locations = catalogue.images(items.stored_keys(Kind.IMAGE, previous))
    for position, source in enumerate(items.sources[Kind.IMAGE]):
        if source:
            continue
        item = items.ids[position]
        location = locations.at(position)
        if location:
            part, row = location
            grids.geometries[item] = part.geometry(row)
            if part.flags[row] & ItemFlag.REGRIDDED:
                grids.unplaceable.add(item)
        elif item in missing:
            file = previous.files[items.stored_rows[position]]
            raise DatasetError(
                f"{previous.root}: {item} is damaged and its source {file} is gone; "
                "put the source back, or pass `remove_missing`"
            )
        else:
            grids.unplaceable.add(item)
    return grids


def still_suitable(
    items: Items,
    converted_now: Booleans,
    places: Mapping[str, ItemLocations],
    previous: Version | None,
    mask_classes: MaskClasses,
) -> Booleans:
    """Say which of the items that weren't converted can stay in the new version as they are stored.

    Args:
        items: The planned items.
        converted_now: Which of them are stored as their sources are now. There is at least one.
        places: Where the items' arrays lie, by kind.
        previous: The version that is being replaced.
        mask_classes: The class ids that the values of masks have in the new version.

    Raises:
        DatasetError: If a stored mask no longer fits and has no source, so that going on would lose the item.
    """
    suitable = np.zeros_like(converted_now)
    if converted_now.all() or previous is None:
        return suitable
    converted = items.sources_where(Kind.IMAGE, converted_now)
    form = (converted[0].geometry.ndim, converted[0].geometry.channels)
    arrays_read = {source.array_id for source in converted}
    needs_mask = np.zeros_like(converted_now)
    if Kind.MASK in places:
        needs_mask = items.stored_keys(Kind.MASK, previous) != 0

    for position in np.flatnonzero(~converted_now).tolist():
        location = places[Kind.IMAGE].at(position)
        if not location:
            continue
        part, row = location
        if (part.storage.ndim, part.storage.channels) != form:
            continue
        source = items.sources[Kind.IMAGE][position]
        mask_ids = mask_classes.numbering(items.ids[position]).ids
        if needs_mask[position] and not _has_class_ids(places[Kind.MASK], position, mask_ids):
            if source:
                continue
            raise DatasetError(
                f"{previous.root}: the stored mask of {items.ids[position]} is damaged or has other class ids, and "
                "its source can't be read; put the source back, or pass `remove_missing`"
            )
        if source and source.counted_by == "n" and source.array_id in arrays_read:
            # In a stack that was written anew, a row's number says nothing of what it held before.
            suitable[position] = part.keys[row] == items.keys[Kind.IMAGE][position]
        else:
            suitable[position] = True
    return suitable


def _has_class_ids(masks: ItemLocations, position: int, ids_by_value: Mapping[int, int]) -> bool:
    """Say whether an item's stored mask gives its values the ids that they have now."""
    location = masks.at(position)
    if not location:
        return False
    part, row = location
    stored = part.mask_ids(row)
    if not stored:
        return False
    return tuple(map(ids_by_value.get, stored.values)) == stored.ids
