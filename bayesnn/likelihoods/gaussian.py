"""Real targets with Gaussian noise: the likelihoods, and their prediction."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import NormalDist
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.distributions import Normal

from bayesnn import _torch
from bayesnn.errors import InputError, overrides, require_fraction, require_positive
from bayesnn.kernels.reference import gaussian_log_density
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.numeric import NumericPrediction, bisect, stacked
from bayesnn.likelihoods.targets import (
    require_real_targets,
)


class _Fields(NamedTuple):
    means: Tensor
    noise_stds: Tensor


class RegressionPrediction(_Fields, NumericPrediction):
    """An equal mixture of Gaussians, one for each draw.

    Its properties and methods give one value for each target, in shape (examples, ...).

    Attributes:
        means: each draw's output, of shape (draws, examples, ...).
        noise_stds: each draw's noise, of the same shape.
    """

    __slots__ = ()

    @classmethod
    def of(cls, distribution: Normal) -> RegressionPrediction:
        return cls(distribution.loc, distribution.scale)

    @property
    def aleatoric(self) -> Tensor:
        """The variance of the noise."""
        return self.noise_stds.square().mean(0)

    def quantile(self, level: float) -> Tensor:
        """The mixture's own quantile, not that of a Gaussian with its mean and std."""
        require_fraction("level", level)
        if level > 0.5:  # Floats resolve a lower tail far better than an upper one.
            return -RegressionPrediction(-self.means, self.noise_stds).quantile(1 - level)
        with torch.no_grad():  # The quantile lies among the components' own.
            own = self.means + NormalDist().inv_cdf(level) * self.noise_stds
            point = bisect(lambda x: self._cdf(x) < level, own.amin(0), own.amax(0)).detach()
        # Bisection has no useful gradient. Newton steps from the root leave its value as it is,
        # and give it the root's derivatives: two steps, up to the third.
        reached = self._cdf(point).detach()
        for _ in range(2):
            density = self._log_density(point).exp().clamp_min(torch.finfo(point.dtype).tiny)
            point = point - (self._cdf(point) - reached) / density
        return point

    def _each_cdf(self, point: Tensor, *fields: Tensor) -> Tensor:
        means, stds = fields
        return torch.special.ndtr((point - means) / stds)

    def _each_log_density(self, point: Tensor, *fields: Tensor) -> Tensor:
        means, stds = fields
        return gaussian_log_density(point - means, stds)


_torch.register_for_export(RegressionPrediction)


class _NormalLikelihood(Likelihood[RegressionPrediction]):
    def check_target(self, output: Tensor, target: Tensor) -> None:
        require_real_targets(target)

    def combine(self, outputs: Iterable[Tensor]) -> RegressionPrediction:
        own = GaussianLikelihood, HeteroscedasticGaussianLikelihood
        if all(overrides(type(self), kind, "distribution", "forward") for kind in own):
            return stacked(map(RegressionPrediction.of, self._each_draw(outputs, Normal)))
        pairs = [(normal.loc, normal.scale) for normal in map(self, outputs)]
        return RegressionPrediction(*(torch.cat(field) for field in zip(*pairs, strict=True)))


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
