"""Sorting the DICOM files of one folder into series, and telling those that only accompany a scan."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from patchwell.formats.dicom.repeats import Slices, are_even, by_position, depths_of
from patchwell.formats.dicom.series import Series, differ
from patchwell.formats.dicom.slices import DicomSlice

_TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT")
_SCOUT = re.compile(r"(?i)(?<![a-z])(locali[sz]ers?|scouts?|topogram|scanogram|surview|survey)(?![a-z])")
# With one of these words, a "survey" is the examination itself.
_DIAGNOSTIC = re.compile(r"(?i)(?<![a-z])(skeletal|bone|marrow|mets|metastatic|myeloma)(?![a-z])")
_REPORT = re.compile(r"(?i)\b(dose[ _](report|info|record)|patient[ _]protocol|screen[ _]?(save|shot|capture))")
# Two planes count as crossing if the cosine of the angle between them is below this.
_CROSSING_COSINE = 0.5
# With more slices than this in one plane for each in another, it is a volume with reference images.
_MOST_IMBALANCE = 3
# Fewer slices don't show that they lie on a regular grid.
_LEAST_IN_STACK = 3


@dataclass
class Sorted:
    """What the files of a folder make up."""

    volumes: list[Series] = field(default_factory=list)
    images: list[Series] = field(default_factory=list)
    # The names of the files that carry a series' id, and only show where it lies.
    references: list[str] = field(default_factory=list)


def sort_into_series(files: Sequence[Slices], *, may_join: bool) -> Sorted:
    """Sort a folder's files. With `may_join`, slices that each have a series id of their own may make a volume."""
    groups: defaultdict[object, Slices] = defaultdict(list)
    for slices in filter(None, files):
        first = slices[0]
        if _stands_alone(slices):
            groups[first.frame.path] += slices
        else:
            groups[first.series_uid, first.series_number] += slices
    result = Sorted()
    for slices in groups.values():
        kept, references = _without_references(slices)
        result.references += Series(references).files
        if len(kept) > 1:
            result.volumes.append(Series(kept))
        else:
            result.images.append(Series(kept))
    if may_join:
        _join_lone_slices(result)
    # A series in one file takes that file's name. Those of many files take the folder's, which only one can have.
    if sum(len(volume.files) > 1 for volume in result.volumes) > 1:
        result.volumes = _named(result.volumes)
    return result


def _stands_alone(slices_of_file: Slices) -> bool:
    first = slices_of_file[0]
    if first.is_localizer or (len(slices_of_file) > 1 and not first.is_mosaic):
        return True
    # The radiographs of one series are views, not slices.
    return not first.position and first.modality not in _TOMOGRAPHIC_MODALITIES


def _named(volumes: list[Series]) -> list[Series]:
    """Name each series by its number, or by its UID if that number is absent or shared."""
    uses = Counter(volume.slices[0].series_number for volume in volumes)
    named = []
    for volume in volumes:
        first = volume.slices[0]
        has_own_number = first.series_number and uses[first.series_number] == 1
        named.append(replace(volume, name=first.series_number if has_own_number else first.series_uid))
    return named


def _without_references(slices: Slices) -> tuple[Slices, Slices]:
    """Split a series into its slices, and the few images that don't fit them and are evidently of another kind."""
    grid, _ = Counter(map(_grid, slices)).most_common(1)[0]
    usual = next(dicom_slice for dicom_slice in slices if _grid(dicom_slice) == grid)
    fitting = [dicom_slice for dicom_slice in slices if _fits(dicom_slice, usual)]
    odd = [dicom_slice for dicom_slice in slices if not _fits(dicom_slice, usual)]
    if not odd or not usual.is_placed or len(fitting) <= len(odd) or _has_three_planes(slices):
        return slices, []
    types = {dicom_slice.image_type for dicom_slice in fitting}
    if all(dicom_slice.image_type not in types for dicom_slice in odd) and not stacks_among(odd):
        return fitting, odd
    # A reformat's reference image may have its type, but crosses the slices and is numbered before or after them.
    numbers = [dicom_slice.instance_number or 0 for dicom_slice in fitting]
    is_apart = not min(numbers) <= (odd[0].instance_number or 0) <= max(numbers)
    if len(odd) == 1 and is_apart and odd[0].is_placed and _cross(odd[0], usual):
        return fitting, odd
    return slices, []


