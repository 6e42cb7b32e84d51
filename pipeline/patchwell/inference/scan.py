"""Raw files as items, which are treated as a training set was and stored nowhere."""

from collections.abc import Iterator
from typing import Any, SupportsIndex

from numpy.typing import DTypeLike

from patchwell.config.options import parse_options
from patchwell.conversion.input_errors import grouped_messages, nothing_usable, one_error
from patchwell.conversion.planning.alike import make_alike
from patchwell.conversion.planning.inputs import open_inputs
from patchwell.conversion.planning.resources.memory_budget import Budget
from patchwell.conversion.planning.settings import settle
from patchwell.core.arguments import Sides, per_axis, position_in
from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.kinds import Kind
from patchwell.core.messages import counted, natural_order, some, suggestion, warn
from patchwell.errors import MissingItemError, OptionError
from patchwell.fs.paths import StrPath, located
from patchwell.fs.url import remembering
from patchwell.inference.mismatches import channel_mismatch, channel_order, voxel_size_mismatch
from patchwell.inference.scanned_item import ScannedItem
from patchwell.inference.scanned_samples import Finish, ScannedBags, ScannedImages, ScannedItems, grid_of_bags
from patchwell.inference.source_reader import SourceReader
from patchwell.sources.channel_choice import with_channels_at
from patchwell.sources.grids.filters import LINEAR
from patchwell.sources.source import Source, with_picture_channels
from patchwell.stream.augmentation.user_transform import SampleFunction
from patchwell.stream.bags import Bags
from patchwell.stream.likeness import check_for_classifier
from patchwell.stream.patches import Patches
from patchwell.stream.preprocessing import SHAPING, Preprocessing, preprocessing_from

_OWN_OPTIONS = (
    *("include", "exclude", "subset", "on_error", "memory", "workers"),
    *("axes", "key", "spacing", "channels", "level", "monochrome1"),
)
# These are set to None explicitly, since a known layout would otherwise fill them in.
_UNSET_OPTIONS = dict.fromkeys(
    (
        "mask_type",
        "ignore",
        "annotated",
        "missing_masks",
        "rle_order",
        "masks",
        "paired",
        "points",
        "labels",
        "classes",
        "radius",
        "compression",
        *SHAPING,
    )
)
# Looking for a similar id is slow, so only so many are compared.
_MOST_IDS_COMPARED = 1000


