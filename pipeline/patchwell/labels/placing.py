"""Putting points on an item's voxels, and noticing when they are in the wrong unit or order."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import SourceError
from patchwell.geometry import Geometry
from patchwell.points import inside
from patchwell.units import VOXEL, Spacing, convert
from patchwell.wording import counted, dimensions

# Real pick lists have a few strays beyond the edge. More than both of these means a mistake.
_FEW_POINTS = 3
_FEW_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class Picks:
    """One file's points for one item, in the file's unit and in (z,) y, x order."""

    path: Path
    item: str
    geometry: Geometry
    coords: NDArray[np.float64]
    classes: list[str]
    order: str
    unit: str
    picked_at: Spacing | None

    def in_voxels(self) -> NDArray[np.float64]:
        ndim, spacing = self.geometry.ndim, self.geometry.spacing
        if not len(self.coords):
            return np.empty((0, ndim))
        if self.coords.shape[1] != ndim:
            raise SourceError(f"{self.path}: its points have {self.coords.shape[1]} axes, but {self.item} is {ndim}D")
        if self.unit == VOXEL and self.picked_at is None:
            return self.coords
        step = Spacing((1.0,), self.unit) if self.picked_at is None else self.picked_at
        if len(step.sizes) not in (1, ndim):
            raise SourceError(f"{self.path}: `point_spacing` has {len(step.sizes)} lengths, but {self.item} is {ndim}D")
        if spacing is None or spacing.unit is None or step.unit is None:
            raise SourceError(
                f"{self.path}: its points are in {step.unit}, but the voxel size of {self.item} is unknown; "
                "pass `spacing`, such as 10A"
            )
        return self.coords * step.sizes * convert(1.0, step.unit, spacing.unit) / spacing.sizes

    def count_outside(self) -> int:
        return int((~inside(self.in_voxels(), self.geometry.shape)).sum())


def check_placement(every: Sequence[Picks]) -> int:
    """The number of points outside their item. Raises `SourceError` if they are more than a few."""
    outside = [picks.count_outside() for picks in every]
    mostly = 2 * sum(outside) > sum(len(picks.coords) for picks in every)
    for picks, count in zip(every, outside, strict=True):
        if count > _allowance(picks) or (mostly and count):
            mends = [option for option, other in _other_readings(picks) if _fits(other, count)]
            advice = (
                f"they would fit with {' or '.join(mends[:3])}"
                if mends
                else "check `point_units`, `point_axes`, and `point_spacing` if they were picked at another binning"
            )
            raise SourceError(
                f"{picks.path}: {count:,} of {counted(len(picks.coords), 'point')} lie outside {picks.item} "
                f"({dimensions(picks.geometry.shape)}) when read as {picks.order} in {picks.unit}; {advice}"
            )
    return sum(outside)


def _allowance(picks: Picks) -> float:
    return max(_FEW_POINTS, _FEW_SHARE * len(picks.coords))


def _fits(picks: Picks, outside_now: int) -> bool:
    """Nearly all points inside, and not huddled in a corner as a unit that is too small would leave them."""
    reach = (picks.in_voxels() / picks.geometry.shape).max()
    return bool(reach > 0.1) and picks.count_outside() <= min(_allowance(picks), outside_now // 4)


def _other_readings(picks: Picks) -> Iterator[tuple[str, Picks]]:
    spacing = picks.geometry.spacing
    for unit in (VOXEL, *(("angstrom", "nm", "um", "mm") if spacing and spacing.unit else ())):
        yield f"point_units={unit}", replace(picks, unit=unit, picked_at=None)
    axes = "zyx"[-len(picks.order) :]
    in_file = picks.coords[:, [axes.index(axis) for axis in picks.order]]
    for order in map("".join, itertools.permutations(axes)):
        yield f"point_axes={order}", replace(picks, coords=in_file[:, [order.index(axis) for axis in axes]])
