"""Checks that the arguments of several calls share."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from patchwell.errors import OptionError


def share(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value <= 1:
        raise OptionError(f"{name}={value!r}: must be a share, from 0 to 1")
    return float(value)


def one_of(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise OptionError(f"{name}={value!r}: expected {', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}")


def only_for(what: str, applies: bool, **arguments: object) -> None:
    """An argument that would be ignored is a mistake, which nothing else would show."""
    for name, value in arguments.items():
        if value is not None and not applies:
            raise OptionError(f"`{name}` is only for {what}")
