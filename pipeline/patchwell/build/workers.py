"""Running one task a shard on Dask, for several items at a time."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, TypeVar

import dask.threaded
from dask.base import compute
from dask.delayed import delayed

from patchwell.geometry import Box

Result = TypeVar("Result")
Job = TypeVar("Job")

# Told the stage's name, the work done and the work in all. It is called from several threads.
Progress = Callable[[str, int, int], None]

_MERGED_AT_ONCE = 8
_TICK_SECONDS = 0.05


@dataclass
class Meter:
    progress: Progress | None
    _stage: str = ""
    _done: int = 0
    _total: int = 0
    _told: float = 0.0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def begin(self, stage: str, total: int) -> None:
        self._stage, self._done, self._total = stage, 0, total
        self.add()

    def add(self, done: int = 0, total: int = 0, least_wait: float = 0.0) -> None:
        with self._lock:
            self._done += done
            self._total += total
            if self.progress and (time.monotonic() >= self._told + least_wait or self._done == self._total):
                self._told = time.monotonic()
                self.progress(self._stage, self._done, self._total)


@dataclass(frozen=True)
class Workers:
    """Each item steers its own passes, since each pass depends on what the last one measured.

    All their graphs share one pool, so the threads stay busy on one large item as on many small ones.
    """

    meter: Meter
    _tasks: ThreadPoolExecutor
    _items: ThreadPoolExecutor
    _stopping: threading.Event

    def tick(self, done: int) -> None:
        """For a long task to report its work. It raises if the run is being stopped."""
        if self._stopping.is_set():
            raise CancelledError
        self.meter.add(done, least_wait=_TICK_SECONDS)

    def each_item(self, steer: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        return list(self._items.map(steer, jobs))

    def once(self, task: Callable[[], Result]) -> Result:
        result: Result = self._compute([delayed(task)()], {})[0]
        return result

    def each_number(self, task: Callable[[int], Result], count: int) -> list[Result]:
        """For tasks that report their own work."""
        return self._compute([delayed(task)(number) for number in range(count)], {})

    def each_shard(self, task: Callable[[int], Result], shards: Sequence[Box]) -> list[Result]:
        return self._compute(*self._graph(task, shards))

    def merged(
        self, task: Callable[[int], Result], shards: Sequence[Box], merge: Callable[[Result, Result], Result]
    ) -> Result:
        """Merge the shards' results as they come, in a tree whose shape depends only on their number."""
        level, work = self._graph(task, shards)
        while len(level) > 1:
            starts = range(0, len(level), _MERGED_AT_ONCE)
            level = [delayed(partial(reduce, merge))(level[at : at + _MERGED_AT_ONCE]) for at in starts]
        result: Result = self._compute(level, work)[0]
        return result

    def _graph(self, task: Callable[[int], Result], shards: Sequence[Box]) -> tuple[list[Any], dict[Any, int]]:
        nodes = [delayed(task)(number) for number in range(len(shards))]
        return nodes, {node.key: shard.voxels for node, shard in zip(nodes, shards, strict=True)}

    def _compute(self, nodes: list[Any], work: dict[Any, int]) -> list[Any]:
        def finished(key: Any, *_: Any) -> None:
            self.meter.add(done=work.get(key, 0))

        hooks = [(None, None, None, finished, None)]
        return list(compute(*nodes, scheduler=dask.threaded.get, pool=self._tasks, callbacks=hooks))


@contextmanager
def start_workers(threads: int, meter: Meter) -> Iterator[Workers]:
    """On leaving, however that happens, no task is still running."""
    tasks, items = (ThreadPoolExecutor(threads, "patchwell-task"), ThreadPoolExecutor(threads, "patchwell-item"))
    stopping = threading.Event()
    try:
        yield Workers(meter, tasks, items, stopping)
    finally:
        stopping.set()
        items.shutdown(wait=False, cancel_futures=True)
        tasks.shutdown(cancel_futures=True)
        items.shutdown()
