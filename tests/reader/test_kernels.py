"""The reader's casts, its ways of placing a slab, and the ranges that it announces."""

import os

import ml_dtypes
import numpy as np
import pytest

import patchwell as pw
from patchwell.fs import system
from patchwell.reader.kernels.slabs import STREAMED_BYTES, round_into
from support.datasets import shard_files
from support.inputs import noise, prepare_array
from support.processes import run_python


def telling_floats():
    """Every sign, exponent and first ten bits of a fraction, each on a tie of either half type and on both sides."""
    heads = np.arange(2**19, dtype=np.uint32) << 13
    values = (heads[:, None] | np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF], np.uint32)).ravel()
    is_nan = np.isnan(values.view(np.float32))
    values[is_nan] |= 2**22  # Processors differ in what they make of signalling NaNs.
    return values.view(np.float32)


def assert_rounds_as_astype(values, dtype):
    out = np.empty(values.shape, dtype)
    round_into(values, out)
    with np.errstate(over="ignore", invalid="ignore"):
        np.testing.assert_array_equal(out.view(np.uint16), values.astype(dtype).view(np.uint16))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rounding_is_numpys_to_the_bit(dtype):
    assert_rounds_as_astype(telling_floats(), dtype)


def test_a_processor_without_instructions_for_float16_rounds_alike(tmp_path):
    np.save(tmp_path / "values.npy", telling_floats())
    script = """
import sys, numpy as np
from patchwell.reader.kernels.slabs import round_into
values = np.load(sys.argv[1])
out = np.empty(values.shape, np.float16)
round_into(values, out)
print(np.array_equal(out.view(np.uint16), values.astype(np.float16).view(np.uint16)))
"""
    generic = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    assert run_python("-c", script, tmp_path / "values.npy", env=generic).stdout == "True\n"


def test_a_streamed_run_of_any_length_and_alignment_is_written_exactly(rng):
    batch = np.zeros(STREAMED_BYTES // 2, np.float16)
    for first in range(33):
        for length in (0, 1, 7, 8, 9, 31, 32, 33, 64, 100):
            values = noise(rng, length)
            batch[:200] = 0
            round_into(values, batch[first : first + length])
            np.testing.assert_array_equal(batch[:200], np.pad(values.astype(np.float16), (first, 200 - first - length)))


def test_every_stored_float16_is_read_as_its_value(tmp_path):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(4, 128, 128)
    item = prepare_array(tmp_path, values, dtype="keep")[0]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(item.read()[0], values.astype(np.float32))


def test_the_announced_ranges_hold_the_chunks_of_a_box_and_no_others(tmp_path, monkeypatch):
    # Each chunk holds its own number.
    numbers = np.arange(2 * 3 * 4 * 3, dtype=np.uint16).reshape(2, 3, 4, 3)
    values = np.kron(numbers, np.ones((1, 16, 16, 64), np.uint16))
    prepare_array(tmp_path, values, "czyx", dtype="keep")
    announced = []
    # In place of the system's call, which lists the ranges only on Linux.
    monkeypatch.setattr(system, "announce_reads", lambda list_ranges: announced.append(list_ranges()))
    item = pw.open(tmp_path / "out.zarr")[0]
    item.read((20, -5, 70), (40, 30, 200))
    (shard,) = shard_files(item)
    content = shard.read_bytes()
    read = np.concatenate([np.frombuffer(content[start:][:length], np.uint16) for _, start, length in announced[0]])
    np.testing.assert_array_equal(read[:: 16 * 16 * 64], numbers[:, 1:, :2, 1:].ravel())
    assert len(announced[0]) == numbers[:, 1:, :2, 0].size
