"""The peers' ways to convert the tomograms: `python converters.py NAME SOURCE OUTPUT`."""

import sys
from pathlib import Path

import dask
import dask.array as da
import mrcfile
import numpy as np


def _lazy(path: Path) -> da.Array:
    return da.from_array(np.asarray(mrcfile.mmap(path).data.view()), chunks=(64, 256, 256), name=False)


def with_dask(source: Path, output: Path) -> None:
    """The figures that scaling and normalising need, then uncompressed uint16. It does less: no percentiles."""
    for path in sorted(source.glob("*.mrc")):
        volume = _lazy(path)
        low, high, *_ = dask.compute(volume.min(), volume.max(), volume.mean(dtype="f8"), volume.std(dtype="f8"))
        scaled = da.round((volume - low) * (65535 / (high - low))).astype(np.uint16)
        scaled.to_zarr(output / path.stem, compressors=None)


def with_ngff_zarr(source: Path, output: Path) -> None:
    """One level, as it is: no figures and no downcast."""
    import ngff_zarr

    for path in sorted(source.glob("*.mrc")):
        levels = ngff_zarr.to_multiscales(
            ngff_zarr.to_ngff_image(_lazy(path), "zyx"), [], chunks=(64, 256, 256), cache=False
        )
        ngff_zarr.to_ngff_zarr(output / f"{path.stem}.zarr", levels, version="0.5")


if __name__ == "__main__":
    {"dask": with_dask, "ngff-zarr": with_ngff_zarr}[sys.argv[1]](*map(Path, sys.argv[2:]))
