"""Opening SOURCE, and the masks and paired images that go with it, from headers alone."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from patchwell.config.options import Options
from patchwell.conversion.input_errors import along_with, nothing_usable
from patchwell.conversion.planning.items import origin_of
from patchwell.conversion.planning.labelling.annotations import settled_classes
from patchwell.conversion.planning.labelling.download_masks import read_download_masks
from patchwell.conversion.planning.labelling.masks_and_targets import (
    ANNOTATED,
    is_passed_over,
    read_partners,
    set_apart,
)
from patchwell.conversion.planning.resources.memory_budget import Budget
from patchwell.conversion.planning.settings import Settings
from patchwell.conversion.planning.stored_sources import StoredSource, stored_fingerprint
from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.kinds import Kind
from patchwell.core.messages import some
from patchwell.errors import DatasetError, SourceError
from patchwell.formats.registry import takes_key
from patchwell.formats.zarr import image as zarr
from patchwell.fs.failures import reaching
from patchwell.fs.fingerprint import fingerprint
from patchwell.fs.paths import Location, path_below
from patchwell.labels.item_labels import read_spacings
from patchwell.labels.masks.unannotated import with_reading, within_regions
from patchwell.sources.axes import Reading
from patchwell.sources.channel_choice import choose_channels, name_channels
from patchwell.sources.downloads import nnunet
from patchwell.sources.downloads.cases import Download
from patchwell.sources.layouts import choose_reconstruction, run_name
from patchwell.sources.opening.files import open_files
from patchwell.sources.opening.listed import listed_file, open_channel_lists
from patchwell.sources.pictures import unify_channels, warn_of_turned_photos
from patchwell.sources.searching.discovery import FileFilter, Found, Listing, find_files, matches
from patchwell.sources.source import Source

_MASK_LIKE = re.compile(r"(?i)(?<![a-z])(masks?|seg|segmentations?|labels?|gt)(?![a-z])")
_SPLIT_FOLDER = re.compile(r"(?:(?<![a-zA-Z])(?i:train|test)|Train|Test)(?=[^/]*/)")
# The annotations that refer to an image's pixels, and what a warning calls them.
_DRAWN_ON_PIXELS = {Kind.MASK: "masks", Kind.PAIRED: "paired images", Kind.POINTS: "points"}


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The arrays that a run has found.

    Attributes:
        file_filter: Which paths below SOURCE the options ask for.
        sources: The arrays by kind and by item. A rejected item is among the images if its header could be read.
        diagnostics: The warnings and the bad inputs.
        tried: The paths below SOURCE that were to be read as images.
        passed_over: The paths below SOURCE that are there, but are no images of this dataset.
    """

    file_filter: FileFilter
    sources: dict[str, dict[str, Source]]
    diagnostics: Diagnostics
    tried: set[str]
    passed_over: set[str]

    def has_use_for(self, key: str) -> bool:
        """Tell whether a key chooses the array in any of the images' files, or names every one of them."""
        ending = f"/{key.strip('/')}"
        return any(map(takes_key, self.tried)) or all(f"/{file}".endswith(ending) for file in self.tried)


