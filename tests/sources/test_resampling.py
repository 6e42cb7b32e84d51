"""Reading a source on another grid, judged by Pillow, SciPy and plain matrices."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from patchwell.core.space.geometry import Geometry
from patchwell.core.space.transform import Transform
from patchwell.core.units import Spacing
from patchwell.formats.header import Traits, UnreadableError
from patchwell.sources.grids.regridding import resampled, resized
from patchwell.sources.whole_items import read_whole
from support.sources import allocating_less_than, only, random_boxes, sources, whole

SIZES = [(7, 9), (23, 12), (40, 61), (1, 1), (11, 100)]
# From voxels of 10 Å.
STEPS = [(2, 2, 2), (0.5, 1, 3.3), (1.37, 0.71, 1.01), (7, 1, 1)]


@pytest.fixture
def source_of(tmp_path):
    def source_of(array, axes="zyx"):
        np.save(path := tmp_path / f"{array.dtype}.npy", array)
        return only(path, axes=axes, spacing="10A")

    return source_of


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("patchwell.sources.grids.resampling._READ_VALUES", 700)
    monkeypatch.setattr("patchwell.sources.grids.resampling._WORK_VALUES", 300)
    monkeypatch.setattr("patchwell.formats.arrays.raw._ROW_BYTES", 8)


def resize(source, size, nearest=False):
    return replace(source, resampler=resized(source.native, size).for_array(source.native, nearest))


def resample(source, steps, nearest=False):
    resampler = resampled(source.native, ", ".join(f"{step}nm" for step in steps), None)
    return replace(source, resampler=resampler.for_array(source.native, nearest))


def by_matrices(array, steps):
    """Along each axis, a triangle as wide as the coarser grid, over the voxels that exist."""
    for axis, step in enumerate(steps, -len(steps)):
        old = np.arange(array.shape[axis])
        new = np.minimum(np.arange(int(len(old) / step + 0.5)) * step, len(old) - 0.5)
        weights = np.maximum(1 - abs(new[:, None] - old) / max(step, 1), 0)
        array = np.moveaxis(np.tensordot(weights / weights.sum(1, keepdims=True), array, (1, axis)), 0, axis)
    return array


@pytest.mark.parametrize("size", SIZES)
def test_resize_equals_pillow(source_of, rng, size):
    array = rng.random((23, 31), np.float32)
    source = resize(source_of(array, "yx"), size)
    expected = Image.fromarray(array).resize(size[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_allclose(whole(source)[0], expected, atol=1e-6, strict=True)
    assert source.geometry.spacing.sizes == pytest.approx((230 / size[0], 310 / size[1]))


@pytest.mark.parametrize("size", SIZES)
def test_a_resized_mask_takes_the_pixel_under_each_centre(source_of, rng, size):
    mask = rng.integers(0, 2**62, (23, 31))
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(mask.shape, size, strict=True))
    values = whole(resize(source_of(mask, "yx"), size, nearest=True))[0]
    np.testing.assert_array_equal(values, mask[np.ix_(rows, columns)], strict=True)


def test_photos_stay_bytes_and_other_integers_do_not(tmp_path, source_of, rng):
    image = Image.fromarray(rng.integers(0, 256, (23, 31, 3), np.uint8))
    image.save(tmp_path / "a.png")
    photo, array = (whole(resize(one, (9, 14))) for one in (only(tmp_path), source_of(np.asarray(image), "yxc")))
    assert (photo.dtype, array.dtype) == (np.uint8, np.float32)
    np.testing.assert_allclose(photo, array, atol=0.5001)
    # Pillow rounds after each axis.
    np.testing.assert_allclose(np.moveaxis(photo, 0, 2), image.resize((14, 9), Image.Resampling.BILINEAR), atol=1)


@pytest.mark.parametrize("steps", STEPS)
def test_resample_equals_plain_matrices(source_of, rng, small_pieces, steps):
    array = rng.standard_normal((2, 13, 17, 19))
    source = resample(source_of(array, "czyx"), steps)
    np.testing.assert_allclose(whole(source), by_matrices(array, steps), atol=1e-12)
    assert source.geometry.spacing.sizes == pytest.approx(np.multiply(steps, 10))


@pytest.mark.parametrize(("steps", "nearest"), [((0.5, 0.3, 0.77), False), ((0.37, 2.13, 1.71), True)])
def test_resample_equals_scipy(source_of, rng, small_pieces, steps, nearest):
    array = rng.standard_normal((7, 12, 14))
    values = whole(resample(source_of(array), steps, nearest))[0]
    places = np.indices(values.shape) * np.reshape(steps, (3, 1, 1, 1))
    expected = ndimage.map_coordinates(array, places, order=0 if nearest else 1, mode="nearest")
    np.testing.assert_allclose(values, expected, atol=1e-12)


@pytest.mark.parametrize("nearest", [False, True])
@pytest.mark.parametrize("steps", STEPS)
def test_boxes_have_no_seams(source_of, rng, small_pieces, steps, nearest):
    source = source_of(rng.standard_normal((13, 17, 19)))
    by_spacing = resample(source, steps, nearest)
    for one in (by_spacing, resize(source, by_spacing.geometry.shape, nearest)):
        values = whole(one)
        for box in random_boxes(rng, one.geometry.extent, 12):
            np.testing.assert_array_equal(one.read(box), values[:, *box.slices()])


def test_fine_detail_does_not_alias(source_of):
    stripes = np.tile([1.0, -1.0], (8, 20))
    assert abs(whole(resample(source_of(stripes, "yx"), (1, 4)))[..., 1:]).max() < 1e-12


def test_nan_spreads_no_further_than_the_filter(source_of):
    array = np.ones((12, 12))
    array[4, 5] = np.nan
    values = whole(resample(source_of(array, "yx"), (2, 2)))[0]
    assert np.argwhere(np.isnan(values)).tolist() == [[2, 2], [2, 3]]


@pytest.mark.parametrize(("change", "to"), [(resample, (2.5, 0.6, 1.7)), (resize, (13, 70, 25))])
def test_a_point_stays_on_its_blob_and_in_its_place(source_of, change, to):
    point, affine = np.array([14.3, 20.6, 17.1]), np.array([[0, 2, 0, 5], [3, 0, 0, 6], [0, 0, -4, 7], [0, 0, 0, 1]])
    blob = np.exp(-((np.moveaxis(np.indices((32, 40, 36)), 0, 3) - point) ** 2).sum(3) / 18)
    source = change(replace(source_of(blob), traits=Traits(to_world=Transform.from_nifti(affine))), to)
    (moved,) = source.resampler.points(point[None])
    np.testing.assert_allclose(moved, ndimage.center_of_mass(whole(source)[0]), atol=0.01)
    np.testing.assert_allclose(source.to_world.nifti @ [*moved[::-1], 1], affine @ [*point[::-1], 1])
    np.testing.assert_allclose(source.to_source.apply(moved), point)


def test_only_points_that_were_inside_are_kept_inside():
    resampler = resampled(Geometry((1, 10, 10), 2, 1, Spacing((1, 1), "nm")), "3nm", None)
    edge, outside = resampler.points(np.array([[9.4, 0], [30, 0]]))
    assert (resampler.after.shape, edge.round().tolist(), outside.tolist()) == ((3, 3), [2, 0], [10, 0])


def test_rows_read_together_are_resized_alike(tmp_path, rng):
    np.save(tmp_path / "a.npy", rng.random((5, 8, 9)))
    rows = [resize(source, (4, 5)) for source in sources(tmp_path, axes="nyx").values()]
    np.testing.assert_array_equal(list(read_whole(rows, 10**6)), [row.read(row.geometry.whole) for row in rows])


def test_strong_shrinking_does_not_load_the_volume(source_of):
    array = np.ones((256, 256, 512), np.uint8)
    source = resample(source_of(array), (64, 64, 64))
    whole(resize(source_of(np.ones((2, 2, 2))), (1,)))  # Compiles the filter.
    with allocating_less_than(array.nbytes / 4):
        np.testing.assert_allclose(whole(source), np.ones((1, 4, 4, 8)))


def test_the_same_grid_is_left_alone():
    geometry = Geometry((8, 8, 8), 3, 1, Spacing((float(np.float32(1.1)),) * 3, None))
    assert (resampled(geometry, "1100um", "mm"), resized(geometry, (8,))) == (None, None)


@pytest.mark.parametrize(
    ("spacing", "wanted", "cause"),
    [
        (None, "1nm", "pass `spacing`"),
        (Spacing((1, 1, 1), None), "1nm", "pass `spacing`"),
        (Spacing((1, 1, 1), "nm"), "1nm,1nm", "3D"),
        (Spacing((1, 1, 1), "nm"), "1um", "is the unit of `resample` right"),
        (Spacing((1, 1, 1), "mm"), "1A", "is the unit right"),
        (Spacing((1, 1, 1), "um"), "1A", "over the limit"),
    ],
)
def test_senseless_resampling_is_refused(spacing, wanted, cause):
    with pytest.raises(UnreadableError, match=cause):
        resampled(Geometry((50, 50, 50), 3, 1, spacing), wanted, None)
