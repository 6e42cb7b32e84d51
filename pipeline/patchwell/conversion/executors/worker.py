"""A task's life on a cluster's worker."""

import asyncio
import copy
import pickle
import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, reduce
from importlib import metadata
from types import FrameType
from typing import Any

from cachetools import FIFOCache

from patchwell.core.lazy import collector_paused
from patchwell.core.progress import listen
from patchwell.errors import DatasetError, OptionError, PatchwellError, is_passing
from patchwell.fs.paths import Location
from patchwell.sources.source import Source

# Tasks send their progress to the client as Dask events of this topic, at most this often.
TOPIC = "patchwell-progress"
REPORT_SECONDS = 0.25

# The number of tasks at work in this process, by run.
_running = Counter[str]()
_running_changed = threading.Condition()

# The runs and fingerprints of the files that this process has found as they were planned.
_seen_files: FIFOCache[tuple[str, int], None] = FIFOCache(maxsize=4096)
_seen_files_lock = threading.Lock()

# Unpickling imports modules. Two threads that import at once can each be handed a module that the other has only
# half run, which would pass for a worker without Patchwell.
_unpickling_lock = threading.Lock()


class UnseenError(Exception):
    """A worker doesn't find a file as it was planned. The arguments are its address and the source's position."""


class _StoppedError(Exception):
    """Nobody waits for the task any more."""


@dataclass(frozen=True)
class RunContext:
    """What holds for every task of a run.

    Attributes:
        run: A random name for the run.
        slots: How many tasks `memory` has room for in one process.
        output: The dataset's root.
        marker: A new file in the output that holds `run`. A worker's own folder of the same name can't have it.
    """

    run: str
    slots: int
    output: Location
    marker: Location


@dataclass(frozen=True)
class Done:
    """What a task sends back: its result, the work that it reported in all, and the address of its worker."""

    result: Any
    work: int
    worker: str


@cache
def own_version() -> str:
    """Return the version of Patchwell that this process runs."""
    return metadata.version("patchwell")


def sealed(context: RunContext, sources: Sequence[Source], task: Callable[..., Any]) -> bytearray:
    """Pack a task for the journey to a worker.

    The bytes unpickle to a function that takes the task's argument and returns a pickled `Done`. The task itself
    stays bytes until both ends are known to run the same version.
    """
    content = zlib.compress(pickle.dumps((context, sources, task)), level=1)
    # To name a graph, the scheduler holds a text copy of `bytes` for each task. Of a `bytearray` it keeps only a hash.
    return bytearray(pickle.dumps(_Sealed(own_version(), content)))


def merge_done(merge: Callable[[Any, Any], Any], pickled_results: Sequence[bytes]) -> Any:
    """Merge the results of several sealed tasks."""
    return reduce(merge, (_unpickle(pickled).result for pickled in pickled_results))


def tasks_at_work(run: str) -> int:
    """Count the tasks of a run that are at work in this process."""
    return _running[run]


async def run_chore(pickled_chore: bytes) -> Any:
    """Run a function that `Client.run` has sent, on a thread of its own.

    Dask would unpickle and call it on the worker's event loop. While that waits for an import or deletes a large
    file, the worker sends no heartbeats, and the scheduler drops a worker that stays silent.
    """
    return await asyncio.to_thread(lambda: _unpickle(pickled_chore)())


@cache
def guard_profiler() -> None:
    """Keep Dask's profiler from freezing this process under Python 3.11.

    The profiler calls `sys._current_frames` a hundred times a second. In 3.11 that can start a garbage collection
    while it holds the interpreter's lock on its list of threads. If the collection lets another thread run, and that
    one starts a thread, as reading and writing URLs does, each waits for the other for ever. The process lives on
    but answers nothing (https://github.com/python/cpython/issues/106883). So collections are put off during the call.
    """
    if sys.version_info >= (3, 12):
        return
    current_frames = sys._current_frames  # noqa: SLF001
    # The profiler calls from two threads, and one mustn't turn collections back on during the other's call.
    lock = threading.RLock()

    def current_frames_without_collecting() -> dict[int, FrameType]:
        with lock, collector_paused():
            return current_frames()

    sys._current_frames = current_frames_without_collecting  # noqa: SLF001


def _unpickle(pickled: bytes) -> Any:
    with _unpickling_lock:
        return pickle.loads(pickled)


