"""J Σ Jᵀ for each form of posterior."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from bayesnn.devices import in_float64
from bayesnn.layers.recording import Call
from bayesnn.posteriors.correlated import FullPosterior, KroneckerPosterior
from bayesnn.predicting.closed_form.rules import precise
from bayesnn.predicting.moments.values import NoRuleError

# The outputs of one example that may be taken together. Each costs a backward pass, and more where
# a layer has several positions. With more than these, 32 draws cost less.
MAX_OUTPUTS, MAX_OUTPUTS_OVER_POSITIONS = 128, 32
# The multiplications that a full posterior may take for one example.
_MAX_FULL_WORK = 2**25
# Jacobians in the weights are made for as many examples at a time as give this many values.
_VALUES_AT_ONCE = 2**22


class Jacobian(NamedTuple):
    """The outputs' Jacobian in a layer's matrix: the sum over positions of `grads` ⊗ `patches`.

    Attributes:
        layer: the correlated layer.
        patches: of shape (examples, positions, groups, columns).
        grads: of shape (outputs, examples, positions, groups, rows in a group).

    With one position and one group, both lack those two dimensions. Gradients that all examples
    share may be given for one.
    """

    layer: Any
    patches: Tensor
    grads: Tensor

    @classmethod
    def of(cls, calls: Sequence[tuple[Call, Tensor]]) -> "Jacobian":
        """From a layer's calls with their gradients, if each call has the examples in order."""
        (first, grad), count = calls[0], calls[0][0].input.shape[0]
        if len(calls) == 1 and first.input.ndim == 2:
            return cls(first.layer, precise(with_bias_column(first)), grad)
        patches, grads = [], []
        for call, grad in calls:
            patches.append(call.patches().unflatten(0, (count, -1)))
            grad = call.by_position(grad.expand(-1, *call.output.shape))
            grads.append(grad.unflatten(0, (calls[0][1].shape[0], count, -1)))
        return cls.by_position(first.layer, torch.cat(patches, 1), torch.cat(grads, 2))

    @classmethod
    def by_position(cls, layer: Any, patches: Tensor, grads: Tensor) -> "Jacobian":
        if patches.shape[1:3] == (1, 1):
            patches, grads = patches.flatten(1), grads.flatten(2)
        return cls(layer, precise(patches), precise(grads))

    @property
    def is_outer_product(self) -> bool:
        return self.patches.ndim == 2

    def rows(self, rows: slice) -> "Jacobian":
        grads = self.grads if self.grads.shape[1] == 1 else self.grads[:, rows]
        return Jacobian(self.layer, self.patches[rows], grads)

    def dense(self) -> Tensor:
        """Of shape (examples, outputs, the matrix's rows, its columns)."""
        if self.is_outer_product:
            return self.grads.transpose(0, 1)[..., None] * self.patches[:, None, None]
        # A product for each example and group, of (outputs and rows, positions) by the patches.
        by_group = self.grads.permute(1, 3, 0, 4, 2).flatten(2, 3) @ self.patches.transpose(1, 2)
        return by_group.unflatten(2, (self.grads.shape[0], -1)).transpose(1, 2).flatten(2, 3)


def with_bias_column(call: Call) -> Tensor:
    return F.pad(call.input, (0, 1), value=1.0) if call.layer.layout.has_bias else call.input


def require_few_outputs(count: int, has_positions: bool = False) -> None:
    most = MAX_OUTPUTS_OVER_POSITIONS if has_positions else MAX_OUTPUTS
    if count > most:
        layers = "a convolution's or a token layer's" if has_positions else "these layers'"
        raise NoRuleError(
            f"{count:,} outputs an example under {layers} Laplace posterior, where over {most} "
            "cost more than draws"
        )


def covariance_of(jacobians: Iterable[Jacobian]) -> Tensor:
    """Of shape (examples, outputs, outputs), in float64, or a scalar 0 without any layer.

    A class's logits share a large variance that the softmax cancels, and float32 would round away
    the small differences that remain.
    """
    parts: list[Tensor] = []
    shared: dict[FullPosterior, list[Jacobian]] = {}
    for jacobian in jacobians:
        require_few_outputs(jacobian.grads.shape[0], not jacobian.is_outer_product)
        if isinstance(posterior := jacobian.layer.posterior, KroneckerPosterior):
            parts.append(_under_kronecker(posterior, jacobian))
        else:
            shared.setdefault(posterior, []).append(jacobian)
    parts += [_under_full(*pair) for pair in shared.items()]
    return sum(parts[1:], parts[0]) if parts else torch.zeros((), device="cpu")


