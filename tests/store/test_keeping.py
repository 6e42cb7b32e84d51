"""Verifying, pruning, the lock, retries, and readers during an update."""

import errno
import json
import os
import shutil
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

import patchwell as pw
from patchwell.api import prune
from patchwell.errors import BusyError
from patchwell.fs import files
from patchwell.reader.verification import verify
from patchwell.store import pruning, publishing
from patchwell.store.parts import shards
from patchwell.store.root import sole_writer
from support.datasets import shard_files, snapshot
from support.inputs import noise, write_mrc, write_npy


@pytest.fixture
def raw(tmp_path, rng):
    for name in "abc":
        write_mrc(tmp_path / "raw" / f"{name}.mrc", noise(rng, (8, 16, 16)))
    return tmp_path / "raw"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def wait_days(monkeypatch):
    """Moves the clock that versions are dated and expired by."""
    passed = []

    class Clock(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(sum(passed))

    for module in (pruning, publishing):
        monkeypatch.setattr(module, "datetime", Clock)
    return passed.append


def flip(path, at):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def parts_of(dataset):
    return {item.id: Path(item.zarr_path).name for item in dataset}


def names_in(folder):
    return {path.name for path in folder.iterdir() if path.is_dir()}


@pytest.mark.parametrize("kind", ["volume", "pack"])
def test_a_flipped_byte_in_any_file_is_found(tmp_path, out, rng, kind):
    values = noise(rng, (2, 8, 8))
    masks = write_npy(tmp_path / "masks.npy", (values > 0).astype(np.uint8))
    dataset = pw.prepare(
        write_npy(tmp_path / "a.npy", values), out, axes="zyx" if kind == "volume" else "nyx", masks=masks
    )
    before = snapshot(out)
    assert (verify(out).faults, snapshot(out)) == ([], before)

    checked = [path for path in sorted(before) if len(path.relative_to(out).parts) > 2]
    assert len(checked) > 50
    for path in checked:
        flip(path, at := int(rng.integers(path.stat().st_size)))
        if path == out / "versions" / dataset.version / "zarr.json":
            try:
                assert verify(out).faults
            except pw.DatasetError as error:
                assert "damaged" in str(error)  # noqa: PT017
        else:
            verdict = verify(out)
            assert verdict.faults, path
            assert verdict.damaged_items == (dataset.ids if "parts" in path.relative_to(out).parts[:1] else [])
        flip(path, at)
    assert verify(out).faults == []


def test_the_next_run_rebuilds_just_the_damaged_items(raw, out):
    first = pw.prepare(raw, out)
    values = [item.read() for item in first]
    flip(shard_files(first["b"])[0], 100)
    assert pw.prepare(raw, out).version == first.version

    verdict = verify(out)
    assert (verdict.damaged_items, verdict.parts) == (["b"], 3)
    assert verdict.bytes == sum(shard.stat().st_size for item in first for shard in shard_files(item))
    assert "checksum doesn't match" in verdict.faults[0]
    second = pw.prepare(raw, out)
    assert [name for name, part in parts_of(second).items() if part != parts_of(first)[name]] == ["b"]
    np.testing.assert_array_equal([item.read() for item in second], values)
    assert (verify(out).faults, verify(out).notes) == ([], ["1 damaged part that the current version doesn't use"])

    del first  # On Windows, its open shards would be spared.
    prune(out, "0")
    assert (verify(out).notes, names_in(out / "damaged")) == ([], set())


def test_damage_is_not_adopted_from_an_older_part_that_shares_the_shard(tmp_path, out, rng):
    source, mask = write_mrc(tmp_path / "a.mrc", noise(rng)), np.zeros((20, 30, 40), np.int8)
    for plane in range(2):
        mask[plane] = 1
        dataset = pw.prepare(source, out, masks=write_mrc(tmp_path / f"mask{plane}.mrc", mask))
    values = dataset[0].read()
    flip(shard_files(dataset[0])[0], 100)
    assert verify(out).damaged_items == ["a"]
    np.testing.assert_array_equal(pw.prepare(source, out)[0].read(), values)


def test_a_part_that_was_copied_back_is_used_again(raw, out):
    first = pw.prepare(raw, out)
    for damaged in (["a"], []):
        flip(shard_files(first["a"])[0], 100)
        assert verify(out).damaged_items == damaged
    assert pw.prepare(raw, out).version == first.version


@pytest.mark.parametrize("damage", [Path.unlink, lambda shard: shutil.rmtree(shard.parent.parent)])
def test_what_is_missing_is_damage(raw, out, damage):
    damage(shard_files(pw.prepare(raw, out)["c"])[0])
    assert verify(out).damaged_items == ["c"]
    pw.prepare(raw, out)
    assert verify(out).faults == []


def test_keep_counts_from_when_a_version_was_replaced(raw, out, rng, wait_days):
    first = pw.prepare(raw, out, keep="10d")
    held, old_part = pw.open(out), parts_of(first)["a"]
    wait_days(100)
    write_mrc(raw / "a.mrc", noise(rng, (8, 16, 16)))
    second = pw.prepare(raw, out)
    wait_days(9)
    third = pw.prepare(raw, out, patch=4)
    assert (prune(out).versions, pw.open(out, first.version)["a"].read().shape) == (0, (1, 8, 16, 16))

    wait_days(2)
    assert pw.prepare(raw, out).version == third.version
    assert names_in(out / "versions") == {second.version, third.version}
    assert names_in(out / "parts") == set(parts_of(third).values()) != {old_part}
    for late in (lambda: held["a"].read(), lambda: pw.open(out, first.version)):
        with pytest.raises(pw.DatasetError, match="`keep`"):
            late()

    size = sum(len(data) for data, _ in snapshot(out).values())
    pruned = prune(out, "1d")
    assert (pruned.versions, pruned.parts) == (1, 0)
    assert pruned.freed_bytes == size - sum(len(data) for data, _ in snapshot(out).values())
    assert verify(out).faults == []


def test_a_version_that_was_never_published_replaces_none(raw, out, wait_days, monkeypatch):
    first = pw.prepare(raw, out, keep="10d")
    with monkeypatch.context() as patch:
        patch.setattr(publishing, "set_current_version", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            pw.prepare(raw, out, patch=2)
    wait_days(20)
    second = pw.prepare(raw, out, patch=4)
    assert first.version in names_in(out / "versions")
    wait_days(11)
    prune(out)
    assert names_in(out / "versions") == {second.version}


def test_pruning_spares_what_a_failed_run_finished(raw, out, rng):
    pw.prepare(raw, out)
    write_mrc(raw / "d.mrc", noise(rng, (8, 16, 16)))
    (raw / "empty.mrc").touch()
    with pytest.raises(pw.SourceError):
        pw.prepare(raw, out)
    (spared,) = (out / "parts").glob("d-*")
    assert prune(out, "1h").parts == 0
    os.utime(spared / "record/zarr.json", (time.time() - 7200,) * 2)
    assert (prune(out, "1h").parts, spared.exists()) == (1, False)


def test_no_part_goes_while_a_kept_version_cannot_say_what_it_needs(raw, out, rng):
    first = pw.prepare(raw, out)
    parts = set(parts_of(first).values())
    flip(out / "versions" / first.version / "image/parts/c.0", 0)
    write_mrc(raw / "a.mrc", noise(rng, (8, 16, 16)))
    pw.prepare(raw, out, remove_missing=True)
    assert "can't be read" in prune(out).notes[0]
    assert parts < names_in(out / "parts")


def test_a_published_part_whose_record_is_lost_keeps_its_voxels(raw, out):
    item = pw.prepare(raw, out)["a"]
    values, record = item.read(), Path(item.zarr_path, "record/zarr.json")
    record.rename(backup := out.with_name("backup"))
    (raw / "a.mrc").unlink()
    prune(out, "0")
    with pytest.raises(pw.DatasetError, match=r"its source a\.mrc is gone"):
        pw.prepare(raw, out)
    backup.rename(record)
    np.testing.assert_array_equal(pw.open(out)["a"].read(), values)


def test_what_a_listing_left_out_is_not_taken_for_unfinished(raw, out, monkeypatch):
    first, second = pw.prepare(raw, out), pw.prepare(raw, out, dtype="keep")
    monkeypatch.setattr(files, "children_holding", lambda *_: set())
    prune(out)
    for version in (first.version, second.version):
        assert pw.open(out, version)["a"].read().any()


def test_a_passing_fault_is_not_taken_for_damaged_tables(raw, out, monkeypatch):
    first, read_file, faults = pw.prepare(raw, out, folds=2), files.read_file, [OSError(errno.EIO, "Input/output")]

    def faulty(path):
        if faults and path.parent.name == first.version:
            raise faults.pop()
        return read_file(path)

    monkeypatch.setattr(files, "read_file", faulty)
    monkeypatch.setattr("patchwell.conversion.run._RETRY_SECONDS", (0,))
    assert (pw.prepare(raw, out, remove_missing=True).version, faults) == (first.version, [])


def test_a_second_writer_is_told_and_a_reader_is_not_held_up(raw, out):
    dataset = pw.prepare(raw, out)
    with sole_writer(out, dataset.version):
        for write in (lambda: pw.prepare(raw, out), lambda: prune(out)):
            with pytest.raises(BusyError, match="another run is writing it"):
                write()
        assert (verify(out).faults, pw.open(out).ids) == ([], ["a", "b", "c"])


@pytest.mark.parametrize("axes", ["zyx", "nyx"])
def test_a_reader_sees_one_version_throughout_updates(tmp_path, out, rng, axes):
    def update(count):
        for name in range(count):
            write_npy(tmp_path / "raw" / f"{name}.npy", noise(rng, (8, 16, 16)) * count)
        return pw.prepare(tmp_path / "raw", out, axes=axes)

    def stream(dataset):
        return dataset.patches(8, sampler="grid", normalize="dataset").batches(2, threads=0)

    expected = [batch["image"] for batch in stream(update(3))]
    reader, seen = pw.open(out), []
    for step, batch in enumerate(stream(reader)):
        seen.append(batch["image"])
        if step < 3:
            assert update(4 + step).version != reader.version
    np.testing.assert_array_equal(seen, expected)


@pytest.mark.parametrize(
    ("number", "failures", "attempts"), [(errno.EIO, 2, 3), (errno.ESTALE, 9, 4), (errno.EACCES, 9, 1)]
)
def test_only_passing_faults_are_tried_again(raw, out, monkeypatch, caplog, number, failures, attempts):
    calls, new_file = [], shards.new_file

    def faulty(path):
        calls.append(path.parent.parent.name[0])
        if calls[-1] == "c" and calls.count("c") <= failures:
            raise OSError(number, os.strerror(number))
        return new_file(path)

    monkeypatch.setattr(shards, "new_file", faulty)
    monkeypatch.setattr("patchwell.conversion.run._RETRY_SECONDS", (0, 0, 0))
    if failures < attempts:
        assert pw.prepare(raw, out, workers=1).ids == ["a", "b", "c"]
    else:
        with pytest.raises(pw.DatasetError, match=os.strerror(number)):
            pw.prepare(raw, out, workers=1)
    assert calls == ["a", "b", *"c" * attempts]
    assert caplog.text.count("Trying again") == attempts - 1


def test_a_newer_format_is_refused_by_everything_and_left_alone(raw, out):
    pw.prepare(raw, out)
    root = json.loads((out / "zarr.json").read_text())
    root["attributes"]["patchwell"]["format"] = 3
    (out / "zarr.json").write_text(json.dumps(root))
    before = snapshot(out)
    for use in (pw.open, verify, prune, lambda out: pw.prepare(raw, out)):
        with pytest.raises(pw.DatasetError, match="store format 3, and this Patchwell reads up to 2; upgrade"):
            use(out)
    assert snapshot(out) == before
