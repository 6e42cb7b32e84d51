"""Telling the files of masks and paired images from those of the items, and pairing each with its item.

Either is called a *partner* here. What differs between the two is in `labels.array_annotations`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from patchwell.config.options import Options
from patchwell.conversion.input_errors import bad_ones
from patchwell.conversion.planning.labelling.published_masks import (
    find_among_items,
    find_masks,
    read_published,
    report_unannotated,
    under_key,
    warn_of_passed_over,
)
from patchwell.conversion.planning.resources.memory_budget import Budget
from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.kinds import ARRAY_ANNOTATIONS, Kind
from patchwell.core.messages import counted, some
from patchwell.errors import SourceError
from patchwell.formats.registry import NRRD, format_name
from patchwell.fs.paths import Location, is_within, split_key
from patchwell.fs.system.names import with_forward_slashes
from patchwell.labels.array_annotations import ARRAY_READINGS
from patchwell.labels.masks.formats.registry import PublishedFiles
from patchwell.labels.masks.layers import Layered
from patchwell.labels.masks.pictures import refuse_other_palettes
from patchwell.labels.matching.alignment import laid_on
from patchwell.labels.matching.names import words
from patchwell.labels.matching.pairing import awaited_layers, awaited_partners, pair
from patchwell.sources.axes import Reading
from patchwell.sources.opening.files import open_files
from patchwell.sources.searching.discovery import FileFilter, Found, find_files
from patchwell.sources.searching.settling import Settling
from patchwell.sources.source import Source
from patchwell.store.root import is_dataset

ANNOTATED = "annotated"


@dataclass(frozen=True, kw_only=True)
class PartnerFiles:
    """The files that hold the masks, or those that hold the paired images."""

    kind: Kind
    # The option that names them. `annotated` is read as `masks` is.
    option: str
    files: list[Found]
    # Those that name their own classes or items, which aren't among `files`.
    published: PublishedFiles
    # The array to take from each file.
    key: str | None
    # Both they and SOURCE were named as single files, so they belong together whatever their names.
    both_single: bool
    # The palette whose indices the stored masks hold.
    palette: bytes | None


@dataclass(frozen=True)
class _Pairing:
    """The outcome of opening the partners' files in one way, and pairing them with the items."""

    by_item: dict[str, Source]
    # The partners' files that can't be used.
    file_errors: list[InputError]
    # Its errors are about the items that are left without a partner.
    diagnostics: Diagnostics


def is_passed_over(folder: Location) -> bool:
    """Tell whether a folder is a Patchwell dataset, which is never read as an input."""
    # At a URL, the listing answers the first test, which saves a request for most folders.
    return (folder / "zarr.json").is_file() and is_dataset(folder)


def partners_path(options: Options, kind: Kind) -> str | None:
    """Return the option that says where the partners of this kind are."""
    path: str | None = getattr(options, kind.option)
    return path


def set_apart(
    source: Location, files: list[Found], options: Options, stored_palette: bytes | None
) -> tuple[list[Found], list[PartnerFiles]]:
    """Return those of SOURCE's files that are items, and the files of each kind of partner. All may share a folder.

    Raises:
        SourceError: The items and their partners can't be told apart.
    """
    kinds = [kind for kind in ARRAY_ANNOTATIONS if partners_path(options, kind)]
    item_files = files
    partners: list[PartnerFiles] = []
    wanted = [(kind, kind.option) for kind in kinds]
    if options.annotated:
        wanted.append((Kind.MASK, ANNOTATED))
    for kind, option in wanted:
        path, key = split_key(str(getattr(options, option)))
        if kind is Kind.MASK:
            partner_files, published = find_masks(path, key, is_passed_over)
        else:
            partner_files = under_key(path, find_files(path, FileFilter(), is_passed_over).files, key)
            published = PublishedFiles()
        both_single = files[0].path == source and any(file.path == path for file in partner_files[:1])
        others = _without(files, published.files)
        item_files = _without(item_files, published.files)
        base = (partner_files or published.files)[0].base
        if is_within(files[0].base, base) or is_within(base, files[0].base):
            source_places = _places(others)
            partner_places = _places(partner_files)
            includes_items = bool(others) and source_places <= partner_places
            # With a key, each file holds both an image and its partner, so there is nothing to set apart.
            if key is None or not includes_items:
                if includes_items:
                    same_place = path == source or source_places == partner_places
                    partner_files = _told_apart(others, partner_files, kind, kinds, same_place=same_place)
                item_files = _without(item_files, partner_files)
                if kind is Kind.MASK and not (partner_files or published.files):
                    published = find_among_items(path, item_files, is_passed_over)
                if not (item_files and (partner_files or published.files)):
                    raise SourceError(
                        f"{files[0].base}: the items and their {kind.noun}s are the same files; "
                        "tell them apart with a glob, or with PATH#KEY for an array in each file"
                    )
        if option == ANNOTATED and key is None:
            # A slab may lie among the masks, of which it is none.
            partners = [replace(other, files=_without(other.files, partner_files) or other.files) for other in partners]
        palette = stored_palette if option == Kind.MASK.option else None
        partners.append(
            PartnerFiles(
                kind=kind,
                option=option,
                files=partner_files,
                published=published,
                key=key,
                both_single=both_single,
                palette=palette,
            )
        )
    return _without_labels(item_files, options), partners


