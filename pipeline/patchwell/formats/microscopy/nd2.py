"""Nikon ND2, through the nd2 package.

A file is a sequence of frames, each with all its channels. The experiment's loops over time, stage positions and z
count them.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.lazy import import_extra
from patchwell.formats.arrays.regions import Region, region_shape, region_start
from patchwell.formats.arrays.views import Chosen
from patchwell.formats.header import COLOUR_NAMES, Header, Traits, UnreadableError, stated_names
from patchwell.fs.paths import Location, is_local

_FRAME_AXES = "CYXS"
_POSITIONS = "P"
# Once a position is chosen, its axis is 1 long and means nothing.
_AXIS_LETTERS = {"T": "t", _POSITIONS: "t", "Z": "z", "C": "c", "Y": "y", "X": "x", "S": "c"}


@dataclass(frozen=True)
class Nd2Array:
    """All of a file: an axis for each loop, and then (c, y, x, colour)."""

    path: Location
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def source_chunk(self) -> tuple[int, ...]:
        return (1,) * self._loop_count + self.shape[self._loop_count :]

    @property
    def _loop_count(self) -> int:
        return len(self.shape) - len(_FRAME_AXES)

    def read(self, region: Region) -> NDArray[Any]:
        loops = self._loop_count
        out = np.empty(region_shape(region), self.dtype)
        with _open(self.path) as file:
            for index in np.ndindex(out.shape[:loops]):
                position = np.add(index, region_start(region[:loops]))
                number = np.ravel_multi_index(tuple(position), self.shape[:loops])
                # A frame is a view of the mapped file, so none may outlive this line.
                out[index] = file.read_frame(number).reshape(self.shape[loops:])[region[loops:]]
        return out


@contextmanager
def _open(path: Location) -> Iterator[Any]:
    nd2 = import_extra("nd2", "microscopy")
    opened = nullcontext(path) if is_local(path) else path.open("rb")
    with opened as file, nd2.ND2File(file) as reader:
        yield reader


def read_headers(path: Location, key: str | None) -> list[Header]:
    """Describe each stage position of a file."""
    with _open(path) as file:
        loops = {axis: length for axis, length in file.sizes.items() if axis not in _FRAME_AXES}
        sizes = (loops or {"T": 1}) | {axis: file.sizes.get(axis, 1) for axis in _FRAME_AXES}
        held = file.attributes.sequenceCount
        needed = math.prod(loops.values())
        if held < needed:  # The library would give zeros for them.
            raise UnreadableError(f"it has {held:,} of {needed:,} frames; was the acquisition stopped early?")
        array = Nd2Array(path, tuple(sizes.values()), file.dtype)
        channels = getattr(file.metadata, "channels", None) or []
    microns = _microns(channels[0].volume) if channels else {}
    axes = "".join(_AXIS_LETTERS.get(axis, "?") for axis in sizes)
    steps = tuple(map(microns.get, sizes))
    names = COLOUR_NAMES.get(sizes["S"]) or stated_names([channel.channel.name for channel in channels])
    traits = Traits(channel_names=names)
    if _POSITIONS not in sizes:
        return [Header(array, axes, steps, "um", traits=traits)]
    axis = list(sizes).index(_POSITIONS)
    return [
        Header(Chosen(array, axis, (number,)), axes, steps, "um", f"position{number}", traits=traits)
        for number in range(sizes[_POSITIONS])
    ]


def _microns(volume: Any) -> dict[str, float]:
    """An axis that isn't calibrated has a step of 1, which is no size."""
    axes = zip("XYZ", volume.axesCalibration, volume.axesCalibrated, strict=True)
    return {axis: size for axis, size, is_calibrated in axes if is_calibrated}
