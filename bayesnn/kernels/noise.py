"""Gaussian noise, and the draw mean + std * noise."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from bayesnn import _torch
from bayesnn._torch import foreach
from bayesnn.kernels import dispatch, native, reference
from bayesnn.kernels.dispatch import (
    MIN_FAST_SIZE,
    are_plain,
    is_transformed,
    suits_native,
    takes_fast_backward,
    takes_fast_path,
    takes_native_path,
)

# Weights that are drawn together keep three tensors for the whole pass, even if it is checkpointed.
_MAX_DRAWN_TOGETHER = 2**25
_Key = TypeVar("_Key")


class KeyedNoise:
    """Noise as a key of the C kernel's generator. The kernel makes it while it draws."""

    def __init__(self, shape: torch.Size, key: Tensor) -> None:
        self.key, self.shape = key, shape
        self.is_used = False
        self._values: Tensor | None = None

    def values(self) -> Tensor:
        if self._values is not None:
            return self._values
        values = torch.ops.bayesnn.normal(self.key, self.shape)
        if not torch.compiler.is_compiling():  # A compiled checkpoint allows no side effect.
            self._values = values
        return values

    def draw(self, mean: Tensor | None, log_std: Tensor) -> Tensor:
        return _Draw.apply(mean, log_std, self)


class DrawnNoise:
    """Noise whose draw was already made, by foreach operations over many tensors."""

    def __init__(self, noise: Tensor, offset: Tensor, weight: Tensor, *parameters: Tensor) -> None:
        self.offset, self.weight = offset, weight
        self._noise, self._parameters = noise, parameters
        self._write_counts = self._count_writes()

    def values(self) -> Tensor:
        return self._noise

    def is_drawn_from(self, mean: Tensor | None, log_std: Tensor) -> bool:
        """Whether the draw was made from these tensors, and nothing was written since."""
        is_same = mean is self._parameters[0] and log_std is self._parameters[1]
        return is_same and self._write_counts == self._count_writes()

    def _count_writes(self) -> list[int | None]:
        return [_torch.write_count(tensor) for tensor in (*self._parameters, self.weight)]


Noise = Tensor | KeyedNoise | DrawnNoise


def noise_values(noise: Noise) -> Tensor:
    return noise if isinstance(noise, Tensor) else noise.values()


def standard_normal(like: Tensor) -> Tensor:
    """N(0, 1) noise as a plain tensor of `like`'s full shape, even where `like` is sharded."""
    if _has_native_noise(like) and not is_transformed():
        return torch.ops.bayesnn.normal(native.new_key(), like.shape)
    return torch.randn(like.shape, dtype=like.dtype, device=like.device)


def draw(mean: Tensor | None, log_std: Tensor, noise: Noise | None = None) -> Tensor:
    """mean + exp(log_std) * noise. No mean counts as zero, and the noise is fresh by default."""
    is_worth_it = log_std.numel() >= MIN_FAST_SIZE or isinstance(noise, DrawnNoise)
    is_noise_constant = not getattr(noise, "requires_grad", False)
    if is_worth_it and is_noise_constant and takes_fast_path(mean, log_std):
        if isinstance(noise, KeyedNoise):
            return noise.draw(mean, log_std)
        return _Draw.apply(mean, log_std, noise)
    return reference.draw(mean, log_std, _noise_for(log_std, noise))


