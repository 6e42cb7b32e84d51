import gc
import multiprocessing
import os
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import patchwell as pw
from patchwell.core.lazy import lazy_property
from support.datasets import crop
from support.inputs import noise, prepare_array, write_mrc
from support.processes import run_python
from support.systems import needs_fork

SHAPES = {"a": (20, 40, 60), "b": (40, 40, 60), "unlabelled": (20, 40, 60)}
PICKS = {"rare": [("a", 0, 39, 59)], "common": [("b", 30, 20, x) for x in range(5, 30, 3)] + [("a", 10, 8, 8)]}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("stream"), np.random.default_rng(1)
    volumes = [noise(rng, shape) * (1 + number) + 10 * number for number, shape in enumerate(SHAPES.values())]
    for name, volume in zip(SHAPES, volumes, strict=True):
        write_mrc(folder / "raw" / f"{name}.mrc", volume)
    rows = [",".join(map(str, (name, *pick))) for name, picks in PICKS.items() for pick in picks]
    (folder / "picks.csv").write_text("\n".join(["class,item,z,y,x", *rows]))
    pw.prepare(folder / "raw", folder / "out", points=folder / "picks.csv", patch=16)
    return folder / "out", [volume.astype(np.float64) for volume in volumes]


@pytest.fixture
def dataset(job):
    return pw.open(job[0])


def gathered(batches, key):
    return np.concatenate([batch[key] for batch in batches])


def places(batches):
    return [
        (item, *origin)
        for batch in batches
        for item, origin in zip(batch["item"].tolist(), batch["origin"].tolist(), strict=True)
    ]


@pytest.mark.parametrize("sampler", ["random", "balanced", "grid"])
@pytest.mark.parametrize("normalize", ["auto", "item", "dataset", None])
def test_batches_are_the_normalised_source(job, dataset, sampler, normalize):
    volumes, size = job[1], (24, 16, 20)  # Deeper than two of the items, so those are padded.
    everything = np.concatenate(volumes)
    batches = list(dataset.patches(size, sampler=sampler, normalize=normalize, length=10).batches(5))
    assert [(batch["image"].shape, batch["image"].dtype) for batch in batches] == [((5, 1, *size), np.float32)] * 2
    for image, (item, *origin) in zip(gathered(batches, "image"), places(batches), strict=True):
        basis = everything if normalize == "dataset" else volumes[item]
        expected = (volumes[item] - basis.mean()) / basis.std() if normalize else volumes[item]
        np.testing.assert_allclose(image, crop(expected[None], origin, size), atol=1e-3)


def test_images_are_normalised_by_the_dataset(tmp_path, rng):
    images = noise(rng, (3, 20, 30)) + np.arange(3, dtype=np.float32)[:, None, None]
    batch = next(prepare_array(tmp_path, images, "nyx").patches(sampler="grid", shuffle=False).batches(3))
    np.testing.assert_allclose(batch["image"][:, 0], (images - images.mean()) / images.std(), atol=1e-3)


def test_random_follows_volume_and_reaches_every_origin(dataset):
    drawn = np.array(places(dataset.patches(16, length=8000).batches(100)))
    np.testing.assert_allclose(np.bincount(drawn[:, 0]) / len(drawn), [0.25, 0.5, 0.25], atol=0.02)
    origins = drawn[drawn[:, 0] == 1, 1:]
    for axis, last in enumerate((24, 24, 44)):
        frequencies = np.bincount(origins[:, axis]) / len(origins)
        np.testing.assert_allclose(frequencies, np.full(last + 1, 1 / (last + 1)), atol=0.012)
    assert np.abs(np.corrcoef(origins.T) - np.eye(3)).max() < 0.05


