"""The flows, called from Python, by the command and as deployments, all on the server of one `patchwell serve`."""

import base64
import gc
import io
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from contextlib import chdir
from contextvars import copy_context
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image
from prefect import flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter, FlowFilter, LogFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.events.worker import EventsWorker
from prefect.flow_engine import run_flow
from prefect.logging.handlers import APILogWorker
from prefect.settings import (
    PREFECT_API_URL,
    PREFECT_LOGGING_TO_API_BATCH_INTERVAL,
    temporary_settings,
)
from prefect.testing.cli import CycloptsCliRunner

import patchwell as pw
from manual.running import run_page
from patchwell.config.options import OPTION_FIELDS
from patchwell.conversion.converting.blocks import Blocks
from patchwell.errors import BusyError, UnsettledError
from patchwell.reader.verification import verify
from patchwell.store.root import sole_writer
from patchwell_flows import prepare_dataset, verify_dataset
from patchwell_flows.artifacts import Artifacts, _cell
from patchwell_flows.cli.simulation import simulate_tomograms
from patchwell_flows.server.local_server import local_server
from support.command import call_command
from support.datasets import shard_files
from support.inputs import noise, write_mrc
from support.processes import run_command
from support.servers import SECRET_KEY, listens, running, wait_for
from support.serving import assert_stopped, environment, serve

PLACES = 'source = "raw"\noutput = "out"\n'
SECRET_URL = f"s3://me:{SECRET_KEY}@bucket/raw"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("prefect"), "--port", 0) as served:
        yield served


@pytest.fixture
def api(served):
    """Make this process a client of the shared server."""
    with temporary_settings({PREFECT_API_URL: served.api, PREFECT_LOGGING_TO_API_BATCH_INTERVAL: 0.2}):
        yield served.api
        # Nothing may be left to send once the last test has ended the server.
        APILogWorker.drain_all()
        EventsWorker.drain_all()


@pytest.fixture
def raw(tmp_path):
    return simulate_tomograms(tmp_path / "raw", 2, (32, 64, 64)).parent


def latest_run(name="prepare-dataset"):
    with get_client(sync_client=True) as client:
        only = FlowFilter(name={"any_": [name]})
        return client.read_flow_runs(flow_filter=only, sort=FlowRunSort.START_TIME_DESC, limit=1)[0]


def run_here(served, name, **parameters):
    """Run a deployment of `prepare-dataset` in this process, which saves the seconds that a new one takes to start."""
    with get_client(sync_client=True) as client:
        run = client.read_flow_run(served.start(f"prepare-dataset/{name}", "PENDING", **parameters))
    run_flow(prepare_dataset, run, run.parameters, return_type="state")
    return latest_run()


def call_prefect(*arguments):
    """Prefect's own command, also in this process."""
    with warnings.catch_warnings():
        # It leaves its sockets for the end of the process to close.
        warnings.simplefilter("ignore", ResourceWarning)
        result = CycloptsCliRunner().invoke(list(arguments))
        gc.collect()
    return result


def artifacts(run):
    with get_client(sync_client=True) as client:
        found = client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run.id]}))
    return {artifact.key.rpartition("-")[2]: artifact for artifact in found if artifact.key}


def log_with(words, run):
    def log():
        with get_client(sync_client=True) as client:
            text = "\n".join(line.message for line in client.read_logs(LogFilter(flow_run_id={"any_": [run.id]})))
        return words in text and text

    return wait_for(log)


def completed_tasks(run, expected):
    """The server learns of tasks through events, which lag behind."""

    def completed():
        with get_client(sync_client=True) as client:
            return [
                task for task in client.read_task_runs() if task.flow_run_id == run.id and task.state.is_completed()
            ]

    wait_for(lambda: len(completed()) >= expected)
    return [task.name.split("-")[0] for task in sorted(completed(), key=lambda task: task.start_time)]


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


def statuses(run):
    """What a run's table of bad files says of each."""
    return {row["file"].strip("` "): row["status"] for row in json.loads(artifacts(run)["skipped"].data)}


