"""What the previous version holds of each source that a run is given."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from patchwell.config.options import Options, given_names
from patchwell.config.sources import OWN_OPTIONS, GivenSource, id_prefix, source_name
from patchwell.core.kinds import Kind
from patchwell.errors import DatasetError
from patchwell.store.tables.sources import SourceRecord
from patchwell.store.versions import Version


@dataclass(frozen=True)
class StoredSource:
    """One source's share of a version.

    Attributes:
        version: The version.
        record: What it says of the source. The place is empty if the source is new to the list.
        shared_options: The stored options that are for the whole dataset.
        rows: The rows of the source's items. There are none if the version's tables are damaged.
    """

    version: Version
    record: SourceRecord
    shared_options: Mapping[str, Any]
    rows: Sequence[int]

    @property
    def options(self) -> dict[str, Any]:
        """All the stored options that applied to the source."""
        return {**self.shared_options, **self.record.options}

    def items(self) -> Iterator[tuple[int, str]]:
        """Yield the row of each of its items, and the item's id within the source."""
        prefix = id_prefix(self.record.name)
        for row in self.rows:
            yield row, self.version.ids[row].removeprefix(prefix)

    def files(self) -> list[str]:
        """Return the file of each of its items, as a path below the source."""
        return [self.version.files[row] for row in self.rows]

    def has(self, kind: Kind) -> bool:
        """Say whether it was stored with this kind of annotation."""
        if not self.record.name:
            return self.version.has(kind)
        return bool(self.rows) and bool(self.version.items_with(kind)[list(self.rows)].any())


def shared_options(previous: Version | None, *, is_list: bool) -> dict[str, Any]:
    """Return the stored options that all sources inherit. The masks of a lone SOURCE aren't those of a later list."""
    if previous is None:
        return {}
    if is_list and not was_list(previous):
        return {name: value for name, value in previous.options.items() if name not in OWN_OPTIONS}
    return previous.options


def was_list(version: Version) -> bool:
    """Say whether a version was made from a list of sources."""
    return any(record.listed for record in version.sources)


def rows_by_source(version: Version) -> dict[str, list[int]]:
    """Return a version's rows, by the name of the source that their ids start with."""
    rows = defaultdict(list)
    for row, item in enumerate(version.ids):
        rows[source_name(item)].append(row)
    return dict(rows)


def stored_sources(
    sources: Sequence[GivenSource], given: Options, previous: Version, *, has_tables: bool
) -> dict[str, StoredSource]:
    """Find each source in the previous version, by its name. One with a new name brings the options that it had."""
    is_list = bool(sources[0].name)
    shared = shared_options(previous, is_list=is_list)
    records = {record.name: record for record in previous.sources}
    if not was_list(previous):
        own = {name: value for name, value in previous.options.items() if name in OWN_OPTIONS}
        records[""] = SourceRecord(
            name="",
            source=previous.source,
            options=own if is_list else {},
            layout=previous.layout,
            mask_palette=previous.mask_palette,
        )
    names = {source.name for source in sources}
    by_former_place = {record.source: record for record in records.values() if record.name not in names}
    rows: Mapping[str, Sequence[int]] = {}
    if has_tables:
        rows = rows_by_source(previous) if is_list else {"": range(previous.size)}

    stored = {}
    for source in sources:
        record = records.get(source.name)
        if record is None:
            former = by_former_place.get(str(source.location))
            options = former.options if former else {}
            inherited = {name: value for name, value in options.items() if name not in given_names(given)}
            record = SourceRecord(name=source.name, source="" if is_list else previous.source, options=inherited)
        stored[source.name] = StoredSource(previous, record, shared, rows.get(source.name, ()))
    return stored


def stored_fingerprint(previous: Version, row: int) -> int | None:
    """Return the fingerprint that a row's image was stored with."""
    try:
        part, row_in_part = previous.images[row]
        return int(part.fingerprints[row_in_part])
    except DatasetError:
        return None
