"""Finding the box that `crop` keeps of each image.

An item's shape is part of the plan, so this is the one place where planning reads voxels. It reads each image once, in
its file's order. A box is stored with its item, and found there by the next run.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.config.options import Options
from patchwell.conversion.planning.items import crop_key, is_packed
from patchwell.conversion.planning.resources.memory_budget import Budget
from patchwell.conversion.statistics.measure import BRIGHT_PERCENTILE, DARK_PERCENTILE, foreground_threshold
from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.space.geometry import Box, Geometry, ceil_div, triple
from patchwell.errors import DatasetError, SourceError
from patchwell.formats.arrays.raw import RawArray, ReadInOrder
from patchwell.formats.arrays.views import with_leaves
from patchwell.formats.header import PIECE_BYTES, BlockArray
from patchwell.fs.failures import unless_passing
from patchwell.sources.source import Source, read_pieces
from patchwell.sources.whole_items import read_whole
from patchwell.store.versions import Version

# About how many of an item's values the threshold of its foreground is taken from.
_SAMPLE_VALUES = 2**20


def find_crops(
    images: dict[str, Source],
    options: Options,
    budget: Budget,
    stored: Mapping[int, Box | None],
    diagnostics: Diagnostics,
) -> dict[str, Box]:
    """Return the box of each image that can be read, and give every image its `crop_key`."""
    crops = {}
    unknown_by_array = defaultdict(list)
    for item, image in images.items():
        key = crop_key(image, options)
        images[item] = replace(image, crop_key=key)
        if key in stored:
            crops[item] = _native_box(image, stored[key])
        elif _cost(image) <= budget.available:
            unknown_by_array[id(image.array)].append(item)
        else:
            diagnostics.reject(InputError.of(item, image.fault(f"cropping it needs {budget.enough(_cost(image))}")))

    sought = (options.foreground or "bright") if options.crop == "foreground" else "nonzero"
    groups = [[images[item] for item in items] for items in unknown_by_array.values()]
    with ThreadPoolExecutor(budget.threads(_cost(group[0]) for group in groups)) as pool:
        try:
            futures = [pool.submit(copy_context().run, _find_boxes, group, sought) for group in groups]
            for items, future in zip(unknown_by_array.values(), futures, strict=True):
                for item, found in zip(items, future.result(), strict=True):
                    if isinstance(found, SourceError):
                        diagnostics.reject(InputError.of(item, found))
                    else:
                        crops[item] = found
        finally:
            pool.shutdown(cancel_futures=True)  # An interrupted run mustn't go on to read every file.
    return crops


def stored_crops(previous: Version | None) -> dict[int, Box | None]:
    """Return the boxes of the stored items by their crop keys. None stands for all of an item."""
    crops: dict[int, Box | None] = {}
    if previous is None or not previous.reading.get("crop"):
        return crops
    for position in range(len(previous.ids)):
        with unless_passing(DatasetError):
            part, row = previous.images[position]
            crops[part.crop_key(row)] = part.source_grid(row).kept
    return crops


def _native_box(image: Source, stored: Box | None) -> Box:
    """A stored box counts the voxels of the full resolution, whatever level the image is read at."""
    if stored is None:
        return image.native.whole
    return image.traits.level.box_in_level(stored) if image.traits.level else stored


def _cost(image: Source) -> int:
    """Return the bytes that a thread needs for an image. The sample is held in float64, and copied to be sorted."""
    held = image.native.values * image.dtype.itemsize if is_packed(image) else 0
    return held + image.read_overhead + PIECE_BYTES + 16 * min(image.native.values, _SAMPLE_VALUES)


def _find_boxes(images: Sequence[Source], sought: str) -> list[Box | SourceError]:
    """Find the boxes of the items of one array."""
    with ExitStack() as open_streams:

        def in_order(raw: RawArray) -> BlockArray:
            return open_streams.enter_context(ReadInOrder(raw)) if raw.compression else raw

        array = with_leaves(images[0].array, RawArray, in_order)
        projections = _project([replace(image, array=array) for image in images], sought)
        return [found if isinstance(found, SourceError) else found.box() for found in projections]


def _project(images: Sequence[Source], sought: str) -> Iterator["_Projections | SourceError"]:
    if is_packed(images[0]):
        for image, values in zip(images, read_whole(images, PIECE_BYTES), strict=True):
            if isinstance(values, SourceError):
                yield values
                continue
            projections = _Projections(image.native, sought)
            projections.add(slice(0, len(values)), image.native.whole, values)
            yield projections
        return
    for image in images:
        projections = _Projections(image.native, sought)
        try:
            for channels, box, values in read_pieces(image):
                projections.add(channels, box, values)
        except SourceError as error:
            yield error
        else:
            yield projections


class _Projections:
    """The greatest value of each channel in each plane, row and column, which is enough to find a box afterwards.

    Args:
        geometry: The item's shape and channels.
        sought: "bright" or "dark" for foreground, whose threshold needs a sample of the values. With "nonzero", a voxel
            counts as 1 if it is neither 0 nor NaN.
    """

    def __init__(self, geometry: Geometry, sought: str) -> None:
        self._geometry = geometry
        self._is_sampled = sought != "nonzero"
        self._is_dark = sought == "dark"
        self._peaks = [np.full((geometry.channels, length), -np.inf) for length in geometry.extent]
        self._samples: list[list[NDArray[Any]]] = [[] for _ in range(geometry.channels)]
        self._stride = ceil_div(geometry.values, _SAMPLE_VALUES)
        # A stride that shares a factor with the width would visit only some of the columns.
        while math.gcd(self._stride, geometry.extent[2]) > 1:
            self._stride += 1

    def add(self, channels: slice, box: Box, values: NDArray[Any]) -> None:
        """Take in the (c, z, y, x) values of some channels in a box."""
        if self._is_dark:
            # Both turn the scale upside down, and the second can't overflow.
            values = -values if values.dtype.kind == "f" else ~values
        if self._is_sampled:
            for samples, channel_values in zip(self._samples[channels], values, strict=True):
                samples.append(channel_values.flat[:: self._stride])
        elif values.dtype.kind == "f":
            values = (values < 0) | (values > 0)
        else:
            values = values != 0
        # `fmax` passes over NaN. Reducing across rows, and not along them, lets it work on whole rows at once.
        by_plane = np.fmax.reduce(values.reshape(*values.shape[:2], -1), axis=2)
        flattened = np.fmax.reduce(values, axis=1)
        found = (by_plane, np.fmax.reduce(flattened, axis=2), np.fmax.reduce(flattened, axis=1))
        for peaks, span, new in zip(self._peaks, box.slices(), found, strict=True):
            peaks[channels, span] = np.fmax(peaks[channels, span], new)

    def box(self) -> Box:
        """Return the least box that holds what was looked for in any channel, or all of an item that has none."""
        thresholds = np.array([_threshold(samples) if self._is_sampled else 0.0 for samples in self._samples])
        occupied = [np.flatnonzero((peaks > thresholds[:, np.newaxis]).any(axis=0)) for peaks in self._peaks]
        if not len(occupied[0]):
            return self._geometry.whole
        return Box(triple(found[0] for found in occupied), triple(found[-1] + 1 - found[0] for found in occupied))


def _threshold(samples: list[NDArray[Any]]) -> float:
    values = np.concatenate(samples, dtype=np.float64)
    finite = values[np.isfinite(values)]
    if not len(finite):
        return -math.inf
    dark, bright = np.percentile(finite, [DARK_PERCENTILE, BRIGHT_PERCENTILE], overwrite_input=True)
    return float(foreground_threshold(dark, bright))