class Scan:
    """The items of some raw files, as `scan` returns them. Iterate it, or index it by id or by position.

    It holds only the files' headers. Whatever an item reads is freed with that item.

    Attributes:
        ids: The items' ids, in natural order.
        skipped: The files and items that `on_error="skip"` left out, each with the cause.

    Example:
        >>> items = pw.scan("new/", like="model.json")
        >>> len(items), items.ids[0]
        (12, 'TS_01')
    """

    def __init__(
        self, sources: dict[str, Source], preprocessing: Preprocessing, budget: Budget, skipped: dict[str, str]
    ) -> None:
        self.ids = sorted(sources, key=natural_order)
        self.skipped = skipped
        self._sources = sources
        self._preprocessing = preprocessing
        self._budget = budget
        self._positions = {item_id: position for position, item_id in enumerate(self.ids)}

    def __repr__(self) -> str:
        return f"<Scan: {counted(len(self), 'item')}>"

    def __len__(self) -> int:
        return len(self._sources)

    def __iter__(self) -> Iterator[ScannedItem]:
        return map(self.__getitem__, self.ids)

    def __contains__(self, item_id: object) -> bool:
        return item_id in self._sources

    def __getitem__(self, key: str | SupportsIndex) -> ScannedItem:
        """Return the item with this id, or at this position in `ids`. Raises `MissingItemError` if there is none."""
        item_id = key if isinstance(key, str) else self.ids[position_in(len(self), key, "item")]
        if item_id not in self._sources:
            hint = suggestion(item_id, self.ids[:_MOST_IDS_COMPARED])
            raise MissingItemError(f"there is no item {item_id!r}{hint}")
        return ScannedItem(
            SourceReader(self._sources[item_id], self._preprocessing, self._budget), self._positions[item_id]
        )

    def images(
        self,
        size: Sides | None = None,
        *,
        transform: SampleFunction | None = None,
        channels_last: bool = False,
        image_dtype: DTypeLike = "float32",
    ) -> Patches:
        """Make a sample of each whole item, in order and normalised as in training, for a classifier.

        If the training images were resized by a `crop`, as with `augment="photo"`, each item's middle is resized too.

        Args:
            size: Crops or pads each item about its centre. The default is the size of the training samples. If they
                had several, items of several shapes come one to a batch.
            transform: As for `Dataset.patches`.
            channels_last: Whether the channels come after the axes of space.
            image_dtype: As for `Dataset.patches`.

        Returns:
            Samples with `image`, `id`, `item` and `origin`. In a batch, `valid` is False for a repeat that only fills
            up the last step.

        Raises:
            OptionError: An argument is malformed, or the scan is `like` slices.

        Example:
            >>> for batch in pw.scan("test/", like="model.json").images().batches(64):
            ...     scores = model(batch["image"])[batch["valid"]]
        """
        items = self._items(transform)
        sides = items.like.size if size is None else per_axis("size", size, items.like.ndim)
        return Patches(ScannedImages.of(items, sides, Finish.checked(transform, channels_last, image_dtype)))

    def bags(
        self,
        *,
        count: int | None = None,
        transform: SampleFunction | None = None,
        channels_last: bool = False,
        image_dtype: DTypeLike = "float32",
    ) -> Bags:
        """Make a bag of each item, in order, and cut and normalised as the training bags were.

        Each bag holds its whole normalised item in memory.

        Args:
            count: So many evenly spread patches in every bag, as for `Dataset.bags`. By default a bag has all.
            transform: As for `Dataset.bags`.
            channels_last: Whether the channels come after the axes of space.
            image_dtype: As for `Dataset.patches`.

        Raises:
            OptionError: An argument is malformed, or the scan wasn't made `like` bags.

        Example:
            >>> for bag in pw.scan("slides/", like="model.json").bags():
            ...     grades[bag.id] = grade(bag.chunks(64))
        """
        grid_of_bags(self._preprocessing)  # This checks it now, and not at the first bag.
        items = self._items(transform)
        finish = Finish.checked(transform, channels_last, image_dtype)
        return Bags(ScannedBags(order=items.order, count=count, items=items, finish=finish))

    def _items(self, transform: SampleFunction | None) -> ScannedItems:
        if remark := check_for_classifier(self._preprocessing, has_transform=transform is not None):
            warn(remark)
        return ScannedItems([self._sources[item_id] for item_id in self.ids], self._preprocessing, self._budget)


