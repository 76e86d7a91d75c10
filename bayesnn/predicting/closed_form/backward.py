"""The outputs' covariance by autograd, for any model that `fit_posterior` can linearise."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.devices import in_float64
from bayesnn.layers.derivatives import outside_inference_mode
from bayesnn.layers.grouping import find_groupings
from bayesnn.layers.recording import Calls, frozen, gradients_at, patches_of, recorded_call
from bayesnn.predicting.closed_form.covariance import Jacobian, covariance_of
from bayesnn.predicting.cutting import num_rows
from bayesnn.predicting.moments.values import NoRuleError
from bayesnn.sampling.calls import Inputs, take
from bayesnn.sampling.draws import try_vmap
from bayesnn.sampling.evaluating import seeded_generators

# The batch is cut so that the graph and the gradients of one piece take about this much.
_MAX_BYTES = 2**27
# Another kernel or batch size rounds differently, by up to this share of the largest output.
_TOLERANCE = 0.02


def covariance_by_autograd(
    model: nn.Module, inputs: Inputs, layers: Sequence[Any], output: Tensor, num_bytes: int
) -> Tensor:
    """Run the model again, to give `output` with a graph. All of it would take `num_bytes`."""
    values = output.reshape(len(output) if output.ndim else 1, -1)
    count = len(values)
    step = max(count * _MAX_BYTES // max(num_bytes, 1), 1) if num_rows(inputs) == count else count
    keeps_kernels = not any(layer.posterior.is_linearized for layer in layers)
    parts = []
    with frozen(model), outside_inference_mode():
        for start in range(0, count, step):
            rows = slice(start, start + step)
            piece = inputs if step >= count else take(inputs, rows)
            again, calls = recorded_call(model, piece, layers, keeps_kernels=keeps_kernels)
            _require_same(again.detach(), values[rows])
            with torch.enable_grad():
                again = again.reshape(values[rows].shape)
            with torch.autocast(output.device.type, enabled=False):
                zeros = in_float64(values.new_zeros(*again.shape, again.shape[1]))
                parts.append(zeros + covariance_of(_jacobians(again, calls)))
            del again, calls
    return torch.cat(parts)


def _require_same(again: Tensor, values: Tensor) -> None:
    scale = values.nan_to_num(0, 0, 0).abs().max().item()
    if again.numel() != values.numel() or not torch.allclose(
        again.reshape(values.shape), values, 0, _TOLERANCE * scale, equal_nan=True
    ):
        raise NoRuleError("a model whose outputs vary between calls, or with the rest of the batch")


def _jacobians(values: Tensor, calls: Calls) -> Iterator[Jacobian]:
    """`values` has a row for each example. One backward pass serves a column of all the rows."""
    count, width = values.shape
    # A last pass weights each example and column, to show which example a position serves.
    by_example, by_column = _distinct(count, values), _distinct(width, values)
    columns = torch.eye(width, dtype=values.dtype, device=values.device)[:, None]
    weighted = torch.outer(by_example, by_column)[None][: count > 1]
    grads = _gradients(values, calls, torch.cat([columns.expand(-1, count, -1), weighted]))
    groupings: dict[nn.Module, Any] = {}
    for layer in list(grads):
        pairs = list(zip(calls[layer], grads.pop(layer), strict=True))
        parts = [call.by_position(grad).unflatten(0, (len(grad), -1)) for call, grad in pairs]
        if count == 1 or all(_is_in_order(part, by_example, by_column) for part in parts):
            patches = _joined([call.patches().unflatten(0, (count, -1)) for call, _ in pairs], 1)
            grouped = _joined([part[:width].unflatten(1, (count, -1)) for part in parts], 2)
        else:
            with seeded_generators(0, values.device):
                groupings = groupings or find_groupings(values, calls)
            if layer not in groupings:  # Its gradients are all zero.
                continue
            if (group := groupings[layer]) is None:
                raise NoRuleError("a Laplace layer whose output serves several examples at once")
            patches = group(patches_of(calls[layer]))
            grouped = torch.stack([group(grad) for grad in _joined(parts, 1)[:width]])
        yield Jacobian.by_position(layer, patches, grouped)


def _gradients(values: Tensor, calls: Calls, directions: Tensor) -> dict[nn.Module, list[Tensor]]:
    """At the output of each call, with a first dimension for the directions."""
    outputs = [call.output for layer_calls in calls.values() for call in layer_calls]

    def along(direction: Tensor) -> Any:
        grads = zip(gradients_at(outputs, values, direction), outputs, strict=True)
        return tuple(torch.zeros_like(output) if grad is None else grad for grad, output in grads)

    stacked: Any = try_vmap(along, directions) if outputs else ()
    if stacked is None:
        stacked = [torch.stack(each) for each in zip(*map(along, directions), strict=True)]
    in_order = iter(stacked)
    return {layer: [next(in_order) for _ in layer_calls] for layer, layer_calls in calls.items()}


def _is_in_order(grads: Tensor, by_example: Tensor, by_column: Tensor) -> bool:
    """Whether the positions are one example's, then as many of the next one's, and so on."""
    if grads.shape[1] % len(by_example):
        return False
    grads = grads.reshape(len(grads), len(by_example), -1).nan_to_num(0, 0, 0)
    expected = torch.tensordot(by_column.to(grads), grads[:-1], 1) * by_example[:, None]
    tolerance = math.sqrt(max(torch.finfo(each.dtype).eps for each in (grads, by_column)))
    return bool((grads[-1] - expected).norm() <= tolerance * expected.norm())


def _distinct(count: int, like: Tensor) -> Tensor:
    """Fixed numbers between -1 and 1, with no pattern that a model could share."""
    return like.new_tensor([math.cos(number**2) for number in range(1, count + 1)])


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
