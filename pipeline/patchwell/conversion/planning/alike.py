"""Making scans alike. Each image is cropped, straightened, oriented and resampled, in that order and all in one go."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import numpy as np

from patchwell.config.option_types import MEDIAN
from patchwell.config.options import Options
from patchwell.conversion.planning.cropping import find_crops, stored_crops
from patchwell.conversion.planning.inputs import Inputs
from patchwell.conversion.planning.resources.memory_budget import Budget
from patchwell.conversion.planning.settings import Settings
from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.kinds import ARRAY_ANNOTATIONS, Kind
from patchwell.core.messages import some
from patchwell.core.space.geometry import Box
from patchwell.core.space.transform import Transform
from patchwell.core.units import Length, convert
from patchwell.formats.header import UnreadableError, shared
from patchwell.sources.grids.filters import LINEAR, even_taps
from patchwell.sources.grids.regridding import (
    cropped,
    known_spacing,
    median_spacing,
    oriented,
    resampled,
    resized,
    straightened,
)
from patchwell.sources.grids.resampling import Resampler, axis_maps
from patchwell.sources.source import Source
from patchwell.store.versions import Version

# The options that give the axes of a stored median their meaning.
_MEDIAN_DEPENDS_ON = ("orient", "axes", "spacing")
# With a step this near to 1, new voxels drift past the old ones so slowly that the noise forms visible bands.
_BANDING_STEP = 0.1
_NOTABLE_NOISE_SWING = 1.25


def make_alike(
    sources: Sequence[tuple[Inputs, Options]], settings: Settings, budget: Budget, previous: Version | None
) -> str | None:
    """Give each array the resampler that the options ask for, and reject the items that they don't suit.

    Args:
        sources: The inputs of each source, which are changed in place, with the options that they were opened with.
        settings: The options of the whole dataset.
        budget: The memory and threads that cropping may use.
        previous: The current version, whose median and boxes are used again.

    Returns:
        The voxel size that the items are resampled to, as `resample` would give it. A median has been worked out.
    """
    options = settings.options
    if not (options.orient or options.crop or options.resample or options.resize):
        return None
    known_crops = stored_crops(previous) if options.crop else {}
    grids = [_grids_before_scaling(inputs, own_options, budget, known_crops) for inputs, own_options in sources]

    first_inputs, _ = sources[0]
    every_grid = [pair for of_source in grids for pair in of_source.values()]
    if (options.resample or options.resize) and not options.orient:
        _warn_of_orientations((image for image, _ in every_grid), first_inputs.diagnostics)

    voxel_size = options.resample
    if voxel_size == MEDIAN:
        voxel_size = _stored_median(settings, previous) or _new_median(every_grid, first_inputs.diagnostics)

    for (inputs, _), of_source in zip(sources, grids, strict=True):
        images = inputs.sources[Kind.IMAGE]
        for item, (image, grid) in of_source.items():
            with _rejecting(item, image, inputs.diagnostics):
                resampler = _scaled(grid, voxel_size, image.traits.usual_unit, options)
                images[item] = replace(image, resampler=shared(resampler))
        for kind in ARRAY_ANNOTATIONS:
            _follow(images, inputs.sources.get(kind, {}), kind)
        if options.resample and not options.interpolation:
            _warn_of_bands(images, inputs.diagnostics)
    return voxel_size


def _grids_before_scaling(
    inputs: Inputs, options: Options, budget: Budget, known_crops: Mapping[int, Box | None]
) -> dict[str, tuple[Source, Resampler]]:
    """Return each image that can be cropped and oriented, with the resampler that does so."""
    images = inputs.sources[Kind.IMAGE]
    crops = find_crops(images, options, budget, known_crops, inputs.diagnostics) if options.crop else {}
    grids = {}
    for item, image in images.items():
        with _rejecting(item, image, inputs.diagnostics):
            grids[item] = (image, _before_scaling(image, crops.get(item, image.native.whole), options))
    return grids


def _follow(images: Mapping[str, Source], partners: dict[str, Source], kind: Kind) -> None:
    """Have masks or paired images, which lie on their images' native grids, go the same way from there."""
    for item, partner in partners.items():
        resampler = images[item].resampler
        if resampler:
            own = resampler.for_array(partner.native, nearest=kind.holds_class_ids)
            partners[item] = replace(partner, resampler=shared(own))


@contextmanager
def _rejecting(item: str, image: Source, diagnostics: Diagnostics) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        diagnostics.reject(InputError(item, f"{image.file.path}: {error}"))


