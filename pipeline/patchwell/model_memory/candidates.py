"""The arguments that both frameworks share, checked and turned into candidates of growing size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real

import numpy as np

from patchwell.core.arguments import Sides, per_axis, whole_number
from patchwell.core.messages import dimensions
from patchwell.errors import OptionError
from patchwell.model_memory.fit import Shape

# Beyond any memory, so that a search without a limit needs no case of its own.
_ENDLESS = 2**40


@dataclass(frozen=True)
class Candidate:
    """A patch size and a batch size to try."""

    size: Shape
    batch_size: int


@dataclass(frozen=True)
class SizeCandidates:
    """Candidates numbered from 1 to `count`, each larger than the one before."""

    numbered: Callable[[int], Candidate]
    count: int

    def voxels(self, number: int) -> int:
        """Count the voxels in one batch of a candidate."""
        candidate = self.numbered(number)
        return math.prod(candidate.size) * candidate.batch_size


def patch_ndim(ndim: int | None, *, model_ndim: int | None, per_axis_arguments: Sequence[object]) -> int:
    """Decide whether patches have 2 or 3 axes.

    The `ndim` that the user gave counts first, then any argument that has a value for each axis, and then the model.
    """
    clues = [ndim]
    for argument in per_axis_arguments:
        if isinstance(argument, Sequence | np.ndarray) and len(argument) > 1:
            clues.append(len(argument))
    clues.append(model_ndim)

    known = [clue for clue in clues if clue is not None]
    if not known:
        raise OptionError("the model doesn't show whether it takes images or volumes; give ndim=2 or ndim=3")
    if known[0] not in (2, 3):
        raise OptionError(f"ndim={known[0]!r}: patches have 2 or 3 axes, without the batch's and the channels'")
    return int(known[0])


def size_candidates(
    ndim: int,
    *,
    batch_size: int | None,
    size: Sides | None,
    multiple_of: Sides,
    aspect: Sequence[float] | None,
    within: Sides | None,
) -> SizeCandidates:
    """List what to try: growing patches for a `batch_size`, growing batches for a `size`, or just the pair given."""
    if size is None:
        if batch_size is None:
            raise OptionError("give batch_size to find the largest patch, or size to find the largest batch")
        batch_size = whole_number("batch_size", batch_size, least=1)
        return _growing_patches(ndim, batch_size=batch_size, multiple_of=multiple_of, aspect=aspect, within=within)

    if aspect is not None or within is not None:
        raise OptionError(f"size={size!r}: aspect and within are for finding a size; give batch_size in its place")
    sides = per_axis("size", size, ndim)
    if batch_size is None:
        return SizeCandidates(lambda number: Candidate(sides, batch_size=number), _ENDLESS)
    only = Candidate(sides, whole_number("batch_size", batch_size, least=1))
    return SizeCandidates(lambda _: only, count=1)


def _growing_patches(
    ndim: int, *, batch_size: int, multiple_of: Sides, aspect: Sequence[float] | None, within: Sides | None
) -> SizeCandidates:
    multiples = per_axis("multiple_of", multiple_of, ndim)
    proportions = [ratio / multiple for ratio, multiple in zip(_ratios(aspect, ndim), multiples, strict=True)]
    # How many multiples each side gains from one candidate to the next. The slowest side gains one.
    rates = [proportion / min(proportions) for proportion in proportions]

    def numbered(number: int) -> Candidate:
        size = tuple(int(number * rate) * multiple for rate, multiple in zip(rates, multiples, strict=True))
        return Candidate(size, batch_size)

    if within is None:
        return SizeCandidates(numbered, _ENDLESS)

    last_by_axis = []
    for limit, multiple, rate in zip(per_axis("within", within, ndim), multiples, rates, strict=True):
        first_too_large = math.ceil((limit // multiple + 1) / rate)
        last_by_axis.append(first_too_large - 1)
    count = min(last_by_axis)
    if count < 1:
        smallest = dimensions(numbered(1).size)
        raise OptionError(f"within={within!r}: the smallest patch is {smallest}; lower multiple_of or change aspect")
    return SizeCandidates(numbered, count)


def _ratios(aspect: Sequence[float] | None, ndim: int) -> list[Fraction]:
    if aspect is None:
        return [Fraction(1)] * ndim
    sides = np.asarray(aspect, dtype=object).ravel().tolist()
    are_positive = all(isinstance(side, Real) and 0 < float(side) < math.inf for side in sides)
    if len(sides) != ndim or not are_positive:
        axis_names = ", ".join("zyx"[-ndim:])
        raise OptionError(f"aspect={aspect!r}: give {ndim} numbers above zero ({axis_names})")
    # Going by the decimal text makes 0.3 exactly three times 0.1.
    return [Fraction(str(side)) for side in sides]
