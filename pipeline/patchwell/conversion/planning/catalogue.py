"""The finished parts that a run can use, whether or not they were published, found by the keys of their items."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from patchwell.core.arrays import Booleans, Integers
from patchwell.core.kinds import Kind
from patchwell.errors import DatasetError
from patchwell.fs import files
from patchwell.fs.failures import unless_passing
from patchwell.fs.paths import Location
from patchwell.store.locations import NOWHERE, ItemLocations, masks_in, read_part
from patchwell.store.parts.folders import damaged_parts, listed_parts
from patchwell.store.parts.image import Image
from patchwell.store.parts.layout import halvings
from patchwell.store.parts.pack import PACK_KEY
from patchwell.store.parts.part import Part


class Catalogue:
    """Finds stored arrays by their keys. Unfinished and damaged parts are left out, so that they are made anew.

    Args:
        root: The dataset's root.
        keys: The keys that will be asked for. A large item's part has its key in its name, so only those with these
            keys are opened. Every pack is opened.
        preferred: The names of the parts to take an item from if several hold it.
        pyramid: Whether images are to have levels. Those that are as wanted come before all others.
    """

    def __init__(self, root: Location, keys: Integers, preferred: Collection[str], *, pyramid: bool = False) -> None:
        self._root = root
        names = sorted(_candidates(root, keys), key=lambda name: name not in preferred)
        parts = list(filter(None, files.each(root, self._read_if_whole, names)))
        parts.sort(key=lambda part: needs_other_levels(part, pyramid))
        # In order of preference.
        self._parts = {part.name: part for part in parts}

    def prefer(self, names: Iterable[str]) -> None:
        """Add parts that were just finished, ahead of all others."""
        new_parts = {name: read_part(self._root, name) for name in names}
        self._parts = new_parts | self._parts

    def holds(self, kind: Kind, keys: Integers) -> Booleans:
        """Say for each of `Items.keys` whether a finished part holds an array that was made from that source."""
        if kind.holds_class_ids:
            return self.masks(keys, by_source=True).found
        return self.images(keys).found

    def images(self, keys: Integers) -> ItemLocations:
        """Find images or paired images."""
        images = {name: part for name, part in self._parts.items() if not part.storage.is_mask}
        return _find(images, [part.keys for part in images.values()], keys)

    def masks(self, keys: Integers, by_source: bool = False) -> ItemLocations:
        """Find masks. By its source's key, a mask is found whatever class ids it was stored with."""
        masks = {}
        for name, part in self._parts.items():
            mask = masks_in(part)
            if mask:
                masks[name] = mask
        return _find(masks, [mask.source_keys if by_source else mask.keys for mask in masks.values()], keys)

    def beside(self, masks: ItemLocations, keys: Integers) -> ItemLocations:
        """Find the images of these masks. One that isn't packed is taken from the part that holds its mask."""
        images = self.images(keys)
        number_by_name = {name: number for number, name in enumerate(images.names)}
        # NOWHERE is -1, so an item without a mask gets the last entry.
        renumbered = [number_by_name.get(name, NOWHERE) for name in masks.names] + [NOWHERE]
        shared_part = np.array(renumbered, np.int32)[masks.part]
        return replace(images, part=np.where(shared_part == NOWHERE, images.part, shared_part))

    def _read_if_whole(self, name: str) -> Part | None:
        with unless_passing(DatasetError):
            part = read_part(self._root, name)
            part.check()
            return part
        return None


def needs_other_levels(part: Part, pyramid: bool) -> bool:
    """Say whether a part has levels of its own although `pyramid` is off, or lacks those that it asks for."""
    if not isinstance(part, Image) or part.links:
        return False
    return bool(part.levels) != (pyramid and bool(halvings(part.geometry(0))))


def lacking_levels(catalogue: Catalogue, keys: Mapping[str, Integers]) -> list[Part]:
    """Return the stored images with these keys, by kind, that have yet to get their levels."""
    images = [catalogue.images(keys[kind]) for kind in keys if not Kind(kind).holds_class_ids]
    return [part for locations in images for part, _, _ in locations.by_part() if needs_other_levels(part, True)]


def _candidates(root: Location, keys: Integers) -> list[str]:
    """List the parts that may hold one of these keys, going by their names."""
    damaged = damaged_parts(root)
    key_by_name = {name: key for name, key in listed_parts(root) if name not in damaged}
    listed_keys = np.array(list(key_by_name.values()), np.uint64).view(np.int64)
    wanted = np.isin(listed_keys, np.append(keys, PACK_KEY))
    return [name for name, is_wanted in zip(key_by_name, wanted, strict=True) if is_wanted]


def _find(parts: dict[str, Part], columns: list[Integers], keys: Integers) -> ItemLocations:
    """For each key, find the first row of these parts that has it in its part's column."""
    lengths = [len(column) for column in columns]
    # A table of all rows of all parts. A last entry, which leads nowhere, stands in for every key that is absent.
    held_keys = np.concatenate([*columns, [0]])
    part_numbers = np.repeat(np.array([*range(len(parts)), NOWHERE], np.int32), [*lengths, 1])
    rows = np.concatenate([*map(np.arange, lengths), [0]]).astype(np.int32)
    absent = len(held_keys) - 1

    order = np.argsort(held_keys, kind="stable")
    nearest = order[np.minimum(np.searchsorted(held_keys[order], keys), absent)]
    entries = np.where(held_keys[nearest] == keys, nearest, absent)
    return ItemLocations(list(parts), part_numbers[entries], rows[entries], parts.__getitem__)
