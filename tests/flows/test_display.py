"""The code that `patchwell prepare` suggests."""

import textwrap

import numpy as np
import pytest

from support.command import call_command
from support.inputs import write_picture


@pytest.mark.parametrize(
    ("shapes", "options", "call"),
    [
        ([(28, 28), (28, 28)], ["--labels", "folders"], "images(28)"),
        ([(200, 1300), (260, 240)], ["--labels", "folders"], "images(224)"),
        ([(16, 10_001), (16, 16)], ["--labels", "folders", "--patch", "16"], "patches(16)"),
        ([(28, 28), (28, 28)], ["--patch", "16"], "patches(16)"),
    ],
    ids=["small photos", "photos of several shapes", "slides", "no labels"],
)
def test_labelled_photos_are_streamed_whole(tmp_path, rng, shapes, options, call):
    for name, shape in zip(["cat", "dog"], shapes, strict=True):
        write_picture(tmp_path / "raw" / name / "1.png", rng.integers(256, size=shape, dtype=np.uint8))
    run = call_command("prepare", tmp_path / "raw", tmp_path / "out", *options)
    code = textwrap.dedent(run.stdout.split("Stream it:")[1])
    assert f").{call}\n" in code
    variables = {}
    exec(code, variables)
    assert ("label" in variables["batch"]) == ("--labels" in options)
