"""Prefect servers on loopback, which live just as long as the process that starts them."""

import operator
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import tenacity

from patchwell.errors import PatchwellError
from patchwell.fs.open_files import exclusive_lock
from patchwell.fs.system.processes import parents_listener, start_shielded, wait_until_input_closes
from patchwell_flows.server.settings import prefect_home

_HOST = "127.0.0.1"
_DEFAULT_PORT = 4200
_POLL_SECONDS = 0.1
_STOP_SECONDS = 20
_TEMPORARY = "--temporary"


@contextmanager
def local_server(port: int | None, *, is_stopping: Callable[[], bool], on_end: Callable[[], None]) -> Iterator[str]:
    """Run the server of `patchwell serve`, which has a UI and keeps its history. Yield its address once it answers.

    Args:
        port: The port to listen on. With None it is Prefect's default one, or any if that is taken.
        is_stopping: Tells whether the user has asked to stop, which ends the wait for an answer.
        on_end: Is called from another thread when the server has ended, for whatever reason.

    Raises:
        PatchwellError: Another local server is running, the port can't be used, or the server didn't start.
    """
    home = prefect_home().absolute() / "patchwell"
    home.mkdir(parents=True, exist_ok=True)
    log = home / "server.log"
    with ExitStack() as stack:
        address_file = stack.enter_context(_locked_address_file(home / "address"))
        with _listen(port) as listener:
            port = int(listener.getsockname()[1])
            address = f"http://{_HOST}:{port}"
            address_file.truncate(0)
            address_file.write(address)
            address_file.flush()
            # It inherits the lock, which so lasts as long as the server does even if we are killed.
            lock = address_file.fileno()
            server = _start(listener, _lasting_settings(home, address), log, folder=home, inherits=[lock])
        stack.callback(_stop, server)
        if not _comes_up(server, port, is_stopping):
            raise PatchwellError(f"the local Prefect server didn't start; {log} says why")
        threading.Thread(target=_watch, args=(server, on_end), daemon=True).start()
        yield address


@contextmanager
def temporary_server() -> Iterator[None]:
    """Give the flows that run inside a server without a UI or schedules, on the database of the user's profile.

    Prefect would start one by itself. But that one dies of Ctrl-C before the flow has reported its end, and it puts
    site-packages ahead of the standard library, so the old `argparse` that nnU-Net installs keeps it from starting.

    Raises:
        PatchwellError: The server didn't start.
    """
    with ExitStack() as stack:
        # On Windows, a server that was killed may hold its log a moment longer.
        scratch = TemporaryDirectory(prefix="patchwell-server-", ignore_cleanup_errors=True)
        log = Path(stack.enter_context(scratch)) / "server.log"
        with _listen(0) as listener:
            port = int(listener.getsockname()[1])
            server = _start(listener, {}, log, arguments=[_TEMPORARY])
        # Until it is up it doesn't watch its input, and there is nothing that it would have to record.
        with ExitStack() as starting:
            starting.callback(server.wait)
            starting.callback(server.kill)
            # These take seconds, which the server needs too.
            from prefect.events.worker import EventsWorker
            from prefect.logging.handlers import APILogWorker
            from prefect.settings import PREFECT_API_URL, temporary_settings

            if not _comes_up(server, port, is_stopping=lambda: False):
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise PatchwellError(f"the temporary Prefect server didn't start: {last_line}")
            starting.pop_all()
        stack.callback(_stop, server)
        # What is still queued must go out while there is a server to take it.
        stack.callback(EventsWorker.drain_all)
        stack.callback(APILogWorker.drain_all)
        stack.enter_context(temporary_settings({PREFECT_API_URL: f"http://{_HOST}:{port}/api"}))
        yield


@contextmanager
def _locked_address_file(path: Path) -> Iterator[IO[str]]:
    """Open the file that holds the server's address. Its lock keeps a second server off the same database."""
    with path.open("a+") as file, ExitStack() as stack:
        try:
            stack.enter_context(exclusive_lock(file))
        except BlockingIOError:
            raise PatchwellError(
                f"another `patchwell serve` is running; to join it, set PREFECT_API_URL={path.read_text()}/api"
            ) from None
        yield file


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((_HOST, _DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        # Python adds the address to the cause. `os.strerror` doesn't know the numbers of Windows' sockets.
        cause = str(error.strerror).partition(" (while")[0]
        raise PatchwellError(f"port {port} can't be used ({cause}); choose another with --port") from None


def _lasting_settings(home: Path, address: str) -> dict[str, str]:
    return {
        "PREFECT_HOME": str(home),
        "PREFECT_API_URL": f"{address}/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # By default the UI is unpacked into the installation, which may be read-only.
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": address,
        # Without these, `--watch` shows that a run failed but not why.
        "PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED": "true",
        "PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED": "true",
    }


def _start(
    listener: socket.socket,
    settings: Mapping[str, str],
    log_file: Path,
    *,
    arguments: Sequence[str] = (),
    folder: Path | None = None,
    inherits: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Run this module as the server. `inherits` has the open files that it keeps besides the listener."""
    environment = {**os.environ, **settings, "DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
    command = [sys.executable, "-P", "-m", __name__, *arguments]
    # It must outlive a signal to the whole group, to record how the runs ended.
    with log_file.open("wb") as log:
        streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        return start_shielded(command, listener, inherits, env=environment, cwd=folder, **streams)


def _comes_up(server: subprocess.Popen[bytes], port: int, is_stopping: Callable[[], bool]) -> bool:
    """Wait until the server answers or the user asks to stop. Return False if the server ends first."""
    poll = tenacity.Retrying(retry=tenacity.retry_if_result(operator.not_), wait=tenacity.wait_fixed(_POLL_SECONDS))
    poll(lambda: is_stopping() or _answers(port) or server.poll() is not None)
    return server.poll() is None


def _answers(port: int) -> bool:
    connection = HTTPConnection(_HOST, port, timeout=1)
    try:
        connection.request("GET", "/api/health")
        # A server that asks for a password is up too.
        return connection.getresponse().status < 500
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def _watch(server: subprocess.Popen[bytes], on_end: Callable[[], None]) -> None:
    server.wait()
    on_end()


def _stop(server: subprocess.Popen[bytes]) -> None:
    """Ask the server to end by closing its input, and kill it if it doesn't."""
    if server.stdin:
        server.stdin.close()
    try:
        server.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()


def _serve_until_input_closes(listener: socket.socket, is_temporary: bool) -> None:
    """Be the server. The input is a pipe from the parent, so it closes however the parent ends."""
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=is_temporary, final=True)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=3)
    server = uvicorn.Server(config)

    def stop_with_parent() -> None:
        wait_until_input_closes()
        server.should_exit = True

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([listener])


if __name__ == "__main__":
    _serve_until_input_closes(parents_listener(), is_temporary=_TEMPORARY in sys.argv)
