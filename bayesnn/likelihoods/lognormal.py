"""Positive targets, whose noise is Gaussian on a log scale."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributions import AffineTransform, Distribution, LogNormal, TransformedDistribution

from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.gaussian import PositivePrediction, RegressionPrediction  # noqa: F401

# Far from the data a network's outputs grow without limit, and their exponentials must stay finite.
_MOST_STDS, _MOST_LOG_NOISE = 12, 2.0
# Once it is standardised in float32, a target below this share of the mean is as good as zero.
LEAST_SHARE_OF_MEAN = 1e-6


class OnLogScale(Likelihood[RegressionPrediction]):
    """A Gaussian likelihood, applied to the standardised logarithm of `target + offset`.

    Its prediction holds each draw's mean and std on the target's own scale.
    """

    offset: Tensor
    log_mean: Tensor
    log_std: Tensor

    def __init__(self, gaussian: Likelihood[RegressionPrediction], num_targets: int) -> None:
        super().__init__()
        self.gaussian = gaussian
        for name in "offset", "log_mean", "log_std":
            self.register_buffer(name, torch.ones(num_targets))

    def fit(self, targets: Tensor, offset: Tensor) -> None:
        self.offset.copy_(offset)
        log_std, log_mean = torch.std_mean((self._raised(targets) + self.offset).log(), 0)
        self.log_mean.copy_(log_mean)
        self.log_std.copy_(log_std.where(log_std > 0, 1))

    def distribution(self, output: Tensor) -> TransformedDistribution:
        normal = self.gaussian(output)
        centre, spread = self.log_mean + self.log_std * normal.loc, self.log_std * normal.scale
        shifted = LogNormal(centre, spread, validate_args=False)
        return TransformedDistribution(shifted, AffineTransform(-self.offset, 1), False)

    def combine(self, outputs: Iterable[Tensor]) -> RegressionPrediction:
        return self.from_logs(self.gaussian.combine(outputs))

    def to_logs(self, targets: Tensor) -> Tensor:
        return ((self._raised(targets) + self.offset).log() - self.log_mean) / self.log_std

    def from_logs(self, prediction: RegressionPrediction) -> RegressionPrediction:
        fields = *prediction, self.offset, self.log_mean, self.log_std
        # Subtracting the offset needs float64, which not every device has.
        centres, spreads, offset, log_mean, log_std = (field.cpu().double() for field in fields)
        variances = (log_std * spreads).clamp_max(_MOST_LOG_NOISE).square()
        logs = log_mean + log_std * centres.clamp(-_MOST_STDS, _MOST_STDS)
        means = (logs + variances / 2).exp()
        return RegressionPrediction(means - offset, means * variances.expm1().sqrt())

    def _score(self, distribution: Distribution, target: Tensor) -> Tensor:
        return distribution.log_prob(self._raised(target))

    def _raised(self, targets: Tensor) -> Tensor:
        return targets.maximum((LEAST_SHARE_OF_MEAN - 1) * self.offset)
