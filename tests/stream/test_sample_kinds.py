"""Particles, slices, views, weighed items and mixes."""

import pickle

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import patchwell as pw
from support.datasets import crop
from support.inputs import write_npy, write_text
from support.warping import assert_follows

SHAPE = (9, 20, 22)
COORDS = np.array([[4.2, 9.6, 8.1], [0.0, 19.0, 2.7], [5.0, 10.0, 12.0]])
ANGLES = [(30, 50, 70), (0, 0, 90), (-120, 10, 5)]


def prepare(folder, images, masks, classes, **options):
    for name in images:
        write_npy(folder / f"images/{name}.npy", images[name])
        write_npy(folder / f"masks/{name}.npy", masks[name])
    options |= {"masks": folder / "masks", "classes": classes, "dtype": "float32", "spacing": "10A"}
    return pw.prepare(folder / "images", folder / "out", axes="zyx", patch=8, **options)


@pytest.fixture(scope="module")
def arrays():
    rng = np.random.default_rng(0)
    images = {name: rng.normal(size=SHAPE).astype("f4") for name in "ab"}
    return images, {name: rng.integers(0, 3, SHAPE, np.uint8) for name in "ab"}


@pytest.fixture(scope="module")
def cells(arrays, tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("cells"), *arrays, classes=["wall", "core"])


@pytest.fixture(scope="module")
def picked(arrays, tmp_path_factory):
    folder = tmp_path_factory.mktemp("picked")
    names = ["TomoName", "CoordinateZ", "CoordinateY", "CoordinateX", "AngleRot", "AngleTilt", "AnglePsi"]
    rows = [
        " ".join(map(str, [item, *point, *angles])) for item, point, angles in zip("aab", COORDS, ANGLES, strict=True)
    ]
    write_text(folder / "dot.star", "\n".join(["data_particles", "loop_", *(f"_rln{name}" for name in names), *rows]))
    return prepare(folder, *arrays, classes=["core", "pore", "dot"], points={"dot": folder / "dot.star"}, radius="2vox")


def pose(number):
    return Rotation.from_euler("ZYZ", ANGLES[number], degrees=True).inv().as_matrix()[::-1, ::-1]


def test_each_particle_comes_once_centred_and_padded(arrays, picked):
    batch = next(picked.particles(6, normalize=None, keys=["rotation"]).batches(4))
    assert sorted(batch["particle"][batch["valid"]]) == [0, 1, 2]
    assert (batch["label"] == len(picked.classes) - 1).all()
    for image, number, rotation in zip(batch["image"], batch["particle"], batch["rotation"], strict=True):
        whole = arrays[0]["aab"[number]]
        np.testing.assert_array_equal(image, crop(whole[None], COORDS[number].round().astype(int) - 3, (6,) * 3))
        np.testing.assert_allclose(rotation, pose(number), atol=1e-6)


def test_an_aligned_particle_is_in_the_frame_of_its_reference(arrays, picked):
    for sample in picked.particles(6, align=True, normalize=None, keys=["rotation"]):
        number = sample["particle"]
        matrix = np.eye(4)
        matrix[:3] = np.column_stack([pose(number), COORDS[number] - pose(number) @ (3, 3, 3)])
        assert_follows(sample["image"][0], arrays[0]["aab"[number]], matrix)
        np.testing.assert_allclose(sample["rotation"], np.eye(3), atol=1e-6)


def test_a_pose_follows_the_augmentation(picked):
    augment = pw.Augment(flips="zyx", turns="zyx", rotate=90, scale=(0.7, 1.4))
    for sample in picked.particles(6, augment=augment, keys=["rotation", "matrix"]):
        in_item = sample["matrix"][:3, :3] @ sample["rotation"]
        np.testing.assert_allclose(in_item / np.linalg.norm(in_item, axis=0), pose(sample["particle"]), atol=1e-5)


def test_particles_need_points_and_aligning_needs_angles(cells, tmp_path, arrays):
    with pytest.raises(pw.OptionError, match="`particles` needs points"):
        cells.particles(4)
    plain = prepare(tmp_path, *arrays, classes=None, points=write_text(tmp_path / "a.csv", "x,y,z\n1,2,3\n"))
    with pytest.raises(pw.OptionError, match="some of a have none"):
        plain.particles(4, align=True)


