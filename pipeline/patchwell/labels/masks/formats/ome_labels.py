"""The label images that an OME-Zarr image keeps in its `labels` folder."""

from collections.abc import Iterator
from typing import Any

from patchwell.formats.registry import naming
from patchwell.formats.zarr import image as zarr
from patchwell.fs.files import entries
from patchwell.fs.paths import Location
from patchwell.labels.masks.layers import Layer
from patchwell.sources.searching.discovery import Found
from patchwell.sources.source import Source

# The standard leaves open which property holds a value's name.
_NAME_PROPERTIES = ("class", "name", "label-name", "label", "class_name", "description")


def owner(file: Found) -> Location | None:
    """Return the image that a file is a label image of, if it is one."""
    folder = file.path.parent
    if folder.name == zarr.LABELS and file.path.is_dir() and zarr.is_image(folder.parent):
        return folder.parent
    return None


def within(image: Found) -> Iterator[Found]:
    """Yield the label images of a zarr image."""
    folder = image.path / zarr.LABELS
    if folder.is_dir():
        for name, is_folder in sorted(entries(folder).items()):
            if is_folder and zarr.is_image(folder / name):
                yield Found(image.base, f"{image.relative}/{zarr.LABELS}/{name}")


def value_names(file: Found) -> tuple[tuple[int, str], ...]:
    """Return the names that a label image gives its values."""
    with naming(file.path):
        properties = zarr.ome_attributes(file.path).get("image-label", {}).get("properties") or ()
        names = ((int(entry["label-value"]), _name(entry)) for entry in properties)
        return tuple((value, name) for value, name in names if value and name)


def _name(entry: Any) -> str:
    return next((entry[key].strip() for key in _NAME_PROPERTIES if isinstance(entry.get(key), str)), "")


def layers(mask: Source) -> list[Layer]:
    """Name a label image's classes by its metadata, or else after its folder."""
    names = value_names(mask.file)
    return [Layer(mask, names=names) if names else Layer(mask, mask.file.name)]
