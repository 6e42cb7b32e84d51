"""Compressed and remote chunks against NumPy, and against shards that lie."""

import fsspec
import google_crc32c
import numpy as np
import pytest
from numcodecs.zstd import Zstd

import patchwell as pw
from patchwell.reader import decoding
from patchwell.reader.kernels import chunks
from support.datasets import crop, shard_files
from support.inputs import prepare_array


def whole_numbers(rng, shape):
    return rng.integers(-500, 500, shape, np.int16)


@pytest.fixture
def decompressed(monkeypatch):
    """How many chunks each compiled call decompressed."""
    counts = []
    decompress = chunks.decompress
    monkeypatch.setattr(chunks, "decompress", lambda table: counts.append(len(table)) or decompress(table))
    return counts


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_boxes_across_shards_and_edges_from_a_disk_from_memory_and_from_the_cache(
    tmp_path, rng, small_shards, monkeypatch, compression
):
    monkeypatch.setattr("patchwell.conversion.planning.items._MOST_PACKED_VALUES", 0)
    monkeypatch.setattr(decoding, "_MOST_BYTES_OF_GROUP", 2**15)
    values = whole_numbers(rng, (2, 37, 50, 140))
    local = prepare_array(tmp_path, values, "czyx", compression=compression)
    assert len(shard_files(local[0])) > 1
    url = f"memory://{tmp_path.name}/out"
    fsspec.filesystem("memory").put(str(tmp_path / "out.zarr"), url, recursive=True)
    for dataset in (local, pw.open(url, cache_size=0), pw.open(url, cache=tmp_path / "cache")):
        for _ in range(20):
            origin = tuple(rng.integers(-20, values.shape[1:]).tolist())
            size = tuple(rng.integers(1, 70, 3).tolist())
            np.testing.assert_array_equal(dataset[0].read(origin, size), crop(values, origin, size))
        bag = dataset.bags(24, stride=20, normalize=None)[0]
        expected = [crop(values, origin, (24, 24, 24)) for origin in bag.origins]
        np.testing.assert_array_equal(next(bag.chunks(len(bag))), expected)


def test_only_the_touched_chunks_are_decompressed_and_each_once(tmp_path, rng, decompressed):
    dataset = prepare_array(tmp_path, whole_numbers(rng, (32, 48, 128)), compression="zstd")
    bag = dataset.bags(16, stride=8, normalize=None)[0]
    decompressed.clear()
    dataset[0].read((0, 15, 64), (16, 2, 64))
    next(bag.chunks(len(bag)))
    assert decompressed == [2, 12]


@pytest.mark.parametrize(
    ("lie", "cause"),
    [
        (lambda length: (0, length - 1), "zstd says"),
        (lambda length: (1, length - 1), "zstd says"),
        (lambda length: (0, length + 1), "whole chunk"),
        (lambda length: (2**63 - 1, length), "whole chunk"),
        (lambda length: (2**64 - 1, 2**64 - 1), "whole chunk"),
        (lambda length: (0, 0), "whole chunk"),
    ],
)
def test_a_lying_index_with_a_right_checksum_is_an_error(tmp_path, rng, lie, cause):
    (shard,) = shard_files(prepare_array(tmp_path, whole_numbers(rng, (16, 16, 64)), compression="zstd")[0])
    frame = shard.read_bytes()[:-20]
    index = np.array(lie(len(frame)), "<u8").tobytes()
    shard.write_bytes(frame + index + google_crc32c.value(index).to_bytes(4, "little"))
    with pytest.raises(pw.DatasetError, match=f"it is damaged .*{cause}"):
        pw.open(tmp_path / "out.zarr")[0].read()


@pytest.mark.parametrize(("length", "cause"), [(99, "shorter"), (100, None), (101, "too small")])
def test_a_frame_must_fill_its_chunk_exactly(length, cause):
    frame = np.frombuffer(Zstd().encode(b"a" * length), np.uint8)
    out = np.zeros(200, np.uint8)
    failure = chunks.decompress(np.array([[-1, frame.ctypes.data, len(frame), out.ctypes.data, 100]]))
    if cause is None:
        assert (failure, out[:100].tobytes()) == (None, b"a" * 100)
    else:
        assert cause in failure[1]
    assert not out[100:].any()