def test_every_slice_comes_with_its_neighbours(arrays, cells):
    images, masks = arrays
    slices = cells.select(["b"]).slices((20, 22), context=2, sampler="grid", shuffle=False, normalize=None)
    batch = next(slices.batches(len(slices)))
    padded = np.pad(images["b"], ((2, 2), (0, 0), (0, 0)))
    np.testing.assert_array_equal(batch["image"], [padded[z : z + 5] for z in range(9)])
    np.testing.assert_array_equal(batch["target"], masks["b"])
    assert (slices.preprocessing.context, slices.preprocessing.size) == (2, (1, 20, 22))
    assert slices.show(2)._repr_html_().count("<img") == 2


def test_slices_are_augmented_as_one_image(arrays, cells):
    images, masks = arrays
    augment = pw.Augment(flips=True, turns=True, rotate=180, scale=(0.7, 1.4))
    options = {"sampler": "balanced", "augment": augment, "normalize": None, "keys": ["matrix", "id"], "length": 6}
    for sample in cells.slices(12, context=1, channels_last=True, **options):
        assert (sample["image"].shape, sample["target"].shape) == ((12, 12, 3), (12, 12))
        z = sample["origin"][0]
        padded = np.pad(images[sample["id"]], ((1, 1), (0, 0), (0, 0)))
        for channel in range(3):
            assert_follows(sample["image"][..., channel], padded[z + channel], sample["matrix"][1:, 1:])
        assert_follows(sample["target"], masks[sample["id"]][z], sample["matrix"][1:, 1:], order=0)


@pytest.mark.parametrize("context", [0, 2])
def test_predict_feeds_a_model_the_slices_that_it_was_trained_on(arrays, cells, tmp_path, context):
    cells.slices((8, 12), context=context, normalize=None).preprocessing.save(tmp_path / "like.json")
    padded = np.pad(arrays[0]["a"], ((context, context), (0, 0), (0, 0)))
    wanted = [padded[first : first + 9] for first in range(2 * context + 1)]
    scanned = pw.scan(write_npy(tmp_path / "a.npy", arrays[0]["a"]), like=tmp_path / "like.json")[0]

    def model(batch):
        assert batch.shape[1:] == (2 * context + 1, 8, 12)
        return batch

    for item in (cells["a"], scanned):
        np.testing.assert_allclose(pw.predict(item, model, like=tmp_path / "like.json", mirror="yx"), wanted, atol=1e-5)


def test_a_blur_keeps_slices_apart(cells):
    plain, blurred = (
        cells.slices(16, context=1, augment=pw.Augment(flips=False, blur=blur))[0]["image"] for blur in (None, 1)
    )
    wanted = ndimage.gaussian_filter(plain, (0, 1, 1), truncate=3)
    np.testing.assert_allclose(blurred[:, 3:-3, 3:-3], wanted[:, 3:-3, 3:-3], atol=1e-4)


@pytest.mark.parametrize("transform", [None, lambda sample, rng: sample | {"drawn": rng.random()}])
def test_views_are_other_augmentations_of_one_place(cells, transform):
    options = {"augment": pw.Augment(rotate=30, noise=0.1), "transform": transform, "keys": ["matrix"]}
    views = cells.patches(views=2, **options)
    batch = next(views.batches(3))
    plain = next(cells.patches(**options).batches(3))
    for key in plain:
        is_shared = key in ("item", "origin")
        np.testing.assert_array_equal(batch[key] if is_shared else batch[key][:, 0], plain[key])
        np.testing.assert_array_equal(views[2][key], batch[key][2])
        assert is_shared or (batch[key][:, 0] != batch[key][:, 1]).any()
    centres = batch["matrix"] @ (3.5, 3.5, 3.5, 1)
    np.testing.assert_allclose(centres[:, 0], centres[:, 1])


@pytest.mark.parametrize("sampler", ["random", "balanced"])
def test_items_are_drawn_by_their_weights(cells, sampler):
    def share_of_b(weights):
        return next(cells.patches(1, sampler=sampler, item_weights=weights, length=600).batches(600))["item"].mean()

    assert share_of_b({"b": 3}) == pytest.approx(0.75, abs=0.06)
    assert share_of_b([1, 0]) == 0
    with pytest.raises(pw.OptionError, match="there is no item 'c'"):
        share_of_b({"c": 1})


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_mix_joins_classes_by_name(arrays, cells, picked, monkeypatch, in_place, channels_last):
    monkeypatch.setattr("patchwell.stream.batching.mixture._LARGE_SAMPLE", 1 if in_place else 10**9)
    options = {"keys": ["weight", "id"], "normalize": None, "channels_last": channels_last}
    mixed = pw.mix([cells.patches(**options), picked.patches(**options)], weights=[1, 3], length=12)
    assert mixed.classes[:4] == ["background", "wall", "core", "pore"]
    batch = next(pickle.loads(pickle.dumps(mixed)).batches(12))
    assert np.bincount(batch["source"]).tolist() == [3, 9]
    assert (np.diff(batch["source"]) < 0).any()
    for row, (source, name, origin) in enumerate(zip(batch["source"], batch["id"], batch["origin"], strict=True)):
        image, mask = (crop(whole[name][None], origin, (8,) * 3)[0] for whole in arrays)
        np.testing.assert_array_equal(batch["image"][row].squeeze(), image)
        np.testing.assert_array_equal(batch["target"][row], np.array([[0, 1, 2], [0, 2, 3]])[source][mask.astype(int)])
        # Each lacks a class of the other, which may lie anywhere in its background.
        np.testing.assert_array_equal(batch["weight"][row], mask > 0)
        for key, value in mixed[row].items():
            np.testing.assert_array_equal(value, batch[key][row])