@dataclass(frozen=True)
class _Sealed:
    """A task as it arrives. Its name and fields must stay, so that a worker of another version can refuse it."""

    version: str
    content: bytes

    def __call__(self, argument: Any) -> bytes:
        from distributed import get_worker

        guard_profiler()
        worker = get_worker()
        try:
            self._check_version(worker.address)
            return pickle.dumps(self._run(worker, argument))
        except PatchwellError as error:
            # A copy has no cause, which might hold voxels or not survive pickling.
            bare_error = copy.copy(error)
        raise bare_error

    def _check_version(self, address: str) -> None:
        if own_version() != self.version:
            raise OptionError(
                f"the Dask worker {address} has Patchwell {own_version()}, and this process has "
                f"{self.version}; install the same version on both"
            )

    def _run(self, worker: Any, argument: Any) -> Done:
        try:
            context, sources, task = _unpickle(zlib.decompress(self.content))
        except (ImportError, AttributeError) as error:
            # The versions of Patchwell agree, so this is about a reader's array or a library that it needs.
            raise OptionError(
                f"the Dask worker {worker.address} can't load the reader of these files ({error}); "
                "install the same plugins and extras on every worker"
            ) from None
        reporter = _Reporter(worker)
        with _slot(context, reporter):
            _check_output(context, worker.address)
            _check_sources(context, sources, worker.address)
            result = task(argument)
        return Done(result, work=reporter.done, worker=worker.address)


class _Reporter:
    """Sends a task's progress to the client. It sends sums and not steps, so a task that runs again counts once."""

    def __init__(self, worker: Any) -> None:
        self.done = 0
        self._worker = worker
        self._key = worker.get_current_task()
        self._sent_at = time.monotonic()

    def __call__(self, done: int) -> None:
        self.check_wanted()
        self.done += done
        if done and time.monotonic() >= self._sent_at + REPORT_SECONDS:
            self._worker.log_event(TOPIC, [self._key, self.done])
            self._sent_at = time.monotonic()

    def check_wanted(self) -> None:
        """Raise `_StoppedError` if nobody waits for the task any more."""
        # Dask can't end a running task, and marks it instead. That covers a client that was killed too.
        task_state = self._worker.state.tasks.get(self._key)
        if task_state is None or task_state.state == "cancelled":
            raise _StoppedError


@contextmanager
def _slot(context: RunContext, reporter: _Reporter) -> Iterator[None]:
    """Wait until `memory` has room for one more task, since a worker may have more threads than that."""
    with _running_changed:
        while _running[context.run] >= context.slots:
            reporter.check_wanted()
            _running_changed.wait(REPORT_SECONDS)
        reporter.check_wanted()
        _running[context.run] += 1
    listen(reporter)
    try:
        yield
    finally:
        listen(None)
        with _running_changed:
            _running[context.run] -= 1
            if not _running[context.run]:
                del _running[context.run]
            _running_changed.notify_all()


def _check_output(context: RunContext, address: str) -> None:
    """Make sure that this worker's OUTPUT is the client's, by reading the run's marker."""
    try:
        if context.marker.read_bytes() == context.run.encode():
            return
        cause = "it finds other contents there"
    except PatchwellError as error:
        cause = str(error)
    except Exception as error:  # Each storage client has types of its own, and their texts may hold credentials.
        if is_passing(error):
            raise DatasetError(f"{context.output}: the Dask worker {address} can't reach it", passing=True) from None
        cause = type(error).__name__
        if isinstance(error, OSError) and error.strerror:
            cause = error.strerror
    raise OptionError(
        f"{context.output}: the Dask worker {address} can't see OUTPUT ({cause}); it needs the same file system at the "
        "same path, or for a URL the same endpoint and access"
    )


def _check_sources(context: RunContext, sources: Sequence[Source], address: str) -> None:
    """Make sure that this worker sees the files as they were planned.

    Otherwise a missing mount would pass for bad input, and a stale copy for the real file.
    """
    for position, source in enumerate(sources):
        if (context.run, source.fingerprint) in _seen_files:
            continue
        try:
            differs = source.has_changed()
        except Exception:  # Each storage client has types of its own.
            differs = True
        if differs:
            raise UnseenError(address, position)
        with _seen_files_lock:
            _seen_files[context.run, source.fingerprint] = None
