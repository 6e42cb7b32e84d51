"""Telling which files may still be being written."""

import time
from dataclasses import dataclass, field

from patchwell.core.lazy import lazy_property
from patchwell.core.units import parse_seconds
from patchwell.errors import UnsettledError
from patchwell.fs.failures import reaching
from patchwell.fs.fingerprint import fingerprint
from patchwell.fs.paths import Location

# A file server's clock may be ahead. A date beyond this is just wrong, and would hold the file back for good.
_MOST_AHEAD_SECONDS = 86_400


@dataclass(frozen=True)
class Settling:
    """Holds a file back until it has been unchanged for a while."""

    # How long that is, as the option `settle` gives it.
    text: str = "0"
    # One moment for the whole run, taken before anything was listed.
    now: float = field(default_factory=time.time)

    @lazy_property
    def seconds(self) -> float:
        return parse_seconds(self.text)

    def is_recent(self, modified: float) -> bool:
        """Whether a file that was last changed at this time has to wait."""
        if not self.seconds:
            return False
        return -_MOST_AHEAD_SECONDS <= self.now - modified < self.seconds

    def waits(self, path: Location) -> bool:
        """Whether a file has to wait. An absent one doesn't, since reading it will say that it is absent."""
        if not self.seconds:
            return False
        with reaching(path):
            return path.exists() and self.is_recent(fingerprint(path).modified)

    def message(self, path: Location) -> str:
        """Tell the user why a file waits."""
        return f"{path}: it may still be being written, and waits until it has been unchanged for {self.text}"

    def require(self, path: Location) -> None:
        """Raise `UnsettledError` if a file that concerns all items has to wait."""
        if self.waits(path):
            raise UnsettledError(self.message(path))
