"""Saved preprocessing, scanning raw files, and sliding windows."""

import json
import tracemalloc
from itertools import product

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from ome_zarr_models.v05.image import Image as OmeImage
from scipy.ndimage import map_coordinates

import patchwell as pw
from support.datasets import crop, snapshot
from support.inputs import noise, write_mrc, write_npy, write_ome_zarr, write_picture

TREATMENTS = [
    {},
    {"normalize": "item"},
    {"normalize": "dataset"},
    {"normalize": "minmax"},
    {"normalize": "percentile", "percentiles": (3, 99.8)},
    {"normalize": None},
    {"windows": [(3, 9), (5, 6)]},
]


def identity(batch):
    return batch


@pytest.fixture(
    scope="module",
    params=[(3, {}), (3, {"resample": "13A", "clip": "1,99"}), (2, {"resize": (21, 50), "clip": "2,98"})],
    ids=str,
)
def job(request, tmp_path_factory):
    (ndim, options), folder, rng = request.param, tmp_path_factory.mktemp("job"), np.random.default_rng(0)
    for number, shape in enumerate([(20, 30, 41), (9, 35, 30), (12, 30, 30)]):
        values = noise(rng, shape[-ndim:]) * (1 + number) + 5
        write_mrc(folder / "raw" / f"{number}.mrc", values)
    return folder, pw.prepare(folder / "raw", folder / "out", patch=16, folds=3, **options)


@pytest.mark.parametrize("treatment", TREATMENTS, ids=str)
def test_a_scanned_item_is_the_prepared_one_and_identity_gives_it_back(job, tmp_path, treatment):
    folder, dataset = job
    side = dataset.split("val", fold=0)
    side.patches(**treatment).preprocessing.save(tmp_path / "prep.json")
    assert pw.Preprocessing.load(tmp_path / "prep.json") == side.patches(**treatment).preprocessing
    before, scanned = snapshot(folder), pw.scan(folder / "raw", like=tmp_path / "prep.json")
    assert scanned.ids == dataset.ids

    for raw, item in zip(scanned, dataset, strict=True):
        for name in ("shape", "source_shape", "channels", "spacing", "spacing_unit"):
            assert getattr(raw, name) == getattr(item, name)
        np.testing.assert_allclose([raw.stats.mean, raw.stats.std], [item.stats.mean, item.stats.std], rtol=1e-12)
        assert np.sqrt(np.mean((raw.read() - item.read()) ** 2)) <= 1.01 * item.error * item.stats.std
        np.testing.assert_array_equal(
            raw.read(-3, 30), crop(raw.read(), [-3] * len(item.shape), [30] * len(item.shape))
        )
    trained_on = side.images(**treatment)[0]["image"]
    for item in (scanned[side.ids[0]], side[0]):
        np.testing.assert_allclose(pw.predict(item, identity, like=tmp_path / "prep.json"), trained_on, atol=3e-4)
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    "options", [{}, {"min_foreground": 0.96}, {"channels_last": True, "windows": [(3, 9), (5, 6)]}]
)
def test_a_scanned_bag_is_the_prepared_one(job, tmp_path, options):
    bags = job[1].bags(10, stride=7, **options)
    bags.preprocessing.save(tmp_path / "prep.json")
    for item, bag in zip(pw.scan(job[0] / "raw", like=tmp_path / "prep.json"), bags, strict=True):
        raw = item.bag(channels_last=options.get("channels_last", False))
        assert (
            (raw.item, raw.id, item.file)
            == (bag.item, bag.id, job[1][bag.id].file)
            == (bag.item, bag.id, f"{bag.id}.mrc")
        )
        np.testing.assert_array_equal(raw.origins, bag.origins)
        np.testing.assert_allclose(np.concatenate(list(raw.chunks(4))), bag.take(range(len(bag))), atol=3e-4)
    with pytest.raises(pw.OptionError, match="like` bags"):
        pw.scan(job[0] / "raw", like=job[1].patches())[0].bag()


