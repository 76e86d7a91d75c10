"""Nonlinear functions. Each takes its input for a Gaussian."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn.kernels import native
from bayesnn.kernels.dispatch import suits_native, takes_fast_path, takes_native_path
from bayesnn.predicting.moments.dispatch import RandomTensor, operations, rewrite, rule, run
from bayesnn.predicting.moments.layout import along, as_rows, average, blend, profile
from bayesnn.predicting.moments.moments import SHARED, TINY, Moments, local_variance, mapped
from bayesnn.predicting.moments.noise import constant
from bayesnn.predicting.moments.sources import Sensitivity, Source
from bayesnn.predicting.moments.values import Kind, NoRuleError, Rule, name_of
from bayesnn.predicting.moments.weights import exp

INCREASING = frozenset(
    operations(
        "relu relu6 leaky_relu hardtanh clamp clip clamp_min clamp_max sigmoid hardsigmoid tanh "
        "softsign softplus logsigmoid elu selu celu"
    )
)

# The trapezoid rule for a standard normal. It copes with a kink better than Gauss–Hermite's does.
_POINTS = -2.75, -1.65, -0.55, 0.55, 1.65, 2.75
# A ReLU's input is taken to be at most this many stds below zero, which avoids slow denormals.
_LEAST_Z = -5.0
_FEW_VALUES = 2**15  # Below this, a call of torch's GELU costs more than it saves.
_PEAK = 1 / math.sqrt(2 * math.pi)


def activated(x: Moments, mean: Tensor, variance: Tensor, slope: Tensor) -> Moments:
    """A function of `x` with these moments and this expected slope."""
    result, before = mapped(x, mean, variance, slope), x.variance
    # What the slope does not explain is new noise. Over an image, that averages out.
    if not x.has_positions:
        result.source.fresh = lambda _: as_rows(variance - slope * slope * before)
    elif mean.ndim == 3:
        result.source = _over_sequence(x, variance, slope)
    return result


def _over_sequence(x: Moments, variance: Tensor, slope: Tensor) -> Source:
    """Noise that is each token's own meets that token's slope, and not the average one."""
    shape, dim, local = x.mean.shape, x.channel_dim, max(0, 1 - (x.shared / SHARED) ** 2)
    before, after, slopes = (profile(each, shape, dim) for each in (x.variance, variance, slope))

    @functools.cache
    def squared_slope(weights: Tensor | None) -> Tensor:
        explained = average(slopes * slopes * before, weights)
        typical = explained / (average(before, weights) + TINY)
        return blend(average(slopes, weights).square(), typical, local)

    def pull(s: Sensitivity) -> Sensitivity:
        slope = squared_slope(s.weights).sqrt() * average(slopes, s.weights).sign()
        return s.with_slopes(s.slopes * slope)._replace(is_uneven=True)

    def fresh(s: Sensitivity) -> Tensor:
        rest = after - squared_slope(s.weights).unsqueeze(1) * before
        return local_variance(rest, shape[3 - dim], s).clamp_min(0.0)  # type: ignore[operator]

    return Source([(x.source, pull)], fresh)


def rectified(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variance and the expected slope of a Gaussian's positive part."""
    has_gradient = mean.requires_grad or variance.requires_grad
    if takes_fast_path(mean, variance) and suits_native(mean) and not has_gradient:
        mean, variance = mean.contiguous(), variance.expand_as(mean).contiguous()
        if takes_native_path(mean, variance):
            return native.rectify(mean, variance)
    std = (variance + TINY).sqrt_()
    z = (mean / std).clamp_min_(_LEAST_Z)
    slope, linear_part = _normal_cdf(z)
    unit_mean = torch.add(linear_part, exp(z * z, -0.5), alpha=_PEAK)
    kept = torch.addcmul(slope, unit_mean, z - unit_mean).clamp_min_(0.0)
    return unit_mean * std, kept * variance, slope


