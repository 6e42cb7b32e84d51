"""GeoJSON as QuPath exports it: one file for each image, in pixels from the outer corner of the first."""

from collections.abc import Iterator
from typing import Any

from patchwell.formats.header import UnreadableError
from patchwell.labels.masks.formats.collecting import Collector
from patchwell.labels.masks.formats.drawing import Polygon, points_of
from patchwell.sources.source import Source

_UNCLASSIFIED = "unclassified"
_WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")
# Where other programs put the class. QuPath's `name` is the object's own.
_CLASS_PROPERTIES = ("classification", "class", "class_name", "label", "category")


def recognises(content: Any) -> bool:
    """Tell whether parsed JSON is of this format. QuPath may also write a bare list of features."""
    if isinstance(content, list):
        return not content or recognises(content[0])
    return isinstance(content, dict) and content.get("type") in ("Feature", "FeatureCollection")


def read(content: Any, image: Source, collector: Collector) -> None:
    """Draw a file's areas on its item. Each feature is an object."""
    features = []
    with collector.reading(image=image):
        if isinstance(content, list):
            features = content
        else:
            features = [content] if content["type"] == "Feature" else list(content["features"])
    collector.cover(image)
    _, height, width = image.native.extent
    for position, feature in enumerate(features, 1):
        with collector.reading(f"feature {position}", image):
            geometry = feature["geometry"]
            name = _class_name(feature.get("properties") or {})
            for polygon in _polygons(geometry, collector):
                top, left, bottom, right = polygon.bounds
                if top >= height or left >= width or bottom <= 0 or right <= 0:
                    collector.warn("some areas lie outside the image; are they in its pixels, at this resolution?")
                collector.looked_for[name] = None
                collector.draw(image, name, polygon, part_of=position, plane=_plane(geometry, image))


def _class_name(properties: Any) -> str:
    stated = next((properties[key] for key in _CLASS_PROPERTIES if properties.get(key) is not None), "")
    if isinstance(stated, dict):
        # A derived class, such as Tumor: Positive, is a list of names.
        stated = stated.get("name") or ": ".join(stated["names"])
    return str(stated).strip() or _UNCLASSIFIED


def _polygons(geometry: Any, collector: Collector) -> Iterator[Polygon]:
    kind = geometry["type"] if geometry else None
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _polygons(part, collector)
    elif kind in ("Polygon", "MultiPolygon"):
        parts = [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]
        for rings in parts:
            if any(rings):
                yield Polygon(tuple(points_of(ring) for ring in rings if ring))
    elif kind is None or kind in _WITHOUT_AREA:
        collector.warn("points and lines have no area, and were left out")
    else:
        raise UnreadableError(f"its geometry is of the unknown type {kind!r}")


def _plane(geometry: Any, image: Source) -> int:
    """Return the slice that a shape lies in. QuPath says nothing of the first."""
    plane = geometry.get("plane") or {}
    z = int(plane.get("z", 0))
    if plane.get("t", 0) > 0:
        raise UnreadableError(f"it is at time point {plane['t']}; export a file for each time point's image")
    if not 0 <= z < image.native.extent[0]:
        raise UnreadableError(f"it lies in slice {z}, which {image.id} doesn't have")
    return z
