"""Real targets with Gaussian noise: the likelihoods, and their prediction."""

from __future__ import annotations

import math
from collections.abc import Iterable
from statistics import NormalDist
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.distributions import Normal

from bayesnn.errors import InputError, overrides, require_fraction, require_positive
from bayesnn.kernels.reference import gaussian_log_density
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.crps import gaussian_mixture_crps, lognormal_mixture_crps
from bayesnn.likelihoods.prediction import MAX_RELATIVE_STD, NumericPrediction, prediction_for
from bayesnn.likelihoods.special import bisect
from bayesnn.likelihoods.targets import require_real_targets

_SECTIONS, _ROUNDS = 8, 6  # An exported bound is within 2e-6 of the range of the draws' own.


class _Fields(NamedTuple):
    means: Tensor
    noise_stds: Tensor


@prediction_for(Normal)
class RegressionPrediction(_Fields, NumericPrediction):
    """An equal mixture of Gaussians, one for each draw.

    Its properties and methods give one value for each target, in shape (examples, ...).

    Attributes:
        means: each draw's output, of shape (draws, examples, ...).
        noise_stds: each draw's noise, of the same shape.
    """

    __slots__ = ()

    def quantile(self, level: float) -> Tensor:
        require_fraction("level", level)
        if level > 0.5:  # Floats resolve a lower tail far better than an upper one.
            return self._at_least_zero(-self._mirrored().quantile(1 - level))
        with torch.no_grad():  # The quantile lies between those of the components.
            each = self.means + NormalDist().inv_cdf(level) * self.noise_stds
            point = bisect(lambda x: self._cdf(x) < level, each.amin(0), each.amax(0)).detach()
        # Bisection has no useful gradient. Newton steps from the root leave its value as it is,
        # and give it the root's derivatives. Two steps make the first three exact.
        reached = self._cdf(point).detach()
        for _ in range(2):
            density = self._log_density(point).exp().clamp_min(torch.finfo(point.dtype).tiny)
            point = point - (self._cdf(point) - reached) / density
        return self._at_least_zero(point)

    def exp(self) -> PositivePrediction:
        """The prediction of exp(target), for a model of a target's logarithm."""
        if not self.is_location_scale:
            raise InputError("this is the prediction of an exponential already")
        variances = self.noise_stds.square()
        means = (self.means + variances / 2).exp()
        positive = PositivePrediction(means, means * variances.expm1().sqrt())
        return positive._with_extras(self._extras)._uncensored()

    def exportable_summary(self, level: float) -> dict[str, Tensor]:
        return self._summary_with(*map(self._at_least_zero, self._exportable_interval(level)))

    def _crps(self, target: Tensor) -> Tensor:
        return gaussian_mixture_crps(self.means, self.noise_stds, target)

    def _log_tail(self, point: Tensor) -> Tensor:
        return self._log_cdf(point).minimum(self._mirrored()._log_cdf(-point))

    def _tail_bounds(self, log_tail: Tensor) -> Tensor:
        bounds = self._lower_bound(log_tail), -self._mirrored()._lower_bound(log_tail)
        return self._at_least_zero(torch.stack(bounds))

    @staticmethod
    def _parameters_of(distribution: Normal) -> tuple[Tensor, ...]:
        return distribution.loc, distribution.scale

    @staticmethod
    def _component_cdf(point: Tensor, means: Tensor, stds: Tensor) -> Tensor:
        return torch.special.ndtr((point - means) / stds)

    @staticmethod
    def _component_log_density(point: Tensor, means: Tensor, stds: Tensor) -> Tensor:
        return gaussian_log_density(point - means, stds)

    @staticmethod
    def _component_variance(means: Tensor, stds: Tensor) -> Tensor:
        return stds.square()

    def _mirrored(self) -> RegressionPrediction:
        return RegressionPrediction(-self.means, self.noise_stds)

    def _log_cdf(self, point: Tensor) -> Tensor:
        """An overconfident model's tails are too small for a float, but their logs are not."""
        each = torch.special.log_ndtr((point - self.means) / self.noise_stds)
        return each.logsumexp(0) - math.log(len(self.means))

    def _lower_bound(self, log_tail: Tensor) -> Tensor:
        """Where `_log_cdf` is `log_tail`. A normal's tail beyond z is below exp(-z² / 2)."""
        low = (self.means - (-2 * log_tail).sqrt() * self.noise_stds).amin(0)
        bound = bisect(lambda point: self._log_cdf(point) < log_tail, low, self.means.amax(0))
        return bound.where(log_tail.isfinite(), -math.inf)

    def _exportable_interval(self, level: float) -> tuple[Tensor, Tensor]:
        """Search in float32 around the mean, as ONNX Runtime has no error function in float64."""
        mean, (means, stds) = self.mean, self
        # The upper bound is the mirror image's lower one, so one search finds both.
        centres, stds = torch.stack([means - mean, mean - means], 1).float(), stds[:, None].float()
        each = centres + NormalDist().inv_cdf((1 - level) / 2) * stds
        low = each.amin(0)
        width, slopes = each.amax(0) - low, math.sqrt(0.5) / stds
        # Each node of the graph has a fixed cost, so a round tries several points at once.
        shares = torch.arange(1.0, _SECTIONS, dtype=low.dtype).view(-1, *[1] * each.ndim)
        for _ in range(_ROUNDS):
            width = width / _SECTIONS
            erfs = torch.erf((low + shares * width - centres) * slopes)
            low = low + width * (erfs.mean(1) < -level).float().sum(0)
        bounds = low + width / 2
        return mean + bounds[0], mean - bounds[1]


