"""zarr-python reads the values that Patchwell does."""

import patchwell as pw


def check(names):
    assert (names["values"].astype("float32") == pw.open("data.zarr")[0].read(0, (8, 32, 32))).all()
    assert (names["image"].astype("float32") == pw.open("images.zarr")[2].read()).all()
