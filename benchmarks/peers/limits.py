"""Where Patchwell's time goes in the rows that miss their targets, on simulated data. Needs Linux."""

import argparse
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import mrcfile
import numpy as np

import patchwell as pw
from measuring import print_table, run_patchwell, warm
from patchwell.reader import read_requests
from patchwell.reader.kernels import chunks
from peers.rows import ROWS, Row

_ROWS = ["warm64", "warm96", "float16-64", "float16-96", "stack", "zstd"]
_ROUNDS = 7
_spent = Counter()


def _timed(name: str, kernel: Callable) -> Callable:
    def call(*arguments: object) -> object:
        started = time.perf_counter()
        result = kernel(*arguments)
        _spent[name] += time.perf_counter() - started
        return result

    return call


def _microseconds(row: Row, scratch: Path) -> list[str]:
    """Of a sample: in all, in the gathering kernel, in libzstd, and in the rest."""
    work = row.work
    warm(store := work.store(scratch))
    stream = work.stream(pw.open(store))
    rounds = []
    # The first pass over the epochs compiles, and brings the pages into the mapping.
    for epoch in [*range(_ROUNDS)] * 2:
        _spent.clear()
        started = time.perf_counter()
        for _ in stream(epoch):
            pass
        whole = time.perf_counter() - started
        rounds.append([whole, _spent["gather"], _spent["zstd"], whole - _spent.total()])
    return [f"{1e6 * median(column) / work.batch / work.steps:,.0f}" for column in zip(*rounds[_ROUNDS:], strict=True)]


def _start_up_seconds(scratch: Path) -> float:
    """The time of the command on so small a volume that only importing and loading kernels count."""
    source, output = scratch / "tiny.mrc", scratch / "tiny.zarr"
    mrcfile.write(source, np.random.default_rng(0).standard_normal((16, 16, 16), np.float32), overwrite=True)
    seconds = []
    for _ in range(_ROUNDS):
        seconds.append(run_patchwell("prepare", source, output).seconds)
        shutil.rmtree(output)
    return median(seconds)


def main(scratch: Path) -> None:
    print(f"patchwell prepare of one 16³ volume takes {_start_up_seconds(scratch):.2f} s.\n")
    for key in _ROWS:  # Any that is missing is made while both cores are free.
        ROWS[key].work.store(scratch)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    read_requests.gather = _timed("gather", read_requests.gather)
    chunks._decompress = _timed("zstd", chunks._decompress)
    cells = [[ROWS[key].title, *_microseconds(ROWS[key], scratch)] for key in _ROWS]
    print_table(["Work", "µs a sample", "Gathering", "libzstd", "The rest"], cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m peers.limits", description=__doc__)
    parser.add_argument("--scratch", type=Path, help="a folder that keeps the data for the next run")
    given = parser.parse_args()
    with TemporaryDirectory(prefix="patchwell-bench-") as folder:
        main((given.scratch or Path(folder)).resolve())
