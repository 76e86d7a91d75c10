"""A likelihood that is a user's function, and the prediction from any distribution."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from bayesnn.devices import cpu_fallback
from bayesnn.errors import InputError, require_count, require_fraction, shown
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.bernoulli import BinaryPrediction
from bayesnn.likelihoods.categorical import ClassPrediction
from bayesnn.likelihoods.counts import CountPrediction
from bayesnn.likelihoods.gaussian import RegressionPrediction
from bayesnn.likelihoods.numeric import bisect, stacked
from bayesnn.likelihoods.student import StudentTPrediction
from bayesnn.likelihoods.targets import as_target, matched_target, require_real_targets
from bayesnn.sampling.evaluating import seeded_generators

LikelihoodLike = Likelihood | Callable[[Tensor], Distribution]
_SAMPLES_FOR_QUANTILES, _VALUES_AT_ONCE = 10_000, 2**23
# The distributions that have an exact prediction of their own, and how each becomes its fields.
_FIELDS: dict[type, Callable[[Any], Any]] = {
    distributions.Normal: RegressionPrediction.of,
    distributions.StudentT: StudentTPrediction.of,
    distributions.Poisson: CountPrediction.of,
    distributions.NegativeBinomial: CountPrediction.of,
}
_FROM_LOGITS: dict[type, Callable[[Any], Any]] = {
    distributions.Categorical: ClassPrediction.from_logits,
    distributions.Bernoulli: BinaryPrediction.from_logits,
}


class FunctionLikelihood(Likelihood[Any]):
    """`function(output)`. If that is a module, its parameters train."""

    def __init__(self, function: Callable[[Tensor], Distribution]) -> None:
        super().__init__()
        self.function = function

    def distribution(self, output: Tensor) -> Distribution:
        found = self.function(output)
        if not isinstance(found, Distribution):
            raise InputError(
                f"the likelihood returned a {type(found).__name__}; make it return a "
                "torch.distributions object, as lambda output: Laplace(output, 1.0) does"
            )
        return found

    def check_target(self, output: Tensor, target: Tensor) -> None:
        require_real_targets(target)

    def _stand_in(self, distribution: Distribution, target: Tensor) -> Tensor:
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


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(getattr(function, "forward", function)).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def prediction_of(likelihood: Likelihood, outputs: Iterable[Tensor]) -> Any:
    """The library's own prediction if the distribution has one, or else a general one."""
    chunks = iter(outputs)
    first = next(chunks)
    kind, chunks = type(likelihood(first[0])), itertools.chain([first], chunks)
    if kind in _FIELDS:
        return stacked(_FIELDS[kind](likelihood(own)) for chunk in chunks for own in chunk)
    if kind in _FROM_LOGITS:
        return _FROM_LOGITS[kind](likelihood(own).logits[None] for c in chunks for own in c)
    return DistributionPrediction(torch.cat(list(chunks)), likelihood)


@dataclass(frozen=True)
class DistributionPrediction:
    """An equal mixture of any `torch.distributions` objects, one for each draw.

    It has `RegressionPrediction`'s properties and methods, as far as the distribution has its own.

    Args:
        outputs: the model's, of shape (draws, examples, ...).
        likelihood: what turns one draw's output into its distribution.
    """

    outputs: Tensor
    likelihood: Likelihood

    @property
    def mean(self) -> Tensor:
        """The average of the draws' means."""
        return self._each(lambda own: own.mean).mean(0)

    @property
    def aleatoric(self) -> Tensor:
        """The draws' average variance."""
        return self._each(lambda own: own.variance).mean(0)

    @property
    def epistemic(self) -> Tensor:
        """The variance of the mean across draws."""
        return self._each(lambda own: own.mean).var(0, correction=0)

    @property
    def std(self) -> Tensor:
        """The std of the target, from the noise and the weights together."""
        return (self.aleatoric + self.epistemic).sqrt()

    def log_prob(self, target: Tensor) -> Tensor:
        """The log density of each target, in the distribution's batch shape."""
        target = self._matched(target)
        return self._each(lambda own: own.log_prob(target)).logsumexp(0) - math.log(self._count)

    def cdf(self, target: Tensor) -> Tensor:
        """The probability of a value up to each target value."""
        target = self._matched(target)
        return self._each(lambda own: own.cdf(target)).mean(0)

    def sample(self, count: int = 1) -> Tensor:
        """Targets of shape (count, examples, ...). The draws take turns."""
        require_count("count", count)
        each = self._each(lambda own: own.sample((math.ceil(count / self._count),)))
        return each.transpose(0, 1).flatten(0, 1)[:count]

    @torch.no_grad()
    def quantile(self, level: float) -> Tensor:
        """Exact if the distribution has `cdf` and `icdf`, and else from 10,000 seeded samples."""
        require_fraction("level", level)
        try:
            own = self._each(lambda own: own.icdf(self.outputs.new_tensor(level)))
            return bisect(lambda point: self._cdf_within(point) < level, *own.aminmax(dim=0))
        except NotImplementedError:
            return torch.cat(list(self._sampled_quantiles(level)))

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The bounds of the central interval that holds `level` of the probability."""
        require_fraction("level", level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    @property
    def _count(self) -> int:
        return len(self.outputs)

    def _each(self, read: Callable[[Any], Tensor]) -> Tensor:
        with torch.set_grad_enabled(self.outputs.requires_grad), cpu_fallback(self.outputs.device):
            return torch.stack([read(self.likelihood(output)) for output in self.outputs])

    def _matched(self, target: Tensor) -> Tensor:
        own, target = self.likelihood(self.outputs[0]), as_target(target, self.outputs)
        return matched_target(target, own.batch_shape + own.event_shape).to(self.outputs.device)

    def _cdf_within(self, point: Tensor) -> Tensor:
        """`cdf`, at points that may lie outside one draw's support, as with a `Uniform`."""

        def cdf(own: Any) -> Tensor:
            inside = own.icdf(point.new_tensor(0.5))
            is_inside = own.support.check(point)
            return own.cdf(point.where(is_inside, inside)).where(is_inside, point > inside)

        return self._each(cdf).mean(0)

    def _sampled_quantiles(self, level: float) -> Iterator[Tensor]:
        count = math.ceil(_SAMPLES_FOR_QUANTILES / self._count) * self._count
        if min(level, 1 - level) * count < 5:
            raise InputError(
                f"this distribution has no icdf, and {count:,} samples cannot give its {level:g} "
                "quantile; take it from prediction.sample(count)"
            )
        rows = max(1, _VALUES_AT_ONCE // (count * self.outputs[0, 0].numel()))
        for index, outputs in enumerate(self.outputs.split(rows, 1)):
            with seeded_generators(index, outputs.device):
                samples = DistributionPrediction(outputs, self.likelihood).sample(count)
            with cpu_fallback(samples.device):
                quantiles = samples.kthvalue(math.ceil(level * count), 0).values
            yield quantiles
