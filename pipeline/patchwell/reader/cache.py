"""A local cache of remote shards: a folder with a copy of each, within a bound for all processes together.

A copy counts at its full size from the start, and its name says that size. Whoever makes one first creates the file and
then counts the folder, so two processes can't both take the last room, and none needs a lock. Room is made by deleting
whole copies that have been idle for a while. Copies in use stay, so a dataset that is larger than the cache keeps a
steady share of itself there, rather than pushing out each shard before it is read again.
"""

import re
import time
from contextlib import suppress
from pathlib import Path

import xxhash

from patchwell.fs.open_files import OpenFile
from patchwell.fs.paths import Location, StrPath, absolute_path, is_local
from patchwell.reader import shard_copy
from patchwell.reader.shard_copy import ShardCopy, copy_length
from patchwell.store.parts.shard_files import RemoteShard

_DEFAULT_BYTES = 10**10
# A cache that had no room isn't counted again for so long.
_FULL_SECONDS = 10.0

# In these two, the number is a size in bytes. The second file is empty, and only records the folder's bound.
_COPY_NAME = re.compile(r"shard-[0-9a-f]{32}-([1-9][0-9]*)\.cache")
_BOUND_NAME = re.compile(r"bound-([1-9][0-9]*)\.cache")
# The first release kept all blocks in one file. The number is that of its sets.
_OLD_NAME = re.compile(r"blocks-([1-9][0-9]*)\.cache")
_OLD_SET_BYTES = 16 * (2**15 + 16)


def usual_folder() -> Path:
    """Return the user's cache folder for Patchwell."""
    from platformdirs import user_cache_path  # Only a dataset behind a URL needs it.

    try:
        return user_cache_path("patchwell")
    except RuntimeError:  # The user has no home, as in some containers. A relative folder keeps nothing.
        return Path()


def cache_for(root: Location, folder: StrPath | None, size: int | None) -> "ShardCache | None":
    """Return the cache for a dataset, given `pw.open`'s `cache` and `cache_size`. A local dataset needs none."""
    if is_local(root) or size == 0:
        return None
    if folder is None:
        return ShardCache(usual_folder(), size)
    return ShardCache(absolute_path(folder), size)


class ShardCache:
    """Copies of remote shards. Without a writable folder, it holds nothing.

    Args:
        folder: The absolute path of the folder for its files.
        size: The most bytes that they take. With None it goes on with the folder's bound, so that one program's
            default doesn't wipe another's cache.
    """

    def __init__(self, folder: Path, size: int | None) -> None:
        self._folder = folder
        self._size = size
        self._bound = 0
        self._full_until = 0.0
        if folder.is_absolute():
            with suppress(OSError):
                self._open()

    def __reduce__(self) -> tuple[type["ShardCache"], tuple[Path, int | None]]:
        return ShardCache, (self._folder, self._size)

    def copy_of(self, shard: RemoteShard, max_mapped: int) -> ShardCopy | None:
        """Open a shard's copy, or start one. Returns None if there is no room for it."""
        length = copy_length(shard.length)
        if length > self._bound:
            return None
        path = self._folder / f"shard-{xxhash.xxh3_128_hexdigest(shard.identity)}-{length}.cache"
        with suppress(OSError):
            if time.monotonic() < self._full_until and not path.exists():
                return None
            if file := self._open_copy(path, length):
                copy = ShardCopy(shard, path, file, max_mapped)
                copy.renew()
                return copy
            path.unlink()
        return None

    def _open(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        bounds = self._numbered(_BOUND_NAME)
        old_bounds = {path: sets * _OLD_SET_BYTES for path, sets in self._numbered(_OLD_NAME).items()}
        bound = self._size or max((bounds or old_bounds).values(), default=_DEFAULT_BYTES)
        record = self._folder / f"bound-{bound}.cache"
        record.touch()
        self._bound = bound
        for path in (bounds.keys() | old_bounds.keys()) - {record}:
            with suppress(OSError):
                path.unlink()
        if record not in bounds:
            self._make_room(least_idle_seconds=-float("inf"))

    def _open_copy(self, path: Path, length: int) -> OpenFile | None:
        """Return the file at its full length, or None if it should go."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # The user may have deleted it.
        file = OpenFile(path, writable=True)
        if file.length() == 0:
            if not self._make_room(shard_copy.IDLE_SECONDS):
                self._full_until = time.monotonic() + _FULL_SECONDS
                return None
            file.write_at(length - 1, b"\0")
        return file if file.length() == length else None

    def _make_room(self, least_idle_seconds: float) -> bool:
        """Delete idle copies, the longest idle first, until the folder is within its bound. Say whether it then is."""
        sizes = self._numbered(_COPY_NAME)
        excess = sum(sizes.values()) - self._bound
        if excess <= 0:
            return True
        last_uses = {}
        for path, size in sizes.items():
            try:
                last_uses[path] = path.stat().st_mtime
            except FileNotFoundError:  # Another process has evicted it.
                excess -= size
        for path in sorted(last_uses, key=last_uses.__getitem__):
            if excess <= 0 or time.time() - last_uses[path] < least_idle_seconds:
                break
            with suppress(OSError):  # Windows doesn't delete a file that is open.
                path.unlink(missing_ok=True)
                excess -= sizes[path]
        return excess <= 0

    def _numbered(self, name: re.Pattern[str]) -> dict[Path, int]:
        """Return the files that have such a name, with the number in it."""
        return {path: int(match[1]) for path in self._folder.iterdir() if (match := name.fullmatch(path.name))}
