"""Files whose names don't tell their format, and folders that hold formats which were once passed over."""

import numpy as np
import pytest
import tifffile

import patchwell as pw
from support.formats import FORMATS, write_em
from support.inputs import write_mrc
from support.sources import listed, only, refusal, sources, whole

VOLUME = np.arange(210, dtype=np.float32).reshape(5, 6, 7)


@pytest.mark.parametrize(
    "name",
    [
        *("plain.mrc", "gzip.rec.gz", "plain.tif", "big-endian.tif", "fortran.npy", "plain.h5", "gzip.nii.gz"),
        *("second.nii", "raw.nrrd", "zlib.mha", "gzip.mgz", "pc.em"),
    ],
)
def test_a_file_that_is_named_outright_is_read_by_its_content(tmp_path, name):
    write, dtype, axes = FORMATS[name]
    write(tmp_path / name, VOLUME.astype(dtype))
    source = only((tmp_path / name).rename(tmp_path / "scan.bin"), axes=axes)
    assert source.id == "scan.bin"
    np.testing.assert_array_equal(whole(source)[0], VOLUME.astype(dtype))
    with pytest.raises(pw.SourceError, match="holds no file of a format"):
        listed(tmp_path)


def test_other_names_for_a_format_count_if_the_content_agrees(tmp_path):
    write_mrc(tmp_path / "a.ccp4", VOLUME)
    tifffile.imwrite(tmp_path / "b.STK", VOLUME)
    for name in ("spider.stk", "envi.hdr", "notes.em", "model.mod"):
        (tmp_path / name).write_text("something else" * 100)
    assert list(sources(tmp_path)) == ["a", "b"]
    assert listed(tmp_path).diagnostics.warnings == [
        "3 files of other formats left out: envi.hdr, notes.em, spider.stk"
    ]


def test_a_wrong_suffix_gets_a_note_and_a_lookalike_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.rec", VOLUME)
    source = only(tmp_path)
    np.testing.assert_array_equal(whole(source)[0], VOLUME)
    assert source.warnings == ("its suffix stands for MRC, but by its content it was read as TIFF",)
    FORMATS["plain.h5"].write(tmp_path / "a.mnc", VOLUME)
    assert "not of a format" in refusal(tmp_path / "a.mnc")


def test_a_rerun_takes_a_file_of_any_format(tmp_path):
    raw = write_mrc(tmp_path / "raw/a.mrc", VOLUME).parent
    pw.prepare(raw, tmp_path / "out")
    write_em(raw / "b.em", -VOLUME)
    assert pw.prepare(raw, tmp_path / "out").ids == ["a", "b"]


@pytest.mark.parametrize("include", ["*", ["*.mrc", "*.em"]])
def test_a_dataset_of_the_first_release_takes_a_newer_format_only_when_asked(tmp_path, caplog, monkeypatch, include):
    raw = write_mrc(tmp_path / "raw/a.mrc", VOLUME).parent
    with monkeypatch.context() as first_release:
        first_release.setattr("patchwell.store.publishing.READING_RULES", 1)
        first = pw.prepare(raw, tmp_path / "out")
    write_em(raw / "template.em", VOLUME)
    assert pw.prepare(raw, tmp_path / "out").version == first.version
    assert "were not added: template.em; include='*' adds them" in caplog.text
    # It stays so once a later release has added a version.
    write_mrc(raw / "b.mrc", -VOLUME)
    for _ in range(2):
        assert pw.prepare(raw, tmp_path / "out").ids == ["a", "b"]
    assert pw.prepare(raw, tmp_path / "out", include=include).ids == ["a", "b", "template"]


def test_a_newer_format_does_not_take_an_id(tmp_path):
    write_mrc(tmp_path / "a.rec", VOLUME)
    write_mrc(tmp_path / "a.preali", -VOLUME)
    write_em(tmp_path / "a.em", -VOLUME)
    assert only(tmp_path).file.name == "a.rec"
    assert "left out: a.em, a.preali" in listed(tmp_path).diagnostics.warnings[0]
