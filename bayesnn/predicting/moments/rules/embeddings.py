"""Embeddings."""

from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn.predicting.moments.dispatch import RandomTensor, rewrite
from bayesnn.predicting.moments.layout import as_rows, fits, same_size
from bayesnn.predicting.moments.moments import Moments
from bayesnn.predicting.moments.sources import Sensitivity, Source
from bayesnn.predicting.moments.values import NoRuleError, Value, use
from bayesnn.predicting.moments.weights import Weights

# Repeats are counted in a table of at most this size. Rows that collide there count as one.
_MAX_BUCKETS = 2**14


@rewrite("F.embedding")
def _embedding(
    op: Any, indices: Tensor, weight: RandomTensor, max_norm: Any = None, **for_training: Any
) -> Tensor:
    if max_norm is not None:
        raise NoRuleError("embedding with max_norm")
    if isinstance(indices, RandomTensor) or not isinstance(table := weight.read(), Weights):
        raise NoRuleError("embedding with indices or weights that come from random values")
    use(table)
    mean, variance = table.rows(indices)
    num_buckets = min(table.like.shape[0], _MAX_BUCKETS)

    def fresh(s: Sensitivity) -> Tensor:
        buckets = as_rows(indices).long() % num_buckets
        if same_size(count := buckets.shape[1], 1):
            return as_rows(variance)
        variances = variance.flatten(1, -2)
        is_masked = fits(s.weights, variances)
        weights = s.weights[..., 0] if is_masked else mean.new_ones(1, 1) / count  # type: ignore[index]
        weights = weights.expand_as(buckets)
        # A token has the same noise wherever it occurs, so its positions' weights add up.
        totals = mean.new_zeros(buckets.shape[0], num_buckets).scatter_add(1, buckets, weights)
        shares = s.local * weights * totals.gather(1, buckets)
        return (shares.unsqueeze(1) @ variances).squeeze(1)

    moments = Moments(mean, variance, Source(fresh=fresh), (mean.ndim - 1) or None)
    return RandomTensor(Value(mean, moments))


@rewrite("F.embedding_bag")
def _embedding_bag(
    op: Any,
    indices: Tensor,
    weight: Tensor,
    *,
    mode: str,
    max_norm: Any,
    per_sample_weights: Tensor | None,
    padding_idx: int | None,
    **others: Any,
) -> Tensor:
    if indices.ndim != 2 or mode == "max":
        raise NoRuleError('embedding_bag with offsets or mode="max"')
    rows = F.embedding(indices, weight, max_norm=max_norm)
    is_real = torch.ones_like(indices, dtype=torch.bool)
    if padding_idx is not None:
        is_real = indices != padding_idx % weight.shape[0]
    shares = is_real / is_real.sum(1, keepdim=True).clamp_min(1) if mode == "mean" else is_real
    if per_sample_weights is not None:
        shares = shares * per_sample_weights
    return (rows * shares.unsqueeze(2)).sum(1)
