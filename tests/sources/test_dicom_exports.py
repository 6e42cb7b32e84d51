"""DICOM as hospitals export it, simulated but for nibabel's mosaics."""

import gzip
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid

import patchwell as pw
from support.dicom import dicom_tags, save_dicom, write_series
from support.sources import as_rows, only, opened, refusal, sources, whole

AXIAL, CORONAL, SAGITTAL = [1, 0, 0, 0, 1, 0], [1, 0, 0, 0, 0, -1], [0, 1, 0, 0, 0, -1]


@pytest.fixture
def volume(rng):
    return rng.integers(1, 2000, (5, 6, 7), np.int16)


def notes(result):
    assert not result.diagnostics.errors
    return "\n".join(result.diagnostics.warnings)


def write_three_planes(folder, volume):
    for number, orientation in enumerate([AXIAL, CORONAL, SAGITTAL]):
        tags = {"ImageOrientationPatient": orientation, "SeriesInstanceUID": "1.9", "Modality": "MR"}
        write_series(folder, volume[:2], f"loc{number}_{{}}", **tags)


@pytest.mark.parametrize("folder", ["p/scan", "p/other"])
@pytest.mark.parametrize(
    ("count", "tags"),
    [
        (2, {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}),
        (3, {"SeriesDescription": "AAHead_Scout"}),
        (2, {"SeriesDescription": "Dose Report", "ImagePositionPatient": None}),
        (1, {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}),
        (1, {"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED"]}),
        (2, {"SOPClassUID": uid.SecondaryCaptureImageStorage, "ImagePositionPatient": None}),
    ],
)
def test_what_only_accompanies_a_scan_is_left_out(tmp_path, volume, folder, count, tags):
    write_series(tmp_path / "p/scan", volume)
    write_series(tmp_path / folder, -volume[:count], "extra{}", SeriesInstanceUID="1.9", **tags)
    result = opened(tmp_path)
    np.testing.assert_array_equal(as_rows(result.sources)[:, 0], [volume])
    assert "were left out: p/" in notes(result)


def test_a_three_plane_localiser_is_left_out_unless_it_is_alone(tmp_path, volume):
    write_three_planes(tmp_path / "loc", volume)
    assert [source.native.shape for source in sources(tmp_path).values()] == [(6, 7)] * 6
    write_series(tmp_path / "scan", volume)
    assert list(sources(tmp_path)) == ["scan"]


def test_radiographs_stored_as_captures_are_items(tmp_path, volume):
    tags = {"Modality": "CR", "ImagePositionPatient": None}
    write_series(tmp_path / "a", volume[:2], SOPClassUID=uid.SecondaryCaptureImageStorage, **tags)
    write_series(tmp_path / "b", volume[:1], SeriesDescription="Skeletal survey", **tags)
    assert list(sources(tmp_path)) == ["b/IM1", "a/IM1", "a/IM2"]


@pytest.mark.parametrize("tags", [{"ImageType": ["DERIVED", "SECONDARY"]}, {"InstanceNumber": 0}])
def test_a_reference_image_inside_a_series(tmp_path, volume, tags):
    write_series(write_series(tmp_path / "s", volume), -volume[:1], "A{}", ImageOrientationPatient=CORONAL, **tags)
    result = opened(tmp_path)
    np.testing.assert_array_equal(whole(result.sources["s"])[0], volume)
    assert "left out: s/A1" in notes(result)


def write_shuffled(folder, rng, volumes, tags_of, depths=None):
    """Neither names nor instance numbers say which volume a slice is of."""
    names = iter(rng.permutation(100))
    for repeat, volume in enumerate(volumes):
        for z, plane in enumerate(volume):
            name = int(next(names))
            position = [0, 0, depths[repeat][z] if depths else z]
            tags = dicom_tags(plane, Modality="MR", ImagePositionPatient=position, InstanceNumber=name)
            tags.update(tags_of(repeat))
            save_dicom(folder / f"{name}.dcm", tags)


def assert_unmixed(folder, volumes):
    found = [whole(source)[0].tolist() for source in sources(folder).values()]
    assert sorted(found) == sorted(volume.tolist() for volume in volumes)


