"""Draw the tutorial's pictures, by running the tutorial. It prints the output that the page should show."""

import contextlib
import sys
import tempfile
from pathlib import Path

from PIL import Image

PICTURES = Path(__file__).resolve().parent
sys.path.insert(0, str(PICTURES.parents[1] / "tests"))

from manual.running import run_page  # noqa: E402

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    names = run_page("docs/start/tutorial.md")
    print(names["result"])
    for name in ("tomogram", "patches", "picks"):
        # Noise takes a third of the room with a palette.
        with Image.open(f"{name}.png") as picture:
            picture.quantize(128).save(PICTURES / f"tutorial-{name}.png", optimize=True)
