"""Describing a DICOM series as one volume, or as one for each of its acquisitions."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats
from patchwell.core.messages import some
from patchwell.core.space.transform import Transform
from patchwell.core.units import SCANNER
from patchwell.formats.arrays.regions import Region
from patchwell.formats.arrays.views import Rescaled, Stacked, View
from patchwell.formats.dicom.repeats import Regrouped, are_even, by_acquisition, split_repeats, stored_order
from patchwell.formats.dicom.slices import DicomSlice
from patchwell.formats.dicom.tags import Vector
from patchwell.formats.header import COLOUR_NAMES, BlockArray, Header, Traits, UnreadableError, world_transform

# The cosine of the angle between the normal and the line through the slices, below which they count as sheared.
_LEAST_UNSHEARED_COSINE = 0.9998
# DICOM counts to the left and posterior, and NIfTI to the right and anterior.
_LPS_TO_RAS = np.diag([*SCANNER["lps"], 1.0])
_NO_RESCALE = (1, 0)


@dataclass(frozen=True)
class Series:
    """The slices that belong together, in the order in which they were found."""

    slices: list[DicomSlice]
    # Tells it from the folder's other series. It is empty for the only one.
    name: str = ""

    @property
    def files(self) -> list[str]:
        """The name of each of its files, once."""
        return list(dict.fromkeys(dicom_slice.file_name for dicom_slice in self.slices))


@dataclass(frozen=True, slots=True)
class _Inverted(View):
    """Shows `total - stored`, which keeps the stored type."""

    total: int

    def read(self, region: Region) -> NDArray[Any]:
        values: NDArray[Any] = self.dtype.type(self.total) - self.inner.read(region)
        return values


def series_headers(series: Series, *, as_channels: bool = False) -> list[Header]:
    """Describe a series as a volume, or as one for each time point or echo if its positions were imaged repeatedly.

    They are in the order of their instance numbers, or with `as_channels` in that of their echoes, b-values and times.
    """
    slices = series.slices
    _check_alike(slices, "size", lambda dicom_slice: dicom_slice.frame.shape)
    _check_alike(slices, "pixel size", lambda dicom_slice: dicom_slice.pixel_size)
    if not all(dicom_slice.is_placed for dicom_slice in slices):
        ordered, warnings = _in_stated_order(series)
        return [_volume_header(ordered, warnings)]
    _check_alike(slices, "direction", lambda dicom_slice: dicom_slice.orientation)
    repeats = split_repeats(slices)
    if len(repeats.volumes) == 1:
        return [_volume_header(repeats.volumes[0], ())]
    if as_channels:
        return [_volume_header(volume, ()) for volume in by_acquisition(repeats.volumes)]
    headers = [
        _volume_header(volume, repeats.warnings, name=f"{number:06}") for number, volume in enumerate(repeats.volumes)
    ]
    if repeats.is_regrouped:
        return [replace(header, array=Regrouped(header.array)) for header in headers]
    return headers


def _check_alike(slices: list[DicomSlice], what: str, value_of: Callable[[DicomSlice], Vector | None]) -> None:
    values = [value_of(dicom_slice) for dicom_slice in slices]
    expected, _ = Counter(values).most_common(1)[0]
    odd = [dicom_slice.file_name for dicom_slice in slices if differ(value_of(dicom_slice), expected)]
    if odd:
        usual = slices[values.index(expected)].file_name
        raise UnreadableError(f"the slices of one series differ in {what}: {some(odd)} from {usual}")


def differ(value: Vector | None, expected: Vector | None) -> bool:
    """Whether two values of a tag are both known, and differ by more than their rounding."""
    if not value or not expected or value == expected:
        return False
    return not np.allclose(value, expected, rtol=0, atol=1e-3)


def _positions(slices: list[DicomSlice]) -> Floats:
    return np.array([dicom_slice.position for dicom_slice in slices])


def _in_stated_order(series: Series) -> tuple[list[DicomSlice], tuple[str, ...]]:
    """Order slices that lack positions by their instance numbers. Return them, and any warnings."""
    if len({dicom_slice.acquisition.contrast for dicom_slice in series.slices}) > 1 and len(series.files) > 1:
        raise UnreadableError("its slices lack positions, and are of several echoes or b-values; `include` chooses")
    if len(series.files) == 1:
        return series.slices, ()
    numbers = {dicom_slice.instance_number for dicom_slice in series.slices if dicom_slice.instance_number is not None}
    if len(numbers) < len(series.slices):
        raise UnreadableError("the slices of one series have neither positions nor distinct instance numbers")
    warning = "its slices lack positions, so they are in the order of their instance numbers"
    if np.ptp(np.diff(sorted(numbers))):
        warning += "; these have gaps, so is a slice missing?"
    return sorted(series.slices, key=stored_order), (warning,)


def _volume_header(slices: list[DicomSlice], warnings: tuple[str, ...], name: str = "") -> Header:
    first = slices[0]
    step = first.step
    to_world = None
    tilted = False
    depths: tuple[float, ...] = ()
    if len(slices) > 1 and all(dicom_slice.is_placed for dicom_slice in slices):
        positions = _positions(slices)
        gaps = np.diff(positions @ first.normal)
        tilted = bool(gaps.sum() < _LEAST_UNSHEARED_COSINE * np.linalg.norm(positions[-1] - positions[0]))
        warnings += tuple(_geometry_warnings(gaps, tilted))
        to_world = _to_world(first, (positions[-1] - positions[0]) / (len(positions) - 1))
        if are_even(gaps):
            step = float(f"{gaps.mean():.7g}")
        else:
            step = None
            depths = (0.0, *(gaps.cumsum() / gaps.mean()).round(9).tolist())
    elif len(slices) == 1 and first.is_placed:
        to_world = _to_world(first, first.normal * (step or 1.0))
    warnings += tuple(dict.fromkeys(warning for dicom_slice in slices for warning in dicom_slice.warnings))

    dtype = _value_type(slices)
    layers = tuple(_real_values(dicom_slice, dtype) for dicom_slice in slices)
    files = tuple(dicom_slice.file_name for dicom_slice in slices)
    pixel_size = first.pixel_size or (None, None)
    return Header(
        Stacked(layers, files, dtype),
        axes="zyxc",
        steps=(step, *pixel_size),
        unit="mm",
        name=name,
        warnings=warnings,
        traits=Traits(
            to_world=to_world,
            calibrated=first.modality == "CT",
            subject=first.patient,
            tilted=tilted,
            slice_depths=depths,
            slice_numbers=_slice_numbers(slices),
            padding=first.padding if len({dicom_slice.padding for dicom_slice in slices}) == 1 else None,
            # pydicom turns the other colour spaces into RGB.
            channel_names=COLOUR_NAMES[3] if first.frame.shape[-1] == 3 else (),
        ),
    )


def _slice_numbers(slices: list[DicomSlice]) -> tuple[float, ...]:
    """Return each slice's instance number, or in one file its frame's. It is empty unless they are distinct."""
    if len(slices) == 1:
        return ()
    if len(Series(slices).files) == 1:
        return tuple(dicom_slice.frame.number + 1 for dicom_slice in slices)
    numbers = tuple(dicom_slice.instance_number for dicom_slice in slices if dicom_slice.instance_number is not None)
    return numbers if len(set(numbers)) == len(slices) else ()


def _to_world(first: DicomSlice, to_next_slice: Floats) -> Transform | None:
    if not first.pixel_size:
        return None
    between_rows, between_columns = first.pixel_size
    along_row, down_column = np.array(first.orientation).reshape(2, 3)
    affine = np.eye(4)
    affine[:3, :3] = np.column_stack([along_row * between_columns, down_column * between_rows, to_next_slice])
    affine[:3, 3] = first.position
    return world_transform(_LPS_TO_RAS @ affine)


def _geometry_warnings(gaps: Floats, tilted: bool) -> Iterator[str]:
    if not are_even(gaps):
        yield (
            f"the gaps between its slices are uneven ({gaps.min():.3g} to {gaps.max():.3g} mm); is a slice missing? "
            "Its spacing is unknown, unless `orient` or `resample` puts it on a regular grid"
        )
    if tilted:
        yield "its slices are sheared, as by a tilted gantry, and stay so unless `orient` or `resample` is given"


def _value_type(slices: list[DicomSlice]) -> np.dtype[np.generic]:
    """Choose a type that holds the real values of every slice exactly."""
    stored = np.result_type(*{dicom_slice.frame.dtype for dicom_slice in slices})
    rescales = {dicom_slice.rescale for dicom_slice in slices}
    if rescales == {_NO_RESCALE}:
        return stored
    are_small_integers = all(term.is_integer() and abs(term) < 2**14 for rescale in rescales for term in rescale)
    if are_small_integers and stored.kind != "f" and stored.itemsize <= 2:
        return np.dtype(np.int32)
    return np.dtype(np.float64)


def _real_values(dicom_slice: DicomSlice, dtype: np.dtype[np.generic]) -> BlockArray:
    stored: BlockArray = dicom_slice.frame
    if dicom_slice.is_inverted:
        stored = _Inverted(stored, dicom_slice.inverse_sum or 0)
    if dicom_slice.rescale == _NO_RESCALE:
        return stored
    slope, intercept = dicom_slice.rescale
    return Rescaled(stored, slope, intercept, dtype)
