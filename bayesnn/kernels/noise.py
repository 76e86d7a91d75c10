"""Gaussian noise, and the draw made from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayesnn.kernels import native, reference
from bayesnn.kernels.dispatch import (
    MIN_FAST_SIZE,
    are_plain,
    is_transformed,
    scale_saved,
    suits_native,
    takes_fast_path,
    takes_native_path,
)
from bayesnn.kernels.prepared import DrawnAhead, PreparedNoise

Noise = Tensor | PreparedNoise | None


def standard_normal(like: Tensor) -> Tensor:
    """N(0, 1) noise as a plain tensor of `like`'s full shape, even where `like` is sharded."""
    if suits_native(like) and not is_transformed() and like.numel() >= MIN_FAST_SIZE:
        return torch.ops.bayesnn.normal(native.new_key(), like.shape)
    return torch.randn(like.shape, dtype=like.dtype, device=like.device)


def draw(mean: Tensor | None, log_std: Tensor, noise: Noise = None) -> Tensor:
    """mean + exp(log_std) * noise. No mean counts as zero, and the noise is fresh by default."""
    is_prepared = isinstance(noise, PreparedNoise)
    if (is_prepared or log_std.numel() >= MIN_FAST_SIZE) and takes_fast_path(log_std):
        return _Draw.apply(mean, log_std, noise)
    return reference.draw(mean, log_std, _values(noise, log_std))


def _values(noise: Noise, log_std: Tensor) -> Tensor:
    if isinstance(noise, PreparedNoise):
        return noise.values().to(log_std.device, log_std.dtype)
    return standard_normal(log_std) if noise is None else noise


def _offset_and_weight(mean: Tensor | None, log_std: Tensor, noise: Noise) -> Sequence[Tensor]:
    """std * noise first, and the draw last. Without a mean they are one."""
    if isinstance(noise, PreparedNoise):
        if results := noise.shortcut(mean, log_std):
            return results
        noise = _values(noise, log_std)
    if takes_native_path(mean, log_std, noise) and _is_full(noise, log_std):
        key = native.new_key() if noise is None else None
        return torch.ops.bayesnn.draw(mean, log_std, noise, key)
    noise = _values(noise, log_std)
    offset = log_std.exp().mul_(noise)
    del noise  # The weight can then take its memory, which is still in the cache.
    return [offset] if mean is None else [offset, mean + offset]


class _Draw(torch.autograd.Function):
    """The offset from the mean is the derivative by log_std, so backward is one product."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor | None, log_std: Tensor, noise: Noise) -> Tensor:
        results = _offset_and_weight(mean, log_std, noise)
        ctx.save_for_backward(results[0], log_std)
        ctx.has_mean = mean is not None
        ctx.owns_offset = ctx.has_mean and not isinstance(noise, DrawnAhead)
        return results[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        offset, log_std = ctx.saved_tensors
        if torch.is_grad_enabled():  # A factor of 1 that gives the offset its own derivative.
            offset = offset.detach() * (log_std - log_std.detach()).exp()
        elif ctx.owns_offset:
            return grad, scale_saved(offset, grad), None
        return grad if ctx.has_mean else None, grad * offset, None


def _is_full(noise: Tensor | None, log_std: Tensor) -> bool:
    """Whether the noise needs no broadcasting."""
    return noise is None or (are_plain(noise) and noise.shape == log_std.shape)
