"""Regions, instances, and labels that hold only in part of an item."""

import json

import numpy as np
import pytest
from scipy import ndimage

import patchwell as pw
from patchwell.stream.base_dataset import root_of
from patchwell.stream.drawing.report_pictures import write_report
from support.datasets import crop
from support.inputs import write_npy, write_text
from support.warping import expected

SHAPE = (40, 12, 14)
WARPS = pw.Augment(flips="zyx", turns="z", rotate=30, scale=(0.8, 1.2))


def prepare(folder, masks, **options):
    """Masks are by their path below the masks' folder. A path's first letter names its item."""
    for path, mask in masks.items():
        write_npy(folder / f"masks/{path}.npy", mask)
        write_npy(folder / f"images/{path[0]}.npy", np.random.default_rng(0).random(mask.shape, "f4"))
    axes = "zyx"[-mask.ndim :]
    return pw.prepare(folder / "images", folder / "out", masks=folder / "masks", axes=axes, patch=8, **options)


def under(sample, array):
    """An array's nearest voxels under a sample, and those of them where rounding doesn't decide."""
    return expected(array, sample["matrix"], sample["image"].shape[1:], order=0)


@pytest.fixture(scope="module")
def slab():
    mask = np.full(SHAPE, 255, np.uint8)
    mask[30:35] = np.random.default_rng(0).choice([0, 1, 2, 4], (5, *SHAPE[1:]))
    return mask


@pytest.fixture(scope="module")
def partial(slab, tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("partial"), {"a": slab}, ignore=255)


@pytest.mark.parametrize("sampler", ["random", "balanced", "grid"])
def test_ignored_voxels_have_no_weight_and_draw_no_patch(partial, slab, sampler, caplog):
    options = {"keys": ["weight", "matrix"], "ignore_index": -100, "length": None if sampler == "grid" else 20}
    patches = partial.patches(sampler=sampler, augment=WARPS, **options)
    assert not caplog.text
    for sample in patches:
        ids, clear = under(sample, np.where(slab == 255, 0, slab.astype(int) + 1))
        np.testing.assert_array_equal(sample["weight"][clear], ids[clear] > 0)
        np.testing.assert_array_equal(sample["target"][clear], np.where(ids, ids - 1, -100)[clear])
        assert sample["weight"].any()
    assert len(patches) == 20 if sampler != "grid" else {sample["origin"][0] for sample in patches} == {24, 32}


def test_unannotated_voxels_never_stream_as_background_unannounced(partial, caplog):
    assert {sample["origin"][0] for sample in partial.patches(target=None, length=40)} & set(range(20))
    assert not caplog.text
    partial.patches(target=["mask", "regions"], ignore_index=-1)
    assert "unannotated voxels as background in a; keys=['weight']" in caplog.text


def test_the_report_gives_no_advice_on_streaming(partial, tmp_path, caplog):
    write_report(root_of(partial), tmp_path / "report.html")
    assert "as background" not in caplog.text


def test_an_item_that_nobody_annotated_is_left_out(tmp_path, caplog):
    blank = np.full((8, 8), 255, np.uint8)
    masks = {"a": blank, "b": np.triu(blank), "c": np.triu(blank) | 1}
    dataset = prepare(tmp_path, masks, ignore=255)
    for samples in (dataset.images(ignore_index=-1), dataset.images(sampler="random", length=12, ignore_index=-1)):
        assert {sample["item"] for sample in samples} == {1, 2}
    assert "1 item without an annotated voxel left out: a" in caplog.text
    assert len(dataset.images(target=None)) == 3


def test_a_kept_column_never_replaces_a_target(tmp_path):
    table = write_text(tmp_path / "table.csv", "id,label,mask,mask_weight\na,x,1,2")
    dataset = prepare(tmp_path, {"a": np.eye(8, dtype=np.uint8)}, labels=table, columns="mask,mask_weight")
    assert dataset.images(keys=["mask"])[0]["mask"] == 1
    for key in ("mask", "mask_weight"):
        with pytest.raises(pw.OptionError, match=f"samples have a '{key}' of their own"):
            dataset.images(target=["mask"], keys=["weight", key])


def test_regions_are_given_by_the_values_in_the_files(partial, slab):
    regions = {"whole": [1, 2, 4], "core": ["1", 4], "enhancing": 4}
    options = {"augment": WARPS, "keys": ["matrix"], "length": 4, "channels_last": True}
    for sample in partial.patches(target="regions", regions=regions, target_stride=[1, 2], **options):
        values, clear = expected(slab, sample["matrix"], (8, 8, 8), order=0)
        wanted = np.stack([np.isin(values, members) for members in ([1, 2, 4], [1, 4], [4])], axis=-1)
        fine, coarse = sample["target"]
        assert fine.dtype == np.float32
        np.testing.assert_array_equal(fine[clear], wanted[clear])
        np.testing.assert_array_equal(coarse, fine[1::2, 1::2, 1::2])
    with pytest.raises(pw.OptionError, match="'core' has 3, which is neither a value in the masks nor a class"):
        partial.patches(target="regions", regions={"core": [1, 3]})


