"""What the KL needs to run on FSDP2's sharded parameters. Plain tensors pass through."""

from typing import Any

import torch
from torch import Tensor

from bayesnn.errors import InputError


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def gathered(tensor: Any) -> Tensor:
    if not is_sharded(tensor):
        return tensor
    if torch.__version__ < "2.14":  # Torch 2.7 gives wrong gradients here, without an error.
        raise InputError("the KL of a sharded model needs torch 2.14 or later; upgrade, or use DDP")
    return tensor.full_tensor()


def sharded_like(tensor: Tensor, parameter: Any) -> Tensor:
    """Each rank's slice of a tensor that every rank holds whole. Needs no communication."""
    if not is_sharded(parameter) or is_sharded(tensor):
        return tensor
    whole = tensor.expand(parameter.shape) if tensor.ndim else tensor
    replicated = type(parameter.data).from_local(whole, parameter.device_mesh, run_check=False)
    return replicated.redistribute(placements=parameter.placements) if tensor.ndim else replicated


def matched(constant: Tensor, weights: Tensor) -> Tensor:
    """A prior's constant, in the weights' precision and sharded as they are."""
    if constant.dtype != weights.dtype:
        constant = constant.to(weights.dtype)
    return sharded_like(constant, weights)
