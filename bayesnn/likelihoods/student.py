"""Real targets with heavy-tailed noise: the likelihood, and its prediction."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import StudentT

from bayesnn import _torch
from bayesnn.devices import has_float64, in_float64
from bayesnn.errors import require_fraction
from bayesnn.kernels.reference import LOG_SQRT_2PI
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.prediction import NumericPrediction, prediction_for
from bayesnn.likelihoods.special import bisect, incomplete_beta, stirling_error
from bayesnn.likelihoods.targets import require_real_targets

_MAX_STEPS, _TOLERANCE = 200, 1e-9


class _Fields(NamedTuple):
    means: Tensor
    scales: Tensor
    dfs: Tensor


@prediction_for(StudentT)
class StudentTPrediction(_Fields, NumericPrediction):
    """An equal mixture of Student's t distributions, one for each draw.

    It has `RegressionPrediction`'s properties and methods. With at most 2 degrees of freedom `std`
    is infinite, and with at most 1 `mean` is only the centre.

    Attributes:
        means: each draw's centre, of shape (draws, examples, ...).
        scales: each draw's scale, of the same shape.
        dfs: each draw's degrees of freedom, of the same shape.
    """

    __slots__ = ()

    @torch.no_grad()
    def quantile(self, level: float) -> Tensor:
        require_fraction("level", level)
        if level > 0.5:  # Floats resolve a lower tail far better than an upper one.
            return self._at_least_zero(-self._replace(means=-self.means).quantile(1 - level))
        if self.means.dtype != torch.float64:
            return self.map(in_float64).quantile(level).to(self.means)
        return self._at_least_zero(self._solve(level))

    def _solve(self, level: float) -> Tensor:
        """Newton's method, as the cdf is slow. It bisects where a step leaves the bracket."""
        dfs, indices = self.dfs.expand_as(self.means).unique(return_inverse=True)
        each = self.means + self.scales * _standard_quantile(dfs, level)[indices]
        (low, high), point = each.aminmax(dim=0), each.mean(0)
        for _ in range(_MAX_STEPS):
            gap = self._cdf(point) - level
            low, high = point.where(gap < 0, low), high.where(gap < 0, point)
            is_open = (gap.abs() > _TOLERANCE * level) & (high > torch.nextafter(low, high))
            if not is_open.any():
                break
            step = point - gap / self._log_density(point).exp()
            step = step.where((low < step) & (step < high), (low + high) / 2)
            point = step.where(is_open, point)
        return point

    @staticmethod
    def _parameters_of(distribution: StudentT) -> tuple[Tensor, ...]:
        return distribution.loc, distribution.scale, distribution.df

    @staticmethod
    def _component_cdf(point: Tensor, means: Tensor, scales: Tensor, dfs: Tensor) -> Tensor:
        return _standard_cdf((point - means) / scales, dfs)

    @staticmethod
    def _component_log_density(point: Tensor, means: Tensor, scales: Tensor, dfs: Tensor) -> Tensor:
        tail = (dfs + 1) / 2 * (((point - means) / scales).square() / dfs).log1p()
        return _log_peak(dfs) - scales.log() - tail

    @staticmethod
    def _component_sample(means: Tensor, scales: Tensor, dfs: Tensor) -> Tensor:
        return StudentT(dfs, means, scales).sample()

    @staticmethod
    def _component_variance(means: Tensor, scales: Tensor, dfs: Tensor) -> Tensor:
        return scales.square() * dfs / (dfs - 2).clamp_min(0)


class StudentTLikelihood(Likelihood[StudentTPrediction]):
    """The likelihood of real targets with outliers: Student's t noise around the outputs.

    Args:
        df: the degrees of freedom. The fewer, the heavier the tails.
        scale: the noise's scale: a number, or a tensor of shape (outputs,). Without one it starts
            at 1, and must be trained before it predicts.
        learn_scale: whether the scale is trained, from that start, or stays fixed.
        learn_df: likewise. A learnt one stays above 2, so that the noise has a std.
    """

    _distribution_type = StudentT
    log_scale: Tensor
    least_df: Tensor
    log_spare_df: Tensor

    def __init__(
        self,
        df: float = 4.0,
        scale: float | Tensor | None = None,
        *,
        learn_scale: bool = True,
        learn_df: bool = False,
    ) -> None:
        super().__init__()
        self.register_buffer("least_df", torch.tensor(2.0 if learn_df else 0.0))
        self._add_positive("log_scale", "scale", scale, learn_scale)
        name, spare = ("df - 2", df - 2) if learn_df else ("df", df)
        self._add_positive("log_spare_df", name, spare, learn_df)

    @property
    def scale(self) -> Tensor:
        """The noise's current scale."""
        return self.log_scale.exp()

    @property
    def df(self) -> Tensor:
        """The current degrees of freedom."""
        return self.least_df + self.log_spare_df.exp()

    def distribution(self, output: Tensor) -> StudentT:
        scale = self._per_output("scale", self.scale, output)
        return _torch.student_t(self.df.to(output.device), output, scale)

    def check_target(self, output: Tensor, target: Tensor) -> None:
        require_real_targets(target)

    def _score(self, distribution: Any, target: Tensor) -> Tensor:
        if type(distribution) is not StudentT:
            return super()._score(distribution, target)
        fields = StudentTPrediction._parameters_of(distribution)
        return StudentTPrediction._component_log_density(target, *fields)


def _log_peak(dfs: Tensor) -> Tensor:
    """The standard log density at 0. At a large df its two log-gammas nearly cancel."""
    if has_float64(dfs.device):
        half = dfs.double() / 2
        return ((half + 0.5).lgamma() - half.lgamma() - (2 * math.pi * half).log() / 2).to(dfs)
    errors = stirling_error((dfs + 1) / 2) - stirling_error(dfs / 2)
    return (dfs * dfs.reciprocal().log1p() - 1) / 2 + errors - LOG_SQRT_2PI


def _standard_cdf(points: Tensor, dfs: Tensor) -> Tensor:
    z, dfs = in_float64(points), in_float64(dfs)
    tail = incomplete_beta(dfs / 2, z.new_tensor(0.5), dfs / z.square()) / 2
    return tail.where(z < 0, 1 - tail).to(points)


def _standard_quantile(dfs: Tensor, level: float) -> Tensor:
    """The quantile at a level up to a half, by bisection over the logarithm of its size."""
    reach = torch.full_like(dfs, math.log(1e150))
    return -bisect(lambda log: _standard_cdf(-log.exp(), dfs) > level, -reach, reach).exp()
