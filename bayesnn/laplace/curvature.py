"""Summing the Gauss–Newton matrix over the data: in full, or as each layer's Kronecker factors.

The matrix is JᵀJ, where J is the Jacobian of the `whitened` outputs in the weights. A row of J is
built from a layer's recorded inputs and output gradients, at the positions of one example.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Normal

from bayesnn.devices import cpu_fallback, has_float64
from bayesnn.errors import InputError
from bayesnn.kernels.reference import at_least_float32
from bayesnn.layers.correlated import Layout
from bayesnn.layers.grouping import find_groupings
from bayesnn.layers.recording import Calls, gradients_by_layer, patches_of
from bayesnn.likelihoods import BernoulliLikelihood, CategoricalLikelihood, Likelihood
from bayesnn.likelihoods.targets import is_ignored, matched_target
from bayesnn.posteriors.correlated import MAX_AXES

# Limits on a full posterior: the values in its axes, and the products that finding them takes.
_MAX_FULL_VALUES, _MAX_FULL_WORK = 2**24, 2**34
# Each batch takes at most this many backward passes. More outputs are mixed by random signs.
_MAX_PASSES = 64
# A Kronecker factor is an average, so this many gradients over all the data are enough.
_ENOUGH_GRADIENTS = 2**16
# Where examples share positions, a full posterior takes a backward pass for each of the data's
# values. These limit the passes, and their number times a batch's rows and the model's weights.
_MAX_SHARED_PASSES, _MAX_SHARED_WORK = 2**13, 2**36
# Targets drawn for each example, where the Fisher information has no closed form here.
_SAMPLED_TARGETS = 16


class Curvature(ABC):
    """The Gauss–Newton matrix, as a sum over batches."""

    def __init__(self, layers: Sequence[nn.Module], num_passes: int) -> None:
        self.layouts = {layer: Layout.of(layer) for layer in layers}
        self.num_passes = num_passes

    @abstractmethod
    def add(self, whitened: Tensor, calls: Calls) -> None:
        """Add one batch."""

    @property
    def rank(self) -> int | None:
        """As for `Structure`."""
        return None

    @abstractmethod
    def decompose(self, posteriors: Sequence[Any]) -> list[Tensor]:
        """Set the posteriors' axes, and return the curvature along each, in float64 on the CPU."""


class Usage(NamedTuple):
    """What a trial shows of how a model uses its layers.

    Attributes:
        num_values: how many whitened outputs an example has.
        is_shared: whether a position of some layer serves several examples.
        pooled: the layers in which one output value draws on several positions.
    """

    num_values: int
    is_shared: bool
    pooled: set[nn.Module]

    @classmethod
    def of(cls, whitened: Tensor, calls: Calls, last: Collection[nn.Module]) -> "Usage":
        groupings, pooled = find_groupings(whitened, calls), set()
        # Take each example's largest value, since those of ignored targets are zero.
        largest = whitened.abs().argmax(1, keepdim=True)
        direction = torch.zeros_like(whitened).scatter_(1, largest, 1)
        for layer, grad in gradients_by_layer(calls, whitened, direction):
            if (grouping := groupings.get(layer)) is None or grouping.positions.shape[1] == 1:
                continue
            is_folded = sum(len(call.output) for call in calls[layer]) != len(whitened)
            # A hidden convolution keeps the usual factors, unless an example is several images.
            if isinstance(layer, nn.Linear) or layer in last or is_folded:
                num_reached = (grouping(grad).flatten(2) != 0).any(2).sum(1)
                if num_reached.max() != 1:  # If it is 0, another output may pool them.
                    pooled.add(layer)
        return cls(whitened.shape[1], None in groupings.values(), pooled)


def curvature_for(
    layers: Sequence[nn.Module], usages: Sequence[Usage], num_examples: int | None, cost: int
) -> Curvature:
    """An empty curvature: full if that is cheap. `cost` counts a backward pass's products."""
    num_values = max(usage.num_values for usage in usages)
    pooled = {layer for usage in usages for layer in usage.pooled}
    passes = min(num_values, _MAX_PASSES)
    if num_examples is None:
        return KroneckerCurvature(layers, passes, pooled)
    is_shared = any(usage.is_shared for usage in usages)
    full_passes = num_values if is_shared else passes
    size, rows = sum(Layout.of(layer).size for layer in layers), num_examples * full_passes
    values = size * min(size, rows)
    is_small = values <= _MAX_FULL_VALUES and rows * values <= _MAX_FULL_WORK
    is_slow = is_shared and (rows > _MAX_SHARED_PASSES or rows * cost > _MAX_SHARED_WORK)
    is_one_tensor = len({(p.dtype, p.device) for layer in layers for p in layer.parameters()}) == 1
    if is_small and is_one_tensor and not is_slow:
        return FullCurvature(layers, full_passes)
    passes = min(passes, math.ceil(_ENOUGH_GRADIENTS / num_examples))
    return KroneckerCurvature(layers, passes, pooled)


