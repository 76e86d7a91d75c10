"""Summed KL terms, with backward passes that touch each weight few times."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bayesnn import _torch
from bayesnn.kernels import dispatch, native, reference
from bayesnn.kernels.dispatch import takes_fast_backward, takes_fast_path, takes_native_path
from bayesnn.kernels.sharding import gathered

# A mean, a log std, and a prior's mean and std that broadcast to them.
GaussianTerm = Sequence[Tensor]
_Path = Callable[[list[GaussianTerm]], Tensor]

# Up to this size, copying a tensor into a longer one costs a device less than its own launches.
_MAX_JOINED = 2**20
_LN_2 = math.log(2)


def gaussian_kl(*terms: GaussianTerm) -> Tensor:
    """The sum of `reference.gaussian_kl` over all the terms, in few calls."""
    groups: dict[tuple[_Path, torch.device, torch.dtype], list[GaussianTerm]] = defaultdict(list)
    for term in terms:
        groups[_path_for(*term), term[0].device, term[0].dtype].append(term)
    return total([path(group) for (path, _, _), group in groups.items()])


def total(scalars: list[Tensor]) -> Tensor:
    """Their sum, on the first one's device."""
    if len(scalars) == 1:
        return scalars[0]
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).sum()


def _path_for(mean: Tensor, log_std: Tensor, prior_mean: Tensor, prior_std: Tensor) -> _Path:
    is_prior_trained = prior_mean.requires_grad or prior_std.requires_grad
    if is_prior_trained or not takes_fast_path(mean, log_std, prior_mean, prior_std):
        return _by_formula
    return _in_c if not prior_std.ndim and takes_native_path(mean, log_std) else _in_torch


def _by_formula(terms: list[GaussianTerm]) -> Tensor:
    return total([gathered(reference.gaussian_kl(*term).sum()) for term in terms])


def _in_c(terms: list[GaussianTerm]) -> Tensor:
    tensors: list[Tensor] = []
    for mean, log_std, prior_mean, prior_std in terms:
        if prior_mean.ndim:  # The kernel takes one mean for the prior.
            mean, prior_mean = (mean - prior_mean).contiguous(), mean.new_zeros(())
        tensors += mean, log_std, prior_mean, prior_std
    return _NativeGaussianKL.apply(*tensors)


def _in_torch(terms: list[GaussianTerm]) -> Tensor:
    """On a device, the small terms are joined into one, which takes as few launches as any one."""
    limit = _MAX_JOINED if dispatch.has_launch_cost(terms[0][0]) else -1
    apart = [term for term in terms if term[0].numel() > limit]
    if small := [torch.broadcast_tensors(*term) for term in terms if term[0].numel() <= limit]:
        columns = zip(*small, strict=True)
        apart.append([torch.cat([tensor.reshape(-1) for tensor in column]) for column in columns])
    return total([_TorchGaussianKL.apply(*term) for term in apart])


class _NativeGaussianKL(torch.autograd.Function):
    """Its arguments are the tensors of several terms, one term after another."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return tensors[0].new_tensor(sum(itertools.starmap(native.gaussian_kl, _terms_in(tensors))))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        is_native = takes_fast_backward(grad) and not _torch.has_dispatch_mode()
        gradients = native.gaussian_kl_grad if is_native else reference.gaussian_kl_grad
        grads: list[Tensor | None] = []
        for mean, log_std, prior_mean, prior_std in _terms_in(ctx.saved_tensors):
            grads += *gradients(mean, log_std, prior_mean, prior_std, grad), None, None
        return tuple(grads)


def _terms_in(tensors: Sequence[Tensor]) -> list[GaussianTerm]:
    return [tensors[start : start + 4] for start in range(0, len(tensors), 4)]


class _TorchGaussianKL(torch.autograd.Function):
    """One term, on any device. Two of its temporaries become the gradients."""

    @staticmethod
    def forward(
        ctx: Any, mean: Tensor, log_std: Tensor, prior_mean: Tensor, prior_std: Tensor
    ) -> Tensor:
        distance = (mean - prior_mean).div_(prior_std)
        squares = distance.square().sum()
        # In base 2, because torch's exp2 can be several times as fast as its exp.
        log2_ratio = (log_std - prior_std.log()).mul_(2 / _LN_2)
        log2_ratio_sum = log2_ratio.sum()
        excess = log2_ratio.exp2_().sub_(1)  # The variance over the prior's, minus 1.
        ctx.save_for_backward(mean, log_std, prior_mean, prior_std, distance, excess)
        return 0.5 * (squares + excess.sum().sub(log2_ratio_sum, alpha=_LN_2))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mean, log_std, prior_mean, prior_std, distance, excess = ctx.saved_tensors
        if takes_fast_backward(grad) and not _torch.backward_keeps_graph():
            return distance.mul_(grad / prior_std), excess.mul_(grad), None, None
        return *reference.gaussian_kl_grad(mean, log_std, prior_mean, prior_std, grad), None, None


def relevance_kl(mean: Tensor, log_std: Tensor, min_std: float) -> Tensor:
    """The KL from N(0, s²), where each column has the best s that is at least `min_std`."""
    return _RelevanceKL.apply(mean, log_std, min_std)


class _RelevanceKL(torch.autograd.Function):
    """Each s is at its optimum or its floor, so the gradients may treat it as a constant."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, log_std: Tensor, min_std: float) -> Tensor:
        variance = (log_std * (2 / _LN_2)).exp2_()
        moment = variance.addcmul(mean, mean).mean(-2, keepdim=True)
        prior_variance = moment.clamp_min(min_std**2)
        ctx.save_for_backward(mean, variance, prior_variance)
        columns = prior_variance.log() + moment / prior_variance - 1
        return mean.shape[-2] / 2 * columns.sum() - log_std.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mean, variance, prior_variance = ctx.saved_tensors
        slope = grad / prior_variance
        return mean * slope, (variance * slope).sub_(grad), None


def mixture_energy(weight: Tensor, pi: Tensor, std1: Tensor, std2: Tensor) -> Tensor:
    """The sum of `reference.mixture_energy`."""
    if takes_fast_path(weight) and takes_native_path(weight):
        return _NativeMixtureEnergy.apply(weight, pi, std1, std2)
    return reference.mixture_energy(weight, pi, std1, std2).sum()


class _NativeMixtureEnergy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, *prior: Tensor) -> Tensor:
        energy, slope = native.mixture_energy(weight, *map(float, prior))
        ctx.save_for_backward(weight, *prior, slope)
        return weight.new_tensor(energy)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *prior, slope = ctx.saved_tensors
        if takes_fast_backward(grad) and not _torch.backward_keeps_graph():
            return slope.mul_(grad), None, None, None
        if torch.is_grad_enabled():  # The saved slope has no derivative.
            energy = reference.mixture_energy(weight, *prior).sum()
            (slope,) = torch.autograd.grad(energy, weight, create_graph=True)
        return slope * grad, None, None, None
