"""Keeping the items of a dataset that holds the pieces of an image apart.

The first release made an item of each photo in a slide's file, and of each file of an OME-TIFF. A dataset that has
such items keeps them, and so their ids, keys and folds.
"""

import re
from dataclasses import replace

from patchwell.formats.header import Header
from patchwell.formats.registry import format_suffix, naming
from patchwell.formats.tiff import series as tiff
from patchwell.formats.tiff.file_sets import plane_files_of
from patchwell.formats.zarr import image as zarr
from patchwell.sources.axes import Reading
from patchwell.sources.searching.discovery import Found
from patchwell.sources.stacks.joining import join_id

_SERIES_NAME = re.compile(r"/(series\d+)(?:/\d+)?$")
_WARNING = (
    "the dataset holds a slide's photos or an OME-TIFF's files as items of their own, so they stay; "
    "a new dataset would have one item for the whole image"
)


def files_stored_apart(file: Found, headers: list[Header], reading: Reading) -> set[str]:
    """Return the paths of all the files of these images if the dataset holds them in pieces, and else none."""
    if reading.level or not reading.stored_ids:
        return set()
    if names := {name for header in headers for name in plane_files_of(header)}:
        members = [Found(file.base, join_id(file.folder, name)) for name in names]
        return {member.relative for member in members} if _is_set_apart(members, reading) else set()
    return {file.relative} if _has_stored_photos(file, headers, reading) else set()


def read_apart(file: Found) -> list[Header]:
    """Describe all that one file holds, photos included, without a look at any other file."""
    with naming(file.path):
        headers = [zarr.image_header(file.path)] if file.path.is_dir() else tiff.read_all_series(file.path)
    return [replace(header, warnings=(*header.warnings, _WARNING)) for header in headers]


def _is_set_apart(members: list[Found], reading: Reading) -> bool:
    """An image that is stored whole goes by just one of its files, and is named after that."""
    stored = [member for member in members if member.relative in reading.stored_ids]
    if len(stored) == 1 and reading.axes:  # `axes` may have joined the files by their names.
        return not any(stored[0].id in item for item in reading.stored_ids[stored[0].relative])
    return len(stored) > 1


def _has_stored_photos(file: Found, headers: list[Header], reading: Reading) -> bool:
    stored = reading.stored_ids.get(file.relative)
    if not stored:
        return False
    if not headers:  # In zarr, a photo is a folder of its own.
        return file.path.is_dir()
    if format_suffix(file.name) not in tiff.SUFFIXES:
        return False
    stored_names = {match[1] for match in map(_SERIES_NAME.search, stored) if match}
    if stored_names <= {header.name for header in headers}:
        return False
    # A file that was rewritten with fewer series has no photos to account for the others.
    return len(read_apart(file)) > len(headers)
