"""The usual tomograms, and a volume whose mask has the values of BraTS."""

from pathlib import Path

import numpy as np

import patchwell as pw
from manual import usual
from support.inputs import write_npy

MASK = np.random.default_rng(0).choice([0, 1, 2, 4], (32, 32, 32))


def write_inputs():
    usual.write_inputs()
    image = write_npy(Path("mri/a.npy"), MASK * 0.5)
    pw.prepare(image, "brats.zarr", masks=write_npy(Path("seg/a.npy"), MASK), axes="zyx")


def check(names):
    expected = [np.isin(MASK, values) for values in names["regions"].values()]
    np.testing.assert_array_equal(names["sample"]["target"], expected)
