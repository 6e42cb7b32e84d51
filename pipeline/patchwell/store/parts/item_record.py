"""What a part records of each of its items.

Images and packs both store an `ItemRecord`, field by field, without knowing what the fields mean. To add a field,
give it an entry among the optional fields of `ItemRecords.of_images`. `Part` is where it is read back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntFlag
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core import limits
from patchwell.core.arrays import Floats, Integers
from patchwell.core.space.geometry import Geometry
from patchwell.core.space.placement import HeaderTerms, terms_as_fields
from patchwell.core.space.transform import SourceGrid, Transform
from patchwell.core.statistics import Moments
from patchwell.core.units import Spacing
from patchwell.store.forms import FINITE, MOMENT_FORMS, STARTS_FORM, Form
from patchwell.store.parts.code_table import CodeTable
from patchwell.store.parts.encoding import Encoding

# A unit is stored as its position here.
UNITS = (None, "pm", "angstrom", "nm", "um", "mm", "cm", "m")
# The percentiles that a pack keeps of each item.
_LOWER_HALF = np.array([0, 0.05, 0.1, 0.25, 0.5, 1, 2, 3.5, 5, 7.5, 10, 15, 20, 25, 30, 40])
KNOTS = np.concatenate([_LOWER_HALF, [50], 100 - _LOWER_HALF[::-1]])

# What the fields, and a pack's other columns, must look like when they are read.
FIELD_FORMS = {
    **MOMENT_FORMS,
    **dict.fromkeys(["key", "source_key", "fingerprint", "source_bytes", "remarks"], Form("int64", ("items",))),
    # This one says how many items there are.
    "shape": Form("int64", (None, "axes"), (1, limits.SIDE)),
    "spacing": Form("float64", ("items", "axes"), (0, FINITE[1])),
    "unit": Form("int64", ("items",), (0, len(UNITS) - 1)),
    "source_grid": Form("float64", ("items", 3, "axes"), FINITE),
    "to_source": Form("float64", ("items", 4, 4), FINITE),
    "source_box": Form("int64", ("items", 2, 3), (0, limits.SIDE)),
    "slice_depths": Form("float64", ("items", None), FINITE),
    "crop_key": Form("int64", ("items",)),
    "error": Form("float64", ("items",)),
    **dict.fromkeys(["scale", "offset", "threshold"], Form("float64", ("items", "channels"))),
    "knots": Form("float32", ("items", "channels", len(KNOTS))),
    "affine": Form("float64", ("items", 4, 4), FINITE),
    "start": STARTS_FORM,
    "mapping/start": STARTS_FORM,
    "mapping/value": Form("int64", ("mapping/start",)),
    "mapping/id": Form("uint16", ("mapping/start",)),
    "codes/start": STARTS_FORM,
    "codes/rows": Form("int64", ("codes/start", 3)),
}

# Numbers or arrays of numbers, by the name that they are stored under.
Fields = dict[str, Any]


def stored_spacing(sizes: Sequence[float], unit: int) -> Spacing | None:
    """Return the spacing that stored sizes and a position in `UNITS` stand for, or None if it is unknown."""
    if not all(sizes):
        return None
    return Spacing(tuple(sizes), UNITS[unit])


@lru_cache(maxsize=256)
def _grid_fields(grid: SourceGrid, ndim: int) -> tuple[Floats, Fields]:
    """Return the field `source_grid`, and the optional fields that say the rest. Most items share one grid."""
    rows = np.array([grid.extent, grid.to_source.steps, grid.to_source.shifts], np.float64)[:, -ndim:]
    optional_fields = {
        "to_source": None if grid.is_only_scaled else grid.to_source.matrix,
        "source_box": (grid.kept.start, grid.kept.shape) if grid.kept else None,
        "slice_depths": grid.depths or None,
    }
    return rows, optional_fields


class ItemFlag(IntFlag):
    """What is worth knowing about an item's values. The numbers are stored, so they never change."""

    NON_FINITE = 1
    # 16 bits would have lost too much.
    STAYED_WIDE = 2
    OUTLIERS = 4
    CONSTANT = 8
    # The values mean the same in every item, as Hounsfield units do.
    CALIBRATED = 16
    # The item was resampled, resized, oriented or cropped.
    REGRIDDED = 32
    # The foreground lies below the item's threshold, and not above it.
    DARK_FOREGROUND = 64
    # Some voxels are padding, which the statistics leave out. So they may lie outside the recorded range.
    PADDED = 128


@dataclass(frozen=True, eq=False)
class Origin:
    """Where an item came from.

    Attributes:
        key: A digest of everything that decides its stored voxels.
        fingerprint: A digest of its file's path, size and modification time.
        source_bytes: Its share of its file's size.
        geometry: Its shape and spacing as stored.
        source_grid: The grid that it has in its file, and the way there.
        crop_key: A digest of everything that decides the box that it was cropped to, or 0 if none was looked for.
    """

    key: int
    fingerprint: int
    source_bytes: int
    geometry: Geometry
    source_grid: SourceGrid
    crop_key: int


