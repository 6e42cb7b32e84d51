"""A simulated copick project, whose last run has no picks. copick's models read the answer."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from manual.answers import assert_same_points
from manual.simulated import czii

RUNS = Path("project/ExperimentRuns")
SHAPE = (32, 48, 56)
RADIUS = 60
# The simulated particle that stands for each class. One is dark, and the other bright.
PARTICLES = {"ferritin": "apo-ferritin", "amylase": "beta-amylase"}


def centre(number, name):
    """In z, y, x voxels."""
    return np.array((14, 12, 14) if name == "ferritin" else (12, 30, 36)) + number * np.array((1, 2, 2))


def write_inputs():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    for number in (1, 2, 3):
        balls = [(particle, centre(number, name)) for name, particle in PARTICLES.items()]
        czii.write_tomogram(RUNS / f"TS_{number}/VoxelSpacing10.000/denoised.zarr", SHAPE, balls, rng)
    for number in (1, 2):
        (RUNS / f"TS_{number}/Picks").mkdir()
        for name in PARTICLES:
            location = dict(zip("zyx", centre(number, name) * czii.SPACING, strict=True))
            picks = {"pickable_object_name": name, "unit": "angstrom", "points": [{"location": location}]}
            (RUNS / f"TS_{number}/Picks/alice_0_{name}.json").write_text(json.dumps(picks))
    objects = [{"name": name, "is_particle": True, "radius": RADIUS} for name in PARTICLES]
    Path("project/config.json").write_text(json.dumps({"pickable_objects": objects}))


def check(names):
    for name in PARTICLES:
        (file,) = Path("annotations/TS_3").glob(f"*{name}*.ndjson")
        locations = [json.loads(line)["location"] for line in file.read_text().splitlines()]
        found = [[location[axis] for axis in "zyx"] for location in locations]
        assert_same_points(found, [centre(3, name)], within=RADIUS / 2 / czii.SPACING)

    models = pytest.importorskip("copick.models", reason="copick asks for zarr 2, so only `make test` installs it")
    for name in PARTICLES:
        picks = models.CopickPicksFile.model_validate_json((RUNS / f"TS_3/Picks/patchwell_0_{name}.json").read_text())
        assert (picks.run_name, picks.pickable_object_name) == ("TS_3", name)
        found = [(point.location.z, point.location.y, point.location.x) for point in picks.points]
        assert_same_points(found, [centre(3, name) * czii.SPACING], within=RADIUS / 2)
