"""The base of the likelihoods: what a network's output says about the target."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn
from torch.distributions import Distribution

from bayesnn.errors import InputError
from bayesnn.kernels.dispatch import takes_fast_path
from bayesnn.kernels.reference import at_least_float32
from bayesnn.likelihoods.heads import require_logits
from bayesnn.likelihoods.targets import matched_target
from bayesnn.sampling.calls import logits_of

PredictionT = TypeVar("PredictionT", covariant=True)


class Likelihood(nn.Module, Generic[PredictionT]):
    """p(y | output). Calling it on a network's output gives a `torch.distributions` object.

    A subclass defines `distribution`, and `combine` if it is to serve `predict`. The type
    parameter is what `combine` returns.
    """

    # Whether the output is logits, so that a final softmax or sigmoid in the model is a mistake.
    takes_logits: ClassVar[bool] = False
    # Whether an objective has paired it with a model.
    has_met_a_model = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # It may read the output in another way than its base.
        if vars(cls).keys() & {"distribution", "forward", "combine"}:
            cls.takes_logits = vars(cls).get("takes_logits", False)

    def distribution(self, output: Tensor) -> Distribution:
        """The distribution of the targets, given one draw's output of shape (examples, ...)."""
        raise NotImplementedError

    def combine(self, outputs: Iterable[Tensor]) -> PredictionT:
        """The prediction from several draws' outputs, in chunks of shape (draws, examples, ...)."""
        raise NotImplementedError(f"{type(self).__name__} must define combine() to predict")

    def check_target(self, output: Tensor, target: Tensor) -> None:
        """Raise if `target` holds impossible values. It reads them, so a device would wait."""

    def forward(self, output: Any) -> Distribution:
        output = logits_of(output)
        return self.distribution(output.to(at_least_float32(output.dtype)))

    def log_prob(self, output: Any, target: Tensor) -> Tensor:
        """log p(target | output), summed over each example's own dimensions.

        Args:
            output: the network's output, of shape (examples, ...).
            target: what it predicts. Only dimensions of size 1 may differ; nothing is broadcast.

        Returns:
            A tensor of shape (examples,).
        """
        output = logits_of(output)
        if self.takes_logits:
            require_logits(output)
        distribution = self(output)
        target = self._matched(distribution, output, target)
        if target.is_cpu and takes_fast_path(target):
            self.check_target(output, target)
        log_prob = self._score(distribution, target)
        return log_prob.flatten(1).sum(1) if log_prob.ndim > 1 else log_prob

    def mean_nll(self, output: Any, target: Tensor) -> Tensor:
        """`-log_prob` averaged over the examples, which a subclass may reach in a faster way."""
        return -self.log_prob(output, target).mean()

    def _matched(self, distribution: Distribution, output: Tensor, target: Tensor) -> Tensor:
        return matched_target(target, distribution.batch_shape + distribution.event_shape)

    def _score(self, distribution: Distribution, target: Tensor) -> Tensor:
        return distribution.log_prob(target)

    def _each_draw(self, outputs: Iterable[Tensor], kind: type[Distribution]) -> Iterator[Any]:
        """For `combine` under a subclass's own `distribution`, which sees one draw at a time."""
        for chunk in outputs:
            for output in chunk:
                distribution = self(output)
                if type(distribution) is not kind:
                    raise InputError(
                        f"{type(self).__name__} gives a {type(distribution).__name__}, but the "
                        f"prediction that it inherits is for a {kind.__name__}; define combine()"
                    )
                yield distribution


def require_likelihood(likelihood: Likelihood) -> None:
    if not isinstance(likelihood, Likelihood):
        raise InputError(
            f"likelihood must be an object such as CategoricalLikelihood(), got {likelihood!r}"
        )
