"""The engine behind `Patches` and the adapters for torch and Keras."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import xxhash

from patchwell.core import limits
from patchwell.core.arguments import whole_number
from patchwell.core.arrays import Integers
from patchwell.errors import OptionError
from patchwell.stream.augmentation.user_transform import Sample
from patchwell.stream.batching.epoch import Position, Steps
from patchwell.stream.loading.buffer_pool import NO_POOL, BufferPool, check_fits
from patchwell.stream.loading.levels import nested
from patchwell.stream.loading.patch_loader import PatchLoader
from patchwell.stream.loading.patch_request import Batch
from patchwell.stream.loading.prefetching import default_threads, prefetched
from patchwell.stream.preprocessing import Preprocessing
from patchwell.stream.sampling.rng import SampleRng
from patchwell.stream.sampling.samplers import Locations, Sampler
from patchwell.stream.selecting.selection import Selection

# How many batches beyond one for each thread may be ahead, where some take much longer than others.
_SLACK = 2


class BatchSource(ABC):
    """Makes any batch of any epoch. It holds no place in a run, so threads and processes can share it."""

    # The sources of patches that it is made of. A mix has several, which give samples of one form. Bags and the
    # images of a scan have none.
    parts: tuple["PatchSource", ...]

    @property
    @abstractmethod
    def length(self) -> int:
        """The samples in an epoch, over all ranks."""

    @property
    @abstractmethod
    def identity(self) -> dict[str, str | int]:
        """What ranks must agree on, and what a checkpoint must have been saved with."""

    @property
    @abstractmethod
    def is_ordered(self) -> bool:
        """Whether every epoch has the same patches in the same order."""

    @abstractmethod
    def with_channels_last(self) -> Self:
        """The same samples in the layout of Keras."""

    @abstractmethod
    def flat_batch(self, epoch: int, numbers: Integers, buffers: BufferPool) -> Batch:
        """Stack these samples, with a key for each of a target's `levels`."""

    @abstractmethod
    def flat_samples(self, epoch: int, numbers: Integers) -> list[Sample]:
        """As `flat_batch`, with each sample on its own."""

    @abstractmethod
    def traced(self, epoch: int, number: int) -> tuple["PatchSource", int]:
        """The part that makes a sample, and its number there."""

    @property
    def loaders(self) -> tuple[PatchLoader, ...]:
        """What reads it from prepared datasets. A scan has none."""
        return tuple(part.loader for part in self.parts)

    @property
    def leader(self) -> PatchLoader:
        """The first loader, which stands for all in the size and layout of samples."""
        return self.loaders[0]

    @property
    def size(self) -> tuple[int, ...] | None:
        """The sides of a patch. None for whole items of several shapes."""
        return self.leader.size

    @property
    def preprocessing(self) -> Preprocessing:
        """All that turned raw files into its samples."""
        return self.leader.preprocessing

    @property
    def has_transform(self) -> bool:
        """Whether its samples go through a function of the user's."""
        return any(loader.user_transform for loader in self.loaders)

    def batch(self, epoch: int, first: int, count: int, buffers: BufferPool = NO_POOL) -> dict[str, Any]:
        """Stack `count` samples from number `first` on. Those past the epoch's end fill up its last step."""
        return nested(self.flat_batch(epoch, np.arange(first, first + count), buffers))

    def samples(self, epoch: int, numbers: Integers) -> list[Sample]:
        """Make these samples, each on its own."""
        return list(map(nested, self.flat_samples(epoch, numbers)))

    def steps(self, batch_size: int, position: Position, rank: int, world_size: int) -> Steps:
        """Plan one rank's pass. Raises `OptionError`."""
        steps = Steps.checked(self.length, batch_size, position, rank, world_size)
        self.check_batch(steps.batch_size)
        return steps

    def check_batch(self, batch_size: int) -> None:
        """Raise `OptionError` if so many samples can't be stacked."""
        loader = self.leader
        if loader.size is None and batch_size > 1 and not loader.user_transform:
            raise OptionError(
                f"{loader.selection.version.root}: its items have several shapes, so they can't share a batch; "
                "give `size` to crop or pad them, prepare the dataset with `resize`, or take batches of 1"
            )
        if loader.size:
            check_fits("a batch of this size", (batch_size, loader.selection.version.channels, *loader.size))

    def stream(self, steps: Steps, threads: int | None) -> Generator[Batch, None, None]:
        """Make a pass's batches, with the threads working ahead. Raises `OptionError` at once for bad `threads`."""
        if threads is None:
            # The user's function may not be safe on threads.
            threads = 0 if self.has_transform else default_threads()
        return self._stream(steps, whole_number("threads", threads, least=0, most=limits.THREADS))

    def _stream(self, steps: Steps, threads: int) -> Generator[Batch, None, None]:
        # Augmented batches differ widely in the time that they take.
        is_uneven = any(loader.augmenter.warping or loader.augmenter.intensity for loader in self.loaders)
        slack = _SLACK if is_uneven and threads > 1 else 0
        make = partial(self.batch, steps.epoch, count=steps.batch_size, buffers=BufferPool(spares=threads + slack + 2))
        left = len(steps.firsts)
        try:
            with closing(prefetched(make, steps.firsts, threads, slack)) as batches:
                while left:
                    left -= 1
                    yield next(batches)
        finally:
            # After a whole pass the next usually follows, and would have to map every page again.
            if left:
                for loader in self.loaders:
                    loader.selection.reader.release()


