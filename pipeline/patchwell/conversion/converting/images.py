"""Converting images, small or large: each is measured, stored in the smallest type that will do, and recorded."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from patchwell.config.options import Options
from patchwell.conversion.converting.downcast import Downcast, Store, downcast
from patchwell.conversion.statistics.measure import Measurement, Voxels, measure
from patchwell.core.arrays import Floats, Integers
from patchwell.sources.source import Source
from patchwell.store.parts.encoding import Encoding
from patchwell.store.parts.item_record import ImageStatistics, ItemFlag, ItemRecord, ItemRecords, Origin

Stored = TypeVar("Stored")

# Outliers dominate a std that is this many times the std without them.
_OUTLIER_DOMINANCE = 10


def are_alike(first: Source, second: Source) -> bool:
    """Say whether two images can be converted together."""
    if first.traits.padding or second.traits.padding:
        return False
    return _common_traits(first) == _common_traits(second)


def _common_traits(source: Source) -> tuple[object, ...]:
    traits = source.traits
    grid = (source.native, source.resampler, traits.level)
    return *grid, source.dtype, traits.terms, traits.calibrated, traits.to_world is None


def convert_images(
    sources: Sequence[Source], origins: Sequence[Origin], voxels: Voxels, options: Options, store: Store
) -> list[tuple[Downcast, ItemRecords]]:
    """Convert images or paired images that `are_alike`.

    Args:
        sources: Each image's source.
        origins: What is to be recorded of each source.
        voxels: Their values, held whole or read in shards. They are clipped here if `options` says so.
        options: The options of the run.
        store: Encodes some of the items of `voxels`, and is called again for those that lose too much.

    Returns:
        For each stored type, the images that have it and the records that their part is to keep.

    Raises:
        UnreadableError: Some image's values can't be stored as `options` asks.
    """
    if not options.copy_voxels:
        options = options.model_copy(update={"dtype": "keep"})
    first = sources[0]
    measurement = measure(voxels, options.clip, first.traits.padding)
    converted = []
    for group in downcast(voxels.dtype, measurement.with_padding, options, store):
        items = group.items.tolist()
        of_group = measurement if len(items) == len(sources) else measurement.take(group.items)
        statistics = ImageStatistics(
            encoding=group.encoding,
            errors=group.errors,
            flags=_flags(first, of_group, group.encoding, options),
            moments=of_group.moments,
            thresholds=of_group.threshold(is_dark=options.foreground == "dark"),
            knots=None if voxels.knots is None else voxels.knots[group.items],
        )
        to_world = [sources[item].to_world for item in items]
        records = ItemRecords.of_images(
            [origins[item] for item in items], statistics, to_world=to_world, terms=first.traits.terms
        )
        converted.append((group, records))
    return converted


def convert_image(
    source: Source,
    origin: Origin,
    voxels: Voxels,
    options: Options,
    store: Callable[[Encoding], tuple[Stored, Floats]],
) -> tuple[Stored, ItemRecord]:
    """Convert a single image as `convert_images` does.

    `store` returns what it made with an encoding, and each channel's summed squared error.

    Returns:
        What `store` made last, and the record that the image's part is to keep.
    """
    attempts = []

    def store_row(_: Integers, encoding: Encoding) -> Floats:
        stored, squared_errors = store(Encoding(encoding.dtype, encoding.scale[0], encoding.offset[0]))
        attempts.append(stored)
        return squared_errors[None]

    ((_, records),) = convert_images([source], [origin], voxels, options, store_row)
    return attempts[-1], records.first()


def _flags(source: Source, measurement: Measurement, encoding: Encoding, options: Options) -> Integers:
    """Return the sum of each image's flags. `source` stands for them all."""
    moments = measurement.moments
    is_wide = encoding.dtype.kind == "f" and encoding.dtype.itemsize > 2
    stayed_wide = is_wide and options.dtype == "auto" and options.max_error
    common = 0
    if source.traits.calibrated:
        common += ItemFlag.CALIBRATED.value
    if measurement.padding:
        common += ItemFlag.PADDED.value
    if source.resampler:
        common += ItemFlag.REGRIDDED.value
    if options.foreground == "dark":
        common += ItemFlag.DARK_FOREGROUND.value
    flags = np.full(len(moments.mean), common + (ItemFlag.STAYED_WIDE.value if stayed_wide else 0), np.int64)
    flags[moments.non_finite.any(axis=1)] = common + ItemFlag.NON_FINITE.value
    flags += ItemFlag.OUTLIERS.value * (moments.std > _OUTLIER_DOMINANCE * measurement.spread).any(axis=1)
    flags += ItemFlag.CONSTANT.value * (moments.min == moments.max).all(axis=1)
    return flags
