"""Masks are laid on their items by all that their files say."""

import mrcfile
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage
from scipy.spatial.transform import Rotation

import patchwell as pw
from patchwell.inference.export import export
from support.dicom import dicom_tags, save_dicom, write_series
from support.inputs import write_mrc, write_ome_zarr, write_picture

SHAPE = (6, 8, 10)
AFFINE = np.array([[0.8, 0, 0, -20], [0, 0.7, 0, 11], [0, 0, 2.5, 3], [0, 0, 0, 1]])
# That of `write_series`, with even gaps.
SERIES_AFFINE = np.array([[-0.25, 0, 0, 10], [0, -0.5, 0, -20], [0, 0, 2, 0], [0, 0, 0, 1]])


@pytest.fixture
def mask(rng):
    return rng.integers(3, size=SHAPE, dtype=np.uint8)


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    (tmp_path / "masks").mkdir()
    return lambda **options: pw.prepare("images", "out", masks="masks", **options)


def nifti(values, affine=AFFINE):
    return nibabel.Nifti1Image(values.T, affine)


def moved(affine, *, steps=(1, 1, 1), by=(0, 0, 0)):
    return affine @ nibabel.affines.from_matvec(np.diag(steps), by)


@pytest.mark.parametrize("seed", range(6))
def test_a_mask_on_any_grid_is_placed_as_scipy_places_it(prepare, mask, seed):
    rng = np.random.default_rng(seed)
    turn = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
    if seed % 2:
        turn = Rotation.random(rng=rng).as_matrix()
    linear = (turn * rng.uniform(0.5, 2, 3)).round(2)
    shift = (np.array([5, 4, 3]) - linear @ [3.5, 4.5, 3]).round(2) + 0.003
    to_mask = nibabel.affines.from_matvec(linear, shift)
    nifti(np.zeros((7, 9, 8), np.int16)).to_filename("images/a.nii")
    nifti(mask, AFFINE @ np.linalg.inv(to_mask)).to_filename("masks/a.nii.gz")
    expected = ndimage.affine_transform(mask.T, to_mask, output_shape=(8, 9, 7), order=0, mode="grid-constant").T
    assert expected.any()
    np.testing.assert_array_equal(prepare()[0].read_mask(), expected)


def test_a_cropped_mask_is_padded_and_follows_its_image(prepare, mask, caplog):
    full = np.zeros_like(mask)
    full[1:3, 2:, :7] = mask[1:3, 2:, :7]
    nifti(full).to_filename("images/a.nii")
    nifti(mask).slicer[:7, 2:, 1:3].as_reoriented([[1, -1], [0, 1], [2, 1]]).to_filename("masks/a.nii")
    np.testing.assert_array_equal(prepare()[0].read_mask(), full)
    assert "was padded with background as the headers say" in caplog.text
    item = prepare(orient="LPS", crop="nonzero")[0]
    np.testing.assert_array_equal(item.read_mask(), item.read()[0])


def test_a_mask_of_the_same_shape_is_moved_only_if_headers_are_trusted(prepare, mask, caplog):
    nifti(mask).to_filename("images/a.nii")
    nifti(mask, moved(AFFINE, by=(2, 0, 0))).to_filename("masks/a.nii")
    np.testing.assert_array_equal(prepare()[0].read_mask(), mask)
    assert "voxel by voxel; `trust_headers`" in caplog.text
    np.testing.assert_array_equal(prepare(trust_headers=True)[0].read_mask(), ndimage.shift(mask, (0, 0, 2), order=0))


def test_a_mask_that_cannot_be_meant_is_refused(prepare, mask):
    nifti(mask).to_filename("images/a.nii")
    nifti(mask[:2], moved(AFFINE, by=(0, 0, 6))).to_filename("masks/a.nii")
    with pytest.raises(pw.SourceError, match="is 2×8×10, and its header puts it outside"):
        prepare()
    nifti(mask.T).to_filename("masks/a.nii")
    with pytest.raises(pw.SourceError, match="as if saved with its axes swapped"):
        prepare()


def test_sections_are_turned_and_paired_by_their_place(prepare, mask):
    nifti(mask).to_filename("images/a.nii")
    nifti(mask).as_reoriented([[1, -1], [0, 1], [2, -1]]).to_filename("masks/a.nii.gz")
    np.testing.assert_array_equal([item.read_mask() for item in prepare(axes="nyx")], mask)


def test_a_single_slice_keeps_its_place_and_has_its_mask_padded(prepare, mask, tmp_path):
    save_dicom(tmp_path / "images/a.dcm", dicom_tags(mask[0], ImagePositionPatient=[-10, 20, 0]))
    nifti(mask[:1, :1:-1], moved(SERIES_AFFINE, steps=(1, -1, 1), by=(0, 7, 0))).to_filename("masks/a.nii")
    item = prepare()[0]
    np.testing.assert_allclose(item.affine[:, [0, 1, 3]], SERIES_AFFINE[:, [0, 1, 3]])
    np.testing.assert_array_equal(item.read_mask(), np.pad(mask[0, 2:], [(2, 0), (0, 0)]))


