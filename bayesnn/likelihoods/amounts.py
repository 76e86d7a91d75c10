"""Amounts that may be exactly zero: the zero-inflated gamma, and its prediction.

A gamma's fit finds the mean whatever the amounts' true shape. A log-normal's follows the tiny
amounts, and can be off by many times.
"""

import math
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.distributions import Distribution, Gamma, constraints

from bayesnn.errors import InputError, require_fraction
from bayesnn.kernels.reference import LOG_SQRT_2PI
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.prediction import MAX_RELATIVE_STD, NumericPrediction, prediction_for
from bayesnn.likelihoods.special import bisect, incomplete_gamma, soft_clamp, stirling_error
from bayesnn.likelihoods.targets import require_real_targets

# Of the std over the mean. A much wider gamma has most of its mass next to zero, and so a narrow
# interval.
_LEAST_STD, _MOST_STD = 1e-3, 5.0
# Neither outcome is ever certain, so that its logarithm stays finite in float32.
_MAX_LOGIT = 15.0
# A quantile is sought among the logarithms, down to this far below its upper limit.
_LOG_RANGE = 100.0


class ZeroInflatedGamma(Distribution):
    """Zero, or else gamma. Its `log_prob` is a log probability at zero, and a density above.

    Args:
        log_mean: the logarithm of the mean of the amounts above zero.
        relative_std: their std over their mean. The gamma's shape is its inverse square.
        logits: the log odds of an amount above zero.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.nonnegative

    def __init__(self, log_mean: Tensor, relative_std: Tensor, logits: Tensor) -> None:
        self.log_mean, self.relative_std, self.logits = log_mean, relative_std, logits
        super().__init__(log_mean.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.logits.sigmoid() * self.log_mean.exp()

    @property
    def variance(self) -> Tensor:
        return AmountPrediction._component_variance(*AmountPrediction._parameters_of(self))

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape, fields = self._extended_shape(sample_shape), AmountPrediction._parameters_of(self)
        return AmountPrediction._component_sample(*(field.expand(shape) for field in fields))

    def log_prob(self, value: Tensor) -> Tensor:
        above = _gamma_log_density(value, self.log_mean, self.relative_std) + F.logsigmoid(
            self.logits
        )
        return above.where(value != 0, F.logsigmoid(-self.logits))


class _Fields(NamedTuple):
    means: Tensor
    relative_stds: Tensor
    chances: Tensor


@prediction_for(ZeroInflatedGamma)
class AmountPrediction(_Fields, NumericPrediction):
    """An equal mixture of zero-inflated gammas, one for each draw.

    It has a mean, a std and the rest, as `RegressionPrediction` has. Zero has a probability of its
    own, so an interval that starts there holds more than its level.

    Attributes:
        means: each draw's mean, zeros included, of shape (draws, examples, ...).
        relative_stds: the std of the amounts above zero over their mean, of the same shape.
        chances: the probability of an amount above zero, of the same shape.
    """

    __slots__ = ()
    is_location_scale = False

    @property
    def zero_probability(self) -> Tensor:
        """The probability that the target is exactly zero."""
        return 1 - self.chances.mean(0)

    @torch.no_grad()
    def quantile(self, level: float) -> Tensor:
        require_fraction("level", level)
        high = self.mean + self.std * math.sqrt(level / (1 - level))  # Cantelli's bound.
        high = high.where(self.zero_probability < level, 0).log()
        return bisect(lambda log: self._cdf(log.exp()) < level, high - _LOG_RANGE, high).exp()

    def exportable_summary(self, level: float) -> dict[str, Tensor]:
        bounds = self.to(torch.float32).interval(level)  # ONNX Runtime has no float64 erf.
        return self._summary_with(*(bound.to(self.means.dtype) for bound in bounds))

    def _wider_noise(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        stds, rest = self.relative_stds, 1 - self.chances
        wider = (stds * factors).minimum(stds.clamp_min(MAX_RELATIVE_STD))
        return wider, (stds.square() + rest) / (wider.square() + rest)

    def _mass(self, point: Tensor) -> Tensor:
        return self.zero_probability.where(point == 0, 0)

    @staticmethod
    def _parameters_of(distribution: ZeroInflatedGamma) -> tuple[Tensor, ...]:
        return distribution.mean, distribution.relative_std, distribution.logits.sigmoid()

    @staticmethod
    def _component_cdf(point: Tensor, means: Tensor, stds: Tensor, chances: Tensor) -> Tensor:
        shapes, ratios = stds.pow(-2), point.clamp_min(0) * chances / means
        below = incomplete_gamma(shapes, shapes * ratios.where(point > 0, 0))
        return (1 - chances + chances * below).where(point >= 0, 0)

    @staticmethod
    def _component_log_density(
        point: Tensor, means: Tensor, stds: Tensor, chances: Tensor
    ) -> Tensor:
        above = _gamma_log_density(point, means.log() - chances.log(), stds) + chances.log()
        return above.where(point != 0, (-chances).log1p())

    @staticmethod
    def _component_sample(means: Tensor, stds: Tensor, chances: Tensor) -> Tensor:
        factors = Gamma(stds.pow(-2), stds.pow(-2)).sample()
        return torch.bernoulli(chances) * means / chances * factors

    @staticmethod
    def _component_variance(means: Tensor, stds: Tensor, chances: Tensor) -> Tensor:
        return means.square() * (stds.square() + 1 - chances) / chances


class ZeroInflatedLikelihood(Likelihood[AmountPrediction]):
    """The likelihood of amounts that may be zero, and otherwise have a gamma distribution.

    For targets of shape (examples, d), the output has 3d columns: the logarithm of the mean of each
    target's amounts above zero, then each one's raw std, then the log odds of being above zero.
    Divide the targets by a typical amount, so that the first outputs start near their values.
    """

    _distribution_type = ZeroInflatedGamma

    def distribution(self, output: Tensor) -> ZeroInflatedGamma:
        if output.shape[-1] % 3:
            raise InputError(
                f"the output has {output.shape[-1]} columns; it needs three for each target: a log "
                "mean, a raw std and the log odds of an amount above zero"
            )
        log_mean, raw_std, logits = output.chunk(3, dim=-1)
        relative_std = _MOST_STD * (F.softplus(raw_std) / _MOST_STD).tanh() + _LEAST_STD
        logits = _MAX_LOGIT * (logits / _MAX_LOGIT).tanh()
        return ZeroInflatedGamma(soft_clamp(log_mean), relative_std, logits)

    def check_target(self, output: Tensor, target: Tensor) -> None:
        require_real_targets(target)
        if len(wrong := target[target < 0]):
            raise InputError(
                f"{wrong[0].item():g} is negative; give amounts from 0 up, not centred, or use "
                "another likelihood"
            )


def _gamma_log_density(point: Tensor, log_means: Tensor, relative_stds: Tensor) -> Tensor:
    """By Stirling's formula: with a large shape, the usual terms cancel to noise."""
    logs, shapes = point.log().where(point > 0, log_means.detach()), relative_stds.pow(-2)
    excess = logs - log_means
    density = shapes * (excess - excess.expm1()) - relative_stds.log() - stirling_error(shapes)
    return (density - LOG_SQRT_2PI - logs).where(point > 0, -math.inf)
