"""Drawing some items more often than others."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Booleans, Integers
from patchwell.core.messages import shown, suggestion
from patchwell.errors import OptionError
from patchwell.stream.selecting.selection import Selection

ItemWeights = Mapping[str, float] | Sequence[float]

_MOST_WEIGHT = 1e100
# Fractions become whole numbers with this sum, which float64 still counts exactly.
_TOTAL = 2**52


def weights_by_item(given: ItemWeights | None, selection: Selection, usable: Booleans) -> NDArray[Any]:
    """A factor on each item's chance, which is 0 where it isn't usable. Raises `OptionError`."""
    if given is None:
        return usable.astype(np.int64)
    count = len(selection.rows)
    weights = given.tolist() if isinstance(given, np.ndarray) else given
    if isinstance(weights, Mapping):
        # An item of the other split may be named too, so that one mapping serves every fold.
        ids = selection.version.ids
        unknown = weights.keys() - set(ids)
        if unknown:
            name = next(key for key in weights if key in unknown)
            raise OptionError(f"item_weights: there is no item {shown(name)}{suggestion(str(name), ids[:1000])}")
        weights = [weights.get(ids[row], 1) for row in selection.rows.tolist()]
    is_list = isinstance(weights, list | tuple) and len(weights) == count
    if not is_list or not all(isinstance(weight, Real) and 0 <= weight < _MOST_WEIGHT for weight in weights):
        raise OptionError(
            f"item_weights={shown(given)}: expected numbers, 0 or more, by item id or one for each of {count:,} items"
        )
    factors = np.array(weights, np.float64) * usable
    if not factors.any():
        raise OptionError("item_weights is 0 for every item that has the target")
    return np.asarray(factors / factors.max())


def cumulative(weights: NDArray[Any]) -> Integers:
    """The running sums that `RandomSampler` draws by."""
    if weights.dtype.kind == "f" and weights.any():
        weights = np.ceil(weights / weights.sum() * _TOTAL)
    return weights.astype(np.int64).cumsum()
