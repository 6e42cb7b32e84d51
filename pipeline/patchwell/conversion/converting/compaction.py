"""Copying the items that are still in use out of thin packs.

Without this, updates would leave a dataset sparse, or in many tiny pieces.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from patchwell.conversion.executors.executor import Executor
from patchwell.core.arrays import Integers
from patchwell.core.progress import report_progress
from patchwell.fs.paths import Location
from patchwell.store.locations import ItemLocations
from patchwell.store.parts.pack import PACK_BYTES, PACK_ROWS, Pack, PackWriter, pack_chunk

# A pack is thin if less than this fraction of it is in use.
_LEAST_LIVE_FRACTION = 0.5
# A pack is small if it holds less than this fraction of a full one. Small packs are joined once there are many.
_SMALL_FRACTION = 1 / 32
_MANY_SMALL = 8


@dataclass(frozen=True, eq=False)
class _LiveRows:
    """The rows of a pack that the new version uses."""

    pack: Pack
    rows: Integers

    @property
    def is_thin(self) -> bool:
        sizes = self.pack.nominal_bytes
        return bool(sizes[self.rows].sum() < _LEAST_LIVE_FRACTION * sizes.sum())

    @property
    def fullness(self) -> float:
        """The fraction of a full pack that these rows would take."""
        return float(max(self.pack.nominal_bytes[self.rows].sum() / PACK_BYTES, len(self.rows) / PACK_ROWS))


def compact(root: Location, locations: ItemLocations, executor: Executor) -> list[str]:
    """Rewrite the thin and the small packs among those that hold these items, and return the new packs' names."""
    groups: list[list[_LiveRows]] = []
    for candidates in _packs_to_rewrite(locations):
        # A copy would give damaged bytes a new checksum, and hide them for good.
        are_sound = executor.each_item(executor.once, [live.pack.is_unchanged for live in candidates])
        groups += _groups(list(compress(candidates, are_sound)))
    return executor.each_item(executor.once, [partial(_join, root, group) for group in groups])


def _packs_to_rewrite(locations: ItemLocations) -> Iterator[list[_LiveRows]]:
    """Yield the packs that are to be rewritten, in one list for each way of storing."""
    by_storage = defaultdict(list)
    for part, _, rows in locations.by_part():
        # A linked pack has no voxels, so its unused rows cost next to nothing.
        if isinstance(part, Pack) and not part.links:
            # Packs whose chunks differ only in shape can be joined.
            by_storage[replace(part.storage, chunk=(1, 1, 1))].append(_LiveRows(part, rows))
    for packs in by_storage.values():
        small = {live for live in packs if live.fullness < _SMALL_FRACTION}
        if len(small) < _MANY_SMALL:
            small.clear()
        yield [live for live in packs if live.is_thin or live in small]


def _groups(packs: Sequence[_LiveRows]) -> Iterator[list[_LiveRows]]:
    """Divide packs into groups, each of which fits into one new pack."""
    group: list[_LiveRows] = []
    fullness = 0.0
    for live in packs:
        if group and fullness + live.fullness > 1:
            yield group
            group = []
            fullness = 0.0
        group.append(live)
        fullness += live.fullness
    if group:
        yield group


def _join(root: Location, group: Sequence[_LiveRows]) -> str:
    """Copy rows into a new pack, and return its name. It has no histogram, so percentiles come from its knots."""
    shapes = np.concatenate([live.pack.shapes[live.rows] for live in group])
    storage = replace(group[0].pack.storage, chunk=pack_chunk(shapes))
    with closing(PackWriter(root, storage, shapes)) as writer:
        for live in group:
            shard = live.pack.open_shard(0)
            for row in live.rows.tolist():
                writer.copy(live.pack, shard, row)
                report_progress()
        return writer.finish()