def _before_scaling(image: Source, kept: Box, options: Options) -> Resampler:
    is_irregular = image.traits.tilted or image.traits.slice_depths
    if is_irregular and (options.orient or options.resample):
        grid = straightened(image.native, image.traits, kept)
    else:
        grid = cropped(image.native, kept)
    if not options.orient:
        return grid
    if image.native.ndim == 2:
        raise UnreadableError("it is 2D, and `orient` is for volumes")
    if image.traits.to_world is None:
        raise UnreadableError("its header doesn't say which way it lies, so it can't be oriented; drop `orient`")
    return grid.then(oriented(grid.after, image.traits.to_world @ grid.to_old, options.orient))


def _scaled(grid: Resampler, voxel_size: str | None, usual_unit: str | None, options: Options) -> Resampler | None:
    """Add the last step to a grid. Return None if all the steps together change nothing."""
    if voxel_size == MEDIAN:
        known_spacing(grid.after, usual_unit)  # There is no median only if this refuses every item.
    elif voxel_size:
        grid = grid.then(resampled(grid.after, voxel_size, usual_unit))
    elif options.resize:
        grid = grid.then(resized(grid.after, options.resize, options.keep_aspect))
    if grid == Resampler.identity(grid.before):
        return None
    if options.interpolation and grid.averages:
        return replace(grid, interpolation=options.interpolation)
    return grid


def _stored_median(settings: Settings, previous: Version | None) -> str | None:
    """Return the median of an earlier run. It stays, so that a new file doesn't have the others converted again."""
    if previous is None or previous.options.get("resample") != MEDIAN:
        return None
    if any(previous.options.get(name) != settings.to_store.get(name) for name in _MEDIAN_DEPENDS_ON):
        return None
    return previous.reading.get("resample")


def _new_median(grids: Sequence[tuple[Source, Resampler]], diagnostics: Diagnostics) -> str:
    """Work out the median voxel size of the items that have one. If none has, the word `median` is returned."""
    measured = []
    for image, grid in grids:
        try:
            measured.append((grid.after.shape, *known_spacing(grid.after, image.traits.usual_unit)))
        except UnreadableError:  # It is rejected when it comes to be resampled.
            continue
    if not measured:
        return MEDIAN
    # Images among volumes are refused later, in words of their own.
    ndim = max(len(shape) for shape, _, _ in measured)
    shapes, sizes, units = zip(*(row for row in measured if len(row[0]) == ndim), strict=True)
    unit = units[0]
    spacings = np.array(sizes) * [[convert(1.0, own_unit, unit)] for own_unit in units]
    voxel_size = ",".join(str(Length(size, unit)) for size in median_spacing(spacings, shapes).tolist())
    diagnostics.warn(f"resample=median is {voxel_size}, and stays so when files are added")
    return voxel_size


def _warn_of_orientations(images: Iterable[Source], diagnostics: Diagnostics) -> None:
    to_worlds = {image.traits.to_world for image in images if image.native.ndim == 3}
    codes = sorted({to_world.axis_codes for to_world in to_worlds if to_world})
    if len(codes) > 1:
        diagnostics.warn(
            f"the volumes lie in different orientations ({some(codes)}), and each is scaled along its own z, y and x; "
            "prepare with orient=RAS to make them alike"
        )


def _warn_of_bands(images: Mapping[str, Source], diagnostics: Diagnostics) -> None:
    banded = {}
    for image in {image.array_id: image for image in images.values() if image.resampler}.values():
        spacing = image.native.spacing
        if spacing and (spacing.unit or image.traits.usual_unit) == "mm":
            # Clinical scans have little noise beside their contrast, and a sinc would ring at their edges.
            continue
        least, most = _noise_range(image.to_native, image.geometry.extent)
        if most > _NOTABLE_NOISE_SWING * least:
            banded[image.array_id] = (least, most)
    if banded:
        least, most = next(iter(banded.values()))
        diagnostics.warn(
            f"so slight a change of voxel size makes the noise swing in bands, between {least:.2f} and {most:.2f} of "
            "its std; interpolation=sinc keeps it even, and interpolation=linear accepts that",
            about=list(banded),
        )


@lru_cache(maxsize=256)
def _noise_range(to_old: Transform, extent: tuple[int, ...]) -> tuple[float, float]:
    """Return the least and the most that linear filtering leaves of white noise, over the axes that form bands."""
    gains = []
    for axis in axis_maps(to_old):
        if abs(abs(axis.step) - 1) < _BANDING_STEP:
            length = extent[axis.new_axis]
            # The old axis is taken as longer at both ends, since its edges aren't what is asked about.
            gains.append(even_taps(0, length, abs(axis.step), 2.0, 2 * length + 4, LINEAR).noise_gains)
    return math.prod(float(gain.min()) for gain in gains), math.prod(float(gain.max()) for gain in gains)
