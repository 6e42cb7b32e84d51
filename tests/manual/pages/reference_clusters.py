"""The script for SLURM can only be compiled."""

from pathlib import Path


def write_inputs():
    """Nothing is run, so the page needs no files."""


def check(names):
    compile(Path("prepare_on_slurm.py").read_text(), "prepare_on_slurm.py", "exec")
