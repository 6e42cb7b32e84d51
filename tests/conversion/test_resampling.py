"""`resample`, `resize`, `clip` and `dtype` through `prepare`, over simulated data."""

import gzip

import nibabel
import numpy as np
import pytest
import zarr
from PIL import Image
from scipy import ndimage

import patchwell as pw
from support.inputs import noise, write_mrc, write_npy, write_picture

SHAPE = (41, 70, 150)


def filtered(array, centres, steps):
    """The whole array at once, by a triangle as wide as the coarser grid."""
    for axis, (new, step) in enumerate(zip(centres, steps, strict=True), -len(steps)):
        weights = np.maximum(1 - abs(new[:, None] - np.arange(array.shape[axis])) / max(step, 1), 0)
        array = np.moveaxis(np.tensordot(weights / weights.sum(1, keepdims=True), array, (1, axis)), 0, axis)
    return array


def nearest(mask, centres):
    return ndimage.map_coordinates(mask, np.meshgrid(*centres, indexing="ij"), order=0, mode="nearest")


def resampled_centres(shape, steps):
    return [np.arange(int(side / step + 0.5)) * step for side, step in zip(shape, steps, strict=True)]


def resized_centres(shape, size):
    return [(np.arange(new) + 0.5) * old / new - 0.5 for old, new in zip(shape, size, strict=True)]


def gzipped(path):
    (packed := path.with_name(f"{path.name}.gz")).write_bytes(gzip.compress(path.read_bytes(), 1))
    return packed


@pytest.mark.parametrize(
    ("options", "steps", "pack"),
    [
        ({"resample": "1.37,0.71,1.1nm"}, (1.37, 0.71, 1.1), str),
        ({"resample": "10,20,8A"}, (1, 2, 0.8), gzipped),
        ({"resize": (50, 33, 101)}, np.divide(SHAPE, (50, 33, 101)), str),
    ],
)
def test_volumes_have_no_seams(tmp_path, rng, small_shards, monkeypatch, options, steps, pack):
    monkeypatch.setattr("patchwell.sources.grids.resampling._READ_VALUES", 2**15)
    image, target = noise(rng, SHAPE), rng.integers(9, size=SHAPE, dtype=np.int16)
    mask = rng.choice(np.uint16([0, 2, 9]), SHAPE)
    source, masks, paired = (
        pack(write_mrc(tmp_path / f"{at}.mrc", one)) for at, one in enumerate([image, mask, target])
    )
    (item,) = pw.prepare(source, tmp_path / "out", masks=masks, paired=paired, dtype="keep", memory="400MB", **options)

    centres = resized_centres(SHAPE, options["resize"]) if "resize" in options else resampled_centres(SHAPE, steps)
    expected, group = filtered(image, centres, steps), zarr.open_group(item.zarr_path, mode="r")
    assert group["0"].nchunks_initialized > 4
    np.testing.assert_allclose(item.read()[0], expected, atol=1e-6)
    np.testing.assert_allclose(item.read_paired()[0], filtered(target, centres, steps), atol=1e-6)
    np.testing.assert_array_equal(item.read_mask(), nearest(mask, centres))
    assert item.spacing == pytest.approx(np.multiply(steps, 10))
    for node in (group, group["labels/mask"]):
        assert node.attrs["ome"]["multiscales"][0]["datasets"][0]["coordinateTransformations"][0]["scale"] == [
            *item.spacing
        ]
    stats = item.stats
    figures = [expected.mean(), expected.std(), expected.min(), expected.max()]
    np.testing.assert_allclose(np.ravel([stats.mean, stats.std, stats.min, stats.max]), figures, atol=1e-6)
    assert stats.percentile(90) == pytest.approx(np.percentile(expected, 90), rel=0.01)


def test_pictures_of_many_sizes_are_resized_as_pillow_does(tmp_path, rng):
    pictures = {
        str(height): rng.integers(256, size=(height, width, 3), dtype=np.uint8)
        for height, width in [(91, 67), (11, 13), (24, 32)]
    }
    for name, picture in pictures.items():
        write_picture(tmp_path / f"raw/{name}.png", picture)
        write_picture(tmp_path / f"masks/{name}.png", picture[..., 0] % 3)
    dataset = pw.prepare(tmp_path / "raw", tmp_path / "out", masks=tmp_path / "masks", resize=(24, 32))
    for name, picture in pictures.items():
        planes = [
            Image.fromarray(plane).resize((32, 24), Image.Resampling.BILINEAR)
            for plane in np.float32(picture).transpose(2, 0, 1)
        ]
        assert dataset[name].dtype == np.uint8
        np.testing.assert_allclose(dataset[name].read(), planes, atol=0.501)
        expected = Image.fromarray(picture[..., 0] % 3).resize((32, 24), Image.Resampling.NEAREST)
        np.testing.assert_array_equal(dataset[name].read_mask(), expected)


def test_the_rows_of_a_compressed_stack_are_resampled(tmp_path, rng):
    images, masks = noise(rng, (5, 30, 45)), rng.integers(4, size=(5, 30, 45))
    np.savez_compressed(source := tmp_path / "set.npz", x=images, y=masks)
    options = {"key": "x", "axes": "nyx", "spacing": "1um", "resample": "2000nm,1400nm", "dtype": "keep"}
    dataset, centres = (
        pw.prepare(source, tmp_path / "out", masks=f"{source}#y", **options),
        resampled_centres((30, 45), (2, 1.4)),
    )
    np.testing.assert_allclose([item.read()[0] for item in dataset], filtered(images, centres, (2, 1.4)), atol=1e-6)
    np.testing.assert_array_equal([item.read_mask() for item in dataset], [nearest(mask, centres) for mask in masks])
    assert (dataset[4].spacing, dataset[4].spacing_unit) == (pytest.approx((2, 1.4)), "um")


