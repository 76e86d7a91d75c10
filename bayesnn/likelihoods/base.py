"""The base of the likelihoods: what a network's output says about the target."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from bayesnn.devices import cpu_fallback
from bayesnn.errors import InputError, require_positive, shown
from bayesnn.kernels.reference import at_least_float32
from bayesnn.likelihoods.checks import check_scoring
from bayesnn.likelihoods.prediction import FAMILIES, DistributionPrediction
from bayesnn.likelihoods.targets import (
    Target,
    Weighted,
    aligned_weight,
    can_read,
    matched_target,
    require_real_targets,
    values_of,
)
from bayesnn.sampling.calls import from_arrays, logits_of

PredictionT = TypeVar("PredictionT", covariant=True)


class Likelihood(nn.Module, Generic[PredictionT]):
    """p(y | output). Calling it on a network's output gives a `torch.distributions` object.

    A subclass defines `distribution`, and `combine` if it wants a prediction of its own. The type
    parameter is what `combine` returns.
    """

    # Whether the output is logits, so that a final softmax or sigmoid in the model is a mistake.
    takes_logits: ClassVar[bool] = False
    # The kind of distribution that a built-in likelihood's prediction is for.
    _distribution_type: ClassVar[type[Distribution] | None] = None
    # Each learnt noise that was given no value: its key, its argument's name, and where it starts.
    _unset: tuple[tuple[str, str, float], ...] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A subclass that reads the output in its own way may not take logits.
        if vars(cls).keys() & {"distribution", "forward", "combine"}:
            cls.takes_logits = vars(cls).get("takes_logits", False)

    def distribution(self, output: Tensor) -> Distribution:
        """The distribution of the targets, given one draw's output of shape (examples, ...)."""
        raise NotImplementedError

    def combine(self, outputs: Iterable[Tensor]) -> PredictionT:
        """The prediction from several draws' outputs, in chunks of shape (draws, examples, ...)."""
        chunks = iter(outputs)
        first = next(chunks)
        kind, chunks = type(self(first[0])), itertools.chain([first], chunks)
        if self._distribution_type and kind is not self._distribution_type:
            raise InputError(
                f"{type(self).__name__} gives a {kind.__name__}, but the prediction that it "
                f"inherits is for a {self._distribution_type.__name__}; define combine()"
            )
        if kind not in FAMILIES:
            return cast(PredictionT, DistributionPrediction(torch.cat(list(chunks)), self))
        # A user's `distribution` is promised one draw at a time.
        draws = (self(output) for chunk in chunks for output in chunk)
        return cast(PredictionT, FAMILIES[kind].from_distributions(draws))

    def check_target(self, output: Tensor, target: Tensor) -> None:
        """Raise if `target` holds impossible values. Only the shape of `output` counts."""

    def why_unset(self) -> str | None:
        """The error message, if a noise was neither given a value nor trained."""
        for key, name, start in self._unset:
            log = getattr(self, key)
            if log.requires_grad and can_read(log) and (log == _log_of(start).to(log)).all():
                return (
                    f"this {type(self).__name__}'s {name} was never trained or set; pass the one "
                    "that was trained, such as trainer.likelihood or ELBOAdam's likelihood=, or "
                    f"give {name} a value"
                )
        return None

    def require_set(self) -> None:
        if fault := self.why_unset():
            raise InputError(fault)

    def unmasked(self, output: Tensor, target: Weighted) -> Iterator[tuple[Tensor, Tensor | None]]:
        """The target in chunks, with valid values where it is masked, each with its weights.

        `output` may be of another batch.
        """
        rows = output[:1].expand(len(target.target), *output.shape[1:])
        for part, *fields in zip(
            *(each.split(len(output)) for each in (rows, *target)), strict=True
        ):
            yield self._prepared(self(part), part, Weighted(*fields))

    def forward(self, output: object) -> Distribution:
        output = logits_of(output)
        return self.distribution(output.to(at_least_float32(output.dtype)))

    def log_prob(self, output: object, target: Target) -> Tensor:
        """log p(target | output), summed over each example's own dimensions.

        Args:
            output: the network's output, of shape (examples, ...).
            target: what it predicts. Only dimensions of size 1 may differ; nothing is broadcast.
                A `Weighted` one multiplies each term by its weight.

        Returns:
            A tensor of shape (examples,).
        """
        output = logits_of(output)
        distribution = self(output)
        target, weight = self._prepared(distribution, output, target)
        check_scoring(self, output, target, weight)
        log_prob = self._score(distribution, target)
        if weight is not None:
            log_prob = self._weighted(log_prob, weight)
        return log_prob.flatten(1).sum(1) if log_prob.ndim > 1 else log_prob

    def mean_nll(self, output: object, target: Target) -> Tensor:
        """`-log_prob` averaged over the examples, which a subclass may compute faster."""
        return -self.log_prob(output, target).mean()

    def predictive_nll(self, outputs: Tensor, target: Target) -> Tensor:
        """The NLL of the draws' average, for each example that is not wholly ignored or masked.

        `outputs` has shape (draws, examples, ...). Weights apply after the draws are averaged.
        """
        if not isinstance(target, Weighted):
            return self._mixture_nll(outputs, target)
        weight = aligned_weight(target.weight, self(outputs[0]).batch_shape).float()
        largest = weight.reshape(len(weight), -1).amax(1)
        shares = (weight / aligned_weight(largest, weight.shape)).nan_to_num()
        return (largest * self._mixture_nll(outputs, Weighted(target.target, shares)))[largest > 0]

    def predictive_hits(self, outputs: Tensor, target: Target) -> Tensor | None:
        """How right the most probable class is, for each label; None if there are no classes."""
        return None

    def _mixture_nll(self, outputs: Tensor, target: Target) -> Tensor:
        log_probs = torch.stack([self.log_prob(output, target) for output in outputs])
        return (math.log(len(outputs)) - log_probs.logsumexp(0)).flatten()

    def _prepared(
        self, distribution: Distribution, output: Tensor, target: Target
    ) -> tuple[Tensor, Tensor | None]:
        """The values to score, and any weight of each score."""
        values = self._matched(distribution, output, values_of(target))
        if not isinstance(target, Weighted):
            return values, None
        weight = aligned_weight(target.weight, distribution.batch_shape)
        return self._without_masked(distribution, values, weight), weight

    def _matched(self, distribution: Distribution, output: Tensor, target: Tensor) -> Tensor:
        return matched_target(target, distribution.batch_shape + distribution.event_shape)

    def _score(self, distribution: Distribution, target: Tensor) -> Tensor:
        return distribution.log_prob(target)

    def _without_masked(self, distribution: Distribution, target: Tensor, weight: Tensor) -> Tensor:
        """Put a valid value wherever the weight is 0, as a NaN would reach the gradient."""
        is_kept = aligned_weight(weight, target.shape) != 0
        with cpu_fallback(target.device):  # The placeholder may be a sample.
            return target.where(is_kept, self._placeholder(distribution, target))

    def _placeholder(self, distribution: Distribution, target: Tensor) -> Tensor:
        return target.new_zeros(())

    def _weighted(self, log_prob: Tensor, weight: Tensor) -> Tensor:
        return log_prob.masked_fill(weight == 0, 0) * weight.to(log_prob.dtype)

    def _add_positive(
        self, key: str, name: str, value: float | Tensor | None, is_learnt: bool, start: float = 1.0
    ) -> None:
        """Keep the logarithm of the argument `name` under `key`, as a parameter or a buffer."""
        if value is None:
            value, self._unset = start, (*self._unset, (key, name, start))
        if getattr(value, "ndim", 0):
            value = from_arrays(value, torch.get_default_dtype())
        require_positive(name, value)
        log = value.detach().log() if isinstance(value, Tensor) else _log_of(value)
        if is_learnt:
            self.register_parameter(key, nn.Parameter(log))
        else:
            self.register_buffer(key, log)

    def _per_output(self, name: str, values: Tensor, output: Tensor) -> Tensor:
        if values.numel() > 1 and output.shape[-values.ndim :] != values.shape:
            raise InputError(
                f"{name} has shape {tuple(values.shape)}, but the output {tuple(output.shape)}; "
                "give one value, or one for each output"
            )
        return values.to(output.device)


