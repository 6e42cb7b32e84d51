"""DICOM SEG and RTSTRUCT, laid on the series that they refer to."""

import numpy as np
import pydicom
import pytest
from pydicom import uid

import patchwell as pw
from support.dicom import dicom_tags, save_dicom, write_series

VOLUME = np.arange(4 * 5 * 7, dtype=np.int16).reshape(4, 5, 7)
FRAME = np.arange(35).reshape(5, 7) % 4 == 1


def group(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return [dataset]


def write_seg(path, frames, depths, segments, series="1.2.3", corner=(-10, 20), axes=(1, 0, 0, 0, 1, 0), **tags):
    per_frame = [
        group(
            PlanePositionSequence=group(ImagePositionPatient=[*corner, depth]),
            SegmentIdentificationSequence=group(ReferencedSegmentNumber=segment),
        )[0]
        for depth, segment in zip(depths, segments, strict=True)
    ]
    frames = np.array(frames)
    dataset = dicom_tags(
        frames.astype(np.uint8),
        SOPClassUID=uid.SegmentationStorage,
        Modality="SEG",
        SeriesInstanceUID="1.9",
        ImageOrientationPatient=list(axes),
        ReferencedSeriesSequence=group(SeriesInstanceUID=series),
        SegmentSequence=group(SegmentNumber=1, SegmentLabel="liver") + group(SegmentNumber=2, SegmentLabel="cyst"),
        PerFrameFunctionalGroupsSequence=per_frame,
        **tags,
    )
    if frames.dtype == bool:
        bits = np.packbits(frames, bitorder="little").tobytes()
        dataset.update({"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0, "PixelData": bits})
    return save_dicom(path, dataset)


def write_rtstruct(path, rectangles):
    contours = []
    for depth, (top, left, bottom, right) in rectangles:
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
        numbers = [(-10 + 0.25 * (x - 0.5), 20 + 0.5 * (y - 0.5), depth) for x, y in corners]
        contours += group(ContourGeometricType="CLOSED_PLANAR", ContourData=np.ravel(numbers).tolist())
    marker = group(ContourGeometricType="POINT", ContourData=[0, 0, 0])
    series = group(RTReferencedSeriesSequence=group(SeriesInstanceUID="1.2.3"))
    (dataset,) = group(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID="1.8",
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=group(RTReferencedStudySequence=series),
        StructureSetROISequence=group(ROINumber=4, ROIName="body") + group(ROINumber=5, ROIName="isocentre"),
        ROIContourSequence=group(ReferencedROINumber=5, ContourSequence=marker)
        + group(ReferencedROINumber=4, ContourSequence=contours),
    )
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    return save_dicom(path, dataset, uid.ImplicitVRLittleEndian)


def prepare(tmp_path, **options):
    return pw.prepare(tmp_path / "in", tmp_path / "out.zarr", masks=tmp_path / "in", **options)


def test_objects_go_by_their_series_and_not_by_their_names(tmp_path):
    write_series(tmp_path / "in/p1", VOLUME)
    write_series(tmp_path / "in/p2", VOLUME, SeriesInstanceUID="1.2.4")
    write_seg(tmp_path / "in/p2/seg", [FRAME, ~FRAME, FRAME], [6, 2, 2], [1, 2, 1])
    # Its rows and columns run the other way, and it covers a part of each slice.
    write_seg(tmp_path / "in/p1.dcm", [FRAME[:3]] * 2, [0, 4], [2, 2], "1.2.4", (-8.5, 22), (-1, 0, 0, 0, -1, 0))
    dataset = prepare(tmp_path)
    assert list(dataset.classes[1:]) == ["liver", "cyst"]
    empty = np.zeros((5, 7))
    np.testing.assert_array_equal(dataset["p1"].read_mask(), [empty, 2 - FRAME, empty, FRAME])
    turned = np.pad(2 * FRAME[2::-1, ::-1], ((2, 0), (0, 0)))
    np.testing.assert_array_equal(dataset["p2"].read_mask(), [turned, empty, turned, empty])


@pytest.mark.parametrize(
    ("kind", "values", "expected"), [("FRACTIONAL", [127, 128, 255], [0, 2, 2]), ("LABELMAP", [0, 1, 2], [0, 1, 2])]
)
def test_fractions_and_label_maps_on_single_slices(tmp_path, kind, values, expected):
    write_series(tmp_path / "in/p1", VOLUME)
    pattern = VOLUME[0] % 3
    write_seg(tmp_path / "in/seg.dcm", np.take(values, [pattern] * 2), [0, 2], [2, 2], SegmentationType=kind)
    dataset = prepare(tmp_path, axes="yx")
    np.testing.assert_array_equal(dataset["p1/IM3"].read_mask(), np.take(expected, pattern))
    assert not dataset["p1/IM2"].read_mask().any()


def test_contours_with_a_hole_on_uneven_slices(tmp_path, caplog):
    write_series(tmp_path / "in/p1", VOLUME, depths=[0, 1, 2, 9])
    write_rtstruct(tmp_path / "in/p1/rs.dcm", [(2, (0, 1, 4, 6)), (2, (1, 2, 2, 4)), (20, (0, 0, 1, 1))])
    dataset = prepare(tmp_path)
    expected = np.zeros(VOLUME.shape)
    expected[2, :4, 1:6] = 1
    expected[2, 1, 2:4] = 0
    np.testing.assert_array_equal(dataset[0].read_mask(), expected)
    assert list(dataset.classes[1:]) == ["body"]
    assert "beyond its item's first or last slice" in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"depths": [0, 3]}, "frame 2: it lies between two slices of p1"),
        ({"segments": [1, 3]}, "frame 2: it shows segment 3"),
        ({"axes": (1, 0, 0, 0, 0, 1)}, "frame 1: it isn't parallel"),
        ({"series": "1.7"}, "it has no mask .* drawn on another series"),
    ],
)
def test_frames_that_dont_fit_are_named(tmp_path, changes, cause):
    write_series(tmp_path / "in/p1", VOLUME)
    write_seg(tmp_path / "in/p1.dcm", [FRAME] * 2, **{"depths": [0, 2], "segments": [1, 2]} | changes)
    with pytest.raises(pw.SourceError, match=cause):
        prepare(tmp_path)


def test_a_cut_structure_set(tmp_path):
    write_series(tmp_path / "in/p1", VOLUME)
    path = write_rtstruct(tmp_path / "in/rs.dcm", [(0, (0, 1, 4, 6)), (2, (1, 2, 2, 4))])
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(pw.SourceError, match=r"rs\.dcm: it is cut short"):
        prepare(tmp_path)
