"""The plain formulas. Every fast path must give their values and their gradients."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def draw(mean: Tensor | None, log_std: Tensor, noise: Tensor) -> Tensor:
    offset = log_std.exp() * noise
    return offset if mean is None else mean + offset


def gaussian_kl(mean: Tensor, log_std: Tensor, prior_mean: Tensor, prior_std: Tensor) -> Tensor:
    """KL(N(mean, std²) ‖ N(prior_mean, prior_std²)) for each weight."""
    log_ratio = 2 * (log_std - prior_std.log())
    return 0.5 * (((mean - prior_mean) / prior_std).square() + (log_ratio.exp() - 1 - log_ratio))


def gaussian_kl_grad(
    mean: Tensor, log_std: Tensor, prior_mean: Tensor, prior_std: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """`grad` times the derivatives of `gaussian_kl`, by the mean and by the log std."""
    variance_ratio = (2 * (log_std - prior_std.log())).exp()
    return grad * (mean - prior_mean) / prior_std / prior_std, grad * (variance_ratio - 1)


def gaussian_log_density(weight: Tensor, std: Tensor) -> Tensor:
    return -0.5 * (weight / std).square() - std.log() - LOG_SQRT_2PI


def mixture_energy(weight: Tensor, pi: Tensor, std1: Tensor, std2: Tensor) -> Tensor:
    """-log(pi N(w; 0, std1²) + (1 - pi) N(w; 0, std2²)) for each weight."""
    first = pi.log() + gaussian_log_density(weight, std1)
    second = (-pi).log1p() + gaussian_log_density(weight, std2)
    return -torch.stack([first, second]).logsumexp(0)  # logaddexp's second derivative overflows.


class AdamRates(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float


def adam_step(
    value: Tensor, first: Tensor, second: Tensor, grad: Tensor, step: int, rates: AdamRates
) -> tuple[Tensor, Tensor, Tensor]:
    """The value and its two moments after Adam's step, counted from 1 (Kingma and Ba 2015)."""
    lr, beta1, beta2, eps = rates
    first = beta1 * first + (1 - beta1) * grad
    second = beta2 * second + (1 - beta2) * grad.square()
    root = (second / (1 - beta2**step)).sqrt()
    return value - lr * first / (1 - beta1**step) / (root + eps), first, second


class NaturalRates(NamedTuple):
    scale: float  # 1 / k, where k = beta / num_data weighs the KL.
    lr: float
    rho: float
    momentum: float
    clip: float
    # Added to rho: none of it at a log std of `warmup_below`, and all of it from 1 below that.
    warmup_rate: float
    warmup_below: float


def natural_step(
    mean: Tensor,
    log_std: Tensor,
    average: Tensor,
    data_grads: tuple[Tensor, Tensor],
    kl_grads: tuple[Tensor, Tensor],
    rates: NaturalRates,
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, log std and average gradient after a variational online Newton step.

    Shen et al. 2024 keep a curvature h with h + δ = k / std². Here the std itself keeps it: their
    (ĥ - h) / (h + δ) is `error`, and their update multiplies h + δ by 1 + u + u²/2, at u = ρ error.
    Each pair of gradients is by the mean and by the log std, and the KL's are already weighted.
    """
    error = rates.scale * (data_grads[1] + kl_grads[1])
    extra_rate = rates.warmup_rate * (rates.warmup_below - log_std).clamp(0, 1)
    # At so high a rate the error's noise would shrink the std, so that part is bounded.
    u = rates.rho * error + extra_rate * error.clamp(-1, 1)
    log_std = log_std - 0.5 * (1 + u + 0.5 * u.square()).log()
    average = rates.momentum * average + (1 - rates.momentum) * data_grads[0]
    move = (average + kl_grads[0]) * rates.scale * (2 * log_std).exp()
    return mean - rates.lr * move.clamp(-rates.clip, rates.clip), log_std, average
