"""Which layers get a posterior, found by running the model on a few small trial batches."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.convert.classes import LAYER_CLASSES
from bayesnn.convert.selection import Selectors, matching, slots
from bayesnn.errors import InputError
from bayesnn.layers.derivatives import differentiable
from bayesnn.layers.recording import frozen, gradients_at, gradients_by_layer, recorded_call
from bayesnn.likelihoods.heads import nodes_behind
from bayesnn.predicting.batches import Batch, Batches, batch_slices
from bayesnn.predicting.cutting import can_cut
from bayesnn.sampling.calls import Inputs, call_model, cloned, take

Layers = dict[str, nn.Module]

_SUITABLE = (
    "a posterior needs a layer of exactly torch's Linear or Conv types, whose output reaches the "
    "model's, and whose weights are used only by calling it"
)
# A trial has this share of a batch's rows, as it keeps every layer's activations.
_TRIALS_PER_BATCH, _MIN_TRIAL_ROWS = 8, 3


def find_trials(
    model: nn.Module, include: Selectors, batches: Batches, first: Batch
) -> list[Batch]:
    """Small batches that together take every branch of the model that the data takes.

    One is cut from `first`. The data is searched for more only if that one misses some layers.
    """
    trials = [next(_pieces(model, batches, first))]
    missing = _unreached(model, trials[0], set(_candidates(model, include).values()))
    for batch in batches if missing else ():
        still_missing = _unreached(model, batch, missing)
        pieces = _pieces(model, batches, batch)
        while missing - still_missing:
            piece = next(pieces, batch)
            fewer = still_missing if piece is batch else _unreached(model, piece, missing)
            if fewer != missing:
                trials.append(piece)
            missing &= fewer
        if not missing:
            break
    return trials


def _pieces(model: nn.Module, batches: Batches, batch: Batch) -> Iterator[Batch]:
    count = max(batches.batch_size // _TRIALS_PER_BATCH, _MIN_TRIAL_ROWS)
    if batches.is_whole or not can_cut(model, batch[0], count):
        yield batch
        return
    for rows in batch_slices(len(batch[1]), count):
        yield take(batch, rows)


def _unreached(model: nn.Module, batch: Batch, layers: set[nn.Module]) -> set[nn.Module]:
    """The layers that get none of the batch, or whose outputs do not reach the model's."""
    unreached, layer_at = set(layers), {}

    def mark(layer: nn.Module, args: object, output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # It runs under no_grad, so no other batch would reach it.
            unreached.discard(layer)
        elif output.numel():
            output = output + output.new_zeros((), requires_grad=True)
            layer_at[output.grad_fn] = layer
        return output

    with ExitStack() as hooks, frozen(model), differentiable(model), torch.enable_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(mark, prepend=True))
        output = call_model(model, cloned(batch[0]))
    graph = set(nodes_behind(output))  # Cheaper than a backward pass, which may not even exist.
    return unreached - {layer for node, layer in layer_at.items() if node in graph}


def _candidates(model: nn.Module, include: Selectors) -> Layers:
    """The layers of a suitable type that `include` matches, or all of them."""
    wanted = set(model.modules()) if include is None else _included(model, include)
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer in wanted and _is_supported_type(layer)
    }


def choose_layers(model: nn.Module, trials: Sequence[Inputs], include: Selectors) -> Layers:
    """The suitable layers that `include` matches, or else those that come last."""
    layers = _reaching(model, trials, _candidates(model, include), directly=include is None)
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


def last_layers(model: nn.Module, trials: Sequence[Inputs]) -> Layers:
    return _reaching(model, trials, _candidates(model, None), directly=True)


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


def _reaching(model: nn.Module, trials: Sequence[Inputs], layers: Layers, directly: bool) -> Layers:
    """The layers that an output depends on; `directly` means with none of the others between."""
    reached: set[nn.Module] = set()
    with frozen(model):
        for inputs in trials:
            output, calls = recorded_call(model, inputs, layers.values(), detaches=directly)
            reached |= dict(gradients_by_layer(calls, output, torch.ones_like(output))).keys()
    return {name: layer for name, layer in layers.items() if layer in reached}


def _used_only_by_calls(model: nn.Module, inputs: Inputs, layers: Layers) -> Layers:
    """Drop the layers whose weights are also read directly, as in `x @ encoder.weight.T`.

    The curvature is built from recorded calls, so it would miss such a use.
    """
    with ExitStack() as stack:
        stand_ins = {name: stack.enter_context(_stand_ins(layer)) for name, layer in layers.items()}
        output, _ = recorded_call(model, inputs, [])
    ones = torch.ones_like(output)
    return {
        name: layer
        for name, layer in layers.items()
        if all(grad is None for grad in gradients_at(stand_ins[name], output, ones))
    }


@contextmanager
def _stand_ins(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Swap the layer's parameters for leaves of their own, except while the layer is called."""
    table = _torch.parameter_table(layer)
    real = {name: value for name, value in table.items() if value is not None}
    leaves = {name: value.detach().requires_grad_() for name, value in real.items()}
    with (
        layer.register_forward_pre_hook(lambda *_: table.update(real)),
        layer.register_forward_hook(lambda *_: table.update(leaves)),
    ):
        table.update(leaves)
        try:
            yield list(leaves.values())
        finally:
            table.update(real)
