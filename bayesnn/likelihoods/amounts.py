"""Amounts that are often exactly zero: the zero-inflated log-normal, and its prediction."""

import math
from statistics import NormalDist
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.distributions import Distribution, constraints

from bayesnn.errors import InputError, require_fraction, require_positive
from bayesnn.kernels.reference import gaussian_log_density
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.prediction import MAX_RELATIVE_STD, NumericPrediction, prediction_for
from bayesnn.likelihoods.special import bisect, soft_clamp
from bayesnn.likelihoods.targets import require_real_targets

_MIN_LOG_STD = 1e-3
# Neither outcome is ever certain, so that its logarithm stays finite in float32.
_MAX_LOGIT = 15.0
_MIN_CHANCE = 1e-12


class ZeroInflatedLogNormal(Distribution):
    """Zero, or else log-normal. Its `log_prob` is a log probability at zero, and a density above.

    Args:
        log_mean: the logarithm of the mean of the amounts above zero.
        log_std: the std of their logarithms.
        logits: the log odds of an amount above zero.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.nonnegative

    def __init__(self, log_mean: Tensor, log_std: Tensor, logits: Tensor) -> None:
        self.log_mean, self.log_std, self.logits = log_mean, log_std, logits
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
        above = _log_normal_density(value, self.log_mean, self.log_std) + F.logsigmoid(self.logits)
        return above.where(value != 0, F.logsigmoid(-self.logits))


class _Fields(NamedTuple):
    means: Tensor
    log_stds: Tensor
    chances: Tensor


@prediction_for(ZeroInflatedLogNormal)
class AmountPrediction(_Fields, NumericPrediction):
    """An equal mixture of zero-inflated log-normals, one for each draw.

    It has a mean, a std and the rest, as `RegressionPrediction` has. Zero has a probability of its
    own, so an interval that starts there holds more than its level.

    Attributes:
        means: each draw's mean, zeros included, of shape (draws, examples, ...).
        log_stds: the std of the logarithms of the amounts above zero, of the same shape.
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
        means, log_stds, chances = self.broadcast()
        centres = _log_means(means, chances) - log_stds.square() / 2
        reach = (1 + abs(NormalDist().inv_cdf(min(level, 1 - level, _MIN_CHANCE)))) * log_stds
        low, high = (centres - reach).amin(0), (centres + reach).amax(0)
        logs = bisect(lambda log: self._cdf(log.exp()) < level, low, high)
        return logs.exp().where(self.zero_probability < level, 0)

    def exportable_summary(self, level: float) -> dict[str, Tensor]:
        bounds = self.to(torch.float32).interval(level)  # ONNX Runtime has no float64 erf.
        return self._summary_with(*(bound.to(self.means.dtype) for bound in bounds))

    def _wider_noise(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        squares = self.log_stds.square().expm1()  # Of the amounts' std over their mean.
        wider = (squares * factors.square()).minimum(squares.clamp_min(MAX_RELATIVE_STD**2))
        rest = 1 - self.chances
        return wider.log1p().sqrt(), (squares + rest) / (wider + rest)

    def _mass(self, point: Tensor) -> Tensor:
        return self.zero_probability.where(point == 0, 0)

    @staticmethod
    def _parameters_of(distribution: ZeroInflatedLogNormal) -> tuple[Tensor, ...]:
        return distribution.mean, distribution.log_std, distribution.logits.sigmoid()

    @staticmethod
    def _component_cdf(point: Tensor, means: Tensor, log_stds: Tensor, chances: Tensor) -> Tensor:
        z = (point.clamp_min(0).log() - _log_means(means, chances)) / log_stds + log_stds / 2
        return (1 - chances * torch.special.ndtr(-z)).where(point >= 0, 0)

    @staticmethod
    def _component_log_density(
        point: Tensor, means: Tensor, log_stds: Tensor, chances: Tensor
    ) -> Tensor:
        above = _log_normal_density(point, _log_means(means, chances), log_stds) + chances.log()
        return above.where(point != 0, (-chances).log1p())

    @staticmethod
    def _component_sample(means: Tensor, log_stds: Tensor, chances: Tensor) -> Tensor:
        factors = (log_stds * torch.randn_like(log_stds) - log_stds.square() / 2).exp()
        return torch.bernoulli(chances) * means / chances * factors

    @staticmethod
    def _component_variance(means: Tensor, log_stds: Tensor, chances: Tensor) -> Tensor:
        return means.square() * (log_stds.square().expm1() + 1 - chances) / chances


class ZeroInflatedLikelihood(Likelihood[AmountPrediction]):
    """The likelihood of amounts that are often zero, and otherwise log-normal.

    For targets of shape (examples, d), the output has 3d columns: the logarithm of the mean of each
    target's amounts above zero, then each one's raw std, then the log odds of being above zero.
    Divide the targets by a typical amount, so that the first outputs start near their values.

    Args:
        max_log_std: the limit on the std of the amounts' logarithms. Where the target is nearly
            always zero nothing trains that std, and the variance grows as exp(std²).
    """

    _distribution_type = ZeroInflatedLogNormal

    def __init__(self, max_log_std: float = 2.0) -> None:
        super().__init__()
        require_positive("max_log_std", max_log_std)
        self.max_log_std = float(max_log_std)

    def distribution(self, output: Tensor) -> ZeroInflatedLogNormal:
        if output.shape[-1] % 3:
            raise InputError(
                f"the output has {output.shape[-1]} columns; it needs three for each target: a log "
                "mean, a raw std and the log odds of an amount above zero"
            )
        log_mean, raw_std, logits = output.chunk(3, dim=-1)
        log_std = self.max_log_std * raw_std.sigmoid() + _MIN_LOG_STD
        logits = _MAX_LOGIT * (logits / _MAX_LOGIT).tanh()
        return ZeroInflatedLogNormal(soft_clamp(log_mean), log_std, logits)

    def check_target(self, output: Tensor, target: Tensor) -> None:
        require_real_targets(target)
        if len(wrong := target[target < 0]):
            raise InputError(
                f"{wrong[0].item():g} is negative; give amounts from 0 up, not centred, or use "
                "another likelihood"
            )


def _log_means(means: Tensor, chances: Tensor) -> Tensor:
    return means.log() - chances.log()


def _log_normal_density(point: Tensor, log_means: Tensor, log_stds: Tensor) -> Tensor:
    logs = point.where(point > 0, 1).log()
    density = gaussian_log_density(logs - log_means + log_stds.square() / 2, log_stds) - logs
    return density.where(point > 0, -math.inf)
