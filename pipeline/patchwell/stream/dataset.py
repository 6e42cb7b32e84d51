"""A prepared dataset, or a selection of its items."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import MissingItemError, OptionError
from patchwell.geometry import triple
from patchwell.grid import Grid, Sides
from patchwell.lazy import lazy_property
from patchwell.stats import Stats
from patchwell.store.patch_index import ItemIndex, measure_index
from patchwell.store.versions import Version
from patchwell.store.voxels import VoxelReader
from patchwell.stream.item import Item
from patchwell.stream.normalising import Normalisation, Normaliser
from patchwell.stream.patches import Patches
from patchwell.stream.samplers import SamplerName, make_sampler
from patchwell.wording import counted, suggestion


class Dataset:
    """Made by `open` or `prepare`. It keeps to one version, also when pickled, and never writes."""

    def __init__(
        self, version: Version, rows: NDArray[np.int64] | None = None, reader: VoxelReader | None = None
    ) -> None:
        self._version = version
        self._rows = np.arange(len(version.ids)) if rows is None else rows
        self._reader = reader or VoxelReader(version.root)

    def __reduce__(self) -> tuple[type["Dataset"], tuple[Any, ...]]:
        return Dataset, (self._version, self._rows, self._reader)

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
        """Names by id, where 0 is the background. Empty without labels."""
        return list(self._version.classes)

    @lazy_property
    def stats(self) -> Stats:
        """Statistics over every voxel of these items."""
        return self._version.stats(self._rows)

    def select(self, ids: Iterable[str | SupportsIndex]) -> "Dataset":
        """These items alone, in the order given, with statistics of their own."""
        rows = [self._row(key) for key in ([ids] if isinstance(ids, str) else ids)]
        if not rows or len(set(rows)) < len(rows):
            raise OptionError("select needs at least one item, and each only once")
        return Dataset(self._version, np.array(rows), self._reader)

    def patch_index(self, size: Sides | None = None, stride: Sides | None = None) -> NDArray[np.void]:
        """A row for each patch of a grid that covers every voxel.

        The fields are `item` (a position in `ids`), `origin`, `foreground` (the share of voxels above the
        item's dark end) and `counts` (points by class id). The grid that `prepare` was given is stored;
        any other takes a pass over the voxels.
        """
        grid = self._grid(size, stride)
        ndim, classes = len(grid.size), len(self._version.classes)
        lengths = grid.counts(self._version.shapes[self._rows]).prod(axis=1)
        fields = [("item", "i8"), ("origin", "i8", (ndim,)), ("foreground", "f4"), ("counts", "i4", (classes,))]
        table = np.empty(lengths.sum(), np.dtype(fields))
        for position, rows in enumerate(np.split(table, lengths.cumsum()[:-1])):
            row = int(self._rows[position])
            index = self._item_index(row, grid)
            rows["item"], rows["origin"] = position, grid.origins(triple(self._version.shapes[row]))
            rows["foreground"], rows["counts"] = index.foreground, index.counts
        return table

    def patches(
        self,
        size: Sides | None = None,
        *,
        sampler: SamplerName = "random",
        stride: Sides | None = None,
        length: int | None = None,
        normalize: Normalisation | None = "auto",
        shuffle: bool = True,
        seed: int = 0,
    ) -> Patches:
        """Normalised patches to train on; `size` defaults to the one that `prepare` was given.

        sampler: `random` (anywhere), `balanced` (around points, each class equally often) or `grid`
            (the patch index, each patch once an epoch; `shuffle=False` keeps its order).
        length: samples an epoch, by default the number of patches in the grid.
        normalize: `item` or `dataset` (to mean 0 and std 1 by those statistics), or None. `auto` is
            `item` for volumes and `dataset` for images.
        """
        grid = self._grid(size, stride)
        drawing = make_sampler(sampler, self._version, self._rows, grid, length, shuffle)
        normaliser = Normaliser(normalize, len(grid.size), self.stats)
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

    def _item_index(self, row: int, grid: Grid) -> ItemIndex:
        version = self._version
        if grid == version.grid:
            return version.index(row)
        part = self._reader.part(version.parts[row])
        return measure_index(version.root, part, grid, version.points(row), len(version.classes))
