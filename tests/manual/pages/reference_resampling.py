"""Simulated scans of a block in empty space."""

import patchwell as pw
from manual.usual import write_scans


def write_inputs():
    write_scans({"scans/{}.nii.gz": 40.5, "masks/{}.nii.gz": 1})


def check(names):
    assert [item.shape for item in pw.open("scans.zarr")] == [(8, 8, 8), (8, 8, 8)]