def _normal_cdf(z: Tensor) -> tuple[Tensor, Tensor]:
    """Φ(z) and z Φ(z). A GELU gives them in fewer nodes and less time than erf does."""
    if torch.compiler.is_compiling() or (z.is_cpu and z.numel() > _FEW_VALUES):
        product = F.gelu(z.add_(TINY))  # The sum is for z = 0.
        return product / z, product
    cdf = torch.erf(z * math.sqrt(0.5)).add_(1).mul_(0.5)
    return cdf, z * cdf


@rule("relu", Kind.ACTIVATION)
def _relu(op: Any, x: Moments) -> Moments:
    return activated(x, *rectified(x.mean, x.variance))


def _kinked(x: Moments, below: Tensor | float) -> Moments:
    """below × x + (1 − below) × relu(x)."""
    mean, variance, slope = rectified(x.mean, x.variance)
    above = 1 - below
    variance = above**2 * variance + (below**2 + 2 * below * above * slope) * x.variance
    return activated(
        x, below * x.mean + above * mean, variance.clamp_min(0.0), below + above * slope
    )


@rule("leaky_relu", Kind.ACTIVATION)
def _leaky_relu(op: Any, x: Moments, negative_slope: float = 0.01) -> Moments:
    if negative_slope < 0:  # Max pooling takes it for increasing.
        raise NoRuleError("leaky_relu with a negative slope")
    return _kinked(x, negative_slope)


@rule("abs absolute __abs__", Kind.ACTIVATION)
def _abs(op: Any, x: Moments) -> Moments:
    return _kinked(x, -1.0)


@rule("prelu", Kind.NONLINEAR)
def _prelu(op: Any, x: Moments, weight: Tensor) -> Moments:
    if isinstance(weight, Moments):
        raise NoRuleError("prelu with a Bayesian slope")
    return _kinked(x, along(weight, min(1, x.mean.ndim - 1), x.mean.ndim))


@rule("clamp clip clamp_min", Kind.ACTIVATION)
def _clamp(op: Any, x: Moments, min: Any = None, max: Any = None) -> Moments:
    if not isinstance(x, Moments) or any(isinstance(b, Moments | Tensor) for b in (min, max)):
        raise NoRuleError(f"{name_of(op)} with a tensor for a bound")
    if min is None:
        cut, variance, slope = rectified(max - x.mean, x.variance)
        return activated(x, max - cut, variance, slope)
    mean, variance, slope = rectified(x.mean - min, x.variance)
    if max is not None:  # relu(x − min) − relu(x − max)
        cut, cut_variance, cut_slope = rectified(x.mean - max, x.variance)
        variance = (variance - cut_variance + 2 * cut * (mean - cut - (max - min))).clamp_min(0.0)
        mean, slope = mean - cut, slope - cut_slope
    return activated(x, mean + min, variance, slope)


@rule("clamp_max", Kind.ACTIVATION)
def _clamp_max(op: Any, x: Moments, max: Any) -> Moments:
    return _clamp(op, x, None, max)


@rule("hardtanh", Kind.ACTIVATION)
def _hardtanh(op: Any, x: Moments, min_val: float = -1.0, max_val: float = 1.0) -> Moments:
    return _clamp(op, x, min_val, max_val)


@rule("relu6", Kind.ACTIVATION)
def _relu6(op: Any, x: Moments) -> Moments:
    return _clamp(op, x, 0.0, 6.0)


@rule("exp", Kind.ACTIVATION)
def _exp(op: Any, x: Moments) -> Moments:
    mean = torch.exp(x.mean + x.variance / 2)
    return activated(x, mean, mean.square() * torch.expm1(x.variance), mean)


@rule("square", Kind.ACTIVATION)
def _square(op: Any, x: Moments) -> Moments:
    squared = x.mean.square()
    variance = (4 * squared + 2 * x.variance) * x.variance
    return activated(x, squared + x.variance, variance, 2 * x.mean)


@rule("sin cos", Kind.ACTIVATION)
def _wave(op: Any, x: Moments) -> Moments:
    phase = x.mean if name_of(op) == "sin" else x.mean + math.pi / 2
    damping, lost = torch.exp(-x.variance / 2), -torch.expm1(-x.variance)
    variance = lost * (1 + (1 - lost) * torch.cos(2 * phase)) / 2
    return activated(x, damping * torch.sin(phase), variance, damping * torch.cos(phase))


