"""Working out an item's new grid from the options that make scans alike.

Each function gives one step as a `Resampler`, or None if the step would change nothing. They raise `UnreadableError`
if their option doesn't suit the item.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.core.lazy import import_extra
from patchwell.core.space.geometry import Box, Geometry, triple
from patchwell.core.space.transform import Transform
from patchwell.core.units import Spacing, convert, parse_target_sizes
from patchwell.formats.header import Traits, UnreadableError
from patchwell.sources.axes import check_size
from patchwell.sources.grids.filters import usual_gap
from patchwell.sources.grids.resampling import Resampler

# Header spacings are float32, so sizes that are closer than this are the same.
_SAME_SIZE = 1e-6
# nnU-Net's figures for telling thick slices from an ordinary axis, and for the size that it gives them.
_ANISOTROPY = 3
_THICK_SLICE_PERCENTILE = 10


def cropped(geometry: Geometry, kept: Box) -> Resampler:
    """Plan keeping one box. This is a first step, and is given even if the box is all of the item."""
    if kept == geometry.whole:
        return Resampler.identity(geometry)
    to_old = Transform.scaling((1, 1, 1), kept.start)
    return Resampler(geometry, replace(geometry, extent=kept.shape), to_old, kept=kept)


def straightened(geometry: Geometry, traits: Traits, kept: Box) -> Resampler:
    """Plan the regular grid that holds one box of a series with uneven gaps or a tilt. This is a first step.

    The grid has the slices' own pixels, and goes straight across them at their usual gap.
    """
    assert traits.to_world is not None
    matrix = traits.to_world.matrix
    to_next_slice = matrix[:3, 0]
    in_plane = matrix[:3, 1:3]
    # By how many rows and columns each slice lies beside the one before.
    slide = np.linalg.lstsq(in_plane, to_next_slice)[0]
    mean_gap = np.linalg.norm(to_next_slice - in_plane @ slide)
    slide = np.where(traits.tilted & (abs(slide) > _SAME_SIZE), slide, 0)

    depths = traits.slice_depths or range(geometry.extent[0])
    step = usual_gap(depths)
    kept_depths = depths[kept.slices()[0]]
    thickness = kept_depths[-1] - kept_depths[0]
    whole_slide = np.rint(slide * thickness).astype(np.int64)
    extent = triple([round(thickness / step) + 1, *(kept.shape[1:] + abs(whole_slide))])

    to_old = np.eye(4)
    to_old[:3, 0] = [step, *(-slide * step)]
    to_old[:3, 3] = [kept_depths[0], *(kept.start[1:] + np.minimum(whole_slide, 0))]
    sizes = [mean_gap * step, *np.linalg.norm(in_plane, axis=0)]
    after = replace(geometry, extent=extent, spacing=Spacing(tuple(float(f"{size:.7g}") for size in sizes), "mm"))
    check_size(after)
    crop = None if kept == geometry.whole else kept
    return Resampler(geometry, after, Transform.from_matrix(to_old), kept=crop, depths=traits.slice_depths)


@lru_cache(maxsize=256)
def oriented(geometry: Geometry, to_world: Transform, code: str) -> Resampler | None:
    """Plan the option `orient`, which swaps and mirrors a volume's axes until x, y and z point as `code` says."""
    orientations = import_extra("nibabel", "medical").orientations
    present = orientations.io_orientation(to_world.nifti)
    if np.isnan(present).any():
        raise UnreadableError("its affine is flat, so it can't be oriented; mend its header, or drop `orient`")
    # nibabel has a row for each of the new x, y and z: the old axis that it is, and -1 if that runs backwards.
    rows = orientations.ornt_transform(orientations.axcodes2ornt(code), present)[::-1]
    order = [2 - int(axis) for axis, _ in rows]
    to_old = Transform.reorienting(order, [direction < 0 for _, direction in rows], geometry.extent)
    if to_old == Transform.identity():
        return None
    spacing = geometry.spacing
    if spacing:
        spacing = Spacing(tuple(spacing.sizes[axis] for axis in order), spacing.unit)
    after = replace(geometry, extent=triple(geometry.extent[axis] for axis in order), spacing=spacing)
    return Resampler(geometry, after, to_old)


