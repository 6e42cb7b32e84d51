"""A rerun that has nothing to do opens no source, and yet misses no change."""

import json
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
from patchwell.store.parts.folders import mark_part
from patchwell.store.pruning import Pruned
from support.systems import needs_links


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

    def run_until_quick(self, **options):
        """Run with these options, and check that the run after the next one no longer plans."""
        self.run(**options)
        planned = self.run()
        quick = self.run()
        assert not self.has_planned
        assert (quick.version.name, quick.notes) == (planned.version.name, planned.notes)

    def _plan(self, *arguments):
        self.has_planned = True
        return plan(*arguments)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(unchanged, "_LEAST_FILES", 0)
    monkeypatch.setattr(unchanged, "_TICK_SECONDS", 0)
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


def write_masks(folder, names=("a", "b", "deep/c"), ending=""):
    for name in names:
        path = folder / f"{name}{ending}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.eye(8, dtype=np.uint8))


@pytest.mark.parametrize(
    ("option", "folder", "glob"),
    [("masks", "drawn", ""), ("paired", "drawn", ""), ("masks", "drawn", "**/*.npy"), ("masks", "images/masks", "")],
)
def test_a_changed_partner_is_published(job, tmp_path, option, folder, glob):
    write_masks(tmp_path / folder)
    job.run_until_quick(**{option: str(tmp_path / folder / glob)})
    np.save(tmp_path / folder / "deep/c.npy", np.tri(8, dtype=np.uint8))
    assert job.run().converted == 1


def test_a_change_to_what_is_annotated_is_published(job, tmp_path):
    write_masks(tmp_path / "masks")
    write_masks(tmp_path / "slabs")
    job.run_until_quick(masks=str(tmp_path / "masks"), annotated=str(tmp_path / "slabs"))
    np.save(tmp_path / "slabs/a.npy", np.tri(8, dtype=np.uint8))
    assert job.run().converted == 1


def test_a_changed_list_of_points_is_published(job, tmp_path):
    picks = tmp_path / "picks.csv"
    picks.write_text("id,x,y\na,1,2\n")
    job.run_until_quick(points={"spot": str(picks)})
    picks.write_text("id,x,y\na,3,2\n")
    assert job.run().published


def test_a_changed_file_of_classes_is_published(job, tmp_path):
    names = tmp_path / "names.txt"
    names.write_text("cat\ndog\n")
    job.table.write_text("id,label\na,0\nb,1\nc,0\n")
    job.run_until_quick(classes=str(names))
    names.write_text("lion\nwolf\n")
    assert "lion" in job.run().version.label_classes


def test_the_data_beside_a_named_header_counts(job, tmp_path):
    folder = tmp_path / "drawn"
    folder.mkdir()
    header = "NRRD0004\ntype: uint8\ndimension: 2\nsizes: 8 8\nencoding: raw\ndata file: a.raw\n"
    (folder / "a.nhdr").write_text(header)
    np.eye(8, dtype=np.uint8).tofile(folder / "a.raw")
    job.run_until_quick(masks=str(folder / "a.nhdr"), missing_masks="unlabelled")
    np.tri(8, dtype=np.uint8).tofile(folder / "a.raw")
    assert job.run().converted == 1


def test_a_layout_s_description_counts(job, tmp_path):
    def describe(channel):
        content = {"channel_names": {"0": channel}, "labels": {"background": 0, "liver": 1}, "file_ending": ".npy"}
        (job.images / "dataset.json").write_text(json.dumps(content))

    job.images = tmp_path / "Dataset001"
    job.output = tmp_path / "other.zarr"
    write_masks(job.images / "imagesTr", "ab", ending="_0000")
    write_masks(job.images / "labelsTr", "ab")
    describe("T1")
    job.run_until_quick()
    describe("T2")
    assert job.run().published


def test_a_file_that_only_the_last_run_saw_is_missed(job):
    def plan_with_visitor(*arguments):
        np.save(job.images / "visitor.npy", np.eye(8))
        return plan(*arguments)

    (job.images / "other.xyz").unlink()
    shutil.rmtree(job.output)
    Stages(plan=plan_with_visitor).run(job.images, job.output, parse_options({}))
    (job.images / "visitor.npy").unlink()
    assert any("without a source" in note for note in job.run().notes)


@needs_links
def test_a_link_that_leads_elsewhere_now_is_followed(job, tmp_path):
    np.save(tmp_path / "first.npy", np.eye(8))
    np.save(tmp_path / "second.npy", np.tri(8))
    link = tmp_path / "latest.npy"
    link.symlink_to(tmp_path / "first.npy")
    (job.images / "a.npy").unlink()
    (job.images / "a.npy").symlink_to(link)
    job.run_until_quick()
    link.unlink()
    link.symlink_to(tmp_path / "second.npy")
    assert job.run().converted == 1


def test_nothing_that_has_yet_to_settle_is_trusted(job):
    assert unchanged.survey(job.images, job.output, parse_options({}))
    assert not unchanged.survey(job.images, job.output, parse_options({"settle": "1h"}))


def test_a_new_package_is_noticed(job, tmp_path, monkeypatch):
    (tmp_path / "site/decoder-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "site/decoder-1.0.dist-info/METADATA").write_text("Name: decoder\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    job.run()
    assert job.has_planned
