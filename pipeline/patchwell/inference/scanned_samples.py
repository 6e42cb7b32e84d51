"""The items of a scan as samples for a classifier: whole images, or bags of patches."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike, NDArray

from patchwell.conversion.planning.resources.memory_budget import Budget
from patchwell.core.arguments import flag
from patchwell.core.arrays import Integers
from patchwell.core.space.geometry import Box, triple
from patchwell.core.space.grid import Grid
from patchwell.core.space.transform import Transform
from patchwell.errors import OptionError
from patchwell.inference.source_reader import SourceReader
from patchwell.inference.windowing.respaced_reader import RespacedReader, read_scaled
from patchwell.sources.source import Source
from patchwell.stream.augmentation.user_transform import Sample, SampleFunction, UserTransform, stacked
from patchwell.stream.batching.bag_source import BagSource, Cut, kept_patches, least_foreground, patch_rng
from patchwell.stream.batching.whole_items import ItemSource
from patchwell.stream.items.item_reader import ItemReader
from patchwell.stream.loading.buffer_pool import check_fits
from patchwell.stream.loading.patch_request import Batch
from patchwell.stream.loading.precision import checked_image_dtype, rounded
from patchwell.stream.normalisation.normaliser import Normaliser
from patchwell.stream.preprocessing import Preprocessing, normaliser_of
from patchwell.stream.sampling.rng import SampleRng
from patchwell.stream.sampling.samplers import Order


@dataclass(frozen=True, eq=False)
class ScannedItems:
    """A scan's files in order, and how they are read."""

    sources: list[Source]
    like: Preprocessing
    budget: Budget

    @property
    def order(self) -> Order:
        """Each once, from first to last."""
        return Order(len(self.sources), len(self.sources), shuffle=False)

    def reader(self, item: int) -> SourceReader:
        """A new reader of the item at this position. What it reads is freed with it."""
        return SourceReader(self.sources[item], self.like, self.budget)

    def served(self, item: int) -> SourceReader | RespacedReader:
        """As `reader`, at the voxel size that the training samples were served at."""
        reader = self.reader(item)
        return RespacedReader(reader, self.like.spacing, to_file=False) if self.like.spacing else reader


@dataclass(frozen=True)
class Finish:
    """What happens to a sample once it is read."""

    transform: UserTransform | None
    channels_last: bool
    image_dtype: np.dtype[Any]

    @classmethod
    def checked(cls, transform: SampleFunction | None, channels_last: bool, image_dtype: DTypeLike) -> "Finish":
        """Take a caller's arguments. Raises `OptionError`."""
        return cls(
            None if transform is None else UserTransform.checked(transform),
            flag("channels_last", channels_last),
            checked_image_dtype(image_dtype),
        )

    def __call__(self, sample: Sample, rng: SampleRng, index: int) -> Sample:
        """Finish the sample that has this index in `rng`. The user's function always sees the channels first."""
        axes = sample["image"].ndim
        if self.transform:
            sample = self.transform(sample, rng.generator(index))
        if self.channels_last and np.ndim(sample["image"]) == axes:
            sample["image"] = np.ascontiguousarray(np.moveaxis(sample["image"], 0, -1))
        sample["image"] = rounded(sample["image"], self.image_dtype)
        return sample


