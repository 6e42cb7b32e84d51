"""Memory and time for a simulated 20 GB volume and 50,000² slide, beside a tenth of each.

    python benchmarks/sizes.py FOLDER [--scale 0.01] [--modes pyramid,in-place] [--inputs volume,slide]

Each is prepared on threads, and on a Dask cluster of two processes. At full scale FOLDER needs about 35 GB. Sources are
dropped from the page cache first, since only the smaller ones would fit there.
"""

import argparse
import itertools
import math
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import patchwell as pw
from measuring import evict, print_table, process_figure, time_apart, time_here, verdict

VOLUME_BYTES = 20e9
SLIDE_SIDE = 50_000
TILE = 256
MODES = {"plain": {}, "pyramid": {"pyramid": True}, "in-place": {"copy": False}}
# Peaks differ by about so much from one run to the next.
MOST_MEMORY_RATIO = 1.15
MOST_TIME_RATIO = 12


def simulate_volume(folder: Path, scale: float) -> Path:
    """Write a float32 MRC file, four times as wide as it is deep, whose planes are shifted runs of the same noise."""
    import mrcfile

    depth = round((VOLUME_BYTES * scale / 4 / 16) ** (1 / 3))
    side = round(math.sqrt(VOLUME_BYTES * scale / 4 / depth))
    path = folder / "volume.mrc"
    with mrcfile.new_mmap(path, (depth, side, side), mrc_mode=2) as mrc:
        mrc.voxel_size = 10
    noise = np.random.default_rng(0).standard_normal(side * side + depth, np.float32)
    with path.open("r+b") as file:
        file.seek(1024)
        for plane in range(depth):
            file.write(noise[plane : plane + side * side])
    return path


def simulate_slide(folder: Path, scale: float) -> Path:
    """Write an RGB TIFF whose JPEG tiles repeat, so that only a few have to be encoded."""
    import imagecodecs
    import tifffile

    side = round(SLIDE_SIDE * math.sqrt(scale))
    cells = np.random.default_rng(0).integers(120, 250, (61, TILE // 8, TILE // 8, 3), np.uint8)
    tiles = [imagecodecs.jpeg8_encode(tile, level=80) for tile in cells.repeat(8, axis=1).repeat(8, axis=2)]
    encoded = itertools.islice(itertools.cycle(tiles), math.ceil(side / TILE) ** 2)
    path = folder / "slide.tif"
    tifffile.imwrite(
        path, encoded, shape=(side, side, 3), dtype="u1", tile=(TILE, TILE), compression="jpeg", bigtiff=True
    )
    return path


def prepare(source: Path, mode: str, place: str) -> dict:
    """Return the seconds that preparing takes once any cluster is up, and the highest peak among its workers."""
    output = source.with_name("out.zarr")
    options = dict(MODES[mode])
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, output, ignore_errors=True)
        if place == "cluster":
            from distributed import Client, LocalCluster

            cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
            client = stack.enter_context(Client(stack.enter_context(cluster)))
            options["scheduler"] = cluster.scheduler_address
        started = time.perf_counter()
        pw.prepare(source, output, **options)
        seconds = time.perf_counter() - started
        peaks = client.run(process_figure, "status", "VmHWM").values() if place == "cluster" else [0]
    return {"seconds": seconds, "peak": 1024 * max(peaks)}


def measure(source: Path, mode: str, place: str) -> tuple[float, int]:
    """Return the seconds, and the highest peak of any process."""
    evict(source)
    run = time_apart(__file__, source, mode, place)
    return run["result"]["seconds"], max(run["peak"], run["result"]["peak"])


INPUTS = {"volume": simulate_volume, "slide": simulate_slide}


def main() -> None:
    if sys.argv[1:2] == ["--run"]:
        time_here(lambda: prepare(Path(sys.argv[2]), *sys.argv[3:]))
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the data is kept while it runs")
    parser.add_argument("--scale", type=float, default=1.0, help="the fraction of the full number of voxels")
    parser.add_argument("--modes", default="pyramid", help=f"any of {','.join(MODES)}")
    parser.add_argument("--inputs", default=",".join(INPUTS))
    arguments = parser.parse_args()

    runs: dict[str, list[tuple[float, int]]] = {}
    for name, fraction in itertools.product(arguments.inputs.split(","), (0.1, 1)):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            source = INPUTS[name](Path(folder).resolve(), arguments.scale * fraction)
            for mode, place in itertools.product(arguments.modes.split(","), ("threads", "cluster")):
                runs.setdefault(f"{name}, {mode}, {place}", []).append(measure(source, mode, place))

    rows = [[name, *(f"{seconds:.1f} s, {peak / 1e6:.0f} MB" for seconds, peak in pair)] for name, pair in runs.items()]
    print_table(["", "A tenth", "Whole"], rows)
    met = []
    for name, (tenth, whole) in runs.items():
        slower, larger = np.divide(whole, tenth)
        figure = f"{larger:.2f}× the memory, {slower:.1f}× the time"
        target = f"{MOST_MEMORY_RATIO}×, {MOST_TIME_RATIO}×"
        met.append(verdict(name, figure, target, larger <= MOST_MEMORY_RATIO and slower <= MOST_TIME_RATIO))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
