"""Opening each source by itself, and listing the items of all under ids that start with their source's name."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from patchwell.config.options import Options
from patchwell.config.sources import OWN_OPTIONS, GivenSource, id_prefix, source_name
from patchwell.conversion.input_errors import nothing_usable
from patchwell.conversion.planning.alike import make_alike
from patchwell.conversion.planning.carry_over import CarriedOver, carry_over, carry_over_unlisted
from patchwell.conversion.planning.inputs import Inputs, open_inputs
from patchwell.conversion.planning.items import Items
from patchwell.conversion.planning.resources.memory_budget import Budget
from patchwell.conversion.planning.settings import Settings, settle, settle_list, with_layout_radii
from patchwell.conversion.planning.stored_sources import StoredSource, rows_by_source, stored_sources, was_list
from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.kinds import ARRAY_ANNOTATIONS, Kind
from patchwell.core.messages import counted, natural_order, some
from patchwell.errors import OptionError, SourceError
from patchwell.formats.header import shared
from patchwell.fs.paths import Location
from patchwell.sources.source import Source
from patchwell.store.tables.sources import SourceRecord
from patchwell.store.versions import Version


@dataclass(frozen=True)
class OpenSource:
    """A source that could be opened, with its settings and what the previous version holds of it."""

    given: GivenSource
    settings: Settings
    stored: StoredSource | None

    @property
    def name(self) -> str:
        return self.given.name


@dataclass(frozen=True, kw_only=True)
class SourceSet:
    """The sources of a run. A lone SOURCE is one without a name.

    Attributes:
        settings: The options that the whole dataset goes by.
        opened: The sources that could be opened.
        absent: The records of those that couldn't, or that have left the list, if they have stored items.
        carried: The stored items that have no source to read.
        kept_kinds: The annotations that absent sources' items have, which the dataset keeps for their sake.
        notes: The warnings about a lone SOURCE's files, which may explain why its annotations don't match them.
        voxel_size: What `resample` comes to, with a median worked out.
    """

    settings: Settings
    opened: Sequence[OpenSource]
    absent: Sequence[SourceRecord] = ()
    carried: CarriedOver = field(default_factory=CarriedOver)
    kept_kinds: frozenset[Kind] = frozenset()
    notes: Sequence[str] = ()
    voxel_size: str | None = None

    @property
    def is_list(self) -> bool:
        return bool(self.opened[0].name)

    def without_emptied(self, ids: Iterable[str]) -> "SourceSet":
        """Forget the sources that have left the list and have none of these items, so that their classes go too."""
        names = set(map(source_name, ids)) if self.absent else set()
        return replace(self, absent=[record for record in self.absent if record.listed or record.name in names])


def _open_lone_source(
    source: GivenSource,
    settings: Settings,
    stored: StoredSource | None,
    budget: Budget,
    diagnostics: Diagnostics,
    *,
    stored_options: Mapping[str, object],
) -> tuple[SourceSet, Items]:
    """Open a SOURCE that was not given in a list."""
    inputs = open_inputs(source.location, settings, budget, stored)
    _check_key_is_used(settings.options.key, [inputs], stored_options, str(source.location))
    voxel_size = make_alike([(inputs, settings.options)], settings, budget, stored.version if stored else None)
    opened = OpenSource(source, settings, stored)
    items, carried = _list_items(opened, inputs, diagnostics)
    absent = []
    if stored and stored.version.sources:
        # It has taken the place of a list, whose items may stay.
        kept_names = set(map(source_name, [*carried.missing, *carried.successors]))
        kept_names -= {source_name(image.id) for image in items.sources[Kind.IMAGE] if image}
        absent = [_unlisted(record, stored.version) for record in stored.version.sources if record.name in kept_names]
    notes = inputs.diagnostics.warnings
    source_set = SourceSet(
        settings=settings, opened=[opened], absent=absent, carried=carried, notes=notes, voxel_size=voxel_size
    )
    return source_set, items


def _check_key_is_used(
    key: str | None, of_sources: Sequence[Inputs], stored_options: Mapping[str, object], place: str
) -> None:
    """Raise `SourceError` for a new key that no file has a use for. A stored one may outlast its files."""
    if key and key != stored_options.get("key") and not any(inputs.has_use_for(key) for inputs in of_sources):
        raise SourceError(
            f"{place}: none of its files has a use for key={key!r}, which is for HDF5 and .npz; "
            "leave it out, or choose among zarr arrays with `include`"
        )


def _unlisted(record: SourceRecord, previous: Version) -> SourceRecord:
    """Return the record of a source whose list is gone. It takes along the options that it had from the list."""
    of_list = {name: value for name, value in previous.options.items() if name in OWN_OPTIONS and record.listed}
    return replace(record, listed=False, options={**of_list, **record.options})


def open_sources(
    sources: Sequence[GivenSource],
    given: Options,
    previous: Version | None,
    diagnostics: Diagnostics,
    *,
    has_tables: bool,
    reserved: int,
) -> tuple[SourceSet, Items, Budget]:
    """Settle each source's options, open its files, and list the items of all.

    In a list, a source that can't be opened is one bad input, and its stored items stay.

    Args:
        sources: A lone SOURCE, or a list of named ones.
        given: The options that the user gave for the whole dataset.
        previous: The current version, if its record can be read.
        diagnostics: Collects the warnings and the bad inputs.
        has_tables: Whether the tables of `previous` can be read too.
        reserved: The bytes of `memory` that the caller's own machinery takes.
    """
    stored = stored_sources(sources, given, previous, has_tables=has_tables) if previous else {}
    with_tables = stored if has_tables else {}
    stored_options = previous.options if previous else {}
    if not sources[0].name:
        settings = settle(sources[0].location, given, stored.get(""))
        budget = Budget(settings.options, reserved)
        source_set, items = _open_lone_source(
            sources[0], settings, with_tables.get(""), budget, diagnostics, stored_options=stored_options
        )
        return source_set, items, budget

    settings = settle_list(given, previous)
    budget = Budget(settings.options, reserved)
    opened = []
    all_inputs = []
    for source in sources:
        try:
            with about_sources([source.name]):
                own_settings = settle(source.location, given, stored.get(source.name), own=source.options)
                inputs = open_inputs(source.location, own_settings, budget, with_tables.get(source.name))
                own_stored = stored[source.name].options if stored else {}
                _check_key_is_used(own_settings.own.get("key"), [inputs], own_stored, str(source.location))
        except SourceError as error:
            diagnostics.reject(InputError.of(source.name, error))
            continue
        opened.append(OpenSource(source, own_settings, with_tables.get(source.name)))
        all_inputs.append((inputs, own_settings.options))
    if not opened:
        raise nothing_usable(diagnostics.errors, settings.options.on_error)
    if len(opened) == len(sources):
        of_sources = [inputs for inputs, _ in all_inputs]
        _check_key_is_used(given.key, of_sources, stored_options, "SOURCE")
    voxel_size = make_alike(all_inputs, settings, budget, previous if has_tables else None)

    lists = []
    carried = CarriedOver()
    for open_source, (inputs, _) in zip(opened, all_inputs, strict=True):
        of_source = Diagnostics()
        items, own_carried = _list_items(open_source, inputs, of_source)
        diagnostics.include(_under(open_source.name, of_source))
        lists.append(items)
        carried.missing.extend(own_carried.missing)
        carried.unreadable.extend(own_carried.unreadable)
        carried.successors.update(own_carried.successors)

    source_set = SourceSet(settings=settings, opened=opened, carried=carried, voxel_size=voxel_size)
    if previous and has_tables:
        source_set, kept = _with_absent_sources(source_set, sources, lists, previous, diagnostics)
        lists.append(kept)
    items = Items.joined(lists)
    _check_files_apart(items, opened, diagnostics)
    stored_radii = previous.radii if previous and Kind.POINTS in source_set.kept_kinds else {}
    settings = with_layout_radii(settings, [source.settings for source in opened], stored_radii)
    return replace(source_set, settings=settings), items, budget


@contextmanager
def about_sources(names: Sequence[str]) -> Iterator[None]:
    """Say in an `OptionError` which sources it is about."""
    try:
        yield
    except OptionError as error:
        raise OptionError(f"source {some(names)}: {error}", passing=error.passing) from error.__cause__


def _list_items(source: OpenSource, inputs: Inputs, diagnostics: Diagnostics) -> tuple[Items, CarriedOver]:
    """Return one source's items, and those carried over.

    The results have the dataset's ids, while `diagnostics` gets those within the source.
    """
    settings = source.settings
    stored = source.stored
    for note in settings.notes:
        diagnostics.warn(note)
    diagnostics.include(inputs.diagnostics)
    carried = carry_over(stored, source.given.location, inputs, settings.options, diagnostics)

    by_id = inputs.sources
    prefix = id_prefix(source.name)
    if prefix:
        carried = CarriedOver(
            missing=[prefix + item for item in carried.missing],
            unreadable=[prefix + item for item in carried.unreadable],
            successors={prefix + item: prefix + successor for item, successor in carried.successors.items()},
        )
        by_id = {kind: _with_prefix(prefix, of_kind) for kind, of_kind in by_id.items()}
    ids = sorted([*by_id[Kind.IMAGE], *carried.missing, *carried.unreadable, *carried.successors], key=natural_order)
    row_by_id = {prefix + item: row for row, item in stored.items()} if stored else {}
    return Items.of(ids, by_id, settings.options, row_by_id), carried


def _with_prefix(prefix: str, sources: Mapping[str, Source]) -> dict[str, Source]:
    renamed = {}
    for item, source in sources.items():
        traits = source.traits
        # A patient is the same in every source, but two arrays of one name are not.
        if traits.subject == source.array_id:
            traits = shared(replace(traits, subject=prefix + traits.subject))
        renamed[prefix + item] = replace(source, id=prefix + source.id, traits=traits)
    return renamed


def _under(name: str, diagnostics: Diagnostics) -> Diagnostics:
    """Put a source's name in front of all that was said about it."""
    named = Diagnostics()
    named.reject(*(replace(error, name=id_prefix(name) + error.name) for error in diagnostics.errors))
    for warning in diagnostics.warnings:
        named.warn(f"{name}: {warning}")
    return named


