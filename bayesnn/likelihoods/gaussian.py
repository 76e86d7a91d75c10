"""Real targets with Gaussian noise: the likelihoods, and their prediction."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn
from torch.distributions import Normal

from bayesnn import _torch
from bayesnn.errors import InputError, require_fraction, require_positive
from bayesnn.kernels.reference import gaussian_log_density
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.targets import matched_target


class RegressionPrediction(NamedTuple):
    """An equal mixture of Gaussians, one for each draw.

    Its properties and methods give one value for each target, in shape (examples, ...).

    Attributes:
        means: each draw's output, of shape (draws, examples, ...).
        noise_stds: each draw's noise, of the same shape.
    """

    means: Tensor
    noise_stds: Tensor

    @property
    def mean(self) -> Tensor:
        """The average of the draws' outputs."""
        return self.means.mean(0)

    @property
    def aleatoric(self) -> Tensor:
        """The variance of the noise."""
        return self.noise_stds.square().mean(0)

    @property
    def epistemic(self) -> Tensor:
        """The variance of the mean across draws."""
        return self.means.var(0, correction=0)

    @property
    def std(self) -> Tensor:
        """The std of the target, from the noise and the weights together."""
        return (self.aleatoric + self.epistemic).sqrt()

    def log_prob(self, target: Tensor) -> Tensor:
        """The log density of each target value."""
        log_densities = gaussian_log_density(self._residuals(target), self.noise_stds)
        return log_densities.logsumexp(0) - math.log(len(self.means))

    def cdf(self, target: Tensor) -> Tensor:
        """The probability of a value up to each target value."""
        return torch.special.ndtr(self._residuals(target) / self.noise_stds).mean(0)

    def quantile(self, level: float) -> Tensor:
        """The mixture's own quantile, not that of a Gaussian with its mean and std."""
        require_fraction("level", level)
        if level > 0.5:  # Floats resolve a lower tail far better than an upper one.
            return -RegressionPrediction(-self.means, self.noise_stds).quantile(1 - level)
        # It lies among the components' quantiles; each halving gains one bit.
        z = torch.special.ndtri(torch.tensor(level, dtype=torch.float64)).item()
        low, high = (self.means + z * self.noise_stds).aminmax(dim=0)
        for _ in range(round(-math.log2(torch.finfo(low.dtype).eps)) + 1):
            middle = (low + high) / 2
            is_below = self.cdf(middle) < level
            low, high = middle.where(is_below, low), high.where(is_below, middle)
        return (low + high) / 2

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The bounds of the central interval that holds `level` of the probability."""
        require_fraction("level", level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def _residuals(self, target: Tensor) -> Tensor:
        return matched_target(target, self.means.shape[1:]).to(self.means.device) - self.means


_torch.register_for_export(RegressionPrediction)


class _NormalLikelihood(Likelihood[RegressionPrediction]):
    def combine(self, outputs: Iterable[Tensor]) -> RegressionPrediction:
        normals = [self(output) for output in outputs]
        return RegressionPrediction(
            torch.cat([normal.loc for normal in normals]),
            torch.cat([normal.scale for normal in normals]),
        )


class GaussianLikelihood(_NormalLikelihood):
    """The likelihood of real targets, with Gaussian noise around outputs of the same shape.

    Args:
        noise_std: the noise's std: a number, or a tensor of shape (outputs,).
        learn_noise: whether that is only the start of a trained parameter.
    """

    log_noise_std: Tensor

    def __init__(self, noise_std: float | Tensor = 1.0, learn_noise: bool = True) -> None:
        super().__init__()
        require_positive("noise_std", noise_std)
        if isinstance(noise_std, Tensor):
            log_std = noise_std.detach().log()
        else:
            log_std = torch.tensor(math.log(noise_std))
        if learn_noise:
            self.log_noise_std = nn.Parameter(log_std)
        else:
            self.register_buffer("log_noise_std", log_std)

    @property
    def noise_std(self) -> Tensor:
        """The noise's current std."""
        return self.log_noise_std.exp()

    def distribution(self, output: Tensor) -> Normal:
        std = self.noise_std.to(output.device)
        if std.numel() > 1 and output.shape[-std.ndim :] != std.shape:
            raise InputError(
                f"noise_std has shape {tuple(std.shape)}, but the output {tuple(output.shape)}; "
                "give one std, or one for each output"
            )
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
