"""MetaImage, MGH, Analyze and EM, against SimpleITK, nibabel and the answers that come with public files."""

import hashlib
import json

import nibabel
import numpy as np
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

import patchwell as pw
from patchwell.formats.arrays.raw import RawArray
from support.formats import write_em
from support.sources import listed, only, patch_bytes, refusal, sources, whole

TURN = Rotation.from_euler("xyz", (10, 20, 30), degrees=True).as_matrix()
AFFINE = nibabel.affines.from_matvec(TURN * (0.5, 0.75, 2), (10, -20, 30))


@pytest.fixture
def volume(rng):
    return rng.integers(0, 100, (4, 5, 6)).astype(np.int16)


def itk_image(array, is_vector=False):
    """On the grid that `AFFINE` describes."""
    image = SimpleITK.GetImageFromArray(array, isVector=is_vector)
    image.SetSpacing((0.5, 0.75, 2))
    image.SetOrigin((-10, 20, 30))
    image.SetDirection((np.diag([-1, -1, 1]) @ TURN).ravel())
    return image


@pytest.mark.parametrize(
    "name",
    [
        "metaimage/3DCT_lung_baseline_small.mha",
        "metaimage/HeadMRVolume.mhd",
        "metaimage/image10x10x10.mhd",
        "em/bin4_voxel2.176_ribosome.em",
    ],
)
def test_public_files(real, tmp_path, name):
    folder = real.parent / "formats"
    entries = json.loads((folder / "manifest.json").read_text())["entries"]
    expected = next(entry["expected"] for entry in entries if entry["path"] == name)
    (item,) = pw.prepare(folder / name, tmp_path / "out", dtype="keep")
    assert hashlib.sha256(whole(only(folder / name)).astype("<f8").tobytes()).hexdigest() == expected["sha256_f64"]
    assert item.stats.mean[0] == pytest.approx(expected["mean"], rel=1e-4)
    assert list(item.spacing or ()) == (expected["spacing"] or [])
    if "affine_ras" in expected:
        np.testing.assert_allclose(item.affine, expected["affine_ras"], atol=1e-5)


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("name", ["a.mha", "a.mhd", "a.nrrd", "a.nhdr", "a.hdr", "a.img.gz"])
def test_what_itk_writes(tmp_path, volume, name, is_compressed):
    SimpleITK.WriteImage(itk_image(volume), tmp_path / name, is_compressed)
    assert not listed(tmp_path).diagnostics.warnings
    for source in (only(tmp_path), only(tmp_path / name)):
        assert (source.id, source.geometry.spacing.sizes, source.geometry.spacing.unit) == ("a", (2, 0.75, 0.5), "mm")
        np.testing.assert_array_equal(whole(source)[0], volume)
        np.testing.assert_allclose(source.to_world.nifti, AFFINE, atol=1e-5)


