"""Fetching spans of remote shards, in few requests that run at the same time.

What is fetched goes to the shard's copy in the cache, if it has one, and is read from there. It is then rounded out to
the copy's blocks. Otherwise it is read where it arrived in memory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from patchwell.core.arrays import Integers
from patchwell.fs.open_files import is_short_of_files
from patchwell.fs.ranges import Span
from patchwell.reader.shard_copy import BLOCK_BYTES, ShardCopy
from patchwell.store.parts.shard_files import FileShard, RemoteShard, fetch_ranges

# A request costs about as much time as this many more bytes do.
_GAP_BYTES = 2**19
_MOST_BYTES_PER_REQUEST = 2**23
_WANTED_BYTES_AT_ONCE = 2**25


class Fetched:
    """Pieces of one shard in memory. Each span that was asked for lies whole in one of them."""

    def __init__(self, pieces: list[tuple[int, bytes]]) -> None:
        """Take the first byte's offset and the data of each piece, in the order of the offsets."""
        self._starts = np.array([start for start, _ in pieces], np.int64)
        self._pieces = [data for _, data in pieces]
        addresses = [np.frombuffer(data, np.uint8).ctypes.data for data in self._pieces]
        self._shifts = np.array(addresses, np.int64) - self._starts

    def addresses(self, starts: Integers) -> Integers:
        """Return where in memory the spans with these offsets lie. That holds for as long as this object lives."""
        addresses: Integers = starts + self._shifts[self._starts.searchsorted(starts, "right") - 1]
        return addresses

    def bytes_at(self, start: int, stop: int) -> bytes:
        """Return one of the spans."""
        number = self._starts.searchsorted(start, "right") - 1
        first = self._starts[number]
        return self._pieces[number][start - first : stop - first]


# What has a shard's bytes at hand.
Holder = FileShard | Fetched


class _Wanted(NamedTuple):
    shard: RemoteShard
    spans: Integers
    consume: Callable[[Holder], None]
    # The copy to read them from, and the blocks that it lacks.
    copy: ShardCopy | None = None
    missing: Iterable[int] = ()


class FetchQueue:
    """Collects spans of remote shards, and hands them to their consumers after fetching many together.

    Its methods raise `DatasetError` if a request fails.
    """

    def __init__(self) -> None:
        self._wanted: list[_Wanted] = []
        self._wanted_bytes = 0
        # Each holds a file open.
        self._copies: set[ShardCopy] = set()

    def add(
        self, shard: RemoteShard, copy: ShardCopy | None, spans: Integers, consume: Callable[[Holder], None]
    ) -> None:
        """Ask for (start, stop) spans. If the copy has them all, `consume` is called at once."""
        wanted = _Wanted(shard, spans, consume)
        if copy is not None:
            missing = copy.missing_blocks(spans)
            if not missing:
                consume(copy)
                return
            if copy.has_room():
                wanted = _Wanted(shard, spans, consume, copy, missing)
                self._copies.add(copy)
        self._wanted.append(wanted)
        self._wanted_bytes += int((spans[:, 1] - spans[:, 0]).sum())
        if self._wanted_bytes >= _WANTED_BYTES_AT_ONCE or is_short_of_files(len(self._copies)):
            self.flush()

    def flush(self) -> None:
        """Fetch all that is waiting."""
        waiting = self._wanted
        self._wanted = []
        self._wanted_bytes = 0
        self._copies.clear()
        while waiting:
            fetched = _fetch(waiting)
            not_kept = []
            for shard, spans, consume, copy, _ in waiting:
                if copy is None:
                    consume(fetched[shard])
                elif not copy.missing_blocks(spans):
                    consume(copy)
                else:  # The disk has failed to keep them.
                    not_kept.append(_Wanted(shard, spans, consume))
            waiting = not_kept


def _fetch(waiting: list[_Wanted]) -> dict[RemoteShard, Fetched]:
    """Fill the copies, and return what was wanted without one."""
    needed = defaultdict[tuple[RemoteShard, ShardCopy | None], list[Span]](list)
    for shard, spans, _, copy, missing in waiting:
        if copy is None:
            needed[shard, None] += map(tuple, spans.tolist())
        else:
            starts = [block * BLOCK_BYTES for block in missing]
            needed[shard, copy] += [(start, min(start + BLOCK_BYTES, shard.length)) for start in starts]

    requests = [(shard, copy, *span) for (shard, copy), spans in needed.items() for span in _joined(spans)]
    answers = fetch_ranges([(shard, start, stop) for shard, _, start, stop in requests])
    pieces = defaultdict[RemoteShard, list[tuple[int, bytes]]](list)
    for (shard, copy, start, _), answer in zip(requests, answers, strict=True):
        if copy is None:
            pieces[shard].append((start, answer))
        else:
            copy.keep(start, answer)
    return {shard: Fetched(held) for shard, held in pieces.items()}


def _joined(spans: list[Span]) -> list[Span]:
    """Cover spans with a range for each request, bridging small gaps. No span is split, and no two ranges overlap."""
    ranges: list[Span] = []
    for start, stop in sorted(spans):
        if ranges:
            first, end = ranges[-1]
            if start < end or (start - end <= _GAP_BYTES and stop - first <= _MOST_BYTES_PER_REQUEST):
                ranges[-1] = (first, max(end, stop))
                continue
        ranges.append((start, stop))
    return ranges
