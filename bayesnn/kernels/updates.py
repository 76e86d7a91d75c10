"""The optimisers' steps: fused with the KL in the C kernel, or for many tensors at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from bayesnn._torch import each
from bayesnn.kernels import native
from bayesnn.kernels.reference import AdamRates, NaturalRates, at_least_float32


class FusedPrior(NamedTuple):
    """N(centre + mean, std²) in the kernel's form. No centre counts as zero."""

    centre: Tensor | None
    mean: float
    std: float


def fused_adam(
    value: Tensor,
    moments: Sequence[Tensor],
    prior: FusedPrior,
    is_mean: bool,
    kl_weight: float,
    rates: AdamRates,
) -> float:
    """`reference.adam_step` in place, on `value.grad` plus the weighted KL's gradient.

    Returns:
        The part of the KL that depends on this mean or log std, from before the step.
    """
    arrays = value, *moments, value.grad, prior.centre
    kl = native.run("adam", arrays, is_mean, prior.mean, prior.std, kl_weight, *rates)
    increment_version(value)
    return kl


def fused_natural(
    mean: Tensor,
    log_std: Tensor,
    average: Tensor,
    prior: FusedPrior,
    kl_weight: float,
    rates: NaturalRates,
) -> float:
    """`reference.natural_step` in place, on each `.grad`. It returns the KL from before it."""
    arrays = mean, log_std, average, mean.grad, log_std.grad, prior.centre
    kl = native.run("natural", arrays, prior.mean, prior.std, kl_weight, *rates)
    increment_version((mean, log_std))
    return kl


def natural_std_step(log_stds: list[Tensor], grads: list[Tensor], rates: NaturalRates) -> None:
    """The first half of `reference.natural_step`, in place. It uses up the whole-loss `grads`."""
    growths = [_precise(grad) for grad in grads]
    # 1 + u + u²/2 is (1 + (1 + u)²) / 2, which needs no second array.
    each.mul_(growths, rates.rho * rates.scale)
    each.add_(growths, 1)
    each.mul_(growths, growths)
    each.add_(growths, 1)
    each.mul_(growths, 0.5)
    each.log_(growths)
    each.add_(log_stds, growths, alpha=-0.5)


def natural_mean_step(
    means: list[Tensor], log_stds: list[Tensor], directions: list[Tensor], rates: NaturalRates
) -> None:
    """The second half, in place. It uses up `directions`: the averages plus the KL's gradients."""
    moves, stds = [_precise(d) for d in directions], each.exp([_precise(s) for s in log_stds])
    each.mul_(moves, rates.scale)
    each.mul_(moves, stds)
    each.mul_(moves, stds)
    each.clamp_min_(moves, -rates.clip)
    each.clamp_max_(moves, rates.clip)
    each.mul_(moves, rates.lr)
    each.sub_(means, moves)


def _precise(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float32 else tensor.to(at_least_float32(tensor.dtype))
