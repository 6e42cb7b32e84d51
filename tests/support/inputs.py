"""Inputs written by each format's own library."""

import gzip
import warnings

import fsspec
import mrcfile
import numpy as np
import zarr
from PIL import Image

import patchwell as pw


def write_mrc(path, array, voxel_size=10.0, **header):
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        # mrcfile objects to NaN, which some tests want, and NumPy 2.5 to how it writes big-endian files.
        warnings.simplefilter("ignore", RuntimeWarning)
        warnings.filterwarnings("ignore", "Setting the dtype", DeprecationWarning)
        with mrcfile.new(path, array, overwrite=True) as mrc:
            mrc.voxel_size = voxel_size
            for name, value in header.items():
                mrc.header[name] = value
    return path


def write_zarr(path, array, axes="zyx", **more):
    names = list(axes) if axes else None
    zarr.create_array(path, data=array, dimension_names=names, config={"write_empty_chunks": True}, **more)
    return path


def write_ome_zarr(path, array, axes="zyx", scale=None, unit="angstrom", zarr_format=2, chunks="auto"):
    kinds = {"c": {"type": "channel"}, "t": {"type": "time"}}
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": scale or [10.0] * len(axes)}]}
    image = {"axes": [{"name": axis, **kinds.get(axis, {"type": "space", "unit": unit})} for axis in axes]}
    image["datasets"] = [level]
    attributes = {"multiscales": [{**image, "version": "0.4"}]}
    if zarr_format == 3:
        attributes = {"ome": {"version": "0.5", "multiscales": [image]}}
    group = zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
    group.create_array("0", data=array, chunks=chunks)
    return path


def write_picture(path, array, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, **more)
    return path


def write_npy(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)
    return path


def prepare_array(folder, array, axes="zyx", **options):
    return pw.prepare(write_zarr(folder / "array.zarr", array, axes), folder / "out.zarr", **options)


def noise(rng, shape=(20, 30, 40)):
    return rng.standard_normal(shape, np.float32)


def write_gzipped(path):
    """In place of a file."""
    packed = path.with_name(f"{path.name}.gz")
    packed.write_bytes(gzip.compress(path.read_bytes(), 1))
    path.unlink()
    return packed


def upload(folder, url):
    for file in (file for file in folder.rglob("*") if file.is_file()):
        fsspec.url_to_fs(url)[0].pipe_file(f"{url}/{file.relative_to(folder).as_posix()}", file.read_bytes())
    return url


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8", newline="")
    return path
