"""Epochs: which one comes next, how far it has got, and how its samples are dealt to ranks and steps."""

import itertools
import os
import weakref
from dataclasses import dataclass
from functools import cache
from multiprocessing import context
from typing import Any

from patchwell.core import limits
from patchwell.core.arguments import whole_number
from patchwell.core.space.geometry import ceil_div
from patchwell.errors import OptionError
from patchwell.fs import system

_EPOCH_BYTES = 8
# The epoch, and one byte that counts the passes begun in it.
_SLOT_BYTES = _EPOCH_BYTES + 1


@dataclass(frozen=True)
class Position:
    """A place in a training run."""

    epoch: int
    # The samples of the epoch that are done, over all ranks.
    seen: int = 0
    # The steps that are done. They can be turned into samples only once the number of ranks is known.
    start: int = 0


@dataclass(frozen=True)
class Steps:
    """One rank's share of an epoch. Every rank has as many steps."""

    epoch: int
    batch_size: int
    # The number of each step's first sample.
    firsts: range

    @classmethod
    def checked(cls, length: int, batch_size: int, position: Position, rank: int, world_size: int) -> "Steps":
        """The steps that are left of an epoch of `length` samples. Raises `OptionError`."""
        batch_size = whole_number("batch_size", batch_size, least=1, most=limits.BATCH_SIZE)
        world_size = whole_number("world_size", world_size, least=1, most=limits.RANKS)
        rank = whole_number("rank", rank, least=0)
        if rank >= world_size:
            raise OptionError(f"rank={rank}: must be below world_size={world_size}")
        seen = whole_number("seen", position.seen, least=0)
        start = whole_number("start", position.start, least=0)

        per_step = batch_size * world_size
        done = seen + start * per_step
        if start and done >= length + per_step:
            steps = ceil_div(length, per_step)
            raise OptionError(f"start={start}: an epoch has only {steps:,} steps; it counts from the epoch's start")
        # `seen` may include the repeats that filled a last step of another size.
        if seen >= 2 * length + per_step:
            raise OptionError(f"seen={seen}: an epoch has only {length:,} samples; it counts from the epoch's start")

        first = done + rank * batch_size
        stop = first + ceil_div(length - done, per_step) * per_step
        return cls(whole_number("epoch", position.epoch, least=0), batch_size, range(first, stop, per_step))


class EpochState:
    """The place of some patches, bags or adapter in a training run.

    Attributes:
        reached: Where a checkpoint would resume. After a `break` that is within the old epoch, while `upcoming` is the
            start of a new one.
        indexed: The epoch that indexing draws from. Worker processes see it change.
    """

    def __init__(self, position: Position | None = None) -> None:
        self._upcoming = position or Position(0)
        self.reached = self._upcoming
        self.indexed = SharedEpoch()
        self._last_set = 0

    @property
    def upcoming(self) -> Position:
        """Where the next pass starts. In a worker, it follows the epochs that its parent sets."""
        epoch = self.indexed.get()
        if epoch != self._last_set:
            self._last_set = epoch
            self.move_to(Position(epoch))
        return self._upcoming

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, for passes and for indexing. Raises `OptionError`."""
        epoch = whole_number("epoch", epoch, least=0)
        self.move_to(Position(epoch))
        self.indexed.set(epoch)
        self._last_set = epoch

    def move_to(self, position: Position) -> None:
        """Make the next pass start here."""
        self._upcoming = position
        self.reached = position

    def begin_pass(self, epoch: int | None = None) -> int:
        """Start a pass over an epoch, by default the upcoming one, and return it. The next pass takes the one after."""
        if epoch is None:
            epoch = self.upcoming.epoch
        self._upcoming = Position(epoch + 1)
        return epoch

    def reach(self, epoch: int, seen: int, length: int) -> None:
        """Note that so many of an epoch's `length` samples have been handed out."""
        self.reached = Position(epoch, seen) if seen < length else Position(epoch + 1)


class SharedEpoch:
    """An epoch that forked and spawned children see change, also those that outlive a pass.

    Any other copy, such as a pickle in a file, is on its own.
    """

    def __init__(self, epoch: int = 0, inherited: "tuple[_SharedFile, int] | None" = None) -> None:
        if inherited:
            self._file, self._offset = inherited
        else:
            self._take_slot()
            self.set(epoch)

    def __reduce__(self) -> tuple[type["SharedEpoch"], tuple[Any, ...]]:
        if context.get_spawning_popen():
            return SharedEpoch, (0, (self._file, self._offset))
        return SharedEpoch, (self.get(),)

    def get(self) -> int:
        """The epoch that was last set."""
        return int.from_bytes(system.read_at(self._file.descriptor, self._offset, _EPOCH_BYTES), "little")

    def set(self, epoch: int) -> None:
        """Change the epoch here and in all children."""
        if self._file.owner != os.getpid():  # A child that sets epochs is a rank, and mustn't move the others.
            self._take_slot()
        system.write_at(self._file.descriptor, self._offset, epoch.to_bytes(_EPOCH_BYTES, "little") + bytes(1))

    def count_pass(self) -> int:
        """Count a pass, and return how many have begun in any process since the epoch was set. It stops at 255."""
        counter = self._offset + _EPOCH_BYTES
        passes = min(system.read_at(self._file.descriptor, counter, 1)[0] + 1, 255)
        system.write_at(self._file.descriptor, counter, bytes([passes]))
        return passes

    def _take_slot(self) -> None:
        self._file = _file_of(os.getpid())
        self._offset = next(self._file.free_offsets)


class _SharedFile:
    """A nameless file with a slot for each shared epoch. A process has one, so that many need only one descriptor."""

    def __init__(self, inherited: Any = None) -> None:
        self.owner = None if inherited else os.getpid()
        self.descriptor = system.from_parent(inherited) if inherited else system.nameless_file()
        # No slot is used twice, since a child may still be reading it.
        self.free_offsets = itertools.count(0, _SLOT_BYTES)
        weakref.finalize(self, os.close, self.descriptor)

    def __reduce__(self) -> tuple[type["_SharedFile"], tuple[Any]]:
        return _SharedFile, (system.for_child(self.descriptor),)


@cache
def _file_of(process: int) -> _SharedFile:
    return _SharedFile()
