"""Linear layers, and what convolutions have in common with them.

For an input with mean m and variance v, and weights with means W and variances S, the output has
mean W m + b and variance S (m² + v) + W² v + var(b).
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn.predicting.moments.dispatch import rewrite, rule
from bayesnn.predicting.moments.layout import as_rows, average, blend, has_positions, profile
from bayesnn.predicting.moments.moments import (
    SHARED,
    TINY,
    Moments,
    mean_and_variance,
    source_along,
)
from bayesnn.predicting.moments.reuse import reused
from bayesnn.predicting.moments.sources import Fresh, Sensitivity, Source
from bayesnn.predicting.moments.values import NoRuleError, name_of

# Behind an activation, the positions of an image count unevenly. A weight's noise then survives
# pooling not only through its input's mean, but through this share of the input's spread too.
_SURVIVING_SPREAD = 0.1
_WIDE = 128


class Operands(NamedTuple):
    """A layer's means and variances. A plain operand's variance is None."""

    x: Tensor
    x_variance: Tensor | None
    weight: Tensor
    weight_variance: Tensor | None
    bias: Tensor | None
    bias_variance: Tensor | None

    @classmethod
    def of(cls, op: Any, x: Any, weight: Any, bias: Any) -> "Operands":
        if any(isinstance(each, Moments) and not each.is_weight for each in (weight, bias)):
            raise NoRuleError(f"{name_of(op)} of two activations, as in attention")
        operands = cls(*mean_and_variance(x), *mean_and_variance(weight), *mean_and_variance(bias))
        if isinstance(x, Moments) and x.is_weight:
            raise NoRuleError(f"{name_of(op)} with a Bayesian weight for its input")
        if operands.x.ndim < operands.weight.ndim:
            what = f"{name_of(op)} on an input with no batch dimension"
            raise NoRuleError(what, "add one, as in x[None] or frame.iloc[[0]]")
        device = operands.x.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            raise NoRuleError("autocast inside the model")
        if operands.weight_variance is None and operands.bias_variance is not None:
            return operands._replace(weight_variance=torch.zeros_like(operands.weight))
        return operands

    def second_moment(self) -> Tensor:
        x, variance = self.x, self.x_variance
        return x * x if variance is None else torch.addcmul(variance, x, x)

    def shared_after(self, x: Any) -> float:
        """An embedding's noise is each token's own. Each Bayesian layer adds a shared part."""
        if self.x_variance is None or not x.has_positions:
            return SHARED
        return x.shared if self.weight_variance is None else x.shared + (SHARED - x.shared) / 3


def pooled_square(means: Tensor, second_moments: Tensor, s: Sensitivity) -> Tensor:
    """From profiles of the input, the factor on a weight's variance in a channel's average."""
    squared = (mean := average(means, s.weights)) * mean
    if not s.is_uneven or means.ndim == 3:  # A sequence's activations count the spread.
        return squared
    return blend(squared, second_moments, _SURVIVING_SPREAD)


@rule("linear")
def _linear(op: Any, x: Any, weight: Any, bias: Any = None) -> Moments:
    of = Operands.of(op, x, weight, bias)
    if (weight := of.weight).ndim != 2:
        raise NoRuleError("linear with a vector of weights")
    mean, dim = F.linear(of.x, weight, of.bias), of.x.ndim - 1
    variance, fresh = _added(of) if of.weight_variance is not None else (None, None)
    edges = []
    if of.x_variance is not None:
        passed_on = functools.reduce(F.linear, _squares(weight), of.x_variance)
        variance = passed_on if variance is None else passed_on.add_(variance)
        edges.append((source_along(x, dim), lambda s: s.with_slopes(s.slopes @ weight)))
    assert variance is not None
    return Moments(mean, variance, Source(edges, fresh), dim, of.shared_after(x))


@reused
def _squares(weight: Tensor) -> list[Tensor]:
    """Matrices whose product is W², or in a wide layer, has its sums by row and by column.

    That saves a third of the layer's arithmetic. A few outputs' covariance hardly depends on it,
    as the sweep goes through the weights themselves.
    """
    squares = weight * weight
    if min(weight.shape) < _WIDE:
        return [squares]
    by_input = squares.sum(0, keepdim=True)
    return [by_input, squares.sum(1, keepdim=True) / (by_input.sum() + TINY)]


def _added(of: Operands) -> tuple[Tensor, Fresh]:
    """The variance from the layer's own weights, for each output and for its channel's average."""
    second, shape, dim = of.second_moment(), of.x.shape, of.x.ndim - 1
    variances: Any = of.weight_variance, of.bias_variance
    variance = F.linear(second, *variances)
    if not has_positions(shape, dim):
        return variance, lambda _: as_rows(variance)
    means, seconds = profile(of.x, shape, dim), profile(second, shape, dim)
    return variance, lambda s: F.linear(pooled_square(means, seconds, s), *variances)


@rewrite("matmul mm __matmul__")
def _matmul(op: Any, x: Tensor, other: Tensor) -> Tensor:
    if other.ndim != 2:
        raise NoRuleError(f"{name_of(op)} by anything but a matrix of weights, as in attention")
    return F.linear(x, other.T)


@rewrite("addmm")
def _addmm(op: Any, bias: Tensor, x: Tensor, other: Tensor) -> Tensor:
    return F.linear(x, other.T, bias) if bias.ndim == 1 else x @ other + bias
