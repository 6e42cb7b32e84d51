"""Two scans, of which only the first half is labelled."""

from pathlib import Path

import nibabel
import numpy as np

from manual import usual


def write_inputs():
    usual.write_scans({"scans/{}.nii.gz": 40.5, "masks/{}.nii.gz": 1})
    for path in Path("masks").iterdir():
        mask = nibabel.load(path)
        values = mask.get_fdata().astype(np.uint8)
        values[:, :, 8:] = 255
        nibabel.Nifti1Image(values, mask.affine).to_filename(path)


def check(names):
    assert names["loss"].isfinite()
    assert names["batch"]["weight"].mean() == 0.5
    assert (names["patches"][0]["target"] == -100).mean() == 0.5
    assert names["sample"]["weight"].mean() == 0.5