@rule(
    "sigmoid hardsigmoid tanh softsign tanhshrink softplus logsigmoid elu selu celu "
    "mish hardswish erf",
    Kind.ACTIVATION,
)
def _by_quadrature(op: Any, x: Moments, *args: Any, **kwargs: Any) -> Moments:
    std, centre = (x.variance + TINY).sqrt_(), op(x.mean, *args, **kwargs)
    points, weights, moments = _quadrature(std.dtype, std.device)
    inputs = torch.addcmul(x.mean, along(points, 0, std.ndim + 1), std)
    # Differences from the centre keep their digits when the std is small.
    changes = (op(inputs, *args, **kwargs) - centre).reshape(len(_POINTS), -1)
    shift, rise = ((row[None] @ changes).view(std.shape) for row in (weights, moments))
    square = (weights[None] @ (changes * changes)).view(std.shape)
    variance = torch.addcmul(square, shift, shift, value=-1).clamp_min_(0.0)
    return activated(x, centre + shift, variance, rise / std)


@constant
def _quadrature(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Points with a variance of exactly 1, their weights, and the products of the two."""
    points = torch.tensor(_POINTS, dtype=dtype, device=device)
    weights = (-points * points / 2).softmax(0)
    points = points / (weights * points * points).sum().sqrt()
    return torch.stack([points, weights, weights * points])


@rule("gelu", Kind.ACTIVATION)
def _gelu(op: Any, x: Moments, approximate: str = "none") -> Moments:
    if approximate != "none":
        return _by_quadrature(op, x, approximate=approximate)
    scale = (x.variance + 1).rsqrt_()
    z = (x.mean * scale).clamp_min_(-6.0)
    gate, density = _normal_cdf(z)[0], exp(z * z, -0.5) * _PEAK
    return _gated(x, scale, z, gate, density, -z, 1.0)


@rule("silu", Kind.ACTIVATION)
def _silu(op: Any, x: Moments) -> Moments:
    # Under noise, a sigmoid is close to a flatter one (MacKay 1992).
    scale = (x.variance * (math.pi / 8)).add_(1).rsqrt_()
    gate = torch.sigmoid(z := (x.mean * scale).clamp_min_(-20.0))
    return _gated(x, scale, z, gate, gate - gate * gate, 1 - 2 * gate, 0.5)


def _gated(
    x: Moments, scale: Tensor, z: Tensor, gate: Tensor, rise: Tensor, bend: Tensor, peak: float
) -> Moments:
    """x G(x), where E[G(x)] = G(z) for z = mean × scale. The variance is to second order.

    `gate` is G(z), `rise` is G′(z), `bend` is G″(z) / G′(z), and `peak` is −G‴(0) / G′(0).
    """
    spread = x.variance * scale
    mean, share = torch.addcmul(x.mean * gate, spread, rise), spread * scale
    slope = torch.addcmul(gate, rise, torch.addcmul(z, share, bend))
    curvature = rise * (2 - peak * share)
    kept = torch.addcmul(slope * slope, curvature * curvature, share, value=0.5)
    return activated(x, mean, kept * x.variance, slope)


@rewrite("F.glu")
def _glu(op: Any, x: Tensor, dim: int = -1) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


def _no_moments(op: Any, *args: Any, **kwargs: Any) -> Moments:
    raise NoRuleError(name_of(op))


LAST_ONLY = Rule(_no_moments, Kind.LAST)
rule(
    "softmax log_softmax softmin F.normalize log log1p log2 log10 expm1 sqrt rsqrt "
    "reciprocal __rdiv__ __rpow__",
    Kind.LAST,
)(_no_moments)


@rewrite("pow __pow__")
def _power(op: Any, x: Any, exponent: Any) -> Tensor:
    if isinstance(x, RandomTensor) and isinstance(exponent, int | float):
        if exponent == 2:
            return x.square()
        if exponent == 3:  # As in the usual formula for a GELU.
            return run(Rule(_by_quadrature, Kind.ACTIVATION), torch.pow, x, exponent)
    return run(LAST_ONLY, torch.pow, x, exponent)