def identity_of(selection: Selection, seed: int, length: int) -> dict[str, str | int]:
    """The `identity` of a source that reads these items."""
    items = xxhash.xxh3_64_hexdigest(selection.rows.astype("<i8").tobytes())
    return {"version": selection.version.name, "items": items, "seed": seed, "length": length}


@dataclass(frozen=True, eq=False)
class PatchSource(BatchSource):
    """The samples of one dataset."""

    loader: PatchLoader
    sampler: Sampler
    seed: int

    @property
    def parts(self) -> tuple["PatchSource", ...]:  # type: ignore[override]
        return (self,)

    @property
    def length(self) -> int:
        return self.sampler.length

    @property
    def identity(self) -> dict[str, str | int]:
        return identity_of(self.selection, self.seed, self.length)

    @property
    def selection(self) -> Selection:
        """The items that the samples come from."""
        return self.loader.selection

    @property
    def takes_each_once(self) -> bool:
        """Whether an epoch goes through a list of patches, and doesn't draw them."""
        return hasattr(self.sampler, "order")

    @property
    def is_ordered(self) -> bool:
        return hasattr(self.sampler, "order") and not self.sampler.order.shuffle

    def giving(self, share: int) -> "PatchSource":
        """The same samples, of which so many are to count as one epoch of a mix."""
        sampler: Any = self.sampler
        if not self.takes_each_once:
            return self
        return replace(self, sampler=replace(sampler, order=sampler.order.giving(share)))

    def with_channels_last(self) -> "PatchSource":
        return replace(self, loader=replace(self.loader, channels_last=True))

    def flat_batch(self, epoch: int, numbers: Integers, buffers: BufferPool) -> Batch:
        return self.loader.batch(self.sampler.place, SampleRng(self.seed, epoch, numbers), buffers)

    def flat_samples(self, epoch: int, numbers: Integers) -> list[Sample]:
        return self.loader.samples(self.sampler.place, SampleRng(self.seed, epoch, numbers), NO_POOL)

    def traced(self, epoch: int, number: int) -> tuple["PatchSource", int]:
        return self, number

    def locations(self, epoch: int, numbers: Integers) -> Locations:
        """Say where these samples lie, without reading them."""
        return self.sampler.place(SampleRng(self.seed, epoch, numbers))
