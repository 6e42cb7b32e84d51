"""Reusing the memory of batches that the caller has let go."""

import math
import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray


class BufferPool:
    """A fresh array costs a page fault and a zero fill for every page: a third of a batch's time."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._free: deque[NDArray[np.float32]] = deque(maxlen=2)

    def take(self) -> NDArray[np.float32]:
        """An uninitialised array, whose memory isn't handed out again while it or any view of it lives."""
        memory = self._free.pop() if self._free else np.empty(math.prod(self._shape), np.float32)
        # Views name the first array over a foreign buffer as their base, so they all keep `lease` alive.
        lease = np.frombuffer(memory.data, np.float32)
        weakref.finalize(lease, self._free.append, memory)
        return lease.reshape(self._shape)
