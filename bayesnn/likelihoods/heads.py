"""Whether a model's output is what a likelihood takes for it: logits, with the classes in place.

A model that ends in a softmax or a sigmoid would have it applied twice. Its values show that, but
small logits can look like probabilities, so a suspicion is confirmed before it is an error.
"""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.likelihoods.targets import can_read
from bayesnn.posteriors import named_posteriors
from bayesnn.sampling.calls import call_model, cloned
from bayesnn.sampling.evaluating import call_with_gradients, evaluating, same_random_state
from bayesnn.sampling.modes import posterior_mean

_SLACK = 0.01  # For rounding in half precision, and for an epsilon that guards a logarithm.
_EXTREME_LOGIT = 30.0
# Logits that sum to 1 in so many rows are no coincidence.
_ROWS_FOR_PROOF = 8
_SQUASHING = ("Softmax", "Sigmoid", "LogSoftmax", "LogSigmoid", "Hardsigmoid")

# Each model that was found to give logits, and the kinds of layer that it had then.
_cleared: weakref.WeakKeyDictionary[nn.Module, list[type]] = weakref.WeakKeyDictionary()


def require_suitable_output(
    model: nn.Module, inputs: Any, output: Tensor, likelihood: Any, *, has_targets: bool = False
) -> None:
    """All the checks, on one draw's output for `inputs`."""
    if getattr(likelihood, "is_class_dim_assumed", False):
        has_met_targets = has_targets or any(q.trained_with for _, q in named_posteriors(model))
        require_classes_last(model, output.shape, has_targets=has_met_targets)
    require_logits_of(model, inputs, output, likelihood)


def require_logits_of(model: nn.Module, inputs: Any, output: Tensor, likelihood: Any) -> None:
    """If `output` could be probabilities, run the model again to find out."""
    if not likelihood.takes_logits or not can_read(output):
        return
    if not _could_be_probabilities(output, likelihood):
        return
    if _cleared.get(model) == (layers := [type(module) for module in model.modules()]):
        return
    with evaluating(model), same_random_state(model):
        if _stays_within_bounds(model, inputs):
            raise _applied_twice()
        traced = call_with_gradients(model, inputs, through_weights=True)
    if traced is not None:
        require_logits(traced, likelihood)
    _cleared[model] = layers


def require_logits(output: Tensor, likelihood: Any) -> None:
    """The check for a training loop, where only the output and its graph are at hand."""
    values = output.detach()
    if _could_be_probabilities(values, likelihood) and (
        _rows_sum_to_one(values, getattr(likelihood, "class_dim", -1)) or is_squashed(output)
    ):
        raise _applied_twice()


def require_classes_last(model: nn.Module, shape: torch.Size, *, has_targets: bool) -> None:
    """Refuse to take the last dimension for the classes, unless the last layer bears that out.

    Targets bear it out by their shape, so with them the last layer need only not contradict it.
    """
    if len(shape) < 3:
        return
    head = next((m for m in reversed(list(model.modules())) if _num_outputs(m)), None)
    fits = [dim for dim in range(1, len(shape)) if shape[dim] == _num_outputs(head)]
    has_channels_first = isinstance(head, _torch.Convolution) and 1 in fits
    if fits == [len(shape) - 1] or (has_targets and not has_channels_first):
        return
    raise InputError(
        f"logits of shape {tuple(shape)} do not show where their classes are; pass "
        "CategoricalLikelihood(class_dim=1) for (N, C, ...), or class_dim=-1 if they are last"
    )


def _num_outputs(layer: nn.Module | None) -> int | None:
    return getattr(layer, "out_features", None) or getattr(layer, "out_channels", None)


def _applied_twice() -> InputError:
    return InputError(
        "the model ends in a softmax or a sigmoid, but its output is read as logits, so that "
        "would be applied twice; remove it from the model"
    )


def _could_be_probabilities(values: Tensor, likelihood: Any) -> bool:
    """Dropout keeps their mean. Their logarithms are right as class logits, but not as binary."""
    if not values.numel():
        return False
    low, high, mean = torch.stack([*values.aminmax(), values.float().mean()]).tolist()
    is_binary = not hasattr(likelihood, "class_dim")
    return (low >= -_SLACK and mean <= 1 + _SLACK) or (is_binary and high <= 0)


def _rows_sum_to_one(values: Tensor, class_dim: int) -> bool:
    if not values.ndim or values.shape[class_dim] < 2:
        return False
    rows = values.movedim(class_dim, -1).reshape(-1, values.shape[class_dim]).float()
    tolerance = max(1e-3, 2 * torch.finfo(values.dtype).eps)
    if len(rows) < _ROWS_FOR_PROOF or not ((rows.sum(1) - 1).abs() < tolerance).all():
        return False
    # Constant or one-hot rows may be the logits of a layer that was set by hand.
    return bool((rows != rows[0]).any() and (rows != rows.round()).any())


def _stays_within_bounds(model: nn.Module, inputs: Any) -> bool:
    """Whether extreme outputs of its layers move the model's across [0, 1], and no further."""
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | _torch.Convolution)]
    outputs = []
    for logit in _EXTREME_LOGIT, -_EXTREME_LOGIT:
        with contextlib.ExitStack() as hooks, posterior_mean(model):
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(functools.partial(_extreme, logit)))
            try:
                outputs.append(call_model(model, cloned(inputs)).flatten())
            except (RuntimeError, ValueError, AssertionError):  # It may check its own values.
                return False
    low, high = torch.stack(torch.cat(outputs).aminmax()).tolist()
    has_moved = outputs[0].shape != outputs[1].shape or not torch.equal(*outputs)
    return has_moved and -_SLACK <= low < 0.25 and 0.75 < high <= 1 + _SLACK


def _extreme(logit: float, layer: Any, args: Any, output: Tensor) -> Tensor:
    """`logit` for the first unit, and its negative for the others."""
    unit_dim = -1 - len(getattr(layer, "kernel_size", ()))
    extreme = torch.full_like(output, -logit)
    extreme.select(unit_dim, 0).fill_(logit)
    return extreme


def is_squashed(output: Tensor) -> bool:
    """Whether every path from the weights to the output passes a softmax or a sigmoid."""

    def squashes(node: Any) -> bool:
        return node.name().partition("Backward")[0] in _SQUASHING

    return output.grad_fn is not None and next(leaves_of(output, squashes), None) is None


def leaves_of(output: Tensor, stops: Callable[[Any], bool] = lambda node: False) -> Iterator[Any]:
    """The leaves of an output's graph, nearest first, but none behind a node that `stops`."""
    nodes: deque[Any] = deque([output.grad_fn])
    seen: set[Any] = {None}
    while nodes:
        if (node := nodes.popleft()) not in seen and not stops(node):
            seen.add(node)
            nodes.extend(source for source, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable
