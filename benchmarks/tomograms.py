"""Read rate, store size and peak memory on seven simulated 184×630×630 float32 tomograms.

Needs Linux and 8 GB of free disk. Exits with 1 if a target is missed.
"""

import argparse
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import mrcfile
import numpy as np

import patchwell as pw
from measuring import run_patchwell, size_of, verdict, warm
from patchwell.tools.simulate import simulate_tomograms

SHAPE = (184, 630, 630)
TEN_TIMES = (460, 1260, 1260)
PATCH, BATCH, BATCHES, ROUNDS = 96, 16, 40, 7


def mmap_batches(volumes: list[np.ndarray], dataset: pw.Dataset, places: list[dict]) -> Iterator[np.ndarray]:
    """The baseline at its best: files already open, statistics known, no temporary array."""
    means = [np.float32(item.stats.mean[0]) for item in dataset]
    gains = [np.float32(1 / item.stats.std[0]) for item in dataset]
    for place in places:
        batch = np.empty((BATCH, 1, PATCH, PATCH, PATCH), np.float32)
        for patch, item, (z, y, x) in zip(batch, place["item"], place["origin"], strict=True):
            np.subtract(volumes[item][z : z + PATCH, y : y + PATCH, x : x + PATCH], means[item], out=patch[0])
            patch *= gains[item]
        yield batch


def rate(batches: Callable[[], Iterable]) -> float:
    started = time.perf_counter()
    return sum(BATCH for _ in batches()) / (time.perf_counter() - started)


def read_rates(raw: Path, store: Path) -> dict[str, list[float]]:
    dataset = pw.open(store)
    patches = dataset.patches(PATCH, length=BATCH * BATCHES)
    warm(raw)
    warm(store)
    rates: dict[str, list[float]] = {"mrcfile.mmap + NumPy": [], "Patchwell": []}
    with ExitStack() as files:
        volumes = [np.asarray(files.enter_context(mrcfile.mmap(raw / f"{name}.mrc")).data) for name in dataset.ids]
        for epoch in range(ROUNDS):
            # Untimed, this also has both sides map the pages that they are about to read.
            places = []
            for batch in patches.batches(BATCH, epoch=epoch):
                places.append({"item": batch["item"], "origin": batch["origin"]})
                if np.abs(batch["image"] - next(mmap_batches(volumes, dataset, places[-1:]))).max() > 1e-3:
                    sys.exit("the two readers disagree")
            rates["mrcfile.mmap + NumPy"].append(rate(lambda places=places: mmap_batches(volumes, dataset, places)))
            rates["Patchwell"].append(rate(lambda epoch=epoch: patches.batches(BATCH, epoch=epoch)))
    return rates


def main(folder: Path) -> bool:
    raw, store = folder / "raw", folder / "seven.zarr"
    # Compiling happens once after installing, so it belongs in neither figure.
    simulate_tomograms(folder / "tiny", 1, (32, 64, 64))
    run_patchwell("prepare", folder / "tiny", folder / "tiny.zarr")

    simulate_tomograms(raw, 7, SHAPE).unlink()
    warm(raw)
    seven = run_patchwell("prepare", raw, store)
    share = size_of(store) / size_of(raw)
    rates = read_rates(raw, store)
    shutil.rmtree(store)
    crowded = run_patchwell("prepare", raw, store, "--workers", 32, "--memory", "600MB").peak_bytes
    shutil.rmtree(raw)

    simulate_tomograms(raw, 1, TEN_TIMES).unlink()
    warm(raw)
    large = run_patchwell("prepare", raw, folder / "large.zarr")

    for name, figures in rates.items():
        print(f"{name}: {statistics.median(figures):,.0f} patches/s ({min(figures):,.0f} to {max(figures):,.0f})")
    print(f"prepare: seven in {seven.seconds:.1f} s, the large one in {large.seconds:.1f} s")
    baseline, ours = map(statistics.median, rates.values())
    peak, growth = max(seven.peak_bytes, large.peak_bytes), large.peak_bytes / seven.peak_bytes
    peaks = f"{seven.peak_bytes / 1e6:.0f} MB for seven, {large.peak_bytes / 1e6:.0f} MB for the large one"
    return all(
        [
            verdict("read rate", f"{ours / baseline:.2f}× the baseline", "1.5× or more", ours >= 1.5 * baseline),
            verdict("store size", f"{share:.1%} of the source", "55% or less", share <= 0.55),
            verdict("peak memory", peaks, "1 GB or less", peak <= 1e9),
            verdict("memory at ten times the volume", f"{growth:.2f}×", "within 15%", abs(growth - 1) <= 0.15),
            verdict("32 workers in 600 MB", f"{crowded / 1e6:.0f} MB", "600 MB or less", crowded <= 6e8),
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to measure (default: the system's)")
    with TemporaryDirectory(prefix="patchwell-bench-", dir=parser.parse_args().scratch) as scratch:
        sys.exit(0 if main(Path(scratch)) else 1)
