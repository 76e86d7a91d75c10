"""What the KL needs to run on FSDP2's sharded parameters. Plain tensors pass through."""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from bayesnn.errors import InputError

if TYPE_CHECKING:  # Importing it takes seconds.
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def gathered(tensor: Tensor) -> Tensor:
    if not is_sharded(tensor):
        return tensor
    if torch.__version__ < "2.14":  # Torch 2.7 gives wrong gradients here, without an error.
        raise InputError("the KL of a sharded model needs torch 2.14 or later; upgrade, or use DDP")
    return cast("DTensor", tensor).full_tensor()


def sharded_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Each rank's slice of a tensor that every rank holds whole. Needs no communication."""
    if not is_sharded(parameter) or is_sharded(tensor):
        return tensor
    sharded = cast("DTensor", parameter.data)
    whole = tensor.expand(sharded.shape) if tensor.ndim else tensor
    replicated = type(sharded).from_local(whole, sharded.device_mesh, run_check=False)
    return replicated.redistribute(placements=sharded.placements) if tensor.ndim else replicated


def matched(constant: Tensor, weights: Tensor) -> Tensor:
    """A prior's constant, in the weights' precision and sharded as they are."""
    if constant.dtype != weights.dtype:
        constant = constant.to(weights.dtype)
    return sharded_like(constant, weights)
