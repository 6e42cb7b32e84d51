"""Raw files as items, treated as a training set was and stored nowhere."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, SupportsIndex

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from patchwell.build.blocks import Blocks, block_costs
from patchwell.build.budget import Budget
from patchwell.build.describe import Described, describe
from patchwell.build.downcast import Measured, clip
from patchwell.build.faults import blaming, nothing_usable, one_error
from patchwell.build.imaging import Surveyed, survey_image
from patchwell.build.inputs import open_inputs
from patchwell.build.items import is_packed, origin_of
from patchwell.build.settings import settle
from patchwell.build.workers import Meter, start_threads
from patchwell.errors import MissingItemError, OptionError
from patchwell.geometry import Box, Geometry, triple
from patchwell.grid import Grid, Sides
from patchwell.lazy import lazy_property
from patchwell.logs import warn
from patchwell.options import parse_options
from patchwell.paths import StrPath, located
from patchwell.quantiles import Floats, Quantiles
from patchwell.sources.opening import Fault
from patchwell.sources.source import Source, with_picture_channels
from patchwell.stats import Stats
from patchwell.store.counting import count_above
from patchwell.stream.arguments import flag, position_in
from patchwell.stream.bags import Bag, kept_patches, least_foreground
from patchwell.stream.item import BaseItem
from patchwell.stream.preprocessing import SHAPING, Preprocessing, normaliser_of, preprocessing_from
from patchwell.urls import remembering
from patchwell.wording import counted, natural_order, some, suggestion

_OWN_OPTIONS = ("include", "exclude", "subset", "axes", "key", "spacing", "on_error", "memory", "workers")
# Else a known layout might set them.
_UNSET = dict.fromkeys(("masks", "paired", "points", "labels", "classes", "radius", "compression", *SHAPING))


class ScannedItem(BaseItem):
    """Made by indexing a `Scan`. It reads its file on demand."""

    def __init__(self, source: Source, preprocessing: Preprocessing, budget: Budget, position: int) -> None:
        self._source, self._like, self._budget, self._position = source, preprocessing, budget, position

    @property
    def id(self) -> str:
        return self._source.id

    @property
    def file(self) -> str:
        return self._source.file.relative

    @property
    def affine(self) -> Floats | None:
        return np.array(affine) if (affine := self._source.affine) else None

    @lazy_property
    def stats(self) -> Stats:
        """Takes a pass over the file."""
        if is_packed(self._source):
            runs = self._described.channels
            channels = [Quantiles.of_bins(one, one, np.diff(ends, prepend=0)) for one, ends in runs]
        else:
            channels = self._surveyed.quantiles
        return Stats(**vars(self._measured.moments), _load_quantiles=channels.copy)

    def read(self, origin: Sides | None = None, size: Sides | None = None) -> NDArray[np.float32]:
        """As `Item.read`. Raises `SourceError`."""
        box = self._box(origin, size)
        out = np.zeros((self.channels, *box.shape), np.float32)
        if inside := self._inside(box):
            out[:, *inside.slices(within=box)] = self._values(inside)
        return out.reshape(len(out), *box.shape[-len(self.shape) :])

    def bag(self, *, channels_last: bool = False) -> Bag:
        """Its patches as the training bags were cut. The bag holds the normalised item. Raises `PatchwellError`."""
        like, whole = self._like, self._geometry.whole
        if like.size is None or like.stride is None:
            raise OptionError("`bag` needs a scan that is `like` bags, or like their preprocessing")
        grid, size = Grid(like.size, like.stride), triple(like.size)
        origins = grid.all_origins(np.array([self.shape])).astype(np.int64)
        thresholds, (zs, ys, xs) = self._measured.threshold.astype(np.float32), grid.starts(whole.shape)
        found = count_above(self.read().reshape(-1, *whole.shape), thresholds, (zs, ys, xs), size)
        foreground = np.zeros((len(zs), len(ys), len(xs)), np.float32)
        foreground[*found[:, :3].T] = found[:, 4] / math.prod(size)
        kept = kept_patches(foreground.ravel(), least_foreground(like.min_foreground))
        values = self._normalised(like, Box(whole.start, triple(np.maximum(whole.shape, size))))
        values = values.reshape(len(values), *values.shape[-like.ndim :])
        windows = sliding_window_view(values, like.size, tuple(range(1, values.ndim)))
        patches = np.moveaxis(windows, 0, -1 if flag("channels_last", channels_last) else like.ndim)
        return Bag(
            self._position, self.id, None, True, origins[kept], lambda _, at: np.ascontiguousarray(patches[*at.T])
        )

    @property
    def _geometry(self) -> Geometry:
        return self._source.geometry

    @property
    def _source_grid(self) -> Floats:
        return origin_of(self._source, 0).source_grid

    def _treated(self, like: Preprocessing | None) -> Preprocessing:
        if like not in (None, self._like):
            raise OptionError("`like` isn't what this item was scanned with; give it to `scan`")
        return self._like

    def _normalised(self, like: Preprocessing, box: Box) -> NDArray[np.float32]:
        normaliser = normaliser_of(like)
        out = np.zeros((normaliser.windows, self.channels, *box.shape), np.float32)
        if inside := self._inside(box):
            values, target = self._values(inside), out[:, :, *inside.slices(within=box)]
            zeros, units = normaliser.zero_and_unit(lambda: self.stats, lambda wanted: self.stats.percentile(wanted))
            zeros, units = (np.broadcast_to(one, out.shape[:2]) for one in (zeros, units))
            # Plane by plane in float64, which keeps the digits of data that lies far from zero.
            for window, channel, z in np.ndindex(target.shape[:3]):
                plane = (values[channel, z] - zeros[window, channel]) / units[window, channel]
                target[window, channel, z] = np.nan_to_num(np.clip(plane, *normaliser.bounds), posinf=0, neginf=0)
        return out.reshape(-1, *box.shape)

    def _inside(self, box: Box) -> Box | None:
        start = np.maximum(box.start, 0)
        shape = np.minimum(np.add(box.start, box.shape), self._geometry.extent) - start
        return Box(triple(start), triple(shape)) if shape.min() > 0 else None

    def _values(self, box: Box) -> NDArray[Any]:
        """Clipped as `prepare` would."""
        if is_packed(self._source):
            if self._budget.options.clip:
                _ = self._described
            return self._whole[:, *box.slices()]
        values = self._source.read(box)
        if self._budget.options.clip and (bounds := self._surveyed.blocks.bounds) is not None:
            clip(values := np.array(values, self._source.dtype), bounds)
        return values

    @lazy_property
    def _whole(self) -> NDArray[Any]:
        """A small item or a picture is decoded whole anyway."""
        return np.require(self._source.read(self._geometry.whole), self._source.dtype, ["C", "W"])

    @lazy_property
    def _described(self) -> Described:
        """It clips `_whole` in place."""
        with blaming(self._source):
            return describe(self._whole, self._budget.options.clip)

    @property
    def _measured(self) -> Measured:
        return (self._described if is_packed(self._source) else self._surveyed).measured

    @lazy_property
    def _surveyed(self) -> Surveyed:
        threads = self._budget.threads(block_costs(self._source)[1:])
        blocks = Blocks.within(self._budget.available // threads, self._source)
        with start_threads(threads, Meter(None)) as workers, blaming(self._source):
            return survey_image(blocks, self._budget.options.clip, workers)


class Scan:
    """Made by `scan`. It holds the files' headers, and nothing of an item that has been let go."""

    def __init__(
        self, sources: dict[str, Source], preprocessing: Preprocessing, budget: Budget, skipped: dict[str, str]
    ) -> None:
        self._sources, self._like, self._budget = sources, preprocessing, budget
        self.ids = sorted(sources, key=natural_order)
        self._positions = {name: at for at, name in enumerate(self.ids)}
        #: The files and items that on_error=skip left out, and why.
        self.skipped = skipped

    def __repr__(self) -> str:
        return f"<Scan: {counted(len(self), 'item')}>"

    def __len__(self) -> int:
        return len(self._sources)

    def __iter__(self) -> Iterator[ScannedItem]:
        return map(self.__getitem__, self.ids)

    def __contains__(self, item_id: object) -> bool:
        return item_id in self._sources

    def __getitem__(self, key: str | SupportsIndex) -> ScannedItem:
        """The item with this id, or at this position in `ids`. Raises `MissingItemError`."""
        name = key if isinstance(key, str) else self.ids[position_in(len(self), key, "item")]
        if name not in self._sources:
            raise MissingItemError(f"there is no item {name!r}{suggestion(name, self.ids[:1000])}")
        return ScannedItem(self._sources[name], self._like, self._budget, self._positions[name])


