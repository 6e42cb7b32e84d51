"""A simulated slide with two levels."""

import numpy as np
import tifffile


def write_inputs():
    pixels = np.random.default_rng(0).integers(0, 256, (512, 512, 3), np.uint8)
    with tifffile.TiffWriter("slide.ome.tif") as file:
        file.write(pixels, tile=(128, 128), subifds=1, metadata={"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25})
        file.write(pixels[::4, ::4], tile=(128, 128), subfiletype=1)
