"""A posterior over the last layer alone: it needs no gradients, and takes any number of outputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bayesnn.layers.recording import Call
from bayesnn.posteriors.correlated import KroneckerPosterior
from bayesnn.predicting.closed_form.covariance import (
    Jacobian,
    covariance_of,
    pieces_of,
    stds_along_output_axes,
    with_bias_column,
)
from bayesnn.predicting.closed_form.rules import Edge, Map, precise
from bayesnn.predicting.closed_form.tape import Node
from bayesnn.predicting.moments.noise import square_root
from bayesnn.predicting.moments.values import NoRuleError

# Under a full posterior, each position takes a product with all the axes, and a matrix of its own.
_MAX_FULL_AXES, _MAX_FULL_WIDTH = 2**18, 8


class LastLayer(NamedTuple):
    """The one random call, and the operations from its output to the model's.

    Each position, such as a token or a pixel, is sampled as if it were an example.
    """

    call: Call
    edges: list[Edge]

    @classmethod
    def behind(cls, node: Node) -> "LastLayer | None":
        """None unless the operations keep the positions apart, as pooling them does not."""
        *later, first = nodes = node.ancestry()
        if first.call is None or not all(each.is_intact() for each in nodes):
            return None
        if any(each.call is not None or len(each.parents) != 1 for each in later):
            return None
        last = cls(first.call, [each.parents[0][1] for each in reversed(later)])
        if last.call.layer.layout.groups > 1 or not all(edge.push for edge in last.edges):
            return None
        dim: int | None = last._channel_dim
        for edge in last.edges:
            dim = None if dim is None else edge.moved(dim)
        if dim is not None:
            return last
        has_one_position = math.prod(last.call.output.shape[1:]) == last.width
        return last if has_one_position and all(edge.pull for edge in last.edges) else None

    @property
    def width(self) -> int:
        return self.call.layer.layout.shape[0]

    @property
    def has_positions(self) -> bool:
        return self.call.output.ndim > 2

    def offsets(self) -> Map:
        """A map from noise of shape (draws, width) to the changes of the model's output."""
        by_position, dim = self._by_position(), self._channel_dim
        shape = self.call.output.movedim(dim, -1).shape

        def for_piece(noise: Tensor) -> Tensor:
            change = by_position(noise).reshape(noise.shape[0], *shape).movedim(-1, dim)
            for edge in self.edges:
                change = edge.push(change)  # type: ignore[misc]
            return change.contiguous()

        def for_all(noise: Tensor) -> Tensor:
            # The layer's output may be much larger than the model's, as where it keeps one token.
            parts = [for_piece(noise[piece]) for piece in pieces_of(len(noise), shape.numel())]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        return for_piece if torch.compiler.is_exporting() else for_all

    @property
    def _channel_dim(self) -> int:
        return 1 - len(self.call.layer.layout.weight_shape)

    def _by_position(self) -> Map:
        """A map from noise to the layer's changes, of shape (draws, positions, width)."""
        layer, is_dense = self.call.layer, self._channel_dim == -1
        patches = precise(with_bias_column(self.call) if is_dense else self.call.patches())
        patches = patches.reshape(-1, patches.shape[-1])
        if isinstance(layer.posterior, KroneckerPosterior):
            stds = stds_along_output_axes(layer.posterior, patches)
            if (axes := layer.posterior.output_axes) is None:
                return lambda noise: noise[:, None] * stds
            return lambda noise: (noise[:, None] * stds) @ axes.to(stds.dtype).T
        is_small = self.width <= _MAX_FULL_WIDTH and layer.posterior.axes.numel() <= _MAX_FULL_AXES
        if self.has_positions and not is_small:
            raise NoRuleError(
                f"a full covariance of {layer.layout.size:,} weights at each token or pixel, which "
                "costs more than draws"
            )
        eye = torch.eye(self.width, dtype=patches.dtype, device=patches.device)
        root = square_root(covariance_of([Jacobian(layer, patches, eye[:, None])]), patches)
        return lambda noise: (noise @ root).transpose(0, 1)
