"""`(x, y)` with channels last, for Keras and tf.data."""

import weakref
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from patchwell.core import limits
from patchwell.core.arguments import whole_number
from patchwell.core.messages import warn
from patchwell.errors import MissingItemError, OptionError
from patchwell.stream.bags import Bags, source_of_bags, source_of_samples
from patchwell.stream.batching.epoch import EpochState, Position
from patchwell.stream.batching.model_arguments import Keys, ModelArguments
from patchwell.stream.patches import Patches

try:
    from keras import tree
    from keras.utils import PyDataset
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "patchwell.keras needs Keras and a backend: pip install 'patchwell[keras]' tensorflow, "
        "or set KERAS_BACKEND to jax or torch if you have one of those",
        name=error.name,
    ) from error

# After the check above, which names the extra to install.
from patchwell.model_memory.fit import Fit
from patchwell.model_memory.keras_fit import largest_fit

__all__ = ["Fit", "largest_fit", "py_dataset", "tf_dataset"]

# `(x,)`, `(x, y)` or `(x, y, sample_weight)`, each an array or a structure of arrays.
_Arrays = tuple[Any, ...]


class _Passes:
    """One rank's steps, pass after pass.

    Keras takes the length of every pass from the first. So a pass that starts within an epoch isn't shorter, but ends
    at the same step of the next epoch.
    """

    def __init__(
        self,
        patches: Patches | Bags,
        batch_size: int,
        position: Position,
        rank: int,
        world_size: int,
        *,
        inputs: Keys,
        outputs: Keys | None,
        sample_weight: Keys | None,
    ) -> None:
        if isinstance(patches, Bags) and source_of_bags(patches).count is None:
            raise OptionError("Keras needs bags of one length; give them a `count`")
        self.source = source_of_samples(patches).with_channels_last()
        self._steps = self.source.steps(batch_size, Position(position.epoch), rank, world_size)
        firsts = self._steps.firsts
        if self.source.is_ordered:  # Keras would count repeats as samples, so the pass stops at the last real one.
            self._end = self.source.length
        else:
            self._end = firsts[-1] + self._steps.batch_size
        self._firsts = range(firsts.start, self._end, firsts.step)

        epochs_done, self._start = divmod(whole_number("start", position.start, least=0), len(self) or 1)
        self.epochs = EpochState(Position(self._steps.epoch + epochs_done))

        sample = self.source.batch(self._steps.epoch, 0, 1)
        self._arguments = ModelArguments(self.source, sample, inputs, outputs, sample_weight)
        self._space = sample["image"].shape[1:-1]
        self.example = self._arguments.of(sample, 1)
        # Only samples that each come once have `valid`, and only views are trained on without a `y`.
        is_for_predicting = len(self.example) == 1 and "valid" in sample
        has_views = any(loader.views for loader in self.source.loaders)
        if is_for_predicting and not self.source.is_ordered and not has_views:
            warn(
                "these samples have no `y` and are shuffled, with repeats in the last batch, so the rows of `predict` "
                "won't follow the dataset's ids; make them with shuffle=False, or with `like`"
            )

    def __len__(self) -> int:
        return len(self._firsts)

    def shape(self, example: NDArray[Any]) -> tuple[int | None, ...]:
        """What all batches of this array share, with None for an axis that varies."""
        batch_size = self._steps.batch_size
        sides: tuple[int | None, ...] = example.shape[1:]
        space = self._space
        # In larger batches, a transform has made the items alike.
        if self.source.size is None and batch_size == 1 and sides[: len(space)] == space:
            sides = (None,) * len(space) + sides[len(space) :]
        if self._firsts and self._count(self._firsts[-1]) < batch_size:
            return (None, *sides)
        return (batch_size, *sides)

    def step(self, epoch: int, step: int) -> _Arrays:
        """Make one batch of the pass that starts in this epoch. Raises `MissingItemError`."""
        if not -len(self) <= step < len(self):
            raise MissingItemError(f"there is no batch {step} among {len(self):,}")
        later, step = divmod(self._start + step % len(self), len(self))
        first = self._firsts[step]
        count = self._count(first)
        return self._arguments.of(self.source.batch(epoch + later, first, count), count)

    def stream(self, threads: int | None) -> Iterator[_Arrays]:
        """Make the next pass's batches, on threads."""
        epoch = self.epochs.begin_pass()
        for later, firsts in enumerate([self._firsts[self._start :], self._firsts[: self._start]]):
            steps = replace(self._steps, epoch=epoch + later, firsts=firsts)
            with closing(self.source.stream(steps, threads)) as batches:
                for batch, first in zip(batches, firsts, strict=True):
                    yield self._arguments.of(batch, self._count(first))

    def _count(self, first: int) -> int:
        return min(self._steps.batch_size, self._end - first)


class _PyDataset(PyDataset):  # type: ignore[misc]
    def __init__(self, passes: _Passes, **options: Any) -> None:
        super().__init__(**options)
        self._passes = passes
        self._epoch = passes.epochs.upcoming.epoch

    def __len__(self) -> int:
        return len(self._passes)

    def __getitem__(self, step: int) -> _Arrays:
        return self._passes.step(self._epoch, step)

    def __iter__(self) -> Iterator[_Arrays]:
        self.on_epoch_begin()
        epoch = self._epoch
        for step in range(len(self)):
            yield self._passes.step(epoch, step)

    def on_epoch_begin(self) -> None:
        # Not `on_epoch_end`, which Keras also calls before the first epoch.
        self._epoch = self._passes.epochs.begin_pass()


