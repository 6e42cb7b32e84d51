"""Fuzz the reading of source files: headers, voxel sizes, zarr's metadata and the descriptions of known layouts.

Each input is planned as a run would plan it, and a corner of its first item is read. Only `PatchwellError` may escape,
and no input may hang or take much memory. The corpus starts with a small sound file of each kind.

    pip install atheris
    python fuzz/headers.py -max_total_time=600 -timeout=10 -rss_limit_mb=1500 -max_len=8192
"""

import gzip
import json
import logging
import random
import re
import shutil
import struct
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris
import mrcfile
import nibabel
import nrrd
import numpy as np
import pydicom
import SimpleITK
import tifffile
import zarr
from PIL import Image

# numba can't compile instrumented code, so the module with kernels is left out.
with atheris.instrument_imports(
    ["patchwell.formats", "patchwell.sources"], exclude=["patchwell.sources.grids.filters"]
):
    from patchwell.config.options import parse_options
    from patchwell.conversion.planning.plan import plan
    from patchwell.core.kinds import Kind
    from patchwell.core.space.geometry import Box, triple
    from patchwell.errors import PatchwellError

# An input's first byte chooses the file that the rest of it replaces. Each lies in a SOURCE of its own.
FILES = (
    "mrc/a.mrc",
    "stack/a.mrcs",
    "gzip/a.mrc.gz",
    "npy/a.npy",
    "npz/a.npz",
    "nifti1/a.nii",
    "nifti2/a.nii",
    "imagej/a.tif",
    "ome/a.ome.tif",
    "tiles/a.tif",
    "zarr2/a.zarr/.zattrs",
    "zarr2/a.zarr/0/.zarray",
    "zarr3/a.zarr/zarr.json",
    "zarr3/a.zarr/0/zarr.json",
    "png/a.png",
    "dicom/a.dcm",
    "nnunet/dataset.json",
    "nrrd/a.nrrd",
    "text/a.nrrd",
    "nhdr/a.nhdr",
    "mha/a.mha",
    "mhd/a.mhd",
    "em/a.em",
    "mgh/a.mgh",
    "analyze/a.hdr",
    "pair/a.hdr",
)
# Its second byte chooses the options.
OPTIONS = [parse_options(given) for given in ({}, {"axes": "zyx"}, {"axes": "nyx"}, {"resample": "20A"})]
# Changing bytes at random seldom makes these of a number in a text.
ABSURD = [*b'0 -1 2147483648 99999999999 1e308 1e-320 1e999 NaN null true "" [] {} [[1]] ".."'.split(), b"9" * 400]
ABSURD += [b'"0"', b'"99999999"', b'"NaN"', b"[" * 1200 + b"]" * 1200]
VALUE = re.compile(rb'-?\d[\d.]*|"[^"]*"|\[[^][]*\]')


def write_sound_files(top: Path) -> None:
    """Write each of `FILES` with its format's own library."""
    for name in FILES:
        (top / name.partition("/")[0]).mkdir(exist_ok=True)
    volume = np.arange(120, dtype=np.uint16).reshape(4, 5, 6)
    for name in ("mrc/a.mrc", "stack/a.mrcs"):
        mrcfile.write(top / name, volume, voxel_size=10)
    (top / "gzip/a.mrc.gz").write_bytes(gzip.compress((top / "mrc/a.mrc").read_bytes(), 0))
    np.save(top / "npy/a.npy", volume)
    np.savez(top / "npz/a.npz", raw=volume)
    nibabel.Nifti1Image(volume, np.eye(4)).to_filename(top / "nifti1/a.nii")
    nibabel.Nifti2Image(volume, np.eye(4)).to_filename(top / "nifti2/a.nii")
    imagej = {"axes": "ZYX", "spacing": 2.0, "unit": "nm"}
    tifffile.imwrite(top / "imagej/a.tif", volume, imagej=True, resolution=(1, 1), metadata=imagej)
    ome = {"axes": "ZYX", "PhysicalSizeX": 0.001, "PhysicalSizeY": 0.001, "PhysicalSizeZ": 0.002}
    tifffile.imwrite(top / "ome/a.ome.tif", volume, photometric="minisblack", metadata=ome)
    tifffile.imwrite(top / "tiles/a.tif", volume, photometric="minisblack", tile=(16, 16), compression="zlib")
    Image.fromarray(volume[0]).save(top / "png/a.png")
    write_other_volumes(top, volume.astype(np.int16))
    write_zarr_images(top, volume)
    write_dicom(top / "dicom/a.dcm", volume)
    (top / "nnunet/imagesTr").mkdir()
    shutil.copy(top / "nifti1/a.nii", top / "nnunet/imagesTr/a_0000.nii")
    description = {"channel_names": {"0": "T1", "1": "T2"}, "file_ending": ".nii", "labels": {"background": 0}}
    (top / "nnunet/dataset.json").write_text(json.dumps(description))


