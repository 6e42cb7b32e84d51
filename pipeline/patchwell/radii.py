"""The radius of each class of points."""

from collections.abc import Mapping, Sequence
from typing import Any

from patchwell.text import listed, with_decimal_point
from patchwell.units import Length

EVERY_CLASS = "*"


def parse_radii(value: Any) -> dict[str, str]:
    """From one length, from `name=length` pairs or from a mapping. Raises `ValueError`."""
    if not isinstance(value, Mapping):
        pairs = [str(piece).rpartition("=") for piece in listed(value)]
        value = {name.strip() or EVERY_CLASS: length for name, _, length in pairs}
        if len(value) < len(pairs):
            raise ValueError("expected one length, or one a class, such as 6.5vox or ribosome=150A,ferritin=60A")
    return {str(name): str(Length.parse(with_decimal_point(str(length)))) for name, length in value.items()}


def radii_of(classes: Sequence[str], given: Mapping[str, str] | None) -> dict[str, str]:
    """The radius of each class that has one."""
    given = given or {}
    every = {name: given.get(name, given.get(EVERY_CLASS)) for name in classes[1:]}
    return {name: str(Length.parse(radius)) for name, radius in every.items() if radius}
