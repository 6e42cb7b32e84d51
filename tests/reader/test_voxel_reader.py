"""The fast path against zarr-python, and against shards that lie."""

import mmap
import os
from pathlib import Path
from tempfile import TemporaryFile

import google_crc32c
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import patchwell as pw
from patchwell.reader.cache import ShardCache
from patchwell.reader.kernels.filling import filler_for
from patchwell.reader.kernels.gather import READ_REQUEST, gather
from patchwell.reader.kernels.slabs import STREAMED_BYTES, destination_of
from patchwell.reader.output_buffer import OutputBuffer
from patchwell.store.records import read_record, write_record
from support.datasets import crop, shard_files, through_zarr
from support.inputs import noise, prepare_array
from support.processes import run_python
from support.systems import changes_open_files, not_on_windows


# Each type compiles the kernels again, so the wide integers, which other tests don't need, are in the integration tier.
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "f2", "f4", "f8"])
@settings(max_examples=12)
@given(data=st.data())
def test_any_box_reads_as_through_zarr(tmp_path_factory, small_shards, dtype, data):
    check_any_box(tmp_path_factory.mktemp("any"), dtype, data)


def check_any_box(folder, dtype, data):
    shape = data.draw(st.tuples(st.integers(1, 40), st.integers(1, 70), st.integers(1, 140)), label="shape")
    channels = data.draw(st.integers(1, 3), label="channels")
    stored = data.draw(st.sampled_from(["keep", "auto"]), label="stored")
    rng = np.random.default_rng(shape)
    if dtype[0] == "f":
        values = (rng.standard_normal((channels, *shape)) * 10.0 ** rng.integers(-5, 3)).astype(dtype)
    else:
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (channels, *shape), dtype, endpoint=True)
    dataset = prepare_array(folder, values, "czyx", dtype=stored)
    unmapped = pw.open(folder / "out.zarr", io="read")[0]
    item, expected = dataset[0], through_zarr(dataset[0])
    if stored == "keep":
        np.testing.assert_array_equal(expected.ravel(), values.astype(np.float64).ravel())
    np.testing.assert_array_equal(item.read(), expected.astype(np.float32))

    for _ in range(6):
        origin = data.draw(st.tuples(*(st.integers(-20, side + 3) for side in item.shape)), label="origin")
        size = data.draw(st.tuples(*(st.integers(1, side + 20) for side in item.shape)), label="size")
        for opened in (item, unmapped):
            np.testing.assert_array_equal(opened.read(origin, size), crop(expected.astype(np.float32), origin, size))

    sample = dataset.patches(size, normalize="item")[0]
    mean, std = (figure.reshape(-1, *[1] * len(size)) for figure in (item.stats.mean, item.stats.std))
    normalised = (expected - mean) / np.where(std > 0, std, 1)
    np.testing.assert_allclose(sample["image"], crop(normalised, sample["origin"], size), atol=1e-5)


POISON = 65535
CHUNK = (2, 3, 8)
CHUNK_BYTES = 2 * 48
entries = st.one_of(
    st.integers(0, 9 * CHUNK_BYTES),
    st.integers(0, 9).map(lambda chunks: chunks * CHUNK_BYTES),
    st.integers(2**63 - 200, 2**63 + 200),
    st.integers(2**64 - 200, 2**64 - 1),
    st.integers(0, 2**64 - 1),
)
sides = st.tuples(*[st.integers(1, 20)] * 3)


