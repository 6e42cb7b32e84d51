"""CZI, ND2 and LIF, and real slides and OME-TIFF sets, against answers that were worked out without Patchwell."""

import hashlib
import json
import pickle
import sys

import numpy as np
import pytest
from pylibCZIrw import czi

import patchwell as pw
from support.sources import only, random_boxes, refusal, sources, whole

VENDOR_FILES = ["czi/tiles.czi", "nd2/cluster.nd2", "lif/PR2729_frameOrderCombinedScanTypes.lif"]


@pytest.fixture
def formats(real):
    folder = real.parent / "formats"
    if not folder.is_dir():
        pytest.skip("there is no folder `formats` beside PATCHWELL_REAL_DATA")
    return folder


@pytest.mark.parametrize("name", [*VENDOR_FILES, "svs/small.svs", "ome-tiff/master", "ome-tiff/companion"])
def test_real_files(formats, tmp_path, rng, name):
    entries = json.loads((formats / "manifest.json").read_text())["entries"]
    expected = next(entry["expected"] for entry in entries if entry["path"] == name)
    data = pw.prepare(formats / name, tmp_path / "out", dtype="keep")
    assert (len(data), list(data[0].shape)) == (expected["items"], expected["shape"])
    assert data[0].spacing == (expected["spacing"] and pytest.approx(expected["spacing"], rel=1e-6))
    values = np.stack([np.moveaxis(item.read(), 0, -1) for item in data])
    assert hashlib.sha256(np.ascontiguousarray(values, "<f8")).hexdigest() == expected["sha256_f64"]

    source = pickle.loads(pickle.dumps(sources(formats / name).popitem()[1]))
    if "channel_names" in expected:
        assert list(source.channel_names) == expected["channel_names"]
    for box in random_boxes(rng, source.native.extent, 3):
        np.testing.assert_array_equal(source.read(box), source.read(source.native.whole)[:, *box.slices()])


@pytest.mark.parametrize("name", VENDOR_FILES)
def test_a_cut_file_is_refused(formats, tmp_path, name):
    path = tmp_path / name.partition("/")[2]
    content = (formats / name).read_bytes()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(pw.SourceError, match=path.name):
        pw.prepare(path, tmp_path / "out")


@pytest.mark.parametrize(("suffix", "module"), [("czi", "pylibCZIrw.czi"), ("nd2", "nd2"), ("lif", "liffile")])
def test_the_missing_extra_is_named(tmp_path, monkeypatch, suffix, module):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / f"a.{suffix}").write_bytes(b"content")
    assert "patchwell[microscopy]" in refusal(tmp_path / f"a.{suffix}")


def test_czi_scenes_and_time_points_are_items(tmp_path, rng):
    values = rng.integers(0, 1000, (2, 2, 2, 3, 8, 12), np.uint16)
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        for scene, t, c, z in np.ndindex(values.shape[:4]):
            for left in (0, 6):
                tile = values[scene, t, c, z, :, left : left + 6, np.newaxis]
                # The scenes overlap, and mustn't be drawn into each other.
                file.write(tile, location=(left + 3 * scene - 5, -2), plane={"T": t, "C": c, "Z": z}, scene=scene)
        file.write_metadata(channel_names={0: "DAPI", 1: "GFP"}, scale_x=1e-7, scale_y=2e-7, scale_z=1e-6)
    found = list(sources(tmp_path).values())
    assert [source.id for source in found] == [f"a/scene{scene}/00000{t}" for scene in (0, 1) for t in (0, 1)]
    assert found[0].native.spacing.sizes == pytest.approx((1, 0.2, 0.1))
    assert found[0].channel_names == ("DAPI", "GFP")
    np.testing.assert_array_equal([whole(source) for source in found], values.reshape(4, 2, 3, 8, 12))


def test_czi_colours_are_rgb(tmp_path, rng):
    blue_first = rng.integers(0, 256, (8, 12, 3), np.uint8)
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        file.write(blue_first)
    np.testing.assert_array_equal(whole(only(tmp_path)), np.moveaxis(blue_first, -1, 0)[::-1])


def test_czi_planes_that_were_never_taken_are_refused(tmp_path):
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        for t, z in [(0, 0), (0, 1), (1, 0)]:
            file.write(np.ones((8, 8, 1), np.uint8), plane={"T": t, "Z": z})
    assert "3 of 4 planes" in refusal(tmp_path)
