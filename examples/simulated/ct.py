"""Simulated chest CT as DICOM series. Every second scan has one dense nodule, and only its label says so."""

from pathlib import Path

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid

SPACING_MM = (4.5, 1.5, 1.5)
NODULE_RADIUS_MM = 7
SHAPE = (16, 80, 80)


def write(folder: str | Path, items: int = 60, shape: tuple[int, int, int] = SHAPE, seed: int = 0) -> None:
    """`items` scans, each of its own patient, and `labels.csv`. A real shape is (200, 512, 512)."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "labels.csv").open("w") as table:
        table.write("id,label\n")
        for number in range(items):
            _write_scan(folder / f"scan{number:04}", number, shape, seed)
            table.write(f"scan{number:04},{int(nodule(number, shape, seed) is not None)}\n")


def nodule(number: int, shape: tuple[int, int, int] = SHAPE, seed: int = 0) -> NDArray[np.float64] | None:
    """Where a scan's nodule is, in mm from its first voxel along z, y and x."""
    if number % 2 == 0:
        return None
    return np.random.default_rng([seed, number, 1]).uniform(0.3, 0.7, 3) * shape * SPACING_MM


def _write_scan(folder: Path, number: int, shape: tuple[int, int, int], seed: int) -> None:
    folder.mkdir(exist_ok=True)
    rng, centre = np.random.default_rng([seed, number]), nodule(number, shape, seed)
    y, x = np.ogrid[: shape[1], : shape[2]]
    from_axis = np.hypot(2 * y / shape[1] - 1, 2 * x / shape[2] - 1) / rng.uniform(0.85, 0.95)
    # Hounsfield units of lung, of the chest wall and of the air around it.
    chest = np.select([from_axis < 0.8, from_axis < 1], [-800, 40], -1000)
    tags = pydicom.Dataset()
    tags.SOPClassUID, tags.Modality, tags.PatientID = uid.CTImageStorage, "CT", f"simulated-{number}"
    tags.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[f"{seed} {number}"])
    tags.ImageOrientationPatient, tags.PixelSpacing = [1, 0, 0, 0, 1, 0], list(SPACING_MM[1:])
    tags.RescaleSlope, tags.RescaleIntercept = 1, -1024
    for z in range(shape[0]):
        units = chest + rng.normal(0, 20, shape[1:])
        if centre is not None:
            squares = (
                (at * step - middle) ** 2 for at, step, middle in zip((z, y, x), SPACING_MM, centre, strict=True)
            )
            units[sum(squares) < NODULE_RADIUS_MM**2] = 800
        tags.ImagePositionPatient, tags.InstanceNumber = [0, 0, z * SPACING_MM[0]], z + 1
        tags.SOPInstanceUID = uid.generate_uid(entropy_srcs=[f"{seed} {number} {z}"])
        tags.set_pixel_data((units + 1024).clip(0).astype(np.uint16), "MONOCHROME2", 12, generate_instance_uid=False)
        tags.save_as(folder / f"IM{z + 1:04}.dcm", enforce_file_format=True)
