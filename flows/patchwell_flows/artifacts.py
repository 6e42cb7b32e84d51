"""The artifacts that a run shows in Prefect's UI. One that can't be posted costs a warning, never the run."""

import hashlib
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from typing import cast
from uuid import UUID

from prefect import artifacts

import patchwell as pw
from patchwell.core.messages import one_line, shortened
from patchwell.core.progress import ProgressCallback
from patchwell.errors import printable
from patchwell.fs.paths import StrPath, located
from patchwell.report.figures.drawing import data_url
from patchwell.report.finding import MOST_CASES, Finding
from patchwell.stream.items.base_item import figure_of
from patchwell_flows.logs import warning_on_failure

_MOST_ROWS = 100
_MOST_LINES = 80
_MOST_CHARACTERS = 400
_PREVIEW_SIDE = 256
_PROGRESS_SECONDS = 2.0
# Any unusual character, the start of a list, an underscore that may start emphasis, or what is made into a link.
_MAY_BE_MARKUP = re.compile(r"[^\w .,:;/()'=%×…-]|^[ -]|^\d+[.)]( |$)|(?<![^\W_])_|://|(?i:www\.)")


@dataclass(frozen=True)
class _Progress:
    percent: float
    stage: str


def dataset_key(dataset: StrPath) -> str:
    """Return the name by which the server knows a dataset. It has only the characters that an artifact's key may."""
    path = located(dataset)
    words = re.findall("[a-z0-9]+", path.name.lower()[:40])
    digest = hashlib.sha256(ascii(str(path)).encode()).hexdigest()
    return "-".join([*words, digest[:6]])


class Artifacts:
    """Posts the artifacts of the current flow run.

    Their keys are made from the dataset's path, so that the UI lists each dataset's history.
    """

    def __init__(self, dataset: StrPath) -> None:
        self._prefix = dataset_key(dataset)

    def text(self, name: str, lines: Sequence[str], description: str) -> None:
        """Post lines of plain text. A description is Markdown, so it must hold no text from users' files."""
        with _warning_on_failure(name):
            artifacts.create_markdown_artifact(_code_block(lines), self._key(name), description)

    def table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[str]], description: str) -> None:
        """Post the first rows of a table, unless it is empty."""
        if not rows:
            return
        with _warning_on_failure(name):
            shown = [dict(zip(columns, map(_cell, row), strict=True)) for row in rows[:_MOST_ROWS]]
            if len(rows) > len(shown):
                description += f"; the first {len(shown)} are shown"
            artifacts.create_table_artifact(shown, self._key(name), description)

    def findings(self, findings: Sequence[Finding], new_cases: Sequence[Sequence[int]], description: str) -> None:
        """Post a version's findings. `new_cases` has, for each, the positions of the cases that are new."""
        with _warning_on_failure("findings"):
            text = "\n\n".join(map(_finding_section, findings, new_cases)) or "Nothing stands out."
            artifacts.create_markdown_artifact(text, self._key("findings"), description)

    def preview(self, path: str, version: str) -> None:
        """Post slices of a version's last item, which is the newest where files are numbered."""
        with _warning_on_failure("preview"):
            dataset = pw.open(path, version, io="read")
            item = dataset[len(dataset) - 1]
            url = data_url(figure_of(item, _PREVIEW_SIDE).image)
            artifacts.create_image_artifact(url, self._key("preview"), _code_span(item.id))

    @contextmanager
    def progress(self, first_stage: str) -> Iterator[ProgressCallback]:
        """Show a progress bar, and yield the function that moves it.

        A thread of its own posts the latest state, so that a slow server holds up no work.
        """
        latest = _Progress(0.0, first_stage)
        ended = threading.Event()

        def update(stage: str, done: int, total: int) -> None:
            nonlocal latest
            fraction = min(done / max(total, 1), 1)
            latest = _Progress(100 * fraction, stage)

        def post() -> None:
            with _warning_on_failure("progress"):
                posted = latest
                bar = artifacts.create_progress_artifact(posted.percent, self._key("progress"), posted.stage)
                while not ended.wait(_PROGRESS_SECONDS) or posted != latest:
                    if posted != latest:
                        posted = latest
                        artifacts.update_progress_artifact(cast(UUID, bar), posted.percent, posted.stage)

        poster = threading.Thread(target=copy_context().run, args=(post,), daemon=True)
        poster.start()
        try:
            yield update
            latest = _Progress(100.0, "Done")
        except BaseException:
            # A stage may have read all its input before it failed, and a full bar would look like success.
            latest = _Progress(0.0, f"Stopped while {latest.stage.lower()}")
            raise
        finally:
            ended.set()
            poster.join(5 * _PROGRESS_SECONDS)

    def _key(self, name: str) -> str:
        return f"{self._prefix}-{name}"


def _warning_on_failure(name: str) -> AbstractContextManager[None]:
    return warning_on_failure(f"The {name} artifact is left out")


def _finding_section(finding: Finding, new_positions: Sequence[int]) -> str:
    """Return Markdown for one finding, with its new cases first. Only the cases hold text from users' files."""
    new = set(new_positions)
    shown = sorted(range(finding.count), key=lambda position: position not in new)[:MOST_CASES]
    lines = [f"### {finding.title}", ""]
    for position in shown:
        lead_in = "**New:** " if position in new else ""
        lines.append(f"- {lead_in}{_code_span(finding.describe(position))}")
    if finding.count > len(shown):
        lines.append(f"- and {finding.count - len(shown):,} more")
    return "\n".join([*lines, "", finding.advice])


def _cell(text: str) -> str:
    """Return a table's cell. Prefect's older UI reads it as Markdown, and the newer would show a code span's ticks."""
    shown = shortened(one_line(text), _MOST_CHARACTERS)
    return _code_span(text) if _MAY_BE_MARKUP.search(shown) else shown


def _code_span(text: str) -> str:
    """Return inline Markdown that shows text from a user's files literally, at a bounded length."""
    shown = shortened(one_line(text), _MOST_CHARACTERS)
    fence = _fence_for(shown, shortest=1)
    return f"{fence} {shown} {fence}"


def _code_block(texts: Sequence[str]) -> str:
    """Return a block of Markdown that shows text from a user's files literally, at a bounded size."""
    lines = printable("\n".join(texts)).split("\n")
    shown = [shortened(line, _MOST_CHARACTERS) for line in lines[:_MOST_LINES]]
    if len(lines) > _MOST_LINES:
        shown.append(f"and {len(lines) - _MOST_LINES:,} more lines")
    body = "\n".join(shown)
    fence = _fence_for(body, shortest=3)
    return f"{fence}text\n{body}\n{fence}"


def _fence_for(text: str, shortest: int) -> str:
    """Return more backticks than `text` has in a row, so that nothing in it can close the fence."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest_run + 1)
