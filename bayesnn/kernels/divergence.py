"""Summed KL terms with hand-written backward passes that touch each weight few times."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bayesnn import _torch
from bayesnn.kernels import reference
from bayesnn.kernels.dispatch import (
    is_ordinary,
    scale_saved,
    takes_fast_path,
    takes_native_path,
)
from bayesnn.kernels.sharding import gathered

# A mean, a log std, and a prior's mean and std that broadcast to them.
Row = tuple[Tensor, Tensor, Tensor, Tensor]

# Up to these sizes, copying a tensor into a longer one costs less than launching its own kernels.
_MAX_JOINED_ON_CPU, _MAX_JOINED = 2**14, 2**20
# A float32 dot product of more values than this loses digits.
_MAX_DOT = 2**17
_LN_2 = math.log(2)


def gaussian_kl(*rows: Row) -> Tensor:
    """The sum of `reference.gaussian_kl` over all the rows, in few calls."""
    all_are_plain = takes_fast_path(*itertools.chain(*rows))
    groups: dict[tuple[Callable[[list[Row]], Tensor], torch.device, torch.dtype], list[Row]] = {}
    for row in rows:
        way = _way_for(*row) if all_are_plain or takes_fast_path(*row) else _by_formula
        groups.setdefault((way, row[0].device, row[0].dtype), []).append(row)
    return total([way(group) for (way, _, _), group in groups.items()])


def total(terms: list[Tensor]) -> Tensor:
    """The sum of scalars, on the first one's device."""
    if len(terms) == 1:
        return terms[0]
    return torch.stack([term.to(terms[0].device) for term in terms]).sum()


def _way_for(
    mean: Tensor, log_std: Tensor, prior_mean: Tensor, prior_std: Tensor
) -> Callable[[list[Row]], Tensor]:
    if prior_mean.requires_grad or prior_std.requires_grad:
        return _by_formula
    # These two read the prior's numbers, which only a CPU can do without stalling.
    if mean.is_cpu and not prior_std.ndim and not _torch.has_dispatch_mode():
        return _by_kernel if takes_native_path(mean, log_std) else _on_cpu
    is_small = mean.numel() <= (_MAX_JOINED_ON_CPU if mean.is_cpu else _MAX_JOINED)
    return _joined if is_small else _one_by_one


def _by_formula(rows: Sequence[Sequence[Tensor]]) -> Tensor:
    return total([gathered(reference.gaussian_kl(*row).sum()) for row in rows])


def _by_kernel(rows: list[Row]) -> Tensor:
    return _NativeGaussianKL.apply(*_with_scalar_priors(rows))


def _on_cpu(rows: list[Row]) -> Tensor:
    return _CpuGaussianKL.apply(*_with_scalar_priors(rows))


def _joined(rows: list[Row]) -> Tensor:
    flat_rows = [[tensor.reshape(-1) for tensor in torch.broadcast_tensors(*row)] for row in rows]
    return _TorchGaussianKL.apply(*(torch.cat(column) for column in zip(*flat_rows, strict=True)))


def _one_by_one(rows: list[Row]) -> Tensor:
    return total([_TorchGaussianKL.apply(*row) for row in rows])


def _with_scalar_priors(rows: list[Row]) -> list[Tensor]:
    """The rows' tensors in turn, with any per-weight prior mean taken off the mean."""
    tensors: list[Tensor] = []
    for mean, log_std, prior_mean, prior_std in rows:
        if prior_mean.ndim:
            mean, prior_mean = (mean - prior_mean).contiguous(), mean.new_zeros(())
        tensors += mean, log_std, prior_mean, prior_std
    return tensors


def mixture_energy(weight: Tensor, pi: Tensor, std1: Tensor, std2: Tensor) -> Tensor:
    """The sum of `reference.mixture_energy`."""
    if takes_fast_path(weight) and takes_native_path(weight):
        return _NativeMixtureEnergy.apply(weight, pi, std1, std2)
    return reference.mixture_energy(weight, pi, std1, std2).sum()


