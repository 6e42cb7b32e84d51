"""Bags for multiple-instance learning: all the patches of one item, read a few at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from patchwell.core.arguments import position_in, whole_number
from patchwell.core.messages import counted, dimensions
from patchwell.errors import MissingItemError, OptionError
from patchwell.stream.batching.bag_source import BagSource, Cut
from patchwell.stream.batching.batch_source import BatchSource
from patchwell.stream.batching.epoch import EpochState, Position, Steps
from patchwell.stream.patches import Patches, source_of
from patchwell.stream.preprocessing import Preprocessing


class Bag:
    """The patches of one item, as `Bags` or `ScannedItem.bag` give them. They are read when they are asked for.

    Attributes:
        item: The item's position in the `ids` of the Dataset or Scan that made the bag.
        id: The item's id.
        label: Its class id, number to regress on or vector, as `Item.label` has it.
        valid: False for a repeat that only fills up the last step over all ranks.
        origins: Each patch's first voxel, as (N, ndim).
        padding: For each patch, whether it is a repeat that only fills the bag up to its `count`.

    Example:
        >>> scores = np.concatenate([score(chunk) for chunk in bag.chunks(64)])
        >>> best = bag.take(scores.argsort()[-8:])
    """

    def __init__(self, item: int, cut: Cut, valid: bool) -> None:
        self.item = item
        self.id = cut.id
        self.label = cut.label
        self.valid = valid
        self.origins = cut.origins[cut.numbers]
        self.origins.flags.writeable = False
        self.padding = cut.padding
        self._cut = cut

    def __repr__(self) -> str:
        return f"<Bag {self.id!r}: {len(self):,} patches>"

    def __len__(self) -> int:
        return len(self.origins)

    def chunks(self, size: int) -> Iterator[NDArray[Any]]:
        """Read every patch in order, a few at a time.

        Args:
            size: The patches in a chunk. The last may have fewer.

        Returns:
            Arrays of (n, C, *patch size).

        Raises:
            OptionError: `size` is not a whole number above 0.
        """
        size = whole_number("size", size, least=1)
        pieces = (slice(first, first + size) for first in range(0, len(self), size))
        return (self._cut.take(piece)["image"] for piece in pieces)

    def take(self, indices: ArrayLike) -> NDArray[Any]:
        """Read some patches again, exactly as `chunks` gave them.

        Args:
            indices: Their positions in the bag. It may be a tensor on the CPU.

        Returns:
            An array of (n, C, *patch size).

        Raises:
            OptionError: The indices aren't a list of whole numbers.
            MissingItemError: The bag has no such patch.
        """
        try:
            wanted = np.atleast_1d(np.asarray(indices))
        except ValueError:  # It is nested unevenly.
            wanted = np.array([None])
        if wanted.ndim > 1 or (wanted.size and wanted.dtype.kind not in "iu"):
            raise OptionError(f"take needs a list of whole numbers, not {dimensions(wanted.shape)} {wanted.dtype}")
        missing = wanted[(wanted < -len(self)) | (wanted >= len(self))]
        if len(missing):
            raise MissingItemError(f"there is no patch {missing[0]} among the {len(self):,} of {self.id}")
        if not len(wanted):
            # Reading one patch is how the empty result gets its shape.
            return self.take([0])[:0]
        return self._cut.take(wanted.astype(np.int64))["image"]


class Bags:
    """A bag for each item, as `Dataset.bags` and `Scan.bags` make them.

    Indexing gives an item's bag, and iterating the next epoch's. The torch loader and the Keras adapters stack them.

    Example:
        >>> for bag in dataset.bags(256):
        ...     features = [encode(chunk) for chunk in bag.chunks(32)]
    """

    def __init__(self, source: BagSource) -> None:
        self._source = source
        self._epochs = EpochState()

    def __repr__(self) -> str:
        return f"<Bags: {counted(len(self), 'item')} in patches of {dimensions(self._source.size or ())}>"

    def __len__(self) -> int:
        return self._source.length

    def __iter__(self) -> Iterator[Bag]:
        return self.deal()

    def __getitem__(self, item: SupportsIndex) -> Bag:
        """The bag of the item at this position, in the epoch that was last set. Raises `MissingItemError`."""
        return self._bag(self._epochs.indexed.get(), position_in(len(self), item, "bag"), valid=True)

    @property
    def preprocessing(self) -> Preprocessing:
        """All that turned raw files into these bags. Save it with the model, for `scan` and `predict`."""
        return self._source.preprocessing

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that indexing augments for, in worker processes too, and that the next pass takes.

        Args:
            epoch: Counted from 0.

        Raises:
            OptionError: It is not a whole number, 0 or more.
        """
        self._epochs.set_epoch(epoch)

    def deal(self, *, epoch: int | None = None, rank: int = 0, world_size: int = 1, start: int = 0) -> Iterator[Bag]:
        """Go through one epoch with a bag a step, and as many steps on every rank.

        Args:
            epoch: By default, each call takes the next.
            rank: This process's number, from 0.
            world_size: The number of processes that share the epoch.
            start: Resume after so many steps.

        Raises:
            OptionError: An argument is malformed.

        Example:
            >>> for bag in bags.deal(rank=rank, world_size=4):
            ...     loss = bag_loss(bag) * bag.valid
        """
        if epoch is None:
            epoch = self._epochs.upcoming.epoch
        steps = Steps.checked(len(self), 1, Position(epoch, start=start), rank, world_size)
        self._epochs.begin_pass(steps.epoch)
        items, valid = self._source.items_at(steps.epoch, np.array(steps.firsts, np.int64))
        return map(partial(self._bag, steps.epoch), items.tolist(), valid.tolist())

    def _bag(self, epoch: int, item: int, valid: bool) -> Bag:
        return Bag(item, self._source.cut(epoch, item), valid)


def source_of_bags(bags: Bags) -> BagSource:
    """The engine behind some bags, for the adapters. As an attribute it would be public."""
    return bags._source  # noqa: SLF001


def source_of_samples(samples: Patches | Bags) -> BatchSource:
    """The engine behind whatever a user gave an adapter. Raises `OptionError` if that is neither patches nor bags."""
    if isinstance(samples, Bags):
        return source_of_bags(samples)
    if not isinstance(samples, Patches):
        raise OptionError(f"expected dataset.patches(...), images() or bags(), not a {type(samples).__name__}")
    return source_of(samples)
