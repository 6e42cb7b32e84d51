"""Comparing a page's answer with the truth that was simulated."""

import numpy as np
from scipy.spatial.distance import cdist


def assert_same_points(found, expected, within):
    assert len(found) == len(expected)
    assert cdist(found, expected).min(axis=0).max() < within


def dice(found, truth):
    return 2 * np.sum(found & truth) / (np.sum(found) + np.sum(truth))
