"""The percentiles of any selection of stored items.

A large item has a table of quantiles, and so has a pack as a whole. Each item in a pack has only a few percentiles, its
knots. So a selection from a pack is measured from its voxels if it is small, and estimated from the knots if not.
"""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.compiled import kernel
from patchwell.core.quantiles import Quantiles
from patchwell.core.space.geometry import Box
from patchwell.fs.failures import reading
from patchwell.store.links.blocks import DecodedBlocks
from patchwell.store.links.table import Links
from patchwell.store.locations import ItemLocations
from patchwell.store.parts.item_record import KNOTS
from patchwell.store.parts.pack import Pack
from patchwell.store.parts.part import Part

# Up to here, reading packed items is quick, and their knots would be too few to average out.
_FEW_VALUES = 2**22
# The resolution of an estimate from knots.
_GRID_VALUES = 2000
# For the chunks that linked rows share.
_CACHED_BYTES = 2**25


def quantiles_of(locations: ItemLocations) -> list[Quantiles]:
    """Return the distribution of all these items' values together, for each channel."""
    read_voxels = len(locations.part) == 1 or locations.column("count").sum() <= _FEW_VALUES
    by_part = [_quantiles_of_rows(part, rows, read_voxels) for part, _, rows in locations.by_part()]
    return [Quantiles.merged(channel) for channel in zip(*by_part, strict=True)]


def item_percentiles(part: Part, row: int, percentiles: tuple[float, ...]) -> Floats:
    """Return one item's percentiles, with a column for each channel.

    A packed item's voxels are read, unless all the percentiles are among its knots.
    """
    rows = np.array([row])
    if isinstance(part, Pack) and np.isin(percentiles, KNOTS).all():
        knots = _knots(part, rows)[0]
        return np.asarray(knots[:, np.searchsorted(KNOTS, percentiles)].T)
    channels = _quantiles_of_rows(part, rows, read_voxels=True)
    return np.stack([channel.percentile(percentiles) for channel in channels], axis=-1)


def _quantiles_of_rows(part: Part, rows: Integers, read_voxels: bool) -> list[Quantiles]:
    if not isinstance(part, Pack):
        return part.quantiles()
    if read_voxels:
        stored = _linked_items(part, part.links, rows) if part.links else _stored_items(part, rows)
        items = [_as_values(part, row, item) for row, item in zip(rows.tolist(), stored, strict=True)]
        with reading(part.folder):
            return [_quantiles_of_values(channel.astype(np.float64)) for channel in np.concatenate(items, axis=1)]
    if part.has_quantiles and len(rows) == part.rows:
        return part.quantiles()
    knots = _knots(part, rows)
    counts = part.moments.count[rows]
    return [_quantiles_of_knots(knots[:, channel], counts[:, channel]) for channel in range(part.storage.channels)]


def _stored_items(pack: Pack, rows: Integers) -> Iterator[NDArray[Any]]:
    """Read packed items whole, with their channels first."""
    shard = pack.open_shard(0)
    for row in rows.tolist():
        first, stop = pack.span(row)
        if pack.storage.compression == "source":
            yield np.moveaxis(shard.picture(shard.bytes_at(first, stop), row, pack.extent(row)), -1, 0)
        else:
            with reading(shard.path):
                stored = pack.storage.unchunked(shard.chunks(shard.index[first:stop]), pack.extent(row))
            yield stored


def _linked_items(pack: Pack, links: Links, rows: Integers) -> Iterator[NDArray[Any]]:
    """As `_stored_items`, from the sources."""
    blocks = DecodedBlocks(_CACHED_BYTES)
    open_array = lru_cache(maxsize=1)(partial(links.open, cache=blocks))
    for row in rows.tolist():
        number, position = links.place(row)
        linked = open_array(number)
        whole = Box((0, 0, 0), pack.extent(row))
        yield linked.read(linked.region(position, whole), whole)


def _as_values(pack: Pack, row: int, stored: NDArray[Any]) -> NDArray[np.float32]:
    """Return an item as (channels, voxels) in the source's units.

    The arithmetic and its precision are those of the reader's kernel, so these are exactly the values of a sample.
    """
    centre, gain, bias = pack.to_values[row].T[:, :, None]
    with np.errstate(all="ignore"):  # Values that aren't finite are left out later.
        values = stored.astype(gain.dtype, order="C").reshape(pack.storage.channels, -1)
        values -= centre
        values *= gain
        values += bias
        return values.astype(np.float32, copy=False)


def _quantiles_of_values(values: Floats) -> Quantiles:
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if not len(distinct):  # Converting refuses such an item.
        raise ValueError("a channel has no finite value")
    return Quantiles.of_bins(distinct, distinct, counts)


def _knots(pack: Pack, rows: Integers) -> Floats:
    """Return (items, channels, knots). They are stored as rounded distances from the mean, so the ends are restored."""
    moments = pack.moments
    knots = pack.knots(rows)
    knots[..., 0] = moments.min[rows]
    knots[..., -1] = moments.max[rows]
    return np.asarray(np.clip(knots, knots[..., :1], knots[..., -1:]))


def _quantiles_of_knots(knots: Floats, counts: Integers) -> Quantiles:
    """Estimate one channel's distribution, taking each item's values to be spread evenly between its knots."""
    ordered = np.sort(knots, axis=None)
    grid = np.unique(ordered[np.linspace(0, len(ordered) - 1, _GRID_VALUES).astype(np.int64)])
    # Alternately the number of values at a grid value, and the number between it and the next.
    masses = np.zeros(2 * len(grid) - 1)
    # The smallest and the largest value lie half a rank inside the ends.
    ends = ((0, 0), (1, 1))
    weights = np.pad((counts[:, None] - 1) * np.diff(KNOTS) / 100, ends, constant_values=0.5)
    _spread(np.pad(knots, ends, "edge"), weights, grid, masses)
    return Quantiles(np.repeat(grid, 2), np.append(0, masses.cumsum()))


@kernel
def _spread(knots: Floats, weights: Floats, grid: Floats, masses: Floats) -> None:
    """Share the weight of each interval between two knots among the cells of the grid that it covers."""
    for row in range(len(knots)):
        for knot in range(weights.shape[1]):
            low = knots[row, knot]
            high = knots[row, knot + 1]
            weight = weights[row, knot]
            cell = int(np.searchsorted(grid, low, "right")) - 1
            if low >= high:
                if grid[cell] == low:
                    masses[2 * cell] += weight
                else:
                    masses[2 * cell + 1] += weight
                continue
            while grid[cell] < high:
                masses[2 * cell + 1] += weight * (min(high, grid[cell + 1]) - max(low, grid[cell])) / (high - low)
                cell += 1
