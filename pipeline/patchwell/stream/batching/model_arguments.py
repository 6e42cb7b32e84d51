"""From a batch with its channels last to the `(x, y, sample_weight)` that Keras takes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.kinds import Kind
from patchwell.core.messages import shown, some, warn
from patchwell.errors import OptionError
from patchwell.stream.batching.batch_source import BatchSource
from patchwell.stream.targets.target_set import weight_key_of

# One key, a list of them, or a dict of them by the names that a model knows.
Keys = str | Sequence[str] | Mapping[str, str]

_AUTO = "auto"


class ModelArguments:
    """Picks a model's arguments from each batch of a source. Raises `OptionError` if the keys don't suit `example`."""

    def __init__(
        self,
        source: BatchSource,
        example: dict[str, Any],
        inputs: Keys,
        outputs: Keys | None,
        sample_weight: Keys | None,
    ) -> None:
        if _is_auto(outputs):
            outputs = _default_outputs(source, example)
        self._inputs = _checked("inputs", inputs, example)
        self._outputs = None if outputs is None else _checked("outputs", outputs, example)
        self._weights = None
        # For "auto", the key of each target's weight.
        self._weight_keys: dict[str, str] = {}
        self._has_warned = False

        if _is_auto(sample_weight):
            self._weight_keys = _weight_keys(source, example, _listed(self._outputs or ()))
        elif sample_weight is not None:
            if outputs is None:
                raise OptionError("`sample_weight` weighs a `y`, and there is none; give `outputs`")
            self._weights = _checked("sample_weight", sample_weight, example)
        if "label" in _listed(self._outputs or ()) and "particle" not in example:
            _check_labelled(source)

    def of(self, batch: dict[str, Any], count: int) -> tuple[Any, ...]:
        """The arguments for the first `count` samples of a batch."""

        def column(key: str) -> Any:
            return _by_level(lambda array: array[:count], batch[key])

        def weight(key: str) -> Any:
            if key not in self._weight_keys:
                return _by_level(lambda _: np.ones(count, np.float32), batch[key])
            return _by_level(partial(self._by_voxel, batch["image"].ndim), column(self._weight_keys[key]))

        x = _mapped(column, self._inputs)
        if self._outputs is None:
            return (x,)
        y = _mapped(column, self._outputs)
        if self._weights is not None:
            return x, y, _mapped(column, self._weights)
        if self._weight_keys:
            return x, y, _mapped(weight, self._outputs)
        return x, y

    def _by_voxel(self, image_axes: int, weights: NDArray[Any]) -> NDArray[Any]:
        """Keras's losses reduce the channels before they are weighed, so a voxel counts only if all of them do."""
        if weights.ndim < image_axes:
            return weights
        least: NDArray[Any] = reduce(np.minimum, np.moveaxis(weights, -1, 0))
        if not self._has_warned and np.count_nonzero(least) * weights.shape[-1] < np.count_nonzero(weights):
            self._has_warned = True
            warn(
                "some voxels are known in only some channels, and get no weight, since Keras's losses have one value "
                "a voxel; to learn from them, name the weight in `sample_weight` and use a loss that keeps the channels"
            )
        return least


def _is_auto(keys: Keys | None) -> bool:
    return isinstance(keys, str) and keys == _AUTO


def _default_outputs(source: BatchSource, example: dict[str, Any]) -> Keys | None:
    if "target" in example:
        return "target"
    target_keys = source.leader.targets.by_key if source.loaders else {}
    targets = [key for key in target_keys if key in example]
    if targets:
        return targets if len(targets) > 1 else targets[0]
    return "label" if "label" in example else None


def _weight_keys(source: BatchSource, example: dict[str, Any], outputs: list[str]) -> dict[str, str]:
    """Only the weights that were asked for count. One that a transform adds may be for something else."""
    if not any(loader.targets.has_weight for loader in source.loaders):
        return {}
    keys = {key: weight_key_of(key) for key in outputs}
    return {key: weight_key for key, weight_key in keys.items() if weight_key in example}


def _checked(name: str, keys: Keys, example: dict[str, Any]) -> Keys:
    if not isinstance(keys, str | list | tuple | Mapping) or not _listed(keys):
        raise OptionError(f"{name}={shown(keys)}: expected a key, or a list or a dict of keys")
    for key in _listed(keys):
        if not isinstance(key, str) or key not in example:
            known = some(list(map(str, example)), len(example))
            raise OptionError(f"{name}: the samples have no {shown(key)}; they have {known}")
    return keys


def _check_labelled(source: BatchSource) -> None:
    """If a dataset has no labels at all, the samples' label is one that a transform added."""
    for loader in source.loaders:
        version = loader.selection.version
        if version.has(Kind.LABELS) and not version.items_with(Kind.LABELS)[loader.selection.rows].all():
            raise OptionError("y is the label, but some items have none; leave them out with dataset.select")


def _listed(keys: Keys) -> list[str]:
    if isinstance(keys, str):
        return [keys]
    return list(keys.values() if isinstance(keys, Mapping) else keys)


def _mapped(function: Callable[[str], Any], keys: Keys) -> Any:
    """Lists become tuples, since tf.data would take a list for one tensor."""
    if isinstance(keys, str):
        return function(keys)
    if isinstance(keys, Mapping):
        return {name: function(key) for name, key in keys.items()}
    return tuple(map(function, keys))


def _by_level(function: Callable[[NDArray[Any]], NDArray[Any]], arrays: Any) -> Any:
    """Apply a function to an array, or to each of a target's levels."""
    return tuple(map(function, arrays)) if isinstance(arrays, list | tuple) else function(arrays)
