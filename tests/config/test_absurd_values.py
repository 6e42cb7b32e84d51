"""What nobody could have meant is refused at once, by its cause."""

from functools import reduce

import numpy as np
import pytest

import patchwell as pw
from patchwell.config.recipes import read_recipe
from support.inputs import write_npy

DEEP = reduce(lambda inner, _: [inner], range(5000), [])
RECIPES = {
    "empty.toml": ("# nothing\n", "it is empty"),
    "empty.yaml": ("", "it is empty"),
    "deep.toml": ("patch = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
    "deep.yaml": ("patch: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
    "dotted.toml": ("a." * 50_000 + "a = 1", "nested too deeply"),
    "digits.toml": ("seed = " + "9" * 5000, "too large"),
    "large.yaml": ("#" * 1_000_001, "over 1 MB"),
    "escape.yaml": ('key: "\\U99999999"', "not valid YAML"),
    "zero.toml": ('masks = "a\\u0000"', "NUL"),
    "both.toml": ('source = "a"\n[[sources]]\nsource = "b"', "both `source` and `sources`"),
    "single.toml": ('[sources]\nsource = "b"', "double brackets"),
    "below.toml": ('[[sources]]\nsource = "b"\npatch = 8', "goes above the first"),
}
OPTIONS = {
    "deep": ({"patch": DEEP}, "patch: it is nested too deeply"),
    "side": ({"patch": 10**20}, "patch=.*less than or equal"),
    "digits": ({"seed": 10**5000}, "seed: the number is too large"),
    "range": ({"classes": range(10**30)}, "classes: it has over"),
    "array": ({"clip": np.broadcast_to(0, (10**5, 10**5))}, "clip: it has over"),
    "text": ({"spacing": "1" * 10**6}, "spacing: it has 1,000,000 characters"),
    "memory": ({"memory": "9" * 400 + "GB"}, "too large"),
    "time": ({"keep": "9" * 400 + "d"}, "too long"),
    "repeat": ({"group_by": "a{99999999999999999999}"}, "no regular expression"),
}


@pytest.mark.parametrize("name", RECIPES)
def test_an_absurd_recipe(tmp_path, name):
    text, cause = RECIPES[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(pw.OptionError, match=f"{name}: .*{cause}"):
        read_recipe(tmp_path / name)


@pytest.mark.parametrize("name", OPTIONS)
def test_an_absurd_option(tmp_path, name):
    options, cause = OPTIONS[name]
    source = write_npy(tmp_path / "a.npy", np.zeros((4, 4), np.uint8))
    with pytest.raises(pw.OptionError, match=cause):
        pw.prepare(source, tmp_path / "out", **options)


@pytest.mark.parametrize("place", [None, 3, b"a", "", "a\0", "a" * 5000, np.zeros((2, 2))], ids=lambda _: "")
def test_what_is_no_path(tmp_path, place):
    for call in (lambda: pw.prepare(place, tmp_path), lambda: pw.prepare(tmp_path, place), lambda: pw.verify(place)):
        with pytest.raises(pw.OptionError, match="must be a path or a URL"):
            call()
