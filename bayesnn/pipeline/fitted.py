"""A fitted model: its networks, and all that turns their outputs into the user's terms."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from bayesnn.convert.correlated import Structure
from bayesnn.data.images.backbones import Extractor
from bayesnn.data.schema import Schema
from bayesnn.data.source import Source
from bayesnn.data.splits import Grouping, Splits
from bayesnn.data.tables.known_groups import KnownGroups
from bayesnn.devices import cpu_by_default
from bayesnn.environment import seeded
from bayesnn.errors import InputError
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
from bayesnn.pipeline.unusual import UnusualPhotos
from bayesnn.predicting.predict import predict_any
from bayesnn.predicting.width import why_degenerate
from bayesnn.records import VersionedRecord
from bayesnn.sampling.calls import device_of, take, to_device
from bayesnn.training.checkpoint import Record

if TYPE_CHECKING:
    from bayesnn.evaluation import Conformal

# How many outputs, of all draws together, are held at once.
VALUES_AT_ONCE = 2**22
_EPISTEMIC_DRAWS = 64


class FitInfo(VersionedRecord):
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
    source: Source | None = None
    grouping: Grouping = Field(default_factory=Grouping)
    known: "FitInfo | None" = None  # That of the fit for known groups.

    @classmethod
    def of(cls, splits: Splits, **more: Any) -> "FitInfo":
        more |= {"source": splits.source, "grouping": splits.grouping}
        return cls(dataset=splits.name, data_schema=splits.schema, **more)


@dataclass
class FittedModel:
    """The result of a recipe.

    Attributes:
        config: every option, resolved.
        info: the data's schema, and what validation chose.
        members: the trained networks with their likelihoods: one, unless it is an ensemble or a
            mixture.
        history: the last member's record for each epoch, if it was fitted in this process.
        known: the fit for rows of groups that training saw, where this one is for new groups.
        known_groups: tells which rows those are.
        conformal: the scores of its held-out rows.
        unusual: with a backbone, what the training photos are like.
    """

    config: RunConfig
    info: FitInfo
    members: list[Member]
    history: Sequence[Record] = ()
    known: "FittedModel | None" = None
    known_groups: KnownGroups | None = None
    conformal: "Conformal | None" = None
    unusual: UnusualPhotos | None = None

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

    @cpu_by_default()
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
        prediction = self.combined(self._of_each_member(inputs, num_samples))
        if self.known is None:
            return prediction
        return by_row(self.is_known(inputs), self.known.predict(inputs, num_samples), prediction)

    @cpu_by_default()
    def is_known(self, inputs: Tensor) -> Tensor:
        """Whether each row is of a group that training saw, and that has a fit of its own."""
        if self.known_groups is None:
            return torch.zeros(len(inputs), dtype=torch.bool)
        return self.known_groups(torch.as_tensor(inputs).cpu())

    @cpu_by_default()
    def conformal_bounds(self, inputs: Tensor, prediction: Any, level: float) -> Tensor:
        """For what `predict` gave: sets as booleans, or the lower and upper bounds stacked last."""
        is_class = self.schema.task == "classification"
        has_two = self.known is not None and self.known.conformal is not None
        is_known = self.is_known(inputs) & has_two
        parts = []
        for fitted, rows in (self, ~is_known), (self.known, is_known):
            if fitted is None or fitted.conformal is None or not rows.any():
                continue
            part = type(prediction)(*(f[rows] if is_class else f[:, rows] for f in prediction))
            if has_two and fitted is self and not fitted.conformal.supports(level):
                parts.append(_unbounded(part))
            elif is_class:
                parts.append(fitted.conformal.sets(part, level))
            else:
                parts.append(torch.stack(fitted.conformal.interval(part, level), -1))
        return torch.cat(parts)[is_known.argsort(stable=True).argsort()]

    def epistemic(self, inputs: Tensor) -> Tensor:
        """One figure for each example, under draws that are always the same."""
        parts = []
        for (chunk,) in self.in_chunks(_EPISTEMIC_DRAWS, inputs):
            with seeded(0, device_of(self.members[0])):
                parts.append(self.predict(chunk, _EPISTEMIC_DRAWS).epistemic)
        return torch.cat(parts).reshape(len(inputs), -1).sum(1)

    def alone(self) -> "FittedModel":
        """Without the fit for known groups, so that it takes every row for one of a new group."""
        return dataclasses.replace(self, known=None, known_groups=None)

    def with_splits(self, splits: Splits) -> Iterator[tuple["FittedModel", Splits]]:
        """Itself and any fit for known groups, each with the rows that it was fitted to."""
        yield self, splits
        if self.known is not None and splits.known is not None:
            yield self.known, splits.known

    def all_members(self) -> Any:
        """A `ModuleList` with those for known groups too, to move or convert them all."""
        return nn.ModuleList([*self.members, *(self.known.members if self.known else ())])

    def extractor(self, moved_to: str | None = None) -> Extractor | None:
        """The run's backbone if it has one, on its networks' device."""
        if (backbone := self.schema.backbone) is None:
            return None
        return Extractor(backbone.moved_to(moved_to or backbone.name), device_of(self.members[0]))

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


def _unbounded(prediction: Any) -> Tensor:
    """The only true bounds for a new group, when too few were held out."""
    warnings.warn(
        "too few groups were held out for this level, so rows of new groups get no bounds",
        stacklevel=2,
    )
    if isinstance(prediction, ClassPrediction):
        return torch.ones_like(prediction.probs, dtype=torch.bool)
    return prediction.mean[..., None] + torch.tensor([-math.inf, math.inf])


def by_row(condition: Tensor, if_true: Any, if_false: Any) -> Any:
    """Each example's prediction from one of two."""
    # Classes have their examples first, and numbers have (draws, examples, targets).
    masks = (condition if field.ndim == 1 else condition[:, None] for field in if_true)
    return type(if_true)(*map(torch.where, masks, if_true, if_false))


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
