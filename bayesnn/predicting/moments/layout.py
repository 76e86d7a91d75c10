"""A tensor as examples, channels and positions.

The examples are its first dimension and the channels are `channel_dim`. All others are positions.
With `channel_dim=None` the tensor is flat: each of an example's values is a channel.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Shape = Sequence[int]


def same_size(a: Any, b: Any) -> bool:
    """`a == b`, without tying an exported program to the sizes of its example."""
    if isinstance(is_equal := a == b, bool):
        return is_equal
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import.

    return statically_known_true(is_equal)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def position_dims(shape: Shape, channel_dim: int | None) -> list[int]:
    return [] if channel_dim is None else [d for d in range(1, len(shape)) if d != channel_dim]


def num_positions(shape: Shape, channel_dim: int | None) -> int:
    return math.prod(shape[d] for d in position_dims(shape, channel_dim))


def has_positions(shape: Shape, channel_dim: int | None) -> bool:
    if channel_dim is None or len(shape) < 3:
        return False
    return not same_size(math.prod(shape[1:channel_dim]) * math.prod(shape[channel_dim + 1 :]), 1)


def only_long_dim(shape: Shape) -> int | None:
    """The channels of a flat tensor such as (examples, channels, 1, 1)."""
    long = [d for d in range(1, len(shape)) if not same_size(shape[d], 1)]
    return long[0] if len(long) == 1 else None


def as_rows(values: Tensor) -> Tensor:
    """Of shape (examples, values)."""
    return values.unsqueeze(1) if values.ndim == 1 else values.flatten(1)


def along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    """A view of a vector that broadcasts along `dim`."""
    return vector.view(-1, *[1] * (ndim - 1 - dim))


def is_even(values: Tensor) -> bool:
    """Whether they are one value for each example and channel, expanded over the positions."""
    return values.ndim > 2 and all(same_size(stride, 0) for stride in values.stride()[2:])


def scaled(values: Tensor, factor: Tensor) -> Tensor:
    """The product. If `is_even`, it stays expanded, which costs nothing in torch."""
    if torch.compiler.is_compiling() or not is_even(values):
        return values * factor
    return (first_position(values) * factor).expand_as(values)


def first_position(values: Tensor) -> Tensor:
    return values[(slice(None),) * 2 + (slice(1),) * (values.ndim - 2)]


def profile(values: Tensor, shape: Shape, channel_dim: int | None) -> Tensor:
    """What is kept of values that broadcast to `shape`, until `average` is called.

    It is (examples, positions, channels) for a sequence, as a mask may follow. Otherwise it is
    (examples, channels): an image is averaged at once, which frees its memory.
    """
    if values.ndim < len(shape):
        values = values[(None,) * (len(shape) - values.ndim)]
    if channel_dim is None:
        is_whole = same_shape(values.shape[1:], shape[1:])
        return as_rows(values if is_whole else values.expand(-1, *shape[1:]))
    if not has_positions(values.shape, channel_dim):
        return values.flatten(1)
    if values.ndim > 3:
        return values.mean(position_dims(shape, channel_dim))
    return values.movedim(channel_dim, 2)


def blend(a: Tensor, b: Tensor, share: float) -> Tensor:
    """`torch.lerp`, which exports as many nodes, and keeps constants from being folded."""
    return torch.add(a * (1 - share), b, alpha=share)


def fits(weights: Tensor | None, profile: Tensor) -> bool:
    """Whether these are weights of the profile's positions."""
    is_sequence = weights is not None and profile.ndim == 3
    return is_sequence and same_size(weights.shape[1], profile.shape[1])  # type: ignore[union-attr]


def average(profile: Tensor, weights: Tensor | None) -> Tensor:
    """A profile's mean over the positions, of shape (examples, channels)."""
    if profile.ndim == 2:
        return profile
    if weights is not None and fits(weights, profile):
        return torch.sum(profile * weights, 1)
    return profile.mean(1)
