"""Flipped labels, mixed orientations and blank volumes are found, and sound data is left alone."""

import nibabel
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import patchwell as pw
from patchwell.reader.voxel_reader import VoxelReader
from patchwell.report.class_means import class_means
from patchwell.report.figures.scenes import Scene
from patchwell.report.figures.slices import panels_of
from patchwell.report.findings import findings_in
from patchwell.report.flips.overview import Binning
from patchwell.report.flips.search import find_flips
from patchwell.store.versions import Version
from patchwell.stream.drawing.report_pictures import write_report
from support.inputs import noise, write_mrc, write_npy, write_text

SHAPE = (24, 40, 40)


def version_of(folder, **options):
    pw.prepare(folder / "raw", folder / "out", **options)
    return Version(folder / "out")


def flips_in(version):
    search = find_flips(version, VoxelReader())
    misfits = [*search.masks, *search.points]
    return {" ".join(version.ids[row] for row in misfit.rows): str(misfit.flip) for misfit in misfits}


def write_picked(folder, name, rng, count, change, contrast=40):
    centres = rng.integers(2, np.subtract(SHAPE, 2), (count, 3))
    spikes = np.zeros(SHAPE, np.float32)
    spikes[*centres.T] = contrast
    write_mrc(folder / f"raw/{name}.mrc", noise(rng, SHAPE) - 3 * gaussian_filter(spikes, 1.5))
    write_text(folder / f"picks/{name}.txt", "\n".join(f"{x} {y} {z}" for z, y, x in change(centres)))
    return centres


def upside_down(centres):
    return centres * (-1, 1, 1) + (SHAPE[0] - 1, 0, 0)


def test_flipped_points_are_named_on_the_page(tmp_path, rng):
    write_picked(tmp_path, "right", rng, 20, np.copy)
    write_picked(tmp_path, "only_noise", rng, 20, np.copy, contrast=0)
    write_picked(tmp_path, "upside_down", rng, 20, upside_down)
    write_picked(tmp_path, "swapped", rng, 20, lambda centres: centres[:, [0, 2, 1]])
    version = version_of(tmp_path, points=tmp_path / "picks", folds=2)
    assert flips_in(version) == {"swapped": "with y and x swapped", "upside_down": "mirrored along z"}
    _, (finding,) = write_report(tmp_path / "out", tmp_path / "report.html")
    assert finding.title == "2 items whose points seem flipped"
    page = (tmp_path / "report.html").read_text("utf-8")
    for text in ("upside_down (particle): the labels fit best mirrored along z", "4 of 4 items", "means of 6 slices"):
        assert text in page
    assert "particle, mean of 80, 33×33×33" in page


def test_a_point_or_two_an_item_are_judged_together(tmp_path, rng):
    for name in "abcdef":
        write_picked(tmp_path, name, rng, 2, upside_down)
    assert flips_in(version_of(tmp_path, points=tmp_path / "picks")) == {"a b c d e f": "mirrored along z"}


def test_flipped_masks_of_images(tmp_path, rng, monkeypatch):
    changes = {"right": np.copy, "rows": np.flipud, "swapped": np.transpose, "turned": np.rot90}
    for name, change in changes.items():
        mask = gaussian_filter(noise(rng, (64, 64)), 3) > 0.05
        write_npy(tmp_path / f"raw/{name}.npy", mask + 0.3 * noise(rng, mask.shape))
        write_npy(tmp_path / f"masks/{name}.npy", change(mask))
    version = version_of(tmp_path, masks=tmp_path / "masks")
    assert flips_in(version) == {
        "rows": "mirrored along y",
        "swapped": "with y and x swapped",
        "turned": "with y and x swapped, then mirrored along x",
    }
    monkeypatch.setattr("patchwell.report.flips.search._MOST_VALUES", 5 * 64 * 64)
    search = find_flips(version, VoxelReader())
    assert (search.checked_count, search.labelled_count) == (2, 4)


def test_labels_without_contrast_raise_no_alarm_among_sharp_edges(tmp_path, rng):
    """The mirror image of each lies on something far brighter than it does."""
    for number in range(8):
        image = 0.01 * noise(rng, (64, 64))
        image[10 + number : 50, 34:60] += 1
        mask = np.zeros(image.shape, np.uint8)
        mask[14:30, 4 + number : 20] = 1
        write_npy(tmp_path / f"raw/{number}.npy", image)
        write_npy(tmp_path / f"masks/{number}.npy", mask)
    assert flips_in(version_of(tmp_path, masks=tmp_path / "masks")) == {}


