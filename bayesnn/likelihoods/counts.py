"""Counts: the Poisson and negative binomial likelihoods, and their prediction."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Gamma, NegativeBinomial, Poisson

from bayesnn.devices import has_float64, in_float64
from bayesnn.errors import InputError, require_fraction
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.prediction import MAX_RELATIVE_STD, NumericPrediction, prediction_for
from bayesnn.likelihoods.special import incomplete_beta, soft_clamp, stirling_error
from bayesnn.likelihoods.targets import require_real_targets

# Below this a negative binomial is a Poisson, to more digits than its own formulas keep.
_MIN_DISPERSION = 1e-9


class _Fields(NamedTuple):
    means: Tensor
    dispersions: Tensor


@prediction_for(Poisson, NegativeBinomial)
class CountPrediction(_Fields, NumericPrediction):
    """An equal mixture of negative binomials or Poissons, one for each draw.

    It has `RegressionPrediction`'s properties and methods. Quantiles and bounds are whole numbers,
    so an interval, with both of its ends, holds at least its level.

    Attributes:
        means: each draw's mean, of shape (draws, examples, ...).
        dispersions: of the same shape. The variance is mean + dispersion × mean²; 0 is Poisson.
    """

    __slots__ = ()
    is_location_scale = False

    @torch.no_grad()
    def quantile(self, level: float) -> Tensor:
        """The least count that is not exceeded with at least this probability."""
        require_fraction("level", level)
        precise = self.map(in_float64)
        # By Cantelli's inequality it lies above `low`, and at most at `high`.
        odds = math.sqrt(level / (1 - level))
        low = (precise.mean - precise.std / odds).floor().clamp_min(0) - 1
        high = (precise.mean + precise.std * odds).ceil()
        while ((low < (middle := ((low + high) / 2).floor())) & (middle < high)).any():
            is_below = precise.cdf(middle.nan_to_num()) < level
            low, high = middle.where(is_below, low), high.where(is_below, middle)
        return high.to(self.means)

    def _has_valid_noise(self) -> Tensor:
        return (self.dispersions.amin() >= 0) & self.dispersions.amax().isfinite()

    def _wider_noise(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        # An uncertain rate with a gamma distribution adds to the dispersion.
        poisson = self.means.clamp_min(_MIN_DISPERSION).reciprocal()
        wider = self.dispersions + (factors.square() - 1) * (self.dispersions + poisson)
        wider = wider.minimum(self.dispersions.clamp_min(MAX_RELATIVE_STD**2))
        return wider, (poisson + self.dispersions) / (poisson + wider)

    def _mass(self, point: Tensor) -> Tensor:
        return self._log_density(point).exp()

    @staticmethod
    def _parameters_of(distribution: Poisson | NegativeBinomial) -> tuple[Tensor, ...]:
        means = distribution.mean
        if isinstance(distribution, Poisson):
            return means, torch.zeros_like(means)
        return means, 1 / distribution.total_count

    @staticmethod
    def _component_cdf(point: Tensor, *fields: Tensor) -> Tensor:
        counts, means, dispersions = map(in_float64, (point, *fields))
        above = counts.floor().clamp(0, 1e300) + 1
        cdf = torch.special.gammaincc(above, means.detach())
        if (is_dispersed := dispersions > _MIN_DISPERSION).any():
            safe = dispersions.where(is_dispersed, 1)
            cdf = incomplete_beta(1 / safe, above, 1 / (safe * means)).where(is_dispersed, cdf)
        cdf = cdf.where(counts >= 0, 0).where(counts < math.inf, 1)
        return cdf.to(fields[0])

    @staticmethod
    def _component_log_density(point: Tensor, *fields: Tensor) -> Tensor:
        counts, means, dispersions = map(in_float64, (point, *fields))
        is_count = (counts >= 0) & (counts == counts.floor())
        log_prob = _log_pmf(counts.where(is_count, 0), means, dispersions)
        return log_prob.where(is_count, -math.inf).to(fields[0])

    @staticmethod
    def _component_sample(means: Tensor, dispersions: Tensor) -> Tensor:
        sizes = 1 / dispersions.clamp_min(_MIN_DISPERSION)
        return torch.poisson(means * Gamma(sizes, sizes).sample())

    @staticmethod
    def _component_variance(means: Tensor, dispersions: Tensor) -> Tensor:
        return means + dispersions * means.square()


class _CountLikelihood(Likelihood[CountPrediction]):
    def check_target(self, output: Tensor, target: Tensor) -> None:
        require_counts(target)

    def _score(self, distribution: Any, target: Tensor) -> Tensor:
        if type(distribution) not in (Poisson, NegativeBinomial):
            return distribution.log_prob(target.to(distribution.mean.dtype))
        means, dispersions = CountPrediction._parameters_of(distribution)
        if not has_float64(target.device):  # Scoring on the CPU would stall each step.
            return _log_pmf_in_float32(target.to(means.dtype), means, dispersions)
        return _log_pmf(target.double(), means.double(), dispersions.double()).to(means.dtype)


class PoissonLikelihood(_CountLikelihood):
    """The likelihood of counts whose variance is their mean. The output is the mean's logarithm."""

    _distribution_type = Poisson

    def distribution(self, output: Tensor) -> Poisson:
        return Poisson(soft_clamp(output).exp(), validate_args=False)


