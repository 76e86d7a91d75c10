"""Real targets with Gaussian noise: the likelihoods, and their prediction."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn
from torch.distributions import Normal

from bayesnn import _torch
from bayesnn.errors import InputError, overrides, require_fraction, require_positive
from bayesnn.kernels.reference import gaussian_log_density
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.targets import (
    as_target,
    can_read,
    matched_target,
    require_present,
    require_real_targets,
)
from bayesnn.sampling.calls import from_arrays

_VALUES_AT_ONCE = 2**20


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
        target = as_target(target, self.means)
        if can_read(target):
            require_real_targets(target)
        return self._log_density(self._matched(target))

    def cdf(self, target: Tensor) -> Tensor:
        """The probability of a value up to each target value."""
        target = as_target(target, self.means)
        if can_read(target):
            require_present(target)
        return self._cdf(self._matched(target))

    def quantile(self, level: float) -> Tensor:
        """The mixture's own quantile, not that of a Gaussian with its mean and std."""
        require_fraction("level", level)
        if level > 0.5:  # Floats resolve a lower tail far better than an upper one.
            return -RegressionPrediction(-self.means, self.noise_stds).quantile(1 - level)
        with torch.no_grad():
            point = self._bisect(level).detach()
        # Bisection has no useful gradient. Newton steps from the root leave its value as it is,
        # and give it the root's derivatives: two steps, up to the third.
        reached = self._cdf(point).detach()
        for _ in range(2):
            density = self._log_density(point).exp().clamp_min(torch.finfo(point.dtype).tiny)
            point = point - (self._cdf(point) - reached) / density
        return point

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The bounds of the central interval that holds `level` of the probability."""
        require_fraction("level", level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def _matched(self, target: Tensor) -> Tensor:
        return matched_target(target, self.means.shape[1:]).to(self.means.device)

    def _bisect(self, level: float) -> Tensor:
        # The quantile lies among the components' own; each halving gains one bit.
        z = torch.special.ndtri(torch.tensor(level, dtype=torch.float64)).item()
        low, high = (self.means + z * self.noise_stds).aminmax(dim=0)
        for _ in range(round(-math.log2(torch.finfo(low.dtype).eps)) + 1):
            middle = (low + high) / 2
            is_below = self._cdf(middle) < level
            low, high = middle.where(is_below, low), high.where(is_below, middle)
        return (low + high) / 2

    def _cdf(self, point: Tensor) -> Tensor:
        parts = (torch.special.ndtr((point - m) / s).sum(0) for m, s in self._few_draws_at_a_time())
        return functools.reduce(torch.add, parts) / len(self.means)

    def _log_density(self, point: Tensor) -> Tensor:
        draws = self._few_draws_at_a_time()
        parts = (gaussian_log_density(point - m, s).logsumexp(0) for m, s in draws)
        return functools.reduce(torch.logaddexp, parts) - math.log(len(self.means))

    def _few_draws_at_a_time(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Slices for running sums, whose temporaries do not grow with the number of draws."""
        size = len(self.means)
        if not torch.compiler.is_compiling():
            size = max(1, _VALUES_AT_ONCE // max(self.means[0].numel(), 1))
        stds = self.noise_stds.expand_as(self.means)
        return zip(self.means.split(size), stds.split(size), strict=True)


_torch.register_for_export(RegressionPrediction)


class _NormalLikelihood(Likelihood[RegressionPrediction]):
    def check_target(self, output: Tensor, target: Tensor) -> None:
        require_real_targets(target)

    def combine(self, outputs: Iterable[Tensor]) -> RegressionPrediction:
        own = GaussianLikelihood, HeteroscedasticGaussianLikelihood
        if all(overrides(type(self), kind, "distribution", "forward") for kind in own):
            pairs = [(n.loc[None], n.scale[None]) for n in self._each_draw(outputs, Normal)]
        else:
            pairs = [(normal.loc, normal.scale) for normal in map(self, outputs)]
        return RegressionPrediction(*(torch.cat(field) for field in zip(*pairs, strict=True)))


class GaussianLikelihood(_NormalLikelihood):
    """The likelihood of real targets, with Gaussian noise around outputs of the same shape.

    Args:
        noise_std: the noise's std: a number, a tensor of shape (outputs,), or one in the shape of
            all the targets, which then train as one batch.
        learn_noise: whether the std is trained, from that start, or stays fixed.
    """

    log_noise_std: Tensor

    def __init__(self, noise_std: float | Tensor = 1.0, learn_noise: bool = True) -> None:
        super().__init__()
        if getattr(noise_std, "ndim", 0):
            noise_std = from_arrays(noise_std, torch.get_default_dtype())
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
