"""Choosing the stored type, and turning values into it while measuring what is lost."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.config.options import Options
from patchwell.conversion.statistics.measure import Measurement, as_floats
from patchwell.core.arrays import Booleans, Floats, Integers
from patchwell.core.compiled import LANES, kernel
from patchwell.formats.header import UnreadableError
from patchwell.store.parts.encoding import Encoding
from patchwell.store.parts.item_record import ItemFlag

DType = np.dtype[Any]
# Encodes the items at some positions, and returns the summed squared error of each of their channels.
Store = Callable[[Integers, Encoding], Floats]
# An encoding for every item, and which of the items may try it.
_Candidate = tuple[Encoding, Booleans]

# The unsigned and the signed type of each size.
_INTEGERS: list[list[DType]] = [[np.dtype(f"{kind}{size}") for kind in "ui"] for size in (1, 2, 4, 8)]
_RANGES = {dtype: (np.iinfo(dtype).min, np.iinfo(dtype).max) for dtypes in _INTEGERS for dtype in dtypes}
# The types that dtype=auto may scale floats into.
_SCALED: list[DType] = [np.dtype(np.uint8), np.dtype(np.uint16)]
# The estimate assumes evenly spread rounding, so a type that it narrowly fails may still pass.
_ESTIMATE_SLACK = 1.1
_FLOAT32_BITS = 24
_FLOAT64_STEP = 2.0**-52
# How much worse than `max_error` the bulk of the values may fare, measured against its own spread.
_BULK_ALLOWANCE = 10
_PIECE_VALUES = 2**18

# What the user is told about the items that have a flag.
FLAG_NOTES = {
    ItemFlag.NON_FINITE: "its NaN or infinite values need a float type, are left out of statistics and stream as 0",
    ItemFlag.STAYED_WIDE: "stored as float32 or wider, since 16 bits would lose too much; `clip` cuts off outliers",
    ItemFlag.OUTLIERS: "outliers dominate the std, so normalising leaves the other values tiny; `clip` cuts them off",
    ItemFlag.PADDED: "the pixels that DICOM marks as padding keep their value, and are left out of the statistics",
    ItemFlag.CONSTANT: "every voxel has the same value",
}


@dataclass(frozen=True, eq=False)
class Downcast:
    """The items that are stored in one type.

    Attributes:
        items: Their positions among those that were measured, in order.
        encoding: How each is stored.
        errors: The rms error of each, as a fraction of its std.
    """

    items: Integers
    encoding: Encoding
    errors: Floats


def downcast(source_dtype: DType, measurement: Measurement, options: Options, store: Store) -> list[Downcast]:
    """Try encodings for each item, smallest first, until one loses no more than `options.max_error`.

    Args:
        source_dtype: The type of the source's values.
        measurement: What is known of them.
        options: Gives the wanted `dtype` and the `max_error`.
        store: Encodes some of the items. The last encoding that it is given for an item is the one that passed.

    Returns:
        The items by their stored type, in the order of each type's first item.

    Raises:
        UnreadableError: The wanted type can't hold some item's values well enough.
    """
    spread = measurement.spread
    # Fill values or hot pixels beyond 0.1% inflate the core's std too, and would pass a flattened signal.
    allowed_rms = options.max_error * np.minimum(spread, _BULK_ALLOWANCE * measurement.bulk_std)
    scales = np.empty(spread.shape)
    offsets = np.empty(spread.shape)
    errors = np.full(len(spread), np.nan)
    is_open = np.ones(len(spread), bool)
    passed: dict[DType, Booleans] = {}
    for candidate, may_try in _candidates(source_dtype, options.dtype, measurement, allowed_rms):
        (items,) = (may_try & is_open).nonzero()
        if not len(items):
            continue
        encoding = Encoding(candidate.dtype, candidate.scale[items], candidate.offset[items])
        rms = np.sqrt(store(items, encoding) / measurement.moments.count[items])
        scales[items] = encoding.scale
        offsets[items] = encoding.offset
        errors[items] = _relative_errors(rms, spread[items])
        has_passed = is_open & (errors <= options.max_error)
        passed[encoding.dtype] = has_passed | passed.get(encoding.dtype, False)
        is_open ^= has_passed
        if not is_open.any():
            break
    else:
        raise _refusal(float(errors[is_open][0]), options)
    by_dtype = {dtype: flags.nonzero()[0] for dtype, flags in passed.items()}
    groups = [
        Downcast(items, Encoding(dtype, scales[items], offsets[items]), errors[items])
        for dtype, items in by_dtype.items()
        if len(items)
    ]
    return sorted(groups, key=lambda group: int(group.items[0]))


def _refusal(error: float, options: Options) -> UnreadableError:
    """Say why an item can't be stored. `error` is that of its last attempt, or NaN if there was nothing to try."""
    if math.isnan(error):
        return UnreadableError(f"dtype={options.dtype} can't hold its NaN or infinite values; use dtype=auto")
    return UnreadableError(
        f"dtype={options.dtype} would give an error of {error:.2g} std, over max_error={options.max_error:g}; "
        "raise `max_error`, `clip` the outliers or use dtype=auto"
    )


