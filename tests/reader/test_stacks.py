"""Batches from packs, which are planned at once if their items have one shape."""

import numpy as np
import pytest

import patchwell as pw
from patchwell.reader import voxel_reader
from patchwell.reader.stacks import table_for_stacks
from support.datasets import crop
from support.inputs import write_npy

SHAPE = (2, 70, 130)


@pytest.fixture
def tables(monkeypatch):
    found = []

    def watched(*arguments):
        found.append(table_for_stacks(*arguments))
        return found[-1]

    monkeypatch.setattr(voxel_reader, "table_for_stacks", watched)
    return found


def add_stack(folder, name, values):
    """Each run puts its new items into a pack of their own."""
    write_npy(folder / "in" / f"{name}.npy", values)
    return pw.prepare(folder / "in", folder / "out.zarr", axes="ncyx", dtype="keep")


def assert_patches_are_right(dataset, images):
    size = (40, 100)
    batch = next(dataset.patches(size, normalize=None, length=64, seed=1).batches(64))
    for image, item, origin in zip(batch["image"], batch["item"], batch["origin"], strict=True):
        np.testing.assert_array_equal(image, crop(images[item], origin, size))


@pytest.mark.parametrize("io", ["map", "read"])
def test_stacks_of_two_shapes_are_read_in_one_table(tmp_path, rng, tables, io):
    first = rng.integers(2**16, size=(6, *SHAPE), dtype=np.uint16)
    second = rng.integers(2**16, size=(5, 2, 140, 100), dtype=np.uint16)
    add_stack(tmp_path, "a", first)
    add_stack(tmp_path, "b", second)
    assert_patches_are_right(pw.open(tmp_path / "out.zarr", io=io), [*first, *second])
    assert len(set(tables[-1].shards)) == 2
    # Some neighbouring patches are from one item, and share a request.
    assert len(tables[-1].fields) < 64


def test_stacks_of_two_types_are_planned_item_by_item(tmp_path, rng, tables):
    first = rng.integers(2**16, size=(6, *SHAPE), dtype=np.uint16)
    second = rng.integers(2**8, size=(5, *SHAPE), dtype=np.uint8)
    add_stack(tmp_path, "a", first)
    assert_patches_are_right(add_stack(tmp_path, "b", second), [*first, *second])
    assert tables[-1] is None


def test_a_pack_of_several_shapes_is_planned_item_by_item(tmp_path, rng, tables):
    # Both shapes take as many chunks.
    first = rng.integers(2**16, size=(6, 2, 128, 192), dtype=np.uint16)
    second = rng.integers(2**16, size=(5, 2, 192, 128), dtype=np.uint16)
    write_npy(tmp_path / "in" / "a.npy", first)
    assert_patches_are_right(add_stack(tmp_path, "b", second), [*first, *second])
    assert tables[-1] is None