def known_spacing(geometry: Geometry, usual_unit: str | None) -> tuple[tuple[float, ...], str]:
    """Return an item's voxel size and its unit, which is `usual_unit` if the header gave none."""
    spacing = geometry.spacing
    unit = (spacing.unit or usual_unit) if spacing else None
    if spacing is None or not unit:
        raise UnreadableError("its voxel size is unknown, so it can't be resampled; pass `spacing`, such as 10A")
    return spacing.sizes, unit


@lru_cache(maxsize=256)
def resampled(geometry: Geometry, wanted: str, usual_unit: str | None) -> Resampler | None:
    """Plan the option `resample`, which asks for a voxel size.

    Voxel 0 stays where it is, so that a position divided by the spacing is still its coordinate.
    """
    targets, target_unit = parse_target_sizes(wanted)
    if len(targets) == 1:
        targets *= geometry.ndim
    if len(targets) != geometry.ndim:
        raise UnreadableError(f"it is {geometry.ndim}D, which resample={wanted} doesn't suit")
    old_sizes, unit = known_spacing(geometry, usual_unit)
    sizes = tuple(convert(new, target_unit, unit) if new else old for new, old in zip(targets, old_sizes, strict=True))
    ratios = [new / old for new, old in zip(sizes, old_sizes, strict=True)]
    steps = [1.0 if abs(ratio - 1) < _SAME_SIZE else ratio for ratio in ratios]
    if not all(1e-6 < step < 1e6 for step in steps):
        raise UnreadableError(f"resample={wanted} is {ratios[-1]:.3g} times its voxel size; is the unit right?")
    extent = triple(_rounded(old / step) for old, step in zip(geometry.shape, steps, strict=True))
    after = replace(geometry, extent=extent, spacing=Spacing(sizes, unit))
    return _checked(Resampler(geometry, after, Transform.scaling(steps)))


@lru_cache(maxsize=256)
def resized(geometry: Geometry, wanted: tuple[int | None, ...], keep_aspect: bool = False) -> Resampler | None:
    """Plan the option `resize`, which asks for a shape, or with `keep_aspect` for the box to fit into.

    The outer edges stay where they are, as in image libraries.
    """
    ndim = geometry.ndim
    if len(wanted) not in (1, ndim):
        raise UnreadableError(f"it is {ndim}D, which a `resize` of {len(wanted)} sides doesn't suit")
    if len(wanted) == 1:
        wanted = wanted * ndim
    sides = list(zip(wanted, geometry.shape, strict=True))
    if keep_aspect:
        zoom = min(new / old for new, old in sides if new)
        extent = triple(_rounded(old * zoom) if new else old for new, old in sides)
    else:
        extent = triple(new or old for new, old in sides)
    steps = [old / new for old, new in zip(geometry.extent, extent, strict=True)]
    shifts = [(step - 1) / 2 for step in steps]
    spacing = geometry.spacing
    if spacing:
        spacing = Spacing(tuple(np.multiply(spacing.sizes, steps[-ndim:]).tolist()), spacing.unit)
    after = replace(geometry, extent=extent, spacing=spacing)
    return _checked(Resampler(geometry, after, Transform.scaling(steps, shifts)))


def median_spacing(spacings: Floats, shapes: Sequence[Sequence[int]]) -> Floats:
    """Return nnU-Net's target voxel size for items with these voxel sizes and shapes, given a row an item.

    It is each axis's median. But an axis of thick slices would lose the thinner scans' detail that way, so it takes
    its 10th percentile, and is never finer than the other axes.
    """
    target: Floats = np.median(spacings, axis=0)
    shape = np.median(shapes, axis=0)
    coarsest = int(target.argmax())
    other_size = np.delete(target, coarsest).max()
    is_thick = target[coarsest] > _ANISOTROPY * other_size
    is_short = shape[coarsest] * _ANISOTROPY < np.delete(shape, coarsest).min()
    if is_thick and is_short:
        target[coarsest] = max(np.percentile(spacings[:, coarsest], _THICK_SLICE_PERCENTILE), other_size)
    return target


def _rounded(length: float) -> int:
    return max(math.floor(length + 0.5), 1)


def _checked(resampler: Resampler) -> Resampler | None:
    """Refuse a result that is absurdly large or small, and drop a scaling that changes nothing."""
    check_size(resampler.after)
    steps = resampler.to_old.steps
    if any(step > 2 * length for step, length in zip(steps, resampler.before.extent, strict=True)):
        raise UnreadableError("one new voxel would be larger than all of it; is the unit of `resample` right?")
    return None if all(step == 1 for step in steps) else resampler
