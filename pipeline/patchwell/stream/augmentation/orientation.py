"""Flips and turns that keep a patch's shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.core.messages import shown
from patchwell.core.space.geometry import Triple
from patchwell.core.space.transform import Transform
from patchwell.errors import OptionError
from patchwell.stream.augmentation.options import Augment, Axes, chance_of
from patchwell.stream.sampling.rng import RngStream, SampleRng
from patchwell.stream.selecting.selection import Selection

# A flip or turn as the axes that z, y and x go to, counted from 1 and negative where reversed. Orientations are
# sorted in this form, and a seed picks from that order, so it must stay.
_SignedAxes = tuple[int, ...]
_UNMOVED = (1, 2, 3)


@dataclass(frozen=True)
class Orientation:
    """Draws evenly from all that some flips and turns can combine to."""

    flips: str
    turns: str
    half_turns: str
    # False where a quarter turn about z would stretch what it shows.
    quarters: bool

    def draw(self, rng: SampleRng, size: Triple) -> Floats:
        """For each sample, the matrix from its box's (z, y, x, 1) to its patch's."""
        matrices = _matrices(self, size)
        return np.asarray(matrices[rng.below(RngStream.ORIENTATION, len(matrices))])


@dataclass(frozen=True)
class Orienting:
    """An orientation whose flips, turns and half turns may each be taken only by chance."""

    orientation: Orientation
    # Those below 1, by step.
    chances: dict[str, float]

    @classmethod
    def checked(cls, augment: Augment, selection: Selection) -> "Orienting | None":
        """None if no sample is flipped or turned. Raises `OptionError`."""
        is_volume = selection.sample_ndim == 3
        turn_axes = "zyx" if is_volume else "z"
        half_turns = _axes("half_turns", augment.half_turns, allowed=turn_axes, default="")
        # Molecules are chiral, and the missing wedge lies along z.
        flips = _axes("flips", augment.flips, allowed="zyx"[-selection.sample_ndim :], default="" if is_volume else "x")
        turns = _axes("turns", augment.turns, allowed=turn_axes, default="z" if is_volume and not half_turns else "")
        if not (flips or turns or half_turns):
            return None
        quarters = augment.turns is not None or not turns or _has_square_pixels(selection)
        chances = {step: chance_of(augment, step) for step in ("flips", "turns", "half_turns")}
        below_one = {step: chance for step, chance in chances.items() if chance < 1}
        return cls(Orientation(flips, turns, half_turns, quarters), below_one)

    def draw(self, rng: SampleRng, size: Triple) -> Floats:
        """For each sample, the matrix from its box's (z, y, x, 1) to its patch's."""
        if not self.chances:
            return self.orientation.draw(rng, size)
        taken = [rng.step(RngStream[step.upper()], chance, 0)[0] for step, chance in self.chances.items()]
        are_taken = np.column_stack(taken)
        matrices = np.empty((len(rng.samples), 4, 4))
        for combination in np.unique(are_taken, axis=0):
            left_out: dict[str, Any] = {step: "" for step, on in zip(self.chances, combination, strict=True) if not on}
            samples = (are_taken == combination).all(axis=1)
            matrices[samples] = replace(self.orientation, **left_out).draw(rng, size)[samples]
        return matrices


def _has_square_pixels(selection: Selection) -> bool:
    sizes = selection.version.images.take(selection.rows).voxel_sizes
    return np.allclose(sizes[:, -2], sizes[:, -1], rtol=0.01, atol=0)


def _axes(name: str, given: Axes, allowed: str, default: str) -> str:
    if given is None:
        return default
    if isinstance(given, bool):
        return allowed if given else ""
    if isinstance(given, Sequence) and all(isinstance(axis, str) for axis in given):
        letters = "".join(given).replace(",", "").lower()
        if set(letters) <= set(allowed):
            return letters
    raise OptionError(f"Augment({name}={shown(given)}): expected True, False or axes out of {allowed!r}")


@lru_cache(maxsize=64)
def _matrices(orientation: Orientation, size: Triple) -> Floats:
    moves = [_flip("zyx".index(letter)) for letter in orientation.flips]
    moves += [_turn("zyx".index(letter), size, orientation.quarters) for letter in orientation.turns]
    moves += [_turn("zyx".index(letter), size, quarters=False) for letter in orientation.half_turns]
    found: list[_SignedAxes] = [_UNMOVED]
    for before in found:  # It grows until no move leads anywhere new.
        for move in moves:
            after = tuple(move[abs(axis) - 1] * (1 if axis > 0 else -1) for axis in before)
            if after not in found:
                found.append(after)
    return np.array([_as_transform(axes, size).matrix for axes in sorted(found)])


def _flip(axis: int) -> _SignedAxes:
    move = list(_UNMOVED)
    move[axis] *= -1
    return tuple(move)


def _turn(about: int, size: Triple, quarters: bool) -> _SignedAxes:
    first, second = (axis for axis in range(3) if axis != about)
    move = list(_UNMOVED)
    if quarters and size[first] == size[second]:
        move[first] = _UNMOVED[second]
        move[second] = -_UNMOVED[first]
    else:
        move[first] *= -1
        move[second] *= -1
    return tuple(move)


def _as_transform(axes: _SignedAxes, size: Triple) -> Transform:
    return Transform.reorienting([abs(axis) - 1 for axis in axes], [axis < 0 for axis in axes], size)
