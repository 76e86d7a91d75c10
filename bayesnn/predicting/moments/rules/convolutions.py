"""Convolutions.

The variance is a linear layer's, with kernels for matrices. That takes two more convolutions, so
a wide layer uses a product instead: each channel's average variance, times one map of positions.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn.predicting.moments.dispatch import rule
from bayesnn.predicting.moments.layout import Shape, average, blend, profile
from bayesnn.predicting.moments.moments import SHARED, TINY, Moments, source_along
from bayesnn.predicting.moments.noise import constant
from bayesnn.predicting.moments.reuse import reused
from bayesnn.predicting.moments.rules.linear import Operands, pooled_square
from bayesnn.predicting.moments.sources import Fresh, Pull, Sensitivity, Source

# The correlation between the positions under one kernel.
_NEIGHBOURS = 0.5
# The sweep follows a shift of all positions alike, which a kernel that sums to zero would stop.
# Between activations, noise gets through such kernels too, by up to this share of their squares.
# It was chosen on trained networks of 3 to 20 convolutions.
_MISSED = 0.95
# With so few channels in or out, the exact variance is as cheap as the product.
_FEW_CHANNELS = 8
# On so few positions, a matrix product is faster than a convolution of one channel.
_SMALL_MAP = 256


class _Convolution(NamedTuple):
    """A convolution, but for its tensors."""

    op: Any
    options: tuple[tuple[str, Any], ...]
    groups: int
    is_transposed: bool

    @classmethod
    def of(cls, op: Any, groups: int, **options: Any) -> "_Convolution":
        hashable = [(k, tuple(v) if isinstance(v, list) else v) for k, v in options.items()]
        return cls(op, tuple(hashable), groups, "output_padding" in options)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.op(x, weight, bias, groups=self.groups, **dict(self.options))

    def blocks(self, summed: Tensor) -> Tensor:
        """Weights that are summed over the kernel, as ([groups,] outputs, inputs)."""
        blocks = summed if self.groups == 1 else summed.unflatten(0, (self.groups, -1))
        return blocks.mT if self.is_transposed else blocks


@rule("conv1d conv2d conv3d")
def _convolution(
    op: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Moments:
    conv = _Convolution.of(op, groups, stride=stride, padding=padding, dilation=dilation)
    return _convolved(conv, x, Operands.of(op, x, weight, bias))


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_convolution(
    op: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Moments:
    conv = _Convolution.of(
        op, groups, stride=stride, padding=padding, output_padding=output_padding, dilation=dilation
    )
    return _convolved(conv, x, Operands.of(op, x, weight, bias))


def _convolved(conv: _Convolution, x: Any, of: Operands) -> Moments:
    mean, size, shape = conv(of.x, of.weight, of.bias), of.x.shape[2:], of.weight.shape
    is_exact = min(shape[:2]) <= _FEW_CHANNELS or conv.groups > 1 or conv.is_transposed
    # `total` is the variance so far, or if that is not exact, its average for each channel.
    edges, fresh, total, second = [], None, None, of.second_moment()
    means, seconds = profile(of.x, of.x.shape, 1), profile(second, of.x.shape, 1)
    if of.weight_variance is not None:
        by_position, by_channel = _summed_variances(conv, size, of.weight_variance)
        fresh = _fresh(by_channel, of.bias_variance, means, seconds)
        if is_exact:
            total = conv(second, of.weight_variance, of.bias_variance)
        else:
            total = F.linear(average(seconds, None), by_position, of.bias_variance)
    if of.x_variance is not None:
        correlation = _NEIGHBOURS * min(1, x.shared / SHARED)
        gains, slopes, missed = _gains(conv, size, of.weight, correlation, is_exact)
        edges.append((source_along(x, 1), _pull(slopes, missed, means, seconds)))
        if is_exact:
            passed_on = conv(of.x_variance, gains)
            total = passed_on if total is None else total + passed_on
        else:
            total = F.linear(of.x_variance.mean(list(range(2, mean.ndim))), gains, total)
    assert total is not None
    sizes: Any = of.x_variance if of.weight_variance is None else second
    variance = total if is_exact else _spread(conv, total, sizes, shape[2:], mean.shape)
    return Moments(mean, variance, Source(edges, fresh), 1, of.shared_after(x))


def _spread(
    conv: _Convolution, per_channel: Tensor, inputs: Tensor, kernel: Shape, shape: Shape
) -> Tensor:
    """Each channel's variance, shared among the positions by the size of their inputs."""
    totals, size = inputs.sum(1, keepdim=True), inputs.shape[2:]
    if not torch.compiler.is_compiling() and math.prod(size) <= _SMALL_MAP:
        sums = totals.flatten(2) @ _windows(conv, size, kernel, totals.dtype, totals.device) + TINY
    else:
        sums = conv(totals, totals.new_ones(1, 1, *kernel)).flatten(2) + TINY
    shares = (sums / sums.mean(2, keepdim=True)).view(-1, 1, *shape[2:])
    return per_channel.view(-1, shape[1], *[1] * len(kernel)) * shares


