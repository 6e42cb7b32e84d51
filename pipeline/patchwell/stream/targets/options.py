"""From the arguments of `patches` and `images` to their targets."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from patchwell.core.arguments import Sides, one_of, only_for, per_axis
from patchwell.core.arrays import Booleans
from patchwell.core.kinds import ARRAY_ANNOTATIONS, Kind
from patchwell.core.messages import counted, dimensions, shown
from patchwell.errors import OptionError
from patchwell.store.tables.mask_traits import MaskFlag
from patchwell.stream.augmentation.warping import Warping
from patchwell.stream.normalisation.normaliser import Normaliser
from patchwell.stream.selecting.selection import Selection
from patchwell.stream.targets.knowledge import Knowledge
from patchwell.stream.targets.masks import Instances, Masks, ObjectShapes, Regions, RegionsGiven
from patchwell.stream.targets.paired import PairedImages
from patchwell.stream.targets.particles import Particles, Radius
from patchwell.stream.targets.points import Heatmaps, PointLists, Spheres
from patchwell.stream.targets.target import Stride, Target, check_holds
from patchwell.stream.targets.target_set import TargetSet, check_is_no_class

TargetName = Literal[
    "auto", "mask", "paired", "sphere", "heatmap", "voxel", "points", "regions", "instances", "boundary", "distance"
]
Targets = TargetName | Sequence[TargetName] | None
TargetStride = int | Sequence[Sides]
PairedStats = Literal["image", "own"]

_MOST_LEVELS = 16
_CURE = "keys=['weight'] or `ignore_index` keeps them out of the loss"
# The annotation that each target is made from.
_KINDS = {
    "mask": Kind.MASK,
    "paired": Kind.PAIRED,
    "sphere": Kind.POINTS,
    "heatmap": Kind.POINTS,
    "voxel": Kind.POINTS,
    "points": Kind.POINTS,
    "regions": Kind.MASK,
    "instances": Kind.MASK,
    "boundary": Kind.MASK,
    "distance": Kind.MASK,
}


@dataclass(frozen=True)
class TargetOptions:
    """The arguments that choose targets, as `Dataset.patches` describes them. Its methods raise `OptionError`."""

    names: Targets
    _: KW_ONLY
    radius: Radius | None = None
    max_points: int | None = None
    dtype: DTypeLike | None = None
    paired_stats: PairedStats | None = None
    stride: TargetStride | None = None
    ignore_index: int | None = None
    regions: RegionsGiven | None = None

    def targets_for(
        self,
        selection: Selection,
        size: tuple[int, ...] | None,
        normaliser: Normaliser,
        warping: Warping | None,
        has_weight: bool,
    ) -> tuple[TargetSet, Booleans]:
        """The targets, and which items have the annotations that they need."""
        names = self._checked_names(selection)
        targets: dict[str, Target] = {}
        usable = np.ones(len(selection.rows), bool)
        for kind, name in {_KINDS[name]: name for name in names}.items():
            usable &= _items_with(kind, name, selection)
        if not usable.any():
            raise OptionError(f"{selection.version.root}: target={names}: none of these items has all that they need")
        for name in names:
            key = name if isinstance(self.names, list | tuple) else "target"
            match _KINDS[name]:
                case Kind.MASK:
                    targets[key] = self._of_mask(name, names, selection)
                case Kind.PAIRED:
                    targets[key] = self._paired(selection, usable, normaliser)
                case _:
                    targets[key] = self._of_points(name, selection, size, warping)

        if has_weight and not any(target.has_grid for target in targets.values()):
            raise OptionError("keys=['weight'] is shaped like the target, so it needs a `target` that has voxels")
        target_set = TargetSet(
            targets,
            Knowledge(selection.version),
            strides=self._strides(selection, size),
            has_levels=isinstance(self.stride, list | tuple),
            has_weight=has_weight,
            ignore_index=self._checked_ignore_index(names, selection),
        )
        for kind in target_set.kinds_hiding_unknown:
            _warn_of_unknown(kind, selection, usable)
        return target_set, usable

    def _checked_names(self, selection: Selection) -> list[str]:
        names: list[str]
        if isinstance(self.names, list | tuple):
            names = list(self.names)
            for name in names:
                one_of("target", name, list(_KINDS))
            if not names or len(set(names)) < len(names):
                raise OptionError(f"target={shown(self.names)}: expected at least one target, and each only once")
        else:
            one_of("target", self.names, [*get_args(TargetName), None])
            names = [] if self.names is None else [str(self.names)]
            if self.names == "auto":
                names = [kind.value for kind in ARRAY_ANNOTATIONS if selection.version.has(kind)][:1]

        def only_with(*targets: str, **arguments: object) -> None:
            listed = ", ".join(map(repr, targets[:-1]))
            either = f"{listed} or {targets[-1]!r}" if listed else repr(targets[-1])
            only_for(f"target={either}", not set(names).isdisjoint(targets), **arguments)

        only_with("sphere", "heatmap", "points", radius=self.radius)
        only_with("regions", regions=self.regions)
        only_with("mask", "instances", "sphere", "voxel", target_dtype=self.dtype, ignore_index=self.ignore_index)
        only_with("points", max_points=self.max_points)
        only_with("paired", paired_stats=self.paired_stats)
        if self.stride is not None and (not names or {"paired", "points"} & set(names)):
            raise OptionError("`target_stride` needs a target of labels on a grid, which 'paired' and 'points' are not")
        return names

    def _strides(self, selection: Selection, size: tuple[int, ...] | None) -> tuple[Stride, ...] | None:
        if self.stride is None:
            return None
        levels: Sequence[Any] = self.stride if isinstance(self.stride, list | tuple) else [self.stride]
        if size is None or not 0 < len(levels) <= _MOST_LEVELS:
            raise OptionError(f"`target_stride` needs a `size`, and 1 to {_MOST_LEVELS} strides")
        ndim = selection.sample_ndim
        strides = tuple((1,) * (len(size) - ndim) + per_axis("target_stride", level, ndim) for level in levels)
        if (np.array(size) % strides).any() or len(set(strides)) < len(strides):
            raise OptionError(
                f"target_stride={shown(self.stride)}: each must divide the size, {dimensions(size[-ndim:])}, "
                "and come only once"
            )
        return strides

    def _checked_ignore_index(self, names: list[str], selection: Selection) -> int | None:
        if self.ignore_index is None:
            return None
        dtype = self._id_type(selection)
        info = np.iinfo(dtype if dtype.kind in "iu" else np.int16)
        if not isinstance(self.ignore_index, Integral) or not info.min <= self.ignore_index <= info.max:
            raise OptionError(
                f"ignore_index={shown(self.ignore_index)}: expected a whole number from {info.min} to {info.max}, "
                f"since the target is {dtype.name}"
            )
        if self.ignore_index > 0 and "instances" in names:
            raise OptionError(f"ignore_index={self.ignore_index} may be the id of an instance; try -100")
        check_is_no_class(int(self.ignore_index), selection.version.classes)
        return int(self.ignore_index)

    def _of_mask(self, name: str, names: list[str], selection: Selection) -> Target:
        version = selection.version
        if name == "regions":
            return Regions.checked(self.regions, version)
        if name == "mask":
            is_alone = self.stride is None and sum(_KINDS[other] is Kind.MASK for other in names) == 1
            is_direct = is_alone and not version.mask_traits.flags.any()
            return Masks(self._id_type(selection), np.arange(len(version.classes)), is_direct)
        if not version.has_instances:
            raise OptionError(
                f"{version.root}: target={name!r} needs masks that number objects; "
                "prepare the dataset with mask_type='instances'"
            )
        if name == "instances":
            return Instances(self._id_type(selection))
        return ObjectShapes(is_distance=name == "distance")

    def _of_points(
        self, name: str, selection: Selection, size: tuple[int, ...] | None, warping: Warping | None
    ) -> Target:
        has_size = name in ("sphere", "heatmap") or (name == "points" and self.radius is not None)
        particles = Particles.of(selection, has_size, self.radius)
        if name == "points":
            return PointLists.checked(particles, selection, size, warping, self.max_points)
        if name == "heatmap":
            return Heatmaps(particles)
        return Spheres(particles, self._id_type(selection))

    def _id_type(self, selection: Selection) -> np.dtype[Any]:
        try:
            dtype: np.dtype[Any] = np.dtype(np.int64 if self.dtype is None else self.dtype)
        except (RecursionError, TypeError, ValueError):
            raise OptionError(f"target_dtype={shown(self.dtype)}: expected a NumPy type that holds class ids") from None
        check_holds(dtype, len(selection.version.classes) - 1)
        return dtype

    def _paired(self, selection: Selection, usable: Booleans, normaliser: Normaliser) -> PairedImages:
        one_of("paired_stats", self.paired_stats, [*get_args(PairedStats), None])
        version = selection.version
        part, _ = version.paired[int(selection.rows[usable][0])]
        has_like_channels = part.storage.channels == version.channels
        if self.paired_stats == "image" and not has_like_channels:
            raise OptionError("paired_stats='image' needs paired images with as many channels as their images")
        if self.paired_stats != "own" and has_like_channels:
            return PairedImages(normaliser, by_own_statistics=False)
        own = normaliser.for_dataset(version.paired_moments(selection.reference_rows))
        return PairedImages(own, by_own_statistics=True)


def _items_with(kind: Kind, target: str, selection: Selection) -> Booleans:
    usable: Booleans = selection.version.items_with(kind)[selection.rows]
    if not usable.any():
        raise OptionError(
            f"{selection.version.root}: target={target!r} needs a {kind.noun}, and none of these items has one; "
            f"prepare the dataset with `{kind.option}`, or pass target=None"
        )
    if not usable.all():
        left_out = counted(int((~usable).sum()), "item")
        selection.warn(f"{left_out} without a {kind.noun} left out: {selection.names(~usable)}")
    return usable


def _warn_of_unknown(kind: Kind, selection: Selection, usable: Booleans) -> None:
    """A target can't tell what nobody labelled from the background, so a model would learn that it is."""
    version = selection.version
    is_partial = usable & version.mask_traits.have(MaskFlag.UNANNOTATED)[selection.rows]
    if is_partial.any():
        selection.warn(f"the target has unannotated voxels as background in {selection.names(is_partial)}; {_CURE}")
    lacks_classes = usable & version.lacks_classes(kind)[selection.rows]
    if lacks_classes.any():
        names = selection.names(lacks_classes)
        selection.warn(f"the target has classes that weren't looked for as absent in {names}; {_CURE}")
