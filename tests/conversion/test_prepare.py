"""Finding inputs, running again, and failing without harm."""

import itertools
import os
import pickle
import shutil
import signal
import threading

import numpy as np
import pytest
import zarr

import patchwell as pw
from patchwell.conversion.converting import large_items as imaging
from patchwell.conversion.planning.plan import plan
from patchwell.conversion.run import Stages
from patchwell.store.root import sole_writer
from support.datasets import shard_files, snapshot
from support.inputs import noise, write_mrc, write_ome_zarr, write_zarr
from support.processes import run_python
from support.systems import IS_WINDOWS, needs_fork, needs_links, not_on_windows


@pytest.fixture
def raw(tmp_path, rng):
    for name in ("TS_10", "TS_2"):
        write_mrc(tmp_path / "raw" / f"{name}.mrc", noise(rng))
    return tmp_path / "raw"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def parts(dataset):
    return {item.id: item.zarr_path for item in dataset}


def test_a_folder_is_searched_as_a_person_would(raw, out, rng, caplog):
    write_mrc(raw / "day 2/Zürich_1.5.REC", noise(rng))
    write_ome_zarr(raw / "day 2/b.zarr", noise(rng))
    if not IS_WINDOWS:
        (raw / "day 2/loop").symlink_to(raw)
    for name in (".DS_Store", "._TS_2.mrc", "Thumbs.db", "TS_2.mrc.mdoc", "README", "movie.eer"):
        (raw / name).write_text("not an image")
    assert pw.prepare(raw, out).ids == ["TS_2", "TS_10", "day 2/Zürich_1.5", "day 2/b"]
    assert caplog.messages == ["1 file of other formats left out: movie.eer"]


@pytest.mark.parametrize(
    ("source", "options", "ids"),
    [
        ("*_1*.mrc", {}, ["TS_10"]),
        ("**/*", {}, ["TS_2", "TS_10", "sub/b"]),
        ("", {"include": "sub"}, ["sub/b"]),
        ("", {"include": "*.mrc", "exclude": ["*_2.*"]}, ["TS_10"]),
    ],
)
def test_globs(raw, out, rng, source, options, ids):
    write_ome_zarr(raw / "sub/b.zarr", noise(rng))
    assert pw.prepare(raw / source, out, **options).ids == ids


def test_an_output_inside_the_source_is_not_an_input(raw):
    first = pw.prepare(raw, raw / "out.zarr")
    assert pw.prepare(raw, raw / "out.zarr").version == first.version


@needs_links
def test_a_link_that_leads_nowhere_is_a_bad_file(raw, out):
    (raw / "gone.mrc").symlink_to("nowhere")
    (raw / "empty.mrc").touch()
    with pytest.raises(pw.SourceError, match=r"gone\.mrc: it can't be read") as raised:
        pw.prepare(raw, out)
    assert "empty.mrc: the file is empty" in str(raised.value)


def test_every_bad_file_is_named_at_once(raw, out, rng):
    (raw / "empty.mrc").touch()
    (raw / "foreign.tif").write_text("<html>404</html>")
    (raw / "foreign.rec").write_bytes(rng.bytes(5000))
    (raw / "TS_2.map").write_bytes((raw / "TS_2.mrc").read_bytes())
    os.truncate(raw / "TS_10.mrc", 5000)
    with pytest.raises(pw.SourceError) as raised:
        pw.prepare(raw, out)
    for fault in (
        "empty.mrc: the file is empty",
        "foreign.tif: it is damaged or not TIFF",
        "foreign.rec: it is not an MRC file",
        "TS_2.mrc: its id 'TS_2' is also that of",
        "TS_10.mrc: it is cut short",
    ):
        assert fault in str(raised.value)
    assert not out.exists()


def test_images_and_volumes_do_not_mix(raw, out, rng):
    write_mrc(raw / "overview.mrc", noise(rng, (30, 40)))
    with pytest.raises(pw.SourceError, match=r"2D with 1 channel: overview.*`include`"):
        pw.prepare(raw, out)


