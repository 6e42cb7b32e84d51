"""Stage 3: the patch index and the sampling index, from the stored voxels."""

from functools import partial

import numpy as np

from patchwell.build.convert import Converted
from patchwell.build.items import NEW
from patchwell.build.plan import Plan
from patchwell.build.workers import Meter, Progress, Workers, start_workers
from patchwell.errors import DatasetError
from patchwell.store.parts import Part
from patchwell.store.patch_index import VoxelIndex, index_of, indexed_parts, tally_shard
from patchwell.store.ragged import Integers


def index(plan: Plan, converted: Converted, progress: Progress | None = None) -> VoxelIndex:
    """Only the voxels that the previous version hadn't indexed on this grid are read."""
    pieces = _already_measured(plan, converted)
    pending = np.setdiff1d(np.arange(len(converted.items)), pieces[0][0] if pieces else [])
    images, masks = converted.places["image"].take(pending), converted.places.get("mask")
    parts = list(indexed_parts(images, masks and masks.take(pending)))
    with start_workers(plan.threads, Meter(progress)) as workers:
        workers.meter.begin("Indexing", int(images.column("shape").prod(axis=-1).sum()))
        found = workers.each_item(partial(_measure, plan, workers), [(part, rows) for part, _, rows in parts])
    return VoxelIndex.joined(pieces + [(pending[items], one) for (_, items, _), one in zip(parts, found, strict=True)])


def _already_measured(plan: Plan, converted: Converted) -> list[tuple[Integers, VoxelIndex]]:
    previous, rows = plan.previous, plan.items.stored_rows[converted.items]
    if previous is None or previous.grid != plan.grid:
        return []
    same = rows != NEW
    for role in ("image", "mask"):
        same &= previous.keys(role)[rows] == (converted.places[role].column("key") if role in converted.places else 0)
    try:
        return [(np.flatnonzero(same), previous.index.take(rows[same]))] if same.any() else []
    except DatasetError:  # A damaged index is simply made anew.
        return []


def _measure(plan: Plan, workers: Workers, job: tuple[Part, Integers]) -> VoxelIndex:
    part, rows = job
    tallies = workers.each_number(partial(tally_shard, part, rows, plan.grid, workers.tick), len(part.shards))
    return index_of(part, rows, plan.grid, tallies)
