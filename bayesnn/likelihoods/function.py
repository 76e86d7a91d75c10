"""A likelihood that is a user's function."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from bayesnn.errors import InputError, shown
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.prediction import DistributionPrediction  # noqa: F401
from bayesnn.likelihoods.targets import require_real_targets

LikelihoodLike = Likelihood | Callable[[Tensor], Distribution]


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
