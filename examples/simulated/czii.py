"""A simulated CZII download: balls in noise, each class with a density of its own, so that it is quickly learnt."""

import csv
import itertools
import json
import math
from pathlib import Path

import numpy as np
import zarr

SPACING = 10.012444
NOISE = 7e-6
# Radius in Å and density in units of the noise. The largest come first, while there is room for them.
PARTICLES = {
    "ribosome": (150, 3),
    "virus-like-particle": (135, -3),
    "thyroglobulin": (130, 6),
    "beta-galactosidase": (90, -6),
    "beta-amylase": (65, 10),
    "apo-ferritin": (60, -10),
}
TEST_RUNS = 2
CHUNK = 256

# A class, and a centre in z, y, x voxels.
Ball = tuple[str, np.ndarray]


def write(folder: Path, items: int = 7, shape: tuple[int, int, int] = (48, 96, 128), seed: int = 0) -> None:
    """`items` training runs and two test runs, whose picks go to `test_truth.csv`, which the real download lacks."""
    folder, rng, truth = Path(folder), np.random.default_rng(seed), []
    for number in range(items + TEST_RUNS):
        run, balls = f"TS_{number + 1}_1", scatter(shape, rng)
        runs = folder / ("train" if number < items else "test") / "static/ExperimentRuns"
        write_tomogram(runs / run / "VoxelSpacing10.000/denoised.zarr", shape, balls, rng)
        if number < items:
            write_picks(folder / "train/overlay/ExperimentRuns" / run / "Picks", run, balls)
        else:
            truth += [(run, name, *centre[::-1] * SPACING) for name, centre in balls]
    with (folder / "test_truth.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("experiment", "particle_type", "x", "y", "z"), *truth])


def radius(name: str) -> float:
    return PARTICLES[name][0] / SPACING


def scatter(shape: tuple[int, int, int], rng: np.random.Generator) -> list[Ball]:
    """Balls that don't touch: 30 of each class at full size, and two in a small volume, as far as they fit."""
    balls: list[Ball] = []
    for name in PARTICLES:
        margin = np.minimum(radius(name), np.subtract(shape, 1) / 2)
        for _ in range(max(math.prod(shape) // 2_400_000, 2)):
            for centre in rng.uniform(margin, np.subtract(shape, 1) - margin, (200, 3)):
                if all(math.dist(centre, at) > radius(name) + radius(other) + 3 for other, at in balls):
                    balls.append((name, centre))
                    break
    return balls


def write_tomogram(path: Path, shape: tuple[int, int, int], balls: list[Ball], rng: np.random.Generator) -> None:
    """OME-Zarr 0.4 in the download's blosc chunks, one at a time, without its two binned levels."""
    image = {
        "version": "0.4",
        "axes": [{"name": axis, "type": "space", "unit": "angstrom"} for axis in "zyx"],
        "datasets": [{"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [SPACING] * 3}]}],
    }
    group = zarr.create_group(path, zarr_format=2, overwrite=True, attributes={"multiscales": [image]})
    array = group.create_array(
        "0",
        shape=shape,
        dtype="float32",
        chunks=tuple(min(side, CHUNK) for side in shape),
        compressors={"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1},
        chunk_key_encoding={"name": "v2", "separator": "/"},
    )
    for start in itertools.product(*(range(0, side, CHUNK) for side in shape)):
        stop = np.minimum(np.add(start, CHUNK), shape)
        chunk = rng.standard_normal(stop - start, np.float32)
        for name, centre in balls:
            z, y, x = at = centre - start
            low, high = (np.clip(at + side, 0, chunk.shape).astype(int) for side in (-radius(name), radius(name) + 1))
            zs, ys, xs = np.ogrid[box := tuple(map(slice, low, high))]
            chunk[box] += PARTICLES[name][1] * ((zs - z) ** 2 + (ys - y) ** 2 + (xs - x) ** 2 <= radius(name) ** 2)
        chunk *= NOISE
        array[tuple(map(slice, start, stop))] = chunk


def write_picks(folder: Path, run: str, balls: list[Ball]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in PARTICLES:
        points = [{"location": dict(zip("zyx", at * SPACING, strict=True))} for kind, at in balls if kind == name]
        picks = {"pickable_object_name": name, "run_name": run, "unit": "angstrom", "points": points}
        (folder / f"{name}.json").write_text(json.dumps(picks))