class FullCurvature(Curvature):
    """JᵀJ over all the layers together. While J has fewer rows than columns, J itself is kept."""

    def __init__(self, layers: Sequence[nn.Module], num_passes: int) -> None:
        super().__init__(layers, num_passes)
        self.size = sum(layout.size for layout in self.layouts.values())
        self.rows: list[Tensor] = []
        self.matrix: Tensor | None = None

    def add(self, whitened: Tensor, calls: Calls) -> None:
        groupings: dict[nn.Module, Any] = find_groupings(whitened, calls)
        passes = self.num_passes
        # If examples share a position, no pass can tell them apart. The batch is then one example.
        if None in groupings.values():
            groupings = dict.fromkeys(groupings, _as_one_example)
            whitened, passes = whitened.reshape(1, -1), passes * len(whitened)
        calls = {layer: calls[layer] for layer in groupings}
        patches = {
            layer: _in_float64(groupings[layer](patches_of(calls[layer]))) for layer in calls
        }
        for direction in _directions(whitened, passes):
            blocks = {
                layer: torch.zeros(len(whitened), layout.size, dtype=torch.float64, device="cpu")
                for layer, layout in self.layouts.items()
            }
            for layer, grad in gradients_by_layer(calls, whitened, direction):
                grad = _in_float64(groupings[layer](grad))
                blocks[layer] = torch.einsum("ntgo,ntgi->ngoi", grad, patches[layer]).flatten(1)
            self.rows.append(_finite(torch.cat(list(blocks.values()), 1)))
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
        axes, roots, _ = torch.linalg.svd(torch.cat(self.rows).T, full_matrices=False)
        posterior.axes.copy_(axes)
        return [roots.square()]


class KroneckerCurvature(Curvature):
    """For each layer, the sum of ggᵀ over output gradients ⊗ the mean of aaᵀ over inputs.

    Each position, such as a pixel or a token, counts as an example (Grosse and Martens 2016). That
    is wrong where one output subtracts or averages several positions. So in the `pooled` layers,
    the input factor is the mean of abᵀ over each pair of an example's positions, weighted by their
    gradients' dot product. This is exact for a layer with one output.
    """

    def __init__(
        self, layers: Sequence[nn.Module], num_passes: int, pooled: Collection[nn.Module]
    ) -> None:
        super().__init__(layers, num_passes)
        self.pooled = pooled
        self.outputs = {layer: _Products(layout.shape[0]) for layer, layout in self.layouts.items()}
        self.inputs = {layer: _Products(layout.shape[1]) for layer, layout in self.layouts.items()}

    def add(self, whitened: Tensor, calls: Calls) -> None:
        pooled = {layer: calls[layer] for layer in calls if layer in self.pooled}
        groupings = find_groupings(whitened, pooled) if pooled else {}
        # A position that reaches no output, such as padding, must not dilute the inputs' mean.
        is_used: dict[nn.Module, Tensor] = {}
        for direction in _directions(whitened, self.num_passes):
            for layer, grad in gradients_by_layer(calls, whitened, direction):
                rows = grad.flatten(1)
                self.outputs[layer].add(rows)
                if layer in groupings:
                    # Examples may share a position here, though none did in the trial.
                    group = groupings[layer] or _each_as_an_example
                    self.inputs[layer].add_pairs(group(patches_of(calls[layer])), group(grad))
                else:
                    is_used[layer] = (rows.abs().amax(1) > 0) | is_used.get(layer, False)
        for layer, used in is_used.items():
            patches = patches_of(calls[layer])
            self.inputs[layer].add((patches if used.all() else patches[used]).flatten(0, 1))

    def decompose(self, posteriors: Sequence[Any]) -> list[Tensor]:
        curvatures = []
        for (layer, layout), posterior in zip(self.layouts.items(), posteriors, strict=True):
            outputs, inputs = self.outputs[layer].total(), self.inputs[layer].mean()
            if outputs.ndim == 2:  # The outputs of two groups share no input.
                group = torch.arange(len(outputs), device="cpu") * layout.groups // len(outputs)
                outputs = outputs * (group[:, None] == group)
            sides = (outputs, posterior.output_axes), (inputs, posterior.input_axes)
            curvatures.append(torch.outer(*(_eigenvalues(*side) for side in sides)))
        return curvatures


