"""Simulated tomograms, and two sessions of them."""

import shutil
from pathlib import Path

from patchwell.config.recipes import read_recipe
from patchwell_flows.cli.simulation import simulate_tomograms


def write_inputs():
    simulate_tomograms(Path("tomograms"), 2, (32, 64, 64)).rename("picks.csv")
    for session in ("krios", "glacios"):
        shutil.copytree("tomograms", session)


def check(names):
    spacings = {item.id: item.spacing[0] for item in names["dataset"]}
    assert spacings == {"krios/simulated_1": 10, "krios/simulated_2": 10, "g/simulated_1": 8, "g/simulated_2": 8}
    assert read_recipe(Path("joint.toml")).output.endswith("joint.zarr")
