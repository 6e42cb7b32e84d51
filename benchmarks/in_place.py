"""Streaming without a copy, and converting with a pyramid, each beside what one would use instead. Data is simulated.

    python benchmarks/in_place.py FOLDER [--shape 256,1024,1024] [--rows mrc,zarr,pyramid]

It needs benchmarks/peers/requirements.txt. Every contender reads from the page cache, and gives normalised float32.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mrcfile
import numpy as np

import patchwell as pw
from measuring import figures_text, time_apart, time_here, verdict, warm

SIDE = 96
BATCH = 8
ROUNDS = 3
THREADS = (1, 2)


def simulate(folder: Path, shape: tuple[int, ...]) -> None:
    """Write one noisy volume as float32 MRC, and as uint16 zarr with blosc's usual settings."""
    import numcodecs
    import zarr

    rng = np.random.default_rng(0)
    blosc = numcodecs.Blosc("lz4", 5)
    array = zarr.create_array(
        folder / "volume.zarr", shape=shape, dtype="u2", chunks=(64,) * 3, zarr_format=2, compressors=blosc
    )
    with mrcfile.new_mmap(folder / "volume.mrc", shape, mrc_mode=2) as mrc:
        mrc.voxel_size = 10
        for top in range(0, shape[0], 64):
            slab = rng.standard_normal(mrc.data[top : top + 64].shape, np.float32)
            mrc.data[top : top + 64] = slab
            array[top : top + 64] = 1000 + 30 * slab
    warm(folder)


def random_boxes(shape: tuple[int, ...], batches: int) -> list[list[tuple[slice, ...]]]:
    origins = np.random.default_rng(1).integers(0, np.array(shape) - SIDE + 1, (batches, BATCH, 3))
    return [[tuple(slice(start, start + SIDE) for start in origin) for origin in batch] for batch in origins.tolist()]


def normalised(patches: list[np.ndarray]) -> np.ndarray:
    batch = np.empty((len(patches), 1, SIDE, SIDE, SIDE), np.float32)
    for patch, target in zip(patches, batch[:, 0], strict=True):
        np.subtract(patch, np.float32(3), out=target)
        target *= np.float32(0.5)
    return batch


