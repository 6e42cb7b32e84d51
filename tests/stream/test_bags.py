"""Bags of patches for multiple-instance learning, over simulated CT."""

import multiprocessing
from itertools import product

import numpy as np
import pytest

import patchwell as pw
from support.datasets import crop, shard_files
from support.inputs import prepare_array, write_npy
from support.processes import serve_first_bag
from support.systems import needs_fork

# The last is thinner than a patch, and the one before it is nothing but air.
SHAPES = [(20, 30, 37), (12, 30, 30), (16, 24, 24), (12, 20, 20), (12, 20, 20), (12, 20, 20), (5, 20, 20)]
AIR, SIZE = 5, (8, 8, 8)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, rng, scans = tmp_path_factory.mktemp("bags"), np.random.default_rng(1), []
    for number, shape in enumerate(SHAPES):
        scan, lesion = np.full(shape, -1000, np.int16), np.zeros(shape, np.uint8)
        if number != AIR:
            body = scan[1:11, 3 : 11 + number, 2:15]
            body[:] = rng.integers(-200, 300, body.shape)
        lesion[2:4, 4:6, 4:6] = number % 2
        scans.append(scan)
        write_npy(folder / f"raw/scan{number}.npy", scan)
        write_npy(folder / f"masks/scan{number}.npy", lesion)
    labels = write_npy(folder / "labels.npy", np.arange(len(SHAPES)) % 2)
    options = {"axes": "zyx", "labels": labels, "patch": 8, "stride": 4, "folds": 3}
    pw.prepare(folder / "raw", folder / "plain", **options)
    pw.prepare(folder / "raw", folder / "masked", masks=folder / "masks", compression="zstd", **options)
    return folder, scans


@pytest.fixture
def dataset(job):
    return pw.open(job[0] / "plain")


def foreground_by_origin(scan, stride):
    low, high = np.percentile(scan, [2, 98])
    tissue = scan[None] > low + 0.1 * (high - low)
    starts = [sorted({*range(0, side - 8, stride), max(side - 8, 0)}) for side in scan.shape]
    return {origin: crop(tissue, origin, SIZE).mean() for origin in product(*starts)}


def whole(bag):
    return np.concatenate(list(bag.chunks(7)))


@pytest.mark.parametrize("store", ["plain", "masked"])
@pytest.mark.parametrize("stride", [4, 7], ids=["stored", "other"])
@pytest.mark.parametrize("share", [None, 0, 0.25, 1])
def test_a_bag_is_the_grid_less_the_images_empty_patches(job, store, stride, share):
    more = {} if share is None else {"min_foreground": share}
    bags = pw.open(job[0] / store).bags(8, stride=stride, **more)
    assert len(bags) == len(SHAPES)
    for number, (bag, scan) in enumerate(zip(bags, job[1], strict=True)):
        assert (bag.id, bag.item, bag.label, bag.origins.shape) == (f"scan{number}", number, number % 2, (len(bag), 3))
        shares, origins = foreground_by_origin(scan, stride), list(map(tuple, bag.origins.tolist()))
        kept = [origin for origin, found in shares.items() if (found > 0 if share is None else found >= share)]
        if kept:
            assert origins == kept
        else:
            assert [shares[origin] for origin in origins] == [max(shares.values())]


@pytest.mark.parametrize(
    ("arguments", "reference"),
    [
        ({}, lambda scan: [(scan - scan.mean()) / scan.std()]),
        ({"normalize": None}, lambda scan: [scan]),
        ({"normalize": "minmax"}, lambda scan: [(scan + 1000) / np.ptp(scan)]),
        (
            {"normalize": "percentile", "percentiles": (0, 100)},
            lambda scan: [(scan + 1000) / np.ptp(scan)],
        ),
        (
            {"windows": [(-1200, 400), (-160, 240)]},
            lambda scan: np.clip([(scan + 1200) / 1600, (scan + 160) / 400], 0, 1),
        ),
    ],
)
@pytest.mark.parametrize("number", [0, -1])
def test_chunks_and_take_give_the_normalised_source(job, dataset, number, arguments, reference):
    bag = dataset.bags(8, stride=4, **arguments)[number]
    values = np.array(reference(job[1][number]))
    expected = np.array([crop(values, origin, SIZE) for origin in bag.origins], np.float32)
    chunks = list(bag.chunks(5))
    assert [len(chunk) for chunk in chunks] == np.diff([*range(0, len(bag), 5), len(bag)]).tolist()
    np.testing.assert_allclose(np.concatenate(chunks), expected, atol=1e-4, strict=True)
    for indices in ([3, 0, 3], np.array([len(bag) - 1, 1], np.int32), [-1], []):
        np.testing.assert_allclose(bag.take(indices), expected[indices], atol=1e-4, strict=True)
    last = dataset.bags(8, stride=4, channels_last=True, **arguments)[number]
    np.testing.assert_array_equal(whole(last), np.moveaxis(whole(bag), 1, -1), strict=True)


def test_bags_of_images_without_labels(tmp_path, rng):
    images = rng.integers(256, size=(2, 3, 16, 24), dtype=np.uint8)
    bag = prepare_array(tmp_path, images, "ncyx").bags(8, normalize=None)[1]
    assert bag.label is None
    assert bag.origins.tolist() == [[y, x] for y in (0, 8) for x in (0, 8, 16)]
    np.testing.assert_array_equal(whole(bag), [crop(images[1], origin, (8, 8)) for origin in bag.origins])


