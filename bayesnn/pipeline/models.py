"""A network with its input scaling, its temperature and its likelihood, as a config describes."""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from bayesnn.data.schema import Schema
from bayesnn.likelihoods import (
    Likelihood,
)
from bayesnn.likelihoods.lognormal import OnLogScale
from bayesnn.pipeline.likelihoods import likelihood_for
from bayesnn.pipeline.methods import MethodOptions, method_of
from bayesnn.pipeline.networks import call_factory, reference_network
from bayesnn.pipeline.options import ModelOptions
from bayesnn.pipeline.table.network import TableDesign
from bayesnn.sampling.calls import logits_of

_FEATURES_LENGTH, _MOST_AXES = 16, 4096


class Standardize(nn.Module):
    """Scales pixels, and lays them out channels-last, in which a CPU pools three times as fast."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(0.0))
        self.register_buffer("std", torch.tensor(0.25))

    def fit(self, images: Tensor) -> None:
        # NumPy sums in one order, whatever the number of threads.
        pixels = images[:10_000].numpy()
        self.mean.fill_(float(pixels.mean()))
        self.std.fill_(float(pixels.std()) or 1)

    def forward(self, images: Tensor) -> Tensor:
        scaled = (images - self.mean) / self.std
        return scaled.movedim(-3, -1).clone(memory_format=torch.contiguous_format).movedim(-1, -3)


class FixedLength(nn.Module):
    """Gives every example's features one length, so that one prior suits any backbone."""

    def forward(self, features: Tensor) -> Tensor:
        return _FEATURES_LENGTH * F.normalize(features, dim=-1)


class PrincipalAxes(nn.Module):
    """Turns features onto their principal axes, and keeps them all.

    Mean-field weights on those axes are correlated weights on the features. A zero-mean prior with
    one std is the same on any axes, so the KL is too.
    """

    axes: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("axes", torch.eye(width))

    def fit(self, features: Tensor) -> None:
        directions = F.normalize(features[:10_000].double())
        self.axes.copy_(torch.linalg.eigh(directions.T @ directions).eigenvectors)

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.axes


class Temperature(nn.Module):
    """Divides the logits by a number that calibration sets."""

    temperature: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.tensor(1.0))

    def forward(self, output: Any) -> Tensor:
        return logits_of(output) / self.temperature


class Member(nn.Module):
    """A network and its likelihood. A run has one, or several if it is an ensemble."""

    def __init__(self, model: nn.Sequential, likelihood: Likelihood) -> None:
        super().__init__()
        self.model, self.likelihood = model, likelihood


def build_member(
    config: MethodOptions,
    schema: Schema,
    network: nn.Module | None = None,
    design: TableDesign | None = None,
) -> Member:
    """Build an untrained member. A given `network` stands in for the config's own factory."""
    likelihood, num_outputs = likelihood_for(config, schema)
    if design is not None and design.is_log:
        likelihood = OnLogScale(likelihood, len(schema.targets))
    stages: OrderedDict[str, nn.Module] = OrderedDict()
    if network is None and config.has_own_model:
        network = own_network(config, schema)
    elif network is None:
        network = reference_network(config, schema.input_shape, num_outputs, design)
        if schema.kind == "images":
            stages["standardize"] = Standardize()
        if schema.kind == "features":
            stages["length"] = FixedLength()
            if config.model == "linear" and schema.input_shape[0] <= _MOST_AXES:
                stages["rotation"] = PrincipalAxes(schema.input_shape[0])
    stages |= {"network": method_of(config).convert(network), "temperature": Temperature()}
    member = Member(nn.Sequential(stages), likelihood)
    return member.float() if config.model == "table" else member  # Whatever the default type.


def own_network(config: ModelOptions, schema: Schema) -> nn.Module:
    """What the user's factory builds, before any conversion."""
    return call_factory(config.model, schema.input_shape, likelihood_for(config, schema)[1])
