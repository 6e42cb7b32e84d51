"""Says once why a process seems to hang while its kernels are compiled."""

import multiprocessing
import os
import sys
import time
from typing import Any

from numba.core import event

from patchwell.core.messages import warn

# The environment variable that turns the notice off.
QUIET = "PATCHWELL_QUIET_COMPILE"
_SECONDS_BEFORE_NOTICE = 2


def watch(kernel: Any) -> None:
    """Count the time that this kernel takes to compile. A user's own numba functions don't count."""
    kernel.is_patchwell_kernel = True


class _Notice(event.Listener):
    """It needs no timer, since numba tells of each function that a kernel calls. One thread compiles at a time."""

    def __init__(self) -> None:
        self._earlier_seconds = 0.0
        self._kernel: object = None
        self._started = 0.0
        self._is_settled = False

    def on_start(self, event: Any) -> None:
        function = event.data["dispatcher"]
        if self._kernel is None and hasattr(function, "is_patchwell_kernel"):
            self._kernel = function
            self._started = time.monotonic()

    def on_end(self, event: Any) -> None:
        if self._kernel is None:
            return
        seconds = self._earlier_seconds + time.monotonic() - self._started
        if event.data["dispatcher"] is self._kernel:
            self._earlier_seconds = seconds
            self._kernel = None
        if self._is_settled or seconds < _SECONDS_BEFORE_NOTICE:
            return
        self._is_settled = True
        if not os.environ.get(QUIET) and _speaks_for_job():
            warn(
                "Compiling Patchwell's loops for this processor, which takes some seconds. Later runs load them from "
                "a cache. To fill that ahead of time, as for a container image, run `patchwell compile`."
            )


def _speaks_for_job() -> bool:
    """Workers all compile at once, while their parent may compile nothing. So a DataLoader's first one speaks."""
    loading = sys.modules.get("torch.utils.data")
    worker = loading.get_worker_info() if loading else None
    if worker:
        return bool(worker.id == 0)
    return multiprocessing.parent_process() is None


_notice = _Notice()
event.register("numba:compile", _notice)
