"""Held-out outputs and targets of any shape, as the flat rows that a calibration is fitted to.

All draws of a text's or a map's outputs would not fit in memory, and one example's positions are
much alike. So each of many examples gives a few positions, which are picked as the draws are made.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn.errors import InputError
from bayesnn.likelihoods import BernoulliLikelihood, CategoricalLikelihood
from bayesnn.likelihoods.targets import (
    Target,
    Weighted,
    aligned_weight,
    is_ignored,
    matched_target,
    require_weights,
    values_of,
)
from bayesnn.predicting.batches import aligned_after_prompt
from bayesnn.predicting.predictor import Predictor
from bayesnn.predicting.sample import Sample
from bayesnn.sampling.calls import Inputs

MIN_VAL_ROWS = 5
# The draws that calibrate, the rows, and all of their values together.
_MAX_DRAWS, _MAX_ROWS, _MAX_VALUES = 32, 2**16, 2**24
_FEW_DRAWS, _MISSED_ENTROPY = 4, 0.02
_MIN_EXAMPLES = 128  # The rows come from this many, if there are so many.
# Of very many classes, a row keeps its label, this many of the likeliest, and as many at random.
_KEPT_CLASSES = 128

LabelLikelihood = CategoricalLikelihood | BernoulliLikelihood
# Values of shape (draws, rows, ...), and each row's target and weight.
Rows = tuple[Tensor, Tensor, Tensor]


def class_rows(
    predictor: Predictor, likelihood: LabelLikelihood, val: Sample
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`fit_temperature`'s arguments. A row is a pixel, a token, a yes or no, or an example."""
    counts, draws = torch.ones(0, device="cpu"), _enough_draws(predictor, val)

    def parts() -> Iterator[Rows]:
        nonlocal counts
        for inputs, target in val:
            picker = _Picker(predictor, likelihood, target, val)
            logits = _thinned(predictor.outputs(inputs, draws, batch_size=None, keep=picker))
            counts, is_kept = picker.counts, picker.weights > 0
            yield logits[:, is_kept], picker.labels[is_kept], picker.weights[is_kept]

    return *_joined(parts()), counts


def number_rows(predictor: Predictor, val: Sample) -> Rows:
    """The prediction's fields and then the novelty, stacked last. Without one, that is 1."""
    return _joined(_numbers_of(predictor, *batch, val) for batch in val)


class _Picker:
    """Takes one batch's outputs in chunks, and gives logits of (draws, examples, rows, columns).

    Attributes:
        labels, weights: of each example's rows. A row that does not count has a weight of 0.
        counts: how many classes each column stands for.
    """

    labels: Tensor
    weights: Tensor
    counts: Tensor

    def __init__(
        self, predictor: Predictor, likelihood: LabelLikelihood, target: Target, val: Sample
    ) -> None:
        self._predictor, self._likelihood = predictor, likelihood
        self._target, self._val = target, val
        self._places: tuple[Tensor, Tensor] | None = None
        self._classes: Tensor | None = None  # The labels, if only some classes are kept.

    def __call__(self, chunk: Tensor) -> Tensor:
        model, likelihood = self._predictor.members[0].model, self._likelihood
        first, target = aligned_after_prompt(model, likelihood, chunk[0], self._target)
        chunk = chunk[:, :, -first.shape[1] :] if first.ndim > 1 else chunk
        is_binary = isinstance(likelihood, BernoulliLikelihood)
        dim = -1 if is_binary else likelihood.class_dim % first.ndim + 1  # type: ignore[operator]
        logits = chunk[..., None] if is_binary else chunk.movedim(dim, -1)
        if self._places is None:
            self._choose(
                *_labels_of(likelihood, first, target), 2 if is_binary else logits.size(-1)
            )
        assert self._places is not None
        examples, positions = (each.to(chunk.device) for each in self._places)
        logits = logits.reshape(*logits.shape[:2], -1, logits.shape[-1])
        logits = logits[:, examples, positions].float().cpu()
        if is_binary:
            return torch.cat([-logits / 2, logits / 2], -1)
        return logits if self._classes is None else _few_classes(logits, self._classes)

    def _choose(self, labels: Tensor, weights: Tensor, num_classes: int) -> None:
        is_soft, few = labels.ndim > weights.ndim, 2 * _KEPT_CLASSES + 1
        has_many = not is_soft and _num_draws(self._predictor) * num_classes > _MAX_DRAWS * few
        self.counts = torch.ones(few if has_many else num_classes, device="cpu")
        quota = _quota(self._predictor, len(self.counts), self._val)
        self._places, self.weights = _some_positions(weights, quota)
        self.labels = labels.reshape(len(labels), -1, *[num_classes] * is_soft)[self._places]
        if has_many:
            self.counts[-_KEPT_CLASSES:] = num_classes / _KEPT_CLASSES
            self._classes = self.labels.where(self.weights > 0, 0)
            self.labels = torch.zeros_like(self.labels)


