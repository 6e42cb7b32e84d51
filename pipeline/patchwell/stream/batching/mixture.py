"""One stream of samples from several."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from patchwell.core.arguments import whole_number
from patchwell.core.arrays import Booleans, Floats, Integers
from patchwell.core.kinds import Kind
from patchwell.core.messages import dimensions, shown, some, warn
from patchwell.errors import OptionError
from patchwell.stream.augmentation.user_transform import Sample
from patchwell.stream.batching.batch_source import BatchSource, PatchSource
from patchwell.stream.loading.buffer_pool import NO_POOL, BufferPool
from patchwell.stream.loading.levels import plain_key
from patchwell.stream.loading.patch_request import Batch
from patchwell.stream.patches import Patches, source_of
from patchwell.stream.sampling.rng import SampleRng, checked_seed
from patchwell.stream.targets.target import JoinedClasses
from patchwell.stream.targets.target_set import TargetSet

# From this many values on, copying a sample into its place in the batch costs more than reading it there on its own.
_LARGE_SAMPLE = 2**17


def mix(
    patches: Sequence[Patches], weights: Sequence[float] | None = None, *, length: int | None = None, seed: int = 0
) -> Patches:
    """Make one stream from several, such as the patches of different datasets.

    Classes are joined by name, and `classes` of the result lists them. A class that one dataset lacks is unknown
    there, which `keys=["weight"]` and `ignore_index` show. Each sample's `source` is its position in `patches`.

    Args:
        patches: Their samples must have the same keys, shapes and types.
        weights: How much of an epoch each one makes up. By default, that goes by their lengths.
        length: The samples in an epoch, over all ranks. The default is the sum of their lengths.
        seed: Another seed interleaves them in another order.

    Raises:
        OptionError: An argument is malformed, or the samples differ in form.

    Example:
        >>> both = pw.mix([simulated.patches(64), real.patches(64)], weights=[1, 3])
    """
    if not isinstance(patches, list | tuple) or not patches or not all(isinstance(part, Patches) for part in patches):
        raise OptionError(f"mix takes a list of dataset.patches(...) or the like, not {shown(patches)}")
    sources = [source_of(part) for part in patches]
    if not all(source.parts for source in sources):
        raise OptionError("mix takes the samples of prepared datasets, and not of a scan")
    if not all(isinstance(source, PatchSource) for source in sources):
        raise OptionError("mix can't take what is already mixed; give all the patches to one call")
    parts = _with_joined_classes([source.parts[0] for source in sources])
    _check_alike(parts)
    _warn_of_unknown(parts)

    lengths = np.array([part.length for part in parts])
    shares = lengths if weights is None else _checked_weights(weights, len(parts))
    total = int(lengths.sum()) if length is None else whole_number("length", length, least=1, most=2**40)
    starts = np.rint(np.append(0, shares.cumsum()) / shares.sum() * total).astype(np.int64)
    is_ordered = all(part.is_ordered for part in parts) and np.array_equal(np.diff(starts), lengths)
    parts = tuple(map(PatchSource.giving, parts, np.diff(starts).tolist()))
    return Patches(MixedSource(parts, starts, is_ordered, checked_seed(seed)))


def _checked_weights(weights: Any, count: int) -> Floats:
    given = weights.tolist() if isinstance(weights, np.ndarray) else weights
    is_list = isinstance(given, list | tuple) and len(given) == count
    if (
        not is_list
        or not all(isinstance(weight, int | float | np.number) and 0 <= weight < 1e100 for weight in given)
        or not any(given)
    ):
        raise OptionError(f"weights={shown(weights)}: expected {count} numbers, 0 or more and not all 0")
    return np.array(given, np.float64)


def _with_joined_classes(parts: list[PatchSource]) -> tuple[PatchSource, ...]:
    versions = [part.selection.version for part in parts]
    # Class 0 is the background, whatever it is called.
    background = next((version.classes[:1] for version in versions if version.classes), ())
    names = (*background, *dict.fromkeys(name for version in versions for name in version.classes[1:]))
    id_of = {name: number for number, name in enumerate(names) if number}
    ids = [
        np.array([0, *(id_of[name] for name in version.classes[1:])])[: len(version.classes)] for version in versions
    ]
    shown_in = _classes_shown(parts, ids, len(names))

    label_names = tuple(dict.fromkeys(name for version in versions for name in version.label_classes))
    vectors = [version.label_vectors for version in versions if version.label_vectors]
    vector_names = tuple(dict.fromkeys(name for own in vectors for name in own.names))
    radii = {name: radius for version in reversed(versions) for name, radius in version.radii.items()}
    joined = []
    for part, version, own_ids in zip(parts, versions, ids, strict=True):
        shown_by = {kind: np.zeros(len(names), bool) for kind in Kind if kind.locates_classes}
        for key, target in part.loader.targets.of_classes.items():
            shown_by[target.kind] |= shown_in[key]
        label_ids = np.array([label_names.index(name) for name in version.label_classes], np.int64)
        classes = JoinedClasses(names, own_ids, shown_by, label_names, label_ids, vector_names, radii)
        joined.append(replace(part, loader=part.loader.joined(classes)))
    return tuple(joined)


def _classes_shown(parts: list[PatchSource], ids: list[Integers], count: int) -> dict[str, Booleans]:
    """By a target's key, the joined classes that any part has in it. One may have masks where another has points."""
    shown_in: dict[str, Booleans] = {}
    for part, own_ids in zip(parts, ids, strict=True):
        targets = part.loader.targets
        for key, target in targets.of_classes.items():
            is_shown = shown_in.setdefault(key, np.zeros(count, bool))
            is_shown[own_ids[targets.knowledge.shown_by(target.kind)]] = True
    return shown_in


