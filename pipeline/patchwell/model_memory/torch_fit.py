"""`largest_fit` for torch: a whole training step, run on a copy of the model that has no data."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from patchwell.core.arguments import Sides, byte_count, whole_number
from patchwell.core.messages import suggestion
from patchwell.errors import OptionError, PatchwellError
from patchwell.model_memory.candidates import patch_ndim, size_candidates
from patchwell.model_memory.fit import Fit, Shape
from patchwell.model_memory.search import cause_of, largest
from patchwell.model_memory.torch_ledger import Ledger, bytes_of, fake_mode, tensors_in, tracing
from patchwell.stream.loading.precision import checked_image_dtype

_Loss = Callable[[Any, Tensor], Tensor]
_MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]


def largest_fit(
    model: nn.Module,
    memory: str | float = "11GB",
    *,
    channels: int | None = None,
    batch_size: int | None = None,
    size: Sides | None = None,
    ndim: int | None = None,
    multiple_of: Sides = 16,
    aspect: Sequence[float] | None = None,
    within: Sides | None = None,
    optimizer: str | Optimizer | _MakeOptimizer = "adam",
    loss: _Loss | None = None,
    autocast: torch.dtype | None = None,
    image_dtype: str | torch.dtype | None = None,
) -> Fit:
    """Find the largest patch for `batch_size`, or the largest batch for `size`, that trains within `memory`.

    The step is traced on shapes alone. It needs no GPU, allocates nothing and leaves the model as it is.

    Args:
        model: A module that takes one batch of images, with channels first.
        memory: The bytes that the step's tensors may take, or a size such as "11GB". Give less than the card has,
            since its context and cuDNN's workspaces come on top.
        channels: The image's channels. The default is that of the model's first convolution.
        batch_size: The batch size to find the largest patch for.
        size: The patch size to find the largest batch for. With `batch_size` too, just that step is traced.
        ndim: 2 or 3. The default comes from any argument with a value for each axis, or else from the convolutions.
        multiple_of: What each side that is found must be a multiple of: the network's total downsampling.
        aspect: The proportions of the sides, such as (1, 2, 2). The default is a square or a cube.
        within: Upper limits for the sides, such as an item's shape.
        optimizer: A name in `torch.optim`, an optimiser to imitate, or a function that makes one from parameters.
        loss: A function `loss(output, target)`. The default is cross-entropy. The target is float and shaped like the
            output, except that `CrossEntropyLoss` and `NLLLoss` get class ids.
        autocast: `torch.bfloat16` or `torch.float16`, for mixed precision.
        image_dtype: That of the batches, as `Dataset.patches` was given it. The default is that of the weights.

    Returns:
        The patch size and the batch size, with the bytes that each part of the step takes.

    Raises:
        OptionError: An argument is wrong, nothing fits, or the model rejects a size or can't be traced.

    Example:
        >>> fit = patchwell.torch.largest_fit(model, "9GB", batch_size=4, aspect=(1, 2, 2))
        >>> patches = dataset.patches(fit.size)
    """
    model = _unwrapped(model)
    limit = byte_count("memory", memory)
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Conv3d)]
    kernel_ndims = {len(convolution.kernel_size) for convolution in convolutions}
    model_ndim = kernel_ndims.pop() if len(kernel_ndims) == 1 else None
    ndim = patch_ndim(ndim, model_ndim=model_ndim, per_axis_arguments=[size, within, aspect, multiple_of])
    if channels is None:
        if not convolutions:
            raise OptionError("the model has no convolution that shows how many channels it takes; give channels")
        channels = convolutions[0].in_channels
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise OptionError(f"autocast={autocast!r}: give torch.bfloat16, torch.float16 or None")
    if loss is not None and not callable(loss):
        raise OptionError(f"loss={loss!r}: give a function of the output and the target")

    candidates = size_candidates(
        ndim, batch_size=batch_size, size=size, multiple_of=multiple_of, aspect=aspect, within=within
    )
    channels = whole_number("channels", channels, least=1)
    step = _Step(
        model,
        channels=channels,
        make_optimizer=_optimizer_factory(optimizer),
        loss=loss,
        autocast=autocast,
        image_dtype=_torch_dtype(image_dtype),
    )
    return largest(step.estimate, candidates, memory=limit, channels=channels)


@dataclass(frozen=True)
class _OptimizerBytes:
    state: int
    # What one update needs beyond the state.
    update: int


class _Step:
    """A training step on a copy of the model and the loss, whose tensors are fake."""

    def __init__(
        self,
        model: nn.Module,
        *,
        channels: int,
        make_optimizer: _MakeOptimizer,
        loss: _Loss | None,
        autocast: torch.dtype | None,
        image_dtype: torch.dtype | None,
    ) -> None:
        self._channels = channels
        self._make_optimizer = make_optimizer
        self._autocast = autocast
        self._image_dtype = image_dtype
        self._mode = fake_mode()

        modules = list(model.modules())
        if isinstance(loss, nn.Module):
            modules += loss.modules()
        # `deepcopy` takes these in place of the tensors, so no weight is copied and shared ones stay shared.
        with tracing(self._mode):
            fakes = {id(tensor): _fake(tensor) for module in modules for tensor in tensors_in(vars(module))}
        self._weight_bytes = bytes_of(list(fakes.values()))
        try:
            self._model = copy.deepcopy(model, fakes)
            self._loss = copy.deepcopy(loss, fakes)
        except Exception as error:
            raise OptionError(f"the model can't be traced, since it can't be copied ({cause_of(error)})") from error

        self._model.train()
        self._trainable = [weight for weight in self._model.parameters() if weight.requires_grad]
        if not self._trainable:
            raise OptionError("the model has no weights that require gradients, so it has no training step")

    def estimate(self, size: Shape, batch_size: int) -> Fit:
        """Trace the forward and backward passes at one size."""
        self._model.zero_grad()
        weight_dtype = self._trainable[0].dtype
        with tracing(self._mode), Ledger() as ledger:
            image = torch.empty(
                batch_size, self._channels, *size, dtype=self._image_dtype or weight_dtype, device="cpu"
            )
            with torch.autocast("cpu", self._autocast, enabled=self._autocast is not None):
                output = self._model(image)
                loss, targets = self._loss_and_targets(output, weight_dtype)
            held_after_forward = ledger.held
            forward_peak = ledger.peak
            loss.backward()  # type: ignore[no-untyped-call]

        gradients = bytes_of([weight.grad for weight in self._trainable])
        batch = bytes_of((image, targets))
        optimizer = self._optimizer_bytes
        # A loop that calls `zero_grad` just before `backward` holds the last step's gradients until then.
        peak = max(forward_peak + gradients, ledger.peak, ledger.held + optimizer.update)
        return Fit(
            size=size,
            batch_size=batch_size,
            weights=self._weight_bytes,
            gradients=gradients,
            optimizer=optimizer.state,
            batch=batch,
            activations=held_after_forward - batch,
            working=peak - held_after_forward - gradients,
        )

    def _loss_and_targets(self, output: Any, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        heads = [head for head in tensors_in(output) if head.requires_grad]
        if not heads:
            raise OptionError(
                f"the model returns a {type(output).__name__} with no tensor that has a gradient; "
                "it must return such a tensor, or a tuple, list or dict that holds one"
            )
        if self._loss is not None:
            takes_class_ids = isinstance(self._loss, nn.CrossEntropyLoss | nn.NLLLoss)
            target = _target(heads[0], dtype, class_ids=takes_class_ids)
            return self._loss(output, target), [target]

        targets = [_target(head, dtype, class_ids=head.ndim > 1 and head.shape[1] > 1) for head in heads]
        losses = [_cross_entropy(head, target) for head, target in zip(heads, targets, strict=True)]
        return torch.stack(losses).sum(), targets

    @cached_property
    def _optimizer_bytes(self) -> _OptimizerBytes:
        """Trace one update. That is done only once, since it doesn't depend on the patch."""
        try:
            with tracing(self._mode), Ledger() as ledger:
                optimizer = self._make_optimizer(self._trainable)
                optimizer.step()
        except PatchwellError:
            raise
        except Exception as error:
            cause = cause_of(error)
            raise OptionError(f"the optimiser can't be traced ({cause}); name one with as much state") from error
        return _OptimizerBytes(state=ledger.held, update=ledger.peak - ledger.held)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Take the plain module out of any parallel or compiled wrapper, and check that it can be traced."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"largest_fit takes a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    uncompiled = getattr(model, "_orig_mod", None)
    if isinstance(uncompiled, nn.Module):
        return _unwrapped(uncompiled)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise OptionError("a TorchScript model can't be traced; give the module that it was made from")
    if any(isinstance(weight, nn.UninitializedParameter) for weight in model.parameters()):
        raise OptionError("the model has lazy layers with no shapes yet; call it on one small batch first")
    return model