def _with_absent_sources(
    source_set: SourceSet,
    sources: Sequence[GivenSource],
    lists: Sequence[Items],
    previous: Version,
    diagnostics: Diagnostics,
) -> tuple[SourceSet, Items]:
    """Keep the stored items of the sources that can't be opened, and of those that have left the list."""
    options = source_set.settings.options
    listed = {source.name for source in sources}
    failed = listed - {source.name for source in source_set.opened}
    rows = rows_by_source(previous)
    if not was_list(previous):
        diagnostics.warn(f"SOURCE was {previous.source} before; ids now start with the name of their source")

    unlisted_rows = [row for name in rows if name not in listed for row in rows[name]]
    kept_rows, successors = carry_over_unlisted(previous, unlisted_rows, lists, options, diagnostics)
    for name in sorted(failed & rows.keys()):
        diagnostics.warn(f"{name}: it can't be read now, so its {counted(len(rows[name]), 'stored item')} stayed")
        kept_rows += rows[name]

    row_by_id = {previous.ids[row]: row for row in kept_rows}
    carried = replace(source_set.carried, successors=source_set.carried.successors | successors)
    carried.missing.extend(item for item in row_by_id if item not in successors)
    lasting_rows = [row for item, row in row_by_id.items() if item not in successors]
    kept_kinds = frozenset(
        kind for kind in Kind if kind is not Kind.IMAGE and previous.items_with(kind)[lasting_rows].any()
    )
    names = failed | set(map(source_name, row_by_id))
    absent = [replace(record, listed=record.name in listed) for record in previous.sources if record.name in names]
    no_sources: dict[str, dict[str, Source]] = {kind: {} for kind in (Kind.IMAGE, *sorted(kept_kinds)) if kind.is_array}
    kept = Items.of(list(row_by_id), no_sources, options, row_by_id)
    return replace(source_set, absent=absent, carried=carried, kept_kinds=kept_kinds), kept


