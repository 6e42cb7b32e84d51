"""Memory mappings, within a bound for the whole process."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from patchwell.fs import system
from patchwell.fs.system.limits import memory_limit

_DEFAULT_BOUND = 2**31

# The length of each mapping. A dict needs no lock, which a fork could inherit while it is held.
_lengths: dict[object, int] = {}


def map_file(owner: object, descriptor: int, length: int, bound: int) -> int:
    """Map a file for reading, for as long as `owner` lives.

    Returns:
        The mapping's address. It is 0 if the process would then map more than `bound` bytes, or if the system refuses.
    """
    # The room is claimed before it is counted, so that two threads can't both take the last of it.
    claim = object()
    _lengths[claim] = length
    if sum(list(_lengths.values())) <= bound:
        with suppress(OSError):
            address, unmap = system.map_for_reading(descriptor, length)
            # At exit, a daemon thread may still be reading.
            weakref.finalize(owner, _release, claim, unmap).atexit = False
            return address
    del _lengths[claim]
    return 0


def _release(claim: object, unmap: Callable[[], object]) -> None:
    unmap()
    del _lengths[claim]


@cache
def usual_bound() -> int:
    """Return the default for `max_mapped`: 2 GiB, or a quarter of the memory limit if that is less."""
    return min(_DEFAULT_BOUND, memory_limit() // 4)
