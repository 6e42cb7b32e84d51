"""Cutting the work into jobs, and running each on sources that are unpacked for it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from patchwell.conversion.converting.scratch import Scratch
from patchwell.conversion.executors.executor import Executor
from patchwell.conversion.input_errors import ItemErrors
from patchwell.conversion.planning.items import compression_of
from patchwell.conversion.planning.plan import Plan
from patchwell.conversion.planning.resources.disk_space import plain_bytes
from patchwell.core.arrays import Booleans
from patchwell.core.diagnostics import InputError
from patchwell.core.kinds import Kind
from patchwell.errors import SourceError
from patchwell.sources.source import Source, once_per_stack
from patchwell.store.parts.pack import PACK_BYTES, PACK_ROWS

# A small dataset is still cut into a few packs, so that several threads can work on it.
_LEAST_PACK_BYTES = 2**25
_FEW_PACKS = 8


@dataclass(frozen=True, eq=False)
class Job:
    """The work that goes into one part: one kind of array of many small items, or the arrays of one large item.

    Attributes:
        kinds: The kinds of array. Only a large item can have two, its image and its mask.
        items: The items' positions in the plan.
        packed: Whether the items are small, and so go into a pack.
    """

    kinds: Sequence[Kind]
    items: Sequence[int]
    packed: bool

    def sources(self, plan: Plan) -> list[Source]:
        """Return the source of each kind and item."""
        return [plan.items.source(kind, item) for kind in self.kinds for item in self.items]

    def item_ids(self, plan: Plan) -> list[str]:
        """Return the id of each item."""
        return [plan.items.ids[item] for item in self.items]

    def by_item(self, errors: ItemErrors) -> ItemErrors:
        """Turn errors by position in this job into errors by position in the plan."""
        return {self.items[position]: error for position, error in errors.items()}


def make_jobs(plan: Plan, pending: Mapping[Kind, Booleans]) -> list[Job]:
    """Divide the pending arrays of each kind into jobs.

    The jobs depend on the items alone, so the stored bytes don't depend on `memory` or `workers`.
    """
    jobs = []
    # The kinds that go into each large item's part, by the item and the kind that the part belongs to.
    own_parts = defaultdict(list)
    for kind, is_pending in pending.items():
        owner = Kind.IMAGE if kind.lies_with_image else kind
        by_compression = defaultdict(list)
        for item in np.flatnonzero(is_pending).tolist():
            if plan.items.goes_in_pack(kind, item):
                by_compression[compression_of(plan.items.source(kind, item), kind, plan.options)].append(item)
            else:
                own_parts[item, owner].append(kind)
        for items in by_compression.values():
            jobs += [Job([kind], run, packed=True) for run in _pack_runs(plan, kind, items)]
    jobs += [Job(kinds, [item], packed=False) for (item, _), kinds in sorted(own_parts.items())]
    return jobs


def _pack_runs(plan: Plan, kind: Kind, items: list[int]) -> Iterator[list[int]]:
    """Cut items into runs, each of which fits into one pack."""
    size_of = once_per_stack(partial(plain_bytes, kind=kind, options=plan.options))
    sizes = [size_of(plan.items.source(kind, item)) for item in items]
    even_bytes = sum(sizes) // _FEW_PACKS + max(sizes)
    most_bytes = min(max(even_bytes, _LEAST_PACK_BYTES), PACK_BYTES)
    first = 0
    held_bytes = 0
    for position, size in enumerate(sizes):
        is_full = held_bytes + size > most_bytes or position - first == PACK_ROWS
        if held_bytes and is_full:
            yield items[first:position]
            first = position
            held_bytes = 0
        held_bytes += size
    yield items[first:]


def run_jobs(
    plan: Plan, executor: Executor, jobs: Sequence[Job], run: Callable[[Job, list[Source | SourceError]], ItemErrors]
) -> ItemErrors:
    """Run jobs side by side. A bad source doesn't stop the others.

    Args:
        plan: The plan that the jobs come from.
        executor: What runs them.
        jobs: The jobs.
        run: Does one job, given each of its sources or why that couldn't be unpacked. It returns the errors of
            single items, or raises `SourceError` if the whole job fails.

    Returns:
        The errors, by the item's position in the plan.
    """
    scratch = Scratch(plan.output, (job.sources(plan) for job in jobs), executor)

    def run_unpacked(job: Job) -> ItemErrors:
        planned_sources = job.sources(plan)
        executor.will_read(planned_sources)
        try:
            with scratch.unpacked(planned_sources) as sources:
                return run(job, sources)
        except SourceError as error:
            return {item: InputError.of(plan.items.ids[item], error) for item in job.items}

    errors: ItemErrors = {}
    for job_errors in executor.each_item(run_unpacked, jobs):
        errors |= job_errors
    return errors


def readable(source: Source | SourceError) -> Source:
    """Return a source, or raise the error that stands in for it."""
    if isinstance(source, SourceError):
        raise source
    return source
