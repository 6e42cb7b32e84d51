"""Items and samples as scenes to draw."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats
from patchwell.core.messages import dimensions
from patchwell.core.space.points import Points
from patchwell.core.units import VOXEL, Length, Spacing, convert
from patchwell.errors import OptionError
from patchwell.report.figures.scenes import Scene, fullest_voxel
from patchwell.store.tables.patch_index import cell_box
from patchwell.store.versions import Version
from patchwell.stream.augmentation.user_transform import Sample
from patchwell.stream.loading.patch_loader import PatchLoader
from patchwell.stream.selecting.selection import Selection
from patchwell.stream.targets.masks import Instances, ObjectShapes, Regions
from patchwell.stream.targets.paired import PairedImages
from patchwell.stream.targets.points import PointLists
from patchwell.stream.targets.target import Target

# A heatmap's height at the radius, which is two sigmas.
_AT_THE_RADIUS = math.exp(-2)


def radii_in_voxels(version: Version, spacing: Spacing | None) -> Floats:
    """The dataset's radii by class id and axis. They are 0 where a radius or the voxel size is unknown."""
    radii = np.zeros((len(version.classes), len(version.grid.size)))
    for number, name in enumerate(version.classes):
        if name not in version.radii:
            continue
        length = Length.parse(version.radii[name])
        if length.unit == VOXEL:
            radii[number] = length.size
        elif spacing and spacing.unit:
            radii[number] = np.divide(convert(length.size, length.unit, spacing.unit), spacing.sizes)
    return radii


def labelled_voxel(selection: Selection, row: int) -> list[int] | None:
    """A voxel of the rarest class in an item's mask. It is found through the index, however small the class is."""
    cells, classes, counts = selection.version.index.mask_cells[row]
    if not len(cells):
        return None
    totals = np.bincount(classes, counts)
    best = np.lexsort([-counts, totals[classes]])[0]
    mask, mask_row = selection.version.masks[row]
    box = cell_box(mask, mask_row, cells[best])
    voxel = fullest_voxel(selection.reader.class_ids(mask, mask_row, box) == classes[best])
    if not voxel:
        return None
    return list(np.add(voxel, box.start)[-selection.ndim :].tolist())


def sample_scene(loader: PatchLoader, sample: Sample, item: int, origin: Sequence[int]) -> Scene:
    """A sample with its target. `item` and `origin` are given, since a transform may have dropped the sample's own."""
    version = loader.selection.version
    ndim = loader.selection.sample_ndim
    row = int(loader.selection.rows[item])
    image = _channels_first(loader, sample["image"])
    context = loader.selection.context
    if context and len(image) % (2 * context + 1) == 0:
        image = image[context :: 2 * context + 1]
    if image.ndim != ndim + 1:
        raise OptionError(f"`transform` gives an image of {dimensions(image.shape)}, which can't be drawn as {ndim}D")

    caption = f"{version.ids[row]} at {tuple(origin)}"
    label = version.label_name(row)
    if label is not None:
        caption += f", label {label}"
    scene = replace(Scene.of_array(caption, image, _voxel_size(loader, item)), classes=loader.preprocessing.classes)
    for key, target in loader.targets.by_key.items():
        if key in sample:
            values = sample[key][0] if loader.targets.has_levels else sample[key]
            scene = _with_target(scene, loader, target, np.asarray(values))
    return scene


def _voxel_size(loader: PatchLoader, item: int) -> tuple[float, ...] | None:
    orienting = loader.augmenter.orienting
    if orienting and set(orienting.orientation.turns) - {"z"}:  # The axes may have been swapped.
        return None
    selection = loader.selection
    part, row = selection.version.images[int(selection.rows[item])]
    spacing = part.geometry(row).spacing
    if not spacing:
        return None
    steps = selection.respacing.steps[item] if selection.respacing else 1
    return tuple(np.multiply(spacing.sizes, steps)[-selection.sample_ndim :].tolist())


def _with_target(scene: Scene, loader: PatchLoader, maker: Target, target: NDArray[Any]) -> Scene:
    if isinstance(maker, PointLists):
        rows = target[target[:, -1] > 0]
        return replace(scene, points=Points(rows[:, :-1].astype(np.float64), rows[:, -1].astype(np.int32)))

    target = _channels_first(loader, target)
    if target.shape[-len(scene.shape) :] != scene.shape:
        return scene
    target = target.reshape(-1, *scene.shape)
    if isinstance(maker, PairedImages):
        return replace(scene, paired=Scene.of_array("", target, scene.spacing))
    if isinstance(maker, Regions) and maker.by_name:
        scene = replace(scene, classes=(*scene.classes[:1], *maker.by_name))
        # The last of several regions is drawn, since inner ones are usually listed after those that hold them.
        return scene.with_mask(np.where(target.any(axis=0), len(target) - target[::-1].argmax(axis=0), 0))
    if maker.channel_classes is not None:
        return scene.with_mask(np.where(target.max(axis=0) >= _AT_THE_RADIUS, target.argmax(axis=0) + 1, 0))
    if isinstance(maker, ObjectShapes | Instances):
        return scene.with_mask((target[0] > 0).astype(np.int32))
    if len(target) > 1:  # A transform has made one-hot channels of the class ids.
        return scene.with_mask(target.argmax(axis=0))
    return scene.with_mask(np.maximum(target[0].round(), 0).astype(np.int32) * (target[0] < len(scene.classes)))


def _channels_first(loader: PatchLoader, value: Any) -> NDArray[Any]:
    array = np.asarray(value)
    if loader.channels_last and array.ndim > loader.selection.sample_ndim:
        return np.moveaxis(array, -1, 0)
    return array
