"""Test sets for classifiers, scanned or prepared, and bags of a fixed count."""

import pickle

import numpy as np
import pytest

import patchwell as pw
from support.datasets import crop
from support.inputs import write_mrc, write_npy

SHAPES = {"t2": (12, 12), "t10": (20, 16), "t1": (7, 9)}
IDS = ["t1", "t2", "t10"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The test images are far brighter than the training images, so their own statistics would show."""
    folder, rng = tmp_path_factory.mktemp("classifying"), np.random.default_rng(0)
    train = rng.integers(0, 100, (4, 12, 12), np.uint8)
    for number, image in enumerate(train):
        write_npy(folder / f"train/{number}.npy", image)
    images = {name: rng.integers(100, 256, shape, np.uint8) for name, shape in SHAPES.items()}
    for name, image in images.items():
        write_npy(folder / f"test/{name}.npy", image)
    training = pw.prepare(folder / "train", folder / "train.zarr", axes="yx")
    test = pw.prepare(folder / "test", folder / "test.zarr", axes="yx")
    return training, test, folder / "test", {name: (images[name][None] - train.mean()) / train.std() for name in IDS}


both = pytest.mark.parametrize("way", ["scanned", "prepared"])


def served(job, way, kind, like, **more):
    if way == "scanned":
        return getattr(pw.scan(job[2], like=like), kind)(**more)
    return getattr(job[1], kind)(like=like, **more)


def negated(sample):
    return sample | {"image": -sample["image"]}


@both
def test_images_come_in_order_and_normalised_as_in_training(job, way, tmp_path):
    job[0].images(augment=True).preprocessing.save(tmp_path / "model.json")
    images = served(job, way, "images", tmp_path / "model.json")
    expected = [crop(job[3][name], (np.array(SHAPES[name]) - 12) // 2, (12, 12)) for name in IDS]
    for _ in range(2):
        first, second = images.batches(2)
        assert first.keys() == {"image", "id", "item", "origin", "valid"}
        assert [*first["id"], *second["id"]] == [*IDS, "t1"]
        assert [*first["valid"], *second["valid"]] == [True, True, True, False]
        np.testing.assert_allclose([*first["image"], second["image"][0]], expected, atol=1e-5)
    assert pickle.loads(pickle.dumps(images))[2]["id"] == "t10"
    assert next(images.batches(1, rank=1, world_size=2))["id"].tolist() == ["t2"]

    sample = served(job, way, "images", job[0].images(), size=4, transform=negated, channels_last=True)[1]
    np.testing.assert_allclose(sample["image"], -job[3]["t2"][0, 4:8, 4:8, None], atol=1e-5)


@both
def test_items_of_several_shapes_stay_whole(job, way):
    images = served(job, way, "images", job[1].images(normalize=None))
    assert [batch["image"].shape[2:] for batch in images.batches(1)] == [SHAPES[name] for name in IDS]
    with pytest.raises(pw.OptionError, match="several shapes"):
        images.batches(2)


def test_images_are_served_at_the_training_spacing(tmp_path, rng):
    write_mrc(tmp_path / "raw/a.mrc", rng.integers(0, 100, (8, 12, 12)).astype(np.float32))
    dataset = pw.prepare(tmp_path / "raw", tmp_path / "out", spacing="10A")
    like = dataset.images(spacing="20A")
    assert like[0]["image"].shape == (1, 4, 6, 6)
    for images in (pw.scan(tmp_path / "raw", like=like).images(), dataset.images(like=like)):
        np.testing.assert_allclose(images[0]["image"], like[0]["image"], atol=1e-4)


@both
@pytest.mark.parametrize("count", [None, 8])
@pytest.mark.parametrize("more", [{}, {"transform": negated}, {"transform": negated, "channels_last": True}])
def test_bags_are_cut_and_normalised_as_in_training(job, way, count, more):
    bags = served(job, way, "bags", job[0].bags(4, min_foreground=0), count=count, **more)
    assert [(bag.id, bag.valid) for bag in bags.deal(rank=1, world_size=2)] == [("t2", True), ("t1", False)]
    for bag, name, available in zip(bags, IDS, [6, 9, 20], strict=True):
        assert (bag.id, len(bag)) == (name, count or available)
        assert len(np.unique(bag.origins[~bag.padding], axis=0)) == (~bag.padding).sum() == min(available, len(bag))
        expected = np.array([crop(job[3][name], origin, (4, 4)) for origin in bag.origins]) * (-1 if more else 1)
        if "channels_last" in more:
            expected = np.moveaxis(expected, 1, -1)
        np.testing.assert_allclose(np.concatenate(list(bag.chunks(5))), expected, atol=1e-5)
        np.testing.assert_allclose(bag.take([-1, 0]), expected[[-1, 0]], atol=1e-5)


def test_a_count_is_spread_evenly_or_drawn_anew_each_epoch(job):
    def noisy(sample, rng):
        return sample | {"image": sample["image"] + rng.random()}

    options = {"min_foreground": 0, "transform": noisy, "augment": True}
    every = job[1].bags(4, **options)
    origins = every[2].origins.tolist()
    assert job[1].bags(4, count=4, **options)[2].origins.tolist() == origins[2::5]

    drawn = job[1].bags(4, count=4, shuffle=True, **options)
    seen = set()
    for epoch in range(40):
        drawn.set_epoch(epoch)
        numbers = [origins.index(origin) for origin in drawn[2].origins.tolist()]
        assert len(set(numbers)) == 4
        seen |= set(numbers)
    assert len(seen) == 20
    every.set_epoch(39)
    np.testing.assert_array_equal(drawn[2].take(range(4)), every[2].take(numbers))


@both
def test_a_transform_that_is_left_out_is_warned_of(job, way, caplog):
    like = job[0].images(transform=negated)
    served(job, way, "images", like, transform=negated)
    assert "transform" not in caplog.text
    served(job, way, "images", like)
    assert "give it here too" in caplog.text


def test_classes_with_other_ids_are_warned_of(job, tmp_path, caplog):
    def labelled(name, rows):
        (tmp_path / f"{name}.csv").write_text(f"id,label\n{rows}")
        return pw.prepare(job[2], tmp_path / name, axes="yx", labels=tmp_path / f"{name}.csv")

    like = labelled("train", "t1,ant\nt2,bee\nt10,cat\n").images(8)
    labelled("test", "t1,bee\nt2,bee\nt10,cat\n").images(like=like)
    assert "their ids differ" in caplog.text


def test_what_cannot_be_made_alike_is_refused(job, tmp_path):
    training, test, raw, _ = job
    images, bags = training.images(), training.bags(4)
    scan = pw.scan(raw, like=images)
    other = pw.prepare(raw, tmp_path / "dark", axes="yx", foreground="dark")
    refused = {
        "place of `normalize`": lambda: test.images(like=images, normalize=None),
        "place of `size`": lambda: test.bags(8, like=bags),
        "must be bags": lambda: test.bags(like=images),
        "`like` bags": scan.bags,
        "foreground='bright'": lambda: other.bags(like=bags),
        "resize": lambda: pw.prepare(raw, tmp_path / "small", axes="yx", resize=8).images(like=images),
        "count=0": lambda: test.bags(count=0),
        "not of a scan": lambda: pw.mix([scan.images(), images]),
        "`show` of their own": scan.images().show,
    }
    for cause, call in refused.items():
        with pytest.raises(pw.OptionError, match=cause):
            call()


@both
@pytest.mark.parametrize(("augment", "fraction"), [("photo", 1), (pw.Augment(crop=(0.1, 0.25)), 0.25)])
def test_images_are_resized_if_the_training_images_were(way, augment, fraction, tmp_path, caplog):
    # Interpolating a ramp gives each pixel's position in the photo.
    y, x = np.indices((48, 80), np.float32)
    source = write_npy(tmp_path / "ramps.npy", np.stack([y, x]))
    dataset = pw.prepare(source, tmp_path / "data.zarr", axes="cyx", dtype="keep")
    like = tmp_path / "model.json"
    dataset.images(16, augment=augment, normalize=None).preprocessing.save(like)
    images = pw.scan(source, like=like).images() if way == "scanned" else dataset.images(like=like)
    step = min(48, np.sqrt(fraction * 48 * 80)) / 16
    expected = (np.indices((16, 16)) - 7.5) * step + np.array([23.5, 39.5])[:, None, None]
    np.testing.assert_allclose(images[0]["image"][:, 2:-2, 2:-2], expected[:, 2:-2, 2:-2], atol=0.1)

    for mirrors in (True, pw.Augment(flips="x")):
        rows = dataset.images(like=like, augment=mirrors)[0]["image"][0]
        np.testing.assert_allclose(rows[2:-2], expected[0, 2:-2], atol=0.1)
    pw.predict(dataset[0], lambda batch: batch, like=like)
    assert "resized by a `crop`" in caplog.text
