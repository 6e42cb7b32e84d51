"""A dry run on simulated tomograms."""

from pathlib import Path

from patchwell_flows.cli.simulation import simulate_tomograms


def write_inputs():
    simulate_tomograms(Path("tomograms"), 2, (32, 64, 64)).rename("picks.csv")


def check(names):
    assert not Path("data.zarr").exists()
