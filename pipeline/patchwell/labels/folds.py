"""Which fold each group of items goes to."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

UNASSIGNED = -2

_REGRESSION_STRATA = 10


def regression_strata(values: NDArray[np.float64]) -> NDArray[np.int64]:
    """Equally large bands of the values, with NaN in one of its own."""
    ranks = np.argsort(np.argsort(values, kind="stable"))
    return np.where(np.isnan(values), -1, ranks * _REGRESSION_STRATA // max(np.isfinite(values).sum(), 1))


def assign_folds(
    ids: Sequence[str],
    groups: NDArray[np.uint64],
    strata: NDArray[np.int64],
    fixed: NDArray[np.int16],
    numbers: Sequence[int],
    seed: int,
) -> NDArray[np.int16]:
    """A fold out of `numbers` for each item that `fixed` leaves UNASSIGNED: its group's, if that has one.

    Groups go, largest first, to the fold that is furthest short of their strata. The order among equals comes from
    the seed and the ids, never from the digests, whose salt differs between datasets.
    """
    _, firsts, group_of, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    stratum_of = np.unique(strata, return_inverse=True)[1]
    fold_of = np.full(len(firsts), UNASSIGNED, np.int16)
    fold_of[group_of[fixed != UNASSIGNED]] = fixed[fixed != UNASSIGNED]
    folds = np.where(fixed != UNASSIGNED, fixed, fold_of[group_of])

    totals = np.bincount(stratum_of).tolist()
    held = [np.bincount(stratum_of[folds == number], minlength=len(totals)).tolist() for number in numbers]
    filled = list(map(sum, held))
    members, ends = stratum_of[np.argsort(group_of, kind="stable")], sizes.cumsum()
    waiting = np.flatnonzero(fold_of == UNASSIGNED)
    names = (ids[first].encode(errors="surrogateescape") for first in firsts[waiting].tolist())
    luck = np.array([xxhash.xxh3_64_intdigest(name, seed % 2**64) for name in names], np.uint64)
    for group in waiting[np.lexsort([luck, -sizes[waiting]])].tolist():
        own = Counter(members[ends[group] - sizes[group] : ends[group]].tolist()).items()
        crowding = [sum(counts[at] * count / totals[at] ** 2 for at, count in own) for counts in held]
        _, _, best = min(zip(crowding, filled, range(len(numbers)), strict=True))
        for at, count in own:
            held[best][at] += count
            filled[best] += count
        fold_of[group] = numbers[best]
    return np.where(fixed != UNASSIGNED, fixed, fold_of[group_of])


def parted(groups: NDArray[np.uint64], folds: NDArray[np.int16]) -> NDArray[np.int64]:
    """The positions of two items of one group that are in different folds; empty if there are none."""
    given = np.flatnonzero(folds != UNASSIGNED)
    order = given[np.argsort(groups[given], kind="stable")]
    clashes = np.flatnonzero((groups[order[1:]] == groups[order[:-1]]) & (folds[order[1:]] != folds[order[:-1]]))
    return order[clashes[0] : clashes[0] + 2] if len(clashes) else clashes
