"""A fitted model: its networks, and all that turns their outputs into the user's terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from bayesnn.data.schema import Schema
from bayesnn.inference.predict import predict_any
from bayesnn.likelihoods import ClassPrediction, RegressionPrediction
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.methods import Method, method_of
from bayesnn.pipeline.models import Member
from bayesnn.training.checkpoint import Record


class FitInfo(BaseModel):
    """What fitting found out, beside the weights."""

    dataset: str
    data_schema: Schema
    command: Literal["train", "certify"] = "train"
    # These are known once training has ended.
    beta: float | None = None
    num_prior_data: int = 0  # The first training rows, on which a prior was learnt.
    noise: Literal["constant", "input"] = "constant"
    # Calibration: each std becomes hypot(noise_scale * std, noise_floor), in standardised units.
    noise_scale: float = 1.0
    noise_floor: float = 0.0
    train_seconds: float = 0.0


@dataclass
class FittedModel:
    """The result of a recipe.

    Attributes:
        config: every option, resolved.
        info: the data's schema, and what validation chose.
        members: the trained networks with their likelihoods: one, unless it is an ensemble.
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
        """The trained network, or an ensemble's networks as one module."""
        return self.method.join([member.model for member in self.members])

    @property
    def is_stochastic(self) -> bool:
        """Whether two passes through a network differ."""
        return self.method.is_stochastic

    def predict(
        self, inputs: Tensor, num_samples: int = 32
    ) -> ClassPrediction | RegressionPrediction:
        """Predict with every member, and calibrate the result.

        Args:
            inputs: images of shape (examples, channels, height, width) with pixels from 0 to 1,
                or rows that `schema.encode` has encoded.
            num_samples: passes through each network, if they differ.

        Returns:
            A prediction with a row for each example, on the CPU and in the target's own units.
        """
        count = num_samples if self.is_stochastic else 1
        parts: list[Any] = [
            predict_any(m.model, inputs, m.likelihood, num_samples=count) for m in self.members
        ]
        parts = [type(part)(*(field.cpu() for field in part)) for part in parts]
        if self.schema.task == "regression":
            means, noise_stds = (torch.cat(field) for field in zip(*parts, strict=True))
            stds = calibrated_stds(noise_stds, self.info.noise_scale, self.info.noise_floor)
            _, target_std = self.schema.target_scale()
            return RegressionPrediction(self.in_user_units(means), stds * target_std)
        if len(parts) == 1:
            return parts[0]
        return ClassPrediction.from_logits(part.log_probs[None] for part in parts)

    def in_user_units(self, targets: Tensor) -> Tensor:
        """Undo the scaling of regression targets, of shape (..., targets). Labels pass through."""
        if self.schema.task == "classification":
            return targets
        mean, std = self.schema.target_scale()
        return targets * std + mean


def calibrated_stds(stds: Tensor, scale: float, floor: float) -> Tensor:
    return ((scale * stds).square() + floor**2).sqrt()