def test_masks_of_an_uneven_series(prepare, mask, tmp_path):
    write_series(tmp_path / "images/a", mask, depths=[0, 2, 4, 6, 12, 18])
    nifti(mask, SERIES_AFFINE).as_reoriented([[0, 1], [1, -1], [2, 1]]).to_filename("masks/a.nii")
    np.testing.assert_array_equal(prepare()[0].read_mask(), mask)
    regular = mask[[0, 1, 2, 3, 0, 0, 4, 0, 0, 5]]
    nifti(regular, SERIES_AFFINE).to_filename("masks/a.nii")
    np.testing.assert_array_equal(prepare()[0].read_mask(), mask)


@pytest.mark.parametrize("kind", ["origin", "start", "translation"])
def test_a_subvolume_is_placed_by_its_origin(prepare, mask, tmp_path, kind):
    write_mrc(tmp_path / "images/a.mrc", mask.astype(np.float32), origin=(-100, 0, 50))
    part = mask[1:4, 2:, 3:].astype(np.int8)
    if kind == "origin":
        write_mrc(tmp_path / "masks/a.mrc", part, origin=(-70, 20, 60))
    elif kind == "start":
        write_mrc(tmp_path / "masks/a.mrc", part, nxstart=-7, nystart=2, nzstart=6)
    else:
        group = zarr.open_group(write_ome_zarr(tmp_path / "masks/a.zarr", part, scale=[1, 1, 1], unit="nanometer"))
        (image,) = group.attrs["multiscales"]
        image["datasets"][0]["coordinateTransformations"].append({"type": "translation", "translation": [6, 2, -7]})
        group.attrs["multiscales"] = [image]
    np.testing.assert_array_equal(prepare()[0].read_mask(), np.pad(part, [(1, 2), (2, 0), (3, 0)]))


def test_a_translation_is_written_back(mask, tmp_path):
    group = zarr.open_group(write_ome_zarr(tmp_path / "a.zarr", mask))
    (image,) = group.attrs["multiscales"]
    image["datasets"][0]["coordinateTransformations"].append({"type": "translation", "translation": [5, 20, -70]})
    group.attrs["multiscales"] = [image | {"coordinateTransformations": [{"type": "scale", "scale": [2, 2, 2]}]}]
    pw.prepare(tmp_path / "a.zarr", tmp_path / "out")
    export(tmp_path / "out", tmp_path / "a.mrc", item="a")
    with mrcfile.open(tmp_path / "a.mrc") as written:
        assert written.header.origin.tolist() == (-140, 40, 10)


def test_without_origins_only_a_binned_mask_is_placed(prepare, mask, tmp_path):
    enlarged = np.kron(mask, np.ones((2, 2, 2), np.int8))
    write_mrc(tmp_path / "images/a.mrc", enlarged, 10)
    write_mrc(tmp_path / "masks/a.mrc", mask.astype(np.int8), 20)
    np.testing.assert_array_equal(prepare()[0].read_mask(), enlarged)
    write_mrc(tmp_path / "masks/a.mrc", mask.astype(np.int8), 10)
    with pytest.raises(pw.SourceError, match="it is 12×16×20, but its mask"):
        prepare()


@pytest.mark.parametrize(
    ("image_name", "mask_name", "first", "is_noted"),
    [("IM{}.dcm", "IM{}_mask", 1, False), ("7{0}.3{0}.dcm", "s{:03}", 1, False), ("IM{}.dcm", "s{}", 0, True)],
)
def test_slice_files_pair_by_name_or_number(prepare, mask, tmp_path, caplog, image_name, mask_name, first, is_noted):
    write_series(tmp_path / "images/a", mask, name=image_name)
    for number, plane in enumerate(mask[::-1], first):
        write_picture(tmp_path / f"masks/a/{mask_name.format(number)}.png", plane)
    np.testing.assert_array_equal(prepare(axes="zyx")[0].read_mask(), mask)
    assert ("slice_order" in caplog.text) == is_noted


def test_masks_of_other_slices_are_refused(prepare, mask, tmp_path):
    for number, plane in enumerate(mask, 10):
        write_picture(tmp_path / f"images/a/{number}.png", plane)
        write_picture(tmp_path / f"masks/a/{number + 1}.png", plane)
    with pytest.raises(pw.SourceError, match=r"11\.png to 16\.png, which are not its own"):
        prepare(axes="zyx")
    np.testing.assert_array_equal(prepare(axes="zyx", slice_order="number")[0].read_mask(), mask)


def test_a_stack_beside_a_reversed_series_gets_a_note_and_a_cure(prepare, mask, tmp_path, caplog):
    write_series(tmp_path / "images/a", mask)
    tifffile.imwrite("masks/a.tif", mask[::-1])
    np.testing.assert_array_equal(prepare()[0].read_mask(), mask[::-1])
    assert "pass slice_order=number" in caplog.text
    np.testing.assert_array_equal(prepare(slice_order="number")[0].read_mask(), mask)


