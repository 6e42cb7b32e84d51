"""Windows' rules for names and open files. Most are simulated, so that they are tested on every system."""

import os
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import patchwell as pw
from patchwell.config.recipes import read_recipe
from patchwell.fs import files, system
from patchwell.fs.paths import located, split_key, without_local_scheme
from patchwell.fs.system import names
from patchwell.fs.system.holding import patiently
from patchwell.store.root import LONGEST_INNER_PATH
from support.inputs import noise, write_mrc, write_text
from support.systems import IS_WINDOWS, only_on_windows


@pytest.fixture
def windows_names(monkeypatch):
    monkeypatch.setattr(names, "IS_WINDOWS", True)
    monkeypatch.setattr(names, "IS_CASE_BLIND", True)


@pytest.fixture
def strict_files(monkeypatch):
    """As Microsoft documents it: an open file can't be renamed, replaced or deleted. Windows needs no help."""
    if IS_WINDOWS:
        return

    def held():
        return {Path(file.path) for file in psutil.Process().open_files()}

    def refusing(real):
        def call(*paths, **options):
            is_held = held().intersection(map(Path, paths))
            if options.get("dir_fd") is not None:  # As `rmtree` calls it.
                inode = os.stat(paths[0], dir_fd=options["dir_fd"]).st_ino
                is_held = any(path.stat().st_ino == inode for path in held())
            if is_held:
                raise PermissionError(13, "it is being used by another process")
            return real(*paths, **options)

        return call

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    monkeypatch.setattr(system, "replace", lambda new, old: patiently(lambda: new.replace(old), 10))
    monkeypatch.setattr(system, "is_in_use", lambda folder: any(path.is_relative_to(folder) for path in held()))


@pytest.mark.usefixtures("strict_files")
def test_publishing_beside_a_reader_keeps_its_version_until_it_has_gone(tmp_path, rng, caplog):
    out = tmp_path / "out.zarr"

    def publish():
        for name in "ab":
            write_mrc(tmp_path / f"raw/{name}.mrc", noise(rng, (70, 128, 128)))
        return pw.prepare(tmp_path / "raw", out, keep="0")

    old = publish()
    first = old[0].read()
    second = pw.open(out)[1].read()
    new_version = publish().version
    assert "in use, and so not deleted: 1 version and 2 parts" in caplog.text
    assert pw.open(out).version == new_version != old.version
    np.testing.assert_array_equal(old[0].read(), first)
    # This part wasn't open.
    np.testing.assert_array_equal(old[1].read(), second)

    pruned = pw.prune(out, "0")
    assert (pruned.versions, pruned.parts) == (0, 0)
    assert old.version in pruned.notes[0]
    del old
    pruned = pw.prune(out, "0")
    assert (pruned.versions, pruned.parts, pruned.notes) == (1, 2, [])
    assert pw.verify(out).faults == []


@pytest.mark.usefixtures("strict_files")
def test_the_root_is_replaced_once_its_reader_lets_go(tmp_path):
    root = write_text(tmp_path / "zarr.json", "old")
    with root.open("rb") as reader:
        closing = threading.Timer(0.2, reader.close)
        closing.start()
        files.swap(root, b"old", b"new", staging=tmp_path / "next")
        assert reader.closed
    closing.join()
    assert root.read_bytes() == b"new"


@pytest.mark.usefixtures("strict_files")
def test_a_file_that_stays_held_is_said_to_be(tmp_path):
    file = write_text(tmp_path / "file", "")
    with file.open("rb"), pytest.raises(PermissionError, match="another program has it open"):
        patiently(file.unlink, 0.05)


@pytest.mark.usefixtures("windows_names")
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (r"C:\data\nul", "keeps the name nul"),
        ("data/Aux.zarr", "keeps the name Aux.zarr"),
        ("data/com1/x.mrc", "keeps the name com1"),
        ("run 12:30.zarr", "allows no :"),
        ("out./x", "drops a dot"),
        ("C:\new\tomograms", "write forward slashes"),
    ],
)
def test_a_name_that_windows_cannot_have_is_refused(path, cause):
    with pytest.raises(pw.OptionError, match=cause):
        located(path)


@pytest.mark.usefixtures("windows_names")
@pytest.mark.parametrize(
    "path",
    [
        r"C:\data\*\TS_??.mrc",
        r"..\auxiliary\con_1.tif",
        r"\\server\share\x",
        r"C:\x.h5#a:b/nul",
        r"\\?\C:\nul",
        "C://x",
    ],
)
def test_other_paths_are_taken(path):
    assert names.fault_of_path(path) is None


