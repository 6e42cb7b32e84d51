"""Which mean and std a patch is normalised by."""

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import OptionError
from patchwell.stats import Moments
from patchwell.store.parts import Part
from patchwell.store.versions import Version

Normalisation = Literal["auto", "item", "dataset"]


class Normaliser:
    def __init__(self, mode: Normalisation | None, version: Version, dataset: Moments) -> None:
        if mode is not None and mode not in get_args(Normalisation):
            raise OptionError(f"normalize={mode!r}: expected 'auto', 'item', 'dataset' or None")
        # Tomograms each have an arbitrary scale of their own, while a photo's brightness and CT's units mean something.
        arbitrary = len(version.grid.size) == 3 and not version.calibrated
        self._mode = ("item" if arbitrary else "dataset") if mode == "auto" else mode
        self._dataset = dataset
        self._terms: dict[str, NDArray[np.floating[Any]]] = {}

    def terms(self, part: Part) -> NDArray[np.floating[Any]]:
        """What the voxel reader needs to turn stored numbers into normalised ones, for each of a part's items."""
        if part.name not in self._terms:
            moments = part.moments if self._mode == "item" else self._dataset
            # No epsilon: a tomogram's std may well be 1e-6. Constant data is only centred.
            std = np.where(moments.std > 0, moments.std, 1.0)
            self._terms[part.name] = part.encoding.to_normalised(moments.mean, std) if self._mode else part.to_values
        return self._terms[part.name]