@dataclass(frozen=True, eq=False, kw_only=True)
class _ScanSource(ItemSource):
    """What a scan's images and bags share."""

    items: ScannedItems
    finish: Finish

    @property
    def size(self) -> tuple[int, ...] | None:
        return self.items.like.size

    @property
    def preprocessing(self) -> Preprocessing:
        return replace(self.items.like, size=self.size, has_transform=self.has_transform)

    @property
    def has_transform(self) -> bool:
        return self.finish.transform is not None

    @property
    def identity(self) -> dict[str, str | int]:
        ids = ascii([source.id for source in self.items.sources])
        return {"version": "scan", "items": xxhash.xxh3_64_hexdigest(ids.encode()), "seed": 0, "length": self.length}

    def with_channels_last(self) -> Self:
        return replace(self, finish=replace(self.finish, channels_last=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class ScannedImages(_ScanSource):
    """Each item whole, or cropped or padded about its centre, or resized if the training images were."""

    # None for items of several shapes.
    sides: tuple[int, ...] | None

    @classmethod
    def of(cls, items: ScannedItems, sides: tuple[int, ...] | None, finish: Finish) -> "ScannedImages":
        """Without `sides`, the items keep their shapes. Raises `OptionError`."""
        shapes = {items.served(item).geometry.shape for item in range(len(items.sources))}
        if sides is None and len(shapes) == 1:
            sides = shapes.pop()
        images = cls(order=items.order, items=items, finish=finish, sides=sides)
        images.check_batch(1)
        return images

    @property
    def size(self) -> tuple[int, ...] | None:
        return self.sides

    def check_batch(self, batch_size: int) -> None:
        if self.sides:
            check_fits("a batch of this size", (batch_size, self.items.like.channels, *self.sides))
        elif batch_size > 1 and not self.has_transform:
            raise OptionError(
                "the scan's items have several shapes, so they can't share a batch; "
                "give `size` to crop or pad them, or take batches of 1"
            )

    def sample(self, epoch: int, item: int) -> Sample:
        reader = self.items.served(item)
        shape = reader.geometry.shape
        sides = self.sides or shape
        origin = np.subtract(shape, sides) // 2
        like = self.items.like
        if like.resized_crop:
            values = _resized_middle(reader, sides, like.resized_crop, normaliser_of(like))
        else:
            values = reader.normalised(Box(triple(origin, z=0), triple(sides)), normaliser_of(like))
        sample = {
            "image": values.reshape(-1, *sides),
            "item": item,
            "origin": origin,
            "id": self.items.sources[item].id,
        }
        return self.finish(sample, SampleRng(self.seed, epoch, np.array([item])), 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class ScannedBags(_ScanSource, BagSource):
    """Each item in patches."""

    def whole_cut(self, epoch: int, item: int) -> Cut:
        return cut_of(self.items.reader(item), item, self.finish, epoch)


def _resized_middle(
    reader: SourceReader | RespacedReader, sides: tuple[int, ...], fraction: float, normaliser: Normaliser
) -> NDArray[np.float32]:
    """Resize this fraction of an item to `sides`, as `Augment(crop=fraction)` does."""
    shape = np.array(reader.geometry.shape)
    ratios = shape / sides
    step = min((fraction * ratios.prod()) ** (1 / len(sides)), ratios.min())
    shifts = (shape - 1) / 2 - step * (np.array(sides) - 1) / 2
    to_item = Transform.scaling([step] * len(sides), shifts)
    return read_scaled(reader.normalised, reader.geometry, normaliser, to_item, triple(sides), levels={})


def grid_of_bags(like: Preprocessing) -> Grid:
    """The grid that the training bags were cut on. Raises `OptionError` if the samples were no bags."""
    if like.size is None or like.stride is None:
        raise OptionError("`bag` needs a scan that is `like` bags, or like their preprocessing")
    return Grid(like.size, like.stride)


def cut_of(reader: ItemReader, item: int, finish: Finish, epoch: int = 0) -> Cut:
    """Read an item whole, and cut it as the training items were. `item` is its position in the scan."""
    like = reader.preprocessing(None)
    grid = grid_of_bags(like)
    shape = reader.geometry.shape
    origins = grid.all_origins(np.array([shape])).astype(np.int64)
    origins = origins[kept_patches(reader.foreground(grid), least_foreground(like.min_foreground))]

    # An item that is smaller than a patch is padded.
    padded = np.maximum(shape, grid.size)
    values = reader.normalised(Box((0, 0, 0), triple(padded)), normaliser_of(like)).reshape(-1, *padded)
    # This is a view of the patch at every possible origin, so nothing is copied until patches are asked for.
    windows = sliding_window_view(values, grid.size, axis=tuple(range(1, values.ndim)))
    patch_at = np.moveaxis(windows, 0, -1 if finish.channels_last and not finish.transform else like.ndim)

    def read(numbers: Integers, wanted: Integers) -> Batch:
        images = np.ascontiguousarray(patch_at[*wanted.T])
        if not finish.transform:
            return {"image": rounded(images, finish.image_dtype)}
        rng = patch_rng(0, epoch, item, numbers)
        samples = (
            {"image": image, "item": item, "origin": origin} for image, origin in zip(images, wanted, strict=True)
        )
        return stacked([finish(sample, rng, index) for index, sample in enumerate(samples)])

    return Cut(reader.id, None, origins, read, np.arange(len(origins)))
