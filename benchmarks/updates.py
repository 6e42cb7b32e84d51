"""What a scheduled run costs: with nothing to do, and with one tomogram added to a hundred. All data is simulated.

A rerun on many small files is also compared with the first release's.
Needs Linux, git and 3 GB of free disk. Exits with 1 if a target is missed.
"""

import argparse
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import mrcfile
import numpy as np

import patchwell as pw
from measuring import run_patchwell, size_of, verdict
from release import CHECKOUT, time_prepare, unpack_release
from stacks import write_files

MANY = 100
SHAPE = (64, 256, 256)
ROUNDS = 3
# Headers, records, tables and the shards' indexes are read, in buffers of some kilobytes.
MOST_READ_SHARE = 0.01
SLACK = 1.5
FILES = 20_000
RERUN_GAIN = 3


@dataclass(frozen=True)
class Reading:
    seconds: float
    read_bytes: int


def write_tomogram(folder: Path, number: int) -> Path:
    folder.mkdir(exist_ok=True)
    values = np.random.default_rng(number).standard_normal(SHAPE, np.float32)
    mrcfile.write(path := folder / f"TS_{number:03}.mrc", values, voxel_size=10)
    return path


def bytes_read() -> int:
    """By system calls, cached or not. Sources are never mapped."""
    return int(Path("/proc/self/io").read_text().split("rchar:")[1].split()[0])


def prepare_here(source: Path, output: Path) -> Reading:
    started, before = time.perf_counter(), bytes_read()
    pw.prepare(source, output)
    return Reading(time.perf_counter() - started, bytes_read() - before)


def beside_release(folder: Path, rounds: int) -> bool:
    """Rerun on many images and masks: as usual, and without the last run's record, as after a change to one."""
    release, raw, output = unpack_release(folder), folder / "small", folder / "small.zarr"
    write_files(raw, FILES, 16)
    masks = folder / "masks"
    masks.mkdir()
    for image in raw.iterdir():
        np.save(masks / image.name, np.eye(16, dtype=np.uint8))
    time_prepare(release, raw, output, masks=str(masks))
    before, planning, unchanged = [], [], []
    for _ in range(rounds):
        shutil.rmtree(output / "last_run", ignore_errors=True)
        before.append(time_prepare(release, raw, output))
        planning.append(time_prepare(CHECKOUT, raw, output))
        unchanged.append(time_prepare(CHECKOUT, raw, output))
    gain = min(before) / min(unchanged)
    figure = (
        f"{min(unchanged):.2f} s against {min(before):.2f} s, {gain:.1f}×; "
        f"{min(before) / min(planning):.1f}× if it has to read every header"
    )
    name = f"a rerun on {FILES:,} images with masks, beside the release"
    return verdict(name, figure, f"{RERUN_GAIN}×", gain >= RERUN_GAIN)


def measure(folder: Path) -> list[bool]:
    raw, output = folder / "raw", folder / "many.zarr"
    for number in range(MANY):
        write_tomogram(raw, number)
    # Also compiles the kernels and loads every module, so that what follows counts the data's bytes alone.
    first = prepare_here(raw, output)
    print(f"{MANY} tomograms, {size_of(raw) / 1e9:.1f} GB: {first.seconds:.1f} s", flush=True)

    version, idle = pw.open(output).version, prepare_here(raw, output)
    share, is_same = idle.read_bytes / size_of(raw), pw.open(output).version == version
    figure = f"{idle.read_bytes / 1e6:.1f} MB in {idle.seconds:.2f} s, {share:.2%} of the sources"
    verdicts = [
        verdict("nothing to do, bytes read", figure, "under one tomogram, 1%", share < MOST_READ_SHARE),
        verdict("nothing to do, versions published", str(int(not is_same)), "0", is_same),
    ]

    # The command, with its start-up. The shortest of a few rounds, since other work only ever adds time.
    alone, added = [], []
    for number in range(MANY, MANY + ROUNDS):
        one = write_tomogram(raw, number)
        alone.append(run_patchwell("prepare", one, folder / "one.zarr").seconds)
        added.append(run_patchwell("prepare", raw, output).seconds)
        shutil.rmtree(folder / "one.zarr")
    ratio = min(added) / min(alone)
    figure = f"{min(added):.2f} s against {min(alone):.2f} s for that tomogram alone, {ratio:.2f}×"
    return [*verdicts, verdict(f"adding one to {MANY}", figure, f"{SLACK}× at most", ratio <= SLACK)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="where the data goes; by default the system's temporary folder")
    parser.add_argument("--quick", action="store_true", help="only the comparison with the release, in one round")
    arguments = parser.parse_args()
    with TemporaryDirectory(dir=arguments.scratch) as scratch:
        met = [beside_release(Path(scratch), rounds=1 if arguments.quick else ROUNDS)]
        if not arguments.quick:
            met += measure(Path(scratch))
    sys.exit(not all(met))
