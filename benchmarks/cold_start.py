"""The first `prepare` and the first batch with an empty cache of machine code, beside the same with a full one.

Each job is a process of its own, timed from its start to its end, on simulated tomograms. Exits with 1 if a target is
missed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import print_table, verdict

# How many times its warm time each job may take.
_TARGETS = {"prepare": 4, "batch": 4, "nnunet": 8}
_SHAPE = (64, 192, 192)
_KERNELS_SHOWN = 12


def _prepare(folder: Path, output: Path) -> None:
    import patchwell as pw

    pw.prepare(folder / "raw", output, points=folder / "raw" / "picks.csv")


def _run_job(job: str, folder: Path) -> None:
    import patchwell as pw

    if job == "prepare":
        with TemporaryDirectory(dir=folder) as output:
            _prepare(folder, Path(output, "data.zarr"))
        return
    augment = "nnunet" if job == "nnunet" else None
    patches = pw.open(folder / "data.zarr").patches(48, sampler="balanced", augment=augment)
    # A batch this large takes nearly every step of the recipe, and so needs all of its kernels.
    next(patches.batches(32))


def _run_watched(job: str, folder: Path) -> None:
    """Print the seconds that each kernel took to compile, with all that it calls."""
    from numba.core import event

    with event.install_recorder("numba:compile") as recorder:
        _run_job(job, folder)
    seconds = Counter()
    starts = []
    for moment, happening in recorder.buffer:
        if happening.is_start:
            starts.append(moment)
            continue
        started = starts.pop()
        if not starts:
            seconds[happening.data["dispatcher"].__name__] += moment - started
    print(json.dumps(seconds))


def _time_job(job: str, folder: Path, cache: str) -> tuple[float, Counter]:
    command = [sys.executable, __file__, "--run", job, str(folder)]
    started = time.perf_counter()
    done = subprocess.run(command, env={**os.environ, "NUMBA_CACHE_DIR": cache}, check=True, stdout=subprocess.PIPE)
    return time.perf_counter() - started, Counter(json.loads(done.stdout))


def _measure(job: str, folder: Path, rounds: int) -> bool:
    """Times are the shortest of the rounds, since other work on a machine only ever adds time."""
    colds = []
    warms = []
    for _ in range(rounds):
        with TemporaryDirectory(dir=folder) as cache:
            colds.append(_time_job(job, folder, cache))
            warms.append(_time_job(job, folder, cache)[0])
    cold, kernels = min(colds, key=lambda run: run[0])
    warm = min(warms)
    rows = [[name, f"{seconds:.2f}"] for name, seconds in kernels.most_common(_KERNELS_SHOWN)]
    print_table([f"Kernel of {job}", "Seconds"], [*rows, [f"all {len(kernels)}", f"{kernels.total():.2f}"]])
    figure = f"{cold:.2f} s cold and {warm:.2f} s warm, {cold / warm:.1f}×"
    return verdict(job, figure, f"{_TARGETS[job]}× at most", cold / warm <= _TARGETS[job])


def main(jobs: list[str], folder: Path, rounds: int) -> bool:
    if not (folder / "data.zarr").exists():
        from patchwell_flows.cli.simulation import simulate_tomograms

        simulate_tomograms(folder / "raw", 3, _SHAPE)
        _prepare(folder, folder / "data.zarr")
    verdicts = [_measure(job, folder, rounds) for job in jobs]
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_TARGETS, default=list(_TARGETS), help="some of the jobs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", type=Path, help="a folder that keeps the data for the next run")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.run:
        _run_watched(given.run[0], Path(given.run[1]))
        sys.exit()
    sys.stdout.reconfigure(line_buffering=True)
    with TemporaryDirectory(prefix="patchwell-bench-") as scratch:
        sys.exit(not main(given.only, given.scratch or Path(scratch), given.rounds))
