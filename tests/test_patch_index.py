import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import patchwell as pw
from making import noise, prepare_array, write_mrc


def check_against_brute_force(item, index, size):
    low, high = item.stats.percentile([2, 98])
    levels = (low + 0.1 * (high - low)).astype(np.float32)
    bright = (item.read() > levels.reshape(-1, *[1] * len(size))).any(axis=0)
    voxels = np.floor(item.points.coords + 0.5)
    covered = np.zeros(item.shape, bool)
    for row in index:
        window = tuple(slice(at, at + side) for at, side in zip(row["origin"], size, strict=True))
        covered[window] = True
        assert covered[window].shape == tuple(np.minimum(size, item.shape))
        assert row["foreground"] == np.float32(bright[window].sum() / np.prod(size))
        within = ((voxels >= row["origin"]) & (voxels < np.minimum(row["origin"] + size, item.shape))).all(axis=1)
        assert row["counts"].tolist() == np.bincount(item.points.classes[within], minlength=3).tolist()
    assert covered.all()
    assert len(np.unique(index["origin"], axis=0)) == len(index)


@st.composite
def grids(draw, shape):
    size = tuple(draw(st.integers(max(side // 4, 1), side + 5)) for side in shape)
    return size, tuple(draw(st.integers(max(side // 2, 1), side)) for side in size)


@settings(max_examples=30)
@given(data=st.data())
def test_the_grid_covers_every_voxel_and_counts_right(tmp_path_factory, small_shards, data):
    shape = data.draw(st.tuples(st.integers(2, 40), st.integers(2, 70), st.integers(2, 140)))
    shape = shape[data.draw(st.integers(0, 1)) :]
    axes, channels = "zyx"[-len(shape) :], data.draw(st.integers(1, 2))
    rng, folder = np.random.default_rng(shape), tmp_path_factory.mktemp("grid")
    values = rng.exponential(1, (channels, *shape)).astype(np.float32)
    # Halves are where rounding could go wrong, and one point lies just outside.
    coords = [*(rng.integers(-1, 2 * np.array(shape) - 1, (40, len(shape))) / 2), np.array(shape) - 0.5]
    lines = [",".join([*map(str, point), "ab"[number % 2]]) for number, point in enumerate(coords)]
    (folder / "picks.csv").write_text("\n".join([",".join([*axes, "class"]), *lines]))

    size, stride = data.draw(grids(shape))
    dataset = prepare_array(folder, values, "c" + axes, points=folder / "picks.csv", patch=size, stride=stride)
    check_against_brute_force(dataset[0], dataset.patch_index(), size)
    size, stride = data.draw(grids(shape))
    check_against_brute_force(dataset[0], dataset.patch_index(size, stride), size)


def test_origins_and_items(tmp_path, rng):
    write_mrc(tmp_path / "raw/a.mrc", noise(rng, (8, 8, 21)))
    write_mrc(tmp_path / "raw/b.mrc", noise(rng, (5, 8, 12)))
    dataset = pw.prepare(tmp_path / "raw", tmp_path / "out", patch=8, stride=6)
    index = dataset.patch_index()
    assert index["item"].tolist() == [0, 0, 0, 0, 1, 1]
    assert index["origin"].tolist() == [[0, 0, x] for x in (0, 6, 12, 13, 0, 4)]
    assert index["counts"].shape == (6, 0)
    assert dataset.select(["b"]).patch_index()["item"].tolist() == [0, 0]
    assert dataset.patch_index(8, 8)["origin"][:, 2].tolist() == [0, 8, 13, 0, 4]


def test_the_stored_index_needs_no_voxels(tmp_path, rng):
    dataset = prepare_array(tmp_path, noise(rng), patch=16)
    expected = dataset.patch_index()
    shutil.rmtree(tmp_path / "out.zarr/parts")
    np.testing.assert_array_equal(pw.open(tmp_path / "out.zarr").patch_index(16), expected)


def test_air_is_not_foreground(tmp_path, rng):
    scan = rng.normal(-1000, 10, (16, 16, 32))
    scan[..., 24:] += 1040
    assert prepare_array(tmp_path, scan.astype(np.int16), patch=16).patch_index()["foreground"].tolist() == [0, 0.5]


def test_the_default_patch_is_cut_to_fit(tmp_path, rng):
    assert prepare_array(tmp_path, noise(rng, (20, 70, 64))).patches()[0]["image"].shape == (1, 20, 64, 64)


def test_a_stride_that_leaves_gaps_is_refused(tmp_path, rng):
    with pytest.raises(pw.OptionError, match="leaves gaps"):
        prepare_array(tmp_path, noise(rng), patch=8, stride=9)
