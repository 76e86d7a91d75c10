"""Sums, means and maxima, over dimensions or over windows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayesnn.predicting.moments.dispatch import RandomTensor, rewrite, rule, run
from bayesnn.predicting.moments.layout import (
    as_rows,
    blend,
    first_position,
    has_positions,
    is_even,
    same_size,
)
from bayesnn.predicting.moments.moments import SHARED, Moments, scaling, source_along, unlinked
from bayesnn.predicting.moments.rules.activations import INCREASING, rectified
from bayesnn.predicting.moments.rules.arithmetic import multiply
from bayesnn.predicting.moments.sources import Edge, Sensitivity, Source
from bayesnn.predicting.moments.values import Kind, NoRuleError, Rule, Value, name_of


def _dims_of(ndim: int, dim: Any) -> list[int]:
    dims = [] if dim is None else dim if isinstance(dim, Sequence) else [dim]
    return sorted(d % ndim for d in dims) or list(range(ndim))


def _numpy_style(op: Any, dim: Any, keepdim: bool, named: dict[str, Any]) -> tuple[Any, bool]:
    for name, value in named.items():
        if name not in ("axis", "keepdims") and value is not None:
            raise NoRuleError(f"{name_of(op)} with {name}=")
    return named.get("axis", dim), named.get("keepdims", keepdim)


@rewrite("sum mean")
def _sum_or_mean(op: Any, x: RandomTensor, *args: Any, **kwargs: Any) -> Tensor:
    # Samples will do after a softmax. They will not for positions, whose shared noise they lack.
    kind = Kind.LINEAR if x.value.refusal and x.ndim <= 2 else Kind.LAYER
    return run(Rule(_total, kind), op, x, *args, **kwargs)


def _total(op: Any, x: Moments, dim: Any = None, keepdim: bool = False, **named: Any) -> Moments:
    dim, keepdim = _numpy_style(op, dim, keepdim, named)
    shape, dims = x.mean.shape, _dims_of(x.mean.ndim, dim)
    count, is_mean = math.prod(shape[d] for d in dims), name_of(op) == "mean"
    mean, variance = op(x.mean, dims, keepdim), x.variance.sum(dims, keepdim)
    if x.shared and len(shape) > 2 and (over := [d for d in dims if d != x.channel_dim]):
        together = x.variance.sqrt().sum(over, keepdim=True).square().sum(dims, keepdim)
        variance = blend(variance, together, x.shared)
    variance = variance / (count * count) if is_mean else variance
    channel_dim = None
    if x.channel_dim is not None and x.channel_dim not in dims:
        channel_dim = x.channel_dim - (0 if keepdim else sum(d < x.channel_dim for d in dims))
    if 0 in dims:
        return unlinked(mean, variance, channel_dim or None, x.shared)
    if channel_dim is not None:
        source = Source([(x.source, scaling(1 if is_mean else count, shape, channel_dim))])
        return Moments(mean, variance, source, channel_dim, x.shared)

    def pull(s: Sensitivity) -> Sensitivity:
        kept = [1 if d in dims else size for d, size in enumerate(shape)]
        slopes = (s.slopes / count if is_mean else s.slopes).unflatten(2, kept[1:])
        return Sensitivity(slopes.expand(-1, -1, *shape[1:]).flatten(2))

    return Moments(mean, variance, Source([(source_along(x, None), pull)]), None, x.shared)


def _window_dims(op: Any, x: Moments) -> list[int]:
    dims = list(range(2, x.mean.ndim))
    if f"{len(dims)}d" not in name_of(op):
        raise NoRuleError(f"{name_of(op)} on an input with no batch dimension")
    return dims


@rule("F.adaptive_avg_pool1d F.adaptive_avg_pool2d F.adaptive_avg_pool3d")
def _adaptive_average(op: Any, x: Moments, output_size: Any) -> Moments:
    dims = _window_dims(op, x)
    if output_size == 1 or (isinstance(output_size, Sequence) and set(output_size) == {1}):
        return _total(torch.mean, x, dims, keepdim=True)
    mean = op(x.mean, output_size)
    count = math.prod(math.ceil(x.mean.shape[d] / mean.shape[d]) for d in dims)
    return _averaged(x, mean, op(x.variance, output_size), count)


@rule("F.avg_pool1d F.avg_pool2d F.avg_pool3d")
def _average(op: Any, x: Moments, kernel_size: Any, *args: Any, **kwargs: Any) -> Moments:
    if kwargs.get("divisor_override") or (len(args) > 4 and args[4]):
        raise NoRuleError(f"{name_of(op)} with divisor_override")
    dims = _window_dims(op, x)
    sizes = kernel_size if isinstance(kernel_size, Sequence) else [kernel_size]
    count = math.prod(sizes) if len(sizes) > 1 else sizes[0] ** len(dims)
    mean, variance = (op(part, kernel_size, *args, **kwargs) for part in (x.mean, x.variance))
    return _averaged(x, mean, variance, count)


def _averaged(x: Moments, mean: Tensor, variance: Tensor, count: int) -> Moments:
    kept = x.shared + (1 - x.shared) / count
    shared = x.shared / kept if isinstance(count, int) else x.shared
    return Moments(mean, variance * kept, source_along(x, 1), 1, shared)


@rule(
    "F.max_pool1d F.max_pool2d F.max_pool3d "
    "F.adaptive_max_pool1d F.adaptive_max_pool2d F.adaptive_max_pool3d",
    overtakes=INCREASING.__contains__,
)
def _max_pool(op: Any, x: Moments, *args: Any, **kwargs: Any) -> Moments:
    """Neighbours vary together, so noise seldom changes which is the largest."""

    def pool(tensor: Tensor) -> Tensor:
        if tensor.ndim == 4 and tensor.is_cpu and not torch.compiler.is_compiling():
            # Torch is ten times as fast with the channels last.
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        return op(tensor, *args, **kwargs).contiguous()

    dims, mean = _window_dims(op, x), pool(x.mean)
    if not has_positions(mean.shape, 1) and _covers_all(op, x, *args, **kwargs):
        return _largest(torch.amax, x, dims, keepdim=True)
    variance = (
        first_position(x.variance).expand_as(mean) if is_even(x.variance) else pool(x.variance)
    )
    return Moments(mean, variance, source_along(x, 1), 1, x.shared)


def _covers_all(op: Any, x: Moments, size: Any, *args: Any, **kwargs: Any) -> bool:
    sizes = size if isinstance(size, Sequence) else [size] * (x.mean.ndim - 2)
    return "adaptive" in name_of(op) or all(map(same_size, sizes, x.mean.shape[2:]))


@rule("amax", overtakes=INCREASING.__contains__)
def _largest(op: Any, x: Moments, dim: Any = None, keepdim: bool = False, **named: Any) -> Moments:
    dim, keepdim = _numpy_style(op, dim, keepdim, named)
    dims = _dims_of(x.mean.ndim, dim)
    # Each value that might pass the largest mean adds its expected excess, as for two Gaussians.
    top = x.mean.amax(dims, keepdim=True)
    is_top = (x.mean == top).to(top.dtype)
    is_top = is_top / is_top.sum(dims, keepdim=True)
    top_variance = (is_top * x.variance).sum(dims, keepdim=True)
    is_over_positions = x.has_positions and x.channel_dim not in dims and 0 not in dims
    shared = x.shared if is_over_positions else 0.0
    excess, _, chance = rectified(x.mean - top, (1 - shared) * (x.variance + top_variance))
    # Rivals overlap. This power fits the expected largest of 2 to 16 equal ones within 3%.
    overlap = chance.sum(dims, keepdim=True).clamp_min(1.0) ** 0.75
    mean = top + (excess * (1 - is_top)).sum(dims, keepdim=True) / overlap
    odds = chance / (1 - chance)
    wins = odds / odds.sum(dims, keepdim=True)
    kept = shared + (1 - shared) * wins.square().sum(dims, keepdim=True).sqrt()
    variance = kept * (wins * x.variance).sum(dims, keepdim=True)
    # To first order it is the sum of the values, each by its chance of being the largest.
    linear = _total(torch.sum, multiply(torch.mul, x, wins), dims, keepdim)
    mean, variance = mean.reshape(linear.mean.shape), variance.reshape(linear.mean.shape)
    explained = (wins.square() * x.variance).sum(dims, keepdim)
    if not is_over_positions:
        return _with_rest(linear, mean, variance, explained, 1.0)
    # Few positions win, so their own noise does not average out as the sweep would have it.
    count = math.prod(x.mean.shape[d] for d in dims)
    local = count * as_rows(wins.square().sum(dims)).mean(1, keepdim=True)
    explained = shared * variance + max(0, 1 - shared / SHARED) * explained
    return _with_rest(linear, mean, variance, explained, local)


def _with_rest(
    linear: Moments, mean: Tensor, variance: Tensor, explained: Tensor, local: Tensor | float
) -> Moments:
    rest = unlinked(mean, (variance - explained).clamp_min(0.0), linear.channel_dim)
    edges: list[Edge] = [
        (linear.source, lambda s: s._replace(local=s.local * local)),
        (rest.source, lambda s: s),
    ]
    return Moments(mean, variance, Source(edges), linear.channel_dim, linear.shared)


@rewrite("amin")
def _smallest(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return -torch.amax(-x, *args, **kwargs)


@rewrite("max min")
def _extreme(op: Any, x: Tensor, dim: Any = None, keepdim: bool = False, **named: Any) -> Any:
    name = name_of(op)
    if isinstance(dim, Tensor):
        raise NoRuleError(f"{name} of two tensors")
    values = (torch.amax if name == "max" else torch.amin)(x, dim, keepdim, **named)
    if dim is None and "axis" not in named:
        return values
    like = values.value.like  # type: ignore[attr-defined]
    indices = RandomTensor(Value(like, refusal=f"the indices of {name}"))
    return getattr(torch.return_types, name)([values, indices])
