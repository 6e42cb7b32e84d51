"""The local cache of remote shards, on datasets in fsspec's memory."""

import os
import secrets
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest

import patchwell as pw
from patchwell.fs.open_files import OpenFile
from patchwell.fs.remote import REMOTE
from patchwell.fs.url import Url
from patchwell.reader import shard_copy
from patchwell.reader.cache import ShardCache, cache_for, usual_folder
from patchwell.reader.shard_copy import BLOCK_BYTES
from support.inputs import write_npy
from support.systems import changes_open_files, not_on_windows

# Each item is one shard of eight chunks, and its copy takes a little under this.
COPY_BYTES = 300_000


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """A dataset's URL, and the values of its four items."""
    folder = tmp_path_factory.mktemp("raw")
    values = np.random.default_rng(0).integers(-30_000, 30_000, (4, 32, 32, 128), np.int16)
    for number, volume in enumerate(values):
        write_npy(folder / f"{number}.npy", volume)
    url = f"memory://{secrets.token_hex(4)}/out"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("patchwell.conversion.planning.items._MOST_PACKED_VALUES", 0)
        pw.prepare(folder, url, axes="zyx")
    yield url, values
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture
def fetched(monkeypatch):
    """The length of each range of voxels that was fetched."""
    lengths = []
    read_ranges = REMOTE.read_ranges

    def recording(ranges):
        lengths.extend(stop - start for _, start, stop in ranges if stop - start >= BLOCK_BYTES)
        return read_ranges(ranges)

    monkeypatch.setattr(REMOTE, "read_ranges", recording)
    return lengths


def copies(folder):
    return sorted(folder.glob("shard-*"))


def assert_reads(dataset, values, items=range(4)):
    for item in items:
        np.testing.assert_array_equal(dataset[item].read()[0], values[item])


@pytest.mark.parametrize("io", ["map", "read"])
def test_only_what_is_missing_is_fetched(remote, tmp_path, fetched, io):
    url, values = remote
    dataset = pw.open(url, cache=tmp_path, io=io)
    np.testing.assert_array_equal(dataset[0].read((1, 2, 3), 4)[0], values[0, 1:5, 2:6, 3:7])
    assert fetched == [BLOCK_BYTES]
    assert_reads(dataset, values, [0])
    assert_reads(pw.open(url, cache=tmp_path, io=io), values, [0])
    assert sum(fetched) == values[0].nbytes


def test_copies_in_use_stay_and_idle_ones_make_room(remote, tmp_path, fetched):
    url, values = remote
    assert_reads(pw.open(url, cache=tmp_path, cache_size=2 * COPY_BYTES), values)
    first_two = copies(tmp_path)
    assert len(first_two) == 2
    fetched.clear()
    assert_reads(pw.open(url, cache=tmp_path), values)
    assert (copies(tmp_path), sum(fetched)) == (first_two, values[2:].nbytes)

    os.utime(first_two[0], (0, 0))
    assert_reads(pw.open(url, cache=tmp_path), values, [3])
    assert len(copies(tmp_path)) == 2
    assert set(first_two) & set(copies(tmp_path)) == {first_two[1]}
    pw.open(url, cache=tmp_path, cache_size=COPY_BYTES)
    assert len(copies(tmp_path)) == 1


def test_readers_that_evict_each_others_copies_get_the_right_values(remote, tmp_path, monkeypatch):
    url, values = remote
    monkeypatch.setattr(shard_copy, "IDLE_SECONDS", -1.0)

    def use(seed):
        rng = np.random.default_rng(seed)
        dataset = pw.open(url, cache=tmp_path, cache_size=2 * COPY_BYTES)
        for item, z, y, x in rng.integers(0, (4, 12, 12, 108), (100, 4)).tolist():
            expected = values[item, z : z + 20, y : y + 20, x : x + 20]
            np.testing.assert_array_equal(dataset[item].read((z, y, x), 20)[0], expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(4)))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2 * COPY_BYTES


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:5] + bytes([data[5] ^ 1]) + data[6:],
        lambda data: bytes(2 * BLOCK_BYTES) + data[2 * BLOCK_BYTES :],
        lambda data: data[BLOCK_BYTES : 2 * BLOCK_BYTES] + data[BLOCK_BYTES:],
        lambda data: data[:1000],
        lambda data: b"",
    ],
)
def test_a_damaged_copy_is_fetched_again(remote, tmp_path, fetched, damage):
    url, values = remote
    assert_reads(pw.open(url, cache=tmp_path, io="read"), values, [0])
    (copy,) = copies(tmp_path)
    copy.write_bytes(damage(copy.read_bytes()))
    fetched.clear()
    assert_reads(pw.open(url, cache=tmp_path), values, [0])
    assert fetched


@changes_open_files
def test_the_cache_may_be_deleted_under_a_reader_but_not_cut(remote, tmp_path, monkeypatch):
    url, values = remote
    dataset = pw.open(url, cache=tmp_path / "cache")
    assert_reads(dataset, values)
    shutil.rmtree(tmp_path / "cache")
    assert_reads(dataset, values)
    monkeypatch.setattr(shard_copy, "_RENEWAL_SECONDS", -1.0)
    assert_reads(dataset, values, [0])
    (copy,) = copies(tmp_path / "cache")
    os.truncate(copy, 10)
    with pytest.raises(pw.DatasetError, match="its copy in the cache was cut short"):
        dataset[0].read()


@pytest.mark.parametrize(("method", "result"), [("free_bytes", 0), ("write_at", None)])
def test_a_full_disk_keeps_nothing_and_fails_no_read(remote, tmp_path, monkeypatch, fetched, method, result):
    url, values = remote
    dataset = pw.open(url, cache=tmp_path)
    dataset[0].read(0, 1)
    monkeypatch.setattr(OpenFile, method, lambda *_: result)
    assert_reads(dataset, values, [0])
    fetched.clear()
    assert_reads(dataset, values, [0])
    assert fetched


def test_the_first_releases_file_gives_way_and_leaves_its_bound(remote, tmp_path):
    url, values = remote
    (tmp_path / "blocks-1.cache").write_bytes(b"old")
    (tmp_path / "notes.txt").write_text("the user's")
    assert_reads(pw.open(url, cache=tmp_path), values)
    assert len(copies(tmp_path)) == 1
    assert {path.name for path in tmp_path.iterdir()} == {"bound-524544.cache", "notes.txt", copies(tmp_path)[0].name}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have folders of their own")
def test_the_default_folder_follows_xdg_and_else_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert usual_folder() == tmp_path / "xdg/patchwell"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert usual_folder() == tmp_path / ".cache/patchwell"


@not_on_windows("has no pwd module")
def test_a_user_without_a_home_keeps_nothing(remote, tmp_path, monkeypatch):
    def unknown_user(uid):
        raise KeyError(uid)

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown_user)
    url, values = remote
    assert_reads(pw.open(url), values)
    assert list(tmp_path.iterdir()) == []


def test_only_a_remote_dataset_gets_a_cache(tmp_path):
    assert cache_for(tmp_path, tmp_path, None) is None
    assert cache_for(Url.parse("memory://data"), tmp_path, 0) is None
    assert isinstance(cache_for(Url.parse("memory://data"), tmp_path, None), ShardCache)
