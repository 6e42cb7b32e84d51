"""Like images are converted and indexed many at a time, and each is stored as it would be alone."""

import numpy as np
import pytest
import zarr

import patchwell as pw
from patchwell.conversion.statistics.measure import measure
from patchwell.conversion.statistics.whole import WholeVoxels
from patchwell.store.parts.item_record import KNOTS


def varied_stack(rng):
    """Simulate images that need different stored types, with two among them that can't be stored."""
    noise = rng.standard_normal((3, 9, 20, 24))
    noise[:, 1] = np.round(noise[:, 1] * 20)
    noise[:, 2] = np.round(noise[:, 2] * 20) + 1000
    noise[:, 3] = rng.integers(0, 256, (3, 20, 24)) / 255
    noise[:, 4, 0, :2] = np.nan, np.inf
    noise[:, 5, 0, 0] = 1e9
    noise[:, 6, :7] = 0
    noise[:, 7] = 3.5
    noise[0, 8] = np.nan
    noise[2, 8] *= 1e40
    return noise.reshape(-1, 20, 24)


def pack_files(dataset):
    packs = [
        {path.relative_to(pack).as_posix(): path.read_bytes() for path in pack.rglob("*") if path.is_file()}
        for pack in dataset.glob("parts/pack-*")
    ]
    return sorted(packs, key=lambda files: files["record/zarr.json"])


@pytest.mark.parametrize("options", [{}, {"clip": (1, 99)}, {"dtype": "uint8", "max_error": 0.05}, {"max_error": 0}])
def test_a_batch_is_stored_as_its_images_are_one_by_one(tmp_path, rng, monkeypatch, options):
    np.save(tmp_path / "stack.npy", varied_stack(rng))
    together = pw.prepare(tmp_path / "stack.npy", tmp_path / "together", axes="nyx", on_error="skip", **options)
    monkeypatch.setattr("patchwell.conversion.converting.small_items._BATCH_VALUES", 1)
    pw.prepare(tmp_path / "stack.npy", tmp_path / "alone", axes="nyx", on_error="skip", **options)
    assert 15 < len(together) <= 25
    assert pack_files(tmp_path / "together") == pack_files(tmp_path / "alone")


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_each_item_and_channel_is_measured_as_numpy_does(rng, dtype):
    values = (rng.random((5, 3, 1, 30, 40)) * rng.uniform(5, 250, (5, 3, 1, 1, 1))).astype(dtype)
    voxels = WholeVoxels(values)
    moments = measure(voxels, None).moments
    rows = values.reshape(5, 3, -1).astype(np.float64)
    np.testing.assert_allclose(moments.mean, rows.mean(axis=-1), rtol=1e-12)
    np.testing.assert_allclose(moments.std, rows.std(axis=-1), rtol=1e-12)
    np.testing.assert_allclose(voxels.knots, np.moveaxis(np.percentile(rows, KNOTS, axis=-1), 0, -1), rtol=1e-12)


@pytest.mark.parametrize("foreground", ["bright", "dark"])
@pytest.mark.parametrize("axes", ["nyx", "ncyx", "czyx"])
def test_an_index_of_stored_codes_is_that_of_their_values(tmp_path, rng, monkeypatch, axes, foreground):
    stack = np.delete(varied_stack(rng).reshape(3, 9, 20, 24), [4, 5, 8], axis=1)
    np.save(tmp_path / "stack.npy", stack.reshape(-1, 20, 24) if axes == "nyx" else stack.swapaxes(0, 1))
    options = {"axes": axes, "foreground": foreground, "patch": 3, "stride": 2}

    def stored_index(name):
        pw.prepare(tmp_path / "stack.npy", tmp_path / name, **options)
        (column,) = (tmp_path / name).glob("versions/*/*/foreground")
        return zarr.open_array(column, mode="r")[...]

    of_codes = stored_index("codes")
    monkeypatch.setattr("patchwell.reader.indexing.has_plain_codes", lambda _: False)
    np.testing.assert_array_equal(of_codes, stored_index("values"))
    assert of_codes.any()
