"""How many threads a run has. That depends on the memory that each needs, and on whether more would help."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from patchwell.conversion.converting.blocks import block_costs
from patchwell.conversion.converting.small_items import pack_cost
from patchwell.conversion.planning.items import Items
from patchwell.conversion.planning.resources.memory_budget import Budget
from patchwell.core.arrays import Booleans
from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.kinds import Kind
from patchwell.core.messages import dimensions
from patchwell.sources.source import Source, once_per_stack

# A smaller file or mask costs more in Python than in compiled code, so further threads would only wait for the
# interpreter. The images of a stack are read and converted many at a time.
_LEAST_VALUES_FOR_THREADS = 2**13


def count_threads(items: Items, pending: Mapping[str, Booleans], budget: Budget, diagnostics: Diagnostics) -> int:
    """Choose the number of threads. An item that `memory` can't hold even on one thread is rejected."""
    costs = _ample_costs(items, pending, budget, diagnostics)
    images = filter(None, items.sources[Kind.IMAGE])
    has_masks = Kind.MASK in items.sources
    are_tiny = all(
        (has_masks or not image.counted_by) and image.native.values < _LEAST_VALUES_FOR_THREADS for image in images
    )
    if are_tiny and budget.options.workers is None:
        return 1
    return budget.threads(costs)


def _ample_costs(items: Items, pending: Mapping[str, Booleans], budget: Budget, diagnostics: Diagnostics) -> set[int]:
    """Return the bytes that a thread should have for each of the pending items that fit."""
    available = budget.available
    ample_costs = set()
    # Most items are alike, so costs are worked out once for each set of the traits that decide them.
    costs_by_traits: dict[object, tuple[int, int]] = {}

    def costs_of(source: Source, packed: bool) -> tuple[int, int]:
        array = source.array
        traits = (packed, source.native, source.resampler, array.dtype, array.source_chunk, source.is_picture)
        if traits not in costs_by_traits:
            costs_by_traits[traits] = _costs(source, packed)
        return costs_by_traits[traits]

    costs_if_packed = {packed: once_per_stack(partial(costs_of, packed=packed)) for packed in (False, True)}
    for kind, flags in pending.items():
        for position in np.flatnonzero(flags).tolist():
            source = items.source(kind, position)
            least, ample = costs_if_packed[items.goes_in_pack(kind, position)](source)
            if least <= available:
                ample_costs.add(ample)
            else:
                diagnostics.reject(InputError(items.ids[position], _too_large(source, budget.enough(least))))
    return ample_costs


def _costs(source: Source, packed: bool) -> tuple[int, int]:
    """Return the least bytes with which a source can be converted, and the bytes with which that goes fast."""
    if packed:
        cost = pack_cost(source)
        return cost, cost
    return block_costs(source)


def _too_large(source: Source, needed: str) -> str:
    shape = dimensions(source.native.shape)
    source_chunk = dimensions(source.array.source_chunk)
    return f"{source.file.path}: converting its {shape}, stored in pieces of {source_chunk}, needs {needed}"
