"""Giving a plain model's layers correlated posteriors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from bayesnn import _torch
from bayesnn.convert.classes import LAYER_CLASSES
from bayesnn.huggingface import detect as hugging_face
from bayesnn.layers.correlated import Layout, correlated_class
from bayesnn.layers.linearized import linearized_class
from bayesnn.posteriors.correlated import CorrelatedPosterior, FullPosterior, KroneckerPosterior
from bayesnn.sampling.one_draw import OneDrawPerCall


@dataclass(frozen=True)
class Structure:
    """Where a model's correlated posteriors are. With it, a plain model can take the state dict.

    Attributes:
        layers: the names of the layers.
        rank: the number of axes of one full posterior over all the layers. With None, each layer
            has its own Kronecker-factored posterior.
        is_linearized: whether the model predicts through its linearisation.
    """

    layers: tuple[str, ...]
    rank: int | None
    is_linearized: bool


@torch.no_grad()
def add_posteriors(model: nn.Module, structure: Structure) -> list[CorrelatedPosterior]:
    """Convert `model` in place. Its weights become the means; axes and stds are still to be set."""
    layers: list[Any] = [model.get_submodule(name) for name in structure.layers]
    matrices = [Layout.of(layer).joined(layer.weight, layer.bias).detach() for layer in layers]
    posteriors: list[CorrelatedPosterior]
    if structure.rank is None:
        posteriors = [KroneckerPosterior(matrix.contiguous()) for matrix in matrices]
        for layer, posterior in zip(layers, posteriors, strict=True):
            posterior.is_drawn_on_outputs = type(layer) is nn.Linear and not structure.is_linearized
            _attach(layer, posterior, 0)
    else:
        mean, start = torch.cat([matrix.flatten() for matrix in matrices]), 0
        posteriors = [FullPosterior(mean, rank=structure.rank)]
        for layer, matrix in zip(layers, matrices, strict=True):
            _attach(layer, posteriors[0], start)
            start += matrix.numel()
    if structure.is_linearized:
        for posterior in posteriors:
            posterior.is_linearized = True
        plain_class: Any = type(model)
        model.__class__ = linearized_class(plain_class)
    elif model not in layers:
        OneDrawPerCall().install(model)
    hugging_face.patch(model)
    return posteriors


def _attach(layer: Any, posterior: CorrelatedPosterior, start: int) -> None:
    layout = Layout.of(layer)
    for name in "weight", "bias":
        del _torch.parameter_table(layer)[name]
    layer.__class__ = correlated_class(LAYER_CLASSES[type(layer)])
    layer.layout, layer.start, layer.estimator = layout, start, "weight"
    if start:  # Only the first layer registers a shared posterior, so that it is saved once.
        vars(layer)["posterior"] = posterior
    else:
        layer.posterior = posterior.train(layer.training)