@pytest.mark.parametrize(("axis", "expected"), [((), {}), (0, {"ct": "mirrored along x"})])
def test_a_real_ct(tmp_path, real, axis, expected):
    for folder, name in (("raw", "example_ct_sm"), ("masks", "example_seg_fast")):
        voxels = np.asanyarray(nibabel.load(real / f"nifti/{name}.nii.gz").dataobj)
        write_npy(tmp_path / f"{folder}/ct.npy", np.flip(voxels, axis if folder == "masks" else ()).T)
    assert flips_in(version_of(tmp_path, masks=tmp_path / "masks", axes="zyx")) == expected


def test_binning_keeps_cells_where_their_voxels_are(tmp_path, rng, monkeypatch):
    monkeypatch.setattr("patchwell.report.flips.overview._VALUES_AT_ONCE", 2000)
    volume = noise(rng, (9, 23, 20))
    write_mrc(tmp_path / "raw/a.mrc", volume)
    binning = Binning(volume.shape, (1, 3, 2))
    means = binning.means(VoxelReader(), *version_of(tmp_path, dtype="float32").images[0])
    expected = volume[:, 1:22].reshape(9, 7, 3, 10, 2).mean(axis=(2, 4))
    np.testing.assert_allclose(means, (expected - volume.mean()) / volume.std(), atol=1e-5)
    assert binning.to_item.apply(np.zeros((1, 3))).tolist() == [[0, 2, 0.5]]
    assert Binning.of((40, 2000, 2000)).factors == (1, 7, 7)


def test_the_mean_around_points_is_numpys(tmp_path, rng):
    centres = write_picked(tmp_path, "a", rng, 30, np.copy)
    version = version_of(tmp_path, points=tmp_path / "picks")
    (mean,) = class_means(version, VoxelReader(), lambda row: np.full((2, 3), 2))
    volume = pw.open(tmp_path / "out")[0].read()[0]
    padded = np.pad((volume - volume.mean()) / volume.std(), 4, constant_values=np.nan)
    expected = np.nanmean([padded[z : z + 9, y : y + 9, x : x + 9] for z, y, x in centres], axis=0)
    np.testing.assert_allclose(mean.values[0], expected, atol=1e-3)


def test_a_slab_is_the_mean_of_the_slices_that_exist(rng):
    volume = noise(rng, (1, 10, 12, 14))
    yx, _, zy = panels_of(Scene.of_array("", volume, None).in_slabs(5), 100, (1, 6, 7), None)
    np.testing.assert_allclose(yx.values[..., 0], volume[0, :4].mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(zy.values[..., 0], volume[0, :, :, 5:10].mean(axis=2), atol=1e-6)


def cases_of(version, kind):
    return [case for finding in findings_in(version, VoxelReader()) if kind in finding.kind for case in finding.cases]


def test_another_orientation(tmp_path, rng):
    (tmp_path / "raw").mkdir()
    sagittal = np.array([[0, 0, 1, 0], [-1, 0, 0.1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    for name, affine in {"a": np.eye(4), "b": np.eye(4), "c": sagittal}.items():
        nibabel.save(nibabel.Nifti1Image(noise(rng, (8, 8, 8)), affine), tmp_path / f"raw/{name}.nii")
    code = "".join(nibabel.aff2axcodes(sagittal))
    assert cases_of(version_of(tmp_path), "orientation") == [f"c: {code}, where RAS is typical"]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_largely_blank_volume(tmp_path, rng, is_packed):
    volumes = noise(rng, (3, 20, 16, 16))
    volumes[1, :15] = 0.3
    volumes[2, :5] = 0
    if is_packed:
        write_npy(tmp_path / "raw/stack.npy", volumes)
    else:
        for number, volume in enumerate(volumes):
            write_mrc(tmp_path / f"raw/{number}.mrc", volume)
    (case,) = cases_of(version_of(tmp_path, axes="nzyx" if is_packed else "zyx"), "blank")
    assert "1: at least 7" in case