def test_the_figures_are_those_of_training_and_not_of_the_test_set(tmp_path, rng):
    train, test = noise(rng, (4, 20, 20)) * 3 + 1e5, noise(rng, (2, 30, 25)).astype(np.float64) + 1e5 + 7
    test[0, 3, 4] = np.nan
    dataset = pw.prepare(write_npy(tmp_path / "train.npy", train), tmp_path / "out", axes="nyx")
    scanned = pw.scan(write_npy(tmp_path / "test.npy", test), like=dataset.patches(8))
    expected = np.nan_to_num((test - train.mean(dtype=float)) / train.std(dtype=float))
    np.testing.assert_allclose([pw.predict(item, identity)[0] for item in scanned], expected, atol=1e-5)


@settings(max_examples=40)
@given(data=st.data())
def test_windows_are_blended_as_by_a_whole_volume_of_weights(job, data):
    item = job[1][0]
    size = data.draw(st.tuples(*[st.integers(6, 44)] * len(item.shape)), label="size")
    overlap = data.draw(st.sampled_from([0, 0.25, 0.5, 3]), label="overlap")
    last = data.draw(st.booleans(), label="last")
    ramp = np.arange(np.prod(size), dtype=np.float32).reshape(size) / np.prod(size)

    def model(batch):
        """It depends on the place within the window, and on all of the window."""
        plane = batch[..., 0] if last else batch[:, 0]
        means = plane.mean(axis=tuple(range(1, plane.ndim)), keepdims=True)
        return np.stack([plane + ramp, plane * 0 + means], axis=-1 if last else 1)

    values, padded = pw.predict(item, identity), np.maximum(item.shape, size)
    values, sums, weights = crop(values, [0] * len(size), padded), np.zeros((2, *padded)), np.zeros(padded)
    bell = np.prod(
        np.meshgrid(*(np.exp(-32 * ((np.arange(n) - (n - 1) / 2) / n) ** 2) for n in size), indexing="ij"), 0
    )
    strides = [n - (overlap if isinstance(overlap, int) else int(n * overlap)) for n in size]
    for origin in product(
        *({*range(0, end - n, step), end - n} for end, n, step in zip(padded, size, strides, strict=True))
    ):
        window = tuple(map(slice, origin, np.add(origin, size)))
        sums[:, *window] += bell * [values[0][window] + ramp, np.full(size, values[0][window].mean())]
        weights[window] += bell
    scores = pw.predict(item, model, size=size, overlap=overlap, channels_last=last, batch_size=5)
    assert scores.dtype == np.float32
    expected = (sums / weights)[:, *map(slice, item.shape)]
    np.testing.assert_allclose(np.moveaxis(scores, -1, 0) if last else scores, expected, atol=1e-5)


@pytest.mark.parametrize("to_source", [False, True])
def test_the_output_is_an_ome_zarr_image_of_the_same_scores(job, tmp_path, to_source):
    item = job[1][0]
    stored = pw.predict(item, lambda batch: batch[:, 0], to_source=to_source, output=tmp_path / "scores.zarr")
    assert stored.shape == (1, *(item.source_shape if to_source else item.shape))
    np.testing.assert_array_equal(stored[...], pw.predict(item, identity, to_source=to_source))
    (image,) = OmeImage.from_zarr(zarr.open_group(tmp_path / "scores.zarr", mode="r")).attributes.ome.multiscales
    spacing = [10] * len(item.shape) if to_source else item.spacing
    np.testing.assert_allclose(image.datasets[0].coordinateTransformations[0].scale, [1, *spacing], rtol=1e-6)
    with pytest.raises(pw.OptionError, match="is there already"):
        pw.predict(item, identity, output=tmp_path / "scores.zarr")


def test_overwrite_replaces_a_file_once_the_new_one_is_whole_but_no_other_folder(job, tmp_path):
    item = job[1][0]
    output = tmp_path / "scores.tif"
    output.write_text("earlier")
    with pytest.raises(pw.OptionError, match="pass overwrite=True"):
        pw.predict(item, identity, output=output)
    with pytest.raises(ZeroDivisionError):
        pw.predict(item, lambda batch: 1 / 0, output=output, overwrite=True)
    assert output.read_text() == "earlier"
    pw.predict(item, identity, output=output, overwrite=True)
    assert output.read_bytes() == pw.predict(item, identity, output=tmp_path / "new.tif").read_bytes()

    for name in ("folder.zarr", "folder.tif"):
        write_npy(tmp_path / name / "kept.npy", np.eye(2))
        with pytest.raises(pw.OptionError, match="is there already"):
            pw.predict(item, identity, output=tmp_path / name, overwrite=True)


