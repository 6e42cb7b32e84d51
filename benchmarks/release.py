"""Timing `prepare` in this checkout and in the first release, which is taken from git's history."""

import json
import os
import subprocess
import sys
import tarfile
import time
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

COMMIT = "88eccb5"
CHECKOUT = Path(__file__).resolve().parents[1]


def unpack_release(folder: Path) -> Path:
    """Return a folder that holds the release's code as `CHECKOUT` holds today's."""
    archive = subprocess.run(["git", "archive", COMMIT, "pipeline"], cwd=CHECKOUT, check=True, stdout=subprocess.PIPE)
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(folder / "release", filter="data")
    return folder / "release"


def time_prepare(code: Path, source: Path, output: Path, cores: int | None = None, **options: object) -> float:
    """Return the seconds of one call with that code, in a process that has loaded its modules and kernels."""
    command = [sys.executable, __file__, json.dumps([str(source), str(output), cores, options])]
    environment = {**os.environ, "PYTHONPATH": str(code / "pipeline")}
    return float(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def _time_here(source: str, output: str, cores: int | None, options: dict) -> float:
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import numpy as np

    import patchwell as pw

    with TemporaryDirectory(dir=Path(output).parent) as folder:
        np.save(Path(folder, "few.npy"), np.random.default_rng(0).standard_normal((10, 64, 64)))
        pw.prepare(Path(folder, "few.npy"), Path(folder, "few.zarr"), axes="nyx")
    started = time.perf_counter()
    pw.prepare(source, output, **options)
    return time.perf_counter() - started


if __name__ == "__main__":
    print(_time_here(*json.loads(sys.argv[1])))
