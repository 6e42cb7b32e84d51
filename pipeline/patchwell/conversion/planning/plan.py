"""Stage 1: decide from headers alone what the dataset will hold and what must be converted. It writes nothing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from patchwell.config.options import Options
from patchwell.config.sources import GivenSource, Sources, describe_sources, locate, parse_sources
from patchwell.conversion.input_errors import along_with, nothing_usable, waiting_names
from patchwell.conversion.planning.carry_over import StoredGrids, stored_grids, superseded
from patchwell.conversion.planning.catalogue import Catalogue, lacking_levels
from patchwell.conversion.planning.in_place import reject_unlinkable
from patchwell.conversion.planning.index_grid import count_patches, index_grid
from patchwell.conversion.planning.items import NEW, Items
from patchwell.conversion.planning.labelling.annotations import AnnotatedItems, Annotations, read_annotations
from patchwell.conversion.planning.labelling.folds import Grouping, group_items
from patchwell.conversion.planning.labelling.joint_annotations import read_joint_annotations
from patchwell.conversion.planning.labelling.masks_and_targets import is_passed_over
from patchwell.conversion.planning.resources.disk_space import Space, estimate_space
from patchwell.conversion.planning.resources.memory_budget import Budget
from patchwell.conversion.planning.resources.thread_count import count_threads
from patchwell.conversion.planning.settings import Settings
from patchwell.conversion.planning.sources import SourceSet, open_sources
from patchwell.core.arrays import Booleans
from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.kinds import ARRAY_KINDS, Kind
from patchwell.core.messages import counted, some, warn
from patchwell.core.space.geometry import Geometry
from patchwell.core.space.grid import Grid
from patchwell.errors import DatasetError, OptionError, SourceError, is_damage
from patchwell.formats.picture import Picture
from patchwell.formats.registry import without_suffix
from patchwell.fs.failures import reaching
from patchwell.fs.paths import Location, StrPath, is_within
from patchwell.fs.url import remembering
from patchwell.sources.source import Source
from patchwell.store.root import version_to_replace
from patchwell.store.versions import Version

# A folder that holds one of these is a zarr store, of format 3 or 2.
_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """What a run will do. The flags have an entry for each of `items`.

    Attributes:
        source: SOURCE, as one line of text.
        output: OUTPUT, the dataset's root.
        sources: Its sources, and the options that each goes by.
        replaces: The name of the current version, if there is one.
        previous: That version, unless its tables are damaged.
        catalogue: The finished parts that the run can use.
        items: The items, in the dataset's order.
        missing: The ids of the items that are kept as stored because their source is gone.
        former_ids: For each item that takes a stored one's place under a new id, the id that it had.
        usable: Which items have sources with no known fault.
        pending: For each kind of array, which of the usable items no finished part holds yet.
        annotations: The points and labels.
        grouping: The items' groups, from which folds are made.
        grid: The grid of the patch index, if every usable item is converted.
        threads: How many tasks run at once in one process.
        share: The bytes that each of them may use.
        space: The disk space that the run needs, and what is free.
        diagnostics: The warnings and the bad inputs that were found.
    """

    source: str
    output: Location
    sources: SourceSet
    replaces: str | None
    previous: Version | None
    catalogue: Catalogue
    items: Items
    missing: frozenset[str]
    former_ids: Mapping[str, str]
    usable: Booleans
    pending: Mapping[str, Booleans]
    annotations: Annotations
    grouping: Grouping
    grid: Grid
    threads: int
    share: int
    space: Space
    diagnostics: Diagnostics

    @property
    def settings(self) -> Settings:
        """The options that the whole dataset goes by, and where they came from."""
        return self.sources.settings

    @property
    def options(self) -> Options:
        """The options that the run goes by."""
        return self.settings.options

    @property
    def faults(self) -> Sequence[InputError]:
        """The inputs that can't be used, or that are still being written."""
        return self.diagnostics.errors


@dataclass(frozen=True)
class _Current:
    """As much of the dataset's current version as can be read. A new dataset has none of it."""

    name: str | None = None
    # The version if its record can be read, which is enough to inherit its options.
    with_record: Version | None = None
    # The version if its tables can be read too.
    with_tables: Version | None = None


def plan(source: Sources, output: StrPath, given: Options, reserved: int = 0) -> Plan:
    """Work out what a run would do.

    Args:
        source: The file, folder, glob or URL to convert, or a list of sources.
        output: The dataset to make or update.
        given: The options that the user gave. The others come from the dataset or from a known layout.
        reserved: The bytes of `memory` that the caller's own machinery takes.

    Returns:
        The plan. Bad inputs are listed in it and not raised, as long as some item can be used.

    Raises:
        OptionError: If the options are at odds with each other or with the data.
        SourceError: If no item can be used, or the inputs can't make one dataset.
        DatasetError: If `output` holds something else, or a dataset that can't be updated.
    """
    given_sources = parse_sources(source)
    root = locate(output, "OUTPUT")
    current = _open_current(root, given)
    # Listings are remembered only once the root has been read, so that none is older than the version.
    with remembering():
        for given_source in given_sources:
            _check_apart(given_source.location, root)
        return _make_plan(given_sources, root, given, current, reserved)