def peer_epoch(read: Callable[[list], list[np.ndarray]], shape: tuple[int, ...], batches: int) -> Callable[[int], None]:
    boxes = random_boxes(shape, batches)

    def epoch(threads: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            for _ in pool.map(lambda batch: normalised(read(batch)).shape, boxes):
                pass

    return epoch


def copying_epoch(data: np.ndarray, batches: int) -> Callable[[int], None]:
    """Only copy the patches, into memory that is used again. That is about as fast as memory gives scattered rows."""
    boxes = random_boxes(data.shape, batches)

    def copy(share: list) -> None:
        out = np.empty((BATCH, SIDE, SIDE, SIDE), data.dtype)
        for batch in share:
            for target, box in zip(out, batch, strict=True):
                target[...] = data[box]

    def epoch(threads: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(copy, [boxes[first::threads] for first in range(threads)]))

    return epoch


def own_epoch(dataset: Path, batches: int, **opening: object) -> Callable[[int], None]:
    patches = pw.open(dataset, **opening).patches(SIDE, length=batches * BATCH)

    def epoch(threads: int) -> None:
        for _ in patches.batches(BATCH, threads=threads):
            pass

    return epoch


def race(contenders: dict[str, Callable[[int], None]], batches: int) -> list[float]:
    """Return each one's patches a second, with the number of threads that suits it best. They take turns."""
    rates = dict.fromkeys(contenders, 0.0)
    for _ in range(ROUNDS):
        for threads in THREADS:
            for name, epoch in contenders.items():
                started = time.perf_counter()
                epoch(threads)
                rates[name] = max(rates[name], batches * BATCH / (time.perf_counter() - started))
    print("; ".join(f"{name}: {rate:,.0f} patches/s" for name, rate in rates.items()))
    return list(rates.values())


def mrc_row(folder: Path, shape: tuple[int, ...]) -> bool:
    batches = 200
    dataset = folder / "from-mrc.zarr"
    pw.prepare(folder / "volume.mrc", dataset, copy=False)
    with mrcfile.mmap(folder / "volume.mrc") as mrc:
        data = np.asarray(mrc.data)
        contenders = {
            "mrcfile.mmap + NumPy": peer_epoch(lambda boxes: [data[box] for box in boxes], shape, batches),
            "Patchwell": own_epoch(dataset, batches),
            "Patchwell, beyond max_mapped": own_epoch(dataset, batches, max_mapped=data.nbytes // 4),
            "a bare copy, not normalised": copying_epoch(data, batches),
        }
        peer, own, *_ = race(contenders, batches)
    return verdict("96³ patches from MRC", f"{own / peer:.2f}×", "1.3×", own >= 1.3 * peer)


def zarr_row(folder: Path, shape: tuple[int, ...]) -> bool:
    import tensorstore

    batches = 48
    dataset = folder / "from-zarr.zarr"
    pw.prepare(folder / "volume.zarr", dataset, copy=False, axes="zyx")
    met = []
    for name, cache_bytes in [("no cache", 0), ("a cache that holds it all", 4 * int(np.prod(shape)))]:
        spec = {"driver": "zarr", "kvstore": f"file://{folder / 'volume.zarr'}", "recheck_cached_data": "open"}
        array = tensorstore.open(spec | {"context": {"cache_pool": {"total_bytes_limit": cache_bytes}}}).result()

        def read(boxes: list, array=array) -> list[np.ndarray]:
            return [future.result() for future in [array[box].read() for box in boxes]]

        own_reads = own_epoch(dataset, batches, max_decoded=cache_bytes)
        peer, own = race({"tensorstore": peer_epoch(read, shape, batches), "Patchwell": own_reads}, batches)
        met.append(verdict(f"96³ patches from blosc zarr, {name}", f"{own / peer:.2f}×", "level", own >= 0.95 * peer))
    return all(met)


def convert(contender: str, source: Path) -> None:
    """Write a volume as an uncompressed OME-Zarr 0.5 pyramid of binned levels, down to sides of 64."""
    output = source.with_name("pyramid.zarr")
    shutil.rmtree(output, ignore_errors=True)
    if contender != "ngff-zarr":
        prepare = pw.prepare
        time_here(lambda: prepare(source, output, axes="zyx", pyramid=contender == "Patchwell", memory="1GB"))
        return
    import dask.array
    import ngff_zarr

    def write() -> None:
        if source.suffix == ".zarr":
            values = dask.array.from_zarr(source)
        else:
            values = dask.array.from_array(mrcfile.mmap(source).data, chunks=128, name=False)
        image = ngff_zarr.to_ngff_image(values, dims=("z", "y", "x"))
        factors = [2**level for level in range(1, int(np.ceil(np.log2(max(image.data.shape) / 64))) + 1)]
        levels = ngff_zarr.to_multiscales(image, factors, method=ngff_zarr.Methods.DASK_BIN_SHRINK)
        ngff_zarr.to_ngff_zarr(output, levels, version="0.5", compressors=None)

    time_here(write)


def pyramid_row(folder: Path, _: tuple[int, ...]) -> bool:
    met = []
    for source in (folder / "volume.mrc", folder / "volume.zarr"):
        contenders = ("ngff-zarr", "Patchwell", "Patchwell without levels")
        runs = {contender: time_apart(__file__, contender, source, rounds=2) for contender in contenders}
        print("; ".join(f"{contender}: {figures_text(run)}" for contender, run in runs.items()))
        peer, own, _ = runs.values()
        ratio = peer["seconds"] / own["seconds"]
        figure = f"{ratio:.2f}× in {own['peak'] / 1e6:.0f} MB"
        is_met = ratio >= 2 and own["peak"] <= 1e9
        met.append(verdict(f"converting {source.name} with a pyramid", figure, "2×, within 1 GB", is_met))
    return all(met)


ROWS = {"mrc": mrc_row, "zarr": zarr_row, "pyramid": pyramid_row}


def main() -> None:
    if sys.argv[1:2] == ["--run"]:
        convert(sys.argv[2], Path(sys.argv[3]))
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the data is kept while it runs")
    parser.add_argument("--shape", default="256,1024,1024")
    parser.add_argument("--rows", default=",".join(ROWS))
    arguments = parser.parse_args()
    shape = tuple(map(int, arguments.shape.split(",")))
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name).resolve()
        simulate(folder, shape)
        met = [ROWS[row](folder, shape) for row in arguments.rows.split(",")]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
