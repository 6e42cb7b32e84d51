"""`patchwell compile`, in a process of its own so that no other test's kernels count. It shares their cache."""

import subprocess
import sys

import numpy as np

import patchwell as pw
from patchwell.core.compiled import cache_files
from patchwell_flows.cli.simulation import simulate_tomograms
from support.command import call_command
from support.inputs import write_npy


def ordinary_jobs(folder):
    """They have other sizes, types and options than the command's own."""
    picks = simulate_tomograms(folder / "raw", 2, (48, 96, 80), seed=1)
    tomograms = pw.prepare(folder / "raw", folder / "tomograms.zarr", points=picks, radius="4vox")
    for augment in (False, "nnunet", "cryoet"):
        patches = tomograms.patches(40, sampler="balanced", target="sphere", augment=augment, length=64)
        assert len(list(patches.batches(64))) == 1

    values = np.random.default_rng(1).integers(-1000, 1000, (40, 50, 60), np.int16)
    scan = write_npy(folder / "scans/a.npy", values)
    mask = write_npy(folder / "masks/a.npy", (values > 500).astype(np.uint8))
    scans = pw.prepare(scan, folder / "scans.zarr", masks=mask, axes="zyx")
    assert len(list(scans.patches(32, sampler="balanced", augment="nnunet", length=32).batches(2))) == 16


def compile_and_then_work(folder):
    run = call_command("compile")
    assert (run.returncode, run.stderr) == (0, ""), run.stderr
    compiled = cache_files()
    assert f"{len(compiled)} kernels for the processor" in run.stdout
    assert all(file.is_file() for file in compiled)
    ordinary_jobs(folder)
    assert [file.name for file in cache_files()[len(compiled) :]] == []


def test_ordinary_jobs_need_no_kernel_beyond_those_that_it_keeps(tmp_path):
    script = (
        f"import pathlib, runpy, sys; sys.path[:0] = {sys.path!r}; "
        f"runpy.run_path({__file__!r})['compile_and_then_work'](pathlib.Path({str(tmp_path)!r}))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_it_fails_if_nothing_can_be_saved(monkeypatch):
    monkeypatch.setattr("patchwell.core.compiled._cache_files", [None])
    monkeypatch.setattr("patchwell_flows.cli.compiling._tomograms", lambda _: None)
    run = call_command("compile")
    assert run.returncode == 1
    assert "set NUMBA_CACHE_DIR to a writable folder" in run.stderr
