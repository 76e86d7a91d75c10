"""A fitted model: its networks, and all that turns their outputs into the user's terms."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from bayesnn.convert.correlated import Structure
from bayesnn.data.backbones import Extractor
from bayesnn.data.schema import Schema
from bayesnn.errors import InputError
from bayesnn.inference.predict import predict_any
from bayesnn.inference.width import why_degenerate
from bayesnn.likelihoods import (
    ClassPrediction,
    CountPrediction,
    NumericPrediction,
    RegressionPrediction,
    StudentTPrediction,
)
from bayesnn.likelihoods.lognormal import LEAST_SHARE_OF_MEAN, PositivePrediction
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.methods import Method, method_of
from bayesnn.pipeline.models import Member
from bayesnn.pipeline.table.network import TableDesign
from bayesnn.pipeline.table.noise import NoiseShape
from bayesnn.sampling.calls import device_of, take, to_device
from bayesnn.training.checkpoint import Record
from bayesnn.training.growing import GrowingModel

# How many outputs, of all draws together, are held at once.
VALUES_AT_ONCE = 2**22


class FitInfo(GrowingModel):
    """What fitting found out, beside the weights."""

    dataset: str
    data_schema: Schema
    command: Literal["train", "certify"] = "train"
    beta: float | None = None  # None until validation has chosen from a grid.
    # These are known once training has ended.
    num_prior_data: int = 0  # The first training rows, on which a prior was learnt.
    noise: Literal["constant", "input"] = "constant"
    # Calibration: each std becomes hypot(noise_scale * std, noise_floor), in standardised units.
    noise_scale: float = 1.0
    noise_floor: float = 0.0
    train_seconds: float = 0.0
    # For each member, the posteriors that were added after training.
    structures: list[Structure] = Field(default_factory=list)
    # With `model: table`, the network that was chosen, and a regression's calibration.
    design: TableDesign | None = None
    noise_shape: NoiseShape | None = None
    # The options that `certify` has and `train` lacks, with which it resumes.
    certify_options: dict[str, Any] = Field(default_factory=dict)


@dataclass
class FittedModel:
    """The result of a recipe.

    Attributes:
        config: every option, resolved.
        info: the data's schema, and what validation chose.
        members: the trained networks with their likelihoods: one, unless it is an ensemble or a
            mixture.
        history: the last member's record for each epoch, if it was fitted in this process.
    """

    config: RunConfig
    info: FitInfo
    members: list[Member]
    history: Sequence[Record] = ()

    @property
    def schema(self) -> Schema:
        """How the user's data becomes tensors, and the names of its classes or targets."""
        return self.info.data_schema

    @property
    def method(self) -> Method:
        """What kind of model this is."""
        return method_of(self.config)

    @property
    def model(self) -> nn.Module:
        """The trained network, or an ensemble's or a mixture's networks as one module."""
        return self.method.join([member.model for member in self.members])

    @property
    def is_stochastic(self) -> bool:
        """Whether two passes through a network differ."""
        return self.method.is_stochastic

    def predict(self, inputs: Tensor, num_samples: int = 32) -> ClassPrediction | NumericPrediction:
        """Predict with every member, and calibrate the result.

        Args:
            inputs: images of shape (examples, channels, height, width) with pixels from 0 to 1,
                rows from `schema.encode`, or a backbone's features from `schema.encode_photos`.
            num_samples: draws, which a mixture's components share. An ensemble takes none.

        Returns:
            A prediction with a row for each example, on the CPU and in the target's own units.
        """
        if self.schema.backbone and getattr(inputs, "ndim", 0) != 2:
            raise InputError("this run takes features; get them with schema.encode_photos(paths)")
        return self.combined(self._of_each_member(inputs, num_samples))

    def extractor(self, moved_to: str | None = None) -> Extractor | None:
        """The run's backbone if it has one, on its networks' device."""
        if (backbone := self.schema.backbone) is None:
            return None
        if moved_to is not None:
            backbone = backbone.model_copy(update={"name": moved_to})
        return Extractor(backbone, device_of(self.members[0]))

    def combined(self, parts: Iterable[Any]) -> ClassPrediction | NumericPrediction:
        """`predict`'s result, from each member's own prediction."""
        if self.schema.task == "classification":
            return pooled((part, 1) for part in parts)
        prediction, shape = self._joined(parts), self.info.noise_shape
        return prediction if shape is None else shape.apply(prediction, len(self.members))

    def unshaped(self, inputs: Tensor, num_samples: int) -> Any:
        """A regression's prediction, before `info.noise_shape` is applied to it."""
        return self._joined(self._of_each_member(inputs, num_samples))

    @property
    def prediction_type(self) -> Any:
        """The class of what `predict` returns."""
        if self.schema.task == "classification":
            return ClassPrediction
        if self.config.likelihood != "gaussian":
            return CountPrediction if self.config.has_counts else StudentTPrediction
        is_log = self.info.design is not None and self.info.design.is_log
        return PositivePrediction if is_log else RegressionPrediction

    def passes(self, num_samples: int) -> int:
        """How often each network runs, for a prediction from `num_samples`."""
        return self.method.passes(num_samples)

    def why_degenerate(self, train: tuple[Tensor, Tensor]) -> str | None:
        """What is wrong with the first member's posterior, if it is a point or its prior."""
        if not self.method.is_bayesian:
            return None
        member = self.members[0]
        batch = to_device(take(train, slice(self.config.batch_size)), device_of(member))
        beta = self.info.beta if self.method.is_variational else 1.0
        return why_degenerate(member.model[:-1], member.likelihood, batch, len(train[1]), beta or 0)

    def values_per_row(self, num_samples: int) -> int:
        """The size of one example's prediction. Only in regression does it hold every draw."""
        if self.schema.task == "classification":
            return len(self.schema.classes)
        return len(self.members) * self.passes(num_samples) * len(self.schema.targets)

    def in_chunks(self, num_samples: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Cut tensors of examples into chunks whose predictions take little memory."""
        rows = max(1, VALUES_AT_ONCE // self.values_per_row(num_samples))
        return zip(*(tensor.split(rows) for tensor in tensors), strict=True)

    def in_user_units(self, targets: Tensor) -> Tensor:
        """Undo the scaling of regression targets, of shape (..., targets). Labels pass through."""
        if self.schema.task == "classification":
            return targets
        mean, std = self.schema.target_scale()
        values, least = targets * std + mean, LEAST_SHARE_OF_MEAN * mean
        if self.prediction_type is PositivePrediction:  # Rounding may leave a tiny one below zero.
            return values.where(values.abs() > least, least)
        return values.round() if self.config.has_counts else values

    def _joined(self, parts: Iterable[Any]) -> Any:
        means, noise, *rest = (torch.cat(field).double() for field in zip(*parts, strict=True))
        if not self.config.has_counts:  # Those are in the user's units already.
            means, noise = self.in_user_units(means), noise * self.schema.target_scale()[1]
        prediction = self.prediction_type(means, noise, *rest)
        return rescaled(prediction, self.info.noise_scale, self.info.noise_floor, self.schema)

    def _of_each_member(self, inputs: Tensor, num_samples: int) -> Iterator[Any]:
        return (_predict_on_cpu(m, inputs, self.passes(num_samples)) for m in self.members)


def pooled(parts: Iterable[tuple[ClassPrediction, int]]) -> ClassPrediction:
    """The prediction from all the draws of several, each given with its number of draws."""

    def merge(*pair: tuple[ClassPrediction, int]) -> tuple[ClassPrediction, int]:
        total = sum(count for _, count in pair)
        weighted = [part.log_probs + math.log(count / total) for part, count in pair]
        both = ClassPrediction.from_logits([torch.logaddexp(*weighted)[None]])
        average = torch.add(*(part.aleatoric * (count / total) for part, count in pair))
        aleatoric = torch.minimum(both.entropy, average)
        return both._replace(aleatoric=aleatoric, epistemic=both.entropy - aleatoric), total

    return functools.reduce(merge, parts)[0]


def _predict_on_cpu(member: Member, inputs: Tensor, num_samples: int) -> Any:
    found: Any = predict_any(member.model, inputs, member.likelihood, num_samples=num_samples)
    return type(found)(*(field.cpu() for field in found))


def rescaled(prediction: Any, scale: float, floor: float, schema: Schema) -> Any:
    """With its noise, be that stds, scales or dispersions, at hypot(scale × noise, floor)."""
    means, noise, *rest = prediction
    noise = ((scale * noise).square() + (floor * schema.target_scale()[1]).square()).sqrt()
    return type(prediction)(means, noise, *rest)
