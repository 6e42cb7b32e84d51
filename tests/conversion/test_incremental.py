"""Runs over a folder that files keep arriving in."""

import errno
import itertools
import json
import os
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import patchwell as pw
from patchwell.config.options import parse_options
from patchwell.conversion.converting.convert import convert
from patchwell.conversion.dry_run import preview
from patchwell.conversion.planning.plan import plan
from patchwell.conversion.run import Stages
from patchwell.errors import UnsettledError
from patchwell.formats.arrays.raw import RawArray
from support.datasets import snapshot
from support.dicom import write_series
from support.inputs import noise, write_mrc, write_ome_zarr, write_picture

SHAPE = (6, 8, 10)


def age(path, seconds=3600):
    moment = time.time() - seconds
    for one in (path, *path.rglob("*")):
        os.utime(one, (moment, moment))


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


class Facility:
    def __init__(self, top, rng):
        self.top, self.rng, self.raw, self.out = top / "in", rng, top / "in/raw", top / "out.zarr"

    def add(self, name, kind="cell", settled=True):
        files = {
            "image": write_mrc(self.raw / f"{name}.mrc", noise(self.rng, SHAPE)),
            "masks": write_mrc(self.top / f"masks/{name}_mask.mrc", self.rng.integers(0, 2, SHAPE, np.int8)),
            "paired": write_mrc(self.top / f"paired/{name}.mrc", noise(self.rng, SHAPE)),
            "points": write_text(
                self.top / f"points/{name}.csv", f"x,y,z,class\n{self.rng.integers(1, 9)},2,3,{kind}\n"
            ),
        }
        for file in files.values() if settled else ():
            age(file)
        return files

    def options(self, *labels, **options):
        return parse_options({"settle": "5min", **{name: self.top / name for name in labels}, **options})

    def run(self, *labels, **options):
        return Stages().run(self.raw, self.out, self.options(*labels, **options))

    def plan(self, *labels, **options):
        return plan(self.raw, self.out, self.options(*labels, **options))


@pytest.fixture
def site(tmp_path, rng):
    site = Facility(tmp_path, rng)
    site.add("a")
    site.add("b")
    return site


