"""A small chunked volume with two bright balls, of which only the first is labelled. zarr reads the answer."""

import h5py
import numpy as np
import torch
import zarr

import patchwell as pw
from manual.answers import dice

Z, Y, X = np.indices((32, 40, 72))
BALLS = np.hypot(np.hypot(Z - 15, Y - 18), X % 36 - 16) < 9


def write_inputs():
    torch.manual_seed(0)
    volume = np.random.default_rng(0).poisson(60 + 80 * BALLS).astype(np.uint8)
    with h5py.File("volume.h5", "w") as file:
        file.create_dataset("raw", data=volume, chunks=(16, 16, 16), compression="gzip")
    zarr.create_array("labels.zarr", data=np.where(X < 36, BALLS, 255).astype(np.uint8))


def check(names):
    image = zarr.open_group("scores.zarr", mode="r")
    (level,) = image.attrs["ome"]["multiscales"][0]["datasets"]
    assert level["coordinateTransformations"][0]["scale"][1:] == [8, 8, 8]
    assert dice(image[level["path"]][1] > 0.5, BALLS) > 0.9

    viewable = zarr.open_group(pw.open("viewable.zarr")[0].zarr_path, mode="r")
    assert len(viewable.attrs["ome"]["multiscales"][0]["datasets"]) == 2
