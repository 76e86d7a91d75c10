"""Operations that move values about: reshapes, transposes, indexing, padding and joining."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bayesnn.predicting.moments.dispatch import RandomTensor, rewrite, rule
from bayesnn.predicting.moments.layout import has_positions, num_positions, same_shape, same_size
from bayesnn.predicting.moments.moments import (
    Moments,
    channel_numbers,
    flat_source,
    mapped,
    mean_and_variance,
    num_channels,
    scaling,
    source_along,
    unlinked,
)
from bayesnn.predicting.moments.sources import Edge, Sensitivity, Source
from bayesnn.predicting.moments.values import Kind, NoRuleError

_ALL = slice(None)


def moved(
    x: Moments,
    move: Callable[[Tensor], Tensor],
    channel_dim: int | None,
    *,
    keeps_examples: bool = True,
    mean: Tensor | None = None,
) -> Moments:
    """`move(x)`, where each value of the result is one of `x`'s, or a constant.

    Args:
        x: the operand.
        move: the operation. It fills with zeros.
        channel_dim: where the channels end up, if they stay whole and in order.
        keeps_examples: whether each example stays in its row.
        mean: the result's mean, if `move` does not give it.
    """
    mean, variance = move(x.mean) if mean is None else mean, move(x.variance)
    if not keeps_examples:
        result = unlinked(mean, variance, channel_dim or None, x.shared)
    elif channel_dim is not None and (
        has_positions(mean.shape, channel_dim) or not x.has_positions
    ):
        result = Moments(mean, variance, x.source, channel_dim, x.shared)
    else:

        def pull(s: Sensitivity) -> Sensitivity:
            numbers = move(channel_numbers(x)).reshape(1, s.slopes.shape[1], -1)
            totals = s.slopes.new_zeros(*s.slopes.shape[:2], num_channels(x) + 1)
            return Sensitivity(
                totals.scatter_add(2, numbers.expand_as(s.slopes), s.slopes)[..., 1:]
            )

        result = Moments(mean, variance, flat_source(x, variance, pull), None, x.shared)
    result.is_weight = x.is_weight and _is_no_larger(mean, x.mean)
    return result


def _is_no_larger(result: Tensor, operand: Tensor) -> bool:
    return isinstance(size := result.numel(), int) and size <= operand.numel()


def _reshaped(x: Moments, mean: Tensor) -> Moments:
    old, new, channel_dim = x.mean.shape, mean.shape, None
    if x.channel_dim is not None:
        after, channels = math.prod(old[x.channel_dim + 1 :]), old[x.channel_dim]
        dims = (d for d in range(1, len(new)) if same_size(math.prod(new[d + 1 :]), after))
        channel_dim = next((d for d in dims if same_size(new[d], channels)), None)
    keeps_examples = bool(old and new) and same_size(old[0], new[0])
    if channel_dim is not None or not keeps_examples:
        reshape = functools.partial(torch.reshape, shape=new)
        return moved(x, reshape, channel_dim, keeps_examples=keeps_examples, mean=mean)
    variance, source = x.variance.reshape(new), source_along(x, None)
    return Moments(mean, variance, source, None, x.shared, x.is_weight)


# Going before an activation gives the sweep its slope at each position, and not only their mean.
@rule("reshape flatten", Kind.LINEAR, is_view=True, overtakes=lambda activation: True)
@rule("unflatten unsqueeze", Kind.LINEAR, is_view=True)
# It drops a batch of one, so at the end it is better done to the samples.
@rule("squeeze", Kind.NONLINEAR, is_view=True)
def reshape(op: Any, x: Moments, *args: Any, **kwargs: Any) -> Moments:
    return _reshaped(x, op(x.mean, *args, **kwargs))


@rewrite("view")
def _view(op: Any, x: Tensor, *shape: Any, size: Any = None) -> Tensor:
    if shape and isinstance(shape[0], torch.dtype):
        raise NoRuleError("view as another dtype")
    return x.reshape(*shape or [size])  # The mean's strides may not be the plain tensor's.


@rewrite("view_as reshape_as")
def _reshape_as(op: Any, x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


@rule("transpose swapaxes swapdims permute movedim moveaxis t T mT", Kind.LINEAR, is_view=True)
def _permute(op: Any, x: Moments, *args: Any, **kwargs: Any) -> Moments:
    def move(tensor: Tensor) -> Tensor:
        return op(tensor, *args, **kwargs)

    # Each dimension's size here is its number.
    order = list(move(torch.empty(list(range(x.mean.ndim)), device="cpu")).shape)
    channel_dim = None if x.channel_dim is None else order.index(x.channel_dim)
    return moved(x, move, channel_dim, keeps_examples=order[:1] == [0])


@rule("__getitem__", Kind.LINEAR, is_view=True)
def _index(op: Any, x: Moments, index: Any) -> Moments:
    items = list(index) if isinstance(index, tuple) else [index]
    if not isinstance(x, Moments) or any(isinstance(item, Moments) for item in items):
        raise NoRuleError("indexing by a random value")
    if (at := next((i for i, item in enumerate(items) if item is ...), None)) is None:
        at = len(items)
    count = sum(item is not None and item is not ... for item in items)
    items[at : at + 1] = [_ALL] * (x.mean.ndim - count)
    arrays = [i for i, item in enumerate(items) if isinstance(item, Tensor | list | tuple | range)]
    # Torch puts the result of arrays that are not side by side first.
    picks = [i for i, item in enumerate(items) if item is not None and not isinstance(item, slice)]
    is_scattered = bool(arrays) and picks[-1] - picks[0] >= len(picks)
    channel_dim = None
    if x.channel_dim is not None and not arrays:
        place = [i for i, item in enumerate(items) if item is not None][x.channel_dim]
        if _is_all(items[place]):
            channel_dim = place - sum(i < place for i in picks)
    keeps_examples = bool(items) and _is_all(items[0]) and not is_scattered
    return moved(x, lambda tensor: tensor[index], channel_dim, keeps_examples=keeps_examples)


def _is_all(item: object) -> bool:
    if not isinstance(item, slice):
        return False
    return item.stop is None and same_size(item.start or 0, 0) and item.step in (None, 1)


@rewrite("", torch.ops.aten.slice)  # torch.export turns an index into this and `select`.
def _slice(op: Any, x: Tensor, dim: int, start: Any, stop: Any, step: int = 1) -> Tensor:
    return x[(_ALL,) * dim + (slice(start, stop, step),)]


@rewrite("select", torch.ops.aten.select)
def _select(op: Any, x: Tensor, dim: int, index: int) -> Tensor:
    return x[(_ALL,) * (dim % x.ndim) + (index,)]


@rule("narrow", Kind.LINEAR, is_view=True)
@rule("index_select gather", Kind.LINEAR)
def along_one_dim(op: Any, x: Moments, dim: int, *args: Any, **kwargs: Any) -> Moments:
    dim %= x.mean.ndim
    channel_dim = None if dim == x.channel_dim else x.channel_dim
    return moved(x, lambda t: op(t, dim, *args, **kwargs), channel_dim, keeps_examples=dim != 0)


@rewrite("split chunk tensor_split")
def _split(op: Any, x: RandomTensor, sections: Any = None, dim: int = 0, **named: Any) -> Any:
    sections = next(iter(named.values())) if sections is None else sections
    sizes = [part.shape[dim] for part in op(x.value.like, sections, dim)]
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(
        _parts_of(
            x,
            [
                functools.partial(Tensor.narrow, dim=dim, start=start, length=size)
                for start, size in zip(starts, sizes, strict=False)
            ],
        )
    )


@rewrite("unbind")
def _unbind(op: Any, x: RandomTensor, dim: int = 0) -> Any:
    takes = [functools.partial(Tensor.select, dim=dim, index=i) for i in range(x.shape[dim])]
    return tuple(_parts_of(x, takes))


def _parts_of(x: RandomTensor, takes: Sequence[Callable[[Tensor], Tensor]]) -> list[Tensor]:
    """Parts that do not overlap, so together they are one use of a weight."""
    parts, was_used = [], x.value.is_used
    for take in takes:
        x.value.is_used = was_used
        parts.append(take(x))
    return parts


@rule("flip", Kind.LINEAR)
def _flip(op: Any, x: Moments, *args: Any, dims: Any = None) -> Moments:
    dims = dims if dims is not None else args[0] if isinstance(args[0], Sequence) else args
    return _reordered(x, lambda tensor: tensor.flip(dims), dims)


@rule("roll", Kind.LINEAR)
def _roll(op: Any, x: Moments, shifts: Any, dims: Any) -> Moments:
    return _reordered(x, lambda tensor: tensor.roll(shifts, dims), dims)


def _reordered(x: Moments, move: Callable[[Tensor], Tensor], dims: Any) -> Moments:
    dims = [dim % x.mean.ndim for dim in (dims if isinstance(dims, Sequence) else [dims])]
    channel_dim = None if x.channel_dim in dims else x.channel_dim
    return moved(x, move, channel_dim, keeps_examples=0 not in dims)


@rule("expand broadcast_to", Kind.LINEAR, is_view=True)
@rule("repeat tile", Kind.LINEAR)
def expand(op: Any, x: Moments, *args: Any, **kwargs: Any) -> Moments:
    mean = op(x.mean, *args, **kwargs)
    old, new = x.mean.shape, mean.shape
    if len(old) < len(new) or (new and not same_size(old[0], new[0])):
        # Such as a bias. Each example gets its own copy first, which keeps the values' links.
        padded = (1,) * (len(new) - len(old)) + tuple(old)
        if not same_size(padded[0], 1):
            return unlinked(mean, op(x.variance, *args, **kwargs))
        rows = new[0], *padded[1:]
        x = unlinked(x.mean.expand(rows), x.variance.expand(rows))
    pairs = list(zip(x.mean.shape, new, strict=True))

    def move(tensor: Tensor) -> Tensor:
        if all(same_size(a, b) or same_size(a, 1) for a, b in pairs):
            return tensor.expand(new)
        return tensor.repeat([b // a for a, b in pairs])

    is_whole = x.channel_dim is not None and same_size(*pairs[x.channel_dim])
    result = moved(x, move, x.channel_dim if is_whole else None, mean=mean)
    is_copied = result.has_positions and not x.has_positions
    return dataclasses.replace(result, shared=1.0 if is_copied else x.shared, is_weight=False)


@rewrite("expand_as")
def _expand_as(op: Any, x: Tensor, other: Tensor) -> Tensor:
    return x.expand(other.shape)


@rule("F.pad", Kind.LINEAR)
def _pad(op: Any, x: Moments, pad: Any, mode: str = "constant", value: Any = None) -> Moments:
    shape, mean = x.mean.shape, op(x.mean, pad, mode, value)
    padded = {len(shape) - 1 - i // 2 for i, size in enumerate(pad) if not same_size(size, 0)}

    def move(tensor: Tensor) -> Tensor:
        return op(tensor.to(mean.dtype), pad, mode).to(tensor.dtype)

    channel_dim = None if x.channel_dim in padded else x.channel_dim
    result = moved(x, move, channel_dim, keeps_examples=0 not in padded, mean=mean)
    result.is_weight = False
    if mode != "constant" or result.source is not x.source:
        return result
    share = num_positions(shape, channel_dim) / num_positions(mean.shape, channel_dim)
    return dataclasses.replace(mapped(result, mean, result.variance, share), made_from=None)


@rule("pixel_shuffle pixel_unshuffle channel_shuffle", Kind.LINEAR)
def _shuffle(op: Any, x: Moments, *args: Any) -> Moments:
    return moved(x, lambda tensor: op(tensor, *args), None)


@rule("F.interpolate", Kind.LINEAR)
def _interpolate(op: Any, x: Moments, *args: Any, **kwargs: Any) -> Moments:
    """Neighbours are taken to vary together, so it is the stds that are interpolated."""
    variance = op(x.variance.sqrt(), *args, **kwargs).square()
    return Moments(op(x.mean, *args, **kwargs), variance, source_along(x, 1), 1, x.shared)


@rule("cat concat concatenate", Kind.LINEAR)
def cat(op: Any, tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Moments:
    # Torch skips an empty vector, whatever the others' shape. Caches start from one.
    tensors = [t for t in tensors if isinstance(t, Moments) or not same_shape(t.shape, [0])]
    parts = [mean_and_variance(each) for each in tensors]
    mean = torch.cat([m for m, _ in parts], dim := dim if axis is None else axis)
    variance = torch.cat([torch.zeros_like(m) if v is None else v for m, v in parts], dim)
    random = [each for each in tensors if isinstance(each, Moments)]
    dim, shape, shared = dim % mean.ndim, mean.shape, max(each.shared for each in random)
    channel_dim = next((each.channel_dim for each in random if each.has_positions), None)
    if dim == 0:
        return unlinked(mean, variance, channel_dim, shared)
    sizes = [m.shape[dim] for m, _ in parts]

    def edge(x: Moments, start: int, size: int) -> Edge:
        def pull(s: Sensitivity) -> Sensitivity:
            if channel_dim is not None:
                return s.with_slopes(s.slopes.narrow(2, start, size))
            slopes = s.slopes.unflatten(2, shape[1:]).narrow(dim + 1, start, size)
            return Sensitivity(slopes.flatten(2))

        if channel_dim in (None, dim):
            return source_along(x, channel_dim), pull
        return source_along(x, channel_dim), scaling(size / shape[dim], shape, channel_dim)

    places = zip(tensors, itertools.accumulate(sizes, initial=0), sizes, strict=False)
    edges = [edge(*place) for place in places if isinstance(place[0], Moments)]
    return Moments(mean, variance, Source(edges), channel_dim, shared)


@rewrite("stack")
def _stack(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
