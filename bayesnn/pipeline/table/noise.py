"""The size and the tails of a regression's noise, fitted to errors on held-out rows."""

from statistics import NormalDist

import torch
from torch import Tensor

from bayesnn.likelihoods import RegressionPrediction
from bayesnn.likelihoods.lognormal import PositivePrediction
from bayesnn.records import VersionedRecord

_STEPS = 30
# Bounds on the logarithm of a scale, and on that of a floor in units of the typical error.
_MOST_LOG_SCALE, _LEAST_LOG_FLOOR = 8.0, -7.0
_LEAST_ERROR = 1e-6
# A whole mixture errs less than the components of one fold, the more so the more those disagree.
_GAIN_PER_DISAGREEMENT, _LEAST_SHARE = 3.0, 0.7


class NoiseShape(VersionedRecord):
    """For each target, the noise's std is hypot(scale × the networks' std, floor) × exp(tail × z).

    The draws take the normal quantiles as z, so that together they have heavy tails. The floor is
    in the target's units, or for a `PositivePrediction` a share of its mean.
    """

    scale: list[float]
    floor: list[float]
    tail: list[float]

    def apply(self, raw: RegressionPrediction, components: int) -> RegressionPrediction:
        """`raw` has shape (draws, examples, targets), with each component's draws together."""
        fields = (raw.means.new_tensor(own) for own in (self.scale, self.floor, self.tail))
        return _shaped(raw, components, *fields)


def fit_noise(raw: RegressionPrediction, y: Tensor, components: int, is_fold: bool) -> NoiseShape:
    """Maximise the likelihood of `y`. With `is_fold`, only some of the components predicted it."""
    errors = (raw.mean - y).abs() / _floor_unit(raw)
    typical = errors.mean(0).clamp_min(_LEAST_ERROR * (raw.std / _floor_unit(raw)).mean(0))
    start = raw.means.new_tensor([[0], [-1], [0]]).repeat(1, y.shape[1])
    free = start.clone().requires_grad_()

    def bounded() -> tuple[Tensor, Tensor, Tensor]:
        scale = (_MOST_LOG_SCALE * (free[0] / _MOST_LOG_SCALE).tanh()).exp()
        floor = free[1].clamp(_LEAST_LOG_FLOOR, _MOST_LOG_SCALE).exp()
        return scale, typical * floor, free[2].sigmoid()

    def nll() -> Tensor:
        optimizer.zero_grad()
        loss = -_shaped(raw, components, *bounded()).log_prob(y).mean(0).sum()
        loss.backward()
        return loss

    optimizer = torch.optim.LBFGS([free], max_iter=_STEPS, line_search_fn="strong_wolfe")
    optimizer.step(nll)
    if not free.isfinite().all():  # The line search can overflow on a few, nearly exact rows.
        free = start
    scale, floor, tail = bounded()
    if is_fold and components > 1:
        spreads = raw.means.unflatten(0, (components, -1)).mean(1).std(0) / _floor_unit(raw)
        disagreement = (spreads.mean(0) / typical).square()
        share = (1 - _GAIN_PER_DISAGREEMENT * disagreement).clamp_min(_LEAST_SHARE**2).sqrt()
        scale, floor = share * scale, share * floor
    return NoiseShape(scale=scale.tolist(), floor=floor.tolist(), tail=tail.tolist())


def _shaped(
    raw: RegressionPrediction, components: int, scale: Tensor, floor: Tensor, tail: Tensor
) -> RegressionPrediction:
    draws = len(raw.means)
    # Dealt out in turn, so that each component has narrow draws and wide ones.
    ranks = [rank for first in range(components) for rank in range(first, draws, components)]
    z = raw.means.new_tensor([[[NormalDist().inv_cdf((rank + 0.5) / draws)]] for rank in ranks])
    stds = (scale.square() * raw.aleatoric + (floor * _floor_unit(raw)).square()).sqrt()
    return type(raw)(raw.means, stds * (tail * z).exp())


def _floor_unit(raw: RegressionPrediction) -> Tensor:
    return raw.mean if isinstance(raw, PositivePrediction) else torch.ones_like(raw.means[0])