def test_a_new_file_waits_whatever_its_length(site):
    first = site.run("masks", "points")
    files = site.add("c", settled=False)
    data = {file: file.read_bytes() for file in files.values()}
    for sixths in (0, 1, 3, 6):
        for file, content in data.items():
            file.write_bytes(content[: sixths * len(content) // 6])
        dry = preview(site.plan(), 10)
        assert ("c.mrc" in dry.waiting, dry.faults, dry.refusal, dry.to_convert) == (True, [], None, 0)
        outcome = site.run()
        assert (outcome.published, outcome.version.name, outcome.version.skipped) == (False, first.version.name, [])
        assert "c.mrc" in outcome.waiting
        assert any("still being written" in note and "c.mrc" in note for note in outcome.notes)

    for file in data:
        age(file)
    outcome = site.run()
    assert (outcome.converted, outcome.waiting, outcome.version.ids) == (1, (), ("a", "b", "c"))


def test_a_stored_item_stays_as_it_is_while_any_of_its_files_waits(site):
    first = site.run("masks", "paired", "points", radius="cell=2vox")
    for kind, length in itertools.product(["image", "masks", "paired", "points"], [None, 7]):
        for name in "bc":
            file = site.add(name, kind="wall")[kind]
            file.write_bytes(file.read_bytes()[:length])
        outcome = site.run(remove_missing=True)
        assert (outcome.published, outcome.converted, outcome.version.name) == (False, 0, first.version.name), kind
        assert [Path(name).stem for name in outcome.waiting] == ["b", "c"], kind


def test_a_missing_mask_is_bad_even_while_another_waits(site):
    site.add("c")["masks"].unlink()
    site.add("d")["masks"].touch()
    outcome = site.run("masks", on_error="skip")
    assert ([name for name, _ in outcome.version.skipped], outcome.waiting) == (["c"], ("d",))


def write_slices(folder, volume):
    for number, plane in enumerate(volume):
        write_picture(folder / f"{number}.png", plane.astype(np.uint8))


@pytest.mark.parametrize("as_mask", [False, True])
@pytest.mark.parametrize("write", [write_slices, write_series, write_ome_zarr])
def test_a_folder_waits_for_its_newest_file(tmp_path, rng, write, as_mask):
    site = Facility(tmp_path, rng)
    for name in "ab":
        for folder in (site.raw, site.top / "masks"):
            write(folder / name, rng.integers(0, 2, SHAPE, np.int16))
    age(site.top)
    max(snapshot(site.top / ("masks/b" if as_mask else "raw/b"))).touch()
    outcome = site.run("masks", axes="zyx")
    assert (outcome.version.ids, outcome.version.skipped) == (("a",), [])
    assert [name[0] for name in outcome.waiting] == ["b"]
    age(site.top)
    assert site.run().version.ids == ("a", "b")


@pytest.mark.parametrize(("seconds", "waits"), [(400, False), (200, True), (-3600, True), (-2 * 86400, False)])
def test_which_dates_wait(site, seconds, waits):
    age(site.raw / "b.mrc", seconds)
    assert [fault.name for fault in site.plan().faults] == ["b.mrc"] * waits
    assert not site.plan(settle=0).faults


@pytest.mark.parametrize(
    ("option", "file", "text"),
    [
        ("labels", "labels.csv", "id,label\na,x\nb,y\n"),
        ("classes", "names.txt", "background\ncell\n"),
        ("points", "all.csv", "tomogram,x,y,z\na,1,2,3\n"),
        ("points", "tables/all.csv", "tomogram,x,y,z\na,1,2,3\nb,1,2,3\n"),
        ("points", "tables/all.csv", ""),
    ],
)
def test_a_table_for_all_items_holds_back_the_run(site, option, file, text):
    write_text(site.top / file, text)
    with pytest.raises(UnsettledError, match=re.escape(str(site.top / file))):
        site.run("points", **{option: site.top / Path(file).parts[0]})
    assert not site.out.exists()


def test_a_run_with_only_waiting_files_is_unsettled(site):
    age(site.raw, 0)
    with pytest.raises(UnsettledError, match="5min"):
        site.run()
    age(write_text(site.raw / "bad.mrc", "no tomogram"))
    with pytest.raises(UnsettledError):
        site.run(on_error="skip")
    assert not site.out.exists()


def test_a_file_that_changes_during_conversion_waits(site):
    def disturbed(planned, progress):
        site.add("b", settled=False)
        return convert(planned, progress)

    outcome = Stages(convert=disturbed).run(site.raw, site.out, site.options())
    assert (outcome.version.ids, outcome.waiting, outcome.version.skipped) == (("a",), ("b",), [])


def test_no_voxels_are_read_or_written_unless_they_change(site, monkeypatch):
    site.run("masks", "paired", "points")
    before = snapshot(site.out / "parts")
    monkeypatch.delattr(RawArray, "read")
    assert not site.run().published
    age(write_text(site.top / "points/a.csv", "x,y,z,class\n1,1,1,cell\n2,2,2,cell\n"))
    for options in ({}, {"patch": 4}, {"folds": 2}):
        outcome = site.run(**options)
        assert (outcome.published, outcome.converted) == (True, 0)
    assert len(pw.open(site.out)["a"].points) == 2
    assert snapshot(site.out / "parts") == before


def test_folds_and_class_ids_hold_as_items_arrive(site):
    before = site.run("points", folds=2).version
    for name, kind in (("0", "axon"), ("aa", "bud"), ("c", "axon")):
        site.add(name, kind)
        outcome = site.run()
        after = outcome.version
        assert outcome.converted == 1
        assert after.classes[: len(before.classes)] == before.classes
        assert set(zip(before.ids, before.folds, strict=True)) < set(zip(after.ids, after.folds, strict=True))
        before = after
    assert list(before.classes) == ["background", "cell", "axon", "bud"]


@pytest.mark.parametrize("lost", ["raw", "masks", "paired", "points", "labels.csv"])
def test_a_lost_mount_changes_nothing(site, lost):
    age(write_text(site.top / "labels.csv", "id,label\na,x\nb,y\n"))
    site.run("masks", "paired", "points", labels=site.top / "labels.csv")
    before, path = snapshot(site.out), site.top / lost
    path.rename(site.top / "away")
    for leave_empty in (lambda: None, path.touch if path.suffix else path.mkdir):
        leave_empty()
        with pytest.raises(pw.SourceError, match=lost):
            site.run(remove_missing=True, on_error="skip", settle=0)
    assert snapshot(site.out) == before


def test_a_layout_that_loses_its_picks_keeps_them_until_told(tmp_path, rng):
    top, out = tmp_path / "czii", tmp_path / "out.zarr"
    write_ome_zarr(top / "static/ExperimentRuns/TS_1/VoxelSpacing10.000/denoised.zarr", noise(rng, SHAPE))
    picks = {"pickable_object_name": "ribosome", "points": [{"location": {"x": 20, "y": 30, "z": 10}}]}
    write_text(top / "overlay/ExperimentRuns/TS_1/Picks/ribosome.json", json.dumps(picks))
    pw.prepare(top, out)
    shutil.rmtree(top / "overlay")
    for options in ({"remove_missing": True}, {"subset": "train"}):
        with pytest.raises(pw.SourceError, match="points=none"):
            pw.prepare(top, out, **options)
    assert len(pw.open(out)[0].points) == 1
    assert pw.prepare(top, out, points=None)[0].points is None


@pytest.mark.parametrize(("number", "passing"), [(errno.ESTALE, True), (errno.EACCES, False)])
@pytest.mark.parametrize("victim", ["raw", "raw/b.mrc", "masks/b_mask.mrc", "points/b.csv", "labels.csv"])
def test_a_fault_says_whether_to_try_again(site, monkeypatch, victim, number, passing):
    def failing(call):
        def attempt(path, *arguments, **more):
            if path == site.top / victim:
                raise OSError(number, os.strerror(number))
            return call(path, *arguments, **more)

        return attempt

    age(write_text(site.top / "labels.csv", "id,label\na,x\nb,y\n"))
    monkeypatch.setattr(Path, "open", failing(Path.open))
    monkeypatch.setattr("builtins.open", failing(open))
    monkeypatch.setattr(os, "scandir", failing(os.scandir))
    try:
        fault = site.plan("masks", "points", labels=site.top / "labels.csv").faults[0]
    except pw.SourceError as error:
        fault = error
    monkeypatch.undo()
    assert fault.passing == passing
    assert os.strerror(number) in str(fault)


@pytest.mark.parametrize(("option", "header"), [("labels", "id,label\n"), ("points", "tomogram,x,y,z\n")])
def test_a_table_that_lost_its_rows_changes_nothing(site, option, header):
    rows = "a,x\nb,y\n" if option == "labels" else "a,1,2,3\nb,1,2,3\n"
    first = site.run(**{option: write_text(site.top / "all.csv", header + rows)}, settle=0)
    write_text(site.top / "all.csv", header)
    with pytest.raises(pw.SourceError, match=r"all\.csv"):
        site.run(on_error="skip", remove_missing=True, settle=0)
    assert pw.open(site.out).version == first.version.name
