"""Levels against NumPy's binning and other libraries' readers, and patches from them against a known ramp."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr

import patchwell as pw
from patchwell.core.space.geometry import Geometry
from patchwell.core.units import Spacing
from patchwell.store.parts.layout import halvings
from support.inputs import write_mrc, write_npy, write_ome_zarr

SHAPE = (37, 50, 71)


@pytest.fixture(autouse=True)
def _small_items_get_levels(monkeypatch, small_shards):
    monkeypatch.setattr("patchwell.store.parts.layout._COARSEST_SIDES", {3: 20, 2: 20})
    monkeypatch.setattr("patchwell.conversion.converting.pyramids._TILE_VALUES", 2**10)


def binned(values):
    """The mean of each 2×2×2 block, over the voxels that it has."""
    padded = np.pad(values.astype(np.float64), [(0, length % 2) for length in values.shape], constant_values=np.nan)
    depth, height, width = padded.shape
    return np.nanmean(padded.reshape(depth // 2, 2, height // 2, 2, width // 2, 2), axis=(1, 3, 5))


def levels_of(path):
    group = zarr.open_group(path, mode="r")
    return [group[level["path"]][...] for level in group.attrs["ome"]["multiscales"][0]["datasets"]]


def ramp(shape=SHAPE):
    z, y, x = np.indices(shape, np.float32)
    return 3 * z + 5 * y + 7 * x


def with_masks(tmp_path, rng, values):
    mask = rng.integers(0, 4, SHAPE, np.int8)
    write_mrc(tmp_path / "in/a.mrc", values)
    write_mrc(tmp_path / "masks/a.mrc", mask)
    return mask


@pytest.mark.parametrize(("dtype", "compression"), [("auto", "none"), ("keep", "zstd")])
def test_images_are_binned_and_masks_thinned(tmp_path, rng, dtype, compression):
    mask = with_masks(tmp_path, rng, rng.normal(size=SHAPE).astype(np.float32))
    options = {"masks": tmp_path / "masks", "dtype": dtype, "compression": compression}
    item = pw.prepare(tmp_path / "in", tmp_path / "out.zarr", pyramid=True, **options)[0]
    full, half, quarter = levels_of(item.zarr_path)
    np.testing.assert_allclose(half, binned(full), atol=0.5 if dtype == "auto" else 1e-6)
    np.testing.assert_allclose(quarter, binned(half), atol=0.5 if dtype == "auto" else 1e-6)
    np.testing.assert_equal(
        levels_of(f"{item.zarr_path}/labels/mask"), [mask, mask[::2, ::2, ::2], mask[::4, ::4, ::4]]
    )
    assert not pw.verify(tmp_path / "out.zarr").faults


def test_wide_channels_far_from_zero_keep_their_digits(tmp_path, rng):
    values = rng.normal(1e9, 1, (2, *SHAPE))
    source = write_npy(tmp_path / "a.npy", values)
    item = pw.prepare(source, tmp_path / "out.zarr", axes="czyx", dtype="keep", pyramid=True)[0]
    np.testing.assert_allclose(levels_of(item.zarr_path)[1], list(map(binned, values)), rtol=0, atol=1e-5)


def test_the_mean_of_huge_values_is_finite(tmp_path):
    values = ramp()
    values[:8] = -1e38
    source = write_mrc(tmp_path / "a.mrc", values)
    item = pw.prepare(source, tmp_path / "out.zarr", dtype="keep", pyramid=True)[0]
    np.testing.assert_allclose(levels_of(item.zarr_path)[1], binned(values), rtol=1e-6)


def test_other_libraries_take_the_pyramid(tmp_path, rng):
    from ome_zarr.io import parse_url
    from ome_zarr.reader import Reader
    from ome_zarr_models.v05 import Image, ImageLabel

    with_masks(tmp_path, rng, ramp())
    path = pw.prepare(tmp_path / "in", tmp_path / "out.zarr", masks=tmp_path / "masks", pyramid=True)[0].zarr_path
    image = Image.from_zarr(zarr.open_group(path, mode="r"))
    scale, translation = image.ome_attributes.multiscales[0].datasets[2].coordinateTransformations
    assert (scale.scale, translation.translation) == ([40] * 3, [15] * 3)
    ImageLabel.from_zarr(zarr.open_group(f"{path}/labels/mask", mode="r"))
    shapes = [[level.shape for level in node.data] for node in Reader(parse_url(path))() if node.data]
    assert shapes == [[SHAPE, (19, 25, 36), (10, 13, 18)]] * 2


def test_thick_slices_stay_until_the_others_catch_up():
    geometry = Geometry((30, 160, 160), 3, 1, Spacing((4.0, 1.0, 1.0), "mm"))
    assert halvings(geometry) == [(1, 2, 2), (1, 2, 2), (2, 2, 2)]
    assert halvings(Geometry((1, 41, 1), 2, 1, None)) == [(1, 2, 1), (1, 2, 1)]


def test_levels_come_and_go_without_converting(tmp_path, rng, monkeypatch):
    with_masks(tmp_path, rng, ramp())
    options = {"masks": tmp_path / "masks", "ignore": "3"}
    at_once = pw.prepare(tmp_path / "in", tmp_path / "once.zarr", pyramid=True, **options)[0]
    plain = pw.prepare(tmp_path / "in", tmp_path / "out.zarr", **options)[0]
    monkeypatch.delattr("patchwell.sources.source.Source.read")

    later = pw.prepare(tmp_path / "in", tmp_path / "out.zarr", pyramid=True)
    for array in ("", "/labels/mask"):
        np.testing.assert_equal(levels_of(later[0].zarr_path + array), levels_of(at_once.zarr_path + array))
    assert Path(later[0].zarr_path, "0/c.0.0.0").samefile(Path(plain.zarr_path, "0/c.0.0.0"))
    np.testing.assert_array_equal(later[0].read_mask(), plain.read_mask())
    assert pw.prepare(tmp_path / "in", tmp_path / "out.zarr").version == later.version

    old_part = plain.zarr_path
    del plain, later  # Windows deletes no open shard, under any of its names.
    shutil.rmtree(old_part)
    assert len(levels_of(pw.prepare(tmp_path / "in", tmp_path / "out.zarr", pyramid=False)[0].zarr_path)) == 1
    assert not pw.verify(tmp_path / "out.zarr").faults


def test_a_changed_mask_gets_new_levels_and_damage_is_found(tmp_path, rng):
    with_masks(tmp_path, rng, ramp())
    before = pw.prepare(tmp_path / "in", tmp_path / "out.zarr", masks=tmp_path / "masks", pyramid=True)[0]
    mask = rng.integers(0, 4, SHAPE, np.int8)
    write_mrc(tmp_path / "masks/a.mrc", mask)
    after = pw.prepare(tmp_path / "in", tmp_path / "out.zarr")[0]
    np.testing.assert_array_equal(levels_of(f"{after.zarr_path}/labels/mask")[1], mask[::2, ::2, ::2])
    shard = Path(after.zarr_path, "1/c.0.0.0")
    assert shard.samefile(Path(before.zarr_path, "1/c.0.0.0"))
    shard.write_bytes(b"\1\2" + shard.read_bytes()[2:])
    assert pw.verify(tmp_path / "out.zarr").damaged_items == ["a"]


def assert_shows_the_ramp(patches, margin=5):
    """Averaging and interpolating leave a ramp as it is, away from its edges."""
    compared = 0
    for sample in map(patches.__getitem__, range(6)):
        image = sample["image"][0]
        voxels = np.indices(image.shape).reshape(3, -1)
        places = sample["matrix"][:3, :3] @ voxels + sample["matrix"][:3, 3:]
        is_inner = ((places >= margin) & (places < np.array(SHAPE)[:, None] - 2 * margin)).all(axis=0)
        compared += is_inner.sum()
        np.testing.assert_allclose(image.ravel()[is_inner], (np.array([3, 5, 7]) @ places)[is_inner], atol=0.02)
    assert compared > 100


@pytest.mark.parametrize(("spacing", "unused"), [("20A", "02"), ("27A", "02"), ("40A", "01"), ("40,20,20A", "02")])
def test_patches_come_from_the_nearest_finer_level(tmp_path, rng, spacing, unused):
    with_masks(tmp_path, rng, ramp())
    options = {"masks": tmp_path / "masks", "dtype": "keep"}
    plain = pw.prepare(tmp_path / "in", tmp_path / "plain.zarr", **options)
    dataset = pw.prepare(tmp_path / "in", tmp_path / "out.zarr", pyramid=True, **options)
    for level in unused:
        shutil.rmtree(Path(dataset[0].zarr_path, level))
        shutil.rmtree(Path(dataset[0].zarr_path, "labels/mask", level))
    arguments = {"spacing": spacing, "normalize": None, "keys": ["matrix"], "target": "mask"}
    assert_shows_the_ramp(dataset.patches(8, augment=pw.Augment(rotate=20), **arguments), margin=7)
    if spacing != "27A":
        ours, theirs = (next(each.patches(12, **arguments).batches(4)) for each in (dataset, plain))
        np.testing.assert_array_equal(ours["target"], theirs["target"])
        np.testing.assert_array_equal(ours["origin"], theirs["origin"])


def test_prediction_sees_what_training_does(tmp_path, rng):
    source = write_mrc(tmp_path / "a.mrc", rng.normal(size=(32, 32, 32)).astype(np.float32))
    dataset = pw.prepare(source, tmp_path / "out.zarr", pyramid=True)
    patches = dataset.patches(16, spacing="20A", sampler="grid")
    seen = []
    pw.predict(dataset[0], lambda batch: seen.append(batch.copy()) or batch, like=patches)
    np.testing.assert_allclose(seen[0][0], patches[0]["image"], atol=1e-6)


@pytest.mark.parametrize("first", [None, 1])
def test_an_ome_zarrs_own_levels_are_used(tmp_path, first):
    """The level is binned and says nothing, or has every other voxel from the second on and says so."""
    values = ramp()
    source = write_ome_zarr(tmp_path / "a.zarr", values)
    group = zarr.open_group(source)
    half = values[1::2, 1::2, 1::2] if first else binned(values[:36, :, :70]).astype(np.float32)
    group.create_array("1", data=half)
    transformations = [{"type": "scale", "scale": [20.0] * 3}]
    if first:
        transformations.append({"type": "translation", "translation": [10.0] * 3})
    multiscales = group.attrs["multiscales"]
    multiscales[0]["datasets"].append({"path": "1", "coordinateTransformations": transformations})
    group.attrs["multiscales"] = multiscales
    dataset = pw.prepare(source, tmp_path / "out.zarr", copy=False)
    assert not pw.verify(tmp_path / "out.zarr").faults
    shutil.rmtree(source / "0")
    assert_shows_the_ramp(dataset.patches(8, spacing="25A", normalize=None, keys=["matrix"]))
    # The level's sides were rounded down, and the item's last voxels are still no padding.
    whole = dataset.patches((19, 25, 36), spacing="20A", normalize=None, sampler="grid")[0]["image"]
    assert whole[0, -1, -1, -1] == pytest.approx(half[-1, -1, -1], rel=0.01)


def test_each_time_point_and_chosen_channel_has_its_own_levels(tmp_path, monkeypatch):
    monkeypatch.setattr("patchwell.conversion.planning.items._MOST_PACKED_VALUES", 0)
    values = np.full((2, 3, *SHAPE), -1, np.float32)
    values[1, 2] = ramp()
    half = np.full((2, 3, 18, 25, 35), -1, np.float32)
    half[1, 2] = binned(ramp()[:36, :, :70])
    group = zarr.create_group(tmp_path / "a.zarr", zarr_format=2)
    datasets = []
    for name, array, size in [("0", values, 10), ("1", half, 20)]:
        group.create_array(name, data=array, chunks=(1, 2, 64, 16, 16))
        scale = {"type": "scale", "scale": [1, 1, size, size, size]}
        datasets.append({"path": name, "coordinateTransformations": [scale]})
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "angstrom"} for name in "zyx"]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": datasets}]
    dataset = pw.prepare(tmp_path / "a.zarr", tmp_path / "out.zarr", copy=False, axes="nczyx", channels="2,1")
    shutil.rmtree(tmp_path / "a.zarr/0")
    assert_shows_the_ramp(dataset.select([dataset[1].id]).patches(8, spacing="25A", normalize=None, keys=["matrix"]))


def test_one_chosen_file_of_an_items_channels_is_read_in_full(tmp_path, monkeypatch):
    monkeypatch.setattr("patchwell.conversion.planning.items._MOST_PACKED_VALUES", 0)
    (tmp_path / "in/imagesTr").mkdir(parents=True)
    description = {"channel_names": {"0": "a", "1": "b"}, "labels": {"background": 0}, "file_ending": ".tif"}
    (tmp_path / "in/dataset.json").write_text(json.dumps(description))
    for channel in range(2):
        with tifffile.TiffWriter(tmp_path / f"in/imagesTr/a_000{channel}.tif") as tiff:
            tiff.write(np.full((128, 128), 5 + channel, np.uint8), tile=(16, 16), subifds=1)
            tiff.write(np.zeros((64, 64), np.uint8), tile=(16, 16), subfiletype=1)
    dataset = pw.prepare(tmp_path / "in", tmp_path / "out.zarr", copy=False, spacing="1um", channels="0")
    np.testing.assert_allclose(dataset.patches(8, spacing="3um", normalize=None)[0]["image"], 5, rtol=1e-5)


def test_a_tiffs_own_levels_are_used(tmp_path, monkeypatch):
    monkeypatch.setattr("patchwell.conversion.planning.items._MOST_PACKED_VALUES", 0)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(np.eye(128, dtype=np.uint8), tile=(16, 16), subifds=2)
        for level in (1, 2):
            tiff.write(np.full((128 >> level,) * 2, 10 * level, np.uint8), tile=(16, 16), subfiletype=1)
    dataset = pw.prepare(tmp_path / "a.tif", tmp_path / "out.zarr", copy=False, spacing="1um")
    for spacing, value in [("3um", 10), ("5um", 20)]:
        np.testing.assert_allclose(dataset.patches(8, spacing=spacing, normalize=None)[0]["image"], value, rtol=1e-5)
    coarser = pw.prepare(tmp_path / "a.tif", tmp_path / "one.zarr", copy=False, level=1)
    assert [level.steps.tolist() for level in coarser[0]._reader.image[0].levels] == [[1, 2, 2]]
