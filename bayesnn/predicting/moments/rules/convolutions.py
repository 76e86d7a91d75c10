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
from bayesnn.predicting.moments.layout import along, average, blend, profile
from bayesnn.predicting.moments.moments import SHARED, TINY, Moments, source_along
from bayesnn.predicting.moments.noise import constant
from bayesnn.predicting.moments.rules.linear import Operands, pooled_square
from bayesnn.predicting.moments.sources import Fresh, Pull, Sensitivity, Source

# The correlation between the positions under one kernel.
_NEIGHBOURS = 0.5
# The sweep follows a shift of all positions alike, which a kernel that sums to zero would stop.
# Between activations, noise gets through such kernels too, by about this share of their squares.
# It was chosen on trained networks of 3 to 20 convolutions.
_MISSED = 0.6
# With so few channels in or out, the exact variance is as cheap as the product.
_FEW_CHANNELS = 8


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
    mean, shape = conv(of.x, of.weight, of.bias), of.weight.shape
    ungrouped = conv._replace(groups=1)
    coverage = _coverage(ungrouped, of.x.shape[2:], shape[2:], mean.dtype, mean.device)
    is_exact = min(shape[:2]) <= _FEW_CHANNELS or conv.groups > 1 or conv.is_transposed
    # `total` is the variance so far, or if that is not exact, its average for each channel.
    edges, fresh, total, second = [], None, None, of.second_moment()
    means, seconds = profile(of.x, of.x.shape, 1), profile(second, of.x.shape, 1)
    if of.weight_variance is not None:
        fresh = _fresh(conv, of, means, seconds, coverage)
        if is_exact:
            total = conv(second, of.weight_variance, of.bias_variance)
        else:
            total = F.linear(average(seconds, None), _summed(of.weight_variance, coverage))
    if of.x_variance is not None:
        squares, correlation = of.weight * of.weight, _NEIGHBOURS * min(1, x.shared / SHARED)
        sums, sums_of_squares = _summed(of.weight, coverage), _summed(squares, coverage)
        pull = _pull(conv.blocks(sums), conv.blocks(sums_of_squares), means, seconds)
        edges.append((source_along(x, 1), pull))
        positions = list(range(2, mean.ndim))
        if is_exact:
            together = of.weight.sum(positions, keepdim=True).square() / math.prod(shape[2:])
            passed_on = conv(of.x_variance, blend(squares, together, correlation))
            total = passed_on if total is None else total + passed_on
        else:
            gains = blend(sums_of_squares, sums * sums, correlation)
            total = F.linear(of.x_variance.mean(positions), gains, total)
    assert total is not None
    sizes = of.x_variance if of.weight_variance is None else second
    variance = total if is_exact else _spread(conv, total, sizes, of)
    return Moments(mean, variance, Source(edges, fresh), 1, of.shared_after(x))


def _spread(conv: _Convolution, per_channel: Tensor, inputs: Any, of: Operands) -> Tensor:
    """Each channel's variance, shared among the positions by the size of their inputs."""
    positions = list(range(2, inputs.ndim))
    sizes = conv(inputs.sum(1, keepdim=True), inputs.new_ones(1, 1, *of.weight.shape[2:]))
    shares = sizes / (sizes.mean(positions, keepdim=True) + TINY)
    per_channel = per_channel.view(-1, of.weight.shape[0], *[1] * len(positions))
    if of.bias_variance is None:
        return per_channel * shares
    return (per_channel * shares).add_(along(of.bias_variance, 1, inputs.ndim))


def _summed(kernels: Tensor, coverage: Tensor) -> Tensor:
    return (kernels.reshape(-1, len(coverage)) @ coverage).view(kernels.shape[:2])


@constant
def _coverage(
    conv: _Convolution, size: torch.Size, kernel: torch.Size, dtype: torch.dtype, device: Any
) -> Tensor:
    """For each of a kernel's taps, the share of the outputs at which it is not on padding."""
    taps = torch.eye(math.prod(kernel), dtype=dtype, device=device).view(-1, 1, *kernel)
    ones = torch.ones(1, 1, *size, dtype=dtype, device=device)
    return conv(ones, taps.transpose(0, 1) if conv.is_transposed else taps)[0].flatten(1).mean(1)


def _fresh(
    conv: _Convolution, of: Operands, means: Tensor, seconds: Tensor, coverage: Tensor
) -> Fresh:
    bias_variance = of.bias_variance
    variances: Any = of.weight_variance

    def fresh(s: Sensitivity) -> Tensor:
        blocks = conv.blocks(_summed(variances, coverage * coverage))
        variance = _times(pooled_square(means, seconds, s), blocks.mT)
        return variance if bias_variance is None else variance + bias_variance

    return fresh


def _pull(sums: Tensor, squares: Tensor, means: Tensor, seconds: Tensor) -> Pull:
    def pull(s: Sensitivity) -> Sensitivity:
        slopes = _times(s.slopes, sums)
        if not s.is_uneven:
            return s.with_slopes(slopes)
        missed = _MISSED * (squares.sum(-2) / ((sums * sums).sum(-2) + TINY)).flatten()
        mean, second = average(means, s.weights), average(seconds, s.weights)
        # Nothing is missed of an input that is the same everywhere.
        unevenness = (2 - 2 * mean * mean / (second + TINY)).clamp(0.0, 1.0)
        return s.with_slopes(slopes * (1 + missed * unevenness).sqrt())

    return pull


def _times(rows: Tensor, blocks: Tensor) -> Tensor:
    """The product with a block-diagonal matrix, given as ([blocks,] rows, columns)."""
    if blocks.ndim == 2:
        return rows @ blocks
    grouped = rows.unflatten(-1, (len(blocks), -1))
    return torch.einsum("...gi,gio->...go", grouped, blocks).flatten(-2)