@pytest.mark.usefixtures("windows_names")
def test_backslashes_and_drives_in_options():
    assert pw.Options(include=r"day1\*.mrc").include == ("day1/*.mrc",)
    assert pw.Options(points=r"a=C:\a.star,b=D:\b.star").points == {"a": r"C:\a.star", "b": r"D:\b.star"}
    assert split_key(r"C:\x.h5#labels\cells") == (Path(r"C:\x.h5"), "labels/cells")
    assert without_local_scheme("file:///C:/data") == "C:/data"


@pytest.mark.parametrize(
    ("is_windows", "line"), [(True, "$env:URL = 'it''s $5'; run"), (False, """URL='it'"'"'s $5' run""")]
)
def test_a_variable_is_set_as_the_shell_wants_it(monkeypatch, is_windows, line):
    monkeypatch.setattr(names, "IS_WINDOWS", is_windows)
    assert names.with_variable("run", "URL", "it's $5") == line


@only_on_windows
def test_every_spelling_of_a_path_is_the_same_place(tmp_path):
    forward = tmp_path.as_posix()
    assert {located(text) for text in (str(tmp_path), forward, f"file:///{forward}", forward.replace(":/", "://"))} == {
        tmp_path
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", r'source = "C:\data\raw"'),
        ("a.toml", r'source = "C:\new\tomograms"'),
        ("a.toml", r'points = "ribosome=C:\ribosomes"'),
        ("a.toml", r'source = "raw\day1"'),
        ("a.toml", r'source = "..\Users"'),
        ("a.yaml", r'source: "raw\day1"'),
    ],
)
def test_a_backslash_between_double_quotes_gets_the_cure(tmp_path, name, text):
    with pytest.raises(pw.OptionError, match="use single quotes"):
        read_recipe(write_text(tmp_path / name, text))


@pytest.mark.parametrize("text", [r"source = 'C:\new'", r'source = "C:\\new"  # not "C:\new"'])
def test_the_cure_works(tmp_path, text):
    assert read_recipe(write_text(tmp_path / "a.toml", text)).source.endswith(r"C:\new")


def test_a_dataset_is_refused_where_its_files_would_have_too_long_a_path(tmp_path, rng, monkeypatch):
    source = write_mrc(tmp_path / "a.mrc", noise(rng))
    mask = write_mrc(tmp_path / "masks/a.mrc", np.eye(30, 40, dtype=np.int8)[None].repeat(20, 0))
    out = tmp_path / "out"
    pw.prepare(source, out, masks=mask, points=write_text(tmp_path / "a.csv", "z,y,x\n1,2,3\n"))
    # A file is staged under a longer name, and a large item's shards have longer numbers.
    assert max(map(len, files.sizes_below(out))) + len(".12345678.staged") + 8 < LONGEST_INNER_PATH

    monkeypatch.setattr(names, "_has_long_paths", lambda: False)
    deep = tmp_path / ("x" * (200 - len(str(tmp_path))))
    for call in (lambda: pw.prepare(source, deep), lambda: pw.open(deep), lambda: pw.open(deep / deep.name)):
        with pytest.raises(pw.PatchwellError, match="LongPathsEnabled"):
            call()
    assert not deep.exists()


def test_a_glob_tells_cases_apart_on_a_disk_that_does_not(tmp_path, monkeypatch):
    for name in ("a/x.mrc", "b/X.mrc", "b/y.MRC", "c/d/x.mrc"):
        write_text(tmp_path / name, "")
    expected = {"*/x.mrc": ["a/x.mrc"], "*/*.MRC": ["b/y.MRC"], "**/x.*": ["a/x.mrc", "c/d/x.mrc"]}
    for pattern, matches in expected.items():
        assert sorted(files.glob(tmp_path, pattern)) == matches

    blind = {"*/x.mrc": ["a/x.mrc", "b/x.mrc"], "*/*.MRC": ["a/x.mrc", "b/X.mrc", "b/y.MRC"]}
    monkeypatch.setattr(names, "IS_CASE_BLIND", True)
    monkeypatch.setattr("glob.glob", lambda pattern, **_: blind[pattern])
    for pattern in blind:
        assert files.glob(tmp_path, pattern) == expected[pattern]
