"""One suite that every format passes. A new format adds a row to FORMATS."""

import bz2
import gzip
import pickle
import shutil
from collections.abc import Callable
from typing import NamedTuple

import h5py
import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom import encaps, uid

import patchwell as pw
from making import snapshot, write_mrc, write_ome_zarr, write_zarr
from patchwell.errors import SourceError
from patchwell.geometry import Box
from reading import (
    allocating_less_than,
    dicom_tags,
    only,
    opened,
    random_boxes,
    refusal,
    save_dicom,
    whole,
    write_series,
)


class Format(NamedTuple):
    write: Callable
    dtype: str = "float32"
    axes: str | None = None


def tiff(**options):
    return Format(lambda path, array: tifffile.imwrite(path, array, **options))


def tiff_slice_by_slice(path, array):
    with tifffile.TiffWriter(path) as writer:
        for plane in array:
            writer.write(plane)


def packed(write, compress):
    def write_packed(path, array):
        write(path.with_suffix(""), array)
        path.write_bytes(compress(path.with_suffix("").read_bytes()))
        path.with_suffix("").unlink()

    return write_packed


def two_gzip_members(data):
    return gzip.compress(data[:500], 1) + gzip.compress(data[500:], 1)


def hdf5(**options):
    def write(path, array):
        with h5py.File(path, "w") as file:
            file.create_dataset("group/raw", data=array, **options)

    return Format(write, axes="zyx")


def nifti(kind=nibabel.Nifti1Image, order="<"):
    def write(path, array):
        kind(array.T, np.eye(4), kind.header_class(endianness=order), dtype=array.dtype).to_filename(path)

    return Format(write)


def scaled_nifti(path, array):
    image = nibabel.Nifti1Image((2 * array.T + 6).astype(np.int16), np.eye(4))
    image.header.set_slope_inter(0.5, -3)
    image.to_filename(path)


def dicom_frames(syntax=None, encode=None):
    def write(path, array):
        dataset = dicom_tags(array)
        if encode:
            dataset.PixelData = encaps.encapsulate([encode(plane.view(np.uint16)) for plane in array])
            dataset["PixelData"].VR = "OB"
        save_dicom(path, dataset, syntax)

    return Format(write, "int16")


def numbered(name, write, dtype):
    def write_slices(folder, array):
        folder.mkdir()
        for number, plane in enumerate(array, 8):
            write(folder / name.format(number), plane)

    return Format(write_slices, dtype, "zyx")


def save_picture(path, plane):
    Image.fromarray(plane).save(path, compress_level=1)