def test_balanced_draws_classes_equally_even_in_a_corner(dataset):
    drawn = np.array(places(dataset.patches(4, sampler="balanced", length=8000).batches(100)))
    assert set(drawn[:, 0]) == {0, 1}
    for picks in PICKS.values():
        hits = np.zeros(len(drawn), bool)
        for name, *voxel in picks:
            offsets = voxel - drawn[:, 1:]
            hits |= (drawn[:, 0] == dataset.ids.index(name)) & ((offsets >= 0) & (offsets < 4)).all(axis=1)
        assert hits.mean() == pytest.approx(0.375, abs=0.02)
    assert (drawn[:, 1:] >= 0).all()
    assert (drawn[:, 1:] + 4 <= np.array(list(SHAPES.values()))[drawn[:, 0]]).all()


def test_balanced_jitters_over_the_middle_half(tmp_path, rng):
    (tmp_path / "picks.txt").write_text("30 30 30")
    dataset = prepare_array(tmp_path, noise(rng, (60, 60, 60)), points=tmp_path / "picks.txt")
    origins = gathered(dataset.patches(16, sampler="balanced", length=4000).batches(100), "origin")
    for axis in range(3):
        offsets, counts = np.unique(30 - origins[:, axis], return_counts=True)
        assert offsets[counts > 200].tolist() == list(range(4, 12))


def test_grid_is_the_patch_index_once_an_epoch(dataset):
    index = dataset.patch_index(16, 12)
    expected = places([index])
    ordered = list(dataset.patches(16, sampler="grid", stride=12, shuffle=False).batches(7))
    assert places(ordered)[: len(index)] == expected
    assert gathered(ordered, "valid").tolist() == [True] * len(index) + [False] * (-len(index) % 7)

    shuffled = dataset.patches(16, sampler="grid", stride=12)
    first, second = (places(shuffled.batches(7))[: len(index)] for _ in range(2))
    assert sorted(first) == sorted(second) == expected
    assert expected != first != second


@pytest.mark.parametrize("sampler", ["random", "balanced", "grid"])
def test_a_sample_is_a_function_of_seed_epoch_and_index(job, dataset, sampler):
    def make(seed=3):
        return pw.open(job[0]).patches(8, sampler=sampler, length=24, seed=seed)

    patches = make()
    epochs = [places(patches.batches(4)) for _ in range(3)]
    assert epochs[2] == places(make().batches(6, epoch=2))
    assert epochs[0] != epochs[1]
    assert epochs[0] != places(make(seed=4).batches(4))
    assert places(make().batches(4, start=2)) == epochs[0][8:]
    by_rank = zip(*(make().batches(2, rank=rank, world_size=3) for rank in range(3)), strict=True)
    assert places(batch for step in by_rank for batch in step) == epochs[0]

    patches.set_epoch(1)
    images = gathered(patches.batches(4), "image")
    np.testing.assert_array_equal([sample["image"] for sample in patches], images)
    assert (patches[-1]["item"], *patches[-1]["origin"]) == epochs[1][-1]


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("hold", [lambda image: image, lambda image: image[1, 0, ::2], memoryview, np.from_dlpack])
def test_a_batch_that_is_still_held_is_never_overwritten(dataset, hold, threads):
    batches = dataset.patches(8, length=64).batches(2, threads=threads)
    held = hold(next(batches)["image"])
    before = np.array(held)
    addresses = {batch["image"].ctypes.data for batch in batches}
    np.testing.assert_array_equal(held, before)
    # The batch in hand and the next; a thread may still refer to its last while it starts another.
    assert 2 <= len(addresses) <= 2 + 2 * threads


def test_a_selection_has_its_own_positions_and_statistics(job, dataset):
    chosen = dataset.select(["unlabelled", "a"])
    assert (chosen.ids, chosen[0].id, "b" in chosen, "a" in chosen) == (["unlabelled", "a"], "unlabelled", False, True)
    both = np.concatenate([job[1][2], job[1][0]])
    sample = chosen.patches(8, sampler="grid", shuffle=False, normalize="dataset")[0]
    assert sample["item"] == 0
    np.testing.assert_allclose(sample["image"][0], (both[:8, :8, :8] - both.mean()) / both.std(), atol=1e-3)


