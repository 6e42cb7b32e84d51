"""The first pass over a mask: counting its codes, piece by piece."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.mask_reading import MaskReading
from patchwell.core.space.geometry import Box
from patchwell.formats.header import UnreadableError
from patchwell.labels.masks.codes import Codes, check_code_count, codes_of, count_codes, tolerance_of
from patchwell.labels.masks.layers import Layered, digest_of
from patchwell.sources.grids.resampling import axis_maps
from patchwell.sources.source import Source

# What the layers hold at a voxel: the number and the code of each that isn't 0.
Stack = tuple[tuple[int, int], ...]


@dataclass
class CodeCounts:
    """What is found in some of a plain mask, or of one layer."""

    voxels: Counter[int] = field(default_factory=Counter)
    # The voxels that lie in an area of their code. Those tell a class from a blurred edge.
    flat: Counter[int] = field(default_factory=Counter)

    def count(self, source: Source, codes: Codes) -> None:
        """Add a piece. Raises `UnreadableError` if there are too many codes."""
        reading = source.mask_reading
        voxels = count_codes(codes, reading)
        self.voxels.update(voxels)
        check_code_count(self.voxels, reading)
        if source.dtype != np.uint8 or reading.holds_instances:
            return
        if source.native.channels > 1 or any(0 < code < 255 for code in voxels):
            self.flat.update(_flat_counts(codes, _repeats(source)))


@dataclass
class Census:
    """What is found in some of a mask.

    Attributes:
        layers: The counts of each layer. A plain mask has one.
        stacks: For a layered mask, what each of its codes is the digest of.
    """

    layers: list[CodeCounts]
    stacks: dict[int, Stack] = field(default_factory=dict)


def add_census(reading: MaskReading, census: Census, more: Census) -> Census:
    """Add to a census, and return it. Raises `UnreadableError` once there are too many codes."""
    for counts, more_counts in zip(census.layers, more.layers, strict=True):
        counts.voxels.update(more_counts.voxels)
        counts.flat.update(more_counts.flat)
        check_code_count(counts.voxels, reading)
    census.stacks |= more.stacks
    check_code_count(census.stacks, reading)
    return census


def plain_census(mask: Source, pieces: Iterable[NDArray[Any]]) -> Census:
    """Count (c, z, y, x) pieces of a plain mask. Raises `UnreadableError` if they can't be classes."""
    tolerance = tolerance_of(mask)
    counts = CodeCounts()
    for values in pieces:
        counts.count(mask, codes_of(values, tolerance))
    return Census([counts])


def layered_census(mask: Source, boxes: Iterable[Box]) -> Census:
    """Read and count boxes of a layered mask, one layer at a time. Raises `SourceError` naming the layer at fault."""
    layered = mask.array
    assert isinstance(layered, Layered)
    sources = [_as_part_of(mask, source) for source in layered.sources]
    census = Census([CodeCounts() for _ in sources])
    for box in boxes:
        digests = np.zeros(box.shape, np.int64)
        stacks: dict[int, Stack] = {0: ()}
        for number, source in enumerate(sources):
            codes = layered.codes_in(number, source, box)
            try:
                census.layers[number].count(source, codes)
            except UnreadableError as error:
                raise source.fault(str(error)) from error
            _add_layer(digests, stacks, number, codes)
        census.stacks |= {digest: stacks[digest] for digest in count_codes(digests, mask.mask_reading)}
        check_code_count(census.stacks, mask.mask_reading)
    return census


def _as_part_of(mask: Source, layer: Source) -> Source:
    resampler = mask.resampler.for_array(layer.native, nearest=True) if mask.resampler else None
    return replace(layer, resampler=resampler, mask_reading=mask.mask_reading)


def _add_layer(digests: NDArray[np.int64], stacks: dict[int, Stack], number: int, codes: Codes) -> None:
    """Mix a layer into the digests as `Layered.read` does, and note what each new one stands for."""
    is_marked = codes != 0
    marked = codes[is_marked]
    if not len(marked):
        return
    before = digests[is_marked]
    after = before ^ digest_of(number, marked)
    digests[is_marked] = after
    run_starts = np.append(0, np.flatnonzero(after[1:] != after[:-1]) + 1)
    firsts = run_starts[np.unique(after[run_starts], return_index=True)[1]]
    for new, old, code in zip(after[firsts].tolist(), before[firsts].tolist(), marked[firsts].tolist(), strict=True):
        stacks[new] = (*stacks[old], (number, code))


def _repeats(source: Source) -> int:
    """Enlarging repeats voxels, and such repeats must not count as an area."""
    _, *in_plane = sorted(axis_maps(source.to_native), key=lambda axis: axis.new_axis)
    return max(math.ceil(round(1 / abs(axis.step), 6)) for axis in in_plane)


def _flat_counts(codes: Codes, step: int) -> dict[int, int]:
    """Count the squares of neighbours, `step` apart, that are all one code. Classes have them, and blurs few."""
    corner = codes[:, :-step, :-step]
    is_flat = corner == codes[:, step:, :-step]
    is_flat &= corner == codes[:, :-step, step:]
    is_flat &= corner == codes[:, step:, step:]
    return count_codes(corner[is_flat]) if is_flat.any() else {}
