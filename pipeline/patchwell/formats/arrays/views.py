"""Arrays that show other arrays differently: rescaled, reoriented, in part or stacked."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from patchwell.formats.arrays.regions import Region, cut, piece_shape, region_shape, region_start, relative_to
from patchwell.formats.header import PIECE_BYTES, BlockArray, UnreadableError

Leaf = TypeVar("Leaf", bound=BlockArray)


@dataclass(frozen=True, slots=True)
class View:
    """An array that shows `inner` as it is. Each subclass overrides what it changes."""

    inner: BlockArray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.inner.dtype

    @property
    def source_chunk(self) -> tuple[int, ...]:
        return self.inner.source_chunk

    def read(self, region: Region) -> NDArray[Any]:
        return self.inner.read(region)


@dataclass(frozen=True, slots=True)
class Rescaled(View):
    """Shows `stored * slope + intercept`."""

    slope: float
    intercept: float
    result_type: np.dtype[Any]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.result_type

    def read(self, region: Region) -> NDArray[Any]:
        values = self.inner.read(region).astype(self.result_type)
        values *= self.result_type.type(self.slope)
        values += self.result_type.type(self.intercept)
        return values


@dataclass(frozen=True, slots=True)
class Reoriented(View):
    """Shows the inner array mirrored, and then transposed.

    It counts the axes of a file's array, of which there may be any number. `sources.grids.orientation` makes one from a
    `Transform` over z, y and x.
    """

    # The inner array's axes that run backwards.
    flipped: tuple[int, ...] = ()
    # For each axis, the inner array's axis that it is. Empty if they keep their order.
    order: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._reordered(self.inner.shape)

    @property
    def source_chunk(self) -> tuple[int, ...]:
        return self._reordered(self.inner.source_chunk)

    def inner_region(self, region: Region) -> Region:
        """Return where a region lies in the inner array."""
        spans = list(region)
        for axis, inner_axis in enumerate(self.order):
            spans[inner_axis] = region[axis]
        for axis in self.flipped:
            length = self.inner.shape[axis]
            spans[axis] = slice(length - spans[axis].stop, length - spans[axis].start)
        return tuple(spans)

    def read(self, region: Region) -> NDArray[Any]:
        values = self.inner.read(self.inner_region(region))
        if self.flipped:
            values = np.flip(values, self.flipped)
        return values.transpose(self.order) if self.order else values

    def _reordered(self, sides: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sides[axis] for axis in self.order) if self.order else sides


@dataclass(frozen=True, slots=True)
class Chosen(View):
    """Shows only some positions along one axis, in any order."""

    axis: int
    positions: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.inner.shape
        return *shape[: self.axis], len(self.positions), *shape[self.axis + 1 :]

    def inner_region(self, region: Region) -> Region:
        """Return the region of the inner array that spans all the positions of a region."""
        wanted = self.positions[region[self.axis]]
        return *region[: self.axis], slice(min(wanted), max(wanted) + 1), *region[self.axis + 1 :]

    def read(self, region: Region) -> NDArray[Any]:
        axis = self.axis
        wanted = self.positions[region[axis]]
        spanned = self.inner_region(region)
        out = np.empty(region_shape(region), self.dtype)
        # What lies between the wanted positions may be much more than they are, so it is never held all at once.
        sides = piece_shape(self.inner.source_chunk, self.inner.shape, PIECE_BYTES // self.dtype.itemsize)
        for piece in cut(spanned, sides):
            span = piece[axis]
            places = [place for place, position in enumerate(wanted) if span.start <= position < span.stop]
            if places:
                values = self.inner.read(piece).take([wanted[place] - span.start for place in places], axis)
                target: list[Any] = list(relative_to(piece, region_start(spanned)))
                target[axis] = places
                out[*target] = values
        return out


@dataclass(frozen=True, slots=True)
class Stacked:
    """Shows arrays of one shape, each from a file of its own, along a new first axis."""

    layers: tuple[BlockArray, ...]
    # The name of each layer's file, for messages.
    files: tuple[str, ...]
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.layers), *self.layers[0].shape

    @property
    def source_chunk(self) -> tuple[int, ...]:
        return 1, *self.layers[0].source_chunk

    def read(self, region: Region) -> NDArray[Any]:
        out = np.empty(region_shape(region), self.dtype)
        for target, layer, file in zip(out, self.layers[region[0]], self.files[region[0]], strict=True):
            try:
                target[...] = layer.read(region[1:])
            except MemoryError:
                raise
            except Exception as error:  # Decoders raise nearly every type on damaged data.
                raise UnreadableError(f"{file} can't be read ({error})") from error
        return out


def nested_stacks(
    layers: Sequence[BlockArray], files: Sequence[str], leading_shape: Sequence[int], dtype: np.dtype[Any]
) -> BlockArray:
    """Stack arrays along several new axes, which they fill in C order. `files` names the file of each."""
    for length in reversed(leading_shape):
        groups = [slice(first, first + length) for first in range(0, len(layers), length)]
        layers = [Stacked(tuple(layers[group]), tuple(files[group]), dtype) for group in groups]
        files = files[::length]
    return layers[0]


class Composite(ABC):
    """An array that is worked out from several others, in a way that this module needn't know."""

    __slots__ = ()

    @abstractmethod
    def inner_arrays(self) -> Sequence[BlockArray]:
        """Return the arrays that it reads."""

    @abstractmethod
    def with_inner_arrays(self, arrays: Sequence[BlockArray]) -> BlockArray:
        """Return the same array over others, given in the order of `inner_arrays`."""


def leaves(array: BlockArray, leaf_class: type[Leaf]) -> Iterator[Leaf]:
    """Yield the arrays of one class that lie beneath any views and stacks."""
    if isinstance(array, leaf_class):
        yield array
    elif isinstance(array, View):
        yield from leaves(array.inner, leaf_class)
    elif isinstance(array, Stacked):
        for layer in array.layers:
            yield from leaves(layer, leaf_class)
    elif isinstance(array, Composite):
        for inner in array.inner_arrays():
            yield from leaves(inner, leaf_class)


def with_leaves(array: BlockArray, leaf_class: type[Leaf], change: Callable[[Leaf], BlockArray]) -> BlockArray:
    """Return the same views and stacks over changed leaves."""
    if isinstance(array, leaf_class):
        return change(array)
    if isinstance(array, View):
        return replace(array, inner=with_leaves(array.inner, leaf_class, change))
    if isinstance(array, Stacked):
        return replace(array, layers=tuple(with_leaves(layer, leaf_class, change) for layer in array.layers))
    if isinstance(array, Composite):
        return array.with_inner_arrays([with_leaves(inner, leaf_class, change) for inner in array.inner_arrays()])
    return array
