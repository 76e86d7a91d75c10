"""The fused steps without the kernel: torch's operations on slices that stay in the cache."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bayesnn import _torch
from bayesnn.kernels.updates.jobs import AdamState, Fusable, NaturalState

_VALUES_PER_THREAD = 2**17


class _Slice(NamedTuple):
    mean: Tensor
    log_std: Tensor
    mean_grad: Tensor
    log_std_grad: Tensor
    state: Sequence[Tensor]
    kl: float
    shift: Tensor  # The mean minus the prior's.
    variance_ratio: Tensor  # The variance over the prior's.
    excess: Tensor  # That ratio minus 1, which is the KL's slope in the log std.


def adam(posterior: Fusable, of_mean: AdamState, of_log_std: AdamState) -> float:
    kl, mean_weight = 0.0, float(of_mean.kl_weight) / posterior.prior_std**2
    _torch.each.add_([of_mean.step, of_log_std.step], 1)
    for s in _slices(posterior, of_mean.first, of_mean.second, of_log_std.first, of_log_std.second):
        grad = torch.add(s.log_std_grad, s.excess, alpha=float(of_log_std.kl_weight), out=s.excess)
        _torch.fused_adam(s.log_std, grad, s.state[2:], of_log_std.step, of_log_std.rates)
        torch.add(s.mean_grad, s.shift, alpha=mean_weight, out=grad)
        _torch.fused_adam(s.mean, grad, s.state[:2], of_mean.step, of_mean.rates)
        kl += s.kl
    return kl


def natural(posterior: Fusable, state: NaturalState) -> float:
    kl, kl_weight, precision = 0.0, float(state.kl_weight), posterior.prior_std**-2
    scale, lr, rho, momentum, clip, haste, narrow = map(float, state.rates)
    reach, one = scale / precision, posterior.mean.new_ones(())
    _torch.each.add_(state.steps, 1)
    for s in _slices(posterior, state.average):
        growth = torch.add(s.log_std_grad, s.excess, alpha=kl_weight, out=s.excess)
        if haste:
            bounded = growth.clamp(-1 / scale, 1 / scale)
            growth.addcmul_((narrow - s.log_std).clamp_(0, 1), bounded, value=haste / rho)
        torch.add(one, growth, alpha=rho * scale, out=growth)
        torch.addcmul(one / 2, growth, growth, value=0.5, out=growth)  # 1 + u + u²/2
        ratio = s.variance_ratio.div_(growth)
        s.log_std.sub_(growth.log_(), alpha=0.5)
        average = s.state[0].lerp_(s.mean_grad, 1 - momentum)
        move = torch.add(average, s.shift, alpha=kl_weight * precision, out=growth).mul_(ratio)
        s.mean.sub_(move.clamp_(-clip / reach, clip / reach), alpha=lr * reach)
        kl += s.kl
    return kl


def _slices(posterior: Fusable, *state: Tensor) -> Iterator[_Slice]:
    mean, log_std, centre, prior_mean, prior_std = posterior
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in (mean, log_std)]
    shift = mean if centre is None else mean - centre
    whole = [mean, log_std, *grads, shift - prior_mean if prior_mean else shift, *state]
    size, precision = _VALUES_PER_THREAD * torch.get_num_threads(), prior_std**-2
    log_precision = mean.new_tensor(math.log(precision))
    is_small = mean.numel() <= size
    parts = [whole] if is_small else zip(*(a.view(-1).split(size) for a in whole), strict=True)
    for mean, log_std, mean_grad, log_std_grad, shift, *own in parts:
        flat, log_ratio = shift.view(-1), torch.add(log_precision, log_std, alpha=2)
        twice_kl = flat.dot(flat).item() * precision - log_ratio.sum().item()
        ratio = log_ratio.exp_()
        excess = ratio - 1
        kl = 0.5 * (twice_kl + excess.sum().item())
        yield _Slice(mean, log_std, mean_grad, log_std_grad, own, kl, shift, ratio, excess)
