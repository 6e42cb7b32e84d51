"""What the axes of an array are taken to mean, and which arrays are refused."""

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import patchwell as pw
from patchwell.sources.whole_items import read_whole
from support.inputs import noise, write_zarr
from support.sources import allocating_less_than, as_rows, opened, refusal, sources


def prepared(path, **options):
    return pw.prepare(path, path.with_name("out"), dtype="keep", **options)


@pytest.mark.parametrize(
    ("shape", "reading", "rows"),
    [
        ((8, 9), {}, lambda array: array[None, None]),
        ((1, 8, 1, 9), {}, lambda array: array.reshape(1, 1, 8, 9)),
        ((8, 9, 4), {}, lambda array: array.transpose(2, 0, 1)[None]),
        ((7, 8, 9), {"volumes": True}, lambda array: array[None, None]),
        ((7, 8, 9), {"axes": "xyz"}, lambda array: array.T[None, None]),
        ((7, 8, 9), {"axes": "yxn"}, lambda array: array.transpose(2, 0, 1)[:, None]),
        ((2, 3, 8, 9, 2), {"axes": "ntyxc"}, lambda array: array.reshape(6, 8, 9, 2).transpose(0, 3, 1, 2)),
    ],
)
@pytest.mark.parametrize("most_bytes", [1, 1000, 10**6])
def test_axes(tmp_path, rng, shape, reading, rows, most_bytes):
    np.save(tmp_path / "a.npy", array := noise(rng, shape))
    items, expected = sources(tmp_path, **reading), rows(array)
    np.testing.assert_array_equal(as_rows(items), expected, strict=True)
    together = np.array(list(read_whole(list(items.values()), most_bytes)))
    np.testing.assert_array_equal(together.reshape(expected.shape), expected)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones((7, 8, 9)), "pass `axes`"),
        (np.ones((1, 1)), "pass `axes`"),
        (np.ones((0, 8)), "not an image"),
        (np.array(1.0), "not an image"),
        (np.ones((7, 8), complex), "not real numbers"),
        (np.ones((7, 8), "i4,f4"), "not real numbers"),
        (np.full((70, 80), None), "pickled"),
    ],
)
@pytest.mark.parametrize(("name", "write"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_what_is_no_image_is_refused(tmp_path, name, write, array, cause):
    write(tmp_path / name, array)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("shape", "axes", "cause"),
    [((10**5,) * 3, "zyx", "over the limit"), ((2, 2**31), "yx", "over the limit"), ((5000, 8, 8), "cyx", "4,096")],
)
def test_limits_are_checked_before_anything_is_allocated(tmp_path, shape, axes, cause):
    zarr.create_array(tmp_path / "a.zarr", shape=shape, dtype="u1", chunks=(2,) * len(shape))
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("raw", shape, "u1", chunks=(2,) * len(shape))
    with allocating_less_than(10**7):
        assert [cause in error.message for error in opened(tmp_path, axes=axes).diagnostics.errors] == [True, True]


def test_axes_beats_the_header(tmp_path, rng, caplog):
    array = noise(rng, (7, 8, 9))
    tifffile.imwrite(tmp_path / "a.tif", array, imagej=True)  # Which calls the slices channels.
    pw.prepare(tmp_path / "a.tif", tmp_path / "as declared")
    assert "7 channels; pass axes=zyx" in caplog.text
    with pytest.raises(pw.OptionError, match="pass axes=zyx"):
        prepared(tmp_path / "a.tif", patch=(4, 4, 4))
    np.testing.assert_array_equal(prepared(tmp_path / "a.tif", axes="zyx")[0].read()[0], array)


@pytest.mark.parametrize(
    ("shape", "options", "items", "channels", "item_shape"),
    [
        ((8, 9), {}, 1, 1, (8, 9)),
        ((1, 1, 8, 9, 1), {}, 1, 1, (8, 9)),
        ((8, 9, 3), {}, 1, 3, (8, 9)),
        ((7, 8, 9), {"patch": (4, 4, 4)}, 1, 1, (7, 8, 9)),
        ((7, 8, 9), {"axes": "nyx"}, 7, 1, (8, 9)),
        ((2, 7, 8, 9, 2), {"axes": "nzyxc"}, 2, 2, (7, 8, 9)),
    ],
)
def test_arrays_that_name_no_axes(tmp_path, rng, shape, options, items, channels, item_shape):
    dataset = prepared(write_zarr(tmp_path / "a.zarr", noise(rng, shape), None), **options)
    assert (len(dataset), dataset[0].channels, dataset[0].shape) == (items, channels, item_shape)


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        (np.ones((7, 8, 9)), {}, "pass `axes`"),
        (np.ones((7, 8, 9)), {"axes": "yx"}, "names 2 axes"),
        (np.ones((7, 8), complex), {}, "not real numbers"),
        (np.ones(7), {}, "not an image"),
    ],
)
def test_unclear_arrays_are_refused(tmp_path, array, options, cause):
    with pytest.raises(pw.SourceError, match=rf"a\.zarr: .*{cause}"):
        prepared(write_zarr(tmp_path / "a.zarr", array, None), **options)
