"""What the last run saw of its inputs. It only saves time, so one that is missing or damaged is no fault."""

from dataclasses import asdict, dataclass

from patchwell.errors import DatasetError
from patchwell.fs.failures import reading, unless_passing
from patchwell.fs.paths import Location
from patchwell.store.forms import texts, typed
from patchwell.store.records import read_record, write_record

_LAST_RUN = "last_run"


@dataclass(frozen=True)
class LastRun:
    """A version that was up to date with some inputs.

    Attributes:
        version: The version's name.
        inputs: A digest of the options, and of the state of every file that they lead to.
        notes: What a run on those inputs has to tell.
    """

    version: str
    inputs: str
    notes: tuple[str, ...]

    @classmethod
    def read(cls, root: Location) -> "LastRun | None":
        """Return what a dataset has, if anything."""
        with unless_passing(DatasetError), reading(root / _LAST_RUN):
            record = read_record(root / _LAST_RUN)
            return cls(typed(record["version"], str), typed(record["inputs"], str), tuple(texts(record["notes"])))
        return None

    def write(self, root: Location) -> None:
        """Store it in place of any other. The caller holds the dataset's lock."""
        write_record(root / _LAST_RUN, asdict(self))
