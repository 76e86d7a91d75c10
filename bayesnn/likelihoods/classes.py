"""Labels, of one class among several or of yes or no: the likelihoods, and their predictions."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution

from bayesnn.errors import InputError, overrides, shown
from bayesnn.kernels.reference import at_least_float32
from bayesnn.likelihoods.base import Likelihood, PredictionT
from bayesnn.likelihoods.checks import check_scoring
from bayesnn.likelihoods.prediction import Prediction, prediction_for
from bayesnn.likelihoods.targets import (
    IGNORE_INDEX,
    Target,
    Weighted,
    aligned_weight,
    as_target,
    can_read,
    class_log_prob,
    has_class_weights,
    is_ignored,
    matched_target,
    require_binary_targets,
    require_class_targets,
    require_labels,
    require_soft_labels,
    require_weights,
    values_of,
)
from bayesnn.sampling.calls import logits_of

P = TypeVar("P", bound="_LabelPrediction")

# Widening leaves this much between the best class's logit and the others, lest rounding tie them.
_MIN_GAP = 1e-5
_FEW_CLASSES = 16


class _LabelPrediction(Prediction):
    __slots__ = ()

    @classmethod
    def from_logits(cls: type[P], chunks: Iterable[Tensor]) -> P:
        raise NotImplementedError

    @classmethod
    def from_distributions(cls: type[P], draws: Iterable[Categorical | Bernoulli]) -> P:
        return cls.from_logits(draw.logits[None] for draw in draws)

    def summary(self, level: float | None = None) -> dict[str, Tensor]:
        names = "probs", "entropy", "aleatoric", "epistemic"
        return {name: getattr(self, name) for name in names} | self._novelty_summary()

    def _reference(self) -> Tensor:
        return self.tensors()[2]  # The entropy, which has no dimension for the classes.


class _ClassFields(NamedTuple):
    probs: Tensor
    log_probs: Tensor
    entropy: Tensor
    aleatoric: Tensor
    epistemic: Tensor


@prediction_for(Categorical)
class ClassPrediction(_ClassFields, _LabelPrediction):
    """Class probabilities, and their entropy in nats split by its source.

    Attributes:
        probs: the draws' average probabilities, of shape (examples, ..., classes).
        log_probs: their logarithms, which keep their digits where `probs` underflow.
        entropy: the entropy of `probs`, of shape (examples, ...) like the next two.
        aleatoric: the draws' average entropy: noise that more data would not remove.
        epistemic: the rest, the mutual information between the label and the weights.
    """

    __slots__ = ()

    @classmethod
    def from_logits(cls, chunks: Iterable[Tensor]) -> ClassPrediction:
        """Average logits of shape (draws, ..., classes) as probabilities, in running sums."""
        count, log_total, entropy_total = 0, None, None
        for chunk in chunks:
            log_probs = _log_softmax(chunk)
            log_sum = log_probs[0] if len(chunk) == 1 else log_probs.logsumexp(0)
            entropy_sum = _entropy(log_probs).sum(0)
            log_total = log_sum if log_total is None else torch.logaddexp(log_total, log_sum)
            entropy_total = entropy_sum if entropy_total is None else entropy_total + entropy_sum
            count += len(chunk)
        if log_total is None or entropy_total is None:
            raise InputError("a prediction needs the output of at least one draw")
        log_probs = log_total.contiguous().log_softmax(-1)
        entropy = _entropy(log_probs)
        # By Jensen's inequality, only rounding can put the average entropy above the total.
        aleatoric = torch.minimum(entropy_total / count if count > 1 else entropy, entropy)
        return cls(log_probs.exp(), log_probs, entropy, aleatoric, entropy - aleatoric)

    def log_prob(self, target: Tensor, ignore_index: int = IGNORE_INDEX) -> Tensor:
        """Score labels of shape (examples, ...), or soft labels in the shape of `probs`.

        Returns:
            The log probability of each, of shape (examples, ...), and 0 for `ignore_index`.
        """
        target = as_target(target, self.probs)
        if can_read(target):
            require_class_targets(target, self.probs.shape, ignore_index)
        return class_log_prob(self.log_probs, target.to(self.probs.device), ignore_index)

    def widened(self, factors: Tensor) -> ClassPrediction:
        # Noise on the logits flattens their average in this way (MacKay 1992). Flattening each
        # draw instead could change the label.
        factors = self._per_example(factors.to(self.probs.device).to(self.probs.dtype))
        gaps = self.log_probs - self.log_probs.amax(-1, keepdim=True)
        log_probs = (gaps / factors[..., None]).minimum(gaps.clamp_min(-_MIN_GAP)).log_softmax(-1)
        entropy = _entropy(log_probs)
        aleatoric = torch.minimum(self.aleatoric, entropy)
        wider = ClassPrediction(log_probs.exp(), log_probs, entropy, aleatoric, entropy - aleatoric)
        return wider._with_extras(self._extras)

    @classmethod
    def _pool(cls, parts: Iterable[tuple[ClassPrediction, float]]) -> ClassPrediction:
        def merge(*pair: tuple[ClassPrediction, float]) -> tuple[ClassPrediction, float]:
            total = sum(count for _, count in pair)
            weighted = [part.log_probs + math.log(count / total) for part, count in pair]
            both = cls.from_logits([torch.logaddexp(*weighted)[None]])
            average = torch.add(*(part.aleatoric * (count / total) for part, count in pair))
            aleatoric = torch.minimum(both.entropy, average)
            return both._replace(aleatoric=aleatoric, epistemic=both.entropy - aleatoric), total

        return functools.reduce(merge, parts)[0]


class _BinaryFields(NamedTuple):
    probs: Tensor
    logits: Tensor
    entropy: Tensor
    aleatoric: Tensor
    epistemic: Tensor


@prediction_for(Bernoulli)
class BinaryPrediction(_BinaryFields, _LabelPrediction):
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
    def from_logits(cls, chunks: Iterable[Tensor]) -> BinaryPrediction:
        """Average logits of shape (draws, ...) as probabilities, in running sums."""
        pairs = (torch.stack([-chunk / 2, chunk / 2], -1) for chunk in chunks)
        return cls._from_classes(ClassPrediction.from_logits(pairs))

    def log_prob(self, target: Tensor, ignore_index: int = IGNORE_INDEX) -> Tensor:
        """The log probability of each target, shaped as the output, and 0 for `ignore_index`."""
        target = as_target(target, self.probs)
        if can_read(target):
            require_binary_targets(target, ignore_index)
        target = matched_target(target, self.logits.shape).to(self.logits.device)
        distribution = Bernoulli(logits=self.logits, validate_args=False)
        return _binary_log_prob(distribution, target, ignore_index)

    def widened(self, factors: Tensor) -> BinaryPrediction:
        return self._from_classes(self._as_classes().widened(factors))._with_extras(self._extras)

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


class _LabelLikelihood(Likelihood[PredictionT]):
    """What the likelihoods of labels share: an ignored label, and a weight for each class."""

    ignore_index = IGNORE_INDEX  # The default for a pickle that has none.
    class_weights: Tensor

    def __init__(self, ignore_index: int, class_weights: Sequence[float] | Tensor | None) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.register_buffer("class_weights", _as_class_weights(class_weights))

    def predictive_nll(self, outputs: Tensor, target: Target) -> Tensor:
        if not isinstance(target, Weighted) and not has_class_weights(self):
            return self._unweighted_nll(outputs, target)
        logits = self._averaged_logits(outputs)
        # Under even odds, only an example whose labels are all ignored or masked costs nothing.
        is_scored = self.log_prob(torch.zeros_like(logits), target) != 0
        return -self.log_prob(logits, target)[is_scored]

    def _unweighted_nll(self, outputs: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def _averaged_logits(self, outputs: Tensor) -> Tensor:
        """The logits of the draws' average probabilities, laid out as one draw's output."""
        raise NotImplementedError

    def _checked_class_weights(self, num_classes: int, device: torch.device) -> Tensor | None:
        if not has_class_weights(self):
            return None
        if (count := len(self.class_weights)) != num_classes:
            raise InputError(f"class_weights has {count} values; give {num_classes}, one a class")
        return self.class_weights.to(device)


class CategoricalLikelihood(_LabelLikelihood[ClassPrediction]):
    """The likelihood of class labels, given logits of shape (examples, ..., classes).

    A target in the shape of the logits is a soft label: a probability for each class.

    Args:
        class_dim: where the classes are: 1 for a segmentation map. By default they are last, if
            the targets or the model's last layer bear that out.
        ignore_index: a label that adds nothing to the likelihood, such as padding's.
        next_token: score each position against the next one's label, as a causal language model
            does when its labels are its inputs.
        class_weights: for each class, how many observations a label of it counts as.
    """

    takes_logits = True
    _distribution_type = Categorical
    is_class_dim_assumed = False

    def __init__(
        self,
        class_dim: int | None = None,
        *,
        ignore_index: int = IGNORE_INDEX,
        next_token: bool = False,
        class_weights: Sequence[float] | Tensor | None = None,
    ) -> None:
        super().__init__(ignore_index, class_weights)
        self.class_dim = -1 if class_dim is None else class_dim
        self.is_class_dim_assumed = class_dim is None and not next_token
        self.next_token = next_token

    def distribution(self, output: Tensor) -> Categorical:
        return Categorical(logits=self._classes_last(output), validate_args=False)

    def aligned(self, target: Tensor) -> Tensor:
        """The label that each position of the output predicts."""
        return (
            F.pad(target[..., 1:], (0, 1), value=self.ignore_index) if self.next_token else target
        )

    def is_soft(self, output: Tensor, target: Tensor) -> bool:
        """Whether `target` has a probability for each class. It may be of another batch."""
        has_every_dim = target.ndim == output.ndim and target.shape[1:] == output.shape[1:]
        is_unbatched_label = output.ndim == 1 and target.shape != output.shape
        return has_every_dim and not is_unbatched_label and not self.next_token

    def check_target(self, output: Tensor, target: Tensor) -> None:
        if self.is_soft(output, target):
            require_soft_labels(target.movedim(self.class_dim, -1))
        else:
            require_labels(target, output.shape[self.class_dim], self.ignore_index)

    def mean_nll(self, output: object, target: Target) -> Tensor:
        logits = logits_of(output)
        if isinstance(target, Weighted) or not self._suits_cross_entropy(logits, target):
            return super().mean_nll(logits, target)
        # On a CPU, `cross_entropy` checks the labels at no cost.
        check_scoring(self, logits, None if target.is_cpu else target)
        labels = self._in_range(target, logits.shape[1])
        try:
            total = F.cross_entropy(logits, labels, ignore_index=self.ignore_index, reduction="sum")
        except IndexError:
            self.check_target(logits, target)
            raise
        return total / len(target)

    def combine(self, outputs: Iterable[Tensor]) -> ClassPrediction:
        if overrides(type(self), CategoricalLikelihood, "distribution", "forward"):
            return super().combine(outputs)
        return ClassPrediction.from_logits(self._classes_last(chunk, 1) for chunk in outputs)

    def predictive_hits(self, outputs: Tensor, target: Target) -> Tensor:
        guess, labels = self.combine([outputs]).probs.argmax(-1), values_of(target)
        is_kept = torch.ones_like(guess, dtype=torch.bool)
        if isinstance(target, Weighted):
            is_kept = aligned_weight(target.weight, guess.shape) != 0
        if self.is_soft(outputs[0], labels):
            soft = labels.movedim(self.class_dim, -1)
            return soft.gather(-1, guess.unsqueeze(-1)).squeeze(-1)[is_kept].float()
        labels = matched_target(labels, guess.shape).long().where(is_kept, self.ignore_index)
        labels = self.aligned(labels)
        return (guess == labels)[labels != self.ignore_index].float()

    def _unweighted_nll(self, outputs: Tensor, target: Tensor) -> Tensor:
        nll = self._mixture_nll(outputs, target)
        if self.is_soft(outputs[0], target):
            scores = self.combine([outputs]).log_prob(target.movedim(self.class_dim, -1))
            return -scores.reshape(len(nll), -1).sum(1)
        labels = self.aligned(matched_target(target, self(outputs[0]).batch_shape))
        return _without_ignored(nll, labels == self.ignore_index)

    def _averaged_logits(self, outputs: Tensor) -> Tensor:
        return self.combine([outputs]).log_probs.movedim(-1, self.class_dim)

    def _suits_cross_entropy(self, logits: Tensor, target: Tensor) -> bool:
        """Whether this is a plain batch of labels, and no subclass may score it otherwise."""
        is_plain = type(self) is CategoricalLikelihood and not self.next_token
        is_plain = is_plain and not has_class_weights(self)
        is_table = logits.ndim == 2 and self.class_dim in (1, -1) and logits.shape[1] > 1
        is_labels = target.dtype == torch.int64 and target.shape == logits.shape[:1]
        return is_plain and is_table and is_labels and logits.dtype.itemsize >= 4

    def _in_range(self, labels: Tensor, num_classes: int) -> Tensor:
        """On a device, ignore a bad label until its deferred check: a GPU would abort on it."""
        if labels.is_cpu:
            return labels
        return labels.masked_fill(labels.clamp(0, num_classes - 1) != labels, self.ignore_index)

    def _matched(self, distribution: Distribution, output: Tensor, target: Tensor) -> Tensor:
        if target.shape == output.shape and not self.next_token:
            return target
        return super()._matched(distribution, output, target)

    def _score(self, distribution: Any, target: Tensor) -> Tensor:
        num_classes = distribution.param_shape[-1]
        weights = self._checked_class_weights(num_classes, target.device)
        if target.ndim > len(distribution.batch_shape):
            soft = target.movedim(self.class_dim, -1)
            soft = soft if weights is None else soft * weights
            return class_log_prob(distribution.logits, soft, self.ignore_index)
        labels = self._in_range(self.aligned(target.long()), num_classes)
        ignored = labels == self.ignore_index
        labels = labels.masked_fill(ignored, 0)
        scores = distribution.log_prob(labels).masked_fill(ignored, 0)
        return scores if weights is None else super()._weighted(scores, weights[labels])

    def _without_masked(self, distribution: Any, target: Tensor, weight: Tensor) -> Tensor:
        if target.ndim == len(distribution.batch_shape):
            return super()._without_masked(distribution, target, weight)
        soft = target.movedim(self.class_dim, -1)
        return soft.where(weight[..., None] != 0, 1 / soft.shape[-1]).movedim(-1, self.class_dim)

    def _weighted(self, log_prob: Tensor, weight: Tensor) -> Tensor:
        # A weight belongs to its label, and moves with it.
        return super()._weighted(log_prob, weight.roll(-1, -1) if self.next_token else weight)

    def _classes_last(self, output: Tensor, draw_dims: int = 0) -> Tensor:
        class_dim = self.class_dim + draw_dims if self.class_dim >= 0 else self.class_dim
        logits = output.movedim(class_dim, -1)
        if logits.shape[-1] < 2:
            raise InputError(
                "the model's output has only one class; use BernoulliLikelihood for a single "
                "logit, or GaussianLikelihood for regression"
            )
        return logits


class BernoulliLikelihood(_LabelLikelihood[BinaryPrediction]):
    """The likelihood of targets from 0 to 1, given one logit for each, in the same shape.

    Args:
        ignore_index: a target that adds nothing to the likelihood, such as a void pixel's.
        class_weights: how many observations a 0 counts as, and how many a 1.
    """

    takes_logits = True
    _distribution_type = Bernoulli

    def __init__(
        self,
        *,
        ignore_index: int = IGNORE_INDEX,
        class_weights: Sequence[float] | Tensor | None = None,
    ) -> None:
        super().__init__(ignore_index, class_weights)

    def distribution(self, output: Tensor) -> Bernoulli:
        return Bernoulli(logits=output, validate_args=False)

    def check_target(self, output: Tensor, target: Tensor) -> None:
        require_binary_targets(target, self.ignore_index)

    def combine(self, outputs: Iterable[Tensor]) -> BinaryPrediction:
        if overrides(type(self), BernoulliLikelihood, "distribution", "forward"):
            return super().combine(outputs)
        return BinaryPrediction.from_logits(outputs)

    def _unweighted_nll(self, outputs: Tensor, target: Tensor) -> Tensor:
        nll = self._mixture_nll(outputs, target)
        is_soft = ((target > 0) & (target < 1)).reshape(len(nll), -1).any(1)
        scoring = "log_prob", "distribution", "forward", "combine"
        if is_soft.any() and not overrides(type(self), BernoulliLikelihood, *scoring):
            scores = self.combine([outputs]).log_prob(target, self.ignore_index)
            nll = torch.where(is_soft, -scores.reshape(len(nll), -1).sum(1), nll)
        return _without_ignored(nll, is_ignored(target, self.ignore_index))

    def _averaged_logits(self, outputs: Tensor) -> Tensor:
        return self.combine([outputs]).logits

    def _score(self, distribution: Any, target: Tensor) -> Tensor:
        if (weights := self._checked_class_weights(2, target.device)) is None:
            return _binary_log_prob(distribution, target, self.ignore_index)
        weight_of_0, weight_of_1 = weights
        logits, ones = distribution.logits, target.to(distribution.logits.dtype)
        scores = weight_of_1 * ones * F.logsigmoid(logits)
        scores = scores + weight_of_0 * (1 - ones) * F.logsigmoid(-logits)
        return scores.masked_fill(is_ignored(target, self.ignore_index), 0)


def _binary_log_prob(distribution: Bernoulli, target: Tensor, ignore_index: int) -> Tensor:
    ignored = is_ignored(target, ignore_index)
    values = target.to(distribution.logits.dtype).masked_fill(ignored, 0)
    return distribution.log_prob(values).masked_fill(ignored, 0)


def _without_ignored(nll: Tensor, ignored: Tensor) -> Tensor:
    return nll[~ignored.reshape(len(nll), -1).all(1)]


def _as_class_weights(weights: Sequence[float] | Tensor | None) -> Tensor | None:
    if weights is None:
        return None
    fault = f"class_weights must be a list with one number for each class, got {shown(weights)}"
    if isinstance(weights, str | Mapping):
        raise InputError(fault)
    tensor = torch.as_tensor(weights, dtype=torch.get_default_dtype()).detach().clone()
    if tensor.ndim != 1:
        raise InputError(fault)
    require_weights("class_weights", tensor)
    return tensor


def _log_softmax(logits: Tensor) -> Tensor:
    """Over the classes. On a CPU, torch is ten times as fast if a few classes do not come last."""
    dtype = at_least_float32(logits.dtype)
    is_eager_cpu = logits.is_cpu and not torch.compiler.is_compiling()
    if is_eager_cpu and logits.ndim >= 3 and logits.shape[-1] < _FEW_CLASSES:
        return logits.mT.log_softmax(-2, dtype=dtype).mT
    return logits.log_softmax(-1, dtype=dtype)


def _entropy(log_probs: Tensor) -> Tensor:
    # The floor makes a masked class count as 0 log 0 = 0, and avoids slow denormal numbers.
    log_probs = log_probs.clamp_min(-80)
    return -(log_probs.exp() * log_probs).sum(-1)
