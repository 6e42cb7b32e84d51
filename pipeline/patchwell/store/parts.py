"""Parts: folders of voxels that are written once and shared by every version that names them."""

import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from patchwell.errors import DatasetError
from patchwell.geometry import Geometry, triple
from patchwell.lazy import lazy_property
from patchwell.quantiles import Quantiles
from patchwell.stats import Moments
from patchwell.store import files
from patchwell.store.arrays import chunk_key, read_array, write_array
from patchwell.store.encoding import Encoding
from patchwell.store.layout import Layout
from patchwell.store.ome import LEVEL, stored_axes, write_image_metadata
from patchwell.store.shards import MappedShard, ShardRecord
from patchwell.units import Spacing

PARTS = "parts"
_RECORD = "record"
_NAME = re.compile(r"[A-Za-z0-9_]*-(?P<key>[0-9a-f]{16})-[0-9a-f]{8}")


@dataclass(frozen=True, eq=False)
class Part:
    """A finished part, as its record describes it."""

    name: str
    # What it was made from and how: the source's fingerprint and the options that shape voxels.
    recipe: dict[str, Any]
    source_bytes: int
    geometry: Geometry
    layout: Layout
    encoding: Encoding
    error: float
    moments: Moments
    shards: tuple[ShardRecord, ...]
    notes: tuple[str, ...]

    @lazy_property
    def all_finite(self) -> bool:
        return not self.moments.non_finite.any()

    @property
    def stored_bytes(self) -> int:
        return sum(shard.length for shard in self.shards)


def new_part_name(item_id: str, key: str) -> str:
    """The id helps people; `key`, a digest of the recipe, lets a later run find the part by name alone."""
    return f"{re.sub('[^A-Za-z0-9]+', '_', item_id)[-40:]}-{key}-{files.unique_suffix()}"


def part_path(root: Path, name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise DatasetError(f"{root}: it is damaged ({name!r} is not the name of a part)")
    return root / PARTS / name


def shard_path(root: Path, name: str, geometry: Geometry, layout: Layout, number: int) -> Path:
    position = [start // side for start, side in zip(layout.shards[number].start, layout.shard, strict=True)]
    return part_path(root, name) / LEVEL / chunk_key(stored_axes(geometry, 0, position))


def finish_part(root: Path, item_id: str, part: Part, quantiles: Sequence[Quantiles]) -> None:
    """Write all that belongs around the shards. The record comes last, once the rest is on disk."""
    folder, geometry, encoding = part_path(root, part.name), part.geometry, part.encoding
    write_image_metadata(folder, item_id, geometry, part.layout, encoding.dtype)
    knots = [np.column_stack([np.full(len(one.values), at), one.values, one.ranks]) for at, one in enumerate(quantiles)]
    write_array(folder / _RECORD / "quantiles", np.concatenate(knots))
    files.sync_tree(folder)
    record = {
        "kind": "image",
        "recipe": part.recipe,
        "source_bytes": part.source_bytes,
        "shape": geometry.shape,
        "channels": geometry.channels,
        "spacing": geometry.spacing and asdict(geometry.spacing),
        "chunk": part.layout.chunk[-geometry.ndim :],
        "shard": part.layout.shard[-geometry.ndim :],
        "dtype": encoding.dtype.name,
        "scale": encoding.scale.tolist(),
        "offset": encoding.offset.tolist(),
        "error": part.error,
        "stats": {name: values.tolist() for name, values in asdict(part.moments).items()},
        "shards": [asdict(shard) for shard in part.shards],
        "notes": part.notes,
    }
    files.write_record(folder / _RECORD, record)
    files.sync_folder(folder / _RECORD)


def read_part(root: Path, name: str) -> Part:
    folder = part_path(root, name) / _RECORD
    record = files.read_record(folder)
    with files.reading(folder):
        if record["kind"] != "image":
            raise DatasetError(f"{folder}: parts of kind {record['kind']!r} need a newer Patchwell")
        spacing = record["spacing"] and Spacing(tuple(record["spacing"]["sizes"]), record["spacing"]["unit"])
        geometry = Geometry(triple(record["shape"]), len(record["shape"]), record["channels"], spacing)
        layout = Layout(geometry.extent, geometry.channels, triple(record["chunk"]), triple(record["shard"]))
        if min(layout.chunk) < 1 or len(layout.shards) != len(record["shards"]):
            raise ValueError("its shapes don't agree")
        return Part(
            name,
            record["recipe"],
            record["source_bytes"],
            geometry,
            layout,
            Encoding(np.dtype(record["dtype"]), np.array(record["scale"]), np.array(record["offset"])),
            record["error"],
            Moments(**{name: np.array(values) for name, values in record["stats"].items()}),
            tuple(ShardRecord(shard["length"], shard["xxh3"]) for shard in record["shards"]),
            tuple(record["notes"]),
        )


def read_quantiles(root: Path, part: Part) -> list[Quantiles]:
    channels, values, ranks = read_array(part_path(root, part.name) / _RECORD / "quantiles").T
    return [Quantiles(values[channels == at], ranks[channels == at]) for at in range(part.geometry.channels)]


def map_shard(root: Path, part: Part, number: int) -> MappedShard:
    """Raises `DatasetError` unless the shard has its recorded length and a sound index."""
    path = shard_path(root, part.name, part.geometry, part.layout, number)
    return MappedShard(path, part.shards[number].length, part.layout, part.encoding.dtype)


def intact_part(root: Path, name: str) -> Part | None:
    """The part, if it is finished and whole as far as can be told without reading voxels."""
    try:
        part = read_part(root, name)
        read_quantiles(root, part)
        for number in range(len(part.shards)):
            map_shard(root, part, number)
    except DatasetError:
        return None
    folder = part_path(root, name)
    return part if (folder / files.METADATA).is_file() and (folder / LEVEL / files.METADATA).is_file() else None


def part_names_by_key(root: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    for folder in sorted((root / PARTS).glob("*")):
        if match := _NAME.fullmatch(folder.name):
            names[match["key"]].append(folder.name)
    return dict(names)


def remove_unfinished_parts(root: Path) -> None:
    """Delete what a failed or killed run left. Only the writer that holds the lock may call this."""
    for names in part_names_by_key(root).values():
        for name in names:
            folder = part_path(root, name)
            record = folder / _RECORD / files.METADATA
            if not record.exists() or not record.stat().st_size:
                shutil.rmtree(folder, ignore_errors=True)
