"""The tutorial simulates its own inputs. Its picks are checked against a template search in the new tomogram."""

import mrcfile
import numpy as np
import starfile
import torch
from scipy.signal import fftconvolve

_USUAL_THREADS = torch.get_num_threads()


def write_inputs():
    # Beside other tests, torch's threads spin while they wait for each other, and training takes many times as long.
    torch.set_num_threads(1)


def check(names):
    torch.set_num_threads(_USUAL_THREADS)
    assert names["result"].f_beta == 1

    volume = mrcfile.read("new/TS_6.mrc")
    particles = starfile.read("particles.star")
    centred = particles[[f"rlnCenteredCoordinate{axis}Angst" for axis in "ZYX"]].to_numpy()
    picks = centred / 10 + np.array(volume.shape) / 2
    assert particles["rlnTomoName"].tolist() == ["TS_6"] * 16

    # Each of the 16 cells has one particle. Both kinds have a dark wall, and only a ball has a dark core.
    distance = np.linalg.norm(np.indices((15, 15, 15)) - 7, axis=0)
    wall = (distance >= 4) & (distance < 7)
    core = distance < 4
    wall_means = fftconvolve(volume, wall / wall.sum(), "same")
    core_means = fftconvolve(volume, core / core.sum(), "same")
    for row, column in np.ndindex(4, 4):
        cell = wall_means[:, 32 * row :, 32 * column :][:, :32, :32]
        centre = np.add(np.unravel_index(cell.argmin(), cell.shape), (0, 32 * row, 32 * column))
        errors = np.linalg.norm(picks - centre, axis=1)
        assert errors.min() < 2.5
        kind = "ball" if core_means[tuple(centre)] < -1 else "shell"
        assert particles["patchwellClassName"][errors.argmin()] == kind
