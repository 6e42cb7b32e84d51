"""The folders of a dataset's parts: naming them, listing them and marking the damaged ones."""

import re
from collections.abc import Iterator

from patchwell.errors import DatasetError
from patchwell.fs import files
from patchwell.fs.paths import Location
from patchwell.store.records import METADATA, write_group

PARTS = "parts"
RECORD = "record"
DAMAGED = "damaged"
_NAME = re.compile(r"[A-Za-z0-9_]*-(?P<key>[0-9a-f]{16})-[0-9a-f]{8}")
_LONGEST_LABEL = 40


def new_part(root: Location, label: str, key: int) -> Location:
    """Name a folder that no other run writes to. The label helps people, and the key lets a run find it by name."""
    safe_label = re.sub("[^A-Za-z0-9]+", "_", label)[-_LONGEST_LABEL:]
    return root / PARTS / f"{safe_label}-{key:016x}-{files.unique_suffix()}"


def part_path(root: Location, name: str) -> Location:
    """Return the folder of a part. Raises `DatasetError` for a name that no part can have."""
    if not _NAME.fullmatch(name):
        raise DatasetError(f"{root}: it is damaged ({name!r} is not the name of a part)")
    return root / PARTS / name


def listed_parts(root: Location) -> Iterator[tuple[str, int]]:
    """Yield the name and the key of every part, finished or not."""
    for name in files.children(root / PARTS):
        match = _NAME.fullmatch(name)
        if match:
            yield name, int(match["key"], 16)


def finished_parts(root: Location) -> list[str]:
    """Return the sorted names of the parts that have a record."""
    return sorted(filter(_NAME.fullmatch, files.children_holding(root / PARTS, f"{RECORD}/{METADATA}")))


def unfinished_parts(root: Location) -> set[str]:
    """Return the names of the parts that have no record."""
    return {name for name, _ in listed_parts(root)} - set(finished_parts(root))


def damaged_parts(root: Location) -> set[str]:
    """Return the names of the parts that are marked as not to be used again."""
    return set(filter(_NAME.fullmatch, files.children(root / DAMAGED)))


def mark_part(root: Location, name: str, *, damaged: bool) -> None:
    """Mark a part as damaged, or take that mark away."""
    if damaged:
        write_group(root / DAMAGED)
        write_group(root / DAMAGED / name)
    else:
        files.remove(root / DAMAGED / name)
