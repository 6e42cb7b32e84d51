"""Readers of bags, of images from a stack and of crops from photos, made as those in `volumes` are."""

import io
import itertools
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from peers import data
from peers.work import Work


def _windowed(values: np.ndarray, out: np.ndarray) -> None:
    for channel, (low, high) in zip(out, data.WINDOWS, strict=True):
        np.subtract(values, np.float32(low), out=channel)
        channel *= np.float32(1 / (high - low))
    np.clip(out, 0, 1, out=out)


def _mapped_scans(scratch: Path) -> list[np.ndarray]:
    return [np.asarray(np.load(path, mmap_mode="r")) for path in data.in_order(data.scans(scratch), "npy")]


def bags_by_patch(scratch: Path, work: Work):
    scans, images = _mapped_scans(scratch), np.empty((work.batch, len(data.WINDOWS), *work.size), np.float32)

    def batches(order):
        for batch in order.batches:
            patches = sliding_window_view(scans[batch["item"][0]], work.size)
            for image, origin in zip(images, batch["origin"].tolist(), strict=True):
                _windowed(patches[*origin], image)
            yield {"image": images}

    return batches


def bags_by_scan(scratch: Path, work: Work):
    """Patches overlap eightfold, so this windows the whole scan once. Its memory grows with the scan."""
    scans, whole = _mapped_scans(scratch), np.empty((len(data.WINDOWS), *data.SCAN), np.float32)
    images = np.empty((work.batch, len(whole), *work.size), np.float32)
    patches = np.moveaxis(sliding_window_view(whole, work.size, (1, 2, 3)), 0, 3)

    def batches(order):
        held = None
        for batch in order.batches:
            if batch["item"][0] != held:
                _windowed(scans[held := batch["item"][0]], whole)
            for image, origin in zip(images, batch["origin"].tolist(), strict=True):
                image[...] = patches[*origin]
            yield {"image": images}

    return batches


def expected_of_bag(scratch: Path, work: Work, item: int, origin, turns: int) -> dict[str, np.ndarray]:
    patch = sliding_window_view(_mapped_scans(scratch)[item], work.size)[*origin].astype(np.float64)
    return {"image": np.array([np.interp(patch, window, (0, 1)) for window in data.WINDOWS])}


def _by_sample(work: Work, channels: int, fill):
    images = np.empty((work.batch, channels, *work.size), np.float32)

    def batches(order):
        for batch in order.batches:
            for image, item, origin in zip(images, batch["item"].tolist(), batch["origin"].tolist(), strict=True):
                fill(image, item, origin)
            yield {"image": images}

    return batches


def mapped_stack(scratch: Path, work: Work):
    images, (mean, std) = np.load(data.stack(scratch) / "stack.npy", mmap_mode="r"), data.figures(data.stack(scratch))
    images, mean, gain = np.asarray(images), np.float32(mean), np.float32(1 / std)

    def fill(image, item, _):
        image[0] = images[item]
        image -= mean
        image *= gain

    return _by_sample(work, 1, fill)


def hdf5_stack(scratch: Path, work: Work):
    import h5py

    images = h5py.File(data.hdf5_stack(scratch) / "stack.h5")["images"]
    return _by_sample(work, 1, lambda image, item, _: np.copyto(image[0], images[item]))


def litdata_stack(scratch: Path, work: Work):
    from litdata import StreamingDataset

    # In its own order, chunk by chunk. By default it would decode dozens of neighbours for each row.
    dataset = StreamingDataset(str(data.litdata_stack(scratch)), shuffle=True, batch_decode=0)
    rows, images = (
        (row for _ in itertools.count() for row in dataset),
        np.empty((work.batch, 1, *work.size), np.float32),
    )

    def batches(order):
        for _ in order.batches:
            items = []
            for image, row in zip(images, rows, strict=False):
                image[0] = row["image"]
                items.append(row["row"])
            yield {"image": images, "item": items}

    return batches


def expected_of_stack(scratch: Path, work: Work, item: int, origin, turns: int) -> dict[str, np.ndarray]:
    return {"image": data.stack_image(scratch, item)[None]}


def _decoding(scratch: Path, work: Work, file_of):
    means, stds = data.figures(data.photos(scratch)).astype(np.float32)[..., None, None]

    def fill(image, item, origin):
        (top, left), (height, width) = origin, work.size
        with Image.open(file_of(item)) as photo:
            bands = photo.crop((left, top, left + width, top + height)).split()
        for plane, band, mean, std in zip(image, bands, means, stds, strict=True):
            np.subtract(np.asarray(band), mean, out=plane)
            plane *= 1 / std

    return _by_sample(work, 3, fill)


def pillow(scratch: Path, work: Work):
    return _decoding(scratch, work, data.in_order(data.photos(scratch), "jpg").__getitem__)


def litdata_photos(scratch: Path, work: Work):
    from litdata import StreamingDataset

    rows = StreamingDataset(str(data.litdata_photos(scratch)), batch_decode=0)
    return _decoding(scratch, work, lambda item: io.BytesIO(rows[item]["jpeg"]))


def expected_of_photo(scratch: Path, work: Work, item: int, origin, turns: int) -> dict[str, np.ndarray]:
    (means, stds), (top, left) = data.figures(data.photos(scratch)), origin
    pixels = np.asarray(Image.open(data.in_order(data.photos(scratch), "jpg")[item]))
    return {"image": np.moveaxis((pixels[top:, left:][: work.size[0], : work.size[1]] - means) / stds, -1, 0)}
