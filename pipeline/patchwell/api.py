"""The two ways to get a dataset."""

import logging
from typing import Any

from patchwell.paths import StrPath, absolute_path
from patchwell.store.versions import Version
from patchwell.stream.dataset import Dataset


def open(path: StrPath, version: str | None = None) -> Dataset:
    """Open a prepared dataset at its current version, or at the one named. Raises `DatasetError`."""
    return Dataset(Version(absolute_path(path).resolve(), version))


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
    return Dataset(outcome.version)
