"""The terms that turn stored numbers into a sample's values."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np

from patchwell.errors import OptionError
from patchwell.quantiles import Floats
from patchwell.stats import Moments
from patchwell.store.distribution import item_percentiles
from patchwell.store.encoding import Encoding
from patchwell.store.parts import Part
from patchwell.store.pieces import UNBOUNDED, Bounds, Terms
from patchwell.stream.arguments import one_of, only_for
from patchwell.stream.selection import Selection

Normalisation = Literal["auto", "item", "dataset", "percentile", "minmax"]
Windows = Sequence[tuple[float, float]]
Place = tuple[Part, int]

_PERCENTILES = (0.5, 99.5)


@dataclass(frozen=True, eq=False)
class Normaliser:
    mode: Literal["item", "dataset", "percentile", "minmax", "windows"] | None
    # Those of the windows, or the two percentiles.
    ranges: Floats
    dataset: Moments
    # By part. `replace` and pickling start them afresh.
    _terms: dict[str, Terms] = field(init=False, default_factory=dict)
    _percentiles: dict[str, Floats] = field(init=False, default_factory=dict)

    @classmethod
    def checked(
        cls,
        selection: Selection,
        mode: Normalisation | None,
        percentiles: tuple[float, float] | None,
        windows: Windows | None,
    ) -> "Normaliser":
        one_of("normalize", mode, [*get_args(Normalisation), None])
        only_for("normalize='percentile'", mode == "percentile", percentiles=percentiles)
        version = selection.version
        dataset = version.moments(selection.reference_rows)
        if windows is not None:
            if mode not in ("auto", None):
                raise OptionError(f"`windows` takes the place of normalize={mode!r}; give only one of them")
            return cls("windows", _ranges("windows", windows, "[(-1000, 400), (-160, 240)]"), dataset)
        ranges = _ranges("percentiles", _PERCENTILES if percentiles is None else percentiles, "(0.5, 99.5)")
        if len(ranges) > 1 or ranges.min() < 0 or not 1 < ranges.max() <= 100:
            raise OptionError(f"percentiles={percentiles!r}: expected two between 0 and 100, such as (0.5, 99.5)")
        # Tomograms each have an arbitrary scale of their own, while a photo's brightness and CT's units mean something.
        arbitrary = selection.ndim == 3 and not version.calibrated
        return cls(("item" if arbitrary else "dataset") if mode == "auto" else mode, ranges, dataset)

    def __reduce__(self) -> tuple[type["Normaliser"], tuple[Any, ...]]:
        return Normaliser, (self.mode, self.ranges, self.dataset)

    def for_dataset(self, moments: Moments) -> "Normaliser":
        return replace(self, dataset=moments)

    @property
    def windows(self) -> int:
        """The channels that each stored one becomes."""
        return len(self.ranges)

    @property
    def bounds(self) -> Bounds:
        return (0.0, 1.0) if self.mode in ("percentile", "windows") else UNBOUNDED

    def terms(self, place: Place, figures_of: Place | None = None) -> Terms:
        """For an item, by its own figures or by those of another."""
        part, row = place
        if self.mode is None:
            return part.to_values[row, None]
        if self.mode == "percentile" or (figures_of and self.mode in ("item", "minmax")):
            encoding = Encoding(part.storage.dtype, part.encoding.scale[row], part.encoding.offset[row])
            return _terms(encoding, *self._zero_and_unit(*(figures_of or place)))
        if part.name not in self._terms:
            encoding = Encoding(part.storage.dtype, part.encoding.scale[:, None], part.encoding.offset[:, None])
            self._terms[part.name] = _terms(encoding, *self._zero_and_unit(part, slice(None)))
        return self._terms[part.name][row]  # type: ignore[no-any-return]

    def _zero_and_unit(self, part: Part, rows: int | slice) -> tuple[Floats, Floats]:
        """The value that becomes 0, and the distance that becomes 1, by window and channel."""
        if self.mode == "windows":
            return self.ranges[:, :1], np.diff(self.ranges)
        if self.mode == "dataset":
            return self.dataset.mean[None], self.dataset.std[None]
        if self.mode == "item":
            return part.moments.mean[rows, None], part.moments.std[rows, None]
        if self.mode == "minmax":
            low, high = part.moments.min[rows, None], part.moments.max[rows, None]
        else:
            assert isinstance(rows, int)
            low, high = self._item_percentiles(part, rows)[:, None]
        return low, high - low

    def _item_percentiles(self, part: Part, row: int) -> Floats:
        if part.name not in self._percentiles:
            self._percentiles[part.name] = np.full((part.rows, 2, part.storage.channels), np.nan)
        known: Floats = self._percentiles[part.name][row]
        if np.isnan(known).any():
            known[:] = item_percentiles(part, row, tuple(self.ranges[0]))
        return known


def _terms(encoding: Encoding, zero: Floats, unit: Floats) -> Terms:
    # No epsilon: a tomogram's std may well be 1e-6. Constant data is only shifted.
    return encoding.to_normalised(zero, np.where(unit > 0, unit, 1.0))


def _ranges(name: str, given: Any, example: str) -> Floats:
    try:
        ranges = np.array(given, np.float64, ndmin=2)
    except (TypeError, ValueError):
        ranges = np.empty((0, 0))
    if ranges.shape[1:] != (2,) or not (len(ranges) and np.isfinite(ranges).all() and (np.diff(ranges) > 0).all()):
        raise OptionError(f"{name}={given!r}: expected a low and then a higher end, as in {example}")
    return ranges
