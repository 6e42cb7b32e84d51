"""Simulated tomograms on a disk, whose dataset is streamed from a bucket."""

from pathlib import Path

from patchwell_flows.cli.simulation import simulate_tomograms


def write_inputs():
    simulate_tomograms(Path("tomograms"), 2, (32, 64, 64)).rename("picks.csv")


def check(names):
    assert names["dataset"].ids == ["simulated_1", "simulated_2"]
    assert names["patch"].shape == (1, 8, 8, 8)
    assert any(Path("scratch/cache").iterdir())
