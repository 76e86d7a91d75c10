"""What a recipe gives: a `Predictor`, with the options and the schema that it came from."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd
from pydantic import Field
from torch import Tensor, nn

from bayesnn.data.images.backbones import Extractor
from bayesnn.data.options import TableOptions
from bayesnn.data.schema import Schema
from bayesnn.data.source import Source
from bayesnn.data.splits import Grouping, Pair, Splits
from bayesnn.devices import cpu_by_default
from bayesnn.environment import seeded
from bayesnn.errors import InputError, shown
from bayesnn.files import FORMAT_VERSION
from bayesnn.likelihoods import Prediction
from bayesnn.pipeline.config import InferenceOptions, PredictOptions, RunConfig
from bayesnn.pipeline.designs import trainer_options
from bayesnn.pipeline.methods import Method
from bayesnn.pipeline.outputs import Noise
from bayesnn.pipeline.spec import RunSpec
from bayesnn.pipeline.table_network import TableDesign
from bayesnn.predicting.input_form import InputForm
from bayesnn.predicting.moments import NUM_SAMPLES
from bayesnn.predicting.predictor import Predictor
from bayesnn.predicting.runner import PredictionMethod
from bayesnn.predicting.width import why_degenerate
from bayesnn.records import VersionedRecord, warn_ignored
from bayesnn.sampling.calls import Inputs, device_of, take, to_device
from bayesnn.training.convergence import why_unconverged

# How many outputs, of all draws together, are held at once.
VALUES_AT_ONCE = 2**22


class RunInfo(VersionedRecord):
    """What fitting found out, beside the predictor. A run keeps it as run.json."""

    format_version: int = FORMAT_VERSION
    dataset: str
    data_schema: Schema
    command: Literal["train", "certify"] = "train"
    source: Source | None = None
    grouping: Grouping = Field(default_factory=Grouping)
    # The options that `certify` has and `train` lacks, with which it resumes.
    certify_options: dict[str, Any] = Field(default_factory=dict)
    # What held-out rows chose. `beta` is None until they have, and is then the first design's.
    beta: float | None = None
    noise: Noise = "constant"
    designs: list[TableDesign] = Field(default_factory=list)  # Each has `components` networks.
    num_prior_data: int = 0  # The first training rows, on which a prior was learnt.
    train_seconds: float = 0.0
    known: "RunInfo | None" = None  # That of the fit for known groups.

    @property
    def tempering(self) -> str:
        """Such as "beta 0.03, 0.3", or "" if every network has the ELBO's own."""
        betas = sorted({design.beta for design in self.designs} or {self.beta or 0.0})
        return "" if betas == [1] else f"beta {', '.join(f'{beta:g}' for beta in betas)}"

    @classmethod
    def of(cls, splits: Splits, **more: Any) -> "RunInfo":
        more |= {"source": splits.source, "grouping": splits.grouping}
        return cls(dataset=splits.name, data_schema=splits.schema, **more)


