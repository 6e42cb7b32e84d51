"""Inputs written by each format's own library, and stores read back without Patchwell."""

import io
import subprocess
import sys
import warnings
from pathlib import Path

import mrcfile
import numpy as np
import zarr
from PIL import Image, ImageOps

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


def from_part(group, row, channels, shape):
    """An item's stored (C, *shape) values, from any kind of part."""
    array = group["0"]
    if row is None or array.metadata.dimension_names[0] == "item":
        return array[... if row is None else row].reshape(channels, *shape)
    pieces = array[slice(*group["record/start"][row : row + 2])]
    if array.metadata.dimension_names[0] == "byte":
        picture = ImageOps.exif_transpose(Image.open(io.BytesIO(pieces.tobytes())))
        return np.moveaxis(np.atleast_3d(picture.convert("RGB") if channels == 3 else picture), -1, 0)
    cells = [-(-length // side) for length, side in zip(shape, pieces.shape[1:], strict=True)]
    blocks = np.empty(len(pieces), object)
    blocks[:] = [piece[None] for piece in pieces]
    return np.block(blocks.reshape(channels, *cells).tolist())[:, *map(slice, shape)]


def through_zarr(item):
    """The item's (C, *shape) values in float64, by the format's plain recipe."""
    group = zarr.open_group(item.zarr_path, mode="r")
    stored = from_part(group, item.zarr_row, item.channels, item.shape)
    per_channel = (-1,) + (1,) * len(item.shape)
    return stored.astype(np.float64) * item.scale.reshape(per_channel) + item.offset.reshape(per_channel)


def crop(values, origin, size):
    """A box of (C, *shape) values, with zeros outside them."""
    for axis, (start, side) in enumerate(zip(origin, size, strict=True), 1):
        positions = np.arange(start, start + side)
        within = ((positions >= 0) & (positions < values.shape[axis])).reshape(-1, *[1] * (len(size) - axis))
        values = np.where(within, values.take(positions, axis, mode="clip"), 0)
    return values


def shard_files(item):
    return sorted(Path(item.zarr_path, "0").glob("c.*"))


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def run_python(*arguments, **more):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **more)


def run_command(*arguments, **more):
    return run_python("-m", "patchwell_flows", *arguments, **more)