def test_bad_data_fails_the_run_with_its_cause_and_a_table(served, api, raw, tmp_path):
    (raw / "empty.mrc").touch()
    (raw / os.fsdecode(b"caf\xe9.mrc")).touch()
    with pytest.raises(pw.SourceError, match="the file is empty"):
        prepare_dataset(raw, tmp_path / "out")
    run = latest_run()
    assert (run.state.is_failed(), "empty.mrc: the file is empty" in run.state.message) == (True, True)
    assert "\n2 inputs can't be used" in log_with("Finished in state Failed", run)
    assert statuses(run) == {r"caf\udce9.mrc": "new", "empty.mrc": "new"}
    assert (artifacts(run)["progress"].data, artifacts(run)["progress"].description) == (0, "Stopped while converting")

    prepare_dataset(raw, tmp_path / "out", {"on_error": "skip"})
    assert (latest_run().state.name, len(artifacts(latest_run()))) == ("FilesSkipped", 5)
    assert set(statuses(latest_run()).values()) == {"known"}
    wait_for(lambda: len(served.events(tmp_path / "out")) >= 3)
    assert [event["event"] for event in served.events(tmp_path / "out")] == ["bad-file", "bad-file", "published"]


@pytest.fixture
def chat(monkeypatch):
    """The texts that a webhook of our own has been sent."""
    texts = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("CHAT_WEBHOOK", f"http://127.0.0.1:{server.server_port}")
        yield texts
        with get_client(sync_client=True) as client:
            for automation in client.read_automations():
                client.delete_automation(automation.id)
        server.shutdown()


