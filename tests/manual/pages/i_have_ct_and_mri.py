"""Simulated CT in mixed orientations. nibabel reads the answers."""

from pathlib import Path

import nibabel
import numpy as np
import torch

from manual.answers import dice
from manual.simulated import organs


def write_inputs():
    torch.manual_seed(0)
    organs.write(".", items=5)
    # The page's network sees too little to tell the right organ from the left, so only the right one stays.
    for scans, masks in (("scans", "masks"), ("new", "new_masks")):
        for scan in Path(scans).iterdir():
            is_left = nibabel.load(Path(masks, scan.name)).get_fdata() == 2
            fill(scan, is_left, -50)
            fill(Path(masks, scan.name), is_left, 0)


def fill(path, where, value):
    image = nibabel.load(path)
    values = image.get_fdata().astype(image.get_data_dtype())
    values[where] = value
    nibabel.Nifti1Image(values, image.affine, image.header).to_filename(path)


def check(names):
    scans = sorted(Path("new").iterdir())
    assert len(scans) == 3
    for scan in scans:
        answer = nibabel.load(Path("answers", scan.name))
        truth = nibabel.load(Path("new_masks", scan.name))
        np.testing.assert_allclose(answer.affine, nibabel.load(scan).affine, atol=1e-4)
        assert dice(answer.get_fdata() > 0, truth.get_fdata() > 0) > 0.7
