"""CZI, ND2 and LIF, and real slides and OME-TIFF sets, against answers that were worked out without Patchwell."""

import hashlib
import json
import pickle
import struct
import sys

import nd2
import numpy as np
import pytest
from pylibCZIrw import czi

import patchwell as pw
from support.microscopy import VENDOR_FILES, beside_real
from support.sources import only, random_boxes, refusal, sources, whole


@pytest.fixture
def formats(real):
    return beside_real(real)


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


def write_lif(path, *pictures):
    """A project of colour images that share a name, with blue first and padded rows."""
    elements = ""
    blocks = b""
    for number, picture in enumerate(pictures):
        height, width, _ = picture.shape
        content = np.pad(picture[..., ::-1], ((0, 0), (0, 2), (0, 0))).tobytes()
        channels = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="{3 - place}" Resolution="8" NameOfMeasuredQuantity="" '
            f'Min="0" Max="255" Unit="" LUTName="" IsLUTInverted="0" BytesInc="{place}" BitInc="0"/>'
            for place in range(3)
        )
        dimensions = "".join(
            f'<DimensionDescription DimID="{axis}" NumberOfElements="{length}" Origin="0" Length="{length - 1}e-6" '
            f'Unit="m" BytesInc="{stride}" BitInc="0"/>'
            for axis, length, stride in [(1, width, 3), (2, height, 3 * (width + 2))]
        )
        name = f"MemBlock_{number}"
        elements += (
            f'<Element Name="Snap"><Data><Image><ImageDescription><Channels>{channels}</Channels><Dimensions>'
            f"{dimensions}</Dimensions></ImageDescription></Image></Data>"
            f'<Memory Size="{len(content)}" MemoryBlockID="{name}"/></Element>'
        )
        blocks += struct.pack("<IIBQBI", 0x70, 14 + 2 * len(name), 0x2A, len(content), 0x2A, len(name))
        blocks += name.encode("utf-16-le") + content
    xml = f'<LMSDataContainerHeader Version="2"><Element Name="a"><Children>{elements}</Children></Element>'
    xml += "</LMSDataContainerHeader>"
    path.write_bytes(struct.pack("<IIBI", 0x70, 5 + 2 * len(xml), 0x2A, len(xml)) + xml.encode("utf-16-le") + blocks)


def test_lif_colours_are_rgb_and_namesakes_are_both_read(tmp_path, rng):
    pictures = rng.integers(0, 256, (2, 8, 10, 3), np.uint8)
    write_lif(tmp_path / "a.lif", *pictures)
    found = list(sources(tmp_path).values())
    assert [source.id for source in found] == ["a/Snap", "a/Snap (2)"]
    assert found[0].native.spacing.sizes == pytest.approx((1, 1))
    np.testing.assert_array_equal([whole(source) for source in found], np.moveaxis(pictures, -1, 1))


def write_czi_pyramid(path, full, coarse, factor):
    """The library writes no pyramids, so the coarse subblock is given its true place and size afterwards."""
    with czi.create_czi(str(path)) as file:
        file.write(full[..., np.newaxis], location=(-7, 5))
        file.write(coarse[..., np.newaxis], location=(1000, 1000))
        file.write_metadata(scale_x=1e-6, scale_y=1e-6)
    content = path.read_bytes()
    for axis, start, side in [(b"X", -7, coarse.shape[1]), (b"Y", 5, coarse.shape[0])]:
        wanted = struct.pack("<4sii", axis, start, side * factor)
        content = content.replace(struct.pack("<4sii", axis, 1000, side), wanted)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("factor", [2, 3, 4, 9, 27, 81])
def test_a_czi_level_comes_from_its_pyramid(tmp_path, rng, factor):
    coarse = rng.integers(1, 256, (21, 30), np.uint8)
    full = np.zeros((21 * factor, 30 * factor), np.uint8)
    path = write_czi_pyramid(tmp_path / "a.czi", full, coarse, factor)
    assert not whole(only(path)).any()
    source = only(path, level=1)
    assert source.native.spacing.sizes == pytest.approx((factor, factor))
    for box in [source.native.whole, *random_boxes(rng, source.native.extent, 20)]:
        np.testing.assert_array_equal(source.read(box)[0], coarse[np.newaxis][box.slices()])
    assert "levels 0 to 1" in refusal(path, level=2)


def test_nd2_positions_are_items(formats, monkeypatch):
    """The time points of a real file stand in for positions."""
    path = formats / "nd2/cluster.nd2"
    time_points = [whole(source) for source in sources(path).values()]
    with nd2.ND2File(path) as file:
        sizes = {axis.replace("T", "P"): length for axis, length in file.sizes.items()}
    monkeypatch.setattr(nd2.ND2File, "sizes", sizes)
    found = list(sources(path).values())
    assert [source.id for source in found] == [f"cluster/position{number}" for number in range(sizes["P"])]
    np.testing.assert_array_equal([whole(source) for source in found], time_points)


def write_micro_manager(path, values):
    """`values` is (t, position, y, x). Each plane follows its 13 tags, and an index says where those lie."""
    frames, positions, height, width = values.shape
    summary = json.dumps({"MicroManagerVersion": "2.0", "Frames": frames, "Positions": positions}).encode()
    offsets = 200 + np.arange(frames * positions + 1) * (162 + height * width)
    content = struct.pack("<2sH9I", b"II", 42, 200, 54773648, offsets[-1], 0, 0, 0, 0, 2355492, len(summary))
    content = (content + summary).ljust(200)
    index = struct.pack("<II", 3453623, frames * positions)
    for number, (t, position) in enumerate(np.ndindex(frames, positions)):
        tags = {254: 0, 256: width, 257: height, 258: 8, 259: 1, 262: 1, 273: offsets[number] + 162, 274: 1}
        tags |= {277: 1, 278: height, 279: height * width, 284: 1}
        content += struct.pack("<H", 13) + b"".join(struct.pack("<HHII", tag, 4, 1, tags[tag]) for tag in tags)
        content += struct.pack("<HHII", 51123, 2, len(summary), 40)
        content += struct.pack("<I", offsets[number + 1] if number + 2 < len(offsets) else 0)
        content += values[t, position].tobytes()
        index += struct.pack("<5I", 0, 0, t, position, offsets[number])
    path.write_bytes(content + index + bytes(8))


def test_micro_manager_time_points_share_their_position_s_fold(tmp_path, rng):
    values = rng.integers(0, 256, (3, 5, 8, 12), np.uint8)
    write_micro_manager(tmp_path / "run_MMStack.tif", values)
    data = pw.prepare(tmp_path / "run_MMStack.tif", tmp_path / "out")
    np.testing.assert_array_equal([item.read()[0] for item in data], values.reshape(15, 8, 12))
    folds = np.reshape([item.fold for item in data], (3, 5))
    assert (folds == folds[0]).all()
    assert len(set(folds[0])) > 1
