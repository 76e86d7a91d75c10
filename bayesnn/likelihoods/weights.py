"""Targets that count more or less than once, or not at all."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayesnn.errors import InputError, shown


class Weighted(NamedTuple):
    """A target with weights or a mask. It goes wherever a training target does.

    Each log probability is multiplied by its weight, so a weight of 2 is a second copy of that
    observation. Where the weight is 0 or False the target is not read, and may be NaN.

    Attributes:
        target: the values or labels, of shape (examples, ...).
        weight: of shape (examples,), or with more of the target's leading dimensions.
    """

    target: Tensor
    weight: Tensor


Target = Tensor | Weighted


def values_of(target: Target) -> Tensor:
    return target.target if isinstance(target, Weighted) else target


def aligned_weight(weight: Any, shape: torch.Size) -> Tensor:
    """`weight`, expanded along the last dimensions of `shape` that it lacks."""
    if not isinstance(weight, Tensor):
        raise InputError(f"weights must be a tensor, got a {type(weight).__name__}")
    own = weight.shape
    while weight.ndim > len(shape) and weight.shape[-1] == 1:
        weight = weight.squeeze(-1)
    if not weight.ndim or weight.shape != shape[: weight.ndim]:
        raise InputError(
            f"weights of shape {tuple(own)} do not fit scores of shape {tuple(shape)}; give one "
            "for each example, or one for each score"
        )
    return weight.reshape(*weight.shape, *[1] * (len(shape) - weight.ndim)).expand(shape)


def require_weights(name: str, weight: Tensor) -> None:
    if not (weight.isfinite() & (weight >= 0)).all():
        raise InputError(f"{name} must be finite, and zero or positive")


def as_class_weights(weights: Any) -> Tensor | None:
    if weights is None:
        return None
    fault = f"class_weights must be a list with one number for each class, got {shown(weights)}"
    if isinstance(weights, str | Mapping):
        raise InputError(fault)
    found = torch.as_tensor(weights, dtype=torch.get_default_dtype()).detach().clone()
    if found.ndim != 1:
        raise InputError(fault)
    require_weights("class_weights", found)
    return found


def has_class_weights(likelihood: Any) -> bool:
    return getattr(likelihood, "class_weights", None) is not None


def class_weights_of(likelihood: Any, num_classes: int, device: torch.device) -> Tensor:
    weights = likelihood.class_weights
    if len(weights) != num_classes:
        raise InputError(
            f"class_weights has {len(weights)} values; give {num_classes}, one a class"
        )
    return weights.to(device)
