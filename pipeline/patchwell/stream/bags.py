"""Bags for multiple-instance learning: all the patches of one item, read a few at a time."""

from collections.abc import Iterator
from typing import SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from patchwell.errors import MissingItemError, OptionError
from patchwell.grid import Grid, whole_number
from patchwell.store.ragged import Integers
from patchwell.stream.arguments import flag, position_in, share
from patchwell.stream.buffers import BufferPool
from patchwell.stream.cutting import Cutter
from patchwell.stream.index_table import image_foreground
from patchwell.stream.preprocessing import Preprocessing
from patchwell.stream.randomness import Draws
from patchwell.stream.samplers import Order, Spots
from patchwell.stream.steps import Steps
from patchwell.wording import counted, dimensions

# Leaves room for every patch of an item in the number that its random draws go by.
_PATCHES_AN_ITEM = 2**32


class Bag:
    """Made by `Bags`. It holds where its patches lie, and none of their voxels."""

    def __init__(self, bags: "Bags", item: int, epoch: int, valid: bool) -> None:
        self._bags, self._epoch, selection = bags, epoch, bags._cutter.selection
        row = int(selection.rows[item])
        #: A position in the `ids` of the Dataset that made the bag.
        self.item = item
        self.id = selection.version.ids[row]
        self.label = selection.version.label(row)
        #: False for a repeat that only fills up the last step over all ranks.
        self.valid = valid
        #: (N, ndim): each patch's first voxel.
        self.origins = bags._origins(item)
        self.origins.flags.writeable = False

    def __repr__(self) -> str:
        return f"<Bag {self.id!r}: {len(self):,} patches>"

    def __len__(self) -> int:
        return len(self.origins)

    def chunks(self, size: int) -> Iterator[NDArray[np.float32]]:
        """Every patch in order, as (n, C, *size) arrays of `size` patches; the last may have fewer."""
        step, every, buffers = whole_number("size", size, least=1), np.arange(len(self)), self._bags._buffers
        return (self._read(every[first : first + step], buffers) for first in range(0, len(self), step))

    def take(self, indices: ArrayLike) -> NDArray[np.float32]:
        """These patches again, as (n, C, *size). The indices may be a tensor on the CPU."""
        wanted = np.atleast_1d(np.asarray(indices))
        if wanted.ndim > 1 or (wanted.size and wanted.dtype.kind not in "iu"):
            raise OptionError(f"take needs a list of whole numbers, not {dimensions(wanted.shape)} {wanted.dtype}")
        for index in wanted[(wanted < -len(self)) | (wanted >= len(self))].tolist():
            raise MissingItemError(f"there is no patch {index} among the {len(self):,} of {self.id}")
        chosen = wanted.astype(np.int64) % len(self)
        return self._read(chosen if len(chosen) else np.zeros(1, np.int64), BufferPool(spares=0))[: len(chosen)]

    def _read(self, patches: Integers, buffers: BufferPool) -> NDArray[np.float32]:
        draws = Draws(self._bags._seed, self._epoch, self.item * _PATCHES_AN_ITEM + patches)
        spots = Spots(np.full(len(patches), self.item), self.origins[patches])
        return self._bags._cutter.batch(spots, draws, buffers)["image"]


class Bags:
    """Made by `Dataset.bags`. Indexing gives an item's bag, and iterating the next epoch's."""

    def __init__(
        self, cutter: Cutter, grid: Grid, min_foreground: float | None, shuffle: bool | None, seed: int
    ) -> None:
        self._cutter, self._grid, self._seed = cutter, grid, whole_number("seed", seed, least=0)
        least = np.finfo(np.float32).tiny if min_foreground is None else share("min_foreground", min_foreground)
        self._min_foreground = np.float32(least)
        self._order = Order(
            len(self), len(self), cutter.selection.side == "train" if shuffle is None else flag("shuffle", shuffle)
        )
        self._epoch = self._next_epoch = 0
        # A bit for each patch of the items seen so far, since finding them may take a pass over the voxels.
        self._kept: dict[int, NDArray[np.uint8]] = {}
        self._buffers = BufferPool(spares=2)

    def __repr__(self) -> str:
        return f"<Bags: {counted(len(self), 'item')} in patches of {dimensions(self._grid.size)}>"

    def __len__(self) -> int:
        return len(self._cutter.selection.rows)

    def __iter__(self) -> Iterator[Bag]:
        return self.deal()

    def __getitem__(self, item: SupportsIndex) -> Bag:
        return Bag(self, position_in(len(self), item, "bag"), self._epoch, valid=True)

    @property
    def preprocessing(self) -> Preprocessing:
        """All that turned raw files into these samples, for `scan` and `predict`."""
        return self._cutter.preprocessing

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that indexing augments for, and that the next pass takes."""
        self._epoch = self._next_epoch = whole_number("epoch", epoch, least=0)

    def deal(self, *, epoch: int | None = None, rank: int = 0, world_size: int = 1, start: int = 0) -> Iterator[Bag]:
        """One epoch with a bag a step, and as many steps on every rank. Without `epoch`, each call takes the next."""
        steps = Steps.checked(len(self), 1, self._next_epoch if epoch is None else epoch, rank, world_size, start, 0)
        self._next_epoch = steps.epoch + 1
        items, valid = self._order.at(Draws(self._seed, steps.epoch, np.array(steps.firsts, np.int64)))
        return (
            Bag(self, item, steps.epoch, is_new) for item, is_new in zip(items.tolist(), valid.tolist(), strict=True)
        )

    def _origins(self, item: int) -> Integers:
        version, row = self._cutter.selection.version, int(self._cutter.selection.rows[item])
        origins = self._grid.all_origins(version.shapes[[row]]).astype(np.int64)
        if not self._min_foreground:
            return origins
        if item not in self._kept:
            foreground = image_foreground(version, row, self._grid)
            kept = foreground >= self._min_foreground
            kept[foreground.argmax()] = True
            self._kept[item] = np.packbits(kept)
        return origins.compress(np.unpackbits(self._kept[item], count=len(origins)), axis=0)
