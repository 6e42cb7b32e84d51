"""Readers from other packages: the manual's own, and faulty ones."""

import inspect
import subprocess
import sys

import fsspec
import numpy as np
import pytest

import patchwell as pw
from patchwell import readers
from support.inputs import write_mrc
from support.plugins import install_the_manuals_plugin, on_path, write_spider
from support.sources import listed, only, refusal, whole

VOLUME = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
PLUGIN = """
import numpy as np
from patchwell.readers import Header, ImageFormat

class Ones:
    shape = source_chunk = (2, 3, 4, 5)
    dtype = np.dtype("u1")

    def read(self, region):
        return np.ones(self.shape, self.dtype)[region]{after}

FORMAT = ImageFormat("Ones", {suffixes}, lambda path, key: {headers}, {more})
"""


@pytest.fixture(scope="module")
def spider(tmp_path_factory):
    return install_the_manuals_plugin(tmp_path_factory.mktemp("plugin"))


def add_plugin(site, name, text=None, suffixes='(".one",)', headers='[Header(Ones(), "czyx")]', more="", after=""):
    info = site / f"{name}-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[patchwell.readers]\nones = {name}:FORMAT\n")
    (site / f"{name}.py").write_text(text or PLUGIN.format(suffixes=suffixes, headers=headers, more=more, after=after))
    return site


@pytest.fixture
def raw(tmp_path):
    write_mrc(tmp_path / "raw/a.mrc", VOLUME)
    (tmp_path / "raw/b.one").write_text("ones")
    return tmp_path / "raw"


def test_the_public_names_stay():
    assert readers.__all__ == ["BlockArray", "Header", "ImageFormat", "Region", "UnreadableError"]
    header = inspect.signature(readers.Header).parameters.values()
    public = [field.name for field in header if field.kind is not field.KEYWORD_ONLY]
    assert public == ["array", "axes", "steps", "unit", "name", "warnings"]
    fields = list(inspect.signature(readers.ImageFormat).parameters)
    assert fields == ["name", "suffixes", "read_headers", "recognises", "shared_suffixes", "data_files"]


def test_the_manuals_plugin_reads_images_and_masks(spider, tmp_path):
    write_spider(tmp_path / "maps/a.SPI", VOLUME)
    write_spider(tmp_path / "masks/a.spi", VOLUME > 50)
    with on_path(spider):
        (item,) = pw.prepare(tmp_path / "maps", tmp_path / "out", masks=tmp_path / "masks")
        np.testing.assert_array_equal(whole(only(write_spider(tmp_path / "flat.spi", VOLUME[1]))), VOLUME[1:2])
    assert (item.id, item.spacing) == ("a", (2.5, 2.5, 2.5))
    np.testing.assert_array_equal(item.read()[0], VOLUME)
    np.testing.assert_array_equal(item.read_mask(), VOLUME > 50)


def test_the_manuals_plugin_reads_a_url(spider, tmp_path):
    memory = fsspec.filesystem("memory")
    memory.pipe("/plugin/a.spi", write_spider(tmp_path / "a.spi", VOLUME).read_bytes())
    with on_path(spider):
        np.testing.assert_array_equal(pw.prepare("memory://plugin", tmp_path / "out")[0].read()[0], VOLUME)
    memory.rm("/plugin", recursive=True)


def test_items_do_not_go_with_their_plugin(tmp_path, raw):
    with on_path(add_plugin(tmp_path / "site", "lab", headers='[Header(Ones(), "nzyx")]')):
        assert len(pw.prepare(raw, tmp_path / "out")) == 3
    with pytest.raises(pw.SourceError, match=r"b\.one: it is no longer of a format"):
        pw.prepare(raw, tmp_path / "out")