def _labels_of(
    likelihood: LabelLikelihood, logits: Tensor, target: Target
) -> tuple[Tensor, Tensor]:
    """The label and the weight that go with each position of one draw's logits."""
    labels = values_of(target).cpu()
    if isinstance(likelihood, BernoulliLikelihood):
        ones = matched_target(labels, logits.shape)
        weights = _weights_of(target, ones.shape) * ~is_ignored(ones, likelihood.ignore_index)
        likelihood.check_target(logits, ones[weights > 0])
        return torch.stack([1 - ones.float(), ones.float()], -1), weights
    is_soft, shape = (
        likelihood.is_soft(logits, labels),
        logits.movedim(likelihood.class_dim, -1).shape,
    )
    weights = _weights_of(target, shape[:-1])
    if is_soft:
        labels = labels.movedim(likelihood.class_dim, -1)
    else:  # In a byte, the index to ignore would wrap round.
        labels = matched_target(labels if labels.is_floating_point() else labels.long(), shape[:-1])
        labels = likelihood.aligned(labels.where(weights > 0, likelihood.ignore_index))
        weights = F.pad(weights[..., 1:], (0, 1)) if likelihood.next_token else weights
        weights = weights * ~is_ignored(labels, likelihood.ignore_index)
    CategoricalLikelihood().check_target(weights.new_empty(1, shape[-1]), labels[weights > 0])
    return labels if is_soft else labels.long(), weights


def _few_classes(logits: Tensor, labels: Tensor) -> Tensor:
    """The label's logit, the largest others, and a sample in which those are masked.

    With the sample's counts, their exponentials estimate the softmax's sum at any temperature.
    """
    labels = labels[..., None].expand(len(logits), -1, -1, 1)
    of_label, others = logits.gather(-1, labels), logits.scatter(-1, labels, -math.inf)
    largest, classes = others.topk(_KEPT_CLASSES)
    sample = torch.randint(logits.shape[-1], largest.shape, device="cpu")
    rest = others.scatter_(-1, classes, -math.inf).gather(-1, sample)
    return torch.cat([of_label, largest, rest], -1)


def _numbers_of(predictor: Predictor, inputs: Inputs, target: Target, val: Sample) -> Rows:
    """Only a table's columns have a noise each."""
    prediction: Any = predictor.predict(inputs, batch_size=None).to("cpu").broadcast()
    shape = prediction.means.shape
    scores = getattr(prediction, "novelty", torch.ones(1, device="cpu"))
    fields = *prediction.tensors(), scores.view(-1, *[1] * (len(shape) - 2)).expand(shape)
    values = matched_target(values_of(target).cpu(), shape[1:])
    is_table = values.ndim == 2 and (not isinstance(target, Weighted) or target.weight.ndim == 1)
    by_row = shape[1], -1, values.shape[1] if is_table else 1
    weights = _weights_of(target, values.shape).reshape(by_row)[..., 0]
    places, weights = _some_positions(weights, _quota(predictor, len(fields) * by_row[2], val))
    examples, positions = (each.expand_as(weights)[weights > 0] for each in places)
    picked = [_thinned(f.reshape(shape[0], *by_row)[:, examples, positions]) for f in fields]
    return (
        torch.stack([field.double() for field in picked], -1),
        values.reshape(by_row)[examples, positions].double(),
        weights[weights > 0].double(),
    )


