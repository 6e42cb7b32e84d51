"""Versions: the tables that say which parts make up the dataset, and all that is known about them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchwell.errors import DatasetError
from patchwell.grid import Grid
from patchwell.lazy import lazy_property
from patchwell.points import Points
from patchwell.quantiles import Quantiles
from patchwell.stats import Moments, Stats
from patchwell.store import files
from patchwell.store.arrays import as_bytes, pack_text, read_array, unpack_text, write_array
from patchwell.store.parts import Part, read_quantiles
from patchwell.store.patch_index import ItemIndex
from patchwell.store.root import VERSIONS, current_version, set_current_version

_NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{8}")
# They are stored for the next run, but alone they make no new version.
_MACHINE_OPTIONS = ("memory", "workers")


@dataclass(frozen=True)
class Entry:
    """One item of a version that is about to be written."""

    id: str
    # The file's path below SOURCE.
    file: str
    part: Part
    points: Points | None
    index: ItemIndex


class Version:
    """A published version. It never changes, so each column is read on first use and kept."""

    def __init__(self, root: Path, name: str | None = None) -> None:
        current = current_version(root)
        name = name or current
        if name is None:
            raise DatasetError(f"{root}: nothing has been published yet; run `patchwell prepare` to finish it")
        self.root, self.name, self._folder = root, name, root / VERSIONS / name
        if not _NAME.fullmatch(name) or (name != current and not self._folder.is_dir()):
            raise DatasetError(f"{root}: it has no version {name!r}; the current one is {current}")
        attributes = files.read_record(self._folder)
        with files.reading(self._folder):
            self.source: str = attributes["source"]
            self.options: dict[str, Any] = attributes["options"]
            self.classes: tuple[str, ...] = tuple(attributes["classes"])
            self.grid = Grid(tuple(attributes["patch"]), tuple(attributes["stride"]))
            self.digest: str = attributes["digest"]
        self._columns: dict[str, NDArray[Any]] = {}

    def __reduce__(self) -> tuple[type["Version"], tuple[Path, str]]:
        return Version, (self.root, self.name)

    def _column(self, name: str) -> NDArray[Any]:
        if name not in self._columns:
            self._columns[name] = read_array(self._folder / name)
        return self._columns[name]

    def _span(self, table: str, row: int) -> slice:
        return slice(*self._column(f"{table}/start")[row : row + 2])

    @lazy_property
    def ids(self) -> tuple[str, ...]:
        return unpack_text(self._column("items/id"))

    @lazy_property
    def files(self) -> tuple[str, ...]:
        return unpack_text(self._column("items/file"))

    @lazy_property
    def parts(self) -> tuple[str, ...]:
        return unpack_text(self._column("items/part"))

    @property
    def shapes(self) -> NDArray[np.int64]:
        return self._column("items/shape")

    @property
    def channels(self) -> int:
        return int(self._column("stats/mean").shape[1])

    @property
    def labelled(self) -> NDArray[np.bool_]:
        return self._column("points/labelled").view(np.bool_)

    def stats(self, rows: NDArray[np.int64]) -> Stats:
        """The statistics of these items together."""
        moments = Moments(*(self._column(f"stats/{field.name}")[rows] for field in fields(Moments)))
        return Stats(**vars(moments.pooled()), _load_quantiles=partial(self._quantiles, rows))

    def _quantiles(self, rows: NDArray[np.int64]) -> list[Quantiles]:
        values, ranks = self._column("quantiles/value"), self._column("quantiles/rank")
        merged = []
        for channel in range(self.channels):
            spans = [self._span("quantiles", row * self.channels + channel) for row in rows.tolist()]
            merged.append(Quantiles.merged([Quantiles(values[span], ranks[span]) for span in spans]))
        return merged

    def points(self, row: int) -> Points | None:
        if not self.labelled[row]:
            return None
        span = self._span("points", row)
        return Points(self._column("points/coords")[span], self._column("points/classes")[span])

    def index(self, row: int) -> ItemIndex:
        span = self._span("index", row)
        return ItemIndex(self._column("index/foreground")[span], self._column("index/counts")[span])


def publish_version(
    root: Path,
    previous: Version | None,
    source: str,
    options: dict[str, Any],
    classes: Sequence[str],
    grid: Grid,
    entries: Sequence[Entry],
) -> Version:
    """Write a version and make it current, unless it would equal `previous`."""
    attributes = {"source": source, "options": options, "classes": classes, "patch": grid.size, "stride": grid.stride}
    columns = _columns(root, entries, grid)
    meaningful = {name: value for name, value in options.items() if name not in _MACHINE_OPTIONS}
    digest = xxhash.xxh3_128(files.json_bytes({**attributes, "options": meaningful}))
    for column in columns.values():
        digest.update(as_bytes(column))
    if previous and previous.digest == digest.hexdigest() and _is_readable(previous, columns):
        return previous

    now = datetime.now(UTC)
    name = f"{now:%Y%m%dT%H%M%SZ}-{files.unique_suffix()}"
    folder = root / VERSIONS / name
    for table in {column.partition("/")[0] for column in columns}:
        files.write_group(folder / table)
    for path, column in columns.items():
        write_array(folder / path, column)
    history = {"created": now.isoformat(), "previous": previous and previous.name, "digest": digest.hexdigest()}
    files.write_record(folder, attributes | history)
    files.sync_tree(folder)
    set_current_version(root, name)
    return Version(root, name)


def _is_readable(version: Version, columns: dict[str, NDArray[Any]]) -> bool:
    try:
        return all(version._column(name).shape == column.shape for name, column in columns.items())
    except DatasetError:
        return False


def _columns(root: Path, entries: Sequence[Entry], grid: Grid) -> dict[str, NDArray[Any]]:
    parts = [entry.part for entry in entries]
    quantiles = [channel for part in parts for channel in read_quantiles(root, part)]
    nothing = Points(np.empty((0, len(grid.size))), np.empty(0, np.int32))
    points = [entry.points or nothing for entry in entries]
    return {
        "items/id": pack_text(entry.id for entry in entries),
        "items/file": pack_text(entry.file for entry in entries),
        "items/part": pack_text(part.name for part in parts),
        "items/shape": np.array([part.geometry.shape for part in parts], np.int64),
        **{
            f"stats/{field.name}": np.stack([getattr(part.moments, field.name) for part in parts])
            for field in fields(Moments)
        },
        **_ragged("quantiles", value=[one.values for one in quantiles], rank=[one.ranks for one in quantiles]),
        "points/labelled": np.array([entry.points is not None for entry in entries], np.uint8),
        **_ragged("points", coords=[one.coords for one in points], classes=[one.classes for one in points]),
        **_ragged(
            "index",
            origin=[grid.origins(part.layout.extent).astype(np.int32) for part in parts],
            foreground=[entry.index.foreground for entry in entries],
            counts=[entry.index.counts for entry in entries],
        ),
    }


def _ragged(table: str, **columns: list[NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Join each column's pieces, with `start` to say where each piece begins."""
    lengths = [len(piece) for piece in next(iter(columns.values()))]
    joined = {f"{table}/{name}": np.concatenate(pieces) for name, pieces in columns.items()}
    return {f"{table}/start": np.cumsum([0, *lengths], dtype=np.int64), **joined}
