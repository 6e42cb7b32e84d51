"""A client of a Dask scheduler, and what its failures mean."""

import operator
import pickle
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from patchwell.conversion.executors.worker import TOPIC, own_version, run_chore
from patchwell.core.lazy import MissingExtraError, import_extra
from patchwell.core.messages import warn
from patchwell.errors import OptionError, PatchwellError

# The scheduler is asked for its workers at most this often.
_COUNTING_SECONDS = 1.0


class Graph(dict[str, Any]):
    """A Dask graph that names only functions of the standard library.

    So the scheduler needs no Patchwell, and a worker without it fails the task instead of losing its connection.
    """

    def add(self, sealed_task: bytearray, argument: int | list[str]) -> str:
        """Add a task and return its key. The argument is a number, or the keys of the tasks whose results it takes."""
        key = f"patchwell-{secrets.token_hex(16)}"
        self[key] = (operator.call, (pickle.loads, sealed_task), argument)
        return key


class Connection:
    """A client of the scheduler at `address`, which several threads may use. It isn't made Dask's default client.

    Raises:
        OptionError: If the address is malformed, or `distributed` isn't installed.
        PatchwellError: If no scheduler answers. Trying again may help.
    """

    def __init__(self, address: str) -> None:
        try:
            self._distributed = import_extra("distributed", "cluster")
        except MissingExtraError as error:
            raise OptionError(f"scheduler={address}: {error}") from None
        try:
            self._client = self._distributed.Client(address, name="patchwell", set_as_default=False)
        except OSError as error:
            raise PatchwellError(
                f"scheduler={address}: no Dask scheduler answers there; start one, or leave `scheduler` out",
                passing=True,
            ) from error
        except (TypeError, ValueError) as error:
            raise OptionError(f"scheduler={address}: {error}") from error
        self._address = address

        self._threads: dict[str, int] = {}
        self._counted_at = -_COUNTING_SECONDS
        self._has_warned = False
        self._counting_lock = threading.Lock()

        # For each task that is being followed, the dict that takes its reports.
        self._followers: dict[str, dict[str, int]] = {}
        self._client.subscribe_topic(TOPIC, self._on_report)

    def threads(self) -> Mapping[str, int]:
        """Return each worker's number of threads, by its address.

        Workers come and go, and there may be none while their jobs are queued. That is warned of once.
        """
        with self._counting_lock:
            if time.monotonic() >= self._counted_at + _COUNTING_SECONDS:
                with self.explaining():
                    self._threads = self._client.nthreads()
                self._counted_at = time.monotonic()
                if not self._threads and not self._has_warned:
                    warn(f"Waiting for a worker: {self._address} has none")
                self._has_warned = not self._threads
            return self._threads

    def has_left(self, worker: str) -> bool:
        """Say whether a worker is gone. One that the last count lacks may have joined since, so that asks again."""
        return worker not in self.threads() and worker not in self._client.nthreads()

    def submit(self, graph: Graph, keys: list[str], preferred_worker: str | None) -> list[Any]:
        """Start a graph, and return a future for each key."""
        placing = {}
        if preferred_worker:
            placing = {"workers": [preferred_worker], "allow_other_workers": True}
        return list(self._client.get(dict(graph), keys, sync=False, **placing))

    @contextmanager
    def following(self, keys: Iterable[str]) -> Iterator[Mapping[str, int]]:
        """Yield the work that each of these tasks has reported so far, which is kept up to date."""
        reported = dict.fromkeys(keys, 0)
        self._followers.update(dict.fromkeys(reported, reported))
        try:
            yield reported
        finally:
            for key in reported:
                del self._followers[key]

    def cancel(self, futures: Iterable[Any]) -> None:
        """Let go of futures, so that Dask drops their tasks.

        Dask's own `cancel` fails on a graph whose inner tasks have no futures.
        """
        for future in futures:
            future.release()

    def everywhere(self, function: Callable[[], Any]) -> list[Any]:
        """Call a function on every worker, and return the results of those that can be reached and can run it."""
        with suppress(Exception):
            if self._client.status == "running":
                results = self._client.run(run_chore, pickle.dumps(function), on_error="ignore")
                return list(results.values())
        return []

    def check(self) -> None:
        """Raise `PatchwellError` if the connection has been lost."""
        if self._client.status != "running":
            raise self._lost()

    @contextmanager
    def explaining(self, worker: str | None = None) -> Iterator[None]:
        """Turn Dask's errors into Patchwell's. `worker` is the one that the tasks were sent to, if that is known."""
        try:
            yield
        except self._distributed.KilledWorker as error:
            raise PatchwellError(
                f"scheduler={self._address}: several workers died in one task, last {error.last_worker.address}; "
                "see their logs, and give them a memory limit well above `memory`"
            ) from None
        except ImportError as error:
            who = f"the Dask worker {worker}" if worker else "a Dask worker"
            raise OptionError(
                f"{who} can't load Patchwell {own_version()} ({error}); install that version on every worker"
            ) from None
        except (CancelledError, self._distributed.comm.CommClosedError) as error:
            raise self._lost() from error
        except Exception as error:
            if self._client.status != "running":
                raise self._lost() from error
            raise

    def close(self) -> None:
        """Disconnect. The scheduler then drops every task that is left."""
        self._client.close()

    def _on_report(self, event: tuple[float, Sequence[Any]]) -> None:
        _, (key, done) = event
        reported = self._followers.get(key)
        if reported is not None:
            reported[key] = done

    def _lost(self) -> PatchwellError:
        return PatchwellError(
            f"scheduler={self._address}: the connection was lost or the tasks were cancelled; run again",
            passing=True,
        )