def _log_of(value: float) -> Tensor:
    return torch.tensor(math.log(value))


LikelihoodLike = Likelihood | Callable[[Tensor], Distribution]


class FunctionLikelihood(Likelihood[Any]):
    """A user's function from the output to a distribution. A module's parameters train."""

    def __init__(self, function: Callable[[Tensor], Distribution]) -> None:
        super().__init__()
        self.function = function

    def distribution(self, output: Tensor) -> Distribution:
        distribution = self.function(output)
        if not isinstance(distribution, Distribution):
            raise InputError(
                f"the likelihood returned a {type(distribution).__name__}; make it return a "
                "torch.distributions object, as lambda output: Laplace(output, 1.0) does"
            )
        return distribution

    def check_target(self, output: Tensor, target: Tensor) -> None:
        require_real_targets(target)

    def _placeholder(self, distribution: Distribution, target: Tensor) -> Tensor:
        return distribution.sample().nan_to_num().to(target)  # Zero may lie outside the support.

    def _score(self, distribution: Distribution, target: Tensor) -> Tensor:
        # torch's Bernoulli takes no integers, and all its other distributions take floats.
        if type(distribution).__module__.startswith("torch.") and not target.is_floating_point():
            target = target.float()
        return distribution.log_prob(target)


def as_likelihood(likelihood: LikelihoodLike) -> Likelihood:
    """The `Likelihood` that a `likelihood` argument stands for."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    is_other_class = isinstance(likelihood, type) and not issubclass(likelihood, Distribution)
    if is_other_class or not _takes_one_argument(likelihood):
        raise InputError(
            "likelihood must be an object such as CategoricalLikelihood(), or a function from "
            f"the model's output to a torch.distributions object, got {shown(likelihood)}"
        )
    return FunctionLikelihood(likelihood)


def _takes_one_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(getattr(function, "forward", function)).bind(None)
    except (TypeError, ValueError):
        return False
    return True
