"""The values of `likelihood`, and the scale on which a network learns a numeric target."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.distributions import StudentT

from bayesnn.data.schema import Schema
from bayesnn.data.splits import Splits
from bayesnn.errors import InputError
from bayesnn.likelihoods import (
    CategoricalLikelihood,
    GaussianLikelihood,
    HeteroscedasticGaussianLikelihood,
    Likelihood,
    NegativeBinomialLikelihood,
    PoissonLikelihood,
    StudentTLikelihood,
)
from bayesnn.predicting.targets import TargetTransform

Noise = Literal["constant", "input"]

_START_NOISE, _MIN_NOISE = 0.3, 1e-3
# The data holds its targets standardised, in float32. A larger count loses its last digit there,
# and a target below this share of the mean is as good as zero.
_MAX_COUNT, MIN_SHARE_OF_MEAN = 10**6, 1e-6


@dataclass(frozen=True)
class Output:
    """What the network's outputs say about a numeric target. Classes read neither field."""

    likelihood: Literal["gaussian", "student-t", "poisson", "negative-binomial"]
    noise: Literal["constant", "input", "auto"]

    @property
    def has_counts(self) -> bool:
        return self.likelihood in ("poisson", "negative-binomial")

    def noises(self, schema: Schema) -> list[Noise]:
        """The kinds of noise to try."""
        if not schema.targets or self.has_counts:
            return ["constant"]
        return ["constant", "input"] if self.noise == "auto" else [self.noise]

    def build(self, schema: Schema, noise: Noise) -> tuple[Likelihood, int]:
        """A new likelihood, and how many outputs it needs."""
        count = len(schema.targets)
        if schema.classes:
            return CategoricalLikelihood(), len(schema.classes)
        if self.likelihood == "poisson":
            return PoissonLikelihood(), count
        if self.likelihood == "negative-binomial":
            return NegativeBinomialLikelihood(torch.ones(count)), count
        start, is_gaussian = torch.full((count,), _START_NOISE), self.likelihood == "gaussian"
        if noise == "input" and is_gaussian:
            return HeteroscedasticGaussianLikelihood(min_std=_MIN_NOISE), 2 * count
        if noise == "input":
            return InputScaleStudentT(learn_scale=False, learn_df=True), 2 * count
        if is_gaussian:
            return GaussianLikelihood(start), count
        return StudentTLikelihood(scale=start, learn_df=True), count

    def transform(self, schema: Schema) -> TargetTransform | None:
        """The usual one. The recipe for tables may take logarithms instead."""
        if schema.classes:
            return None
        if self.has_counts:
            return TargetTransform.identity(len(schema.targets))
        mean, std = schema.target_scale()
        return TargetTransform(mean.tolist(), std.tolist())

    def in_user_units(self, schema: Schema, y: Tensor, is_positive: bool = False) -> Tensor:
        """The data's standardised targets as the user gave them, with their rounding mended."""
        if schema.classes:
            return y
        mean, std = schema.target_scale()
        values, least = y * std + mean, MIN_SHARE_OF_MEAN * mean
        values = values.where(y != (-mean / std).to(y.dtype), 0)  # A zero comes back exactly.
        if is_positive:
            return values.where(values.abs() > least, least)
        return values.round() if self.has_counts else values

    def for_network(self, schema: Schema, y: Tensor, target: TargetTransform | None) -> Tensor:
        """The data's standardised targets on the scale that a network learns."""
        if target is None:
            return y
        values, least = self.in_user_units(schema, y), MIN_SHARE_OF_MEAN * schema.target_scale()[0]
        return target.encode(values.maximum(least) if target.is_log else values)

    def check(self, splits: Splits) -> None:
        """Refuse targets that this likelihood cannot have."""
        schema, name = splits.schema, f"likelihood: {self.likelihood}"
        if self.likelihood != "gaussian" and schema.task == "classification":
            raise InputError(f"{name} is for a numeric target; leave it out to classify")
        if not self.has_counts:
            return
        if self.noise == "input":
            raise InputError(f"{name} has no noise that depends on the input; leave noise out")
        mean, std = schema.target_scale()
        values = torch.cat([splits.train[1], splits.val[1], splits.test[1]]) * std + mean
        rounding = 2 * torch.finfo(torch.float32).eps * ((values - mean).abs() + 1)
        is_wrong = ((values - values.round()).abs() > rounding) | (values.round() < 0)
        for row, column in (is_wrong | (values > _MAX_COUNT)).nonzero()[:1].tolist():
            raise InputError(
                f"{name} needs whole numbers from 0 to {_MAX_COUNT:,}, and "
                f"{schema.targets[column].name!r} holds {values[row, column]:.6g}; correct it, "
                "or use gaussian or student-t"
            )


class InputScaleStudentT(StudentTLikelihood):
    """For d targets, the output has d centres and then d raw scales."""

    def distribution(self, output: Tensor) -> StudentT:
        centre, raw = output.chunk(2, dim=-1)
        return StudentT(self.df, centre, F.softplus(raw) + _MIN_NOISE, validate_args=False)