def _torch_dtype(image_dtype: str | torch.dtype | None) -> torch.dtype | None:
    if image_dtype is None:
        return None
    dtype: torch.dtype = getattr(torch, checked_image_dtype(image_dtype).name)
    return dtype


def _optimizer_factory(optimizer: str | Optimizer | _MakeOptimizer) -> _MakeOptimizer:
    """Turn any form of the `optimizer` argument into a function from parameters to an optimiser."""
    if isinstance(optimizer, Optimizer):
        accepted = inspect.signature(type(optimizer)).parameters
        settings = {name: value for name, value in optimizer.defaults.items() if name in accepted}
        # Fake tensors are on the CPU, which can't capture a graph.
        settings.pop("capturable", None)
        return lambda weights: type(optimizer)(weights, **settings)
    if callable(optimizer):
        return optimizer

    known: dict[str, _MakeOptimizer] = {
        name.lower(): member for name, member in vars(torch.optim).items() if isinstance(member, type)
    }
    name = str(optimizer).lower()
    if name not in known:
        raise OptionError(f"optimizer={optimizer!r}: torch.optim has none of that name{suggestion(name, known)}")
    return known[name]


def _fake(tensor: Tensor) -> Tensor:
    """Make a tensor like this one, but without data. It must be called while tracing."""
    if tensor.ndim == 0 and not tensor.is_floating_point():
        # Torch follows the value of such a counter, which batch normalisation may read.
        fake = torch.tensor(0, dtype=tensor.dtype, device="cpu")
    else:
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(fake, tensor.requires_grad)
    return fake


def _target(head: Tensor, dtype: torch.dtype, *, class_ids: bool) -> Tensor:
    if class_ids:
        return head.new_empty((len(head), *head.shape[2:]), dtype=torch.int64)
    return head.new_empty(head.shape, dtype=dtype)


def _cross_entropy(head: Tensor, target: Tensor) -> Tensor:
    if target.is_floating_point():
        return functional.binary_cross_entropy_with_logits(head, target)
    return functional.cross_entropy(head, target)