@settings(max_examples=400)
@given(
    lies=st.lists(st.tuples(st.integers(0, 15), entries), max_size=3),
    held=st.sampled_from([8 * 48, 8 * 48 - 1, 47, 0]),
    extent=st.one_of(st.just((4, 6, 16)), sides),
    origin=st.tuples(*[st.integers(-4, 6)] * 3),
    size=sides,
    sparse=st.booleans(),
)
def test_the_kernel_stays_within_the_shard_whatever_its_index_says(lies, held, extent, origin, size, sparse):
    index = np.array([[number * CHUNK_BYTES, CHUNK_BYTES] for number in range(8)], np.uint64).ravel()
    for position, entry in lies:
        index[position] = entry
    surroundings = np.full(held + 20_000, POISON, np.uint16)
    values = surroundings[10_000 : 10_000 + held]
    values[:] = np.arange(1, held + 1)
    conversion = filler_for(np.dtype("u2"), np.dtype("f8")), np.array([[[[0.0, 1.0, 0.0]]]]), (-np.inf, np.inf), 0
    results = []
    strides = OutputBuffer.on(np.empty((1, *size)), 1, size).strides
    with TemporaryFile() as file:
        file.write(surroundings[10_000:].tobytes())
        length = file.seek(0, os.SEEK_END)
        for address in (values.ctypes.data, 0):
            shard = (address, file.fileno(), length, values.nbytes, index.ctypes.data, 8)
            requests = np.array([(*shard, 0, 1, 1, sparse, 0, CHUNK, (4, 6, 16), 0, extent, size)], READ_REQUEST)
            guarded = np.full(np.prod(size) + 2000, -1, np.float32)
            out = guarded[1000:-1000]
            finished = gather(requests, *conversion, np.array([origin]), strides, destination_of(out)) < 0
            assert POISON not in out
            assert (guarded[:1000] == -1).all()
            assert (guarded[-1000:] == -1).all()
            assert finished or lies or held < 8 * 48 or extent != (4, 6, 16)
            results.append(out.reshape(size) if finished else None)

    # Voxel by voxel, in Python's own integers.
    expected, is_sound = np.full(size, -1.0), True
    for voxel in np.ndindex(size):
        place = np.add(voxel, origin)
        if (place < 0).any() or (place >= extent).any():
            continue
        cell, within = np.divmod(place, CHUNK)
        offset, length = index.reshape(2, 2, 2, 2)[*cell].tolist() if max(cell) < 2 else (1, 1)
        if sparse and offset == length == 2**64 - 1:
            expected[voxel] = np.nan
        elif is_sound := offset % 2 == 0 and length == CHUNK_BYTES and offset + length <= values.nbytes:
            expected[voxel] = values[offset // 2 + np.ravel_multi_index(within, CHUNK)]
        else:
            break
    for result in results:
        assert (result is not None) == is_sound
        # An absent chunk's voxels become 0, or stay as the output had them.
        assert not is_sound or np.where(np.isnan(expected), result <= 0, result == expected).all()


@pytest.mark.parametrize("shape", [(24, 40, 40), (200, 330)])
@pytest.mark.parametrize("io", ["map", "read"])
def test_a_large_batch_is_written_past_the_cache_to_the_same_values(tmp_path, rng, shape, io):
    values = noise(rng, np.add(shape, 30))
    prepare_array(tmp_path, values, "zyx"[-len(shape) :], dtype="keep")
    for size in (shape, np.subtract(shape, 3), [shape[-1]] * len(shape)):
        everything = pw.Augment(flips=True, turns=True)
        patches = pw.open(tmp_path / "out.zarr", io=io).patches(size, length=200, augment=everything, normalize=None)
        batch = next(patches.batches(200))["image"]
        assert batch.nbytes >= STREAMED_BYTES
        np.testing.assert_array_equal(batch, [sample["image"] for sample in patches])


@pytest.fixture(params=["map", "read"])
def item(tmp_path, rng, request):
    prepare_array(tmp_path, noise(rng, (16, 16, 64)))
    return pw.open(tmp_path / "out.zarr", io=request.param)[0]


@pytest.mark.parametrize("entry", [(2**40, 32768), (2, 32768), (0, 5), (2**64 - 1, 2**64 - 1)])
def test_a_lying_index_with_a_right_checksum_is_an_error(item, entry):
    (shard,) = shard_files(item)
    index = np.array(entry, "<u8").tobytes()
    shard.write_bytes(shard.read_bytes()[:-20] + index + google_crc32c.value(index).to_bytes(4, "little"))
    with pytest.raises(pw.DatasetError, match=r"c\.0\.0\.0: it is damaged"):
        item.read()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "it is missing"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-1]), "not the 32,788 that were written"),
        (lambda shard: shard.write_bytes(b""), "has 0 bytes"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-20] + bytes(20)), "checksum of its index"),
    ],
)
def test_a_damaged_shard_is_an_error_never_zeros(item, damage, cause):
    damage(*shard_files(item))
    with pytest.raises(pw.DatasetError, match=cause):
        item.read()


@changes_open_files
def test_a_shard_cut_while_it_is_mapped_is_an_error(item):
    item.read()
    os.truncate(shard_files(item)[0], mmap.PAGESIZE)
    with pytest.raises(pw.DatasetError, match="that were written"):
        item.read()


def test_an_altered_record_is_an_error(item, tmp_path):
    record = Path(item.zarr_path, "record/zarr.json")
    record.write_text(record.read_text().replace(str(item.offset[0]), "1.0", 1))
    with pytest.raises(pw.DatasetError, match="checksum doesn't match"):
        pw.open(tmp_path / "out.zarr")[0].read()


def test_a_record_with_impossible_shapes_is_an_error(item, tmp_path):
    folder = Path(item.zarr_path, "record")
    record = read_record(folder)
    for chunk in ([0, 16, 64], [2**22, 2**21, 2**21], [16, 16, 32]):
        write_record(folder, {**record, "chunk": chunk})
        with pytest.raises(pw.DatasetError, match="damaged"):
            pw.open(tmp_path / "out.zarr")[0].read()


@not_on_windows("has no limit on descriptors to set or count")
def test_open_files_stay_bounded_on_many_shards(tmp_path, rng, small_shards):
    item = prepare_array(tmp_path, noise(rng, (160, 160, 130)))[0]
    assert len(shard_files(item)) > 64
    script = (
        "import resource, sys, patchwell as pw; resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48));"
        "print(pw.open(sys.argv[1])[0].read().sum(dtype=float))"
    )
    assert float(run_python("-c", script, tmp_path / "out.zarr").stdout) == item.read().sum(dtype=float)


@not_on_windows("has no limit on descriptors to set or count")
def test_hundreds_of_datasets_and_patches_stay_within_the_bound_on_open_files(tmp_path, rng, monkeypatch):
    expected = prepare_array(tmp_path, noise(rng, (8, 16, 16)))[0].read()
    monkeypatch.setattr("patchwell.fs.open_files._MOST_OPEN_FILES", 32)
    before = psutil.Process().num_fds()
    datasets = [pw.open(tmp_path / "out.zarr") for _ in range(200)]
    held = [dataset.patches(4) for dataset in datasets]
    held += [ShardCache(tmp_path / "cache", 10**6) for _ in datasets]
    for dataset in datasets * 2:
        np.testing.assert_array_equal(dataset[0].read(), expected)
    assert psutil.Process().num_fds() - before <= 32
