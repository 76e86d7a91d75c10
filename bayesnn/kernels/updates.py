"""The optimisers' updates: one pass of the C kernel with the KL, or foreach operations."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.adam import adam

from bayesnn._torch import foreach
from bayesnn.kernels import native
from bayesnn.kernels.native import addresses
from bayesnn.kernels.reference import AdamRates, NaturalRates, at_least_float32

# By the C kernel. Every array is a contiguous float32 tensor on the CPU.


class Fusable(NamedTuple):
    """A mean-field posterior whose prior is N(centre + prior_mean, prior_std²)."""

    mean: Tensor
    log_std: Tensor
    centre: Tensor | None
    prior_mean: float
    prior_std: float


class AdamState(NamedTuple):
    step: Tensor
    first: Tensor
    second: Tensor
    kl_weight: float
    rates: AdamRates


class NaturalState(NamedTuple):
    steps: tuple[Tensor, Tensor]  # The mean's count, and the log std's.
    average: Tensor
    kl_weight: float
    rates: NaturalRates


# The structs of native/update.c.
_POSTERIOR = "qQQQQQdd"
_ADAM_JOB = struct.Struct(_POSTERIOR + 2 * "QQQddddd")
_NATURAL_JOB = struct.Struct(_POSTERIOR + "QQQdddddddd")


def fused_adam(jobs: Sequence[tuple[Fusable, AdamState, AdamState]]) -> float:
    """`reference.adam_step` in place, on each `.grad` plus the weighted KL's gradient.

    A job has the mean's state before the log std's. The result is the KL from before the step.
    """
    packed = []
    for posterior, *states in jobs:
        fields, shape = _fields(posterior), posterior.mean.shape
        for step, first, second, kl_weight, rates in states:
            fields += *addresses((), step), *addresses(shape, first, second), kl_weight, *rates
        packed.append(_ADAM_JOB.pack(*fields))
    return _run(native.library.bayesnn_adam, [job[0] for job in jobs], packed)


def fused_natural(jobs: Sequence[tuple[Fusable, NaturalState]]) -> float:
    """`reference.natural_step` in place, on each `.grad`. The result is the KL from before it."""
    packed = []
    for posterior, (steps, average, kl_weight, rates) in jobs:
        state = addresses((), *steps) + addresses(posterior.mean.shape, average)
        packed.append(_NATURAL_JOB.pack(*_fields(posterior), *state, kl_weight, *rates))
    return _run(native.library.bayesnn_natural, [job[0] for job in jobs], packed)


def _fields(posterior: Fusable) -> list[float]:
    mean, log_std, centre, *prior = posterior
    arrays = addresses(mean.shape, mean, log_std, mean.grad, log_std.grad, centre)
    return [mean.numel(), *arrays, *prior]


def _run(function: Callable[..., float], posteriors: list[Fusable], packed: list[bytes]) -> float:
    # Autograd then refuses a backward pass that saved the old values.
    increment_version([tensor for q in posteriors for tensor in (q.mean, q.log_std)])
    # One call serves all: each pass empties the caches, and Python is far slower after it.
    return function(b"".join(packed), len(packed), torch.get_num_threads())


# By foreach operations, for lists of tensors on any device. Each works in place.


def foreach_adam(
    params: list[Tensor],
    grads: list[Tensor],
    state: Sequence[list[Tensor]],
    rates: AdamRates,
    weight_decay: float = 0.0,
) -> None:
    """Torch's fused AdamW. `state` lists the step counts, then each of the moments."""
    steps, firsts, seconds = state
    is_complex = params[0].is_complex()
    adam(
        params,
        grads,
        firsts,
        seconds,
        max_exp_avg_sqs=[],
        state_steps=steps,
        fused=not is_complex,
        foreach=False,
        has_complex=is_complex,
        lr=rates.lr,
        beta1=rates.beta1,
        beta2=rates.beta2,
        eps=rates.eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=True,
        amsgrad=False,
        maximize=False,
    )


def foreach_natural_stds(log_stds: list[Tensor], grads: list[Tensor], rates: NaturalRates) -> None:
    """The first half of `reference.natural_step`. It overwrites `grads`, the whole loss's."""
    u = _precise(grads)
    foreach.mul_(u, rates.scale)
    extra_rates, bounded = foreach.neg(_precise(log_stds)), foreach.clamp_min(u, -1)
    foreach.add_(extra_rates, rates.warmup_below)
    foreach.clamp_min_(extra_rates, 0)
    foreach.clamp_max_([*extra_rates, *bounded], 1)
    foreach.mul_(extra_rates, rates.warmup_rate)
    foreach.mul_(u, rates.rho)
    foreach.addcmul_(u, extra_rates, bounded)
    foreach.addcmul_(u, u, u, 0.5)
    foreach.add_(u, 1)
    foreach.log_(u)  # Four times as fast as log1p.
    foreach.add_(log_stds, u, alpha=-0.5)


def foreach_natural_means(
    means: list[Tensor], log_stds: list[Tensor], directions: list[Tensor], rates: NaturalRates
) -> None:
    """The second half. It overwrites `directions`, the average gradients plus the KL's."""
    moves, stds = _precise(directions), foreach.exp(_precise(log_stds))
    foreach.mul_(moves, stds)
    foreach.mul_(moves, stds)
    foreach.mul_(moves, rates.scale)
    foreach.clamp_min_(moves, -rates.clip)
    foreach.clamp_max_(moves, rates.clip)
    if isinstance(rates.lr, Tensor):  # `alpha` would read it back from the device.
        foreach.mul_(moves, rates.lr)
        foreach.sub_(means, moves)
    else:
        foreach.sub_(means, moves, alpha=rates.lr)


def _precise(tensors: list[Tensor]) -> list[Tensor]:
    return [t if t.dtype == torch.float32 else t.to(at_least_float32(t.dtype)) for t in tensors]
