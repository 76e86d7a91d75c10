"""`export_onnx`, and `bayesnn export`."""

import copy
import inspect
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.environment import seeded
from bayesnn.errors import InputError, require_fraction, require_samples
from bayesnn.likelihoods import LikelihoodLike
from bayesnn.pipeline.fitted import FittedModel, by_row
from bayesnn.pipeline.models import Member
from bayesnn.posteriors import named_posteriors
from bayesnn.predicting.batches import split_batch
from bayesnn.predicting.predictor import Predictor
from bayesnn.runs.run import open_run
from bayesnn.sampling.calls import arguments_of, as_inputs, common_length
from bayesnn.sampling.turns import samples_each, turns_of
from bayesnn.saving.onnx import Served, require_size, write_onnx

log = logging.getLogger(__name__)


def export_onnx(
    model: nn.Module | FittedModel | str | os.PathLike[str],
    path: str | os.PathLike[str],
    example: Any = None,
    likelihood: LikelihoodLike | None = None,
    *,
    num_samples: int = 32,
    level: float = 0.9,
    seed: int = 0,
) -> None:
    """Write an ONNX file that predicts with uncertainty, for batches of any size.

    It holds fixed draws. It is kept only if ONNX Runtime gives the results that torch does.

    Args:
        model: a Bayesian model, a `Predictor` with its own draws, or a run or its folder. A run
            keeps its calibration, and predicts in the target's units.
        path: the file to write.
        example: for a model, a batch of inputs: a tensor, a tuple of them or a dict.
        likelihood: for a model, as for `predict`.
        num_samples: draws of the weights.
        level: the probability between a regression's `lower` and `upper`.
        seed: of the draws.
    """
    require_samples(num_samples)
    require_fraction("level", level)
    if isinstance(model, str | os.PathLike):
        model = open_run(model)
    with seeded(seed):
        if isinstance(model, nn.Module):
            served, inputs, notes = _of_model(model, example, likelihood, num_samples, level)
        elif not isinstance(model, FittedModel):
            raise InputError(f"export_onnx takes a model or a run, got a {type(model).__name__}")
        elif example is not None or likelihood is not None:
            raise InputError("a run knows its inputs and its likelihood; leave them out")
        else:
            served, inputs, notes = _of_run(model, num_samples, level)
        write_onnx(served, inputs, Path(path), notes)


_Export = tuple[Served, dict[str, Tensor], dict[str, Any]]


def _of_model(
    model: nn.Module, example: Any, likelihood: Any, num_samples: int, level: float
) -> _Export:
    if example is None:
        raise InputError("a model needs an example; pass a batch of its inputs after the path")
    example = split_batch(example)[0] if isinstance(example, Mapping) else example
    args, kwargs = arguments_of(as_inputs(model, example))
    tensors = [*args, *kwargs.values()]
    if not all(isinstance(own, Tensor) for own in tensors) or not common_length(tensors):
        raise InputError("the example must be tensors alone, each with a row for each example")
    if isinstance(model, Predictor):
        if likelihood is not None:
            raise InputError("a Predictor has its own likelihood; leave that out")
        predictor = copy.deepcopy(model).cpu()
    else:
        _require_room([model], num_samples)
        predictor = Predictor(model, likelihood, num_samples=num_samples).cpu()

    def predict(*inputs: Tensor) -> Any:
        keywords = dict(zip(kwargs, inputs[len(args) :], strict=True))
        return predictor(*inputs[: len(args)], **keywords)

    names = [*_names_of(predictor.model, len(args)), *kwargs]
    notes = {"num_samples": predictor.num_samples}
    return Served([predictor], predict, level), dict(zip(names, tensors, strict=True)), notes


def _names_of(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [own.name for own in parameters if own.kind is own.POSITIONAL_OR_KEYWORD]
    if count == 1:
        return ["inputs"]
    return names[:count] if len(names) >= count else [f"inputs_{i}" for i in range(count)]


def _of_run(run: FittedModel, num_samples: int, level: float) -> _Export:
    if run.is_stochastic and not run.method.is_bayesian:
        raise InputError(f"{run.method.title} has no draws to fix; export a run of another method")
    count, schema = run.passes(num_samples), run.schema
    _require_room([member.model for member in run.all_members()], count)
    members = [copy.deepcopy(member).cpu().float() for member in run.all_members()]
    parts: list[nn.Module] = [
        Predictor(own.model, own.likelihood, num_samples=count)
        if run.method.is_bayesian
        else _OnePass(own)
        for own in members
    ]
    size = len(run.members)

    def predict(inputs: Tensor) -> Any:
        prediction = run.combined(part(inputs) for part in parts[:size])
        if run.known is None:
            return prediction
        of_known = run.known.combined(part(inputs) for part in parts[size:])
        return by_row(run.is_known(inputs), of_known, prediction)

    notes: dict[str, Any] = {"num_samples": count * size}
    notes |= {"classes": schema.classes, "targets": [target.name for target in schema.targets]}
    if schema.kind == "table":
        notes["inputs"] = [own for column in schema.features for own in column.described()]
    if schema.backbone:
        notes["backbone"] = schema.backbone.model_dump()
        log.warning("The file holds the head alone; give it the features of %s.", schema.backbone)
    example = torch.rand(5, *schema.input_shape)
    modules = [*parts, *([run.known_groups] if run.known_groups else [])]
    return Served(modules, predict, level), {"inputs": example}, notes


def _require_room(models: list[nn.Module], num_samples: int) -> None:
    """Before the draws are made."""
    count = samples_each(num_samples, len(turns_of(models[0])))
    posteriors = [q for model in models for _, q in named_posteriors(model)]
    require_size(count * sum(posterior.mean.nbytes for posterior in posteriors))


class _OnePass(nn.Module):
    def __init__(self, member: Member) -> None:
        super().__init__()
        self.member = member

    def forward(self, inputs: Tensor) -> Any:
        return self.member.likelihood.combine([self.member.model(inputs)[None]])
