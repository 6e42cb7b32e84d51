"""Draw each step of augmentation on a simulated image: `python docs/pictures/draw_augmentation.py`."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

import patchwell as pw

SIDE = 128
GAP = 8
CAPTION = 24
DRAWS = 8
GEOMETRY: dict[str, dict[str, Any]] = {
    "flips": {"flips": "x"},
    "turns": {"turns": "z"},
    "half_turns": {"half_turns": "z"},
    "rotate": {"rotate": 30},
    "scale": {"scale": 1.4},
    "elastic": {"elastic": 12},
    "crop, aspect": {"crop": (0.2, 0.3), "aspect": 1.6},
}
INTENSITY: dict[str, dict[str, Any]] = {
    "noise": {"noise": 0.2},
    "blur": {"blur": 2.5},
    "gain": {"gain": 1.5},
    "shift": {"shift": 0.3},
    "contrast": {"contrast": 0.4},
    "saturation": {"saturation": 0.2},
    "hue": {"hue": 0.3},
    "lowres": {"lowres": 0.15},
    "inverted_gamma": {"inverted_gamma": 3},
    "gamma": {"gamma": 3},
    "erase": {"erase": 0.2},
}

Pixels = NDArray[np.float32]


def simulated_scene() -> Pixels:
    """A letter and two discs on a grid. It has no symmetry, so every flip and turn shows."""
    side = 192
    scene = Image.new("RGB", (side, side), (40, 60, 90))
    pen = ImageDraw.Draw(scene)
    for line in range(0, side, 16):
        pen.line([(line, 0), (line, side)], (90, 115, 150))
        pen.line([(0, line), (side, line)], (90, 115, 150))
    pen.text((84, 96), "F", (235, 225, 200), ImageFont.load_default(104), anchor="mm", stroke_width=2)
    pen.ellipse((112, 112, 146, 146), (220, 110, 50))
    pen.ellipse((124, 48, 144, 68), (70, 170, 120))
    return np.asarray(scene, np.float32).transpose(2, 0, 1) / 255


def prepared(folder: Path, images: list[Pixels], paired: list[Pixels]) -> pw.Dataset:
    """Store the images, each with its paired image."""
    folder.mkdir()
    np.save(folder / "images.npy", images)
    np.save(folder / "paired.npy", paired)
    return pw.prepare(folder / "images.npy", folder / "data.zarr", paired=folder / "paired.npy", axes="ncyx")


def first_image(dataset: pw.Dataset, step: dict[str, Any], seed: int = 0) -> Pixels:
    """The first sample's image, with no step but the one given."""
    augment = pw.Augment(**{"flips": False, "turns": False, **step})
    images = dataset.images(SIDE, shuffle=False, normalize=None, augment=augment, seed=seed)
    return np.asarray(images[0]["image"], np.float32)


def clearest(dataset: pw.Dataset, step: dict[str, Any]) -> Pixels:
    """Of a few draws, the one that differs most from the original, since a draw may change nothing."""
    original = first_image(dataset, {})
    draws = [first_image(dataset, step, seed) for seed in range(DRAWS)]
    if "turns" in step:
        # The half turn has a panel of its own.
        draws = [draw for draw in draws if not np.allclose(draw, original[:, ::-1, ::-1])]
    return max(draws, key=lambda draw: float(np.abs(draw - original).mean()))


def save(name: str, panels: dict[str, Pixels], columns: int = 4) -> None:
    """Lay the panels out in rows, each above its caption."""
    rows = -(-len(panels) // columns)
    sheet = Image.new("RGB", (columns * (SIDE + GAP) + GAP, rows * (SIDE + CAPTION) + GAP), "white")
    pen = ImageDraw.Draw(sheet)
    for number, (caption, pixels) in enumerate(panels.items()):
        row, column = divmod(number, columns)
        left = GAP + column * (SIDE + GAP)
        top = GAP + row * (SIDE + CAPTION)
        colours = (pixels.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0)
        sheet.paste(Image.fromarray(colours), (left, top))
        pen.text((left + SIDE // 2, top + SIDE + 3), caption, "black", ImageFont.load_default(14), anchor="ma")
    sheet.save(Path(__file__).with_name(f"augment-{name}.png"), optimize=True)


def main(work: Path) -> None:
    """Draw the three pictures."""
    scene = simulated_scene()
    scenes = [scene, np.rot90(scene[::-1], axes=(1, 2))]
    rng = np.random.default_rng(0)
    noisy = [image + 0.15 * rng.standard_normal(image.shape[1:], np.float32) for image in scenes]
    dataset = prepared(work / "scenes", scenes, noisy)
    original = {"original": first_image(dataset, {})}

    for name, steps in {"geometry": GEOMETRY, "intensity": INTENSITY}.items():
        save(name, original | {caption: clearest(dataset, step) for caption, step in steps.items()})

    mixing = {
        "another sample": dataset.images(SIDE, shuffle=False, normalize=None)[1]["image"],
        "mixup": first_image(dataset, {"mixup": 50}),
        "swap_pair": clearest(dataset, {"swap_pair": True}),
    }
    save("mixing", original | mixing)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
