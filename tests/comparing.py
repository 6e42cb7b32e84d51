"""Holding one run's dataset against another's."""

import gzip

import numpy as np


def write_gzipped(path):
    """In place of a file."""
    packed = path.with_name(f"{path.name}.gz")
    packed.write_bytes(gzip.compress(path.read_bytes(), 1))
    path.unlink()
    return packed


def _figures(stats):
    return [stats.count, stats.mean, stats.std, stats.min, stats.max, stats.percentile(2), stats.percentile(50)]


def contents(dataset):
    """Ids, classes, folds, values, masks, statistics and the index."""
    items = [(item.read(), item.read_mask() if dataset.classes else None, _figures(item.stats)) for item in dataset]
    folds = [dataset.split("val", fold=fold).ids for fold in range(2)] if len(dataset) > 1 else []
    return dataset.ids, dataset.classes, folds, items, _figures(dataset.stats), dataset.patch_index().tobytes()


def assert_same_dataset(dataset, expected):
    np.testing.assert_equal(contents(dataset), contents(expected))