def scan(source: StrPath, *, like: Any, **options: Any) -> Scan:
    """The items of a file, folder, glob or URL, read lazily and treated as a training set was. It writes nothing.

    like: patches or bags, their `preprocessing`, or the file that it was saved to.
    options: `include`, `exclude`, `subset`, `on_error`, `memory` and `workers` as for `prepare`, and `axes`, `key`
        and `spacing` in place of the saved ones. Raises `OptionError` or `SourceError`.
    """
    preprocessing, place = preprocessing_from(like), located(source)
    for name in sorted(set(options) - set(_OWN_OPTIONS)):
        hint = suggestion(name, _OWN_OPTIONS) or f"; it takes {some(_OWN_OPTIONS, len(_OWN_OPTIONS))}"
        raise OptionError(f"scan has no option {name!r}{hint}")
    with remembering():
        settings = settle(place, parse_options(_UNSET | preprocessing.reading | options), None)
        inputs = open_inputs(place, settings, budget := Budget(settings.options, 0), None)
    faults, sources = inputs.faults, {}
    faulty = {fault.name for fault in faults}
    for name, one in inputs.sources["image"].items():
        if name in faulty:
            continue
        sources[name] = one = _with_channels(one, preprocessing.channels)
        if (one.geometry.ndim, one.geometry.channels) != (preprocessing.ndim, preprocessing.channels):
            kinds = (f"{kind.ndim}D with {counted(kind.channels, 'channel')}" for kind in (one.geometry, preprocessing))
            cause = "it is {}, and the training data {}; `axes` says how to read it".format(*kinds)
            faults.append(Fault(name, str(sources.pop(name).fault(cause))))
    if not sources:
        raise nothing_usable(faults, settings.options.on_error)
    if faults and settings.options.on_error == "fail":
        raise one_error(faults, can_skip=True)
    for note in [*inputs.notes, *(f"skipped {fault.message}" for fault in faults)]:
        warn(note)
    return Scan(sources, preprocessing, budget, {fault.name: fault.message for fault in faults})


def _with_channels(source: Source, channels: int) -> Source:
    """As among a training set's pictures: grey is repeated and alpha dropped, but no colour is lost."""
    held = source.native.channels
    if not source.is_picture or held == channels or not (channels == 3 or (held, channels) == (2, 1)):
        return source
    alike = with_picture_channels(source, channels)
    return replace(alike, regrid=source.regrid and source.regrid.for_companion(alike.native, nearest=False))
