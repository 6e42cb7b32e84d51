"""Choosing the stored type, and the second pass, which writes it and measures what it loses."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.build.blocks import Blocks, as_floats
from patchwell.build.survey import Survey
from patchwell.compiled import kernel
from patchwell.geometry import Box
from patchwell.quantiles import Floats
from patchwell.store.encoding import Encoding
from patchwell.store.parts import shard_path
from patchwell.store.shards import ShardRecord, write_shard

DType = np.dtype[Any]

_INTEGERS: list[DType] = [np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "ui"]
_SCALED: list[DType] = [np.dtype(np.uint8), np.dtype(np.uint16)]
# The estimate assumes evenly spread rounding, so a type that it narrowly fails may still pass.
_ESTIMATE_SLACK = 1.1
_FLOAT64_STEP = 2.0**-52


def candidates(
    source: DType, wanted: str, surveys: Sequence[Survey], all_finite: bool, allowed: Floats
) -> Iterator[Encoding]:
    """The encodings to try, smallest first. `allowed` is each channel's rms error in the source's units."""
    channels = len(surveys)
    exact = _exact(source, surveys) if all_finite else []
    if wanted == "keep":
        yield Encoding.plain(source, channels)
    elif wanted.startswith("float"):
        yield Encoding.plain(np.dtype(wanted), channels)
    elif wanted != "auto":
        if all_finite:
            yield next((one for one in exact if one.dtype == wanted), _scaled(np.dtype(wanted), surveys))
    else:
        yield from exact[:1]
        if all_finite and source.kind == "f" and source.itemsize > 2:
            spans = np.array([survey.high - survey.low for survey in surveys])
            for dtype in _SCALED:
                if (spans / np.iinfo(dtype).max / math.sqrt(12) <= allowed * _ESTIMATE_SLACK).all():
                    yield _scaled(dtype, surveys)
        if source == np.float64:
            yield Encoding.plain(np.dtype(np.float32), channels)
        yield Encoding.plain(source, channels)


def _exact(source: DType, surveys: Sequence[Survey]) -> list[Encoding]:
    """The integer encodings that lose nothing, smallest first."""
    channels = len(surveys)
    lows = np.array([survey.low for survey in surveys])
    low, high = lows.min(), max(survey.high for survey in surveys)
    span = max(survey.high - survey.low for survey in surveys)
    found = []
    # Past this, every float is whole without holding a count, and an int64's bounds are rounded.
    limit = 2.0 ** (np.finfo(source).nmant + 1 if source.kind == "f" else 53)
    if all(survey.whole for survey in surveys) and max(-low, high) < limit:
        for dtype in _INTEGERS:
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                found.append(Encoding.plain(dtype, channels))
            elif span <= np.iinfo(dtype).max - np.iinfo(dtype).min:
                found.append(Encoding(dtype, np.ones(channels), lows - np.iinfo(dtype).min))
    elif source.kind == "f" and all(survey.by_255 for survey in surveys) and 0 <= low <= high <= 1:
        found.append(Encoding(np.dtype(np.uint8), np.full(channels, 1 / 255), np.zeros(channels)))
    # At one size, the type that needs no offset shows true values in a viewer.
    return sorted(found, key=lambda encoding: (encoding.dtype.itemsize, encoding.offset.any()))


def _scaled(dtype: DType, surveys: Sequence[Survey]) -> Encoding:
    first, last = np.iinfo(dtype).min, np.iinfo(dtype).max
    scale = np.array([(survey.high - survey.low) / (last - first) or 1.0 for survey in surveys])
    return Encoding(dtype, scale, np.array([survey.low for survey in surveys]) - first * scale)


def encode_shard(root: Path, part: str, blocks: Blocks, encoding: Encoding, number: int) -> tuple[ShardRecord, Floats]:
    """Write one shard. Also returns each channel's summed squared error."""
    squared_error = np.zeros(blocks.layout.channels)

    def encoded_tiles() -> Iterator[tuple[Box, NDArray[Any]]]:
        for box in blocks.of_shard(number):
            for tile, values in blocks.tiles(box, blocks.source.read(box), slice(None)):
                yield tile, _encode(values, encoding, squared_error)

    path = shard_path(root, part, blocks.source.geometry, blocks.layout, number)
    return write_shard(path, blocks.layout, blocks.layout.shards[number], encoded_tiles()), squared_error


def _encode(values: NDArray[Any], encoding: Encoding, squared_error: Floats) -> NDArray[Any]:
    if encoding.dtype == values.dtype and (encoding.scale == 1).all() and not encoding.offset.any():
        return values
    stored = np.empty(values.shape, encoding.dtype)
    errors = np.empty(values[0].size)
    for channel, (scale, offset) in enumerate(zip(encoding.scale, encoding.offset, strict=True)):
        source, codes = as_floats(values[channel]), stored[channel].reshape(-1)
        if encoding.dtype.kind == "f":
            with np.errstate(over="ignore", invalid="ignore"):  # Overflow shows as an infinite error.
                codes[:] = source
                errors[:] = np.where(np.isfinite(source), codes.astype(np.float64) - source, 0)
        else:
            limits = np.iinfo(encoding.dtype)
            _quantise(source, scale, offset, float(limits.min), float(limits.max), codes, errors)
        squared_error[channel] += np.einsum("i,i", errors, errors)
    return stored


@kernel
def _quantise(
    values: NDArray[np.floating[Any]],
    scale: float,
    offset: float,
    first: float,
    last: float,
    codes: NDArray[np.integer[Any]],
    errors: Floats,
) -> None:
    inverse = 1 / scale
    for at in range(len(values)):
        value = np.float64(values[at])
        code = np.rint((value - offset) * inverse)
        code = first if code < first else last if code > last else code
        codes[at] = code
        # Decoded as a reader does it, at the source's precision. float64's own last digit is no error.
        error = values.dtype.type(code * scale + offset) - value
        errors[at] = error if abs(error) > _FLOAT64_STEP * abs(value) else 0.0
