"""Patches one at a time, and in batches."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, SupportsIndex

import numpy as np

from patchwell.core import limits
from patchwell.core.arguments import position_in, whole_number
from patchwell.core.arrays import Integers
from patchwell.core.messages import dimensions
from patchwell.report.figures.scenes import Scene
from patchwell.stream.augmentation.options import Augment
from patchwell.stream.augmentation.user_transform import Sample
from patchwell.stream.batching.batch_source import BatchSource
from patchwell.stream.batching.epoch import EpochState, Position, Steps
from patchwell.stream.drawing.scenes import sample_scene
from patchwell.stream.loading.patch_request import Batch
from patchwell.stream.loading.precision import FLOAT32
from patchwell.stream.preprocessing import Preprocessing

if TYPE_CHECKING:
    from patchwell.report.figures.drawing import Drawing, Figure


class Patches:
    """The samples of an epoch, as `mix` and the `patches`, `images`, `slices` and `particles` of a dataset make them.

    Sample `i` depends only on the dataset, the arguments, the epoch and `i`. Use `batches` to train. Indexing and `len`
    make it a map-style dataset for any other loader.

    Example:
        >>> patches = dataset.patches(64)
        >>> for batch in patches.batches(16):
        ...     train_step(batch["image"], batch["target"])
    """

    def __init__(self, source: BatchSource) -> None:
        self._source = source
        self._epochs = EpochState()

    def __repr__(self) -> str:
        size = self._source.size
        shape = dimensions(size) if size else "whole items"
        return f"<Patches: {len(self):,} an epoch, {shape}>"

    def __len__(self) -> int:
        return self._source.length

    def __iter__(self) -> Iterator[Sample]:
        return (self.__getitems__([number])[0] for number in range(len(self)))

    def __getitem__(self, sample: SupportsIndex) -> Sample:
        """One sample of the epoch that was last set.

        Returns:
            `image`, `item` and `origin`, any `target`, `count` and `label`, and the `keys` that were asked for.

        Raises:
            MissingItemError: The epoch has no such sample.
        """
        return self._source.samples(self._epochs.indexed.get(), self._numbers([sample]))[0]

    def __getitems__(self, samples: Sequence[SupportsIndex]) -> list[Sample]:
        """Several samples at once, which is how torch's DataLoader asks for a batch."""
        source = self._source
        varies_by_epoch = not source.is_ordered or any(part.loader.augmenter.augment for part in source.parts)
        if varies_by_epoch and 0 in samples and self._epochs.indexed.count_pass() == 2:
            source.leader.selection.warn(
                "this pass has the same samples as the last; call patches.set_epoch(epoch) before each pass, "
                "or use `batches` or patchwell.torch.loader"
            )
        return source.samples(self._epochs.indexed.get(), self._numbers(samples))

    @property
    def preprocessing(self) -> Preprocessing:
        """All that turned raw files into these samples. Save it with the model, for `scan` and `predict`."""
        return self._source.preprocessing

    @property
    def classes(self) -> list[str]:
        """The class names by id, as `Dataset.classes` has them. For a `mix`, they are those of all its datasets."""
        return list(self.preprocessing.classes or self.preprocessing.label_classes)

    @property
    def augment(self) -> Augment | None:
        """The `Augment` in use. For a preset's name, it is what that came to for these items."""
        return self._source.leader.augmenter.augment if self._source.loaders else None

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that indexing draws from, in worker processes too, and that `batches` takes next.

        Args:
            epoch: Counted from 0.

        Raises:
            OptionError: It is not a whole number, 0 or more.

        Example:
            >>> for epoch in range(10):
            ...     patches.set_epoch(epoch)
            ...     train(data_loader)
        """
        self._epochs.set_epoch(epoch)

    def batches(
        self,
        batch_size: int,
        *,
        epoch: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        start: int = 0,
        seen: int = 0,
        threads: int | None = None,
    ) -> Generator[Batch, None, None]:
        """Stream one epoch of stacked samples.

        Every batch has `batch_size` samples, and every rank has as many steps. The `random` and `balanced` samplers
        fill up the last step with further draws. `grid` repeats patches, and marks them False under `valid`.

        Args:
            batch_size: The samples in a batch, on each rank.
            epoch: By default, each call takes the next.
            rank: This process's number, from 0.
            world_size: The number of processes that share the epoch.
            start: Resume after so many steps.
            seen: Resume after so many samples, over all ranks.
            threads: They prepare batches ahead. The default is one a core and 4 at most, or none with a `transform`.

        Returns:
            Dicts of NumPy arrays, with the keys of a sample.

        Raises:
            OptionError: An argument is malformed, or the items differ in shape and no `size` was given.

        Example:
            >>> next(patches.batches(16))["image"].shape
            (16, 1, 64, 64, 64)
        """
        if epoch is None:
            epoch = self._epochs.upcoming.epoch
        steps = self._source.steps(batch_size, Position(epoch, seen=seen, start=start), rank, world_size)
        return begin_pass(self, steps, threads)

    def show(self, count: int = 8, *, channel: int | None = None, pixels: int = 160) -> "Drawing":
        """Draw samples from all over the epoch as the trainer gets them, with their targets.

        Args:
            count: How many samples.
            channel: The one to draw. The default is the first, or all three of a colour image.
            pixels: The length of a sample's longest axis in the picture.

        Returns:
            A drawing, which a notebook displays.

        Raises:
            OptionError: An argument is malformed, or `transform` gives something that can't be drawn.

        Example:
            >>> patches.show().save("patches.png")
        """
        from patchwell.report.figures.drawing import Drawing

        count = whole_number("count", count, least=1, most=limits.FIGURES)
        pixels = whole_number("pixels", pixels, least=1, most=limits.PIXELS)
        return Drawing(figures_of_samples(self, count, pixels, channel, self._epochs.indexed.get()))

    def _numbers(self, samples: Sequence[SupportsIndex]) -> Integers:
        return np.array([position_in(len(self), sample, "sample") for sample in samples], np.int64)


def source_of(patches: Patches) -> BatchSource:
    """The engine behind some patches, for the adapters. As an attribute it would be public."""
    return patches._source  # noqa: SLF001


def begin_pass(patches: Patches, steps: Steps, threads: int | None) -> Generator[Batch, None, None]:
    """Stream a planned pass. The next call of `patches.batches` then takes the epoch after it."""
    batches = source_of(patches).stream(steps, threads)
    patches._epochs.begin_pass(steps.epoch)  # noqa: SLF001
    return batches


def figures_of_samples(
    patches: Patches, count: int, side: int, channel: int | None = None, epoch: int = 0
) -> list["Figure"]:
    """Draw up to `count` samples, evenly spread over an epoch."""
    from patchwell.report.figures.drawing import figures_of

    source = source_of(patches)
    numbers = np.unique(np.arange(count) * source.length // count)
    # One at a time, since whole items may be large.
    scenes = (_scene_of(source, epoch, number) for number in numbers.tolist())
    return figures_of(scenes, side, channel=channel)


def _scene_of(source: BatchSource, epoch: int, number: int) -> Scene:
    part, own_number = source.traced(epoch, number)
    numbers = np.array([own_number])
    locations = part.locations(epoch, numbers)
    # The first view is the sample as it would be without views.
    part = replace(part, loader=replace(part.loader, views=None, image_dtype=FLOAT32))
    return sample_scene(part.loader, part.samples(epoch, numbers)[0], locations.items[0], locations.origins[0].tolist())
