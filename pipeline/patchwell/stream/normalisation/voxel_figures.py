"""Figures for normalising that the store doesn't hold, and so are taken from the voxels."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats, Integers
from patchwell.core.space.geometry import Box, Geometry, ceil_div
from patchwell.core.statistics import Moments
from patchwell.errors import OptionError
from patchwell.store.parts.part import Part
from patchwell.store.tables.patch_index import cell_box
from patchwell.stream.selecting.selection import Selection

# Past these, an even spread of the labelled cells is read, and an even spread of their voxels is kept.
_MOST_CELLS = 2**14
_MOST_VALUES = 2**24
_VALUES_AT_ONCE = 2**22
# A std below this fraction of the mean is what rounding leaves of none.
_ROUNDING = 1e-6


def labelled_values(selection: Selection) -> NDArray[np.float32]:
    """Return the training items' values where their masks have a class, with a row for each channel.

    Raises:
        OptionError: No voxel is labelled.
    """
    version = selection.version
    rows, numbers, counts = _labelled_cells(selection)
    if not len(rows):
        raise OptionError(
            f"{version.root}: normalize='ct' takes its figures from labelled voxels, and the training items have "
            "none; prepare the dataset with `masks`, or use `windows`"
        )
    step = ceil_div(int(counts.sum()) * version.channels, _MOST_VALUES)
    pieces = []
    seen = 0
    for row, number in zip(rows.tolist(), numbers.tolist(), strict=True):
        mask, mask_row = version.masks[row]
        box = cell_box(mask, mask_row, number)
        is_labelled = selection.reader.class_ids(mask, mask_row, box) > 0
        values = selection.reader.values(*version.images[row], box)[:, is_labelled]
        pieces.append(values[:, -seen % step :: step].copy())
        seen += values.shape[1]
    return np.concatenate(pieces, axis=1)


def _labelled_cells(selection: Selection) -> tuple[Integers, Integers, Floats]:
    """List the cells to read: each one's item as a row of the version, its number there, and its labelled voxels."""
    rows = selection.reference_rows
    by_class = selection.version.index.mask_cells.take(rows)
    cells, cell_of_row = np.unique([by_class.owners, by_class.numbers], axis=1, return_inverse=True)
    counts = np.bincount(cell_of_row.ravel(), by_class.counts)
    chosen = np.linspace(0, len(counts), min(len(counts), _MOST_CELLS), endpoint=False).astype(np.int64)
    return rows[cells[0, chosen]], cells[1, chosen], counts[chosen].astype(np.float64)


def zero_reach(part: Part, row: int) -> Floats:
    """For each channel of a stored item, how far from 0 its stored zeros may read."""
    scale = part.encoding.scale[row]
    return np.asarray(scale * (0.0 if part.storage.dtype.kind == "f" else 0.5))


def count_zeros(read: Callable[[Box], NDArray[np.float32]], geometry: Geometry, reach: Floats) -> Integers:
    """Count each channel's values that lie within `reach` of 0."""
    _, height, width = geometry.extent
    rows_at_once = max(_VALUES_AT_ONCE // (geometry.channels * width), 1)
    zeros = np.zeros(geometry.channels, np.int64)
    for box in geometry.whole.split((max(rows_at_once // height, 1), rows_at_once, width)):
        for channel, values in enumerate(read(box)):
            zeros[channel] += np.count_nonzero(abs(values) <= np.float32(reach[channel]))
    return zeros


def without_zeros(moments: Moments, zeros: Integers) -> tuple[Floats, Floats]:
    """Return each channel's mean and std once so many zeros are left out."""
    growth = moments.count / np.maximum(moments.count - zeros, 1)
    mean = moments.mean * growth
    variance = growth * (moments.std**2 - moments.mean**2 * (growth - 1))
    std = np.sqrt(np.maximum(variance, 0))
    return mean, np.where((zeros > 0) & (std < _ROUNDING * abs(mean)), 0, std)