def test_chunks_too_large_for_memory_name_the_memory_that_would_do(tmp_path, out, rng):
    source = write_zarr(tmp_path / "a.zarr", noise(rng), chunks=(256, 256, 256))
    with pytest.raises(pw.SourceError, match="memory=500MB"):
        pw.prepare(source, out, memory="400MB")
    assert pw.prepare(source, out, memory="500MB").ids == ["a"]


@pytest.mark.parametrize("foreign", ["notes.txt", "zarr.json", "parts/mine.mrc", "lock/mine"])
def test_an_output_that_holds_something_else_is_left_alone(raw, out, foreign):
    (out / foreign).parent.mkdir(parents=True)
    (out / foreign).write_text("{}")
    before = snapshot(out)
    for output in (out, out / foreign):
        with pytest.raises(pw.DatasetError, match="something other than a Patchwell dataset"):
            pw.prepare(raw, output)
    assert snapshot(out) == before


def test_source_and_output_stay_apart(raw, out, tmp_path, rng):
    pw.prepare(raw, out)
    image = write_ome_zarr(tmp_path / "a.zarr", noise(rng))
    before = snapshot(tmp_path)
    for source, output in ((raw, raw), (out, raw), (out, out), (out / "parts", out), (image, image / "0/new")):
        with pytest.raises(pw.PatchwellError, match="OUTPUT"):
            pw.prepare(source, output)
    assert snapshot(tmp_path) == before


def test_a_users_files_in_a_dataset_are_never_deleted(raw, out):
    pw.prepare(raw, out)
    mine = [out / "notes.txt", out / "parts/mine/notes.txt", out / "versions/notes.txt"]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    pw.prepare(raw, out, dtype="keep")
    assert [file.read_text() for file in mine] == ["mine"] * 3


def test_a_run_with_nothing_to_do_writes_nothing(raw, out):
    first = pw.prepare(raw, out, patch=8, max_error=0.02)
    before = snapshot(out)
    assert pw.prepare(raw, out).version == pw.prepare(raw, out, workers=1, memory="2GB").version == first.version
    assert snapshot(out) == before


def test_only_what_changed_is_converted_and_readers_keep_their_version(raw, out, rng):
    first = pw.prepare(raw, out, max_error=0.02)
    old_values, pickled, before = first["TS_2"].read(), pickle.dumps(first), snapshot(out)
    write_mrc(raw / "TS_2.mrc", noise(rng))
    write_mrc(raw / "TS_3.mrc", noise(rng))
    second = pw.prepare(raw, out, patch=8)

    assert [parts(first).get(name) == path for name, path in parts(second).items()] == [False, False, True]
    assert second["TS_3"].dtype == "uint8"
    after = snapshot(out)
    assert [path for path in before if after[path] != before[path]] == [out / "zarr.json"]
    for old in (pickle.loads(pickled), pw.open(out, first.version)):
        assert old.ids == ["TS_2", "TS_10"]
        np.testing.assert_array_equal(old["TS_2"].read(), old_values)


def test_items_outlive_their_source_until_told_otherwise(raw, out, caplog):
    pw.prepare(raw, out)
    (raw / "TS_2.mrc").unlink()
    assert pw.prepare(raw, out).ids == ["TS_2", "TS_10"]
    assert "without a source kept" in caplog.text
    assert pw.prepare(raw, out, remove_missing=True).ids == ["TS_10"]
    assert "1 item dropped: TS_2" in caplog.text
    (raw / "TS_10.mrc").rename(raw / "TS_3.mrc")
    assert pw.prepare(raw, out).ids == ["TS_3", "TS_10"]
    (raw / "TS_3.mrc").unlink()
    with pytest.raises(pw.SourceError, match="holds no file"):
        pw.prepare(raw, out)
    assert pw.open(out).ids == ["TS_3", "TS_10"]


