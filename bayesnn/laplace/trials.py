"""A few examples of each branch of a model, on which its structure is judged."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.laplace.taps import frozen
from bayesnn.layers.derivatives import differentiable
from bayesnn.likelihoods.heads import nodes_behind
from bayesnn.predicting.batches import Batches, batch_slices
from bayesnn.predicting.cutting import can_cut
from bayesnn.sampling.calls import call_model, cloned, take

Batch = tuple[Any, Tensor]

_TRIALS_PER_BATCH, _LEAST_TRIAL_ROWS = 8, 3


def find_trials(
    model: nn.Module, layers: Iterable[nn.Module], batches: Batches, first: Batch
) -> list[Batch]:
    """Some rows of `first`, and more from the data for any of `layers` that those leave out."""
    trials = [next(_pieces(model, batches, first))]
    missing = _left_out(model, trials[0], set(layers))
    for batch in batches if missing else ():
        still_missing = _left_out(model, batch, missing)
        pieces = _pieces(model, batches, batch)
        while missing - still_missing:
            piece = next(pieces, batch)
            fewer = still_missing if piece is batch else _left_out(model, piece, missing)
            if fewer != missing:
                trials.append(piece)
            missing &= fewer
        if not missing:
            break
    return trials


def _pieces(model: nn.Module, batches: Batches, batch: Batch) -> Iterator[Batch]:
    """A trial keeps every layer's activations, so it has few rows."""
    count = max(batches.batch_size // _TRIALS_PER_BATCH, _LEAST_TRIAL_ROWS)
    if batches.is_whole or not can_cut(model, batch[0], count):
        yield batch
        return
    for rows in batch_slices(len(batch[1]), count):
        yield take(batch, rows)


def _left_out(model: nn.Module, batch: Batch, layers: set[nn.Module]) -> set[nn.Module]:
    """Those that get none of the batch, or whose output is not in the graph of the model's."""
    left_out, layer_at = set(layers), {}

    def mark(layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # No other examples would do better.
            left_out.discard(layer)
        elif output.numel():
            output = output + output.new_zeros((), requires_grad=True)
            layer_at[output.grad_fn] = layer
        return output

    with ExitStack() as hooks, frozen(model), differentiable(model), torch.enable_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(mark, prepend=True))
        output = call_model(model, cloned(batch[0]))
    graph = set(nodes_behind(output))  # Cheaper than a backward pass, which may not even exist.
    return left_out - {layer for node, layer in layer_at.items() if node in graph}
