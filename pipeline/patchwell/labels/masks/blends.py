"""Finding the true colours of a mask whose edges were blurred, as by resizing it with a smooth filter."""

from collections.abc import Mapping

import numpy as np

from patchwell.core.arrays import Floats, Integers
from patchwell.labels.masks.codes import COLOUR, as_rgb

# A true colour forms areas: so many of its pixels are the corner of a square that is all of it.
_LEAST_FLAT_FRACTION = 0.2
_MOST_TRUE_COLOURS = 64
_FEWEST_SHADES = 8
# A blend lies this near the line between two true colours, in levels of 255. Sharp filters overshoot a little.
_MOST_DISTANCE = 12
_LEAST_BLENDED_FRACTION = 0.7
# A colour that is no blend is a thin class if it is this much commoner than the usual shade.
_THIN_CLASS_TO_SHADE = 8


def true_colours(counts: Mapping[int, int], flat_counts: Mapping[int, int]) -> dict[int, int]:
    """Return the true colour of each shade on a blurred edge. It is empty if the edges aren't blurred.

    Args:
        counts: The pixels of each code.
        flat_counts: Those that lie in an area of their colour.
    """
    solid = sorted(code for code, count in counts.items() if flat_counts.get(code, 0) >= _LEAST_FLAT_FRACTION * count)
    shades = sorted(set(counts).difference(solid))
    if len(shades) < _FEWEST_SHADES or not 2 <= len(solid) <= _MOST_TRUE_COLOURS or max(counts) < COLOUR:
        return {}
    distances, nearest = _nearest_blends(_rgb(shades), _rgb(solid))
    is_blend = distances <= _MOST_DISTANCE
    if is_blend.mean() < _LEAST_BLENDED_FRACTION:
        return {}
    # Where three colours meet, a few shades lie between no two.
    shade_counts = np.array([counts[code] for code in shades])
    is_shade = is_blend | (shade_counts < _THIN_CLASS_TO_SHADE * np.median(shade_counts))
    return {shades[shade]: solid[nearest[shade]] for shade in np.flatnonzero(is_shade).tolist()}


def _rgb(codes: list[int]) -> Floats:
    packed = np.array([as_rgb(code) for code in codes])
    return np.asarray(packed[:, None] >> np.array([16, 8, 0]) & 255, np.float64)


def _nearest_blends(shades: Floats, solid: Floats) -> tuple[Floats, Integers]:
    """For each shade, return how far it is from a blend of two colours, and which has the larger share in that."""
    distances = np.full(len(shades), np.inf)
    nearest = np.zeros(len(shades), np.int64)
    for first, second in zip(*np.triu_indices(len(solid), 1), strict=True):
        step = solid[second] - solid[first]
        offsets = shades - solid[first]
        share = np.clip(offsets @ step / (step @ step), 0, 1)
        distance = np.linalg.norm(offsets - share[:, None] * step, axis=1)
        is_nearer = distance < distances
        distances[is_nearer] = distance[is_nearer]
        nearest[is_nearer] = np.where(share > 0.5, second, first)[is_nearer]
    return distances, nearest