def test_a_validation_bag_goes_by_the_training_items(job, dataset):
    training = np.concatenate([scan.ravel() for scan, item in zip(job[1], dataset, strict=True) if item.fold != 0])
    bag = dataset.split("val", fold=0).bags(8, normalize="dataset")[0]
    values = (job[1][dataset.ids.index(bag.id)] - training.mean()) / training.std()
    np.testing.assert_allclose(whole(bag), [crop(values[None], origin, SIZE) for origin in bag.origins], atol=1e-4)


def test_take_repeats_the_orientation_that_chunks_gave(dataset):
    def first_bag(bags, epoch):
        return next(iter(bags.deal(epoch=epoch)))

    one = dataset.select(["scan0"])
    bags, plain = one.bags(8, stride=4, augment=True), whole(one.bags(8, stride=4)[0])
    bag = first_bag(bags, 0)
    patches = whole(bag)
    for patch, unturned in zip(patches, plain, strict=True):
        assert any(np.array_equal(patch, np.rot90(unturned, turns, (2, 3))) for turns in range(4))
    # Later epochs are dealt while the first bag is still held.
    assert len({whole(first_bag(bags, epoch)).tobytes() for epoch in range(8)}) > 2
    np.testing.assert_array_equal(bag.take([9, 2, 9, 0]), patches[[9, 2, 9, 0]])
    np.testing.assert_array_equal(next(iter(bag.chunks(1000))), patches)
    np.testing.assert_array_equal(whole(first_bag(one.bags(8, stride=4, augment=True), 0)), patches)


def test_the_stored_index_gives_bags_without_reading_a_voxel(tmp_path, job):
    path = tmp_path / "out.zarr"
    for shard in shard_files(prepare_array(tmp_path, job[1][0], patch=8, stride=4)[0]):
        shard.unlink()
    bag = pw.open(path).bags(8, stride=4)[0]
    assert len(bag) == np.count_nonzero(list(foreground_by_origin(job[1][0], 4).values()))
    other_grid = pw.open(path).bags(8, stride=7)
    with pytest.raises(pw.DatasetError):
        bag.take([0])
    with pytest.raises(pw.DatasetError):
        len(other_grid[0])


def test_only_training_and_shuffled_bags_change_their_order(dataset):
    def passes(source, **more):
        bags = source.bags(8, **more)
        orders = [tuple(bag.item for bag in bags) for _ in range(5)]
        assert [bags[number].id for number in range(len(bags))] == source.ids
        assert {tuple(sorted(order)) for order in orders} == {tuple(range(len(source)))}
        return orders

    train, val = dataset.split("train", fold=0), dataset.split("val", fold=0)
    for source, more in [(dataset, {}), (val, {}), (train, {"shuffle": False})]:
        assert set(passes(source, **more)) == {tuple(range(len(source)))}
    assert len(set(passes(train))) > 2
    assert len(set(passes(dataset, shuffle=True))) == 5
    assert passes(dataset, shuffle=True) == passes(dataset, shuffle=True) != passes(dataset, shuffle=True, seed=1)


@pytest.mark.parametrize("world_size", [1, 3, 10])
def test_ranks_are_dealt_each_bag_once_in_equal_steps(dataset, world_size):
    bags = dataset.bags(8, shuffle=True)

    def dealt(**more):
        ranks = [bags.deal(epoch=4, rank=rank, world_size=world_size, **more) for rank in range(world_size)]
        return [(bag.item, bag.valid) for step in zip(*ranks, strict=True) for bag in step]

    items, valid = zip(*dealt(), strict=True)
    assert list(valid) == [True] * 7 + [False] * (-7 % world_size)
    assert list(items[:7]) == [bag.item for bag in bags.deal(epoch=4)]
    assert sorted(items[:7]) == list(range(7))
    assert dealt(start=1) == dealt()[world_size:]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda ds: ds.bags(0), ValueError, "at least 1"),
        (lambda ds: ds.bags(8, stride=0), ValueError, "stride"),
        (lambda ds: ds.bags((8, 8)), ValueError, "3D"),
        (lambda ds: ds.bags(8, min_foreground=25), ValueError, "min_foreground"),
        (lambda ds: ds.bags(8, windows=[(400, -1000)]), ValueError, "windows"),
        (lambda ds: ds.bags(8)[7], IndexError, "7"),
        (lambda ds: ds.bags(8).deal(rank=2, world_size=2), ValueError, "world_size"),
        (lambda ds: list(ds.bags(8)[0].chunks(0)), ValueError, "size=0"),
        (lambda ds: ds.bags(8)[0].take([1000]), IndexError, "1000"),
        (lambda ds: ds.bags(8)[0].take([0.7]), Exception, "whole|integer"),
    ],
)
def test_bad_arguments(dataset, call, error, cause):
    with pytest.raises(error, match=cause) as raised:
        call(dataset)
    assert isinstance(raised.value, pw.PatchwellError)


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_set_epoch_reaches_a_worker_that_is_already_running(tmp_path, rng, method):
    np.save(tmp_path / "image.npy", rng.random((32, 32), np.float32))
    bags = pw.prepare(tmp_path / "image.npy", tmp_path / "out").bags(8, min_foreground=0, augment=True)
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    worker = context.Process(target=serve_first_bag, args=(bags, theirs))
    worker.start()
    served = []
    for epoch in (0, 5):
        bags.set_epoch(epoch)
        ours.send(True)
        assert ours.poll(100)
        served.append(ours.recv())
        np.testing.assert_array_equal(served[-1], [bags[0].take(range(16))] * 2)
    ours.send(False)
    worker.join()
    assert not np.array_equal(*served)