def _check_files_apart(items: Items, opened: Sequence[OpenSource], diagnostics: Diagnostics) -> None:
    """Look for files that two sources have both taken."""
    for ids in _sharing_a_file(items, Kind.IMAGE, {source.name for source in opened}).values():
        diagnostics.warn("several sources have its file, so it may be on both sides of a fold", about=ids)
    # A mask among the dataset's own can be meant for only one of two items that have the same name.
    for kind in ARRAY_ANNOTATIONS:
        names = {source.name for source in opened if kind.option not in source.settings.own}
        for path, ids in _sharing_a_file(items, kind, names).items():
            message = f"{path}: it would be the {kind.noun} of {some(ids)}; give each source its own `{kind.option}`"
            diagnostics.reject(*(InputError(item, message) for item in ids))


def _sharing_a_file(items: Items, kind: Kind, names: Collection[str]) -> dict[Location, list[str]]:
    """Return the ids for each file that items of more than one of these sources have an array in."""
    positions_by_file = defaultdict(list)
    for position, source in enumerate(items.sources.get(kind, ())):
        if source and source_name(items.ids[position]) in names:
            positions_by_file[source.fingerprint].append(position)
    shared_files = {}
    for positions in positions_by_file.values():
        ids = [items.ids[position] for position in positions]
        if len(set(map(source_name, ids))) > 1:
            shared_files[items.source(kind, positions[0]).file.path] = ids
    return shared_files
