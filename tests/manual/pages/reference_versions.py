"""A sound dataset of simulated tomograms."""

from pathlib import Path

import patchwell as pw
from patchwell_flows.cli.simulation import simulate_tomograms


def write_inputs():
    simulate_tomograms(Path("tomograms"), 2, (32, 64, 64)).rename("picks.csv")
    pw.prepare("tomograms", "data.zarr")


def check(names):
    assert not names["verdict"].faults
    assert names["pruned"].freed_bytes == 0
