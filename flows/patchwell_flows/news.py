"""Tells new problems from known ones. All of them go into a run's artifacts, and the new ones into events."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from prefect import get_run_logger
from prefect.events import emit_event

from patchwell.core.messages import counted, one_line, shortened, some
from patchwell.fs.paths import StrPath, located
from patchwell.fs.system.names import with_forward_slashes
from patchwell.reader.cache import cache_for
from patchwell.reader.voxel_reader import VoxelReader
from patchwell.report.finding import Finding
from patchwell.report.findings import findings_in
from patchwell.store.versions import Version
from patchwell_flows.artifacts import Artifacts, dataset_key
from patchwell_flows.known_problems import Known, mark, read_known, write_known
from patchwell_flows.logs import warning_on_failure

# Each event may become a message to someone, and a failed copy can spoil thousands of files at once.
_MOST_BAD_FILE_EVENTS = 100
# A problem with more cases than this is remembered as a whole.
_MOST_REMEMBERED = 1000
_MOST_NAMED = 8
_MOST_CHARACTERS = 1000


@dataclass(frozen=True)
class Tally:
    """How many problems of one sort there are, and how many of them are new."""

    count: int = 0
    new: int = 0

    def in_words(self, noun: str, after: str = "") -> str:
        """Say "3 inputs skipped (1 new)"."""
        return f"{counted(self.count, noun)}{after} ({self.new or 'none'} new)"


class News:
    """Announces what the current run has learnt about a dataset. Nothing here can fail the run.

    Example:
        >>> news = News("data.zarr", artifacts)
        >>> news.bad_files(version.skipped, are_all=True)
        >>> news.remember()
    """

    def __init__(self, dataset: StrPath, artifacts: Artifacts) -> None:
        self._path = located(dataset)
        self._key = dataset_key(dataset)
        self._artifacts = artifacts
        # Without the record nothing counts as new, which leaves the announcing to the next run.
        self._recorded: Known | None = None
        with warning_on_failure("Nothing is announced, since the record of known problems can't be read"):
            self._recorded = read_known(f"{self._key}-known")
        self._known = self._recorded or Known()

    def bad_files(self, bad_inputs: Sequence[tuple[str, str]], *, are_all: bool) -> Tally:
        """Post the table of bad inputs, and emit an event for each new bad file.

        Args:
            bad_inputs: The name and the error message of each. The items of one file share a message.
            are_all: Whether the run has read every input, so that a known problem which isn't listed was mended.
        """
        names_by_cause = defaultdict(list)
        for name, cause in bad_inputs:
            names_by_cause[cause].append(name or _file_in(cause))

        known = set(self._known.bad_files)
        marks = set() if are_all else set(known)
        new_causes = {}
        for cause, names in names_by_cause.items():
            # A message may change while its problem stays, and a bad table may come to concern more items.
            name_marks = {mark(_file_in(cause), name) for name in names[:_MOST_REMEMBERED]}
            if self._recorded and mark(cause) not in known and not name_marks <= known:
                new_causes[cause] = names
            marks.update(name_marks, [mark(cause)])
        self._known = replace(self._known, bad_files=sorted(marks))

        rows = [(name, cause) for cause, names in names_by_cause.items() for name in names]
        rows.sort(key=lambda row: row[1] not in new_causes)
        tally = Tally(count=len({name for name, _ in rows}), new=len(set().union(*new_causes.values())))
        if rows:
            table = [(name, "new" if cause in new_causes else "known", _without(name, cause)) for name, cause in rows]
            self._artifacts.table("skipped", ["file", "status", "cause"], table, tally.in_words("bad input"))
        elif known and are_all:
            # Otherwise the dataset's latest table would go on showing what was mended.
            self._artifacts.text("skipped", ["No file is bad any more."], "No bad input")
        self._emit_bad_files(new_causes)
        return tally

    def findings(self, version: Version) -> Tally:
        """Post a version's findings, and emit an event for each that has new cases. A version is searched once."""
        if version.name == self._known.checked_version:
            return Tally()
        with warning_on_failure("The findings are left out"):
            reader = VoxelReader(max_mapped=0, cache=cache_for(version.root, None, None))
            findings = findings_in(version, reader)
            new_cases = [self._new_cases(finding) for finding in findings]
            tally = Tally(count=len(findings), new=sum(map(bool, new_cases)))
            self._artifacts.findings(findings, new_cases, tally.in_words("finding") if findings else "No findings")
            for finding, positions in zip(findings, new_cases, strict=True):
                if positions:
                    self._emit_finding(finding, positions, version)
            marks = {case_mark for finding in findings for case_mark in _marks_of(finding)}
            self._known = replace(self._known, checked_version=version.name, findings=sorted(marks))
            return tally
        return Tally()

    def version(self, version: Version) -> None:
        """Emit an event for a version, unless one was. So a version is announced even if its own run was killed."""
        if not self._recorded or version.name == self._known.version:
            return
        message = f"Published version {version.name}, with {counted(version.size, 'item')}"
        self._emit("published", message, version=version.name, items=version.size)
        self._known = replace(self._known, version=version.name)

    def remember(self) -> None:
        """Record what is now known, for the next run."""
        if self._recorded and self._known != self._recorded:
            with warning_on_failure("The next run may announce the same again"):
                write_known(f"{self._key}-known", self._known)

    def _new_cases(self, finding: Finding) -> list[int]:
        """Return the positions of the cases that the last version didn't have."""
        known = set(self._known.findings)
        if not self._recorded or mark(finding.kind) in known:
            return []
        return [
            position for position, subject in enumerate(finding.subjects) if mark(finding.kind, subject) not in known
        ]

    def _emit_bad_files(self, names_by_cause: dict[str, list[str]]) -> None:
        causes = list(names_by_cause)
        for cause in causes[:_MOST_BAD_FILE_EVENTS]:
            self._emit("bad-file", cause, names=_first(names_by_cause[cause]))
        rest = [names_by_cause[cause][0] for cause in causes[_MOST_BAD_FILE_EVENTS:]]
        if rest:
            self._emit("bad-file", f"{len(rest):,} more can't be used: {some(rest)}", names=_first(rest))

    def _emit_finding(self, finding: Finding, positions: Sequence[int], version: Version) -> None:
        named = positions[:_MOST_NAMED]
        cases = "; ".join(map(finding.describe, named))
        if len(positions) > len(named):
            cases += f"; and {len(positions) - len(named):,} more"
        message = f"{finding.title}. New: {cases}"
        get_run_logger().warning(_bounded(message))
        names = _first([finding.subjects[position] for position in named])
        self._emit("finding", message, names=names, kind=finding.kind, advice=finding.advice, version=version.name)

    def _emit(self, name: str, message: str, **details: Any) -> None:
        resource = {
            "prefect.resource.id": f"patchwell.dataset.{self._key}",
            "prefect.resource.name": one_line(self._path.name),
        }
        payload = {"dataset": one_line(str(self._path)), "message": _bounded(message), **details}
        emit_event(f"patchwell.dataset.{name}", resource, payload=payload)


def _file_in(message: str) -> str:
    """An error message starts with the file that it is about."""
    return message.partition(": ")[0]


def _without(name: str, message: str) -> str:
    """Take the path off a message if it is that of `name`, since a table has no room to say it twice."""
    file, _, cause = message.partition(": ")
    is_own = file == name or with_forward_slashes(file).endswith(f"/{name}")
    return cause if is_own and cause else message


def _marks_of(finding: Finding) -> list[str]:
    if finding.count > _MOST_REMEMBERED:
        return [mark(finding.kind)]
    return [mark(finding.kind, subject) for subject in finding.subjects]


def _first(names: Sequence[str]) -> list[str]:
    return [_bounded(name) for name in names[:_MOST_NAMED]]


def _bounded(text: str) -> str:
    return shortened(one_line(text), _MOST_CHARACTERS)
