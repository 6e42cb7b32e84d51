"""Stage 2: put each new or changed source into a finished part."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from patchwell.conversion.converting.blocks import Blocks
from patchwell.conversion.converting.compaction import compact
from patchwell.conversion.converting.index_size import check_index_fits
from patchwell.conversion.converting.jobs import Job, make_jobs, readable, run_jobs
from patchwell.conversion.converting.large_items import USUAL_PASSES, write_image
from patchwell.conversion.converting.linking import link_image
from patchwell.conversion.converting.mask_mapping import MaskMapping, map_masks
from patchwell.conversion.converting.masks import write_mask
from patchwell.conversion.converting.pyramids import with_levels
from patchwell.conversion.converting.small_items import PackJob
from patchwell.conversion.executors.cluster import start_workers
from patchwell.conversion.executors.executor import Executor
from patchwell.conversion.input_errors import (
    ItemErrors,
    bad_ones,
    blaming,
    distinct_messages,
    nothing_usable,
    one_error,
)
from patchwell.conversion.planning.carry_over import still_suitable
from patchwell.conversion.planning.catalogue import needs_other_levels
from patchwell.conversion.planning.index_grid import index_grid
from patchwell.conversion.planning.items import compression_of
from patchwell.conversion.planning.plan import Plan
from patchwell.core.arrays import Booleans, Integers
from patchwell.core.diagnostics import InputError
from patchwell.core.kinds import Kind
from patchwell.core.messages import counted, some, warn
from patchwell.core.progress import ProgressCallback
from patchwell.core.space.geometry import Geometry
from patchwell.core.space.grid import Grid
from patchwell.core.units import parse_seconds
from patchwell.errors import SourceError
from patchwell.fs.fingerprint import Stamper
from patchwell.fs.paths import Location
from patchwell.labels.masks.class_ids import NO_CLASSES, MaskClasses
from patchwell.sources.source import Source
from patchwell.sources.watching import Watch, changed_error
from patchwell.store.locations import ItemLocations, read_part
from patchwell.store.parts.folders import new_part
from patchwell.store.parts.image import Image, WrittenArray, finish_image
from patchwell.store.parts.ome import MASK


@dataclass(frozen=True, eq=False)
class Converted:
    """What the conversion stage hands on to indexing and publishing.

    Attributes:
        items: The positions in the plan of the items that the new version has.
        converted_now: For each of those, whether it comes from this run's sources. Otherwise it is carried over.
        places: For each kind of array, where each of those items is stored.
        grid: The patches that are to be indexed.
        mask_classes: The class ids and names of the masks' values.
        faults: The inputs that were skipped, or that are still being written.
        count: How many items had voxels to write.
    """

    items: Integers
    converted_now: Booleans
    places: Mapping[str, ItemLocations]
    grid: Grid
    mask_classes: MaskClasses
    faults: Sequence[InputError]
    count: int


def convert(plan: Plan, progress: ProgressCallback | None = None) -> Converted:
    """Write the parts that a plan calls for. The caller holds the dataset's lock.

    Args:
        plan: What the first stage found.
        progress: Is told how far the work has come.

    Returns:
        The items of the new version, and where each is stored.

    Raises:
        SourceError: No item can be used, or some can't and `on_error` is "fail". The good parts stay, and the next
            run adopts them.
        OptionError: The index of the masks won't fit in `memory`. Nothing has been written.
        DatasetError: A part can't be written.
    """
    bad = bad_ones(plan.faults)
    if bad and any(is_pending.any() for is_pending in plan.pending.values()):
        count = counted(len(distinct_messages(bad)), "bad input")
        warn(f"Converting the rest after {count}: {bad[0].message}")
    with start_workers(plan, progress) as executor:
        return _Conversion(plan, executor).run()


class _Conversion:
    """One run of the stage. Items are known by their position in the plan."""

    def __init__(self, plan: Plan, executor: Executor) -> None:
        self._plan = plan
        self._executor = executor
        self._masks: MaskMapping | None = None
        self._finished_parts: list[str] = []
        self._stored_images = plan.catalogue.images(plan.items.keys[Kind.IMAGE])

    def run(self) -> Converted:
        plan = self._plan
        pending = {Kind(kind): is_pending for kind, is_pending in plan.pending.items()}
        item_errors: ItemErrors = {}
        if Kind.MASK in pending:
            self._masks = map_masks(plan, self._executor)
            check_index_fits(plan, self._masks, self._executor)
            item_errors |= self._masks.errors
            pending[Kind.MASK] = self._marked(self._masks.work)
        pending = {kind: is_pending & ~self._marked(item_errors) for kind, is_pending in pending.items()}

        jobs = make_jobs(plan, pending)
        # A mask may have seemed bad only because it was still being written.
        bad_masks = Job([Kind.MASK], list(item_errors), packed=False)
        self._executor.progress.begin("Converting", sum(map(self._voxels_to_read, jobs)))
        item_errors |= run_jobs(plan, self._executor, jobs, self._run_job)
        item_errors |= _changed_files(plan, [bad_masks, *jobs])
        if self._executor.is_remote:
            # The shards must have arrived where readers will look.
            self._executor.each_item(lambda name: read_part(plan.output, name).check(), self._finished_parts)
        plan.catalogue.prefer(sorted(self._finished_parts))

        errors = [*plan.faults, *(item_errors[item] for item in sorted(item_errors))]
        converted_now = plan.usable & ~self._marked(item_errors)
        if not converted_now.any():
            raise nothing_usable(errors, plan.options.on_error)
        if bad_ones(errors) and plan.options.on_error == "fail":
            raise one_error(errors, can_skip=True)
        _check_successors(plan, converted_now, errors)
        was_pending = np.logical_or.reduce(list(pending.values()))
        return self._gather(converted_now, errors, count=int((was_pending & converted_now).sum()))

    def _gather(self, converted_now: Booleans, errors: Sequence[InputError], count: int) -> Converted:
        """Settle which items the new version has, compact their packs, and find where they then lie."""
        plan = self._plan
        classes = self._masks.classes if self._masks else NO_CLASSES
        locations = self._locations(converted_now, np.arange(len(converted_now)))
        carried_over = still_suitable(plan.items, converted_now, locations, plan.previous, classes)
        items = np.flatnonzero(converted_now | carried_over)
        for kind_locations in locations.values():
            plan.catalogue.prefer(compact(plan.output, kind_locations.take(items), self._executor))
        self._settle_levels(self._locations(converted_now, items), items)
        locations = self._locations(converted_now, items)
        return Converted(
            items=items,
            converted_now=converted_now[items],
            places=locations,
            # An item that failed must not have the default patch cut down to fit it.
            grid=index_grid(locations[Kind.IMAGE].shapes, plan.options),
            mask_classes=classes,
            faults=errors,
            count=count,
        )

    def _settle_levels(self, locations: Mapping[str, ItemLocations], items: Integers) -> None:
        """Give new parts to the stored images whose levels aren't as `pyramid` says. Their shards are shared."""
        plan = self._plan
        pyramid = plan.options.pyramid
        stale = [
            (plan.items.ids[items[positions[0]]], part)
            for kind in locations
            if not Kind(kind).holds_class_ids
            for part, positions, _ in locations[kind].by_part()
            if isinstance(part, Image) and needs_other_levels(part, pyramid)
        ]

        def remake(job: tuple[str, Image]) -> str:
            item_id, stored = job
            image, mask = self._executor.once(partial(_share_with_mask, stored, plan.output, item_id, pyramid))
            self._finish(item_id, stored.geometry(0), image, mask)
            self._executor.progress.add(done=stored.layout.voxels)
            return image.folder.name

        if stale:
            self._executor.progress.begin("Changing levels", sum(part.layout.voxels for _, part in stale))
            plan.catalogue.prefer(self._executor.each_item(remake, stale))

    def _finish(self, item_id: str, geometry: Geometry, image: WrittenArray, mask: WrittenArray | None) -> None:
        """Add any levels that are asked for, and write the part's record."""
        if self._plan.options.pyramid:
            image = with_levels(image, geometry, self._executor)
            mask = mask and with_levels(mask, geometry, self._executor)
        finish_image(item_id, geometry, image, mask)

    def _marked(self, items: Iterable[int]) -> Booleans:
        """Return, for every planned item, whether it is among these."""
        marked = np.zeros(len(self._plan.usable), bool)
        marked[list(items)] = True
        return marked

    def _voxels_to_read(self, job: Job) -> int:
        passes = sum(1 if job.packed or kind.holds_class_ids else USUAL_PASSES for kind in job.kinds)
        return passes * sum(self._plan.items.source(Kind.IMAGE, item).geometry.voxels for item in job.items)

    def _run_job(self, job: Job, sources: list[Source | SourceError]) -> ItemErrors:
        if job.packed:
            return self._write_packs(job, sources)
        self._write_own_part(job.items[0], dict(zip(job.kinds, map(readable, sources), strict=True)))
        return {}

    def _write_packs(self, job: Job, sources: list[Source | SourceError]) -> ItemErrors:
        plan = self._plan
        (kind,) = job.kinds
        masks = None
        if self._masks and kind.holds_class_ids:
            masks = [self._masks.work[item] for item in job.items]
        pack_job = PackJob(
            root=plan.output,
            item_ids=job.item_ids(plan),
            sources=sources,
            keys=plan.items.keys[kind][job.items].tolist(),
            compression=compression_of(plan.items.source(kind, job.items[0]), kind, plan.options),
            options=plan.options,
            share=plan.share,
            masks=masks,
        )
        result = self._executor.once(pack_job.run)
        self._finished_parts += result.names
        return job.by_item(result.errors)

    def _write_own_part(self, item: int, sources: Mapping[Kind, Source]) -> None:
        """Write a large item's image with any mask, or its paired image."""
        plan = self._plan
        kind = next((kind for kind in sources if not kind.lies_with_image), Kind.IMAGE)
        watch = Watch(sources.values())
        image = self._write_image(item, kind, sources.get(kind))
        folder = image.folder
        mask = None
        if self._masks and Kind.MASK in sources:
            source = sources[Kind.MASK]
            blocks = Blocks.within(plan.share, source)
            compression = compression_of(source, Kind.MASK, plan.options)
            with blaming(source):
                mask = write_mask(folder, blocks, self._masks.work[item], compression, self._executor)
        # Any later run may adopt a part that has its record, so this comes first.
        watch.check()
        self._finish(plan.items.ids[item], plan.items.source(kind, item).geometry, image, mask)
        self._finished_parts.append(folder.name)

    def _write_image(self, item: int, kind: Kind, source: Source | None) -> WrittenArray:
        """Give a new part its image. There is no source if only the mask has changed: the stored image is shared."""
        plan = self._plan
        item_id = plan.items.ids[item]
        key = int(plan.items.keys[kind][item])
        if source is None:
            stored, _ = self._stored_images[item]
            assert isinstance(stored, Image)
            return self._executor.once(partial(_share_image, stored, plan.output, item_id, plan.options.pyramid))
        folder = new_part(plan.output, item_id, key)
        blocks = Blocks.within(plan.share, source)
        with blaming(source):
            if not plan.options.copy_voxels:
                return link_image(folder, blocks, key=key, options=plan.options, executor=self._executor)
            return write_image(
                folder,
                blocks,
                key=key,
                compression=compression_of(source, kind, plan.options),
                options=plan.options,
                executor=self._executor,
            )

    def _locations(self, converted_now: Booleans, items: Integers) -> dict[str, ItemLocations]:
        """Find these items' arrays. One that is carried over is found by the key that it was stored with."""
        plan = self._plan
        new_keys = dict(plan.items.keys)
        if self._masks:
            new_keys[Kind.MASK] = self._masks.keys
        keys = {}
        locations: dict[str, ItemLocations] = {}
        for kind in new_keys:
            keys[kind] = np.where(converted_now, new_keys[kind], plan.items.stored_keys(kind, plan.previous))[items]
            if Kind(kind).holds_class_ids:
                locations[kind] = plan.catalogue.masks(keys[kind])
            else:
                locations[kind] = plan.catalogue.images(keys[kind])
        if self._masks:
            locations[Kind.IMAGE] = plan.catalogue.beside(locations[Kind.MASK], keys[Kind.IMAGE])
        return locations