@prediction_for()
class PositivePrediction(RegressionPrediction):
    """An equal mixture of log-normals. `means` and `noise_stds` are each one's mean and std."""

    __slots__ = ()
    is_location_scale = False

    @property
    def of_logs(self) -> RegressionPrediction:
        """The prediction of the target's logarithm."""
        variances = (self.noise_stds / self.means).square().log1p()
        logs = RegressionPrediction(self.means.log() - variances / 2, variances.sqrt())
        return logs._with_extras(self._extras)

    def quantile(self, level: float) -> Tensor:
        return self.of_logs.quantile(level).exp()

    def with_means(self, means: Tensor) -> PositivePrediction:
        """A copy with other `means`, and with each std the same share of its mean."""
        return super().with_means(means).with_noise(self.noise_stds * (means / self.means))

    def _wider_noise(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        widest = self.noise_stds.maximum(MAX_RELATIVE_STD * self.means)
        noise = (self.noise_stds * factors).minimum(widest)
        return noise, (self.noise_stds / noise).square().where(noise > 0, 1)

    def _crps(self, target: Tensor) -> Tensor:
        centres, spreads = self.of_logs
        return lognormal_mixture_crps(centres, spreads, target)

    def _log_tail(self, point: Tensor) -> Tensor:
        return self.of_logs._log_tail(point.clamp_min(0).log())

    def _tail_bounds(self, log_tail: Tensor) -> Tensor:
        return self.of_logs._tail_bounds(log_tail).exp()

    def _cdf(self, point: Tensor) -> Tensor:
        return self.of_logs.cdf(point.clamp_min(0).log())

    def _log_density(self, point: Tensor) -> Tensor:
        logs = point.where(point > 0, 1).log()
        return (self.of_logs.log_prob(logs) - logs).where(point > 0, -math.inf)

    def _exportable_interval(self, level: float) -> tuple[Tensor, Tensor]:
        lower, upper = self.of_logs._exportable_interval(level)
        return lower.exp(), upper.exp()


class _NormalLikelihood(Likelihood[RegressionPrediction]):
    _distribution_type = Normal

    def check_target(self, output: Tensor, target: Tensor) -> None:
        require_real_targets(target)

    def combine(self, outputs: Iterable[Tensor]) -> RegressionPrediction:
        built_in = GaussianLikelihood, HeteroscedasticGaussianLikelihood
        if all(overrides(type(self), base, "distribution", "forward") for base in built_in):
            return super().combine(outputs)
        chunks = (RegressionPrediction(normal.loc, normal.scale) for normal in map(self, outputs))
        return RegressionPrediction.pool(chunks)


class GaussianLikelihood(_NormalLikelihood):
    """The likelihood of real targets, with Gaussian noise around outputs of the same shape.

    Args:
        noise_std: the noise's std: a number, a tensor of shape (outputs,), or one in the shape of
            all the targets, which then train as one batch. Without one it starts at 1, and must be
            trained before it predicts.
        learn_noise: whether the std is trained, from that start, or stays fixed.
    """

    log_noise_std: Tensor

    def __init__(self, noise_std: float | Tensor | None = None, learn_noise: bool = True) -> None:
        super().__init__()
        self._add_positive("log_noise_std", "noise_std", noise_std, learn_noise)

    @property
    def noise_std(self) -> Tensor:
        """The noise's current std."""
        return self.log_noise_std.exp()

    def distribution(self, output: Tensor) -> Normal:
        std = self._per_output("noise_std", self.noise_std, output)
        return Normal(output, std, validate_args=False)


class HeteroscedasticGaussianLikelihood(_NormalLikelihood):
    """The likelihood of real targets, with Gaussian noise that depends on the input.

    For targets of shape (examples, d), the output has 2d columns: d means, then d raw stds.

    Args:
        min_std: the std is `softplus(raw) + min_std`.
    """

    def __init__(self, min_std: float = 1e-6) -> None:
        super().__init__()
        require_positive("min_std", min_std)
        self.min_std = min_std

    def distribution(self, output: Tensor) -> Normal:
        if output.shape[-1] % 2:
            raise InputError(
                f"the output has {output.shape[-1]} columns; it needs two for each target, "
                "a mean and a std"
            )
        mean, raw_std = output.chunk(2, dim=-1)
        return Normal(mean, F.softplus(raw_std) + self.min_std, validate_args=False)