def test_overwrite_replaces_an_earlier_prediction_unless_it_was_added_to(job, tmp_path):
    item = job[1][0]
    output = tmp_path / "scores.zarr"
    earlier = pw.predict(item, identity, output=output)[:]
    with pytest.raises(pw.OptionError, match="pass overwrite=True"):
        pw.predict(item, identity, output=output)
    np.testing.assert_allclose(pw.predict(item, np.negative, output=output, overwrite=True)[:], -earlier)
    assert list(tmp_path.iterdir()) == [output]

    notes = write_npy(output / "notes.npy", np.eye(2))
    with pytest.raises(pw.OptionError, match="only a local prediction"):
        pw.predict(item, identity, output=output, overwrite=True)
    assert notes.exists()


@pytest.mark.parametrize(
    ("shape", "options"),
    [((40, 30, 50), {"resample": "23A"}), ((70, 50), {"resize": (20, 31)}), ((33, 9, 20), {"resize": 8})],
)
def test_scores_go_back_to_where_they_lie_in_the_source(tmp_path, rng, monkeypatch, shape, options):
    monkeypatch.setattr("patchwell.inference.way_back._RESAMPLED_VALUES", 300)
    dataset = pw.prepare(write_mrc(tmp_path / "a.mrc", noise(rng, shape)), tmp_path / "out", **options)
    small, places = pw.predict(dataset[0], identity, size=6)[0], np.indices(shape, float)
    for axis, (old, new) in enumerate(zip(shape, small.shape, strict=True)):
        places[axis] = places[axis] / 2.3 if "resample" in options else (places[axis] + 0.5) * new / old - 0.5
    expected = map_coordinates(small, places, order=1, mode="nearest")
    for item in (dataset[0], pw.scan(tmp_path / "a.mrc", like=dataset.patches())[0]):
        np.testing.assert_allclose(pw.predict(item, identity, size=6, to_source=True)[0], expected, atol=3e-4)


def test_an_enlarged_item_shrinks_back(tmp_path):
    ramp = np.add.outer(np.arange(30.0), 2 * np.arange(20.0))
    dataset = pw.prepare(write_npy(tmp_path / "a.npy", ramp), tmp_path / "out", resize=(90, 100))
    back = pw.predict(dataset[0], identity, size=16, like=dataset.patches(normalize=None), to_source=True)
    np.testing.assert_allclose(back[0, 2:-2, 2:-2], ramp[2:-2, 2:-2], atol=0.01)


