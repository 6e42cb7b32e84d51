"""Opening inputs without preparing them, and writers that the readers' tests share."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pydicom
from pydicom import uid

from patchwell.geometry import Box
from patchwell.sources.axes import Reading
from patchwell.sources.find import Selection, find_files
from patchwell.sources.opening import open_files


def listed(path, **selection):
    return find_files(path, Selection(**selection), skip=lambda _: False)


def opened(path, **reading):
    return open_files(listed(path).files, Reading(**reading))


def sources(path, **reading):
    result = opened(path, **reading)
    assert not result.faults
    return result.sources


def only(path, **reading):
    (source,) = sources(path, **reading).values()
    return source


def refusal(path, **reading):
    """Why nothing came of an input."""
    result = opened(path, **reading)
    assert not result.sources
    (fault,) = result.faults
    return fault.message


def whole(source):
    """(c, [z,] y, x)"""
    return source.read(source.geometry.whole).reshape(-1, *source.geometry.shape)


def random_boxes(rng, extent, count):
    for _ in range(count):
        start = rng.integers(0, extent)
        yield Box(tuple(start.tolist()), tuple(rng.integers(1, extent - start + 1).tolist()))


def patch_bytes(path, at, data):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)


@contextmanager
def allocating_less_than(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def dicom_tags(pixels, photometric="MONOCHROME2", **tags):
    """An axial CT image, unless the tags say otherwise. One given as None is left out."""
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(pixels, photometric, 8 * pixels.itemsize)
    usual = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "SeriesInstanceUID": "1.2.3",
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [0.5, 0.25],
    }
    dataset.update({name: value for name, value in (usual | tags).items() if value is not None})
    return dataset


def save_dicom(path, dataset, syntax=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, volume, name="IM{}", depths=None, syntax=None, **tags):
    """Neither the names nor the instance numbers are in the order of the positions."""
    for at, plane in enumerate(volume):
        number = len(volume) - at
        position = [-10, 20, depths[at] if depths else 2.0 * at]
        dataset = dicom_tags(plane, **{"ImagePositionPatient": position, "InstanceNumber": number, **tags})
        save_dicom(folder / name.format(number), dataset, syntax)
    return folder


def as_rows(items):
    return np.array([whole(source) for source in items.values()])
