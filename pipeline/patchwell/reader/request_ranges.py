"""The bytes that the kernel will read for some requests, so that the disk can be told in advance.

`kernels.chunks.find_touched` answers the same question for one request, compiled, since a compressed or remote read
asks it for every item. Every first read needs this one, so it is NumPy, and takes no time to compile.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Integers


def ranges_of(requests: NDArray[Any], itemsize: int, origins: Integers) -> list[tuple[int, int, int]]:
    """Return the (file, offset, length) of all that `gather` would read from files, with neighbours joined."""
    requests = requests[requests["file"] >= 0]
    owners, entries = _touched_entries(requests, origins)
    offsets = _offsets(requests, owners, entries)
    lengths = requests["chunk"].prod(axis=1)[owners] * itemsize
    # This leaves out absent chunks. What is damaged is left for the kernel to find.
    is_stored = (offsets >= 0) & (offsets <= requests["data_bytes"][owners] - lengths)
    files = requests["file"][owners][is_stored]
    offsets = offsets[is_stored]
    lengths = lengths[is_stored]

    starts_range = np.ones(len(files), bool)
    starts_range[1:] = (files[1:] != files[:-1]) | (offsets[1:] != offsets[:-1] + lengths[:-1])
    firsts = np.flatnonzero(starts_range)
    joined_lengths = np.add.reduceat(lengths, firsts)
    return list(zip(files[firsts].tolist(), offsets[firsts].tolist(), joined_lengths.tolist(), strict=True))


def _touched_entries(requests: NDArray[Any], origins: Integers) -> tuple[Integers, Integers]:
    """For each chunk of each box, return its request and the number of its entry in that request's index."""
    box_owners, box_numbers = _members(requests["boxes"])
    by_box = requests[box_owners]
    chunk = by_box["chunk"]
    corners = origins[by_box["first_box"] + box_numbers] - by_box["start"]
    firsts = np.maximum(corners, 0)
    stops = np.minimum(corners + by_box["size"], by_box["shape"])
    first_cells = firsts // chunk
    cells = np.where(firsts < stops, -(-stops // chunk) - first_cells, 0)
    grid = -(-by_box["span"] // chunk)

    boxes, rest = _members(by_box["channels"] * cells.prod(axis=1))
    entries = by_box["first_entry"][boxes]
    strides = np.ones(len(by_box), np.int64)
    for axis in (2, 1, 0):
        rest, cell = np.divmod(rest, cells[boxes, axis])
        entries += (first_cells[boxes, axis] + cell) * strides[boxes]
        strides *= grid[:, axis]
    # What remains is the channel.
    return box_owners[boxes], entries + rest * strides[boxes]


def _members(counts: Integers) -> tuple[Integers, Integers]:
    """For each member of groups of these sizes, return its group and its place there."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]


def _offsets(requests: NDArray[Any], owners: Integers, entries: Integers) -> Integers:
    """Look entries up in their requests' indexes, of which many shards share one. One that isn't there gives -1."""
    offsets = np.full(len(entries), -1, np.int64)
    addresses = requests["index_address"][owners]
    is_listed = (entries >= 0) & (entries < requests["entries"][owners])
    for address in set(addresses[is_listed].tolist()):
        is_here = is_listed & (addresses == address)
        wanted = entries[is_here]
        pointer = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))
        offsets[is_here] = np.ctypeslib.as_array(pointer, (int(wanted.max()) + 1, 2))[wanted, 0]
    return offsets
