"""The columns in which a part keeps the links of its items.

The rows of a stack share one description, so nothing but a few numbers grows with the number of rows.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.lazy import lazy_property
from patchwell.core.space.geometry import Box, Triple, spatial_sides
from patchwell.errors import DatasetError
from patchwell.formats.arrays.regions import Region
from patchwell.formats.header import BlockArray, UnreadableError
from patchwell.formats.in_place.trees import Description, leaf_regions, restore_tree, whole_region
from patchwell.fs import failures
from patchwell.fs.paths import Location
from patchwell.store.arrays import read_array, write_arrays
from patchwell.store.forms import COUNT, Form, typed
from patchwell.store.links.blocks import BlockGrid, DecodedBlocks
from patchwell.store.links.linked_file import LinkedFile
from patchwell.store.records import write_group
from patchwell.store.tables.ragged import Columns

# For each axis of an array: c, z, y or x, or the position that picks an item.
Axes = tuple[str | int, ...]

# Stands for the letter of an axis along which an item has one position.
_PICKED = "."
_FORMS = {
    "text": Form("uint8", (None,)),
    "start": Form("int64", (None,), COUNT),
    "array": Form("int64", (None,), COUNT),
    "position": Form("int64", (None, None), COUNT),
    "xxh3": Form("uint64", (None,)),
}


class LinkWriter:
    """Collects the links of a part's items."""

    def __init__(self) -> None:
        self._texts: list[bytes] = []
        self._arrays: list[int] = []
        self._positions: list[list[int]] = []
        self._checksums = [np.zeros(0, np.uint64)]
        self._checksum_count = 0

    def leaf(
        self, description: Description, stamp: str, grid: BlockGrid, cells: Region, checksums: NDArray[np.uint64]
    ) -> Description:
        """Keep the checksums of some blocks of a file, and return its description with all that `LinkedFile` needs."""
        entries = {
            "stamp": stamp,
            "block": list(map(int, grid.block)),
            "cells": [[int(span.start), int(span.stop)] for span in cells],
            "first_checksum": self._checksum_count,
        }
        self._checksums.append(checksums.ravel())
        self._checksum_count += checksums.size
        return description | entries

    def add(self, tree: Description, items: Sequence[Axes]) -> None:
        """Add the next items, which lie in one array and have the same `letters_of` their axes."""
        self._arrays += [len(self._texts)] * len(items)
        self._positions += [[axis for axis in axes if not isinstance(axis, str)] for axes in items]
        self._texts.append(json.dumps({"axes": letters_of(items[0]), "array": tree}, separators=(",", ":")).encode())

    def columns(self) -> Columns:
        """Return what `write_links` takes."""
        width = max(map(len, self._positions))
        return {
            "text": np.frombuffer(b"".join(self._texts), np.uint8),
            "start": np.cumsum([0, *map(len, self._texts)]),
            "array": np.array(self._arrays, np.int64),
            "position": np.array([row + [0] * (width - len(row)) for row in self._positions], np.int64),
            "xxh3": np.concatenate(self._checksums),
        }


def letters_of(axes: Axes) -> str:
    """Return what the items of one array have in common of their axes."""
    return "".join(axis if isinstance(axis, str) else _PICKED for axis in axes)


def write_links(folder: Location, columns: Columns) -> None:
    """Write a table of links."""
    write_group(folder)
    write_arrays(folder, columns)


@dataclass(frozen=True, eq=False)
class LinkedArray:
    """A source's array, in which one or more items lie."""

    array: BlockArray
    # As `letters_of` gives them.
    letters: str

    @lazy_property
    def _order(self) -> list[int]:
        """The array's axes as c, z, y and x, and then those that pick an item."""
        named = [self.letters.index(letter) for letter in "czyx" if letter in self.letters]
        return named + [axis for axis, letter in enumerate(self.letters) if letter == _PICKED]

    @lazy_property
    def channels(self) -> int:
        """How many channels each item has."""
        return self.array.shape[self.letters.index("c")] if "c" in self.letters else 1

    @property
    def source_chunk(self) -> Triple:
        """The (z, y, x) shape that is decoded as a whole."""
        return spatial_sides(self.letters, self.array.source_chunk)

    def region(self, position: Sequence[int], box: Box) -> Region:
        """Find the region of the array that holds a box of the item at this position."""
        spans = dict(zip("czyx", (slice(0, self.channels), *box.slices()), strict=True))
        picks = (slice(index, index + 1) for index in position)
        return tuple(next(picks) if letter == _PICKED else spans[letter] for letter in self.letters)

    def read(self, region: Region, box: Box) -> NDArray[Any]:
        """Read the `region` of a box as (c, z, y, x). The values may be a view, with any strides and byte order."""
        try:
            values = self.array.read(region)
        except UnreadableError as error:  # A stack of files puts the error of a layer in its own words.
            raise (error.__cause__ or error) from None
        return values.transpose(self._order).reshape(-1, *box.shape)


class Links:
    """A stored table of links, whose columns are read when they are first needed. Its methods raise `DatasetError`."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._columns: Columns = {}

    def _column(self, name: str) -> NDArray[Any]:
        if name not in self._columns:
            with failures.reading(self.folder / name):
                self._columns[name] = _FORMS[name].checked(read_array(self.folder / name), len)
        return self._columns[name]

    def columns(self) -> Columns:
        """Read all of the table."""
        return {name: self._column(name) for name in _FORMS}

    def place(self, row: int) -> tuple[int, list[int]]:
        """Return the number of the array that an item lies in, and its position there."""
        try:
            return self._column("array").item(row), self._column("position")[row].tolist()
        except IndexError:
            raise DatasetError(f"{self.folder}: it is damaged (it has too few rows)") from None

    def open(
        self, number: int, cache: DecodedBlocks, wrap: Callable[[LinkedFile], BlockArray] = lambda file: file
    ) -> LinkedArray:
        """Make one of the arrays, without touching its files. `wrap` may give each of those another way to be read."""

        def restore_leaf(description: Description) -> BlockArray:
            return wrap(LinkedFile(description, lambda: self._column("xxh3"), cache))

        with failures.reading(self.folder):
            start, stop = self._column("start")[number : number + 2].tolist()
            entry = json.loads(self._column("text")[start:stop].tobytes())
            try:
                array = restore_tree(entry["array"], restore_leaf)
            except (AttributeError, ArithmeticError, UnreadableError) as error:
                raise ValueError(str(error)) from None
            letters = typed(entry["axes"], str)
            named = letters.replace(_PICKED, "")
            fits_array = len(letters) == len(array.shape) and len(set(named) & set("czyx")) == len(named)
            if not fits_array or len(letters) - len(named) > self._column("position").shape[1]:
                raise ValueError("its axes don't fit its array")
        return LinkedArray(array, letters)

    def check_voxels(self, report_progress: Callable[[int], None]) -> None:
        """Read all that the items have in their sources, and compare it with its checksums."""
        for number in range(len(self._column("start")) - 1):
            array = self.open(number, DecodedBlocks(0)).array
            for file, _ in leaf_regions(array, whole_region(array)):
                assert isinstance(file, LinkedFile)
                file.check_voxels(report_progress)
