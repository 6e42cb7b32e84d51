"""Reusing the memory of batches that the caller has let go."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# A cache line, and what JAX and TensorFlow need to take an array without copying it.
_ALIGNMENT = 64


class BufferPool:
    """A fresh array costs a page fault and a zero fill for every page: a third of a batch's time."""

    def __init__(self, spares: int) -> None:
        self._spares = spares
        self._free: dict[str, deque[NDArray[np.uint8]]] = {}

    def take(self, key: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An uninitialised array, whose memory isn't handed out again while it or any view of it lives."""
        if not self._spares:
            return np.empty(shape, dtype)
        free, count = self._free.setdefault(key, deque(maxlen=self._spares)), math.prod(shape)
        needed = count * np.dtype(dtype).itemsize + _ALIGNMENT
        try:
            memory = free.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        if len(memory) != needed:
            memory = np.empty(needed, np.uint8)
        # Views name the first array over a foreign buffer as their base, so they all keep `lease` alive.
        lease = np.frombuffer(memory.data, dtype, count, -memory.ctypes.data % _ALIGNMENT)
        weakref.finalize(lease, _give_back, weakref.ref(free), memory)
        return lease.reshape(shape)


def _give_back(free: "weakref.ref[deque[NDArray[np.uint8]]]", memory: NDArray[np.uint8]) -> None:
    """A batch that outlives its pool doesn't keep the pool's spares."""
    if (spares := free()) is not None:
        spares.append(memory)
