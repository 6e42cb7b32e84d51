"""Named pipes, loops of links and values that are no paths get an error, wherever a file is taken."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import patchwell as pw
from support.inputs import noise, write_npy, write_picture, write_zarr
from support.systems import needs_links, not_on_windows

ODD_FILES = [
    pytest.param(lambda path: os.mkfifo(path), id="pipe", marks=not_on_windows("has no pipes among its files")),
    pytest.param(lambda path: Path(path).symlink_to(Path(path).name), id="loop", marks=needs_links),
]
CAUSE = "pipe|loop|levels of symbolic links"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=ODD_FILES)
def make_odd(request):
    """The test fails where a pipe would block for ever."""
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
    signal.alarm(60)
    yield request.param
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    source = write_npy(folder / "a.npy", noise(np.random.default_rng(0), (8, 16, 16)))
    return source, folder / "out", pw.prepare(source, folder / "out", axes="zyx")


def unchanged(batch):
    return batch


def test_as_an_option(prepared, make_odd):
    source, _, _ = prepared
    files = {
        "config": ["a.toml"],
        "masks": ["a.npy", "a.mrc"],
        "points": ["a.csv", "a.star", "a.mod", "a.ndjson", "a.txt"],
        "labels": ["b.csv", "a.xlsx"],
    }
    for option, names in files.items():
        for name in names:
            make_odd(name)
            with pytest.raises(pw.PatchwellError, match=CAUSE):
                pw.prepare(source, "new", axes="zyx", **{option: name})


def test_as_an_argument(prepared, make_odd):
    source, _, dataset = prepared
    make_odd("x.mrc")
    calls = [
        pw.open,
        pw.verify,
        pw.prune,
        lambda path: pw.scan(path, like=dataset.patches(4)),
        lambda path: pw.scan(source, like=path),
        lambda path: pw.prepare(path, "new"),
        lambda path: pw.prepare(source, path, axes="zyx"),
        lambda path: pw.prepare(source, f"{path}/below", axes="zyx"),
        lambda path: pw.predict(dataset[0], unchanged, output=path),
    ]
    for call in calls:
        with pytest.raises(pw.PatchwellError, match=r"x\.mrc"):
            call("x.mrc")


def test_among_the_sources(make_odd, rng, tmp_path):
    raw = tmp_path / "raw"
    write_npy(raw / "a.npy", noise(rng, (8, 16, 16)))
    write_zarr(raw / "inside.zarr", noise(rng, (8, 16, 16)))
    (raw / "inside.zarr/c/0/0/0").unlink()
    (raw / "root.zarr").mkdir()
    for name in ["b.mrc", "c.tif", "d.png", "e.h5", "f.nii.gz", "g.dcm", "bare", "inside.zarr/c/0/0/0"]:
        make_odd(raw / name)
    for name in ["root.zarr/zarr.json", "dataset.json", "a.rawtlt", "a.mdoc"]:
        make_odd(raw / name)
    with pytest.raises(pw.SourceError, match=CAUSE):
        pw.prepare(raw, "new", axes="zyx")
    assert pw.prepare(raw, "new", axes="zyx", on_error="skip").ids == ["a"]


def test_among_the_annotations(make_odd, rng, tmp_path):
    for name in "ab":
        write_picture(tmp_path / f"raw/{name}.png", rng.integers(255, size=(8, 8), dtype=np.uint8))
    write_picture(tmp_path / "masks/a.png", np.eye(8, dtype=np.uint8))
    make_odd("masks/b.png")
    Path("points").mkdir()
    Path("points/a.csv").write_text("y,x\n1,2\n")
    make_odd("points/b.csv")
    for option in ("masks", "points"):
        with pytest.raises(pw.SourceError, match=CAUSE):
            pw.prepare("raw", "new", **{option: option})


@pytest.mark.parametrize("pattern", ["zarr.json", "versions/*/zarr.json", "versions/*/image/row/c.0", "parts/*/0/c.*"])
def test_inside_a_dataset(prepared, make_odd, pattern):
    shutil.copytree(prepared[1], "copy")
    (file,) = Path("copy").glob(pattern)
    file.unlink()
    make_odd(file)
    with pytest.raises(pw.DatasetError):
        pw.open("copy")[0].read()


@pytest.mark.parametrize(
    "value", [3, None, b"out", ["out"], np.zeros(3), "a\0b", "x" * 5000], ids=lambda v: repr(v)[:9]
)
def test_what_is_no_path(prepared, value):
    calls = [pw.open, pw.verify, pw.prune]
    if value is not None:
        calls.append(lambda path: pw.predict(prepared[2][0], unchanged, output=path))
    for call in calls:
        with pytest.raises(pw.OptionError, match="path"):
            call(value)


@not_on_windows("allows no colon in a name")
def test_two_colons_in_a_local_path_are_no_chain_of_urls(prepared):
    item = prepared[2][0]
    scores = pw.predict(item, unchanged, output="run::1.scores")
    np.testing.assert_array_equal(scores[...], pw.predict(item, unchanged))
    assert [path.name for path in Path().iterdir()] == ["run::1.scores"]
