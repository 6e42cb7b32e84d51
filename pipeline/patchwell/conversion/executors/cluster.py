"""Running the tasks on a dask.distributed cluster.

Tasks and their results are descriptions and statistics. No voxels pass through the scheduler or this process.
"""

import pickle
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from patchwell.conversion.executors.connection import Connection, Graph
from patchwell.conversion.executors.executor import Executor, Job, Result, merge_tree, start_threads
from patchwell.conversion.executors.worker import (
    REPORT_SECONDS,
    Done,
    RunContext,
    UnseenError,
    merge_done,
    sealed,
    tasks_at_work,
)
from patchwell.conversion.planning.plan import Plan
from patchwell.core.progress import Progress, ProgressCallback
from patchwell.errors import OptionError
from patchwell.fs.files import write_file
from patchwell.sources.source import Source
from patchwell.store.parts.folders import new_part

# While one item's statistics travel, another's task runs.
_ITEMS_A_THREAD = 2
# What this process may hold for an item in flight.
_BYTES_AN_ITEM = 8_000_000
# How long a result is waited for, before looking whether the wait is in vain.
_FETCHING_SECONDS = 10
# How long cancelled tasks are given to end.
_STOPPING_SECONDS = 10


def start_workers(plan: Plan, progress: ProgressCallback | None) -> AbstractContextManager[Executor]:
    """Start the executor that a plan asks for: a cluster if it has a `scheduler`, and otherwise threads.

    The caller holds the dataset's lock. When the context ends, in whatever way, the tasks are stopped.
    """
    if plan.options.scheduler:
        return closing(_Cluster(plan.options.scheduler, plan, Progress(progress)))
    return start_threads(plan.threads, Progress(progress))


class _WorkerLeftError(Exception):
    """The worker that a pass preferred has gone, so the pass must start again without a preference."""


class _CurrentItem(threading.local):
    """What is known about the item that the calling thread coordinates."""

    # The files that a worker must see before it runs one of the item's tasks.
    sources: Sequence[Source] = ()
    last_worker: str | None = None
    preferred_worker: str | None = None

    def forget(self) -> None:
        vars(self).clear()


class _PassProgress:
    """The progress of one pass over an item. A task that runs again, or in a later attempt, counts only once."""

    def __init__(self, progress: Progress, work: Sequence[int]) -> None:
        self.task_count = len(work)
        self._progress = progress
        self._work = work
        self._counted = [0] * len(work)

    def update(self, number: int, done: int) -> None:
        """Note how much work a task has done so far."""
        if done > self._counted[number]:
            self._progress.add(done - self._counted[number])
            self._counted[number] = done

    def finish(self, number: int, done: Done | None) -> None:
        """Note that a task has ended. `done` is None if its result stays on the cluster to be merged."""
        reported = done.work if done else 0
        self.update(number, self._work[number] + reported)


