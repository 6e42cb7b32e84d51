"""How much disk space a run will take, and whether there is that much."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import gettempdir

import numpy as np

from patchwell.config.options import Options
from patchwell.conversion.converting.scratch import streams_of
from patchwell.conversion.planning.items import compression_of, is_linked, is_packed
from patchwell.core.kinds import Kind
from patchwell.core.space.geometry import Geometry
from patchwell.core.units import format_bytes
from patchwell.errors import DatasetError
from patchwell.fs import files
from patchwell.fs.paths import Location, is_local
from patchwell.sources.source import Source, once_per_stack
from patchwell.store.parts.layout import halvings
from patchwell.store.parts.part import Part

# zstd rarely gains more than this on images, so a run that is short of space by more is refused.
_BEST_ZSTD_GAIN = 4
# What a channel's moments and quantiles take.
_STATISTICS_BYTES = 250


@dataclass(frozen=True, kw_only=True)
class Space:
    """The bytes that a run needs, and those that are free.

    Attributes:
        likely: What the new parts take if nothing compresses.
        least: The least that they can be expected to take.
        scratch: What unpacking compressed sources takes, during the run only.
        free: What is free at OUTPUT, or None for a URL.
        free_for_scratch: For a URL, sources are unpacked in the temporary folder. This is what is free there, if
            that is known.
        advice: The options that would make the dataset smaller.
    """

    likely: int
    least: int
    scratch: int
    free: int | None
    free_for_scratch: int | None
    advice: tuple[str, ...]

    @property
    def shortage(self) -> str | None:
        """A sentence that says what space is lacking, or None if there may be enough."""
        if self.free_for_scratch is not None and self.scratch > self.free_for_scratch:
            return (
                f"the run needs {format_bytes(self.scratch)} to unpack sources, but {gettempdir()} has "
                f"{format_bytes(self.free_for_scratch)} free; set TMPDIR to another folder, or take fewer `workers`"
            )
        if self.free is None or self.least + self.scratch <= self.free:
            return None
        unpacking = f" and {format_bytes(self.scratch)} to unpack sources" if self.scratch else ""
        return (
            f"the run needs about {format_bytes(self.likely)}{unpacking}, but the disk has {format_bytes(self.free)} "
            f"free; choose another OUTPUT, or shrink it with {', '.join(self.advice)}"
        )

    def check(self, output: Location) -> None:
        """Raise `DatasetError` if space is lacking."""
        if self.shortage:
            raise DatasetError(f"{output}: {self.shortage}")


def estimate_space(
    output: Location,
    pending: Mapping[Kind, Sequence[Source]],
    options: Options,
    threads: int,
    without_levels: Sequence[Part] = (),
) -> Space:
    """Estimate what converting these sources takes, and adding levels to some stored images."""
    likely = sum(int(part.stored_bytes * _levels_share(part.geometry(0))) for part in without_levels)
    least = likely
    for kind, sources in pending.items():
        for own_likely, own_least in map(once_per_stack(partial(_array_bytes, kind=kind, options=options)), sources):
            likely += own_likely
            least += own_least

    all_sources = [source for sources in pending.values() for source in sources]
    # At worst, each thread is at work on one of the largest streams.
    stream_sizes = sorted(stream.nbytes for stream in streams_of(all_sources))
    free_for_scratch = None
    if not is_local(output) and not options.scheduler:
        free_for_scratch = files.free_bytes(Path(gettempdir()))
    return Space(
        likely=likely,
        least=least,
        scratch=sum(stream_sizes[-threads:]),
        free=files.free_bytes(output),
        free_for_scratch=free_for_scratch,
        advice=_advice(all_sources, options),
    )


def _array_bytes(source: Source, kind: Kind, options: Options) -> tuple[int, int]:
    """Return what one array adds to `Space.likely` and to `Space.least`."""
    if is_linked(kind, options):
        return source.geometry.channels * _STATISTICS_BYTES, 0
    size = plain_bytes(source, kind, options)
    if options.pyramid and not is_packed(source):
        size += int(size * _levels_share(source.geometry))
    compression = compression_of(source, kind, options)
    if not kind.holds_class_ids:
        return size, size // _best_gain(source, compression, options)
    # Compressed class ids take next to nothing, and empty chunks take nothing.
    return 0 if compression == "zstd" else size, 0


def _levels_share(geometry: Geometry) -> float:
    """Return the size of an item's coarser levels, as a fraction of its own."""
    shrinkages = np.cumprod([math.prod(factors) for factors in halvings(geometry)])
    return float((1 / shrinkages).sum())


def plain_bytes(source: Source, kind: str, options: Options) -> int:
    """Return what an array is likely to take, before any zstd and without leaving out a mask's empty chunks."""
    geometry = source.geometry
    if kind == Kind.MASK:
        return geometry.voxels
    statistics = geometry.channels * _STATISTICS_BYTES
    if compression_of(source, kind, options) == "source":
        return statistics + source.size
    return statistics + geometry.values * _bytes_a_value(source, options)


def _bytes_a_value(source: Source, options: Options) -> int:
    # Linked items are cut into the same packs as with dtype=keep, and so have the same percentiles.
    if options.dtype == "keep" or not options.copy_voxels:
        return source.dtype.itemsize
    if options.dtype == "auto":
        return min(source.dtype.itemsize, 2)
    return np.dtype(options.dtype).itemsize


def _best_gain(source: Source, compression: str, options: Options) -> int:
    """Return the factor by which an image may turn out smaller than `plain_bytes` says."""
    if compression == "zstd":
        return _BEST_ZSTD_GAIN
    may_fit_a_byte = options.dtype == "auto" and compression != "source" and source.dtype.itemsize > 1
    return 2 if may_fit_a_byte else 1


def _advice(sources: Sequence[Source], options: Options) -> tuple[str, ...]:
    advice = []
    sources = list({id(source.array): source for source in sources}.values())  # One row stands for its stack.
    if options.compression != "source" and any(source.is_picture and not source.resampler for source in sources):
        advice.append("compression=source")
    if options.compression == "none":
        advice.append("compression=zstd")
    if options.dtype in ("keep", "float32"):
        advice.append("dtype=auto")
    if any(source.dtype.itemsize > 1 for source in sources):
        advice.append("dtype=uint8 (with `clip` and a larger `max_error`)")
    advice.append("`resample`, `resize`, `include` or `exclude`")
    return tuple(advice)
