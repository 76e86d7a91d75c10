"""The base class of every posterior."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from bayesnn import _torch, kernels
from bayesnn.errors import InputError, overrides
from bayesnn.huggingface import detect
from bayesnn.kernels.sharding import gathered, sharded_like
from bayesnn.posteriors.priors import (
    FROM_DATA,
    CenteredPrior,
    GaussianPrior,
    Prior,
    PriorLike,
    as_prior,
    closed_form,
)
from bayesnn.posteriors.slot import Hold, HoldSlot, watched
from bayesnn.posteriors.trained_with import TrainedWith, decode, encode, merged


class Posterior(nn.Module, ABC):
    """A distribution q(w) over one weight tensor, with its prior.

    A family defines `std`, `draw`, `log_prob` and `entropy`, and `noise` if a draw takes other
    than one standard normal per weight. `register_kl` gives it an exact KL. Weights, stds and
    draws all have the shape of `mean`; densities, entropies and KLs are scalars in nats.

    Args:
        mean: the initial means. A `Parameter` is adopted; any other tensor is copied.
        prior: a bayesnn prior or a `torch.distributions` object; N(0, 1) by default.
    """

    prior: Prior
    # Only independent Gaussian weights can use the "local" and "flipout" estimators.
    is_diagonal_gaussian: ClassVar[bool] = False
    # A row that stays at its mean and out of the KL, as an embedding's padding does.
    fixed_row: int | None = None
    # Whether the family's draws and densities honour `fixed_row`.
    has_fixed_rows: ClassVar[bool] = False
    # Whether its layer applies held noise to the outputs, which costs less than making weights.
    is_drawn_on_outputs = False
    likelihood_kind: Tensor

    def __init__(self, mean: Tensor, *, prior: PriorLike = None) -> None:
        super().__init__()
        if not mean.is_floating_point():
            raise InputError(f"Bayesian weights must be real floating point, got {mean.dtype}")
        self.mean = mean if isinstance(mean, nn.Parameter) else nn.Parameter(mean.detach().clone())
        self.register_buffer("likelihood_kind", encode(None, self.mean))
        self.prior = prior  # type: ignore[assignment]  # __setattr__ converts it.
        self.slot = HoldSlot()

    @property
    @abstractmethod
    def std(self) -> Tensor:
        """Each weight's marginal std, in the shape of `mean`."""

    @abstractmethod
    def draw(self, noise: Tensor | None = None) -> Tensor:
        """Turn one `self.noise()` into weights, differentiably. Without `noise`, draw it afresh."""

    @abstractmethod
    def log_prob(self, weight: Tensor) -> Tensor:
        """log q(weight), as a scalar for the whole tensor."""

    @abstractmethod
    def entropy(self) -> Tensor:
        """H[q] in nats, as a scalar for the whole tensor."""

    def noise(self, *batch_shape: int) -> Tensor:
        """Fresh noise for one draw, or for a `batch_shape` of them. No parameter affects it."""
        return kernels.standard_normal(self.mean.expand(*batch_shape, *self.mean.shape))

    def rsample(self) -> Tensor:
        """A differentiable draw: fresh, unless `posterior_mean` or `fixed_sample` holds one."""
        hold = self.current_hold()
        if hold is None:
            return self.draw()
        if hold.kind == "mean":
            return self.mean
        value = cast(Tensor, hold.value)  # Only `GaussianPosterior` gets other forms of noise.
        # A DataParallel replica is on another device than the weights that it was given.
        return self.draw(value) if hold.kind == "noise" else value.to(self.mean.device)

    def kl(self) -> Tensor:
        """KL(q ‖ prior) in nats, as a scalar. It is an unbiased estimate unless `has_exact_kl`."""
        return watched(self.prior.kl(self), [self.slot])

    @property
    def has_exact_kl(self) -> bool:
        """Whether `kl` is a closed form. A family that overrides `kl` says so here too."""
        if overrides(type(self), Posterior, "kl"):
            return False
        if overrides(type(self.prior), Prior, "kl"):
            return self.prior.has_exact_kl and self.is_diagonal_gaussian
        return closed_form(type(self), type(self.prior)) is not None

    @property
    def trained_with(self) -> TrainedWith | None:
        """The kind of likelihood that it was trained with; see `likelihoods.pairing`."""
        return decode(self.likelihood_kind)

    @trained_with.setter
    def trained_with(self, kind: TrainedWith | None) -> None:
        self.likelihood_kind = encode(kind, self.likelihood_kind)

    @property
    def hold(self) -> Hold | None:
        """What is in force in place of a fresh draw."""
        return self.slot.hold

    def current_hold(self) -> Hold | None:
        """`hold`, for a forward pass. It refuses one that checkpointing repeats under another."""
        slot = self.slot
        if torch.compiler.is_compiling():
            return slot.hold
        if slot.history is not None:
            slot.history.require_same_as_forward(slot.hold)
        if slot.hold is None and isinstance(self.mean, torch.fx.Proxy):
            raise _cannot_trace("torch.fx")
        return slot.hold

    @property
    def num_weights(self) -> int:
        """How many weights are random."""
        fixed = 0 if self.fixed_row is None else math.prod(self.mean.shape[1:])
        return self.mean.numel() - fixed

    def sum(self, per_weight: Tensor) -> Tensor:
        """The total of a value per weight, over the weights that are random."""
        return gathered(self._without_fixed_row(per_weight).sum())

    # A family may override these with a faster or a more precise way to the same result.

    def variance(self, dtype: torch.dtype) -> Tensor:
        """Each weight's marginal variance, computed in `dtype`."""
        return self.std.to(dtype).square()

    def offset(self, noise: Tensor | None = None) -> Tensor:
        """A draw minus the mean."""
        return self.draw(noise) - self.mean

    def draws(self, count: int) -> Tensor:
        """Fresh draws, of shape (count, *mean.shape)."""
        return torch.stack([self.draw() for _ in range(count)])

    def draw_for_kl(self) -> Tensor:
        """A draw for a sampled KL: from the held noise if there is any, and never the mean."""
        return self.draw(None if self.hold is None else self.hold.noise)

    # A family defines these to serve the function that each names.

    def reset_std(self) -> None:
        """For a layer's `reset_parameters`: return to the initial width."""
        raise self._lacks("reset_std")

    def materialize(self, mean: Tensor) -> None:
        """For loading plain weights: if this was built on the meta device, give it values."""
        if self.mean.is_meta:
            raise self._lacks("materialize")

    def to_prior(self) -> Prior:
        """For `posterior_as_prior`: a frozen copy of this distribution."""
        raise self._lacks("to_prior")

    def prune_(self, mask: Tensor) -> None:
        """For `prune`: fix the weights where `mask` is true at zero."""
        raise self._lacks("prune_")

    def extra_repr(self) -> str:
        kind = f", trained_with={self.trained_with['name']}" if self.trained_with else ""
        return f"shape={tuple(self.mean.shape)}{kind}"

    def _lacks(self, method: str) -> InputError:
        return InputError(f"{type(self).__name__} does not support this; define its {method}()")

    def _without_fixed_row(self, values: Tensor) -> Tensor:
        if self.fixed_row is None or values.shape != self.mean.shape:
            return values
        is_fixed = torch.arange(len(values), device=values.device) == self.fixed_row
        is_fixed = is_fixed.view(-1, *[1] * (values.ndim - 1))
        return values.masked_fill(sharded_like(is_fixed, values), 0)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "fixed_row" and value is not None and not self.has_fixed_rows:
            raise InputError(f"{type(self).__name__} cannot keep a row fixed, as padding needs")
        if name == "prior" and not _torch.is_replica(self):
            is_centred_on_training = isinstance(value, CenteredPrior) and self.trained_with
            value = as_prior(value).for_weights(self.mean).train(self.training)
            if is_centred_on_training:
                value.mark_as_from_data()
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> "Posterior":
        if mode:
            detect.check_calling_trainer()
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        # A copy made inside a `with` block would otherwise stay held for ever.
        return {**super().__getstate__(), "slot": HoldSlot()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "likelihood_kind"):
            from bayesnn.saving.legacy.layers import add_likelihood_kind

            add_likelihood_kind(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Posterior":
        kind, before = self.trained_with, self.likelihood_kind
        super()._apply(fn, recurse)
        if self.likelihood_kind is not before:  # `to_empty` leaves it undefined.
            self.trained_with = kind
        return self

    def __prepare_scriptable__(self) -> None:
        raise _cannot_trace("torch.jit.script")

    def _replicate_for_data_parallel(self) -> "Posterior":
        # Replicas run at once, so each needs its own place for the draw of its call.
        replica = super()._replicate_for_data_parallel()
        replica.slot = HoldSlot()
        replica.slot.hold = self.hold
        return replica

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        self._fit_prior_to(state_dict, f"{prefix}prior.")
        saved = state_dict.get(key := f"{prefix}likelihood_kind")
        kind = merged(self.trained_with, None if saved is None else decode(saved))
        state_dict[key] = encode(kind, state_dict.get(f"{prefix}mean", self.mean))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _fit_prior_to(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Make room for a saved prior, which may be per weight where a new one is scalar."""
        if f"{prefix}mean" in state_dict and f"{prefix}std" in state_dict:
            saved = {name: state_dict[prefix + name] for name in ("mean", "std")}
            current = self.prior.state_dict()
            if saved.keys() <= current.keys():  # The prior keeps its class.
                for name, tensor in saved.items():
                    if current[name].shape != tensor.shape:
                        setattr(self.prior, name, tensor.to(current[name], copy=True))
            else:
                self.prior = GaussianPrior(**saved)
        if prefix + FROM_DATA in state_dict:
            self.prior.mark_as_from_data()
        elif self.prior.is_from_data:
            state_dict[prefix + FROM_DATA] = self.prior.get_buffer(FROM_DATA)


def _cannot_trace(tool: str) -> InputError:
    return InputError(
        f"{tool} cannot follow a draw of the weights; use torch.export or torch.compile, or give "
        "it to_deterministic(model)"
    )


def named_posteriors(model: nn.Module) -> Iterator[tuple[str, Posterior]]:
    """Iterate over a model's posteriors.

    Args:
        model: any module.

    Returns:
        Each posterior with its name, as in `named_modules`. A shared posterior comes once.
    """
    for name, module in model.named_modules():
        if isinstance(module, Posterior):
            yield name, module


def require_posteriors(model: nn.Module) -> list[Posterior]:
    """The model's posteriors. It is an error if it has none."""
    posteriors = [posterior for _, posterior in named_posteriors(model)]
    if not posteriors:
        raise InputError(
            "the model has no Bayesian layer; build it with layers such as BayesianLinear, "
            "or use the model that bayesianize(model) returns"
        )
    return posteriors