def test_the_manuals_automations_act_once_on_all_that_is_new(served, api, chat, tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    training = served.ask("deployments/", name="gpu", flow_id=served.ask("flows/", name="train")["id"])["id"]
    run_page("docs/how-to/schedules.md")
    run_page("docs/reference/deployments.md")
    output = tmp_path / "tomograms.zarr"
    versions = []

    def run(*tomograms, bad=()):
        for name, spacing in tomograms:
            write_mrc(tmp_path / f"raw/{name}.mrc", noise(rng), spacing)
        for name in bad:
            (tmp_path / f"raw/{name}.mrc").write_bytes(b"")
        versions.append(prepare_dataset("raw", output, {"on_error": "skip"})["version"])
        return latest_run().state.message.partition("; ")[2]

    assert run(("a", 10), ("b", 10), ("c", 10), ("odd", 1), bad="xy") == "2 inputs skipped (2 new); 1 finding (1 new)"
    findings = artifacts(latest_run())["findings"].data
    assert re.search(r"another voxel size.*New.*odd: 1 angstrom, where 10 angstrom", findings, re.DOTALL)
    assert run() == "2 inputs skipped (none new)"
    assert run(("x", 10), bad="z") == "2 inputs skipped (1 new); 1 finding (none new)"
    assert list(statuses(latest_run()).items()) == [("z.mrc", "new"), ("y.mrc", "known")]
    assert run(("odder", 2), bad="x") == "3 inputs skipped (1 new); 1 finding (1 new)"

    def trainings():
        runs = served.ask("flow_runs/filter", deployments={"id": {"any_": [training]}})
        return sorted((run["parameters"]["dataset"], run["parameters"]["version"]) for run in runs)

    def told():
        return sorted(text.removeprefix("tomograms.zarr: ") for text in chat if text.startswith("tomograms.zarr"))

    wait_for(lambda: len(trainings()) >= 3 and len(told()) >= 6)
    assert trainings() == sorted({(str(output), version) for version in versions})
    assert told() == [
        *(f"{tmp_path}/raw/{name}.mrc: the file is empty" for name in "xxyz"),
        "1 item with another voxel size than the rest. New: odd: 1 angstrom, where 10 angstrom is typical",
        "2 items with another voxel size than the rest. New: odder: 2 angstrom, where 10 angstrom is typical",
    ]


def test_many_bad_files_make_few_events(served, api, tmp_path, monkeypatch):
    monkeypatch.setattr("patchwell_flows.news._MOST_BAD_FILE_EVENTS", 2)
    (tmp_path / "raw").mkdir()
    for name in "abcde":
        (tmp_path / f"raw/{name}.mrc").touch()
    with pytest.raises(pw.SourceError):
        prepare_dataset(tmp_path / "raw", tmp_path / "out")
    assert len(statuses(latest_run())) == 5
    wait_for(lambda: len(served.events(tmp_path / "out")) >= 3)
    names = [event["names"] for event in served.events(tmp_path / "out")]
    assert names == [["a.mrc"], ["b.mrc"], ["c.mrc", "d.mrc", "e.mrc"]]


def test_a_run_shows_artifacts_in_which_names_stay_plain_text(api, raw, tmp_path):
    name = "``` ![a](b) <i>|\n# x"
    (raw / f"{name}.mrc").touch()
    report = prepare_dataset(raw, tmp_path / "out", pw.Options(on_error="skip"))
    run = latest_run()
    assert (run.state.name, run.state.is_completed(), report["converted"]) == ("FilesSkipped", True, 2)
    assert run.state.message == f"Published version {report['version']}; 1 input skipped (1 new)"
    assert run.parameters["options"] == {"on_error": "skip"}
    assert "1 bad input skipped" in log_with("Published", run)

    shown = artifacts(run)
    assert shown["progress"].data == 100
    assert Image.open(io.BytesIO(base64.b64decode(shown["preview"].data.partition(",")[2]))).size == (776, 256)
    (summary,) = MarkdownIt().parse(shown["summary"].data)
    assert (summary.type, "2 volumes of 32×64×64" in summary.content, name in summary.content) == ("fence", True, True)
    (row,) = json.loads(shown["skipped"].data)
    (span,) = MarkdownIt().parseInline(row["file"])[0].children
    assert (span.type, name.replace("\n", r"\n") in span.content) == ("code_inline", True)
    assert (row["cause"], shown["skipped"].description) == ("the file is empty", "1 bad input (1 new)")

    assert not prepare_dataset(raw, tmp_path / "out")["published"]
    assert set(artifacts(latest_run())) == {"progress", "summary", "skipped"}
    log_with("Inherited from the dataset's last run: on_error=skip", latest_run())


@given(st.text("ab1 ._-:/()*`#<>&[]\\~|!", min_size=1, max_size=8).filter(lambda text: text.strip() == text))
@settings(max_examples=500)
def test_a_cell_reads_the_same_as_markdown(text):
    _, paragraph, _ = MarkdownIt().parse(_cell(text))
    assert [child.content for child in paragraph.children] == [text]


def test_artifacts_stay_small(api, tmp_path):
    @flow(name="many")
    def many():
        lines = [f"{number} {'x' * 1000 * (number < 200)}" for number in range(300_000)]
        Artifacts(tmp_path).text("summary", lines, "Lines")
        Artifacts(tmp_path).table("skipped", ["file"], [[line] for line in lines], "Files")

    many()
    shown = artifacts(latest_run("many"))
    assert shown["skipped"].description == "Files; the first 100 are shown"
    assert max(len(shown[name].data) for name in ("summary", "skipped")) < 50_000


def test_warnings_reach_the_log_and_a_lost_artifact_fails_nothing(api, raw, tmp_path, monkeypatch):
    def of_shard(*arguments, original=Blocks.of_shard):
        logging.getLogger("patchwell").warning("%d%% from %s", 100, threading.current_thread().name)
        return original(*arguments)

    def refuse(*_, **__):
        raise ConnectionResetError

    monkeypatch.setattr(Blocks, "of_shard", of_shard)
    monkeypatch.setattr("prefect.client.orchestration.SyncPrefectClient.create_artifact", refuse)
    assert prepare_dataset(raw, tmp_path / "out")["published"]
    assert (latest_run().state.name, artifacts(latest_run())) == ("Completed", {})
    assert "100% from patchwell-task" in log_with("The preview artifact is left out", latest_run())


def on_a_schedule(monkeypatch, source, output):
    """The final state's name. Real schedules are tested further down, where each run costs seconds."""
    with monkeypatch.context() as patch:
        for module in ("prepare", "parameters"):
            patch.setattr(f"patchwell_flows.{module}.is_scheduled", lambda: True)
        prepare_dataset(source, output)
    assert latest_run().state.is_completed()
    return latest_run().state.name


def test_a_schedule_waits_where_a_manual_run_fails(api, raw, tmp_path, monkeypatch):
    output = tmp_path / "out"
    assert (on_a_schedule(monkeypatch, raw, output), output.exists()) == ("FilesWaiting", False)
    with pytest.raises(UnsettledError):
        prepare_dataset(raw, output, {"settle": "5min"})

    os.utime(raw / "simulated_1.mrc", (1e9, 1e9))
    assert (on_a_schedule(monkeypatch, raw, output), pw.open(output).ids) == ("FilesWaiting", ["simulated_1"])
    assert latest_run().state.message.endswith("1 input waiting to settle")
    os.utime(raw / "simulated_2.mrc", (1e9, 1e9))
    assert (on_a_schedule(monkeypatch, raw, output), len(pw.open(output))) == ("Completed", 2)
    assert "Inherited" not in log_with("Published", latest_run())

    with sole_writer(output, pw.open(output).version):
        assert on_a_schedule(monkeypatch, raw, output) == "DatasetBusy"
        with pytest.raises(BusyError):
            prepare_dataset(raw, output)
    assert latest_run().state.is_failed()


@pytest.mark.parametrize(
    "secret",
    [{"source": SECRET_URL}, {"source": [{"source": "a", "masks": SECRET_URL}]}, {"options": {"masks": SECRET_URL}}],
)
def test_credentials_never_reach_the_server(api, raw, tmp_path, secret):
    given = {"source": raw, "output": tmp_path / "out", **secret}
    with pytest.raises(pw.OptionError, match="holds a password"):
        prepare_dataset(**given)
    assert SECRET_KEY not in latest_run().model_dump_json() + log_with("holds a password", latest_run())


def test_the_verify_flow_fails_on_damage(api, raw, tmp_path):
    dataset = pw.prepare(raw, tmp_path / "out")
    assert verify_dataset(tmp_path / "out")["faults"] == []
    shard_files(dataset[1])[0].unlink()
    with pytest.raises(pw.DatasetError, match="Damaged items: simulated_2"):
        verify_dataset(tmp_path / "out")
    run = latest_run("verify-dataset")
    assert run.state.is_failed()
    assert json.loads(artifacts(run)["damaged"].data) == [{"item": "simulated_2"}]


def test_the_command_uses_an_api_from_a_profile_or_the_environment(api, raw, tmp_path, monkeypatch):
    (tmp_path / "profiles.toml").write_text(f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{api}"\n')
    run = run_command("prepare", "raw", "out", "--json", env=environment(tmp_path), cwd=tmp_path)
    assert (run.returncode, run.stderr) == (0, "")
    assert json.loads(run.stdout)["version"] == pw.open(tmp_path / "out").version
    assert latest_run().parameters["output"] == "out"
    assert latest_run().state.is_completed()

    monkeypatch.setenv("PREFECT_API_URL", api)
    run = copy_context().run(call_command, "prepare", "absent", "out", cwd=tmp_path)
    assert run.returncode == 1
    assert run.stderr.splitlines()[-1] == f"Error: {tmp_path / 'absent'}: there is no such file or folder"
    assert latest_run().parameters["source"] == "absent"
    assert latest_run().state.is_failed()


@pytest.fixture
def cube(tmp_path, rng):
    """A folder with one volume that has room for one patch of 96, or eight of 48."""
    return write_mrc(tmp_path / "raw/a.mrc", noise(rng, (96, 96, 96))).parent


def test_the_printed_line_runs_and_inherits_the_stored_options(served, api, cube, tmp_path):
    assert urlsplit(served.ui).hostname == "127.0.0.1"
    assert "<html" in httpx.get(served.ui, headers={"Accept": "text/html"}, follow_redirects=True).text
    assert served.ask("admin/settings")["server"]["analytics_enabled"] is False

    pw.prepare(cube, tmp_path / "data.zarr", dtype="float32", patch=8)
    line = re.search(r".*prefect deployment run.*", served.welcome)[0]
    elsewhere = environment(served.home, PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    run = subprocess.run(["sh", "-c", line], env=elsewhere, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout + run.stderr
    dataset = pw.open(tmp_path / "data.zarr")
    assert (len(dataset.patch_index()), dataset[0].dtype) == (1, np.float32)
    assert set(artifacts(latest_run())) == {"progress", "summary", "preview", "findings"}

    # The UI's form is made from the schema, and would send any default in it.
    schema = served.ask("deployments/name/prepare-dataset/manual")["parameter_openapi_schema"]
    fields = schema["properties"]["options"]["anyOf"][0]["properties"]
    assert {name for name, field in fields.items() if "default" not in field} == set(OPTION_FIELDS)


@pytest.mark.parametrize(("where", "option"), [("options", "points"), ("source", "points"), ("options", "annotated")])
def test_a_relative_path_fails_the_run(served, api, cube, tmp_path, where, option):
    given = {"options": {option: "picks.csv"}, "source": [{"source": str(cube), option: "picks.csv"}]}
    run = run_here(served, "manual", **{"source": str(cube), "output": f"{tmp_path}/out", where: given[where]})
    assert (run.state.is_failed(), (tmp_path / "out").exists()) == (True, False)
    assert re.search(f"{option}='picks.csv'.*give an absolute path", run.state.message)


def test_a_deployment_takes_several_sources(served, api, cube, tmp_path):
    (cube / "bad.mrc").touch()
    sources = [str(cube), {"name": "again", "source": str(cube)}]
    run = run_here(served, "manual", source=sources, output=f"{tmp_path}/out", options={"on_error": "skip"})
    assert pw.open(tmp_path / "out").ids == ["again/a", "raw/a"]
    assert statuses(run) == {"again/bad.mrc": "new", "raw/bad.mrc": "new"}


def test_credentials_fail_the_watcher_and_are_taken_out_of_the_run(served, api):
    parameter = f"dataset={SECRET_URL}"
    watcher = call_prefect("deployment", "run", "verify-dataset/manual", "-p", parameter, "--watch")
    assert (watcher.exit_code, "holds a password" in watcher.stdout) == (1, True)
    run = latest_run("verify-dataset")
    assert SECRET_KEY not in run.model_dump_json() + log_with("holds a password", run)


def test_a_schedule_goes_past_a_bad_file_and_a_run_by_hand_says_that_it_does_too(served, api, cube, tmp_path, rng):
    (tmp_path / "scope.toml").write_text(f'{PLACES}schedule = "3s"\ntimezone = "Asia/Tokyo"\nsettle = "0"')
    (cube / "bad.mrc").touch()

    with serve(served.home, tmp_path / "scope.toml", PREFECT_API_URL=served.api) as joined:
        assert joined.ui == served.ui
        assert re.search(r"prepare-dataset/scope +every 3s \(Asia/Tokyo\)", joined.welcome)
        first = wait_for(lambda: served.completed("scope"))[0]
        joined.process.terminate()
        assert_stopped(joined.process)

    assert (first["auto_scheduled"], first["state"]["name"]) == (True, "FilesSkipped")
    assert "bad.mrc" in served.artifacts(first["id"])["skipped"]["data"]
    deployment = served.ask("deployments/name/prepare-dataset/scope")
    assert deployment["parameters"]["options"] == {"on_error": "skip", "settle": "0"}
    assert (deployment["paused"], deployment["concurrency_options"]["collision_strategy"]) == (True, "CANCEL_NEW")

    assert pw.open(tmp_path / "out").ids == ["a"]
    write_mrc(cube / "b.mrc", noise(rng))
    by_hand = run_here(served, "scope")
    assert (by_hand.state.name, pw.open(tmp_path / "out").ids) == ("FilesSkipped", ["a", "b"])
    log_with("Inherited from the deployment's schedule: on_error=skip", by_hand)


def test_a_process_worker_runs_the_shipped_deployments(served, api, cube, tmp_path):
    (tmp_path / "project").mkdir()
    shutil.copy(Path(__file__).parents[2] / "prefect.yaml", tmp_path / "project")
    worker = ["worker", "start", "--pool", "patchwell", "--type", "process", "--install-policy", "never"]
    with running("-m", "prefect", *worker, env=served.environment, cwd=served.home):
        wait_for(lambda: served.ask("work_pools/filter", limit=1))
        with chdir(tmp_path / "project"):
            deployed = call_prefect("deploy", "--all")
        assert deployed.exit_code == 0, deployed.stdout + deployed.stderr
        shutil.rmtree(tmp_path / "project")
        run = served.start("prepare-dataset/pool", source=str(cube), output=f"{tmp_path}/out", options={"patch": 48})
        state = served.ended(run)
        assert state["type"] == "COMPLETED", state
    assert len(pw.open(tmp_path / "out").patch_index()) == 8
    assert served.ask("deployments/name/verify-dataset/pool")["work_pool_name"] == "patchwell"


def start_long_run(served, cube, output):
    """It is converting on return, and would be for minutes. The source is a sparse file."""
    before = pw.prepare(cube, output, compression="zstd")
    np.lib.format.open_memmap(cube / "huge.npy", "w+", np.float64, (1024, 2048, 2048))
    run = served.start("prepare-dataset/manual", source=str(cube), output=str(output), options={"axes": "zyx"})
    wait_for(lambda: served.artifacts(run).get("progress", {}).get("description") == "Converting")
    return run, before


def assert_whole_and_unlocked(cube, output, before):
    assert (pw.open(output).version, verify(output).faults) == (before.version, [])
    (cube / "huge.npy").unlink()
    assert len(pw.prepare(cube, output, patch=48).patch_index()) == 8


def test_a_cancelled_run_leaves_the_dataset_whole_and_unlocked(served, cube, tmp_path):
    run, before = start_long_run(served, cube, tmp_path / "out")
    served.ask(f"flow_runs/{run}/set_state", state={"type": "CANCELLING"})
    assert served.ended(run)["type"] == "CANCELLED"
    # The run says so itself, which it couldn't if it had to be killed.
    wait_for(lambda: "was cancelled" in served.log(run))
    assert "crash" not in served.log(run).lower()
    assert served.artifacts(run)["progress"]["description"] == "Stopped while converting"
    assert_whole_and_unlocked(cube, tmp_path / "out", before)


def test_a_second_local_server_is_refused(served, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(served.home))
    second = local_server(0, is_stopping=lambda: True, on_end=lambda: None)
    with pytest.raises(pw.PatchwellError, match=re.escape(f"PREFECT_API_URL={served.api}")) as refusal, second:
        pass
    assert not isinstance(refusal.value, pw.OptionError)  # So the command exits with 1.


# The last to use the shared server, since it ends it.
def test_ctrl_c_cancels_the_runs_and_leaves_no_process_and_the_history_survives(served, cube, tmp_path):
    run, before = start_long_run(served, cube, tmp_path / "out")
    os.killpg(served.process.pid, signal.SIGINT)
    assert_stopped(served.process)
    assert_whole_and_unlocked(cube, tmp_path / "out", before)

    port = urlsplit(served.ui).port
    with serve(served.home, "--port", port) as again:
        assert again.ended(run)["type"] == "CANCELLED"
        assert "crash" not in again.log(run).lower()
        again.process.kill()
        wait_for(lambda: not listens(port))
