"""Watching what goes into and comes out of a plain model's linear and convolutional layers."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.sampling.calls import call_model, cloned


class Call(NamedTuple):
    """One use of a layer. Gradients can be taken at its `output`."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor

    def patches(self) -> Tensor:
        """What the layer's matrix multiplies, in shape (rows, positions, groups, columns)."""
        x, *others = self.args or [self.kwargs["input"]]
        if isinstance(self.layer, nn.Linear):
            values = x.detach()
        else:
            options = {key: value for key, value in self.kwargs.items() if key != "input"}
            values = _unfolding(self.layer).forward(x.detach(), *others, **options)
        patches = self.by_group(values)
        return patches if self.layer.bias is None else F.pad(patches, (0, 1), value=1.0)

    def by_group(self, values: Tensor) -> Tensor:
        """Values laid out as the output is, in shape (rows, positions, groups, channels)."""
        channel_dim = 1 - self.layer.weight.ndim
        values = values[None] if values.ndim == -channel_dim else values
        groups = getattr(self.layer, "groups", 1)
        channels = values.shape[channel_dim] // groups
        return values.movedim(channel_dim, -1).reshape(len(values), -1, groups, channels)


def _unfolding(convolution: Any) -> nn.Module:
    """One of the same geometry, which puts out each input under each place of the kernel."""
    places, twin = math.prod(convolution.kernel_size), copy.copy(convolution)
    kernel = torch.eye(places).to(convolution.weight).repeat(convolution.in_channels, 1)
    shape = (-1, places) if convolution.transposed else (-1, 1)
    weight = kernel.view(*shape, *convolution.kernel_size)
    _torch.set_parameter_table(twin, {"weight": weight, "bias": None})
    twin.groups = convolution.in_channels
    return twin


def tapped_call(
    model: nn.Module, inputs: Any, layers: Sequence[nn.Module], *, cut: bool = False
) -> tuple[Tensor, list[Call]]:
    """The model's output, and each call of `layers`. With `cut`, no gradient passes through one."""
    calls: list[Call] = []

    def tap(layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if cut or not output.requires_grad:
            output = output.detach().requires_grad_()
        if output.numel():  # A branch may get none of a batch.
            calls.append(Call(layer, args, kwargs, output))
        return output.clone()  # An in-place activation may follow.

    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(tap, with_kwargs=True, prepend=True))
        return call_model(model, cloned(inputs)), calls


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
