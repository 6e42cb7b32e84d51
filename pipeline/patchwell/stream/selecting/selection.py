"""Some items of one version: what a Dataset is made of, and hands on to its patches and bags."""

from dataclasses import dataclass, replace

import numpy as np

from patchwell.core import limits
from patchwell.core.arguments import Sides
from patchwell.core.arrays import Booleans, Integers
from patchwell.core.messages import counted, shown, some, warn
from patchwell.core.space.grid import Grid
from patchwell.errors import OptionError
from patchwell.reader.voxel_reader import VoxelReader
from patchwell.store.versions import Version
from patchwell.stream.selecting.respacing import Respacing


@dataclass(frozen=True, eq=False)
class Selection:
    """An *item* is a position in the selection, and a *row* is a position in the version."""

    version: Version
    reader: VoxelReader
    # Each item's row.
    rows: Integers
    # For a split, "train" or "val", and the rows of its fold's training items.
    split_name: str | None = None
    training_rows: Integers | None = None
    # Set if the items are served at another voxel size.
    respacing: Respacing | None = None
    # Set if volumes are served as slices: how many neighbours each has on either side.
    context: int | None = None

    @property
    def ndim(self) -> int:
        """2 for images, and 3 for volumes."""
        return len(self.version.grid.size)

    @property
    def sample_ndim(self) -> int:
        """The axes of space that a sample has, and is augmented along."""
        return self.ndim if self.context is None else 2

    @property
    def shapes(self) -> Integers:
        """Each item's shape, as it is served."""
        return self.shapes_of(slice(None))

    def shapes_of(self, items: Integers | slice) -> Integers:
        """The shapes of some items, as they are served."""
        if self.respacing:
            return self.respacing.shapes[items]
        return self.version.shapes[self.rows[items]]

    @property
    def common_shape(self) -> tuple[int, ...] | None:
        """The shape that every item is served with, or None if they differ."""
        shapes = self.shapes
        if (shapes != shapes[0]).any():
            return None
        return tuple(shapes[0].tolist())

    @property
    def reference_rows(self) -> Integers:
        """The rows to normalise by. For both splits they are the training items, so nothing leaks into training."""
        return self.rows if self.training_rows is None else self.training_rows

    def names(self, chosen: Booleans) -> str:
        """The first few ids of the chosen items, for a message."""
        return some([self.version.ids[row] for row in self.rows[chosen].tolist()])

    def warn(self, message: str) -> None:
        """Log a warning that names the dataset."""
        warn(f"{self.version.root}: {message}")

    def grid(self, size: Sides | None, stride: Sides | None) -> Grid:
        """From the user's `size` and `stride`, whose defaults are the stored grid's. Raises `OptionError`."""
        stored = self.version.grid
        grid = Grid.checked(stored.size if size is None else size, stride, self.ndim)
        # The stored stride belongs to the stored size.
        if stride is None and grid.size == stored.size:
            return stored
        return grid

    def check_listable(self, grid: Grid, item_by_item: bool = False) -> None:
        """Raise `OptionError` for a grid whose patches can't each be given a row in memory."""
        counts = grid.counts(self.shapes).prod(axis=1, dtype=np.float64)
        patches = counts.max() if item_by_item else counts.sum()
        if patches > limits.PATCHES:
            raise OptionError(
                f"{self.version.root}: this grid has {patches:,.0f} patches, and at most {limits.PATCHES:,} can be "
                "listed; give a larger `size` or `stride`"
            )

    def at_spacing(self, spacing: str | None) -> "Selection":
        """The same items, served at another voxel size if one is given. Raises `OptionError`."""
        if spacing is None:
            return self
        stored = self.version.images.take(self.rows).spacings
        is_unknown = np.asarray(~stored.all(axis=1))
        if is_unknown.any():
            raise OptionError(
                f"{self.version.root}: spacing={shown(spacing)} needs the voxel size of {self.names(is_unknown)}, "
                "which is unknown; prepare the dataset with `spacing`"
            )
        return replace(self, respacing=Respacing.checked(spacing, stored, self.shapes))

    def split(self, name: str, fold: int) -> "Selection":
        """The items of a fold ("val"), or of all the others ("train"). Raises `OptionError`."""
        root = self.version.root
        numbers = self.version.folding.numbers
        if not isinstance(name, str) or name not in ("train", "val"):
            raise OptionError(f"split({shown(name)}): expected 'train' or 'val'")
        if not np.isscalar(fold) or fold not in numbers:
            raise OptionError(
                f"{root}: there is no fold {shown(fold)}; the folds are {some(list(map(str, numbers)), 12)}"
            )

        held_out = self.version.folds[self.rows] == fold
        groups = len(np.unique(self.version.groups[self.rows]))
        has_few_groups = groups < len(numbers)
        shortage = f"there are only {counted(groups, 'group')} of items for {len(numbers)} folds"
        if held_out.all() or not held_out.any():
            amount = "all" if held_out.any() else "none"
            cure = f"{shortage}; lower `folds`, or change `group_by`" if has_few_groups else "try another fold"
            if groups == 1:
                cure = "they form one group, as those of one file do; if they are unrelated, prepare with group_by='.+'"
            if len(self.rows) == 1:
                cure = "a single item can't be split"
            raise OptionError(f"{root}: fold {fold} has {amount} of the items: {cure}")
        if has_few_groups:
            self.warn(f"{shortage}, so some folds are empty")

        chosen = held_out if name == "val" else ~held_out
        return replace(self, rows=self.rows[chosen], split_name=name, training_rows=self.rows[~held_out])
