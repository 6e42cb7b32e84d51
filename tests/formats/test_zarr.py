"""zarr arrays and OME-Zarr images as inputs."""

import json

import numpy as np
import pytest
import zarr

import patchwell as pw
from support.inputs import noise, write_ome_zarr, write_zarr
from support.sources import refusal


def prepared(path, **options):
    return pw.prepare(path, path.with_name("out"), dtype="keep", **options)


def test_ome_zarr_follows_its_declared_axes(tmp_path, rng, caplog):
    array = noise(rng, (5, 6, 7))
    item = prepared(write_ome_zarr(tmp_path / "a.zarr", array, "xyz", [1.0, 2.0, 3.0], "nanometer"))[0]
    assert (item.spacing, item.spacing_unit) == ((3, 2, 1), "nm")
    np.testing.assert_array_equal(item.read()[0], array.T)
    assert "declared as xyz" in caplog.text


def test_a_group_is_searched_like_a_folder(tmp_path, rng):
    zarr.create_group(tmp_path / "raw/all.zarr", attributes={"ome": "0.5", "multiscales": None})
    for name in ("b", "a"):
        write_ome_zarr(tmp_path / "raw/all.zarr" / name, noise(rng), zarr_format=3)
    assert prepared(tmp_path / "raw").ids == ["all/a", "all/b"]


@pytest.mark.parametrize("metadata", [None, "[1]", "{"])
def test_a_zarr_without_sound_metadata_is_named(tmp_path, metadata):
    (tmp_path / "raw/a.zarr").mkdir(parents=True)
    if metadata:
        (tmp_path / "raw/a.zarr/.zattrs").write_text(metadata)
    with pytest.raises(pw.SourceError, match=r"a\.zarr: it (has no zarr metadata|is damaged)"):
        prepared(tmp_path / "raw")


def test_absent_chunks_are_reported(tmp_path, rng, caplog):
    path = write_zarr(tmp_path / "a.zarr", noise(rng), chunks=(10, 30, 40))
    (path / "c/1/0/0").unlink()
    prepared(path)
    assert "absent chunks" in caplog.text


@pytest.mark.parametrize("role", ["filters", "compressor"])
def test_zarr_chunks_are_not_unpickled(tmp_path, role):
    zarr.create_array(tmp_path / "a.zarr", data=np.ones((7, 8)), zarr_format=2)
    file, codec = tmp_path / "a.zarr/.zarray", {"id": "pickle", "protocol": 5}
    file.write_text(json.dumps(json.loads(file.read_text()) | {role: [codec] if role == "filters" else codec}))
    assert "pickled" in refusal(tmp_path)
