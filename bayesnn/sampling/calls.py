"""Calling a model on inputs of any form, and handling the tensors inside them."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesnn._torch import tree_leaves, tree_map_only
from bayesnn.errors import InputError


class Arguments(NamedTuple):
    """Inputs that mix positions and keywords."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def call_model(model: nn.Module, inputs: Any) -> Tensor:
    """Call `model` with a dict as keywords or a sequence as arguments, and unwrap `.logits`."""
    if isinstance(inputs, Arguments):
        return logits_of(model(*inputs.args, **inputs.kwargs))
    if isinstance(inputs, Mapping):
        return logits_of(model(**inputs))
    return logits_of(model(*inputs) if isinstance(inputs, tuple | list) else model(inputs))


def logits_of(output: Any) -> Tensor:
    """A model's output if it is a tensor, or else its `.logits`."""
    if isinstance(output, Tensor):
        return output
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", None)
    if not isinstance(logits, Tensor):
        raise InputError(
            f"the model returned a {type(output).__name__}; make it return a tensor, or an "
            "object with .logits"
        )
    return logits


def device_of(model: nn.Module) -> torch.device:
    tensor = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if tensor is None else tensor.device


def to_device(tensors: Any, device: torch.device) -> Any:
    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu:
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return tree_map_only(Tensor, move, tensors)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def common_length(tree: Any) -> int | None:
    """The first dimension that all the tensors share, if they do."""
    lengths = {tensor.shape[0] if tensor.ndim else None for tensor in tensors_in(tree)}
    return lengths.pop() if len(lengths) == 1 else None


def take(tree: Any, rows: Tensor | slice) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[rows], tree)
