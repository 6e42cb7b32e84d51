"""The calls that make samples from a prepared dataset. Each hands its arguments on to the parts that check them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, get_args

from numpy.typing import DTypeLike

from patchwell.core import limits
from patchwell.core.arguments import Sides, flag, one_of, only_for, per_axis, whole_number
from patchwell.core.space.grid import Grid
from patchwell.errors import OptionError
from patchwell.report.slides import bright_field_slides
from patchwell.stream.augmentation.options import Augment
from patchwell.stream.augmentation.user_transform import SampleFunction
from patchwell.stream.bags import Bags
from patchwell.stream.base_dataset import BaseDataset
from patchwell.stream.batching.bag_source import PreparedBags
from patchwell.stream.batching.batch_source import PatchSource
from patchwell.stream.likeness import Likeness, check_is_of_bags
from patchwell.stream.loading.options import LoaderOptions
from patchwell.stream.normalisation.options import Normalisation, Windows, normaliser_for
from patchwell.stream.patches import Patches
from patchwell.stream.sampling.balanced import Weights
from patchwell.stream.sampling.item_weights import ItemWeights
from patchwell.stream.sampling.options import SamplerName, SamplerOptions
from patchwell.stream.sampling.rng import checked_seed
from patchwell.stream.sampling.samplers import Order
from patchwell.stream.targets.masks import RegionsGiven
from patchwell.stream.targets.options import PairedStats, TargetOptions, Targets, TargetStride
from patchwell.stream.targets.particles import Radius


class Dataset(BaseDataset):
    """A prepared dataset, or some of its items, as `open` and `prepare` give it.

    It keeps to one version, also when it is pickled, and never writes. `len`, iteration, `in` and indexing go over
    its items.

    Example:
        >>> dataset = pw.open("data.zarr")
        >>> volume = dataset["TS_1"].read()
        >>> patches = dataset.split("train").patches(64, sampler="balanced")
    """

    def patches(
        self,
        size: Sides | None = None,
        *,
        sampler: SamplerName | None = None,
        stride: Sides | None = None,
        length: int | None = None,
        shuffle: bool | None = None,
        weights: Weights | None = None,
        background: float | None = None,
        jitter: float | None = None,
        min_foreground: float | None = None,
        target: Targets = "auto",
        radius: Radius | None = None,
        max_points: int | None = None,
        target_dtype: DTypeLike | None = None,
        normalize: Normalisation = "auto",
        percentiles: tuple[float, float] | None = None,
        windows: Windows | None = None,
        paired_stats: PairedStats | None = None,
        augment: Augment | str | bool = False,
        transform: SampleFunction | None = None,
        channels_last: bool = False,
        seed: int = 0,
        spacing: str | None = None,
        keys: Sequence[str] = (),
        item_weights: ItemWeights | None = None,
        target_stride: TargetStride | None = None,
        ignore_index: int | None = None,
        regions: RegionsGiven | None = None,
        views: int | None = None,
        image_dtype: DTypeLike = "float32",
    ) -> Patches:
        """Make patches to train on.

        Args:
            size: One side, or one for each of (z,) y, x. The default is the `patch` that `prepare` was given.
            spacing: The voxel size to serve every item at, such as `"20A"`. `size`, `stride` and `origin` then count
                voxels of that size.
            seed: Another seed gives other samples.

        Where patches lie:
            sampler: `"random"` draws anywhere. `"balanced"` draws around points or mask voxels. `"grid"` takes each
                patch of the patch index once an epoch. The default is `"random"`, or on a `val` split `"grid"`.
            stride: The distance between the grid's patches.
            length: The samples in an epoch, over all ranks. The default is the number of patches in the grid.
            shuffle: For `"grid"`, whether each epoch has another order. By default it has, except on a `val` split.
            min_foreground: For `"grid"`, the least fraction of foreground that keeps a patch.
            weights: For `"balanced"`, a weight by class name or id. A class that isn't named has 1.
            background: For `"balanced"`, the fraction of patches that are drawn anywhere. The default is 0.25.
            jitter: For `"balanced"`, the fraction of each side, about its middle, that the point lands in. The default
                is 0.5.
            item_weights: For `"random"` and `"balanced"`, a factor on each item's chance, by id or in order.

        What is to be predicted:
            target: `"mask"`, `"regions"` or `"paired"`; from points `"sphere"`, `"heatmap"`, `"voxel"` or `"points"`;
                from instance masks `"instances"`, `"boundary"` or `"distance"`; or None. `"auto"` is the mask or the
                paired image, if there is one. With a list, each comes under its own name.
            regions: For `"regions"`, each channel's mask values or class names, such as `{"whole": [1, 2, 4]}`.
            radius: The size of points, such as `"6vox"` or `{"ribosome": "150A"}`. The default is the dataset's.
            max_points: The number of rows in a `"points"` target. By default there is room for any patch's.
            target_dtype: The type of class ids. The default is int64.
            target_stride: How many times coarser the target is than the image. A list gives a list of targets.
            ignore_index: What class ids hold where the label isn't known.
            paired_stats: Whether a paired image is normalised by the statistics of its `"image"`, or by its `"own"`.

        The image's values:
            normalize: `"item"`, `"dataset"`, `"percentile"`, `"minmax"`, `"ct"`, `"nonzero"`, `"imagenet"`,
                `{"mean": m, "std": s}` or None; or a list with one of them for each channel. `"auto"` is `"item"` for
                volumes, and `"dataset"` for images and CT.
            percentiles: For `"percentile"`, the two that become 0 and 1. The default is (0.5, 99.5).
            windows: In place of `normalize`, (low, high) ranges that each become a channel from 0 to 1.
            augment: True for the flips or turns that are safe for the data; `"nnunet"`, `"cryoet"` or `"photo"` for a
                preset; or an `Augment`.
            transform: A function that takes a sample and its own random generator, and returns the sample to use.

        The form of a sample:
            channels_last: Whether the channels come after the axes of space, as Keras has them.
            keys: Further keys. `"weight"` is 1 where the target is known. `"id"` is the item's id. `"matrix"` is the
                float64 matrix from the patch's (z, y, x, 1) to the stored item's, without any elastic field. The name
                of a column that `columns` kept gives the item's value, as float32 or as text.
            views: So many augmentations of each place. What differs between them gains a first axis.
            image_dtype: `"float32"`, `"float16"` or `"bfloat16"`. The image is rounded once, after `augment` and
                `transform`. Targets keep their types.

        Raises:
            OptionError: An argument is malformed, doesn't apply, or needs annotations that these items lack.

        Example:
            >>> patches = dataset.patches(96, sampler="balanced", target="sphere", radius="60A", augment=True)
        """
        selection = self._selection.at_spacing(spacing)
        grid = selection.grid(size, stride)
        normaliser = normaliser_for(selection, normalize, percentiles, windows)
        loading = LoaderOptions(
            augment=augment,
            transform=transform,
            channels_last=channels_last,
            image_dtype=image_dtype,
            keys=keys,
            views=views,
        )
        targeting = TargetOptions(
            target,
            radius=radius,
            max_points=max_points,
            dtype=target_dtype,
            paired_stats=paired_stats,
            stride=target_stride,
            ignore_index=ignore_index,
            regions=regions,
        )
        loader, usable = loading.loader_for(selection, grid.size, normaliser, targeting, whole_items=False)

        one_of("sampler", sampler, [*get_args(SamplerName), None])
        if sampler is None:
            sampler = "grid" if selection.split_name == "val" else "random"
        only_for("sampler='grid', or to set the default `length`", sampler == "grid" or length is None, stride=stride)
        sampling = SamplerOptions(
            sampler,
            length=length,
            shuffle=shuffle,
            weights=weights,
            background=background,
            jitter=jitter,
            min_foreground=min_foreground,
            item_weights=item_weights,
        )
        placing = sampling.for_patches(selection, usable, grid, loader.targets.kinds)
        return Patches(PatchSource(loader, placing, checked_seed(seed)))

    def images(
        self,
        size: Sides | None = None,
        *,
        sampler: SamplerName | None = None,
        length: int | None = None,
        shuffle: bool | None = None,
        weights: Weights | None = None,
        target: Targets = "auto",
        radius: Radius | None = None,
        max_points: int | None = None,
        target_dtype: DTypeLike | None = None,
        normalize: Normalisation = "auto",
        percentiles: tuple[float, float] | None = None,
        windows: Windows | None = None,
        paired_stats: PairedStats | None = None,
        augment: Augment | str | bool = False,
        transform: SampleFunction | None = None,
        channels_last: bool = False,
        seed: int = 0,
        spacing: str | None = None,
        keys: Sequence[str] = (),
        item_weights: ItemWeights | None = None,
        target_stride: TargetStride | None = None,
        ignore_index: int | None = None,
        regions: RegionsGiven | None = None,
        views: int | None = None,
        like: Any = None,
        image_dtype: DTypeLike = "float32",
    ) -> Patches:
        """Make samples of whole items. Each comes once an epoch, shuffled except on a `val` split.

        The arguments that aren't listed here are those of `patches`.

        Args:
            size: Crops or pads each item about its centre, unless `augment` has a `crop`. Without it, items of several
                shapes come one to a batch.
            sampler: `"balanced"` draws a class by `weights`, and then an item of it. `"random"` draws any item.
            like: For a test set, the images that the model was trained on, their `preprocessing`, or its file. It
                sets the normalisation, the `spacing`, any resizing by a `crop`, and the default `size`. Samples then
                come in order, with `id`.

        Raises:
            OptionError: An argument is malformed, doesn't apply, or needs annotations that these items lack.

        Example:
            >>> batch = next(dataset.images(224).batches(32))
            >>> images, labels = batch["image"], batch["label"]
        """
        likeness = None
        if like is not None:
            likeness = self._likeness(
                like, transform, normalize, percentiles=percentiles, windows=windows, spacing=spacing
            )
            spacing = likeness.preprocessing.spacing
            size = likeness.preprocessing.size if size is None else size
            augment = likeness.at_training_scale(augment)
            keys = ["id", *keys] if isinstance(keys, Iterable) and not isinstance(keys, str) else ["id", keys]
            if shuffle is None and sampler in (None, "grid"):
                shuffle = False
        selection = self._selection.at_spacing(spacing)
        sides = selection.common_shape if size is None else per_axis("size", size, selection.ndim)
        normaliser = likeness.normaliser if likeness else normaliser_for(selection, normalize, percentiles, windows)
        loading = LoaderOptions(
            augment=augment,
            transform=transform,
            channels_last=channels_last,
            image_dtype=image_dtype,
            keys=keys,
            views=views,
        )
        targeting = TargetOptions(
            target,
            radius=radius,
            max_points=max_points,
            dtype=target_dtype,
            paired_stats=paired_stats,
            stride=target_stride,
            ignore_index=ignore_index,
            regions=regions,
        )
        loader, usable = loading.loader_for(selection, sides, normaliser, targeting, whole_items=True)

        sampling = SamplerOptions(
            "grid" if sampler is None else sampler,
            length=length,
            shuffle=shuffle,
            weights=weights,
            item_weights=item_weights,
        )
        placing = sampling.for_items(selection, usable, sides, loader.targets.kinds)
        return Patches(PatchSource(loader, placing, checked_seed(seed)))

    def slices(self, size: Sides, *, context: int = 0, stride: Sides | None = None, **options: Any) -> Patches:
        """Make 2D patches from the slices of volumes, with their neighbours as channels.

        Every slice can be the middle one, whose target the sample has. Neighbours beyond the volume are 0.

        Args:
            size: One side, or one each for y and x.
            context: The neighbours on either side. Each channel of the item becomes `2 * context + 1`, in order of z.
            stride: The distance between the grid's patches within a slice.
            **options: The other arguments of `patches`. `augment` and `target_stride` are as for images.

        Raises:
            OptionError: The items aren't volumes, or as for `patches`.

        Example:
            >>> dataset.slices((256, 256), context=2)[0]["image"].shape
            (5, 256, 256)
        """
        if self._selection.ndim != 3:
            raise OptionError(f"{self._version.root}: `slices` needs volumes, and its items are images; use `patches`")
        context = whole_number("context", context, least=0, most=limits.CHANNELS // 2 - 1)
        in_planes = Dataset(replace(self._selection, context=context))
        grid = Grid.checked(size, stride, 2)
        return in_planes.patches((1, *grid.size), stride=None if stride is None else (1, *grid.stride), **options)

    def particles(
        self,
        size: Sides,
        *,
        align: bool = False,
        length: int | None = None,
        shuffle: bool | None = None,
        target: Targets = None,
        radius: Radius | None = None,
        target_dtype: DTypeLike | None = None,
        normalize: Normalisation = "auto",
        percentiles: tuple[float, float] | None = None,
        windows: Windows | None = None,
        augment: Augment | str | bool = False,
        transform: SampleFunction | None = None,
        channels_last: bool = False,
        seed: int = 0,
        spacing: str | None = None,
        keys: Sequence[str] = (),
        views: int | None = None,
        image_dtype: DTypeLike = "float32",
    ) -> Patches:
        """Make a patch around each point. Each comes once an epoch, shuffled except on a `val` split.

        A sample's `label` is the point's class id, and `particle` is its number among these items' points. The
        arguments that aren't listed here are those of `patches`.

        Args:
            size: The point's nearest voxel is at `size // 2`. What lies beyond the item is 0.
            align: Whether to turn each particle into the frame of its reference, with the point exactly there.
            keys: As for `patches`, and `"rotation"`: the (3, 3) matrix that takes a (z, y, x) vector of the reference
                into the patch.

        Raises:
            OptionError: An argument is malformed, there is no point, or a point lacks the rotation that is needed.

        Example:
            >>> batch = next(dataset.particles(48, keys=["rotation"]).batches(64))
        """
        selection = self._selection.at_spacing(spacing)
        sides = per_axis("size", size, selection.ndim)
        normaliser = normaliser_for(selection, normalize, percentiles, windows)
        align = flag("align", align)
        loading = LoaderOptions(
            augment=augment,
            transform=transform,
            channels_last=channels_last,
            image_dtype=image_dtype,
            keys=keys,
            views=views,
            align=align,
        )
        targeting = TargetOptions(target, radius=radius, dtype=target_dtype)
        loader, usable = loading.loader_for(selection, sides, normaliser, targeting, whole_items=False)

        sampling = SamplerOptions("grid", length=length, shuffle=shuffle)
        placing = sampling.for_particles(selection, usable, sides, align, "rotation" in loader.keys)
        return Patches(PatchSource(loader, placing, checked_seed(seed)))

    def bags(
        self,
        size: Sides | None = None,
        *,
        stride: Sides | None = None,
        min_foreground: float | None = None,
        shuffle: bool | None = None,
        normalize: Normalisation = "auto",
        percentiles: tuple[float, float] | None = None,
        windows: Windows | None = None,
        augment: Augment | str | bool = False,
        channels_last: bool = False,
        seed: int = 0,
        transform: SampleFunction | None = None,
        count: int | None = None,
        like: Any = None,
        image_dtype: DTypeLike = "float32",
    ) -> Bags:
        """Make a bag of the grid's patches for each item, for multiple-instance learning.

        The arguments that aren't listed here are those of `patches`.

        Args:
            min_foreground: The least fraction of the image's foreground that keeps a patch. By default, any does.
            shuffle: Whether each pass has another order. By default it has on a `train` split.
            transform: As for `patches`. It is called on each patch, and the bag takes the `image` that it returns.
            count: The patches in every bag, so that bags can share a batch. Shuffled bags draw theirs anew each epoch,
                and the others take them evenly spread. An item with fewer repeats them, which `Bag.padding` marks.
            like: For a test set, the bags that the model was trained on, their `preprocessing`, or its file. It sets
                the normalisation, `size` and `stride`, and the default `min_foreground`. Bags then come in order.

        Raises:
            OptionError: An argument is malformed or doesn't apply.

        Example:
            >>> bags = dataset.bags(256, min_foreground=0.1, count=36)
        """
        selection = self._selection
        if like is None:
            normaliser = normaliser_for(selection, normalize, percentiles, windows)
        else:
            likeness = self._likeness(
                like, transform, normalize, percentiles=percentiles, windows=windows, size=size, stride=stride
            )
            trained = likeness.preprocessing
            check_is_of_bags(trained, selection)
            normaliser = likeness.normaliser
            size = trained.size
            stride = trained.stride
            min_foreground = trained.min_foreground if min_foreground is None else min_foreground
        if shuffle is None:
            shuffle = like is None and selection.split_name == "train"

        grid = selection.grid(size, stride)
        selection.check_listable(grid, item_by_item=True)
        loading = LoaderOptions(
            augment=augment, transform=transform, channels_last=channels_last, image_dtype=image_dtype
        )
        loader, _ = loading.loader_for(selection, grid.size, normaliser, TargetOptions(None), whole_items=False)
        if loader.augmenter.mixup:
            raise OptionError("Augment(mixup=...) is not for bags, whose patches have no targets of their own to mix")
        source = PreparedBags(
            order=Order(len(self), len(self), flag("shuffle", shuffle)),
            seed=checked_seed(seed),
            count=count,
            loader=loader,
            grid=grid,
            min_foreground=min_foreground,
        )
        slides = bright_field_slides(self._version)
        if slides.count and min_foreground != 0:
            selection.warn(f"{slides.title}. {slides.advice}")
        return Bags(source)

    def _likeness(
        self, like: Any, transform: SampleFunction | None, normalize: Normalisation, **decided: object
    ) -> Likeness:
        if not (isinstance(normalize, str) and normalize == "auto"):
            decided["normalize"] = [normalize]  # None is a mode too.
        return Likeness.checked(like, self._selection, has_transform=transform is not None, **decided)