@constant
def _windows(
    conv: _Convolution, size: torch.Size, kernel: torch.Size, dtype: torch.dtype, device: Any
) -> Tensor:
    """For each position of the input, the outputs whose kernel covers it."""
    positions = torch.eye(math.prod(size), dtype=dtype, device=device).view(-1, 1, *size)
    return conv(positions, positions.new_ones(1, 1, *kernel)).flatten(1)


@reused
def _summed_variances(conv: _Convolution, size: Shape, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Over each kernel: for the variance at a typical position, and for that of their average."""
    coverage = _coverage_of(conv, size, variances)
    return _summed(variances, coverage), conv.blocks(_summed(variances, coverage * coverage)).mT


@reused
def _gains(
    conv: _Convolution, size: Shape, weight: Tensor, correlation: float, is_exact: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The factors on the input's variance, the sweep's slopes, and the share that those miss."""
    coverage, squares = _coverage_of(conv, size, weight), weight * weight
    sums, sums_of_squares = _summed(weight, coverage), _summed(squares, coverage)
    if is_exact:
        together = weight.sum(list(range(2, weight.ndim)), keepdim=True).square() / len(coverage)
        gains = blend(squares, together, correlation)
    else:
        gains = blend(sums_of_squares, sums * sums, correlation)
    slopes = conv.blocks(sums)
    missed = conv.blocks(sums_of_squares).sum(-2) / (slopes.square().sum(-2) + TINY)
    return gains, slopes, _MISSED * missed.flatten()


def _summed(kernels: Tensor, coverage: Tensor) -> Tensor:
    return (kernels.reshape(-1, len(coverage)) @ coverage).view(kernels.shape[:2])


def _coverage_of(conv: _Convolution, size: Shape, kernels: Tensor) -> Tensor:
    return _coverage(
        conv._replace(groups=1), size, kernels.shape[2:], kernels.dtype, kernels.device
    )


@constant
def _coverage(
    conv: _Convolution, size: torch.Size, kernel: torch.Size, dtype: torch.dtype, device: Any
) -> Tensor:
    """For each of a kernel's taps, the share of the outputs at which it is not on padding."""
    taps = torch.eye(math.prod(kernel), dtype=dtype, device=device).view(-1, 1, *kernel)
    ones = torch.ones(1, 1, *size, dtype=dtype, device=device)
    return conv(ones, taps.transpose(0, 1) if conv.is_transposed else taps)[0].flatten(1).mean(1)


def _fresh(variances: Tensor, of_bias: Tensor | None, means: Tensor, seconds: Tensor) -> Fresh:
    def fresh(s: Sensitivity) -> Tensor:
        variance = _times(pooled_square(means, seconds, s), variances)
        return variance if of_bias is None else variance + of_bias

    return fresh


def _pull(sums: Tensor, missed: Tensor, means: Tensor, seconds: Tensor) -> Pull:
    def pull(s: Sensitivity) -> Sensitivity:
        slopes = _times(s.slopes, sums)
        if not s.is_uneven:
            return s.with_slopes(slopes)
        mean, second = average(means, s.weights), average(seconds, s.weights)
        # Nothing is missed of an input that is the same everywhere.
        unevenness = (1 - mean * mean / (second + TINY)).clamp_min(0.0)
        return s.with_slopes(slopes * (1 + missed * unevenness).sqrt())

    return pull


def _times(rows: Tensor, blocks: Tensor) -> Tensor:
    """The product with a block-diagonal matrix, given as ([blocks,] rows, columns)."""
    if blocks.ndim == 2:
        return rows @ blocks
    grouped = rows.unflatten(-1, (len(blocks), -1))
    return torch.einsum("...gi,gio->...go", grouped, blocks).flatten(-2)
