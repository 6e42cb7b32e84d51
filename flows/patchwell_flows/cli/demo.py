"""`patchwell demo`, which simulates tomograms, prepares them through the flow and streams from the result."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import patchwell as pw
from patchwell.core.messages import dimensions
from patchwell.fs.system.names import command_line
from patchwell_flows.cli.simulation import simulate_tomograms
from patchwell_flows.server.settings import isolated_environment

_TOMOGRAM_COUNT = 3
_SHAPE = (64, 192, 192)
_PATCH = 48


def run_demo(folder: Path, say: Callable[[str], None]) -> None:
    """Go through the whole job below `folder`, and tell of each step through `say`.

    Raises:
        PatchwellError: The folder can't be written, or the flow run failed.
    """
    raw = folder / "raw" / "simulated"
    output = folder / "prepared" / "simulated.zarr"

    say(f"1. Simulating {_TOMOGRAM_COUNT} tomograms in {raw}. They are spheres in noise, not real data.")
    try:
        picks = simulate_tomograms(raw, _TOMOGRAM_COUNT, _SHAPE)
    except OSError as error:
        raise pw.PatchwellError(f"{raw}: it can't be written ({error.strerror})") from error

    say("2. Running the Prefect flow prepare-dataset on a temporary local server, which is slow to start.\n")
    command = ["prepare", str(raw), str(output), "--points", str(picks), "--patch", str(_PATCH), "--prefect"]
    say(f"$ patchwell {command_line(command)}")
    _run_on_temporary_server(command)

    say("\n3. Streaming one epoch of patches around the particles.")
    _stream_an_epoch(output, say)


def _run_on_temporary_server(command: list[str]) -> None:
    """Run the command in a process that sees none of the user's Prefect settings."""
    with TemporaryDirectory(prefix="patchwell-prefect-", ignore_cleanup_errors=True) as home:
        environment = isolated_environment(Path(home))
        run = subprocess.run([sys.executable, "-m", "patchwell_flows", *command], env=environment, cwd=home)
    if run.returncode != 0:
        raise pw.PatchwellError("the demo's flow run failed")


def _stream_an_epoch(output: Path, say: Callable[[str], None]) -> None:
    patches = pw.open(output).patches(sampler="balanced", length=2048)
    first = next(patches.batches(16))["image"]
    say(f"  first batch: {dimensions(first.shape)} {first.dtype}, mean {first.mean():.2f}, std {first.std():.2f}")
    started = time.perf_counter()
    count = sum(len(batch["image"]) for batch in patches.batches(16))
    seconds = time.perf_counter() - started
    say(f"  {count:,} patches at {count / seconds:,.0f} a second")
