"""The simulated files that most pages speak of."""

from pathlib import Path

import nibabel
import numpy as np

import patchwell as pw
from patchwell_flows.cli.simulation import simulate_tomograms
from support.inputs import write_npy


def write_inputs():
    """tomograms/ with picks.csv, prepared as data.zarr, and four small images as images.zarr."""
    simulate_tomograms(Path("tomograms"), 2, (64, 80, 80)).rename("picks.csv")
    pw.prepare("tomograms", "data.zarr", points="picks.csv")
    stack = write_npy(Path("stack.npy"), np.random.default_rng(0).random((4, 8, 8)))
    pw.prepare(stack, "images.zarr", axes="nyx")


def write_scans(value_by_path):
    """For two patients, NIfTI files that have a block of one value in empty space. `{}` in a path is the patient."""
    for pattern, value in value_by_path.items():
        for patient in ("s01", "s02"):
            path = Path(pattern.format(patient))
            path.parent.mkdir(parents=True, exist_ok=True)
            values = np.pad(np.full((8, 8, 8), value, np.float32), 4)
            nibabel.Nifti1Image(values, np.diag([-1.0, -1.0, 2.0, 1.0])).to_filename(path)