def test_starting_and_streaming_import_no_plugin(tmp_path, raw):
    site = add_plugin(tmp_path / "site", "lab", "import os; os._exit(3)")
    pw.prepare(raw, tmp_path / "out")
    code = f"""import sys; sys.path.append({str(site)!r})
import patchwell.readers, patchwell.formats.registry
patchwell.open({str(tmp_path / "out")!r})[0].read()"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("plugin", "said"),
    [
        ({"text": "import absent_library"}, "can't be loaded (ModuleNotFoundError: No module named 'absent_library')"),
        ({"text": "raise SystemExit(2)"}, "can't be loaded (SystemExit"),
        ({"text": "FORMAT = 3"}, "is no patchwell.readers.ImageFormat"),
        ({"suffixes": '".one"'}, "must be a tuple"),
        ({"suffixes": '(".lab.MRC",)'}, "claims .lab.mrc, which Patchwell goes on reading as MRC"),
    ],
)
def test_a_broken_plugin_is_named_and_stops_nothing(tmp_path, raw, plugin, said):
    with on_path(add_plugin(tmp_path / "site", "lab", **plugin)):
        np.testing.assert_array_equal(whole(only(raw))[0], VOLUME)
        assert any("plugin ones of lab" in note and said in note for note in listed(raw).diagnostics.warnings)
        assert said in refusal(raw / "b.one")


def test_two_plugins_that_claim_a_suffix(tmp_path, raw):
    add_plugin(tmp_path / "site", "lab")
    with on_path(add_plugin(tmp_path / "site", "vendor")):
        assert "the plugins ones of lab and ones of vendor each claim .one" in refusal(raw / "b.one")
        assert pw.prepare(raw, tmp_path / "out", on_error="skip").ids == ["a"]


@pytest.mark.parametrize(
    ("plugin", "cause"),
    [
        ({"headers": "[]"}, "at least one Header"),
        ({"headers": '[Header(Ones(), "zyx")]'}, "gives the axes 'zyx'"),
        ({"headers": '[Header(Ones(), "czyx", (1, 2, 3))]'}, "3 steps for 4 axes"),
        ({"headers": '[Header(Ones(), "czyx", unit="inch")]'}, "the unit 'inch'"),
        ({"headers": '[Header(Ones(), "czyx").with_channel_names(["a", "b", "c"])]'}, "3 channel names for 2 channels"),
        ({"headers": '[Header(Ones(), "nzyx").with_channel_names(["a", "b"])]'}, "2 channel names for 1 channel"),
        ({"headers": '[Header(Ones()).with_channel_names(list("abcdef"))]'}, "6 channel names, and no axis"),
        ({"headers": "1 / 0"}, r"damaged or not Ones \(division by zero"),
        ({"after": ".T"}, r"read uint8 of shape \(5, 4, 3, 2\)"),
        ({"after": " / 2"}, "read float64"),
    ],
)
def test_what_would_be_misread_is_a_bad_input(tmp_path, raw, plugin, cause):
    with on_path(add_plugin(tmp_path / "site", "lab", **plugin)), pytest.raises(pw.SourceError, match=cause):
        pw.prepare(raw / "b.one", tmp_path / "out")


def test_channel_names_may_come_without_axes(tmp_path, raw):
    with on_path(add_plugin(tmp_path / "site", "lab", headers='[Header(Ones()).with_channel_names(["t1", "t2"])]')):
        assert only(raw / "b.one", axes="czyx").channel_names == ("t1", "t2")


def test_the_optional_parts(tmp_path, raw):
    headers = '[Header(Ones(), "czyx").with_affine(np.diag([2, 3, 4, 1])).with_channel_names(["t1", "t2"])]'
    more = """recognises=lambda path: path.read_bytes() == b"ones", shared_suffixes=(".dat",),
    data_files=lambda path: ["a.mrc"]"""
    (raw / "b.one").rename(raw / "b.dat")
    (raw / "other.dat").write_text("twos")
    (tmp_path / "unusual").write_text("ones")
    with on_path(add_plugin(tmp_path / "site", "lab", headers=headers, more=more)):
        source = only(raw)
        assert only(tmp_path / "unusual").id == "unusual"
    assert (source.id, source.channel_names) == ("b", ("t1", "t2"))
    np.testing.assert_array_equal(source.to_world.nifti, np.diag([2, 3, 4, 1]))
    assert not source.has_changed()
    write_mrc(raw / "a.mrc", VOLUME[1:])
    assert source.has_changed()
