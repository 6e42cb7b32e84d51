"""A prepared dataset, or a selection of its items."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import MissingItemError, OptionError
from patchwell.grid import Grid, Sides
from patchwell.lazy import lazy_property
from patchwell.stats import Stats
from patchwell.store.versions import Version
from patchwell.store.voxels import VoxelReader
from patchwell.stream.index_table import index_table
from patchwell.stream.item import Item
from patchwell.stream.normalising import Normalisation, Normaliser
from patchwell.stream.patches import Patches
from patchwell.stream.samplers import SamplerName, make_sampler
from patchwell.stream.splits import Side, split_rows
from patchwell.wording import counted, suggestion


class Dataset:
    """Made by `open` or `prepare`. It keeps to one version, also when pickled, and never writes."""

    def __init__(
        self,
        version: Version,
        rows: NDArray[np.int64] | None = None,
        reader: VoxelReader | None = None,
        side: Side | None = None,
    ) -> None:
        self._version, self._side = version, side
        self._rows = np.arange(version.size) if rows is None else rows
        self._reader = reader or VoxelReader()

    def __reduce__(self) -> tuple[type["Dataset"], tuple[Any, ...]]:
        return Dataset, (self._version, self._rows, self._reader, self._side)

    def __repr__(self) -> str:
        return f"<Dataset {str(self._version.root)!r}: {counted(len(self), 'item')}, version {self.version}>"

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Item]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, item_id: object) -> bool:
        return item_id in self._positions

    def __getitem__(self, key: str | SupportsIndex) -> Item:
        """The item with this id, or at this position in `ids`. Raises `MissingItemError`."""
        return Item(self._version, self._reader, self._row(key))

    @property
    def version(self) -> str:
        return self._version.name

    @lazy_property
    def ids(self) -> list[str]:
        return [self._version.ids[row] for row in self._rows.tolist()]

    @property
    def classes(self) -> list[str]:
        """Names by id: of masks and points, where 0 is the background, or else of the items' labels."""
        return list(self._version.classes or self._version.label_classes)

    @property
    def label_classes(self) -> list[str]:
        """Names by `item.label`. Empty without labels, or if they are numbers to regress on."""
        return list(self._version.label_classes)

    @property
    def folds(self) -> list[int]:
        """The numbers that `split` takes."""
        return list(self._version.folding.numbers)

    @property
    def skipped(self) -> dict[str, str]:
        """The files and items that on_error=skip left out of this version, and why."""
        causes: dict[str, str] = {}
        for name, cause in self._version.skipped:
            causes[name] = f"{causes[name]}\n{cause}" if name in causes else cause
        return causes

    @lazy_property
    def stats(self) -> Stats:
        """Statistics over every voxel of these items."""
        return self._version.stats(self._rows)

    def select(self, ids: Iterable[str | SupportsIndex]) -> "Dataset":
        """These items alone, in the order given, with statistics of their own."""
        rows = [self._row(key) for key in ([ids] if isinstance(ids, str) else ids)]
        if not rows or len(set(rows)) < len(rows):
            raise OptionError("select needs at least one item, and each only once")
        return Dataset(self._version, np.array(rows), self._reader, self._side)

    def split(self, name: Literal["train", "val"], fold: int = 0) -> "Dataset":
        """The items of `fold` (val) or of all the others (train). Both normalise by the training items' figures."""
        rows, side = split_rows(self._version, self._rows, name, fold)
        return Dataset(self._version, rows, self._reader, side)

    def patch_index(self, size: Sides | None = None, stride: Sides | None = None) -> NDArray[np.void]:
        """A row for each patch of a grid that covers every voxel.

        The fields are `item` (a position in `ids`), `origin`, `foreground` and `counts`. With masks, these are
        the share of voxels that have a class and the voxels by class id, and any points are under `points`.
        Without, they are the share of voxels above the item's dark end and the points by class id. The grid
        that `prepare` was given is stored; any other takes a pass over the voxels.
        """
        return index_table(self._version, self._rows, self._grid(size, stride))

    def patches(
        self,
        size: Sides | None = None,
        *,
        sampler: SamplerName | None = None,
        stride: Sides | None = None,
        length: int | None = None,
        normalize: Normalisation | None = "auto",
        shuffle: bool | None = None,
        seed: int = 0,
    ) -> Patches:
        """Normalised patches to train on; `size` defaults to the one that `prepare` was given.

        sampler: `random` (anywhere), `balanced` (around points or mask voxels, each class equally often) or
            `grid` (the patch index, each patch once an epoch; `shuffle=False` keeps its order). The default
            is `random`, and on a `val` split `grid`, in order.
        length: samples an epoch, by default the number of patches in the grid.
        normalize: `item` or `dataset` (to mean 0 and std 1 by those statistics), or None. `auto` is
            `item` for volumes, and `dataset` for images and CT.
        """
        grid = self._grid(size, stride)
        is_val = self._side is not None and self._side.name == "val"
        name, shuffle = sampler or ("grid" if is_val else "random"), not is_val if shuffle is None else shuffle
        drawing = make_sampler(name, self._version, self._rows, grid, length, shuffle)
        reference = self._version.stats(self._side.training_rows) if self._side else self.stats
        normaliser = Normaliser(normalize, self._version, reference)
        return Patches(self._version, self._rows, self._reader, grid.size, drawing, normaliser, seed)

    @lazy_property
    def _positions(self) -> dict[str, int]:
        return {self._version.ids[row]: position for position, row in enumerate(self._rows.tolist())}

    def _row(self, key: str | SupportsIndex) -> int:
        if isinstance(key, str):
            if key not in self._positions:
                raise MissingItemError(
                    f"{self._version.root}: there is no item {key!r}{suggestion(key, self.ids[:1000])}"
                )
            return int(self._rows[self._positions[key]])
        position = operator.index(key)
        if not -len(self) <= position < len(self):
            raise MissingItemError(f"{self._version.root}: there is no item {position} among {len(self):,}")
        return int(self._rows[position])

    def _grid(self, size: Sides | None, stride: Sides | None) -> Grid:
        stored = self._version.grid
        grid = Grid.checked(stored.size if size is None else size, stride, len(stored.size))
        return stored if stride is None and grid.size == stored.size else grid
