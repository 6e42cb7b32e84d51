"""Converting one image, small or large: it is measured, stored in the smallest type that will do, and recorded."""

from collections.abc import Callable

from patchwell.config.options import Options
from patchwell.conversion.converting.downcast import Stored, downcast
from patchwell.conversion.statistics.measure import Measurement, Voxels, measure
from patchwell.core.arrays import Floats
from patchwell.sources.source import Source
from patchwell.store.parts.encoding import Encoding
from patchwell.store.parts.item_record import ImageStatistics, ItemFlag, ItemRecord, Origin

# Outliers dominate a std that is this many times the std without them.
_OUTLIER_DOMINANCE = 10


def convert_image(
    source: Source,
    origin: Origin,
    voxels: Voxels,
    options: Options,
    store: Callable[[Encoding], tuple[Stored, Floats]],
) -> tuple[Stored, ItemRecord]:
    """Convert an image or a paired image.

    Args:
        source: The image's source.
        origin: What is to be recorded of that source.
        voxels: Its values, held whole or read in shards. They are clipped here if `options` says so.
        options: The options of the run.
        store: Encodes `voxels`, and is called again if that loses too much. It returns what it made, and each
            channel's summed squared error.

    Returns:
        What `store` made last, and the record that the image's part is to keep.

    Raises:
        UnreadableError: The values can't be stored as `options` asks.
    """
    if not options.copy_voxels:
        options = options.model_copy(update={"dtype": "keep"})
    measurement = measure(voxels, options.clip, source.traits.padding)
    stored, encoding, error = downcast(voxels.dtype, measurement.with_padding, options, store)
    statistics = ImageStatistics(
        encoding=encoding,
        error=error,
        flags=_flags(source, measurement, encoding, options),
        moments=measurement.moments,
        threshold=measurement.threshold(is_dark=options.foreground == "dark"),
        knots=voxels.knots,
    )
    return stored, ItemRecord.of_image(origin, statistics, to_world=source.to_world, terms=source.traits.terms)


def _flags(source: Source, measurement: Measurement, encoding: Encoding, options: Options) -> int:
    moments = measurement.moments
    is_wide = encoding.dtype.kind == "f" and encoding.dtype.itemsize > 2
    flags = []
    if any(moments.non_finite):
        flags.append(ItemFlag.NON_FINITE)
    elif is_wide and options.dtype == "auto" and options.max_error:
        flags.append(ItemFlag.STAYED_WIDE)
    if any(moments.std > _OUTLIER_DOMINANCE * measurement.spread):
        flags.append(ItemFlag.OUTLIERS)
    if all(moments.min == moments.max):
        flags.append(ItemFlag.CONSTANT)
    if source.traits.calibrated:
        flags.append(ItemFlag.CALIBRATED)
    if measurement.padding:
        flags.append(ItemFlag.PADDED)
    if source.resampler:
        flags.append(ItemFlag.REGRIDDED)
    if options.foreground == "dark":
        flags.append(ItemFlag.DARK_FOREGROUND)
    return sum(flags)
