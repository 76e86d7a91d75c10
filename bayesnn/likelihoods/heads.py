"""Catching a model that ends in a softmax or a sigmoid, which a likelihood would apply again."""

from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError
from bayesnn.likelihoods.targets import can_read
from bayesnn.sampling.evaluating import call_with_gradients

_SQUASHING = ("Softmax", "Sigmoid", "LogSigmoid", "Hardsigmoid")
# Operators that leave probabilities as they are, by the names of their autograd nodes.
_REARRANGING = "Alias Clamp Clone Permute ReshapeAlias Select Slice Squeeze T ToCopy Transpose "
_REARRANGING += "UnsafeView Unsqueeze View Cat Expand Flip Index Mean Rsub Split SplitWithSizes "
_REARRANGING += "Stack Unbind UpsampleBilinear2D UpsampleLinear1D UpsampleNearest1D "
_REARRANGING += "UpsampleNearest2D UpsampleNearest3D UpsampleTrilinear3D"
_PASSED_THROUGH = frozenset(_REARRANGING.split())


def require_logits(output: Tensor) -> None:
    """Refuse an output whose autograd graph ends in a softmax or a sigmoid. It reads no value."""
    if torch.compiler.is_compiling():
        return
    if name := _final_squashing(output.grad_fn):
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


def _final_squashing(node: Any) -> str | None:
    """The function that every part of an output comes from, if it is a squashing one."""
    nodes, seen, found = [node], set(), None
    while nodes:
        name = _name_of(node := nodes.pop())
        if name in _SQUASHING:
            found = name
        elif name == "Exp" and _name_of(node.next_functions[0][0]) == "LogSoftmax":
            found = "Softmax"
        elif name not in _PASSED_THROUGH:
            return None
        elif node not in seen:
            seen.add(node)
            nodes += [source for source, _ in node.next_functions]
    return found


def _name_of(node: Any) -> str:
    return "" if node is None else node.name().partition("Backward")[0]
