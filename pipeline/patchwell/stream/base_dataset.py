"""The items of a prepared dataset, and what is known about them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, Self, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arguments import Sides, position_in
from patchwell.core.lazy import lazy_property
from patchwell.core.messages import counted, shown, some, suggestion
from patchwell.core.statistics import Stats
from patchwell.errors import MissingItemError, OptionError
from patchwell.report.facts import notebook_summary
from patchwell.stream.items.item import Item
from patchwell.stream.selecting.patch_index import index_table
from patchwell.stream.selecting.selection import Selection


class BaseDataset:
    """What a `Dataset` is before it makes any samples: a list of items, which can be described and narrowed."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._version = selection.version
        self._rows = selection.rows

    def __reduce__(self) -> tuple[type[Self], tuple[Selection]]:
        return type(self), (self._selection,)

    def __repr__(self) -> str:
        return f"<Dataset {str(self._version.root)!r}: {counted(len(self), 'item')}, version {self.version}>"

    def _repr_html_(self) -> str:
        title = f"Dataset {self._version.root}"
        if self._selection.split_name:
            title += f" ({self._selection.split_name})"
        return notebook_summary(self._version, self._rows, title, {"ids": some(self.ids, 8)})

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Item]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, item_id: object) -> bool:
        return isinstance(item_id, str) and item_id in self._positions

    def __getitem__(self, key: str | SupportsIndex) -> Item:
        """The item with this id, or at this position in `ids`. Raises `MissingItemError`."""
        return Item(self._selection, self._row(key))

    @property
    def version(self) -> str:
        """The version's name. `open` takes it, to get the same data again after an update."""
        return self._version.name

    @lazy_property
    def ids(self) -> list[str]:
        """The items' ids, in order. A sample's `item` is a position in this list."""
        return [self._version.ids[row] for row in self._rows.tolist()]

    @property
    def classes(self) -> list[str]:
        """The class names of masks and points by id, where 0 is the background. Without those, the labels' names."""
        return list(self._version.classes or self._version.label_classes)

    @property
    def label_classes(self) -> list[str]:
        """The class names by `item.label`, or by place in its vector. It is empty unless the labels are classes."""
        return list(self._version.label_classes)

    @property
    def folds(self) -> list[int]:
        """The fold numbers that `split` takes."""
        return list(self._version.folding.numbers)

    @property
    def skipped(self) -> dict[str, str]:
        """The files and items that on_error=skip left out of this version, and why."""
        causes: dict[str, str] = {}
        for name, cause in self._version.skipped:
            if name in causes:
                causes[name] += f"\n{cause}"
            else:
                causes[name] = cause
        return causes

    @lazy_property
    def stats(self) -> Stats:
        """Statistics over every voxel of these items."""
        return self._version.stats(self._rows)

    def select(self, ids: Iterable[str | SupportsIndex]) -> Self:
        """Take some items alone, with statistics of their own.

        Args:
            ids: Their ids or positions, in the order wanted.

        Raises:
            MissingItemError: There is no such item.
            OptionError: None is given, or one is given twice.

        Example:
            >>> two = dataset.select(["TS_1", "TS_7"])
        """
        if isinstance(ids, str):
            ids = [ids]
        if not isinstance(ids, Iterable):
            raise OptionError(f"select takes a list of ids or positions, not {shown(ids)}")
        rows = [self._row(key) for key in ids]
        if not rows or len(set(rows)) < len(rows):
            raise OptionError("select needs at least one item, and each only once")
        return type(self)(replace(self._selection, rows=np.array(rows)))

    def split(self, name: Literal["train", "val"], fold: int = 0) -> Self:
        """Take the training or the validation items of a fold. Both normalise by the training items' statistics.

        Args:
            name: `"val"` for the items of `fold`, or `"train"` for all the others.
            fold: One of `folds`.

        Raises:
            OptionError: There is no such fold, or it has all or none of the items.

        Example:
            >>> training = dataset.split("train", fold=2)
        """
        return type(self)(self._selection.split(name, fold))

    def patch_index(self, size: Sides | None = None, stride: Sides | None = None) -> NDArray[np.void]:
        """List the patches of a grid that covers every voxel, with what each holds.

        The grid that `prepare` was given is stored. Any other takes a pass over the voxels.

        Args:
            size: The patch's sides. The default is the `patch` that `prepare` was given.
            stride: The distance between patches.

        Returns:
            A structured array with `item` (a position in `ids`), `origin`, `foreground` and `counts`. With masks,
            `foreground` is the fraction of voxels that have a class, `counts` is the voxels by class id, and any points
            are counted under `points`. Without masks, `foreground` is the fraction of voxels above the item's dark
            end, and `counts` is the points by class id.

        Raises:
            OptionError: `size` or `stride` is malformed, or the stride leaves gaps.

        Example:
            >>> index = dataset.patch_index()
            >>> busy = index[index["foreground"] > 0.1]
        """
        grid = self._selection.grid(size, stride)
        self._selection.check_listable(grid)
        return index_table(self._version, self._rows, grid)

    @lazy_property
    def _positions(self) -> dict[str, int]:
        return {self._version.ids[row]: position for position, row in enumerate(self._rows.tolist())}

    def _row(self, key: str | SupportsIndex) -> int:
        root = self._version.root
        if not isinstance(key, str):
            return int(self._rows[position_in(len(self), key, "item", f"{root}: ")])
        if key not in self._positions:
            raise MissingItemError(f"{root}: there is no item {shown(key)}{suggestion(key, self.ids[:1000])}")
        return int(self._rows[self._positions[key]])


def root_of(dataset: BaseDataset) -> str:
    """Return the folder or URL that a dataset was opened from. This is for the package's own use."""
    return str(dataset._selection.version.root)  # noqa: SLF001
