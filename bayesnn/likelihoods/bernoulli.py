"""Yes-or-no targets: the likelihood, and its prediction."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.distributions import Bernoulli

from bayesnn.errors import overrides
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.categorical import SUMMARY_FIELDS, ClassPrediction
from bayesnn.likelihoods.prediction import Prediction, prediction_for
from bayesnn.likelihoods.targets import (
    IGNORE_INDEX,
    as_target,
    can_read,
    is_ignored,
    matched_target,
    require_binary_targets,
)
from bayesnn.likelihoods.weights import as_class_weights, class_weights_of, has_class_weights


class _BinaryFields(NamedTuple):
    probs: Tensor
    logits: Tensor
    entropy: Tensor
    aleatoric: Tensor
    epistemic: Tensor


@prediction_for(Bernoulli)
class BinaryPrediction(_BinaryFields, Prediction):
    """The probability of 1 for each of a model's outputs. Every field is shaped as the output.

    Attributes:
        probs: the draws' average probability of 1.
        logits: its log odds.
        entropy: its entropy in nats, the sum of the next two.
        aleatoric: the draws' average entropy: noise that more data would not remove.
        epistemic: the mutual information between the target and the weights.
    """

    __slots__ = ()

    @classmethod
    def from_distributions(cls, draws: Iterable[Bernoulli]) -> BinaryPrediction:
        return cls.from_logits(draw.logits[None] for draw in draws)

    @classmethod
    def from_logits(cls, chunks: Iterable[Tensor]) -> BinaryPrediction:
        """Average logits of shape (draws, ...) as probabilities, in running sums."""
        return cls._from_classes(ClassPrediction.from_logits(map(_two_logits, chunks)))

    def log_prob(self, target: Tensor, ignore_index: int = IGNORE_INDEX) -> Tensor:
        """The log probability of each target, shaped as the output, and 0 for `ignore_index`."""
        target = as_target(target, self.probs)
        if can_read(target):
            require_binary_targets(target, ignore_index)
        target = matched_target(target, self.logits.shape).to(self.logits.device)
        return _score(Bernoulli(logits=self.logits, validate_args=False), target, ignore_index)

    def summary(self, level: float | None = None) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in SUMMARY_FIELDS}

    @classmethod
    def _pool(cls, parts: Iterable[tuple[BinaryPrediction, float]]) -> BinaryPrediction:
        return cls._from_classes(ClassPrediction._pool((p._as_classes(), n) for p, n in parts))

    @classmethod
    def _from_classes(cls, both: ClassPrediction) -> BinaryPrediction:
        logits = both.log_probs[..., 1] - both.log_probs[..., 0]
        return cls(both.probs[..., 1], logits, both.entropy, both.aleatoric, both.epistemic)

    def _as_classes(self) -> ClassPrediction:
        log_probs = F.logsigmoid(torch.stack([-self.logits, self.logits], -1))
        return ClassPrediction(log_probs.exp(), log_probs, *self[2:])


class BernoulliLikelihood(Likelihood[BinaryPrediction]):
    """The likelihood of targets from 0 to 1, given one logit for each, in the same shape.

    Args:
        ignore_index: a target that adds nothing to the likelihood, such as a void pixel's.
        class_weights: how many observations a 0 counts as, and how many a 1.
    """

    takes_logits = True
    _distribution_type = Bernoulli
    ignore_index = IGNORE_INDEX  # For pickles that have none of their own.

    def __init__(
        self,
        *,
        ignore_index: int = IGNORE_INDEX,
        class_weights: Sequence[float] | Tensor | None = None,
    ) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.register_buffer("class_weights", as_class_weights(class_weights))

    def distribution(self, output: Tensor) -> Bernoulli:
        return Bernoulli(logits=output, validate_args=False)

    def check_target(self, output: Tensor, target: Tensor) -> None:
        require_binary_targets(target, self.ignore_index)

    def combine(self, outputs: Iterable[Tensor]) -> BinaryPrediction:
        if overrides(type(self), BernoulliLikelihood, "distribution", "forward"):
            return super().combine(outputs)
        return BinaryPrediction.from_logits(outputs)

    def _score(self, distribution: Any, target: Tensor) -> Tensor:
        if not has_class_weights(self):
            return _score(distribution, target, self.ignore_index)
        of_no, of_yes = class_weights_of(self, 2, target.device)
        logits, ones = distribution.logits, target.to(distribution.logits.dtype)
        scores = of_yes * ones * F.logsigmoid(logits) + of_no * (1 - ones) * F.logsigmoid(-logits)
        return scores.masked_fill(is_ignored(target, self.ignore_index), 0)


def _two_logits(logits: Tensor) -> Tensor:
    return torch.stack([-logits / 2, logits / 2], -1)


def _score(distribution: Any, target: Tensor, ignore_index: int) -> Tensor:
    ignored = is_ignored(target, ignore_index)
    values = target.to(distribution.logits.dtype).masked_fill(ignored, 0)
    return distribution.log_prob(values).masked_fill(ignored, 0)
