"""The covariance of a network's outputs, from a sweep back over the sources of their noise.

Variances alone lose how units vary together, which in a trained network is most of the
uncertainty. So each rule also records a `Source`: the noise that it adds, and the slope at which
it passes on older noise. The sweep multiplies the slopes, as backpropagation does.

For dense layers that is exact to first order. Over an image or a sequence the sweep follows only
the noise that a channel's positions share, which is what survives pooling. It then costs one
position's arithmetic for each output.
"""

import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bayesnn.predicting.moments.layout import same_size

_order = itertools.count()


class Sensitivity(NamedTuple):
    """How the outputs depend on a value.

    Attributes:
        slopes: for a shift of one channel at all its positions: (outputs, examples, channels).
        weights: each position's part in that, if there is a mask: (examples, positions, 1).
        is_uneven: whether the positions' parts differ in other ways, as behind an activation.
        local: a factor on the positions' independent noise, such as the share not yet counted.
        scaled_from: earlier slopes and a factor for each channel, if these are their product.
    """

    slopes: Tensor
    weights: Tensor | None = None
    is_uneven: bool = False
    local: Tensor | float = 1.0
    scaled_from: tuple[Tensor, Tensor] | None = None

    def with_slopes(self, slopes: Tensor) -> "Sensitivity":
        return Sensitivity(slopes, self.weights, self.is_uneven, self.local)


# From the sensitivity to an operation's result, that to one of its operands.
Pull = Callable[[Sensitivity], Sensitivity]
Edge = tuple["Source", Pull]
Fresh = Callable[[Sensitivity], Tensor]


class Source:
    """Where a value's noise comes from.

    Args:
        edges: the sources of the operands.
        fresh: gives the variance that the operation itself adds to each channel's average over
            positions, as (examples, channels). That noise is independent of all other.
    """

    __slots__ = "edges", "fresh", "order"

    def __init__(self, edges: Sequence[Edge] = (), fresh: Fresh | None = None) -> None:
        self.edges, self.fresh, self.order = edges, fresh, next(_order)


def covariance(source: Source, slopes: Tensor) -> Tensor:
    """That of the outputs with these slopes on `source`, as (examples, outputs, outputs)."""
    sensitivities = {source: Sensitivity(slopes)}
    waiting: list[tuple[int, Source]] = [(-source.order, source)]
    all_slopes: list[Tensor] = []
    variances: list[Tensor] = []
    num_examples = slopes.shape[1]
    while waiting:  # The newest first, so that a source has heard from all that use it.
        _, source = heapq.heappop(waiting)
        sensitivity = sensitivities.pop(source)
        if source.fresh is not None:
            variance = source.fresh(sensitivity)
            is_whole = same_size(variance.shape[0], num_examples)
            earlier_slopes, factor = sensitivity.scaled_from or (None, None)
            if all_slopes and earlier_slopes is all_slopes[-1]:  # One term serves for both.
                variances[-1] = torch.addcmul(variances[-1], factor * factor, variance)  # type: ignore[operator]
            else:
                variances.append(variance if is_whole else variance.expand(num_examples, -1))
                all_slopes.append(sensitivity.slopes)
        for parent, pull in source.edges:
            part = pull(sensitivity)
            if (earlier := sensitivities.get(parent)) is None:
                heapq.heappush(waiting, (-parent.order, parent))
            else:
                is_uneven = earlier.is_uneven or part.is_uneven
                part = earlier.with_slopes(earlier.slopes + part.slopes)._replace(
                    is_uneven=is_uneven
                )
            sensitivities[parent] = part
    # Rounding can leave a variance just below zero.
    slopes, variance = torch.cat(all_slopes, 2), torch.cat(variances, 1).clamp_min(0.0)
    return (slopes * variance).transpose(0, 1) @ slopes.permute(1, 2, 0)
