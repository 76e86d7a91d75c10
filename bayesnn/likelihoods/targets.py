"""Checking targets against what a model puts out."""

import torch
from torch import Tensor

from bayesnn.errors import InputError


def matched_target(target: Tensor, shape: torch.Size) -> Tensor:
    """`target` in `shape`. Only dimensions of size 1 may differ, so nothing is broadcast."""
    if target.shape == shape:
        return target
    if [size for size in target.shape if size != 1] != [size for size in shape if size != 1]:
        raise InputError(
            f"the model's output calls for targets of shape {tuple(shape)}, "
            f"got {tuple(target.shape)}; check the last layer's size and the likelihood"
        )
    return target.reshape(shape)
