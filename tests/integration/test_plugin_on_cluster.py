"""The manual's plugin on Dask workers in processes of their own."""

import site

import distributed
import numpy as np
import pytest

import patchwell as pw
from support.plugins import install_the_manuals_plugin, on_path, write_spider


def test_workers_need_the_plugin_and_then_read_with_it(tmp_path, rng):
    installed = install_the_manuals_plugin(tmp_path)
    volumes = rng.integers(0, 100, (2, 20, 40, 50))
    for number, volume in enumerate(volumes):
        write_spider(tmp_path / f"maps/{number}.spi", volume)
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        on_path(installed),
    ):
        address = cluster.scheduler_address
        with pytest.raises(pw.OptionError, match=r"worker tcp://.*patchwell_spider.*install the same plugins"):
            pw.prepare(tmp_path / "maps", tmp_path / "out", scheduler=address)
        client.run(site.addsitedir, str(installed))
        dataset = pw.prepare(tmp_path / "maps", tmp_path / "out", scheduler=address)
    np.testing.assert_array_equal([item.read()[0] for item in dataset], volumes)
