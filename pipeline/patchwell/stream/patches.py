"""Patches one at a time, and in batches."""

import operator
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import MissingItemError, OptionError
from patchwell.geometry import ceil_div, triple
from patchwell.grid import whole_number
from patchwell.store.ragged import Integers
from patchwell.store.versions import Version
from patchwell.store.voxels import VoxelReader
from patchwell.stream.buffers import BufferPool
from patchwell.stream.normalising import Normaliser
from patchwell.stream.randomness import Draws
from patchwell.stream.samplers import Sampler, Spots
from patchwell.wording import dimensions

Batch = dict[str, NDArray[Any]]


class Patches:
    """Made by `Dataset.patches`. Sample `i` depends only on the dataset, the arguments, the epoch and `i`."""

    def __init__(
        self,
        version: Version,
        rows: Integers,
        reader: VoxelReader,
        size: tuple[int, ...],
        sampler: Sampler,
        normaliser: Normaliser,
        seed: int,
    ) -> None:
        self._version, self._rows, self._reader = version, rows, reader
        self._shape = (version.channels, *size)
        self._sampler, self._normaliser = sampler, normaliser
        self._seed = whole_number("seed", seed, least=0)
        self._epoch = self._next_epoch = 0

    def __repr__(self) -> str:
        return f"<Patches: {len(self):,} an epoch, {dimensions(self._shape)}>"

    def __len__(self) -> int:
        return self._sampler.length

    def __getitem__(self, sample: SupportsIndex) -> dict[str, Any]:
        """`image` (float32, channels first), `item` (a position in the dataset's `ids`) and `origin`."""
        position = operator.index(sample)
        if not -len(self) <= position < len(self):
            raise MissingItemError(f"there is no sample {position} among {len(self):,}")
        places = self._sampler.place(Draws(self._seed, self._epoch, np.array([position % len(self)])))
        images = self._read(places, np.empty((1, *self._shape), np.float32))
        return {"image": images[0], "item": int(places.items[0]), "origin": places.origins[0]}

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that indexing draws from, and that the next `batches` defaults to."""
        self._epoch = self._next_epoch = whole_number("epoch", epoch, least=0)

    def batches(
        self, batch_size: int, *, epoch: int | None = None, rank: int = 0, world_size: int = 1, start: int = 0
    ) -> Iterator[Batch]:
        """One epoch of stacked samples from step `start` on. Without `epoch`, each call takes the next.

        Every batch has `batch_size` samples and every rank as many steps. `random` and `balanced` fill
        up the last step with further draws; `grid` repeats patches and marks them False under `valid`.
        """
        size, ranks = (whole_number("batch_size", batch_size, least=1), whole_number("world_size", world_size, least=1))
        if whole_number("rank", rank, least=0) >= ranks:
            raise OptionError(f"rank={rank}: must be below world_size={world_size}")
        steps = range(whole_number("start", start, least=0), ceil_div(len(self), size * ranks))
        epoch = self._next_epoch if epoch is None else whole_number("epoch", epoch, least=0)
        self._next_epoch = epoch + 1
        return self._stream(epoch, size, ((step * ranks + rank) * size for step in steps))

    def _stream(self, epoch: int, size: int, first_samples: Iterator[int]) -> Iterator[Batch]:
        buffers = BufferPool((size, *self._shape))
        for first in first_samples:
            places = self._sampler.place(Draws(self._seed, epoch, np.arange(first, first + size)))
            valid = {} if places.valid is None else {"valid": places.valid}
            yield {"image": self._read(places, buffers.take()), "item": places.items, "origin": places.origins, **valid}

    def _read(self, places: Spots, images: NDArray[np.float32]) -> NDArray[np.float32]:
        volumes = images.reshape(len(images), self._shape[0], *triple(self._shape[1:]))
        for volume, row, origin in zip(
            volumes, self._rows[places.items].tolist(), places.origins.tolist(), strict=True
        ):
            part, at = self._version.images[row]
            self._reader.read(part, at, triple(origin, z=0), self._normaliser.terms(part)[at], volume)
            if not part.all_finite[at]:
                np.copyto(volume, 0, where=~np.isfinite(volume))
        return images
