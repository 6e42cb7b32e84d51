"""The one interface through which an item is read, whether it is prepared or still a raw file.

Predicting, exporting and drawing are written against `ItemReader`. `PreparedReader` implements it for the items of a
dataset, and `inference.source_reader.SourceReader` for raw files.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.kinds import Kind
from patchwell.core.lazy import lazy_property
from patchwell.core.messages import as_typed
from patchwell.core.space.geometry import Box, Geometry
from patchwell.core.space.grid import Grid
from patchwell.core.space.placement import HeaderTerms, Placement
from patchwell.core.space.transform import SourceGrid, Transform
from patchwell.core.statistics import Stats
from patchwell.errors import OptionError
from patchwell.fs.paths import is_local
from patchwell.store.parts.part import CoarserLevel
from patchwell.store.tables.mask_traits import MaskFlag
from patchwell.stream.normalisation.normaliser import Normaliser, Place
from patchwell.stream.normalisation.options import normaliser_for
from patchwell.stream.preprocessing import SHAPING, Preprocessing, preprocessing_of
from patchwell.stream.selecting.patch_index import image_foreground
from patchwell.stream.selecting.selection import Selection


class ItemReader(ABC):
    """An item's geometry, statistics and voxels.

    Boxes are (z, y, x) and arrays are (c, z, y, x), also for an image, which is one plane deep. A box may reach
    beyond the item, and what lies outside is 0.
    """

    @property
    @abstractmethod
    def id(self) -> str:
        """The item's id."""

    @property
    @abstractmethod
    def file(self) -> str:
        """The path of its file below the source folder."""

    @property
    @abstractmethod
    def geometry(self) -> Geometry:
        """Its shape, channels and spacing, after any resampling."""

    @property
    @abstractmethod
    def channel_names(self) -> tuple[str, ...] | None:
        """A name for each channel, if its files gave them."""

    @property
    @abstractmethod
    def source_grid(self) -> SourceGrid:
        """The grid that it has in its file, and the way there."""

    @property
    def source_shape(self) -> tuple[int, ...]:
        """The shape that it has in its file."""
        return self.source_grid.extent[-self.geometry.ndim :]

    @property
    def to_source(self) -> Transform:
        """The map from its voxels to its file's. It may swap, mirror and shear, as well as scale."""
        return self.source_grid.to_source

    @property
    @abstractmethod
    def to_world(self) -> Transform | None:
        """The map from its voxels to millimetres in the world, if its file gives one."""

    @property
    @abstractmethod
    def header_terms(self) -> HeaderTerms | None:
        """What else its file's header says of where it lies."""

    @property
    def placement(self) -> Placement:
        """All that a written file needs in order to overlay the item's own."""
        return Placement(self.to_source, self.to_world, self.header_terms)

    @property
    @abstractmethod
    def stats(self) -> Stats:
        """The statistics of its values, after any clipping."""

    @abstractmethod
    def values(self, box: Box) -> NDArray[np.float32]:
        """Read a box in the source's units."""

    @abstractmethod
    def normalised(self, box: Box, normaliser: Normaliser) -> NDArray[np.float32]:
        """Read a box as a training patch would have it. NaN and infinity become 0."""

    @abstractmethod
    def foreground(self, grid: Grid) -> NDArray[np.float32]:
        """Return the fraction of each patch that is foreground, in the order of the grid's origins."""

    @abstractmethod
    def preprocessing(self, like: Preprocessing | None) -> Preprocessing:
        """Return `like`, or the item's own preprocessing if that is None.

        Raises:
            OptionError: The item's voxels weren't shaped as `like` says.
        """

    def inside(self, box: Box) -> Box | None:
        """Return the part of a box that lies in the item, or None if no part does."""
        return box.overlap(self.geometry.whole)