def open_inputs(source: Location, settings: Settings, budget: Budget, stored: StoredSource | None) -> Inputs:
    """Find and open the images, and pair their masks and paired images with them.

    Raises:
        SourceError: No image can be opened, or the files can't make one dataset.
    """
    options = settings.options
    layout = settings.layout
    diagnostics = Diagnostics()

    within = ""
    if layout and layout.folder != source:
        within = path_below(source, layout.folder)
    download = layout.download if layout else None
    has_download_masks = download is not None and "masks" in settings.filled
    file_filter = FileFilter(
        options.include,
        options.exclude,
        within,
        among=download.case_of if download else None,
        first_formats_only=stored is not None and bool(stored.rows) and stored.version.first_reading_rules == 1,
    )
    listed = _listed_files(source, download, options) if download and download.is_listed else []
    if listed:
        listing = Listing([file for files in listed for file in files])
    else:
        listing = find_files(source, file_filter, skip=is_passed_over, stored=stored.files() if stored else ())
    diagnostics.include(listing.diagnostics)
    to_pair = options.model_copy(update={"masks": None}) if has_download_masks else options
    files, partners = set_apart(source, listing.files, to_pair, _stored_palette(settings, stored))
    if layout and layout.by_run:
        files = choose_reconstruction(layout.folder, files, diagnostics)
    tried = {file.relative for file in files}
    passed_over = {file.relative for file in listing.files} - tried
    tried.update(error.name for error in listing.diagnostics.errors)
    budget.admit(files=len(files) + sum(len(partner.files) for partner in partners))

    reading = replace(Reading.of(options), stored_ids=_ids_by_file(stored))
    if any(len(of_case) > 1 for of_case in listed):
        opened = open_channel_lists(listed, reading, budget.admit, settings.settling)
    else:
        opened = open_files(files, reading, budget.admit, settings.settling)
    diagnostics.include(opened.diagnostics)
    images = opened.sources
    _stamp_without_labels(images, stored)
    if not images:
        errors = diagnostics.errors or [InputError("", f"{source}: none of its files holds an image")]
        raise nothing_usable(errors, options.on_error)
    if layout and layout.by_run:
        images = _named_after(run_name, images)
    if download:
        images = _named_after(lambda file: download.case_of[file.relative].id, images)
    unmatched_globs = _exclude_series(images, listing.unmatched_globs, options)
    unify_channels(images, diagnostics)
    if layout and layout.channel_names:
        name_channels(images, layout.channel_names)
    if options.channels:
        choose_channels(images, options.channels, diagnostics)
    if layout and layout.is_nnunet:
        nnunet.calibrate_ct(images)
        if not options.spacing:
            nnunet.apply_sidecars(images, settings.settling, diagnostics, is_stored_without=_lacks_spacing(stored))
    if unmatched_globs:
        diagnostics.warn(f"no file matches {some(unmatched_globs)}")
    _warn_of_files(files, diagnostics, has_annotations=bool(partners) or options.labels is not None)
    _warn_of_images(images, options, diagnostics)

    sources: dict[str, dict[str, Source]] = {Kind.IMAGE: images}
    with along_with(diagnostics.errors):
        if layout and layout.spacing_table and not options.spacing:
            settings.settling.require(layout.spacing_table)
            for item, spacing in read_spacings(layout.spacing_table, images).items():
                images[item] = replace(images[item], native=replace(images[item].native, spacing=spacing))
        if download and has_download_masks:
            sources[Kind.MASK] = read_download_masks(images, download, settings, budget, diagnostics)
        for partner_files in partners:
            found = read_partners(
                images, options, diagnostics, files=partner_files, budget=budget, settling=settings.settling
            )
            if partner_files.option == ANNOTATED:
                found = within_regions(images, sources.get(Kind.MASK, {}), found, diagnostics)
            sources[partner_files.kind] = found
        if options.masks:
            sources[Kind.MASK] = with_reading(sources[Kind.MASK], options, settled_classes(settings))
    return Inputs(
        file_filter=file_filter, sources=sources, diagnostics=diagnostics, tried=tried, passed_over=passed_over
    )


def _listed_files(source: Location, download: Download, options: Options) -> list[list[Found]]:
    """Return the files of each listed case that is wanted. Globs match a case's name, or any of its paths."""
    listed = []
    for case in download.cases:
        names = (case.id, *case.images)
        is_included = not options.include or any(matches(name, options.include) for name in names)
        if is_included and not any(matches(name, options.exclude) for name in names):
            listed.append([listed_file(source, file) for file in case.images])
    if not listed:
        raise SourceError(f"{source}: `include` and `exclude` leave none of its cases")
    return listed


def _ids_by_file(stored: StoredSource | None) -> dict[str, list[str]]:
    ids = defaultdict(list)
    if stored:
        for row, item in stored.items():
            ids[stored.version.files[row]].append(item)
    return dict(ids)


