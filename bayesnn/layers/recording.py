"""Recording the inputs and outputs of a model's linear and convolutional layers."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from bayesnn import _torch
from bayesnn.layers.derivatives import differentiable
from bayesnn.sampling.calls import Inputs, call_model, cloned
from bayesnn.sampling.evaluating import same_random_state


class Call(NamedTuple):
    """One use of a layer. Gradients can be taken at its `output`."""

    layer: Any  # An `nn.Linear`, or any kind of convolution.
    input: Tensor
    output: Tensor

    def patches(self) -> Tensor:
        """What the layer's matrix multiplies, in shape (positions, groups, columns)."""
        values = self.input
        if not isinstance(self.layer, nn.Linear):
            is_transposed, unfold = self.layer.transposed, _unfolding(self.layer)
            size = [self.output.shape[-len(unfold.kernel_size) :]] if is_transposed else []
            values = unfold.forward(values.to(unfold.weight.dtype), *size)
        patches = self.by_position(values)
        return patches if self.layer.bias is None else F.pad(patches, (0, 1), value=1.0)

    def by_position(self, values: Tensor) -> Tensor:
        """Values laid out as the output is, in shape (positions, groups, channels)."""
        channel_dim, groups = 1 - self.layer.weight.ndim, getattr(self.layer, "groups", 1)
        channels = values.shape[channel_dim] // groups
        return values.movedim(channel_dim, -1).reshape(-1, groups, channels)


# Each layer's calls. A position is one use of the layer's matrix: a row, a token or a pixel. A
# layer's positions are those of all its calls, in order.
Calls = dict[nn.Module, list[Call]]


def patches_of(calls: Sequence[Call]) -> Tensor:
    return _joined([call.patches() for call in calls])


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _unfolding(convolution: Any) -> Any:
    """A convolution of the same geometry whose outputs are the input's patches (im2col)."""
    places, unfold = math.prod(convolution.kernel_size), copy.copy(convolution)
    # A Bayesian layer would use its posterior's weights.
    unfold.__class__ = next(c for c in type(unfold).__mro__ if c.__module__.startswith("torch."))
    kernel = torch.eye(places).to(convolution.weight).repeat(convolution.in_channels, 1)
    shape = (-1, places) if convolution.transposed else (-1, 1)
    weight = kernel.view(*shape, *convolution.kernel_size)
    _torch.set_parameter_table(unfold, {"weight": weight, "bias": None})
    unfold.groups = convolution.in_channels
    return unfold


def recorded_call(
    model: nn.Module,
    inputs: Inputs,
    layers: Iterable[nn.Module],
    *,
    detaches: bool = False,
    keeps_kernels: bool = False,
) -> tuple[Tensor, Calls]:
    """The model's output, and each call of `layers`.

    With `detaches`, no gradient passes through those layers. `keeps_kernels` is `differentiable`'s.
    """
    calls: Calls = {}
    saved = _SavedTensors()

    def record(layer: nn.Module, args: tuple, kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
        if detaches or not output.requires_grad:
            output = output.detach().requires_grad_()
        if output.numel():  # A branch may get none of a batch.
            x = saved.keep(args[0] if args else kwargs["input"])
            calls.setdefault(layer, []).append(Call(layer, x, output))
        return output.clone()  # An in-place activation may follow.

    def run() -> Tensor:
        calls.clear()
        with same_random_state(model):  # It may run again, and must then do the same.
            return call_model(model, cloned(inputs))

    with ExitStack() as hooks, differentiable(model, keeps_kernels=keeps_kernels):
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record, with_kwargs=True, prepend=True))
        return saved.run_safely(run), calls


class _SavedTensors:
    """The tensors that a pass saves for backward, with copies of those that it later overwrites.

    A model may overwrite them only in eval mode, where dropout returns its input and not a copy.
    """

    def __init__(self) -> None:
        self._kept: list[tuple[Tensor, int | None]] = []
        self._to_copy: set[int] = set()

    def keep(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach().clone() if len(self._kept) in self._to_copy else tensor.detach()
        self._kept.append((tensor, _torch.write_count(tensor)))
        return tensor

    def run_safely(self, run: Callable[[], Tensor]) -> Tensor:
        """Run with gradients, and again with copies if anything that was kept has changed."""
        with torch.enable_grad(), saved_tensors_hooks(self.keep, lambda tensor: tensor):
            output = run()
        kept, self._kept = enumerate(self._kept), []
        changed = {i for i, (tensor, count) in kept if _torch.write_count(tensor) != count}
        if not changed:
            return output
        del output, kept
        self._to_copy |= changed
        return self.run_safely(run)


def gradients_by_layer(
    calls: Calls, output: Tensor, direction: Tensor
) -> Iterator[tuple[nn.Module, Tensor]]:
    """Each layer that is reached, and its gradient in shape (positions, groups, channels)."""
    outputs = [call.output for layer_calls in calls.values() for call in layer_calls]
    grads = iter(gradients_at(outputs, output, direction))
    for layer, layer_calls in calls.items():
        pairs = [(call, next(grads)) for call in layer_calls]
        if any(grad is not None for _, grad in pairs):
            parts = [
                c.by_position(torch.zeros_like(c.output) if g is None else g) for c, g in pairs
            ]
            yield layer, _joined(parts)


def gradients_at(
    tensors: Sequence[Tensor], output: Tensor, direction: Tensor
) -> Sequence[Tensor | None]:
    """The gradient of `output` along `direction` in each tensor, or None if it is not reached."""
    if not output.requires_grad or not tensors:
        return [None] * len(tensors)
    return torch.autograd.grad(output, tensors, direction, retain_graph=True, allow_unused=True)


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Keep the parameters out of the graph, so that it starts at the first recorded layer."""
    tables = map(_torch.parameter_table, _torch.modules_of(module))
    trainable = [p for table in tables for p in table.values() if p is not None and p.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_()
