"""Patchwell beside its peers, on simulated data. Needs Linux, 16 GB of memory and 25 GB of disk.

Exits with 1 if a target is missed.
"""

import argparse
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from peers.processes import converting, starting
from peers.racing import race
from peers.reporting import report_converting, report_race, report_starting
from peers.rows import ROWS
from peers.s3 import serving


def main(keys: list[str], scratch: Path, without: list[str]) -> bool:
    os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", DO_NOT_TRACK="1", OMP_NUM_THREADS="1")
    verdicts = []
    with serving(scratch):
        for row in (ROWS[key] for key in keys if key in ROWS):
            readers = [reader for reader in row.readers if not any(word in reader.name for word in without)]
            row = replace(row, readers=readers)
            verdicts += report_race(row, race(row, scratch))
    del os.environ["OMP_NUM_THREADS"]
    verdicts += report_converting(converting(scratch)) if "convert" in keys else []
    verdicts += report_starting(starting(scratch)) if "start" in keys else []
    return all(verdicts)


if __name__ == "__main__":
    every = [*ROWS, "convert", "start"]
    parser = argparse.ArgumentParser("python -m peers", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"some of {', '.join(every)}; by default all")
    parser.add_argument("--scratch", type=Path, help="a folder that keeps the data for the next run")
    parser.add_argument("--without", nargs="+", default=[], metavar="WORD", help="leave out readers by their names")
    given = parser.parse_args()
    if unknown := set(given.rows) - set(every):
        parser.error(f"there is no row {min(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    with ExitStack() as stack:
        folder = given.scratch or Path(stack.enter_context(TemporaryDirectory(prefix="patchwell-bench-")))
        sys.exit(not main(given.rows or every, folder.resolve(), given.without))
