"""Turning one volume to lie on another's voxels, judged by nibabel."""

import itertools
from dataclasses import replace

import nibabel
import numpy as np
import pytest

from patchwell.core.space.transform import Transform
from patchwell.sources.grids.orientation import find_reorientation
from patchwell.sources.grids.regridding import resized
from support.sources import only, random_boxes, whole

AFFINE = np.array([[0.5, 0, 0, -20], [0, 0.75, 0, 11], [0, 0, 2.5, 3], [0, 0, 0, 1]])
VALUES = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)


def saved(path, image):
    image.to_filename(path)
    return only(path)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_reoriented_source_knows_where_its_voxels_lie(tmp_path, rng, order):
    image = nibabel.Nifti1Image(VALUES.T, AFFINE)
    reference = saved(tmp_path / "a.nii", image)
    voxels = np.indices(VALUES.shape).reshape(3, -1).T
    for signs in itertools.product((1, -1), repeat=3):
        stored = saved(tmp_path / "b.nii", image.as_reoriented(np.column_stack([order, signs])))
        found = find_reorientation(reference.to_world, VALUES.shape, stored.to_world, stored.native.extent)
        turned = stored.reoriented(found)
        for box in (turned.geometry.whole, *random_boxes(rng, VALUES.shape, 3)):
            np.testing.assert_array_equal(turned.read(box)[0], VALUES[box.slices()])
        in_file = turned.to_source.apply(voxels).astype(int)
        np.testing.assert_array_equal(whole(stored)[0][*in_file.T], VALUES.ravel())
        np.testing.assert_allclose(turned.to_world.nifti, AFFINE)

        shrunk = replace(turned, resampler=resized(turned.native, (2, 3, 4)))
        np.testing.assert_allclose((stored.to_world @ shrunk.to_source).matrix, shrunk.to_world.matrix)


@pytest.mark.parametrize(
    ("steps", "shifts", "expected"),
    [
        ((1, 1, 1), (0, 0.4, 0), Transform.identity()),
        ((1, 1, 1), (0, 0.6, 0), None),
        ((1, 1, 1.1), (0, 0, 0), None),
        ((1, 2, 1), (0, 0, 0), None),
        ((1, 0, 1), (0, 0, 0), None),
    ],
)
def test_grids_agree_only_within_half_a_voxel(steps, shifts, expected):
    other = Transform.scaling(steps, shifts)
    assert find_reorientation(Transform.identity(), (9, 9, 9), other, (9, 9, 9)) == expected