def test_a_file_is_not_stored_twice_when_source_moves_up(raw, out, tmp_path, caplog):
    pw.prepare(raw, out)
    assert pw.prepare(tmp_path, out).ids == ["raw/TS_2", "raw/TS_10"]
    assert f"SOURCE was {raw}" in caplog.text


@needs_links
def test_a_change_behind_a_link_is_noticed(tmp_path, out, rng):
    image = write_ome_zarr(tmp_path / "a.zarr", noise(rng))
    (image / "0").symlink_to((image / "0").rename(tmp_path / "level"))
    pw.prepare(image, out)
    zarr.open_array(tmp_path / "level")[...] = 7
    assert (pw.prepare(image, out)[0].read() == 7).all()


def test_tilt_series_are_not_mixed_with_volumes(raw, out, rng, caplog):
    write_mrc(raw / "TS_2_tilts.st", noise(rng))
    with pytest.raises(pw.SourceError, match=r"TS_2_tilts\.st: it is a tilt series.*`include`"):
        pw.prepare(raw, out)
    assert len(pw.prepare(raw, out, exclude=["*.st", "*.ali"])) == 2
    assert "no file matches *.ali" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "stray", "cause"), [(".mrc", "a.st", "is a tilt series"), (".st", "a.mrc", "is no tilt series")]
)
def test_a_stray_of_the_other_kind_is_skipped(tmp_path, out, rng, caplog, suffix, stray, cause):
    raw = write_mrc(tmp_path / f"in/a{suffix}", noise(rng)).parent
    before = pw.prepare(raw, out)["a"].read()
    write_mrc(raw / stray, noise(rng))
    write_mrc(raw / f"b{suffix}", noise(rng))
    dataset = pw.prepare(raw, out, on_error="skip")
    assert dataset.ids == ["a", "b"]
    np.testing.assert_array_equal(dataset["a"].read(), before)
    assert f"{stray}: it {cause}" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        lambda shard: shard.unlink(),
        lambda shard: shard.write_bytes(bytes(shard.stat().st_size)),
        lambda shard: shard.with_name("zarr.json").unlink(),
        lambda shard: (shard.parent.parent / "record/zarr.json").write_text(""),
    ],
)
def test_a_damaged_part_is_rebuilt(raw, out, damage):
    first = pw.prepare(raw, out)
    expected = pw.open(out)["TS_2"].read()  # It lets go of the shard, as Windows needs.
    damage(*shard_files(first["TS_2"]))
    second = pw.prepare(raw, out)
    assert [parts(second)[name] == path for name, path in parts(first).items()] == [False, True]
    np.testing.assert_array_equal(second["TS_2"].read(), expected)


def test_a_failed_run_publishes_nothing_and_keeps_its_good_work(raw, out):
    write_mrc(raw / "TS_1.mrc", np.full((4, 5, 6), np.nan, np.float32))
    with pytest.raises(pw.SourceError, match=r"TS_1\.mrc"):
        pw.prepare(raw, out)
    with pytest.raises(pw.DatasetError, match="nothing has been published"):
        pw.open(out)
    outcome = Stages().run(raw, out, pw.Options(exclude="TS_1.mrc"))
    assert (outcome.converted, outcome.version.ids) == (0, ("TS_2", "TS_10"))


def test_a_source_that_changes_during_conversion_is_not_published(raw, out, rng):
    def progress(stage, done, total):
        if done and stage == "Converting":
            os.utime(raw / "TS_2.mrc", ns=(done, done))

    with pytest.raises(pw.SourceError, match=r"TS_2\.mrc: it changed"):
        Stages().run(raw, out, pw.Options(), progress)