def _place(file: Found) -> str:
    return with_forward_slashes(f"{file.base}/{file.relative}")


def _places(files: list[Found]) -> set[str]:
    return set(map(_place, files))


def _without(files: list[Found], unwanted: list[Found]) -> list[Found]:
    unwanted_places = _places(unwanted)
    return [file for file in files if _place(file) not in unwanted_places]


def _without_labels(files: list[Found], options: Options) -> list[Found]:
    """Leave out an array of labels that lies among the items, unless it is the only file."""
    if not options.labels:
        return files
    path, key = split_key(options.labels)
    if key is not None:
        return files
    # Names are compared first, since a file's whole path is slow to make.
    others = [file for file in files if file.name != path.name or file.path != path]
    return others or files


def _told_apart(
    source_files: list[Found], candidates: list[Found], kind: Kind, given_kinds: Collection[Kind], *, same_place: bool
) -> list[Found]:
    """Pick the partners from among the items' files. Words such as `mask` mark them, unless all items have them."""
    source_places = _places(source_files)
    words_by_item = (set(words(file.relative)) for file in candidates if _place(file) in source_places)
    common_words = set.intersection(*words_by_item)

    def is_marked_as(file: Found, marked_kind: Kind) -> bool:
        markers = ARRAY_READINGS[marked_kind].marker_words
        return any(word in markers and word not in common_words for word in words(file.relative))

    outside_source = _without(candidates, source_files)
    searched = candidates if same_place else outside_source
    marked = [file for file in searched if is_marked_as(file, kind)]
    if marked:
        return marked
    return [file for file in outside_source if not any(is_marked_as(file, other) for other in given_kinds)]


def read_partners(
    images: Mapping[str, Source],
    options: Options,
    diagnostics: Diagnostics,
    *,
    files: PartnerFiles,
    budget: Budget,
    settling: Settling,
) -> dict[str, Source]:
    """Return each item's mask or paired image, laid on the item's own grid. An item that has none is rejected."""
    are_volumes = any(image.native.ndim == 3 for image in images.values())
    level_extents = frozenset(
        (image.traits.level.full_shape, image.native.extent) for image in images.values() if image.traits.level
    )
    reading = Reading(
        options.axes,
        files.key,
        None,
        are_volumes,
        any_channels=True,
        level_extents=level_extents,
        monochrome1="keep" if files.kind.holds_class_ids else options.monochrome1,
    )
    warn_of_passed_over(files.published, files.option, diagnostics)
    if not files.published.files:
        return _read_arrays(images, options, diagnostics, files, reading, budget, settling)

    if files.option == ANNOTATED:  # These name the columns of the masks' table.
        options = options.model_copy(update={"id_column": None, "label_column": None})
    # Slicer crops and moves a segmentation as it likes, and always says where to.
    trusting = options.model_copy(update={"trust_headers": True})

    def lay_on(image: Source, mask: Source) -> Source:
        is_from_slicer = format_name(mask.file.name) == NRRD
        return laid_on(image, mask, Kind.MASK, trusting if is_from_slicer else options, diagnostics)

    published = read_published(
        images, files.published, options, diagnostics, reading=reading, budget=budget, settling=settling, lay_on=lay_on
    )
    if files.files and published.unannotated:
        arrays = _read_arrays(published.unannotated, options, diagnostics, files, reading, budget, settling)
        return published.masks | arrays
    if files.files:
        names = [file.relative for file in files.files]
        diagnostics.warn(f"every item has annotations of another format, so these masks were left out: {some(names)}")
    may_lack = files.option == ANNOTATED or options.missing_masks == "unlabelled"
    report_unannotated(published, getattr(options, files.option), diagnostics, may_lack=may_lack)
    return published.masks


