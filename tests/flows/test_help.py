"""What the command tells somebody who is new to it."""

from importlib import metadata

import numpy as np

from support.command import call_command
from support.inputs import write_npy


def test_help_has_headings_and_the_version_is_told():
    text = call_command("prepare", "--help").stdout
    in_order = ["Arguments:", "--dry-run", "--help", "Masks and paired images:", "--masks", "Folds:", "--group-by"]
    assert sorted(in_order, key=text.index) == in_order
    assert not any(line.endswith("...") for line in call_command("--help").stdout.splitlines()[1:])
    run = call_command("--version")
    assert (run.returncode, run.stdout) == (0, f"patchwell {metadata.version('patchwell')}\n")


def test_a_flags_glob_that_the_shell_expanded_is_named_as_the_cause(tmp_path):
    masks = [write_npy(tmp_path / f"masks/{name}.npy", np.eye(8, dtype=np.uint8)) for name in "ab"]
    run = call_command("prepare", "raw", "out", "--masks", *masks, cwd=tmp_path)
    assert run.returncode == 2
    assert "put that in quotes" in run.stderr
