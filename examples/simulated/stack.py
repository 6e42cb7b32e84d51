"""A simulated float64 stack of noisy stripes, whose direction is the class."""

from pathlib import Path

import numpy as np

CLASSES = 4


def write(folder: str | Path, items: int = 1000, shape: tuple[int, int] = (16, 16), seed: int = 0) -> None:
    """`images.npy` and `labels.npy`. The real stack has 300,000 images of (256, 256)."""
    folder, rng = Path(folder), np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    labels = rng.integers(CLASSES, size=items)
    np.save(folder / "labels.npy", labels)
    y, x = np.ogrid[: shape[0], : shape[1]]
    # Not through a mapping, whose written pages would count as resident.
    with (folder / "images.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (items, *shape)})
        for angle in np.pi * labels / CLASSES:
            stripes = np.sin(y * np.sin(angle) + x * np.cos(angle) + rng.uniform(0, 2 * np.pi))
            file.write((stripes + rng.normal(0, 0.3, shape)).astype("<f8").tobytes())
