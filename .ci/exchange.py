"""A dataset made on one system streams the same batches on another. The data is simulated.

`make FOLDER` prepares datasets there, and records their batches. `check FOLDER` streams from those datasets, and
compares. `check FOLDER OTHER` also compares the record with that of the datasets which another system made.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import patchwell as pw
from patchwell_flows.cli.simulation import simulate_tomograms

# Sines, powers and exponentials come from each system's C library, which may round the last bit its own way.
TOLERANCE = 1e-5
# A sort by letter case, by the disk's order or by backslashes would show in these.
PICTURES = ["a/B10", "a/b2", "a/Z", "a-b/x", "a0/_y", "C/größe"]


def make(folder):
    picks = simulate_tomograms(folder / "tomograms", 3, (48, 64, 64))
    pw.prepare(folder / "tomograms", folder / "volumes.zarr", points=picks, folds=2, patch=16)
    pw.prepare(folder / "tomograms", folder / "small.zarr", max_error=0.02, compression="zstd", patch=16)
    rng = np.random.default_rng(0)
    for name in PICTURES:
        for kind, values in (
            ("pictures", rng.integers(256, size=(40, 50, 3))),
            ("masks", rng.integers(3, size=(40, 50))),
        ):
            file = folder / kind / f"{name}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values.astype(np.uint8)).save(file)
    pw.prepare(folder / "pictures/*/*.png", folder / "pictures.zarr", masks=folder / "masks", folds=2)
    np.savez(folder / "record.npz", **record(folder))


def record(folder):
    """Each dataset's ids and first fold, and all of an epoch of each kind of sample."""
    volumes, small, pictures = (pw.open(folder / f"{name}.zarr") for name in ("volumes", "small", "pictures"))
    around_points = {"sampler": "balanced", "radius": "4vox", "length": 64}
    streams = {
        "grid": volumes.patches(16),
        "unmapped": pw.open(folder / "volumes.zarr", max_mapped=0).patches(16),
        "compressed": small.patches(16),
        "turned": volumes.patches(16, target="sphere", augment=True, **around_points),
        "heatmap": volumes.patches(16, target="heatmap", **around_points),
        "cryoet": volumes.patches(16, target="sphere", augment="cryoet", **around_points),
        "nnunet": volumes.patches(16, augment="nnunet"),
        "elastic": volumes.patches(16, augment=pw.Augment(elastic=2)),
        "masks": pictures.patches(16, target="mask"),
        "photo": pictures.images(32, augment="photo"),
    }
    arrays = {}
    for name, dataset in (("volumes", volumes), ("pictures", pictures)):
        arrays[f"{name} ids"] = np.array(dataset.ids)
        arrays[f"{name} fold"] = np.array(dataset.split("val").ids)
    for name, samples in streams.items():
        batches = list(samples.batches(8))
        for key in batches[0]:
            arrays[f"{name} {key}"] = np.concatenate([batch[key] for batch in batches])
    return arrays


def compare(arrays, expected, what):
    assert sorted(arrays) == sorted(expected)
    rounded = []
    for name in expected:
        if np.array_equal(arrays[name], expected[name]):
            continue
        assert expected[name].dtype.kind == "f", f"{name} differs"
        np.testing.assert_allclose(arrays[name], expected[name], rtol=0, atol=TOLERANCE, err_msg=name)
        error = np.abs(arrays[name] - expected[name])
        rounded.append(f"  {name}: {np.count_nonzero(error):,} of {error.size:,} values, by up to {error.max():.1e}")
    print(f"{what}: {len(expected) - len(rounded)} of {len(expected)} arrays are equal to the bit", *rounded, sep="\n")


if __name__ == "__main__":
    job, folder, *others = sys.argv[1:]
    if job == "make":
        make(Path(folder))
    else:
        with np.load(Path(folder, "record.npz")) as recorded:
            compare(record(Path(folder)), recorded, f"{folder}, streamed on {sys.platform}")
            for other in others:
                with np.load(Path(other, "record.npz")) as theirs:
                    compare(recorded, theirs, f"{folder} against {other}")
