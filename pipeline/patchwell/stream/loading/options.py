"""From the arguments of `patches`, `images` and `bags` to a loader."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from patchwell.core.arguments import flag, one_of, whole_number
from patchwell.core.arrays import Booleans
from patchwell.core.kinds import Kind
from patchwell.errors import OptionError
from patchwell.stream.augmentation.augmenter import Augmenter
from patchwell.stream.augmentation.options import Augment
from patchwell.stream.augmentation.user_transform import SampleFunction, UserTransform
from patchwell.stream.loading.buffer_pool import check_fits
from patchwell.stream.loading.levels import plain_key
from patchwell.stream.loading.patch_loader import EXTRA_KEYS, PatchLoader
from patchwell.stream.loading.precision import checked_image_dtype
from patchwell.stream.loading.views import Views
from patchwell.stream.normalisation.normaliser import Normaliser
from patchwell.stream.selecting.selection import Selection
from patchwell.stream.targets.options import TargetOptions
from patchwell.stream.targets.paired import PairedImages
from patchwell.stream.targets.target_set import TargetSet

_MOST_VIEWS = 1000
_OWN_KEYS = ("image", "target", "count", "label", "item", "origin", "valid", "particle", "source")
_LAST_EXACT_FLOAT32 = 2**24


@dataclass(frozen=True, kw_only=True)
class LoaderOptions:
    """The arguments that shape a sample once it has a place, as `Dataset.patches` describes them."""

    augment: Augment | str | bool
    channels_last: bool
    image_dtype: DTypeLike
    transform: SampleFunction | None = None
    keys: Sequence[str] = ()
    views: int | None = None
    # For particles, whether they are aligned. None for other samples.
    align: bool | None = None

    def loader_for(
        self,
        selection: Selection,
        size: tuple[int, ...] | None,
        normaliser: Normaliser,
        targeting: TargetOptions,
        *,
        whole_items: bool,
    ) -> tuple[PatchLoader, Booleans]:
        """The loader, and which items have what its target needs. Raises `OptionError`."""
        if size:
            channels = selection.version.channels * normaliser.windows * (2 * (selection.context or 0) + 1)
            check_fits("a sample of this `size`", (channels, *size))
        _warn_of_unlabelled(selection)
        augmenter = Augmenter.checked(
            self.augment, selection, size, normaliser, whole_items=whole_items, aligns=bool(self.align)
        )
        keys = self._checked_keys(selection)
        targets, usable = targeting.targets_for(selection, size, normaliser, augmenter.warping, "weight" in keys)
        _check_columns(keys, selection, targets)
        loader = PatchLoader(
            selection=selection,
            size=size,
            normaliser=normaliser,
            augmenter=augmenter,
            channels_last=flag("channels_last", self.channels_last),
            targets=targets,
            user_transform=None if self.transform is None else UserTransform.checked(self.transform),
            keys=keys,
            views=self._checked_views(augmenter, keys),
            image_dtype=checked_image_dtype(self.image_dtype),
        )
        _warn_of_overflow(loader)
        if augmenter.pair_swap:
            _check_swapping(loader, usable)
        if augmenter.mixup:
            _check_mixing(loader, of_particles=self.align is not None)
        return loader, usable

    def _checked_keys(self, selection: Selection) -> tuple[str, ...]:
        is_list = isinstance(self.keys, Iterable) and not isinstance(self.keys, str)
        keys = tuple(self.keys) if is_list else (self.keys,)
        for key in keys:
            one_of("keys", key, [*EXTRA_KEYS, *selection.version.item_columns])
        if "rotation" in keys and self.align is None:
            raise OptionError("keys=['rotation'] is a particle's pose, so it is only for `particles`")
        return tuple(map(str, keys))

    def _checked_views(self, augmenter: Augmenter, keys: Sequence[str]) -> Views | None:
        if self.views is None:
            return None
        count = whole_number("views", self.views, least=1, most=_MOST_VIEWS)
        if augmenter.augment is None and self.transform is None:
            raise OptionError("`views` would all be the same; give `augment` or `transform`")
        if augmenter.mixup:
            raise OptionError("`views` are of one place, so they can't go with Augment(mixup=...)")
        return Views(count, columns=tuple(key for key in keys if key not in EXTRA_KEYS))


def _check_columns(keys: Sequence[str], selection: Selection, targets: TargetSet) -> None:
    """A kept column must not take the place of another key, nor be rounded unnoticed."""
    columns = selection.version.item_columns
    taken = {*_OWN_KEYS, *targets.by_key, *map(plain_key, targets.weight_keys)}
    for key in filter(columns.__contains__, keys):
        clash = f"samples have a {key!r} of their own; to get that column, keep it as {key.title()!r}"
        values = columns[key][selection.rows]
        if key in EXTRA_KEYS:
            selection.warn(clash)
        elif key in taken:
            raise OptionError(f"keys: {clash}")
        elif values.dtype != object and (abs(values) > _LAST_EXACT_FLOAT32).any():
            selection.warn(f"samples have {key!r} as float32, which rounds numbers this large; item.columns is exact")


def _warn_of_unlabelled(selection: Selection) -> None:
    if not selection.version.has(Kind.LABELS):
        return
    unlabelled = ~selection.version.items_with(Kind.LABELS)[selection.rows]
    if unlabelled.any():
        selection.warn(f"{selection.names(unlabelled)}: without a label, so `select` the others to train on labels")


def _warn_of_overflow(loader: PatchLoader) -> None:
    """Raw 16-bit values already reach beyond float16."""
    if loader.image_dtype != np.float16 or loader.normaliser.mode is not None or loader.user_transform:
        return
    stats = loader.selection.version.stats(loader.selection.rows)
    reach = max(stats.max.max(), -stats.min.min())
    most = float(np.finfo(np.float16).max)
    if reach > most:
        loader.selection.warn(
            f"its values reach {reach:,.0f}, and float16 makes infinity of those much beyond {most:,.0f}; "
            "normalise them, or use image_dtype='bfloat16'"
        )


def _check_swapping(loader: PatchLoader, usable: Booleans) -> None:
    if not isinstance(loader.targets.by_key.get("target"), PairedImages):
        raise OptionError("Augment(swap_pair=True) is only for target='paired'")
    if loader.selection.context:
        raise OptionError("Augment(swap_pair=True) can't go with `context`, since the target is one slice alone")
    version = loader.selection.version
    part, _ = version.paired[int(loader.selection.rows[usable][0])]
    if part.storage.channels != version.channels:
        raise OptionError("Augment(swap_pair=True) needs paired images with as many channels as their images")


def _check_mixing(loader: PatchLoader, of_particles: bool) -> None:
    if any(target.holds_ids or not target.has_grid for target in loader.targets.by_key.values()):
        raise OptionError(
            "Augment(mixup=...) can't mix class ids or lists of points; use target='heatmap', 'paired' or None"
        )
    version = loader.selection.version
    if of_particles or (version.label_classes and not version.label_vectors):
        raise OptionError("Augment(mixup=...) can't mix the samples' labels, which are class ids; mix in the trainer")
    if loader.size is None:
        raise OptionError("Augment(mixup=...) needs samples of one shape; give `size`")
