"""Simulated DICOM exports and nnU-Net datasets in a bucket."""

import json

import fsspec
import numpy as np
import pytest
import tifffile

import patchwell as pw
from support.dicom import write_series


def upload(folder, bucket):
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        fsspec.filesystem("s3").pipe(f"{bucket}/in/{file.relative_to(folder)}", file.read_bytes())
    return f"{bucket}/in"


def test_a_study_as_channels(bucket, tmp_path, rng):
    volumes = rng.integers(0, 2000, (3, 3, 6, 7), np.int16)
    for number, name in enumerate(["T1", "T2", "Scout"]):
        tags = {"SeriesInstanceUID": f"1.{number}", "SeriesDescription": name, "StudyInstanceUID": "2.1"}
        write_series(tmp_path / f"raw/p/{name}", volumes[number], Modality="MR", **tags)
    (item,) = pw.prepare(upload(tmp_path / "raw", bucket), tmp_path / "out", axes="czyx")
    assert item.id == "p"
    np.testing.assert_array_equal(item.read(), volumes[:2])


@pytest.mark.parametrize("files", [["imagesTr/a_0000.tif", "imagesTr/a_0001.tif"], ["t1/a.tif", "t2/a.tif"]])
def test_nnunet_with_a_sidecar(bucket, tmp_path, rng, files):
    raw = tmp_path / "raw"
    arrays = rng.integers(0, 2, (3, 5, 6, 8), np.uint8)
    for file, array in zip([*files, "labelsTr/a.tif"], arrays, strict=True):
        (raw / file).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(raw / file, array)
    (raw / files[0]).with_name("a.json").write_text('{"spacing": [3, 1, 1]}')
    content = {
        "channel_names": {"0": "T1", "1": "T2"},
        "labels": {"background": 0, "organ": 1},
        "dataset": {"a": {"images": files, "label": "labelsTr/a.tif"}},
    }
    (raw / "dataset.json").write_text(json.dumps(content))
    (item,) = pw.prepare(upload(raw, bucket), tmp_path / "out")
    assert item.spacing == (3, 1, 1)
    np.testing.assert_array_equal([*item.read(), item.read_mask()], arrays)
