"""Gaussians whose weights are correlated: each is independent along fixed orthonormal axes."""

import math
from abc import abstractmethod

import torch
from torch import Tensor, nn

from bayesnn import kernels
from bayesnn.kernels.reference import LOG_SQRT_2PI, at_least_float32, gaussian_log_density
from bayesnn.posteriors.base import Posterior
from bayesnn.posteriors.gaussian import DEFAULT_INIT_STD
from bayesnn.posteriors.priors import GaussianPrior, LearnedPrior, PriorLike, register_kl

# A longer side of a Kronecker product is not rotated, as its axes would take too much memory.
MAX_AXES = 4096


class CorrelatedPosterior(Posterior):
    """The axes are buffers. Training moves `mean`, and `log_std` along each axis."""

    log_std: nn.Parameter
    # Whether its draws suit only the model's linearisation, and not the network itself.
    is_linearized = False

    @abstractmethod
    def total_variance(self) -> Tensor:
        """The trace of the covariance."""

    @abstractmethod
    def set_stds(self, along_axes: Tensor, elsewhere: float) -> None:
        """Set the std along each axis, and in every direction that the axes leave out."""

    @property
    def std(self) -> Tensor:
        return self.variance(at_least_float32(self.log_std.dtype)).sqrt()

    def draw(self, noise: Tensor | None = None) -> Tensor:
        """Noise may have leading dimensions, for as many draws."""
        noise = self.noise() if noise is None else noise
        return self.mean + self._offset(noise.to(self.log_std)).to(self.mean.dtype)

    def draws(self, count: int) -> Tensor:
        return self.draw(self.noise(count))

    def entropy(self) -> Tensor:
        return self._log_volume() + self.num_weights * (0.5 + LOG_SQRT_2PI)

    @abstractmethod
    def _offset(self, noise: Tensor) -> Tensor: ...

    def _log_volume(self) -> Tensor:
        """Half the log determinant of the covariance."""
        return _precise(self.log_std).sum()

    def _new_log_std(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(_precise(self.mean).new_full(shape, math.log(DEFAULT_INIT_STD)))

    def _new_axes(self, length: int, count: int) -> Tensor:
        return torch.eye(length, count, dtype=self.log_std.dtype, device=self.mean.device)


class FullPosterior(CorrelatedPosterior):
    """Any covariance, as a std along each of `rank` axes and one for all other directions.

    Args:
        mean: the initial means, of any shape.
        prior: as for `Posterior`.
        rank: how many axes there are; by default, as many as weights.
    """

    axes: Tensor

    def __init__(self, mean: Tensor, *, prior: PriorLike = None, rank: int | None = None) -> None:
        super().__init__(mean, prior=prior)
        rank = mean.numel() if rank is None else rank
        self.log_std = self._new_log_std(rank)
        self.num_others = mean.numel() - rank
        self.log_other_std = self._new_log_std() if self.num_others else None
        self.register_buffer("axes", self._new_axes(mean.numel(), rank))

    def variance(self, dtype: torch.dtype) -> Tensor:
        shares = self.axes.to(dtype).square()
        variance = shares @ (2 * self.log_std.to(dtype)).exp()
        if self.log_other_std is not None:
            other_share = (1 - shares.sum(1)).clamp_min(0)
            variance = variance + other_share * (2 * self.log_other_std.to(dtype)).exp()
        return variance.view(self.mean.shape)

    def total_variance(self) -> Tensor:
        total = (2 * _precise(self.log_std)).exp().sum()
        if self.log_other_std is None:
            return total
        return total + self.num_others * (2 * _precise(self.log_other_std)).exp()

    def log_prob(self, weight: Tensor) -> Tensor:
        offset, axes = _precise(weight - self.mean).flatten(), _precise(self.axes)
        along = offset @ axes
        squares = (along / _precise(self.log_std).exp()).square().sum()
        if self.log_other_std is not None:
            squares = squares + ((offset - axes @ along) / self.log_other_std.exp()).square().sum()
        return -squares / 2 - self._log_volume() - self.num_weights * LOG_SQRT_2PI

    @torch.no_grad()
    def set_stds(self, along_axes: Tensor, elsewhere: float) -> None:
        self.log_std.copy_(along_axes.log())
        if self.log_other_std is not None:
            self.log_other_std.fill_(math.log(elsewhere))

    def _offset(self, noise: Tensor) -> Tensor:
        flat, std = noise.flatten(-self.mean.ndim), self.log_std.exp()
        if self.log_other_std is None:
            return ((flat * std) @ self.axes.T).view(noise.shape)
        other_std = self.log_other_std.exp()
        along = (flat @ self.axes) * (std - other_std)
        return (flat * other_std + along @ self.axes.T).view(noise.shape)

    def _log_volume(self) -> Tensor:
        others = 0 if self.log_other_std is None else self.num_others * _precise(self.log_other_std)
        return super()._log_volume() + others


class KroneckerPosterior(CorrelatedPosterior):
    """A matrix of weights, whose axes are the products of one set for its outputs and one for its
    inputs: w = mean + output_axes @ (std * noise) @ input_axesᵀ.

    Args:
        mean: the initial means. All dimensions after the first count as inputs.
        prior: as for `Posterior`.
    """

    output_axes: Tensor | None
    input_axes: Tensor | None

    def __init__(self, mean: Tensor, *, prior: PriorLike = None) -> None:
        super().__init__(mean, prior=prior)
        self.log_std = self._new_log_std(len(mean), mean.numel() // len(mean))
        for name, size in zip(("output_axes", "input_axes"), self.log_std.shape, strict=True):
            self.register_buffer(name, self._new_axes(size, size) if size <= MAX_AXES else None)

    def variance(self, dtype: torch.dtype) -> Tensor:
        shares = [axes if axes is None else axes.to(dtype).square() for axes in self._axes()]
        return _rotated((2 * self.log_std.to(dtype)).exp(), *shares).view(self.mean.shape)

    def total_variance(self) -> Tensor:
        return (2 * _precise(self.log_std)).exp().sum()

    def log_prob(self, weight: Tensor) -> Tensor:
        inverses = [axes if axes is None else _precise(axes).T for axes in self._axes()]
        along = _rotated(_precise(weight - self.mean).reshape(self.log_std.shape), *inverses)
        return gaussian_log_density(along, _precise(self.log_std).exp()).sum()

    @torch.no_grad()
    def set_stds(self, along_axes: Tensor, elsewhere: float) -> None:
        self.log_std.copy_(along_axes.log())

    def offset_outputs(self, rows: Tensor, noise: Tensor) -> Tensor:
        """`rows @ self.offset(noise).T`. It rotates a few rows, in place of all the weights."""
        rotated = rows.to(self.log_std.dtype)
        rotated = rotated if self.input_axes is None else rotated @ self.input_axes
        along = kernels.linear(rotated, noise.to(self.log_std) * self.log_std.exp(), None)
        return along if self.output_axes is None else along @ self.output_axes.T

    def _offset(self, noise: Tensor) -> Tensor:
        along = noise.reshape(*noise.shape[: -self.mean.ndim], *self.log_std.shape)
        return _rotated(along * self.log_std.exp(), *self._axes()).reshape(noise.shape)

    def _axes(self) -> tuple[Tensor | None, Tensor | None]:
        return self.output_axes, self.input_axes


def _rotated(matrix: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    """left @ matrix @ rightᵀ, where None is the identity."""
    matrix = matrix if right is None else matrix @ right.T
    return matrix if left is None else left @ matrix


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(at_least_float32(tensor.dtype))


@register_kl(FullPosterior, GaussianPrior)
@register_kl(KroneckerPosterior, GaussianPrior)
def _kl_to_gaussian(posterior: CorrelatedPosterior, prior: GaussianPrior) -> Tensor:
    mean, std = _precise(posterior.mean), _precise(prior.std)
    if std.ndim:
        spread = (posterior.variance(mean.dtype) / std.square()).sum()
    else:
        spread = posterior.total_variance() / std.square()
    return spread / 2 - gaussian_log_density(mean - prior.mean, std).sum() - posterior.entropy()


@register_kl(FullPosterior, LearnedPrior)
@register_kl(KroneckerPosterior, LearnedPrior)
def _kl_to_learned(posterior: CorrelatedPosterior, prior: LearnedPrior) -> Tensor:
    count = posterior.num_weights
    variance = (_precise(posterior.mean).square().sum() + posterior.total_variance()) / count
    return count * (prior.effective_log_std(variance) + 0.5 + LOG_SQRT_2PI) - posterior.entropy()
