"""`largest_fit` for Keras: what the model says of its input and optimiser, and a trace by the backend in use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import keras

from patchwell.core.arguments import Sides, byte_count, whole_number
from patchwell.core.messages import dimensions
from patchwell.errors import OptionError
from patchwell.model_memory.candidates import patch_ndim, size_candidates
from patchwell.model_memory.fit import Fit, Shape
from patchwell.model_memory.keras_step import Step, TensorSpec, Trace, total_bytes
from patchwell.model_memory.search import cause_of, largest

_BACKENDS = ("tensorflow", "jax", "torch")
_PROBE_SHAPE = (2, 3)


def largest_fit(
    model: keras.Model,
    memory: str | float = "11GB",
    *,
    channels: int | None = None,
    batch_size: int | None = None,
    size: Sides | None = None,
    ndim: int | None = None,
    multiple_of: Sides = 16,
    aspect: Sequence[float] | None = None,
    within: Sides | None = None,
    optimizer: str | keras.Optimizer = "adam",
    loss: str | Callable[[Any, Any], Any] | None = None,
) -> Fit:
    """Find the largest patch for `batch_size`, or the largest batch for `size`, that trains within `memory`.

    The step is traced on shapes alone. It needs no GPU, allocates nothing and leaves the model as it is.

    Args:
        model: A built model that takes one batch of images, with channels last.
        memory: The bytes that the step's tensors may take, or a size such as "11GB". Give less than the card has,
            since its context and cuDNN's workspaces come on top.
        channels: The image's channels. The default is that of the model's input.
        batch_size: The batch size to find the largest patch for.
        size: The patch size to find the largest batch for. The default is that of the model's input, if it is fixed.
            With `batch_size` too, just that step is traced.
        ndim: 2 or 3. The default comes from any argument with a value for each axis, or else from the model's input.
        multiple_of: What each side that is found must be a multiple of: the network's total downsampling.
        aspect: The proportions of the sides, such as (1, 2, 2). The default is a square or a cube.
        within: Upper limits for the sides, such as an item's shape.
        optimizer: A name, or an optimiser to imitate, such as `model.optimizer`.
        loss: A loss or its name. The default is the one that the model was compiled with, or else cross-entropy.
            Targets are float and shaped like the outputs, except that a loss with "sparse" in its name gets class ids.

    Returns:
        The patch size and the batch size, with the bytes that each part of the step takes.

    Raises:
        OptionError: An argument is wrong, nothing fits, or the model rejects a size or can't be traced.

    Example:
        >>> fit = patchwell.keras.largest_fit(model, "9GB", size=512)
        >>> batches = dataset.patches(512, channels_last=True).batches(fit.batch_size)
    """
    limit = byte_count("memory", memory)
    trace_step = _backend_tracer()
    model_input = _input_of(model)
    ndim = patch_ndim(ndim, model_ndim=model_input.ndim, per_axis_arguments=[size, within, aspect, multiple_of])
    if channels is None:
        if not model_input.channels:
            raise OptionError("the model doesn't show how many channels it takes; give channels")
        channels = model_input.channels
    image_channels = whole_number("channels", channels, least=1)

    fixed_sides = tuple(side for side in model_input.sides if side)
    if size is None and fixed_sides:
        if batch_size is not None or fixed_sides != model_input.sides:
            free_shape = (*[None] * ndim, image_channels)
            raise OptionError(
                f"the model's input has sides fixed at {dimensions(fixed_sides)}; to find a size, build it on "
                f"keras.Input({free_shape}), or give size to find a batch"
            )
        size = fixed_sides

    candidates = size_candidates(
        ndim, batch_size=batch_size, size=size, multiple_of=multiple_of, aspect=aspect, within=within
    )
    step = Step(model, _chosen_loss(model, loss))
    gradients = total_bytes(step.trainable)
    weights = gradients + total_bytes(step.fixed)
    optimizer_state = gradients * _slots_per_weight(optimizer)

    def estimate(size: Shape, batch_size: int) -> Fit:
        image = TensorSpec((batch_size, *size, image_channels), model_input.dtype)
        trace = trace_step(step, image)
        return Fit(
            size=size,
            batch_size=batch_size,
            weights=weights,
            gradients=gradients,
            optimizer=optimizer_state,
            batch=total_bytes([image, *trace.targets]),
            activations=trace.activations,
            working=max(trace.peak - trace.activations - gradients, 0),
        )

    return largest(estimate, candidates, memory=limit, channels=image_channels)


def _backend_tracer() -> Callable[[Step, TensorSpec], Trace]:
    backend = keras.backend.backend()
    if backend not in _BACKENDS:
        raise OptionError(f"Keras can't train on its {backend} backend; set KERAS_BACKEND to tensorflow, jax or torch")
    # The other backends may not be installed.
    trace: Callable[[Step, TensorSpec], Trace] = import_module(f"patchwell.model_memory.keras_on_{backend}").trace
    return trace


@dataclass(frozen=True)
class _ModelInput:
    """What a model demands of its input. None stands for whatever it leaves free or doesn't say."""

    ndim: int | None = None
    sides: tuple[int | None, ...] = ()
    channels: int | None = None
    dtype: str = "float32"


def _input_of(model: keras.Model) -> _ModelInput:
    if not isinstance(model, keras.Model):
        raise OptionError(f"largest_fit takes a keras.Model, not a {type(model).__name__}")
    if not model.built:
        raise OptionError("the model isn't built, and tracing would build it; call it on one small batch first")
    if not model.trainable_variables:
        raise OptionError("the model has no trainable weights, so it has no training step")

    inputs = getattr(model, "inputs", None)
    if inputs:
        if len(inputs) > 1:
            raise OptionError(f"the model has {len(inputs)} inputs; wrap it in one that takes only the image")
        shape = tuple(inputs[0].shape)
        sides = shape[1:-1]
        return _ModelInput(ndim=len(sides), sides=sides, channels=shape[-1], dtype=inputs[0].dtype)

    # A subclass remembers its first batch, but isn't held to that one's sides.
    build_config = model.get_build_config() or {}
    first_shape: Sequence[Any] = build_config.get("input_shape") or ()
    if len(first_shape) > 2 and isinstance(first_shape[-1], int):
        return _ModelInput(ndim=len(first_shape) - 2, channels=first_shape[-1])
    return _ModelInput()


def _chosen_loss(model: keras.Model, loss: object) -> Any:
    """Return the loss that was given or compiled, or None for the default."""
    if loss is not None:
        try:
            return keras.losses.get(loss)
        except (TypeError, ValueError) as error:
            raise OptionError(f"loss={loss!r}: give a Keras loss or its name ({cause_of(error)})") from error

    compiled = getattr(model, "loss", None)
    if isinstance(compiled, str) or callable(compiled):
        return keras.losses.get(compiled)
    # A list or dict of losses by output falls back on the default.
    return None


def _slots_per_weight(optimizer: str | keras.Optimizer) -> int:
    """Count the values that the optimiser keeps for each weight, by building a copy of it on one small variable."""
    try:
        original = keras.optimizers.get(optimizer)
        duplicate = type(original).from_config(original.get_config())
        duplicate.build([keras.Variable("zeros", _PROBE_SHAPE, name="probe")])
    except (AttributeError, TypeError, ValueError) as error:
        raise OptionError(f"optimizer={optimizer!r}: give a Keras optimiser or its name ({cause_of(error)})") from error
    return sum(tuple(variable.shape) == _PROBE_SHAPE for variable in duplicate.variables)
