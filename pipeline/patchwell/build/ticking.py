"""How a running task reports its work and learns of a stop. It holds nothing for that, so it can be pickled."""

import threading
from collections.abc import Callable

_thread = threading.local()


def listen(listener: Callable[[int], None] | None) -> None:
    """Take this thread's ticks."""
    _thread.listener = listener


def tick(done: int = 0) -> None:
    """Raises if the run is being stopped."""
    if listener := getattr(_thread, "listener", None):
        listener(done)