def scan(source: StrPath, *, like: Any, **options: Any) -> Scan:
    """Open raw files for prediction, and treat them as a training set was treated.

    Only the headers are read now. An item is read, resampled and clipped when it is used, and nothing is written. If
    the training set was cropped, each file is also read once now, to find its box.

    Named channels are put in the training set's order, unless `channels` is given. Items whose channels have other
    names, or whose voxels have another size, get a warning.

    Args:
        source: A file, folder, glob or URL.
        like: The patches or bags that the model was trained on, their `preprocessing`, or the file it was saved to.
        **options: `include`, `exclude`, `subset`, `on_error`, `memory` and `workers` are as for `prepare`. So are
            `axes`, `key`, `spacing`, `channels`, `level` and `monochrome1`, which take the place of the training set's.

    Returns:
        The items, for `predict`, or for a classifier as `images` or `bags`.

    Raises:
        OptionError: An option is unknown or wrong, or `like` can't be used.
        SourceError: A file can't be read, or has other dimensions or channels than the training data. With
            `on_error="skip"` that is a warning, unless no item is left.

    Example:
        >>> for item in pw.scan("new/*.mrc", like="model.json"):
        ...     pw.predict(item, run_model, output=f"scores/{item.id}.zarr")
    """
    preprocessing = preprocessing_from(like)
    location = located(source)
    _check_option_names(options)
    reading = _UNSET_OPTIONS | preprocessing.reading
    if reading["resample"] and not reading["interpolation"]:
        # The training set has settled this, and naming it spares the advice to choose another.
        reading["interpolation"] = LINEAR
    with remembering():
        settings = settle(location, parse_options(reading | options), None)
        budget = Budget(settings.options, 0)
        inputs = open_inputs(location, settings, budget, None)
        goes_by_names = not options.get("channels")
        # This comes first, since a channel that is left out must have no say in the box that `crop` keeps.
        images = inputs.sources[Kind.IMAGE]
        for item_id, image in images.items():
            images[item_id] = _with_training_channels(image, preprocessing, goes_by_names)
        make_alike([(inputs, settings.options)], settings, budget, None)

    diagnostics = Diagnostics()
    diagnostics.include(inputs.diagnostics)
    sources = _usable_sources(images, preprocessing, diagnostics, goes_by_names)

    errors = diagnostics.errors
    on_error = settings.options.on_error
    if not sources:
        raise nothing_usable(errors, on_error)
    if errors and on_error == "fail":
        raise one_error(errors, can_skip=True)
    for warning in diagnostics.warnings:
        warn(warning)
    for message in grouped_messages(errors):
        warn(f"skipped {message}")
    return Scan(sources, preprocessing, budget, skipped={error.name: error.message for error in errors})


def _check_option_names(options: dict[str, Any]) -> None:
    unknown = sorted(set(options) - set(_OWN_OPTIONS))
    if unknown:
        hint = suggestion(unknown[0], _OWN_OPTIONS) or f"; it takes {some(_OWN_OPTIONS, len(_OWN_OPTIONS))}"
        raise OptionError(f"scan has no option {unknown[0]!r}{hint}")


def _usable_sources(
    images: dict[str, Source], like: Preprocessing, diagnostics: Diagnostics, goes_by_names: bool
) -> dict[str, Source]:
    """Keep the images that have no error so far and suit the model, and reject those that don't suit it."""
    rejected = {error.name for error in diagnostics.errors}
    usable = {}
    for item_id, source in images.items():
        if item_id in rejected:
            continue
        geometry = source.geometry
        if geometry.ndim == like.ndim and geometry.channels == like.channels:
            usable[item_id] = source
            if mismatch := voxel_size_mismatch(geometry, like):
                diagnostics.warn(mismatch, [item_id])
            if goes_by_names and (mismatch := channel_mismatch(source.channel_names, like)):
                diagnostics.warn(mismatch, [item_id])
            continue
        found = f"{geometry.ndim}D with {counted(geometry.channels, 'channel')}"
        wanted = f"{like.ndim}D with {counted(like.channels, 'channel')}"
        error = source.fault(f"it is {found}, and the training data {wanted}; `axes` says how to read it")
        diagnostics.reject(InputError.of(item_id, error))
    return usable


def _with_training_channels(image: Source, like: Preprocessing, goes_by_names: bool) -> Source:
    source = _with_colours(image, like.channels)
    order = channel_order(source.channel_names, like) if goes_by_names else None
    return with_channels_at(source, order) if order else source


def _with_colours(source: Source, channels: int) -> Source:
    """Give a picture the training set's channels, if that takes only repeating its grey or dropping its alpha."""
    own_channels = source.native.channels
    if not source.is_picture or own_channels == channels:
        return source
    loses_no_colour = channels == 3 or (own_channels == 2 and channels == 1)
    return with_picture_channels(source, channels) if loses_no_colour else source
