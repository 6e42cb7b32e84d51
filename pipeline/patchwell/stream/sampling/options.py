"""From the arguments of `patches` and `images` to a sampler."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arguments import flag, one_of, only_for, share, whole_number
from patchwell.core.arrays import Booleans, Integers
from patchwell.core.kinds import Kind
from patchwell.core.messages import some
from patchwell.core.space.grid import Grid
from patchwell.errors import OptionError
from patchwell.stream.sampling.annotated import Annotated, AnnotatedSampler, items_with_annotation
from patchwell.stream.sampling.balanced import BalancedItems, BalancedVoxels, Candidates, ClassSampler, Weights
from patchwell.stream.sampling.item_weights import ItemWeights, cumulative, weights_by_item
from patchwell.stream.sampling.particles import ParticleSampler, ParticleTable
from patchwell.stream.sampling.samplers import GridSampler, ItemSampler, Order, OriginBounds, RandomSampler, Sampler
from patchwell.stream.selecting.patch_index import voxel_index
from patchwell.stream.selecting.selection import Selection

SamplerName = Literal["random", "balanced", "grid"]

_DEFAULT_BACKGROUND = 0.25
_DEFAULT_JITTER = 0.5


@dataclass(frozen=True)
class SamplerOptions:
    """The arguments that choose a sampler, as `Dataset.patches` describes them. All its methods raise `OptionError`."""

    name: SamplerName
    _: KW_ONLY
    length: int | None = None
    shuffle: bool | None = None
    weights: Weights | None = None
    background: float | None = None
    jitter: float | None = None
    min_foreground: float | None = None
    item_weights: ItemWeights | None = None

    def __post_init__(self) -> None:
        one_of("sampler", self.name, get_args(SamplerName))
        only_for("sampler='balanced'", self.name == "balanced", weights=self.weights)
        only_for("sampler='grid'", self.name == "grid", min_foreground=self.min_foreground)
        only_for("sampler='random' or 'balanced'", self.name != "grid", item_weights=self.item_weights)
        if self.shuffle is not None and np.isscalar(self.shuffle) and not self.shuffle and self.name != "grid":
            raise OptionError(f"shuffle=False is only for sampler='grid'; {self.name!r} draws anew in each epoch")

    def for_patches(self, selection: Selection, usable: Booleans, grid: Grid, shown_kinds: set[Kind]) -> Sampler:
        """A sampler of patches from the usable items, for targets that are made of `shown_kinds`."""
        version = selection.version
        located_kinds = [kind for kind in Kind if kind.locates_classes and version.has(kind)]
        by_voxels = self.name == "balanced" and bool(located_kinds)
        only_for("sampler='balanced' with points or masks", by_voxels, background=self.background, jitter=self.jitter)

        shapes = selection.shapes
        counts = grid.counts(shapes).prod(axis=1)
        annotated = Annotated.of(selection, usable) if any(kind.locates_classes for kind in shown_kinds) else None
        if annotated:
            usable = annotated.without_blank_items(usable)
        if self.name == "grid":
            kept = self._patches_kept(selection, usable, annotated, grid, counts)
            order = self._order(selection, int(counts.sum()), kept, "patches; a smaller `stride` gives more")
            return GridSampler(order, shapes, grid, np.append(0, counts.cumsum()))

        length = self._length(int(counts[usable].sum()))
        bounds = OriginBounds.anywhere(shapes, grid)
        item_weights = weights_by_item(self.item_weights, selection, usable)
        voxels = shapes.prod(axis=1) * item_weights

        def anywhere(weights: NDArray[Any]) -> RandomSampler:
            if annotated:
                return AnnotatedSampler(length, bounds, cumulative(weights * annotated.fractions), annotated, grid.size)
            return RandomSampler(length, bounds, cumulative(weights))

        if self.name == "random":
            return anywhere(voxels)
        if not by_voxels:
            return self._balanced_items(selection, item_weights, length, bounds)

        # An item without a pick list may be full of particles, so it is no background.
        is_annotated = np.any([version.items_with(kind)[selection.rows] for kind in located_kinds], axis=0)
        background = _DEFAULT_BACKGROUND if self.background is None else self.background
        jitter = _DEFAULT_JITTER if self.jitter is None else self.jitter
        candidates = Candidates.of_voxels(selection, item_weights > 0).weighed(item_weights)
        if annotated:
            is_kept = np.ones(len(candidates.items), bool)
            are_points = candidates.are_points
            is_kept[are_points] = annotated.holds(candidates.items[are_points], candidates.coords[are_points])
            candidates = candidates.only(is_kept)
        class_sampler = ClassSampler.among(candidates, self.weights, selection)
        _warn_of_unshown(selection, candidates, class_sampler, shown_kinds)
        return BalancedVoxels(
            selection=selection,
            background=anywhere(voxels * is_annotated),
            background_fraction=share("background", background),
            class_sampler=class_sampler,
            candidates=candidates,
            size=np.array(grid.size),
            jitter=share("jitter", jitter),
        )

    def for_items(
        self, selection: Selection, usable: Booleans, size: tuple[int, ...] | None, shown_kinds: set[Kind]
    ) -> Sampler:
        """A sampler of the usable items, whole or cropped to `size` about their centres."""
        if any(kind.locates_classes for kind in shown_kinds):
            usable = items_with_annotation(selection, usable)
        bounds = OriginBounds.centred(selection.shapes, size)
        if self.name == "grid":
            kept = None if usable.all() else np.flatnonzero(usable)
            order = self._order(selection, len(usable), kept, "items; sampler='random' repeats them")
            return ItemSampler(order, bounds)
        length = self._length(int(usable.sum()))
        item_weights = weights_by_item(self.item_weights, selection, usable)
        if self.name == "random":
            return RandomSampler(length, bounds, cumulative(item_weights))
        return self._balanced_items(selection, item_weights, length, bounds)

    def for_particles(
        self, selection: Selection, usable: Booleans, size: tuple[int, ...], align: bool, needs_rotations: bool
    ) -> Sampler:
        """A sampler of the usable items' points."""
        table = ParticleTable.of(selection, usable, needs_rotations or align)
        kept = None if usable.all() else np.flatnonzero(usable[table.items])
        return ParticleSampler(self._order(selection, len(table.items), kept, "points"), table, size, align)

    def _balanced_items(
        self, selection: Selection, item_weights: NDArray[Any], length: int, bounds: OriginBounds
    ) -> Sampler:
        candidates = Candidates.of_items(selection, item_weights > 0).weighed(item_weights)
        return BalancedItems(length, ClassSampler.among(candidates, self.weights, selection), candidates.items, bounds)

    def _patches_kept(
        self, selection: Selection, usable: Booleans, annotated: Annotated | None, grid: Grid, counts: Integers
    ) -> Integers | None:
        """The numbers of the grid's patches to take, or None for all."""
        least = 0.0 if self.min_foreground is None else share("min_foreground", self.min_foreground)
        if usable.all() and not least and not annotated:
            return None
        selection.check_listable(grid)
        kept = np.repeat(usable, counts)
        if annotated:
            stops = counts.cumsum()
            for item in annotated.by_item:
                kept[stops[item] - counts[item] : stops[item]] &= annotated.patches_of(item, grid)
        if least and selection.respacing:
            raise OptionError(
                "`min_foreground` is counted on the stored voxels, so it can't go with `spacing`; "
                "use sampler='balanced', or prepare the dataset with `resample`"
            )
        if least:
            foreground = voxel_index(selection.version, selection.rows, grid).foreground
            kept &= foreground >= np.float32(least)
            if not kept.any():
                raise OptionError(
                    f"{selection.version.root}: min_foreground={least:g} leaves no patch; the fullest has "
                    f"{foreground.max():.3g}"
                )
        return np.flatnonzero(kept)

    def _length(self, default: int) -> int:
        return default if self.length is None else whole_number("length", self.length, least=1)

    def _order(self, selection: Selection, total: int, kept: Integers | None, noun_and_cure: str) -> Order:
        count = total if kept is None else len(kept)
        length = self._length(count)
        if length > count:
            raise OptionError(f"length={length}: the grid has only {count:,} {noun_and_cure}")
        shuffle = selection.split_name != "val" if self.shuffle is None else flag("shuffle", self.shuffle)
        return Order(length, count, shuffle, kept)


def _warn_of_unshown(selection: Selection, candidates: Candidates, sampler: ClassSampler, shown: set[Kind]) -> None:
    """With masks and points, patches may be centred on a class that looks like background in the target."""
    located = {kind for kind in shown if kind.locates_classes}
    if len(located) != 1:
        return
    is_shown = candidates.are_points == (Kind.POINTS in located)
    unshown = np.setdiff1d(sampler.drawn_classes(candidates), candidates.classes[is_shown])
    if len(unshown):
        names = some([candidates.names[number] for number in unshown.tolist()])
        selection.warn(
            f"patches are drawn for {names}, which the target doesn't show; give target=['mask', 'heatmap'] or the "
            "like for both, or give those classes `weights` of 0"
        )
