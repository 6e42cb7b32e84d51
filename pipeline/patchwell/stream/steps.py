"""Dealing an epoch's samples out to steps and ranks."""

from dataclasses import dataclass

from patchwell.errors import OptionError
from patchwell.geometry import ceil_div
from patchwell.grid import whole_number


@dataclass(frozen=True)
class Steps:
    epoch: int
    batch_size: int
    # The number of each step's first sample, for one rank. Every rank has as many.
    firsts: range

    @classmethod
    def checked(
        cls, length: int, batch_size: int, epoch: int, rank: int, world_size: int, start: int, seen: int
    ) -> "Steps":
        size, ranks = whole_number("batch_size", batch_size, least=1), whole_number("world_size", world_size, least=1)
        if whole_number("rank", rank, least=0) >= ranks:
            raise OptionError(f"rank={rank}: must be below world_size={world_size}")
        step = size * ranks
        done = whole_number("seen", seen, least=0) + whole_number("start", start, least=0) * step
        if done >= length + step and start:
            raise OptionError(
                f"start={start}: an epoch has only {ceil_div(length, step):,} steps; it counts from the epoch's start"
            )
        # It may include the repeats that filled a last step of another size.
        if seen >= 2 * length + step:
            raise OptionError(f"seen={seen}: an epoch has only {length:,} samples; it counts from the epoch's start")
        first = done + rank * size
        return cls(
            whole_number("epoch", epoch, least=0),
            size,
            range(first, first + ceil_div(length - done, step) * step, step),
        )