class NegativeBinomialLikelihood(_CountLikelihood):
    """The likelihood of counts that vary more than a Poisson's. The output is the mean's logarithm.

    Args:
        dispersion: the variance is mean + dispersion × mean². A number, or a tensor of shape
            (outputs,). Without one it starts at 0.5, and must be trained before it predicts.
        learn_dispersion: whether it is trained, from that start, or stays fixed.
    """

    _distribution_type = NegativeBinomial
    log_dispersion: Tensor

    def __init__(
        self, dispersion: float | Tensor | None = None, learn_dispersion: bool = True
    ) -> None:
        super().__init__()
        self._add_positive("log_dispersion", "dispersion", dispersion, learn_dispersion, 0.5)

    @property
    def dispersion(self) -> Tensor:
        """The current dispersion."""
        return self.log_dispersion.exp()

    def distribution(self, output: Tensor) -> NegativeBinomial:
        log = self._per_output("dispersion", self.log_dispersion, output)
        return NegativeBinomial((-log).exp(), logits=soft_clamp(output) + log, validate_args=False)


def require_counts(target: Tensor) -> None:
    require_real_targets(target)
    if len(wrong := target[(target < 0) | (target != target.long())]):
        raise InputError(
            f"{wrong[0].item():g} is no count; give whole numbers from 0 up, unscaled, or use "
            "another likelihood"
        )


def _log_pmf(counts: Tensor, means: Tensor, dispersions: Tensor) -> Tensor:
    """It needs float64: in float32, the terms for a count in the thousands cancel to noise."""
    is_dispersed = dispersions > _MIN_DISPERSION
    size = 1 / dispersions.where(is_dispersed, 1)
    dispersed = (counts + size).lgamma() - size.lgamma() - counts * size.log()
    dispersed = dispersed - (counts + size) * (means / size).log1p()
    return counts.xlogy(means) - (counts + 1).lgamma() + dispersed.where(is_dispersed, -means)


def _log_pmf_in_float32(counts: Tensor, means: Tensor, dispersions: Tensor) -> Tensor:
    """The same by Stirling's formula, whose large terms cancel before they are computed."""
    size = 1 / dispersions.clamp_min(_MIN_DISPERSION**2)
    at_zero = -size * (means / size).log1p()
    positive = counts.clamp_min(1)
    excess = (positive - means) / (means + size)
    ratio = (positive + size) / (means + size)
    fit = size * _log(ratio, excess) + positive * _log(
        ratio * means / positive, -excess * size / positive
    )
    errors = stirling_error(positive + size) - stirling_error(size) - stirling_error(positive)
    log_width = ((2 * math.pi * positive).log() + (positive / size).log1p()) / 2
    return (fit + errors - log_width).where(counts > 0, at_zero)


def _log(ratio: Tensor, minus_one: Tensor) -> Tensor:
    """log(ratio), from whichever of `ratio` and `ratio - 1` has kept more digits."""
    is_small = ratio < 0.5
    return ratio.log().where(is_small, minus_one.where(~is_small, 0).log1p())
