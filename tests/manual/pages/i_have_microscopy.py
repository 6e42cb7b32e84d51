"""Simulated cells with masks, and simulated Aperio slides with QuPath outlines. tifffile reads the answers."""

import json
from pathlib import Path

import numpy as np
import tifffile
import torch

from manual.answers import dice

PIXEL_SIZE = 0.25


def cells(number):
    y, x = np.indices((64, 80))
    return (np.hypot(y - 16 - number, x - 20) < 9) | (np.hypot(y - 44, x - 50 - number) < 11)


def tumour(number):
    """Its top, left, bottom and right."""
    return 32 + 4 * number, 48, 128 + 4 * number, 176


def tumour_mask(number):
    top, left, bottom, right = tumour(number)
    mask = np.zeros((256, 320), bool)
    mask[top:bottom, left:right] = True
    return mask


def write_cells(path, number):
    pixels = np.random.default_rng(number).poisson(100 + 200 * cells(number), (2, 64, 80)).astype(np.uint16)
    tifffile.imwrite(path, pixels, metadata={"axes": "CYX", "PhysicalSizeX": PIXEL_SIZE, "PhysicalSizeY": PIXEL_SIZE})


def write_slide(path, number):
    colours = np.where(tumour_mask(number)[..., None], (120, 60, 150), (230, 190, 210))
    pixels = (colours + np.random.default_rng(number).integers(0, 20, colours.shape)).astype(np.uint8)
    described = {"description": f"Aperio Image Library v12\n320x256|MPP = {PIXEL_SIZE}", "metadata": None}
    with tifffile.TiffWriter(path) as file:
        file.write(pixels, tile=(64, 64), **described)
        file.write(pixels[::8, ::8], **described)  # the thumbnail
        file.write(pixels[::4, ::4], tile=(64, 64), **described)


def write_outline(path, number):
    top, left, bottom, right = tumour(number)
    ring = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
    feature = {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"objectType": "annotation", "classification": {"name": "Tumor"}},
    }
    Path(path).write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))


def write_inputs():
    torch.manual_seed(0)
    for folder in ("images", "masks", "new", "slides", "outlines", "new_slides"):
        Path(folder).mkdir()
    for number in range(1, 6):
        write_cells(f"images/well{number}.ome.tif", number)
        tifffile.imwrite(f"masks/well{number}_mask.tif", cells(number).astype(np.uint8))
    write_cells("new/well9.ome.tif", 9)
    for number in (1, 2):
        write_slide(f"slides/biopsy{number}.svs", number)
        write_outline(f"outlines/biopsy{number}.geojson", number)
    write_slide("new_slides/biopsy9.svs", 9)


def check(names):
    assert names["item"].shape == (64, 80)
    for name, truth in {"well9": cells(9), "biopsy9": tumour_mask(9)}.items():
        with tifffile.TiffFile(f"answers/{name}.ome.tif") as file:
            assert dice(file.asarray() == 1, truth) > 0.9
            assert tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]["PhysicalSizeX"] == PIXEL_SIZE
