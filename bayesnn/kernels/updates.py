"""The optimisers' steps: fused with the KL in the C kernel, or for many tensors at once."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from bayesnn._torch import each
from bayesnn.kernels import native
from bayesnn.kernels.native import address
from bayesnn.kernels.reference import AdamRates, NaturalRates, at_least_float32

# The structs of update.c.
_POSTERIOR = "qQQQQQdd"
_ADAM_JOB = struct.Struct(_POSTERIOR + 2 * "QQQddddd")
_NATURAL_JOB = struct.Struct(_POSTERIOR + "QQdddddd")


class Fusable(NamedTuple):
    """A posterior that the C kernel can step, whose prior is N(centre + prior_mean, prior_std²)."""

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
    step: Tensor
    average: Tensor
    kl_weight: float
    rates: NaturalRates


def fused_adam(jobs: Sequence[tuple[Fusable, AdamState, AdamState]]) -> float:
    """`reference.adam_step` in place, on each `.grad` plus the weighted KL's gradient.

    A job has its mean's state, then its log std's. The result is the KL from before the step.
    """
    packed = []
    for posterior, *states in jobs:
        fields, shape = _fields(posterior), posterior.mean.shape
        for step, first, second, kl_weight, rates in states:
            fields += address(step, ()), address(first, shape), address(second, shape)
            fields += kl_weight, *rates
        packed.append(_ADAM_JOB.pack(*fields))
    return _run(native.library.bayesnn_adam, packed, jobs)


def fused_natural(jobs: Sequence[tuple[Fusable, NaturalState]]) -> float:
    """`reference.natural_step` in place, on each `.grad`. It returns the KL from before it."""
    packed = []
    for posterior, (step, average, kl_weight, rates) in jobs:
        state = address(step, ()), address(average, posterior.mean.shape)
        packed.append(_NATURAL_JOB.pack(*_fields(posterior), *state, kl_weight, *rates))
    return _run(native.library.bayesnn_natural, packed, jobs)


def _fields(posterior: Fusable) -> list[float]:
    mean, log_std, centre, *prior = posterior
    shape = mean.shape
    arrays = [address(array, shape) for array in (mean, log_std, mean.grad, log_std.grad, centre)]
    return [shape.numel(), *arrays, *prior]


def _run(function: Any, packed: list[bytes], jobs: Sequence[Sequence[Any]]) -> float:
    # One call for all: each pass empties the caches, and Python is many times slower after it.
    increment_version([tensor for job in jobs for tensor in job[0][:2]])
    return function(b"".join(packed), len(packed), torch.get_num_threads())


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
