"""Which mean and std a patch is normalised by."""

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from patchwell.errors import OptionError
from patchwell.stats import Moments
from patchwell.store.parts import Part

Normalisation = Literal["auto", "item", "dataset"]


class Normaliser:
    def __init__(self, mode: Normalisation | None, ndim: int, dataset: Moments) -> None:
        if mode is not None and mode not in get_args(Normalisation):
            raise OptionError(f"normalize={mode!r}: expected 'auto', 'item', 'dataset' or None")
        # Tomograms each have an arbitrary scale of their own, while a photo's brightness means something.
        self._mode = ("item" if ndim == 3 else "dataset") if mode == "auto" else mode
        self._dataset = dataset
        self._terms: dict[str, NDArray[np.floating[Any]]] = {}

    def terms(self, part: Part) -> NDArray[np.floating[Any]]:
        """What the voxel reader needs to turn this part's stored numbers into normalised ones."""
        if part.name not in self._terms:
            moments = part.moments if self._mode == "item" else self._dataset
            # No epsilon: a tomogram's std may well be 1e-6. Constant data is only centred.
            std = np.where(moments.std > 0, moments.std, 1.0)
            encoding = part.encoding
            self._terms[part.name] = encoding.to_normalised(moments.mean, std) if self._mode else encoding.to_values()
        return self._terms[part.name]
