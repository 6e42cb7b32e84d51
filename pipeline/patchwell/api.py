"""The two ways to get a dataset."""

import logging
from typing import Any, Literal

import numpy as np

from patchwell.errors import OptionError
from patchwell.paths import StrPath, absolute_path
from patchwell.store.mapping import usual_bound
from patchwell.store.versions import Version
from patchwell.store.voxels import VoxelReader
from patchwell.stream.arguments import one_of, only_for
from patchwell.stream.dataset import Dataset
from patchwell.stream.selection import Selection
from patchwell.units import parse_bytes


def open(
    path: StrPath,
    version: str | None = None,
    *,
    io: Literal["map", "read"] = "map",
    max_mapped: int | str | None = None,
) -> Dataset:
    """Open a prepared dataset at its current version, or at the one named. Raises `DatasetError`.

    io: `read` maps nothing, which suits network file systems.
    max_mapped: the most that the process maps, such as `"512MiB"`; further shards are read instead. The default
        is 2 GiB, or a quarter of the memory limit if that is less.
    """
    one_of("io", io, ["map", "read"])
    only_for("io='map'", io == "map", max_mapped=max_mapped)
    try:
        bound = usual_bound() if max_mapped is None else parse_bytes(str(max_mapped))
    except ValueError as error:
        raise OptionError(f"max_mapped={max_mapped!r}: {error}") from None
    opened = Version(absolute_path(path).resolve(), version)
    return Dataset(Selection(opened, VoxelReader(bound if io == "map" else 0), np.arange(opened.size)))


def prepare(source: StrPath, output: StrPath, **options: Any) -> Dataset:
    """Convert a file, folder or glob into the dataset `output`, and open it.

    The keyword arguments are the fields of `Options`. What deserves a look, such as items without
    picks, is logged as warnings. Raises `OptionError`, `SourceError` or `DatasetError`.
    """
    # Imported here, so that streaming loads neither Dask nor the readers.
    from patchwell.build.run import Stages
    from patchwell.options import parse_options

    outcome = Stages().run(source, output, parse_options(options))
    for note in outcome.notes:
        logging.getLogger("patchwell").warning(note)
    return open(outcome.version.root, outcome.version.name)
