"""Names come from users' files, and stay text wherever they are shown."""

import numpy as np
import pytest

import patchwell as pw
from support.inputs import write_npy
from support.processes import run_command
from support.systems import IS_WINDOWS

NAME = "\x1b[2J\u202egpj.a\nError: made up"
SHOWN = r"\x1b[2J\u202egpj.a"
if IS_WINDOWS:  # It allows no colon and no control character of ASCII in a name.
    NAME = "\x9b2J\u202egpj.a"
    SHOWN = r"\x9b2J\u202egpj.a"


def test_in_the_terminal_in_warnings_and_in_errors(tmp_path, caplog):
    write_npy(tmp_path / f"raw/{NAME}.npy", np.ones((8, 8)))
    dataset = pw.prepare(tmp_path / "raw", tmp_path / "out")
    assert dataset.ids == [NAME]
    with pytest.raises(pw.OptionError) as raised:
        dataset[0].read_mask()
    printed = run_command("info", tmp_path / "out").stdout
    for text in (caplog.text, str(raised.value), printed):
        assert SHOWN in text
        assert not {"\x1b", "\x9b", "\u202e"} & set(text)
    assert "\nError" not in caplog.text + printed
