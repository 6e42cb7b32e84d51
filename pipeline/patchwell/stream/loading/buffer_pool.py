"""Reusing memory: that of batches which the caller has let go, and each thread's scratch space."""

import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from patchwell.core.messages import dimensions
from patchwell.core.units import format_bytes
from patchwell.errors import OptionError
from patchwell.fs.system import private_pages
from patchwell.fs.system.limits import memory_limit

# Below this, the limit isn't looked up, which takes a few reads of files.
_SURELY_FITS = 2**30

_scratch = threading.local()


class BufferPool:
    """Lends arrays, and takes their memory back once they are dropped.

    A fresh array costs a page fault and a zero fill for every page, which is a third of a batch's time.

    Args:
        spares: How many dropped arrays to keep for each key of a batch.
    """

    def __init__(self, spares: int) -> None:
        self._spares = spares
        self._free: dict[str, deque[mmap.mmap]] = {}

    def __reduce__(self) -> tuple[type["BufferPool"], tuple[int]]:
        return BufferPool, (self._spares,)

    def take(self, key: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An uninitialised array, whose memory isn't handed out again while it or any view of it lives."""
        check_fits(f"the batch's {key}", shape, dtype)
        if not self._spares:
            return np.empty(shape, dtype)
        free = self._free.setdefault(key, deque(maxlen=self._spares))
        count = math.prod(shape)
        needed = max(count * np.dtype(dtype).itemsize, 1)
        try:
            memory = free.pop()
        except IndexError:
            memory = private_pages(needed)
        if len(memory) != needed:
            memory = private_pages(needed)
        # Views name the first array over a foreign buffer as their base, so they all keep `lease` alive.
        lease = np.frombuffer(memory, dtype, count)
        weakref.finalize(lease, _give_back, weakref.ref(free), memory)
        return lease.reshape(shape)


# For arrays that the caller may keep for long.
NO_POOL = BufferPool(spares=0)


def check_fits(what: str, shape: Sequence[int], dtype: DTypeLike = np.float32) -> None:
    """Raise `OptionError` for an array that is larger than the memory. Filling it would get the process killed."""
    needed = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    if needed > _SURELY_FITS and needed > memory_limit():
        raise OptionError(
            f"{what} would be {dimensions(shape)} values, or {format_bytes(needed)}, and there are only "
            f"{format_bytes(memory_limit())} of memory; ask for less at a time"
        )


def _give_back(free: "weakref.ref[deque[mmap.mmap]]", memory: mmap.mmap) -> None:
    """The reference is weak, so that a batch which outlives its pool doesn't keep the pool's spares."""
    spares = free()
    if spares is not None:
        spares.append(memory)


def scratch(name: str, length: int, dtype: DTypeLike) -> NDArray[Any]:
    """A flat, uninitialised array of this thread's own. It is valid until the thread asks for that name again."""
    needed = length * np.dtype(dtype).itemsize
    memory = getattr(_scratch, name, None)
    if memory is None or len(memory) < needed:
        # Pages that are never touched cost nothing, so growing by a wide step only saves growing again.
        memory = private_pages(2 * needed)
        setattr(_scratch, name, memory)
    return np.frombuffer(memory, dtype, length)