def image_of(patches, sample):
    return patches[sample]["image"]


def test_threads_share_one_stream(dataset):
    patches = dataset.patches(16, length=200)
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(image_of, [patches] * 200, range(200)))
    np.testing.assert_array_equal(images, gathered(patches.batches(50), "image"))


@needs_fork
def test_a_forked_child_reads_through_the_parents_mappings(dataset):
    patches = dataset.patches(16, sampler="balanced")
    expected = [image_of(patches, sample) for sample in range(20)]

    def child():
        os._exit(0 if np.array_equal([image_of(patches, sample) for sample in range(20)], expected) else 1)

    process = multiprocessing.get_context("fork").Process(target=child)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Other tests' libraries have threads, and object to any fork.
        process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_a_lazy_property_holds_no_lock_that_a_fork_could_inherit():
    both_inside = threading.Barrier(2, timeout=30)

    class Slow:
        @lazy_property
        def turn(self):
            return both_inside.wait()

    objects = [Slow(), Slow()]
    with ThreadPoolExecutor(2) as pool:
        turns = list(pool.map(lambda one: one.turn, objects))
    assert sorted(turns) == [0, 1]
    assert [one.turn for one in objects] == turns


def test_a_fresh_process_streams_a_pickle_with_nothing_heavy_and_no_compiling(dataset, tmp_path):
    patches = dataset.patches(16, sampler="balanced")
    expected = patches[5]["image"].sum()
    (tmp_path / "patches").write_bytes(pickle.dumps(patches))
    script = """
import pickle, sys, threading
patches = pickle.load(open(sys.argv[1], "rb"))
print(float(patches[5]["image"].sum()))
from patchwell.reader.kernels.gather import gather
print(len(gather.stats.cache_misses), gather.targetoptions["nogil"], threading.active_count())
print([name for name in ("dask", "prefect", "zarr", "pydantic", "torch") if name in sys.modules])
"""
    assert run_python("-c", script, tmp_path / "patches").stdout.splitlines() == [
        str(float(expected)),
        "0 True 1",
        "[]",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its mappings in /proc")
def test_dropping_a_dataset_unmaps_it(tmp_path, rng):
    prepare_array(tmp_path, noise(rng))[0].read()  # Compiling leaves garbage that refers to its arguments.
    gc.collect()
    batches = pw.open(tmp_path / "out.zarr").patches(8).batches(2)
    next(batches)
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del batches
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda ds: ds["unlabeled"], KeyError, "did you mean 'unlabelled'"),
        (lambda ds: ds[3], IndexError, "no item 3 among 3"),
        (lambda ds: ds.select([True, False]), ValueError, "flatnonzero"),
        (lambda ds: ds.patches()[:2], ValueError, "one sample"),
        (lambda ds: ds.images(True), ValueError, "whole number"),
        (lambda ds: ds.select([]), ValueError, "at least one"),
        (lambda ds: ds[0].read((1, 2), 4), ValueError, "3D"),
        (lambda ds: ds[0].read(0.5, 4), ValueError, "whole number"),
        (lambda ds: ds.patches(0), ValueError, "at least 1"),
        (lambda ds: ds.patches(sampler="grids"), ValueError, "expected 'random'"),
        (lambda ds: ds.patches(normalize="zscore"), ValueError, "expected 'auto'"),
        (lambda ds: ds.patches(sampler="grid", length=10**6), ValueError, "has only"),
        (lambda ds: ds.select(["unlabelled"]).patches(sampler="balanced"), ValueError, "needs points"),
        (lambda ds: ds.patches().batches(0), ValueError, "batch_size=0"),
        (lambda ds: ds.patches().batches(2, rank=2, world_size=2), ValueError, "below world_size"),
    ],
)
def test_bad_arguments(dataset, call, error, cause):
    with pytest.raises(error, match=cause) as raised:
        call(dataset)
    assert isinstance(raised.value, pw.PatchwellError)
