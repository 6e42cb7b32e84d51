"""Every comparison of readers, and its target."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from peers import data, images, volumes
from peers.work import Work, copying_alone, filling_alone, patchwell


@dataclass(frozen=True)
class Reader:
    name: str
    open: Callable
    # The files that it reads.
    files: tuple[data.Maker, ...]
    # A slow one takes only so many steps of a round.
    steps: int | None = None
    cores: int = 1
    # False for one that is shown but that the target isn't about.
    is_peer: bool = True


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    work: Work
    # The first is Patchwell, and should be `target` times as fast as the fastest peer.
    readers: list[Reader]
    target: float
    rounds: int = 7


MAPPED = Reader("mrcfile.mmap + NumPy", volumes.mapped, (data.tomograms,))
COPY = Reader("copying as many bytes", copying_alone, (), is_peer=False)
BLOSC2 = Reader("blosc2, as nnU-Net", volumes.blosc2, (data.blosc2_store,), steps=2)


def _ours(work: Work, name: str = "Patchwell", **more) -> Reader:
    return Reader(name, partial(patchwell, **more), (work.store,), is_peer=False)


def _zarr_peers(work: Work) -> list[Reader]:
    peers = [("tensorstore", volumes.tensorstore, 1 if work.remote else 4), ("zarr-python", volumes.zarr_python, 1)]
    return [Reader(name, read, (work.store,), steps) for name, read, steps in peers]


def _random(side: int, steps: int) -> Work:
    return Work(data.tomogram_store, (side,) * 3, 16, steps, volumes.expected)


def _warm(side: int, steps: int) -> Row:
    work = _random(side, steps)
    readers = [
        _ours(work),
        MAPPED,
        BLOSC2,
        *_zarr_peers(work),
        Reader("MONAI PersistentDataset", volumes.monai_persistent, (data.monai_cache,), steps=1),
        # This one holds every volume in memory. The rows in half precision have the target against it.
        Reader("MONAI CacheDataset", volumes.monai_cached, (data.tomograms,), is_peer=False),
        Reader("TorchIO Queue", volumes.torchio_queue, (data.tomograms,), steps=8),
        COPY,
        Reader("filling the output alone", filling_alone, (), is_peer=False),
    ]
    return Row(f"warm{side}", f"Random {side}³ patches", work, readers, 2, rounds=5)


def _half(side: int, steps: int, dtype: str) -> Row:
    work = replace(_random(side, steps), options={"image_dtype": dtype})
    readers = [_ours(work), Reader("MONAI CacheDataset", volumes.monai_cached, (data.tomograms,))]
    return Row(f"{dtype}-{side}", f"Random {side}³ patches in {dtype}", work, readers, 2.5)


def _spheres(side: int, steps: int) -> Row:
    work = replace(_random(side, steps), options={"sampler": "balanced", "augment": True, "target": "sphere"})
    files = (data.tomograms, data.sphere_masks)
    peers = [
        Reader("mmap + NumPy, stored masks", volumes.mapped_with_masks, files),
        Reader("MONAI, crop by class", volumes.monai_by_class, files, steps=4),
    ]
    return Row(f"spheres{side}", f"Balanced, augmented {side}³ with spheres", work, [_ours(work), *peers], 2)


def _cold(side: int) -> Row:
    work = replace(_random(side, 2), cold=True)
    readers = [_ours(work), MAPPED, BLOSC2, _zarr_peers(work)[0]]
    return Row(f"cold{side}", f"{side}³, cold page cache", work, readers, 1, rounds=5)


def _rows() -> list[Row]:
    large = _random(96, 40)
    zstd = replace(large, store=data.zstd_store, steps=8)
    remote = replace(large, remote=True, steps=2)
    options = {"stride": 12, "windows": data.WINDOWS}
    bags = Work(data.scan_store, (24, 24, 24), 250, 6 * data.SCANS, images.expected_of_bag, "bags", options)
    stack = Work(data.stack_store, data.STACK[1:], 64, 100, images.expected_of_stack, "images")
    decoded = Work(data.decoded_photo_store, (512, 512), 16, 30, images.expected_of_photo)
    encoded = replace(decoded, store=data.source_photo_store, steps=6)
    decoders = [
        Reader("Pillow", images.pillow, (data.photos,), steps=6),
        Reader("LitData", images.litdata_photos, (data.litdata_photos,), steps=6),
    ]
    bag_peers = [
        Reader("mmap + NumPy", images.bags_by_patch, (data.scans,), steps=12),
        Reader("NumPy on the whole scan in memory", images.bags_by_scan, (data.scans,), steps=12, is_peer=False),
    ]
    stack_peers = [
        Reader("np.load, mapped float64", images.mapped_stack, (data.stack,)),
        Reader("h5py, float32", images.hdf5_stack, (data.hdf5_stack,)),
        Reader("LitData, float32", images.litdata_stack, (data.litdata_stack,)),
        COPY,
    ]
    threads = [
        replace(_ours(large, "Patchwell, two threads", threads=2), cores=2),
        replace(_ours(large, "Patchwell, one thread", threads=1), is_peer=True),
    ]
    cached = replace(large, remote=True)
    from_cache = [
        _ours(cached, "Patchwell, from its cache", cache=2 * 10**9),
        Reader("Patchwell, a local dataset", lambda scratch, _: patchwell(scratch, large), (large.store,)),
    ]
    return [
        _warm(64, 100),
        _warm(96, 40),
        _half(64, 100, "float16"),
        _half(96, 40, "float16"),
        _half(64, 100, "bfloat16"),
        _half(96, 40, "bfloat16"),
        _spheres(64, 50),
        _spheres(96, 16),
        _cold(64),
        _cold(96),
        Row("bounded", "96³, store four times `max_mapped`", large, [_ours(large, mapped_share=0.25), MAPPED], 1),
        Row("threads", "96³, two threads", large, threads, 1.6),
        Row("bags", "Bags of 1,500 24³ patches, three windows", bags, [_ours(bags), *bag_peers], 3),
        Row("stack", "Shuffled 256² images from a stack", stack, [_ours(stack), *stack_peers], 2),
        Row("photos", "512² crops of JPEGs, stored decoded", decoded, [_ours(decoded), *decoders], 8),
        Row("source", "512² crops of JPEGs, `compression=source`", encoded, [_ours(encoded), *decoders], 1),
        Row("zstd", "96³, `compression=zstd`", zstd, [_ours(zstd), *_zarr_peers(zstd)], 2, rounds=5),
        Row("s3", "96³, S3 on loopback", remote, [_ours(remote), *_zarr_peers(remote)], 1.3, rounds=3),
        Row("cached", "96³, S3 once cached", cached, from_cache, 0.8),
    ]


ROWS = {row.key: row for row in _rows()}
