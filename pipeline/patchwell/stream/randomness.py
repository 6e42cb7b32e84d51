"""Random numbers that are a pure function of seed, epoch and sample, so no state passes between workers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from patchwell.store.ragged import Integers


@dataclass(frozen=True)
class Draws:
    """The random numbers of some samples in one epoch. Each `purpose` gives independent ones."""

    seed: int
    epoch: int
    samples: Integers

    def uniform(self, purpose: int, columns: int = 1) -> NDArray[np.float64]:
        """(samples, columns) numbers from 0 up to, but not including, 1."""
        state = np.zeros((1, 1), np.uint64)
        for term in (self.seed % 2**64, self.epoch, purpose, self.samples[:, None], np.arange(columns)):
            state = _mixed(state + np.asarray(term).astype(np.uint64))
        return (state >> 11) * 2.0**-53

    def below(self, purpose: int, limits: ArrayLike) -> Integers:
        """A whole number from 0 up to each limit, for limits of shape (samples,) or (samples, columns)."""
        bounds = np.asarray(limits)
        uniform = self.uniform(purpose, bounds.shape[1]) if bounds.ndim == 2 else self.uniform(purpose)[:, 0]
        return np.asarray(uniform * bounds, np.int64)


def _mixed(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64. It is spelt out because NumPy's generators may change between releases."""
    state = state + 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return np.asarray(state ^ (state >> 31), np.uint64)