def _differentiable_backward(
    ctx: Any, formula: Callable[..., Tensor], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """Backward through the plain formula, for `create_graph=True`."""
    # Views keep apart the gradients of a tensor that was passed twice.
    inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors[: len(ctx.needs_input_grad)]]
    wanted = [tensor for tensor, needed in zip(inputs, ctx.needs_input_grad, strict=True) if needed]
    grads = iter(torch.autograd.grad(formula(*inputs).sum(), wanted, grad, create_graph=True))
    return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


def _split_rows(tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    return [tensors[i : i + 4] for i in range(0, len(tensors), 4)]


def _kl_of_rows(*tensors: Tensor) -> Tensor:
    return _by_formula(_split_rows(tensors))


def _sum_of_squares(tensor: Tensor) -> float:
    flat = tensor.reshape(-1)
    parts = flat.split(_MAX_DOT) if flat.numel() > _MAX_DOT else [flat]
    return sum(part.dot(part).item() for part in parts)


class _TorchGaussianKL(torch.autograd.Function):
    """One row, on any device."""

    @staticmethod
    def forward(
        ctx: Any, mean: Tensor, log_std: Tensor, prior_mean: Tensor, prior_std: Tensor
    ) -> Tensor:
        distance = (mean - prior_mean).div_(prior_std)
        log_ratio = torch.add(-2 * prior_std.log(), log_std, alpha=2)
        log_ratio_sum = log_ratio.sum()
        excess = log_ratio.exp_().sub_(1)
        ctx.save_for_backward(mean, log_std, prior_mean, prior_std, distance, excess)
        return 0.5 * (distance.square().sum() + (excess.sum() - log_ratio_sum))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, reference.gaussian_kl, grad)
        *_, prior_std, distance, excess = ctx.saved_tensors
        return scale_saved(distance, grad / prior_std), scale_saved(excess, grad), None, None


class _CpuGaussianKL(torch.autograd.Function):
    """The tensors of several rows, one row after another, without the kernel."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        saved: list[Tensor] = []
        twice_kl, ctx.precisions = 0.0, []
        for mean, log_std, prior_mean, prior_std in _split_rows(tensors):
            shift = mean - prior_mean if prior_mean.item() else mean
            variance = prior_std.item() * prior_std.item()
            precision = 1 / variance if variance else math.inf
            # In base 2, because torch's exp2 can be twice as fast as its exp.
            log_ratio = (log_std - prior_std.log()).mul_(2 / _LN_2)
            twice_kl += _sum_of_squares(shift) * precision - _LN_2 * log_ratio.sum().item()
            excess = log_ratio.exp2_().sub_(1)
            twice_kl += excess.sum().item()
            saved += shift, excess
            ctx.precisions.append(precision)
        ctx.save_for_backward(*tensors, *saved)
        return tensors[0].new_tensor(twice_kl / 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, _kl_of_rows, grad)
        saved = ctx.saved_tensors[len(ctx.needs_input_grad) :]
        factor = grad.item() if is_ordinary(grad) else grad
        grads: list[Tensor | None] = []
        for shift, excess, precision in zip(saved[::2], saved[1::2], ctx.precisions, strict=True):
            grads += shift * (factor * precision), scale_saved(excess, grad), None, None
        return tuple(grads)


class _NativeGaussianKL(torch.autograd.Function):
    """The tensors of several rows, one row after another."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.ops.bayesnn.gaussian_kl(tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, _kl_of_rows, grad)
        kl_grad = functools.partial(torch.ops.bayesnn.gaussian_kl_grad, ctx.saved_tensors)
        grads = iter(kl_grad(float(grad)) if is_ordinary(grad) else [g * grad for g in kl_grad(1)])
        return tuple(next(grads) if i % 4 < 2 else None for i in range(len(ctx.needs_input_grad)))


class _NativeMixtureEnergy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, *prior: Tensor) -> Tensor:
        energy, slope = torch.ops.bayesnn.mixture_energy(weight, *map(float, prior))
        ctx.save_for_backward(weight, *prior, slope)
        return energy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, reference.mixture_energy, grad)
        return scale_saved(ctx.saved_tensors[-1], grad), None, None, None
