"""`patchwell report`: gives the page its pictures, which are drawn from items and patches as users get them."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.core.kinds import Kind
from patchwell.core.messages import LOGGER, muted, shown
from patchwell.errors import OptionError
from patchwell.fs.paths import StrPath, located
from patchwell.reader.cache import cache_for
from patchwell.reader.voxel_reader import VoxelReader
from patchwell.report.figures.drawing import Figure, figures_of
from patchwell.report.finding import Finding
from patchwell.report.page import ExamplePatches, write_page
from patchwell.store.versions import Version
from patchwell.stream.dataset import Dataset
from patchwell.stream.drawing.scenes import radii_in_voxels
from patchwell.stream.items.base_item import figure_of, scene_of
from patchwell.stream.patches import figures_of_samples
from patchwell.stream.selecting.selection import Selection

# A patch with more values than this is cut down to the side below, so that the report's memory stays small.
_MOST_PATCH_VALUES = 2**24
_REDUCED_SIDE = 128


def write_report(dataset_path: StrPath, output: StrPath | None) -> tuple[Path, list[Finding]]:
    """Check a dataset and write its report as one HTML file.

    Args:
        dataset_path: The dataset's folder or URL.
        output: The file to write. The default is the dataset's name with `.html`, in the working folder.

    Returns:
        The file that was written, and the findings in it.

    Raises:
        DatasetError: There is no dataset, its tables can't be read, or the file can't be written.
        OptionError: `output` is no local HTML file, or lies inside the dataset.
    """
    version = Version(located(dataset_path).resolve())
    # A report reads each voxel about once, so mapping files would gain nothing.
    reader = VoxelReader(max_mapped=0, cache=cache_for(version.root, None, None))
    return write_page(version, reader, _DatasetPictures(version, reader), output)


class _DatasetPictures:
    """The page's `Pictures`, for a whole dataset."""

    def __init__(self, version: Version, reader: VoxelReader) -> None:
        self._version = version
        self._dataset = Dataset(Selection(version, reader, np.arange(version.size)))

    def item(self, row: int, side: int) -> Figure:
        return figure_of(self._dataset[row], side)

    def slabs(self, row: int, side: int, thickness: int) -> Figure:
        return figures_of([scene_of(self._dataset[row]).in_slabs(thickness)], side)[0]

    def radii(self, row: int) -> Floats:
        part, row_in_part = self._version.images[row]
        return radii_in_voxels(self._version, part.geometry(row_in_part).spacing)

    def patches(self, count: int, side: int) -> ExamplePatches:
        """Draw samples from the call that a trainer would most likely make."""
        version = self._version
        by_class = _class_arguments(version)
        is_labelled_image = len(version.grid.size) == 2 and version.has(Kind.LABELS)
        takes_whole_items = is_labelled_image and not by_class and not version.items_with(Kind.MASK).any()
        method = self._dataset.images if takes_whole_items else self._dataset.patches

        size: dict[str, Any] = {}
        if not takes_whole_items and math.prod(version.grid.size) * version.channels > _MOST_PATCH_VALUES:
            size["size"] = tuple(min(length, _REDUCED_SIDE) for length in version.grid.size)
        arguments = {**size, **by_class, "augment": True}
        # Warnings about these patches are for whoever trains on them. The report has findings of its own.
        with muted(LOGGER.name):
            try:
                patches = method(**arguments)
            except OptionError:
                # Some items lack the voxel size that a radius needs, or every point lies outside its item.
                arguments = {**size, "augment": True}
                patches = method(**arguments)

        written = ", ".join(f"{name}={shown(value)}" for name, value in arguments.items())
        return ExamplePatches(f"dataset.{method.__name__}({written})", figures_of_samples(patches, count, side))


def _class_arguments(version: Version) -> dict[str, Any]:
    """Choose the `target` and the `sampler` that show a dataset's points or masks. They are empty if it has neither."""
    has_points = version.has(Kind.POINTS) and version.all_points.row_count > 0
    has_masks = version.items_with(Kind.MASK).any()
    arguments = {}
    if has_points and not has_masks:
        arguments["target"] = "sphere" if _every_point_has_a_radius(version) else "points"
    if has_points or version.index.mask_cells.row_count > 0:
        arguments["sampler"] = "balanced"
    return arguments


def _every_point_has_a_radius(version: Version) -> bool:
    """Go by the voxel size of the first item that has points."""
    points = version.all_points
    part, row_in_part = version.images[int(points.owners[0])]
    radii = radii_in_voxels(version, part.geometry(row_in_part).spacing)
    return bool(radii[points.classes].all())