@dataclass
class Run:
    """A recipe's result.

    Attributes:
        spec: every option, resolved.
        info: the data's schema, and what validation chose.
        predictor: the fitted model, with all that it needs to predict in the user's units.
        history: a record for each epoch of the last network, or of a table's first design, if it
            was fitted in this process.
    """

    spec: RunSpec
    info: RunInfo
    predictor: Predictor
    history: Sequence[dict[str, float]] = ()

    def __post_init__(self) -> None:
        encode = functools.partial(_encoded_frame, self.schema)
        self.predictor.input_form = InputForm(self.schema.kind, encode)

    @property
    def config(self) -> RunConfig:
        """The options by the names of their flags."""
        return self.spec.config

    @property
    def schema(self) -> Schema:
        """How the user's data becomes tensors, and the names of its classes or targets."""
        return self.info.data_schema

    @property
    def method(self) -> Method:
        """What kind of model this is."""
        return self.spec.method

    @property
    def model(self) -> nn.Module:
        """The predictor's network or networks, without its calibration and units."""
        return self.predictor.model

    @cpu_by_default()
    def predict(
        self,
        inputs: Inputs,
        num_samples: int | None = None,
        *,
        method: PredictionMethod | None = None,
        seed: int | None = None,
    ) -> Prediction:
        """Predict by moments, or under fresh draws.

        Args:
            inputs: images of shape (examples, channels, height, width) with pixels from 0 to 1,
                a table's data frame or its rows from `schema.encode`, or a backbone's features
                from `schema.encode_photos`.
            num_samples: draws, which a mixture's components share; 32 by default. An ensemble
                takes none.
            method: "moments" or "draws". By default it is what training chose, unless
                `num_samples` or `seed` asks for draws.
            seed: fixes the draws.

        Returns:
            A prediction with a row for each example, on the CPU and in the target's own units.
        """
        if self.schema.backbone and getattr(inputs, "ndim", 0) != 2:
            raise InputError("this run takes features; get them with schema.encode_photos(paths)")
        if num_samples is None and seed is None:
            method = method or self.predictor.method
        count = NUM_SAMPLES if num_samples is None else num_samples
        if seed is not None and self.info.format_version == 1:  # Its members drew in turn.
            with seeded(seed, device_of(self.model)):
                return self.predict(inputs, count, method=method)
        return self.predictor.predict(inputs, count, method=method, seed=seed).to("cpu")

    def method_for(self, asked: PredictionMethod | None) -> PredictionMethod:
        """Only a run with posteriors has a choice of how to predict."""
        return asked if asked and self.method.is_bayesian else self.predictor.method

    def for_new_groups(self) -> "Run":
        """A view that predicts as if every row were of a new group."""
        view = self.predictor.for_new_groups()
        view.calibration_notes = self.predictor.calibration_notes
        return Run(self.spec, self.info, view)

    def without_novelty(self) -> "Run":
        """A view for new groups that neither scores novelty nor widens by it."""
        view = self.for_new_groups()
        view.predictor.novelty = None
        return view

    def with_splits(self, splits: Splits) -> Iterator[tuple["Run", Splits]]:
        """Itself and any fit for known groups, each with the rows that it was fitted to."""
        yield self, splits
        if self.predictor.known and self.info.known and splits.known:
            yield Run(self.spec, self.info.known, self.predictor.known), splits.known

    def extractor(self, moved_to: str | None = None) -> Extractor | None:
        """The run's backbone if it has one, on its networks' device."""
        if (backbone := self.schema.backbone) is None:
            return None
        return Extractor(backbone.moved_to(moved_to or backbone.name), device_of(self.model))

    def in_user_units(self, y: Tensor) -> Tensor:
        """The targets of the run's splits, as the user gave them. Labels pass through."""
        target = self.predictor.target
        return self.spec.output.in_user_units(self.schema, y, bool(target and target.is_log))

    def for_networks(self, pair: Pair) -> Pair:
        """A part of the run's splits, with the targets on the scale that the networks learn."""
        return pair[0], self.spec.output.for_network(self.schema, pair[1], self.predictor.target)

    def why_degenerate(self, train: Pair) -> str | None:
        """What is wrong with the first network's posterior, if it is a point or its prior."""
        if not self.method.is_bayesian:
            return None
        model, likelihood = self.predictor.members[0]
        batch = self.for_networks(take(train, slice(self.spec.training.batch_size)))
        beta = (self.info.beta or 0) if self.method.is_variational else 1.0
        batch = to_device(batch, device_of(model))
        return why_degenerate(model, likelihood, batch, len(train[1]), beta)

    def why_unconverged(self, history: Sequence[dict[str, float]]) -> str | None:
        """What shows that its training, whose `history` this is, should go on or start again."""
        warmup = self.config.kl_warmup if self.method.is_variational else 0
        if self.info.designs:
            warmup = trainer_options(self.spec, self.info.designs[0]).get("kl_warmup", warmup)
        return why_unconverged(history, self.spec.training.model_copy(update={"kl_warmup": warmup}))

    def warn_of_unread(self, options: InferenceOptions) -> None:
        """Name the options of `predict` or `evaluate` that can have no effect on this run."""
        schema = self.schema
        if not self.method.is_stochastic:
            warn_ignored(options, "num_samples", f"with method: {self.config.method}")
        elif (
            isinstance(options, PredictOptions)
            and self.method_for(options.asked_method) == "moments"
        ):
            warn_ignored(options, "num_samples seed", "with moments")
        if not self.method.is_bayesian:
            warn_ignored(options, "method", "on a run that has no posterior")
        if schema.kind != "table":
            warn_ignored(options, " ".join(TableOptions.model_fields), "on images")
        if self.info.source is None:
            warn_ignored(options, "data", "on a run that reads no file of yours")
        if schema.backbone is None:
            warn_ignored(options, "backbone", "on a run that has none")
        if not schema.classes:
            warn_ignored(options, "target_error", "in regression")
        elif not getattr(options, "conformal", False):
            warn_ignored(options, "level", "in classification")

    def values_per_row(self, num_samples: int) -> int:
        """The size of one example's prediction. Only in regression does it hold every draw."""
        draws = max(self.predictor.num_components(num_samples, m) for m in ("draws", "moments"))
        return len(self.schema.classes) or draws * len(self.schema.targets)

    def in_chunks(self, num_samples: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Cut tensors of examples into chunks whose predictions take little memory."""
        rows = max(1, VALUES_AT_ONCE // self.values_per_row(num_samples))
        return zip(*(tensor.split(rows) for tensor in tensors), strict=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "members" in state:
            from bayesnn.saving.legacy.runs import run_from_pickle

            state = vars(run_from_pickle(state))
        vars(self).update(state)


def _encoded_frame(schema: Schema, frame: Any) -> Tensor:
    """`frame` is pandas' or polars'."""
    if hasattr(frame, "to_arrow") and not isinstance(frame, pd.DataFrame):
        frame = frame.to_arrow().to_pandas(types_mapper=pd.ArrowDtype)
    frame = frame.rename(columns=str)
    if missing := [column.name for column in schema.features if column.name not in frame]:
        raise InputError(f"the frame lacks the columns {shown(missing)}; name them as in training")
    return schema.encode(frame)
