"""A dataset in a few figures, from its tables alone."""

from dataclasses import dataclass

import numpy as np

from patchwell.store.parts import part_path, read_part
from patchwell.store.versions import Version


@dataclass(frozen=True)
class ItemSummary:
    id: str
    shape: tuple[int, ...]
    dtype: str
    error: float
    spacing: tuple[float, ...] | None
    spacing_unit: str | None
    points: int | None
    zarr_path: str


@dataclass(frozen=True)
class Summary:
    """Plain values only, so that it goes into JSON as it is."""

    path: str
    version: str
    source: str
    options: dict[str, object]
    channels: int
    source_bytes: int
    stored_bytes: int
    worst_error: float
    mean: list[float]
    std: list[float]
    min: list[float]
    max: list[float]
    patch: tuple[int, ...]
    stride: tuple[int, ...]
    patches: int
    # The number of points of each class, in the order of their ids from 1.
    points: dict[str, int]
    items: list[ItemSummary]


def summarise(version: Version) -> Summary:
    parts = [read_part(version.root, name) for name in version.parts]
    stats = version.stats(np.arange(len(parts)))
    by_class = np.zeros(len(version.classes), np.int64)
    items = []
    for row, part in enumerate(parts):
        points, spacing = version.points(row), part.geometry.spacing
        if points:
            by_class += np.bincount(points.classes, minlength=len(by_class))
        items.append(
            ItemSummary(
                version.ids[row],
                part.geometry.shape,
                part.encoding.dtype.name,
                part.error,
                spacing.sizes if spacing else None,
                spacing.unit if spacing else None,
                None if points is None else len(points),
                str(part_path(version.root, part.name)),
            )
        )
    return Summary(
        path=str(version.root),
        version=version.name,
        source=version.source,
        options=version.options,
        channels=version.channels,
        source_bytes=sum(part.source_bytes for part in parts),
        stored_bytes=sum(part.stored_bytes for part in parts),
        worst_error=max(part.error for part in parts),
        mean=stats.mean.tolist(),
        std=stats.std.tolist(),
        min=stats.min.tolist(),
        max=stats.max.tolist(),
        patch=version.grid.size,
        stride=version.grid.stride,
        patches=int(version.grid.counts(version.shapes).prod(axis=1).sum()),
        points=dict(zip(version.classes[1:], by_class[1:].tolist(), strict=True)),
        items=items,
    )
