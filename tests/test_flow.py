"""The flow, against a real Prefect server on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.sorting import FlowRunSort
from prefect.settings import get_current_settings
from prefect.testing.utilities import prefect_test_harness

import patchwell as pw
from making import run_command
from patchwell.tools.simulate import simulate_tomograms
from patchwell_flows import prepare_dataset


@pytest.fixture(scope="module")
def api():
    with prefect_test_harness(server_startup_timeout=180):
        yield get_current_settings().api.url


@pytest.fixture
def raw(tmp_path):
    return simulate_tomograms(tmp_path / "raw", 2, (32, 64, 64)).parent


def latest_run():
    with get_client(sync_client=True) as client:
        run = client.read_flow_runs(sort=FlowRunSort.START_TIME_DESC, limit=1)[0]
        assert client.read_flow(run.flow_id).name == "prepare-dataset"
        return run


def completed_tasks(run, expected):
    """The server learns of tasks through events, which lag behind."""
    deadline = time.monotonic() + 60
    with get_client(sync_client=True) as client:
        while True:
            tasks = [one for one in client.read_task_runs() if one.flow_run_id == run.id and one.state.is_completed()]
            if len(tasks) >= expected or time.monotonic() > deadline:
                return [one.name.split("-")[0] for one in sorted(tasks, key=lambda one: one.start_time)]
            time.sleep(0.2)


def test_the_flow_runs_four_tasks_and_equals_a_direct_run(api, raw, tmp_path):
    options = {"patch": 16, "points": str(raw / "picks.csv")}
    report = prepare_dataset(str(raw), str(tmp_path / "flow"), options)
    assert completed_tasks(latest_run(), 4) == ["plan", "convert", "index", "publish"]

    made, direct = pw.open(tmp_path / "flow"), pw.prepare(raw, tmp_path / "direct", **options)
    assert (report["version"], report["converted"]) == (made.version, 2)
    np.testing.assert_array_equal(made.patch_index(), direct.patch_index())
    np.testing.assert_array_equal([item.read() for item in made], [item.read() for item in direct])

    for unmentioned in (None, {}, pw.Options(patch=16)):
        assert not prepare_dataset(raw, tmp_path / "flow", unmentioned)["published"]


def test_bad_data_fails_the_run_with_its_cause(api, raw, tmp_path):
    (raw / "empty.mrc").touch()
    with pytest.raises(pw.SourceError, match="the file is empty"):
        prepare_dataset(raw, tmp_path / "out")
    state = latest_run().state
    assert state.is_failed()
    assert "empty.mrc: the file is empty" in state.message


@pytest.mark.parametrize("configured_by", ["environment", "profile"])
def test_the_command_uses_a_configured_api(api, raw, tmp_path, configured_by):
    (tmp_path / "profiles.toml").write_text(f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{api}"\n')
    setting = {"PREFECT_API_URL": api} if configured_by == "environment" else {"PREFECT_HOME": str(tmp_path)}
    # Under pytest, Prefect would ignore the profile.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")} | setting
    run = run_command("prepare", "raw", "out", "--json", env=environment, cwd=tmp_path)
    assert (run.returncode, run.stderr) == (0, "")
    assert json.loads(run.stdout)["version"] == pw.open(tmp_path / "out").version
    assert latest_run().parameters["output"] == "out"
    assert latest_run().state.is_completed()

    run = run_command("prepare", "absent", "out", env=environment, cwd=tmp_path)
    assert (run.returncode, run.stderr) == (1, f"Error: {tmp_path / 'absent'}: there is no such file or folder\n")
    assert latest_run().state.is_failed()


@pytest.fixture
def silent_api():
    """A port of our own that takes no connections."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield {**os.environ, "PREFECT_API_URL": f"http://127.0.0.1:{port.getsockname()[1]}/api"}


def test_an_api_that_is_down_gets_one_message(raw, tmp_path, silent_api):
    run = run_command("prepare", raw, tmp_path / "out", env=silent_api)
    assert (run.returncode, len(run.stderr.splitlines())) == (1, 1)
    assert "doesn't answer" in run.stderr


STALLS_WHILE_CONVERTING = """
import signal, time, patchwell.build.imaging as imaging
# As in a terminal: a background job, such as CI, inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
def stall(*_):
    print("converting", flush=True)
    time.sleep(3)
    return survey_shard(*_)
survey_shard, imaging.survey_shard = imaging.survey_shard, stall
import patchwell_flows.__main__
"""


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_an_interrupted_run_takes_its_temporary_server_along(raw, tmp_path, send, number):
    command = [sys.executable, "-c", STALLS_WHILE_CONVERTING, "prepare", raw, tmp_path / "out", "--prefect"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as run:
        try:
            assert run.stdout.readline().startswith(b"converting")
            send(run.pid, number)
            _, errors = run.communicate(timeout=120)
            assert (run.returncode, b"Traceback" in errors) == (128 + number, False)
            with pytest.raises(ProcessLookupError):
                os.killpg(run.pid, 0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def test_the_demo_needs_no_server_and_ignores_a_configured_one(tmp_path, silent_api):
    run = run_command("demo", env=silent_api, cwd=tmp_path)
    assert (run.returncode, run.stderr) == (0, "")
    assert "not real data" in run.stdout
    assert "2,048 patches" in run.stdout

    # The picks lie on the simulated particles, which are 1.5 std darker than the noise.
    items = list(pw.open(tmp_path / "data/prepared/simulated.zarr"))
    at_picks = [item.read()[0][tuple(item.points.coords.astype(int).T)] / item.stats.std for item in items]
    assert np.concatenate(at_picks).mean() == pytest.approx(-1.5, abs=0.3)
