"""Making a few results ahead of the caller, on threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from patchwell.fs.system.limits import usable_cores

Result = TypeVar("Result")

_NAME = "patchwell-prefetch"
_MOST_DEFAULT_THREADS = 4


def default_threads() -> int:
    """One for each core that the process may use, up to four."""
    return min(usable_cores(), _MOST_DEFAULT_THREADS)


def prefetched(
    make: Callable[[int], Result], keys: Iterable[int], threads: int, slack: int = 0
) -> Generator[Result, None, None]:
    """Make results in order, with one under way on each thread. The threads end when the generator does.

    With `slack`, so many more may be ahead. A thread that ends early then needn't wait for a slower one.
    """
    if not threads:
        yield from map(make, keys)
        return
    keys = iter(keys)
    pool = ThreadPoolExecutor(threads, _NAME)
    process = os.getpid()
    ahead = deque(pool.submit(make, key) for key in islice(keys, threads + slack))
    try:
        while ahead:
            ahead[0].exception()  # Waits, so that no more than those are ever ahead.
            ahead.extend(pool.submit(make, key) for key in islice(keys, 1))
            yield ahead.popleft().result()
    finally:
        # The garbage collector may get here in a forked child, which has no such threads, or on one of them.
        if os.getpid() == process:
            pool.shutdown(wait=not threading.current_thread().name.startswith(_NAME), cancel_futures=True)
