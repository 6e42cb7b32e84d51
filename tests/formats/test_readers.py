"""One suite that every format passes."""

import pickle
import re
import shutil
from typing import NamedTuple

import numpy as np
import pytest

import patchwell as pw
from patchwell.core.space.geometry import Box
from patchwell.errors import SourceError
from support.datasets import snapshot
from support.formats import FORMATS
from support.sources import allocating_less_than, only, opened, random_boxes, refusal, whole

# These are read as another entry is, once their header is understood. The cheap tests take them too.
HEADER_VARIANTS = {
    *("members.mrc.gz", "unpacked.mrc.gz", "bare.tiff", "big-endian.tif", "imagej.tif", "imagej-one-page.tif"),
    *("v04.zarr", "v05.ome.zarr", "big-endian.npy", "gzip.npy.gz", "stored.npz", "gzip.nii.gz", "big-endian.nii"),
    *("second.nii", "second-big-endian.nii", "dicom-implicit", "jpeg-ls.dcm", "deep-png-slices", "mrc-slices"),
}
each_way_of_reading = pytest.mark.parametrize(
    "write", [name for name in FORMATS if name not in HEADER_VARIANTS], indirect=True
)


class Written(NamedTuple):
    path: object
    array: np.ndarray
    axes: str | None

    @property
    def victim(self):
        """The file to damage. Of a volume's slices it is the last, whose loss leaves no gap."""
        if self.path.suffix == ".zarr":
            return max(snapshot(self.path), key=lambda file: ("zarr.json" not in file.name, file.stat().st_size))
        files = [self.path] if self.path.is_file() else self.path.iterdir()
        return max(files, key=lambda file: (len(file.name), file.name))


@pytest.fixture(params=FORMATS)
def write(request, tmp_path, rng):
    def write(shape, most=10_000):
        path, (save, dtype, axes) = tmp_path / request.param, FORMATS[request.param]
        array = rng.integers(-most, most, shape)
        array = array > 0 if dtype == "bool" else array.astype(dtype)
        save(path, array)
        return Written(path, array, axes)

    return write


@each_way_of_reading
def test_prepares_exactly(write, tmp_path_factory):
    path, array, axes = write((11, 37, 45))
    (item,) = pw.prepare(path.parent, tmp_path_factory.mktemp("prepared"), axes=axes)
    np.testing.assert_array_equal(item.read()[0], array)
    assert item.stats.std[0] == pytest.approx(array.std(dtype=float))


def test_any_box_equals_the_array(write, rng):
    path, array, axes = write((11, 37, 45))
    before = snapshot(path.parent)
    source = pickle.loads(pickle.dumps(only(path.parent, axes=axes)))
    assert (source.id, source.geometry.shape, source.geometry.channels) == (path.name.split(".")[0], array.shape, 1)
    assert source.dtype == (np.uint8 if array.dtype == bool else array.dtype)
    for box in (source.geometry.whole, *random_boxes(rng, array.shape, 8)):
        values = source.read(box)
        assert values.dtype.newbyteorder("=") == source.dtype
        np.testing.assert_array_equal(values, array[box.slices()][None])
    assert not source.has_changed()
    assert snapshot(path.parent) == before


@each_way_of_reading
def test_a_small_box_does_not_load_the_volume(write):
    path, array, axes = write((64, 192, 256), most=2)
    source, box = only(path, axes=axes), Box((9, 50, 50), (1, 8, 8))
    np.testing.assert_array_equal(source.read(box)[0], array[box.slices()])  # Also imports the codecs.
    with allocating_less_than(array.nbytes / 3):
        source.read(box)


def test_a_cut_file_is_refused_or_read_right(write, caplog):
    written = path, array, axes = write((5, 20, 24))
    victim = written.victim
    data, refused = victim.read_bytes(), 0
    lengths = sorted({1, 3, 8, 131, 132, 200, *np.linspace(0, len(data) - 1, 24).astype(int).tolist()})
    for length in lengths:
        victim.write_bytes(data[:length])
        result = opened(path, axes=axes)
        messages = [error.message for error in result.diagnostics.errors]
        assert len(messages) + len(result.sources) == 1, f"cut at {length}"
        for source in result.sources.values():
            try:
                np.testing.assert_array_equal(whole(source)[0], array, f"cut at {length}")
            except SourceError as error:
                assert path.suffix == ".zarr", f"cut at {length}: only chunks may wait until they are read"
                messages.append(str(error))
        assert all(message.startswith(str(path)) for message in messages)
        assert path.suffix == ".zarr" or all(victim.name in message for message in messages)
        refused += len(messages)
    assert refused > 0.9 * len(lengths)
    assert not caplog.records


@pytest.mark.parametrize("size", [0, 3000])
def test_an_empty_or_garbage_file_is_named(write, rng, size):
    written = path, _, axes = write((5, 20, 24))
    victim = written.victim
    if path.suffix == ".zarr":
        victim = min([*path.rglob("zarr.json"), *path.rglob(".zarray")])
    # Without a suffix, only the magic word makes a file DICOM.
    kept = victim.read_bytes()[:132] if size and victim.name.startswith("IM") else b""
    victim.write_bytes(kept + rng.bytes(size))
    assert refusal(path, axes=axes).startswith(f"{path if path.suffix == '.zarr' else victim}: ")


def test_a_change_is_noticed_and_a_loss_is_named(write):
    written = path, _, axes = write((5, 20, 24))
    source = only(path, axes=axes)
    with written.victim.open("ab") as file:
        file.write(b"\0")
    assert source.has_changed()
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(SourceError, match=f"^{re.escape(str(path))}: "):
        whole(source)
