"""Normalisation, by stored statistics or by each example's own."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn.predicting.moments.dispatch import RandomTensor, rewrite, run
from bayesnn.predicting.moments.layout import along, average, profile, scaled
from bayesnn.predicting.moments.moments import Moments, mapped, source_along, unlinked
from bayesnn.predicting.moments.sources import Sensitivity, Source
from bayesnn.predicting.moments.values import NoRuleError, Rule


@rewrite("F.batch_norm")
def _batch_norm(
    op: Any,
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if training:
        raise NoRuleError("batch_norm with the batch's own statistics")
    if not any(isinstance(each, RandomTensor) for each in (weight, bias)):
        return run(_STORED, op, x, running_mean, running_var, weight, bias, eps)
    return _scaled(op(x, running_mean, running_var, eps=eps), weight, bias, 1)


def _by_stored_statistics(
    op: Any, x: Moments, centre: Tensor, spread: Tensor, weight: Any, bias: Any, eps: float
) -> Moments:
    slope = (spread + eps).rsqrt()
    slope = along(slope if weight is None else slope * weight, 1, x.mean.ndim)
    mean = F.batch_norm(x.mean, centre, spread, weight, bias, eps=eps)
    return mapped(x, mean, scaled(x.variance, slope * slope), slope)


@rewrite("F.instance_norm")
def _instance_norm(
    op: Any,
    x: Tensor,
    *,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if use_input_stats:
        return F.group_norm(x, x.shape[1], weight, bias, eps)
    return F.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)


@rewrite("F.group_norm")
def _group_norm(
    op: Any, x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    is_random = isinstance(x, RandomTensor)
    x = run(_GROUPS, op, x, num_groups, eps) if is_random else op(x, num_groups, eps=eps)
    return _scaled(x, weight, bias, 1)


@rewrite("F.layer_norm F.rms_norm")
def _layer_norm(
    op: Any, x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: Any = None
) -> Tensor:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    is_random = isinstance(x, RandomTensor)
    x = run(_LAST_DIMS, op, x, len(shape), eps) if is_random else op(x, shape, eps=eps)
    return _scaled(x, weight, bias, None)


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None, dim: int | None) -> Tensor:
    if weight is not None:
        x = x * (weight if dim is None else along(weight, dim, x.ndim))
    return x if bias is None else x + (bias if dim is None else along(bias, dim, x.ndim))


def _over_groups(op: Any, x: Moments, num_groups: int, eps: float) -> Moments:
    shape = x.mean.shape
    mean, variance = (part.reshape(shape[0], num_groups, -1) for part in (x.mean, x.variance))
    mean, slope = _standardised(mean, variance, [2], eps, is_centred=True)
    mean, variance = mean.reshape(shape), (variance * slope.square()).reshape(shape)
    slopes = slope.expand(-1, -1, shape[1] // num_groups).flatten(1)
    source = _source(x, mean, slopes, 1, num_groups, is_centred=True)
    return Moments(mean, variance, source, 1, x.shared)


def _over_last_dims(op: Any, x: Moments, count: int, eps: float) -> Moments:
    shape, is_centred = x.mean.shape, op is F.layer_norm
    mean, slope = _standardised(x.mean, x.variance, list(range(-count, 0)), eps, is_centred)
    # Noise that only shifts or stretches all of the values is taken out.
    kept = 1 - (mean.square() + int(is_centred)) / math.prod(shape[-count:])
    variance = x.variance * slope.square() * kept.clamp_min(0.0)
    if count == len(shape) or 1 < count < len(shape) - 1:
        return unlinked(mean, variance, x.channel_dim, x.shared)
    dim = len(shape) - 1 if count == 1 else x.channel_dim
    source = _source(x, mean, profile(slope, shape, dim), dim, 1, is_centred)
    return Moments(mean, variance, source, dim, x.shared)


def _standardised(
    mean: Tensor, variance: Tensor, dims: list[int], eps: float, is_centred: bool
) -> tuple[Tensor, Tensor]:
    """The mean, and the factor on it. The noise adds to the spread that it is divided by."""
    mean = mean - mean.mean(dims, keepdim=True) if is_centred else mean
    slope = (torch.addcmul(variance, mean, mean).mean(dims, keepdim=True) + eps).rsqrt()
    return mean * slope, slope


def _source(
    x: Moments, mean: Tensor, slopes: Tensor, dim: int | None, num_groups: int, is_centred: bool
) -> Source:
    means = profile(mean, mean.shape, dim)

    def pull(s: Sensitivity) -> Sensitivity:
        grouped = s.slopes.unflatten(2, (num_groups, -1))
        usual = average(means, s.weights).unflatten(1, (num_groups, -1))
        pulled = grouped - usual * (grouped * usual).mean(3, keepdim=True)
        pulled = pulled - grouped.mean(3, keepdim=True) if is_centred else pulled
        return s.with_slopes(pulled.flatten(2) * average(slopes, s.weights))

    return Source([(source_along(x, dim), pull)])


_STORED, _GROUPS = Rule(_by_stored_statistics), Rule(_over_groups)
_LAST_DIMS = Rule(_over_last_dims)
