"""Public files against answers that were worked out without Patchwell."""

import gzip
import hashlib

import numpy as np
import pytest
import tifffile

import patchwell as pw
from making import through_zarr, write_ome_zarr

ARRAYS = [
    "mrc/Custom_movie.mrc",
    "mrc/EMD-3197.map",
    "mrc/HAADFscan.mrc",
    "mrc/new-head_int16.mrc",
    "mrc/relion31.mrcs",
    "mrc/swapped_byte_order.mrc",
    "mrc/tilt_stack.mrc",
    "mrc/tomo22_z50_ves_4_seg.mrc",
    "tiff/13pf_MT.tif",
    "tiff/4D-series.ome.tif",
    "tiff/img2d.tif",
    "tiff/mask2d.tif",
    "tiff/shapes_lzw_tiled_planar.tif",
    "zarr/input_omezarr.zarr",
]


def check_array(dataset, expected):
    values = np.stack([np.moveaxis(through_zarr(item), 0, -1) for item in dataset]).squeeze()
    assert list(values.shape[bool(expected.get("frames")) :][: len(expected["shape"])]) == expected["shape"]
    assert values[tuple(expected["probe"]["index"])] == expected["probe"]["value"]
    assert hashlib.sha256(np.ascontiguousarray(values + 0.0, "<f8")).hexdigest() == expected["sha256_f64"]

    stats, item = dataset.stats, dataset[0]
    assert (stats.min.min(), stats.max.max(), item.channels) == (expected["min"], expected["max"], expected["channels"])
    assert stats.mean.mean() == pytest.approx(expected["mean"], abs=1e-6 * expected["std"])
    assert np.sqrt((stats.std**2).mean() + stats.mean.var()) == pytest.approx(expected["std"], rel=1e-6)
    assert item.spacing == (expected["spacing"] and pytest.approx(expected["spacing"][-len(item.shape) :], rel=1e-6))
    assert item.spacing_unit == expected["spacing_unit"]


@pytest.mark.parametrize("name", ARRAYS)
def test_array(real, manifest, tmp_path, name):
    check_array(pw.prepare(real / name, tmp_path / "out", dtype="keep"), manifest[name])


def test_permuted_axes(real, manifest, tmp_path):
    (tmp_path / "a.map").write_bytes(gzip.decompress((real / "mrc/emd_3001.map.gz").read_bytes()))
    check_array(pw.prepare(tmp_path / "a.map", tmp_path / "out", dtype="keep"), manifest["mrc/emd_3001.map.gz"])


def test_the_microtubule_and_its_picks(real, manifest, tmp_path):
    expected = manifest["csv/monomer_coords.txt"]
    source = real / "tiff/13pf_MT.tif"
    dataset = pw.prepare(source, tmp_path / "mt.zarr", points=real / "csv/monomer_coords.txt", patch=32)
    volume, points = tifffile.imread(source), dataset["13pf_MT"].points
    assert len(points) == expected["count"]
    assert points.coords[0].tolist() == [expected["first_point"][axis] for axis in "zyx"]
    at_points = dataset[0].read()[0][tuple(np.rint(points.coords).astype(int).T)]
    assert at_points.mean(dtype=float) == pytest.approx(expected["mean_intensity_at_points"])

    batches = list(pw.open(tmp_path / "mt.zarr").patches(32, sampler="balanced").batches(16))
    assert [batch["image"].shape for batch in batches] == [(16, 1, 32, 32, 32)] * 3
    for image, (z, y, x) in zip(batches[0]["image"], batches[0]["origin"], strict=True):
        patch = volume[z : z + 32, y : y + 32, x : x + 32]
        np.testing.assert_allclose(image[0], (patch - volume.mean()) / volume.std(), atol=1e-5)


def test_picks_in_the_wrong_order_are_caught(real, tmp_path):
    with pytest.raises(pw.SourceError, match=r"443 of 520 points lie outside .* point_axes=xyz"):
        pw.prepare(
            real / "tiff/13pf_MT.tif", tmp_path / "out", points=real / "csv/monomer_coords.txt", point_axes="zyx"
        )


def test_the_czii_table_over_a_simulated_volume(real, manifest, tmp_path, rng):
    volume = rng.standard_normal((24, 80, 80), np.float32)
    write_ome_zarr(tmp_path / "runs/TS_5_4/VoxelSpacing10.000/denoised.zarr", volume, scale=[40.0] * 3)
    table = real / "csv/sample_submission.csv"
    with pytest.raises(pw.SourceError, match="would fit with point_units=angstrom"):
        pw.prepare(tmp_path / "runs", tmp_path / "out", points=table)
    points = pw.prepare(tmp_path / "runs", tmp_path / "out", points=table, point_units="A")[0].points
    first = manifest["csv/sample_submission.csv"]["first_point"]
    np.testing.assert_allclose(points.coords[0], [first[axis] / 40 for axis in "zyx"])


def test_metadata_without_voxels_is_refused(real, tmp_path):
    with pytest.raises(pw.SourceError, match=r"denoised\.zarr: its full-resolution array \(0/\) is missing"):
        pw.prepare(real / "copick/czii/static", tmp_path / "out")
