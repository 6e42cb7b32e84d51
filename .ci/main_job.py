"""The main job through an installed Patchwell: on the real tomogram if it is at hand, else on a simulated one."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import mrcfile
import numpy as np
import tifffile

import patchwell as pw

assert Path(pw.__file__).is_relative_to(sys.prefix), f"{pw.__file__} is not the installed copy"

if real := os.environ.get("PATCHWELL_REAL_DATA"):
    source, points = Path(real, "tiff/13pf_MT.tif"), Path(real, "csv/monomer_coords.txt")
    volume = tifffile.imread(source).astype(np.float64)
else:
    source, points = Path("data/raw/simulated/simulated_1.mrc"), Path("data/raw/simulated/picks.csv")
    volume = mrcfile.read(source).astype(np.float64)

output = sys.argv[1]
command = [Path(sysconfig.get_path("scripts"), "patchwell")]
if sys.platform == "win32":  # pip makes no launcher when it installs for Wine.
    command = [sys.executable, "-m", "patchwell_flows"]
subprocess.run([*command, "prepare", source, output, "--points", points, "--patch", "32"], check=True)
for job in ("info", "report", "verify", "prune"):
    subprocess.run([*command, job, output], check=True)

normalised = (volume - volume.mean()) / volume.std()
batches = list(pw.open(output).patches(32, sampler="balanced").batches(16))
assert batches
for batch in batches:
    expected = [normalised[None, z : z + 32, y : y + 32, x : x + 32] for z, y, x in batch["origin"]]
    np.testing.assert_allclose(batch["image"], expected, atol=1e-3)
print(f"{len(batches)} batches equal the normalised source")

scores = pw.predict(pw.open(output)[0], lambda batch: batch)
np.testing.assert_allclose(scores[0], normalised, atol=1e-3)
print("and so does the prediction of a model that changes nothing")
