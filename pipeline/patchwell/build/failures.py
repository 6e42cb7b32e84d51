"""What went wrong with an item while it was converted."""

from dataclasses import dataclass

from patchwell.errors import SourceError
from patchwell.sources.opening import Fault


@dataclass(frozen=True, slots=True)
class Failure:
    """Kept in place of the error, whose traceback would keep voxels alive. The flags are as in `Fault`."""

    message: str
    passing: bool = False
    waits: bool = False

    @classmethod
    def of(cls, error: SourceError) -> "Failure":
        return cls(str(error), error.passing)

    def as_error(self) -> SourceError:
        return SourceError(self.message, passing=self.passing)

    def as_fault(self, item: str) -> Fault:
        return Fault(item, self.message, self.passing, self.waits)


# By the item's position.
Failures = dict[int, Failure]
