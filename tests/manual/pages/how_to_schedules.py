"""The recipe. tests/integration/test_flow.py gives the page its server and its chat."""

from pathlib import Path

from patchwell.config.recipes import read_recipe


def write_inputs():
    """The page serves nothing, so it needs no files."""


def check(names):
    assert read_recipe(Path("tomograms.toml")).schedule == "10min"