def _relative_errors(rms: Floats, std: Floats) -> Floats:
    """Return the error of each item's worst channel. Any error at all is infinite beside a std of 0."""
    if not rms.any():
        return np.zeros(len(rms))
    with np.errstate(all="ignore"):
        return np.asarray(np.where(rms == 0, 0.0, rms / std).max(axis=1))


def _candidates(
    source_dtype: DType, wanted: str, measurement: Measurement, allowed_rms: Floats
) -> Iterator[_Candidate]:
    """Yield the encodings to try. `allowed_rms` is the error that each channel may have, in the source's units."""
    moments = measurement.moments
    all_finite = np.asarray(~moments.non_finite.any(axis=1))

    def plain(dtype: DType) -> _Candidate:
        return Encoding(dtype, np.ones(allowed_rms.shape), np.zeros(allowed_rms.shape)), np.ones(len(all_finite), bool)

    if wanted == "keep":
        yield plain(source_dtype)
    elif wanted.startswith("float"):
        yield plain(np.dtype(wanted))
    elif wanted == "auto":
        untried = all_finite
        for encoding, is_exact in _exact_encodings(source_dtype, measurement):
            yield encoding, is_exact & untried
            untried = untried & ~is_exact
        if source_dtype.kind == "f" and source_dtype.itemsize > 2:
            for dtype in _SCALED:
                _, steps = _RANGES[dtype]
                # Rounding to a step gives an rms error of that step over the square root of 12.
                estimate = (moments.max - moments.min) / (steps * math.sqrt(12) * _ESTIMATE_SLACK)
                may_pass = all_finite & (estimate <= allowed_rms).all(axis=1)
                if may_pass.any():
                    yield _scaled_encoding(dtype, measurement), may_pass
        if source_dtype == np.float64:
            yield plain(np.dtype(np.float32))
        yield plain(source_dtype)
    else:
        untried = all_finite
        for encoding, is_exact in _exact_encodings(source_dtype, measurement):
            if encoding.dtype == wanted:
                yield encoding, is_exact & untried
                untried = untried & ~is_exact
        yield _scaled_encoding(np.dtype(wanted), measurement), untried


def _exact_encodings(source_dtype: DType, measurement: Measurement) -> Iterator[_Candidate]:
    """Yield the integer encodings that lose nothing, smallest first."""
    if not measurement.by_255.any():  # Whole numbers are k/255 too.
        return
    lows = measurement.moments.min
    highs = measurement.moments.max
    low = lows.min(axis=1)
    high = highs.max(axis=1)
    ones = np.ones(lows.shape)
    zeros = np.zeros(lows.shape)
    # Past this, every float is whole without holding a count, and an int64's bounds are rounded.
    exact_bits = np.finfo(source_dtype).nmant + 1 if source_dtype.kind == "f" else 53
    are_counts = measurement.whole & (np.maximum(-low, high) < 2.0**exact_bits)
    if source_dtype.kind == "f":
        are_fractions = measurement.by_255 & ~are_counts & (low >= 0) & (high <= 1)
        yield Encoding(np.dtype(np.uint8), ones / 255, zeros), are_fractions
    for dtypes in _INTEGERS:
        # At one size, the type that needs no offset comes first, since it shows true values in a viewer.
        for dtype in dtypes:
            least, greatest = _RANGES[dtype]
            yield Encoding(dtype, ones, zeros), are_counts & (least <= low) & (high <= greatest)
        span = (highs - lows).max(axis=1)
        for dtype in dtypes:
            least, greatest = _RANGES[dtype]
            yield Encoding(dtype, ones, lows - least), are_counts & (span <= greatest - least)


