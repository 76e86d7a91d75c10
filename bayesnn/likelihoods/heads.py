"""Catching a model that ends in a softmax or a sigmoid, which a likelihood would apply again."""

from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError
from bayesnn.likelihoods.targets import can_read
from bayesnn.sampling.evaluating import call_with_gradients

_SQUASHING = ("Softmax", "Sigmoid", "LogSigmoid")
# Operators that leave probabilities as they are, by the names of their autograd nodes.
_REARRANGING = "Alias Clamp Clone Permute ReshapeAlias Select Slice Squeeze T ToCopy Transpose "
_REARRANGING += "UnsafeView Unsqueeze View"
_PASSED_THROUGH = frozenset(_REARRANGING.split())


def require_logits(output: Tensor) -> None:
    """Refuse an output whose autograd graph ends in a softmax or a sigmoid. It reads no value."""
    if torch.compiler.is_compiling():
        return
    node: Any = output.grad_fn
    while node is not None and (name := node.name().partition("Backward")[0]) in _PASSED_THROUGH:
        node = node.next_functions[0][0]
    if node is not None and name in _SQUASHING:
        raise InputError(
            f"the model ends in a {name}, but its output is read as logits, so that would be "
            f"applied twice; remove the final {name}"
        )


def require_logits_of(model: nn.Module, inputs: Any, output: Tensor) -> None:
    """`require_logits` for an output with no graph: if it looks squashed, run the model again."""
    if not can_read(output) or not output.numel() or not ((output >= 0) & (output <= 1)).all():
        return
    traced = call_with_gradients(model, inputs, through_weights=True)
    if traced is not None:
        require_logits(traced)
