"""Parts that hold all that is known of their items but the voxels, which stay in the sources."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from patchwell.core.quantiles import Quantiles
from patchwell.fs.paths import Location
from patchwell.store.links.table import Links, write_links
from patchwell.store.parts.folders import RECORD, new_part
from patchwell.store.parts.image import Image, WrittenVoxels
from patchwell.store.parts.item_record import ItemRecords
from patchwell.store.parts.pack import PACK_KEY, Pack, PackFields
from patchwell.store.parts.part import array_attributes, finish_part, links_folder
from patchwell.store.parts.storage import Storage
from patchwell.store.records import write_group
from patchwell.store.tables.ragged import Columns

LINKED_PACK = "linked pack"


class LinkedImage(Image):
    """One large item. Its mask is stored as any image's is, and its `levels` are those of its source."""

    links: Links

    def __init__(self, name: str, folder: Location, record: dict[str, Any], level: int = 0) -> None:
        self.links = Links(links_folder(folder, level))
        super().__init__(name, folder, record, level)

    def _check_array(self) -> None:
        """The source isn't looked at. A run finds a changed one by its key, and a lost mount is no damage."""
        self.links.columns()

    def check_voxels(self, report_progress: Callable[[int], None] = lambda _: None) -> None:
        self.links.check_voxels(report_progress)
        super().check_voxels(report_progress)

    def _share_voxels(self, folder: Location) -> WrittenVoxels:
        array = replace(self._array, folder=folder)
        return WrittenVoxels(array, shards=(), links=self.links.columns())


class LinkedPack(Pack):
    """Many small items."""

    links: Links

    def __init__(self, name: str, folder: Location, record: dict[str, Any]) -> None:
        self.links = Links(links_folder(folder, 0))
        super().__init__(name, folder, record)

    def _check_array(self) -> None:
        self.links.columns()

    def check_voxels(self, report_progress: Callable[[int], None] = lambda _: None) -> None:
        self.links.check_voxels(report_progress)


class LinkedPackWriter:
    """Writes the records of items into a new linked pack.

    Args:
        root: The dataset's folder.
        storage: The items' type and channels.
        capacity: The most items that may be added.
    """

    def __init__(self, root: Location, storage: Storage, capacity: int) -> None:
        self._folder = new_part(root, "pack", PACK_KEY)
        self._storage = storage
        self._fields = PackFields(capacity)

    def add(self, records: ItemRecords) -> None:
        """Add some items."""
        self._fields.add(records)

    def finish(self, links: Columns, quantiles: Sequence[Quantiles] = ()) -> str:
        """Write the pack, given the links of its items in their order, and return its name."""
        write_group(self._folder)
        self._fields.write(self._folder / RECORD, {})
        write_group(links_folder(self._folder, 0).parent)
        write_links(links_folder(self._folder, 0), links)
        record = {"kind": LINKED_PACK, **array_attributes(self._storage, []), "has_quantiles": bool(quantiles)}
        finish_part(self._folder, record | self._fields.attributes(), quantiles)
        return self._folder.name
