"""DICOM files, and the series that they make up."""

import pickle
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import encaps, uid

from patchwell.core.units import Spacing
from support.dicom import dicom_tags, save_dicom, write_series
from support.sources import as_rows, only, opened, refusal, sources, whole


@pytest.fixture
def volume(rng):
    return rng.integers(-2000, 2000, (5, 6, 7), np.int16)


def test_slices_are_sorted_along_their_normal(tmp_path, volume):
    across, down, corner = np.array([0, 0.8, 0.6]), np.array([0.8, 0.36, -0.48]), np.array([5, -7, 11])
    normal = np.cross(across, down)
    assert normal[2] < 0  # So sorting by z would be wrong.
    for at, number in enumerate([3, 10, 1, 20, 2]):
        position = (corner + 3 * at * normal).round(6).tolist()
        tags = dicom_tags(volume[at], ImagePositionPatient=position, ImageOrientationPatient=[*across, *down])
        tags.update({"InstanceNumber": number, "SliceThickness": 9, "SpacingBetweenSlices": 9})
        save_dicom(tmp_path / f"scan/1.2.840.{number}", tags)
    source = only(tmp_path)
    np.testing.assert_array_equal(whole(source)[0], volume)
    assert (source.id, source.geometry.spacing, source.warnings) == ("scan", Spacing((3, 0.5, 0.25), "mm"), ())
    left_posterior_superior = corner + 6 * 0.25 * across + 5 * 0.5 * down + 4 * 3 * normal
    np.testing.assert_allclose((source.to_world.nifti @ [6, 5, 4, 1])[:3], left_posterior_superior * [-1, -1, 1])


@pytest.mark.parametrize("rescales", [[(1, -1024)] * 3, [(1, 0), (0.25, 3), (1e-3, 0)], [(9000, 1)] * 3])
def test_each_slice_has_its_own_rescale(tmp_path, rng, rescales):
    stored = rng.integers(0, 2**16, (3, 6, 7), np.uint16)
    for at, (slope, intercept) in enumerate(rescales):
        tags = dicom_tags(stored[at], ImagePositionPatient=[0, 0, at], RescaleSlope=slope, RescaleIntercept=intercept)
        save_dicom(tmp_path / f"{at}.dcm", tags)
    slopes, intercepts = np.array(rescales, float).T[..., None, None]
    source = only(tmp_path)
    np.testing.assert_array_equal(whole(source)[0], stored * slopes + intercepts)
    assert source.traits.calibrated


def test_several_series_in_a_folder(tmp_path, volume):
    folder = tmp_path / "study"
    write_series(folder, volume, "A{}", SeriesNumber=0)
    write_series(folder, volume[1:], "B{}", SeriesNumber=7, SeriesInstanceUID="1.2.4")
    write_series(folder, volume[:1], "scout{}", SeriesNumber=7, SeriesInstanceUID="1.2.4", ImageType=["LOCALIZER"])
    report = dicom_tags(volume[0], SOPClassUID=uid.BasicTextSRStorage)
    del report.PixelData, report.Rows
    save_dicom(folder / "report", report)
    result = opened(tmp_path)
    expected = {"study/0": volume, "study/7": volume[1:]}
    np.testing.assert_equal({item: whole(source)[0] for item, source in result.sources.items()}, expected)
    scouts, hint, reports = (note.rpartition(": ")[2] for note in result.diagnostics.warnings)
    assert (scouts, reports) == ("study/scout1", "study/report")
    assert "axes=yx" in hint
    assert not result.diagnostics.errors


def test_uneven_gaps_are_reported_and_leave_the_spacing_unknown(tmp_path, volume):
    source = only(write_series(tmp_path, volume, depths=[0, 2, 4, 8, 10]))
    assert source.geometry.spacing is None
    assert [source.to_world.apply(np.array([z, 0, 0]))[0] for z in source.traits.slice_depths] == [0, 2, 4, 8, 10]
    assert "uneven (2 to 4 mm)" in source.warnings[0]


def test_without_positions_instance_numbers_give_the_order(tmp_path, volume):
    source = only(write_series(tmp_path, volume, ImagePositionPatient=None))
    np.testing.assert_array_equal(whole(source)[0], volume[::-1])
    assert source.warnings[0].endswith("instance numbers")
    (tmp_path / "IM3").unlink()
    assert "is a slice missing?" in only(tmp_path).warnings[0]


def test_positions_imaged_twice_give_two_items(tmp_path, volume):
    write_series(tmp_path / "s", volume, "late{}", InstanceNumber=2)
    write_series(tmp_path / "s", -volume, "soon{}", InstanceNumber=1)
    items = sources(tmp_path)
    assert list(items) == ["s/000000", "s/000001"]
    np.testing.assert_array_equal(as_rows(items)[:, 0], [-volume, volume])


@pytest.mark.parametrize("copied", ["IM2", "IM*"])
def test_copies_of_slices_are_refused(tmp_path, volume, copied):
    for path in list(write_series(tmp_path, volume).glob(copied)):
        shutil.copy(path, f"{path} (1)")
    assert "`exclude` the copies" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"Rows": 3}, "differ in size: odd1"),
        ({"PixelSpacing": [1, 1]}, "differ in pixel size: odd1"),
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "differ in direction: odd1"),
        ({"Rows": 60_000, "Columns": 60_000}, "odd1: it is cut short"),
    ],
)
def test_a_slice_that_does_not_fit_its_series(tmp_path, volume, tags, cause):
    write_series(write_series(tmp_path, volume), volume[:1], "odd{}", [10], **tags)
    assert cause in refusal(tmp_path)


