"""Readers of patches from the tomograms.

Each takes the scratch folder and the work, opens what it needs, and returns a function from an epoch's `Order` to its
batches. A reader that chooses or reorders its patches says which they were, under `item`, `origin` and `turns`.
"""

import os
from collections import defaultdict
from pathlib import Path

import mrcfile
import numpy as np

import patchwell as pw
from peers import data
from peers.work import Work


def _window(origin, size):
    return tuple(slice(start, start + side) for start, side in zip(origin, size, strict=True))


def _filled(work: Work, fill):
    """Into one array that is used again, which spares a peer the page faults of a fresh one."""
    images = np.empty((work.batch, 1, *work.size), np.float32)

    def batches(order):
        for batch in order.batches:
            fill(images[:, 0], batch["item"], [_window(origin, work.size) for origin in batch["origin"].tolist()])
            yield {"image": images}

    return batches


class _Held(list):
    """Arrays, and the files that would unmap them if they were dropped."""

    files: list


def _mapped_tomograms(scratch: Path):
    files = list(map(mrcfile.mmap, data.in_order(data.tomograms(scratch), "mrc")))
    volumes = _Held(np.asarray(file.data) for file in files)  # A plain array is quicker to slice.
    volumes.files = files
    means, stds = data.figures(data.tomograms(scratch)).astype(np.float32).T
    return volumes, means, 1 / stds


def mapped(scratch: Path, work: Work):
    volumes, means, gains = _mapped_tomograms(scratch)

    def fill(images, items, windows):
        for image, item, window in zip(images, items, windows, strict=True):
            np.subtract(volumes[item][window], means[item], out=image)
            image *= gains[item]

    return _filled(work, fill)


def mapped_with_masks(scratch: Path, work: Work):
    volumes, means, gains = _mapped_tomograms(scratch)
    masks = [np.asarray(np.load(path, mmap_mode="r")) for path in data.in_order(data.sphere_masks(scratch), "npy")]
    images, targets = np.empty((work.batch, 1, *work.size), np.float32), np.empty((work.batch, *work.size), np.int64)

    def batches(order):
        for batch in order.batches:
            for at, (item, origin, turns) in enumerate(
                zip(batch["item"], batch["origin"], batch["turns"], strict=True)
            ):
                window = _window(origin, work.size)
                np.subtract(np.rot90(volumes[item][window], turns, (1, 2)), means[item], out=images[at, 0])
                images[at] *= gains[item]
                targets[at] = np.rot90(masks[item][window], turns, (1, 2))
            yield {"image": images, "target": targets}

    return batches


def blosc2(scratch: Path, work: Work):
    import blosc2

    blosc2.set_nthreads(1)
    paths = data.in_order(data.blosc2_store(scratch), "b2nd")
    volumes = [blosc2.open(str(path), mode="r", mmap_mode="r", dparams={"nthreads": 1}) for path in paths]

    def fill(images, items, windows):
        for image, item, window in zip(images, items, windows, strict=True):
            volumes[item].get_slice_numpy(image, ([run.start for run in window], [run.stop for run in window]))

    return _filled(work, fill)


def _stored(scratch: Path, work: Work):
    """Patchwell's store is plain zarr: sharded uint16, which is these peers' best too."""
    items, (means, stds) = list(pw.open(work.store(scratch))), data.figures(data.tomograms(scratch)).T
    scales, offsets = np.array([(*item.scale, *item.offset) for item in items]).T
    centres, gains = ((means - offsets) / scales).astype(np.float32), (scales / stds).astype(np.float32)

    def normalise(image, item, stored):
        np.subtract(stored, centres[item], out=image)
        image *= gains[item]

    return [f"{Path(item.zarr_path).relative_to(scratch)}/0" for item in items], normalise


def tensorstore(scratch: Path, work: Work):
    import tensorstore as ts

    paths, normalise = _stored(scratch, work)
    # The pool holds the shards' indexes. Waiting for a disk or a server takes several threads, even on one core.
    context = {"cache_pool": {"total_bytes_limit": 10**7}, "data_copy_concurrency": {"limit": 1}}
    context = ts.Context(context | ({} if work.cold or work.remote else {"file_io_concurrency": {"limit": 1}}))

    def place(path):
        if not work.remote:
            return {"driver": "file", "path": str(scratch / path)}
        server = {"endpoint": os.environ["AWS_ENDPOINT_URL"], "aws_region": "us-east-1"}
        return {"driver": "s3", "bucket": "bench", "path": path, **server}

    specs = [{"driver": "zarr3", "kvstore": place(path), "recheck_cached_data": False} for path in paths]
    volumes = [ts.open(spec, read=True, context=context).result() for spec in specs]

    def fill(images, items, windows):
        with ts.Batch() as together:
            reads = [volumes[item][window].read(batch=together) for item, window in zip(items, windows, strict=True)]
        for image, item, read in zip(images, items, reads, strict=True):
            normalise(image, item, read.result())

    return _filled(work, fill)


