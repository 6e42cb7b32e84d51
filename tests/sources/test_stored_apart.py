"""Reruns on datasets that hold a slide's photos, or the files of an OME-TIFF, as items of their own."""

import numpy as np
import pytest
import tifffile
import zarr

import patchwell as pw
from patchwell.formats.tiff import series
from patchwell.formats.zarr import image
from support.inputs import write_ome_zarr

OME = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">{}</OME>'
PIXELS = np.arange(32 * 48, dtype=np.uint16).reshape(32, 48)


def slide(folder):
    with tifffile.TiffWriter(folder / "a.tif") as file:
        file.write(PIXELS, description="Aperio Image Library\n|MPP = 0.25", tile=(16, 16), metadata=None)
        file.write(PIXELS[::4, ::4], description="Aperio Image Library\n48x32 -> 12x8", metadata=None)


def file_set(folder):
    planes = "".join(f'<TiffData FirstZ="{z}" IFD="0"><UUID FileName="z{z}.tif"/></TiffData>' for z in range(3))
    pixels = f'<Image><Pixels DimensionOrder="XYZCT" SizeZ="3" SizeC="1" SizeT="1">{planes}</Pixels></Image>'
    (folder / "a.companion.ome").write_text(OME.format(pixels))
    pointer = OME.format('<BinaryOnly MetadataFile="a.companion.ome"/>')
    for z in range(3):
        tifffile.imwrite(folder / f"z{z}.tif", PIXELS + z, description=pointer, metadata=None)


def converted_slide(folder):
    zarr.create_group(folder / "a.zarr", zarr_format=2, attributes={"bioformats2raw.layout": 3}).create_group("OME")
    (folder / "a.zarr/OME/METADATA.ome.xml").write_text(OME.format('<Image Name="40x"/><Image Name="label image"/>'))
    for number in range(2):
        write_ome_zarr(folder / f"a.zarr/{number}", PIXELS + number, "yx")


def described(data):
    return [(item.id, item.fold, item.shape, item.spacing) for item in data]


@pytest.mark.parametrize(
    ("write", "options", "ids_apart", "id_whole"),
    [
        (slide, {}, ["a/series0", "a/series1"], "a"),
        (file_set, {}, ["z0", "z1", "z2"], "z0"),
        (file_set, {"axes": "zyx"}, ["in"], "z0"),
        (converted_slide, {}, ["a/0", "a/1"], "a/0"),
    ],
)
def test_a_rerun_keeps_the_items(tmp_path, monkeypatch, write, options, ids_apart, id_whole):
    folder = tmp_path / "in"
    folder.mkdir()
    write(folder)
    with monkeypatch.context() as first_release:
        first_release.setattr(series, "scans_of", lambda tiff: [])
        first_release.setattr(series, "file_set_of", lambda path, tiff: None)
        first_release.setattr(image, "_is_slide_photo", lambda path: False)
        before = described(pw.prepare(folder, tmp_path / "old", **options))
    assert [row[0] for row in before] == ids_apart
    for _ in range(2):
        assert described(pw.prepare(folder, tmp_path / "old", **options)) == before
        assert [item.id for item in pw.prepare(folder, tmp_path / "new", **options)] == [id_whole]
