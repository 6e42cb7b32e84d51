"""A rerun that has nothing to do opens no source, and yet misses no change."""

import os
import shutil

import h5py
import numpy as np
import pytest

import patchwell as pw
from patchwell.config.options import parse_options
from patchwell.conversion import unchanged
from patchwell.conversion.planning.plan import plan
from patchwell.conversion.run import Stages
from patchwell.fs import system
from patchwell.store.parts.part import mark_part
from patchwell.store.pruning import Pruned


class Job:
    """A folder of images with a table of labels beside it, and whether the last run on it had to plan."""

    def __init__(self, folder):
        self.images = folder / "images"
        self.table = folder / "labels.csv"
        self.output = folder / "out.zarr"
        self.has_planned = False
        (self.images / "deep").mkdir(parents=True)
        for number, name in enumerate(["a", "b", "deep/c"]):
            np.save(self.images / f"{name}.npy", np.arange(64).reshape(8, 8) + number)
        (self.images / "other.xyz").write_text("It is worth a note.")
        self.table.write_text("id,label\na,cat\nb,dog\nc,cat\n")

    def run(self, **options):
        self.has_planned = False
        return Stages(plan=self._plan).run(self.images, self.output, parse_options(options))

    def _plan(self, *arguments):
        self.has_planned = True
        return plan(*arguments)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(unchanged, "_LEAST_FILES", 0)
    monkeypatch.setattr(unchanged, "_TICK_SECONDS", -60)
    job = Job(tmp_path)
    job.first = job.run(labels=str(job.table))
    return job


def test_it_ends_as_a_run_that_plans(job):
    quick = job.run()
    assert not job.has_planned
    shutil.rmtree(job.output / "last_run")
    planned = job.run()
    assert job.has_planned
    assert any("other.xyz" in note for note in quick.notes)
    assert vars(quick) | {"version": quick.version.name} == vars(planned) | {"version": planned.version.name}
    job.run(labels=str(job.table))
    assert not job.has_planned


def swap_labels_behind_the_old_time(job):
    status = job.table.stat()
    touched = system.change_time(job.table)
    while system.change_time(job.table) == touched:
        job.table.write_text("id,label\na,dog\nb,cat\nc,cat\n")
    os.utime(job.table, ns=(status.st_atime_ns, status.st_mtime_ns))


def shard_of(job):
    return next(job.output.glob("parts/*/0/c.*"))


CHANGES = {
    "rewritten": lambda job: np.save(job.images / "deep/c.npy", np.eye(9)),
    "added": lambda job: np.save(job.images / "deep/d.npy", np.eye(8)),
    "labels": swap_labels_behind_the_old_time,
    "lost shard": lambda job: shard_of(job).unlink(),
    "marked part": lambda job: mark_part(job.output, next(job.output.glob("parts/pack-*")).name, damaged=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_published(job, change):
    CHANGES[change](job)
    assert job.run().published
    pw.verify(job.output)


def test_a_lost_file_and_a_new_option_are_noticed(job):
    assert job.run(patch=4).published
    (job.images / "a.npy").unlink()
    assert any("without a source" in note for note in job.run().notes)
    assert job.run(remove_missing=True).version.size == 2
    job.run()
    assert not any("dropped" in note for note in job.run().notes)


def test_a_bad_input_is_tried_every_time(job):
    (job.images / "bad.npy").write_text("no array")
    for _ in range(3):
        assert job.run(on_error="skip").version.skipped
        assert job.has_planned


def test_a_damaged_record_is_written_anew(job):
    (job.output / "last_run/zarr.json").write_text("{")
    assert not job.run().published
    job.run()
    assert not job.has_planned


def test_files_that_were_just_written_are_not_trusted(job, monkeypatch):
    monkeypatch.setattr(unchanged, "_TICK_SECONDS", 3600)
    job.run()
    assert job.has_planned


def test_files_that_may_lead_elsewhere_are_opened(job):
    with h5py.File(job.images / "d.h5", "w") as file:
        file["image"] = np.eye(8)
    for _ in range(3):
        job.run()
        assert job.has_planned


def test_it_still_prunes(job, monkeypatch):
    job.run(patch=4)
    job.run()
    pruned = []
    prune = "patchwell.conversion.run.prune_dataset"
    monkeypatch.setattr(prune, lambda version, *_, **__: pruned.append(version.name) or Pruned("", 0, 0, 0, []))
    outcome = job.run()
    assert not job.has_planned
    assert pruned == [outcome.version.name]
