"""Dealing groups of items to folds, so that each fold gets its share of each stratum."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchwell.store.tables.label_vectors import LabelVectors
from patchwell.store.tables.ragged import Ragged

# An item that has no fold yet. -1 is taken: it marks an item that is always trained on.
UNASSIGNED = -2

_REGRESSION_STRATA = 10
# Dealing takes time for each stratum of each item, and no fold can match more targets than this anyway.
_MOST_STRATIFIED_TARGETS = 16


def regression_strata(values: NDArray[np.float64]) -> NDArray[np.int64]:
    """Sort numbers into equally large bands, and return each one's band. NaN has a band of its own."""
    ranks = np.argsort(np.argsort(values, kind="stable"))
    labelled_count = max(np.isfinite(values).sum(), 1)
    return np.where(np.isnan(values), -1, ranks * _REGRESSION_STRATA // labelled_count)


def vector_strata(vectors: LabelVectors) -> Ragged:
    """Return the several strata of each item: its classes, or the band of each of its numbers."""
    count = len(vectors.labelled)
    if not vectors.are_classes:
        positions = range(min(len(vectors.names), _MOST_STRATIFIED_TARGETS))
        bands = [regression_strata(vectors.column(position)) * len(positions) + position for position in positions]
        return Ragged.of(np.full(count, len(bands)), stratum=np.stack(bands, axis=1).ravel())
    items, classes = vectors.classes_held(with_none=True)
    # The labelled items are a stratum too, and so are the others, which evens out the folds' sizes.
    items = np.append(items, np.arange(count))
    classes = np.append(classes, np.where(vectors.labelled, -1, -2))
    return Ragged.of(np.bincount(items), stratum=classes[np.argsort(items, kind="stable")])


def assign_folds(
    ids: Sequence[str],
    groups: NDArray[np.uint64],
    strata: NDArray[np.int64] | Ragged,
    fixed: NDArray[np.int16],
    fold_numbers: Sequence[int],
    seed: int,
) -> NDArray[np.int16]:
    """Return the fold of each item.

    An item keeps its fold in `fixed`, unless that is UNASSIGNED. It then joins its group, if any of the group has a
    fold. The remaining groups go, largest first, to the one of `fold_numbers` that is furthest short of their strata.

    `strata` has one stratum for each item, or a table of one or more. With a table, those of equally large groups that
    have the rarest stratum go first, while the folds are still free to take them.
    """
    _, first_items, group_of, group_sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    # The item and the stratum of each membership.
    owners = strata.owners if isinstance(strata, Ragged) else np.arange(len(strata))
    stratum_of = np.unique(strata.columns["stratum"] if isinstance(strata, Ragged) else strata, return_inverse=True)[1]
    is_fixed = fixed != UNASSIGNED
    fold_of_group = np.full(len(first_items), UNASSIGNED, np.int16)
    fold_of_group[group_of[is_fixed]] = fixed[is_fixed]
    folds_so_far = np.where(is_fixed, fixed, fold_of_group[group_of])

    stratum_sizes = np.bincount(stratum_of).tolist()
    # For each stratum, how many of its items each fold holds.
    strata_in_folds = [stratum_of[folds_so_far[owners] == number] for number in fold_numbers]
    held = np.transpose([np.bincount(in_fold, minlength=len(stratum_sizes)) for in_fold in strata_in_folds]).tolist()
    fold_sizes = [int((folds_so_far == number).sum()) for number in fold_numbers]

    # The order among equals comes from the seed and the ids, never from the groups' digests, whose salt differs
    # between datasets.
    undealt = np.flatnonzero(fold_of_group == UNASSIGNED)
    names = (ids[item].encode(errors="surrogateescape") for item in first_items[undealt].tolist())
    tie_breaks = np.array([xxhash.xxh3_64_intdigest(name, seed % 2**64) for name in names], np.uint64)
    rarest_sizes = np.full(len(first_items), len(owners))
    if isinstance(strata, Ragged):
        np.minimum.at(rarest_sizes, group_of[owners], np.array(stratum_sizes)[stratum_of])
    dealing_order = undealt[np.lexsort([tie_breaks, rarest_sizes[undealt], -group_sizes[undealt]])]

    strata_by_group = stratum_of[np.argsort(group_of[owners], kind="stable")]
    memberships = np.bincount(group_of[owners])
    group_ends = memberships.cumsum()
    group_starts = group_ends - memberships
    all_strata = strata_by_group.tolist()
    folds = range(len(fold_numbers))
    dealt = []
    in_order = (column[dealing_order].tolist() for column in (group_starts, group_ends, group_sizes))
    for start, end, size in zip(*in_order, strict=True):
        members: Collection[tuple[int, int]]
        if end - start == 1:  # The usual lone item, for which the sum below would only scale the counts.
            members = [(all_strata[start], 1)]
            crowding = held[all_strata[start]]
        else:
            members = Counter(all_strata[start:end]).items()
            crowding = [
                sum(held[stratum][fold] * count / stratum_sizes[stratum] ** 2 for stratum, count in members)
                for fold in folds
            ]
        # The least crowded fold wins, then the smallest, then the first.
        _, _, fold = min(zip(crowding, fold_sizes, folds, strict=True))
        for stratum, count in members:
            held[stratum][fold] += count
        fold_sizes[fold] += size
        dealt.append(fold_numbers[fold])
    fold_of_group[dealing_order] = dealt
    return np.where(is_fixed, fixed, fold_of_group[group_of])


def find_split_group(groups: NDArray[np.uint64], folds: NDArray[np.int16]) -> list[int]:
    """Return the positions of two items of one group that are in different folds, or nothing if there are none."""
    assigned = np.flatnonzero(folds != UNASSIGNED)
    by_group = assigned[np.argsort(groups[assigned], kind="stable")]
    earlier = by_group[:-1]
    later = by_group[1:]
    clashes = np.flatnonzero((groups[earlier] == groups[later]) & (folds[earlier] != folds[later]))
    if len(clashes) == 0:
        return []
    return [int(earlier[clashes[0]]), int(later[clashes[0]])]