def _make_plan(
    given_sources: Sequence[GivenSource], output: Location, given: Options, current: _Current, reserved: int
) -> Plan:
    source = describe_sources(given_sources)
    previous = current.with_tables
    diagnostics = Diagnostics()

    # Which items are there?
    sources, items, budget = open_sources(
        given_sources, given, current.with_record, diagnostics, has_tables=previous is not None, reserved=reserved
    )
    options = sources.settings.options
    carried = sources.carried
    images = {image.id: image for image in items.sources[Kind.IMAGE] if image}
    catalogue = _open_catalogue(output, items, previous, options)
    stored = stored_grids(items, catalogue, previous, set(carried.missing))

    # What is known about them?
    with along_with(diagnostics.errors, sources.notes):
        annotations = _read_annotations(items, images, sources, stored, previous, diagnostics, budget)
        renamed = superseded(carried, diagnostics)
        items = items.without(annotations.labels.unwanted | renamed)
        for item in renamed:
            stored.geometries.pop(item, None)
        sources = sources.without_emptied(items.ids)
        diagnostics.reject(*_misfits(source, items, stored.geometries, previous))
        grouping = group_items(items, annotations.labels, options, previous, diagnostics)

    # What has to be converted, and does the machine have room for it?
    usable = _usable(items, diagnostics)
    if not usable.any():
        raise _nothing_to_use(source, options, diagnostics)
    grid = _admit_index(items, usable, stored, budget)
    pending = {kind: usable & (keys != 0) & ~catalogue.holds(Kind(kind), keys) for kind, keys in items.keys.items()}
    reject_unlinkable(items, pending, options, diagnostics)
    threads = count_threads(items, pending, budget, diagnostics)
    # Those two have rejected the items that can't be read in place, or are too large for `memory`.
    usable = _usable(items, diagnostics)
    if not usable.any():
        raise _nothing_to_use(source, options, diagnostics)
    pending = {kind: flags & usable for kind, flags in pending.items()}
    without_levels = lacking_levels(catalogue, items.keys) if options.pyramid else []
    space = estimate_space(output, _pending_sources(items, pending), options, threads, without_levels)

    if current.name and not previous:
        diagnostics.warn("the previous version was damaged, so folds and class ids were made anew")
    _check_compression(images, options, diagnostics)
    return Plan(
        source=source,
        output=output,
        sources=sources,
        replaces=current.name,
        previous=previous,
        catalogue=catalogue,
        items=items,
        missing=frozenset([*carried.missing, *carried.successors]),
        former_ids={carried.successors[item]: item for item in renamed},
        usable=usable,
        pending=pending,
        annotations=annotations,
        grouping=grouping,
        grid=grid,
        threads=threads,
        share=budget.available // threads,
        space=space,
        diagnostics=diagnostics,
    )


def _open_current(root: Location, given: Options) -> _Current:
    """Open the current version. Damage to it is put up with only under `remove_missing`, since items may be lost."""
    name = version_to_replace(root)
    if not name:
        return _Current()
    version = None
    try:
        version = Version(root, name)
        version.check_inherited()
    except DatasetError as error:
        if not is_damage(error):
            raise
        if not given.remove_missing:
            raise DatasetError(
                f"{error}. Copy it again, or pass `remove_missing` to make new tables from the sources that are there"
            ) from error
        if version is None:
            warn(f"{root}: its stored options are lost, so only those given apply")
        return _Current(name, with_record=version)
    return _Current(name, with_record=version, with_tables=version)


def _check_apart(source: Location, output: Location) -> None:
    """Refuse a SOURCE inside a dataset, and an OUTPUT inside any zarr store."""
    with reaching(source):
        if is_within(source.resolve(), output.resolve()) or (source.is_dir() and is_passed_over(source)):
            raise OptionError(f"{source}: SOURCE is in a Patchwell dataset; the order is SOURCE, then OUTPUT")
    for folder in output.resolve().parents:
        # The user may have access to OUTPUT but not to the folders above it.
        with reaching(folder, error_type=DatasetError), suppress(PermissionError):
            if any((folder / name).exists() for name in _ZARR_METADATA):
                raise OptionError(f"{output}: OUTPUT lies inside the zarr store {folder}; choose a place outside it")


def _open_catalogue(output: Location, items: Items, previous: Version | None, options: Options) -> Catalogue:
    """Find the parts that hold the items, either as their sources are now or as they were stored."""
    stored_keys = [items.stored_keys(kind, previous) for kind in items.keys]
    published_parts: set[str] = set()
    if previous:
        for kind in ARRAY_KINDS:
            published_parts.update(previous.places(kind).names)
    keys = np.concatenate([*items.keys.values(), *stored_keys])
    return Catalogue(output, keys, preferred=published_parts, pyramid=options.pyramid)