@pytest.mark.parametrize(
    "tags_of",
    [
        lambda repeat: {"AcquisitionNumber": repeat},
        lambda repeat: {"AcquisitionTime": f"12000{repeat}"},
        lambda repeat: {"EchoTime": 5 + repeat},
        lambda repeat: {"DiffusionBValue": 500.0 * repeat},
        lambda repeat: {"TriggerTime": 40 * repeat},
        lambda repeat: {"TemporalPositionIdentifier": repeat},
        lambda repeat: {"ImageType": ["ORIGINAL", "PRIMARY", "MPR"[repeat]]},
    ],
)
def test_repeats_are_never_mixed(tmp_path, rng, volume, tags_of):
    volumes = [volume, -volume, 2 * volume]
    write_shuffled(tmp_path, rng, volumes, tags_of)
    assert_unmixed(tmp_path, volumes)


@pytest.mark.parametrize(
    ("tag", "second"), [("EchoNumbers", [0, 2, 4, 6]), ("EchoNumbers", [1, 3, 5, 7]), ("AcquisitionNumber", [0.5, 2.5])]
)
def test_repeats_at_other_positions(tmp_path, rng, volume, tag, second):
    volumes = [volume, -volume[: len(second)]]
    write_shuffled(tmp_path, rng, volumes, lambda repeat: {tag: repeat}, [[0, 2, 4, 6, 8], second])
    assert_unmixed(tmp_path, volumes)


def test_interleaved_passes_are_one_volume(tmp_path, rng, volume):
    passes = [volume[::2], volume[1::2]]
    write_shuffled(tmp_path, rng, passes, lambda repeat: {"AcquisitionNumber": repeat}, [[0, 2, 4], [1, 3]])
    assert_unmixed(tmp_path, [volume])


def test_repeats_that_nothing_tells_apart_are_refused(tmp_path, rng, volume):
    write_shuffled(tmp_path, rng, [volume, -volume], lambda _: {"InstanceNumber": 1})
    assert "no tag tells their acquisitions apart" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("sequence", "tag"), [("FrameContentSequence", "TemporalPositionIndex"), ("MREchoSequence", "EffectiveEchoTime")]
)
def test_repeats_among_enhanced_frames(tmp_path, rng, volume, sequence, tag):
    volumes = np.stack([volume, -volume])
    order = rng.permutation(10)
    tags = dicom_tags(volumes.reshape(10, 6, 7)[order], PerFrameFunctionalGroupsSequence=[])
    for repeat, z in (divmod(int(frame), 5) for frame in order):
        group = pydicom.Dataset()
        group.update({"PlanePositionSequence": [pydicom.Dataset()], sequence: [pydicom.Dataset()]})
        group.PlanePositionSequence[0].ImagePositionPatient = [0, 0, z]
        group[sequence][0].update({tag: repeat + 1})
        tags.PerFrameFunctionalGroupsSequence.append(group)
    assert_unmixed(save_dicom(tmp_path / "a.dcm", tags), volumes)


def test_a_series_id_on_every_slice(tmp_path, volume):
    for z, plane in enumerate(volume):
        save_dicom(
            tmp_path / f"s/{z}.dcm", dicom_tags(plane, ImagePositionPatient=[0, 0, z], SeriesInstanceUID=f"1.{z}")
        )
    source = only(tmp_path)
    np.testing.assert_array_equal(whole(source)[0], volume)
    assert "series id of its own" in source.warnings[0]
    (tmp_path / "s/2.dcm").unlink()
    result = opened(tmp_path)
    assert len(result.sources) == 4
    assert "series id of its own and is a 2D item" in notes(result)


def test_a_real_mosaic_is_as_nibabel_reads_it(tmp_path):
    path = tmp_path / "a.dcm"
    packed = Path(nibabel.__file__).parent / "nicom/tests/data/siemens_dwi_1000.dcm.gz"
    path.write_bytes(gzip.decompress(packed.read_bytes()))
    tags = pydicom.dcmread(path)
    # Its pixels were blanked.
    tags.PixelData = np.random.default_rng(0).integers(0, 4096, (tags.Rows, tags.Columns), np.uint16).tobytes()
    tags.save_as(path)
    source = only(path)
    with warnings.catch_warnings(action="ignore"):
        from nibabel.nicom.dicomwrappers import wrapper_from_file
    expected = wrapper_from_file(path)
    np.testing.assert_array_equal(whole(source)[0], np.moveaxis(expected.get_data(), 2, 0))
    to_ras = np.diag([-1, -1, 1, 1]) @ expected.affine
    np.testing.assert_allclose(source.to_world.nifti, to_ras[:, [1, 0, 2, 3]], atol=1e-3)
    assert not source.warnings

    tags.remove_private_tags()
    tags.save_as(path)
    assert "Siemens mosaic" in refusal(path)