def prepare_in_child(source, output, kill_at_sync):
    """Returns the child's exit status: its number of syncs if it lives. It is forked, so it has nothing to load."""
    child = os.fork()
    if child:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    syncs = itertools.count()

    def sync(descriptor):
        if next(syncs) == kill_at_sync:
            os.kill(os.getpid(), signal.SIGKILL)

    status = 0
    try:
        os.fsync = sync
        pw.prepare(source, output, workers=1)
        status = min(next(syncs), 255)
    finally:
        os._exit(status)


@pytest.mark.parametrize("first_run", [True, False])
@needs_fork
def test_publishing_is_atomic_under_kill(raw, out, tmp_path, rng, first_run):
    pw.prepare(raw, out)
    write_mrc(raw / "TS_3.mrc", noise(rng))

    def killed_copy(name, moment):
        if not first_run:
            shutil.copytree(out, tmp_path / name)
        return tmp_path / name, prepare_in_child(raw, tmp_path / name, moment)

    whole, syncs = killed_copy("whole", None)
    assert 12 < syncs < 255
    expected = [item.read() for item in pw.open(whole)]
    for moment in (0, 1, 6, syncs // 2, syncs - 2, syncs - 1):
        copy, status = killed_copy(f"killed at {moment}", moment)
        assert status == -signal.SIGKILL
        if moment == syncs - 1:
            assert len(pw.open(copy)) == 3
        elif first_run:
            with pytest.raises(pw.DatasetError):
                pw.open(copy)
        else:
            np.testing.assert_array_equal([item.read() for item in pw.open(copy)], [expected[0], expected[2]])
        np.testing.assert_array_equal([item.read() for item in pw.prepare(raw, copy)], expected)
        assert len(list((copy / "parts").glob("TS*"))) == 3


@not_on_windows("has no limit on a file's size to set")
def test_a_disk_that_takes_no_more_leaves_the_old_version(raw, out, rng):
    version = pw.prepare(raw, out).version
    write_mrc(raw / "TS_3.mrc", noise(rng))
    script = "from resource import *; setrlimit(RLIMIT_FSIZE, (9000, 9000)); import patchwell_flows.__main__"
    run = run_python("-B", "-c", script, "prepare", raw, out)
    assert (run.returncode, len(run.stderr.splitlines())) == (1, 1)
    assert "can't be written" in run.stderr
    assert pw.open(out).version == version
    assert not list((out / "parts").glob("TS_3*"))


def test_one_writer_at_a_time(raw, out):
    with sole_writer(out, None), pytest.raises(pw.DatasetError, match="another run is writing"):
        pw.prepare(raw, out)

    def overtaken_plan(*arguments):
        planned = plan(*arguments)
        pw.prepare(raw, planned.output)
        return planned

    # A dataset is locked before planning, and a new one only after it.
    for output, cause in [(out, "another run is writing"), (out.with_name("new"), "another run published")]:
        with pytest.raises(pw.DatasetError, match=cause):
            Stages(plan=overtaken_plan).run(raw, output, pw.Options())


def test_one_volume_is_converted_by_several_threads(tmp_path, out, rng, small_shards, monkeypatch):
    source = write_mrc(tmp_path / "a.mrc", noise(rng, (32, 32, 64)))
    both_at_work, encode_shard = threading.Barrier(2, timeout=60), imaging._encode_shard

    def in_step(*arguments):
        both_at_work.wait()
        return encode_shard(*arguments)

    monkeypatch.setattr(imaging, "_encode_shard", in_step)
    assert len(shard_files(pw.prepare(source, out, workers=2)[0])) == 2
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("patchwell")]


def test_progress_counts_up_to_its_total(raw, out, small_shards):
    seen = []
    Stages().run(raw, out, pw.Options(clip=(1, 99)), lambda *state: seen.append(state))
    for stage in ("Converting", "Indexing"):
        done, total = zip(*(state[1:] for state in seen if state[0] == stage), strict=True)
        assert list(done) == sorted(done)
        assert (done[0], done[-1]) == (0, total[-1])