def _enough_draws(predictor: Predictor, val: Sample) -> int | None:
    """Fewer than its own, if they agree so well that more would not move the temperature.

    k draws miss about 1/k of the epistemic uncertainty, and each costs a pass of every row.
    """
    if predictor.method != "draws" or not predictor.is_stochastic:
        return None
    trial: Any = predictor.predict(next(iter(val.inputs)), _FEW_DRAWS, seed=0, batch_size=None)
    epistemic = trial.epistemic.sum().item() * _FEW_DRAWS / (_FEW_DRAWS - 1)
    needed = epistemic / max(_MISSED_ENTROPY * trial.entropy.sum().item(), 1e-12)
    return max(math.ceil(needed), _FEW_DRAWS) if needed < predictor.num_samples / 2 else None


def _num_draws(predictor: Predictor) -> int:
    return _MAX_DRAWS if predictor.is_stochastic else min(len(predictor.members), _MAX_DRAWS)


def _quota(predictor: Predictor, width: int, val: Sample) -> int:
    """How many rows of this width an example may give."""
    rows = min(_MAX_VALUES // (_num_draws(predictor) * width), _MAX_ROWS)
    return max(rows // min(val.num_examples or _MIN_EXAMPLES, _MIN_EXAMPLES), 1)


def _some_positions(weights: Tensor, quota: int) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """An index of (examples, positions) that prefers those that count, and the weights there.

    The weights grow to stand for the positions left out, so a long text still counts for more.
    """
    weights = weights.reshape(len(weights), -1)
    examples, positions = (torch.arange(size, device="cpu") for size in weights.shape)
    if len(positions) > quota:
        positions = (torch.rand_like(weights) + (weights > 0)).topk(quota).indices
        weights = weights * ((weights > 0).sum(1, keepdim=True) / quota).clamp_min(1)
    return (examples[:, None], positions), weights[examples[:, None], positions]


def _weights_of(target: Target, shape: torch.Size) -> Tensor:
    if not isinstance(target, Weighted):
        return torch.ones(shape, device="cpu")
    require_weights("the weights", target.weight)
    return aligned_weight(target.weight, shape).cpu().float()


def _thinned(draws: Tensor) -> Tensor:
    """Evenly spaced pairs of them. Those by moments are antithetic, and must stay together."""
    step = math.ceil(len(draws) / _MAX_DRAWS)
    return draws[torch.arange(len(draws), device=draws.device) // 2 % step == 0]


def _joined(parts: Iterable[Rows]) -> Rows:
    kept, size, count = [], 0, 0
    for part in parts:
        rows = max(MIN_VAL_ROWS, _MAX_VALUES // max(part[0][:, :1].numel(), 1))
        if len(part[1]) > rows:  # Data that cannot be cut, such as a graph, is one batch.
            chosen = torch.randperm(len(part[1]), device="cpu")[:rows]
            part = part[0][:, chosen], part[1][chosen], part[2][chosen]
        kept.append(part)
        size, count = size + part[0].numel(), count + len(part[1])
        if size >= _MAX_VALUES or count >= _MAX_ROWS:
            break
    if count < MIN_VAL_ROWS:
        raise InputError(
            f"the validation data has {count} targets that count, which cannot calibrate a model; "
            f"hold out at least {MIN_VAL_ROWS}, and a few hundred if you can"
        )
    values, targets, weights = zip(*kept, strict=True)
    return torch.cat(values, 1), torch.cat(targets), torch.cat(weights)