def _check_alike(parts: tuple[PatchSource, ...]) -> None:
    if any(part.loader.size is None for part in parts):
        raise OptionError("mix needs samples of one shape; give `size` to `images`")
    _check_targets_alike([part.loader.targets for part in parts])
    first, *others = (part.flat_batch(0, np.arange(1), NO_POOL) for part in parts)
    for position, batch in enumerate(others, 1):
        for key in (first.keys() | batch.keys()) - {"valid"}:
            forms = [_form_of(sample.get(key)) for sample in (first, batch)]
            if forms[0] != forms[1]:
                raise OptionError(
                    f"mix: {plain_key(key)!r} is {forms[0]} in the first patches and {forms[1]} in those at position "
                    f"{position}; make them with the same arguments"
                )
    readings = [(part.loader.preprocessing.reading, part.loader.normaliser.mode) for part in parts]
    if any(reading != readings[0] for reading in readings):
        warn("mix: the patches are prepared or normalised differently, and `preprocessing` will be the first's")


def _check_targets_alike(target_sets: list[TargetSet]) -> None:
    """Arrays of one shape and type may still mean different things."""
    first, *others = target_sets
    for position, targets in enumerate(others, 1):
        for key in first.by_key.keys() & targets.by_key.keys():
            meanings = first.by_key[key].meaning, targets.by_key[key].meaning
            if meanings[0] != meanings[1]:
                raise OptionError(
                    f"mix: {key!r} holds {meanings[0]} in the first patches and {meanings[1]} in those at position "
                    f"{position}; give each the same `target`, `regions` and `max_points`"
                )
    if len({targets.ignore_index for targets in target_sets} - {None}) > 1:
        raise OptionError(
            "mix: the patches differ in `ignore_index`, and a loss can ignore only one; give each the same"
        )


def _warn_of_unknown(parts: tuple[PatchSource, ...]) -> None:
    for position, part in enumerate(parts):
        targets = part.loader.targets
        lacking = targets.knowledge.lacking(targets.kinds_hiding_unknown)
        if lacking:
            warn(
                f"mix: the patches at position {position} lack the classes {some(lacking)}, which their targets show "
                "as absent; keys=['weight'] or `ignore_index` keeps that out of the loss"
            )


def _form_of(column: NDArray[Any] | None) -> str:
    if column is None:
        return "missing"
    kind = "text" if column.dtype.kind in "UO" else column.dtype.name
    return f"{kind} of {dimensions(column.shape[1:])}" if column.ndim > 1 else kind


