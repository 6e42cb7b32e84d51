"""Stage 3: count what lies in each patch and each cell, from the stored voxels."""

import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from patchwell.conversion.converting.convert import Converted
from patchwell.conversion.converting.index_size import BYTES_A_COUNT, WORKING_BYTES_A_COUNT
from patchwell.conversion.executors.cluster import start_workers
from patchwell.conversion.executors.executor import Executor
from patchwell.conversion.planning.items import NEW
from patchwell.conversion.planning.plan import Plan
from patchwell.core.arrays import Integers
from patchwell.core.kinds import Kind
from patchwell.core.progress import ProgressCallback, report_progress
from patchwell.core.space.grid import Grid
from patchwell.errors import DatasetError, OptionError
from patchwell.reader.indexing import Tally, index_of, indexed_parts, tally_shard
from patchwell.store.parts.folders import damaged_parts
from patchwell.store.parts.part import Part
from patchwell.store.tables.mask_traits import MaskTraits
from patchwell.store.tables.patch_index import VoxelIndex

# The arrays that the index is made from.
_INDEXED_KINDS = (Kind.IMAGE, Kind.MASK)


def index(plan: Plan, converted: Converted, progress: ProgressCallback | None = None) -> VoxelIndex:
    """Make the index of the new version. Only voxels that the previous version hadn't indexed on this grid are read.

    Raises:
        OptionError: If the counts need more than `memory`.
        DatasetError: If stored voxels can't be read.
    """
    # Each piece is the index of the items at some positions.
    pieces = []
    pending = np.arange(len(converted.items))
    reused = _reusable_piece(plan, converted)
    if reused:
        pieces.append(reused)
        pending = np.setdiff1d(pending, reused[0])

    images = converted.places[Kind.IMAGE].take(pending)
    masks = None
    if Kind.MASK in converted.places:
        masks = converted.places[Kind.MASK].take(pending)
        masks = MaskTraits.of(masks).true_masks(masks)
    parts = list(indexed_parts(images, masks))
    positions = [pending[items] for _, items, _ in parts]

    def index_parts(*, side_by_side: bool) -> list[VoxelIndex]:
        allowance = _Allowance(plan.share * plan.threads)
        jobs = [_PartJob(part, rows, converted.grid, allowance) for part, _, rows in parts]
        batches = [jobs] if side_by_side else [[job] for job in jobs]
        with start_workers(plan, progress) as executor:
            executor.progress.begin("Indexing", int(images.shapes.prod(axis=-1).sum()))
            return [piece for batch in batches for piece in executor.each_item(partial(_index_part, executor), batch)]

    indexes = None
    with suppress(_NoRoomError):
        indexes = index_parts(side_by_side=True)
    if indexes is None:
        # The room for one part at a time was made sure of before converting.
        indexes = index_parts(side_by_side=False)
    pieces.extend(zip(positions, indexes, strict=True))
    return VoxelIndex.joined(pieces)


def _reusable_piece(plan: Plan, converted: Converted) -> tuple[Integers, VoxelIndex] | None:
    """Return the positions of the items that the previous version's index is still right for, and their index."""
    previous = plan.previous
    if previous is None or previous.grid != converted.grid:
        return None
    rows = plan.items.stored_rows[converted.items]
    is_unchanged = rows != NEW
    for kind in _INDEXED_KINDS:
        keys = converted.places[kind].keys if kind in converted.places else 0
        is_unchanged &= previous.keys(kind)[rows] == keys
    # A source that `verify` found changed behind an unchanged time has been measured anew under its old key.
    images = previous.images
    damaged = damaged_parts(plan.output) if previous.is_linked else set()
    is_unchanged &= ~np.isin(images.part[rows], [number for number, name in enumerate(images.names) if name in damaged])
    if not is_unchanged.any():
        return None
    try:
        return np.flatnonzero(is_unchanged), previous.index.take(rows[is_unchanged])
    except DatasetError:  # A damaged index is simply made anew.
        return None


class _NoRoomError(OptionError):
    """The counts have outgrown their allowance."""


class _Allowance:
    """The memory that counts may take.

    How much the parts that are under way take together is known only on the way. Each process of a cluster has `memory`
    of its own. So an allowance unpickles to one that the tasks in that process share.
    """

    def __init__(self, size: int, *, is_remote: bool = False) -> None:
        self.is_remote = is_remote
        self._name = secrets.token_hex()
        self._size = size
        self._free = size
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _remote_allowance, (self._name, self._size)

    def take(self, size: int) -> None:
        with self._lock:
            self._free -= size
            if self._free < 0:
                raise _NoRoomError(
                    "counting the masks' classes in every patch needs more than `memory`; raise it or take a larger "
                    "`stride`. What was converted is kept"
                )

    def give_back(self, size: int) -> None:
        self.take(-size)


_remote_allowances = WeakValueDictionary[str, _Allowance]()


def _remote_allowance(name: str, size: int) -> _Allowance:
    return _remote_allowances.setdefault(name, _Allowance(size, is_remote=True))


@dataclass(frozen=True, eq=False)
class _PartJob:
    """Some rows of one part that are to be indexed."""

    part: Part
    rows: Integers
    grid: Grid
    allowance: _Allowance

    def tally(self, shard_number: int) -> tuple[Tally, int]:
        """Count one shard, as a task. Also return the bytes that its counts take."""
        taken = 0

        def on_report(voxels: int, counts: int) -> None:
            nonlocal taken
            if self.part.storage.is_mask:
                size = counts * WORKING_BYTES_A_COUNT
                taken += size
                self.allowance.take(size)
            report_progress(voxels)

        tally = tally_shard(self.part, self.rows, self.grid, on_report, shard_number)
        if self.allowance.is_remote:  # The counts now leave this process.
            self.allowance.give_back(taken)
        return tally, taken


def _index_part(executor: Executor, job: _PartJob) -> VoxelIndex:
    results = executor.each_number(job.tally, job.part.piece_count)
    working_bytes = sum(taken for _, taken in results)
    if executor.is_remote:  # The counts have only now arrived in this process.
        job.allowance.take(working_bytes)
    part_index = index_of(job.part, job.rows, job.grid, [tally for tally, _ in results])
    kept_bytes = (part_index.mask_counts.row_count + part_index.mask_cells.row_count) * BYTES_A_COUNT
    job.allowance.give_back(working_bytes - kept_bytes)
    return part_index