def test_a_mix_of_ordered_grids_has_each_patch_once_on_any_ranks(cells):
    grids = [cells.select([name]).patches(sampler="grid", shuffle=False, keys=["weight"]) for name in "ab"]
    mixed = pw.mix(grids)
    batches = [batch for rank in range(2) for batch in mixed.batches(5, epoch=0, rank=rank, world_size=2)]
    assert sum(batch["valid"].sum() for batch in batches) == len(mixed) == 2 * len(grids[0])
    assert sum(batch["weight"].sum() for batch in batches) == 2 * np.prod(SHAPE)
    assert "b at (0, 0, 0)" in mixed.show(2)._repr_html_()


def test_a_grid_goes_round_again_if_its_share_is_larger(cells):
    small = cells.images(8, keys=["weight"])
    batch = next(pw.mix([small, small], weights=[1, 3], length=8).batches(8))
    assert batch["valid"].all()
    assert batch["weight"].all()
    assert np.bincount(batch["item"][batch["source"] == 1]).tolist() == [3, 3]


def test_a_short_share_of_an_ordered_grid_is_spread_over_it(cells):
    grid = cells.patches(sampler="grid", shuffle=False)
    assert sorted(sample["item"] for sample in pw.mix([grid], length=4)) == [0, 0, 1, 1]


def test_a_mix_of_masks_and_points_knows_neither_background(cells, picked, caplog):
    options = {"keys": ["weight"], "sampler": "balanced"}
    for sample in pw.mix([cells.patches(**options), picked.patches(target="sphere", **options)], length=6):
        np.testing.assert_array_equal(sample["weight"], sample["target"] > 0)

    mixed = pw.mix([cells.patches(target="regions", **options), picked.patches(target="heatmap", **options)], length=6)
    for sample in mixed:
        known = np.array(mixed.classes[1:])[sample["weight"].any(axis=(1, 2, 3))]
        assert known.tolist() == [["wall", "core"], ["dot"]][sample["source"]]

    caplog.clear()
    pw.mix([dataset.patches(target=["mask", "regions"], ignore_index=-1) for dataset in (cells, picked)])
    assert "position 0 lack the classes pore" in caplog.text


def test_a_mix_has_one_ignore_index_that_is_no_class(cells, picked):
    with pytest.raises(pw.OptionError, match="ignore_index=3 is the id of the class 'pore'"):
        pw.mix([cells.patches(ignore_index=3), picked.patches()])
    with pytest.raises(pw.OptionError, match="differ in `ignore_index`"):
        pw.mix([cells.patches(ignore_index=255), picked.patches(ignore_index=-100)])


def test_an_ordered_grid_at_another_spacing_weighs_each_served_voxel_once(cells):
    patches = cells.patches(sampler="grid", shuffle=False, spacing="30A", keys=["weight"])
    assert sum(sample["weight"].sum() for sample in patches) == 2 * np.prod(np.rint(np.divide(SHAPE, 3)))


def test_a_mix_needs_samples_of_one_form(cells):
    with pytest.raises(pw.OptionError, match=r"holds the regions \['a'\] in the first patches and the regions \['b'\]"):
        pw.mix([cells.patches(target="regions", regions={name: 1}) for name in "ab"])
    with pytest.raises(pw.OptionError, match=r"is .* of .*8×8×8 in the first patches and .* of .*4×4×4"):
        pw.mix([cells.patches(8), cells.patches(4)])
    with pytest.raises(pw.OptionError, match="'target' is int64 of 8×8×8 in the first patches and missing"):
        pw.mix([cells.patches(), cells.patches(target=None)])
