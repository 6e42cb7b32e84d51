"""Uncompressed sources that are too large to stay mapped, and mappings of files that move."""

import shutil
import sys

import numpy as np
import psutil
import pytest

import patchwell as pw
from patchwell.fs import system
from patchwell.reader import plain_files
from support.datasets import crop
from support.inputs import noise, write_npy
from support.systems import IS_WINE, changes_open_files

# Its 67 MB are several windows of pages.
SHAPE = (64, 256, 1024)
BOX = ((0, 0, 500), (64, 256, 8))


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    values = noise(np.random.default_rng(0), SHAPE)
    pw.prepare(write_npy(folder / "a.npy", values), folder / "out.zarr", copy=False, axes="zyx")
    return folder / "out.zarr", values


@pytest.fixture
def growths(monkeypatch):
    """For each box that went through a brief mapping, by how many bytes the process had grown at its end."""
    found = []
    copy_rows = plain_files.copy_rows

    def watched(mapping, starts, row_stride, out):
        copy_rows(mapping, starts[:0], row_stride, out)  # This compiles it.
        before = psutil.Process().memory_info().rss
        copy_rows(mapping, starts, row_stride, out)
        found.append(psutil.Process().memory_info().rss - before)

    monkeypatch.setattr(plain_files, "copy_rows", watched)
    return found


def test_patches_of_a_file_beyond_the_bound_are_its_values(linked, growths):
    path, values = linked
    size = (40, 96, 70)
    batch = next(pw.open(path, max_mapped="1MiB").patches(size, normalize=None, length=8).batches(8))
    for image, origin in zip(batch["image"], batch["origin"], strict=True):
        np.testing.assert_array_equal(image, crop(values[None], origin, size))
    assert len(growths) == 8


def test_only_a_window_of_its_pages_is_in_memory(linked, growths):
    path, values = linked
    np.testing.assert_array_equal(pw.open(path, max_mapped="1MiB")[0].read(*BOX), crop(values[None], *BOX))
    if IS_WINE or sys.platform == "darwin":
        pytest.skip("the values are right, but Wine drops no pages when asked to, and macOS needn't")
    assert growths[0] < values.nbytes // 3


def test_io_read_maps_nothing(linked, growths):
    path, values = linked
    np.testing.assert_array_equal(pw.open(path, io="read")[0].read(*BOX), crop(values[None], *BOX))
    assert not growths


def test_a_file_that_the_system_wont_map_is_read(linked, monkeypatch):
    def refuse(*_):
        raise OSError("the file can't be mapped")

    monkeypatch.setattr(system, "map_for_reading", refuse)
    path, values = linked
    np.testing.assert_array_equal(pw.open(path)[0].read(*BOX), crop(values[None], *BOX))


@changes_open_files
def test_a_mapping_doesnt_follow_a_file_that_was_moved_away_and_changed(tmp_path, rng):
    values = noise(rng, (8, 256, 256))
    source = write_npy(tmp_path / "a.npy", values)
    item = pw.prepare(source, tmp_path / "out.zarr", copy=False, axes="zyx")[0]
    item.read()
    moved = source.rename(tmp_path / "old.npy")
    shutil.copy2(moved, source)
    np.load(moved, mmap_mode="r+")[:] = 0
    np.testing.assert_array_equal(item.read()[0], values)
