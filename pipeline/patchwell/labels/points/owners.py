"""Finding the items that a list of points is for, from its path."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from patchwell.core.lazy import lazy_property
from patchwell.core.messages import some
from patchwell.errors import SourceError
from patchwell.fs.paths import Location
from patchwell.labels.matching.names import ItemNames, folded
from patchwell.labels.matching.reconstructions import tomogram_of, undecorated

_NUMBER = re.compile("[0-9]+")
PICKS_ENDING = re.compile(
    r"(?i)[-_. ](points|picks|particles|positions|coords|coordinates|centers|centres|spots|autopick|manualpick)$"
)


@dataclass(frozen=True)
class PathMeaning:
    """The items and the class that a file's path names."""

    items: list[str]
    class_name: str | None


def is_named_after(relative: Path, names: ItemNames) -> bool:
    """Tell whether a file, or a folder that it lies in, has the name of one of these items."""
    folders = [folder.name for folder in relative.parents[:-1]]
    return any(names.matches(name) for name in (relative.stem, PICKS_ENDING.sub("", relative.stem), *folders))


class Owners:
    """Looks up the items that paths name. A list is for every reconstruction of its tomogram."""

    def __init__(self, ids: Collection[str]) -> None:
        self.names = ItemNames(ids)
        self._ids = ids

    @lazy_property
    def by_tomogram(self) -> dict[str, list[str]]:
        """The items that are reconstructions of each tomogram."""
        by_tomogram = defaultdict(list)
        for item in self._ids:
            by_tomogram[tomogram_of(item)].append(item)
        return by_tomogram

    def meaning_of_path(self, file: Location, relative: Path) -> PathMeaning:
        """Read a path as `<item>`, `<class>/<item>`, `<item>/<class>` or `<class>/<anything>`."""
        path = relative.with_suffix("").as_posix()
        for name in (path, PICKS_ENDING.sub("", path)):
            items = self.names.matches(name)
            if not items:
                continue
            require_one_tomogram(items, name, file)
            matched_part = items[0] if folded(name).endswith(folded(items[0])) else tomogram_of(items[0])
            folders_above = name.split("/")[: -len(matched_part.split("/"))]
            if folders_above and not self.names.matches(folders_above[-1]):
                return PathMeaning(items, class_name=folders_above[-1])
            return PathMeaning(items, class_name=None)

        # Only a whole name will do, since a folder that an item merely lies in holds other items' picks too.
        items = self.items_of_folder(relative)
        if items:
            require_one_tomogram(items, relative.parent.as_posix(), file)
            return PathMeaning(items, class_name=relative.stem)
        return PathMeaning([], class_name=relative.parent.name or None)

    def items_of_folder(self, relative: Path) -> list[str]:
        """Return the items that the nearest folder names as a whole, as in `<run>/Annotations/100/ribosome.ndjson`."""
        for folder in relative.parents[:-1]:
            name = folder.as_posix()
            items = self.names.by_ending(name) or self.names.by_series(name, decorated_only=True)
            if items:
                return items
        return []

    def is_for_an_absent_item(self, path: str) -> bool:
        """Tell whether a part of a path is named like the items but for its number, as TS_9 is beside TS_1 and TS_2."""
        for part in path.split("/"):
            pattern, numbers = _numbered(part)
            known = self._numbers_by_pattern.get(pattern)
            if known and numbers not in known and any(map(str.isalpha, pattern)):
                return True
        return False

    def with_other_reconstructions(self, owners: list[str]) -> list[str]:
        """Add the other reconstructions of these items' tomograms, which may be using their picks."""
        tomograms = sorted(set(map(tomogram_of, owners)))
        return [item for tomogram in tomograms for item in self.by_tomogram[tomogram]]

    @lazy_property
    def _numbers_by_pattern(self) -> dict[str, set[tuple[str, ...]]]:
        by_pattern = defaultdict(set)
        for tomogram in self.by_tomogram:
            for pattern, numbers in map(_numbered, tomogram.split("/")):
                by_pattern[pattern].add(numbers)
        return by_pattern


def _numbered(name: str) -> tuple[str, tuple[str, ...]]:
    """Split a name into what it has besides numbers, and its numbers without leading zeros."""
    name = folded(undecorated(name))
    return _NUMBER.sub("0", name), tuple(number.lstrip("0") for number in _NUMBER.findall(name))


def require_one_tomogram(items: list[str], name: str, file: Location) -> None:
    """Raise `SourceError` if the items that a name fits are of several tomograms."""
    if len(items) > 1 and len(set(map(tomogram_of, items))) > 1:
        raise SourceError(f"{file}: {name!r} could be any of {some(items)}; use the whole id, or `include`")
