"""The mean-field Gaussian family, and its closed-form KLs."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn import kernels
from bayesnn.errors import InputError, overrides, require_positive
from bayesnn.kernels import reference
from bayesnn.kernels.dispatch import is_transformed, takes_fast_path
from bayesnn.kernels.divergence import GaussianTerm
from bayesnn.kernels.sharding import matched, sharded_like
from bayesnn.posteriors.base import Posterior
from bayesnn.posteriors.priors import (
    GaussianPrior,
    LearnedPrior,
    Prior,
    PriorLike,
    RelevancePrior,
    register_kl,
)

DEFAULT_INIT_STD = 0.01
# It is negligible beside any live weight, and still keeps the KL and the variance finite.
_PRUNED_STD = 1e-12


@dataclass(frozen=True)
class RelativeStd:
    """An initial std that follows each weight's size.

    Args:
        ratio: each std is `ratio * |weight|`.
        floor: the least std, for weights near zero.
    """

    ratio: float = 0.002
    floor: float = 1e-6

    def __post_init__(self) -> None:
        require_positive("ratio", self.ratio)
        require_positive("floor", self.floor)


InitStd = float | RelativeStd


class GaussianPosterior(Posterior):
    """q(w) = N(mean, std²), independently for each weight, with parameters `mean` and `log_std`.

    Args:
        mean: the initial means, of any shape. A `Parameter` is adopted; another tensor is copied.
        prior: a bayesnn prior or a `torch.distributions` object; N(0, 1) by default.
        init_std: the initial std.
        fixed_row: a row that stays at its mean and out of the KL, as an embedding's padding does.
    """

    is_diagonal_gaussian = has_fixed_rows = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # The shortcuts that `is_diagonal_gaussian` allows would bypass these methods.
        if overrides(cls, GaussianPosterior, "draw", "noise", "rsample"):
            cls.is_diagonal_gaussian = vars(cls).get("is_diagonal_gaussian", False)

    def __init__(
        self,
        mean: Tensor,
        *,
        prior: PriorLike = None,
        init_std: InitStd = DEFAULT_INIT_STD,
        fixed_row: int | None = None,
    ) -> None:
        if not isinstance(init_std, RelativeStd):
            require_positive("init_std", init_std)
        if overrides(type(self), GaussianPosterior, "std") and self.is_diagonal_gaussian:
            raise InputError(
                f"{type(self).__name__} overrides std, but its draws and its KL would go on using "
                "log_std; subclass Posterior instead"
            )
        if fixed_row is not None:
            if not mean.ndim or not -len(mean) <= fixed_row < len(mean):
                raise InputError(f"fixed_row {fixed_row} is no row of {tuple(mean.shape)} weights")
            fixed_row %= len(mean)
        super().__init__(mean, prior=prior)
        # In half precision, an optimiser's steps are too small to move a log std.
        precision = reference.at_least_float32(mean.dtype)
        self.log_std = nn.Parameter(torch.empty_like(mean, dtype=precision))
        self.init_std, self.fixed_row = init_std, fixed_row
        self.reset_std()

    @property
    def std(self) -> Tensor:
        return self.log_std.exp()

    def variance(self, dtype: torch.dtype) -> Tensor:
        return self._without_fixed_row((2 * self.log_std.to(dtype)).exp())

    def noise(self, *batch_shape: int) -> Tensor:
        like = self.log_std.expand(*batch_shape, *self.mean.shape) if batch_shape else self.log_std
        return kernels.standard_normal(like)

    def draw(self, noise: kernels.Noise | None = None) -> Tensor:
        """mean + std * noise, whatever is held. The noise is fresh by default."""
        if noise is None and not self.is_diagonal_gaussian:  # A subclass has its own noise.
            noise = self.noise()
        mean = self.mean
        if self.fixed_row is not None:
            return mean + self.offset(noise)
        return kernels.draw(mean, self.log_std, noise).to(mean.dtype)

    def offset(self, noise: kernels.Noise | None = None) -> Tensor:
        return self._without_fixed_row(kernels.draw(None, self.log_std, noise)).to(self.mean.dtype)

    def log_prob(self, weight: Tensor) -> Tensor:
        mean, log_std = self.precise_parameters()
        return self.sum(reference.gaussian_log_density(weight - mean, log_std.exp()))

    def entropy(self) -> Tensor:
        _, log_std = self.precise_parameters()
        return self.sum(log_std) + self.num_weights * (0.5 + reference.LOG_SQRT_2PI)

    def draws(self, count: int) -> Tensor:
        if not self.is_diagonal_gaussian:
            return super().draws(count)
        if count == 1:
            return self.draw().unsqueeze(0)
        noise = kernels.standard_normal(self.mean.expand(count, *self.mean.shape))
        std = self.offset(torch.ones_like(self.mean))
        # It reuses the noise where it can, as new memory of this size costs more than the sums.
        out = None if is_transformed() or torch.is_grad_enabled() else noise
        return torch.addcmul(self.mean, noise, std, out=out)

    def draw_for_kl(self) -> Tensor:
        if not self.is_diagonal_gaussian:
            return super().draw_for_kl()
        mean, log_std = self.precise_parameters()
        noise = None if self.hold is None else self.hold.noise
        noise = kernels.standard_normal(mean) if noise is None else noise
        return kernels.draw(mean, log_std, sharded_like(noise, mean))

    def kl_term(self, prior: GaussianPrior) -> GaussianTerm:
        """The tensors of which `kernels.gaussian_kl` computes the KL from `prior`."""
        mean, log_std = self.precise_parameters()
        return mean, log_std, matched(prior.mean, mean), matched(prior.std, mean)

    @torch.no_grad()
    def reset_std(self) -> None:
        self.std_is_set = not self.log_std.is_meta
        if isinstance(self.init_std, RelativeStd):
            std = self.precise_parameters()[0].abs() * self.init_std.ratio
            self.log_std.copy_(std.clamp_min(self.init_std.floor).log())
        else:
            self.log_std.fill_(math.log(self.init_std))

    def materialize(self, mean: Tensor) -> None:
        if not self.std_is_set:
            if self.mean.is_meta:
                self.to_empty(device=mean.device)
            self.mean.detach().copy_(mean)
            self.reset_std()

    def to_prior(self) -> Prior:
        mean, log_std = self.precise_parameters()
        return GaussianPrior(mean, log_std.exp())

    @torch.no_grad()
    def prune_(self, mask: Tensor) -> None:
        self.mean.masked_fill_(mask, 0)
        self.log_std.masked_fill_(mask, math.log(_PRUNED_STD))

    def precise_parameters(self) -> tuple[Tensor, Tensor]:
        """`mean` and `log_std` in at least float32: a KL overflows half precision."""
        mean, log_std = self.mean, self.log_std
        return (mean, log_std) if mean.dtype.itemsize >= 4 else (mean.float(), log_std.float())

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        self.std_is_set |= f"{prefix}log_std" in state_dict
        super()._load_from_state_dict(state_dict, prefix, *args)


@register_kl(GaussianPosterior, GaussianPrior)
def _kl_to_gaussian(posterior: GaussianPosterior, prior: GaussianPrior) -> Tensor:
    term = posterior.kl_term(prior)
    if posterior.fixed_row is None:
        return kernels.gaussian_kl(term)
    return posterior.sum(reference.gaussian_kl(*term))


@register_kl(GaussianPosterior, LearnedPrior)
def _kl_to_learned(posterior: GaussianPosterior, prior: LearnedPrior) -> Tensor:
    _, log_std = posterior.precise_parameters()
    prior_log_std = prior.effective_log_std(prior.second_moment(posterior))
    return posterior.sum(sharded_like(prior_log_std, log_std) - log_std)


@register_kl(GaussianPosterior, RelevancePrior)
def _kl_to_relevance(posterior: GaussianPosterior, prior: RelevancePrior) -> Tensor:
    if not takes_fast_path(posterior.mean, posterior.log_std):
        return _kl_to_learned(posterior, prior)
    return kernels.relevance_kl(*posterior.precise_parameters(), prior.min_std)