def _scaled_encoding(dtype: DType, measurement: Measurement) -> Encoding:
    """Return the encoding that spreads each channel's range over all of an integer type. An exact 0 stays one."""
    least, greatest = _RANGES[dtype]
    lows = measurement.moments.min
    highs = measurement.moments.max
    scale = (highs - lows) / (greatest - least)
    scale[scale == 0] = 1
    offset = lows - least * scale
    if measurement.has_zero.any():
        # A 0 at the low end has a code already. Elsewhere, giving it one shifts the range by up to a step.
        needs_code = measurement.has_zero[:, None] & (lows < 0) & (highs >= 0)
        # With few digits, its product with any code is exact, however a reader rounds.
        mantissa, exponent = np.frexp((highs - lows)[needs_code] / (greatest - least - 1))
        step = np.ldexp(np.ceil(mantissa * 2**_FLOAT32_BITS), exponent - _FLOAT32_BITS)
        code_of_zero = least + np.ceil(-lows[needs_code] / step).astype(np.int64)
        scale[needs_code] = step
        offset[needs_code] = -code_of_zero * step
    return Encoding(dtype, scale, offset)


def encode(values: NDArray[Any], encoding: Encoding) -> tuple[NDArray[Any], Floats]:
    """Encode contiguous (c, z, y, x) or (item, c, z, y, x) values.

    Returns:
        The values as they are to be stored, and the summed squared error of each channel.
    """
    scales = encoding.scale.ravel()
    offsets = encoding.offset.ravel()
    if encoding.dtype == values.dtype and (scales == 1).all() and not offsets.any():
        return values, np.zeros(encoding.scale.shape)
    rows = values.reshape(len(scales), -1)
    stored = np.empty(rows.shape, encoding.dtype)
    squared_errors = np.zeros(len(rows))
    # A piece is some whole rows, or a part of one.
    rows_at_once = max(_PIECE_VALUES // rows.shape[1], 1)
    for first in range(0, len(rows), rows_at_once):
        some = slice(first, first + rows_at_once)
        for start in range(0, rows.shape[1], _PIECE_VALUES):
            piece = as_floats(rows[some, start : start + _PIECE_VALUES])
            codes = stored[some, start : start + _PIECE_VALUES]
            if encoding.dtype.kind == "f":
                squared_errors[some] += list(map(_cast, piece, codes))
            else:
                least, greatest = map(float, _RANGES[encoding.dtype])
                lanes = np.zeros(LANES)
                _quantise(piece, scales[some], offsets[some], least, greatest, codes, lanes, squared_errors[some])
    return stored.reshape(values.shape), squared_errors.reshape(encoding.scale.shape)


def _cast(values: NDArray[np.floating[Any]], codes: NDArray[np.floating[Any]]) -> float:
    """Copy values into `codes`, which has another float type, and return the summed squared error."""
    # An overflow shows as an infinite error.
    with np.errstate(over="ignore", invalid="ignore"):
        codes[:] = values
        errors = np.where(np.isfinite(values), codes.astype(np.float64) - values, 0)
    return float(np.einsum("i,i", errors, errors))


@kernel
def _quantise(
    rows: NDArray[np.floating[Any]],
    scales: Floats,
    offsets: Floats,
    least: float,
    greatest: float,
    codes: NDArray[np.integer[Any]],
    squares: Floats,
    squared_errors: Floats,
) -> None:
    """Round values into `codes`, which range from `least` to `greatest`, and add to each row's squared error.

    `squares` is scratch space with a zero for each lane.
    """
    length = rows.shape[1]
    for row in range(len(rows)):
        scale = scales[row]
        offset = offsets[row]
        inverse_scale = 1 / scale
        for start in range(0, length, LANES):
            for lane in range(LANES if start + LANES < length else length - start):
                value = np.float64(rows[row, np.uint64(start + lane)])
                code = np.rint((value - offset) * inverse_scale)
                if code < least:
                    code = least
                elif code > greatest:
                    code = greatest
                codes[row, np.uint64(start + lane)] = code
                # This decodes as a reader does, at the source's precision. float64's own last digit is no error.
                error = rows.dtype.type(code * scale + offset) - value
                squares[lane] += error * error if abs(error) > _FLOAT64_STEP * abs(value) else 0.0
        total = 0.0
        for lane in range(LANES):
            total += squares[lane]
            squares[lane] = 0.0
        squared_errors[row] += total