def zarr_python(scratch: Path, work: Work):
    import zarr

    paths, normalise = _stored(scratch, work)
    zarr.config.set({"async.concurrency": 32} if work.remote else {"threading.max_workers": 1})
    volumes = [zarr.open_array(f"s3://bench/{path}" if work.remote else scratch / path, mode="r") for path in paths]

    def fill(images, items, windows):
        for image, item, window in zip(images, items, windows, strict=True):
            normalise(image, item, volumes[item][window])

    return _filled(work, fill)


def _one_torch_thread():
    import torch

    torch.set_num_threads(1)
    return torch


def _monai_crops(volumes, work: Work):
    """Each volume is fetched once a batch, as with `num_samples`."""
    from monai.data import set_track_meta
    from monai.transforms import SpatialCrop

    torch = _one_torch_thread()
    set_track_meta(False)

    def fill(images, items, windows):
        for item in set(items.tolist()):
            volume = volumes[item]
            for at in np.flatnonzero(items == item):
                torch.from_numpy(images[at]).copy_(SpatialCrop(roi_slices=windows[at])(volume)[0])

    return _filled(work, fill)


def monai_persistent(scratch: Path, work: Work):
    return _monai_crops(data.monai_dataset(scratch, data.monai_cache(scratch)), work)


def monai_cached(scratch: Path, work: Work):
    from monai.data import CacheDataset

    plain = data.monai_dataset(scratch, None)
    return _monai_crops(CacheDataset(plain.data, plain.transform, copy_cache=False, progress=False), work)


def monai_by_class(scratch: Path, work: Work):
    """All in memory, with each class's voxels listed beforehand. It draws its own patches, by the same shares."""
    from monai.data import set_track_meta
    from monai.transforms import ClassesToIndicesd, RandCropByLabelClassesd, Rotate90

    torch, random, samples = _one_torch_thread(), np.random.default_rng(0), []
    set_track_meta(False)
    masks = data.in_order(data.sphere_masks(scratch), "npy")
    for image, mask in zip(data.in_order(data.tomograms(scratch), "mrc"), masks, strict=True):
        arrays = {"image": data.normalised_tomogram(image), "target": np.load(mask)}
        sample = {key: torch.from_numpy(array)[None] for key, array in arrays.items()}
        samples.append(ClassesToIndicesd("target", num_classes=3, max_samples_per_class=10_000)(sample))
    crop = RandCropByLabelClassesd(
        ["image", "target"], "target", work.size, [2, 3, 3], 3, work.batch, indices_key="target_cls_indices"
    )
    images, targets = torch.empty(work.batch, 1, *work.size), torch.empty(work.batch, *work.size, dtype=torch.int64)

    def batches(order):
        for _ in order.batches:
            item, turns = random.integers(len(samples)), random.integers(4, size=work.batch)
            for at, patch in enumerate(crop(samples[item])):
                turn = Rotate90(int(turns[at]), (1, 2))
                images[at], targets[at] = turn(patch["image"]), turn(patch["target"])[0]
            origins = np.array(crop.cropper.centers) - np.array(work.size) // 2
            yield {"image": images, "target": targets, "item": [item] * work.batch, "origin": origins, "turns": turns}

    return batches


def torchio_queue(scratch: Path, work: Work):
    """All in memory and normalised beforehand. Each subject is visited once an epoch."""
    import torchio as tio

    torch = _one_torch_thread()
    volumes = [data.normalised_tomogram(path)[None] for path in data.in_order(data.tomograms(scratch), "mrc")]

    class Given(tio.data.PatchSampler):
        def _generate_patches(self, subject, num_patches=None):
            return (self.extract_patch(subject, tuple(origin)) for origin in subject["origins"])

    def batches(order):
        origins = defaultdict(list)
        for batch in order.batches:
            for item, origin in zip(batch["item"].tolist(), batch["origin"].tolist(), strict=True):
                origins[item].append(origin)
        subjects = [
            tio.Subject(image=tio.ScalarImage(tensor=volumes[item]), item=item, origins=held, num_samples=len(held))
            for item, held in origins.items()
        ]
        queue = tio.Queue(tio.SubjectsDataset(subjects), 300, 1, Given(work.size))
        for _ in order.batches:
            patches = [queue[0] for _ in range(work.batch)]
            yield {
                "image": torch.stack([patch.image.data for patch in patches]),
                "item": [patch["item"] for patch in patches],
                "origin": [patch[tio.LOCATION][:3].tolist() for patch in patches],
            }

    return batches


def expected(scratch: Path, work: Work, item: int, origin, turns: int) -> dict[str, np.ndarray]:
    (mean, std), window = data.figures(data.tomograms(scratch))[item], _window(origin, work.size)
    with mrcfile.mmap(data.in_order(data.tomograms(scratch), "mrc")[item]) as file:
        sample = {"image": ((file.data[window] - mean) / std)[None]}
    if "target" in work.options:
        sample["target"] = np.load(data.sphere_masks(scratch) / f"{item}.npy", mmap_mode="r")[window]
    return {key: np.rot90(values, turns, (-2, -1)) for key, values in sample.items()}
