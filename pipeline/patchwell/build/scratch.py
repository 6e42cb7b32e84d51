"""Unpacking gzip, bzip2 and npz streams, which can only be read from their start.

A conversion reads each voxel twice and out of order, so a stream is unpacked once, beside the parts, and deleted
when the last job that needs it ends.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from patchwell.build.items import is_packed
from patchwell.errors import SourceError
from patchwell.sources.formats import naming
from patchwell.sources.raw import RawArray
from patchwell.sources.source import Source
from patchwell.sources.views import leaves, with_leaves
from patchwell.store.files import writing
from patchwell.store.parts import new_part


def streams_of(sources: Iterable[Source]) -> set[RawArray]:
    """Those that are to be unpacked. A small image is read in one go instead."""
    arrays = {id(one.array): one.array for one in sources if one.counted_by or one.regrid or not is_packed(one)}
    return {raw for array in arrays.values() for raw in leaves(array, RawArray) if raw.packing}


class Scratch:
    def __init__(self, root: Path, jobs: Iterable[Iterable[Source]], tick: Callable[[int], None]) -> None:
        # It has the name of a part and never a record, so the next run clears away what a killed one left.
        self._folder, self._tick = new_part(root, "scratch", 0), tick
        self._users = Counter(stream for job in jobs for stream in streams_of(job))
        self._numbers = {stream: number for number, stream in enumerate(self._users)}
        self._locks = {stream: threading.Lock() for stream in self._users}
        self._unpacked: dict[RawArray, RawArray | str] = {}

    @contextmanager
    def unpacked(self, sources: Sequence[Source]) -> Iterator[list[Source | SourceError]]:
        """One job's sources, reading from plain files."""
        streams = streams_of(sources)
        try:
            yield self._swapped(sources, streams) if streams else list(sources)
        finally:
            for stream in streams:
                with self._locks[stream]:
                    self._users[stream] -= 1
                    if not self._users[stream]:
                        self._path(stream).unlink(missing_ok=True)

    def _swapped(self, sources: Sequence[Source], streams: set[RawArray]) -> list[Source | SourceError]:
        def swap(raw: RawArray) -> RawArray:
            return self._plain(raw) if raw in streams else raw

        swapped: list[Source | SourceError] = []
        before = after = None
        for source in sources:
            try:
                if source.array is not before or after is None:  # The rows of a stack go on sharing one array.
                    before, after = source.array, with_leaves(source.array, RawArray, swap)
                swapped.append(replace(source, array=after))
            except SourceError as error:
                swapped.append(error)
        return swapped

    def _path(self, stream: RawArray) -> Path:
        return self._folder / str(self._numbers[stream])

    def _plain(self, stream: RawArray) -> RawArray:
        with self._locks[stream]:
            if stream not in self._unpacked:
                try:
                    self._unpacked[stream] = self._unpack(stream)
                except SourceError as error:
                    self._unpacked[stream] = str(error)
        plain = self._unpacked[stream]
        if isinstance(plain, str):
            raise SourceError(plain)
        return plain

    def _unpack(self, stream: RawArray) -> RawArray:
        path, pieces = self._path(stream), stream.pieces()
        with writing(path):
            self._folder.mkdir(exist_ok=True)
            with path.open("wb") as file:
                while True:
                    with naming(stream.path):
                        piece = next(pieces, None)
                    if piece is None:
                        return replace(stream, path=path, offset=0, packing="")
                    file.write(piece)
                    self._tick(0)