def test_axes_applies_to_a_series_as_to_an_array(tmp_path, volume):
    write_series(tmp_path, volume)
    np.testing.assert_array_equal(whole(only(tmp_path, axes="zyx"))[0], volume)
    np.testing.assert_array_equal(as_rows(sources(tmp_path, axes="nyx"))[:, 0], volume)
    assert "names 2 axes" in refusal(save_dicom(tmp_path / "frames.dcm", dicom_tags(volume)), axes="yx")


def test_each_slice_is_an_item_with_axes_yx(tmp_path, volume):
    for number, name in enumerate("ab"):
        write_series(tmp_path, volume, name + "{}.dcm", SeriesInstanceUID=f"1.{number}", PatientID=name)
    assert "axes=yx" in opened(tmp_path).diagnostics.warnings[0]
    (tmp_path / "b1.dcm").write_bytes(b"")
    items = opened(tmp_path, axes="yx").sources
    assert {item: one.traits.subject for item, one in items.items()} == {
        f"{name}{number}": name for name in "ab" for number in range(1 + (name == "b"), 6)
    }
    np.testing.assert_array_equal(as_rows(items)[:5, 0], volume[::-1])


def group(**sequences):
    holder = pydicom.Dataset()
    for name, tags in sequences.items():
        setattr(holder, name, [pydicom.Dataset()])
        holder[name][0].update(tags)
    return holder


def test_enhanced_frames_are_placed_and_rescaled_by_their_groups(tmp_path, volume):
    order = [2, 0, 4, 3, 1]
    tags = dicom_tags(volume[order], ImageOrientationPatient=None, PixelSpacing=None)
    tags.SharedFunctionalGroupsSequence = [
        group(
            PlaneOrientationSequence={"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]},
            PixelMeasuresSequence={"PixelSpacing": [2, 3]},
        )
    ]
    tags.PerFrameFunctionalGroupsSequence = [
        group(
            PlanePositionSequence={"ImagePositionPatient": [0, 0, 1.5 * at]},
            PixelValueTransformationSequence={"RescaleSlope": 2, "RescaleIntercept": at},
        )
        for at in order
    ]
    source = only(save_dicom(tmp_path / "a.dcm", tags))
    np.testing.assert_array_equal(whole(source)[0], 2 * volume + np.arange(5)[:, None, None])
    assert source.geometry.spacing == Spacing((1.5, 2, 3), "mm")


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.ExplicitVRLittleEndian, None),
        (uid.JPEGLosslessSV1, lambda plane: imagecodecs.jpeg8_encode(plane, lossless=True, bitspersample=12)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    ],
)
def test_signed_values_of_12_bits(tmp_path, volume, syntax, encode):
    tags, stored = dicom_tags(volume[0], BitsStored=12, HighBit=11), volume[0].view(np.uint16) & 0xFFF
    tags.PixelData = encaps.encapsulate([encode(stored)], fragments_per_frame=2) if encode else stored.tobytes()
    np.testing.assert_array_equal(whole(only(save_dicom(tmp_path / "a.dcm", tags, syntax)))[0], volume[0])


def test_lossy_jpeg_of_12_bits(tmp_path, volume):
    plane = (volume[0] + 2000).astype(np.uint16)
    tags = dicom_tags(plane, BitsStored=12, HighBit=11)
    tags.PixelData = encaps.encapsulate([imagecodecs.jpeg8_encode(plane, level=100)])
    source = only(save_dicom(tmp_path / "a.dcm", tags, uid.JPEGExtended12Bit))
    np.testing.assert_allclose(whole(source)[0], plane, atol=3)


def test_colour_frames(tmp_path, rng):
    frames = rng.integers(0, 256, (2, 6, 7, 3), np.uint8)
    tags = dicom_tags(frames, "RGB")
    tags.compress(uid.RLELossless)
    path = save_dicom(tmp_path / "a.dcm", tags)
    np.testing.assert_array_equal(whole(only(path)), np.moveaxis(frames, 3, 0))
    np.testing.assert_array_equal(as_rows(sources(path, axes="nyx")), np.moveaxis(frames, 3, 1))


def test_a_file_without_a_preamble(tmp_path, volume):
    tags = dicom_tags(volume[0])
    del tags.file_meta
    tags.save_as(tmp_path / "a.dcm", implicit_vr=True)
    np.testing.assert_array_equal(whole(only(tmp_path / "a.dcm"))[0], volume[0])


def test_radiographs_of_one_series_are_images(tmp_path, volume):
    write_series(tmp_path, volume[:2], photometric="MONOCHROME1", Modality="DX", ImagePositionPatient=None)
    items = sources(tmp_path)
    np.testing.assert_array_equal(as_rows(items)[:, 0], volume[1::-1])
    assert "MONOCHROME1" in items["IM1"].warnings[0]


def test_the_patient_is_kept_only_to_group_folds(tmp_path, volume):
    source = only(
        write_series(tmp_path, volume, PatientName="Doe^Jane", PatientID="P-123", PatientBirthDate="19700101")
    )
    assert source.traits.subject == "P-123"
    assert not [word for word in (b"Doe", b"19700101") if word in pickle.dumps(source)]
    assert "P-123" not in repr((source.id, source.warnings))


def test_sloppy_files_are_read_quietly_by_many_threads(tmp_path, volume):
    tags = dicom_tags(volume[0])
    tags.PixelData += bytes(10)
    path = save_dicom(tmp_path / "a.dcm", tags, uid.DeflatedExplicitVRLittleEndian)
    source, filters = only(path), list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(whole, [source] * 20)), [volume[:1]] * 20)
    assert warnings.filters == filters
