"""Summing the Gauss–Newton matrix over the data: in full, or as each layer's Kronecker factors."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError
from bayesnn.inference.laplace.taps import Call, gradients_at
from bayesnn.kernels.reference import at_least_float32
from bayesnn.layers.correlated import Layout
from bayesnn.posteriors.correlated import MAX_AXES

# Limits on a full posterior: the values in its axes, and the products that finding them takes.
_MAX_FULL_VALUES, _MAX_FULL_WORK = 2**24, 2**34
# Each batch takes at most this many backward passes. More outputs are mixed by random signs.
_MAX_PASSES = 64
# A Kronecker factor is an average, so this many gradients over all the data are enough.
_ENOUGH_GRADIENTS = 2**16


class Curvature:
    """A sum over batches. A subclass keeps it in its own form."""

    def __init__(self, layers: Sequence[nn.Module], num_passes: int) -> None:
        self.layouts = {layer: Layout.of(layer) for layer in layers}
        self.num_passes = num_passes

    def add(self, whitened: Tensor, calls: Sequence[Call]) -> None:
        raise NotImplementedError

    @property
    def rank(self) -> int | None:
        """As for `Structure`."""
        return None

    def decompose(self, posteriors: Sequence[Any]) -> list[Tensor]:
        """Set the posteriors' axes, and return the curvature along each, in float64 on the CPU."""
        raise NotImplementedError

    def _gradients(self, whitened: Tensor, calls: Sequence[Call]) -> Iterator[dict[int, Tensor]]:
        """For each backward pass, the gradient at each call that it reaches, by index."""
        for direction in _directions(whitened, self.num_passes):
            grads = gradients_at([call.output for call in calls], whitened, direction)
            yield {i: calls[i].by_group(grad) for i, grad in enumerate(grads) if grad is not None}


def curvature_for(
    layers: Sequence[nn.Module], num_examples: int | None, num_values: int, can_be_full: bool
) -> Curvature:
    """A full one if that is small, for examples with `num_values` whitened values each."""
    passes = min(num_values, _MAX_PASSES)
    if num_examples is None:
        return KroneckerCurvature(layers, passes)
    size, rows = sum(Layout.of(layer).size for layer in layers), num_examples * passes
    values = size * min(size, rows)
    if can_be_full and values <= _MAX_FULL_VALUES and rows * values <= _MAX_FULL_WORK:
        return FullCurvature(layers, passes)
    return KroneckerCurvature(layers, min(passes, math.ceil(_ENOUGH_GRADIENTS / num_examples)))


class FullCurvature(Curvature):
    """JᵀJ over all the layers together. While J has fewer rows than columns, J itself is kept."""

    def __init__(self, layers: Sequence[nn.Module], num_passes: int) -> None:
        super().__init__(layers, num_passes)
        self.size = sum(layout.size for layout in self.layouts.values())
        self.rows: list[Tensor] = []
        self.matrix: Tensor | None = None

    def add(self, whitened: Tensor, calls: Sequence[Call]) -> None:
        patches = [_in_float64(call.patches()) for call in calls]
        for grads in self._gradients(whitened, calls):
            blocks = {
                layer: torch.zeros(len(whitened), layout.size, dtype=torch.float64, device="cpu")
                for layer, layout in self.layouts.items()
            }
            for index, grad in grads.items():
                if len(grad) != len(whitened):
                    raise InputError(
                        "a layer gets only some of a batch's examples, which the first batch did "
                        "not show; shuffle the loader, or give the data as tensors"
                    )
                own = torch.einsum("ntgo,ntgi->ngoi", _in_float64(grad), patches[index])
                blocks[calls[index].layer] += own.flatten(1)
            self.rows.append(torch.cat(list(blocks.values()), 1))
        if self.matrix is not None or sum(map(len, self.rows)) >= self.size:
            jacobian, self.rows = torch.cat(self.rows), []
            product = jacobian.T @ jacobian
            self.matrix = product if self.matrix is None else self.matrix + product

    @property
    def rank(self) -> int:
        return self.size if self.matrix is not None else sum(map(len, self.rows))

    def decompose(self, posteriors: Sequence[Any]) -> list[Tensor]:
        (posterior,) = posteriors
        if self.matrix is not None:
            return [_eigenvalues(self.matrix, posterior.axes)]
        axes, roots, _ = torch.linalg.svd(_finite(torch.cat(self.rows)).T, full_matrices=False)
        posterior.axes.copy_(axes)
        return [roots.square()]


