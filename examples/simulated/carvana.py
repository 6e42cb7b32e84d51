"""Simulated photos in the layout of Kaggle's Carvana download: a coloured car somewhere in a pale studio."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

VIEWS = 16
SHAPE = (80, 119)


def write(folder: str | Path, items: int = 160, shape: tuple[int, int] = SHAPE, seed: int = 0) -> None:
    """`items` photos with masks, and a fifth as many of other cars without. The real shape is (1280, 1918)."""
    folder, cars = Path(folder), -(-items // VIEWS)
    for part in ("train", "train_masks", "test"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for number in range(items):
        name = _name(number)
        pixels, mask = photo(name, shape, seed)
        Image.fromarray(pixels).save(folder / "train" / f"{name}.jpg", quality=90)
        Image.fromarray(mask * np.uint8(255)).save(folder / "train_masks" / f"{name}_mask.gif")
    with (folder / "sample_submission.csv").open("w") as table:
        table.write("img,rle_mask\n")
        for number in range(max(items // 5, 1)):
            name = _name(cars * VIEWS + number)
            Image.fromarray(photo(name, shape, seed)[0]).save(folder / "test" / f"{name}.jpg", quality=90)
            table.write(f"{name}.jpg,1 1\n")


def photo(name: str, shape: tuple[int, int] = SHAPE, seed: int = 0) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """The pixels and the true mask of a photo such as `00000000000a_03`, also of one in the test set."""
    car, view = int(name[:-3], 16), int(name[-2:])
    paint, rng = np.random.default_rng([seed, car]).integers(20, 130, 3), np.random.default_rng([seed, car, view])
    length = 0.22 + 0.1 * abs(np.sin(2 * np.pi * view / VIEWS))
    y = (np.linspace(0, 1, shape[0])[:, None] - rng.uniform(0.4, 0.75)) / 0.17
    x = (np.linspace(0, 1, shape[1]) - rng.uniform(0.35, 0.65)) / length
    mask = (y**4 + x**4 < 1) | ((y + 1) ** 2 + (2 * x + 0.3) ** 2 < 1)
    pixels = rng.integers(0, 30, (*shape, 3), np.uint8)
    pixels += np.where(mask[..., None], paint.astype(np.uint8), np.uint8(200))
    return pixels, mask


def _name(number: int) -> str:
    return f"{number // VIEWS:012x}_{number % VIEWS + 1:02}"
