"""The optimisers' updates: one pass over a CPU's memory with the KL, or foreach operations."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.adam import adam

from bayesnn._torch import adam_at_step, foreach
from bayesnn.kernels import native
from bayesnn.kernels.kept import KeptDraw
from bayesnn.kernels.native import addresses
from bayesnn.kernels.reference import AdamRates, NaturalRates, at_least_float32

# Fused with the KL, by the C kernel. Every array is a contiguous float32 tensor on the CPU.


class Fusable(NamedTuple):
    """A mean-field posterior whose prior is N(centre + prior_mean, prior_std²)."""

    mean: Tensor
    log_std: Tensor
    centre: Tensor | None
    prior_mean: float
    prior_std: float
    # For the C kernel alone: a draw whose gradient stands for `mean.grad` and adds to
    # `log_std.grad`; and the key of the next draw, which then overwrites its weights.
    drawn: KeptDraw | None = None
    next_key: int | None = None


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
_POSTERIOR = "qQQQQQQddq"
_ADAM_JOB = struct.Struct(_POSTERIOR + 2 * "QQQddddd")
_NATURAL_JOB = struct.Struct(_POSTERIOR + "QQQdddddddd")


def fused_adam(jobs: Sequence[tuple[Fusable, AdamState, AdamState]]) -> float:
    """`reference.adam_step` in place, on each `.grad` plus the weighted KL's gradient.

    A job has the mean's state before the log std's. The result is the KL from before the step.
    """
    _mark_written([job[0] for job in jobs])
    if not native.available:
        return sum(_adam_in_slices(*job) for job in jobs)
    packed = []
    for posterior, *states in jobs:
        fields, shape = _fields(posterior), posterior.mean.shape
        for step, first, second, kl_weight, rates in states:
            fields += *addresses((), step), *addresses(shape, first, second), kl_weight, *rates
        packed.append(_ADAM_JOB.pack(*fields))
    return _run(native.library.bayesnn_adam, packed)


def fused_natural(jobs: Sequence[tuple[Fusable, NaturalState]]) -> float:
    """`reference.natural_step` in place, on each `.grad`. The result is the KL from before it."""
    _mark_written([job[0] for job in jobs])
    if not native.available:
        return sum(_natural_in_slices(*job) for job in jobs)
    packed = []
    for posterior, (steps, average, kl_weight, rates) in jobs:
        state = addresses((), *steps) + addresses(posterior.mean.shape, average)
        packed.append(_NATURAL_JOB.pack(*_fields(posterior), *state, kl_weight, *rates))
    return _run(native.library.bayesnn_natural, packed)


def _fields(posterior: Fusable) -> list[float]:
    mean, log_std, centre, prior_mean, prior_std, drawn, next_key = posterior
    grad, weight = (mean.grad, None) if drawn is None else (drawn.grad, drawn.weight)
    arrays = addresses(mean.shape, mean, log_std, grad, log_std.grad, centre, weight)
    return [mean.numel(), *arrays, prior_mean, prior_std, -1 if next_key is None else next_key]


def _mark_written(posteriors: list[Fusable]) -> None:
    """Autograd then refuses a backward pass that saved the old values."""
    increment_version([tensor for q in posteriors for tensor in (q.mean, q.log_std)])


def _run(function: Callable[..., float], packed: list[bytes]) -> float:
    # One call serves all: each pass empties the caches, and Python is far slower after it.
    return function(b"".join(packed), len(packed), torch.get_num_threads())


# The same without the kernel: torch's operations, on slices that stay in the cache.

_VALUES_PER_THREAD = 2**17


def _adam_in_slices(posterior: Fusable, of_mean: AdamState, of_log_std: AdamState) -> float:
    total, mean_weight = 0.0, float(of_mean.kl_weight) / posterior.prior_std**2
    foreach.add_([of_mean.step, of_log_std.step], 1)
    state = of_mean.first, of_mean.second, of_log_std.first, of_log_std.second
    for mean, log_std, mean_grad, log_std_grad, shift, *moments in _slices(posterior, *state):
        kl, _, grad = _kl_of_slice(shift, log_std, posterior.prior_std)
        torch.add(log_std_grad, grad, alpha=float(of_log_std.kl_weight), out=grad)
        adam_at_step(log_std, grad, moments[2:], of_log_std.step, *of_log_std.rates)
        torch.add(mean_grad, shift, alpha=mean_weight, out=grad)
        adam_at_step(mean, grad, moments[:2], of_mean.step, *of_mean.rates)
        total += kl
    return total


def _natural_in_slices(posterior: Fusable, state: NaturalState) -> float:
    total, kl_weight, prior_variance = 0.0, float(state.kl_weight), posterior.prior_std**2
    scale, lr, rho, momentum, clip, warmup_rate, warmup_below = map(float, state.rates)
    unit, one = scale * prior_variance, posterior.mean.new_ones(())  # `move` is in this unit.
    foreach.add_(state.steps, 1)
    for mean, log_std, mean_grad, log_std_grad, shift, average in _slices(posterior, state.average):
        kl, variance_ratio, grad = _kl_of_slice(shift, log_std, posterior.prior_std)
        torch.add(log_std_grad, grad, alpha=kl_weight, out=grad)
        if warmup_rate:
            bounded = grad.clamp(-1 / scale, 1 / scale)
            grad.addcmul_((warmup_below - log_std).clamp_(0, 1), bounded, value=warmup_rate / rho)
        growth = torch.add(one, grad, alpha=rho * scale, out=grad)  # 1 + u
        torch.addcmul(one / 2, growth, growth, value=0.5, out=growth)  # 1 + u + u²/2
        variance_ratio.div_(growth)
        log_std.sub_(growth.log_(), alpha=0.5)
        average.lerp_(mean_grad, 1 - momentum)
        move = torch.add(average, shift, alpha=kl_weight / prior_variance, out=growth)
        mean.sub_(move.mul_(variance_ratio).clamp_(-clip / unit, clip / unit), alpha=lr * unit)
        total += kl
    return total


def _slices(posterior: Fusable, *state: Tensor) -> Iterator[Sequence[Tensor]]:
    """Slices of the mean, the log std, their gradients, the mean minus the prior's, and `state`."""
    mean, log_std, centre, prior_mean, *_ = posterior
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in (mean, log_std)]
    shift = mean if centre is None else mean - centre
    arrays = [mean, log_std, *grads, shift - prior_mean if prior_mean else shift, *state]
    size = _VALUES_PER_THREAD * torch.get_num_threads()
    if mean.numel() <= size:
        return iter([arrays])
    return zip(*(array.view(-1).split(size) for array in arrays), strict=True)


def _kl_of_slice(shift: Tensor, log_std: Tensor, prior_std: float) -> tuple[float, Tensor, Tensor]:
    """The KL, the variance over the prior's, and the KL's slope in the log std."""
    flat = shift.view(-1)
    log_ratio = torch.add(shift.new_tensor(-2 * math.log(prior_std)), log_std, alpha=2)
    twice_kl = flat.dot(flat).item() / prior_std**2 - log_ratio.sum().item()
    ratio = log_ratio.exp_()
    slope = ratio - 1
    return (twice_kl + slope.sum().item()) / 2, ratio, slope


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
