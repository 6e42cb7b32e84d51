"""Finding and reading the masks that name their own classes: shapes, run lengths, segments and label images."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from patchwell.config.options import Options
from patchwell.conversion.planning.resources.memory_budget import Budget
from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.messages import counted, some
from patchwell.errors import SourceError, UnsettledError
from patchwell.formats.header import shared
from patchwell.formats.registry import DICOM, format_name, naming, takes_key
from patchwell.formats.zarr import image as zarr
from patchwell.fs.failures import reaching
from patchwell.fs.fingerprint import fingerprint
from patchwell.fs.paths import Location
from patchwell.labels.masks.formats import copick, ome_labels, registry
from patchwell.labels.masks.formats.collecting import Collector
from patchwell.labels.masks.formats.registry import PublishedFiles, Reader, UnclaimedError
from patchwell.labels.masks.formats.run_lengths import RunOptions
from patchwell.labels.masks.layers import Layer, layered_mask
from patchwell.labels.tables.large_files import MemoryLimit
from patchwell.sources.axes import Reading
from patchwell.sources.opening.files import open_files
from patchwell.sources.searching.discovery import FileFilter, Found, SkipFolder, find_files, list_files
from patchwell.sources.searching.settling import Settling
from patchwell.sources.source import Source

# Puts an array on its item's grid. It raises `SourceError` if the array doesn't fit there.
LayOn = Callable[[Source, Source], Source]


def find_masks(path: Location, key: str | None, skip: SkipFolder) -> tuple[list[Found], PublishedFiles]:
    """Sort the files of a file, folder or glob into plain arrays and the others.

    Raises:
        SourceError: There is neither, or no file has a use for the key.
    """
    try:
        listing = find_files(path, FileFilter(), skip)
        files = listing.files
        passed_over: Sequence[Found] = listing.sidecars
    except SourceError as error:
        texts = PublishedFiles() if error.passing else find_texts(path, skip)
        files = texts.files
        passed_over = texts.passed_over
        if not files:
            raise
    files = under_key(path, files, key)
    if files[0].name.lower().endswith(registry.TEXT_SUFFIXES):
        return [], PublishedFiles(texts=files, passed_over=passed_over)

    plain = []
    objects = []
    named = []
    with reaching(path):
        for file in files:
            if registry.is_dicom_object(file):
                objects.append(file)
            elif registry.is_named_array(file, was_named_alone=file.path == path):
                named.append(file)
            else:
                plain.append(file)
    # What lies among such files is what they were drawn on.
    if objects:
        plain = [file for file in plain if format_name(file.name) not in (DICOM, None) or file.path.is_dir()]
    if any(map(copick.run_of, named)):
        plain = [file for file in plain if not file.path.parent.name.startswith("VoxelSpacing")]
    return plain, PublishedFiles(dicom_objects=objects, arrays=named, passed_over=passed_over)


def find_texts(path: Location, skip: SkipFolder) -> PublishedFiles:
    """List the JSON files or the tables in a folder or glob."""
    base, entries = list_files(path, skip)
    return registry.text_files([Found(base, entry) for entry in entries])


def find_among_items(path: Location, items: Sequence[Found], skip: SkipFolder) -> PublishedFiles:
    """Look for annotations where there are no arrays but the items: inside them, or in text beside them."""
    with reaching(path):
        label_images = [found for file in items if file.path.is_dir() for found in ome_labels.within(file)]
    texts = find_texts(path, skip)
    if label_images:
        return PublishedFiles(arrays=label_images, passed_over=[*texts.texts, *texts.passed_over])
    return texts


def warn_of_passed_over(files: PublishedFiles, option: str, diagnostics: Diagnostics) -> None:
    """Warn of annotations that aren't read, since masks of another format lie in the same place."""
    names = [file.relative for file in files.passed_over if registry.seems_annotation(file)]
    if names:
        diagnostics.warn(
            f"{counted(len(names), 'file')} of shapes or run lengths left out, beside masks of another format: "
            f"{some(names)}; a glob in `{option}` chooses which are read"
        )


def under_key(path: Location, files: list[Found], key: str | None) -> list[Found]:
    """Return the files that have a use for a key. For a zarr image, that is the array inside it that the key names.

    Raises:
        SourceError: None has.
    """
    if key is None:
        return files
    inner = key.strip("/")
    chosen = []
    with reaching(path):
        for file in files:
            if takes_key(file.name) or f"/{file.relative}".endswith(f"/{inner}"):
                chosen.append(file)
            elif inner and ".." not in inner.split("/") and file.path.is_dir():
                chosen += _inside(file, inner)
    if not chosen:
        inside = [found.relative for file in files[:1] if file.path.is_dir() for found in ome_labels.within(file)]
        hint = f"; there is {some(inside)}" if inside else ", which is for HDF5, .npz and zarr"
        raise SourceError(f"{path}: none of its files has a use for the key {key!r}{hint}")
    return chosen


def _inside(image: Found, key: str) -> list[Found]:
    if key == zarr.LABELS:
        return list(ome_labels.within(image))
    candidates = [Found(image.base, f"{image.relative}/{name}") for name in (key, f"{zarr.LABELS}/{key}")]
    found = [file for file in candidates if file.path.is_dir() and zarr.is_image(file.path)][:1]
    if found and not ome_labels.owner(found[0]):
        raise SourceError(f"{found[0].path}: it is the image itself, and not one of its {zarr.LABELS}/")
    return found