ZYX = {"axes": "ZYX"}
FORMATS = {
    "plain.mrc": Format(write_mrc),
    "big-endian.MRC": Format(lambda path, array: write_mrc(path, array.astype(">f4"))),
    "permuted.map": Format(
        lambda path, array: write_mrc(path, array.transpose(1, 2, 0).copy(), mapc=3, mapr=1, maps=2)
    ),
    "gzip.rec.gz": Format(packed(write_mrc, lambda data: gzip.compress(data, 1)), "int16"),
    "members.mrc.gz": Format(packed(write_mrc, two_gzip_members), "uint16"),
    "bzip2.mrc.bz2": Format(packed(write_mrc, lambda data: bz2.compress(data, 1)), "int8"),
    "unpacked.mrc.gz": Format(packed(write_mrc, bytes), "float16"),
    "plain.tif": tiff(),
    "bare.tiff": tiff(metadata=None),
    "big-endian.tif": tiff(byteorder=">", bigtiff=True),
    "imagej.tif": tiff(imagej=True, metadata=ZYX),
    "imagej-one-page.tif": tiff(imagej=True, truncate=True, metadata=ZYX),
    "strips.tif": tiff(compression="lzw", rowsperstrip=7, byteorder=">"),
    "tiles.ome.tif": tiff(compression="zlib", tile=(16, 32), predictor=True, metadata=ZYX),
    "tiles-3d.tif": tiff(tile=(16, 16, 16), volumetric=True),
    "slices.tif": Format(tiff_slice_by_slice),
    "v2.zarr": Format(
        lambda path, array: write_zarr(path, array.astype(">f4"), None, zarr_format=2, order="F", chunks=(8, 32, 32)),
        axes="zyx",
    ),
    "v3.zarr": Format(lambda path, array: write_zarr(path, array, chunks=(5, 32, 32))),
    "sharded.zarr": Format(lambda path, array: write_zarr(path, array, chunks=(4, 32, 32), shards=(8, 64, 64))),
    "v04.zarr": Format(lambda path, array: write_ome_zarr(path, array, chunks=(8, 32, 32))),
    "v05.ome.zarr": Format(
        lambda path, array: write_ome_zarr(path, array[None, None], "tczyx", zarr_format=3, chunks=(1, 1, 8, 32, 32))
    ),
    "c.npy": Format(np.save, "int64", "zyx"),
    "bits.npy": Format(np.save, "bool", "zyx"),
    "fortran.npy": Format(lambda path, array: np.save(path, np.asfortranarray(array)), axes="zyx"),
    "big-endian.npy": Format(lambda path, array: np.save(path, array.astype(">f8")), "float64", "zyx"),
    "gzip.npy.gz": Format(packed(np.save, lambda data: gzip.compress(data, 1)), axes="zyx"),
    "stored.npz": Format(lambda path, array: np.savez(path, labels=[1, 2], raw=array), axes="zyx"),
    "deflated.npz": Format(lambda path, array: np.savez_compressed(path, np.asfortranarray(array)), "int16", "zyx"),
    "plain.h5": hdf5(dtype=">f4"),
    "chunked.hdf5": hdf5(chunks=(3, 16, 20), compression="gzip", shuffle=True),
    "plain.nii": nifti(),
    "gzip.nii.gz": nifti(),
    "big-endian.nii": nifti(order=">"),
    "second.nii": nifti(nibabel.Nifti2Image),
    "second-big-endian.nii": nifti(nibabel.Nifti2Image, ">"),
    "scaled.nii": Format(scaled_nifti, "float64"),
    "dicom-series": Format(write_series, "int16"),
    "dicom-implicit": Format(
        lambda path, array: write_series(path, array, "{}.dcm", syntax=uid.ImplicitVRLittleEndian), "uint16"
    ),
    "dicom-deflated": Format(
        lambda path, array: write_series(path, array, syntax=uid.DeflatedExplicitVRLittleEndian), "int16"
    ),
    "frames.dcm": dicom_frames(),
    "jpeg-lossless.dcm": dicom_frames(
        uid.JPEGLosslessSV1, lambda plane: imagecodecs.jpeg8_encode(plane, lossless=True, bitspersample=16)
    ),
    "jpeg-ls.dcm": dicom_frames(uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "png-slices": numbered("slice_{}.png", save_picture, "uint8"),
    "deep-png-slices": numbered("{:04}.PNG", save_picture, "uint16"),
    "tiff-slices": numbered("scan2_z{}.tif", tifffile.imwrite, "float32"),
    "mrc-slices": numbered("s{}.mrc", write_mrc, "float32"),
}


class Written(NamedTuple):
    path: object
    array: np.ndarray
    axes: str | None

    @property
    def victim(self):
        """The file to damage. Of a volume's slices it is the last, whose loss leaves no gap."""
        if self.path.suffix == ".zarr":
            return max(snapshot(self.path), key=lambda file: ("zarr.json" not in file.name, file.stat().st_size))
        files = [self.path] if self.path.is_file() else self.path.iterdir()
        return max(files, key=lambda file: (len(file.name), file.name))


@pytest.fixture(params=FORMATS)
def write(request, tmp_path, rng):
    def write(shape, most=10_000):
        path, (save, dtype, axes) = tmp_path / request.param, FORMATS[request.param]
        array = rng.integers(-most, most, shape)
        array = array > 0 if dtype == "bool" else array.astype(dtype)
        save(path, array)
        return Written(path, array, axes)

    return write


def test_prepares_exactly(write, tmp_path_factory):
    path, array, axes = write((11, 37, 45))
    (item,) = pw.prepare(path.parent, tmp_path_factory.mktemp("prepared"), axes=axes)
    np.testing.assert_array_equal(item.read()[0], array)
    assert item.stats.std[0] == pytest.approx(array.std(dtype=float))


def test_any_box_equals_the_array(write, rng):
    path, array, axes = write((11, 37, 45))
    before = snapshot(path.parent)
    source = pickle.loads(pickle.dumps(only(path.parent, axes=axes)))
    assert (source.id, source.geometry.shape, source.geometry.channels) == (path.name.split(".")[0], array.shape, 1)
    assert source.dtype == (np.uint8 if array.dtype == bool else array.dtype)
    for box in (source.geometry.whole, *random_boxes(rng, array.shape, 8)):
        values = source.read(box)
        assert values.dtype.newbyteorder("=") == source.dtype
        np.testing.assert_array_equal(values, array[box.slices()][None])
    assert not source.has_changed()
    assert snapshot(path.parent) == before


def test_a_small_box_does_not_load_the_volume(write):
    path, array, axes = write((32, 192, 256), most=2)
    source, box = only(path, axes=axes), Box((9, 50, 50), (1, 8, 8))
    np.testing.assert_array_equal(source.read(box)[0], array[box.slices()])  # Also imports the codecs.
    with allocating_less_than(array.nbytes / 3):
        source.read(box)


def test_a_cut_file_is_refused_or_read_right(write, caplog):
    written = path, array, axes = write((5, 20, 24))
    victim = written.victim
    data, refused = victim.read_bytes(), 0
    lengths = sorted({1, 3, 8, 131, 132, 200, *np.linspace(0, len(data) - 1, 24).astype(int).tolist()})
    for length in lengths:
        victim.write_bytes(data[:length])
        result = opened(path, axes=axes)
        messages = [fault.message for fault in result.faults]
        assert len(messages) + len(result.sources) == 1, f"cut at {length}"
        for source in result.sources.values():
            try:
                np.testing.assert_array_equal(whole(source)[0], array, f"cut at {length}")
            except SourceError as error:
                assert path.suffix == ".zarr", f"cut at {length}: only chunks may wait until they are read"
                messages.append(str(error))
        assert all(message.startswith(str(path)) for message in messages)
        assert path.suffix == ".zarr" or all(victim.name in message for message in messages)
        refused += len(messages)
    assert refused > 0.9 * len(lengths)
    assert not caplog.records


@pytest.mark.parametrize("size", [0, 3000])
def test_an_empty_or_garbage_file_is_named(write, rng, size):
    written = path, _, axes = write((5, 20, 24))
    victim = written.victim
    if path.suffix == ".zarr":
        victim = min([*path.rglob("zarr.json"), *path.rglob(".zarray")])
    # Without a suffix, only the magic word makes a file DICOM.
    kept = victim.read_bytes()[:132] if size and victim.name.startswith("IM") else b""
    victim.write_bytes(kept + rng.bytes(size))
    assert refusal(path, axes=axes).startswith(f"{path if path.suffix == '.zarr' else victim}: ")


def test_a_change_is_noticed_and_a_loss_is_named(write):
    written = path, _, axes = write((5, 20, 24))
    source = only(path, axes=axes)
    with written.victim.open("ab") as file:
        file.write(b"\0")
    assert source.has_changed()
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(SourceError, match=f"^{path}: "):
        whole(source)
