"""The cache's copy of one remote shard, which is filled as its blocks are fetched.

The file has the shard's bytes at their own offsets, so the kernels read it as they do a local shard. After them comes a
checksum for each block, and one last byte that gives the file its length.

It needs no lock. All who write a block write the same bytes to the same place, and the file is never cut or reused. So
a block that has once matched its checksum stays right for as long as the file is open, whatever others do meanwhile. A
block that is missing, half written or lost in a crash doesn't match, and is fetched.
"""

import errno
import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from patchwell.core.arrays import Integers
from patchwell.core.space.geometry import ceil_div
from patchwell.fs import system
from patchwell.fs.open_files import OpenFile
from patchwell.reader.kernels.chunks import list_unmarked
from patchwell.store.parts.shard_files import FileShard, RemoteShard
from patchwell.store.parts.shards import Entries

# The size of a volume's chunk.
BLOCK_BYTES = 2**15
# A copy that nobody has used for so long may be evicted.
IDLE_SECONDS = 300.0

_RENEWAL_SECONDS = 30.0
_LEAST_FREE_BYTES = 10**9
_CHECKSUM = np.dtype("<u8")


def copy_length(shard_length: int) -> int:
    """Return the size of the file that holds a copy of a shard."""
    return ceil_div(shard_length, BLOCK_BYTES) * (BLOCK_BYTES + _CHECKSUM.itemsize) + 1


class ShardCopy(FileShard):
    """A remote shard as its copy holds it. Only bytes that `missing_blocks` has found to be there may be read.

    Args:
        origin: The remote shard.
        location: Where the copy lies.
        file: The copy, open for writing and of its full length.
        max_mapped: It is mapped only if the process then maps no more bytes than this.
    """

    def __init__(self, origin: RemoteShard, location: Path, file: OpenFile, max_mapped: int) -> None:
        self.origin = origin
        self._location = location
        blocks = ceil_div(origin.length, BLOCK_BYTES)
        self._checksums_start = blocks * BLOCK_BYTES
        self._seed = xxhash.xxh3_64_intdigest(origin.identity)
        # Which blocks this object has seen to match their checksums.
        self._is_sound = np.zeros(blocks, np.bool_)
        self._renewed_at = -_RENEWAL_SECONDS - 1
        self._file_length = copy_length(origin.length)
        chunks = len(origin.index)
        if not system.MAPPINGS_SHOW_WRITES:  # It is written to while it is open.
            max_mapped = 0
        super().__init__(origin.path, origin.length, origin.storage, chunks, file, self._file_length, max_mapped)

    def renew(self) -> bool:
        """Mark it as in use, which keeps it from being evicted. Returns False if it is gone from the cache."""
        now = time.monotonic()
        if now - self._renewed_at > _RENEWAL_SECONDS:
            try:
                os.utime(self._location)
                is_in_place = os.path.samestat(self._location.stat(), os.fstat(self._file.descriptor))
            except OSError:
                return False
            if not is_in_place:
                return False
            self._renewed_at = now
        return True

    def is_idle(self) -> bool:
        """Whether it may soon be evicted. It should be closed by then, since an open file keeps its room."""
        return time.monotonic() - self._renewed_at > IDLE_SECONDS - _RENEWAL_SECONDS

    def missing_blocks(self, spans: Integers) -> list[int]:
        """Return the blocks that (start, stop) spans touch, and of which it has no sound copy."""
        found = np.empty(len(self._is_sound) + len(spans), np.int64)
        count = list_unmarked(spans, BLOCK_BYTES, self._is_sound, found)
        if not count:
            return []
        unchecked = found[:count].tolist()
        with suppress(OSError):
            self._check(unchecked)
        if count == len(found):  # Only spans that overlap can fill the list, and there may be more of them.
            return list(range(len(self._is_sound)))
        return [block for block in unchecked if not self._is_sound[block]]

    def has_room(self) -> bool:
        """Whether its disk has room to spare."""
        try:
            return self._file.free_bytes() >= _LEAST_FREE_BYTES
        except OSError:
            return False

    def keep(self, start: int, data: bytes) -> None:
        """Write whole blocks of the shard, from the byte `start` on. If that fails, they stay missing."""
        first = start // BLOCK_BYTES
        view = memoryview(data)
        checksums = [
            self._checksum_of(first + number, view[offset : offset + BLOCK_BYTES])
            for number, offset in enumerate(range(0, len(data), BLOCK_BYTES))
        ]
        with suppress(OSError):
            self._file.write_at(start, data)
            self._file.write_at(self._checksum_start(first), np.array(checksums, _CHECKSUM).tobytes())

    def _check(self, blocks: list[int]) -> None:
        first = min(blocks)
        table = self._file.read_at(self._checksum_start(first), (max(blocks) + 1 - first) * _CHECKSUM.itemsize)
        checksums = np.frombuffer(table, _CHECKSUM, len(table) // _CHECKSUM.itemsize).tolist()
        for block in blocks:
            if block - first >= len(checksums) or not checksums[block - first]:  # It was never written.
                continue
            start = block * BLOCK_BYTES
            data = self._file.read_at(start, min(BLOCK_BYTES, self.length - start))
            if self._checksum_of(block, data) == checksums[block - first]:
                self._is_sound[block] = True

    def _checksum_start(self, block: int) -> int:
        return self._checksums_start + block * _CHECKSUM.itemsize

    def _checksum_of(self, block: int, data: bytes | memoryview) -> int:
        """It covers the shard and the place too, and is never 0."""
        return (xxhash.xxh3_64_intdigest(data) ^ self._seed ^ block) or 1

    def _read_index(self) -> Entries:
        return self.origin.index

    def _present_length(self) -> int:
        if self._file.length() != self._file_length:
            raise OSError(errno.EIO, f"its copy in the cache was cut short while in use; delete {self._location}")
        return self.length
