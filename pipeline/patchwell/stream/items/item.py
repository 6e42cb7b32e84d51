"""One volume or image of a dataset."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arguments import Sides
from patchwell.core.arrays import Floats
from patchwell.core.kinds import Kind
from patchwell.core.messages import dimensions
from patchwell.core.space.points import Points, scores_in
from patchwell.report.figures.scenes import Scene
from patchwell.store.parts.pack import Pack
from patchwell.store.tables.label_vectors import Label
from patchwell.stream.drawing.scenes import labelled_voxel, radii_in_voxels
from patchwell.stream.items.base_item import BaseItem, frame_of
from patchwell.stream.items.item_reader import PreparedReader
from patchwell.stream.selecting.selection import Selection


class Item(BaseItem):
    """One volume or image of a dataset, with its annotations. Index or iterate a `Dataset` to get one.

    A volume's axes are (z, y, x), and an image's are (y, x). An item holds no voxels, so it is cheap to make, to keep
    and to pickle.

    Example:
        >>> item = pw.open("tomograms.zarr")["TS_01"]
        >>> item.shape, item.spacing
        ((200, 630, 630), (10.0, 10.0, 10.0))
        >>> corner = item.read(size=64)
    """

    _reader: PreparedReader

    def __init__(self, selection: Selection, row: int) -> None:
        super().__init__(PreparedReader(selection, row))
        self._version = selection.version
        self._row = row

    def __reduce__(self) -> tuple[type["Item"], tuple[Selection, int]]:
        return Item, (self._reader.selection, self._row)

    def __repr__(self) -> str:
        return f"<Item {self.id!r}: {dimensions(self.shape)}, stored as {self.dtype}>"

    @property
    def label(self) -> Label | None:
        """The item's class id, or its number to regress on. It is None if the item has no label.

        With `label_type="multi"` it is a float32 vector, with 0 or 1 for each of the dataset's `label_classes`. With
        several columns of numbers it is a vector of those. In both, NaN is a value that isn't known.
        """
        return self._version.label(self._row)

    @property
    def columns(self) -> dict[str, float | str]:
        """The item's values in the table's columns that `columns` kept. A gap is NaN, or "" in a column of text."""
        return {name: column.item(self._row) for name, column in self._version.item_columns.items()}

    @property
    def fold(self) -> int:
        """The fold in which the item is validated on, or -1 if it is always trained on."""
        return int(self._version.folds[self._row])

    @property
    def points(self) -> Points | None:
        """The item's points. It is None if the item has no pick list, and empty if its pick list is."""
        points = self._version.points(self._row)
        if points is None:
            return None
        frame = frame_of(self, self._version.classes, self._version.radii)
        return replace(points, scores=scores_in(points.columns), frame=frame)

    @property
    def unknown_classes(self) -> tuple[str, ...]:
        """The classes that nobody looked for in this item, though other items have a mask or a pick list for them.

        An empty mask or list for a class means that the item has none of it, so such a class isn't among these.
        """
        version = self._version
        class_ids = np.union1d(*(version.unknown_classes(kind, self._row) for kind in (Kind.MASK, Kind.POINTS)))
        return tuple(version.classes[class_id] for class_id in class_ids.tolist())

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that the voxels are stored in. `read` gives float32 whatever this is."""
        part, _ = self._reader.image
        return part.storage.dtype

    @property
    def error(self) -> float:
        """How much was lost by storing the item in a smaller type. It is 0.0 if the stored values are exact.

        It is the rms error, divided by the std of the values between the 0.1 and 99.9 percentiles.
        """
        part, row = self._reader.image
        return float(part.errors[row])

    @property
    def zarr_path(self) -> str:
        """The path of the item's OME-Zarr image, or of the pack that holds it, for other zarr readers.

        In both, a voxel's value is the stored number times `scale`, plus `offset`. With `copy=False`, neither holds
        any voxels.
        """
        part, _ = self._reader.image
        return str(part.folder)

    @property
    def zarr_row(self) -> int | None:
        """The item's row in its pack, or None if it has an image of its own."""
        part, row = self._reader.image
        return row if isinstance(part, Pack) else None

    @property
    def scale(self) -> Floats:
        """For each channel, what a stored number is multiplied by to give its value."""
        part, row = self._reader.image
        return np.array(part.encoding.scale[row])

    @property
    def offset(self) -> Floats:
        """For each channel, what is added after `scale` has been applied."""
        part, row = self._reader.image
        return np.array(part.encoding.offset[row])

    def read_mask(self, origin: Sides | None = None, size: Sides | None = None) -> NDArray[np.signedinteger[Any]]:
        """Read a box of the item's mask.

        Args:
            origin: The box's first voxel. The default is the item's first voxel.
            size: The box's size. By default it reaches to the item's last voxel.

        Returns:
            The int32 class ids, without a channel axis. Whatever lies outside the item is 0, and whatever nobody
            annotated is -1. With `mask_type="instances"`, they are the int64 ids of the item's objects.

        Raises:
            OptionError: The item has no mask, or `origin` or `size` doesn't suit its axes.
            DatasetError: The mask is damaged or out of reach.

        Example:
            >>> voxels_by_class = np.bincount(item.read_mask().ravel())
        """
        ids: NDArray[np.signedinteger[Any]] = self._read_array(Kind.MASK, origin, size)[0]
        return ids

    def _read_class_ids(self, origin: Sides | None = None, size: Sides | None = None) -> NDArray[np.int32]:
        """Read the mask's class ids, also where it holds instances."""
        class_ids = self._reader.selection.reader.class_ids(*self._reader.location(Kind.MASK), self._box(origin, size))
        on_own_axes: NDArray[np.int32] = self._on_own_axes(class_ids[np.newaxis])[0]
        return on_own_axes

    def read_paired(self, origin: Sides | None = None, size: Sides | None = None) -> NDArray[np.float32]:
        """Read a box of the item's paired image, in the units of its source.

        Args:
            origin: The box's first voxel. The default is the item's first voxel.
            size: The box's size. By default it reaches to the item's last voxel.

        Returns:
            A float32 array of (channels, *size). Whatever lies outside the item is 0.

        Raises:
            OptionError: The item has no paired image, or `origin` or `size` doesn't suit its axes.
            DatasetError: The paired image is damaged or out of reach.

        Example:
            >>> noise = item.read() - item.read_paired()
        """
        return self._read_array(Kind.PAIRED, origin, size)

    def to_dask(self, chunks: Any = "auto") -> Any:
        """Return the item as a lazy Dask array, in the source's units.

        Args:
            chunks: The array's chunks, in any form that Dask takes. The channel axis comes first.

        Returns:
            A float32 `dask.array.Array` of (channels, *shape).

        Raises:
            OptionError: `chunks` doesn't suit the item's shape.

        Example:
            >>> projection = item.to_dask().max(axis=1).compute()
        """
        from patchwell.stream.items.dask_array import lazy_array

        part, _ = self._reader.image
        # Every task may be pickled, and needs no other item.
        alone = Item(self._reader.alone(), self._row)
        return lazy_array(
            alone.read,
            shape=(self.channels, *self.shape),
            stored_chunk=(self.channels, *part.storage.chunk[-len(self.shape) :]),
            chunks=chunks,
            name=f"patchwell-{self._version.name}-{self._row}",
        )

    def _read_array(self, kind: Kind, origin: Sides | None, size: Sides | None) -> NDArray[Any]:
        return self._on_own_axes(self._reader.array(kind, self._box(origin, size)))

    def _scene(self) -> Scene:
        version = self._version
        plain = super()._scene()

        caption = plain.caption
        label = version.label_name(self._row)
        if label is not None:
            caption += f", label {label}"

        paired = None
        if location := version.paired.at(self._row):
            part, _ = location
            paired = replace(plain, channels=part.storage.channels, read=self.read_paired)

        return replace(
            plain,
            caption=caption,
            classes=version.classes,
            read_mask=self._read_class_ids if version.masks.at(self._row) else None,
            labelled=labelled_voxel(self._reader.selection, self._row),
            points=self.points,
            radii=radii_in_voxels(version, self._reader.geometry.spacing),
            paired=paired,
        )
