"""The command, as a process."""

import json
import os
import pty
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

import patchwell as pw
from making import run_command, run_python
from patchwell.tools.simulate import simulate_tomograms


@pytest.fixture
def folder(tmp_path):
    simulate_tomograms(tmp_path / "raw", 2, (32, 64, 64))
    return tmp_path


def test_prepare_sums_up_and_prints_code_that_runs(folder):
    run = run_command("prepare", "raw", "my set.zarr", "--points", "raw/picks.csv", "--patch", "16,32,32", cwd=folder)
    assert (run.returncode, run.stderr) == (0, "")
    summary, code = run.stdout.split("Stream it:")
    worst = max(item.error for item in pw.open(folder / "my set.zarr"))
    for fact in ("2 volumes of 32×64×64", "1.05 MB -> 525 kB (50%)", "uint16", f"{worst:.2g} std", "large 2, small 4"):
        assert fact in summary
    assert run_python("-c", textwrap.dedent(code), cwd=folder).stdout == "(16, 1, 16, 32, 32)\n"

    # From elsewhere, the stored options still lead to the same picks.
    assert "is up to date" in run_command("prepare", folder / "raw", folder / "my set.zarr").stdout
    report = json.loads(run_command("prepare", "raw", "my set.zarr", "--points", "none", "--json", cwd=folder).stdout)
    assert (report["points"], report["converted"], report["published"], report["patch"]) == ({}, 0, True, [16, 32, 32])


def test_info(folder):
    (folder / "raw/simulated_2.mrc").rename(folder / "raw/\x1b[31m[red].mrc")
    dataset = pw.prepare(folder / "raw", folder / "out")
    text = run_command("info", folder / "out").stdout
    for fact in (dataset.version, "simulated_1", "10 angstrom", f"std {dataset.stats.std[0]:.6g}", r"\x1b[31m[red]"):
        assert fact in text
    assert run_command("info", folder / "out", env={**os.environ, "PYTHONIOENCODING": "koi8-r"}).returncode == 0
    summary = json.loads(run_command("info", folder / "out", "--json").stdout)
    assert summary["mean"] == dataset.stats.mean.tolist()
    assert [item["zarr_path"] for item in summary["items"]] == [item.zarr_path for item in dataset]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("prepare cut.mrc out", 1, "cut.mrc: it is cut short"),
        ("prepare empty.tif out", 1, "empty.tif: the file is empty"),
        ("prepare raw/picks.csv out", 1, "picks.csv: it is not of a format"),
        ("prepare absent out", 1, "absent: there is no such file"),
        ("prepare raw/simulated_1.mrc raw", 1, "raw: it holds something other"),
        ("prepare raw cut.mrc/out", 1, "out: it can't be written"),
        ("prepare raw out --patch big", 2, "patch='big'"),
        ("prepare raw out --patch 8,8", 2, "the items are 3D"),
        ("prepare s3://bucket/raw out", 2, "must be a local path"),
        ("info ~nobody-at-all/out", 1, "no such dataset"),
        ("info raw", 1, "raw: it is not a Patchwell dataset"),
    ],
)
def test_a_fault_gets_one_message(folder, arguments, status, message):
    (folder / "cut.mrc").write_bytes((folder / "raw/simulated_1.mrc").read_bytes()[:9999])
    (folder / "empty.tif").touch()
    run = run_command(*arguments.split(), cwd=folder)
    assert (run.returncode, run.stdout, len(run.stderr.splitlines())) == (status, "", 1)
    assert message in run.stderr
    assert not (folder / "out").exists()


def test_an_unknown_flag_gets_a_suggestion():
    run = run_command("prepare", "raw", "out", "--max-eror", "1")
    assert run.returncode == 2
    assert "--max-error" in run.stderr
    assert "Traceback" not in run.stderr


def test_help_has_every_option_and_loads_nothing_heavy():
    run = run_python("-X", "importtime", "-m", "patchwell_flows", "prepare", "--help")
    assert all(f"--{name.replace('_', '-')}" in run.stdout for name in pw.Options.model_fields)
    loaded = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numba", "dask", "prefect", "zarr"}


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
