"""The share of its time that a training loop waits for data, with Patchwell and with its peers, on simulated data.

The loop's step is a fixed sleep, as on a GPU, and two cores feed it: Patchwell with two threads, and a peer in a torch
`DataLoader` with two workers. Needs Linux and 6 GB of memory. Exits with 1 if the loop waits less with a peer.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from augmenting.rows import ROWS, Peer, Row
from measuring import print_table, verdict, warm

_ROWS = ["warp128", "nnunet128", "photo"]
_STEP_SECONDS = (0.025, 0.1)
_CORES = 2
_PATCHWELL = "Patchwell"
# More than a loader holds ready, so that what it made beforehand isn't counted.
_UNTIMED_STEPS = 6
_LONGEST_EPOCH = 100_000
# Shares that are this close count as level.
_SLACK = 0.01


def _peer_batches(row: Row, peer: Peer, scratch: Path) -> Iterator[dict]:
    from torch.utils.data import DataLoader, IterableDataset

    class Samples(IterableDataset):
        def __iter__(self) -> Iterator[dict]:
            samples = peer.open(scratch, row.side)
            if row.augment != "photo":
                return samples
            # These peers write every sample into one array.
            return ({"image": sample["image"].copy()} for sample in samples)

    return iter(DataLoader(Samples(), row.batch, num_workers=_CORES, multiprocessing_context="fork"))


def _waiting_share(batches: Iterator[dict], step_seconds: float, seconds: float) -> float:
    for _ in range(_UNTIMED_STEPS):
        next(batches)
        time.sleep(step_seconds)
    waited = 0.0
    started = time.perf_counter()
    while time.perf_counter() - started < seconds:
        asked = time.perf_counter()
        batch = next(batches)
        waited += time.perf_counter() - asked
        time.sleep(step_seconds)
        del batch  # A model would have held it for the whole step.
    return waited / (time.perf_counter() - started)


def _train(row: Row, name: str, scratch: Path, seconds: float) -> list[float]:
    """The share for each length of step, in this process."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-_CORES:])
    if name == _PATCHWELL:
        # Some steps are rare, and their kernels mustn't be compiled while the clock runs.
        for _ in row.patches(scratch, row.steps).batches(row.batch, threads=_CORES):
            pass
        batches = row.patches(scratch, _LONGEST_EPOCH).batches(row.batch, threads=_CORES)
    else:
        batches = _peer_batches(row, next(peer for peer in row.peers if peer.name == name), scratch)
    return [_waiting_share(batches, step_seconds, seconds) for step_seconds in _STEP_SECONDS]


def _train_apart(row: Row, name: str, scratch: Path, seconds: float) -> list[float]:
    arguments = ["--run", name, "--only", row.key, "--scratch", str(scratch), "--seconds", str(seconds)]
    done = subprocess.run([sys.executable, "-m", "augmenting.training", *arguments], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


def _report(row: Row, scratch: Path, seconds: float) -> list[bool]:
    print(f"\n### {row.title}, in batches of {row.batch}\n")
    warm(row.store(scratch))
    names = [_PATCHWELL, *(peer.name for peer in row.peers)]
    shares = {name: _train_apart(row, name, scratch, seconds) for name in names}
    steps = [f"{1000 * step_seconds:g} ms" for step_seconds in _STEP_SECONDS]
    cells = [[name, *(f"{share:.1%}" for share in own)] for name, own in shares.items()]
    print_table(["Contender", *(f"Waiting, with a step of {step}" for step in steps)], cells)

    verdicts = []
    for step, (ours, *theirs) in zip(steps, zip(*shares.values(), strict=True), strict=True):
        target = f"no more than the best peer's {min(theirs):.1%}"
        verdicts.append(verdict(f"{row.key}, {step}", f"{ours:.1%}", target, ours <= min(theirs) + _SLACK))
    return verdicts


def main(keys: list[str], scratch: Path, seconds: float) -> bool:
    os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", DO_NOT_TRACK="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    verdicts = [met for key in keys for met in _report(ROWS[key], scratch, seconds)]
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m augmenting.training", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=_ROWS, help=f"default: {', '.join(_ROWS)}")
    parser.add_argument("--seconds", type=float, default=3, help="how long each loop is timed")
    parser.add_argument("--scratch", type=Path, help="a folder that keeps the data for the next run")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.run:
        print(json.dumps(_train(ROWS[given.only[0]], given.run, given.scratch, given.seconds)))
        sys.exit()
    if len(os.sched_getaffinity(0)) < _CORES:
        parser.error("it takes two cores")
    sys.stdout.reconfigure(line_buffering=True)
    with TemporaryDirectory(prefix="patchwell-bench-") as scratch:
        sys.exit(not main(given.only, (given.scratch or Path(scratch)).resolve(), given.seconds))