def test_memory_does_not_grow_with_depth(tmp_path, rng):
    shallow = write_mrc(tmp_path / "shallow.mrc", noise(rng, (64, 128, 128)))
    deep = write_mrc(tmp_path / "deep.mrc", noise(rng, (640, 128, 128)))
    like = pw.prepare(shallow, tmp_path / "out", resample="10,11,11A").patches(32, normalize="dataset")
    peaks = []
    # The first run loads the kernels.
    for source in (shallow, shallow, deep):
        item = pw.scan(source, like=like)[0]
        tracemalloc.start()
        pw.predict(item, lambda batch: batch.repeat(2, axis=1), output=tmp_path / f"scores{len(peaks)}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
    assert peaks[2] < 640 * 128 * 128 * 4


def test_a_layouts_options_travel_with_the_model(tmp_path, rng):
    for subset, name in [("train", "tomo_a"), ("test", "tomo_b")]:
        for z in range(5):
            write_picture(
                tmp_path / "byu" / subset / name / f"slice_{z:04}.jpg", rng.integers(255, size=(16, 16), dtype="u1")
            )
    (tmp_path / "byu/train_labels.csv").write_text(
        "tomo_id,Motor axis 0,Motor axis 1,Motor axis 2,Voxel spacing\ntomo_a,1,2,3,13.1"
    )
    like = pw.prepare(tmp_path / "byu", tmp_path / "out").patches(4)
    for scanned in (pw.scan(tmp_path / "byu/test", like=like), pw.scan(tmp_path / "byu", like=like, subset="test")):
        assert [(item.id.rpartition("/")[2], item.shape) for item in scanned] == [("tomo_b", (5, 16, 16))]


def test_unlike_files_are_bad_input_but_grey_is_made_colour(tmp_path, rng):
    colour, grey = rng.integers(255, size=(9, 9, 3), dtype="u1"), rng.integers(255, size=(12, 10), dtype="u1")
    like = pw.prepare(write_picture(tmp_path / "a.png", colour), tmp_path / "out", resize=6).images(normalize=None)
    write_picture(tmp_path / "test/grey.png", grey)
    (item,) = pw.scan(tmp_path / "test", like=like)
    assert item.read().shape == (3, 6, 6)
    assert (item.read() == item.read()[0]).all()

    (tmp_path / "test/empty.png").touch()
    write_ome_zarr(tmp_path / "test/volume.zarr", noise(rng, (3, 4, 5)))
    with pytest.raises(pw.SourceError, match=r"(?s)empty.*3D with 1 channel, and the training data 2D with 3"):
        pw.scan(tmp_path / "test", like=like)
    scanned = pw.scan(tmp_path / "test", like=like, on_error="skip")
    assert (scanned.ids, sorted(scanned.skipped)) == (["grey"], ["empty.png", "volume"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"fn": lambda batch: batch[..., 1:]}, "fn returned the shape"),
        ({"fn": lambda batch: None}, "fn returned the shape"),
        ({"fn": lambda batch: np.moveaxis(batch, 1, -1)}, "channels_last=False"),
        ({"fn": lambda batch: batch.argmax(axis=1)}, "can't be blended"),
        ({"overlap": 1.0}, "overlap"),
        ({"overlap": 16}, "overlap"),
        ({"batch_size": 0}, "batch_size"),
        ({"like": 3}, "expected patches"),
    ],
)
def test_a_call_that_fails_leaves_nothing(job, tmp_path, arguments, cause):
    with pytest.raises(pw.OptionError, match=cause):
        pw.predict(job[1][0], **{"fn": identity, "output": tmp_path / "scores"} | arguments)
    assert not (tmp_path / "scores").exists()


def test_a_model_that_fails_halfway_leaves_nothing(job, tmp_path):
    answers = [1] * 30
    with pytest.raises(IndexError):
        pw.predict(job[1][0], lambda batch: batch * answers.pop(), size=4, batch_size=1, output=tmp_path / "s")
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"patchwell_preprocessing": 99}, "upgrade Patchwell"),
        ({"normalize": "zscore"}, "normalize makes no sense"),
        ({"std": [1, 2]}, "mean or std makes no sense"),
        ({"reading": {"clip": [5, 95]}}, "`like` has (clip|resample|resize)="),
    ],
)
def test_a_preprocessing_that_does_not_fit_is_refused(job, tmp_path, change, cause):
    job[1].patches().preprocessing.save(file := tmp_path / "prep.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(pw.OptionError, match=cause):
        pw.predict(job[1][0], identity, like=file)
    with pytest.raises(pw.OptionError, match="scan has no option 'resize'"):
        pw.scan(job[0] / "raw", like=job[1].patches(), resize=8)


def test_a_recipe_gives_prepare_its_options(tmp_path, rng):
    (tmp_path / "recipe.toml").write_text('source = "elsewhere"\nresize = 8\npatch = 4\nlabels = "{source}/labels.csv"')
    source = write_mrc(tmp_path / "raw/a.mrc", noise(rng)).parent
    (source / "labels.csv").write_text("id,label\na,cat")
    dataset = pw.prepare(source, tmp_path / "out", config=tmp_path / "recipe.toml", patch=2)
    assert (dataset[0].shape, dataset.patches().preprocessing.size) == ((8, 8, 8), (2, 2, 2))
    assert dataset.label_classes == ["cat"]
