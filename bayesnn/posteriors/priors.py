"""Priors over the weights, and the table of closed-form KLs."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal, Transform, constraints

from bayesnn import _torch, kernels
from bayesnn.errors import (
    InputError,
    overrides,
    require_fraction,
    require_non_negative,
    require_positive,
    shown,
)
from bayesnn.kernels import reference
from bayesnn.kernels.reference import at_least_float32
from bayesnn.kernels.sharding import gathered, matched
from bayesnn.posteriors.slot import HoldSlot, watched

FROM_DATA = "from_data"

ClosedForm = Callable[[Any, Any], Tensor]
_Function = TypeVar("_Function", bound=ClosedForm)

# A subclass that overrides any of these is another distribution.
_DEFINING = ("log_prob", "energy", "variance", "draw", "noise", "entropy")
_CLOSED_FORMS: dict[tuple[type, type], ClosedForm] = {}


def register_kl(posterior_type: type, prior_type: type) -> Callable[[_Function], _Function]:
    """Register the exact KL of a pair of types. A pair without one gets an unbiased estimate.

    Args:
        posterior_type: a subclass of `Posterior`.
        prior_type: a subclass of `Prior`.

    Returns:
        A decorator for a function of `(posterior, prior)` that gives KL(posterior ‖ prior) as a
        scalar in nats. It also serves subclasses that leave the distribution as it is.
    """

    def register(function: _Function) -> _Function:
        _CLOSED_FORMS[posterior_type, prior_type] = function
        return function

    return register


def closed_form(posterior_type: type, prior_type: type) -> ClosedForm | None:
    """The function that is registered for the nearest bases of the two types, if any."""
    for posterior_base in _bases_with_same_density(posterior_type):
        for prior_base in _bases_with_same_density(prior_type):
            if (posterior_base, prior_base) in _CLOSED_FORMS:
                return _CLOSED_FORMS[posterior_base, prior_base]
    return None


def _bases_with_same_density(kind: type) -> list[type]:
    """The bases whose formulas hold for `kind`: it has not changed their distribution."""
    bases = [base for base in kind.__mro__ if hasattr(base, "log_prob")]
    # The last is `Posterior` or `Prior`, and a formula for one of those holds for any density.
    return [base for base in bases if base is bases[-1] or not overrides(kind, base, *_DEFINING)]


class RandomWeights(Protocol):
    """All that a prior needs of a posterior."""

    fixed_row: int | None
    slot: HoldSlot

    @property
    def mean(self) -> Tensor: ...
    @property
    def num_weights(self) -> int: ...
    def variance(self, dtype: torch.dtype) -> Tensor: ...
    def draw_for_kl(self) -> Tensor: ...
    def entropy(self) -> Tensor: ...
    def sum(self, per_weight: Tensor) -> Tensor: ...


class Prior(nn.Module):
    """A distribution p(w) over one weight tensor.

    A subclass defines `log_prob`, and gets an unbiased estimate of the KL from it.

    Args:
        **constants: its parameters. They become buffers, so they are saved with the model.
    """

    # A subclass that overrides `kl` says here whether the result is exact for a Gaussian.
    has_exact_kl: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "kl" in vars(cls):
            cls.has_exact_kl = vars(cls).get("has_exact_kl", False)

    def __init__(self, **constants: float | Tensor) -> None:
        super().__init__()
        self._numbers = {k: float(v) for k, v in constants.items() if not isinstance(v, Tensor)}
        for name, value in constants.items():
            if not isinstance(value, Tensor):
                value = torch.tensor(float(value), device="cpu")
            buffer = value.detach().clone()
            self.register_buffer(name, buffer if buffer.is_floating_point() else buffer.float())

    def log_prob(self, weight: Tensor) -> Tensor:
        """The log density of each weight, in the shape of `weight`."""
        raise NotImplementedError

    def kl(self, posterior: RandomWeights) -> Tensor:
        """KL(posterior ‖ self): the pair's closed form, or one draw's energy minus the entropy."""
        exact = closed_form(type(posterior), type(self))
        if exact is not None:
            kl = exact(posterior, self)
        else:
            kl = self.energy(posterior, posterior.draw_for_kl()) - posterior.entropy()
        return watched(kl, [posterior.slot])

    def energy(self, posterior: RandomWeights, weight: Tensor) -> Tensor:
        """-log p(weight), summed over the weights that `posterior` makes random."""
        return -posterior.sum(self.log_prob(gathered(weight)))

    def for_weights(self, weights: Tensor) -> Prior:
        """A private copy of this prior for one tensor, on its device."""
        precision = at_least_float32(weights.dtype)
        return copy.deepcopy(self).to(weights.device, precision)

    @property
    def is_from_data(self) -> bool:
        """Whether it was made from trained weights. `certify` then needs their training data."""
        return hasattr(self, FROM_DATA)

    def mark_as_from_data(self) -> None:
        """Set `is_from_data`. The mark is a buffer, so it is saved with the prior."""
        device = next((buffer.device for buffer in self.buffers()), None)
        self.register_buffer(FROM_DATA, torch.tensor(True, device=device))

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={'<tensor>' if value.ndim or value.is_meta else format(value.item(), 'g')}"
            for name, value in self.named_buffers(recurse=False)
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Prior:
        # Constants given as numbers survive `to_empty`, and gain digits in `double`.
        intact = {
            name: number
            for name, number in self._numbers.items()
            if not (buffer := self.get_buffer(name)).ndim and (buffer.is_meta or buffer == number)
        }
        super()._apply(fn, recurse)
        for name, number in intact.items():
            self.get_buffer(name).fill_(number)
        return self


class GaussianPrior(Prior):
    """N(mean, std²), independently for each weight.

    Args:
        mean: a number, or a tensor that broadcasts to the weights.
        std: likewise.
    """

    has_exact_kl = True
    mean: Tensor
    std: Tensor

    def __init__(self, mean: float | Tensor = 0.0, std: float | Tensor = 1.0) -> None:
        require_positive("the prior's std", std)
        if isinstance(mean, Tensor):
            is_finite = mean.is_meta or bool(mean.isfinite().all())
        else:
            is_finite = math.isfinite(mean)
        if not is_finite:
            raise InputError("the prior's mean must be finite")
        super().__init__(mean=mean, std=std)

    def log_prob(self, weight: Tensor) -> Tensor:
        return reference.gaussian_log_density(weight - self.mean, self.std)

    def for_weights(self, weights: Tensor) -> Prior:
        for constant in self.mean, self.std:
            _require_broadcast(constant.shape, weights)
        return super().for_weights(weights)


class CenteredPrior(Prior):
    """N(w₀, std²), where w₀ is each weight's value when it becomes Bayesian, such as pretrained.

    Args:
        std: how far from w₀ a weight is expected to move.
    """

    def __init__(self, std: float = 0.1) -> None:
        require_positive("the prior's std", std)
        super().__init__(std=std)

    def for_weights(self, weights: Tensor) -> Prior:
        if overrides(type(self), CenteredPrior, "log_prob", "energy", "kl"):
            raise InputError(
                "a CenteredPrior becomes a GaussianPrior, which would ignore "
                f"{type(self).__name__}'s own methods; subclass Prior instead"
            )
        if weights.is_meta:
            raise InputError("CenteredPrior needs the weights' values; load them, then convert")
        return GaussianPrior(weights, self._numbers["std"]).for_weights(weights)


class ScaleMixturePrior(Prior):
    """pi N(0, std1²) + (1 - pi) N(0, std2²), from Blundell et al. 2015. Its KL is sampled.

    Args:
        pi: the weight of the first component, from 0 to 1.
        std1: the first component's std.
        std2: the second component's std.
    """

    pi: Tensor
    std1: Tensor
    std2: Tensor

    def __init__(self, pi: float, std1: float, std2: float) -> None:
        if pi not in (0, 1):
            require_fraction("pi", pi)
        require_positive("std1", std1)
        require_positive("std2", std2)
        super().__init__(pi=float(pi), std1=float(std1), std2=float(std2))

    def log_prob(self, weight: Tensor) -> Tensor:
        return -reference.mixture_energy(weight, *self._constants(weight))

    def energy(self, posterior: RandomWeights, weight: Tensor) -> Tensor:
        if posterior.fixed_row is not None or overrides(type(self), ScaleMixturePrior, "log_prob"):
            return super().energy(posterior, weight)
        return gathered(kernels.mixture_energy(weight, *self._constants(weight)))

    def _constants(self, like: Tensor) -> list[Tensor]:
        return [matched(c, like) for c in (self.pi, self.std1, self.std2)]


class LearnedPrior(Prior):
    """N(0, s²), with each tensor's s at its ELBO optimum among those of at least `min_std`.

    Above that floor, s² is the average of mean² + std². With no floor, s starts as small as the
    initial weights, and pulls them and itself to zero before the data has moved them.

    Args:
        min_std: the least s. Lower it only for a small network, or with a beta well below 1.
    """

    has_exact_kl = True
    min_std = 0.0  # For a pickle from before there was a floor.

    def __init__(self, min_std: float = 0.5) -> None:
        require_non_negative("min_std", min_std)
        super().__init__()
        self.min_std = float(min_std)

    def second_moment(self, posterior: RandomWeights) -> Tensor:
        """The average of mean² + std², as a scalar."""
        dtype = at_least_float32(posterior.mean.dtype)
        second_moments = posterior.mean.to(dtype).square() + posterior.variance(dtype)
        return posterior.sum(second_moments) / max(posterior.num_weights, 1)

    def variance(self, posterior: RandomWeights) -> Tensor:
        """The s² that is best for `posterior`."""
        return self.second_moment(posterior).clamp_min(self.min_std**2)

    def effective_log_std(self, second_moment: Tensor) -> Tensor:
        """log s + (second_moment / s² - 1) / 2, which is log s itself above the floor.

        A Gaussian weight's KL is, on average over its tensor, this minus its own log std.
        """
        log_std, floor = 0.5 * second_moment.log(), self.min_std
        if not floor:
            return log_std
        ratio = second_moment / floor**2
        return log_std.where(ratio > 1, math.log(floor) + (ratio - 1) / 2)

    def extra_repr(self) -> str:
        return f"min_std={self.min_std:g}"

    def energy(self, posterior: RandomWeights, weight: Tensor) -> Tensor:
        if overrides(type(self), LearnedPrior, "log_prob"):
            return super().energy(posterior, weight)
        std = self.variance(posterior).sqrt()
        return -posterior.sum(reference.gaussian_log_density(gathered(weight), std))


class RelevancePrior(LearnedPrior):
    """A `LearnedPrior` for a dense layer's weights, with an s for each of its inputs.

    This is automatic relevance determination (MacKay 1994). An input that does not repay its
    weights' KL falls to `min_std`, and so drops out.
    """

    def second_moment(self, posterior: RandomWeights) -> Tensor:
        """The average of mean² + std² over the outputs, of shape (..., 1, inputs)."""
        dtype = at_least_float32(posterior.mean.dtype)
        return (posterior.mean.to(dtype).square() + posterior.variance(dtype)).mean(-2, True)


class DistributionPrior(Prior):
    """A `torch.distributions` object as a prior. Its tensors become buffers."""

    def __init__(self, distribution: Distribution) -> None:
        try:
            support = distribution.support
        except (AttributeError, NotImplementedError):
            support = constraints.real
        while hasattr(support, "base_constraint"):
            support = support.base_constraint  # type: ignore[union-attr]
        if support is not constraints.real:
            raise InputError(
                f"the prior {distribution} is zero for some real weights, so its KL from a "
                "Gaussian is infinite; use a distribution over all real numbers"
            )
        constants: dict[str, Tensor] = {}
        template = _with_tensors(distribution, lambda k, v: constants.setdefault(k, v.detach()))
        super().__init__(**constants)
        self._template = template

    def for_weights(self, weights: Tensor) -> Prior:
        shapes = (getattr(self._template, name, ()) for name in ("batch_shape", "event_shape"))
        _require_broadcast(sum(map(tuple, shapes), ()), weights)
        return super().for_weights(weights)

    def log_prob(self, weight: Tensor) -> Tensor:
        return _with_tensors(self._template, lambda name, _: self.get_buffer(name)).log_prob(weight)

    def extra_repr(self) -> str:
        return f"{type(self._template).__name__}, {super().extra_repr()}"


def _require_broadcast(shape: tuple[int, ...], weights: Tensor) -> None:
    sizes = zip(reversed(shape), reversed(weights.shape), strict=False)
    if len(shape) > weights.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise InputError(
            f"a prior of shape {tuple(shape)} does not broadcast to weights of shape "
            f"{tuple(weights.shape)}; give each tensor its own prior (a layer takes bias_prior)"
        )


def _with_tensors(value: Any, replace: Callable[[str, Tensor], Tensor], name: str = "p") -> Any:
    """A copy of a distribution in which `replace` supplies each tensor, however deeply nested."""
    if isinstance(value, Tensor):
        return replace(name, value)
    if isinstance(value, list):
        return [_with_tensors(item, replace, f"{name}_{i}") for i, item in enumerate(value)]
    if not isinstance(value, Distribution | Transform):
        return value
    clone = object.__new__(type(value))
    for key, item in vars(value).items():
        setattr(clone, key, _with_tensors(item, replace, f"{name}_{key}"))
    if isinstance(clone, Distribution):
        _torch.skip_validation(clone)
    return clone


PriorLike = Prior | Distribution | None


def as_prior(prior: PriorLike) -> Prior:
    """The `Prior` that a layer's `prior` argument stands for."""
    if prior is None:
        return GaussianPrior()
    if isinstance(prior, Prior):
        return prior
    if type(prior) is Normal:
        return GaussianPrior(prior.loc, prior.scale)
    if hasattr(prior, "log_prob") and not isinstance(prior, type):
        return DistributionPrior(prior)
    raise InputError(
        f"prior must be an object such as GaussianPrior(std=0.1) or torch.distributions."
        f"Laplace(0.0, 0.1), got {shown(prior)}"
    )
