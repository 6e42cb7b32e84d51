"""The command where a process or a server matters: its streams, its imports, signals and URLs."""

import importlib.util
import json
import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

import patchwell as pw
from patchwell.config.options import OPTION_FIELDS
from patchwell_flows.cli.simulation import simulate_tomograms
from support.command import call_command
from support.processes import run_command, run_python


@pytest.fixture
def folder(tmp_path):
    simulate_tomograms(tmp_path / "raw", 2, (32, 64, 64))
    return tmp_path


def test_datasets_can_be_named_by_url(folder, bucket):
    assert "-> about 525 kB\n" in call_command("prepare", folder / "raw", f"{bucket}/out", "--dry-run").stdout
    version = pw.prepare(folder / "raw", f"{bucket}/out").version
    said = {
        name: json.loads(call_command(name, f"{bucket}/out", "--json").stdout) for name in ("info", "verify", "prune")
    }
    assert {report["path"] for report in said.values()} == {f"{bucket}/out"}
    assert (said["info"]["version"], said["verify"]["faults"], said["prune"]["parts"]) == (version, [], 0)


def test_help_has_every_option_and_loads_nothing_heavy():
    run = run_python("-X", "importtime", "-m", "patchwell_flows", "prepare", "--help")
    assert all(f"--{name.replace('_', '-')}" in run.stdout for name in OPTION_FIELDS)
    loaded = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numba", "dask", "prefect", "zarr"}


def test_the_list_of_commands_does_not_wait_for_numpy():
    run = run_python("-X", "importtime", "-m", "patchwell_flows", "--help")
    loaded = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert "prepare" in run.stdout
    assert "typer" in loaded
    assert "numpy" not in loaded


def test_a_terminal_shows_a_progress_bar(folder):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "patchwell_flows", "prepare", "raw", "out"]
    shown = b""
    with subprocess.Popen(command, cwd=folder, stdout=terminal, stderr=terminal, env={**os.environ, "TERM": "xterm"}):
        os.close(terminal)
        with suppress(OSError):  # How Linux says that the other end has closed.
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert shown.index(b"Converting") < shown.index(b"100%") < shown.index(b"Prepared out")


def test_text_that_the_locale_cannot_show_fails_nothing(folder):
    pw.prepare(folder / "raw", folder / "out")
    assert run_command("info", folder / "out", env={**os.environ, "PYTHONIOENCODING": "koi8-r"}).returncode == 0


@pytest.fixture
def silent_api():
    """A port of our own that takes no connections."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield {**os.environ, "PREFECT_API_URL": f"http://127.0.0.1:{port.getsockname()[1]}/api"}


def test_an_api_that_is_down_gets_one_message(folder, silent_api, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", silent_api["PREFECT_API_URL"])
    with temporary_settings({PREFECT_API_URL: silent_api["PREFECT_API_URL"]}):
        run = call_command("prepare", folder / "raw", folder / "out")
    assert (run.returncode, len(run.stderr.splitlines())) == (1, 1)
    assert "doesn't answer" in run.stderr


STALLS_WHILE_CONVERTING = """
import signal, time
from patchwell.conversion.converting.blocks import Blocks
# As in a terminal: a background job, such as CI, inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
def stall(*arguments, original=Blocks.of_shard):
    print("converting", flush=True)
    time.sleep(3)
    return original(*arguments)
Blocks.of_shard = stall
import patchwell_flows.__main__
"""


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_an_interrupted_run_takes_its_temporary_server_along(folder, send, number, monkeypatch):
    if number == signal.SIGINT:  # The run's log is where its last state shows.
        monkeypatch.setenv("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "INFO")
    command = [sys.executable, "-c", STALLS_WHILE_CONVERTING, "prepare", folder / "raw", folder / "out", "--prefect"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as run:
        try:
            assert run.stdout.readline().startswith(b"converting")
            send(run.pid, number)
            _, errors = run.communicate(timeout=120)
            assert (run.returncode, b"Traceback" in errors) == (128 + number, False), errors.decode()
            if number == signal.SIGINT:
                assert (b"Finished in state Cancelled" in errors, b"crash" in errors.lower()) == (True, False)
            with pytest.raises(ProcessLookupError):
                os.killpg(run.pid, 0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def beside_an_old_argparse(folder):
    """A PYTHONPATH that has Prefect installed beside an `argparse` of no use, as nnU-Net leaves it."""
    packages = folder / "site-packages"
    packages.mkdir()
    (packages / "prefect").symlink_to(Path(importlib.util.find_spec("prefect").origin).parent)
    (packages / "argparse.py").touch()
    # Like any site-packages, it comes after the standard library.
    position = "sys.path.index(sysconfig.get_path('purelib'))"
    (folder / "sitecustomize.py").write_text(f"import sys, sysconfig; sys.path.insert({position}, {str(packages)!r})")
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def test_the_demo_ignores_a_configured_server_and_an_old_argparse(tmp_path, tmp_path_factory, silent_api):
    python_path = beside_an_old_argparse(tmp_path_factory.mktemp("environment"))
    run = run_command("demo", env={**silent_api, "PYTHONPATH": python_path}, cwd=tmp_path)
    assert (run.returncode, run.stderr) == (0, "")
    assert "not real data" in run.stdout
    assert "2,048 patches" in run.stdout

    # The picks lie on the simulated particles, which are 1.5 std darker than the noise.
    items = list(pw.open(tmp_path / "data/prepared/simulated.zarr"))
    at_picks = [item.read()[0][tuple(item.points.coords.astype(int).T)] / item.stats.std for item in items]
    assert np.concatenate(at_picks).mean() == pytest.approx(-1.5, abs=0.3)
