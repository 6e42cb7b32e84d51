"""Opening inputs without preparing them."""

import tracemalloc
from contextlib import contextmanager

import numpy as np

from patchwell.core.space.geometry import Box
from patchwell.sources.axes import Reading
from patchwell.sources.opening.files import open_files
from patchwell.sources.searching.discovery import FileFilter, find_files


def listed(path, **selection):
    return find_files(path, FileFilter(**selection), skip=lambda _: False)


def opened(path, **reading):
    return open_files(listed(path).files, Reading(**reading))


def sources(path, **reading):
    result = opened(path, **reading)
    assert not result.diagnostics.errors
    return result.sources


def only(path, **reading):
    (source,) = sources(path, **reading).values()
    return source


def refusal(path, **reading):
    """Why nothing came of an input."""
    result = opened(path, **reading)
    assert not result.sources
    (fault,) = result.diagnostics.errors
    return fault.message


def whole(source):
    """(c, [z,] y, x)"""
    return source.read(source.geometry.whole).reshape(-1, *source.geometry.shape)


def random_boxes(rng, extent, count):
    for _ in range(count):
        start = rng.integers(0, extent)
        yield Box(tuple(start.tolist()), tuple(rng.integers(1, extent - start + 1).tolist()))


def patch_bytes(path, at, data):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)


@contextmanager
def allocating_less_than(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def as_rows(items):
    return np.array([whole(source) for source in items.values()])
