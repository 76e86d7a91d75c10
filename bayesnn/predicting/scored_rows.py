"""Held-out outputs and targets of any shape, as the flat rows that a calibration is fitted to."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn.errors import InputError
from bayesnn.likelihoods import (
    BernoulliLikelihood,
    CategoricalLikelihood,
)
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
from bayesnn.sampling.calls import Inputs

MIN_VAL_ROWS = 5
# The draws that calibrate, and all of their values together.
_MAX_DRAWS, _MAX_VALUES = 32, 2**24

# Values of shape (draws, rows, ...), and each row's target and weight.
Rows = tuple[Tensor, Tensor, Tensor]


def class_rows(
    predictor: Predictor,
    likelihood: CategoricalLikelihood | BernoulliLikelihood,
    inputs: Inputs,
    target: Target,
) -> Rows:
    """A row of logits for each label that counts: each pixel's, each token's, each yes or no."""
    logits = _thinned(predictor.outputs(inputs, batch_size=None)).float()
    first, target = aligned_after_prompt(predictor.members[0].model, likelihood, logits[0], target)
    logits, labels = (
        logits[:, :, -first.shape[1] :] if first.ndim > 1 else logits,
        values_of(target).cpu(),
    )
    if isinstance(likelihood, BernoulliLikelihood):
        ones = matched_target(labels, first.shape)
        weights = _weights_of(target, ones.shape) * ~is_ignored(ones, likelihood.ignore_index)
        likelihood.check_target(first, ones[weights > 0])
        logits = torch.stack([-logits / 2, logits / 2], -1)
        labels = torch.stack([1 - ones.float(), ones.float()], -1)
    else:
        is_soft, dim = likelihood.is_soft(first, labels), likelihood.class_dim % first.ndim
        logits = logits.movedim(dim + 1, -1)
        weights = _weights_of(target, logits.shape[1:-1])
        if is_soft:
            labels = labels.movedim(dim, -1)
        else:
            labels = matched_target(labels, weights.shape)
            labels = likelihood.aligned(labels.where(weights > 0, likelihood.ignore_index))
            weights = F.pad(weights[..., 1:], (0, 1)) if likelihood.next_token else weights
            weights = weights * ~is_ignored(labels, likelihood.ignore_index)
        CategoricalLikelihood().check_target(logits[0][weights > 0], labels[weights > 0])
        labels = labels if is_soft else labels.long()
    return logits[:, weights > 0], labels[weights > 0], weights[weights > 0]


def number_rows(predictor: Predictor, inputs: Inputs, target: Target) -> Rows:
    """The prediction's fields, stacked last. Only a table's columns have a noise each."""
    prediction: Any = predictor.predict(inputs, batch_size=None).broadcast()
    fields = torch.stack([_thinned(each).cpu() for each in prediction.tensors()], -1).double()
    values = matched_target(values_of(target).cpu(), fields.shape[1:-1]).double()
    weights = _weights_of(target, values.shape).double()
    is_table = values.ndim == 2 and (not isinstance(target, Weighted) or target.weight.ndim == 1)
    width = values.shape[1] if is_table else 1
    fields = fields.reshape(len(fields), -1, width, fields.shape[-1])
    values, weights = values.reshape(-1, width), weights.reshape(-1, width)[:, 0]
    return fields[:, weights > 0], values[weights > 0], weights[weights > 0]


def _weights_of(target: Target, shape: torch.Size) -> Tensor:
    if not isinstance(target, Weighted):
        return torch.ones(shape, device="cpu")
    require_weights("the weights", target.weight)
    return aligned_weight(target.weight, shape).cpu().float()


def _thinned(draws: Tensor) -> Tensor:
    """Evenly spaced pairs of them. Those by moments are antithetic, and must stay together."""
    step = math.ceil(len(draws) / _MAX_DRAWS)
    return draws[torch.arange(len(draws), device=draws.device) // 2 % step == 0]


def joined(parts: Iterator[Rows]) -> Rows:
    kept, size = [], 0
    for part in parts:
        rows = max(MIN_VAL_ROWS, _MAX_VALUES // max(part[0][:, :1].numel(), 1))
        if len(part[1]) > rows:  # Of a map's pixels, or a text's tokens.
            chosen = torch.randperm(len(part[1]), device="cpu")[:rows]
            part = part[0][:, chosen], part[1][chosen], part[2][chosen]
        kept.append(part)
        if (size := size + part[0].numel()) >= _MAX_VALUES:
            break
    values, targets, weights = zip(*kept, strict=True)
    if (count := sum(map(len, targets))) < MIN_VAL_ROWS:
        raise InputError(
            f"the validation data has {count} targets that count, which cannot calibrate a model; "
            f"hold out at least {MIN_VAL_ROWS}, and a few hundred if you can"
        )
    return torch.cat(values, 1), torch.cat(targets), torch.cat(weights)