def write_other_volumes(top: Path, volume: np.ndarray) -> None:
    space = {"space": "LPS", "space directions": np.eye(3), "space origin": [1, 2, 3]}
    for name, encoding in (("nrrd/a.nrrd", "gzip"), ("text/a.nrrd", "ascii"), ("nhdr/a.nhdr", "raw")):
        nrrd.write(str(top / name), volume, {"encoding": encoding, **space})
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(volume), top / "mha/a.mha", useCompression=True)
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(volume), top / "mhd/a.mhd")
    em_header = struct.pack("<4B3i", 6, 0, 0, 2, *volume.shape[::-1]).ljust(512, b"\0")
    (top / "em/a.em").write_bytes(em_header + volume.tobytes())
    nibabel.MGHImage(volume, np.eye(4)).to_filename(top / "mgh/a.mgh")
    nibabel.AnalyzeImage(volume, np.eye(4)).to_filename(top / "analyze/a.hdr")
    nibabel.Nifti1Pair(volume, np.eye(4)).to_filename(top / "pair/a.hdr")


def write_zarr_images(top: Path, volume: np.ndarray) -> None:
    image = {
        "axes": [{"name": axis, "type": "space", "unit": "angstrom"} for axis in "zyx"],
        "datasets": [{"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [10.0, 10.0, 10.0]}]}],
    }
    for version, attributes in ((2, {"multiscales": [image]}), (3, {"ome": {"multiscales": [image]}})):
        group = zarr.create_group(top / f"zarr{version}/a.zarr", zarr_format=version, attributes=attributes)
        group.create_array("0", data=volume)


def write_dicom(path: Path, volume: np.ndarray) -> None:
    tags = pydicom.Dataset()
    tags.SOPClassUID = pydicom.uid.CTImageStorage
    tags.PixelSpacing = [0.5, 0.5]
    tags.SpacingBetweenSlices = 2
    tags.ImagePositionPatient = [0, 0, 0]
    tags.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    tags.set_pixel_data(volume, "MONOCHROME2", 16)
    tags.save_as(path, enforce_file_format=True)


def mutate(data: bytes, most_bytes: int, seed: int) -> bytes:
    """Put an absurd value in place of one in a text, or else leave the change to libFuzzer."""
    rng = random.Random(seed)
    values = list(VALUE.finditer(data, 2))
    if not values or rng.random() < 0.6:
        return atheris.Mutate(data, most_bytes)
    value = rng.choice(values)
    return (data[: value.start()] + rng.choice(ABSURD) + data[value.end() :])[:most_bytes]


def read_source(top: Path, data: bytes) -> None:
    """Plan a run on one input, and read a corner of its first item."""
    if len(data) < 2:
        return
    name = FILES[data[0] % len(FILES)]
    sound = (top / name).read_bytes()
    (top / name).write_bytes(data[2:])
    try:
        with suppress(PatchwellError):
            planned = plan(top / name.partition("/")[0], top / "out.zarr", OPTIONS[data[1] % len(OPTIONS)])
            source = planned.items.sources_where(Kind.IMAGE, planned.usable)[0]
            source.read(Box((0, 0, 0), triple(min(length, 4) for length in source.geometry.extent)))
    finally:
        (top / name).write_bytes(sound)


def main(top: Path) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    write_sound_files(top)
    corpus = top / "corpus"
    corpus.mkdir()
    for number, name in enumerate(FILES):
        for choice in range(len(OPTIONS)):
            (corpus / f"sound-{number}-{choice}").write_bytes(bytes([number, choice]) + (top / name).read_bytes())
    # This compiles the kernels, which would look like a hang.
    for seed in corpus.glob("sound-*-3"):
        read_source(top, seed.read_bytes())
    # A path among the arguments is a finding to run again, or a corpus of the caller's own.
    has_path = any(not argument.startswith("-") for argument in sys.argv[1:])
    arguments = sys.argv if has_path else [*sys.argv, str(corpus)]
    atheris.Setup(arguments, lambda data: read_source(top, data), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    with TemporaryDirectory(prefix="patchwell-fuzz-") as scratch:
        main(Path(scratch))
