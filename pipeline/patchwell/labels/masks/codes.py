"""Turning a mask's voxels into codes: whole numbers, with a colour's three bytes in one."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core import limits
from patchwell.core.mask_reading import PLAIN, MaskReading
from patchwell.formats.arrays.views import Rescaled, leaves
from patchwell.formats.header import UnreadableError
from patchwell.sources.source import Source

Codes = NDArray[np.integer[Any]]

# A colour's code is this plus 0xRRGGBB, which is beyond any number that a mask may hold. A grey's is its level alone.
COLOUR = 2**53
# A one-hot voxel's code is this plus a bit for each channel that it is in.
CHANNEL_BITS = 2**61
MOST_CHANNELS = 60
_LEAST_TOLERANCE = 1e-3
_MOST_TOLERANCE = 0.05
# How many different values may round to each whole number, on average.
_MOST_ROUNDED_TO_ONE = 4


def tolerance_of(mask: Source) -> float:
    """Return how far from a whole number a value may be. A header that scales integers misses by up to one step."""
    steps = [abs(view.slope) for view in leaves(mask.array, Rescaled) if view.inner.dtype.kind in "iu"]
    return max([_LEAST_TOLERANCE, *(step for step in steps if step <= _MOST_TOLERANCE)])


def codes_of(values: NDArray[Any], tolerance: float = 0.0) -> Codes:
    """Turn a mask's (c, z, y, x) voxels into (z, y, x) codes.

    Raises:
        UnreadableError: The voxels are neither colours, one-hot nor, within `tolerance`, whole numbers.
    """
    channels = len(values)
    if channels > 1:
        if channels not in (3, 4) or values.dtype != np.uint8:
            return _one_hot_codes(values)
        red, green, blue = values[:3].astype(np.int64)
        is_grey = (red == green) & (red == blue)
        codes = np.where(is_grey, red, COLOUR + (red << 16 | green << 8 | blue))
        if channels == 4:
            # No alpha is 1, so this is the last of four classes.
            is_in_last = (values[3] == 1) & (red | green | blue <= 1)
            codes[is_in_last] = _one_hot_codes(values[:, is_in_last])
        return np.asarray(codes)
    if values.dtype.kind in "iu" and values.itemsize <= 2:
        return np.asarray(values[0], values.dtype.newbyteorder("="))
    return _whole_numbers(values[0], tolerance)


def as_rgb(code: int) -> int:
    """Return the code of a colour or of a grey as 0xRRGGBB."""
    return code - COLOUR if code >= COLOUR else code * 0x010101


def _one_hot_codes(values: NDArray[Any]) -> Codes:
    channels = len(values)
    if channels > MOST_CHANNELS:
        raise UnreadableError(f"it has {channels} channels, and the limit is {MOST_CHANNELS}; save a file for each")
    bits = np.zeros(values.shape[1:], np.int64)
    for channel, plane in enumerate(values):
        is_set = plane != 0
        marked = plane[is_set]
        is_other = (marked != 1) & (marked != 255)
        if is_other.any():
            raise UnreadableError(
                f"it has {channels} channels, but holds {marked[is_other][0]:.9g}, so they aren't one-hot; a mask has "
                "one channel with class numbers, a channel of 0 and 1 for each class, or RGB bytes"
            )
        bits[is_set] |= CHANNEL_BITS | 1 << channel
    return bits


def _whole_numbers(values: NDArray[Any], tolerance: float) -> Codes:
    with np.errstate(invalid="ignore"):
        codes = np.asarray(np.rint(values) if values.dtype.kind == "f" else values, np.int64)
    is_inexact = (codes != values) | (codes >= COLOUR)
    if not is_inexact.any():
        return codes

    inexact = np.unique(values[is_inexact]).astype(np.float64)
    rounded = np.rint(inexact)
    with np.errstate(invalid="ignore"):
        is_near = (abs(inexact - rounded) <= tolerance) & (abs(inexact) < COLOUR)
    # Scaling moves all of a class alike, while a faint image has many values near 0.
    if is_near.all() and len(inexact) <= _MOST_ROUNDED_TO_ONE * len(np.unique(rounded)):
        return codes
    shown = inexact[0] if is_near.all() else inexact[~is_near][0]
    raise UnreadableError(f"it holds {shown:.9g}, which is no class number; use `paired` for a continuous target")


def count_codes(codes: Codes, reading: MaskReading = PLAIN) -> dict[int, int]:
    """Count the voxels of each code. Raises `UnreadableError` if there are too many codes."""
    flat = np.ascontiguousarray(codes).reshape(-1)
    # Masks are mostly runs of one code, so only where a run starts is there anything to sort.
    run_starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    distinct, code_of_run = np.unique(flat[run_starts], return_inverse=True)
    check_code_count(distinct, reading)
    counts = np.bincount(code_of_run, weights=np.diff(run_starts, append=len(flat)))
    return dict(zip(distinct.tolist(), counts.astype(np.int64).tolist(), strict=True))


def check_code_count(codes: Collection[Any], reading: MaskReading) -> None:
    """Raise `UnreadableError` if there are more distinct codes than there may be classes, or instances."""
    if reading.holds_instances:
        # The background and the unannotated have codes too.
        if len(codes) > limits.INSTANCES + 2:
            raise UnreadableError(f"it has over {limits.INSTANCES:,} instances, the limit for one item")
    elif len(codes) > limits.CLASSES:
        raise UnreadableError(
            f"it has over {limits.CLASSES:,} different values, the limit for classes; is it a mask? "
            "If they number objects, pass mask_type=instances"
        )
