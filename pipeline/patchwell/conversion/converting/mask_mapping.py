"""One mapping from mask values to class ids for the whole dataset, made before any mask is written."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, compress
from typing import Any

import numpy as np

from patchwell.config.sources import source_name
from patchwell.conversion.converting.blocks import Blocks
from patchwell.conversion.converting.jobs import Job, make_jobs, readable, run_jobs
from patchwell.conversion.converting.masks import MaskWork, sharded_mask_meanings, whole_mask_meanings
from patchwell.conversion.converting.small_items import read_rows, split_readable
from patchwell.conversion.executors.executor import Executor
from patchwell.conversion.input_errors import ItemErrors, blaming
from patchwell.conversion.planning.items import mask_key
from patchwell.conversion.planning.labelling.annotations import lasting_classes
from patchwell.conversion.planning.plan import Plan
from patchwell.core.arrays import Booleans, Integers
from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.kinds import Kind
from patchwell.core.mask_reading import ONLY_REGION
from patchwell.core.progress import report_progress
from patchwell.errors import SourceError
from patchwell.formats.header import UnreadableError, shared
from patchwell.labels.classes import BACKGROUND
from patchwell.labels.masks.class_ids import (
    NO_CLASSES,
    MaskClasses,
    MaskValues,
    join_by_name,
    lists_values,
    warn_of_object_numbers,
)
from patchwell.labels.masks.layers import names_in_order
from patchwell.labels.masks.meanings import Meanings
from patchwell.labels.masks.named_classes import mask_classes
from patchwell.labels.masks.values import is_named, named_value
from patchwell.sources.source import Source
from patchwell.sources.watching import Watch, changed_error
from patchwell.store.locations import ItemLocations
from patchwell.store.parts.item_record import MaskIds


@dataclass(frozen=True, eq=False)
class MaskMapping:
    """The classes of a dataset's masks, and what is left to do to store them.

    Attributes:
        classes: The class id and name of each mask value.
        keys: The key of each usable item's mask, which covers its class ids.
        work: The masks that no finished part holds, by the item's position.
        errors: The masks that can't be used, by the item's position.
    """

    classes: MaskClasses
    keys: Integers
    work: dict[int, MaskWork]
    errors: ItemErrors


def map_masks(plan: Plan, executor: Executor) -> MaskMapping:
    """Find the values of all the masks, and number them. A stored mask is read again only if its ids change."""
    source_keys = plan.items.keys[Kind.MASK]
    are_new = plan.pending[Kind.MASK]
    values_by_item = _stored_values(plan.catalogue.masks(np.where(plan.usable, source_keys, 0), by_source=True))
    meanings, errors = _read_masks(plan, executor, are_new)
    for item, mask_meanings in meanings.items():
        values_by_item[item] = mask_meanings.values

    # Items that are carried over keep their stored masks, so those values need classes too.
    carried_keys = plan.items.stored_keys(Kind.MASK, plan.previous)
    carried_keys[list(values_by_item)] = 0
    classes = _classes(plan, values_by_item, _stored_values(plan.catalogue.masks(carried_keys)))

    @cache
    def ids_in(source: str, values: MaskValues) -> MaskIds:
        ids_by_value = classes.joined.get(source, classes).ids
        return MaskIds(values, tuple(ids_by_value[value] for value in values))

    def ids_of(item: int) -> MaskIds:
        return ids_in(source_name(plan.items.ids[item]) if classes.joined else "", values_by_item[item])

    keys = np.zeros_like(source_keys)
    for item, values in values_by_item.items():
        cause = classes.numbering(plan.items.ids[item]).refused.get(values)
        if cause:
            errors[item] = InputError.of(plan.items.ids[item], plan.items.source(Kind.MASK, item).fault(cause))
        else:
            keys[item] = mask_key(source_keys[item], ids_of(item))

    to_write = (keys != 0) & ~plan.catalogue.masks(keys).found
    renumbered_meanings, renumbered_errors = _read_masks(plan, executor, to_write & ~are_new)
    meanings |= renumbered_meanings
    errors |= renumbered_errors
    work = {
        item: MaskWork(int(keys[item]), int(source_keys[item]), meanings[item], ids_of(item))
        for item in np.flatnonzero(to_write).tolist()
        if item not in errors
    }
    notes = Diagnostics()
    notes.include(classes.diagnostics)
    if not _says_what_values_are(plan):
        warn_of_object_numbers(values_by_item.values(), notes)
    for item, mask_work in work.items():
        for note in mask_work.meanings.notes:
            notes.warn(note, about=[plan.items.ids[item]])
    return MaskMapping(replace(classes, diagnostics=notes), keys, work, errors)


def _says_what_values_are(plan: Plan) -> bool:
    """Tell whether `classes` or `mask_type` is given, for the dataset or for any of its sources."""
    chosen = plan.annotations.chosen
    if chosen.names or lists_values(chosen) or plan.annotations.chosen_by_source:
        return True
    every_settings = [plan.settings, *(source.settings for source in plan.sources.opened)]
    return any(settings.options.mask_type for settings in every_settings)


def _stored_values(masks: ItemLocations) -> dict[int, MaskValues]:
    """Return the source values that each stored mask recorded, by the item's position."""
    values = {}
    for part, items, rows in masks.by_part():
        for item, row in zip(items.tolist(), rows.tolist(), strict=True):
            values[item] = shared(part.mask_ids(row).values)
    return values


