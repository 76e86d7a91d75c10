"""The values of `likelihood`, for targets that the data holds standardised."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.distributions import Distribution, StudentT

from bayesnn.data.schema import Schema
from bayesnn.data.splits import Splits
from bayesnn.errors import InputError
from bayesnn.likelihoods import (
    CategoricalLikelihood,
    CountPrediction,
    GaussianLikelihood,
    HeteroscedasticGaussianLikelihood,
    Likelihood,
    NegativeBinomialLikelihood,
    PoissonLikelihood,
    StudentTLikelihood,
)
from bayesnn.pipeline.options import ModelOptions

_START_NOISE, _LEAST_NOISE = 0.3, 1e-3
# Standardised in float32, a larger count no longer keeps its last digit.
_MOST_COUNT = 10**6


def likelihood_for(config: ModelOptions, schema: Schema) -> tuple[Likelihood, int]:
    """The likelihood, and how many outputs it needs."""
    count, by_input = len(schema.targets), config.noise == "input"
    if schema.task == "classification":
        return CategoricalLikelihood(), len(schema.classes)
    if config.has_counts:
        is_poisson = config.likelihood == "poisson"
        own = PoissonLikelihood() if is_poisson else NegativeBinomialLikelihood(torch.ones(count))
        return OfCounts(own, schema), count
    start = torch.full((count,), _START_NOISE)
    if config.likelihood == "student-t":
        if by_input:
            return InputScaleStudentT(learn_scale=False, learn_df=True), 2 * count
        return StudentTLikelihood(scale=start, learn_df=True), count
    if by_input:
        return HeteroscedasticGaussianLikelihood(min_std=_LEAST_NOISE), 2 * count
    return GaussianLikelihood(start), count


def require_suitable_targets(config: ModelOptions, splits: Splits) -> None:
    schema, name = splits.schema, f"likelihood: {config.likelihood}"
    if config.likelihood != "gaussian" and schema.task == "classification":
        raise InputError(f"{name} is for a numeric target; leave it out to classify")
    if not config.has_counts:
        return
    if config.noise == "input":
        raise InputError(f"{name} has no noise that depends on the input; leave noise out")
    mean, std = schema.target_scale()
    values = torch.cat([splits.train[1], splits.val[1], splits.test[1]]) * std + mean
    rounding = 2 * torch.finfo(torch.float32).eps * ((values - mean).abs() + 1)
    is_wrong = ((values - values.round()).abs() > rounding) | (values.round() < 0)
    for row, column in (is_wrong | (values > _MOST_COUNT)).nonzero()[:1].tolist():
        raise InputError(
            f"{name} needs whole numbers from 0 to {_MOST_COUNT:,}, and "
            f"{schema.targets[column].name!r} holds {values[row, column]:.6g}; correct it, or use "
            "gaussian or student-t"
        )


class InputScaleStudentT(StudentTLikelihood):
    """For d targets, the output has d centres and then d raw scales."""

    def distribution(self, output: Tensor) -> StudentT:
        centre, raw = output.chunk(2, dim=-1)
        return StudentT(self.df, centre, F.softplus(raw) + _LEAST_NOISE, validate_args=False)


class OfCounts(Likelihood[CountPrediction]):
    """A likelihood of counts, whose output is the logarithm of the mean over the data's own mean.

    It scores standardised targets, and predicts the counts themselves.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, counts: Likelihood[CountPrediction], schema: Schema) -> None:
        super().__init__()
        self.counts = counts
        for name, values in zip(("mean", "std"), schema.target_scale(), strict=True):
            self.register_buffer(name, values.float())

    def distribution(self, output: Tensor) -> Distribution:
        return self.counts(self._log_means(output))

    def log_prob(self, output: Any, target: Any) -> Tensor:
        counts = (target * self.std + self.mean).round()
        return self.counts.log_prob(self._log_means(output), counts)

    def combine(self, outputs: Iterable[Tensor]) -> CountPrediction:
        return self.counts.combine(map(self._log_means, outputs))

    def _log_means(self, output: Tensor) -> Tensor:
        return output + self.mean.clamp_min(1e-6).log()