@dataclass(frozen=True, eq=False)
class ImageStatistics:
    """What converting some images found. Each array has a row for each image.

    Attributes:
        encoding: How their values are stored.
        errors: The rms error of that encoding, as a fraction of the std.
        flags: The sum of the `ItemFlag` values that apply.
        moments: The statistics of each channel.
        thresholds: For each channel, the value that parts foreground from background.
        knots: For each channel, the percentiles `KNOTS`. None for an item whose own part holds its quantiles.
    """

    encoding: Encoding
    errors: Floats
    flags: Integers
    moments: Moments
    thresholds: Floats
    knots: Floats | None


@dataclass(frozen=True, slots=True)
class MaskIds:
    """The values that a mask's source holds, in order, and the class id stored for each."""

    values: tuple[int, ...]
    ids: tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class ItemRecord:
    """Everything that a part records of one item, apart from its voxels.

    Attributes:
        fields: The fields that every item of its kind has. No name may be added to these: older releases compact
            packs on the assumption that all packs list the same ones.
        optional_fields: The fields that an item may lack, and that older releases ignore. None stands for a missing
            value, which a pack stores as zeros.
        mask_ids: The class ids of a mask. None for an image.
        codes: What a mask's stored numbers stand for. None if they are class ids.
    """

    fields: Fields
    optional_fields: Fields
    mask_ids: MaskIds | None = None
    codes: CodeTable | None = None

    @classmethod
    def of_mask(
        cls, *, key: int, source_key: int, source_bytes: int, shape: tuple[int, ...], ids: MaskIds
    ) -> "ItemRecord":
        """Make the record of a mask. `source_key` is its key without the class ids."""
        fields = {"key": key, "source_key": source_key, "source_bytes": source_bytes, "shape": shape}
        return cls(fields, optional_fields={}, mask_ids=ids)


@dataclass(frozen=True, eq=False, slots=True)
class ItemRecords:
    """The `ItemRecord` of each of several items, as columns. A column with a single row holds for them all."""

    count: int
    fields: Mapping[str, NDArray[Any]]
    optional_fields: Mapping[str, NDArray[Any] | None]

    @classmethod
    def of_images(
        cls,
        origins: Sequence[Origin],
        statistics: ImageStatistics,
        *,
        to_world: Sequence[Transform | None],
        terms: HeaderTerms | None = None,
    ) -> "ItemRecords":
        """Make the records of images or paired images that have one geometry and one source grid.

        `to_world` is the place of each in the world. It is known of all of them or of none.
        """
        geometry = origins[0].geometry
        spacing = geometry.spacing
        source_grid, optional_grid_fields = _grid_fields(origins[0].source_grid, geometry.ndim)
        fields = {
            "key": np.array([origin.key for origin in origins], np.int64),
            "fingerprint": np.array([origin.fingerprint for origin in origins], np.int64),
            "source_bytes": np.array([origin.source_bytes for origin in origins], np.int64),
            "shape": np.array([geometry.shape], np.int64),
            "spacing": np.array([spacing.sizes if spacing else (0,) * geometry.ndim], np.float64),
            "source_grid": source_grid[None],
            "unit": np.array([UNITS.index(spacing.unit if spacing else None)], np.int64),
            "scale": statistics.encoding.scale,
            "offset": statistics.encoding.offset,
            "error": statistics.errors,
            "remarks": statistics.flags,
            "threshold": statistics.thresholds,
            **vars(statistics.moments),
        }
        if statistics.knots is not None:
            # As distances from the mean, float32 keeps their digits.
            with np.errstate(over="ignore"):
                fields["knots"] = (statistics.knots - statistics.moments.mean[..., None]).astype(np.float32)
        affines = [transform.nifti for transform in to_world if transform]
        crop_keys = [origin.crop_key for origin in origins]
        optional_fields = {
            "affine": np.array(affines) if affines else None,
            **_single_rows(optional_grid_fields),
            "crop_key": np.array(crop_keys, np.int64) if any(crop_keys) else None,
            **_single_rows(terms_as_fields(terms)),
        }
        return cls(len(origins), fields, optional_fields)

    @classmethod
    def of_one(cls, record: ItemRecord) -> "ItemRecords":
        """Return one item's fields as columns."""
        fields = {name: np.array([value]) for name, value in record.fields.items()}
        return cls(1, fields, _single_rows(record.optional_fields))

    def first(self) -> ItemRecord:
        """Return the first item's record, in plain numbers and lists."""
        fields = {name: column[0].tolist() for name, column in self.fields.items()}
        optional = {name: None if rows is None else rows[0].tolist() for name, rows in self.optional_fields.items()}
        return ItemRecord(fields, optional)


def _single_rows(fields: Fields) -> dict[str, NDArray[Any] | None]:
    return {name: None if value is None else np.array([value]) for name, value in fields.items()}
