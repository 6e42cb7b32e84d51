"""Images at a coarser level, with annotations that count the full resolution."""

import json

import numpy as np
import pytest
import tifffile
import zarr

import patchwell as pw
from patchwell.core.space.levels import Level
from support.sources import only, whole

MASK = np.zeros((64, 96), np.uint8)
MASK[16:40, 8:28] = 1
IMAGE = MASK * 100 + np.arange(96, dtype=np.uint8)
CORNERS = [[8, 16], [28, 16], [28, 40], [8, 40]]


def write_tiff(path, values, steps=(2, 4)):
    path.parent.mkdir(exist_ok=True)
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(values, subifds=len(steps), tile=(16, 16), metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
        for step in steps:
            file.write(values[::step, ::step], subfiletype=1, tile=(16, 16))
    return path


def write_zarr(path, values, steps=(1, 2, 4), scales=None):
    levels = []
    for number, scale in enumerate(scales or steps):
        moves = [{"type": "scale", "scale": [scale / 2] * 2}]
        moves.append({"type": "translation", "translation": [10 + (scale - 1) / 4] * 2})
        levels.append({"path": str(number), "coordinateTransformations": moves})
    axes = [{"name": axis, "type": "space", "unit": "micrometer"} for axis in "yx"]
    group = zarr.create_group(path, zarr_format=2, attributes={"multiscales": [{"axes": axes, "datasets": levels}]})
    for number, step in enumerate(steps):
        group.create_array(str(number), data=values[::step, ::step])
    return path


@pytest.fixture
def image(tmp_path):
    return write_tiff(tmp_path / "images/a.ome.tif", IMAGE)


def prepared(image, **options):
    return pw.prepare(image, image.parent.parent / "out", level=2, dtype="keep", **options)


def check_mask(data):
    np.testing.assert_array_equal(data[0].read()[0], IMAGE[::4, ::4])
    np.testing.assert_array_equal(data[0].read_mask().squeeze(), MASK[::4, ::4])


@pytest.mark.parametrize(("full", "length", "factor"), [(1001, 500, 2), (1001, 251, 4), (100, 6, 16), (90, 60, 1.5)])
def test_factors(full, length, factor):
    assert Level.between([full], [length]).factors == (factor,)


@pytest.mark.parametrize("scales", [None, (1, 1, 1)])
def test_a_zarr_level_has_its_own_voxel_size(tmp_path, scales):
    source = only(write_zarr(tmp_path / "a.zarr", IMAGE, scales=scales), level=2)
    assert source.native.spacing.sizes == (2, 2)
    assert source.traits.terms.start[1:] == (20, 20)
    np.testing.assert_array_equal(whole(source)[0], IMAGE[::4, ::4])


@pytest.mark.parametrize("mask", [MASK, MASK[::4, ::4]])
@pytest.mark.parametrize("steps", [(), (2,), (4,)])
def test_masks_of_either_resolution(tmp_path, image, mask, steps):
    check_mask(prepared(image, masks=write_tiff(tmp_path / "masks/a.tif", mask, steps)))


def test_a_mask_of_another_level_is_refused(tmp_path, image):
    with pytest.raises(pw.SourceError, match="its mask"):
        prepared(image, masks=write_tiff(tmp_path / "masks/a.tif", MASK[::2, ::2], ()))


@pytest.mark.parametrize("steps", [(1,), (1, 2, 4)])
def test_ome_zarr_labels(tmp_path, steps):
    image = write_zarr(tmp_path / "images/a.zarr", IMAGE)
    write_zarr(image / "labels/cells", MASK, steps)
    check_mask(prepared(image, masks=f"{image}#labels"))


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [CORNERS]}}],
        {
            "imagePath": "a.ome.tif",
            "imageHeight": 64,
            "imageWidth": 96,
            "shapes": [{"label": "cell", "shape_type": "polygon", "points": CORNERS}],
        },
    ],
)
def test_polygons(tmp_path, image, content):
    (tmp_path / "a.json").write_text(json.dumps(content))
    check_mask(prepared(image, masks=tmp_path / "a.json"))


def test_run_lengths(tmp_path, image):
    runs = " ".join(f"{column * 64 + 17} 24" for column in range(8, 28))
    (tmp_path / "masks.csv").write_text(f"id,rle\na,{runs}\n")
    check_mask(prepared(image, masks=tmp_path / "masks.csv"))


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ("9.5,21.5", {}),
        ("4.75,10.75", {"point_units": "um"}),
        ("9.5,21.5", {"point_spacing": "0.5um"}),
        ("2,5", {"point_spacing": "2um"}),
    ],
)
def test_points(tmp_path, image, row, options):
    (tmp_path / "a.csv").write_text(f"x,y\n{row}\n")
    data = prepared(image, points=tmp_path / "a.csv", **options)
    np.testing.assert_allclose(data[0].points.coords, [[5, 2]])


def test_files_that_are_joined_keep_their_level(tmp_path):
    for z in range(3):
        write_tiff(tmp_path / f"images/slice{z}.tif", IMAGE)
    assert only(tmp_path / "images", axes="zyx", level=2).traits.level == Level((3, 64, 96), (1, 4, 4))


def test_a_paired_image_needs_the_level(tmp_path, image):
    with pytest.raises(pw.SourceError, match="no level of that shape"):
        prepared(image, paired=write_tiff(tmp_path / "flat/a.tif", IMAGE + 1, ()))
    data = prepared(image, paired=write_tiff(tmp_path / "pyramid/a.tif", IMAGE + 1))
    np.testing.assert_array_equal(data[0].read_paired()[0], IMAGE[::4, ::4] + 1)


def test_scan_reads_the_same_level(image):
    assert pw.scan(image, like=prepared(image).patches((8, 8)))[0].shape == (16, 24)


@pytest.mark.parametrize("options", [{}, {"resample": "4um"}, {"crop": "nonzero"}])
def test_answers_go_back_to_the_full_resolution(tmp_path, options):
    image = write_tiff(tmp_path / "images/a.ome.tif", MASK * 100)
    (tmp_path / "a.csv").write_text("x,y\n10,21\n")
    for run in range(2):  # The second takes the box of `crop` from the dataset.
        data = pw.prepare(image, tmp_path / "out", level=2, points=tmp_path / "a.csv", **options)
        (written,) = pw.write_points(data, tmp_path / f"written{run}.csv")
        np.testing.assert_allclose(np.loadtxt(written, delimiter=",", skiprows=1, usecols=(2, 3)), [10, 21])

    pw.predict(data[0], np.ones_like, size=(4, 4), output=tmp_path / "scores.ome.tif")
    scores = only(tmp_path / "scores.ome.tif")
    assert scores.native.spacing.sizes == (0.5, 0.5)
    np.testing.assert_allclose(whole(scores)[0], MASK if "crop" in options else np.ones(MASK.shape), atol=1e-3)


def test_a_scanned_level_s_prediction_lies_where_its_file_does(tmp_path):
    image = write_zarr(tmp_path / "images/a.zarr", IMAGE)
    item = pw.scan(image, like=prepared(image).patches((8, 8)))[0]
    for to_source, shape, start in [(True, (64, 96), 10), (False, (16, 24), 10.75)]:
        output = tmp_path / f"{to_source}.ome.tif"
        pw.predict(item, np.ones_like, output=output, to_source=to_source)
        pixels = tifffile.xml2dict(tifffile.tiffcomment(output))["OME"]["Image"]["Pixels"]
        assert (pixels["SizeY"], pixels["SizeX"]) == shape
        assert pixels["Plane"]["PositionX"] == pytest.approx(start)