@pytest.mark.parametrize("dtype", ["i1", "u1", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
def test_metaimage_types_and_channels(tmp_path, volume, dtype):
    channels = np.stack([volume, volume + 1]).astype(dtype)
    SimpleITK.WriteImage(itk_image(np.moveaxis(channels, 0, -1), is_vector=True), tmp_path / "a.mha")
    source = only(tmp_path)
    np.testing.assert_array_equal(whole(source), channels, strict=True)
    assert source.geometry.spacing.sizes == (2, 0.75, 0.5)


def test_metaimage_of_two_and_four_axes(tmp_path, volume):
    SimpleITK.WriteImage(itk_image(volume)[:, :, 1], tmp_path / "flat.mha")
    SimpleITK.WriteImage(SimpleITK.JoinSeries([itk_image(volume), itk_image(-volume)]), tmp_path / "timed.mha")
    found = sources(tmp_path)
    np.testing.assert_array_equal(whole(found["flat"]), volume[1:2])
    assert found["flat"].geometry.spacing.sizes == (0.75, 0.5)
    np.testing.assert_array_equal(whole(found["timed/000001"])[0], -volume)
    np.testing.assert_allclose(found["timed/000001"].to_world.nifti, AFFINE, atol=1e-5)


@pytest.mark.parametrize(
    "lines",
    [
        "HeaderSize = 3|ElementDataFile = padded.raw",
        "HeaderSize = -1|ElementDataFile = padded.raw",
        "ElementByteOrderMSB = True|ElementDataFile = s%02d.raw 1 4 1",
        "BinaryDataByteOrderMSB = True|ElementDataFile = LIST 2D|s04.raw|s03.raw|s02.raw|s01.raw",
        "BinaryData = False|ElementDataFile = values.txt",
        "Position = 1 2 3|Orientation = 0 1 0 0 0 1 1 0 0|HeaderSize = 3|ElementDataFile = padded.raw",
    ],
)
def test_metaimage_headers_by_hand_are_read_as_by_itk(tmp_path, volume, lines):
    (tmp_path / "padded.raw").write_bytes(b"pad" + volume.tobytes())
    (tmp_path / "values.txt").write_text(" ".join(map(str, volume.flat)) + "\n")
    for number, section in enumerate(volume, 1):
        section.astype(">i2").tofile(tmp_path / f"s{number:02}.raw")
    header = f"NDims = 3|DimSize = 6 5 4|ElementSpacing = 1 2 3|ElementType = MET_SHORT|{lines}|"
    (tmp_path / "a.mhd").write_text(header.replace("|", "\n"))
    image = SimpleITK.ReadImage(tmp_path / "a.mhd")
    source = only(tmp_path)
    np.testing.assert_array_equal(whole(source)[0], SimpleITK.GetArrayFromImage(image))
    corner = np.multiply(image.TransformIndexToPhysicalPoint((5, 4, 3)), (-1, -1, 1))
    np.testing.assert_allclose(nibabel.affines.apply_affine(source.to_world.nifti, (5, 4, 3)), corner)


def test_a_broken_zlib_stream_is_a_bad_input(tmp_path, volume):
    path = tmp_path / "a.mha"
    SimpleITK.WriteImage(itk_image(volume), path, True)
    data = path.read_bytes()
    wrong_checksum = data[:-1] + bytes([data[-1] ^ 1])
    for broken in (wrong_checksum, data.replace(b"CompressedDataSize", b"Unknown")[:-20]):
        path.write_bytes(broken)
        with pytest.raises(pw.SourceError, match=r"a\.mha: it is (damaged|cut short)"):
            pw.prepare(path, tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (nibabel.MGHImage, "a.mgh"),
        (nibabel.MGHImage, "a.mgz"),
        (nibabel.Nifti1Pair, "a.hdr.gz"),
        (nibabel.Nifti2Pair, "a.img"),
        (nibabel.AnalyzeImage, "a.hdr"),
        (nibabel.AnalyzeImage, "a.IMG"),
    ],
)
def test_what_nibabel_writes(tmp_path, volume, kind, name):
    kind(volume.T, AFFINE).to_filename(tmp_path / name)
    source = only(tmp_path / name)
    assert (source.id, source.geometry.spacing.sizes) == ("a", pytest.approx((2, 0.75, 0.5)))
    np.testing.assert_array_equal(whole(source)[0], volume)
    # Analyze can't hold a turn.
    affine = nibabel.load(tmp_path / name).affine if kind is nibabel.AnalyzeImage else AFFINE
    np.testing.assert_allclose(source.to_world.nifti, affine, atol=1e-5)


def test_analyze_as_spm_extends_it(tmp_path, volume):
    header = nibabel.Spm2AnalyzeHeader(endianness=">")
    header["origin"][:3] = 2, 3, 1
    nibabel.Spm2AnalyzeImage(volume.T / 7, None, header, dtype="i2").to_filename(tmp_path / "a.hdr")
    image = nibabel.load(tmp_path / "a.hdr")
    source = only(tmp_path)
    np.testing.assert_allclose(whole(source)[0], image.get_fdata().T)
    np.testing.assert_allclose(source.to_world.nifti, image.affine)
    assert "which side is left" in source.warnings[0]
    (tmp_path / "a.mat").write_text("turned")
    assert only(tmp_path).to_world is None
    (tmp_path / "a.img").unlink()
    assert "a.img, which is missing" in refusal(tmp_path)


def test_mgh_frames_and_unset_geometry(tmp_path, volume):
    nibabel.MGHImage(np.stack([volume, -volume]).T, AFFINE).to_filename(tmp_path / "a.mgh")
    np.testing.assert_array_equal(whole(only(tmp_path, axes="czyx")), [volume, -volume])
    assert sources(tmp_path)["a/000001"].geometry.spacing.sizes == pytest.approx((2, 0.75, 0.5))
    patch_bytes(tmp_path / "a.mgh", 28, b"\0\0")
    source = only(tmp_path, axes="czyx")
    assert (source.to_world, source.geometry.spacing) == (None, None)


@pytest.mark.parametrize("name", ["a.mha", "a.mhd", "a.nhdr", "a.hdr", "a.mgz"])
def test_a_mask_that_was_stored_turned_lands_on_its_image(tmp_path, volume, name):
    for folder in ("raw", "masks"):
        (tmp_path / folder).mkdir()
    nibabel.Nifti1Image(volume.T, AFFINE).to_filename(tmp_path / "raw/a.nii")
    mask = (volume > 50).astype(np.uint8)
    if name == "a.mgz":
        turned = nibabel.Nifti1Image(mask.T, AFFINE).as_reoriented([[1, -1], [2, 1], [0, -1]])
        nibabel.MGHImage(np.asarray(turned.dataobj), turned.affine).to_filename(tmp_path / "masks" / name)
    else:
        SimpleITK.WriteImage(SimpleITK.DICOMOrient(itk_image(mask), "SLA"), tmp_path / "masks" / name, True)
    (item,) = pw.prepare(tmp_path / "raw", tmp_path / "out", masks=tmp_path / "masks")
    np.testing.assert_array_equal(item.read_mask(), mask)


def test_a_motive_list_beside_its_tomogram_gives_points_and_no_item(tmp_path, volume):
    write_em(tmp_path / "raw/TS_1.em", volume, pixel_size=2176)
    motives = np.zeros((1, 2, 20), np.float32)
    motives[0, :, 4] = 1
    motives[0, :, 7:10] = [[2, 3, 4], [5, 4, 3]]
    write_em(tmp_path / "raw/motl.em", motives)
    (item,) = pw.prepare(tmp_path / "raw", tmp_path / "out", points=tmp_path / "raw")
    assert (item.id, item.spacing) == ("TS_1", (2.176,) * 3)
    assert sorted(item.points.coords.tolist()) == [[2, 3, 4], [3, 2, 1]]
    assert "pass a motive list as `points`" in refusal(tmp_path / "raw/motl.em")


def test_an_mgz_is_not_unpacked_for_its_header(tmp_path, volume, monkeypatch):
    nibabel.MGHImage(volume.T, AFFINE).to_filename(tmp_path / "a.mgz")
    monkeypatch.delattr(RawArray, "decompressed_length")
    np.testing.assert_array_equal(whole(only(tmp_path))[0], volume)


def test_a_metaimage_without_a_spacing_keeps_its_place(tmp_path, volume):
    header = "NDims = 3|DimSize = 6 5 4|ElementType = MET_SHORT|Offset = 1 2 3|TransformMatrix = 0 1 0 0 0 1 1 0 0|"
    (tmp_path / "a.mha").write_bytes(f"{header}ElementDataFile = LOCAL|".replace("|", "\n").encode() + volume.tobytes())
    corner = np.multiply(SimpleITK.ReadImage(tmp_path / "a.mha").TransformIndexToPhysicalPoint((5, 4, 3)), (-1, -1, 1))
    np.testing.assert_allclose(nibabel.affines.apply_affine(only(tmp_path).to_world.nifti, (5, 4, 3)), corner)


@pytest.mark.parametrize(("detached", "attached"), [(".mhd", ".mha"), (".nhdr", ".nrrd")])
def test_a_detached_header_under_the_other_suffix_gets_a_note(tmp_path, volume, detached, attached):
    path = tmp_path / f"a{detached}"
    SimpleITK.WriteImage(itk_image(volume), path)
    assert not only(path).warnings
    source = only(path.rename(path.with_suffix(attached)))
    np.testing.assert_array_equal(whole(source)[0], volume)
    assert source.warnings[0].endswith(f"go unnoticed; rename the header to {detached}")


@pytest.mark.parametrize("name", ["a.mha", "a.nhdr", "a.hdr"])
def test_a_prediction_overlays_its_source(tmp_path, volume, name):
    SimpleITK.WriteImage(itk_image(volume), tmp_path / name)
    (item,) = pw.prepare(tmp_path / name, tmp_path / "out", orient="SLA")
    pw.predict(item, lambda batch: batch, size=4, to_source=True, output=tmp_path / "scores.nii")
    scores = nibabel.load(tmp_path / "scores.nii")
    np.testing.assert_allclose(scores.affine, AFFINE, atol=1e-4)
    assert np.corrcoef(scores.get_fdata().T.ravel(), volume.ravel())[0, 1] > 0.999


def test_a_mask_that_is_mirrored_by_analyzes_convention_gets_a_note(tmp_path, volume, caplog):
    mask = (volume > 50).astype(np.uint8)
    nibabel.AnalyzeImage(mask.T, None).to_filename(tmp_path / "a.hdr")
    left_to_right = np.diag([-1, 1, 1, 1]) @ nibabel.load(tmp_path / "a.hdr").affine
    nibabel.Nifti1Image(volume.T, left_to_right).to_filename(tmp_path / "a.nii")
    (item,) = pw.prepare(tmp_path / "a.nii", tmp_path / "out", masks=tmp_path / "a.hdr")
    np.testing.assert_array_equal(item.read_mask(), mask[..., ::-1])
    assert "if it lies mirrored, `flip_masks` undoes it" in caplog.text
    (item,) = pw.prepare(tmp_path / "a.nii", tmp_path / "out", flip_masks="x")
    np.testing.assert_array_equal(item.read_mask(), mask)
