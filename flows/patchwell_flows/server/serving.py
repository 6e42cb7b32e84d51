"""`patchwell serve`: run the deployments' flows until told to stop."""

import asyncio
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path

import httpx
from prefect.runner import Runner
from prefect.settings import PREFECT_API_URL, PREFECT_UI_URL, get_current_settings, temporary_settings

from patchwell.config.recipes import Recipe
from patchwell.errors import OptionError, PatchwellError, printable
from patchwell.fs.system import names
from patchwell.fs.system.processes import STOP_SIGNALS, shield_children
from patchwell_flows.display import aligned
from patchwell_flows.server.deployments import MANUAL, Offer, offers
from patchwell_flows.server.local_server import local_server
from patchwell_flows.server.settings import check_reachable, without_password

# A server of our own has no rate limit to respect.
_LOCAL_POLL_SECONDS = 1.0


@dataclass
class _StopFlags:
    """The reasons to stop. They are plain attributes, since a signal handler can't safely take an event's lock."""

    asked: bool = False
    server_ended: bool = False

    def on_signal(self, *_: object) -> None:
        self.asked = True

    def on_server_end(self) -> None:
        self.server_ended = True


def serve(recipes: Mapping[Path, Recipe], *, api: str | None, port: int | None, say: Callable[[str], None]) -> None:
    """Serve the deployments. It returns after Ctrl-C or SIGTERM, once every process has ended.

    Args:
        recipes: The recipes to offer besides the manual deployments, by their files.
        api: The configured Prefect API. With None, a local server is started.
        port: The local server's port, if the user chose one.
        say: Prints a message for the user.

    Raises:
        OptionError: A recipe can't be served, or both `api` and `port` are given.
        PatchwellError: The server can't be reached or started, or it failed while serving.
    """
    offered = offers(recipes)
    if api:
        if port is not None:
            raise OptionError("--port is for the local server, but a Prefect API is configured; unset PREFECT_API_URL")
        check_reachable()

    stop = _StopFlags()
    for signal_number in STOP_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # One that is ignored, as under nohup, stays so.
            signal.signal(signal_number, stop.on_signal)

    def welcome() -> None:
        say(_welcome_text(offered, is_configured=bool(api)))

    with ExitStack() as stack:
        if not api:
            say("Starting a local Prefect server, since no API is configured.")
            server = local_server(port, is_stopping=lambda: stop.asked, on_end=stop.on_server_end)
            address = stack.enter_context(server)
            stack.enter_context(temporary_settings({PREFECT_API_URL: f"{address}/api", PREFECT_UI_URL: address}))
        if stop.asked:
            return

        # Nothing is prefetched, since a run that was fetched early would hold its deployment's one slot while it waits.
        runner = Runner("patchwell", query_seconds=None if api else _LOCAL_POLL_SECONDS, prefetch_seconds=0)
        # Ctrl-C must not crash the runs, so that the runner can cancel them in order.
        with ThreadPoolExecutor(1, initializer=shield_children) as thread:
            serving = _run_until_stopped(runner, offered, stop, on_ready=welcome)
            served = thread.submit(copy_context().run, asyncio.run, serving)
            while not served.done():  # On Windows, no signal is handled during a wait.
                wait([served], timeout=0.1)
            try:
                served.result()
            except Exception as error:
                if not stop.server_ended:
                    raise PatchwellError(f"serving stopped: {_cause(error)}") from error
        if stop.server_ended:
            raise PatchwellError("the local Prefect server ended; patchwell/server.log in PREFECT_HOME may say why")


async def _run_until_stopped(
    runner: Runner, offered: Sequence[Offer], stop: _StopFlags, on_ready: Callable[[], None]
) -> None:
    for offer in offered:
        await runner.aadd_deployment(offer.deployment)
    on_ready()
    running = asyncio.create_task(runner.start())
    while not running.done():
        await asyncio.wait([running], timeout=0.1)
        if (stop.asked or stop.server_ended) and runner.started:
            # Pausing the schedules takes a server.
            runner.pause_on_shutdown = not stop.server_ended
            await runner.astop()
    await running


def _cause(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return _cause(error.exceptions[0])
    if isinstance(error, httpx.HTTPStatusError):  # Its own text has the URL, with any password.
        return f"the Prefect API answered {error.response.status_code} {error.response.text:.500}"
    return f"{type(error).__name__}: {error}"


def _welcome_text(offered: Sequence[Offer], is_configured: bool) -> str:
    """Say where the UI is, what is served, and how to start a run."""
    settings = get_current_settings()
    api = without_password(str(settings.api.url))
    # Another terminal has the profile, but not this one's environment.
    api_is_in_profile = is_configured and "PREFECT_API_URL" not in os.environ
    command = _example_command()
    if not api_is_in_profile:
        command = names.with_variable(command, "PREFECT_API_URL", api)
    lines = [
        f"Prefect UI: {without_password(settings.ui_url or api)}",
        "Serving:",
        *aligned([(offer.deployment.full_name, offer.when) for offer in offered]),
        f"Start a run from another terminal{', in PowerShell' if names.IS_WINDOWS else ''}:",
        f"  {command}",
        "Ctrl-C stops serving.",
    ]
    return printable("\n".join(lines))


def _example_command() -> str:
    """Return a command that starts a run. A POSIX shell and PowerShell read its quotes and `$PWD` alike."""
    parameters = '-p "source=$PWD/raw" -p "output=$PWD/data.zarr"'
    # The PowerShell that comes with Windows drops the double quotes within an argument, and JSON needs them.
    if not names.IS_WINDOWS:
        parameters += """ -p options='{"patch": 96}'"""
    return f"prefect deployment run prepare-dataset/{MANUAL} {parameters} --watch"
