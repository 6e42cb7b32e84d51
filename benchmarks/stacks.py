"""Many small images: peak memory, the number of files, opening, the report, and how time grows. All data is simulated.

The speed is also compared with the first release's. Needs Linux, git and 25 GB of free disk, or 2 GB with `--quick`.
Exits with 1 if a target is missed.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from measuring import Run, evict, files_in, run_patchwell, size_of, verdict
from release import CHECKOUT, time_prepare, unpack_release

MANY = 300_000
MEMORY = 10**9
MOST_FILES = 2000
ROUNDS = 2
# Ten times the items may take this much more than ten times as long.
SLACK = 1.2
# For the comparison with the release: how many images, and how many times its speed is the target.
COMPARED = {"stack": (30_000, 5), "files": (10_000, 2)}
OPENING = """
import pathlib, sys, time
import patchwell as pw
opening = pw.open  # Loads NumPy and numba, which is no part of opening.
started = time.perf_counter()
len(opening(sys.argv[1]))
print(time.perf_counter() - started, pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def write_stack(path: Path, count: int, side: int) -> None:
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (count, side, side)}
        np.lib.format.write_array_header_1_0(file, header)
        for first in range(0, count, 100):
            file.write(random.standard_normal((min(100, count - first), side, side)).data)


def write_files(folder: Path, count: int, side: int) -> None:
    random = np.random.default_rng(0)
    folder.mkdir()
    for number in range(count):
        np.save(folder / f"image_{number:06}.npy", random.standard_normal((side, side)))


def convert(folder: Path, kind: str, count: int, side: int) -> tuple[Run, Path]:
    """The shortest time and the highest peak of a few rounds: other work on a machine only ever adds time."""
    source, output = folder / ("stack.npy" if kind == "stack" else "files"), folder / f"{kind}-{count}-{side}.zarr"
    (write_stack if kind == "stack" else write_files)(source, count, side)
    runs = []
    for _ in range(ROUNDS):
        shutil.rmtree(output, ignore_errors=True)
        evict(source)  # Else a small source would come from memory, and a large one from the disk.
        runs.append(run_patchwell("prepare", source, output, *(["--axes", "nyx"] if kind == "stack" else [])))
    run = Run(min(one.seconds for one in runs), max(one.peak_bytes for one in runs))
    source.unlink() if kind == "stack" else shutil.rmtree(source)
    print(
        f"{kind}, {count:,} of {side}×{side}: {' and '.join(f'{one.seconds:.1f}' for one in runs)} s, "
        f"peak {run.peak_bytes / 1e6:.0f} MB, {size_of(output) / 1e9:.2f} GB in {len(files_in(output))} files",
        flush=True,
    )
    return run, output


def open_cost(dataset: Path) -> Run:
    done = subprocess.run([sys.executable, "-c", OPENING, dataset], check=True, capture_output=True, text=True)
    seconds, kilobytes = done.stdout.split()
    return Run(float(seconds), 1024 * int(kilobytes))


def reporting(tiny: Path, large: Path, file: Path) -> bool:
    # The first compiles.
    _, (few, few_bytes), (many, many_bytes) = (
        (run_patchwell("report", dataset, "-o", file), file.stat().st_size) for dataset in (tiny, tiny, large)
    )
    slower, larger = many.seconds / few.seconds, many_bytes / few_bytes
    figure = (
        f"{many.seconds:.1f} s, {many_bytes / 1e3:.0f} kB, peak {many.peak_bytes / 1e6:.0f} MB: "
        f"{slower:.1f}× the time and {larger:.1f}× the size for 10 items"
    )
    return verdict(f"the report on {MANY:,}", figure, "5× and 2× at most", slower <= 5 and larger <= 2)


def beside_release(folder: Path, rounds: int) -> list[bool]:
    """The contenders take turns on a source that is in the page cache, and the shortest time of each counts."""
    contenders = {"release": (unpack_release(folder), 2), "one core": (CHECKOUT, 1), "two cores": (CHECKOUT, 2)}
    output = folder / "compared.zarr"
    verdicts = []
    for kind, (count, target) in COMPARED.items():
        source = folder / ("stack.npy" if kind == "stack" else "files")
        (write_stack if kind == "stack" else write_files)(source, count, 64)
        options = {"axes": "nyx"} if kind == "stack" else {}
        seconds = dict.fromkeys(contenders, float("inf"))
        for _ in range(rounds):
            for name, (code, cores) in contenders.items():
                os.sync()
                seconds[name] = min(seconds[name], time_prepare(code, source, output, cores, **options))
                shutil.rmtree(output)
        source.unlink() if kind == "stack" else shutil.rmtree(source)
        release, one, two = (1e6 * taken / count for taken in seconds.values())
        figure = f"{two:.0f} µs an image against {release:.0f}, {release / two:.1f}×; on one core {release / one:.1f}×"
        verdicts.append(verdict(f"{kind}, beside the release", figure, f"{target}×", release / two >= target))
        if kind == "stack":
            verdicts.append(verdict("stack, two cores beside one", f"{one / two:.2f}×", "faster", two < one))
    return verdicts


def measure(folder: Path) -> list[bool]:
    # Compiles the kernels too, so that no later run pays for that.
    _, tiny = convert(folder, "stack", 10, 64)
    start_up, verdicts = convert(folder, "stack", 11, 64)[0].seconds, []
    cases = [(kind, count, 64) for kind in ("stack", "files") for count in (MANY // 10, MANY)]
    runs = {case: convert(folder, *case) for case in [*cases, ("stack", MANY // 10, 256)]}
    for (kind, count, side), (run, output) in runs.items():
        name, files = f"{kind}, {count:,} of {side}×{side}", len(files_in(output))
        figure = f"{run.peak_bytes / 1e6:.0f} MB, {files} files"
        verdicts.append(verdict(name, figure, "1 GB, 2,000 files", run.peak_bytes < MEMORY and files < MOST_FILES))
    for kind in ("stack", "files"):
        few, many = (runs[kind, count, 64][0].seconds - start_up for count in (MANY // 10, MANY))
        name = f"{kind}, time for ten times the items, without start-up"
        verdicts.append(verdict(name, f"{many / few:.1f}×", f"{10 * SLACK:.0f}× at most", many / few < 10 * SLACK))
    small, large = open_cost(tiny), open_cost(runs["stack", MANY, 64][1])
    more = large.peak_bytes - small.peak_bytes
    figure = f"{large.seconds * 1e3:.0f} ms, {more / 1e6:.0f} MB more than for 10 items"
    verdicts.append(verdict(f"pw.open of {MANY:,}", figure, "1 s, 100 MB", large.seconds < 1 and more < 10**8))
    return [*verdicts, reporting(tiny, runs["stack", MANY, 64][1], folder / "report.html")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="where the data goes; by default the system's temporary folder")
    parser.add_argument("--quick", action="store_true", help="only the comparison with the release, in one round")
    arguments = parser.parse_args()
    with TemporaryDirectory(dir=arguments.scratch) as scratch:
        met = beside_release(Path(scratch), rounds=1 if arguments.quick else 3)
        if not arguments.quick:
            met += measure(Path(scratch))
    sys.exit(not all(met))
