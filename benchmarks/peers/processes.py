"""The comparisons of whole processes: converting, and starting up."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from measuring import size_of, warm
from peers import data

_FIRST_BATCH = "import sys, patchwell as pw; next(pw.open(sys.argv[1]).patches(96).batches(16))"


@dataclass
class Timing:
    name: str
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    disk_bytes: int = 0


def _in_turn(commands: dict[str, list], rounds: int, output: Path) -> list[Timing]:
    """The first round is untimed: compiling happens once after installing."""
    timings = [Timing(name) for name in commands]
    for _ in range(rounds + 1):
        for timing, command in zip(timings, commands.values(), strict=True):
            os.sync()
            started = time.perf_counter()
            process = psutil.Popen(command, stdout=subprocess.DEVNULL, env={**os.environ, "PREFECT_API_URL": ""})
            timing.peak_bytes = _watch(process)
            os.sync()
            timing.seconds.append(time.perf_counter() - started)
            timing.disk_bytes = size_of(output)
            shutil.rmtree(output, ignore_errors=True)
    for timing in timings:
        del timing.seconds[0]
    return timings


def _watch(process: psutil.Popen) -> int:
    """Its peak resident size, as last seen before it ended."""
    peak = 0
    while process.poll() is None:
        _, found, rest = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")
        peak = 1024 * int(rest.split()[0]) if found else peak
        time.sleep(0.005)
    if process.returncode:
        raise SystemExit(f"{process.args} failed")
    return peak


def converting(scratch: Path) -> list[Timing]:
    source, output = data.tomograms(scratch), scratch / "converted"
    peer = [sys.executable, Path(__file__).with_name("converters.py")]
    warm(source)
    commands = {
        "Patchwell": [Path(sys.executable).with_name("patchwell"), "prepare", source, output],
        "dask.array + to_zarr": [*peer, "dask", source, output],
        "ngff-zarr": [*peer, "ngff-zarr", source, output],
        "cp and sync": ["cp", "-r", source, output],
    }
    return _in_turn(commands, 3, output)


def starting(scratch: Path) -> list[Timing]:
    warm(store := data.tomogram_store(scratch))
    commands = {
        "patchwell --help": [Path(sys.executable).with_name("patchwell"), "--help"],
        "import numpy": [sys.executable, "-c", "import numpy"],
        "the first batch": [sys.executable, "-c", _FIRST_BATCH, store],
    }
    return _in_turn(commands, 7, scratch / "nothing")