def test_a_tiled_slide_is_refused_unless_its_tiles_are_wanted(tmp_path, volume):
    path = save_dicom(tmp_path / "a.dcm", dicom_tags(volume[:4], Modality="SM", TotalPixelMatrixRows=12))
    assert "tiled slide" in refusal(path)
    np.testing.assert_array_equal(as_rows(sources(path, axes="nyx"))[:, 0], volume[:4])


@pytest.mark.parametrize(("dtype", "total"), [(np.uint16, 4095), (np.int16, -1)])
@pytest.mark.parametrize(
    ("photometric", "shape"), [("MONOCHROME1", None), ("MONOCHROME1", "INVERSE"), ("MONOCHROME2", "INVERSE")]
)
def test_inverting_gives_one_polarity(tmp_path, volume, dtype, total, photometric, shape):
    picture = volume[0].astype(dtype)
    usual = {"Modality": "DX", "BitsStored": 12, "HighBit": 11, "RescaleSlope": 2, "RescaleIntercept": -7}
    for name, pixels, padding, tags in [
        ("a", picture, 3, {}),
        ("b", total - picture, total - 3, {"photometric": photometric, "PresentationLUTShape": shape}),
    ]:
        dataset = dicom_tags(pixels, **usual, **tags)
        dataset.add_new("PixelPaddingValue", "US" if total > 0 else "SS", padding)
        save_dicom(tmp_path / f"{name}.dcm", dataset)
    items = sources(tmp_path, monochrome1="invert")
    np.testing.assert_array_equal(as_rows(items)[:, 0], [2 * volume[0] - 7] * 2)
    assert [(source.traits.padding, source.warnings) for source in items.values()] == [((-1, -1), ())] * 2
    assert "polarities are mixed" in notes(opened(tmp_path))
    assert not notes(opened(tmp_path, monochrome1="keep"))


def write_study(folder, volume, patient, layout):
    for number, (description, values) in enumerate({"T2": -volume, "T1": volume, "Scout": volume[:2]}.items()):
        path = folder / layout.format(number)
        tags = {
            "SeriesInstanceUID": f"1.{patient}.{number}",
            "SeriesNumber": number,
            "StudyInstanceUID": f"2.{patient}",
        }
        write_series(
            path.parent, values, path.name + "{}", SeriesDescription=description, PatientID=f"Doe{patient}", **tags
        )


@pytest.mark.parametrize("layout", ["S{}_", "S{}/IM"])
def test_the_series_of_a_study_as_channels(tmp_path, volume, layout):
    raw = tmp_path / "raw"
    for patient in (1, 2):
        write_study(raw / f"p{patient}", patient * volume, patient, layout)
    dataset = pw.prepare(raw, tmp_path / "out", axes="czyx")
    assert (dataset.ids, dataset[0].channel_names, dataset[0].spacing) == (["p1", "p2"], ("t1", "t2"), (2, 0.5, 0.25))
    np.testing.assert_array_equal(dataset[1].read(), [2 * volume, -2 * volume])
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file() and b"Doe" in path.read_bytes()]

    tags = {"SeriesInstanceUID": "1.7", "StudyInstanceUID": "2.1", "PatientID": "Doe1"}
    write_series(raw / "p1/more", volume[:3], SeriesDescription="DWI", **tags)
    with pytest.raises(pw.SourceError, match="`channels` chooses among its series"):
        pw.prepare(raw, tmp_path / "out")
    dataset = pw.prepare(raw, tmp_path / "out", channels=["T2", "t1"])
    np.testing.assert_array_equal(dataset["p1"].read(), [-volume, volume])


def test_a_new_series_does_not_rename_the_first(tmp_path, volume):
    raw = tmp_path / "raw"
    write_series(raw / "s", volume, "B{}", SeriesNumber=2)
    (before,) = pw.prepare(raw, tmp_path / "out")
    write_series(raw / "s", -volume, "A{}", SeriesNumber=3, SeriesInstanceUID="1.9")
    for _ in range(2):
        dataset = pw.prepare(raw, tmp_path / "out")
        assert dataset.ids == ["s", "s/3"]
        assert (dataset["s"].zarr_path, dataset["s"].fold) == (before.zarr_path, before.fold)
        np.testing.assert_array_equal(dataset["s/3"].read()[0], -volume)

    assert pw.prepare(raw, tmp_path / "fresh").ids == ["s/2", "s/3"]
    for path in raw.glob("s/A*"):
        path.unlink()
    assert pw.prepare(raw, tmp_path / "fresh", remove_missing=True).ids == ["s/2"]
