"""A dataset with one of each mistake that a report looks for."""

import csv

import numpy as np
import tifffile

import patchwell as pw
from support.inputs import noise, write_mrc
from support.systems import IS_WINDOWS

SHAPE = (16, 40, 40)
# It is a file's name too, and Windows allows no angle bracket or double quote in one.
HOSTILE = "' onerror=alert(1) &amp;" if IS_WINDOWS else "<img src=x onerror=alert(1)>\"'&amp;<!--<style>"


def prepare_troubled(folder):
    """One of each mistake among sound tomograms."""
    rng = np.random.default_rng(0)
    volumes = {f"sound_{number}": rng.uniform(0.8, 1.25) * noise(rng, SHAPE) for number in range(8)}
    volumes |= {"scaled": 1000 * noise(rng, SHAPE), "shifted": 30 + noise(rng, SHAPE), HOSTILE: np.ones(SHAPE, "f4")}
    volumes |= {name: noise(rng, SHAPE) for name in ("binned", "holed", "strayed", "cornered", "unpicked")}
    volumes["holed"][3, 4, :5] = np.nan
    for name, volume in volumes.items():
        write_mrc(folder / f"raw/{name}.mrc", volume, 20.0 if name == "binned" else 10.0 + 0.01 * len(name))
    tifffile.imwrite(
        folder / "raw/copy.tif",
        volumes["sound_3"],
        imagej=True,
        resolution=(1, 1),
        metadata={"axes": "ZYX", "unit": "nm", "spacing": 1},
    )
    (folder / f"raw/bad {HOSTILE}.mrc").write_text("no tomogram")
    names = [*volumes, "copy"]
    picks = [
        (name, "ribosome", *rng.uniform(0, np.subtract(SHAPE, 1) / (4 if name == "cornered" else 1)))
        for name in names
        for _ in range(25)
        if name != "unpicked"
    ]
    picks += [("strayed", "ribosome", 5, 5, 400), ("sound_0", f"rare {HOSTILE}", 8, 20, 20)]
    folds = {name: number % 3 for number, name in enumerate(names)}
    assert folds["copy"] != folds["sound_3"]
    for table, rows in {
        "picks": [("tomogram", "class", "z", "y", "x"), *picks],
        "labels": [("id", "label", "fold"), *((name, "cell", fold) for name, fold in folds.items())],
    }.items():
        with (folder / f"{table}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    tables = {"points": folder / "picks.csv", "labels": folder / "labels.csv"}
    return pw.prepare(folder / "raw", folder / "troubled.zarr", **tables, radius="3vox", patch=16, on_error="skip")
