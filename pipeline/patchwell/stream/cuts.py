"""The boxes of one batch, and reading them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from patchwell.geometry import Triple, triple
from patchwell.store.canvas import Canvas
from patchwell.store.places import Places
from patchwell.store.ragged import Integers
from patchwell.stream.buffers import BufferPool
from patchwell.stream.normalising import Normaliser, Place
from patchwell.stream.selection import Selection

Batch = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Cuts:
    """The image and every target go by the same cuts, which is why they can't disagree."""

    selection: Selection
    items: Integers
    origins: Integers
    size: tuple[int, ...]
    # As `Canvas` takes them; None leaves every box as it is.
    turns: Integers | None
    channels_last: bool
    buffers: BufferPool

    @property
    def rows(self) -> Integers:
        return self.selection.rows[self.items]

    @property
    def corners(self) -> list[Triple]:
        """The origins with a z."""
        origins = self.origins.tolist()
        return list(map(tuple, origins)) if len(self.size) == 3 else [(0, y, x) for y, x in origins]

    def places(self, places: Places) -> list[Place]:
        return places.each(self.rows)

    def canvas(self, key: str, channels: int | None, dtype: DTypeLike) -> tuple[NDArray[Any], Canvas]:
        """An array for the batch, with no channel axis if `channels` is None, and the way into it."""
        axis = () if channels is None else (channels,)
        shape = (*self.size, *axis) if self.channels_last else (*axis, *self.size)
        array = self.buffers.take(key, (len(self.items), *shape), dtype)
        return array, Canvas.on(
            array, 1 if channels is None else channels, triple(self.size), self.channels_last, self.turns
        )

    def values(
        self, key: str, places: list[Place], normaliser: Normaliser, figures_of: list[Place] | None = None
    ) -> NDArray[np.float32]:
        array, canvas = self.canvas(key, places[0][0].storage.channels * normaliser.windows, np.float32)
        terms = list(map(normaliser.terms, places, figures_of) if figures_of else map(normaliser.terms, places))
        self.selection.reader.read(places, self.corners, terms, canvas, normaliser.bounds)
        for values, (part, row) in zip(array, places, strict=True):
            if not part.all_finite[row]:
                np.copyto(values, 0, where=~np.isfinite(values))
        return array
