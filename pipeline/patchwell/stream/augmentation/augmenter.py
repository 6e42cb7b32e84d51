"""An `Augment`, checked against the data and made into steps."""

from dataclasses import dataclass, replace

from patchwell.core.messages import shown
from patchwell.errors import OptionError
from patchwell.stream.augmentation.intensity import Intensity
from patchwell.stream.augmentation.mixing import Mixup, PairSwap
from patchwell.stream.augmentation.options import Augment
from patchwell.stream.augmentation.orientation import Orienting
from patchwell.stream.augmentation.presets import PRESET_NAMES
from patchwell.stream.augmentation.warping import Warping
from patchwell.stream.normalisation.normaliser import Normaliser
from patchwell.stream.selecting.selection import Selection

# nnU-Net rotates oblong images by less, since more would fill them with padding.
_OBLONG = 1.5
_OBLONG_DEGREES = 15


@dataclass(frozen=True)
class Augmenter:
    """The steps that samples go through. Each is None if it is off."""

    augment: Augment | None = None
    orienting: Orienting | None = None
    warping: Warping | None = None
    pair_swap: PairSwap | None = None
    intensity: Intensity | None = None
    mixup: Mixup | None = None

    @classmethod
    def checked(
        cls,
        given: Augment | str | bool | None,
        selection: Selection,
        size: tuple[int, ...] | None,
        normaliser: Normaliser,
        *,
        whole_items: bool,
        aligns: bool = False,
    ) -> "Augmenter":
        """From the user's `augment`. Raises `OptionError`."""
        augment = _as_augment(given, selection, size, normaliser)
        if augment is None:
            # Serving another voxel size and aligning particles are warps too.
            return cls(warping=Warping.checked(Augment(), selection, whole_items, aligns))
        return cls(
            augment=augment,
            orienting=Orienting.checked(augment, selection),
            warping=Warping.checked(augment, selection, whole_items, aligns),
            pair_swap=PairSwap.checked(augment),
            intensity=Intensity.checked(augment, selection, normaliser),
            mixup=Mixup.checked(augment),
        )


def _as_augment(
    given: Augment | str | bool | None, selection: Selection, size: tuple[int, ...] | None, normaliser: Normaliser
) -> Augment | None:
    if isinstance(given, Augment):
        return given
    if given is None or isinstance(given, bool):
        return Augment() if given else None
    if not isinstance(given, str) or given not in PRESET_NAMES:
        presets = ", ".join(map(repr, PRESET_NAMES))
        raise OptionError(
            f"augment={shown(given)}: expected True, False or a pw.Augment, or one of {presets}; "
            "a function is a `transform`"
        )

    augment = Augment.preset(given, selection.sample_ndim)
    if not Intensity.has_colour(selection, normaliser):
        augment = replace(augment, saturation=None, hue=None)
    if given == "nnunet" and size and selection.sample_ndim == 2 and max(size[-2:]) > _OBLONG * min(size[-2:]):
        augment = replace(augment, rotate=_OBLONG_DEGREES)
    return augment
