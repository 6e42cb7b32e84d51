"""What a format's reader hands over: an array that reads in blocks, and what the file says about it."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache
from typing import Any, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from patchwell.core.messages import dimensions, some
from patchwell.core.space.levels import Level
from patchwell.core.space.placement import HeaderTerms
from patchwell.core.space.transform import Transform
from patchwell.formats.arrays.regions import Region

Value = TypeVar("Value", bound=Hashable)

# Readers work through a region in pieces of about this size, or of one source chunk if that is larger.
PIECE_BYTES = 8_000_000

# The names of a picture's channels, by their number.
COLOUR_NAMES = {2: ("grey", "alpha"), 3: ("red", "green", "blue"), 4: ("red", "green", "blue", "alpha")}

# Warnings that several readers give.
UNREAD_BYTES = "bytes after the data that the header describes were left unread"
READ_AS_TIME = "its fourth axis was read as time, each point an item; pass axes=czyx if it holds channels"

_AXIS_LETTERS = {"z": "z", "y": "y", "x": "x", "c": "c", "channel": "c", "t": "t", "time": "t", "n": "n"}


class UnreadableError(Exception):
    """A reader refuses a file.

    The message is the cause alone, such as "it is cut short". Patchwell puts the file's name in front, and reports
    the file as a bad input.
    """


class BlockArray(Protocol):
    """An array in a file, in the file's own axis order, that can be read a region at a time.

    It is pickled for Dask workers and read on several threads at once, so it holds a path and never an open file.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values: booleans, integers or floats, in either byte order."""

    @property
    def source_chunk(self) -> tuple[int, ...]:
        """The shape that is read or decoded as a whole, however little of it is wanted. Memory is planned by it."""

    def read(self, region: Region) -> NDArray[Any]:
        """Read one region: a slice for each axis, which has a start and a stop within the array, and no step."""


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
    # How it relates to the file's full resolution, if it is a coarser level of a pyramid.
    level: Level | None = None


@dataclass(frozen=True)
class Header:
    """One array of a file, and what the file says about it.

    The attributes listed here are public. The keyword-only ones are Patchwell's own, and may change.

    Attributes:
        array: The voxels.
        axes: A letter for each axis of the array: `z`, `y`, `x`, `c` for channels, `n` for items, or `t` for time
            points, which are items too. None if the file doesn't say.
        steps: The voxel's size along each axis of the array, with None where it is unknown. It may be empty.
        unit: The unit of `steps`: pm, angstrom, nm, um, mm, cm or m. None if the file doesn't say.
        name: Tells apart the arrays of a file that has several. It is added to the item's id.
        warnings: What the user should be told about this array.
    """

    array: BlockArray
    axes: str | None = None
    steps: tuple[float | None, ...] = ()
    unit: str | None = None
    name: str = ""
    warnings: tuple[str, ...] = ()
    _: KW_ONLY
    traits: Traits = Traits()
    # Warnings that are dropped if the user passes `axes`.
    axis_warnings: tuple[str, ...] = ()
    # Replaces `steps` where the file gives them for z, y and x without saying which axes those are.
    named_steps: tuple[tuple[str, float], ...] = ()
    # Whether it was joined from volumes, which `axes` can't show if it already cuts them into sections.
    joins_volumes: bool = False
    # For each coarser resolution that the file holds of this array, from fine to coarse, a call that describes it.
    coarser: Sequence[Callable[[], "Header"]] = ()

    def with_affine(self, affine: ArrayLike) -> "Header":
        """Return this header with a place in the world, by which items are oriented and masks are laid on them.

        Args:
            affine: A 4×4 matrix as NIfTI has it, from (x, y, z) voxels to millimetres right, anterior and superior.
        """
        matrix = np.asarray(affine, np.float64)
        if matrix.shape != (4, 4):
            raise ValueError(f"an affine is 4×4, not {dimensions(matrix.shape)}")
        return replace(self, traits=replace(self.traits, to_world=world_transform(matrix)))

    def with_channel_names(self, names: Sequence[str]) -> "Header":
        """Return this header with a name for each channel, by which the option `channels` can choose."""
        return replace(self, traits=replace(self.traits, channel_names=stated_names(names)))


def coarser_header(full: Header, array: BlockArray) -> Header:
    """Describe a level of a pyramid. Its voxel size follows from its shape, since few formats state it."""
    factors = Level.between(full.array.shape, array.shape).factors
    steps = tuple(step and step * factor for step, factor in zip(full.steps, factors, strict=False))
    return replace(full, array=array, steps=steps)


def world_transform(affine: NDArray[np.floating[Any]]) -> Transform | None:
    """Turn a header's affine, in NIfTI's order, into a transform. One that isn't finite counts as absent."""
    return Transform.from_nifti(affine) if np.isfinite(affine).all() else None


def stated_names(names: Sequence[object]) -> tuple[str, ...]:
    """Return the names that a header gives its channels, or none at all unless each has one."""
    texts = tuple(name.strip() if isinstance(name, str) else "" for name in names)
    return texts if all(texts) else ()


def is_in_own_folder(name: str) -> bool:
    """Tell whether a name that a header gives stays in the header's folder, on every system.

    A header from elsewhere must not be able to pull any file of this machine into a dataset.
    """
    return name not in ("", ".", "..") and not re.search(r"[/\\]|^\w:", name)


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
