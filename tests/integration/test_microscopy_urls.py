"""Microscopes' files in a bucket."""

import fsspec
import numpy as np
import pytest

import patchwell as pw
from support.microscopy import VENDOR_FILES, beside_real


@pytest.mark.parametrize("folder", ["nd2", "lif", "svs", "ome-tiff/master", "ome-tiff/companion"])
def test_a_url_gives_what_the_disk_does(real, bucket, tmp_path, folder):
    local = beside_real(real) / folder
    for file in local.iterdir():
        fsspec.filesystem("s3").pipe(f"{bucket}/in/{file.name}", file.read_bytes())
    remote = pw.prepare(f"{bucket}/in", tmp_path / "remote", dtype="keep")
    for item, expected in zip(remote, pw.prepare(local, tmp_path / "local", dtype="keep"), strict=True):
        assert item.id == expected.id
        np.testing.assert_array_equal(item.read(), expected.read())


def test_czi_is_refused(real, bucket, tmp_path):
    fsspec.filesystem("s3").pipe(f"{bucket}/a.czi", (beside_real(real) / VENDOR_FILES[0]).read_bytes())
    with pytest.raises(pw.SourceError, match="only from a disk"):
        pw.prepare(f"{bucket}/a.czi", tmp_path / "out")
