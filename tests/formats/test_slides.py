"""Simulated slides in each scanner's layout."""

import imagecodecs
import numpy as np
import pytest
import tifffile

import patchwell as pw
from patchwell.formats.tiff import pages
from support.sources import only, random_boxes, refusal, sources, whole

TILED = {"tile": (16, 16)}


@pytest.fixture
def slide(rng):
    return rng.integers(0, 256, (128, 192, 3), np.uint8)


def write(path, *pages_and_tags):
    with tifffile.TiffWriter(path) as file:
        for values, tags in pages_and_tags:
            file.write(values, metadata=None, **tags)
    return path


def aperio(path, slide, thumbnail=True, **tags):
    text = "Aperio Image Library v12\n"
    return write(
        path,
        (slide, {"description": text + "192x128|AppMag = 20|MPP = 0,25", **TILED, **tags}),
        *[(slide[::8, ::8], {"description": text + "192x128 -> 24x16"})] * thumbnail,
        (slide[::2, ::2], {"description": text, **TILED, **tags}),
        (slide[:20, :20], {"description": text + "label 20x20"}),
        (slide[:20, :50], {"description": text + "macro 50x20"}),
    )


def hamamatsu(path, slide):
    def tags(magnification):
        own = [(65420, "I", 1, 1, False), (65421, "f", 1, magnification, False), (271, "s", 0, "Hamamatsu", False)]
        return {"extratags": own, "resolution": (40_000, 40_000), "resolutionunit": "centimeter"}

    return write(path, (slide, tags(40)), (slide[::2, ::2], tags(20)), (slide[:20, :50], tags(-1)))


def leica(path, slide):
    def image(view, *levels):
        dimensions = "".join(
            f'<dimension r="{level}" ifd="{page}" sizeY="{pages[page].shape[0]}" sizeX="{pages[page].shape[1]}"/>'
            for level, page in enumerate(levels)
        )
        return f"<image><pixels>{dimensions}</pixels><view {view}/></image>"

    pages = [slide[:32, :48], slide, slide[::2, ::2]]
    glass = 'sizeX="900000" sizeY="500000"'
    images = image(glass, 0) + image('sizeX="48000" sizeY="32000"', 1, 2)
    xml = f"<scn><collection {glass}>{images}</collection></scn>"
    return write(path, (pages[0], {"description": xml, **TILED}), (pages[1], TILED), (pages[2], TILED))


def philips(path, slide):
    level = '<DataObject ObjectType="PixelDataRepresentation"><Attribute Name="DICOM_PIXEL_SPACING">"{0}" "{0}"'
    levels = "".join(level.format(size) + "</Attribute></DataObject>" for size in (0.00025, 0.0005))
    xml = f'<DataObject ObjectType="DPUfsImport"><Attribute><Array>{levels}</Array></Attribute></DataObject>'
    padded = np.pad(slide[::2, ::2], ((0, 8), (0, 0), (0, 0)))
    first = {"description": xml, "software": "Philips DP v1.0", **TILED}
    return write(path, (slide, first), (padded, TILED), (slide[:20, :50], {"description": "Macro"}))


def ventana(path, slide, overlap=0):
    xmp = f'<iScan ScanRes="0.25"/><TileJointInfo OverlapX="{overlap}" OverlapY="0"/>'.encode()
    return write(
        path,
        (slide[:20, :50], {"description": "Label Image", "extratags": [(700, "B", len(xmp), xmp, False)]}),
        (slide[:20, :20], {"description": "Thumbnail"}),
        (slide, {"description": "level=0 mag=40", **TILED}),
        (slide[::2, ::2], {"description": "level=1 mag=20", **TILED}),
    )


def akoya(path, slide):
    tags = {"software": "PerkinElmer-QPI", "resolution": (40_000, 40_000), "resolutionunit": "centimeter", **TILED}
    names = [{"description": f"<Description><Name>{name}</Name></Description>"} for name in ("DAPI", "FITC", "Cy5")]
    full = [(slide[..., channel], tags | name) for channel, name in enumerate(names)]
    coarse = [(values[::2, ::2], own) for values, own in full]
    return write(path, *full, (slide[:10, :15], {}), *coarse, (slide[:20, :50], {}))


@pytest.mark.parametrize(
    ("scanner", "suffix"),
    [
        *[(aperio, "svs"), (aperio, "tif"), (hamamatsu, "tif"), (leica, "scn")],
        *[(philips, "tiff"), (ventana, "bif"), (akoya, "qptiff")],
    ],
)
@pytest.mark.parametrize("level", [0, 1])
def test_a_slide_is_its_scan_alone(tmp_path, slide, scanner, suffix, level):
    source = only(scanner(tmp_path / f"a.{suffix}", slide), level=level)
    step = 2**level
    assert source.id == "a"
    assert source.native.spacing.sizes == pytest.approx((0.25 * step,) * 2)
    assert source.channel_names == (("DAPI", "FITC", "Cy5") if scanner is akoya else ("red", "green", "blue"))
    np.testing.assert_array_equal(whole(source), np.moveaxis(slide[::step, ::step], -1, 0))


def test_a_slide_without_a_thumbnail_keeps_its_second_level(tmp_path, slide):
    assert only(aperio(tmp_path / "a.svs", slide, thumbnail=False), level=1).native.shape == (64, 96)


def test_a_level_that_is_not_there_is_refused(tmp_path, slide):
    assert "levels 0 to 1" in refusal(aperio(tmp_path / "a.svs", slide), level=2)


def test_overlapping_tiles_are_refused(tmp_path, slide):
    assert "Ventana" in refusal(ventana(tmp_path / "a.bif", slide, overlap=12))


def test_ycbcr_tiles_give_rgb_and_tags_are_parsed_once(tmp_path, rng, monkeypatch):
    colour = np.broadcast_to(np.array([200, 60, 120], np.uint8), (128, 192, 3))
    source = only(aperio(tmp_path / "a.svs", colour, compression="jpeg"))
    assert source.channel_names == ("red", "green", "blue")
    np.testing.assert_allclose(whole(source), np.moveaxis(colour, -1, 0), atol=3)
    monkeypatch.setattr(pages, "open_tiff", None)
    for box in random_boxes(rng, source.native.extent, 3):
        assert source.read(box).shape == (3, *box.shape)


@pytest.mark.parametrize("is_ycbcr", [True, False])
def test_aperio_jpeg_2000_gives_rgb(tmp_path, is_ycbcr):
    rgb = (200, 60, 120)
    tile = np.full((16, 16, 3), (109, 134, 193) if is_ycbcr else rgb, np.uint8)
    encoded = imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=not is_ycbcr)
    tags = {"shape": tile.shape, "dtype": "uint8", "compression": 33003, "photometric": "rgb", **TILED}
    source = only(write(tmp_path / "a.svs", (iter([encoded]), {"description": "Aperio Image Library", **tags})))
    np.testing.assert_allclose(whole(source)[:, 5, 5], rgb, atol=2)


def test_a_converted_slide_leaves_out_its_photos(tmp_path, slide):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(slide, metadata={"Name": "40x"}, **TILED)
        file.write(slide[:20, :20], metadata={"Name": "label image"})
    assert [source.native.shape for source in sources(tmp_path).values()] == [(128, 192)]


def test_a_rewritten_file_gets_a_new_decoder(tmp_path, slide):
    for compression in ("zlib", "lzw"):
        path = write(tmp_path / "a.tif", (slide, {"compression": compression, **TILED}))
        data = pw.prepare(path, tmp_path / compression)
        np.testing.assert_array_equal(data[0].read(), np.moveaxis(slide, -1, 0))
