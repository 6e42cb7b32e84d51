"""Batches whose samples are each made from one item, on their own: bags, and the images of a scan."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from patchwell.core.arrays import Booleans, Integers
from patchwell.errors import OptionError
from patchwell.stream.augmentation.user_transform import Sample, stacked
from patchwell.stream.batching.batch_source import BatchSource, PatchSource
from patchwell.stream.loading.buffer_pool import BufferPool
from patchwell.stream.loading.patch_request import Batch
from patchwell.stream.sampling.rng import SampleRng
from patchwell.stream.sampling.samplers import Order


@dataclass(frozen=True, eq=False, kw_only=True)
class ItemSource(BatchSource):
    """Takes each item once an epoch."""

    order: Order
    seed: int = 0

    @abstractmethod
    def sample(self, epoch: int, item: int) -> Sample:
        """Make the sample of the item at this position."""

    @property
    def parts(self) -> tuple[PatchSource, ...]:  # type: ignore[override]
        return ()

    @property
    def length(self) -> int:
        return self.order.length

    @property
    def is_ordered(self) -> bool:
        return not self.order.shuffle

    def items_at(self, epoch: int, numbers: Integers) -> tuple[Integers, Booleans]:
        """The item of each of these samples, and whether it is no repeat."""
        return self.order.at(SampleRng(self.seed, epoch, numbers))

    def flat_batch(self, epoch: int, numbers: Integers, buffers: BufferPool) -> Batch:
        _, valid = self.items_at(epoch, numbers)
        return stacked(self.flat_samples(epoch, numbers)) | {"valid": np.asarray(valid)}

    def flat_samples(self, epoch: int, numbers: Integers) -> list[Sample]:
        items, _ = self.items_at(epoch, numbers)
        return [self.sample(epoch, item) for item in items.tolist()]

    def traced(self, epoch: int, number: int) -> tuple[PatchSource, int]:
        raise OptionError("`show` draws the samples of a prepared dataset; a scan's items have a `show` of their own")
