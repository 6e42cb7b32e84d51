"""The `prepare-dataset` flow: the library's four stages as Prefect tasks, with plain Dask inside them."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.utilities.annotations import quote

from patchwell.build.plan import Plan, plan
from patchwell.build.run import Stages
from patchwell.build.workers import Progress
from patchwell.errors import PatchwellError
from patchwell.options import Options
from patchwell.paths import StrPath
from patchwell_flows.report import report_of

# What loading Prefect adds to the resident size.
_PREFECT_BYTES = 150_000_000

# Flow parameters are stored on the server, so a caller's progress bar has to come in this way.
progress_listener: ContextVar[Progress | None] = ContextVar("progress_listener", default=None)


def _as_task(name: str, stage: Callable[..., Any]) -> Callable[..., Any]:
    # The dataset itself records finished work, so Prefect has nothing to cache or persist.
    run = task(name=name, cache_policy=NO_CACHE, persist_result=False)(stage)
    # Unquoted, a plan would be searched for futures item by item.
    return lambda *arguments: run(*map(quote, arguments))


def _plan_beside_prefect(source: StrPath, output: StrPath, options: Options) -> Plan:
    return plan(source, output, options, reserved=_PREFECT_BYTES)


_TASKS = Stages(**{name: _as_task(name, stage) for name, stage in vars(Stages(plan=_plan_beside_prefect)).items()})


@flow(name="prepare-dataset", persist_result=False)
def prepare_dataset(source: str | Path, output: str | Path, options: Options | None = None) -> dict[str, Any]:
    """Convert the file, folder or glob `source` into the dataset `output`.

    Returns what `patchwell prepare --json` prints.
    """
    outcome = _TASKS.run(source, output, options or Options(), progress_listener.get())
    log = get_run_logger()
    for note in outcome.notes:
        log.warning(note)
    log.info("%s version %s", "Published" if outcome.published else "Up to date at", outcome.version.name)
    return report_of(outcome)


def _without_traceback(record: logging.LogRecord) -> bool:
    """Patchwell's own errors say all there is to say."""
    if record.exc_info and isinstance(record.exc_info[1], PatchwellError):
        record.exc_info = None
    return True


for _logger in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_logger).addFilter(_without_traceback)
