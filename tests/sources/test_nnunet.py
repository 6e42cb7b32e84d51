"""Simulated raw datasets of nnU-Net, in each form that it reads."""

import json
import os
import re
import shutil

import nibabel
import nrrd
import numpy as np
import pytest
import tifffile
from PIL import Image

import patchwell as pw


def write(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(array).save(path)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, array, photometric="rgb" if array.shape[-1] == 3 else "minisblack")
    elif path.suffix == ".nrrd":
        nrrd.write(str(path), array, index_order="C")
    elif path.suffix == ".mha":
        sides = " ".join(map(str, array.shape[::-1]))
        fields = f"ObjectType = Image\nNDims = {array.ndim}\nDimSize = {sides}\nElementType = MET_UCHAR\n"
        path.write_bytes(f"{fields}ElementDataFile = LOCAL\n".encode() + array.tobytes())
    else:
        nibabel.Nifti1Image(array.T, np.eye(4)).to_filename(path)


def describe(root, channels, **more):
    root.mkdir(exist_ok=True)
    content = {"channel_names": dict(enumerate(channels)), "labels": {"background": 0, "organ": 1}, **more}
    (root / "dataset.json").write_text(json.dumps(content))
    return root


def make(root, rng, ending, channels, shape):
    images = rng.integers(0, 256, (2, len(channels), *shape), np.uint8)
    masks = rng.integers(0, 2, (2, *shape), np.uint8)
    for case, channel in np.ndindex(2, len(channels)):
        write(root / f"imagesTr/case_{case}_{channel:04}{ending}", images[case, channel])
        write(root / f"labelsTr/case_{case}{ending}", masks[case])
    describe(root, channels, file_ending=ending)
    return images, masks


def assert_holds(dataset, images, masks):
    np.testing.assert_array_equal([item.read() for item in dataset], images)
    np.testing.assert_array_equal([item.read_mask() for item in dataset], masks)


@pytest.mark.parametrize("channels", ["A", "AB"])
@pytest.mark.parametrize("shape", [(6, 8), (1, 6, 8), (5, 6, 8)])
@pytest.mark.parametrize("ending", [".tif", ".nii.gz", ".nrrd", ".mha"])
def test_every_format_opens_with_no_options(tmp_path, rng, ending, shape, channels):
    images, masks = make(tmp_path / "raw", rng, ending, channels, shape)
    if shape[0] == 1:
        images, masks = images[:, :, 0], masks[:, 0]
    dataset = pw.prepare(tmp_path / "raw", tmp_path / "out")
    assert_holds(dataset, images, masks)
    assert dataset[0].channel_names == tuple(channels)


@pytest.mark.parametrize("ending", [".png", ".tif"])
def test_colours_in_one_file(tmp_path, rng, ending):
    _, masks = make(tmp_path / "raw", rng, ending, "A", (6, 8))
    pictures = rng.integers(0, 256, (2, 6, 8, 3), np.uint8)
    for case, picture in enumerate(pictures):
        write(tmp_path / f"raw/imagesTr/case_{case}_0000{ending}", picture)
    dataset = pw.prepare(describe(tmp_path / "raw", "RGB", file_ending=ending), tmp_path / "out")
    assert_holds(dataset, np.moveaxis(pictures, 3, 1), masks)


def test_three_pages_are_slices_though_tifffile_calls_them_colours(tmp_path, rng):
    images, masks = make(tmp_path / "raw", rng, ".tif", "A", (3, 6, 8))
    for case in range(2):
        path = tmp_path / f"raw/imagesTr/case_{case}_0000.tif"
        tifffile.imwrite(path, images[case, 0], photometric="rgb", planarconfig="separate")
    assert_holds(pw.prepare(tmp_path / "raw", tmp_path / "out"), images, masks)


@pytest.mark.parametrize("channels", ["A", "AB"])
def test_sidecars_give_each_tiff_its_spacing(tmp_path, rng, caplog, channels):
    images, masks = make(tmp_path / "raw", rng, ".tif", channels, (5, 6, 8))
    for case, spacing in enumerate([[80, 7.6, 7.5], [2, 2, 9]]):
        for folder in ("imagesTr", "labelsTr"):
            (tmp_path / f"raw/{folder}/case_{case}.json").write_text(json.dumps({"spacing": spacing}))
    dataset = pw.prepare(tmp_path / "raw", tmp_path / "out")
    assert_holds(dataset, images, masks)
    np.testing.assert_allclose([item.spacing for item in dataset], [(80, 7.6, 7.5), (2, 2, 9)])
    assert "if it is x, y, z" in caplog.text
    (tmp_path / "raw/imagesTr/case_0.json").write_text('{"spacing": [1, 0, 1]}')
    with pytest.raises(pw.SourceError, match=r"case_0\.json: its `spacing` must be"):
        pw.prepare(tmp_path / "raw", tmp_path / "other")


