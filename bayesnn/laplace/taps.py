"""Watching what goes into and comes out of a plain model's linear and convolutional layers."""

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
from bayesnn.sampling.calls import call_model, cloned
from bayesnn.sampling.evaluating import same_random_state


class Call(NamedTuple):
    """One use of a layer. Gradients can be taken at its `output`."""

    layer: Any
    input: Tensor
    output: Tensor

    def patches(self) -> Tensor:
        """What the layer's matrix multiplies, in shape (positions, groups, columns)."""
        values = self.input
        if not isinstance(self.layer, nn.Linear):
            is_transposed, twin = self.layer.transposed, _unfolding(self.layer)
            size = [self.output.shape[-len(twin.kernel_size) :]] if is_transposed else []
            values = twin.forward(values.to(twin.weight.dtype), *size)
        patches = self.by_position(values)
        return patches if self.layer.bias is None else F.pad(patches, (0, 1), value=1.0)

    def by_position(self, values: Tensor) -> Tensor:
        """Values laid out as the output is, in shape (positions, groups, channels)."""
        channel_dim, groups = 1 - self.layer.weight.ndim, getattr(self.layer, "groups", 1)
        channels = values.shape[channel_dim] // groups
        return values.movedim(channel_dim, -1).reshape(-1, groups, channels)


# The calls of each layer that was called. Its positions are those of all of them, in order.
Calls = dict[nn.Module, list[Call]]


def patches_of(calls: Sequence[Call]) -> Tensor:
    return _joined([call.patches() for call in calls])


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _unfolding(convolution: Any) -> Any:
    """One of the same geometry, which puts out each input under each place of the kernel."""
    places, twin = math.prod(convolution.kernel_size), copy.copy(convolution)
    kernel = torch.eye(places).to(convolution.weight).repeat(convolution.in_channels, 1)
    shape = (-1, places) if convolution.transposed else (-1, 1)
    weight = kernel.view(*shape, *convolution.kernel_size)
    _torch.set_parameter_table(twin, {"weight": weight, "bias": None})
    twin.groups = convolution.in_channels
    return twin


def tapped_call(
    model: nn.Module,
    inputs: Any,
    layers: Iterable[nn.Module],
    *,
    cut: bool = False,
    keeps_kernels: bool = False,
) -> tuple[Tensor, Calls]:
    """The model's output, and each call of `layers`. With `cut`, no gradient passes through one."""
    calls: Calls = {}
    saved = _SavedTensors()

    def tap(layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if cut or not output.requires_grad:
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
            hooks.enter_context(layer.register_forward_hook(tap, with_kwargs=True, prepend=True))
        return saved.intact_after(run), calls


class _SavedTensors:
    """What a pass keeps for later, with copies of the tensors that the model then writes into.

    A model that trains can still do so: in eval mode dropout returns its input, and not a copy.
    """

    def __init__(self) -> None:
        self._kept: list[tuple[Tensor, int | None]] = []
        self._to_copy: set[int] = set()

    def keep(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach().clone() if len(self._kept) in self._to_copy else tensor.detach()
        self._kept.append((tensor, _torch.write_count(tensor)))
        return tensor

    def intact_after(self, run: Callable[[], Tensor]) -> Tensor:
        """Run with gradients, and again with copies if anything that was kept has changed."""
        with torch.enable_grad(), saved_tensors_hooks(self.keep, lambda tensor: tensor):
            output = run()
        kept, self._kept = enumerate(self._kept), []
        changed = {i for i, (tensor, count) in kept if _torch.write_count(tensor) != count}
        if not changed:
            return output
        del output, kept
        self._to_copy |= changed
        return self.intact_after(run)


def gradients_by_layer(
    calls: Calls, output: Tensor, direction: Tensor
) -> Iterator[tuple[nn.Module, Tensor]]:
    """Each layer that is reached, and its gradient in shape (positions, groups, channels)."""
    tapped = [call.output for own in calls.values() for call in own]
    grads = iter(gradients_at(tapped, output, direction))
    for layer, own in calls.items():
        pairs = [(call, next(grads)) for call in own]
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
    """Keep the parameters out of the graph, so that it starts at the first tapped layer."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    module.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_()
