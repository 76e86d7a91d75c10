"""Yes-or-no targets: the likelihood, and its prediction."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Bernoulli

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.categorical import ClassPrediction
from bayesnn.likelihoods.targets import matched_target


class BinaryPrediction(NamedTuple):
    """The probability of 1 for each of a model's outputs. Every field is shaped as the output.

    Attributes:
        probs: the draws' average probability of 1.
        logits: its log odds.
        entropy: its entropy in nats, the sum of the next two.
        aleatoric: the draws' average entropy: noise that more data would not remove.
        epistemic: the mutual information between the target and the weights.
    """

    probs: Tensor
    logits: Tensor
    entropy: Tensor
    aleatoric: Tensor
    epistemic: Tensor

    @classmethod
    def from_logits(cls, chunks: Iterable[Tensor]) -> BinaryPrediction:
        """Average logits of shape (draws, ...) as probabilities, in running sums."""
        both = ClassPrediction.from_logits(torch.stack([-c / 2, c / 2], -1) for c in chunks)
        logits = both.log_probs[..., 1] - both.log_probs[..., 0]
        return cls(both.probs[..., 1], logits, both.entropy, both.aleatoric, both.epistemic)

    def log_prob(self, target: Tensor) -> Tensor:
        """The log probability of each target, shaped as the output."""
        target = matched_target(target, self.logits.shape).to(self.logits)
        return Bernoulli(logits=self.logits, validate_args=False).log_prob(target)


_torch.register_for_export(BinaryPrediction)


class BernoulliLikelihood(Likelihood[BinaryPrediction]):
    """The likelihood of targets of 0 or 1, given one logit for each, in the same shape."""

    def distribution(self, output: Tensor) -> Bernoulli:
        return Bernoulli(logits=output, validate_args=False)

    def _score(self, distribution: Any, target: Tensor) -> Tensor:
        return distribution.log_prob(target.to(distribution.logits.dtype))

    def check_target(self, output: Tensor, target: Tensor) -> None:
        wrong = target[~((target >= 0) & (target <= 1))]
        if len(wrong):
            raise InputError(f"label {wrong[0].item():g} is out of range: use 0 and 1")

    def combine(self, outputs: Iterable[Tensor]) -> BinaryPrediction:
        return BinaryPrediction.from_logits(outputs)