@dataclass(frozen=True)
class Published:
    """What reading such files came to."""

    masks: dict[str, Source]
    # The items that none of them is about.
    unannotated: dict[str, Source]
    # The files that can't be read, and whose items are therefore unknown.
    unclaimed: list[InputError]


def read_published(
    images: Mapping[str, Source],
    files: PublishedFiles,
    options: Options,
    diagnostics: Diagnostics,
    *,
    reading: Reading,
    budget: Budget,
    settling: Settling,
    lay_on: LayOn,
) -> Published:
    """Make the mask of each item that the files are about. An item whose annotation is bad is rejected.

    Raises:
        SourceError: A file that is about many items is bad as a whole.
    """
    are_instances = options.mask_type == "instances"
    memory = MemoryLimit(options.memory, budget.reserved + budget.listed)
    folders = {file.path.parent for file in files.texts}
    collector = Collector(images, diagnostics, memory, numbers_objects=are_instances, folders=folders)
    reader = Reader(collector, RunOptions.of(options), is_only_file=len(files.files) == 1)
    unclaimed = []
    for read, of_format in ((reader.read_text, files.texts), (reader.read_dicom, files.dicom_objects)):
        for file in of_format:
            try:
                with naming(file.path):
                    stamp = fingerprint(file.path)
                if settling.is_recent(stamp.modified):
                    raise UnsettledError(settling.message(file.path))
                collector.begin(file, stamp.digest)
                read(file)
            except (UnclaimedError, UnsettledError) as error:
                if image := collector.image_of(file):
                    collector.faults.setdefault(image.id, error)
                elif reader.is_only_file or isinstance(error, UnsettledError):
                    raise
                else:
                    unclaimed.append(InputError.of(f"mask {file.relative}", error))
    budget.hold(collector.held_bytes)

    arrays = _array_layers(files.arrays, images, reader, replace(reading, key=None), budget, settling, lay_on)
    layers = defaultdict(list, collector.layers(f"{reader.run_options} {are_instances}"))
    if options.flip_masks:
        for item, own in layers.items():
            layers[item] = [replace(layer, source=lay_on(images[item], layer.source)) for layer in own]
    for item, more in arrays.items():
        layers[item] += more
    faults = collector.faults
    diagnostics.reject(*(InputError.of(item, error) for item, error in faults.items()))
    masks = {
        item: layered_mask(images[item], own, _listed(collector.classes_of(item), own))
        for item, own in layers.items()
        if item not in faults
    }
    unannotated = {item: image for item, image in images.items() if item not in masks and item not in faults}
    return Published(masks, unannotated, unclaimed)


def _listed(looked_for: Iterable[str], layers: Sequence[Layer]) -> tuple[str, ...]:
    """Return an item's classes in the order in which its files list them, which is that of their ids."""
    names = [*looked_for, *(name for layer in layers for name in (layer.name, *dict(layer.names).values()))]
    return shared(tuple(dict.fromkeys(filter(None, names))))


def _array_layers(
    files: Sequence[Found],
    items: Mapping[str, Source],
    reader: Reader,
    reading: Reading,
    budget: Budget,
    settling: Settling,
    lay_on: LayOn,
) -> dict[str, list[Layer]]:
    collector = reader.collector
    layers: defaultdict[str, list[Layer]] = defaultdict(list)
    for file in files:
        with reaching(file.path):
            images = [items[image.id] for image in reader.items_of_array(file)]
        if not images:
            collector.leave_out(file.relative)
            continue
        try:
            rows = _open_rows(file, images, reading, budget, settling)
            for image, row in zip(images, rows, strict=True):
                layers[image.id] += reader.namer_of(file)(lay_on(image, row))
        except SourceError as error:
            for image in images:
                collector.faults.setdefault(image.id, error)
    return layers


def _open_rows(
    file: Found, images: Sequence[Source], reading: Reading, budget: Budget, settling: Settling
) -> list[Source]:
    """Open an array, and return its part for each of these items. Raises `SourceError`."""
    # These formats name their axes, so the option is needed only to cut them up as their items were.
    axes = reading.axes if images[0].counted_by else None
    opened = open_files([file], replace(reading, axes=axes), budget.admit, settling)
    if opened.diagnostics.errors:
        error = opened.diagnostics.errors[0]
        error_type = UnsettledError if error.waits else SourceError
        raise error_type(error.message, passing=error.passing)
    rows = list(opened.sources.values())
    if len(rows) == 1 and not images[0].counted_by:
        return rows * len(images)
    if len(rows) != len(images):
        raise SourceError(f"{file.path}: it holds {counted(len(rows), 'mask')}, for {counted(len(images), 'item')}")
    return rows


def report_unannotated(published: Published, where: str, diagnostics: Diagnostics, *, may_lack: bool) -> None:
    """Reject the items that are left without a mask, unless they may be, and the files that may be to blame."""
    if not published.unannotated:
        if published.unclaimed:
            names = [error.name.removeprefix("mask ") for error in published.unclaimed]
            diagnostics.warn(f"{counted(len(names), 'mask')} that can't be read and that no item needs: {some(names)}")
        return
    diagnostics.reject(*published.unclaimed)
    if may_lack and published.masks and not published.unclaimed:
        return
    cause = (
        f"it has no mask in {where}; choose the images with `include` or `exclude`; "
        "missing_masks=unlabelled keeps it without one"
    )
    for item, image in published.unannotated.items():
        diagnostics.reject(InputError.of(item, image.fault(cause)))
