"""What was read from a file while it was another is never published, whatever time the file has afterwards."""

import os
import time
from contextlib import contextmanager, nullcontext
from itertools import count

import fsspec
import numpy as np
import pytest

import patchwell as pw
from patchwell.conversion.converting.convert import convert
from patchwell.conversion.planning.plan import plan
from patchwell.formats.arrays import compressed
from patchwell.fs.paths import located
from patchwell.sources.opening import files as opening
from patchwell.sources.watching import Watch
from patchwell.store.root import sole_writer
from support.inputs import upload, write_gzipped, write_npy, write_zarr
from support.sources import only, opened


@contextmanager
def replaced(path, content):
    """Afterwards the file is back, with its old time."""
    original = path.read_bytes()
    status = path.stat()
    time.sleep(0.011)  # A file's times move in steps of up to 10 ms.
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(original)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("role", ["raw", "masks"])
@pytest.mark.parametrize(("axes", "is_gzipped"), [("zyx", False), ("zyx", True), ("yx", False), ("nyx", True)])
def test_a_file_that_is_swapped_during_any_read(tmp_path, rng, monkeypatch, role, axes, is_gzipped):
    shape = (2, 6, 8)[-len(axes) :]
    arrays = {}
    paths = {}
    for name in ("raw/a", "raw/b", "masks/a", "masks/b", "intruder"):
        arrays[name] = rng.integers(0, 3, shape, np.uint8)
        path = write_npy(tmp_path / f"{name}.npy", arrays[name])
        paths[name] = write_gzipped(path) if is_gzipped else path
    options = {"masks": tmp_path / "masks", "axes": axes, "on_error": "skip", "workers": 1}
    open_stream = compressed.open_stream

    def convert_with_swap(out, swapped_read):
        reads = count()

        @contextmanager
        def open_swapped(path, compression):
            is_swapped = path == paths[f"{role}/b"] and next(reads) == swapped_read
            swap = replaced(path, paths["intruder"].read_bytes()) if is_swapped else nullcontext()
            with swap, open_stream(path, compression) as file:
                yield file

        planned = plan(tmp_path / "raw", out, pw.Options(**options))
        with monkeypatch.context() as patch, sole_writer(out, None):
            patch.setattr(compressed, "open_stream", open_swapped)
            return convert(planned).faults, next(reads)

    for swapped_read in count():
        out = tmp_path / f"{swapped_read}.zarr"
        faults, read_count = convert_with_swap(out, swapped_read)
        if swapped_read == read_count:
            break
        assert {fault.name[0] for fault in faults} == {"b"}
        assert "it changed while it was being converted" in faults[0].message
        dataset = pw.prepare(tmp_path / "raw", out, **options)
        for folder, read in (("raw", lambda item: item.read()), ("masks", lambda item: item.read_mask())):
            stored = np.array([read(item) for item in dataset]).reshape(2, *shape)
            np.testing.assert_array_equal(stored, [arrays[f"{folder}/a"], arrays[f"{folder}/b"]])
    assert swapped_read > 0
    assert not faults


def test_a_chunk_of_a_zarr_array_is_watched(tmp_path):
    source = only(write_zarr(tmp_path / "a.zarr", np.ones((2, 3, 4), np.uint8)))
    watch = Watch([source])
    assert watch.changed() == [False]
    with replaced(tmp_path / "a.zarr/c/0/0/0", b"other"):
        pass
    assert not source.has_changed()
    assert watch.changed() == [True]


def test_files_at_a_url_are_watched(tmp_path):
    for name in "ab":
        write_npy(tmp_path / f"{name}.npy", np.ones((3, 4)))
    url = upload(tmp_path, f"memory://{tmp_path.name}")
    watch = Watch(opened(located(url)).sources.values())
    fsspec.url_to_fs(url)[0].pipe_file(f"{url}/b.npy", b"other")
    assert watch.changed() == [False, True]


@pytest.mark.parametrize(("axes", "name"), [("yx", "s1.npy"), ("zyx", "s0.npy")])
def test_a_header_of_other_content_is_not_used(tmp_path, monkeypatch, axes, name):
    for number in range(2):
        write_npy(tmp_path / f"raw/s{number}.npy", np.ones((3, 4), np.uint8))
    intruder = write_npy(tmp_path / "intruder.npy", np.ones((3, 4), np.int8)).read_bytes()
    read_headers = opening.read_headers

    def read_swapped(path, key, level):
        with replaced(path, intruder):
            return read_headers(path, key, level)

    monkeypatch.setattr(opening, "read_headers", read_swapped)
    result = opened(tmp_path / "raw", axes=axes)
    assert not result.sources
    assert f"{name}: it changed while it was being opened" in result.diagnostics.errors[-1].message
