"""Public files from microscopes."""

import pytest

VENDOR_FILES = ["czi/tiles.czi", "nd2/cluster.nd2", "lif/PR2729_frameOrderCombinedScanTypes.lif"]


def beside_real(real):
    """The folder that has them and their manifest."""
    folder = real.parent / "formats"
    if not folder.is_dir():
        pytest.skip("there is no folder `formats` beside PATCHWELL_REAL_DATA")
    return folder
