"""The engine behind `Bags`: it cuts items into patches, and takes a fixed count of them."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from patchwell.core import limits
from patchwell.core.arguments import share, whole_number
from patchwell.core.arrays import Booleans, Integers
from patchwell.core.space.grid import Grid
from patchwell.errors import OptionError
from patchwell.store.tables.label_vectors import Label
from patchwell.stream.augmentation.user_transform import Sample
from patchwell.stream.batching.batch_source import identity_of
from patchwell.stream.batching.whole_items import ItemSource
from patchwell.stream.loading.buffer_pool import BufferPool, check_fits
from patchwell.stream.loading.patch_loader import PatchLoader
from patchwell.stream.loading.patch_request import Batch
from patchwell.stream.preprocessing import Preprocessing
from patchwell.stream.sampling.rng import SampleRng
from patchwell.stream.sampling.samplers import Locations
from patchwell.stream.selecting.patch_index import image_foreground

# Leaves room for every patch of an item in the number that its random draws go by.
_PATCHES_AN_ITEM = 2**32


@dataclass(frozen=True, eq=False)
class Cut:
    """One item as patches, which are yet to be read."""

    id: str
    label: Label | None
    # Of all the patches that have enough foreground.
    origins: Integers
    # From the numbers of some of those, and their origins, to their stacked samples.
    read: Callable[[Integers, Integers], Batch]
    # Those that go into the bag, in order. Any beyond the count of `origins` are repeats.
    numbers: Integers

    @property
    def padding(self) -> Booleans:
        """Which patches of the bag are repeats."""
        return np.arange(len(self.numbers)) >= len(self.origins)

    def take(self, positions: Integers | slice) -> Batch:
        """Read the patches at these positions in the bag."""
        numbers = self.numbers[positions]
        return self.read(numbers, self.origins[numbers])


@dataclass(frozen=True, eq=False, kw_only=True)
class BagSource(ItemSource):
    """Makes any item's bag in any epoch. As a sample, a bag has all its patches stacked."""

    # The patches in every bag. None for as many as each item has.
    count: int | None

    def __post_init__(self) -> None:
        if self.count is not None:
            whole_number("count", self.count, least=1, most=limits.BATCH_SIZE)

    @abstractmethod
    def whole_cut(self, epoch: int, item: int) -> Cut:
        """All the patches of the item at this position that have enough foreground."""

    def cut(self, epoch: int, item: int) -> Cut:
        """Those of them that go into its bag."""
        whole = self.whole_cut(epoch, item)
        return replace(whole, numbers=self._chosen(epoch, item, len(whole.origins)))

    def sample(self, epoch: int, item: int) -> Sample:
        cut = self.cut(epoch, item)
        patches = cut.take(slice(None))
        sample: Sample = {"image": patches["image"], "origin": cut.origins[cut.numbers], "padding": cut.padding}
        if "label" in patches:
            sample["label"] = patches["label"][0]
        return sample | {"item": item, "id": cut.id}

    def check_batch(self, batch_size: int) -> None:
        if self.count is None and batch_size > 1:
            raise OptionError("bags differ in length, so they can't share a batch; give `count`, or take batches of 1")
        like = self.preprocessing
        check_fits("a batch of these bags", (batch_size, self.count or 1, like.channels, *(like.size or ())))

    def _chosen(self, epoch: int, item: int, available: int) -> Integers:
        """The numbers of the patches that go into the bag."""
        if self.count is None:
            return np.arange(available)
        if available <= self.count:
            return np.arange(self.count) % available
        if self.is_ordered:
            return (2 * np.arange(self.count) + 1) * available // (2 * self.count)
        # No patch has the item's last number.
        generator = patch_rng(self.seed, epoch, item, np.array([_PATCHES_AN_ITEM - 1])).generator(0)
        return np.sort(generator.choice(available, self.count, replace=False))


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedBags(BagSource):
    """The bags of a dataset's items."""

    loader: PatchLoader
    grid: Grid
    min_foreground: float | None
    # A bit for each patch of the items seen so far, since finding them may take a pass over the voxels.
    _kept: dict[int, NDArray[np.uint8]] = field(default_factory=dict)
    _buffers: BufferPool = field(default_factory=partial(BufferPool, spares=2))

    def __post_init__(self) -> None:
        super().__post_init__()
        least_foreground(self.min_foreground)  # This checks it now, and not at the first bag.

    @property
    def loaders(self) -> tuple[PatchLoader, ...]:
        return (self.loader,)

    @property
    def preprocessing(self) -> Preprocessing:
        least = None if self.min_foreground is None else float(self.min_foreground)
        return replace(self.loader.preprocessing, stride=self.grid.stride, min_foreground=least)

    @property
    def identity(self) -> dict[str, str | int]:
        return identity_of(self.loader.selection, self.seed, self.length)

    def with_channels_last(self) -> Self:
        return replace(self, loader=replace(self.loader, channels_last=True))

    def whole_cut(self, epoch: int, item: int) -> Cut:
        version = self.loader.selection.version
        row = int(self.loader.selection.rows[item])
        origins = self._origins(row)
        read = partial(self._read, epoch, item)
        return Cut(version.ids[row], version.label(row), origins, read, np.arange(len(origins)))

    def _read(self, epoch: int, item: int, patches: Integers, origins: Integers) -> Batch:
        locations = Locations(np.full(len(patches), item), origins)
        return self.loader.batch(lambda _: locations, patch_rng(self.seed, epoch, item, patches), self._buffers)

    def _origins(self, row: int) -> Integers:
        version = self.loader.selection.version
        origins = self.grid.all_origins(version.shapes[[row]]).astype(np.int64)
        least = least_foreground(self.min_foreground)
        if not least:
            return origins
        if row not in self._kept:
            self._kept[row] = np.packbits(kept_patches(image_foreground(version, row, self.grid), least))
        return origins.compress(np.unpackbits(self._kept[row], count=len(origins)), axis=0)


def patch_rng(seed: int, epoch: int, item: int, patches: Integers) -> SampleRng:
    """The random numbers of some of an item's patches."""
    return SampleRng(seed, epoch, item * _PATCHES_AN_ITEM + patches)


def least_foreground(min_foreground: float | None) -> np.float32:
    """The fraction of foreground that keeps a patch in its bag. By default, any at all does."""
    if min_foreground is None:
        return np.finfo(np.float32).tiny
    return np.float32(share("min_foreground", min_foreground))


def kept_patches(foreground: NDArray[np.float32], least: np.float32) -> Booleans:
    """Which patches have enough foreground. The fullest always stays, so that no bag is empty."""
    kept = foreground >= least
    kept[foreground.argmax()] = True
    return kept