@dataclass(frozen=True, eq=False)
class MixedSource(BatchSource):
    """An epoch is each part's share of samples, shuffled together. So the shares are exact, and no sample repeats."""

    parts: tuple[PatchSource, ...]
    # Where each part's share starts before shuffling, and then the epoch's length.
    starts: Integers
    in_order: bool
    seed: int

    @property
    def length(self) -> int:
        return int(self.starts[-1])

    @property
    def identity(self) -> dict[str, str | int]:
        identities = [part.identity for part in self.parts]
        joined = {name: ", ".join(str(identity[name]) for identity in identities) for name in identities[0]}
        shares = ", ".join(map(str, np.diff(self.starts).tolist()))
        return {**joined, "seed": f"{self.seed}; {joined['seed']}", "length": f"{shares}; {joined['length']}"}

    @property
    def is_ordered(self) -> bool:
        return self.in_order

    def with_channels_last(self) -> "MixedSource":
        return replace(self, parts=tuple(part.with_channels_last() for part in self.parts))

    def flat_batch(self, epoch: int, numbers: Integers, buffers: BufferPool) -> Batch:
        sources, own_numbers = self._draw(epoch, numbers)
        if math.prod(self.leader.size or ()) >= _LARGE_SAMPLE:
            groups = np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(sources)) + 1)
        else:
            groups = [np.flatnonzero(sources == source) for source in np.unique(sources)]
        whole = _WholeBatch(buffers, len(numbers))
        for rows in groups:
            whole.aim_at(rows)
            part = self.parts[sources[rows[0]]].flat_batch(epoch, own_numbers[rows], whole)
            part.pop("valid", None)
            whole.keep(part)
        batch = whole.columns | {"source": sources}
        if all(part.takes_each_once for part in self.parts):
            batch["valid"] = numbers < self.length
        return batch

    def flat_samples(self, epoch: int, numbers: Integers) -> list[Sample]:
        sources, own_numbers = self._draw(epoch, numbers)
        return [
            self.parts[source].flat_samples(epoch, number[None])[0] | {"source": source}
            for source, number in zip(sources.tolist(), own_numbers, strict=True)
        ]

    def traced(self, epoch: int, number: int) -> tuple[PatchSource, int]:
        sources, own_numbers = self._draw(epoch, np.array([number]))
        return self.parts[sources[0]], int(own_numbers[0])

    def _draw(self, epoch: int, numbers: Integers) -> tuple[Integers, Integers]:
        """Each sample's part, and its number there."""
        rounds, places = np.divmod(numbers, self.length)
        if not self.in_order:
            places = SampleRng(self.seed, epoch, numbers).shuffled(places, self.length)
        sources = np.searchsorted(self.starts, places, "right") - 1
        # The samples that fill up the last step lie past their part's share too.
        return sources, places - self.starts[sources] + rounds * np.diff(self.starts)[sources]


class _WholeBatch(BufferPool):
    """Lends each part its rows of the mixed batch, if they are neighbours, so that they needn't be copied there."""

    def __init__(self, buffers: BufferPool, count: int) -> None:
        self.columns: Batch = {}
        self._buffers = buffers
        self._count = count
        self._rows = np.arange(0)
        self._arrays: dict[object, NDArray[Any]] = {}

    def aim_at(self, rows: Integers) -> None:
        self._rows = rows

    def take(self, key: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        first = self._rows[0]
        if shape[0] != len(self._rows) or self._rows[-1] - first >= shape[0]:
            return np.empty(shape, dtype)
        return self._array(key, shape[1:], np.dtype(dtype))[first : first + shape[0]]

    def keep(self, part: Batch) -> None:
        """Put a part's samples into `columns`."""
        for key, column in part.items():
            if column.ndim == 1:
                whole = self.columns.get(key, np.zeros(self._count, column.dtype))
                whole = whole.astype(np.result_type(whole, column), copy=False)  # Texts differ in length.
            else:
                whole = self._array(key, column.shape[1:], column.dtype)
            if not np.may_share_memory(whole, column):
                whole[self._rows] = column
            self.columns[key] = whole

    def _array(self, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        # Moving a lone channel's axis changes the shape of an array, but not its place in memory.
        form = (key, tuple(side for side in shape if side != 1), dtype)
        if form not in self._arrays:
            self._arrays[form] = self._buffers.take(key, (self._count, *shape), dtype)
        return self._arrays[form].reshape(self._count, *shape)
