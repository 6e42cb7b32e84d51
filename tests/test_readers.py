"""One suite that every format passes. A new format adds a row to WRITERS."""

import pickle
import tracemalloc

import numpy as np
import pytest
import tifffile

import patchwell as pw
from making import snapshot, write_mrc, write_ome_zarr, write_zarr
from patchwell.geometry import Box
from patchwell.sources.find import Found
from patchwell.sources.source import open_sources


def tiff(**options):
    return lambda path, array: tifffile.imwrite(path, array, **options)


def tiff_slice_by_slice(path, array):
    with tifffile.TiffWriter(path) as writer:
        for plane in array:
            writer.write(plane)


ZYX = {"axes": "ZYX"}
WRITERS = {
    "plain.mrc": write_mrc,
    "big-endian.MRC": lambda path, array: write_mrc(path, array.astype(">f4")),
    "permuted.map": lambda path, array: write_mrc(path, array.transpose(1, 2, 0).copy(), mapc=3, mapr=1, maps=2),
    "plain.tif": tiff(),
    "bare.tiff": tiff(metadata=None),
    "big-endian.tif": tiff(byteorder=">", bigtiff=True),
    "imagej.tif": tiff(imagej=True, metadata=ZYX),
    "imagej-one-page.tif": tiff(imagej=True, truncate=True, metadata=ZYX),
    "strips.tif": tiff(compression="lzw", rowsperstrip=7, byteorder=">"),
    "tiles.ome.tif": tiff(compression="zlib", tile=(16, 32), predictor=True, metadata=ZYX),
    "tiles-3d.tif": tiff(tile=(16, 16, 16), volumetric=True),
    "slices.tif": tiff_slice_by_slice,
    "v3.zarr": lambda path, array: write_zarr(path, array, chunks=(5, 16, 16)),
    "sharded.zarr": lambda path, array: write_zarr(path, array, chunks=(4, 16, 16), shards=(8, 32, 32)),
    "v04.zarr": lambda path, array: write_ome_zarr(path, array, chunks=(8, 32, 32)),
    "v05.ome.zarr": lambda path, array: write_ome_zarr(
        path, array[None, None], "tczyx", zarr_format=3, chunks=(1, 1, 8, 32, 32)
    ),
}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    def write(array):
        path = tmp_path / "raw" / request.param
        path.parent.mkdir()
        WRITERS[request.param](path, array)
        return path

    return write


def only_source(path):
    (source,) = open_sources(Found(path, path.name), pw.Options())
    return source


def test_any_box_equals_the_array(write, rng):
    array = rng.standard_normal((19, 37, 45), np.float32)
    source = pickle.loads(pickle.dumps(only_source(write(array))))
    assert source.geometry.shape == array.shape
    for _ in range(20):
        start = rng.integers(0, array.shape)
        box = Box(tuple(start.tolist()), tuple(rng.integers(1, array.shape - start + 1).tolist()))
        np.testing.assert_array_equal(source.read(box), array[box.slices()][None])


def test_a_small_box_does_not_load_the_volume(write, rng):
    array = rng.integers(0, 9, (48, 192, 192)).astype(np.float32)
    source = only_source(write(array))
    box = Box((20, 50, 50), (2, 8, 8))
    source.read(box)  # Imports the codecs.
    tracemalloc.start()
    try:
        source.read(box)
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 8
    finally:
        tracemalloc.stop()


def test_prepares_exactly_and_leaves_the_source_alone(write, rng, tmp_path, small_shards):
    array = rng.standard_normal((35, 50, 70), np.float32)
    path = write(array)
    before = snapshot(path.parent)
    item = pw.prepare(path.parent, tmp_path / "out.zarr", dtype="keep")[0]
    assert item.id == path.name.split(".")[0]
    np.testing.assert_array_equal(item.read()[0], array)
    assert snapshot(path.parent) == before


def test_a_cut_file_is_refused_or_read_right(write, rng, tmp_path, caplog):
    array = rng.standard_normal((6, 20, 24), np.float32)
    path = write(array)
    victim = path if path.is_file() else max(snapshot(path), key=lambda file: file.stat().st_size)
    whole, refused = victim.read_bytes(), 0
    lengths = sorted({*range(12), *np.linspace(0, len(whole) - 1, 150).astype(int).tolist()})
    for length in lengths:
        victim.write_bytes(whole[:length])
        try:
            source = only_source(path)
            values, message = source.read(Box((0, 0, 0), source.geometry.extent)), None
        except pw.SourceError as error:
            message = str(error)
        if message is None:
            np.testing.assert_array_equal(values[0], array, f"cut at {length}")
        else:
            assert message.startswith(str(path))
            refused += 1
    assert refused > 0.9 * len(lengths)
    assert not caplog.records
