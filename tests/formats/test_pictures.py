"""JPEG, PNG, GIF, BMP and WebP."""

import re
import struct
import zlib
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from patchwell.errors import SourceError
from patchwell.formats.picture import common_channels, picture_channels
from patchwell.formats.picture_decoding import decode_picture
from patchwell.sources.source import with_picture_channels
from support.sources import allocating_less_than, only, patch_bytes, refusal, sources, whole


def pixels(rng, *shape, dtype=np.uint8):
    return rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def save(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, **options)
    return path


def by_pillow(path, mode):
    with Image.open(path) as image:
        return np.atleast_3d(ImageOps.exif_transpose(image).convert(mode))


def channels_last(source):
    return np.moveaxis(whole(source), 0, -1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_pictures_are_upright(tmp_path, rng, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / f"a.{suffix}", pixels(rng, 10, 14, 3), exif=exif)
    expected = by_pillow(path, "RGB")
    assert expected.shape == ((14, 10, 3) if 5 <= orientation <= 8 else (10, 14, 3))
    np.testing.assert_array_equal(channels_last(only(path)), expected)
    np.testing.assert_array_equal(decode_picture(path.read_bytes(), 3), expected)


@pytest.mark.parametrize(
    ("name", "mode", "read_as"),
    [
        *[("a.png", mode, mode) for mode in ("L", "LA", "RGB", "RGBA")],
        *[(name, "1", "L") for name in ("a.png", "a.bmp", "a.gif")],
        *[(name, "L", "L") for name in ("a.JPEG", "a.bmp", "a.gif")],
        *[(name, "P", "RGB") for name in ("a.png", "a.bmp", "a.gif")],
        ("a.jpg", "CMYK", "RGB"),
        ("a.bmp", "RGB", "RGB"),
        ("a.webp", "RGBA", "RGBA"),
    ],
)
def test_modes(tmp_path, rng, name, mode, read_as):
    Image.fromarray(pixels(rng, 9, 13, 4 if "A" in mode else 3)).convert(mode).save(tmp_path / name)
    np.testing.assert_array_equal(channels_last(only(tmp_path / name)), by_pillow(tmp_path / name, read_as))


def test_cmyk_keeps_its_colour(tmp_path):
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "red.jpg", quality=100)
    assert channels_last(only(tmp_path / "red.jpg"))[4, 4].tolist() == [255, 0, 0]


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_png_keeps_all_16_bits(tmp_path, rng, channels):
    array = pixels(rng, 9, 13, channels, dtype=np.uint16)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(array))
    source = only(tmp_path / "a.png")
    np.testing.assert_array_equal(channels_last(source), array, strict=True)
    colour = array[..., :3] if channels > 2 else array[..., [0, 0, 0]]
    np.testing.assert_array_equal(channels_last(with_picture_channels(source, 3)), colour)


@pytest.mark.parametrize("suffix", ["png", "gif", "bmp"])
@pytest.mark.parametrize("colours", [[(0, 0, 0), (128, 0, 0), (0, 9, 200)], [(255,) * 3, (7,) * 3, (90,) * 3]])
def test_a_palette_gives_colours_or_indices(tmp_path, rng, suffix, colours):
    indices, table = rng.integers(0, 3, (9, 13), np.uint8), np.array(colours, np.uint8)
    image = Image.fromarray(indices)
    image.putpalette(table.tobytes())
    image.save(tmp_path / f"a.{suffix}", transparency=1)
    source = only(tmp_path / f"a.{suffix}")
    assert source.array.palette == table.tobytes()
    np.testing.assert_array_equal(channels_last(source), table[indices][..., : 3 if np.ptp(table[1]) else 1])
    source = with_picture_channels(replace(source, array=replace(source.array, indices=True)), 1)
    np.testing.assert_array_equal(whole(source)[0], indices)


@pytest.mark.parametrize(("modes", "common"), [(("L", "RGB", "RGBA"), "RGB"), (("L", "LA"), "L"), (("RGBA",), "RGBA")])
def test_a_mix_gets_one_channel_layout(tmp_path, rng, modes, common):
    for mode in modes:
        Image.fromarray(pixels(rng, 9, 13, 4)).convert(mode).save(tmp_path / f"{mode}.png")
    items = sources(tmp_path).values()
    channels = common_channels(picture_channels(source.array for source in items))
    for source in items:
        expected = by_pillow(source.file.path, common)
        np.testing.assert_array_equal(channels_last(with_picture_channels(source, channels)), expected)


def test_a_wrong_suffix_junk_exif_and_trailing_bytes_do_no_harm(tmp_path, rng):
    path = save(tmp_path / "a.png", pixels(rng, 9, 13, 3), format="JPEG", exif=b"Exif\0\0junk")
    with Image.open(path) as image:
        expected = np.asarray(image)
    path.write_bytes(path.read_bytes() + bytes(5000))
    np.testing.assert_array_equal(channels_last(only(path)), expected)


def test_an_animation_is_refused(tmp_path, rng):
    path = save(tmp_path / "a.gif", pixels(rng, 9, 13), save_all=True, append_images=[Image.new("L", (13, 9))])
    assert "animation" in refusal(path)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_cut_jpeg_is_named_before_it_is_decoded(tmp_path, rng, progressive):
    # The comment stands for a thumbnail, which has an end mark of its own.
    path = save(tmp_path / "a.jpg", pixels(rng, 64, 64, 3), progressive=progressive, comment=b"\xff\xd9")
    path.write_bytes(path.read_bytes()[:-500])
    assert "cut short" in refusal(path)


@pytest.mark.parametrize("lost", [1, 4, 12])
def test_a_png_that_lacks_its_last_bytes_is_named_before_it_is_decoded(tmp_path, rng, lost):
    path = save(tmp_path / "a.png", pixels(rng, 64, 64, 3))
    path.write_bytes(path.read_bytes()[:-lost])
    assert "cut short" in refusal(path)


@pytest.mark.parametrize("suffix", ["gif", "bmp", "webp"])
def test_other_cut_pictures_are_named(tmp_path, rng, suffix):
    path = save(tmp_path / f"a.{suffix}", pixels(rng, 64, 64, 3))
    source = only(path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(SourceError, match=f"^{re.escape(str(path))}: it is damaged"):
        whole(source)


@pytest.mark.parametrize("suffix", ["jpg", "png", "gif", "bmp"])
def test_a_header_that_claims_more_than_the_file_holds(tmp_path, rng, suffix):
    path = save(tmp_path / f"a.{suffix}", pixels(rng, 8, 8))
    data = path.read_bytes()
    chunk = b"IHDR" + struct.pack(">2I", 9000, 9000) + data[24:29]
    at, claim = {
        "jpg": (data.find(b"\xff\xc0") + 5, struct.pack(">2H", 9000, 9000)),
        "png": (12, chunk + struct.pack(">I", zlib.crc32(chunk))),
        "gif": (6, struct.pack("<2H", 9000, 9000)),
        "bmp": (18, struct.pack("<2i", 9000, 9000)),
    }[suffix]
    patch_bytes(path, at, claim)
    with allocating_less_than(10**6):
        assert "can't hold 9000×9000 pixels" in refusal(path)


@pytest.mark.parametrize(("name", "mode"), [("a.png", "1"), ("a.gif", "L"), ("a.jpg", "L")])
def test_a_blank_picture_is_not_too_small(tmp_path, name, mode):
    Image.new(mode, (3000, 3000)).save(tmp_path / name, optimize=True)
    assert only(tmp_path / name).geometry.shape == (3000, 3000)
