"""Unpacking gzip, bzip2 and npz streams, which can only be read from their start.

A conversion reads each voxel twice and out of order, so a stream is unpacked once, and deleted when the last job
that needs it ends.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from patchwell.conversion.converting.decompression import LocalCopy, unpack
from patchwell.conversion.executors.executor import Executor
from patchwell.conversion.planning.items import is_packed
from patchwell.core.diagnostics import InputError
from patchwell.errors import SourceError
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.arrays.views import leaves, with_leaves
from patchwell.formats.header import BlockArray
from patchwell.fs.paths import Location, is_local
from patchwell.sources.source import Source
from patchwell.sources.watching import Watch
from patchwell.store.parts.folders import new_part


def streams_of(sources: Iterable[Source]) -> set[RawArray]:
    """Return the compressed arrays that must be unpacked for these sources.

    A small image that is all of its array, and isn't resampled, is read in one go instead.
    """
    arrays = {
        id(source.array): source.array
        for source in sources
        if source.counted_by or source.resampler or not is_packed(source)
    }
    return {raw for array in arrays.values() for raw in leaves(array, RawArray) if raw.compression}


class Scratch:
    """The unpacked copies that some jobs need.

    They lie beside the parts, where every worker sees them. For a dataset behind a URL, they lie in the temporary
    folder of each machine.

    Args:
        root: The dataset's folder.
        jobs: The sources of each job. `unpacked` must be entered once for each.
        executor: What runs the unpacking.
    """

    def __init__(self, root: Location, jobs: Iterable[Iterable[Source]], executor: Executor) -> None:
        # It has the name of a part and never a record, so the next run clears away what a killed one left.
        self._folder = new_part(root, "scratch", 0)
        self._executor = executor
        self._jobs_left = Counter(stream for job in jobs for stream in streams_of(job))
        self._numbers = {stream: number for number, stream in enumerate(self._jobs_left)}
        self._locks = {stream: threading.Lock() for stream in self._jobs_left}
        self._unpacked: dict[RawArray, BlockArray | InputError] = {}
        # By the `id` of each `Found` that has been unpacked.
        self._watches: dict[int, Watch] = {}

    @contextmanager
    def unpacked(self, sources: Sequence[Source]) -> Iterator[list[Source | SourceError]]:
        """Give one job's sources, reading from plain files. An error stands in for one that can't be unpacked."""
        streams = streams_of(sources)
        try:
            yield self._reading_copies(sources, streams) if streams else list(sources)
        finally:
            for stream in streams:
                with self._locks[stream]:
                    self._jobs_left[stream] -= 1
                    if not self._jobs_left[stream]:
                        self._remove(stream)

    def _reading_copies(self, sources: Sequence[Source], streams: set[RawArray]) -> list[Source | SourceError]:
        swapped: list[Source | SourceError] = []
        # The rows of a stack go on sharing one array.
        last_array = None
        last_copy: BlockArray | SourceError | None = None
        for source in sources:
            if last_copy is None or source.array is not last_array:
                last_array = source.array
                try:
                    last_copy = self._with_copies(source, streams)
                except SourceError as error:
                    last_copy = error
            swapped.append(last_copy if isinstance(last_copy, SourceError) else replace(source, array=last_copy))
        return swapped

    def _with_copies(self, source: Source, streams: set[RawArray]) -> BlockArray:
        """Return a source's array as it is read from plain copies. Raises `SourceError` if they can't be trusted."""
        if streams.isdisjoint(leaves(source.array, RawArray)):
            return source.array
        # A copy outlives the job that made it, so its file is watched from the first job on.
        watch = self._watches.get(id(source.file))
        if watch is None:
            watch = self._watches.setdefault(id(source.file), Watch([source]))
        array = with_leaves(source.array, RawArray, lambda raw: self._copy_of(raw) if raw in streams else raw)
        watch.check()
        return array

    def _destination(self, stream: RawArray) -> Path | LocalCopy:
        path = self._folder / str(self._numbers[stream])
        return path if is_local(path) else LocalCopy.instead_of(path, stream)

    def _copy_of(self, stream: RawArray) -> BlockArray:
        """Return a stream's plain copy. Unpacking is tried once, and a failure is raised for every job that asks."""
        with self._locks[stream]:
            if stream not in self._unpacked:
                try:
                    self._unpacked[stream] = self._unpack(stream)
                except SourceError as error:
                    self._unpacked[stream] = InputError.of(stream.path.name, error)
        copy = self._unpacked[stream]
        if isinstance(copy, InputError):
            raise SourceError(copy.message, passing=copy.passing)
        return copy

    def _unpack(self, stream: RawArray) -> BlockArray:
        destination = self._destination(stream)
        if isinstance(destination, Path):
            return self._executor.once(partial(unpack, stream, destination))
        self._executor.once(destination.plain)
        self._executor.stay()
        return destination

    def _remove(self, stream: RawArray) -> None:
        destination = self._destination(stream)
        if isinstance(destination, Path):
            destination.unlink(missing_ok=True)
        else:
            self._executor.everywhere(destination.remove)
