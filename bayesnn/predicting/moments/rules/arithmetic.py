"""Elementwise sums and products."""

from typing import Any

import torch
from torch import Tensor

from bayesnn.predicting.moments.dispatch import RandomTensor, rewrite, rule, run
from bayesnn.predicting.moments.layout import average, profile, same_shape
from bayesnn.predicting.moments.moments import (
    Moments,
    mapped,
    mean_and_variance,
    scaling,
    source_along,
)
from bayesnn.predicting.moments.rules.activations import LAST_ONLY
from bayesnn.predicting.moments.rules.shapes import expand
from bayesnn.predicting.moments.sources import Source
from bayesnn.predicting.moments.values import Kind, NoRuleError

_Slope = Tensor | float


@rule("add __add__ __radd__", Kind.LINEAR)
def add(op: Any, x: Any, other: Any, *, alpha: float = 1) -> Moments:
    a, b = x, other if alpha == 1 else multiply(op, other, alpha)
    a, b = (a, b) if isinstance(a, Moments) else (b, a)
    if not isinstance(b, Moments):
        return _with_plain(a, a.mean + b, 1)
    mean, variance = a.mean + b.mean, a.variance + b.variance
    if (link := _link(a, b)) is None:
        return _joined(mean, variance, [(a, 1), (b, 1)])
    origin, slope_a, slope_b = link
    variance = (variance + 2 * slope_a * slope_b * origin.variance).clamp_min(0.0)
    result = _joined(mean, variance, [(a, 1), (b, 1)])
    result.made_from = origin, slope_a + slope_b
    return result


@rule("mul multiply __mul__ __rmul__", Kind.LINEAR)
def multiply(op: Any, x: Any, other: Any) -> Any:
    a, b = (x, other) if isinstance(x, Moments) else (other, x)
    if not isinstance(a, Moments):
        return a * b
    if not isinstance(b, Moments):
        b = b.to(a.mean.dtype) if isinstance(b, Tensor) and b.dtype != a.mean.dtype else b
        return _with_plain(a, a.mean * b, b)
    # The moments of a product of two Gaussians. `rest` is the variance that no slope explains.
    mean, rest = a.mean * b.mean, a.variance * b.variance
    variance = a.mean.square() * b.variance + b.mean.square() * a.variance
    if (link := _link(a, b)) is not None:
        origin, slope_a, slope_b = link
        covariance = slope_a * slope_b * origin.variance
        variance = (variance + 2 * mean * covariance).clamp_min(0.0)
        mean, rest = mean + covariance, rest + covariance.square()
    result = _joined(mean, variance + rest, [(a, b.mean), (b, a.mean)])
    if not result.has_positions:
        rests = profile(rest, mean.shape, result.channel_dim)
        result.source.fresh = lambda s: average(rests, s.weights)
    if link is not None:
        result.made_from = origin, slope_a * b.mean + slope_b * a.mean
    return result


@rewrite("sub subtract __sub__")
def _subtract(op: Any, x: Any, other: Any, *, alpha: float = 1) -> Tensor:
    if isinstance(other, Tensor) and not other.is_floating_point():  # It may be unsigned.
        other = other.to(x.dtype)
    return x + other * -alpha


@rewrite("rsub __rsub__")
def _subtract_from(op: Any, x: Any, other: Any) -> Tensor:
    return other + x * -1


@rewrite("neg negative __neg__")
def _negate(op: Any, x: Tensor) -> Tensor:
    return x * -1


@rewrite("div divide true_divide __truediv__")
def _divide(op: Any, x: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is not None:
        raise NoRuleError("a division that rounds")
    return (
        run(LAST_ONLY, torch.div, x, other) if isinstance(other, RandomTensor) else x * (1 / other)
    )


@rewrite("addcmul")
def _add_product(op: Any, x: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Tensor:
    return x + a * b * value


@rewrite("masked_fill")
def _masked_fill(op: Any, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, value, x)


@rule("where", Kind.LINEAR)
def _where(op: Any, *args: Any) -> Moments:
    condition, a, b = (args[1], args[0], args[2]) if op is Tensor.where else args
    mean = torch.where(condition, mean_and_variance(a)[0], mean_and_variance(b)[0])
    variances = [x.variance if isinstance(x, Moments) else mean.new_zeros(()) for x in (a, b)]
    variance = torch.where(condition, variances[0], variances[1])
    terms = [(a, condition), (b, ~condition)]
    random = [(x, mask.to(mean.dtype)) for x, mask in terms if isinstance(x, Moments)]
    return _joined(mean, variance.expand_as(mean), random)


def _with_plain(x: Moments, mean: Tensor, slope: _Slope) -> Moments:
    whole = _broadcast(x, mean)
    is_sum = isinstance(slope, int) and slope == 1
    result = mapped(whole, mean, whole.variance if is_sum else whole.variance * slope**2, slope)
    # A masked weight is still one. With a leading 1 it might instead have met a batch of one.
    result.is_weight = whole.is_weight and not is_sum and not same_shape(mean.shape[:1], [1])
    return result


def _broadcast(x: Moments, like: Tensor) -> Moments:
    return x if same_shape(x.mean.shape, like.shape) else expand(Tensor.expand, x, like.shape)


def _joined(mean: Tensor, variance: Tensor, terms: list[tuple[Moments, Any]]) -> Moments:
    """A result that depends on each of several operands, with its slope."""
    operands = [_broadcast(x, mean) for x, _ in terms]
    whole = [x for x, _ in terms if same_shape(x.mean.shape, mean.shape)] or operands
    channel_dim = next((x.channel_dim for x in whole if x.channel_dim is not None), None)
    edges = [
        (source_along(x, channel_dim), scaling(slope, mean.shape, channel_dim))
        for x, (_, slope) in zip(operands, terms, strict=True)
    ]
    return Moments(mean, variance, Source(edges), channel_dim, max(x.shared for x in whole))


def _link(a: Moments, b: Moments) -> tuple[Moments, _Slope, _Slope] | None:
    """The value of which both are elementwise functions, as in x * sigmoid(x), and their slopes.

    Other operands count as independent here. The sweep still follows their links to the outputs.
    """
    line_a, line_b = _line(a), _line(b)
    origin = next((each for each in line_a if each in line_b), None)
    if origin is None:
        return None
    slopes: list[_Slope] = [1.0, 1.0]
    for index, line in enumerate((line_a, line_b)):
        for each in line[: line.index(origin)]:
            slopes[index] = slopes[index] * each.made_from[1]  # type: ignore[index]
    return origin, slopes[0], slopes[1]


def _line(x: Moments) -> list[Moments]:
    line = [x]
    while (made_from := line[-1].made_from) is not None:
        line.append(made_from[0])
    return line
