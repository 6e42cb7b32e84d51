"""Telling whether what was read from some files is what the plan saw.

A fingerprint misses a file that was overwritten and then put back with its old time. The time of a local file's last
change of status can't be put back, and nor can that of an object's upload. Those also move when the content stays the
same, so they are no part of a key, and are compared only across the reading itself.
"""

from collections.abc import Iterable
from itertools import starmap
from typing import NamedTuple

from patchwell.errors import SourceError
from patchwell.fs import system
from patchwell.fs.failures import reaching, unless_passing
from patchwell.fs.fingerprint import Stamper, files_below, fingerprint, is_content, plain_status
from patchwell.fs.paths import Location, is_local
from patchwell.fs.url import remembering
from patchwell.sources.searching.discovery import Found
from patchwell.sources.source import Source


class _State(NamedTuple):
    fingerprint: int
    # Moves whenever any of the files is written, renamed or replaced.
    touched: float


class Watch:
    """Watches the files of some sources. Make it before they are read, and ask it afterwards.

    Both raise `SourceError` if an outage hides a file's state.
    """

    def __init__(self, sources: Iterable[Source]) -> None:
        self._sources = list(sources)
        self._before = _states(self._sources)

    def changed(self) -> list[bool]:
        """Say for each source whether its file differs from the planned one, or has been touched meanwhile."""
        states = _states(self._sources)

        def differs(file: Found, planned: int) -> bool:
            after = states[id(file)]
            return after is None or after != self._before[id(file)] or after.fingerprint != planned

        return [any(starmap(differs, source.files)) for source in self._sources]

    def check(self) -> None:
        """Raise `SourceError` if any of the files has changed."""
        for source, has_changed in zip(self._sources, self.changed(), strict=True):
            if has_changed:
                raise changed_error(source)


def changed_error(source: Source, cure: str = "run again") -> SourceError:
    """Make the error for a file that changed while it was read."""
    return SourceError(f"{source.file.path}: it changed while it was being converted; {cure} once it is complete")


def status_time(path: Location) -> int:
    """Return when a local file was last touched in any way. It is 0 at a URL, and for a file that has gone."""
    if is_local(path):
        try:
            return system.change_time(path, path.stat())
        except OSError:
            with reaching(path), unless_passing(OSError):
                raise
    return 0


def _states(sources: list[Source]) -> dict[int, _State | None]:
    # The rows of a stack share one `Found`, which is slow to hash if it has many members.
    files = {id(file): file for source in sources for file, _ in source.files}
    stamper = Stamper()
    with remembering():
        return {key: _state(file, stamper, has_neighbours=len(files) > 1) for key, file in files.items()}


def _state(file: Found, stamper: Stamper, has_neighbours: bool) -> _State | None:
    path, members, without = file.stamped
    with reaching(path), unless_passing(OSError):
        if is_local(path) and (status := plain_status(path)):
            return _State(stamper.of_plain_file(path, status).digest, system.change_time(path, status))
        if has_neighbours and not is_local(path):
            path.parent.is_dir()  # From here on, one listing answers for the whole folder.
        stamp = fingerprint(path, members, without)
        if not is_local(path):
            return _State(stamp.digest, stamp.modified)
        paths = [path / name for name in members] or [path]
        return _State(stamp.digest, sum(map(_summed_status_times, paths)))
    return None


def _summed_status_times(path: Location) -> int:
    if path.is_dir():
        return sum(status_time(path / name) for name, _ in files_below(path, is_content))
    return status_time(path)
