"""One class among several: the likelihood, and its prediction."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.distributions import Categorical, Distribution

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.kernels.reference import at_least_float32
from bayesnn.likelihoods.base import Likelihood
from bayesnn.likelihoods.targets import matched_target


class ClassPrediction(NamedTuple):
    """Class probabilities, and their entropy in nats split by its source.

    Attributes:
        probs: the draws' average probabilities, of shape (examples, ..., classes).
        log_probs: their logarithms, which keep their digits where `probs` underflow.
        entropy: the entropy of `probs`, of shape (examples, ...) like the next two.
        aleatoric: the draws' average entropy: noise that more data would not remove.
        epistemic: the rest, the mutual information between the label and the weights.
    """

    probs: Tensor
    log_probs: Tensor
    entropy: Tensor
    aleatoric: Tensor
    epistemic: Tensor

    @classmethod
    def from_logits(cls, chunks: Iterable[Tensor]) -> ClassPrediction:
        """Average logits of shape (draws, ..., classes) as probabilities, in running sums."""
        count, log_total, entropy_total = 0, None, None
        for chunk in chunks:
            log_probs = chunk.log_softmax(-1, dtype=at_least_float32(chunk.dtype))
            log_sum = log_probs[0] if len(chunk) == 1 else log_probs.logsumexp(0)
            entropy_sum = _entropy(log_probs).sum(0)
            log_total = log_sum if log_total is None else torch.logaddexp(log_total, log_sum)
            entropy_total = entropy_sum if entropy_total is None else entropy_total + entropy_sum
            count += len(chunk)
        if log_total is None or entropy_total is None:
            raise InputError("a prediction needs the output of at least one draw")
        log_probs = log_total.log_softmax(-1)
        entropy = _entropy(log_probs)
        # By Jensen's inequality, only rounding can put the average entropy above the total.
        aleatoric = torch.minimum(entropy_total / count, entropy)
        return cls(log_probs.exp(), log_probs, entropy, aleatoric, entropy - aleatoric)

    def log_prob(self, target: Tensor) -> Tensor:
        """The log probability of each label, of shape (examples, ...)."""
        target = matched_target(target, self.entropy.shape).to(self.probs.device, torch.long)
        return self.log_probs.gather(-1, target.unsqueeze(-1)).squeeze(-1)


_torch.register_for_export(ClassPrediction)


class CategoricalLikelihood(Likelihood[ClassPrediction]):
    """The likelihood of class labels, given logits of shape (examples, ..., classes).

    Args:
        class_dim: where the classes are: last by default, and 1 for a segmentation map.
        ignore_index: a label that adds nothing to the likelihood, such as padding's.
        next_token: score each position against the next one's label, as a causal language model
            does when its labels are its inputs.
    """

    def __init__(
        self, class_dim: int = -1, *, ignore_index: int = -100, next_token: bool = False
    ) -> None:
        super().__init__()
        self.class_dim, self.ignore_index, self.next_token = class_dim, ignore_index, next_token

    def distribution(self, output: Tensor) -> Categorical:
        return Categorical(logits=self._classes_last(output), validate_args=False)

    def aligned(self, target: Tensor) -> Tensor:
        """The label that each position of the output predicts."""
        return (
            F.pad(target[..., 1:], (0, 1), value=self.ignore_index) if self.next_token else target
        )

    def _score(self, distribution: Distribution, target: Tensor) -> Tensor:
        labels = self.aligned(target.long())
        is_ignored = labels == self.ignore_index
        return distribution.log_prob(labels.masked_fill(is_ignored, 0)).masked_fill(is_ignored, 0)

    def check_target(self, output: Tensor, target: Tensor) -> None:
        num_classes, labels = output.shape[self.class_dim], target.long()
        is_outside = (labels < 0) & (labels != self.ignore_index) | (labels >= num_classes)
        wrong = target[is_outside | (target != labels)]
        if len(wrong):
            raise InputError(
                f"label {wrong[0].item()} is out of range: the model has {num_classes} outputs, "
                f"so labels must be whole numbers from 0 to {num_classes - 1}"
            )

    def combine(self, outputs: Iterable[Tensor]) -> ClassPrediction:
        return ClassPrediction.from_logits(self._classes_last(chunk, 1) for chunk in outputs)

    def _classes_last(self, output: Tensor, draw_dims: int = 0) -> Tensor:
        class_dim = self.class_dim + draw_dims if self.class_dim >= 0 else self.class_dim
        logits = output.movedim(class_dim, -1)
        if logits.shape[-1] < 2:
            raise InputError(
                "the model's output has only one class; use BernoulliLikelihood for a single "
                "logit, or GaussianLikelihood for regression"
            )
        return logits


def _entropy(log_probs: Tensor) -> Tensor:
    # The floor makes a masked class count as 0 log 0 = 0, and avoids slow denormal numbers.
    log_probs = log_probs.clamp_min(-80)
    return -(log_probs.exp() * log_probs).sum(-1)
