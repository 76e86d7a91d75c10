"""`Moments`, which every rule takes and gives, and the ways to make one from another."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bayesnn.predicting.moments.layout import (
    Shape,
    along,
    as_rows,
    average,
    fits,
    has_positions,
    num_positions,
    only_long_dim,
    profile,
    same_size,
)
from bayesnn.predicting.moments.sources import Edge, Pull, Sensitivity, Source

# It keeps a variance of zero from dividing. Its square is still a normal float32.
TINY = 1e-18
# The correlation between far positions, of noise from weights that they share. Trained
# convolutional networks have 0.2 to 0.5.
SHARED = 0.3


@dataclass(eq=False)
class Moments:
    """A random tensor.

    Attributes:
        mean: of each value.
        variance: of each value, in the same shape.
        source: where its noise comes from.
        channel_dim: the dimension that the source's slopes are for; see `layout`.
        shared: roughly, the correlation between a channel's positions.
        is_weight: whether its values are independent weights, the same for every example.
        made_from: the one value of which it is an elementwise function, and that function's slope.
    """

    mean: Tensor
    variance: Tensor
    source: Source
    channel_dim: int | None = None
    shared: float = 0.0
    is_weight: bool = False
    made_from: "tuple[Moments, Tensor | float] | None" = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.channel_dim is None:
            self.channel_dim = only_long_dim(self.mean.shape)

    @property
    def has_positions(self) -> bool:
        return has_positions(self.mean.shape, self.channel_dim)


def mean_and_variance(value: Moments | Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A plain operand has no variance."""
    return (value.mean, value.variance) if isinstance(value, Moments) else (value, None)  # type: ignore[return-value]


def unlinked(
    mean: Tensor, variance: Tensor, channel_dim: int | None = None, shared: float = 0.0
) -> Moments:
    """A value whose noise is taken to be independent of all earlier noise."""

    def fresh(sensitivity: Sensitivity) -> Tensor:
        variances = profile(variance, mean.shape, channel_dim)
        if not has_positions(mean.shape, channel_dim):
            return variances
        local = local_variance(variances, num_positions(mean.shape, channel_dim), sensitivity)
        return shared * average(variances, sensitivity.weights) + (1 - shared) * local

    return Moments(mean, variance, Source(fresh=fresh), channel_dim, shared)


def local_variance(variances: Tensor, count: int, sensitivity: Sensitivity) -> Tensor:
    """The variance of an average over `count` independent positions, given their profile."""
    if (weights := sensitivity.weights) is not None and fits(weights, variances):
        return sensitivity.local * average(variances * weights, weights)
    return average(variances, None) * (sensitivity.local / count)


def scaling(slope: Tensor | float, shape: Shape, channel_dim: int | None) -> Pull:
    """The pull of an elementwise product with `slope`."""
    if not isinstance(slope, Tensor):
        return lambda s: s if same_size(slope, 1) else s.with_slopes(s.slopes * slope)
    slopes = profile(slope, shape, channel_dim)
    is_mask = slopes.ndim == 3 and same_size(slopes.shape[2], 1)
    is_uneven = slope.ndim == len(shape) and has_positions(slope.shape, channel_dim)

    def pull(s: Sensitivity) -> Sensitivity:
        scaled = s.slopes * (factor := average(slopes, s.weights))
        if not is_mask:
            return Sensitivity(
                scaled, s.weights, s.is_uneven or is_uneven, s.local, (s.slopes, factor)
            )
        weights = slopes.abs()
        if s.weights is not None and fits(s.weights, slopes):
            weights = weights * s.weights
        return s.with_slopes(scaled)._replace(
            weights=weights / (weights.sum(1, keepdim=True) + TINY)
        )

    return pull


def mapped(x: Moments, mean: Tensor, variance: Tensor, slope: Tensor | float) -> Moments:
    """An elementwise linear function of `x`."""
    source = Source([(x.source, scaling(slope, mean.shape, x.channel_dim))])
    return Moments(mean, variance, source, x.channel_dim, x.shared, made_from=(x, slope))


def flat_source(x: Moments, variance: Tensor, pull: Pull) -> Source:
    """The source of a flat result that is made of `x`'s values, and has this variance.

    `pull` adds up the slopes of each channel of `x`. That is all for the noise that positions
    share. The rest of their noise does not add up, and is counted here.
    """
    if not x.has_positions:
        return Source([(x.source, pull)])

    def shared_pull(s: Sensitivity) -> Sensitivity:
        return Sensitivity(pull(s).slopes, is_uneven=True, local=x_shared)

    x_shared = x.shared  # The closures must not keep all of `x` alive.
    edges: list[Edge] = [(x.source, shared_pull)] if x_shared else []
    return Source(edges, lambda _: as_rows(variance) * (1 - x_shared))


def source_along(x: Moments, channel_dim: int | None) -> Source:
    """The source of `x`, for slopes along another dimension."""
    shape, source, old_dim = x.mean.shape, x.source, x.channel_dim
    if channel_dim == old_dim:
        return source
    if old_dim is not None and x.has_positions:
        sizes = math.prod(shape[1:old_dim]), shape[old_dim], math.prod(shape[old_dim + 1 :])

        def gather(s: Sensitivity) -> Sensitivity:
            return s.with_slopes(s.slopes.unflatten(2, sizes).sum((2, 4)))

        source = flat_source(x, x.variance, gather)
    if channel_dim is None or not has_positions(shape, channel_dim):
        return source

    def spread(s: Sensitivity) -> Sensitivity:
        count = num_positions(shape, channel_dim)
        if s.weights is not None and same_size(s.weights.shape[1], count):
            slopes = s.slopes.unsqueeze(2) * s.weights
        else:
            slopes = s.slopes.unsqueeze(2) / count
        positions = [size for dim, size in enumerate(shape) if dim not in (0, channel_dim)]
        slopes = slopes.expand(-1, -1, count, -1).unflatten(2, positions)
        return Sensitivity(slopes.movedim(-1, channel_dim + 1).flatten(2))

    return Source([(source, spread)])


def channel_numbers(x: Moments) -> Tensor:
    """The channel of each of its values, counting from 1."""
    shape, dim = x.mean.shape, x.channel_dim
    numbers = torch.arange(1, num_channels(x) + 1, device=x.mean.device)
    return (numbers.view(shape[1:]) if dim is None else along(numbers, dim, len(shape))).expand(
        shape
    )


def num_channels(x: Moments) -> int:
    shape = x.mean.shape
    return math.prod(shape[1:]) if x.channel_dim is None else shape[x.channel_dim]
