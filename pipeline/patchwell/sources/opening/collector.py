"""Making a `Source` of each item that a header describes, and collecting them by id."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import TypeVar

from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.space.placement import NiftiTerms
from patchwell.errors import SourceError
from patchwell.formats.arrays.raw import RawArray
from patchwell.formats.arrays.views import leaves
from patchwell.formats.header import Header, shared
from patchwell.formats.registry import naming
from patchwell.formats.tiff.file_sets import files_of
from patchwell.fs.fingerprint import Stamp, Stamper
from patchwell.fs.paths import Location, is_local
from patchwell.sources.axes import Reading, axes_of, axis_warnings, geometry_of, traits_of
from patchwell.sources.levels import at_level_of_items
from patchwell.sources.searching.discovery import Found
from patchwell.sources.searching.settling import Settling
from patchwell.sources.source import Source
from patchwell.sources.stacks.joining import join_id
from patchwell.sources.watching import status_time

Result = TypeVar("Result")
# Is told how many items are about to be listed, before they take any memory. It may refuse them by raising.
Admit = Callable[[int], None]

# Headers at a URL are read side by side, a batch at a time.
_URL_THREADS = 8
_URL_BATCH = 64


class _RecentError(SourceError):
    """A file may be incomplete, so it is not even opened."""


@dataclass
class Opened:
    """The items by id, and what there is to say about the files."""

    sources: dict[str, Source] = field(default_factory=dict)
    diagnostics: Diagnostics = field(default_factory=Diagnostics)


def _companions(file: Found, headers: list[Header]) -> tuple[str, ...]:
    """Name the other files that hold the voxels of these headers."""
    own_names = set(file.members or [file.name])
    names = list(file.companions)
    for header in headers:
        names += [raw.path.name for raw in leaves(header.array, RawArray)]
        names += files_of(header)
    return tuple(dict.fromkeys(name for name in names if name not in own_names))


def read_each(files: Sequence[Found], read: Callable[[Found], Result]) -> Iterator[tuple[Found, Callable[[], Result]]]:
    """Yield each file in order, with a call that returns or raises whatever `read` does for it."""
    if len(files) < 2 or is_local(files[0].base):
        for file in files:
            yield file, partial(read, file)
        return
    with ThreadPoolExecutor(_URL_THREADS) as pool:
        for first in range(0, len(files), _URL_BATCH):
            batch = files[first : first + _URL_BATCH]
            # The context holds the listings that have been fetched.
            futures = [pool.submit(copy_context().run, read, file) for file in batch]
            for file, future in zip(batch, futures, strict=True):
                yield file, future.result


class Collector:
    """Collects the items of one call of `open_files`.

    Attributes:
        reading: What the options say about how arrays are read.
        settling: Holds back files that were changed recently.
        diagnostics: What there is to say about the files so far.
    """

    def __init__(self, reading: Reading, admit: Admit, settling: Settling) -> None:
        self.reading = reading
        self.settling = settling
        self.diagnostics = Diagnostics()
        self._admit = admit
        self._stamper = Stamper()
        self._sources: dict[str, Source] = {}
        # Each file's status time before its header was read, until its items are added.
        self._status_times: dict[str, int] = {}
        self._clashing_ids: set[str] = set()

    def finish(self) -> Opened:
        """Return the items, without those whose ids clash."""
        for item in self._clashing_ids:
            del self._sources[item]
        return Opened(self._sources, self.diagnostics)

    def watch(self, file: Found) -> None:
        """Call this before a file's header is read, so that `add` can tell whether it has changed since."""
        self._status_times[file.relative] = status_time(file.path)

    def reject(self, name: str, error: SourceError) -> None:
        """Record a bad input under this name."""
        waits = isinstance(error, _RecentError)
        self.diagnostics.reject(InputError(name, str(error), passing=error.passing, waits=waits))

    @contextmanager
    def rejecting(self, name: str) -> Iterator[None]:
        """Record a `SourceError` under this name, and go on."""
        try:
            yield
        except SourceError as error:
            self.reject(name, error)

    def stamp(self, path: Location, members: Sequence[str] = ()) -> Stamp:
        """Take a file's fingerprint, and refuse the file if it has to settle first."""
        with naming(path):
            stamp = self._stamper.fingerprint(path, members)
        if self.settling.is_recent(stamp.modified):
            raise _RecentError(self.settling.message(path))
        return stamp

    def add_together(
        self, files: list[Found], name: str, headers: Callable[[], list[Header]], axes: str | None
    ) -> None:
        """Add several files of one folder that are read together."""
        together = Found(files[0].base, files[0].relative, members=tuple(file.name for file in files))
        reading = replace(self.reading, axes=axes)
        with naming(together.path):
            self.add(together, name, headers(), reading, self.stamp(together.path, together.members))

    def add(self, file: Found, name: str, headers: list[Header], reading: Reading, stamp: Stamp) -> None:
        """Add the items of all a file's arrays, or of none if one is refused."""
        self._check_untouched(file)
        if companions := _companions(file, headers):
            file = replace(file, companions=companions)
            path, names, _ = file.stamped
            stamp = self.stamp(path, names)
        sources = []
        with naming(file.path):
            for header in headers:
                sources += self._items(file, name, header, reading, stamp, arrays_in_file=len(headers))
        for source in sources:
            holder = self._sources.setdefault(source.id, source)
            if holder is not source:
                self._clashing_ids.add(source.id)
                message = f"{file.path}: its id {source.array_id!r} is also that of {holder.file.path}"
                # Every row of a stack has the same message, so they share one string.
                self.diagnostics.reject(InputError(source.id, sys.intern(message)))

    def _check_untouched(self, file: Found) -> None:
        """Refuse a file whose header may be that of other content than its fingerprint stands for."""
        for name in file.members or [file.name]:
            relative = join_id(file.folder, name)
            path = file.base / relative if file.members else file.path
            if self._status_times.pop(relative) != status_time(path):
                error_type = _RecentError if self.settling.seconds else SourceError
                raise error_type(f"{path}: it changed while it was being opened; run again once it is complete")

    def _items(
        self, file: Found, name: str, header: Header, reading: Reading, stamp: Stamp, arrays_in_file: int
    ) -> list[Source]:
        """Make one item of an array, or one for each position along its axes n and t."""
        header = at_level_of_items(header, reading)
        axes = axes_of(header, reading)
        geometry = shared(geometry_of(header, axes, reading.spacing))
        warnings = header.warnings
        if not reading.axes:
            warnings += tuple(axis_warnings(header, axes, geometry))
        warnings = shared(warnings)
        shape = header.array.shape
        item_count = math.prod(length for axis, length in zip(axes, shape, strict=True) if axis in "nt")
        self._admit(item_count)

        counted_by = ""
        if "n" in axes:
            counted_by = "n"
        elif item_count > 1:
            counted_by = "t"
        array_id = join_id(name, header.name)
        traits = traits_of(header, axes, counted_by, array_id)
        if traits.level:
            traits = replace(traits, level=shared(traits.level.in_space(axes)))
        is_volume_as_stated = traits.to_world is not None and "zyx" in axes
        if (traits.tilted or traits.slice_depths) and (reading.spacing or not is_volume_as_stated):
            # `spacing` says that the slices lie on a regular grid, and `axes` may say that they are no slices.
            traits = replace(traits, tilted=False, slice_depths=())
        if reading.spacing and isinstance(traits.terms, NiftiTerms):
            traits = replace(traits, terms=shared(replace(traits.terms, spacing_is_given=True)))
        digest, file_size, _ = stamp
        size = file_size // item_count // arrays_in_file
        # The time points of what a file calls a position are alike. One subject keeps them in one fold.
        are_positions = counted_by == "n" and not reading.axes and not traits.subject
        has_timed_positions = are_positions and item_count > shape[axes.index("n")]
        sources = []
        choices: list[Sequence[str | int]] = [
            range(length) if axis in "nt" else axis for axis, length in zip(axes, shape, strict=True)
        ]
        for row, item_axes in enumerate(product(*choices)):
            if has_timed_positions:
                traits = replace(traits, subject=f"{array_id}/position{item_axes[axes.index('n')]}")
            source = Source(
                id=f"{array_id}/{row:06}" if counted_by else array_id,
                file=file,
                fingerprint=digest,
                size=size,
                native=geometry,
                array=header.array,
                axes=item_axes if counted_by else shared(item_axes),
                warnings=warnings,
                traits=traits,
                counted_by=counted_by,
            )
            sources.append(source)
        return sources
