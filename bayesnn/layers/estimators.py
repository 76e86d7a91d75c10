"""Two ways to give each example its own noise in a layer that is linear in its weights.

Each adds noise to `mean`, the layer's output at the mean weights, and needs mean-field posteriors.
The third estimator, weight sampling, is the torch layer's own computation on a draw.
"""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from bayesnn import _torch, kernels
from bayesnn.errors import InputError, shown
from bayesnn.kernels.dispatch import takes_fast_path
from bayesnn.posteriors import Posterior

Estimator = Literal["weight", "local", "flipout"]
# (input, weight, bias) -> output
Affine = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# Weights for each example pay off if they serve many positions, and are few enough for malloc to
# reuse their memory from step to step.
_MIN_POSITIONS, _MAX_PER_EXAMPLE_WEIGHTS = 128, 2**23


def require_estimator(estimator: str) -> None:
    if estimator not in ("weight", "local", "flipout"):
        raise InputError(
            f"estimator must be 'weight', 'local' or 'flipout', got {shown(estimator)}"
        )


def local_reparameterization(
    affine: Affine,
    x: Tensor,
    mean: Tensor,
    weight: Posterior,
    bias: Posterior | None,
) -> Tensor:
    """Draw each output from its Gaussian marginal (Kingma et al. 2015).

    Outputs that share a weight lose their correlation, so this is exact only where an example
    meets each weight once.
    """

    def output_variance(dtype: torch.dtype) -> Tensor:
        bias_variance = None if bias is None else bias.variance(dtype)
        return affine(x.to(dtype).square(), weight.variance(dtype), bias_variance)

    if mean.dtype == torch.float16:  # A typical variance underflows its range.
        with torch.autocast(x.device.type, enabled=False):
            variance = output_variance(torch.float32)
    else:
        variance = output_variance(weight.mean.dtype)
    # The root's slope is infinite at zero, which an all-zero input reaches. Taking the floor off
    # again leaves such an output without noise, so that tied logits stay tied.
    floor = torch.finfo(variance.dtype).tiny
    std = variance.clamp_min(floor).sqrt() - math.sqrt(floor)
    return mean + std.to(mean.dtype) * kernels.standard_normal(mean)


def flipout(
    affine: Affine,
    x: Tensor,
    mean: Tensor,
    weight: Posterior,
    bias: Posterior | None,
) -> Tensor:
    """Share one perturbation, with its signs flipped for each example (Wen et al. 2018)."""
    channel_dim = 1 - weight.mean.ndim
    flipped = x * _signs(_per_channel(x, channel_dim), x)
    perturbation = affine(flipped, weight.offset(), None if bias is None else bias.offset())
    return torch.addcmul(mean, perturbation, _signs(_per_channel(mean, channel_dim), mean))


def suits_one_pass(layer: _torch.Convolution, x: Tensor, weight: Posterior) -> bool:
    """Whether `flipout_in_one_pass` is the cheaper way for a convolution."""
    return (
        takes_fast_path(x, weight.mean)
        and x.is_cpu
        and not torch.is_autocast_enabled("cpu")  # `vmap` would add the bias in float32.
        and x.ndim == weight.mean.ndim
        and x.shape[1] == layer.in_channels
        and x.is_contiguous()
        and weight.mean.stride(1) == math.prod(layer.kernel_size)  # Not channels_last.
        and math.prod(x.shape[2:]) >= _MIN_POSITIONS * math.prod(layer.stride)
        and 0 < len(x) * weight.mean.numel() < _MAX_PER_EXAMPLE_WEIGHTS
    )


def flipout_in_one_pass(
    affine: Affine,
    x: Tensor,
    bias_mean: Tensor | None,
    weight: Posterior,
    bias: Posterior | None,
) -> Tensor:
    """The numbers of `flipout`, from a convolution with each example's own flipped weights."""
    (count, inputs), (outputs, inputs_per_group) = x.shape[:2], weight.mean.shape[:2]
    # The signs' axes are example, group, output and input.
    input_signs = _signs([count, inputs // inputs_per_group, 1, inputs_per_group], x)
    offset, bias_offset = weight.offset(), None if bias is None else bias.offset()
    output_signs = _signs([count, outputs], offset)
    signs = output_signs.view(count, input_signs.shape[1], -1, 1) * input_signs.to(offset.dtype)
    signs = signs.view(count, outputs, inputs_per_group, *[1] * (x.ndim - 2))
    weights = torch.addcmul(weight.mean, offset, signs)
    if bias_mean is None or bias_offset is None:
        return torch.vmap(affine, (0, 0, None))(x, weights, bias_mean)
    return torch.vmap(affine)(x, weights, bias_mean + bias_offset * output_signs)


def _per_channel(like: Tensor, channel_dim: int) -> list[int]:
    # One sign per example and channel. Signs per position would give each its own weights.
    kept = (0, like.ndim + channel_dim)
    return [size if dim in kept else 1 for dim, size in enumerate(like.shape)]


def _signs(shape: list[int], like: Tensor) -> Tensor:
    return torch.randint(2, shape, dtype=like.dtype, device=like.device) * 2 - 1
