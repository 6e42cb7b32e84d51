"""Simulated tomograms, which a cluster converts as threads do."""

from pathlib import Path

import numpy as np

import patchwell as pw
from patchwell_flows.cli.simulation import simulate_tomograms


def write_inputs():
    simulate_tomograms(Path("tomograms"), 2, (32, 64, 64)).rename("picks.csv")


def check(names):
    on_threads = pw.prepare("tomograms", "threads.zarr")
    np.testing.assert_array_equal([item.read() for item in names["dataset"]], [item.read() for item in on_threads])