class PreparedReader(ItemReader):
    """Reads one item of a dataset.

    Attributes:
        selection: The items that it was chosen from. Normalising by the dataset uses their statistics.
        row: Its row in the selection's version.
    """

    def __init__(self, selection: Selection, row: int) -> None:
        self.selection = selection
        self.row = row

    @property
    def id(self) -> str:
        return self.selection.version.ids[self.row]

    @property
    def file(self) -> str:
        return self.selection.version.files[self.row]

    @lazy_property
    def image(self) -> Place:
        """The part that holds the item's image, and its row there."""
        return self.selection.version.images[self.row]

    @lazy_property
    def geometry(self) -> Geometry:
        part, row = self.image
        return part.geometry(row)

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        return self.selection.version.channel_names.of_item(self.id)

    @property
    def source_grid(self) -> SourceGrid:
        part, row = self.image
        return part.source_grid(row)

    @property
    def to_world(self) -> Transform | None:
        part, row = self.image
        return part.to_world(row)

    @property
    def header_terms(self) -> HeaderTerms | None:
        part, row = self.image
        return part.header_terms(row)

    @lazy_property
    def stats(self) -> Stats:
        return self.selection.version.stats(np.array([self.row]))

    @property
    def is_read_in_place(self) -> bool:
        """Whether a box of its image is read with nothing to fetch or to decode."""
        part, _ = self.image
        return part.storage.compression == "none" and is_local(part.folder) and not part.links

    def location(self, kind: Kind) -> Place:
        """Return the part and row of the item's image, mask or paired image. Raises `OptionError` if it has none."""
        if kind is Kind.IMAGE:
            return self.image
        version = self.selection.version
        locations = {Kind.MASK: version.masks, Kind.PAIRED: version.paired}[kind]
        location = locations.at(self.row)
        if location is None:
            cure = f"prepare the dataset with {as_typed(kind.option)}"
            if version.has(kind):
                cure = f"others have one, so give it one in {as_typed(kind.option)}, or leave it out"
            raise OptionError(f"{version.root}: {self.id} has no {kind.noun}; {cure}")
        return location

    def values(self, box: Box) -> NDArray[np.float32]:
        return self.selection.reader.values(*self.image, box)

    @property
    def holds_instances(self) -> bool:
        """Whether the item's mask numbers objects."""
        return bool(self.selection.version.mask_traits.flags[self.row] & MaskFlag.INSTANCES.value)

    def array(self, kind: Kind, box: Box) -> NDArray[Any]:
        """Read a box of the item's image, mask or paired image. A mask gives one channel, as `Item.read_mask` does."""
        part, row = self.location(kind)
        table = part.code_table(row)
        if table and self.holds_instances:
            return table.instance_ids.take(self.selection.reader.codes(part, row, box), mode="clip")[np.newaxis]
        if kind.holds_class_ids:
            return self.selection.reader.class_ids(part, row, box)[np.newaxis]
        return self.selection.reader.values(part, row, box)

    def normalised(self, box: Box, normaliser: Normaliser, level: CoarserLevel | None = None) -> NDArray[np.float32]:
        """As `ItemReader.normalised`. With one of the image's levels, the box is of that level's voxels."""
        part, row = self.image
        channels = self.geometry.channels * normaliser.windows
        values = np.zeros((channels, *box.shape), np.float32)
        coefficients = normaliser.coefficients(self.image)
        self.selection.reader.read_box(level.part if level else part, row, coefficients, box, values, normaliser.bounds)
        normaliser.finish(values, self.image)
        if not part.all_finite[row]:
            np.copyto(values, 0, where=~np.isfinite(values))
        return values

    def foreground(self, grid: Grid) -> NDArray[np.float32]:
        return image_foreground(self.selection.version, self.row, grid)

    def preprocessing(self, like: Preprocessing | None) -> Preprocessing:
        version = self.selection.version
        default = normaliser_for(self.selection, "auto", percentiles=None, windows=None)
        own = preprocessing_of(self.selection, version.grid.size, default)
        if like is None:
            return own
        wanted = _shaping_of(like)
        for name, value in _shaping_of(own).items():
            if value != wanted[name]:
                raise OptionError(
                    f"{version.root}: it has {name}={value}, and `like` has {name}={wanted[name]}; "
                    "`scan` treats the raw files alike"
                )
        return like

    def alone(self) -> Selection:
        """Return a selection of only this item, which is small to pickle."""
        return Selection(self.selection.version, self.selection.reader, np.array([self.row]))


def _shaping_of(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the settings that are fixed once an item is stored."""
    options = {name: preprocessing.reading.get(name) for name in SHAPING}
    options["interpolation"] = options["interpolation"] or "linear"
    return {"ndim": preprocessing.ndim, "channels": preprocessing.channels, **options}
