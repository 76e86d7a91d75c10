"""Fitting the tail of a prediction of amounts, which a gamma makes too light, to held-out rows."""

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn.likelihoods import AmountPrediction, NumericPrediction
from bayesnn.predicting.calibration import Calibration, minimise

# The logarithms of the noise's factor and floor, and of the tail's odds, mean and std. One search
# starts with a log-normal that is like the gamma, and one with a rare one far above it.
_STARTS = (0.0, -1.0, 0.0, 0.0, 0.0), (-1.0, -1.0, -2.0, 1.0, 0.5)
_UNCHANGED = 1.0, 0.0, 0.0, 1.0, 1.0  # The same five, but not as logarithms.
_LIMITS, _PRIOR_STD = (3.0, 3.0, 10.0, 8.0, 4.0), 2.0
# In nats for each amount, on the squared logarithm of the variance over the squared error.
_VARIANCE_PENALTY = 0.05
# In nats over all amounts. Chance alone seldom gains more.
_MIN_GAIN = 3.0


def with_amount_tail(
    calibration: Calibration, prediction: NumericPrediction, targets: Tensor, weights: Tensor
) -> Calibration:
    """Fit the noise again with a log-normal tail, and keep that for the targets where it gains.

    `prediction` is before `calibration`. Only one of amounts changes anything.
    """
    if not isinstance(prediction, AmountPrediction) or not (targets[weights > 0] > 0).any():
        return calibration
    gammas = calibration.on_numbers(prediction).broadcast()
    score = _Score(targets, gammas.mean, weights)
    typical = gammas.noise[:, score.rows].mean(0).median(0).values
    limits = typical.new_tensor(_LIMITS)[:, None]

    def parts(free: Tensor) -> tuple[Tensor, ...]:
        factor, floor, odds, mean, std = free.clamp(-limits, limits).exp()
        return factor, typical * floor, odds / (1 + odds), mean, std

    def losses(free: Tensor) -> Tensor:
        factor, floor, *tail = parts(free)
        tailed = gammas.with_noise((gammas.noise * factor).hypot(floor)).with_tail(*tail)
        return score(tailed) + score.one_nat * (free / _PRIOR_STD).square().sum(0) / 2

    starts = typical.new_tensor(_STARTS)[..., None].repeat(1, 1, len(typical))
    first, second = (minimise(lambda free: [losses(free).sum()], start) for start in starts)
    best = first.where(losses(first) <= losses(second), second)
    gains = score(gammas) - losses(best) > _MIN_GAIN * score.one_nat
    fitted = torch.stack(parts(best)).where(gains, best.new_tensor(_UNCHANGED)[:, None])
    return calibration._replace(
        noise_scale=(fitted[0] * best.new_tensor(calibration.noise_scale)).tolist(),
        noise_floor=fitted[1].tolist(),
        amount_tail=fitted[2:].T.tolist(),
    )


class _Score:
    """For each target, the mean NLL of its amounts, and a penalty on a wrong variance.

    The NLL alone hardly minds how far the tail reaches, though that decides the std.

    Attributes:
        rows: those that have an amount.
        one_nat: what one nat over all amounts adds to their mean. It is one over Kish's number.
    """

    def __init__(self, targets: Tensor, means: Tensor, weights: Tensor) -> None:
        self.rows = (targets > 0).any(1) & (weights > 0)
        self._amounts, self._weights = targets[self.rows].clamp_min(0), weights.to(means)
        self._shares = F.normalize(self._weights[self.rows, None] * (self._amounts > 0), 1, dim=0)
        self.one_nat = self._shares.square().sum(0)
        errors = self._weights[:, None] * (targets - means).square()
        self._squared_error = errors.sum(0)
        # A sample seldom has its share of a heavy tail, so a standard error more goes free.
        self._slack = (errors / self._squared_error).norm(dim=0)

    def __call__(self, prediction: AmountPrediction) -> Tensor:
        log_probs = prediction.take(self.rows).log_prob(self._amounts)
        gap = (self._weights @ prediction.std.square() / self._squared_error).log()
        gap = gap - gap.clamp_min(0).minimum(self._slack)
        return (self._shares * (_VARIANCE_PENALTY * gap.square() - log_probs)).sum(0)