def _share_image(stored: Image, root: Location, item_id: str, pyramid: bool) -> WrittenArray:
    """Share an image with a new part. This is a task, since without links it copies. Each attempt has its own part."""
    folder = new_part(root, item_id, int(stored.keys[0]))
    return stored.shared_with(folder, with_levels=pyramid or stored.links is not None)


def _share_with_mask(
    stored: Image, root: Location, item_id: str, pyramid: bool
) -> tuple[WrittenArray, WrittenArray | None]:
    image = _share_image(stored, root, item_id, pyramid)
    return image, stored.mask.shared_with(image.folder / MASK, with_levels=pyramid) if stored.mask else None


def _check_successors(plan: Plan, converted_now: Booleans, errors: Sequence[InputError]) -> None:
    """Skipping an item whose id has changed would lose it, since the plan has already let go of its former id."""
    failed = [plan.items.ids[item] for item in np.flatnonzero(~converted_now).tolist()]
    at_risk = [plan.former_ids[item] for item in failed if item in plan.former_ids]
    if at_risk:
        cause = one_error(errors, can_skip=False)
        raise SourceError(
            f"{cause}\nNothing was published, since skipping would drop the stored {some(at_risk)}, whose ids change "
            "with this SOURCE; mend the files, or pass remove_missing"
        ) from cause


def _changed_files(plan: Plan, jobs: Sequence[Job]) -> ItemErrors:
    """Find the items whose files have changed since they were planned.

    A part was finished only if it was made from the planned file. But that file may have been incomplete.
    """
    waits = parse_seconds(plan.options.settle) > 0
    cure = "a later run takes it" if waits else "run again"
    errors = {}
    # The rows of a stack follow one another, and their file is looked at once.
    last_file = None
    stamper = Stamper()
    has_changed = False
    for job in jobs:
        for kind in job.kinds:
            for item in job.items:
                source = plan.items.source(kind, item)
                if source.file is not last_file:
                    last_file = source.file
                    has_changed = source.has_changed(stamper)
                if has_changed:
                    message = str(changed_error(source, cure))
                    errors[item] = InputError(plan.items.ids[item], message, waits=waits)
    return errors
