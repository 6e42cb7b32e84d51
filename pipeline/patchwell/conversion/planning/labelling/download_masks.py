"""The masks of a download whose layout says which file is whose, so that nothing is paired by name."""

from collections.abc import Mapping

from patchwell.conversion.planning.resources.memory_budget import Budget
from patchwell.conversion.planning.settings import Settings
from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.kinds import Kind
from patchwell.errors import SourceError
from patchwell.labels.masks.layers import Layer, layered_mask
from patchwell.labels.matching.alignment import laid_on
from patchwell.sources.axes import Reading
from patchwell.sources.downloads.cases import Download
from patchwell.sources.opening.files import open_files
from patchwell.sources.searching.discovery import Found
from patchwell.sources.source import Source


def read_download_masks(
    images: Mapping[str, Source], download: Download, settings: Settings, budget: Budget, diagnostics: Diagnostics
) -> dict[str, Source]:
    """Return each item's mask, on the item's own grid. An item with a mask file that can't be used is rejected."""
    options = settings.options
    classes_of = {item: download.case_of[image.file.relative].masks for item, image in images.items()}
    files = [Found(images[item].file.base, file) for item, classes in classes_of.items() for file in classes]
    budget.admit(files=len(files))
    opened = open_files(
        files, Reading(options.axes, None, None, True, any_channels=True), budget.admit, settings.settling
    )
    for warning in opened.diagnostics.warnings:
        diagnostics.warn(f"masks: {warning}")
    faults = {error.name: error for error in opened.diagnostics.errors}
    by_file = {source.file.relative: source for source in opened.sources.values() if not source.counted_by}

    masks = {}
    for item, classes in classes_of.items():
        image = images[item]
        fault = next((faults[file] for file in classes if file in faults), None)
        if fault:
            diagnostics.reject(InputError(item, fault.message, waits=fault.waits))
        elif classes or options.missing_masks != "unlabelled":
            try:
                masks[item] = laid_on(image, _joined(image, classes, by_file), Kind.MASK, options, diagnostics)
            except SourceError as error:
                diagnostics.reject(InputError.of(item, error))
    return masks


def _joined(image: Source, classes: Mapping[str, str], by_file: Mapping[str, Source]) -> Source:
    if not classes:
        raise SourceError(f"{image.file.path}: it has no mask; missing_masks=unlabelled keeps it without one")
    for file in classes:
        if file not in by_file:
            raise SourceError(f"{image.file.base / file}: it is no mask of one volume; `exclude` leaves it out")
    layers = [Layer(by_file[file], name) for file, name in classes.items()]
    if len(layers) == 1 and not layers[0].name:
        return layers[0].source
    return layered_mask(image, layers)
