"""Serving items at another voxel size than they are stored at."""

from dataclasses import dataclass

import numpy as np

from patchwell.core.arrays import Floats, Integers
from patchwell.core.messages import shown
from patchwell.core.units import ANGSTROMS, Spacing
from patchwell.errors import OptionError

# Header spacings are float32, so closer than this they are the same.
_SAME_SIZE = 1e-6
_MOST_STEP = 32


@dataclass(frozen=True, eq=False)
class Respacing:
    """The grid that items are served on. As with `resample`, voxel `i` lies at the stored coordinate `i * step`."""

    # As the user wrote it.
    spacing: str
    # For each item and axis.
    steps: Floats
    shapes: Integers

    @classmethod
    def checked(cls, spacing: str, stored_spacings: Floats, stored_shapes: Integers) -> "Respacing":
        """From the user's `spacing`, and the items' voxel sizes in angstroms. Raises `OptionError`."""
        ndim = stored_shapes.shape[1]
        if not isinstance(spacing, str):
            raise OptionError(f"spacing={shown(spacing)}: expected a length with a unit, such as '20A'")
        try:
            wanted = Spacing.parse(spacing).for_axes(ndim)
        except ValueError as error:
            raise OptionError(f"spacing={shown(spacing)}: {error}") from None
        if wanted is None or wanted.unit is None:
            raise OptionError(f"spacing={shown(spacing)}: the items are {ndim}D, so give one length or {ndim}")

        steps = np.array(wanted.sizes) * ANGSTROMS[wanted.unit] / stored_spacings
        steps[abs(steps - 1) < _SAME_SIZE] = 1
        extreme = steps.flat[abs(np.log(steps)).argmax()]
        if not 1 / _MOST_STEP <= extreme <= _MOST_STEP:
            raise OptionError(
                f"spacing={shown(spacing)} is {extreme:.3g} times an item's voxel size, and the limit is "
                f"{_MOST_STEP} times either way; is the unit right?"
            )
        shapes = np.maximum(np.floor(stored_shapes / steps + 0.5), 1).astype(np.int64)
        return cls(spacing, steps, shapes)
