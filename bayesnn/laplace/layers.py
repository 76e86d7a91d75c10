"""Which layers get a posterior, found by trying the model on a few examples of each branch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.convert.classes import LAYER_CLASSES
from bayesnn.convert.selection import Selectors, matching, slots
from bayesnn.errors import InputError
from bayesnn.laplace.taps import frozen, gradients_at, gradients_by_layer, tapped_call

Layers = dict[str, nn.Module]

_SUITABLE = (
    "a posterior needs a layer of exactly torch's Linear or Conv types, whose output reaches the "
    "model's, and whose weights are used only by calling it"
)


def candidates(model: nn.Module, include: Selectors) -> Layers:
    """The layers of a suitable type that `include` matches, or all of them."""
    wanted = set(model.modules()) if include is None else _included(model, include)
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer in wanted and _is_supported_type(layer)
    }


def choose_layers(model: nn.Module, trials: Sequence[Any], include: Selectors) -> Layers:
    """The suitable layers that `include` matches, or else those that come last."""
    layers = _reaching(model, trials, candidates(model, include), directly=include is None)
    with frozen(model):
        for inputs in trials:
            layers = _used_only_by_calls(model, inputs, layers)
    selectors = include if isinstance(include, list | tuple | set) else [include]
    for name, module in model.named_modules():
        if name in selectors and _is_leaf(module) and name not in layers:
            raise InputError(
                f"{_SUITABLE}, and {name} ({type(module).__name__}) is not one; leave it out of "
                "include"
            )
    if not layers:
        cause = "the model has no such last layer" if include is None else "include matches none"
        raise InputError(
            f"{_SUITABLE}, and {cause}; name another with include=, or use bayesianize"
        )
    return layers


def last_layers(model: nn.Module, trials: Sequence[Any]) -> Layers:
    return _reaching(model, trials, candidates(model, None), directly=True)


def _is_supported_type(layer: nn.Module) -> bool:
    """A subclass may compute something else, and `weight_norm` replaces the weight."""
    return type(layer) in LAYER_CLASSES and "weight" in _torch.parameter_table(layer)


def _is_leaf(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None and not any(module.children())


def _included(model: nn.Module, include: Selectors) -> set[nn.Module]:
    """Frozen layers stay deterministic, unless all that match are frozen."""
    matched = matching(list(slots(model)), include, "include")
    trainable = [slot for slot in matched if slot.value.requires_grad]
    return {slot.module for slot in trainable or matched}


def _reaching(model: nn.Module, trials: Sequence[Any], layers: Layers, directly: bool) -> Layers:
    """The layers that an output depends on; `directly` means with none of the others between."""
    reached: set[nn.Module] = set()
    with frozen(model):
        for inputs in trials:
            output, calls = tapped_call(model, inputs, layers.values(), cut=directly)
            reached |= dict(gradients_by_layer(calls, output, torch.ones_like(output))).keys()
    return {name: layer for name, layer in layers.items() if layer in reached}


def _used_only_by_calls(model: nn.Module, inputs: Any, layers: Layers) -> Layers:
    """A tap would miss any other use, such as a decoder's of `encoder.weight.T`."""
    with ExitStack() as stack:
        decoys = {name: stack.enter_context(_decoys(layer)) for name, layer in layers.items()}
        output, _ = tapped_call(model, inputs, [])
    ones = torch.ones_like(output)
    return {
        name: layer
        for name, layer in layers.items()
        if all(grad is None for grad in gradients_at(decoys[name], output, ones))
    }


@contextmanager
def _decoys(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Stand-ins for the layer's parameters, which are in place except while it is called."""
    table = _torch.parameter_table(layer)
    real = {name: value for name, value in table.items() if value is not None}
    decoys = {name: value.detach().requires_grad_() for name, value in real.items()}
    with (
        layer.register_forward_pre_hook(lambda *_: table.update(real)),
        layer.register_forward_hook(lambda *_: table.update(decoys)),
    ):
        table.update(decoys)
        try:
            yield list(decoys.values())
        finally:
            table.update(real)
