"""A header that claims the impossible makes a bad input that names the cause, and takes no time or memory."""

import json
import struct

import h5py
import nibabel
import numpy as np
import pytest
import tifffile

import patchwell as pw
from support.dicom import dicom_tags, save_dicom
from support.formats import write_em, write_mgh
from support.inputs import write_mrc, write_ome_zarr, write_zarr
from support.sources import allocating_less_than, only, patch_bytes

VOLUME = np.ones((4, 5, 6), np.uint16)
# Python 3.14 parses as deep as its stack allows.
DEEP = "[" * 500_000 + "]" * 500_000
HUGE = 2**31 - 1


def huge_mrc(folder):
    patch_bytes(write_mrc(folder / "a.mrc", VOLUME), 0, struct.pack("<3i", HUGE, HUGE, HUGE))


def huge_npy(folder):
    with (folder / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**30,) * 3})


def huge_nifti(folder):
    nibabel.Nifti2Image(VOLUME, np.eye(4)).to_filename(folder / "a.nii")
    patch_bytes(folder / "a.nii", 24, struct.pack("<3q", 2**62, 2**62, 2**62))


def huge_em(folder):
    patch_bytes(write_em(folder / "a.em", VOLUME.astype("f4")), 4, struct.pack("<3i", HUGE, HUGE, HUGE))


def huge_mgh(folder):
    write_mgh(folder / "a.mgh", VOLUME.astype("f4"))
    patch_bytes(folder / "a.mgh", 4, struct.pack(">4i", HUGE, HUGE, HUGE, HUGE))


def huge_analyze(folder):
    nibabel.AnalyzeImage(VOLUME.astype("f4"), np.eye(4)).to_filename(folder / "a.hdr")
    patch_bytes(folder / "a.hdr", 42, struct.pack("<3h", 32767, 32767, 32767))


def metaimage_with(folder, lines):
    (folder / "a.mha").write_text(f"ElementType = MET_UCHAR|{lines}|0 0 0".replace("|", "\n"))


def huge_compressed_metaimage(folder):
    metaimage_with(folder, "NDims = 3|DimSize = 999 999 999|CompressedData = True|ElementDataFile = LOCAL")


def huge_text_metaimage(folder):
    metaimage_with(folder, f"NDims = 2|DimSize = {HUGE} {HUGE}|BinaryData = False|ElementDataFile = LOCAL")


def countless_metaimage_axes(folder):
    metaimage_with(folder, f"NDims = {HUGE}|DimSize = 2 2|ElementDataFile = LOCAL")


def countless_data_files(folder):
    metaimage_with(folder, f"NDims = 3|DimSize = 2 2 {HUGE}|ElementDataFile = s%d.raw 1 {HUGE} 1")


def countless_nrrd_lines(folder):
    lines = f"NRRD0004|type: uchar|dimension: 2|sizes: 2 2|encoding: raw|line skip: {HUGE}||abcd"
    (folder / "a.nrrd").write_text(lines.replace("|", "\n"))


def zarr_of_shape(folder, shape, axes):
    file = write_zarr(folder / "a.zarr", VOLUME, axes) / "zarr.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"shape": shape}))


def huge_zarr(folder):
    zarr_of_shape(folder, [10**9] * 3, "zyx")


def countless_zarr_items(folder):
    zarr_of_shape(folder, [10**18, 5, 6], "tyx")


def deep_zarr_3(folder):
    (write_zarr(folder / "a.zarr", VOLUME) / "zarr.json").write_text(DEEP)


def deep_zarr_2(folder):
    (write_ome_zarr(folder / "a.zarr", VOLUME) / ".zattrs").write_text(f'{{"multiscales": {DEEP}}}')


def huge_hdf5(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("raw", (10**6,) * 3, "u1", chunks=(1, 8, 8)).attrs["element_size_um"] = [1, 1, 1]


def deep_hdf5(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("raw", data=VOLUME).attrs["axistags"] = DEEP


def countless_dicom_frames(folder):
    tags = dicom_tags(VOLUME)
    tags.Rows = 0
    tags.NumberOfFrames = HUGE
    save_dicom(folder / "a.dcm", tags)


def countless_ome_planes(folder):
    tifffile.imwrite(folder / "a.ome.tif", VOLUME, photometric="minisblack", metadata={"axes": "ZYX"})
    xml = tifffile.tiffcomment(folder / "a.ome.tif")
    tifffile.tiffcomment(folder / "a.ome.tif", xml.replace('SizeZ="4"', 'SizeZ="99999999"').encode())


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (huge_mrc, "cut short"),
        (huge_npy, "cut short"),
        (huge_nifti, "cut short"),
        (huge_em, "cut short"),
        (huge_mgh, "cut short"),
        (huge_analyze, "cut short"),
        (huge_compressed_metaimage, "cut short"),
        (huge_text_metaimage, "cut short"),
        (countless_metaimage_axes, "2 numbers in `DimSize`"),
        (countless_data_files, "the limit is 100,000"),
        (countless_nrrd_lines, "cut short"),
        (huge_zarr, "over the limit"),
        (huge_hdf5, "over the limit"),
        (countless_zarr_items, "over the limit"),
        (countless_dicom_frames, "describes no pixels"),
        (countless_ome_planes, "cut short"),
        (deep_zarr_2, "nested too deeply"),
        (deep_zarr_3, "nested too deeply"),
        (deep_hdf5, "nested too deeply"),
    ],
)
def test_an_absurd_header_is_a_bad_input(tmp_path, write, cause):
    (tmp_path / "raw").mkdir()
    write(tmp_path / "raw")
    prepare = pw.prepare
    with allocating_less_than(100_000_000), pytest.raises(pw.SourceError, match=rf"raw[/\\]a\.[\w.]+: .*{cause}"):
        prepare(tmp_path / "raw", tmp_path / "out")


@pytest.mark.parametrize("size", [float("nan"), float("inf"), -1.0, 1e308, 1e-320])
def test_an_absurd_voxel_size_is_unknown(tmp_path, size):
    path = write_ome_zarr(tmp_path / "a.zarr", VOLUME, scale=[size, 1.0, 1.0])
    assert only(path).geometry.spacing is None
    with pytest.raises(pw.SourceError, match="voxel size is unknown"):
        pw.prepare(path, tmp_path / "out", resample="2A")


@pytest.mark.parametrize(
    ("text", "cause"), [(DEEP, "nested too deeply"), ('{"channel_names": 2}', "must list")], ids=["deep", "number"]
)
def test_an_absurd_description_of_a_layout(tmp_path, text, cause):
    write_mrc(tmp_path / "raw/imagesTr/a_0000.mrc", VOLUME)
    (tmp_path / "raw/dataset.json").write_text(text)
    with pytest.raises(pw.SourceError, match=rf"dataset\.json: .*{cause}"):
        pw.prepare(tmp_path / "raw", tmp_path / "out")