def _lacks_spacing(stored: StoredSource | None) -> bool:
    """Say whether a source has stored items, none of which has a spacing."""
    if not stored or not stored.rows:
        return False
    try:
        return not stored.version.images.voxel_sizes[list(stored.rows)].any()
    except DatasetError:  # Its items are converted again anyway.
        return False


def _stamp_without_labels(images: dict[str, Source], stored: StoredSource | None) -> None:
    """Take `labels/` out of the fingerprints of OME-Zarr images, so that changing a label converts no image.

    An image that was stored with a fingerprint of the whole folder keeps that, as long as it holds.
    """
    if not any(isinstance(image.array, zarr.ChunkedArray) for image in images.values()):
        return
    kept = {stored_fingerprint(stored.version, row) for row in stored.rows} if stored else set()
    # The rows of an array share one `Found`.
    stamps: dict[str, tuple[Found, int]] = {}
    for item, image in images.items():
        if not isinstance(image.array, zarr.ChunkedArray):
            continue
        file = image.file
        if file.relative not in stamps:
            stamps[file.relative] = file, image.fingerprint
            with reaching(file.path):
                if (file.path / zarr.LABELS).is_dir() and origin_of(image, 0).fingerprint not in kept:
                    file = replace(file, without=zarr.LABELS)
                    stamps[file.relative] = file, fingerprint(*file.stamped).digest
        file, digest = stamps[file.relative]
        if file.without:
            images[item] = replace(image, file=file, fingerprint=digest)


def _stored_palette(settings: Settings, stored: StoredSource | None) -> bytes | None:
    """Return the palette of the stored masks, which holds until `masks` or `classes` is changed."""
    if stored and all(stored.options.get(name) == settings.to_store.get(name) for name in ("masks", "classes")):
        return stored.record.mask_palette
    return None


def _named_after(name_of: Callable[[Found], str], images: Mapping[str, Source]) -> dict[str, Source]:
    """Give each item the name that a layout has for its file, unless that is empty."""
    renamed = {}
    for item, image in images.items():
        name = name_of(image.file)
        new_id = name + item.removeprefix(image.file.id) if name else item
        renamed[new_id] = replace(image, id=new_id)
    return renamed


def _exclude_series(images: dict[str, Source], unmatched_globs: list[str], options: Options) -> list[str]:
    """Remove the series whose ids `exclude` matches, and return the globs that still match nothing.

    The series of one DICOM folder have no paths of their own to be excluded by.
    """
    globs = [glob for glob in unmatched_globs if glob in options.exclude]
    unwanted = [item for item, image in images.items() if image.file.members and matches(item, globs)]
    for item in unwanted:
        del images[item]
    return [glob for glob in unmatched_globs if not any(matches(item, [glob]) for item in unwanted)]


def _warn_of_files(files: list[Found], diagnostics: Diagnostics, *, has_annotations: bool) -> None:
    """Warn of files whose paths suggest that they weren't meant as training images."""
    if not has_annotations:
        mask_like = [file.relative for file in files if _MASK_LIKE.search(file.relative)]
        if 0 < len(mask_like) < len(files):
            diagnostics.warn(f"{some(mask_like, 2)} were read as images; if they are masks, pass `masks` or `exclude`")
    split_folders = (_SPLIT_FOLDER.search(file.relative) for file in files)
    if len({folder[0].lower() for folder in split_folders if folder}) > 1:
        diagnostics.warn("SOURCE has train and test folders, and both were taken; `include` chooses one")


def _warn_of_images(images: Mapping[str, Source], options: Options, diagnostics: Diagnostics) -> None:
    """Pass on what the headers gave cause to say, once for all the rows of a stack."""
    by_array = {image.array_id: image for image in images.values()}
    for array_id, image in by_array.items():
        for warning in image.warnings:
            diagnostics.warn(warning, about=[array_id])
    drawn = [noun for kind, noun in _DRAWN_ON_PIXELS.items() if getattr(options, kind.option)]
    warn_of_turned_photos(images, drawn, diagnostics)
