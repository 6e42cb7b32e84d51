"""OME-TIFF in several files, and the wells and positions of OME-Zarr."""

import os
import pickle

import numpy as np
import pytest
import tifffile
import zarr

import patchwell as pw
from support.inputs import write_ome_zarr
from support.sources import only, opened, sources, whole

OME = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{}">{}</OME>'


def write_set(folder, values, layout, **tags):
    """`values` is (position, c, z, y, x). Each position's channel gets a file, with a coarser level."""
    positions, channels, depth, height, width = values.shape
    images = ""
    for position in range(positions):
        images += (
            f'<Image><Pixels DimensionOrder="XYZCT" SizeX="{width}" SizeY="{height}" SizeZ="{depth}" SizeT="1" '
            f'SizeC="{channels}" PhysicalSizeX="0.5" PhysicalSizeY="0.5" PhysicalSizeZ="2">'
        )
        for channel in range(channels):
            name = f"p{position}_c{channel}"
            images += f'<Channel Name="dye{channel}"/><TiffData FirstC="{channel}" IFD="0" PlaneCount="{depth}">'
            images += f'<UUID FileName="{name}.ome.tif">urn:uuid:{name}</UUID></TiffData>'
        images += "</Pixels></Image>"
    folder.mkdir()
    holder = {"master": "p0_c0.ome.tif", "companion": "all.companion.ome"}.get(layout)
    if layout == "companion":
        (folder / holder).write_text(OME.format("all", images))
    for position, channel in np.ndindex(positions, channels):
        name = f"p{position}_c{channel}"
        content = images if holder in (None, f"{name}.ome.tif") else f'<BinaryOnly MetadataFile="{holder}"/>'
        volume = values[position, channel]
        plain = {"metadata": None, "photometric": "minisblack", **tags}
        with tifffile.TiffWriter(folder / f"{name}.ome.tif", ome=False) as file:
            file.write(volume, description=OME.format(name, content), subifds=1, **plain)
            file.write(volume[:, ::2, ::2], subfiletype=1, **plain)
    return folder


@pytest.fixture
def values(rng):
    return rng.integers(0, 1000, (2, 2, 3, 12, 16), np.uint16)


@pytest.mark.parametrize("layout", ["master", "companion", "everywhere"])
@pytest.mark.parametrize(("level", "compression"), [(0, None), (0, "zlib"), (1, None)])
def test_each_position_is_one_item(tmp_path, values, layout, level, compression):
    found = list(sources(write_set(tmp_path / "in", values, layout, compression=compression), level=level).values())
    step = 2**level
    assert [source.id.partition("/")[0] for source in found] == ["p0_c0", "p1_c0"]
    for source, expected in zip(found, values, strict=True):
        assert source.native.spacing.sizes == (2, 0.5 * step, 0.5 * step)
        assert source.channel_names == ("dye0", "dye1")
        np.testing.assert_array_equal(whole(pickle.loads(pickle.dumps(source))), expected[..., ::step, ::step])


def test_positions_keep_the_ids_that_they_had(tmp_path, values):
    folder = write_set(tmp_path / "in", values[:, :1], "everywhere")
    assert [source.id for source in sources(folder).values()] == ["p0_c0/series0", "p1_c0/series1"]
    (folder / "p0_c0.ome.tif").unlink()
    assert only(folder).id == "p1_c0"


def test_positions_of_one_plane(tmp_path, values):
    planes = values[:, :1, :1]
    found = sources(write_set(tmp_path / "in", planes, "companion")).values()
    np.testing.assert_array_equal([whole(source) for source in found], planes[:, 0])


def test_any_file_stands_for_its_image(tmp_path, values):
    folder = write_set(tmp_path / "in", values, "master")
    np.testing.assert_array_equal(whole(only(folder / "p1_c1.ome.tif")), values[1])


@pytest.mark.parametrize("name", ["p0_c1.ome.tif", "all.companion.ome"])
def test_a_change_to_any_file_is_noticed(tmp_path, values, name):
    folder = write_set(tmp_path / "in", values[:1], "companion")
    source = only(folder)
    assert not source.has_changed()
    os.utime(folder / name, (1, 1))
    assert source.has_changed()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "p0_c1.ome.tif is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:600]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"uuid:p0_c1", b"uuid:other")), "UUID"),
    ],
)
def test_a_bad_file_is_never_zeros(tmp_path, values, spoil, cause):
    folder = write_set(tmp_path / "in", values[:1], "master")
    spoil(folder / "p0_c1.ome.tif")
    with pytest.raises(pw.SourceError, match=cause):
        pw.prepare(folder, tmp_path / "out")


def test_a_file_without_its_metadata_says_so(tmp_path, values):
    folder = write_set(tmp_path / "in", values[:1, :1], "companion")
    (folder / "all.companion.ome").unlink()
    assert any("metadata file is missing" in warning for warning in only(folder).warnings)


def test_files_in_other_folders_are_not_read(tmp_path, values):
    folder = write_set(tmp_path / "in", values[:1], "companion")
    xml = folder / "all.companion.ome"
    xml.write_text(xml.read_text().replace('FileName="p0_c1', 'FileName="../in/p0_c1'))
    assert "its own folder" in opened(folder).diagnostics.errors[0].message


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_each_field_of_a_plate_is_one_item(tmp_path, values, zarr_format):
    plate = zarr.create_group(tmp_path / "plate.zarr", zarr_format=zarr_format, attributes={"plate": {}})
    for number, well in enumerate(["A/1", "B/2"]):
        plate.create_group(well, attributes={"well": {"images": [{"path": "0"}]}})
        write_ome_zarr(tmp_path / "plate.zarr" / well / "0", values[number], "czyx", zarr_format=zarr_format)
    found = list(sources(tmp_path).values())
    assert [source.id for source in found] == ["plate/A/1/0", "plate/B/2/0"]
    np.testing.assert_array_equal([whole(source) for source in found], values)


def test_bioformats2raw_series_are_items_without_the_photos(tmp_path, values):
    root = tmp_path / "slide.zarr"
    zarr.create_group(root, zarr_format=2, attributes={"bioformats2raw.layout": 3}).create_group("OME")
    names = ["first", "second", "label image"]
    (root / "OME/METADATA.ome.xml").write_text(OME.format("a", "".join(f'<Image Name="{name}"/>' for name in names)))
    for number in range(len(names)):
        write_ome_zarr(root / str(number), values[:1], "tczyx")
    assert [source.id for source in sources(tmp_path).values()] == ["slide/0", "slide/1"]