class KroneckerCurvature(Curvature):
    """For each layer, the sum of ggᵀ over output gradients ⊗ the mean of aaᵀ over inputs.

    Each position, such as a pixel or a token, counts as an example (Grosse and Martens 2016).
    """

    def __init__(self, layers: Sequence[nn.Module], num_passes: int) -> None:
        super().__init__(layers, num_passes)
        self.outputs = {layer: _Products(layout.shape[0]) for layer, layout in self.layouts.items()}
        self.inputs = {layer: _Products(layout.shape[1]) for layer, layout in self.layouts.items()}

    def add(self, whitened: Tensor, calls: Sequence[Call]) -> None:
        # A position that reaches no output, such as padding, must not dilute the inputs' mean.
        is_used: dict[int, Tensor] = {}
        for grads in self._gradients(whitened, calls):
            for index, grad in grads.items():
                rows = grad.flatten(2).flatten(0, 1)
                self.outputs[calls[index].layer].add(rows)
                is_used[index] = (rows.abs().amax(1) > 0) | is_used.get(index, False)
        for index, used in is_used.items():
            patches = calls[index].patches().flatten(0, 1)
            patches = patches if used.all() else patches[used]
            self.inputs[calls[index].layer].add(patches.flatten(0, 1))

    def decompose(self, posteriors: Sequence[Any]) -> list[Tensor]:
        found = []
        for (layer, layout), posterior in zip(self.layouts.items(), posteriors, strict=True):
            outputs, inputs = self.outputs[layer].total(), self.inputs[layer].mean()
            if outputs.ndim == 2:  # The outputs of two groups share no input.
                group = torch.arange(len(outputs), device="cpu") * layout.groups // len(outputs)
                outputs = outputs * (group[:, None] == group)
            sides = (outputs, posterior.output_axes), (inputs, posterior.input_axes)
            found.append(torch.outer(*(_eigenvalues(*side) for side in sides)))
        return found


class _Products:
    """The sum of the outer products of rows with themselves, or its diagonal if they are long."""

    def __init__(self, size: int) -> None:
        self.shape = (size, size) if size <= MAX_AXES else (size,)
        self.sum: Tensor | None = None
        self.count = 0

    def add(self, rows: Tensor) -> None:
        rows = rows.to(at_least_float32(rows.dtype))
        product = rows.T @ rows if len(self.shape) == 2 else rows.square().sum(0)
        if self.sum is None:
            self.sum = product if product.is_mps else product.double()
        else:
            self.sum += product
        self.count += len(rows)

    def total(self) -> Tensor:
        return _in_float64(torch.zeros(self.shape) if self.sum is None else self.sum)

    def mean(self) -> Tensor:
        return self.total() / max(self.count, 1)


def _directions(values: Tensor, most: int) -> Iterator[Tensor]:
    """Directions whose outer products sum to the identity: exactly, if there may be enough.

    Random signs keep that true on average for examples that affect each other's outputs.
    """
    width = values.shape[1]
    for column in range(min(width, most)):
        signs = torch.empty_like(values).bernoulli_().mul_(2).sub_(1)
        if width <= most:
            yield signs * (torch.arange(width, device=values.device) == column)
        else:
            yield signs / math.sqrt(most)


def _eigenvalues(matrix: Tensor, axes: Tensor | None) -> Tensor:
    """Write the eigenvectors into `axes`. Without any, `matrix` is a diagonal."""
    if axes is None:
        return _finite(matrix)
    values, vectors = torch.linalg.eigh(_finite(matrix))
    axes.copy_(vectors)
    return values.clamp_min(0)


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise InputError("the curvature is not finite; check the data and the weights for NaN")
    return values


def _in_float64(values: Tensor) -> Tensor:
    return values.cpu().double()