def _read_arrays(
    images: Mapping[str, Source],
    options: Options,
    diagnostics: Diagnostics,
    files: PartnerFiles,
    reading: Reading,
    budget: Budget,
    settling: Settling,
) -> dict[str, Source]:
    """As `read_partners`, for the files that pair with the items by name."""
    kind = files.kind
    pairing = _open_and_pair(images, options, files, reading, budget, settling)
    channels_come_first = (options.axes or "").startswith("c")
    if pairing.diagnostics.errors and channels_come_first and ARRAY_READINGS[kind].may_join_channel_files:
        joined = _open_and_pair(images, options, files, replace(reading, any_channels=False), budget, settling)
        if len(joined.diagnostics.errors) < len(pairing.diagnostics.errors):
            pairing = joined
    for axes in _one_hot_axes(reading.volumes) if kind.holds_class_ids else ():
        if pairing.diagnostics.errors and any("axes" in error.message for error in pairing.file_errors):
            one_hot = _open_and_pair(images, options, files, replace(reading, axes=axes), budget, settling)
            if len(one_hot.diagnostics.errors) < len(pairing.diagnostics.errors):
                pairing = one_hot

    # A file that can't be read matters only if an item is left without its partner.
    unreadable = bad_ones(pairing.file_errors)
    is_lacking = bool(bad_ones(pairing.diagnostics.errors))
    if is_lacking:
        diagnostics.reject(*(replace(error, name=f"{kind.noun} {error.name}") for error in unreadable))
    diagnostics.include(pairing.diagnostics)
    if unreadable and not is_lacking:
        names = [error.name for error in unreadable]
        diagnostics.warn(f"{counted(len(names), kind.noun)} that can't be read and that no item needs: {some(names)}")

    partners = {}
    for item, as_stored in pairing.by_item.items():
        try:
            _refuse_itself(images[item], as_stored, kind, has_key=bool(files.key or options.key))
            partners[item] = laid_on(images[item], as_stored, kind, options, diagnostics)
        except SourceError as error:
            diagnostics.reject(InputError.of(item, error))
    return partners


def _one_hot_axes(are_volumes: bool) -> tuple[str, str]:
    """Return the axes to try for masks that have one more than their images, and don't say which it is."""
    spatial = "zyx" if are_volumes else "yx"
    return f"c{spatial}", f"{spatial}c"


def _refuse_itself(image: Source, partner: Source, kind: Kind, *, has_key: bool) -> None:
    """Raise `SourceError` for a mask that is its image, as through a link or the wrong key."""
    if not kind.holds_class_ids or isinstance(partner.array, Layered) or partner.fingerprint != image.fingerprint:
        return
    if partner.array == image.array or not has_key:
        raise partner.fault("the mask is the image itself; name another file, or another array with PATH#KEY")


def _open_and_pair(
    images: Mapping[str, Source],
    options: Options,
    files: PartnerFiles,
    reading: Reading,
    budget: Budget,
    settling: Settling,
) -> _Pairing:
    kind = files.kind
    opened = open_files(files.files, reading, budget.admit, settling)
    if files.palette is not None:
        refuse_other_palettes(opened.sources, files.palette, opened.diagnostics)
    file_errors = opened.diagnostics.errors

    diagnostics = Diagnostics()
    for warning in opened.diagnostics.warnings:
        diagnostics.warn(f"{kind.noun}s: {warning}")
    partners = ARRAY_READINGS[kind].prepare_pictures(opened.sources, diagnostics)
    unreadable = [error.name for error in file_errors]
    by_item = pair(
        images,
        partners,
        kind,
        diagnostics,
        both_single=files.both_single,
        unreadable=unreadable,
        are_instances=options.mask_type == "instances",
        may_lack=files.option == ANNOTATED or (kind is Kind.MASK and options.missing_masks == "unlabelled"),
    )
    pairing = _Pairing(by_item, file_errors, diagnostics)
    _excuse_waiting(pairing, images, kind)
    return pairing


def _excuse_waiting(pairing: _Pairing, images: Mapping[str, Source], kind: Kind) -> None:
    """Have an item wait, and not be rejected, if its partner is still being written."""
    unsettled = {error.name: error.message for error in pairing.file_errors if error.waits}
    if not unsettled:
        return
    errors = pairing.diagnostics.errors
    unpaired = {error.name: images[error.name] for error in errors}
    messages = awaited_partners(unpaired, unsettled, kind)
    if kind.holds_class_ids and unpaired:
        messages = awaited_layers(images, unsettled) | messages
    if not (messages or pairing.by_item):
        # Single files and series belong together whatever their names.
        messages = dict.fromkeys(unpaired, next(iter(unsettled.values())))
    for position, error in enumerate(errors):
        if error.name in messages:
            errors[position] = InputError(error.name, messages[error.name], waits=True)
