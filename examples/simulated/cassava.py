"""A simulated Cassava download: green photos with spots whose colour gives the class, so that it is quickly learnt."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

# The share of the photos, as unequal as the real ones, and the colour of the spots.
CLASSES = {
    "Cassava Bacterial Blight (CBB)": (0.05, (20, 20, 20)),
    "Cassava Brown Streak Disease (CBSD)": (0.10, (190, 50, 20)),
    "Cassava Green Mottle (CGM)": (0.11, (220, 240, 240)),
    "Cassava Mosaic Disease (CMD)": (0.62, (230, 220, 30)),
    "Healthy": (0.12, (20, 200, 110)),
}
TEST_PHOTOS = 40


def write(folder: Path, items: int = 500, shape: tuple[int, int] = (120, 160), seed: int = 0) -> None:
    """`items` training photos and 40 test ones, whose labels go to `test_truth.csv`, which the real download lacks."""
    folder, rng = Path(folder), np.random.default_rng(seed)
    shares, colours = zip(*CLASSES.values(), strict=True)
    sets = {"train": ("train.csv", range(items)), "test": ("test_truth.csv", range(items, items + TEST_PHOTOS))}
    for subset, (labels, numbers) in sets.items():
        (images := folder / f"{subset}_images").mkdir(parents=True, exist_ok=True)
        with (folder / labels).open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["image_id", "label"])
            for number in numbers:
                # The real names differ in length too, so their order as text isn't their order as numbers.
                name, label = f"{6103 + 977 * number}.jpg", rng.choice(len(CLASSES), p=shares)
                leaf(shape, colours[label], rng).save(images / name, quality=90)
                table.writerow([name, label])
    (folder / "label_num_to_disease_map.json").write_text(json.dumps(dict(enumerate(CLASSES))))


def leaf(shape: tuple[int, int], colour: tuple[int, int, int], rng: np.random.Generator) -> Image.Image:
    green = rng.integers((40, 90, 30), (60, 110, 50), dtype=np.uint8)
    photo = Image.fromarray(green + rng.integers(0, 40, (*shape, 3), np.uint8))
    pen, radius = ImageDraw.Draw(photo), min(shape) / 10
    for y, x in rng.uniform(0, shape, (12, 2)):
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
    return photo