def _read_annotations(
    items: Items,
    images: Mapping[str, Source],
    sources: SourceSet,
    stored: StoredGrids,
    previous: Version | None,
    diagnostics: Diagnostics,
    budget: Budget,
) -> Annotations:
    """Read the points and labels, which refer to each item's grid as it is in its source."""
    geometries = {item: images[item].native if item in images else stored.geometries.get(item) for item in items.ids}
    # The label files of a renamed item are for its successor.
    for item in sources.carried.successors:
        del geometries[item]
    # Annotations may already name the items whose files are still being written.
    unsettled = set(map(without_suffix, waiting_names(diagnostics.errors)))
    if unsettled:
        unsettled.update(sources.carried.unreadable)
    stored_rows = {}
    if previous and previous.has(Kind.POINTS):
        stored_rows = {item: row for item, row in zip(items.ids, items.stored_rows.tolist(), strict=True) if row != NEW}
    annotated = AnnotatedItems(
        geometries=geometries,
        images=images,
        unplaceable=stored.unplaceable,
        unsettled=unsettled,
        stored_rows=stored_rows,
        budget=budget,
    )
    if sources.is_list:
        return read_joint_annotations(annotated, sources, previous, diagnostics)
    return read_annotations(annotated, sources.settings, previous, diagnostics)


def _misfits(
    source: str, items: Items, stored: Mapping[str, Geometry], previous: Version | None
) -> Iterator[InputError]:
    """Find the items that can't share a batch with the others, for their dimensions or their channels.

    If some images are like those that the dataset has, the others are bad inputs. Otherwise there is no telling which
    are meant, and this raises `SourceError`.
    """
    for kind in map(Kind, items.sources):
        if kind.holds_class_ids:  # A mask has one channel, and its image's shape.
            continue
        is_image = kind is Kind.IMAGE
        ids_by_form = _ids_by_form(items.ids, items.sources[kind], stored if is_image else {})
        if len(ids_by_form) < 2:
            continue
        forms = "; ".join(
            f"{ndim}D with {counted(channels, 'channel')}: {some(ids)}" for (ndim, channels), ids in ids_by_form.items()
        )
        what = "items" if is_image else f"{kind.noun}s"
        message = f"{source}: its {what} can't share a batch ({forms}); choose with `include` or `exclude`"
        stored_form = (len(previous.grid.size), previous.channels) if previous and is_image else None
        if stored_form not in ids_by_form:
            raise SourceError(message)
        for form, ids in ids_by_form.items():
            if form != stored_form:
                yield from (InputError(item, message) for item in ids)


def _ids_by_form(
    ids: Sequence[str], sources: Sequence[Source | None], stored: Mapping[str, Geometry]
) -> dict[tuple[int, int], list[str]]:
    """Group items by their numbers of dimensions and channels."""
    ids_by_form = defaultdict(list)
    for item, source in zip(ids, sources, strict=True):
        geometry = source.geometry if source else stored.get(item)
        if geometry:
            ids_by_form[geometry.ndim, geometry.channels].append(item)
    return ids_by_form


def _usable(items: Items, diagnostics: Diagnostics) -> Booleans:
    """Say which items have an image to read, and no known fault."""
    faulty = {error.name for error in diagnostics.errors}
    is_sound = np.array([item not in faulty for item in items.ids], bool)
    return np.asarray(is_sound & (items.keys[Kind.IMAGE] != 0))


def _nothing_to_use(source: str, options: Options, diagnostics: Diagnostics) -> SourceError:
    errors = diagnostics.errors or [InputError("", f"{source}: the options leave none of its items")]
    return nothing_usable(errors, options.on_error)


def _admit_index(items: Items, usable: Booleans, stored: StoredGrids, budget: Budget) -> Grid:
    """Choose the grid of the patch index, and take what the version's tables will need from the memory budget."""
    geometries = [source.geometry for source in items.sources_where(Kind.IMAGE, usable)]
    geometries.extend(stored.geometries.values())
    shapes = np.array([geometry.shape for geometry in geometries])
    grid = index_grid(shapes, budget.options)
    further_channels = sum(
        source.native.channels - 1 for of_kind in items.sources.values() for source in of_kind if source
    )
    budget.admit(channels=further_channels)
    budget.admit(patches=count_patches(grid, shapes))
    return grid


def _pending_sources(items: Items, pending: Mapping[str, Booleans]) -> dict[Kind, list[Source]]:
    return {Kind(kind): items.sources_where(kind, flags) for kind, flags in pending.items()}


def _check_compression(images: Mapping[str, Source], options: Options, diagnostics: Diagnostics) -> None:
    """Only a picture can be stored as the file that it is."""
    if options.compression != "source" or not options.copy_voxels:
        return
    others = [item for item, source in images.items() if not isinstance(source.array, Picture)]
    if not others:
        return
    if len(others) == len(images):
        raise OptionError("compression=source is for JPEG and PNG files that are an item each; use compression=zstd")
    diagnostics.warn("not a JPEG or PNG file, so stored with zstd", about=others)
