"""Checks of the arguments that several public calls take. Each raises an `OptionError` that names the argument."""

import math
import operator
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, SupportsIndex

import numpy as np

from patchwell.core import limits
from patchwell.core.messages import shown
from patchwell.core.units import parse_bytes
from patchwell.errors import MissingItemError, OptionError

# One number for every axis, or one for each.
Sides = int | Sequence[int]


def share(name: str, value: float) -> float:
    """Check a fraction, from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value <= 1:
        raise OptionError(f"{name}={shown(value)}: must be a share, from 0 to 1")
    return float(value)


def flag(name: str, value: bool) -> bool:
    """Check a switch. Other values aren't taken as true or false, since "no" would be true."""
    if not isinstance(value, bool | np.bool_):
        raise OptionError(f"{name}={shown(value)}: expected True or False")
    return bool(value)


def position_in(length: int, key: SupportsIndex, noun: str, where: str = "") -> int:
    """Check an index. Negative ones count from the end. True and False aren't taken for 1 and 0."""
    if isinstance(key, bool | np.bool_):
        raise OptionError(
            f"{where}{shown(key)} is not the position of one {noun}; np.flatnonzero turns a mask into positions"
        )
    try:
        position = operator.index(key)
    except TypeError:
        raise OptionError(f"{where}{shown(key)} is not the position of one {noun}") from None
    if not -length <= position < length:
        raise MissingItemError(f"{where}there is no {noun} {shown(position)} among {length:,}")
    return position % length


def one_of(name: str, value: Any, choices: Sequence[str | None]) -> None:
    """Check that an argument is one of the names allowed."""
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise OptionError(f"{name}={shown(value)}: expected {', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}")


def only_for(what: str, applies: bool, **arguments: object) -> None:
    """Refuse arguments that are given where they don't apply. They would be ignored, and nothing would show it."""
    for name, value in arguments.items():
        if value is not None and not applies:
            raise OptionError(f"`{name}` is only for {what}")


def whole_number(name: str, value: int, least: int, most: float = limits.COUNT) -> int:
    """Check an integer against its bounds."""
    if not isinstance(value, Integral) or value < least:
        raise OptionError(f"{name}={shown(value)}: must be a whole number, {least} or more")
    if value > most:
        raise OptionError(f"{name}={shown(value)}: must be at most {most:,}")
    return int(value)


def per_axis(name: str, value: Sides, ndim: int, *, positive: bool = True) -> tuple[int, ...]:
    """One whole number for each axis, from one number or from `ndim` of them."""
    try:
        given = np.asarray(value, dtype=object).ravel().tolist()
    except ValueError:  # It is nested unevenly.
        given = []
    are_whole = all(isinstance(side, Integral) and not isinstance(side, bool) for side in given)
    if len(given) not in (1, ndim) or not are_whole:
        axes = ", ".join("zyx"[-ndim:])
        raise OptionError(f"{name}={shown(value)}: the items are {ndim}D, so give one whole number or {ndim} ({axes})")
    if positive and min(given) < 1:
        raise OptionError(f"{name}={shown(value)}: must be at least 1")
    if max(abs(int(side)) for side in given) > limits.SIDE:
        raise OptionError(f"{name}={shown(value)}: must be within {limits.SIDE:,} voxels")
    return tuple(int(side) for side in given) * (ndim // len(given))


def byte_count(name: str, size: str | float) -> int:
    """Read a number of bytes, or a size such as "11GB"."""
    if isinstance(size, Real) and not isinstance(size, bool) and 1 <= float(size) < math.inf:
        return int(size)
    try:
        return parse_bytes(str(size))
    except ValueError as error:
        raise OptionError(f"{name}={size!r}: {error}") from None
