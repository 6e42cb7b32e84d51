"""COCO's JSON, with polygons and with runs. pycocotools fills the polygons, so each pixel is as its tools have it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from patchwell.core.arrays import Booleans, Floats
from patchwell.core.messages import dimensions
from patchwell.formats.header import UnreadableError
from patchwell.labels.masks.formats.collecting import Collector, check_flat
from patchwell.labels.masks.formats.drawing import Integers, Runs, Shape, Window, points_of
from patchwell.sources.source import Source

_BACKGROUND_NAMES = ("_background_", "__background__")
# pycocotools numbers pixels in 32 bits, and holds 40 bytes for each pixel of an outline.
_MOST_PIXELS = 2**31 - 1
_LONGEST_OUTLINE = 2_000_000
# A count is written in groups of five bits, the lowest first. A sixth bit says that another group follows.
_FIRST_CHARACTER = 48
_GROUP_BITS = 5
_SIGN_BIT = 16
_MORE_BIT = 32
_MOST_GROUPS = 12


def recognises(content: Any) -> bool:
    """Tell whether parsed JSON is of this format."""
    return isinstance(content, dict) and "images" in content and "annotations" in content


def read(content: Any, collector: Collector) -> None:
    """Draw the annotations of each listed image. One that has none is all background."""
    with collector.reading():
        categories = sorted(content["categories"], key=lambda category: category["id"])
        class_names = {category["id"]: str(category["name"]).strip() for category in categories}
        entries = list(content["images"])
        annotations = list(content["annotations"])
    images = _images_by_id(entries, collector)
    listed = tuple(name for name in class_names.values() if name not in _BACKGROUND_NAMES)
    for listed_image in filter(None, images.values()):
        collector.list_classes(listed_image, listed)

    boxes_only = 0
    for position, annotation in enumerate(annotations, 1):
        with collector.reading(f"annotation number {position}"):
            where = f"annotation {annotation['id']}" if "id" in annotation else f"annotation number {position}"
            if annotation["image_id"] not in images:
                raise UnreadableError(f"its image_id {annotation['image_id']!r} is not among the `images`")
            image = images[annotation["image_id"]]
        if image is None:
            continue
        with collector.reading(where, image):
            if "segments_info" in annotation:
                raise UnreadableError("it is panoptic, so its masks are the PNG files; give those as `masks`")
            name = class_names.get(annotation["category_id"])
            if name is None:
                raise UnreadableError(f"its category_id {annotation['category_id']!r} is not among the `categories`")
            segmentation = annotation.get("segmentation")
            # Tools for detection also write [[]], or a box's two corners.
            shapes = _shapes(segmentation, image) if segmentation else []
            boxes_only += not shapes
            if name not in _BACKGROUND_NAMES:
                for shape in shapes:
                    if isinstance(shape, _Outline):
                        _warn_if_misplaced(shape, image, collector)
                    collector.draw(image, name, shape, part_of=position)
    if boxes_only and boxes_only == sum(images[annotation["image_id"]] is not None for annotation in annotations):
        with collector.reading():
            raise UnreadableError("none of its annotations has a `segmentation`, and boxes are not masks")
    if boxes_only:
        collector.warn("annotations that have no `segmentation` were left out")


def _warn_if_misplaced(outline: "_Outline", image: Source, collector: Collector) -> None:
    _, height, width = image.native.extent
    if (outline.points.min(axis=0) >= (width, height)).any() or outline.points.max() <= 1:
        collector.warn("some polygons lie outside their image or within its first pixel; are they in its pixels?")


def _images_by_id(entries: list[Any], collector: Collector) -> dict[Any, Source | None]:
    images: dict[Any, Source | None] = {}
    file_names: dict[str, str] = {}
    for position, entry in enumerate(entries, 1):
        with collector.reading(f"image number {position}"):
            if entry["id"] in images:
                raise UnreadableError(f"its id {entry['id']!r} is also that of an earlier image")
            file_name = str(entry["file_name"])
            image = images[entry["id"]] = collector.image_named(file_name)
        if image is None:
            collector.leave_out(file_name)
            continue
        with collector.reading(f"image {entry['id']}", image):
            if file_names.setdefault(image.id, file_name) != file_name:
                raise UnreadableError(f"{file_name} and {file_names[image.id]} both name the item {image.id}")
            check_flat(image, entry.get("height"), entry.get("width"))
            collector.cover(image)
    return images


def _shapes(segmentation: Any, image: Source) -> list[Shape]:
    _, height, width = image.native.extent
    if isinstance(segmentation, dict):
        check_flat(image, *segmentation["size"])
        counts = segmentation["counts"]
        changes = _changes(_decoded(counts.encode()) if isinstance(counts, str) else np.array(counts, np.int64))
        if changes[-1] != height * width:
            raise UnreadableError(f"its runs add up to {changes[-1]:,} pixels, not to {dimensions((height, width))}")
        return [Runs.of(changes[: len(changes) // 2 * 2], (height, width))]
    # Some exporters leave out the list around a lone polygon.
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    outlines: list[Shape] = []
    for numbers in filter(None, polygons):
        if len(numbers) % 2:
            raise UnreadableError(f"a polygon has {len(numbers)} numbers, which are not pairs of x and y")
        points = points_of(list(zip(numbers[0::2], numbers[1::2], strict=True)))
        if abs(points - np.roll(points, 1, axis=0)).max(axis=1).sum() > _LONGEST_OUTLINE:
            raise UnreadableError(f"a polygon's outline is longer than the limit of {_LONGEST_OUTLINE:,} pixels")
        if len(points) > 2:  # Fewer points enclose nothing.
            outlines.append(_Outline(points))
    return outlines


def _decoded(text: bytes) -> Integers:
    """Turn the text form of runs into their lengths. pycocotools gives out only whole masks."""
    groups = np.frombuffer(text, np.uint8).astype(np.int64) - _FIRST_CHARACTER
    if not len(groups) or groups.min() < 0 or groups.max() >= 2 * _MORE_BIT or groups[-1] & _MORE_BIT:
        raise UnreadableError("its `counts` are damaged")
    lasts = np.flatnonzero(groups < _MORE_BIT)
    sizes = np.diff(lasts, prepend=-1)
    if sizes.max() > _MOST_GROUPS:
        raise UnreadableError("its `counts` are damaged")
    firsts = lasts - sizes + 1
    places = np.arange(len(groups)) - np.repeat(firsts, sizes)
    counts = np.add.reduceat((groups % _MORE_BIT) << (_GROUP_BITS * places), firsts)
    counts -= np.where(groups[lasts] & _SIGN_BIT, 1 << (_GROUP_BITS * sizes), 0)
    # From the fourth on, each is the difference from the one two before it.
    counts[1::2] = counts[1::2].cumsum()
    counts[2::2] = counts[2::2].cumsum()
    return counts


def _changes(counts: Integers) -> Integers:
    """Return where each run ends. The first is of background."""
    if counts.ndim != 1 or not len(counts) or counts.min() < 0:
        raise UnreadableError("its `counts` are damaged")
    return counts.cumsum()


@dataclass(frozen=True, slots=True, eq=False)
class _Outline:
    """A polygon of (x, y) points."""

    points: Floats

    @property
    def bounds(self) -> Window:
        return Window.around(self.points)

    @property
    def nbytes(self) -> int:
        return self.points.nbytes

    def covers(self, window: Window) -> Booleans:
        from pycocotools import mask

        # Moving a polygon changes how its edges round, so it is filled where it lies. A slide is cut into strips of
        # columns, which don't depend on the window, only where the numbers of its pixels would overflow.
        height = self.bounds.bottom
        strip_width = _MOST_PIXELS // height
        pieces = []
        for start in range(window.left // strip_width * strip_width, window.right, strip_width):
            width = min(self.bounds.right - start, strip_width)
            (encoded,) = mask.frPyObjects([(self.points - (start, 0)).reshape(-1).tolist()], height, width)
            changes = _changes(_decoded(encoded["counts"]))
            runs = Runs(changes[: len(changes) // 2 * 2], height)
            left = max(window.left - start, 0)
            pieces.append(runs.covers(Window(window.top, left, window.bottom, min(window.right - start, width))))
        return np.hstack(pieces)