@pytest.mark.parametrize("options", [{"resample": "23A"}, {"resize": (60, 30, 41)}, {"resize": (100, 41)}])
def test_points_stay_on_their_blobs(tmp_path, options):
    ndim = len(options.get("resize", SHAPE))
    centre, shape = np.array([19.3, 40.6, 88.2])[-ndim:], SHAPE[-ndim:]
    blob = np.exp(-((np.indices(shape).T - centre) ** 2).sum(axis=-1).T / 32).astype(np.float32)
    (picks := tmp_path / "a.txt").write_text(" ".join(map(str, centre[::-1] * 10)))
    source, masks = write_mrc(tmp_path / "a.mrc", blob), write_mrc(tmp_path / "m.mrc", np.int8(blob > 0.1))
    for resampling in ({}, options):
        (item,) = pw.prepare(source, tmp_path / "out", points=picks, point_units="A", masks=masks, **resampling)
        np.testing.assert_allclose(item.points.coords[0], ndimage.center_of_mass(item.read()[0]), atol=0.02)
        np.testing.assert_allclose(item.points.coords[0], ndimage.center_of_mass(item.read_mask()), atol=0.2)
    assert item.shape != shape


@pytest.mark.parametrize("options", [{"resample": "1.5mm"}, {"resize": (10, 44, 20)}])
def test_the_affine_follows(tmp_path, options):
    """Each voxel holds a linear function of its place in the scanner, and the mask is stored turned."""
    affine = np.array([[0, -0.5, 0, 20], [0.75, 0, 0, -7], [0, 0, 3, 5], [0, 0, 0, 1]])

    def ramp(affine, shape):
        return nibabel.affines.apply_affine(affine, np.indices(shape)[::-1].T).dot([1, 2, 3]).T.astype(np.float32)

    mask = (np.indices((20, 30, 40)).sum(axis=0) % 7).astype(np.uint8)
    nibabel.Nifti1Image(ramp(affine, mask.shape).T, affine).to_filename(tmp_path / "a.nii.gz")
    nibabel.as_closest_canonical(nibabel.Nifti1Image(mask.T, affine)).to_filename(tmp_path / "m.nii.gz")
    (item,) = pw.prepare(tmp_path / "a.nii.gz", tmp_path / "out", masks=tmp_path / "m.nii.gz", dtype="keep", **options)
    inner = (slice(2, -2),) * 3
    np.testing.assert_allclose(item.read()[0][inner], ramp(item.affine, item.shape)[inner], atol=1e-4)
    assert np.linalg.norm(item.affine[:3, :3], axis=0)[::-1] == pytest.approx(item.spacing)
    centres = (
        resized_centres(mask.shape, item.shape) if "resize" in options else resampled_centres(mask.shape, (0.5, 3, 2))
    )
    np.testing.assert_array_equal(item.read_mask(), nearest(mask, centres))


@pytest.mark.parametrize("axes", ["zyx", "nyx"])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 0.02), ("float16", 0.02), ("uint8", 0.03), ("int16", 0.02)])
def test_clipping_and_downcasting_come_after_resizing(tmp_path, rng, axes, dtype, error):
    values, size = noise(rng, (3, 160, 200)), (3, 80, 100)[axes == "nyx" :]
    steps = (1, 2, 2)[-len(size) :]
    options = {"resize": size, "clip": (5, 95), "dtype": dtype, "max_error": 0.01}
    dataset = pw.prepare(write_npy(tmp_path / "a.npy", values), tmp_path / "out", axes=axes, **options)
    resized = filtered(values, resized_centres(values.shape[-len(size) :], size), steps).reshape(-1, *size)
    for item, one in zip(dataset, resized, strict=True):
        expected = np.clip(one, *np.percentile(one, [5, 95]))
        assert item.dtype == dtype
        np.testing.assert_allclose(item.read()[0], expected, atol=error * expected.std())
        assert item.stats.std == pytest.approx(expected.std(), rel=0.005)


def test_a_class_lost_by_shrinking_keeps_the_others_their_ids(tmp_path):
    colours = np.zeros((8, 8, 3), np.uint8)
    colours[0, 0], colours[4:] = (0, 0, 255), (255, 0, 0)
    source, masks = write_picture(tmp_path / "a.png", colours[..., 0]), write_picture(tmp_path / "m.png", colours)
    pw.prepare(source, tmp_path / "out", masks=masks)
    dataset = pw.prepare(source, tmp_path / "out", resize=2)
    assert dataset[0].read_mask().tolist() == [[0, 0], [2, 2]]


def test_an_unknown_voxel_size_is_named(tmp_path, rng):
    source, masks = (
        write_mrc(tmp_path / "a.mrc", noise(rng), 0),
        write_mrc(tmp_path / "m.mrc", np.ones((20, 30, 40), np.int8)),
    )
    with pytest.raises(pw.SourceError, match=r"a\.mrc: its voxel size is unknown"):
        pw.prepare(source, tmp_path / "out", masks=masks, resample="20A")
    (item,) = pw.prepare(source, tmp_path / "out", masks=masks, resample="20A", spacing="10A")
    assert item.read_mask().shape == item.shape == (10, 15, 20)