def py_dataset(
    patches: Patches | Bags,
    batch_size: int,
    *,
    epoch: int = 0,
    rank: int = 0,
    world_size: int = 1,
    workers: int = 1,
    use_multiprocessing: bool = False,
    max_queue_size: int = 10,
    start: int = 0,
    inputs: Keys = "image",
    outputs: Keys | None = "auto",
    sample_weight: Keys | None = "auto",
) -> PyDataset:
    """Serve patches as a `keras.utils.PyDataset` for any backend, with the next epoch on each pass.

    A batch is `(x, y)` with the channels last, `(x, y, sample_weight)` if there is a weight, or `(x,)` without a `y`.

    Args:
        patches: Any `Patches`, or `Bags` that have a `count`.
        batch_size: The samples in a batch, on each rank.
        epoch: The first pass's epoch.
        rank: This process's number, from 0.
        world_size: The number of processes that share an epoch.
        workers: The threads or processes that Keras makes batches in. A pass in order uses none.
        use_multiprocessing: Whether they are processes.
        max_queue_size: How many batches Keras may make ahead.
        start: To resume, the steps that are done since the start of `epoch`. They may span epochs.
        inputs: The key that is `x`. A list of keys gives a tuple, and a dict of them a dict.
        outputs: Likewise for `y`, or None for none. `"auto"` is the target or targets, or else the label.
        sample_weight: Likewise for the weights, or None for none. `"auto"` takes those of `keys=["weight"]`, with one
            for each voxel.

    Raises:
        OptionError: An argument is malformed, samples lack a key, or `y` is the label and some items have none.

    Example:
        >>> model.fit(patchwell.keras.py_dataset(dataset.patches(64), 16), epochs=10)
    """
    passes = _Passes(
        patches,
        batch_size,
        Position(epoch, start=start),
        rank,
        world_size,
        inputs=inputs,
        outputs=outputs,
        sample_weight=sample_weight,
    )
    if passes.source.is_ordered:
        # Keras's workers carry what they read while a model is built into the next pass, which then has repeats.
        workers = 1
        use_multiprocessing = False
    return _PyDataset(passes, workers=workers, use_multiprocessing=use_multiprocessing, max_queue_size=max_queue_size)


def tf_dataset(
    patches: Patches | Bags,
    batch_size: int,
    *,
    epoch: int = 0,
    rank: int = 0,
    world_size: int = 1,
    threads: int | None = None,
    start: int = 0,
    inputs: Keys = "image",
    outputs: Keys | None = "auto",
    sample_weight: Keys | None = "auto",
) -> Any:
    """Serve patches as a `tf.data.Dataset` with static shapes, and the next epoch on each pass.

    A batch is `(x, y)` with the channels last, `(x, y, sample_weight)` if there is a weight, or `(x,)` without a `y`.

    Args:
        patches: Any `Patches`, or `Bags` that have a `count`.
        batch_size: The samples in a batch, on each rank.
        epoch: The first pass's epoch.
        rank: This process's number, from 0.
        world_size: The number of processes that share an epoch.
        threads: The threads that make batches, as for `Patches.batches`.
        start: To resume, the steps that are done since the start of `epoch`. They may span epochs.
        inputs: The key or keys that are `x`, as for `py_dataset`.
        outputs: Those that are `y`.
        sample_weight: Those that are the weights.

    Raises:
        OptionError: An argument is malformed, samples lack a key, or `y` is the label and some items have none.
        ModuleNotFoundError: TensorFlow isn't installed.

    Example:
        >>> model.fit(patchwell.keras.tf_dataset(dataset.patches(64), 16), epochs=10)
    """
    try:
        import tensorflow as tf
    except ModuleNotFoundError as error:
        message = "tf_dataset needs TensorFlow: pip install tensorflow, or use py_dataset"
        raise ModuleNotFoundError(message, name=error.name) from error

    if threads is not None:
        whole_number("threads", threads, least=0, most=limits.THREADS)
    passes = _Passes(
        patches,
        batch_size,
        Position(epoch, start=start),
        rank,
        world_size,
        inputs=inputs,
        outputs=outputs,
        sample_weight=sample_weight,
    )
    signature = tree.map_structure(lambda array: tf.TensorSpec(passes.shape(array), array.dtype), passes.example)
    # TensorFlow keeps a generator function until the process ends, so the patches belong to the dataset instead.
    # A dataset made while tracing is dropped before its graph runs, and can't own them.
    borrowed = weakref.proxy(passes) if tf.executing_eagerly() else passes
    dataset = tf.data.Dataset.from_generator(lambda: borrowed.stream(threads), output_signature=signature)
    dataset.patchwell_passes = passes
    # Keras makes iterators that it never reads, and each would use up an epoch if it started by itself.
    options = tf.data.Options()
    options.experimental_warm_start = False
    return dataset.apply(tf.data.experimental.assert_cardinality(len(passes))).with_options(options)
