"""Two simulated photos, and a table of their labels."""

from pathlib import Path

import numpy as np

from support.inputs import write_picture


def write_inputs():
    for name in "ab":
        write_picture(Path(f"photos/{name}.png"), np.arange(192, dtype=np.uint8).reshape(8, 8, 3))
    Path("labels.csv").write_text("image,label,age,site\na.png,cat,3,Oslo\nb.png,dog,5,Bergen\n")
