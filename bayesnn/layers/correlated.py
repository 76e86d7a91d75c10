"""Linear and convolutional layers whose weight and bias are parts of one correlated posterior."""

import functools
from typing import Any, NamedTuple, SupportsIndex, cast

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from bayesnn.errors import InputError
from bayesnn.layers.affine import AffineLayer
from bayesnn.layers.draw import writable_draw
from bayesnn.layers.estimators import Affine
from bayesnn.layers.linearized import require_linearizing
from bayesnn.posteriors.correlated import CorrelatedPosterior, KroneckerPosterior


class Layout(NamedTuple):
    """A layer's weights as a matrix with a row for each output, and any bias as its last column."""

    weight_shape: tuple[int, ...]
    has_bias: bool
    groups: int
    is_transposed: bool

    @classmethod
    def of(cls, layer: Any) -> "Layout":
        geometry = getattr(layer, "groups", 1), getattr(layer, "transposed", False)
        return cls(tuple(layer.weight.shape), layer.bias is not None, *geometry)

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.weight_shape[1] * self.groups if self.is_transposed else self.weight_shape[0]
        return rows, torch.Size(self.weight_shape).numel() // rows + self.has_bias

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def joined(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.is_transposed:
            weight = weight.unflatten(0, (self.groups, -1)).transpose(1, 2)
        matrix = weight.reshape(self.shape[0], -1)
        return matrix if bias is None else torch.cat([matrix, bias[:, None]], 1)

    def split(self, matrix: Tensor) -> tuple[Tensor, Tensor | None]:
        weight, bias = (matrix[:, :-1], matrix[:, -1]) if self.has_bias else (matrix, None)
        if self.is_transposed:
            inputs, outputs = self.weight_shape[:2]
            weight = weight.reshape(self.groups, outputs, inputs // self.groups, -1).transpose(1, 2)
        return weight.reshape(self.weight_shape), bias


class CorrelatedLayer(AffineLayer):
    """Its matrix begins at `start` in the flattened weights of `posterior`.

    Where a posterior spans several layers, the first holds it and the others refer to it.
    """

    posterior: CorrelatedPosterior
    layout: Layout
    start: int
    layer_class: type[AffineLayer]

    @property
    def weight(self) -> Tensor:
        return self.parts_of(writable_draw(self.posterior))[0]

    @property
    def bias(self) -> Tensor | None:
        return self.parts_of(writable_draw(self.posterior))[1]

    def parts_of(self, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, out of a tensor in the shape of the posterior's mean."""
        part = weights.flatten()[self.start : self.start + self.layout.size]
        return self.layout.split(part.view(self.layout.shape))

    def _sample_weights(self) -> tuple[Tensor, Tensor | None]:
        if self.posterior.is_linearized:
            require_linearizing(self.posterior)
        return self.parts_of(self.posterior.rsample())

    def _draws_on_outputs(self) -> bool:
        hold = self.posterior.current_hold() if self.posterior.is_drawn_on_outputs else None
        return hold is not None and hold.kind == "noise"

    def _sample_outputs(self, affine: Affine, x: Tensor) -> Tensor:
        posterior = cast(KroneckerPosterior, self.posterior)
        noise = cast(Tensor, posterior.hold and posterior.hold.noise)
        mean = F.linear(x, *self.parts_of(posterior.mean))
        rows = F.pad(x, (0, 1), value=1.0) if self.layout.has_bias else x
        return mean + posterior.offset_outputs(rows, noise).to(mean.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        saved = state_dict.get(f"{prefix}posterior.mean")
        if saved is not None and saved.shape == self.layout.shape and self.posterior.mean.ndim == 1:
            from bayesnn.saving.legacy.layers import use_kronecker_posterior

            use_kronecker_posterior(self, saved)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Pickle cannot find a class made at run time by its name.
        return new_correlated, (self.layer_class,), self.__getstate__()

    def _replicate_for_data_parallel(self) -> nn.Module:
        if "posterior" in vars(self):
            raise InputError("DataParallel cannot copy a posterior that spans layers; use DDP")
        return super()._replicate_for_data_parallel()


def layers_of(posterior: nn.Module, model: nn.Module) -> list[str]:
    """The names of the correlated layers that are parts of `posterior`."""
    layers = (pair for pair in model.named_modules() if isinstance(pair[1], CorrelatedLayer))
    return [name for name, layer in layers if layer.posterior is posterior]


@functools.cache
def correlated_class(layer_class: type) -> type[CorrelatedLayer]:
    name = layer_class.__name__.replace("Bayesian", "Correlated")
    members = {"layer_class": layer_class, "__module__": __name__}
    return type(name, (CorrelatedLayer, layer_class), members)


def new_correlated(layer_class: type) -> nn.Module:
    """An empty layer. Pickled models call this by name."""
    return object.__new__(correlated_class(layer_class))
