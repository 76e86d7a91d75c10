"""Amounts that may be exactly zero: the zero-inflated gamma, and its prediction.

A gamma's fit finds the mean whatever the amounts' true shape. A log-normal's follows the tiny
amounts, and can be off by many times. But a gamma's tail is light, so calibration may give the
prediction a log-normal one, which leaves the mean as it is.
"""

import math
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.distributions import Distribution, Gamma, constraints

from bayesnn.errors import InputError, require_fraction
from bayesnn.kernels.reference import LOG_SQRT_2PI, gaussian_log_density
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.prediction import MAX_RELATIVE_STD, N, NumericPrediction, prediction_for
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
        logs = value.log().where(value > 0, self.log_mean.detach())
        above = _gamma_log_density(logs - self.log_mean, self.relative_std) - logs
        above = above.where(value > 0, -math.inf) + F.logsigmoid(self.logits)
        return above.where(value != 0, F.logsigmoid(-self.logits))


class _Fields(NamedTuple):
    means: Tensor
    relative_stds: Tensor
    chances: Tensor
    tail_shares: Tensor
    tail_means: Tensor
    tail_stds: Tensor


@prediction_for(ZeroInflatedGamma)
class AmountPrediction(_Fields, NumericPrediction):
    """An equal mixture of zero-inflated gammas, one for each draw, which may have heavy tails.

    It has a mean, a std and the rest, as `RegressionPrediction` has. Zero has a probability of its
    own, so an interval that starts there holds more than its level.

    Attributes:
        means: each draw's mean, zeros included, of shape (draws, examples, ...).
        relative_stds: the gamma's std over its mean. This and the rest have the same shape.
        chances: the probability of an amount above zero.
        tail_shares: the share of those amounts that are log-normal, and not gamma.
        tail_means: the log-normal's mean over the gamma's.
        tail_stds: the log-normal's relative std over the gamma's.
    """

    __slots__ = ()
    is_location_scale = False

    @classmethod
    def of_gammas(cls, means: Tensor, relative_stds: Tensor, chances: Tensor) -> "AmountPrediction":
        """One with no log-normal tail."""
        tail = (means.new_full((), value).expand_as(means) for value in (0, 1, 1))
        return cls(means, relative_stds, chances, *tail)

    def with_tail(self: N, shares: Tensor, means: Tensor, stds: Tensor) -> N:
        """A copy with these three `tail_` fields. Each may have one value for each target."""
        tail = (field.expand_as(self.means) for field in (shares, means, stds))
        return self._with_tensors([*self.tensors()[:3], *tail])._with_extras(self._extras)

    def raised(
        self, shares: Tensor, mean: Tensor, std: Tensor, chance: Tensor
    ) -> "AmountPrediction":
        """A copy moved by these shares of the way up to a usual mean and chance of an amount.

        A noise above the usual relative `std` moves too. An example stays as it is if that would
        lower its mean or its std. The variance that it gains is epistemic.
        """
        means, stds, chances, *tail = self.broadcast().tensors()
        moved = (
            means + shares * (mean - self.mean),
            stds + shares * (std - stds).clamp_max(0),
            chances + shares * (chance - chances),
        )
        before, after = (
            self._component_variance(*each, *tail).mean(0) for each in (self[:3], moved)
        )
        rises = (self.mean < mean) & (before < after)
        fields = (new.where(rises, old) for new, old in zip(moved, self[:3], strict=True))
        raised = self._with_tensors([*fields, *tail])._with_extras(self._extras)
        return raised._with_aleatoric_share((before / after).where(rises, 1))

    @property
    def zero_probability(self) -> Tensor:
        """The probability that the target is exactly zero."""
        return 1 - self.chances.mean(0)

    def quantile(self, level: float) -> Tensor:
        require_fraction("level", level)
        return self._quantiles(level)[0]

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        require_fraction("level", level)
        lower, upper = self._quantiles((1 - level) / 2, (1 + level) / 2)
        return lower, upper

    @torch.no_grad()
    def _quantiles(self, *at: float) -> tuple[Tensor, ...]:
        """One bisection for all levels, as an ONNX export unrolls every step."""
        levels, each = self.means.new_tensor(at), self.broadcast().map(lambda t: t[..., None])
        reach = levels.new_tensor([math.sqrt(level / (1 - level)) for level in at])
        high = each.mean + each.std * reach  # Cantelli's bound.
        high = high.where(each.zero_probability < levels, 0).log()
        logs = bisect(lambda log: each._cdf(log.exp()) < levels, high - _LOG_RANGE, high)
        return logs.exp().unbind(-1)

    def exportable_summary(self, level: float) -> dict[str, Tensor]:
        bounds = self.to(torch.float32).interval(level)  # ONNX Runtime has no float64 erf.
        return self._summary_with(*(bound.to(self.means.dtype) for bound in bounds))

    def _wider_noise(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        _, stds, chances, *tail = self.tensors()
        before = _relative_variance(stds, *tail)
        wider = stds * factors.minimum((MAX_RELATIVE_STD / before.sqrt()).clamp_min(1))
        return wider, (before + 1 - chances) / (_relative_variance(wider, *tail) + 1 - chances)

    def _mass(self, point: Tensor) -> Tensor:
        return self.zero_probability.where(point == 0, 0)

    @staticmethod
    def _parameters_of(distribution: ZeroInflatedGamma) -> tuple[Tensor, ...]:
        fields = distribution.mean, distribution.relative_std, distribution.logits.sigmoid()
        return AmountPrediction.of_gammas(*fields).tensors()

    @staticmethod
    def _component_cdf(
        point: Tensor, means: Tensor, stds: Tensor, chances: Tensor, *tail: Tensor
    ) -> Tensor:
        shares, gamma_means, centres, spreads = _parts(means, stds, chances, *tail)
        shapes, ratios = stds.pow(-2), point.where(point > 0, 1) / gamma_means
        in_tail = torch.special.ndtr((ratios.log() - centres) / spreads)
        below = (1 - shares) * incomplete_gamma(shapes, shapes * ratios) + shares * in_tail
        return (1 - chances + chances * below.where(point > 0, 0)).where(point >= 0, 0)

    @staticmethod
    def _component_log_density(
        point: Tensor, means: Tensor, stds: Tensor, chances: Tensor, *tail: Tensor
    ) -> Tensor:
        shares, gamma_means, centres, spreads = _parts(means, stds, chances, *tail)
        logs = point.where(point > 0, gamma_means.detach()).log()
        excess = logs - gamma_means.log()
        above = torch.logaddexp(
            (-shares).log1p() + _gamma_log_density(excess, stds),
            shares.log() + gaussian_log_density(excess - centres, spreads),
        )
        above = (above - logs + chances.log()).where(point > 0, -math.inf)
        return above.where(point != 0, (-chances).log1p())

    @staticmethod
    def _component_sample(means: Tensor, stds: Tensor, chances: Tensor, *tail: Tensor) -> Tensor:
        shares, gamma_means, centres, spreads = _parts(means, stds, chances, *tail)
        gammas = Gamma(stds.pow(-2), stds.pow(-2)).sample()
        factors = torch.normal(centres, spreads).exp().where(torch.bernoulli(shares) > 0, gammas)
        return torch.bernoulli(chances) * gamma_means * factors

    @staticmethod
    def _component_variance(means: Tensor, stds: Tensor, chances: Tensor, *tail: Tensor) -> Tensor:
        return means.square() * (_relative_variance(stds, *tail) + 1 - chances) / chances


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


def _parts(means: Tensor, stds: Tensor, chances: Tensor, *tail: Tensor) -> tuple[Tensor, ...]:
    """The tail's share, the gamma's mean, and the mean and std of log(tail / the gamma's mean)."""
    shares, tail_means, tail_stds = tail
    gamma_means = means / chances / (1 - shares + shares * tail_means)
    variances = (stds * tail_stds).square().log1p()
    return shares, gamma_means, tail_means.log() - variances / 2, variances.sqrt()


def _relative_variance(stds: Tensor, *tail: Tensor) -> Tensor:
    """The variance of the amounts above zero, over the square of their mean."""
    shares, tail_means, tail_stds = tail
    within = stds.square() * (1 - shares + shares * (tail_means * tail_stds).square())
    between = shares * (1 - shares) * (tail_means - 1).square()
    return (within + between) / (1 - shares + shares * tail_means).square()


def _gamma_log_density(excess: Tensor, relative_stds: Tensor) -> Tensor:
    """Of log(amount / mean), by Stirling's formula. With a large shape, the usual terms cancel."""
    shapes = relative_stds.pow(-2)
    density = shapes * (excess - excess.expm1()) - relative_stds.log() - stirling_error(shapes)
    return density - LOG_SQRT_2PI