def test_nnunets_regions_are_the_default(tmp_path):
    mask = np.random.default_rng(0).integers(0, 4, (8, 8), np.uint8)
    labels = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}
    dataset = prepare(tmp_path, {"a": mask}, classes=write_text(tmp_path / "d.json", json.dumps({"labels": labels})))
    np.testing.assert_array_equal(dataset.images(target="regions")[0]["target"], [mask > 0, mask > 1, mask > 2])


def test_overlaps_are_kept_and_a_class_that_was_not_looked_for_has_no_weight(tmp_path):
    liver, tumour = np.random.default_rng(0).integers(0, 2, (2, 8, 8), np.uint8)
    dataset = prepare(tmp_path, {"a/liver": liver, "a/tumour": tumour, "b/liver": liver})
    both, one = dataset.images(target=["regions", "mask"], keys=["weight"], shuffle=False)
    np.testing.assert_array_equal(both["regions"], [liver, tumour])
    assert both["regions_weight"].all()
    assert both["mask_weight"].all()
    np.testing.assert_array_equal(one["regions_weight"], [np.ones((8, 8)), np.zeros((8, 8))])
    np.testing.assert_array_equal(one["mask_weight"], liver)


def test_an_annotated_region_covers_points(tmp_path, slab):
    for name in "ab":
        write_npy(tmp_path / f"images/{name}.npy", np.random.default_rng(0).random(SHAPE, "f4"))
        write_npy(tmp_path / f"where/{name}.npy", (slab != 255) | (name == "b"))
    picks = write_text(tmp_path / "picks.csv", "item,z,y,x\na,32,5,5\na,3,5,5\nb,3,5,5\n")
    options = {"points": picks, "annotated": tmp_path / "where", "axes": "zyx", "patch": 8}
    dataset = pw.prepare(tmp_path / "images", tmp_path / "out", **options)
    patches = dataset.patches(sampler="balanced", target="heatmap", radius="2vox", keys=["weight"], length=24)
    batch = next(patches.batches(24))
    assert set(batch["item"]) == {0, 1}
    for weight, item, origin in zip(batch["weight"], batch["item"], batch["origin"], strict=True):
        np.testing.assert_array_equal(weight, crop(((slab != 255) | (item == 1))[None], origin, (8, 8, 8)))
        assert weight.any()


@pytest.mark.parametrize("shape", [(19, 23), (9, 14, 12)])
def test_instances_boundaries_and_distances(tmp_path, shape):
    rng = np.random.default_rng(0)
    seeds = rng.random(shape) < 0.02
    nearest = ndimage.distance_transform_edt(~seeds, return_distances=False, return_indices=True)
    ids = np.where(rng.random(shape) < 0.7, rng.integers(1, 2**32, shape), 0)[*nearest].astype(np.uint32)
    dataset = prepare(tmp_path, {"a": ids}, mask_type="instances")
    targets = ["instances", "boundary", "distance"]
    for sample in dataset.patches(11, target=targets, augment=pw.Augment(flips=True), keys=["matrix"], length=4):
        objects, _ = under(sample, ids.astype(np.int64))
        is_inside = under(sample, np.ones(shape))[0] > 0
        np.testing.assert_array_equal(sample["instances"], objects)
        distances = np.zeros(objects.shape)
        for number in np.setdiff1d(objects, 0):
            is_object = objects == number
            distances[is_object] = ndimage.distance_transform_edt(is_object | ~is_inside)[is_object]
        np.testing.assert_allclose(sample["distance"], distances[None], rtol=1e-6)
        np.testing.assert_array_equal(sample["boundary"], distances[None] == 1)


def test_where_a_class_is_unknown_a_boundary_is_known_in_whole_objects(tmp_path):
    ids = np.pad(np.full((5, 5), 7, np.uint8), 2)
    datasets = [
        prepare(tmp_path / name, {"a": ids}, mask_type="instances", classes=[name]) for name in ("cell", "pore")
    ]
    mixed = pw.mix([dataset.images(target="boundary", keys=["weight"]) for dataset in datasets])
    np.testing.assert_array_equal(mixed[0]["weight"], [ids > 0])
    with pytest.raises(pw.OptionError, match="holds boundaries in the first patches and distances in"):
        pw.mix([datasets[0].images(target=name) for name in ("boundary", "distance")])


def test_instance_targets_need_instances(partial):
    with pytest.raises(pw.OptionError, match="mask_type='instances'"):
        partial.patches(target="boundary")
