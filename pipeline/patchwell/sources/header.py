"""What a format's reader hands over: an array that reads in blocks, and what the file says about it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Region = tuple[slice, ...]

# Readers work through a region in pieces of about this size, or of one grain if that is larger.
PIECE_BYTES = 8_000_000


class UnreadableError(Exception):
    """A reader's refusal. The message is the cause alone; the caller adds the file's name."""


class BlockArray(Protocol):
    """An array in a file, in the file's axis order. It holds no open handle, so it can be pickled."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def grain(self) -> tuple[int, ...]:
        """The shape that is read or decoded as a whole, however little of it is wanted."""

    def read(self, region: Region) -> NDArray[Any]:
        """Read one region, given as in-bounds slices with a start and a stop."""


@dataclass(frozen=True)
class Header:
    array: BlockArray
    # A letter an axis: z, y, x, c, n (items) or t (items, if more than one). None if the file doesn't say.
    axes: str | None = None
    # The step along each axis of the array, where known.
    steps: tuple[float | None, ...] = ()
    unit: str | None = None
    # Tells apart the arrays of a file that has several.
    name: str = ""
    notes: tuple[str, ...] = ()


def cut(region: Region, sides: Sequence[int]) -> Iterator[Region]:
    """The pieces into which a grid with these sides, starting at 0, cuts a region."""
    runs = [
        [slice(max(at, run.start), min(at + side, run.stop)) for at in range(run.start // side * side, run.stop, side)]
        for run, side in zip(region, sides, strict=True)
    ]
    return itertools.product(*runs)


def relative_to(piece: Region, corner: Iterable[int]) -> Region:
    return tuple(slice(run.start - zero, run.stop - zero) for run, zero in zip(piece, corner, strict=True))


def region_shape(region: Region) -> tuple[int, ...]:
    return tuple(run.stop - run.start for run in region)
