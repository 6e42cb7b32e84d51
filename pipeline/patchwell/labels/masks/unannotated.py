"""Putting what the options say on each mask: which values and which regions are unannotated, and what it holds."""

from collections.abc import Mapping
from dataclasses import replace

from patchwell.config.options import Options
from patchwell.core.diagnostics import Diagnostics
from patchwell.core.mask_reading import PLAIN, MaskReading
from patchwell.labels.classes import ChosenClasses
from patchwell.labels.masks.layers import names_in, within_region
from patchwell.labels.masks.values import named_value, parse_value
from patchwell.sources.source import Source


def within_regions(
    images: Mapping[str, Source], masks: Mapping[str, Source], regions: Mapping[str, Source], diagnostics: Diagnostics
) -> dict[str, Source]:
    """Limit the masks to the regions in `annotated`. An item that has only a region gets a mask that says just that."""
    rejected = {error.name for error in diagnostics.errors}
    everywhere = [item for item in images if item not in regions and item not in rejected]
    if everywhere:
        diagnostics.warn("`annotated` has no file for it, so its labels hold everywhere", about=everywhere)
    limited = {item: within_region(images[item], masks.get(item), region) for item, region in regions.items()}
    return {**masks, **limited}


def with_reading(masks: dict[str, Source], options: Options, chosen: ChosenClasses) -> dict[str, Source]:
    """Have the masks read as `ignore` and `mask_type` say."""
    ignored = set()
    for text in (*(options.ignore or ()), *chosen.ignored):
        value = parse_value(text)
        ignored.add(named_value(text) if value is None else value)
    reading = MaskReading(tuple(sorted(ignored)), holds_instances=options.mask_type == "instances")
    if reading == PLAIN:
        return masks
    return {item: replace(mask, mask_reading=reading) for item, mask in masks.items()}


def named_classes_in(mask: Source) -> list[str]:
    """Return each class that a mask looks for by name. One that `ignore` lists is no class."""
    ignored = mask.mask_reading.ignored
    return [name for name in dict.fromkeys(names_in(mask)) if named_value(name) not in ignored]
