"""Simulated tomograms that are large enough for a pyramid."""

from pathlib import Path

from patchwell_flows.cli.simulation import simulate_tomograms


def write_inputs():
    simulate_tomograms(Path("tomograms"), 2, (64, 80, 80)).rename("picks.csv")


def check(names):
    assert names["coarse"][0]["image"].shape == (1, 16, 16, 16)
    assert Path(names["dataset"][0].zarr_path, "1").is_dir()
