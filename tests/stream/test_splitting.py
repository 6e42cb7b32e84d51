"""What `split` advises where there is nothing to split."""

import numpy as np
import pytest

import patchwell as pw
from support.inputs import write_npy


def test_the_advice_for_a_single_group_makes_a_split_possible(tmp_path):
    source = write_npy(tmp_path / "movie.npy", np.arange(320, dtype=np.uint8).reshape(5, 8, 8))
    with pytest.raises(pw.OptionError, match=r"one group.*group_by='\.\+'"):
        pw.prepare(source, tmp_path / "out", axes="tyx").split("train")
    dataset = pw.prepare(source, tmp_path / "out", group_by=".+")
    assert len(dataset.split("train")) == 4
    with pytest.raises(pw.OptionError, match="a single item can't be split"):
        dataset.select(dataset.ids[:1]).split("train")
