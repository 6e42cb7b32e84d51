"""A writer for each variant of each input format. A new format adds a row to FORMATS."""

import bz2
import gzip
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

import h5py
import imagecodecs
import nibabel
import nrrd
import numpy as np
import tifffile
from PIL import Image
from pydicom import encaps, uid

from support.dicom import dicom_tags, save_dicom, write_series
from support.inputs import write_mrc, write_ome_zarr, write_zarr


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


def nrrd_file(encoding, dtype):
    def write(path, array):
        nrrd.write(str(path), array.astype(dtype), {"encoding": encoding}, index_order="C", compression_level=1)

    return Format(write, np.dtype(dtype).name)


def write_em(path, array, pixel_size=0):
    """The machine is a PC or, for big-endian values, an SGI."""
    order = ">" if array.dtype.byteorder == ">" else "<"
    code = {"int8": 1, "int16": 2, "int32": 4, "float32": 5, "float64": 9}[array.dtype.name]
    start = struct.pack(f"{order}4B3i", 3 if order == ">" else 6, 0, 0, code, *array.shape[::-1])
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(
        (start.ljust(120, b"\0") + struct.pack(f"{order}i", pixel_size)).ljust(512, b"\0") + array.tobytes()
    )
    return path


def metaimage(is_compressed):
    def write(path, array):
        data = zlib.compress(array.tobytes(), 1) if is_compressed else array.tobytes()
        lines = ["ObjectType = Image", "NDims = 3", "DimSize = {2} {1} {0}".format(*array.shape)]
        if is_compressed:
            lines += ["CompressedData = True", f"CompressedDataSize = {len(data)}"]
        lines += ["ElementType = MET_SHORT", "ElementDataFile = LOCAL", ""]
        path.write_bytes("\n".join(lines).encode() + data)

    return Format(write, "int16")


def write_mgh(path, array):
    nibabel.MGHImage(array.T, np.eye(4)).to_filename(path)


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
    "raw.nrrd": nrrd_file("raw", ">f4"),
    "gzip.nrrd": nrrd_file("gzip", "<u2"),
    "raw.mha": metaimage(is_compressed=False),
    "zlib.mha": metaimage(is_compressed=True),
    "plain.mgh": Format(write_mgh),
    "gzip.mgz": Format(write_mgh, "int16"),
    "pc.em": Format(write_em),
    "sgi.em": Format(lambda path, array: write_em(path, array.astype(">i2")), "int16"),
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
