"""Gaussian noise, and the draw made from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayesnn import _torch
from bayesnn.kernels import native, reference
from bayesnn.kernels.dispatch import (
    MIN_FAST_SIZE,
    are_plain,
    is_ordinary,
    is_transformed,
    suits_native,
    takes_fast_path,
    takes_native_path,
)
from bayesnn.kernels.prepared import DrawnAhead, KeyedNoise, PreparedNoise

Noise = Tensor | PreparedNoise | None


def standard_normal(like: Tensor) -> Tensor:
    """N(0, 1) noise as a plain tensor of `like`'s full shape, even where `like` is sharded."""
    if like.numel() >= MIN_FAST_SIZE and suits_native(like) and not is_transformed():
        return torch.ops.bayesnn.normal(native.new_key(), like.shape)
    return torch.randn(like.shape, dtype=like.dtype, device=like.device)


def draw(mean: Tensor | None, log_std: Tensor, noise: Noise = None) -> Tensor:
    """mean + exp(log_std) * noise. No mean counts as zero, and the noise is fresh by default."""
    return draw_each([mean, log_std], [noise])[0]


def draw_each(tensors: Sequence[Any], noises: Sequence[Noise]) -> Sequence[Tensor]:
    """`draw` for each mean and log std in turn, as one node of autograd's graph."""
    is_worth_it = isinstance(noises[0], PreparedNoise) or tensors[1].numel() >= MIN_FAST_SIZE
    if is_worth_it and takes_fast_path(*[tensor for tensor in tensors if tensor is not None]):
        return _Draws.apply(noises, *tensors)
    rows = zip(tensors[::2], tensors[1::2], noises, strict=True)
    return [reference.draw(mean, log_std, _values(noise, log_std)) for mean, log_std, noise in rows]


def _values(noise: Noise, log_std: Tensor) -> Tensor:
    if noise is None:
        return standard_normal(log_std)
    if isinstance(noise, PreparedNoise):
        return noise.values().to(log_std.device, log_std.dtype)
    return noise


class _Draws(torch.autograd.Function):
    """The offset from the mean is the derivative by log_std, so backward is one product."""

    @staticmethod
    def forward(ctx: Any, noises: Sequence[Noise], *tensors: Any) -> tuple[Tensor, ...]:
        means, log_stds, pending = tensors[::2], tensors[1::2], native.Draws()
        rows = zip(means, log_stds, noises, strict=True)
        offsets, weights = zip(*[_offset_and_weight(*row, pending) for row in rows], strict=True)
        ctx.save_for_backward(*offsets, *log_stds)
        ctx.has_means = means[0] is not None
        ctx.owns_offsets = ctx.has_means and DrawnAhead not in map(type, noises)
        ctx.owns_offsets &= not _torch.has_dispatch_mode()  # A mode may keep what it has seen.
        pending.run()
        return weights

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        offsets, log_stds = saved[: len(grads)], saved[len(grads) :]
        if torch.is_grad_enabled():  # A factor of 1 that gives each offset its own derivative.
            pairs = zip(offsets, log_stds, strict=True)
            offsets = [offset.detach() * (s - s.detach()).exp() for offset, s in pairs]
        elif ctx.owns_offsets and is_ordinary(*grads) and not _torch.backward_keeps_graph():
            is_native = takes_native_path(*offsets, *grads) and not _torch.has_dispatch_mode()
            (native.multiply_each if is_native else _torch.each.mul_)(offsets, grads)
            return None, *[own for pair in zip(grads, offsets, strict=True) for own in pair]
        results: list[Tensor | None] = [None]
        for grad, offset in zip(grads, offsets, strict=True):
            results += grad if ctx.has_means else None, grad * offset
        return tuple(results)


def _offset_and_weight(
    mean: Tensor | None, log_std: Tensor, noise: Noise, pending: native.Draws
) -> tuple[Tensor, Tensor]:
    """std * noise, and the draw. Those that the C kernel makes have values once `pending` runs."""
    if isinstance(noise, DrawnAhead) and (drawn := noise.drawn_for(mean, log_std)):
        return drawn
    if takes_native_path(mean, log_std) and not _torch.has_dispatch_mode():
        if noise is None and log_std.numel() >= MIN_FAST_SIZE:
            return pending.add(mean, log_std, key=native.new_key())
        if isinstance(noise, KeyedNoise) and (key := noise.key_for_first_use()) is not None:
            return pending.add(mean, log_std, key=key)
        noise = _values(noise, log_std)
        if are_plain(noise) and noise.shape == log_std.shape and takes_native_path(noise):
            return pending.add(mean, log_std, noise=noise)
    noise = _values(noise, log_std)
    std = log_std.exp()
    offset = std * noise if _torch.has_dispatch_mode() else std.mul_(noise)
    del noise  # The weight can then take its memory, which is still in the cache.
    return offset, offset if mean is None else mean + offset
