"""Stage 3: the patch index, from the stored voxels and the points."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from patchwell.build.plan import Plan
from patchwell.build.workers import Meter, Progress, Workers, start_workers
from patchwell.errors import DatasetError
from patchwell.store.parts import Part
from patchwell.store.patch_index import ItemIndex, foreground_shares, point_counts, shard_foreground


def index(plan: Plan, parts: Mapping[str, Part], progress: Progress | None = None) -> dict[str, ItemIndex]:
    """Each item's rows. Only the voxels that the previous version hadn't indexed on this grid are read."""
    foreground = _already_measured(plan)
    pending = [part for part in parts.values() if part.name not in foreground]
    work = sum(part.layout.voxels for part in pending)
    with start_workers(plan.threads, Meter("Indexing", work, progress)) as workers:
        shares = workers.each_item(partial(_measure, plan, workers), pending)
    foreground |= {part.name: share for part, share in zip(pending, shares, strict=True)}
    points, classes = plan.labels.points, len(plan.labels.classes)
    return {
        item: ItemIndex(foreground[part.name], point_counts(part, plan.grid, points.get(item), classes))
        for item, part in parts.items()
    }


def _already_measured(plan: Plan) -> dict[str, NDArray[np.float32]]:
    previous = plan.previous
    if previous is None or previous.grid != plan.grid:
        return {}
    try:
        return {name: previous.index(row).foreground for row, name in enumerate(previous.parts)}
    except DatasetError:  # A damaged index is simply made anew.
        return {}


def _measure(plan: Plan, workers: Workers, part: Part) -> NDArray[np.float32]:
    shards = workers.each_shard(partial(shard_foreground, plan.output, part, plan.grid), part.layout.shards)
    return foreground_shares(part, plan.grid, shards)