def test_tiff_beside_mrc_gets_a_note_and_a_cure(prepare, mask, tmp_path, caplog):
    write_mrc(tmp_path / "images/a.mrc", mask.astype(np.float32))
    tifffile.imwrite("masks/a.tif", mask[:, ::-1])
    np.testing.assert_array_equal(prepare()[0].read_mask(), mask[:, ::-1])
    assert "flip_masks=y" in caplog.text
    caplog.clear()
    np.testing.assert_array_equal(prepare(flip_masks="y")[0].read_mask(), mask)
    np.testing.assert_array_equal(prepare(flip_masks="")[0].read_mask(), mask[:, ::-1])
    assert "flip_masks=y undoes" not in caplog.text


@pytest.mark.parametrize("zero", [0, -128])
@pytest.mark.parametrize("first", [1, 7])
def test_signed_bytes_are_padded_with_their_own_background(prepare, mask, zero, first):
    mask[..., :first] = 0
    with mrcfile.new("images/a.mrc", mask.astype(np.int16)) as file:
        file.voxel_size = 10
    with mrcfile.new("masks/a.mrc", mask[..., first:].astype(np.int8) + zero) as file:
        file.voxel_size = 10
        file.header.origin = (10 * first, 0, 0)
    np.testing.assert_array_equal(prepare()[0].read_mask(), mask)


def test_a_one_hot_mask_is_padded_only_if_headers_are_trusted(prepare, mask):
    mask[0] = 0
    nifti(mask[np.newaxis]).to_filename("images/a.nii")
    nifti(np.uint8([mask[1:] == 1, mask[1:] == 2]), moved(AFFINE, by=(0, 0, 1))).to_filename("masks/a.nii")
    with pytest.raises(pw.SourceError, match="save it as class numbers, or pass `trust_headers`"):
        prepare(axes="czyx")
    np.testing.assert_array_equal(prepare(axes="czyx", trust_headers=True)[0].read_mask(), mask)


@pytest.mark.parametrize("zero", [0, -128])
def test_a_region_of_signed_bytes_counts_from_its_own_zero(prepare, mask, zero):
    mrcfile.write("images/a.mrc", mask.astype(np.int16))
    mrcfile.write("masks/a.mrc", mask.astype(np.int8))
    mrcfile.write("a.mrc", (mask < 2).astype(np.int8) + zero)
    np.testing.assert_array_equal(prepare(annotated="a.mrc")[0].read_mask(), np.where(mask < 2, np.int8(mask), -1))


@pytest.mark.parametrize(("option", "noun"), [("masks", "mask"), ("paired", "paired image")])
def test_the_warnings_of_a_masks_own_header_are_shown(tmp_path, mask, caplog, option, noun):
    for name in "abc":
        write_mrc(tmp_path / f"images/{name}.mrc", mask.astype(np.float32))
        write_mrc(tmp_path / f"drawn/{name}.mrc", mask)
    with (tmp_path / "drawn/a.mrc").open("ab") as file:
        file.write(bytes(2000))
    tifffile.imwrite(tmp_path / "drawn/b.mrc", mask, imagej=True, metadata={"axes": "ZYX"})
    pw.prepare(tmp_path / "images", tmp_path / "out", **{option: tmp_path / "drawn"})
    assert f"{noun} a: bytes after the data that the header describes were left unread" in caplog.text
    assert f"{noun} b: its suffix stands for" in caplog.text
    assert f"{noun} c" not in caplog.text


def test_what_is_odd_only_in_an_image_is_not_said_of_a_mask(prepare, tmp_path, mask, caplog):
    for name in ("sparse", "palette", "white"):
        write_mrc(tmp_path / f"images/{name}.mrc", mask.astype(np.float32))
    sparse = mask.copy()
    sparse[:3] = 0
    write_ome_zarr(tmp_path / "masks/sparse.zarr", sparse, chunks=(3, 8, 10))
    colours = np.zeros((3, 256), np.uint16)
    tifffile.imwrite("masks/palette.tif", mask, photometric="palette", colormap=colours, metadata={"axes": "ZYX"})
    tifffile.imwrite("masks/white.tif", mask, photometric="miniswhite", metadata={"axes": "ZYX"})
    nibabel.save(nifti(mask.astype(np.float32)), "images/one_hot.nii")
    nibabel.save(nifti(np.stack([mask == value for value in range(3)]).astype(np.uint8)), "masks/one_hot.nii")
    phrases = ("the fill value", "into a palette", "low values show white", "pass axes=")

    prepare()
    assert not [phrase for phrase in phrases if phrase in caplog.text]
    pw.prepare("masks", "as_images")
    assert all(phrase in caplog.text for phrase in phrases)