def _grid(dicom_slice: DicomSlice) -> tuple[object, ...]:
    orientation = tuple(round(cosine, 2) for cosine in dicom_slice.orientation or ())
    return dicom_slice.frame.shape, dicom_slice.pixel_size, orientation, dicom_slice.is_placed


def _fits(dicom_slice: DicomSlice, usual: DicomSlice) -> bool:
    if dicom_slice.frame.shape != usual.frame.shape or dicom_slice.is_placed != usual.is_placed:
        return False
    return not (differ(dicom_slice.orientation, usual.orientation) or differ(dicom_slice.pixel_size, usual.pixel_size))


def _cross(first: DicomSlice, second: DicomSlice) -> bool:
    return bool(abs(first.normal @ second.normal) < _CROSSING_COSINE)


def _has_three_planes(slices: Slices) -> bool:
    """Whether the slices lie in just three directions that cross, none of which has nearly all."""
    placed = [dicom_slice for dicom_slice in slices if dicom_slice.is_placed]
    counts = Counter(dicom_slice.orientation for dicom_slice in placed)
    if len(counts) != 3 or max(counts.values()) > _MOST_IMBALANCE * min(counts.values()):
        return False
    first, second, third = {dicom_slice.orientation: dicom_slice for dicom_slice in placed}.values()
    return _cross(first, second) and _cross(second, third) and _cross(first, third)


def _join_lone_slices(result: Sorted) -> None:
    """Make volumes of the single images that lie on a regular grid, by their series number if that is shared."""
    for by_number in (True, False):
        lone = [image.slices[0] for image in result.images]
        joined: set[str] = set()
        for stack in stacks_among(lone, by_number=by_number):
            if are_even(np.diff(np.sort(depths_of(stack, stack[0])))):
                result.volumes.append(Series(stack))
                joined.update(dicom_slice.file_name for dicom_slice in stack)
        result.images = [image for image in result.images if image.files[0] not in joined]


def stacks_among(lone_slices: Iterable[DicomSlice], *, by_number: bool = False) -> list[Slices]:
    """Find the images that look like the slices of one scan, whatever their series ids say."""
    alike = defaultdict(list)
    for lone in lone_slices:
        if lone.is_placed and not lone.is_localizer:
            number = lone.series_number if by_number else ""
            alike[lone.patient, lone.modality, lone.description, number, _grid(lone)].append(lone)
    stacks = [stack for stack in alike.values() if len(stack) >= _LEAST_IN_STACK]
    return [stack for stack in stacks if len(by_position(stack)) >= _LEAST_IN_STACK]


def is_scout_or_report(series: Series) -> bool:
    """Whether a series is a scout, a localiser, a dose report or a screen save, by its own tags."""
    slices = series.slices
    first = slices[0]
    if all(dicom_slice.is_localizer for dicom_slice in slices) or _has_three_planes(slices):
        return True
    # Workstations call their reformats screen saves, and a CT's scout is a projection, so a stack is neither.
    is_stack = bool(stacks_among(slices))
    if not is_stack and _REPORT.search(" ".join((*first.image_type, first.description))):
        return True
    if first.modality not in _TOMOGRAPHIC_MODALITIES or not _SCOUT.search(first.description):
        return False
    if is_stack and (first.modality != "MR" or _DIAGNOSTIC.search(first.description)):
        return False
    # In fMRI, a "localizer" is a time series.
    places = {(dicom_slice.position, dicom_slice.orientation) for dicom_slice in slices}
    return len(places) == len(slices) or not first.is_placed


def may_be_capture(series: Series) -> bool:
    """Whether a series is stored as screen captures and reference images are. So are many published 2D images."""
    first = series.slices[0]
    if len(series.slices) == 1 and first.modality in _TOMOGRAPHIC_MODALITIES and "DERIVED" in first.image_type:
        return True
    return all(dicom_slice.is_secondary_capture and not dicom_slice.is_placed for dicom_slice in series.slices)


def has_one_direction(series: Series) -> bool:
    """Whether a series could be one volume, going by the directions of its slices."""
    return not any(differ(dicom_slice.orientation, series.slices[0].orientation) for dicom_slice in series.slices)