def _classes(plan: Plan, current: Mapping[int, MaskValues], carried: Mapping[int, MaskValues]) -> MaskClasses:
    """Number the values of all masks, given by the item's position. Sources with `classes` of their own go apart."""
    annotations = plan.annotations
    own = {
        record.name: MaskClasses(record.mask_classes, record.mask_ids)
        for record in plan.sources.absent
        if record.mask_classes
    }
    apart = {*own, *annotations.chosen_by_source}
    names = _names_of_values(plan)
    # The masks that share the dataset's `classes` are under the empty name.
    masks = defaultdict(set)
    carries_masks = False
    for item, values in chain(current.items(), carried.items()):
        name = source_name(plan.items.ids[item])
        masks[name if name in apart else ""].add(values)
        carries_masks |= item in carried and name not in apart

    for source in plan.sources.opened:
        if source.name in apart and source.name in masks:
            stored = NO_CLASSES
            if source.stored and source.stored.options.get("classes") == source.settings.to_store.get("classes"):
                stored = MaskClasses(source.stored.record.mask_classes, source.stored.record.mask_ids)
            if source.stored and _reads_masks_anew(source.stored.options, source.settings.to_store):
                stored = NO_CLASSES
            chosen = annotations.chosen_by_source[source.name]
            own[source.name] = mask_classes(masks[source.name], chosen, stored, names)
    if not own:
        return _shared_classes(plan, masks[""], names, carries_masks)
    marks = dict.fromkeys(chain([0], *masks[""]), 0)
    shared_classes = MaskClasses((BACKGROUND, *annotations.chosen.after_background), marks)
    if any(ONLY_REGION not in values for values in masks[""]):
        shared_classes = _shared_classes(plan, masks[""], names, carries_masks)
    return join_by_name(shared_classes, own, lasting_classes(plan.previous, plan.settings).spatial)


def _names_of_values(plan: Plan) -> dict[int, str]:
    """Return the name that each named value stands for, in the sources or else in the stored masks."""
    names = {}
    if plan.previous:
        # Classes that are numbered anew get their ids in this order.
        stored = sorted(plan.previous.mask_ids.items(), key=lambda entry: entry[1])
        names = {value: plan.previous.classes[class_id] for value, class_id in stored if class_id and is_named(value)}
    in_sources = names_in_order(filter(None, plan.items.sources[Kind.MASK]))
    return names | {named_value(name): name for name in in_sources}


def _reads_masks_anew(stored: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    """Tell whether values that were classes may no longer be any."""
    return any(stored.get(name) != options.get(name) for name in ("ignore", "mask_type"))


def _shared_classes(plan: Plan, masks: set[MaskValues], names: Mapping[int, str], carries_masks: bool) -> MaskClasses:
    """Number the values. Stored ids hold, unless other classes are chosen or `masks` now leads to unlike masks."""
    previous = plan.previous
    options = plan.settings.to_store
    chosen = plan.annotations.chosen
    if previous and previous.options.get("classes") == options.get("classes"):
        classes = mask_classes(masks, chosen, MaskClasses(previous.classes, previous.mask_ids), names)
        are_alike = not classes.refused and set(previous.mask_ids) <= {0}.union(*masks)
        have_same_path = previous.options.get("masks") in (None, options.get("masks"))
        # The first release made a class of nnU-Net's ignore label.
        had_ignored = any(previous.mask_ids.get(int(text)) for text in chosen.ignored if text.isdigit())
        is_outdated = had_ignored or _reads_masks_anew(previous.options, options)
        if carries_masks or ((are_alike or have_same_path) and not is_outdated):
            return classes
    return mask_classes(masks, chosen, NO_CLASSES, names)


def _read_masks(plan: Plan, executor: Executor, wanted: Booleans) -> tuple[dict[int, Meanings], ItemErrors]:
    """Find out what the values of the wanted items' masks mean. Both results are by the item's position."""
    meanings: dict[int, Meanings] = {}

    def run(job: Job, sources: list[Source | SourceError]) -> ItemErrors:
        if job.packed:
            found, errors = executor.once(partial(_read_small_masks, job.item_ids(plan), sources, plan.share))
            meanings.update({job.items[position]: shared(mask) for position, mask in found.items()})
            return job.by_item(errors)
        source = readable(sources[0])
        watch = Watch([source])
        with blaming(source):
            mask_meanings = sharded_mask_meanings(Blocks.within(plan.share, source), executor)
        # The values of another file must not become classes of the dataset.
        watch.check()
        meanings[job.items[0]] = mask_meanings
        return {}

    jobs = make_jobs(plan, {Kind.MASK: wanted})
    if jobs:
        voxels = sum(source.geometry.voxels for job in jobs for source in job.sources(plan))
        executor.progress.begin("Reading masks", voxels)
    errors = run_jobs(plan, executor, jobs, run)
    return meanings, errors


def _read_small_masks(
    item_ids: Sequence[str], sources: Sequence[Source | SourceError], share: int
) -> tuple[dict[int, Meanings], ItemErrors]:
    """Read the masks of one job. Both results are by position in the job."""
    meanings = {}
    masks, errors = split_readable(item_ids, sources)
    watch = Watch(masks.values())
    for (position, mask), values in zip(masks.items(), read_rows(list(masks.values()), share), strict=True):
        try:
            if isinstance(values, SourceError):
                errors[position] = InputError.of(item_ids[position], values)
            else:
                meanings[position] = whole_mask_meanings(mask, values)
        except UnreadableError as error:
            errors[position] = InputError.of(item_ids[position], mask.fault(str(error)))
        except SourceError as error:
            errors[position] = InputError.of(item_ids[position], error)
        report_progress(mask.geometry.voxels)
    for position in compress(masks, watch.changed()):
        meanings.pop(position, None)
        errors[position] = InputError.of(item_ids[position], changed_error(masks[position]))
    return meanings, errors
