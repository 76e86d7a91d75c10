"""Every layer's distance from its training features, in a few steps that serve all the layers."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from bayesnn.predicting.novelty.clusters import Clusters, Sizes

_MIN_DISTANCE, _MIN_SQUARED_NORM, _NEVER_NEAREST = 1e-4, 1e-20, 1e30


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Set any autocast aside. A distance is a small difference of large sums."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


class Float32Module(nn.Module):
    """Its buffers follow a move or a cast, but never below float32."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def at_least_float32(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype.itemsize >= 4 else tensor.to(result.device)

        return super()._apply(at_least_float32, recurse)

    def _add_buffers(self, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))


class Distances(Float32Module):
    """Takes the layers' features side by side.

    Attributes:
        members: for each layer, a 1 at each of its features.
        powers: a layer's features are first multiplied by their squared norm to this power.
        centre, weights, projection, intercepts: each layer's `Clusters`, padded to one size. The
            projection holds the axes, and then the slopes.
    """

    members: Tensor
    powers: Tensor
    centre: Tensor
    weights: Tensor
    projection: Tensor
    intercepts: Tensor

    def __init__(self, widths: Sequence[int], rank: int, num_clusters: int) -> None:
        super().__init__()
        self.widths, self.rank, self.num_clusters = list(widths), rank, num_clusters
        width, layers = sum(widths), len(widths)
        self._add_buffers(members=(layers, width), powers=(layers,), centre=(width,))
        self._add_buffers(weights=(layers, width), projection=(width, rank + num_clusters))
        self._add_buffers(intercepts=(layers, num_clusters))

    @classmethod
    def fit(
        cls,
        rows: Tensor,
        labels: Tensor | None,
        widths: Sequence[int],
        is_damped: Sequence[bool],
        sizes: Sizes,
    ) -> "Distances":
        """A damped layer's features are divided by the root of their norm.

        Otherwise faint inputs all lie near each other, and pass for familiar. The whole norm would
        hide an input that is far too strong.
        """
        powers, layers = [-0.25 if each else 0.0 for each in is_damped], []
        for features, power in zip(rows.split(list(widths), 1), powers, strict=True):
            norms = features.square().sum(1, keepdim=True).clamp_min(_MIN_SQUARED_NORM)
            layers.append(Clusters.of(features * norms**power, labels, sizes))
        rank = max(1, *(each.axes.shape[1] for each in layers))
        result = cls(widths, rank, max(len(each.intercepts) for each in layers))
        result.members[:] = torch.block_diag(*map(torch.ones, widths))
        result.powers[:] = torch.tensor(powers)
        result.centre[:] = torch.cat([each.centre for each in layers])
        result.weights[:] = torch.block_diag(*(each.weights for each in layers))
        result.intercepts.fill_(_NEVER_NEAREST)
        blocks = result.projection.split(result.widths)
        for each, block, intercepts in zip(layers, blocks, result.intercepts, strict=True):
            block[:, : each.axes.shape[1]] = each.axes
            block[:, rank : rank + len(each.intercepts)] = each.slopes
            intercepts[: len(each.intercepts)] = each.intercepts
        return result

    def forward(self, rows: Tensor) -> Tensor:
        """The log of each layer's distance to its nearest cluster, and then from its centre."""
        members, weights, projection = (
            each if each.dtype == rows.dtype else each.to(rows.dtype)
            for each in (self.members, self.weights, self.projection)
        )
        norms = F.linear(rows * rows, members).clamp_min(_MIN_SQUARED_NORM)
        z = (norms**self.powers @ members).mul_(rows).sub_(self.centre)
        from_centre = F.linear(z * z, weights)
        # Slices, because `split` exports as a sequence, which ONNX Runtime is slow with.
        spans = itertools.pairwise(itertools.accumulate(self.widths, initial=0))
        projected = torch.cat([z[:, start:end] @ projection[start:end] for start, end in spans], 1)
        projected = projected.unflatten(1, (len(self.widths), -1))
        along, towards = projected[..., : self.rank], projected[..., self.rank :]
        nearest = from_centre - (along * along).sum(2) + (towards + self.intercepts).amin(2)
        return torch.cat([nearest, from_centre], 1).clamp_min(_MIN_DISTANCE).log()
