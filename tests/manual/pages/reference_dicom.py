"""An export of one simulated series."""

from pathlib import Path

import numpy as np

import patchwell as pw
from support.dicom import write_series


def write_inputs():
    write_series(Path("export/study"), np.arange(256, dtype=np.int16).reshape(4, 8, 8))


def check(names):
    assert [(item.id, item.shape) for item in pw.open("scans.zarr")] == [("study", (4, 8, 8))]
