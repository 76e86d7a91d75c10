"""What a target may be. Likelihoods, predictions and metrics all read their targets here.

A class target is a label, a row of probabilities (a soft label), or `ignore_index`, which adds
nothing to any score. NaN, and any other value outside the distribution's support, is an error.
Any target may come with weights or a mask.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from bayesnn.devices import narrowed_for
from bayesnn.errors import InputError
from bayesnn.kernels.dispatch import takes_fast_path
from bayesnn.sampling.calls import from_arrays

IGNORE_INDEX = -100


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


def as_target(target: object, like: Tensor) -> Tensor:
    """A tensor that can go to `like`'s device. An array's floats become as precise as `like`."""
    target = target if isinstance(target, Tensor) else from_arrays(target, like.dtype)
    if not isinstance(target, Tensor):
        raise InputError(f"targets must be a tensor or an array, got a {type(target).__name__}")
    return narrowed_for(like.device, target)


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


def can_read(tensor: Tensor) -> bool:
    """Whether a check may look at the values: not while they are traced or vectorised."""
    return takes_fast_path(tensor) and not tensor.is_meta


def is_ignored(target: Tensor, ignore_index: int) -> Tensor:
    # In a byte, -100 would wrap round to 156.
    return (target if target.is_floating_point() else target.long()) == ignore_index


def class_log_prob(log_probs: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """Score labels of shape (...), or soft labels of the shape (..., classes) of `log_probs`."""
    if target.shape == log_probs.shape:
        return (target * log_probs.masked_fill(target == 0, 0)).sum(-1)
    labels = matched_target(target, log_probs.shape[:-1]).long()
    ignored = labels == ignore_index
    scores = log_probs.gather(-1, labels.masked_fill(ignored, 0).unsqueeze(-1)).squeeze(-1)
    return scores.masked_fill(ignored, 0)


def require_class_targets(target: Tensor, shape: torch.Size, ignore_index: int) -> None:
    """Check labels or soft labels, for logits of `shape` with the classes last."""
    if target.shape == shape:
        require_soft_labels(target)
    else:
        require_labels(target, shape[-1], ignore_index)


def require_soft_labels(target: Tensor) -> None:
    require_present(target)
    if not ((target >= 0).all() and ((target.sum(-1) - 1).abs() < 0.01).all()):
        raise InputError(
            "targets in the shape of the logits are soft labels, so each row must be probabilities "
            "that sum to 1; for yes-or-no targets use BernoulliLikelihood, and for regression "
            "GaussianLikelihood"
        )


def require_labels(target: Tensor, num_classes: int, ignore_index: int) -> None:
    require_present(target)
    labels = target.long()
    is_outside = ((labels < 0) | (labels >= num_classes)) & (labels != ignore_index)
    wrong = target[is_outside | (target != labels)]
    if len(wrong):
        raise InputError(
            f"label {wrong[0].item()} is out of range: the model has {num_classes} outputs, so "
            f"labels must be whole numbers from 0 to {num_classes - 1}; if it marks what is not to "
            "be scored, pass it as ignore_index"
        )


def require_binary_targets(target: Tensor, ignore_index: int) -> None:
    require_present(target)
    wrong = target[((target < 0) | (target > 1)) & ~is_ignored(target, ignore_index)]
    if len(wrong):
        raise InputError(
            f"label {wrong[0].item():g} is out of range: use 0, 1 or a probability; if it marks "
            "what is not to be scored, pass it as ignore_index"
        )


def require_real_targets(target: Tensor) -> None:
    if not target.isfinite().all():
        require_present(target)
        raise InputError("a target is infinite; correct it, or leave its example out")


def require_present(target: Tensor) -> None:
    if target.is_floating_point() and target.isnan().any():
        raise InputError(
            "a target is missing (NaN); leave its example out, or, for a class label, set it to "
            "ignore_index"
        )


def aligned_weight(weight: Tensor, shape: torch.Size) -> Tensor:
    """`weight`, expanded along the last dimensions of `shape` that it lacks."""
    if not isinstance(weight, Tensor):
        raise InputError(f"weights must be a tensor, got a {type(weight).__name__}")
    given = weight.shape
    while weight.ndim > len(shape) and weight.shape[-1] == 1:
        weight = weight.squeeze(-1)
    if not weight.ndim or weight.shape != shape[: weight.ndim]:
        raise InputError(
            f"weights of shape {tuple(given)} do not fit scores of shape {tuple(shape)}; give one "
            "for each example, or one for each score"
        )
    return weight.reshape(*weight.shape, *[1] * (len(shape) - weight.ndim)).expand(shape)


def require_weights(name: str, weight: Tensor) -> None:
    if not (weight.isfinite() & (weight >= 0)).all():
        raise InputError(f"{name} must be finite, and zero or positive")


def has_class_weights(likelihood: nn.Module) -> bool:
    return getattr(likelihood, "class_weights", None) is not None