def stds_along_output_axes(posterior: KroneckerPosterior, patches: Tensor) -> Tensor:
    """At one position, the layer's outputs are independent along the posterior's output axes."""
    rotated = _times(precise(patches), posterior.input_axes)
    return F.linear(rotated * rotated, (2 * posterior.log_std.to(rotated.dtype)).exp()).sqrt()


def _under_kronecker(posterior: KroneckerPosterior, jacobian: Jacobian) -> Tensor:
    layer, patches, grads = jacobian
    if jacobian.is_outer_product:
        root = _times(grads, posterior.output_axes) * stds_along_output_axes(posterior, patches)
        return _gram(root.transpose(0, 1))
    # Each side is rotated before the sum over positions if that is less work, and else after it.
    (rows, columns), num_outputs = layer.layout.shape, grads.shape[0]
    positions, groups = patches.shape[1:3]
    is_exporting = torch.compiler.is_exporting()  # The number of positions may then be unknown.
    are_patches_first = is_exporting or positions * groups < num_outputs * rows
    are_grads_first = groups == 1 and (is_exporting or positions < columns)
    std = posterior.log_std.to(patches.dtype).exp()

    def root_of(piece: Jacobian) -> Tensor:
        dense = Jacobian(
            layer,
            _times(piece.patches, posterior.input_axes if are_patches_first else None),
            _times(piece.grads, posterior.output_axes if are_grads_first else None),
        ).dense()
        dense = dense if are_patches_first else _times(dense, posterior.input_axes)
        dense = dense if are_grads_first else _times(dense.mT, posterior.output_axes).mT
        return (dense * std).flatten(2)

    pieces = pieces_of(patches.shape[0], num_outputs * rows * columns)
    return torch.cat([_gram(root_of(jacobian.rows(piece))) for piece in pieces])


def _under_full(posterior: FullPosterior, jacobians: list[Jacobian]) -> Tensor:
    size, rank = posterior.axes.shape
    _, patches, grads = jacobians[0]
    num_outputs, axes = grads.shape[0], posterior.axes.to(patches.dtype)
    std = posterior.log_std.to(patches.dtype).exp()
    # Applying the axes to the inputs first serves all the outputs at once.
    is_factored = size == rank and num_outputs > 1 and all(j.is_outer_product for j in jacobians)
    width = sum(j.layer.layout.shape[0] for j in jacobians)
    if is_factored:
        work = rank * (size + num_outputs * (width + num_outputs))
    else:
        work = num_outputs * size * rank * (1 if size == rank else 2)
    if work > _MAX_FULL_WORK:
        raise NoRuleError(
            f"{num_outputs} outputs an example under a full covariance of {size:,} weights, which "
            "costs more than draws"
        )

    def along_axes(piece: Jacobian) -> Tensor:
        block = axes[piece.layer.start :][: piece.layer.layout.size]
        by_row = piece.patches @ block.unflatten(0, piece.layer.layout.shape)
        return piece.grads.transpose(0, 1) @ by_row.transpose(0, 1)

    def covariance_for(pieces: list[Jacobian]) -> Tensor:
        if is_factored:
            first, *later = map(along_axes, pieces)
            return _gram(sum(later, first) * std)
        dense = _joined(pieces, size)
        along = dense @ axes
        if posterior.log_other_std is None:
            return _gram(along * std)
        # Subtracting squares would lose the small variance near the data to rounding.
        others = (dense - along @ axes.T) * posterior.log_other_std.to(std.dtype).exp()
        return _gram(along * std) + _gram(others)

    pieces = pieces_of(patches.shape[0], (width if is_factored else num_outputs) * size)
    return torch.cat([covariance_for([j.rows(piece) for j in jacobians]) for piece in pieces])


def _joined(jacobians: list[Jacobian], size: int) -> Tensor:
    """The Jacobian in all `size` weights. It is zero in those of a layer that was not called."""
    blocks, end = [], 0
    for jacobian in sorted(jacobians, key=lambda each: each.layer.start):
        block, gap = jacobian.dense().flatten(2), jacobian.layer.start - end
        blocks.append(F.pad(block, (gap, 0)) if gap else block)
        end = jacobian.layer.start + jacobian.layer.layout.size
    return torch.cat(blocks, 2) if end == size else F.pad(torch.cat(blocks, 2), (0, size - end))


def pieces_of(count: int, values_each: int) -> list[slice]:
    """Slices of `count` items that bound the memory. An exported graph takes them all at once."""
    if torch.compiler.is_exporting():
        return [slice(None)]
    step = max(_VALUES_AT_ONCE // max(values_each, 1), 1)
    return [slice(start, start + step) for start in range(0, max(count, 1), step)]


def _gram(root: Tensor) -> Tensor:
    root = in_float64(root)
    return root @ root.mT


def _times(values: Tensor, axes: Tensor | None) -> Tensor:
    return values if axes is None else values @ axes.to(values.dtype)
