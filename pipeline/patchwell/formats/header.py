"""What a format's reader hands over: an array that reads in blocks, and what the file says about it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from patchwell.core.messages import dimensions, some
from patchwell.core.space.placement import HeaderTerms
from patchwell.core.space.transform import Transform
from patchwell.formats.arrays.regions import Region

Value = TypeVar("Value", bound=Hashable)

# Readers work through a region in pieces of about this size, or of one source chunk if that is larger.
PIECE_BYTES = 8_000_000

# The names of a picture's channels, by their number.
COLOUR_NAMES = {2: ("grey", "alpha"), 3: ("red", "green", "blue"), 4: ("red", "green", "blue", "alpha")}

_AXIS_LETTERS = {"z": "z", "y": "y", "x": "x", "c": "c", "channel": "c", "t": "t", "time": "t", "n": "n"}


class UnreadableError(Exception):
    """A reader refuses a file. The message is the cause alone, and `registry.naming` adds the file's name."""


class BlockArray(Protocol):
    """An array in a file, in the file's axis order. It holds no open handle, so it can be pickled."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def source_chunk(self) -> tuple[int, ...]:
        """The shape that is read or decoded as a whole, however little of it is wanted."""

    def read(self, region: Region) -> NDArray[Any]:
        """Read one region, given as in-bounds slices with a start and a stop."""


@dataclass(frozen=True, slots=True)
class Traits:
    """What a format says about an array beyond its shape and voxel size."""

    # From the array's (z, y, x) voxels to the scanner's millimetres: superior, anterior and right.
    to_world: Transform | None = None
    # What else the header says of where the array lies. It is only kept to be written back.
    terms: HeaderTerms | None = None
    # Whether the values mean the same in every item, as Hounsfield units do.
    calibrated: bool = False
    # Items with one subject share a fold. The subject is never stored as it is.
    subject: str = ""
    # The unit that the format's users mean where a file gives sizes but no unit.
    usual_unit: str | None = None
    # Whether each slice lies beside the one before, as with a tilted gantry. `to_world` has that shear.
    tilted: bool = False
    # If the gaps between slices are uneven, the z at which `to_world` gives each one's true place.
    slice_depths: tuple[float, ...] = ()
    # The number by which each slice was stored, if the slices have been sorted by their positions.
    slice_numbers: tuple[float, ...] = ()
    # The lowest and highest value of the voxels that only fill the frame, and are no part of the image.
    padding: tuple[float, float] | None = None
    # A name for each channel, or none at all.
    channel_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Header:
    """One array of a file, and what the file says about it."""

    array: BlockArray
    # A letter for each axis: z, y, x, c, n (items) or t (items, if more than one). None if the file doesn't say.
    axes: str | None = None
    # The step along each axis of the array, where it is known.
    steps: tuple[float | None, ...] = ()
    unit: str | None = None
    # Tells apart the arrays of a file that has several.
    name: str = ""
    warnings: tuple[str, ...] = ()
    traits: Traits = Traits()
    # Warnings that are dropped if the user passes `axes`.
    axis_warnings: tuple[str, ...] = ()
    # Replaces `steps` where the file gives them for z, y and x without saying which axes those are.
    named_steps: tuple[tuple[str, float], ...] = ()
    # Whether it was joined from volumes, which `axes` can't show if it already cuts them into sections.
    joins_volumes: bool = False
    # For each coarser resolution that the file holds of this array, from fine to coarse, a call that describes it.
    coarser: Sequence[Callable[[], "Header"]] = ()


def world_transform(affine: NDArray[np.floating[Any]]) -> Transform | None:
    """Turn a header's affine, in NIfTI's order, into a transform. One that isn't finite counts as absent."""
    return Transform.from_nifti(affine) if np.isfinite(affine).all() else None


def stated_names(names: Sequence[object]) -> tuple[str, ...]:
    """Return the names that a header gives its channels, or none at all unless each has one."""
    texts = tuple(name.strip() if isinstance(name, str) else "" for name in names)
    return texts if all(texts) else ()


def shared(value: Value) -> Value:
    """Return one object for equal values, of which many thousands of items would otherwise each hold a copy."""
    return cast(Value, _first_seen(value))


@lru_cache(maxsize=1024)
def _first_seen(value: Hashable) -> Hashable:
    return value


def axis_letters(names: Sequence[Any]) -> str | None:
    """Turn a file's names for its axes into letters, with ? for an unknown one. None unless x and y are among them."""
    letters = "".join(_AXIS_LETTERS.get(str(name).lower(), "?") for name in names)
    return letters if "x" in letters and "y" in letters else None


def long_axis_count(shape: Sequence[int]) -> int:
    """Count the axes that are longer than 1."""
    return sum(length > 1 for length in shape)


def choose_array(shapes: Mapping[str, tuple[int, ...]], key: str | None) -> str:
    """Name the array to read in a file of several: the one that `key` names, or the only one that could be an image."""
    if not shapes:
        raise UnreadableError("it holds no array")
    listed = some([f"{name} ({dimensions(shape)})" for name, shape in shapes.items()], 12)
    if key is not None:
        if key not in shapes:
            raise UnreadableError(f"it has no array {key!r}; it has {listed}")
        return key
    candidates = [name for name, shape in shapes.items() if long_axis_count(shape) >= 2] or list(shapes)
    if len(candidates) > 1:
        raise UnreadableError(f"it has several arrays: {listed}; choose with `key`, or for labels with PATH#KEY")
    return candidates[0]
