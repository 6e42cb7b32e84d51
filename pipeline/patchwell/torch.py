"""Batches of tensors for torch, divided among the ranks that `torchrun` started, and modules wrapped for `predict`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from multiprocessing.context import BaseContext
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from patchwell.core import limits
from patchwell.core.arguments import whole_number
from patchwell.core.messages import shown
from patchwell.errors import DatasetError, OptionError
from patchwell.stream.bags import Bags, source_of_bags, source_of_samples
from patchwell.stream.batching.batch_source import BatchSource
from patchwell.stream.batching.epoch import EpochState, Position, Steps
from patchwell.stream.patches import Patches, begin_pass

try:
    import torch
    from torch import Tensor, distributed
    from torch.utils.data import DataLoader, Dataset, IterableDataset, default_convert
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("patchwell.torch needs torch: pip install 'patchwell[torch]'", name=error.name) from error

# After the check above, which names the extra to install.
from patchwell.model_memory.fit import Fit
from patchwell.model_memory.torch_fit import largest_fit

__all__ = ["Fit", "Loader", "largest_fit", "loader", "predictor"]

_Activation = Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, _Activation] = {
    "softmax": partial(torch.softmax, dim=1),
    "sigmoid": torch.sigmoid,
}


class Loader:
    """Batches of tensors, as `loader` makes them. Each pass takes the next epoch, and `len` is this rank's steps.

    It is no `DataLoader`, which Lightning and Accelerate would divide among ranks again.

    Example:
        >>> torch.save({"model": model.state_dict(), "data": batches.state_dict()}, "checkpoint.pt")
    """

    def __init__(
        self,
        patches: Patches | Bags,
        batch_size: int,
        runner: "_Threads | _Workers",
        position: Position,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        self._patches = patches
        self._source = source_of_samples(patches)
        self._batch_size = batch_size
        self._runner = runner
        self._rank = rank
        self._world_size = world_size
        self._epochs = EpochState(position)
        # Only the latest pass moves the place that a checkpoint saves.
        self._latest: Steps | None = None
        self._ranks_agree = False
        self._steps(position)  # This checks the arguments now, and not at the first batch.

    def __repr__(self) -> str:
        return f"<Loader: {len(self):,} steps of {self._batch_size:,}, from {self._patches!r}>"

    def __len__(self) -> int:
        return len(self._steps(Position(0)).firsts)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # As a generator this waits for the first `next`, so a trainer that only tries `iter` uses up no epoch.
        _, world_size = self._ranks()
        self._compare_ranks(world_size)
        steps = self._steps(self._epochs.upcoming)
        seen = self._seen(self._epochs.upcoming)
        self._latest = steps
        self._epochs.begin_pass(steps.epoch)
        self._epochs.reach(steps.epoch, seen, self._source.length)
        for batch in self._runner.run(steps):
            seen += steps.batch_size * world_size
            if self._latest is steps:
                self._epochs.reach(steps.epoch, seen, self._source.length)
            yield batch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming the one that is about to be resumed keeps the place in it.

        Args:
            epoch: Counted from 0.

        Raises:
            OptionError: It is not a whole number, 0 or more.
        """
        epoch = whole_number("epoch", epoch, least=0)
        if epoch == self._epochs.upcoming.epoch:
            self._move_to(self._epochs.upcoming)
        else:
            self._move_to(Position(epoch))

    def state_dict(self) -> dict[str, str | int]:
        """Describe the place to resume from, in plain values.

        Returns:
            The epoch, the samples handed out in it over all ranks, and what identifies the patches. After an epoch's
            last batch, the place is the start of the next.
        """
        reached = self._epochs.reached
        return {**self._source.identity, "epoch": int(reached.epoch), "seen": self._seen(reached)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass resume. The number of ranks and the batch size may have changed.

        Args:
            state: What `state_dict` gave.

        Raises:
            DatasetError: It was saved on another version of the dataset.
            OptionError: It is no loader's state, or it was saved with other items, seed or length.
        """
        ours = self.state_dict()
        missing = [name for name in ours if name not in state]
        if missing:
            raise OptionError(f"this isn't a loader's state_dict: it lacks {', '.join(missing)}")
        if state["version"] != ours["version"]:
            cure = f"use pw.open(..., version={state['version']!r})"
            if len(self._source.parts) > 1:
                cure = f"open the mixed datasets with these versions, in order: {state['version']}"
            raise DatasetError(
                f"the state was saved on another version of the dataset than {ours['version']}; to resume, {cure}"
            )
        for name in self._source.identity:
            if state[name] != ours[name]:
                raise OptionError(f"the state was saved with other patches: {name} was {state[name]}, not {ours[name]}")
        epoch = whole_number("epoch", state["epoch"], least=0)
        seen = whole_number("seen", state["seen"], least=0)
        self._move_to(Position(epoch, seen=seen))

    def _move_to(self, position: Position) -> None:
        self._epochs.move_to(position)
        self._latest = None

    def _seen(self, position: Position) -> int:
        _, world_size = self._ranks()
        return int(position.seen + position.start * self._batch_size * world_size)

    def _steps(self, position: Position) -> Steps:
        rank, world_size = self._ranks()
        return self._source.steps(self._batch_size, position, rank, world_size)

    def _ranks(self) -> tuple[int, int]:
        if self._rank is not None and self._world_size is not None:
            return self._rank, self._world_size
        # Looked up each time, since a trainer may start its process group after the loader was made.
        rank, world_size = _found_ranks()
        if self._rank is not None:
            rank = self._rank
        if self._world_size is not None:
            world_size = self._world_size
        return rank, world_size

    def _compare_ranks(self, world_size: int) -> None:
        # If the pass isn't the whole group's, the other ranks might never come.
        if self._ranks_agree or not _in_group() or not 1 < world_size == distributed.get_world_size():
            return
        upcoming = self._epochs.upcoming
        ours = {"batch size": self._batch_size, "epoch": upcoming.epoch, "samples seen": self._seen(upcoming)}
        ranks: list[Any] = [None] * world_size
        distributed.all_gather_object(ranks, {**self._source.identity, **ours})
        for name, first in ranks[0].items():
            for rank, held in enumerate(ranks):
                if held[name] == first:
                    continue
                cause = f"the ranks differ in {name}: rank 0 has {first}, and rank {rank} has {held[name]}"
                if name == "version":
                    raise DatasetError(f"{cause}; give them all one with pw.open(..., version=...)")
                raise OptionError(f"{cause}; make the loader alike on every rank, and it will divide the samples")
        self._ranks_agree = True


def loader(
    patches: Patches | Bags,
    batch_size: int,
    *,
    threads: int | None = None,
    num_workers: int = 0,
    multiprocessing_context: str | BaseContext | None = None,
    pin_memory: bool = False,
    epoch: int = 0,
    start: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
) -> Loader:
    """Serve `patches.batches` as tensors, with the next epoch on each pass.

    A target at several strides is a list of tensors. Text, such as `id`, stays a NumPy array.

    Args:
        patches: Any `Patches`, or `Bags`. A batch of bags has `image` as (bags, patches, C, *size), with `origin` and
            `padding` for each patch. Without a `count`, bags come one to a batch.
        batch_size: The samples in a batch, on each rank.
        threads: The threads that make batches, as for `Patches.batches`.
        num_workers: Make batches in so many persistent processes instead. That suits a slow `transform`.
        multiprocessing_context: How those processes start, as for a `DataLoader`.
        pin_memory: Whether to put batches in page-locked memory, for faster copies to a GPU.
        epoch: The first pass's epoch.
        start: The step that the first pass starts at.
        rank: This process's number. The default is the process group's, or else RANK from the environment.
        world_size: The number of processes. The default is the process group's, or else WORLD_SIZE.

    Raises:
        OptionError: An argument is malformed or doesn't apply.

    Example:
        >>> batches = patchwell.torch.loader(dataset.patches(64), 16)
        >>> for batch in batches:
        ...     loss = criterion(model(batch["image"]), batch["target"])
    """
    source = source_of_samples(patches)
    runner: _Threads | _Workers
    if whole_number("num_workers", num_workers, least=0, most=limits.THREADS):
        if threads:
            raise OptionError(f"threads={threads} and num_workers={num_workers}: give one or the other")
        runner = _Workers(source, num_workers, multiprocessing_context, pin_memory)
    elif multiprocessing_context is not None:
        raise OptionError(f"multiprocessing_context={shown(multiprocessing_context)}: it needs num_workers")
    else:
        if threads is not None:
            threads = whole_number("threads", threads, least=0, most=limits.THREADS)
        runner = _Threads(patches, threads, pin_memory)
    return Loader(patches, batch_size, runner, Position(epoch, start=start), rank, world_size)


def _in_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _found_ranks() -> tuple[int, int]:
    if _in_group():
        return distributed.get_rank(), distributed.get_world_size()
    rank = os.environ.get("RANK")
    world_size = os.environ.get("WORLD_SIZE")
    if not rank or not world_size:
        return 0, 1
    if not (rank.isdecimal() and world_size.isdecimal()):
        raise OptionError(f"RANK={rank} and WORLD_SIZE={world_size} must be whole numbers, or give rank and world_size")
    return int(rank), int(world_size)


def predictor(
    model: torch.nn.Module,
    *,
    activation: Literal["softmax", "sigmoid"] | Callable[[Tensor], Tensor] | None = None,
    autocast: torch.dtype | Literal["auto"] | None = "auto",
) -> Callable[[NDArray[np.float32]], NDArray[np.float32]]:
    """Wrap a module as a function for `predict`.

    Each call runs on the device of the module's weights, in eval mode and without gradients. The module is left in the
    mode that it was in, so this can validate during training. Of several outputs, as deep supervision gives, the first
    is taken.

    Args:
        model: A module from (n, C, *size) windows to their scores.
        activation: `"softmax"` over the channels, `"sigmoid"`, or a function of the scores. It runs in float32.
        autocast: `torch.float16`, `torch.bfloat16` or None. `"auto"` is float16 on CUDA, and None elsewhere.

    Raises:
        OptionError: An argument is wrong. The function raises it if the module returns no tensor.

    Example:
        >>> scores = pw.predict(item, patchwell.torch.predictor(model, activation="softmax"))
    """
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"predictor takes a torch.nn.Module, not {type(model).__name__}")
    activate = _ACTIVATIONS.get(activation) if isinstance(activation, str) else activation
    if activation is not None and not callable(activate):
        raise OptionError(f"activation={shown(activation)}: expected 'softmax', 'sigmoid', a function or None")
    if autocast not in ("auto", None, torch.bfloat16, torch.float16):
        raise OptionError(f"autocast={shown(autocast)}: give 'auto', torch.bfloat16, torch.float16 or None")

    @torch.no_grad()
    def run(batch: NDArray[np.float32]) -> NDArray[np.float32]:
        scores = _evaluate(model, torch.from_numpy(batch), autocast).float()
        return (activate(scores) if activate else scores).cpu().numpy()

    return run


def _evaluate(model: torch.nn.Module, windows: Tensor, autocast: torch.dtype | Literal["auto"] | None) -> Tensor:
    weights = (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())
    windows = windows.to(next(weights, windows))
    if autocast == "auto":
        autocast = torch.float16 if windows.is_cuda else None
    # Parts may be in different modes, as frozen batch norms are.
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.autocast(windows.device.type, autocast) if autocast else nullcontext():
            returned = model(windows)
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    outputs = list(returned.values()) if isinstance(returned, Mapping) else returned
    scores = outputs[0] if isinstance(outputs, list | tuple) and outputs else outputs
    if not isinstance(scores, Tensor):
        raise OptionError(f"the model returned {type(returned).__name__}, where a tensor of scores is needed")
    return scores


@dataclass(frozen=True)
class _Threads:
    """Makes a pass's batches on threads."""

    patches: Patches | Bags
    threads: int | None
    pin_memory: bool

    def run(self, steps: Steps) -> Iterator[dict[str, Any]]:
        if isinstance(self.patches, Bags):
            batches = source_of_bags(self.patches).stream(steps, self.threads)
        else:
            batches = begin_pass(self.patches, steps, self.threads)
        with closing(batches):
            yield from DataLoader(_Stream(batches), batch_size=None, collate_fn=_as_tensors, pin_memory=self.pin_memory)


class _Workers:
    """Makes a pass's batches in worker processes."""

    def __init__(self, source: BatchSource, count: int, context: str | BaseContext | None, pin_memory: bool) -> None:
        self._orders = _Orders()
        self._loader = DataLoader(
            _Batches(source),
            batch_size=None,
            sampler=self._orders,
            num_workers=count,
            collate_fn=_as_tensors,
            multiprocessing_context=context,
            pin_memory=pin_memory,
            persistent_workers=True,
        )

    def run(self, steps: Steps) -> Iterator[dict[str, Any]]:
        self._orders.steps = steps
        for batch in self._loader:
            yield batch
            if self._orders.steps is not steps:
                raise OptionError("a newer pass has taken over this loader's workers; two at once need two loaders")


def _as_tensors(batch: Any) -> Any:
    """Convert a batch without copying it. torch can't take a bfloat16 array, so that goes over as its bits."""
    image = batch["image"]
    if image.dtype.name == "bfloat16":
        batch = batch | {"image": torch.from_numpy(image.view(np.int16)).view(torch.bfloat16)}
    return default_convert(batch)  # type: ignore[no-untyped-call]


class _Stream(IterableDataset[Any]):
    """Lets a `DataLoader` turn finished batches into tensors, and pin them."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


class _Orders:
    """Tells the workers what to make. Each order names its epoch, so that they hold no state that could go stale."""

    steps: Steps

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        steps = self.steps
        return ((steps.epoch, first, steps.batch_size) for first in steps.firsts)


class _Batches(Dataset[Any]):
    """Makes the batch for an order, in a worker."""

    def __init__(self, source: BatchSource) -> None:
        self._source = source

    def __getitem__(self, order: tuple[int, int, int]) -> Any:
        return self._source.batch(*order)
