"""Copying the live items of thin packs into new ones, so that updates don't leave a dataset sparse or in crumbs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from patchwell.store.packs import PACK_BYTES, PACK_ROWS, Pack, PackWriter, pack_chunk
from patchwell.store.places import Places
from patchwell.store.ragged import Integers

_LEAST_LIVE_SHARE = 0.5
# A pack with less than this share of a full one is small, and so many small ones are joined.
_SMALL_SHARE = 1 / 32
_MANY_SMALL = 8

Live = list[tuple[Pack, Integers]]


def thin_packs(places: Places) -> Iterator[Live]:
    """Groups of packs, with their live rows, that are each to become one pack."""
    by_storage = defaultdict(list)
    for part, _, rows in places.by_part():
        if isinstance(part, Pack):
            by_storage[replace(part.storage, chunk=(1, 1, 1))].append((part, rows))
    for packs in by_storage.values():
        small = {pack for pack, rows in packs if _fullness(pack, rows) < _SMALL_SHARE}
        group, filled = Live(), 0.0
        for pack, rows in packs:
            is_thin = pack.nominal_bytes[rows].sum() < _LEAST_LIVE_SHARE * pack.nominal_bytes.sum()
            if not is_thin and (len(small) < _MANY_SMALL or pack not in small):
                continue
            # A copy would give damaged bytes a new checksum, and hide them for good.
            if not pack.is_unchanged():
                continue
            if group and filled + _fullness(pack, rows) > 1:
                yield group
                group, filled = [], 0.0
            filled += _fullness(pack, rows)
            group.append((pack, rows))
        yield from [group] if group else []


def _fullness(pack: Pack, rows: Integers) -> float:
    return float(max(pack.nominal_bytes[rows].sum() / PACK_BYTES, len(rows) / PACK_ROWS))


def compact(root: Path, tick: Callable[[int], None], group: Live) -> str:
    """Returns the new pack's name. It has no histogram, so percentiles come from its items' knots."""
    shapes = np.concatenate([pack.column("shape")[rows] for pack, rows in group])
    with closing(PackWriter(root, replace(group[0][0].storage, chunk=pack_chunk(shapes)), shapes)) as writer:
        for pack, rows in group:
            shard = pack.open_shard(0)
            for row in rows.tolist():
                writer.copy(pack, shard, row)
                tick(0)
        return writer.finish()