class _Cluster(Executor):
    is_remote = True

    def __init__(self, address: str, plan: Plan, progress: Progress) -> None:
        super().__init__(progress)
        self._address = address
        # The marker lies in an unfinished part, which is removed when the lock is released.
        marker = new_part(plan.output, "scratch", 0) / "marker"
        self._context = RunContext(run=secrets.token_hex(8), slots=plan.threads, output=plan.output, marker=marker)
        self._most_items = max(plan.share * plan.threads // _BYTES_AN_ITEM, 1)
        self._item_pool = ThreadPoolExecutor(self._most_items, "patchwell-item")
        self._item = _CurrentItem()
        self._opened: Connection | None = None
        self._stopping = threading.Event()
        self._has_cancelled = False

    def each_item(self, coordinate: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        if jobs and not self._opened:  # A run with nothing to do needs no cluster, and writes nothing.
            self._open()
        started: list[Future[Result]] = []
        in_flight: set[Future[Result]] = set()
        while in_flight or len(started) < len(jobs):
            room = max(self._items_wanted() - len(in_flight), 0)
            for job in jobs[len(started) : len(started) + room]:
                future = self._item_pool.submit(self._coordinate, coordinate, job)
                started.append(future)
                in_flight.add(future)
            ended, in_flight = wait(in_flight, REPORT_SECONDS, FIRST_COMPLETED)
            for future in ended:
                future.result()  # An item's error ends the run at once.
            # The user's callback is called even without news, so that it can stop a run that is waiting.
            self.progress.add(least_wait=REPORT_SECONDS)
        return [future.result() for future in started]

    def will_read(self, sources: Iterable[Source]) -> None:
        # A mount is there or not for a whole folder, so one file of each is enough.
        by_folder = {source.file.path.parent: source for source in sources}
        self._item.sources = list(by_folder.values())

    def stay(self) -> None:
        self._item.preferred_worker = self._item.last_worker

    def everywhere(self, chore: Callable[[], None]) -> None:
        self._connection.everywhere(chore)

    def close(self) -> None:
        self._stopping.set()
        try:
            self._item_pool.shutdown(cancel_futures=True)
            if self._has_cancelled:
                self._wait_for_cancelled_tasks()
        finally:
            if self._opened:
                self._opened.close()

    @property
    def _connection(self) -> Connection:
        assert self._opened
        return self._opened

    def _open(self) -> None:
        """Connect, and try a task on each worker, so that an unfit one is named before any work is done.

        Every later task makes the same checks, since workers may join at any time.
        """
        connection = Connection(self._address)
        self._opened = connection
        write_file(self._context.marker, self._context.run.encode())
        trial = sealed(self._context, (), int)
        futures = {}
        for worker in connection.threads():
            graph = Graph()
            key = graph.add(trial, 0)
            with connection.explaining():
                (futures[worker],) = connection.submit(graph, [key], worker)
        for worker, future in futures.items():
            with connection.explaining(worker):
                while not future.done() and not connection.has_left(worker):
                    time.sleep(0.02)
                if future.status == "error":
                    future.result()
        connection.cancel(futures.values())

    def _items_wanted(self) -> int:
        """Return how many items in flight keep the present workers busy."""
        slots = sum(min(threads, self._context.slots) for threads in self._connection.threads().values())
        return min(max(_ITEMS_A_THREAD * slots, 1), self._most_items)

    def _coordinate(self, coordinate: Callable[[Job], Result], job: Job) -> Result:
        try:
            return coordinate(job)
        finally:
            self._item.forget()

    def _run(
        self, task: Callable[[int], Result], work: Sequence[int], merge: Callable[[Result, Result], Result] | None
    ) -> list[Result]:
        progress = _PassProgress(self.progress, work)
        while True:
            try:
                with self._connection.explaining():
                    ended = self._attempt(task, merge, progress)
            except UnseenError as error:
                self._handle_unseen(*error.args)
            except _WorkerLeftError:
                self._item.preferred_worker = None
            else:
                self._item.last_worker = ended[-1].worker
                return [done.result for done in ended]

    def _handle_unseen(self, worker: str, position: int) -> None:
        """Blame a worker that doesn't see a file as it was planned, unless the file has changed here too.

        A changed file is for the conversion to report, so the workers stop checking it.
        """
        unseen = self._item.sources[position]
        if not unseen.has_changed():
            raise OptionError(
                f"{unseen.file.path}: the Dask worker {worker} can't see this file of SOURCE as it is here; it needs "
                "the same file system at the same path, or for a URL the same endpoint and access"
            ) from None
        self._item.sources = [source for source in self._item.sources if source is not unseen]

    def _attempt(
        self, task: Callable[[int], Any], merge: Callable[..., Any] | None, progress: _PassProgress
    ) -> list[Done]:
        """Submit one pass as a graph, and wait for its results."""
        self._check_running()
        graph = Graph()
        sealed_task = sealed(self._context, self._item.sources, task)
        number_by_key = {graph.add(sealed_task, number): number for number in range(progress.task_count)}
        wanted = list(number_by_key)
        if merge:
            sealed_merge = sealed(self._context, (), partial(merge_done, merge))
            wanted = merge_tree(wanted, partial(graph.add, sealed_merge))

        # Tasks whose results are merged get futures too, which tell of their end.
        keys = list(dict.fromkeys([*number_by_key, *wanted]))
        with self._connection.following(number_by_key) as reported:
            submitted = self._connection.submit(graph, keys, self._item.preferred_worker)
            futures = dict(zip(keys, submitted, strict=True))
            try:
                results = self._collect(futures, set(wanted), number_by_key, reported, progress)
            finally:
                if futures:
                    self._has_cancelled = True
                    self._connection.cancel(futures.values())
        return [results[key] for key in wanted]

    def _collect(
        self,
        futures: dict[str, Any],
        wanted: set[str],
        number_by_key: Mapping[str, int],
        reported: Mapping[str, int],
        progress: _PassProgress,
    ) -> dict[str, Done]:
        """Wait for every future, and fetch the wanted results. A future is taken out of `futures` once it has ended."""
        ended_keys = SimpleQueue[str]()
        for future in futures.values():
            future.add_done_callback(lambda ended: ended_keys.put(ended.key))
        results: dict[str, Done] = {}
        while futures:
            self._check_running()
            try:
                key = ended_keys.get(timeout=REPORT_SECONDS)
            except Empty:
                self._check_preferred_worker()
                for task_key, number in number_by_key.items():
                    progress.update(number, reported[task_key])
                continue
            # Fetching a task that failed raises its error.
            if key in wanted or futures[key].status in ("error", "cancelled"):
                results[key] = pickle.loads(self._fetch(futures[key]))
            # It is released at once, so that workers drop what has been merged.
            futures.pop(key).release()
            if key in number_by_key:
                progress.finish(number_by_key[key], results.get(key))
        return results

    def _fetch(self, future: Any) -> Any:
        """Fetch a result. If its worker has just died, the task runs again, which may have to wait for a new worker."""
        while True:
            self._check_running()
            with suppress(TimeoutError):
                return future.result(_FETCHING_SECONDS)
            if future.status == "error":  # The task itself raised that TimeoutError.
                return future.result()
            self._check_preferred_worker()

    def _check_preferred_worker(self) -> None:
        """Tasks that prefer a worker that has left may never run, since Dask doesn't offer them to a new one."""
        preferred = self._item.preferred_worker
        if preferred and self._connection.has_left(preferred):
            raise _WorkerLeftError from None

    def _check_running(self) -> None:
        if self._stopping.is_set():
            raise CancelledError
        self._connection.check()

    def _wait_for_cancelled_tasks(self) -> None:
        """A task that went on after the lock was released would leave files behind."""
        deadline = time.monotonic() + _STOPPING_SECONDS
        count_tasks = partial(tasks_at_work, self._context.run)
        while any(self._connection.everywhere(count_tasks)) and time.monotonic() < deadline:
            time.sleep(0.05)
