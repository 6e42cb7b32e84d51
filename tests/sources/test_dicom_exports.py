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
from patchwell.formats.dicom import repeats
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
        (3, {"SeriesDescription": "AAHead_Scout", "Modality": "MR"}),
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


@pytest.mark.parametrize(
    "tags",
    [
        {"SeriesDescription": "WB low dose survey 2.0"},
        {"SeriesDescription": "Skeletal survey STIR", "Modality": "MR"},
        {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]},
    ],
)
def test_a_scan_is_kept_though_its_words_are_a_scouts(tmp_path, volume, tags):
    write_series(tmp_path / "a", volume)
    write_series(tmp_path / "b", -volume, **tags)
    np.testing.assert_array_equal(as_rows(sources(tmp_path))[:, 0], [volume, -volume])


def test_a_second_stack_in_a_series_is_not_taken_for_reference_images(tmp_path, volume):
    write_series(write_series(tmp_path, volume), volume[:3, :4], "A{}", ImageType=["DERIVED", "SECONDARY"])
    assert "differ in size" in refusal(tmp_path)


def test_a_dataset_of_scouts_grows(tmp_path, volume):
    for patient in range(2):
        write_series(tmp_path / f"raw/{patient}", volume[:1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
        assert len(pw.prepare(tmp_path / "raw", tmp_path / "out")) == patient + 1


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


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("group", "creator", "element", "kind", "values"),
    [
        (0x0019, "SIEMENS MR HEADER", 0x0C, "IS", [0, 800]),
        (0x2001, "Philips Imaging DD 001", 0x03, "FL", [0.0, 800.0]),
        (0x0043, "GEMS_PARM_01", 0x39, "IS", [[10**9, 8, 0, 0], [800, 8, 0, 0]]),
    ],
)
def test_vendors_b_values_order_the_channels(tmp_path, rng, volume, syntax, group, creator, element, kind, values):
    for patient in range(2):
        write_shuffled(tmp_path / f"p{patient}", rng, [volume, -volume], lambda _: {"PatientID": "A"})
    for path in tmp_path.glob("p*/*.dcm"):
        tags = pydicom.dcmread(path)
        is_weighted = bool(tags.pixel_array.max() < 0)
        tags.PatientID = path.parent.name
        # The weighted volume is numbered first for one patient, and last for the other.
        if tags.ImagePositionPatient[2] == 0:
            tags.InstanceNumber = 100 + (is_weighted == (tags.PatientID == "p0"))
        tags.private_block(group, "ANOTHER", create=True).add_new(element, "IS", 5)
        tags.private_block(group, creator, create=True).add_new(element, kind, values[is_weighted])
        save_dicom(path, tags, syntax)
    assert_unmixed(tmp_path / "p0", [volume, -volume])
    np.testing.assert_array_equal(as_rows(sources(tmp_path, axes="czyx")), [[volume, -volume]] * 2)


@pytest.mark.parametrize(
    ("tag", "second"), [("EchoNumbers", [0, 2, 4, 6]), ("EchoNumbers", [1, 3, 5, 7]), ("AcquisitionNumber", [0.5, 2.5])]
)
def test_repeats_at_other_positions(tmp_path, rng, volume, tag, second):
    volumes = [volume, -volume[: len(second)]]
    write_shuffled(tmp_path, rng, volumes, lambda repeat: {tag: repeat}, [[0, 2, 4, 6, 8], second])
    assert_unmixed(tmp_path, volumes)


def test_repeats_that_were_stored_mixed_are_converted_again(tmp_path, rng, volume, monkeypatch):
    def stored_volumes():
        return sorted(item.read()[0].tolist() for item in pw.prepare(tmp_path / "raw", tmp_path / "out"))

    write_shuffled(tmp_path / "raw", rng, [volume, -volume], lambda repeat: {"AcquisitionNumber": repeat})
    expected = sorted([volume.tolist(), (-volume).tolist()])
    with monkeypatch.context() as patch:
        patch.setattr(repeats, "_acquisition_order", repeats.stored_order)
        assert stored_volumes() != expected
    assert stored_volumes() == expected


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


def test_joined_slices_stay_joined_beside_a_stored_multi_frame_file(tmp_path, volume):
    save_dicom(tmp_path / "raw/s/frames.dcm", dicom_tags(volume))
    for z, plane in enumerate(volume):
        tags = dicom_tags(plane, ImagePositionPatient=[0, 0, z], SeriesInstanceUID=f"1.{z}")
        save_dicom(tmp_path / f"raw/s/{z}.dcm", tags)
    for _ in range(2):
        dataset = pw.prepare(tmp_path / "raw", tmp_path / "out")
        assert (dataset.ids, dataset["s"].shape) == (["s", "s/frames"], volume.shape)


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

    del tags[0x0029, 0x1010]
    tags.save_as(path)
    assert only(path).native.shape == source.native.shape
    assert "may run the other way" in only(path).warnings[0]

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


def test_a_new_series_does_not_rename_its_study(tmp_path, volume):
    for number in (1, 2):
        tags = {"SeriesInstanceUID": f"1.{number}", "SeriesDescription": f"T{number}", "StudyInstanceUID": "2.1"}
        write_series(tmp_path / f"raw/study/{number}", number * volume, **tags)
        assert pw.prepare(tmp_path / "raw", tmp_path / "out", axes="czyx", channels=["t1"]).ids == ["study/1"]


def test_a_scan_has_the_channels_and_polarity_of_training(tmp_path, volume):
    write_study(tmp_path / "raw/p1", volume, 1, "S{}/IM")
    dataset = pw.prepare(tmp_path / "raw", tmp_path / "out", axes="czyx", channels=["t2", "t1"], monochrome1="invert")
    dataset.patches(4).preprocessing.save(tmp_path / "model.json")
    for number, (name, values) in enumerate({"T1": volume, "DWI": volume[:3], "T2": -volume}.items()):
        tags = {"SeriesInstanceUID": f"1.{number}", "SeriesNumber": number, "SeriesDescription": name}
        write_series(tmp_path / "new", -1 - values, name + "_{}", photometric="MONOCHROME1", **tags)
    (item,) = pw.scan(tmp_path / "new", like=tmp_path / "model.json")
    np.testing.assert_array_equal(item.read(), [-volume, volume])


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
