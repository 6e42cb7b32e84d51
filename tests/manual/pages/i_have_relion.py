"""A simulated RELION 5 project. starfile reads the answer."""

import numpy as np
import starfile
import torch

from manual.answers import assert_same_points
from manual.simulated import relion


def write_inputs():
    torch.manual_seed(0)
    relion.write(".")


def check(names):
    table = starfile.read("picked.star")
    assert set(table["rlnTomoName"]) == {f"TS_{number}" for number in relion.NEW}
    for number in relion.NEW:
        rows = table[table["rlnTomoName"] == f"TS_{number}"]
        found = rows[[f"rlnCenteredCoordinate{axis}Angst" for axis in "ZYX"]].to_numpy()
        expected = (relion.centres(number) - np.array(relion.SHAPE) / 2) * relion.SPACING
        assert_same_points(found, expected, within=relion.RADIUS / 2)
