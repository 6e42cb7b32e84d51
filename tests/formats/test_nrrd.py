"""NRRD, against pynrrd's voxels and the answers that come with public files."""

import gzip
import hashlib
import json
import os

import nrrd
import numpy as np
import pytest

import patchwell as pw
from patchwell.formats.registry import read_headers
from support.sources import listed, only, random_boxes

LPS = {"space": "left-posterior-superior", "space directions": np.diag([1.0, 2.0, 3.0]), "space origin": [4, 5, 6]}


def write(path, array, **fields):
    path.parent.mkdir(exist_ok=True)
    nrrd.write(str(path), array, fields, index_order="C")
    return path


def prepared(path, folder):
    return pw.prepare(path, folder / "out.zarr")[0]


@pytest.fixture
def volume(rng):
    return rng.integers(0, 100, (4, 5, 6)).astype(np.int16)


@pytest.mark.parametrize("name", ["CTChest4.nrrd", "image10x11x12_compressed.nhdr"])
def test_public_files(real, name):
    folder = real.parent / "formats"
    entries = json.loads((folder / "manifest.json").read_text())["entries"]
    expected = next(entry["expected"] for entry in entries if entry["path"] == f"nrrd/{name}")
    (header,) = read_headers(folder / "nrrd" / name, None)
    values = header.array.read(tuple(slice(0, side) for side in expected["shape"]))
    assert hashlib.sha256(values.astype("<f8").tobytes()).hexdigest() == expected["sha256_f64"]
    assert (header.axes, header.steps, header.unit) == ("zyx", tuple(expected["spacing"]), "mm")
    np.testing.assert_allclose(header.traits.to_world.nifti, expected["affine_ras"], atol=1e-5)


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "u2", "i4", "u4", "i8", "u8", "f4", ">f8"])
def test_types(tmp_path, volume, dtype):
    (header,) = read_headers(write(tmp_path / "a.nrrd", volume.astype(dtype), encoding="bzip2"), None)
    assert header.array.dtype == dtype
    np.testing.assert_array_equal(header.array.read(np.s_[1:4, 0:5, 2:6]), volume[1:, :, 2:])


def test_an_axis_outside_space_holds_channels(tmp_path, volume):
    directions = np.vstack([np.full(3, np.nan), LPS["space directions"]])
    fields = LPS | {"space directions": directions, "kinds": ["list", "domain", "domain", "domain"]}
    item = prepared(write(tmp_path / "a.nrrd", np.stack([volume, -volume], -1), **fields), tmp_path)
    np.testing.assert_array_equal(item.read(), [volume, -volume])
    np.testing.assert_allclose(item.affine, [[-1, 0, 0, -4], [0, -2, 0, -5], [0, 0, 3, 6], [0, 0, 0, 1]])


def test_new_voxels_beside_an_old_header_are_converted(tmp_path, volume, caplog):
    write(tmp_path / "in" / "a.nhdr", volume, encoding="raw", **LPS)
    pw.prepare(tmp_path / "in", tmp_path / "out.zarr")
    assert "left out" not in caplog.text
    (tmp_path / "in" / "a.raw").write_bytes((volume + 1).tobytes())
    os.utime(tmp_path / "in" / "a.raw", (1e9, 1e9))
    np.testing.assert_array_equal(pw.prepare(tmp_path / "in", tmp_path / "out.zarr")[0].read()[0], volume + 1)


def sections(names, wrap=bytes, count=4):
    return lambda volume: {
        name: wrap(part.tobytes()) for name, part in zip(names, np.split(volume.ravel(), count), strict=True)
    }


def one_file(wrap):
    return sections(["v.dat"], wrap, count=1)


@pytest.mark.parametrize(
    ("lines", "files"),
    [
        ("raw|line skip: 2|byte skip: 3|data file: v.dat", one_file(lambda data: b"a\nb\r\nxyz" + data)),
        ("raw|byteskip: -1|datafile: ./v.dat", one_file(lambda data: b"junk" + data)),
        ("gz|line skip: 1|byte skip: 3|data file: v.dat", one_file(lambda data: b"a\n" + gzip.compress(b"xyz" + data))),
        ("gzip|byte skip: -1|data file: v.dat", one_file(lambda data: gzip.compress(b"xyz" + data))),
        ("hex|data file: v.dat", one_file(lambda data: data.hex("\n", 35).encode())),
        ("ascii|data file: v.txt", lambda volume: {"v.txt": " ".join(map(str, volume.flat)).encode()}),
        ("raw|data file: s%02d.raw 7 1 -2", sections(["s07.raw", "s05.raw", "s03.raw", "s01.raw"])),
        ("raw|byte skip: -1|data file: LIST|d.tif|c.tif|b.tif|e.tif", sections([f"{name}.tif" for name in "dcbe"])),
        ("gzip|data file: LIST 3|top.gz|bottom.gz", sections(["top.gz", "bottom.gz"], gzip.compress, count=2)),
        ("raw|data file: r%d 0 19 1 1", sections([f"r{row}" for row in range(20)], count=20)),
    ],
)
def test_each_way_to_store_the_voxels(tmp_path, volume, rng, lines, files):
    header = f"NRRD0004|type: short|dimension: 3|sizes: 6 5 4|endian: little|encoding: {lines}|"
    folder = tmp_path / "in"
    folder.mkdir()
    (folder / "a.nhdr").write_text(header.replace("|", "\n"))
    for name, data in files(volume).items():
        (folder / name).write_bytes(data)
    assert not listed(folder).diagnostics.warnings
    np.testing.assert_array_equal(prepared(folder, tmp_path).read()[0], volume)
    source = only(folder)
    for box in random_boxes(rng, volume.shape, 5):
        np.testing.assert_array_equal(source.read(box)[0], volume[box.slices()])
    assert not source.has_changed()
    os.utime(folder / name, (1e9, 1e9))
    assert source.has_changed()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("a.raw", "b.raw", "b.raw, which is missing"),
        ("a.raw", "../a.raw", "another folder"),
        ("a.raw", "D:a.raw", "another folder"),
        ("a.raw", "a%03d.raw 1 8 1", "8 data files"),
        ("encoding: raw", "encoding: zrl", "encoding is zrl"),
        ("sizes: 6 5 4", "sizes: 6 5 5", "cut short"),
        ("endian: little\n", "", "endian"),
    ],
)
def test_bad_headers_are_named(tmp_path, volume, old, new, cause):
    path = write(tmp_path / "a.nhdr", volume, encoding="raw")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(pw.SourceError, match=rf"a\.nhdr.*{cause}"):
        read_headers(path, None)
