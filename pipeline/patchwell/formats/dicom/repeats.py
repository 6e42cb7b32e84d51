"""Telling apart the acquisitions of one series: echoes, time points, b-values and phases."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.core.messages import some
from patchwell.formats.arrays.views import View
from patchwell.formats.dicom.slices import DicomSlice
from patchwell.formats.dicom.tags import Acquisition
from patchwell.formats.header import UnreadableError

# Positions are written with a few decimals only.
_GAP_TOLERANCE = 0.02
_SAME_POSITION_MM = 1e-3

Slices = list[DicomSlice]


@dataclass(frozen=True, slots=True)
class Regrouped(View):
    """Marks a volume whose slices aren't those that instance numbers would give it, so that its key differs too."""


@dataclass(frozen=True)
class Repeats:
    """The volumes of a series, each in the order of its positions."""

    volumes: list[Slices]
    warnings: tuple[str, ...] = ()
    # Whether instance numbers alone would have mixed them.
    is_regrouped: bool = False


def are_even(gaps: Floats) -> bool:
    """Whether the gaps between slices are the same, but for rounding."""
    return bool(np.ptp(gaps) <= _GAP_TOLERANCE * max(gaps.mean(), 1.0))


def stored_order(dicom_slice: DicomSlice) -> tuple[float, int]:
    """A sort key for the order in which slices are numbered."""
    return dicom_slice.instance_number or 0, dicom_slice.frame.number


def depths_of(slices: Slices, first: DicomSlice) -> Floats:
    """Return how far each slice lies along the normal of `first`."""
    depths: Floats = np.array([dicom_slice.position for dicom_slice in slices]) @ first.normal
    return depths


def by_position(slices: Slices) -> list[Slices]:
    """List the slices at each position, along their normal."""
    depths = depths_of(slices, slices[0])
    order = np.argsort(depths, kind="stable")
    breaks = np.flatnonzero(np.diff(depths[order]) > _SAME_POSITION_MM) + 1
    return [sorted((slices[index] for index in indices), key=stored_order) for indices in np.split(order, breaks)]


def split_repeats(slices: Slices) -> Repeats:
    """Sort placed slices of one direction into volumes. Raises `UnreadableError` where acquisitions would be mixed."""
    positions = by_position(slices)
    for group in positions:
        if len({(dicom_slice.instance_uid, dicom_slice.frame.number) for dicom_slice in group}) < len(group):
            raise UnreadableError(f"{_names(group)} lie at one position; `exclude` the copies")
    counts = {len(group) for group in positions}
    if len(counts) == 1 and counts != {1}:
        repeats = _matched(positions, slices)
        if all(len({dicom_slice.acquisition.contrast for dicom_slice in volume}) == 1 for volume in repeats.volumes):
            return repeats

    is_one_grid = counts == {1} and _is_regular(slices)
    if parts := _overlapping_parts(slices, is_one_grid):
        volumes = [volume for part in parts for volume in split_repeats(part).volumes]
        warning = f"its series holds {len(volumes)} acquisitions at different positions, and gives as many items"
        return Repeats(volumes, (warning,), is_regrouped=True)
    if counts == {1}:
        return Repeats([[group[0] for group in positions]])
    raise UnreadableError(
        f"{_names(max(positions, key=len))} lie at one position, and the others weren't all imaged alike; "
        "add the missing files, or `exclude` the copies"
    )


def by_acquisition(volumes: list[Slices]) -> list[Slices]:
    """Order volumes by their tags, which unlike their instance numbers mean the same in every study."""
    return sorted(volumes, key=lambda volume: _acquisition_order(volume[0]))


def _names(slices: Slices) -> str:
    return some(list(dict.fromkeys(dicom_slice.file_name for dicom_slice in slices)))


def _acquisition_order(dicom_slice: DicomSlice) -> tuple[Acquisition, tuple[float, int]]:
    return dicom_slice.acquisition, stored_order(dicom_slice)


def _matched(positions: list[Slices], slices: Slices) -> Repeats:
    """Make a volume of the first acquisition at every position, one of the second, and so on."""
    ordered = [sorted(group, key=_acquisition_order) for group in positions]
    # Items are numbered as the slices at the first position are.
    rank = {dicom_slice.frame: number for number, dicom_slice in enumerate(positions[0])}
    volumes = sorted(map(list, zip(*ordered, strict=True)), key=lambda volume: rank[volume[0].frame])
    warnings = [f"each position was imaged {len(volumes)} times, so the series gives as many items"]
    tied = next((group for group in ordered if len(set(map(_acquisition_order, group))) < len(group)), None)
    if tied and len(positions) > 1:
        if not _follow_each_other(volumes, slices):
            raise UnreadableError(
                f"{_names(tied)} lie at one position, and no tag tells their acquisitions apart; "
                "give each acquisition a folder"
            )
        warnings.append("no tag tells its acquisitions apart, so the order of their files' names did")
    by_number = list(map(list, zip(*positions, strict=True)))
    return Repeats(volumes, tuple(warnings), is_regrouped=volumes != by_number)


def _follow_each_other(volumes: list[Slices], slices: Slices) -> bool:
    """Whether the files of each volume were found one after the other, which arbitrary names wouldn't be."""
    found = {dicom_slice.frame.path: None for dicom_slice in slices}
    rank = {path: number for number, path in enumerate(found)}
    ranks = [{rank[dicom_slice.frame.path] for dicom_slice in volume} for volume in volumes]
    return all(max(numbers) - min(numbers) == len(numbers) - 1 for numbers in ranks)


def _is_regular(slices: Slices) -> bool:
    return len(slices) < 3 or are_even(np.diff(np.sort(depths_of(slices, slices[0]))))


def _overlapping_parts(slices: Slices, is_one_grid: bool) -> list[Slices]:
    """Split slices by the first tag whose values each cover the same stretch. The list is empty if none does."""
    tags: list[Callable[[Acquisition], Hashable]] = [lambda acquisition: acquisition.contrast]
    # A scanner may fill one regular grid in several interleaved passes.
    if not is_one_grid:
        tags += [lambda acquisition: acquisition.time_point, lambda acquisition: acquisition.number]
    for tag in tags:
        by_value = defaultdict(list)
        for dicom_slice in sorted(slices, key=_acquisition_order):
            by_value[tag(dicom_slice.acquisition)].append(dicom_slice)
        parts = list(by_value.values())
        if len(parts) < 2 or min(map(len, parts)) < 2:
            continue
        # Nor do interleaved passes become volumes because one of them lacks a slice.
        is_contrast = tag is tags[0]
        if not is_contrast and not all(map(_is_regular, parts)):
            continue
        spans = sorted((depths.min(), depths.max()) for depths in (depths_of(part, slices[0]) for part in parts))
        if all(start < stop - _SAME_POSITION_MM for (_, stop), (start, _) in pairwise(spans)):
            return parts
    return []
