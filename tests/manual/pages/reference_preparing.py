"""Simulated tomograms, prepared by a call, a command and a recipe."""

from pathlib import Path

import patchwell as pw
from patchwell_flows.cli.simulation import simulate_tomograms


def write_inputs():
    simulate_tomograms(Path("tomograms"), 2, (32, 64, 64)).rename("picks.csv")


def check(names):
    assert pw.open("data.zarr").ids == names["dataset"].ids == ["simulated_1", "simulated_2"]
