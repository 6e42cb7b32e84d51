"""`copy=False` and `pyramid=True` with an object store and a cluster, each on loopback."""

import fsspec
import numpy as np
import pytest
import zarr
from distributed import LocalCluster

import patchwell as pw
from support.datasets import assert_same_dataset
from support.inputs import noise, upload, write_mrc, write_zarr


def test_sources_and_dataset_in_a_bucket(tmp_path, bucket, rng):
    values = noise(rng)
    write_mrc(tmp_path / "in/a.mrc", values)
    write_zarr(tmp_path / "in/b.zarr", values, chunks=(10, 15, 20), shards=(10, 30, 40))
    upload(tmp_path / "in", f"{bucket}/in")
    dataset = pw.prepare(f"{bucket}/in", f"{bucket}/out.zarr", copy=False)
    for item in dataset:
        np.testing.assert_array_equal(item.to_dask().compute()[0], values)
    fsspec.filesystem("s3").rm(f"{bucket}/in/b.zarr/c/1/0/0")
    with pytest.raises(pw.DatasetError, match=r"b\.zarr: this source has changed"):
        pw.open(f"{bucket}/out.zarr")[1].read()
    assert pw.verify(f"{bucket}/out.zarr").damaged_items == ["b"]


def test_a_cluster_makes_what_threads_do(tmp_path, rng):
    values = noise(rng, (20, 70, 130))
    source = write_zarr(tmp_path / "a.zarr", values, chunks=(16, 32, 32))
    options = {"masks": write_mrc(tmp_path / "masks/a.mrc", (values > values.mean()).astype(np.int8)), "dtype": "keep"}
    expected = pw.prepare(source, tmp_path / "threads.zarr", pyramid=True, **options)
    with LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as cluster:
        options["scheduler"] = cluster.scheduler_address
        assert_same_dataset(pw.prepare(source, tmp_path / "out.zarr", copy=False, **options), expected)
        stored = pw.prepare(source, tmp_path / "out.zarr", copy=True, pyramid=True, **options)
    for level in ("2", "labels/mask/2"):
        arrays = [zarr.open_array(f"{dataset[0].zarr_path}/{level}")[...] for dataset in (stored, expected)]
        np.testing.assert_array_equal(*arrays)
