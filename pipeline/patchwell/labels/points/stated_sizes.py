"""Picks that count the voxels of another binning than their item's, by what their file or its folder says."""

import math
import re
from dataclasses import replace

import numpy as np

from patchwell.core.diagnostics import Diagnostics
from patchwell.core.units import VOXEL, Spacing, convert
from patchwell.fs.system.names import with_forward_slashes
from patchwell.labels.points.placement import Picks
from patchwell.labels.points.point_list import PointList

_SPACING_FOLDER = re.compile(r"(?:^|/)VoxelSpacing([0-9]{1,6}(?:\.[0-9]+)?)/")
# Sizes are rounded, as 10.012 is to 10.000 in a folder's name. Within this of a whole binning, they mean that binning.
_ROUNDING = 0.005
# What a header has if nobody set it.
_UNSET = 1.0
# Sizes that differ more than this are in different units.
_MOST_BINNING = 100


def size_of_folder(path: object) -> float | None:
    """Return the ångströms of the nearest VoxelSpacing folder in a path, as copick and the Data Portal have them."""
    sizes = _SPACING_FOLDER.findall(with_forward_slashes(str(path)))
    return (float(sizes[-1]) or None) if sizes else None


def with_stated_sizes(picks: Picks, points: PointList, diagnostics: Diagnostics) -> Picks:
    """Apply the pixel sizes that a list states, as far as its item's voxel size is known to compare them with."""
    spacing = picks.spacing
    if picks.shifts is not None and points.shifts_pixel_size and spacing is None:
        diagnostics.warn(
            "its voxel size is unknown, so refinement's offsets were taken to count its pixels; pass `spacing` if the "
            "particles were binned",
            about=[picks.item],
        )
        return replace(picks, coords=picks.coords + picks.shifts / points.shifts_pixel_size, shifts=None)

    is_open = picks.unit == VOXEL and not picks.picked_at and points.picked_in != picks.geometry.extent
    if not (is_open and points.pixel_size and spacing and spacing.unit):
        return picks
    in_header = convert(spacing.sizes[-1], spacing.unit, "angstrom")
    own_size = size_of_folder(picks.source.file.path if picks.source else picks.item) or in_header
    ratio = points.pixel_size / own_size
    if _UNSET in (own_size, points.pixel_size) or not 1 / _MOST_BINNING < ratio < _MOST_BINNING:
        return picks
    binning = _rounded(ratio)
    if binning == 1:
        return picks
    diagnostics.warn(
        f"its points were picked at {points.pixel_size:g} Å, and were scaled to its {own_size:g} Å; "
        "`point_spacing` overrides that",
        about=[picks.item],
    )
    coords = picks.coords
    if points.scales_from_corner:
        # Binning a volume keeps its edges in place, so the first voxel's centre moves.
        coords = coords + (1 - 1 / binning) / 2
    sizes = np.multiply(spacing.sizes, binning).tolist()
    return replace(picks, coords=coords, picked_at=Spacing(tuple(sizes), spacing.unit))


def _rounded(ratio: float) -> float:
    whole = round(ratio) if ratio >= 1 else 1 / round(1 / ratio)
    return whole if math.isclose(ratio, whole, rel_tol=_ROUNDING) else ratio