class _Draw(torch.autograd.Function):
    """The offset from the mean is the derivative by log_std, so backward is one product."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor | None, log_std: Tensor, noise: Noise | None) -> Tensor:
        if isinstance(noise, DrawnNoise) and noise.is_drawn_from(mean, log_std):
            offset, weight, is_private = noise.offset, noise.weight.detach(), False
        elif takes_native_path(mean, log_std):
            (offset, weight), is_private = _draw_in_c(mean, log_std, noise), True
        else:
            # A dispatch mode may keep the tensors that it sees, so none may be overwritten.
            is_private = not _torch.has_dispatch_mode()
            offset, weight = _draw_in_torch(mean, log_std, noise, in_place=is_private)
        ctx.save_for_backward(offset, log_std)
        ctx.may_overwrite = is_private and offset is not weight
        return weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        offset, log_std = ctx.saved_tensors
        mean_grad = grad if ctx.needs_input_grad[0] else None
        if ctx.may_overwrite and takes_fast_backward(grad) and not _torch.backward_keeps_graph():
            return mean_grad, offset.mul_(grad), None
        return mean_grad, grad * offset_with_derivative(offset, log_std), None


def offset_with_derivative(offset: Tensor, log_std: Tensor) -> Tensor:
    """A saved std * noise, for a backward pass that may itself be differentiated."""
    if not torch.is_grad_enabled():
        return offset
    return offset.detach() * (log_std - log_std.detach()).exp()  # The factor is 1.


def _draw_in_c(mean: Tensor | None, log_std: Tensor, noise: Noise | None) -> tuple[Tensor, Tensor]:
    if noise is None:
        return native.draw(mean, log_std, key=int(native.new_key()))
    # A layer that runs many times in a pass reads stored noise faster than it makes it.
    if isinstance(noise, KeyedNoise) and not noise.is_used:
        noise.is_used = True
        return native.draw(mean, log_std, key=int(noise.key))
    values = _noise_for(log_std, noise)
    if are_plain(values) and values.shape == log_std.shape and takes_native_path(values):
        return native.draw(mean, log_std, noise=values)
    return _draw_in_torch(mean, log_std, values, in_place=True)


def _draw_in_torch(
    mean: Tensor | None, log_std: Tensor, noise: Noise | None, *, in_place: bool
) -> tuple[Tensor, Tensor]:
    multiply = Tensor.mul_ if in_place else Tensor.mul
    offset = multiply(log_std.exp(), _noise_for(log_std, noise))
    return offset, offset if mean is None else mean + offset


def _noise_for(log_std: Tensor, noise: Noise | None) -> Tensor:
    if noise is None:
        return standard_normal(log_std)
    # The model may have moved since the noise was drawn.
    return noise_values(noise).to(log_std.device, log_std.dtype)


def _has_native_noise(like: Tensor) -> bool:
    return like.numel() >= MIN_FAST_SIZE and suits_native(like)


def lazy_normal(like: Tensor) -> Noise:
    """`standard_normal`, as only a key where the C kernel can make the noise while it draws."""
    if _has_native_noise(like):
        return KeyedNoise(like.shape, native.new_key())
    return standard_normal(like)


def draw_together(parameters: dict[_Key, tuple[Tensor, Tensor]]) -> dict[_Key, DrawnNoise]:
    """Draws in a few launches, for those of the means and log stds that gain from it."""
    if not torch.is_grad_enabled():  # Each draw can then be freed as soon as its layer has run.
        return {}
    groups: dict[tuple[torch.device, torch.dtype], list[_Key]] = defaultdict(list)
    room = _MAX_DRAWN_TOGETHER
    for key, (mean, log_std) in parameters.items():
        if dispatch.has_launch_cost(mean) and _fits_foreach(mean, log_std) and mean.numel() <= room:
            room -= mean.numel()
            groups[mean.device, mean.dtype].append(key)
    drawn: dict[_Key, DrawnNoise] = {}
    for keys in groups.values():
        means, log_stds = zip(*[parameters[key] for key in keys], strict=True)
        drawn.update(zip(keys, _draw_by_foreach(means, log_stds), strict=True))
    return drawn


def _fits_foreach(mean: Tensor, log_std: Tensor) -> bool:
    is_dense = mean.is_contiguous() or mean.is_contiguous(memory_format=torch.channels_last)
    is_alike = (mean.dtype, mean.stride()) == (log_std.dtype, log_std.stride())
    return are_plain(mean, log_std) and is_dense and is_alike


@torch.no_grad()
def _draw_by_foreach(means: Sequence[Tensor], log_stds: Sequence[Tensor]) -> list[DrawnNoise]:
    sizes = [mean.numel() for mean in means]
    parts = torch.randn(sum(sizes), dtype=means[0].dtype, device=means[0].device).split(sizes)
    # A foreach operation needs equal strides, or it takes one launch for each tensor.
    noises = [part.as_strided(m.shape, m.stride()) for part, m in zip(parts, means, strict=True)]
    offsets = foreach.exp(log_stds)
    foreach.mul_(offsets, noises)
    weights = foreach.add(means, offsets)
    return list(map(DrawnNoise, noises, offsets, weights, means, log_stds))
