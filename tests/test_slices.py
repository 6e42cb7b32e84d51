import io
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import patchwell as pw
from making import noise, prepare_array, write_mrc, write_npy, write_picture
from patchwell.tools.slices import class_colour, slices_png


def drawn(item, *arguments):
    return np.asarray(Image.open(io.BytesIO(slices_png(item, *arguments)))).astype(int)


def test_a_volume_shows_its_three_slices_whatever_the_tiles(tmp_path, rng, monkeypatch):
    volume = noise(rng, (20, 32, 40)) * 1e-5
    volume[4, 0, 0] = 1  # A hot pixel.
    item = prepare_array(tmp_path, volume, dtype="keep")[0]
    picture = drawn(item, 40, (4, 5, 6))[..., 0]
    assert picture.shape == (32, 40 + 4 + 40 + 4 + 32)
    panels = [(picture[:, :40], volume[4]), (picture[:20, 44:84], volume[:, 5]), (picture[:20, 88:], volume[..., 6])]
    low, high = np.percentile(np.concatenate([plane.ravel() for _, plane in panels]), [0.5, 99.5])
    for panel, plane in panels:
        np.testing.assert_allclose(panel, 255 * np.clip((plane - low) / (high - low), 0, 1), atol=0.51)

    whole = drawn(item, 13)
    monkeypatch.setattr("patchwell.tools.slices._TILE_VALUES", 49)
    np.testing.assert_array_equal(drawn(item, 13), whole)
    with pytest.raises(pw.OptionError, match="a voxel of"):
        slices_png(item, through=(20, 0, 0))


def test_the_slices_pass_through_a_point_and_keep_true_proportions(tmp_path, rng):
    write_mrc(tmp_path / "raw/a.mrc", noise(rng, (32, 64, 64)), (10.0, 10.0, 20.0))
    (tmp_path / "a.csv").write_text("x,y,z\n50,10,3\n")
    picture = drawn(pw.prepare(tmp_path / "raw", tmp_path / "out", points=tmp_path / "a.csv")[0], 64)
    ringed = (picture == class_colour(1)).all(axis=-1)
    for left, centre in [(0, (10, 50)), (68, (7, 50)), (136, (7, 10))]:
        np.testing.assert_allclose(np.argwhere(ringed[:, left : left + 64]).mean(axis=0), centre, atol=1)


def test_a_mask_is_found_away_from_the_middle_and_tinted(tmp_path, rng):
    mask = np.zeros((36, 40, 40), np.uint8)
    mask[:8, 30:36, 2:6] = 1
    source, masks = write_npy(tmp_path / "a.npy", noise(rng, mask.shape)), write_npy(tmp_path / "m/a.npy", mask)
    picture = drawn(pw.prepare(source, tmp_path / "out", masks=masks, axes="zyx")[0], 40)
    tinted = np.ptp(picture, axis=-1) > 0
    np.testing.assert_array_equal(tinted[:, :40], mask[0] > 0)
    np.testing.assert_array_equal(tinted[:36, 44:84], mask[:, 32] > 0)


def test_a_photo_keeps_its_colours(tmp_path, rng):
    photo = rng.choice(np.array([0, 100, 255], np.uint8), (30, 40, 3))
    np.testing.assert_array_equal(
        drawn(pw.prepare(write_picture(tmp_path / "a.png", photo), tmp_path / "out")[0], 40), photo
    )


def test_a_constant_is_grey_and_nan_is_black(tmp_path):
    image = np.full((8, 8), 3e20, np.float32)
    image[0] = np.nan
    picture = drawn(prepare_array(tmp_path, image, "yx")[0], 8)
    np.testing.assert_allclose(picture[..., 0], np.where(np.isnan(image), 0, 127.5), atol=0.5)


def test_memory_does_not_follow_the_item(tmp_path):
    image = np.broadcast_to((np.arange(6000) // 24).astype(np.uint8), (6000, 6000))
    item = pw.prepare(write_npy(tmp_path / "a.npy", image), tmp_path / "out")[0]
    item.read(0, 1)
    tracemalloc.start()
    try:
        picture = drawn(item, 250)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32e6  # As float32, the image takes 144 MB.
    assert (np.diff(picture[0, 2:-2, 0]) > 0).all()
