"""The store as other programs see it."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import zarr
from ome_zarr_models.v05.image import Image

import patchwell as pw
from support.inputs import noise, prepare_array, write_mrc, write_npy, write_picture


def in_tensorstore(path):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    return tensorstore.open(spec, read=True).result().read().result()


@pytest.mark.parametrize(
    ("axes", "shape", "options"),
    [
        ("zyx", (35, 50, 130), {"spacing": "10A"}),
        ("czyx", (2, 20, 33, 70), {"spacing": "5,0.5,0.5mm", "dtype": "float16"}),
        ("yx", (300, 200), {"dtype": "keep"}),
        ("cyx", (3, 70, 300), {"spacing": "1um"}),
        ("zyx", (35, 50, 130), {"spacing": "10A", "compression": "zstd"}),
    ],
)
def test_items_are_valid_ome_zarr_that_tensorstore_reads(
    tmp_path, rng, small_shards, monkeypatch, axes, shape, options
):
    monkeypatch.setattr(
        "patchwell.conversion.planning.items._MOST_PACKED_VALUES", 1000
    )  # Else the images would go into packs.
    values = noise(rng, shape)
    item = prepare_array(tmp_path, values, axes, **options)[0]
    (multiscale,) = Image.from_zarr(zarr.open_group(item.zarr_path, mode="r")).ome_attributes.multiscales
    assert "".join(axis.name for axis in multiscale.axes) == axes
    scale = multiscale.datasets[0].coordinateTransformations[0].scale
    assert tuple(scale[-len(item.shape) :]) == (item.spacing or (1, 1))

    stored = in_tensorstore(Path(item.zarr_path, "0"))
    assert (stored.shape, stored.dtype) == (shape, item.dtype)
    decoded = stored.reshape(item.channels, -1) * item.scale[:, None] + item.offset[:, None]
    np.testing.assert_array_equal(decoded.astype(np.float32).ravel(), item.read().ravel())
    np.testing.assert_allclose(decoded.ravel(), values.ravel(), atol=0.005)


@pytest.mark.parametrize("kind", ["volume", "stack", "pictures", "zstd", "source"])
def test_every_node_is_plain_zarr(tmp_path, rng, kind):
    options = {"points": tmp_path / "Zürich 1.csv", "masks": tmp_path / "masks"}
    if kind == "volume":
        write_mrc(tmp_path / "raw/Zürich 1.mrc", noise(rng))
        write_mrc(tmp_path / "masks/Zürich 1.mrc", np.int8(noise(rng) > 3))
    elif kind == "stack":
        write_npy(tmp_path / "raw/Zürich 1.npy", noise(rng))
        options = {"axes": "nyx", "labels": write_npy(tmp_path / "y.npy", np.arange(20) % 2), "compression": "zstd"}
    else:
        options["compression"] = "none" if kind == "pictures" else kind
        for name, side in (("Zürich 1", 70), ("b", 90)):
            write_picture(tmp_path / f"raw/{name}.png", rng.integers(0, 256, (side, 80, 3), np.uint8))
            write_picture(tmp_path / f"masks/{name}.png", np.eye(side, 80, dtype=np.uint8))
    (tmp_path / "Zürich 1.csv").write_text("x,y,z\n3,2,0\n")
    (tmp_path / "raw/bad.mrc").touch()
    dataset = pw.prepare(tmp_path / "raw", tmp_path / "out", on_error="skip", **options)
    # zarr warns of any stray file on the way, which fails the test.
    nodes = dict(zarr.open_group(tmp_path / "out", mode="r").members(max_depth=None))
    arrays = {name: node[...] for name, node in nodes.items() if isinstance(node, zarr.Array)}
    assert len(nodes) == len(list((tmp_path / "out").rglob("zarr.json"))) - 1
    for name, values in arrays.items():
        np.testing.assert_array_equal(in_tensorstore(tmp_path / "out" / name), values)
    version = f"versions/{dataset.version}"
    assert arrays[f"{version}/items/id"].tobytes().decode().split("\0")[:-1] == dataset.ids
    if kind != "stack":
        assert arrays[f"{version}/points/coords"][:, -2:].tolist() == [[2, 3]]
    np.testing.assert_array_equal(arrays[f"{version}/index/origin"], dataset.patch_index()["origin"])


def test_a_moved_dataset_opens_without_its_source(tmp_path, rng):
    expected = prepare_array(tmp_path, noise(rng))[0].read()
    shutil.rmtree(tmp_path / "array.zarr")
    (tmp_path / "out.zarr").rename(tmp_path / "elsewhere")
    np.testing.assert_array_equal(pw.open(tmp_path / "elsewhere")[0].read(), expected)


def test_a_newer_format_is_refused(tmp_path, rng):
    prepare_array(tmp_path, noise(rng))
    root = tmp_path / "out.zarr/zarr.json"
    metadata = json.loads(root.read_text())
    metadata["attributes"]["patchwell"]["format"] = 3
    root.write_text(json.dumps(metadata))
    for call in (pw.open, lambda output: pw.prepare(tmp_path / "array.zarr", output)):
        with pytest.raises(pw.DatasetError, match="upgrade Patchwell"):
            call(tmp_path / "out.zarr")


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(bytes(8))])
def test_a_damaged_table_is_an_error_and_a_rerun_mends_it(tmp_path, rng, damage):
    values = noise(rng)
    version = prepare_array(tmp_path, values).version
    damage(tmp_path / "out.zarr/versions" / version / "stats/mean/c.0.0")
    with pytest.raises(pw.DatasetError, match=r"stats[/\\]mean: it is (missing|damaged)"):
        pw.open(tmp_path / "out.zarr").patches()
    mended = pw.prepare(tmp_path / "array.zarr", tmp_path / "out.zarr")
    assert mended.stats.mean[0] == pytest.approx(values.mean(dtype=float))


def test_what_is_no_dataset_is_named(tmp_path, rng):
    prepare_array(tmp_path, noise(rng))
    for path, version, cause in (
        ("absent", None, "no such dataset"),
        ("array.zarr", None, "not a Patchwell dataset"),
        ("out.zarr", "../parts", "no version"),
    ):
        with pytest.raises(pw.DatasetError, match=f"{re.escape(str(path))}: .*{cause}"):
            pw.open(tmp_path / path, version)
