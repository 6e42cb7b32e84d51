"""copick's segmentations, each at <run>/Segmentations/<voxel size>_<user>_<session>_<name>.zarr."""

import math
import re
from collections.abc import Mapping
from typing import Any

from patchwell.labels.masks.layers import Layer
from patchwell.sources.layouts import copick_objects
from patchwell.sources.searching.discovery import Found
from patchwell.sources.source import Source

_FILE_NAME = re.compile(r"(?P<size>[0-9]+(\.[0-9]*)?)_[^_]+_[^_]+_(?P<name>.+?)(?P<multilabel>-multilabel)?\.zarr")
_SPACING_FOLDER = re.compile(r"VoxelSpacing([0-9]+(\.[0-9]*)?)")
# The names round it to three decimals.
_SIZE_TOLERANCE = 1e-3


def run_of(file: Found) -> str | None:
    """Name the run that a file is a segmentation of, if it is one."""
    if _FILE_NAME.fullmatch(file.name) and file.path.parent.name == "Segmentations":
        return file.path.parent.parent.name
    return None


def has_voxel_size_of(file: Found, image: Source) -> bool:
    """Tell whether a segmentation is at the voxel size of a tomogram's folder. It is if that folder names none."""
    folder = _SPACING_FOLDER.fullmatch(image.file.path.parent.name)
    return not folder or math.isclose(float(folder[1]), float(_parts(file)["size"]), abs_tol=_SIZE_TOLERANCE)


def layers(mask: Source, objects: Mapping[int, str]) -> list[Layer]:
    """Name a segmentation's class after its file. Those of a multilabel one are the project's `objects`."""
    parts = _parts(mask.file)
    if parts["multilabel"] and objects:
        return [Layer(mask, names=tuple(objects.items()))]
    return [Layer(mask, parts["name"])]


def configured_objects(file: Found) -> dict[int, str]:
    """Read the names by label from the configuration nearest above a segmentation's run. It may have any name."""
    return copick_objects(file.path.parents[3:6], _names_by_label)


def _names_by_label(objects: Any) -> dict[int, str]:
    return {int(entry["label"]): str(entry["name"]) for entry in objects if entry.get("label")}


def _parts(file: Found) -> re.Match[str]:
    parts = _FILE_NAME.fullmatch(file.name)
    assert parts
    return parts