class _Products:
    """The sum of the outer products of rows with themselves, or its diagonal if they are long."""

    def __init__(self, size: int) -> None:
        self.shape = (size, size) if size <= MAX_AXES else (size,)
        self.sum: Tensor | None = None
        self.weight = 0.0

    def add(self, rows: Tensor) -> None:
        rows = rows.to(at_least_float32(rows.dtype))
        self._add(rows, rows, len(rows))

    def add_pairs(self, patches: Tensor, grads: Tensor) -> None:
        """Aᵀ G Gᵀ A for each example, from shapes (examples, positions, groups, channels)."""
        dtype = at_least_float32(patches.dtype)
        patches, grads = (part.to(dtype).transpose(1, 2) for part in (patches, grads))
        if grads.shape[2] < grads.shape[3]:  # Whichever order takes less room.
            left, right = patches, (grads @ grads.mT) @ patches
        else:
            left = right = grads.mT @ patches
        self._add(left.flatten(0, 2), right.flatten(0, 2), grads.square().sum().item())

    def _add(self, left: Tensor, right: Tensor, weight: float) -> None:
        product = left.T @ right if len(self.shape) == 2 else (left * right).sum(0)
        if self.sum is None:
            self.sum = product.double() if has_float64(product.device) else product
        else:
            self.sum += product
        self.weight += weight

    def total(self) -> Tensor:
        return _in_float64(torch.zeros(self.shape) if self.sum is None else self.sum)

    def mean(self) -> Tensor:
        return self.total() / (self.weight or 1)


def _as_one_example(values: Tensor) -> Tensor:
    return values[None]


def _each_as_an_example(values: Tensor) -> Tensor:
    return values[:, None]


def _directions(values: Tensor, max_count: int) -> Iterator[Tensor]:
    """Directions for backward passes, whose outer products sum to the identity.

    The sum is exact if `max_count` allows a direction for each value. The random signs make it
    right on average otherwise, and also where examples affect each other's outputs.
    """
    width = values.shape[1]
    for column in range(min(width, max_count)):
        signs = torch.empty_like(values).bernoulli_().mul_(2).sub_(1)
        if width <= max_count:
            yield signs * (torch.arange(width, device=values.device) == column)
        else:
            yield signs / math.sqrt(max_count)


def _eigenvalues(matrix: Tensor, axes: Tensor | None) -> Tensor:
    """Write the eigenvectors into `axes`. Without any, `matrix` is a diagonal."""
    if axes is None:
        return _finite(matrix).clamp_min(0)
    values, vectors = torch.linalg.eigh(_finite(matrix))
    axes.copy_(vectors)
    return values.clamp_min(0)


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise InputError("the curvature is not finite; check the data and the weights for NaN")
    return values


def _in_float64(values: Tensor) -> Tensor:
    return values.cpu().double()


# The likelihood's part.


def whitened(likelihood: Likelihood, output: Tensor, target: Tensor) -> Tensor:
    """z, of shape (examples, values), such that (dz/dw)ᵀ (dz/dw) is the Gauss–Newton matrix.

    The likelihood's own parameters must be frozen.
    """
    distribution = likelihood(output)
    if type(distribution) is Categorical:
        log_probs = distribution.logits.clamp_min(torch.finfo(distribution.logits.dtype).min)
        values = (log_probs.detach() / 2).exp() * log_probs
    elif type(distribution) is Bernoulli:
        logits = distribution.logits
        values = ((logits.sigmoid() * (-logits).sigmoid()).sqrt().detach() * logits)[..., None]
    elif type(distribution) is Normal:
        mean, std = distribution.loc, distribution.scale
        parts = [mean / std.detach()]
        if std.requires_grad:
            parts.append(math.sqrt(2) * std.log())
        values = torch.stack(parts, -1)
    else:  # The Fisher information is the variance of the score.
        with cpu_fallback(output.device):
            targets = distribution.sample((_SAMPLED_TARGETS,))
        scores = distribution.log_prob(targets)
        values = scores.movedim(0, -1) / math.sqrt(_SAMPLED_TARGETS)
    if (ignored := _ignored(likelihood, output, target, values.shape[:-1])) is not None:
        values = values.masked_fill(ignored[..., None], 0)
    return values.reshape(len(output), -1)


def _ignored(
    likelihood: Likelihood, output: Tensor, target: Tensor, shape: torch.Size
) -> Tensor | None:
    if isinstance(likelihood, BernoulliLikelihood):
        return is_ignored(matched_target(target, shape), likelihood.ignore_index)
    if isinstance(likelihood, CategoricalLikelihood) and not likelihood.is_soft(output, target):
        return likelihood.aligned(matched_target(target, shape).long()) == likelihood.ignore_index
    return None