@pytest.mark.parametrize(
    ("channels", "mode"),
    [(["CT"], "dataset"), (["ct", "CT"], "dataset"), (["T2"], "item"), (["CT", "PET"], ("dataset", "item"))],
)
def test_ct_channels_are_calibrated(tmp_path, rng, channels, mode):
    make(tmp_path / "raw", rng, ".nii.gz", channels, (5, 6, 8))
    assert pw.prepare(tmp_path / "raw", tmp_path / "out").patches(4).preprocessing.normalize == mode


def test_the_decathlon_has_channels_along_a_fourth_axis(tmp_path, rng):
    images = rng.integers(0, 256, (2, 2, 5, 6, 8), np.uint8)
    masks = images[:, 0] % 2
    for case in range(2):
        write(tmp_path / f"raw/imagesTr/prostate_{case}.nii.gz", images[case])
        write(tmp_path / f"raw/labelsTr/prostate_{case}.nii.gz", masks[case])
    write(tmp_path / "raw/imagesTs/prostate_2.nii.gz", images[1])
    (tmp_path / "raw/imagesTr/._prostate_0.nii.gz").write_bytes(b"left by macOS")
    content = {"modality": {"0": "T2", "1": "ADC"}, "labels": {"0": "background", "1": "PZ"}}
    (tmp_path / "raw/dataset.json").write_text(json.dumps(content))
    assert_holds(pw.prepare(tmp_path / "raw", tmp_path / "out"), images, masks)
    (item,) = pw.prepare(tmp_path / "raw", tmp_path / "test", subset="test")
    np.testing.assert_array_equal(item.read(), images[1])


@pytest.mark.parametrize("channels", [["t2"], ["t2", "adc"]])
def test_the_dataset_key_lists_files_that_lie_anywhere(tmp_path, rng, monkeypatch, channels):
    monkeypatch.setenv("SCANS", str(tmp_path / "scans"))
    images = rng.integers(0, 256, (2, len(channels), 5, 6, 8), np.uint8)
    masks = images[:, 0] % 2
    cases = {}
    for case, folder in enumerate(["../scans", "$SCANS"]):
        for channel, name in enumerate(channels):
            write(tmp_path / f"scans/{name}/{case}.nii", images[case, channel])
        write(tmp_path / f"drawn/{9 - case}.nii", masks[case])
        files = [f"{folder}/{name}/{case}.nii" for name in channels]
        cases[f"patient_{case}"] = {"images": files, "label": str(tmp_path / f"drawn/{9 - case}.nii")}
    raw = describe(tmp_path / "raw", channels, dataset=cases)
    for _ in range(2):
        dataset = pw.prepare(raw, tmp_path / "out")
        assert (dataset.ids, dataset.classes) == (["patient_0", "patient_1"], ["background", "organ"])
        assert_holds(dataset, images, masks)
    assert pw.prepare(raw, tmp_path / "out", exclude="patient_0").ids == ["patient_1"]
    (tmp_path / f"scans/{channels[-1]}/1.nii").unlink()
    with pytest.raises(pw.SourceError, match=r"1\.nii"):
        pw.prepare(raw, tmp_path / "other")


@pytest.mark.parametrize("encoding", ["raw", "gzip"])
@pytest.mark.parametrize("names", [["a/t2"], ["a/t2", "a/adc"], ["a/t2", "b/adc"]])
def test_a_change_to_the_data_of_a_listed_header_is_noticed(tmp_path, rng, names, encoding):
    headers = [f"{name}.nhdr" for name in names]
    raw = describe(tmp_path / "raw", names, dataset={"case": {"images": headers, "label": "c/mask.nhdr"}})
    for run in range(2):
        *channels, mask = arrays = rng.integers(0, 2, (len(names) + 1, 5, 6, 8), np.uint8)
        for name, array in zip([*headers, "c/mask.nhdr"], arrays, strict=True):
            path = raw / name
            path.parent.mkdir(exist_ok=True)
            nrrd.write(str(path), array, {"encoding": encoding}, index_order="C")
            path.write_text(re.sub(r"(?m)^#.*\n", "", path.read_text()))  # A comment has the time.
            os.utime(path, (1, 1))
            for data in path.parent.glob("*.raw*"):
                os.utime(data, (run + 1, run + 1))
        assert_holds(pw.prepare(raw, tmp_path / "out"), [channels], [mask])


def test_sidecars_serve_resampling_and_change_no_stored_key(tmp_path, rng, caplog):
    raw = tmp_path / "raw"
    make(raw, rng, ".tif", "A", (5, 6, 8))
    before = [item.zarr_path for item in pw.prepare(raw, tmp_path / "old")]
    for case in range(2):
        (raw / f"imagesTr/case_{case}.json").write_text('{"spacing": [2, 1, 1]}')
    assert [item.zarr_path for item in pw.prepare(raw, tmp_path / "old")] == before
    assert "sidecar was not read" in caplog.text

    assert pw.prepare(raw, tmp_path / "median", resample="median")[0].shape == (5, 6, 8)
    dataset = pw.prepare(raw, tmp_path / "new", resample="1mm")
    shutil.copytree(raw / "imagesTr", raw / "imagesTs")
    scanned = pw.scan(raw / "imagesTs", like=dataset.patches(4))
    assert dataset[0].shape == scanned[0].shape == (10, 6, 8)
